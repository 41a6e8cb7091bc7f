"""What a step asks of a card is what docs/performance.md says: launches, bytes, waits, overlap."""

import itertools
import re

import pytest
import reference
from product import ROOT, Run
from simulated import COMPUTE, EXCHANGE, GATHER, REDUCE, Watched

pytestmark = pytest.mark.simulator

LAYERS, MICRO_BATCHES = 5, 2
# The page's symbols. No two are equal, so that a wrong one shows.
SIZES = {"T": 40, "H": 48, "F": 88, "V": 256, "N": 4, "A": 64, "K": 32, "Q": 128, "P": 40, "R": 5}
SIZES["W"] = SIZES["F"] * SIZES["H"]


@pytest.fixture(scope="module")
def flags(job, tmp_path_factory):
    shape = {"model_type": "qwen2", "num_hidden_layers": LAYERS, "head_dim": 16}
    shape |= {"hidden_size": SIZES["H"], "intermediate_size": SIZES["F"], "vocab_size": SIZES["V"]}
    model = reference.make_model(tmp_path_factory.mktemp("qwen2"), **shape)
    run = {"device": "sim", "precision": "bf16", "recompute": "none", "save_mode": "off"}
    size = {"seq_len": SIZES["T"], "micro_batch": 1, "global_batch": MICRO_BATCHES, "steps": 3}
    return job | run | size | {"model": model}


@pytest.fixture
def watch(flags, new_run):
    return lambda **changes: Watched(new_run(**flags | changes), cudnn="on")


@pytest.fixture(scope="module")
def one_card(flags, tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("one_card") / "run", **flags)
    return Watched(run, cudnn="on", algorithm_times="30,10,20")


def value_of(formula):
    """Of, say, `2TH + 4T(A + K)`."""
    python = re.sub(r"(?<=[\dA-Z)])(?=[A-Z(])", "*", formula)
    return eval(python or "0", {}, SIZES)


def listed(part):
    """The page's rows for one part of a step, as (kernel, bytes)."""
    page = (ROOT / "docs/performance.md").read_text()
    rows = re.findall(rf"^\| {part} \| `(\w+)` \|[^|]*\|([^|]*)\|([^|]*)\|$", page, re.MULTILINE)
    return [(name, value_of(own.strip()) + value_of(again.strip())) for name, own, again in rows]


def computing(watched):
    return [work for work in watched.last_step() if work.stream == COMPUTE]


def occurrences(part, whole):
    return sum(whole[i : i + len(part)] == part for i in range(len(whole)))


def test_a_block_makes_the_launches_and_moves_the_bytes_that_the_page_lists(one_card):
    work = [(each.kernel, each.bytes) for each in computing(one_card)]
    begins = max(i for i, (kernel, _) in enumerate(work) if kernel == "embedding_forward")
    last_micro_batch = work[begins:]
    forward, backward = listed("Forward"), listed("Backward")
    page = (ROOT / "docs/performance.md").read_text()
    assert f"{len(forward)} launches forward and {len(backward)} backward" in page
    # The first block has no branch to add to its input.
    assert occurrences(forward * (LAYERS - 1), last_micro_batch) == 1
    assert occurrences(backward * LAYERS, last_micro_batch) == 1
    (loss,), update = listed("Loss"), listed("Update")
    assert last_micro_batch.count(loss) == 1
    # Gate, up and down have W elements each.
    assert [last_micro_batch.count(row) for row in update] == [3 * LAYERS] * 2


@pytest.mark.parametrize("types", [{}, {"grad_dtype": "bf16", "optimizer_state": "bf16"}], ids=str)
def test_every_kernel_moves_its_tensors_sixteen_bytes_at_a_time(watch, types):
    work = watch(steps=2, **types).last_step()
    moving = {each.kernel for each in work if each.bytes}
    assert {
        kernel for part in ("Backward", "Loss", "Update") for kernel, _ in listed(part)
    } < moving
    assert not {each.name for each in work if each.narrow_bytes}


def test_products_are_timed_in_the_first_step_alone_and_then_take_the_fastest(one_card):
    first, *_, last = (line["products_by_algorithm"] for line in one_card.after_step)
    assert last[0] == first[0] > 0
    assert last[2] == first[2] > 0
    assert last[1] > first[1]


@pytest.mark.parametrize(
    "layout", [{"shard": 2}, {"tensor_parallel": 2}, {"shard": 2, "cuda_graphs": True}], ids=str
)
def test_no_collective_runs_beside_a_matmul_that_is_being_timed(watch, layout):
    work = watch(nproc=2, seq_len=8, steps=1, **layout).work
    alike = itertools.groupby(
        (each for each in work if each.stream == COMPUTE), lambda each: (each.name, each.bytes)
    )
    # Autotuning runs each of three algorithms four times, so the sixth in a row is one of those.
    rows = [list(row) for (name, _), row in alike if name == "cublasLtMatmul"]
    timed = [row[5] for row in rows if len(row) >= 12]
    collectives = [each for each in work if each.name.startswith("nccl")]
    assert len(timed) > 10
    assert not [each for each in collectives if any(map(each.runs_beside, timed))]


def test_a_deterministic_run_takes_the_first_algorithm_and_times_none(flags, new_run):
    run = new_run(**flags | {"steps": 1}, deterministic=True)
    first, *others = Watched(run, algorithm_times="30,10,20").at_exit["products_by_algorithm"]
    assert first > 0
    assert not any(others)


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"cuda_graphs": True},
        {"nproc": 2, "global_batch": 4, "offload": "all", "offload_horizon": 1},
        {"nproc": 4, "tensor_parallel": 2, "shard": 1, "recompute": "selective"},
    ],
    ids=str,
)
def test_after_the_first_step_none_allocates_or_drains_the_card(watch, layout):
    watched = watch(steps=4, seq_len=8, **layout)
    first, _, _, last = watched.after_step
    assert first["drains"] > 0  # so they would be seen
    waits = [f"{what}_synchronizations" for what in ("device", "stream", "event")]
    for key in ("device_allocations", "host_allocations", "drains", "pageable_copies", *waits):
        assert last[key] == first[key], key


def hidden(step, stream):
    """For each collective of a stream, whether some product is free to run beside it."""
    products = [work for work in step if work.name == "cublasLtMatmul"]
    collectives = [work for work in step if work.stream == stream and work.name.startswith("nccl")]
    return [any(map(work.runs_beside, products)) for work in collectives]


@pytest.mark.parametrize(("reshard", "resident"), [("on", 3), ("off", LAYERS)])
def test_gathers_and_reductions_run_beside_products_and_skip_resident_weights(
    watch, reshard, resident
):
    step = watch(nproc=2, global_batch=4, seq_len=8, reshard_after_forward=reshard).last_step()
    # Each pass finds the blocks that the one before ended with, except the step's first.
    gathers = 2 + resident + 2 * MICRO_BATCHES * (LAYERS - resident)
    # No product precedes the embedding and the first block, or follows their gradients.
    assert hidden(step, GATHER) == [False] * 2 + [True] * (gathers - 2)
    assert hidden(step, REDUCE) == [True] * (MICRO_BATCHES * LAYERS) + [False] * 2


@pytest.mark.parametrize(("recompute", "again"), [("none", 0), ("selective", 2 * (LAYERS - 1))])
def test_every_tensor_parallel_exchange_of_the_backward_pass_runs_beside_a_product(
    watch, recompute, again
):
    step = watch(nproc=2, tensor_parallel=2, seq_len=8, recompute=recompute).last_step()
    each_way = 2 + 4 * LAYERS
    assert hidden(step, EXCHANGE) == [True] * MICRO_BATCHES * (each_way + again)
    in_line = [work for work in step if work.stream == COMPUTE and "Gather" in work.name]
    in_line += [work for work in step if work.stream == COMPUTE and "Scatter" in work.name]
    assert len(in_line) == MICRO_BATCHES * (each_way + 1)  # and the loss's statistics
