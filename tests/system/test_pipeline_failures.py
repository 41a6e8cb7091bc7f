"""Signals and requests in a pipeline, and stages that die or stall."""

import os
import signal

import pytest
import reference
from product import Fault, assert_identical, children, errors, wait_for
from test_pipeline import DEVICES

HOST = os.uname().nodename
THREE_STAGES = {"pipeline_parallel": 3}
TWO_CHUNKS = {"pipeline_parallel": 2, "pipeline_chunks": 2}
# Opening a file takes some dozens of calls and a row takes one, so these are far from either end.
MICRO_BATCHES, READ_IN_STEP_2, READ_IN_EVALUATION = 80, 150, 100


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"num_hidden_layers": 4, "hidden_size": 16, "intermediate_size": 24}
    return reference.make_model(tmp_path_factory.mktemp("model"), **sizes)


@pytest.fixture
def staged(new_run, model):
    flags = {"model": model, "seq_len": 4, "micro_batch": 1, "steps": 10**6}
    return lambda **changes: new_run(**flags | changes)


def signal_when_held(process, fault, number=signal.SIGTERM):
    fault.wait_until_held()
    os.kill(children(process.pid)[0], number)
    fault.release()


@pytest.mark.sampled(1, core=lambda mesh, ranks, victim: ranks == 3 and victim == 2)
@pytest.mark.parametrize(
    ("mesh", "ranks", "victim"),
    [
        pytest.param(THREE_STAGES, 3, 0, id="first of three"),
        pytest.param(THREE_STAGES, 3, 2, id="last of three"),
        pytest.param(TWO_CHUNKS, 2, 1, id="chunks"),
        pytest.param(
            TWO_CHUNKS | {"freeze": ["*embed*", "*layers.0.*", "*layers.1.*"]}, 2, 1, id="frozen"
        ),
        pytest.param({"pipeline_parallel": 2, "tensor_parallel": 2}, 4, 1, id="tensor"),
        pytest.param(TWO_CHUNKS | {"device": "sim"}, 2, 1, id="sim", marks=pytest.mark.simulator),
    ],
)
def test_a_signal_to_one_stage_drops_the_step_on_all(staged, group, tmp_path, mesh, ranks, victim):
    flags = mesh | {"global_batch": MICRO_BATCHES, "deterministic": True}
    run = staged(**flags)
    fault = Fault(tmp_path / "calls", "tokens.npy", "hold", READ_IN_STEP_2)
    group.start_ranks(run.command(), ranks, only=victim, fault=fault)
    signal_when_held(group[victim], fault, signal.SIGUSR1)
    assert group.statuses() == [75] * ranks, group.log()
    assert (run.steps(), run.status()["reason"]) == ([1], "SIGUSR1")
    unbroken = staged(**flags).train(nproc=ranks, stop_after=2)
    assert_identical(run.train(nproc=ranks, stop_after=1), unbroken)


def test_a_stop_that_was_asked_for_within_a_step_stands_beside_a_signal(staged, group, tmp_path):
    run = staged(global_batch=MICRO_BATCHES, **THREE_STAGES)
    fault = Fault(tmp_path / "calls", "tokens.npy", "hold", READ_IN_STEP_2)
    group.start_ranks(run.command(), 3, only=1, fault=fault)
    fault.wait_until_held()
    (run.folder / "stop").touch()
    signal_when_held(group[1], fault)
    assert group.statuses() == [0, 0, 0], group.log()
    assert (run.steps(), run.status()["reason"]) == ([1], "the stop file")


@pytest.mark.sampled(1, core=lambda mesh, ranks: False)
@pytest.mark.parametrize(("mesh", "ranks"), [(THREE_STAGES, 3), (TWO_CHUNKS, 4)], ids=str)
def test_a_signal_to_the_last_stage_cuts_an_evaluation_short(staged, group, tmp_path, mesh, ranks):
    long = reference.make_tokens(tmp_path / "long.npy", count=800)
    run = staged(steps=2, test_data=long, **mesh)
    fault = Fault(tmp_path / "calls", "long.npy", "hold", READ_IN_EVALUATION)
    group.start_ranks(run.command(), ranks, only=ranks - 1, fault=fault)
    signal_when_held(group[-1], fault)
    assert group.statuses() == [75] * ranks, group.log()
    assert run.steps() == [2]
    assert "while step 2 was evaluated" in group.log()
    assert run.train(nproc=ranks).status()["state"] == "finished"


def test_a_signal_during_a_save_stops_all_stages_at_one_step(staged, group, tmp_path):
    run = staged(save_every=2, save_mode="sync", **THREE_STAGES)
    fault = Fault(tmp_path / "calls", "step-00000002.partial/shard", "hold")
    group.start_ranks(run.command(), 3, only=1, fault=fault)
    signal_when_held(group[1], fault)
    assert group.statuses() == [75, 75, 75], group.log()
    assert run.steps()[-1] == run.status()["step"] == len(run.metrics()) <= 3


def test_the_save_and_stop_files_and_the_clock_reach_every_stage(staged, group):
    run = staged(global_batch=9, **TWO_CHUNKS)
    group.start_ranks(run.command(), 2)
    wait_for(run.metrics)
    (run.folder / "save").touch()
    wait_for(run.steps)
    (run.folder / "stop").touch()
    assert group.statuses() == [0, 0], group.log()
    assert run.status()["reason"] == "the stop file"
    assert run.train(nproc=2, max_runtime="0.3").status()["reason"] == "--max-runtime"
    assert run.column("step") == list(range(1, run.steps()[-1] + 1))


@pytest.mark.sampled(1, core=lambda device, victim: victim == 1)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("victim", [0, 1, 2])
def test_a_dead_stage_is_named_and_ends_the_job(staged, group, device, victim):
    run = staged(device=device, **THREE_STAGES)
    group.start_ranks(run.command(), 3)
    wait_for(run.metrics)
    group[victim].kill()
    assert sorted(group.statuses(10)) == [-signal.SIGKILL, 1, 1]
    (message,) = errors(group.log())
    for cause in (message, run.status()["reason"]):
        assert f"rank {victim} on {HOST} (pipeline stage {victim}) died in " in cause


@pytest.mark.sampled(1, core=lambda device, victim: False)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("victim", [0, 2])
def test_a_frozen_rank_is_named_with_its_stages(staged, group, device, victim):
    run = staged(device=device, timeout=4, **TWO_CHUNKS)
    group.start_ranks(run.command(), 4)
    wait_for(run.metrics)
    group[victim].send_signal(signal.SIGSTOP)
    assert [process.wait(60) for process in group if process is not group[victim]] == [1, 1, 1]
    group[victim].kill()
    stages = "1, 3" if victim else "0, 2"
    named = f"rank {victim} on {HOST} (pipeline stages {stages}) has stalled in "
    assert named in run.status()["reason"]


def test_a_stage_that_hangs_on_its_disk_is_named_and_not_those_that_wait_for_it(
    staged, group, tmp_path
):
    """Rank 0 looks at its folder's lock before each micro-batch. Its heartbeat goes on, and it has
    begun more micro-batches than any other."""
    run = staged(global_batch=MICRO_BATCHES, timeout=4, **THREE_STAGES)
    fault = Fault(tmp_path / "calls", "/.lock", "hold", MICRO_BATCHES)
    group.start_ranks(run.command(), 3, only=0, fault=fault)
    assert group.statuses() == [1, 1, 1]
    named = f"rank 0 on {HOST} (pipeline stage 0) has stalled in forward and backward"
    assert named in run.status()["reason"]
