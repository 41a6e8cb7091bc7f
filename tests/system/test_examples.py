"""Samples of varying length: which a step takes, how they are counted, and passes that fit them."""

import bert_files
import bert_reference
import numpy as np
import pytest
import torch
from product import Run, assert_follows, assert_identical, refusal, report
from simulated import Watched
from test_sampling import rows_from, samples_of

SHAPE = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 2}
SHAPE |= {"intermediate_size": 48, "max_position_embeddings": 128}
DROPOUT = ["hidden_dropout_prob=0.2", "attention_probs_dropout_prob=0.2"]


class Examples:
    """A small BERT, and the files of examples that have been written for it."""

    def __init__(self, job, folders):
        self.folders, self.stored = folders, {}
        model = bert_reference.make_model(folders.mktemp("bert"), "bert", **SHAPE)
        # The keys' bias has no gradient but rounding noise, which the usual epsilon would magnify.
        self.flags = job | {"model": model, "data": self.write(17), "steps": 4, "eps": 1e-4}

    def write(self, count, longest=24, layout=bert_files.variable):
        examples = bert_files.random_examples(count, 131, longest, seed=count)
        path = layout(self.folders.mktemp("data") / "examples.hdf5", examples)
        self.stored[str(path)] = examples
        return path

    def run(self, **flags):
        return Run(self.folders.mktemp("run") / "run", **self.flags | flags)

    def loss_of(self, examples):
        with torch.no_grad():
            model = bert_reference.load(self.flags["model"])
            return bert_reference.scores(model, examples)["loss"].item()


@pytest.fixture(scope="module")
def examples(job, tmp_path_factory):
    return Examples(job, tmp_path_factory)


@pytest.mark.sanitize
def test_a_shuffled_blend_with_a_ramp_trains_and_counts_what_inspect_shows(examples):
    """In the first step two of the three ranks have no example."""
    sources = [examples.write(7), examples.write(30)]
    flags = {"data": sources, "data_weights": "1,1", "shuffle": "on", "lr": 0, "min_lr": 0}
    run = examples.run(**flags, global_batch=9, batch_ramp_from=1, batch_ramp_steps=2)
    run.train(stop_after=2, nproc=3, micro_batch=2).train(nproc=2, tensor_parallel=2)
    steps = [samples_of(run, step) for step in range(1, 5)]
    assert [len(step) for step in steps] == [1, 5, 9, 9]
    drawn = rows_from([sample for step in steps for sample in step], sources[0])
    assert sorted(drawn[:7]) == list(range(7)) != drawn[:7]
    assert drawn[7:] != drawn[: len(drawn) - 7]
    batches = [[examples.stored[s["source"]][s["row"]] for s in step] for step in steps]
    assert run.column("loss") == pytest.approx(list(map(examples.loss_of, batches)), rel=1e-5)
    tokens = [sum(len(example.ids) for example in batch) for batch in batches]
    assert run.column("tokens") == np.cumsum(tokens).tolist()
    rates = np.multiply(run.column("tokens_per_second"), run.column("step_seconds"))
    assert rates == pytest.approx(tokens)


def test_the_flops_are_those_of_the_examples_whatever_room_they_have(examples):
    def flops(**flags):
        line = examples.run(steps=1, warmup_steps=0, **flags).train().metrics()[0]
        return line["tflops_per_rank"] * 1e12 * line["step_seconds"]

    hidden, inner, layers = 32, 48, 2
    in_blocks, in_head = 4 * hidden**2 + 2 * hidden * inner, hidden * (hidden + 131)
    wanted = sum(
        6 * layers * len(e.ids) * (in_blocks + 2 * len(e.ids) * hidden)
        + 6 * len(e.positions) * in_head
        for e in examples.stored[str(examples.flags["data"])][:5]
    )
    assert flops(seq_len=128, micro_batch=1) == pytest.approx(wanted)


def test_an_evaluation_takes_each_example_of_every_sources_part_once(examples):
    sources = [examples.write(4), examples.write(12)]
    flags = {key: examples.flags[key] for key in ("model", "precision", "device", "threads")}
    got = report("eval", **flags, data=sources, split="3,1", part="validation", nproc=3)
    held_out = examples.stored[str(sources[0])][3:] + examples.stored[str(sources[1])][9:]
    assert got["tokens"] == sum(len(example.positions) for example in held_out)
    assert got["loss"] == pytest.approx(examples.loss_of(held_out), rel=1e-5)


def test_another_length_carries_on_from_the_next_example(examples):
    whole = examples.run().train()
    run = examples.run().train(stop_after=2).train(seq_len=48, accept_changes=True)
    assert_follows(run, whole, 1e-6)
    assert run.column("tokens") == whole.column("tokens")


@pytest.mark.sampled(1, core=lambda device, mesh: device == "cpu" or "micro_batch" in mesh)
@pytest.mark.parametrize("device", ["cpu", pytest.param("sim", marks=pytest.mark.simulator)])
@pytest.mark.parametrize(
    "mesh",
    [
        {"nproc": 2, "pipeline_parallel": 2, "micro_batch": 2, "recompute": "full"},
        {"nproc": 4, "context_parallel": 2, "tensor_parallel": 2},
    ],
    ids=["pipeline", "context and tensor"],
)
def test_no_mesh_changes_the_masks_of_the_model_or_of_its_adapter(examples, device, mesh):
    flags = {"model_set": DROPOUT, "lora_rank": 3, "lora_dropout": 0.3, "steps": 3}
    alone = examples.run(**flags, micro_batch=1).train()
    assert_follows(examples.run(**flags | mesh | {"device": device}).train(), alone, 1e-5)


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_offload_brings_back_all_that_a_short_row_has_saved(examples, precision):
    flags = {"model_set": "num_hidden_layers=4", "precision": precision, "micro_batch": 2}
    flags |= {"model": examples.flags["model"] / "config.json", "recompute": "none"}
    offloaded = examples.run(**flags, offload="activations", offload_horizon=1).train()
    assert_identical(offloaded, examples.run(**flags).train())


@pytest.mark.simulator
@pytest.mark.parametrize("graphs", [False, True])
def test_once_its_lengths_have_come_a_gpu_is_never_drained_and_plans_nothing(
    examples, tmp_path, graphs
):
    """An epoch is two steps, and its four rows have three lengths."""
    lengths = [20, 30, 90, 70, 40, 50, 10, 15]
    stored = [bert_files.random_examples(1, 131, n, shortest=n)[0] for n in lengths]
    data = bert_files.variable(tmp_path / "examples.hdf5", stored)
    flags = {"device": "sim", "precision": "bf16", "model_set": DROPOUT, "save_mode": "off"}
    flags |= {"data": data, "seq_len": 100, "global_batch": 4, "micro_batch": 2, "steps": 6}
    steps = Watched(examples.run(**flags, cuda_graphs=graphs), cudnn="on").after_step
    assert steps[-1]["cudnn_plans"] == steps[0]["cudnn_plans"] > 0
    for key in ("drains", "heuristic_queries", "device_allocations", "stream_synchronizations"):
        assert steps[-1][key] == steps[1][key], key
    assert steps[-1]["graphs"] == steps[3]["graphs"] >= graphs


def test_the_default_sizes_follow_the_examples_lengths(examples):
    """A micro-batch on the CPU has up to 2,048 tokens, and may have twice that at worst."""
    flags = {"data": examples.write(64, 40, bert_files.fixed), "steps": 1, "warmup_steps": 0}
    run = examples.run(**flags, seq_len=None, global_batch=256).train()
    assert "examples of up to 64 tokens" in run.log
    assert report("plan", **run.options | {"seq_len": 64})["micro_batch"] == 32
    assert "4 micro-batches of 64" in run.log


@pytest.mark.parametrize(
    "flag",
    [{"packing": "off"}, {"document_mask": "off"}, {"seq_len_ramp_steps": 8}, {"tokens": 1000}],
    ids=str,
)
def test_flags_for_rows_of_one_length_are_refused(examples, flag):
    name = "--" + next(iter(flag)).replace("_", "-")
    run = examples.run(**flag, steps=None)
    for message in run.refusal(), refusal("plan", **run.options):
        assert name in message
        assert "cannot be used with --objective masked-lm" in message
