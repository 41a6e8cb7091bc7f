"""A pipeline trains as transformers does, on any mesh and with any count of micro-batches."""

import functools
import itertools
import re

import pytest
import reference
from bounds import assert_follows_in_bf16
from product import Run, assert_follows, assert_identical, report, tessera

DEVICES = ["cpu", pytest.param("sim", marks=pytest.mark.simulator)]
MODELS = {
    "tied": {"num_hidden_layers": 5, "tie_word_embeddings": True},
    "untied": {"num_hidden_layers": 6},
}
SHORT = {"steps": 3, "warmup_steps": 1, "seq_len": 10, "micro_batch": 1}
# With the usual epsilon, AdamW turns the rounding of a gradient near 0 into a whole step.
SHORT |= {"lr": 1e-3, "min_lr": 1e-4, "eps": 1e-6}


def mesh(ranks, stages, **more):
    return {"nproc": ranks, "pipeline_parallel": stages} | more


class Llama:
    """One of MODELS, and what transformers makes of training it."""

    def __init__(self, name, job, folder):
        self.folders = (folder / str(number) for number in itertools.count())
        model = reference.make_model(next(self.folders), **MODELS[name])
        self.options = job | SHORT | {"model": model}
        self.wanted = reference.train(self.options)

    def run(self, **changes):
        return Run(next(self.folders), **self.options | changes)

    def assert_matched_by(self, run):
        """In the loss, the gradient's norm, and every weight that transformers loads from it."""
        assert_follows(run, self.wanted)
        exported = next(self.folders)
        tessera("export", run.folder, out=exported, dtype="fp32")
        self.wanted.assert_reached_by(exported)


@pytest.fixture(scope="module")
def llama(job, tmp_path_factory):
    return functools.cache(lambda name: Llama(name, job, tmp_path_factory.mktemp("llama")))


@pytest.fixture
def tied(llama):
    return llama("tied")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(mesh(3, 3), marks=pytest.mark.sanitize),
        mesh(2, 2, pipeline_chunks=2),
        mesh(8, 2, tensor_parallel=2, shard=2),
    ],
    ids=str,
)
def test_five_layers_with_a_tied_embedding_match_transformers(tied, layout, device):
    tied.assert_matched_by(tied.run(device=device, **layout).train())


@pytest.mark.parametrize("device", DEVICES)
def test_three_plain_ranks_carry_on_from_pipeline_tensor_and_context_ranks(tied, device):
    run = tied.run(device=device)
    run.train(stop_after=2, **mesh(8, 2, tensor_parallel=2, context_parallel=2))
    tied.assert_matched_by(run.train(nproc=3))


def test_a_run_moves_between_pipelines_that_cut_it_elsewhere(tied):
    run = tied.run().train(stop_after=1, nproc=2)
    run.train(stop_after=1, **mesh(4, 2, pipeline_chunks=2))
    tied.assert_matched_by(run.train(**mesh(5, 5)))


# A batch of 5 makes 1, 2, 3 and 5 micro-batches, of which the last may be short.
@pytest.mark.sampled(
    2,
    core=lambda micro_batch, stages, chunks: (
        (micro_batch, stages, chunks) in [(5, 2, 3), (3, 4, 1), (1, 3, 2)]
    ),
)
@pytest.mark.parametrize("micro_batch", [5, 3, 2, 1])
@pytest.mark.parametrize(("stages", "chunks"), [(2, 1), (4, 1), (6, 1), (2, 2), (2, 3), (3, 2)])
def test_any_count_of_micro_batches_matches(llama, micro_batch, stages, chunks):
    case = llama("untied")
    layout = mesh(stages, stages, pipeline_chunks=chunks, micro_batch=micro_batch)
    case.assert_matched_by(case.run(**layout).train())


MESHES = [
    mesh(4, 2, shard=1),  # the second replica has no row in the last micro-batch
    mesh(4, 2, reshard_after_forward="on"),
    mesh(4, 2, pipeline_chunks=2, reshard_after_forward="on"),
    mesh(6, 2, pipeline_chunks=2, reshard_after_forward="off"),
    mesh(6, 3, context_parallel=2, micro_batch=2),
    mesh(6, 2, context_parallel=3, pipeline_chunks=2),
    mesh(8, 2, shard=2),
    mesh(8, 2, tensor_parallel=4, micro_batch=3),  # two ranks share each key head
]


@pytest.mark.sampled(2, core=lambda name, layout: name == "tied" and layout in MESHES[:2])
@pytest.mark.parametrize("layout", MESHES, ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_it_composes_with_the_other_axes(llama, name, layout):
    llama(name).assert_matched_by(llama(name).run(**layout).train())


SAVINGS = [
    {"recompute": recompute, "offload": offload}
    | ({"offload_horizon": 1} if offload in ("activations", "all") else {})
    for recompute in ("full", "selective", "none")
    for offload in ("all", "activations", "optimizer", "none")
]


@pytest.mark.sampled(1, core=lambda layout: "pipeline_chunks" in layout)
@pytest.mark.parametrize(
    "layout", [mesh(4, 2, pipeline_chunks=2), mesh(3, 3), mesh(4, 2, tensor_parallel=2)], ids=str
)
def test_saving_memory_and_resuming_change_no_bit_in_bf16(tied, sample, layout):
    """A checkpoint has one copy of the tied embedding, so two that drifted apart would show."""
    run = functools.partial(tied.run, precision="bf16", **layout)
    plain = run(**SAVINGS[-1]).train()
    assert_follows_in_bf16(plain, tied.wanted)
    for saving in [SAVINGS[0], *sample(SAVINGS[1:-1], 1)]:
        assert_identical(run(**saving).train(stop_after=2).train(), plain)


def test_a_tied_embedding_in_bf16_state_is_rounded_alike_on_both_stages(tied):
    narrow = {"precision": "bf16", "optimizer_state": "bf16", "grad_dtype": "bf16"} | mesh(2, 2)
    whole = tied.run(**narrow).train()
    assert_follows_in_bf16(whole, tied.wanted)
    assert_identical(tied.run(**narrow).train(stop_after=2).train(), whole)


def stages_of(log):
    return re.search(r"stages: ([^;\n]*)", log)[1].split(" | ")


def test_the_log_the_metrics_and_the_checkpoint_name_the_mesh(tied):
    run = tied.run(**mesh(4, 2, pipeline_chunks=2, context_parallel=2)).train(stop_after=1)
    axes = "2 pipeline x 1 replicate x 1 shard x 2 context x 1 tensor"
    assert f"layout: 4 ranks as {axes};" in run.log
    assert f"from {axes} in 2 chunks," in tessera("inspect", run.folder, details=True).stdout
    (saved,) = report("inspect", run.folder)["checkpoints"]
    new = {"pipeline": 2, "chunks": 2, "context": 2}
    assert saved["layout"] == {"ranks": 4, "replicate": 1, "shard": 1, "tensor": 1} | new
    (line,) = run.metrics()
    assert line["context_bytes"] > 0
    # Rank 0 has half of the tokens. It sends on from both of its stages, and back from the second.
    hidden_bytes = 4 * 64 * SHORT["seq_len"] * run.options["global_batch"] // 2
    assert line["pipeline_bytes"] >= 3 * hidden_bytes


def test_a_large_head_takes_the_place_of_layers_and_the_fullest_rank_is_reported(new_run):
    """The head has the arithmetic of five layers."""
    shape = ["vocab_size=8192", "num_hidden_layers=4", "tie_word_embeddings=false"]
    run = new_run(model="tiny", model_set=shape, steps=1, warmup_steps=0, **mesh(2, 2)).train()
    assert stages_of(run.log) == ["embedding, 0-3", "head"]
    assert run.column("device_bytes") == [report("plan", **run.options)["device_bytes"]]


def test_a_mesh_on_auto_resumes_as_it_was_and_stays_on_auto_in_the_configuration(tied):
    given = mesh(4, 2, pipeline_chunks=2, reshard_after_forward="on")
    run = tied.run().train(stop_after=1, **given)
    run.train(**dict.fromkeys(given, "auto") | {"nproc": 4, "tensor_parallel": "auto"})
    assert_identical(run, tied.run(**given).train())
    assert 'pipeline-parallel: "auto"' in (run.folder / "config.yaml").read_text()
