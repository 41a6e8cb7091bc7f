"""Inner blocks see only some tokens, as they do in PyTorch, on any mesh."""

import functools
import json

import bert_files
import bert_reference
import distill_reference
import numpy as np
import peft_reference
import pytest
import reference
import torch
from bounds import WIDEST
from compress_reference import Compressed
from dropping_reference import Dropping, kept_count, subset
from families import GRID, config_of
from product import assert_follows, assert_identical, refusal, report
from simulated import Watched, planted
from test_document_mask import DOCUMENTS, SEQ_LEN, Corpus

TOLERANCE = 2e-4
# It keeps 5, 9 and 14 tokens, none a whole granule, and then all.
DROPPING = {"drop_tokens_from": 5, "drop_tokens_steps": 3, "seed": 7}
SHORT = {"steps": 4, "warmup_steps": 1, "seq_len": 19, "lr": 1e-3, "min_lr": 1e-4, "eps": 1e-6}
LAYERS = 5
TENSOR = {"nproc": 4, "tensor_parallel": 2, "micro_batch": 2}
PIPELINE = {"nproc": 2, "pipeline_parallel": 2, "micro_batch": 1}
EVERY_TOKEN_AXIS = {"nproc": 4, "context_parallel": 2, "tensor_parallel": 2, "recompute": "full"}
LAYOUTS = {
    "one rank": {"micro_batch": 2, "recompute": "full", "offload": "all", "offload_horizon": 1},
    "tensor": {"nproc": 4, "tensor_parallel": 4, "micro_batch": 1, "recompute": "selective"},
    "context": {"nproc": 3, "context_parallel": 3, "micro_batch": 2},
    "context and tensor": EVERY_TOKEN_AXIS,
    "pipeline": PIPELINE | {"nproc": 4, "tensor_parallel": 2, "offload": "activations"},
    "interleaved": PIPELINE | {"pipeline_chunks": 2},
}
SHARING = ("gemma4_text with layer inputs", "gemma4_unified_text")


def trained(options, train=reference.train):
    model = reference.load(options["model"], attn_implementation="eager")
    Dropping(model, options)
    return train(options, model)


@pytest.fixture(scope="module")
def flags(job, tmp_path_factory):
    model = reference.make_model(tmp_path_factory.mktemp("llama"), num_hidden_layers=LAYERS)
    return job | SHORT | DROPPING | {"model": model}


@pytest.fixture(scope="module")
def wanted(flags):
    return trained(flags)


def test_the_reference_draws_every_token_as_often():
    draws = [subset(key, 3, 8) for key in range(4000)]
    assert {len(draw) for draw in draws} == {3}
    np.testing.assert_allclose(torch.cat(draws).bincount() / 4000, 3 / 8, atol=0.03)


def test_it_follows_pytorch_on_one_rank_and_on_four_and_resumes_bit_for_bit(
    flags, wanted, new_run, tmp_path
):
    alone = new_run(**flags).train(export=tmp_path / "model", export_dtype="fp32")
    assert_follows(alone, wanted, TOLERANCE)
    wanted.assert_reached_by(tmp_path / "model")
    whole = new_run(**flags, **TENSOR).train()
    assert_follows(whole, wanted, TOLERANCE)
    assert set(whole.column("device_bytes")) == {report("plan", **whole.options)["device_bytes"]}
    assert_identical(new_run(**flags, **TENSOR).train(stop_after=2).train(), whole)


@pytest.mark.sanitize
@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_mesh_changes_it_even_across_a_resume(flags, wanted, new_run, layout):
    run = new_run(**flags).train(stop_after=2, **LAYOUTS[layout])
    assert_follows(run.train(), wanted, TOLERANCE)


@pytest.mark.sampled(2, core=lambda name: name in ("qwen2_moe", "gemma2", "phi3"))
@pytest.mark.parametrize("name", [name for name in GRID if name not in SHARING])
def test_every_family_drops_them_at_their_own_positions(job, new_run, tmp_path, name):
    config = config_of(name)
    config["num_hidden_layers"] = max(config["num_hidden_layers"], 3)
    options = job | SHORT | DROPPING | {"model": reference.make_model(tmp_path / "model", config)}
    run = new_run(**options, **EVERY_TOKEN_AXIS, micro_batch=2).train()
    assert_follows(run, trained(options, GRID[name].train), TOLERANCE)


@pytest.mark.parametrize("name", SHARING)
def test_layers_that_depend_on_each_others_tokens_are_refused(job, tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(config_of(name)))
    options = job | DROPPING | {"model": tmp_path / "config.json"}
    assert "each keeps other tokens" in refusal("plan", **options)


def test_experts_on_other_ranks_take_only_the_kept_tokens(job, new_run, tmp_path):
    model = reference.make_model(tmp_path / "model", config_of("qwen2_moe"))
    options = job | SHORT | DROPPING | {"model": model}
    wanted = trained(options, GRID["qwen2_moe"].train)
    run = new_run(**options, nproc=2, expert_parallel=2).train()
    assert_follows(run, wanted, TOLERANCE)
    for key in "balance_loss", "expert_load_1":
        np.testing.assert_allclose(run.column(key), wanted.column(key), TOLERANCE)


def test_packed_documents_stay_apart(flags, new_run, tmp_path):
    corpus = Corpus(tmp_path, DOCUMENTS, masked=False)
    options = flags | corpus.flags | {"seq_len": SEQ_LEN}
    inputs, targets = (
        torch.cat(part).view(-1, SEQ_LEN) for part in zip(*corpus.pieces, strict=True)
    )
    positions = torch.cat([torch.arange(len(ids)) for ids, _ in corpus.pieces]).view_as(inputs)
    targets = targets.where(targets >= 0, -100)

    def loss_at(model, _step):
        logits = model(inputs, position_ids=positions).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    model = reference.load(options["model"], attn_implementation="eager")
    Dropping(model, options, packed=True)
    wanted = reference.train(options, model, loss_at)
    assert_follows(new_run(**options, **EVERY_TOKEN_AXIS).train(), wanted, TOLERANCE)


@pytest.fixture(scope="module")
def bert(job, tmp_path_factory):
    """Its flags, its examples, and a function that gives PyTorch's trajectory without dropout."""
    folder, examples = tmp_path_factory.mktemp("bert"), bert_files.random_examples(20, 131, 24)
    still = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    options = job | SHORT | DROPPING | {"seq_len": 24, "eps": 1e-4}
    options["model"] = bert_reference.make_model(folder / "model", "bert", hidden_size=32, **still)
    options["data"] = bert_files.variable(folder / "a.hdf5", examples)

    @functools.cache
    def wanted():
        model = bert_reference.load(options["model"])
        Dropping(model, options)
        return bert_reference.train(options, model, examples)

    return options, examples, wanted


@pytest.mark.sampled(1, core=lambda layout: layout in ("one rank", "pipeline"))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_encoders_dropped_tokens_skip_its_last_norm_too(bert, new_run, layout):
    options, examples, wanted = bert
    changes = LAYOUTS[layout] | ({"nproc": 2, "tensor_parallel": 2} if layout == "tensor" else {})
    run = new_run(**options | changes).train()
    assert_follows(run, wanted(), TOLERANCE)
    lengths = bert_files.tensors(examples)["attention_mask"].sum(1).view(4, 5)
    kept = [row.clamp(max=kept_count(options, step + 1)).sum() for step, row in enumerate(lengths)]
    computed = (2 * lengths.sum(1) + 2 * torch.stack(kept)) // 4
    assert run.column("tokens") == computed.cumsum(0).tolist()


@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_dropout_is_the_same_on_any_layout(flags, bert, new_run, tmp_path, name):
    options = bert[0] | {"model_set": "hidden_dropout_prob=0.2"}
    if name == "gpt2":
        rates = {"resid_pdrop": 0.2, "attn_pdrop": 0.1, "n_layer": 4}
        model = reference.make_model(tmp_path / "gpt2", peft_reference.MODELS["gpt2"], **rates)
        options = flags | {"model": model}
    kept = new_run(**options, recompute="none").train()
    assert_identical(new_run(**options, recompute="full").train(), kept)
    assert_follows(new_run(**options, **EVERY_TOKEN_AXIS, micro_batch=2).train(), kept, TOLERANCE)


def test_the_metrics_count_what_was_computed_and_evaluation_drops_none(flags, new_run):
    run = new_run(**flags, eval_data=flags["data"], eval_every=1, eval_batches=2, keep=0)
    run.train(stop_after=1).train()
    kept = [kept_count(flags, step) for step in range(1, 5)]
    assert run.column("kept_tokens") == kept == [5, 9, 14, 19]
    computed = [5 * (2 * 19 + (LAYERS - 2) * count) // LAYERS for count in kept]
    assert run.column("tokens") == np.cumsum(computed).tolist()
    assert run.column("samples") == [5, 10, 15, 20]
    lines = run.metrics()
    flops = [line["tflops_per_rank"] * line["step_seconds"] for line in lines]
    assert flops[0] / flops[3] == pytest.approx(computed[0] / computed[3], abs=0.03)

    tokens = np.load(flags["data"]).astype(np.int64)
    model = reference.load(flags["model"])
    weights = {name: torch.tensor(array) for name, array in run.weights(1).items()}
    model.load_state_dict(weights)
    whole = reference.loss_of(model, tokens, range(10), 19).item()
    assert lines[0]["eval_loss"] == pytest.approx(whole, rel=1e-5)


def test_it_cannot_be_added_to_a_run_that_is_past_it(flags, new_run):
    run = new_run(**flags).train(drop_tokens_from=None, drop_tokens_steps=None, stop_after=3)
    assert "is already at step 3" in run.refusal(accept_changes=True)
    assert run.train(drop_tokens_steps=7, accept_changes=True).metrics()[-1]["kept_tokens"] == 11


def test_a_length_ramp_caps_what_is_kept(flags, new_run):
    options = flags | {"seq_len": 32, "drop_tokens_from": 10, "drop_tokens_steps": 11}
    options |= {"seq_len_ramp_from": 8, "seq_len_ramp_steps": 3}
    run = new_run(**options).train()
    assert run.column("kept_tokens") == [8, 8, 14, 16]
    assert_follows(new_run(**options, **TENSOR).train(), run, TOLERANCE)


def test_a_compressed_student_drops_tokens_and_its_teacher_none(flags, new_run):
    options = flags | {"teacher": flags["model"], "quantize_weights": 4, "quantize_group": 0}
    student, teacher = (reference.load(flags["model"]) for _ in range(2))
    Compressed(student, options)
    Dropping(student, options)
    wanted = distill_reference.train(options, student, teacher)
    run = new_run(**options, **PIPELINE).train(stop_after=2)
    assert_follows(run.train(pipeline_parallel=None, tensor_parallel=2), wanted, TOLERANCE)


def test_lora_above_frozen_layers_follows_peft(flags, new_run, tmp_path):
    targets = {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": [2, 3]}
    adapter = peft_reference.make_adapter(tmp_path / "adapter", flags["model"], **targets)
    model = peft_reference.with_adapter(reference.load(flags["model"]), adapter, trainable=True)
    Dropping(model, flags)
    run = new_run(**flags, adapter=adapter, nproc=2, tensor_parallel=2).train()
    assert_follows(run, reference.train(flags, model), TOLERANCE)


@pytest.mark.simulator
def test_the_cuda_back_end_follows_pytorch(flags, wanted, new_run):
    options = flags | {"device": "sim", "nproc": 2, "tensor_parallel": 2, "micro_batch": 3}
    assert_follows(new_run(**options).train(env=planted(order=5)), wanted, TOLERANCE)


@pytest.mark.simulator
@pytest.mark.parametrize("kind", ["rows", "documents", "examples"])
def test_cudnn_takes_the_shorter_rows_and_graphs_change_no_bit(
    flags, bert, new_run, tmp_path, kind
):
    options = bert[0] if kind == "examples" else flags
    if kind == "documents":
        options = options | Corpus(tmp_path, DOCUMENTS, masked=False).flags | {"seq_len": SEQ_LEN}
    options = options | {"global_batch": 3, "micro_batch": 1, "steps": 3}
    wanted = new_run(**options).train()
    options |= {"device": "sim", "precision": "bf16", "attention": "cudnn"}
    watched = Watched(new_run(**options, cuda_graphs=False), cudnn="on")
    steps = [work for work in watched.work if work.follows(watched.updates[0])]
    assert not [work for work in steps if work.kernel.startswith("attention_")]
    np.testing.assert_allclose(watched.run.column("loss"), wanted.column("loss"), WIDEST / 4)
    assert_identical(
        new_run(**options, cuda_graphs=True).train(env=planted(cudnn="on")), watched.run
    )
