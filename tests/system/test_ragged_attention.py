"""Packed documents reach cuDNN as ragged sequences where it has them, which changes the work and
not the result."""

import bert_files
import numpy as np
import pytest
import reference
import token_formats
import torch
from bounds import assert_follows_in_bf16
from families import config_of
from product import Run, assert_identical, errors, report
from simulated import Watched, planted
from transformers import BertConfig, BertForPreTraining

pytestmark = pytest.mark.simulator

SEQ_LEN, ROWS, STEPS = 32, 2, 3
RAGGED, DENSE = "documents are ragged\n", "documents are masked in dense rows, because "
# Two rows of a mixture, one with a token to a document, and three that are one document each.
LENGTHS = [5, 1, 14, 12, 16, 3, 13, *[1] * SEQ_LEN, 3 * SEQ_LEN + 1]
HEADS = {"head_dim": 16, "num_hidden_layers": 2}


def cudnn(**settings):
    return planted(cudnn="on", **settings)


def write_documents(path, lengths):
    generator = np.random.default_rng(0)
    return token_formats.shard(path, [generator.integers(131, size=size) for size in lengths])


@pytest.fixture(scope="module")
def packed(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    return job | {
        "model": reference.make_model(folder / "model", **HEADS),
        "data": write_documents(folder / "a.h5", LENGTHS),
        "document_mask": "on",
        "seq_len": SEQ_LEN,
        "global_batch": ROWS,
        "micro_batch": ROWS,
        "steps": STEPS,
        "warmup_steps": 1,
        "shuffle": "off",
    }


@pytest.fixture
def fused(new_run, packed):
    return lambda **changes: new_run(
        **packed | {"device": "sim", "precision": "bf16", "attention": "cudnn"} | changes
    )


@pytest.fixture(scope="module")
def on_the_cpu(packed, tmp_path_factory):
    return Run(tmp_path_factory.mktemp("cpu") / "run", **packed).train()


def test_graphs_replay_ragged_attention_over_any_documents(fused, on_the_cpu):
    graphed = Watched(fused(cuda_graphs=True), cudnn="on")
    assert RAGGED in graphed.run.log
    assert graphed.at_exit["graph_launches"] > graphed.at_exit["graphs"] > 0
    assert graphed.after_step[0]["cudnn_plans"] == graphed.at_exit["cudnn_plans"]
    assert_follows_in_bf16(graphed.run, on_the_cpu)
    # The stand-in sums a query's keys in order, so the route changes no bit.
    assert_identical(graphed.run, fused(attention="cudnn-dense").train(env=cudnn()))


@pytest.mark.sampled(1, core=lambda layout: False)
@pytest.mark.parametrize(
    "layout",
    [
        {"nproc": 2, "tensor_parallel": 2, "recompute": "full"},
        {"nproc": 2, "context_parallel": 2},
        {"nproc": 2, "pipeline_parallel": 2, "micro_batch": 1},
        {"nproc": 3, "micro_batch": 1},
    ],
    ids=str,
)
def test_every_mesh_is_ragged(fused, on_the_cpu, layout):
    run = fused(**layout).train(env=cudnn())
    assert RAGGED in run.log
    assert_follows_in_bf16(run, on_the_cpu)


@pytest.mark.sampled(1, core=lambda family: False)
@pytest.mark.parametrize("family", ["gpt_oss", "gemma2"])
def test_sinks_caps_and_windows_give_what_dense_rows_do(fused, tmp_path, family):
    model = reference.make_model(tmp_path / "model", base=config_of(family), **HEADS)
    ragged, dense = (
        fused(model=model, steps=1, attention=route).train(env=cudnn())
        for route in ("cudnn", "cudnn-dense")
    )
    assert RAGGED in ragged.log
    assert_identical(ragged, dense)


def test_cudnn_is_spared_the_scores_between_documents(fused, tmp_path):
    """Rows of 260 have three slots, and these documents fill one each."""
    lengths = [100, 70, 90]
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 1}
    options = {"seq_len": sum(lengths), "global_batch": 1, "micro_batch": 1, "steps": 2}
    options["model"] = reference.make_model(
        tmp_path / "model", **HEADS | heads, max_position_embeddings=sum(lengths)
    )
    options["data"] = write_documents(tmp_path / "a.h5", [*lengths, *lengths, 1])

    def scores(route):
        watched = Watched(
            fused(attention=route, recompute="none", **options), cudnn="on", order="early"
        )
        first, second = (counters["cudnn_scores"] for counters in watched.after_step)
        return second - first

    def of_both_passes(length):
        return length * (length + 1)

    assert scores("cudnn-dense") == of_both_passes(sum(lengths))
    assert scores("cudnn") == sum(map(of_both_passes, lengths))


@pytest.mark.sampled(2, core=lambda machine, changes, route: "deterministic" in changes)
@pytest.mark.parametrize(
    ("machine", "changes", "route"),
    [
        ({}, {"deterministic": True}, "ragged only forward, because --deterministic"),
        ({"sm": 80}, {}, DENSE + "cuDNN bounds ragged attention's workspace only on"),
        ({"cudnn_version": 90900}, {}, DENSE + "ragged attention needs cuDNN 9.10.2"),
        ({"fail": "cudnn_plan_create:2"}, {}, DENSE + "cuDNN refuses the shape"),
    ],
    ids=str,
)
def test_a_pass_that_cannot_be_ragged_is_dense_and_says_why(
    fused, on_the_cpu, machine, changes, route
):
    run = fused(**changes).train(env=cudnn(**machine))
    assert route in run.log
    assert_follows_in_bf16(run, on_the_cpu)


def test_the_self_check_names_the_dense_route_when_the_ragged_one_is_wrong(fused):
    run = fused().train(1, cudnn(corrupt="cudnn_documents:2"))
    assert "--attention cudnn-dense may get right" in errors(run.log)[0]


def test_doctor_says_which_route_documents_take():
    assert "documents are ragged" in report("doctor", device="sim", env=cudnn())["attention"]


@pytest.fixture
def encoder(fused, tmp_path):
    """Its steps are rows of 128, 64 and 192 tokens, the last with no padding."""
    steps = [(40, 9, 60, 6), (8, 30, 5, 11), (64, 64, 59, 5)]
    examples = [
        bert_files.random_examples(1, 61, length, length, seed=length)[0]
        for lengths in steps
        for length in lengths
    ]
    sizes = {"hidden_size": 16, "intermediate_size": 16, "max_position_embeddings": 64}
    sizes |= {"attention_probs_dropout_prob": 0, "num_attention_heads": 1, "num_hidden_layers": 1}
    torch.manual_seed(0)
    BertForPreTraining(BertConfig(vocab_size=61, **sizes)).save_pretrained(tmp_path / "bert")
    flags = {"model": tmp_path / "bert", "seq_len": 64, "global_batch": 4, "micro_batch": 4}
    flags["data"] = bert_files.variable(tmp_path / "examples.hdf5", examples)
    return lambda **changes: fused(**flags | changes)


def test_one_plan_attends_within_each_example_of_rows_of_any_length(encoder):
    watched = Watched(encoder(recompute="none"), cudnn="on", order="early")
    assert RAGGED in watched.run.log
    assert watched.after_step[0]["cudnn_plans"] == watched.at_exit["cudnn_plans"]
    scores = np.diff([counters["cudnn_scores"] for counters in watched.after_step])
    with_padding = [(8, 30, 5, 11, 10), (64, 64, 59, 5)]
    assert list(scores) == [2 * sum(n * n for n in lengths) for lengths in with_padding]
    on_the_cpu = encoder(device="cpu", precision="fp32", attention=None).train()
    assert_follows_in_bf16(watched.run, on_the_cpu)


def test_examples_have_no_dense_route(encoder):
    assert "--attention cudnn-dense does not go with" in encoder(attention="cudnn-dense").refusal()
    run = encoder(attention="auto", steps=1).train(env=cudnn(sm=120))
    assert "plain kernel, because ragged examples need" in run.log
