"""The CUDA back end, run on the simulator, trains as transformers does in any order of streams."""

import json
import re

import pytest
import reference
from bounds import assert_follows_in, assert_follows_in_bf16
from product import Run, assert_follows, assert_identical, report, tessera

pytestmark = pytest.mark.simulator

# Streams count from compute: gather, reduce, upload, download. See tests/sim/README.md.
STARVED_GATHER, STARVED_REDUCE, STARVED_UPLOAD, STARVED_DOWNLOAD = 4, 7, 10, 13
HASTY_UPLOAD, HASTY_DOWNLOAD = 11, 14


def order(name):
    return {"TESSERA_SIM_ORDER": name}


@pytest.fixture(scope="module")
def short(job):
    return job | {"device": "sim", "steps": 3, "warmup_steps": 1, "seq_len": 12}


@pytest.fixture(scope="module")
def wanted(short):
    return reference.train(short)


@pytest.fixture
def sim_run(new_run, short):
    return lambda **changes: new_run(**short | changes)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.sanitize)])
def test_training_matches_transformers_in_any_order(sim_run, wanted, ranks, precision):
    first, *others = (
        sim_run(nproc=ranks, precision=precision).train(env=order(name))
        for name in ("late", "early", 3, 6)
    )
    assert "device: cuda (Simulated GPU" in first.log
    assert_follows_in(precision, first, wanted)
    for other in others:
        assert_identical(other, first)


def test_a_whole_run_exports_the_weights_that_transformers_reaches(new_run, expected, tmp_path):
    run = new_run(device="sim", nproc=2).train(env=order(9))
    assert_follows(run, expected)
    tessera("export", run.folder, out=tmp_path / "export", dtype="fp32")
    expected.assert_reached_by(tmp_path / "export")


@pytest.mark.parametrize(
    ("layout", "seed"),
    [
        ({"nproc": 3, "micro_batch": 1}, STARVED_REDUCE),
        ({"nproc": 2, "shard": 1, "micro_batch": 2}, "late"),
        ({"nproc": 4, "shard": 2, "micro_batch": 1}, 12),
        ({"nproc": 2, "micro_batch": 1, "reshard_after_forward": "off"}, STARVED_GATHER),
        ({"nproc": 2, "tensor_parallel": 2, "recompute": "selective"}, 15),
        ({"nproc": 4, "tensor_parallel": 4}, "early"),  # each key head is on two ranks
        ({"nproc": 4, "tensor_parallel": 2, "micro_batch": 2, "recompute": "full"}, 18),
        ({"nproc": 2, "offload": "all", "offload_horizon": 1, "micro_batch": 2}, 21),
    ],
    ids=str,
)
def test_the_layout_does_not_change_the_result(sim_run, wanted, layout, seed):
    assert_follows(sim_run(**layout).train(env=order(seed)), wanted)


@pytest.mark.parametrize("ranks", [1, 2])
def test_bf16_state_and_gradients_stay_close_in_any_order(sim_run, wanted, ranks):
    narrow = {"precision": "bf16", "optimizer_state": "bf16", "grad_dtype": "bf16"}
    run = sim_run(nproc=ranks, micro_batch=2, **narrow).train()
    assert_follows_in_bf16(run, wanted)
    again = sim_run(nproc=ranks, micro_batch=2, offload="optimizer", **narrow)
    assert_identical(again.train(env=order(STARVED_REDUCE)), run)


@pytest.fixture(scope="module")
def resident(short, tmp_path_factory):
    options = short | {"nproc": 2, "micro_batch": 2, "precision": "bf16", "recompute": "none"}
    return Run(tmp_path_factory.mktemp("resident"), **options).train()


@pytest.mark.parametrize(
    ("recompute", "seed"),
    [
        ("none", STARVED_DOWNLOAD),
        ("none", STARVED_UPLOAD),
        ("selective", HASTY_UPLOAD),
        ("selective", "late"),
        ("full", HASTY_DOWNLOAD),
        pytest.param("full", 24, marks=pytest.mark.sanitize),
    ],
)
def test_recompute_and_offload_change_no_bit_when_copies_lag(resident, new_run, recompute, seed):
    saving = {"recompute": recompute, "offload": "all", "offload_horizon": 1}
    assert_identical(new_run(**resident.options | saving).train(env=order(seed)), resident)


@pytest.mark.parametrize(
    "saving",
    [{"save_mode": "async"}, {"save_mode": "async", "offload": "all"}, {"save_mode": "sync"}],
    ids=str,
)
def test_a_resumed_run_repeats_the_bits(resident, new_run, saving):
    """The checkpoint of step 1 is written while step 2 runs."""
    run = new_run(**resident.options | saving, save_every=1, deterministic=True).train(stop_after=2)
    run.train(env=order(27), resume=run.checkpoint(1))
    assert "at step 1," in run.log
    assert_identical(run, resident)


def test_a_checkpoint_moves_between_the_cpu_and_cuda(sim_run, wanted):
    run = sim_run(nproc=2).train(stop_after=1).train(device="cpu", nproc=1, stop_after=1).train()
    assert "at step 2," in run.log
    assert_follows(run, wanted)


@pytest.mark.parametrize("offload", ["none", "all"])
def test_all_memory_is_reserved_before_step_one_and_as_planned(sim_run, tmp_path, offload):
    """The counters are written whenever a step's result, or a checkpoint, leaves the device."""
    run = sim_run(nproc=2, micro_batch=2, offload=offload, save_every=1, save_mode="async")
    counters = tmp_path / "counters"
    run.train(env={"TESSERA_SIM_COUNTERS": counters, "TESSERA_SIM_COUNTERS_AT": "copy"})
    plan = report("plan", **run.options)
    lines = [json.loads(line) for line in counters.read_text().splitlines()]
    for device in (0, 1):
        *copies, last = (line for line in lines if line["device"] == device)
        training = [line for line in copies if "rope" in str(line["launches"])]
        starting = copies[-len(training) - 1]
        for key in ("device_allocations", "host_allocations"):
            assert last[key] == starting[key]
        assert training[-1]["device_synchronizations"] == training[0]["device_synchronizations"]
        assert last["pageable_copies"] == last["device_bytes"] == last["host_bytes"] == 0
        assert 0 < last["peak_device_bytes"] <= plan["device_bytes"]
        assert 0 < last["peak_host_bytes"] <= plan["host_bytes"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_free_memory_is_logged_after_the_first_step_of_each_launch(sim_run, ranks):
    """The GPU has 8.1 GiB, of which the run's workspace alone takes 32 MiB."""
    run, gpu = sim_run(nproc=ranks), {"TESSERA_SIM_MEMORY": (8 << 30) + (60 << 20)}
    for first in ("1", "2"):
        log = run.train(env=gpu, stop_after=int(first)).log
        ((free, step),) = re.findall(r"memory: (\S+) GiB free on the .*GPU after step (\d+)", log)
        assert (free, step) == ("8.0", first)


def test_fused_attention_is_chosen_checked_and_bound_as_the_engine_needs(sim_run, wanted):
    run = sim_run(nproc=2, tensor_parallel=2, precision="bf16", recompute="full", attention="cudnn")
    run.train(env={"TESSERA_SIM_CUDNN": "on"})
    assert "attention: cuDNN, backward in 1 piece" in run.log
    assert_follows_in_bf16(run, wanted)


@pytest.mark.sanitize
def test_generate_gives_the_cpus_text():
    asked = {"model": "tiny", "tokenizer": "bytes", "prompt": "Once", "max_new_tokens": 12}
    on_cpu, on_gpu = (
        tessera("generate", device=device, precision="fp32", temperature=1, **asked).stdout
        for device in ("cpu", "sim")
    )
    assert on_gpu == on_cpu
    assert len(set(on_gpu)) > 6
