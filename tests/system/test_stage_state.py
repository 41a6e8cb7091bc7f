"""A pipeline's rank holds, gathers and sends only what its own stages need, as the plan says."""

import functools

import pytest
import reference
import test_new_tokens as new_tokens
from product import Run, assert_follows, assert_identical, assert_keeps_to_the_plan, report
from simulated import planted
from test_pipeline import mesh

SHORT = {"steps": 2, "warmup_steps": 1, "seq_len": 8, "eps": 1e-6, "micro_batch": 1}
LARGE = {"model": "llama3-8b", "seq_len": 4096, "global_batch": 64, "micro_batch": 1}
LARGE |= {"device": "cpu", "device_memory": "1000GiB", "recompute": "none"}
RESHARDS = {"reshard_after_forward": "on"}


@pytest.fixture(scope="module")
def deep(job, tmp_path_factory):
    """A stage has more blocks than the rings of weights, gradients and activations have room."""
    folder = tmp_path_factory.mktemp("deep")
    model = reference.make_model(folder, num_hidden_layers=10, tie_word_embeddings=True)
    return job | SHORT | {"model": model}


@pytest.fixture(scope="module")
def wanted(deep):
    return reference.train(deep)


LAYOUTS = [
    mesh(4, 2, pipeline_chunks=2, **RESHARDS),
    mesh(4, 2, tensor_parallel=2, recompute="full"),
    mesh(4, 2, **RESHARDS),
    mesh(4, 2, reshard_after_forward="off"),
    mesh(4, 2, pipeline_chunks=5, **RESHARDS),
    mesh(4, 2, shard=1, pipeline_chunks=2),
    mesh(6, 3, tensor_parallel=2, pipeline_chunks=3, recompute="selective"),
    mesh(6, 2, context_parallel=3, recompute="full", **RESHARDS),  # of 2, 3 and 3 tokens
]


@pytest.mark.sampled(1, core=lambda layout: layout in LAYOUTS[:2])
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_run_takes_and_sends_what_was_planned(deep, wanted, tmp_path, layout):
    run = Run(tmp_path, **deep | layout).train()
    assert_follows(run, wanted)
    assert_keeps_to_the_plan(run, "pipeline")


@pytest.mark.sampled(1, core=lambda flags: False)
@pytest.mark.parametrize(
    "flags",
    [
        {"global_batch": 134, "steps": 1, "warmup_steps": 0, "pipeline_chunks": 2, **RESHARDS},
        {"precision": "bf16", "grad_dtype": "bf16"},
        {"lora_rank": 4},
        {"lora_rank": 4, "frozen_weights": "sharded", "frozen_dtype": "nf4", **RESHARDS},
        {"freeze": ["*embed*", "*layers.[012].*"], "frozen_weights": "sharded", **RESHARDS},
    ],
    ids=str,
)
def test_the_plan_holds_for_long_steps_narrow_gradients_and_frozen_weights(deep, tmp_path, flags):
    assert_keeps_to_the_plan(Run(tmp_path, **deep | mesh(4, 2) | flags).train(), "pipeline")


def test_a_stage_that_gathers_once_sends_the_same_for_any_batch():
    def sent(**flags):
        plan = report("plan", **LARGE | {"ranks": 8, "pipeline_parallel": 4, "shard": 2} | flags)
        return plan["bytes_sent"]["shard"] / plan["parameters"]

    # Half of a quarter of the model, gathered in bf16 and reduced in fp32.
    assert sent() == sent(global_batch=8) == pytest.approx(6 / 8, rel=0.2)
    assert sent(**RESHARDS) > 10 * sent()


def test_a_stage_has_its_share_of_the_state():
    whole, staged = (
        report("plan", **LARGE, ranks=stages, pipeline_parallel=stages)["device_bytes_by_purpose"]
        for stages in (1, 4)
    )
    for purpose in ("weights", "gradients", "optimizer"):
        assert staged[purpose] < 0.31 * whole[purpose]
    assert staged["loss"] == 0  # the fullest is the first, which has no logits


def test_offload_takes_waiting_passes_off_the_device():
    """The first of 4 stages has 4 passes of 8 or 9 blocks. Each keeps one, beside a ring of 3."""

    def activations(**flags):
        plan = report("plan", **LARGE, ranks=4, pipeline_parallel=4, **flags)
        return plan["device_bytes_by_purpose"]["activations"]

    assert activations(offload="activations", offload_horizon=2) < 0.25 * activations()


@pytest.mark.sampled(1, core=lambda device, layout: device == "sim" and "pipeline_chunks" in layout)
@pytest.mark.parametrize("device", ["cpu", pytest.param("sim", marks=pytest.mark.simulator)])
@pytest.mark.parametrize(
    "layout",
    [mesh(2, 2), mesh(2, 2, pipeline_chunks=2), mesh(2, 2, freeze=["*embed*", "*layers.[01].*"])],
    ids=str,
)
def test_passes_that_share_the_offload_ring_change_no_bit(deep, tmp_path, sample, device, layout):
    run = functools.partial(Run, **deep | layout | {"device": device, "global_batch": 4})
    kept = run(tmp_path / "kept", recompute="none").train()
    for recompute in sample(["none", "selective", "full"], 1):
        moved = run(tmp_path / recompute, recompute=recompute, offload="all", offload_horizon=1)
        assert_identical(moved.train(env=planted(order=sample(range(1, 25), 1)[0])), kept)


def test_statistics_count_a_tied_embedding_once(deep, tmp_path):
    flags = deep | {"statistics": "parameters,gradients,adam"}
    alone = Run(tmp_path / "alone", **flags).train()
    staged = Run(tmp_path / "staged", **flags | mesh(2, 2)).train()
    for key in ("param_norm", "adam_v_mean", "zero_gradients"):
        assert staged.column(key) == pytest.approx(alone.column(key), rel=1e-4), key


@pytest.mark.sampled(1, core=lambda flags: "lora_rank" in flags)
@pytest.mark.parametrize(
    "flags",
    [
        {"lora_rank": 4, "frozen_weights": "sharded"},
        {"freeze": "*", "train_also": "*embed*", "offload": "optimizer"},
        {"tensor_parallel": 2},
    ],
    ids=str,
)
def test_split_copies_of_a_tied_embedding_stay_the_same(bases, tmp_path, flags):
    """A checkpoint takes half of it from each copy, so any drift would show in a resumed run."""
    case = new_tokens.Case(bases, tmp_path, tie_word_embeddings=True, num_hidden_layers=2)
    run = functools.partial(case.run, micro_batch=2, **flags | mesh(4, 2))
    whole = run().train()
    assert_follows(whole, run(**mesh(1, 1, tensor_parallel=1)).train())
    assert_identical(run().train(stop_after=2).train(), whole)


EMBEDDING = ["*embed*", "*per_layer_model*", "*projection_norm*"]


@pytest.mark.sampled(1, core=lambda freeze: False)
@pytest.mark.parametrize(
    "freeze", [EMBEDDING, ["*layers.[23].*"], [*EMBEDDING, "*layers.[0-2].*"]], ids=str
)
def test_side_inputs_cross_stages_with_nothing_to_train(grid_case, freeze):
    """Layers 0 and 1 lend their keys and values to the other three."""
    run = functools.partial(grid_case("gemma4_text with layer inputs").run, freeze=freeze)
    staged = run(micro_batch=2, offload="optimizer", **mesh(5, 5)).train()
    assert_follows(staged, run().train())
    assert_keeps_to_the_plan(staged, "pipeline")


@pytest.mark.sampled(1, core=lambda lora_rank: lora_rank)
@pytest.mark.parametrize("lora_rank", [4, 0])
def test_a_stage_may_be_the_head_alone_and_have_nothing_to_save(new_run, tmp_path, lora_rank):
    model = reference.make_model(tmp_path / "model", vocab_size=8000, tie_word_embeddings=True)
    run = functools.partial(new_run, model=model, lora_rank=lora_rank, **SHORT)
    staged = run().train(stop_after=1, **mesh(2, 2))
    assert "| head" in staged.log
    assert_follows(staged.train(), run().train())
