"""A run saves and stops before Slurm ends its job, with no signal."""

import signal
import time

import pytest
from product import Fault, assert_identical, wait_for, warnings

ENDLESS = {"steps": 10**6}
REASON = "Slurm's time limit"


def ending_in(seconds):
    return {"SLURM_JOB_END_TIME": int(time.time()) + seconds}


def test_a_job_with_25_seconds_left_trains_and_saves_in_time(new_run):
    env = ending_in(25)
    run = new_run(**ENDLESS).train(75, env)
    assert time.time() < env["SLURM_JOB_END_TIME"]
    assert (run.status()["state"], run.status()["reason"]) == ("interrupted", REASON)
    step = len(run.metrics())
    assert run.steps() == [1, step]  # the first was to time a save
    assert run.train(env=ending_in(3600), stop_after=1).steps() == [1, step, step + 1]


def test_a_slow_save_or_step_moves_the_deadline_forward(new_run, group, tmp_path):
    """Three more of either would not fit in what is left, so both runs stop at once."""
    saving = new_run(save_every=2, save_mode="sync", **ENDLESS)
    stepping = new_run(**ENDLESS)
    fault = Fault(tmp_path / "calls", "step-00000002.partial/shard", "hold")
    group.start(fault.prefix + saving.command(), ending_in(50))
    group.start(stepping.command(), ending_in(50))
    wait_for(stepping.metrics)
    group[1].send_signal(signal.SIGSTOP)
    fault.wait_until_held()
    time.sleep(11)
    reached = len(stepping.metrics())
    fault.release()
    group[1].send_signal(signal.SIGCONT)
    assert group.statuses() == [75, 75]
    assert saving.steps()[-1] <= 3
    assert reached <= stepping.steps()[-1] <= reached + 8  # the host runs ahead of its reports


@pytest.mark.parametrize(
    "flags",
    [
        {"global_batch": 10**6, "micro_batch": 1},
        {"eval_data": "synthetic", "eval_batches": 10**7},
    ],
    ids=["step", "evaluation"],
)
def test_work_that_outlasts_the_job_is_dropped(new_run, group, flags):
    run = new_run(data="synthetic", model="tiny", **flags)
    group.start_ranks(run.command(), 2, env=ending_in(3), only=1)
    assert group.statuses() == [75, 75], group.log()
    assert REASON in group.log()
    assert not run.metrics()


def test_a_run_that_ends_first_is_not_changed(new_run, one_rank):
    run = new_run().train(env=ending_in(3600))
    assert not warnings(run.log)
    assert_identical(run, one_rank)


def test_max_runtime_still_stops_with_status_0(new_run):
    run = new_run(max_runtime="0.3", **ENDLESS).train(env=ending_in(3600))
    assert run.status()["reason"] == "--max-runtime"


@pytest.mark.parametrize("flags", [{"max_runtime": 0}, {"save_mode": "off"}], ids=str)
def test_a_run_may_go_without_the_deadline(new_run, group, flags):
    run, env = new_run(**ENDLESS, **flags), ending_in(2)
    group.start(run.command(), env)
    wait_for(lambda: time.time() > env["SLURM_JOB_END_TIME"] and run.metrics())
    (run.folder / "stop").touch()
    assert group.statuses() == [0]


@pytest.mark.parametrize(
    ("value", "words"), [(1000, "in the past"), ("2026-10-04T00:00:00", "not a time")]
)
def test_an_end_that_cannot_be_true_is_left_out(new_run, one_rank, value, words):
    run = new_run().train(env={"SLURM_JOB_END_TIME": value})
    (warning,) = warnings(run.log)
    assert words in warning
    assert_identical(run, one_rank)
