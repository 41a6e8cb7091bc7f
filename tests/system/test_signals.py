"""A signal gives status 75 on every rank from the process's start, and loses nothing."""

import os
import pty
import re
import signal
import subprocess
from pathlib import Path

import pytest
from product import (
    PATIENCE,
    Fault,
    assert_identical,
    children,
    contents,
    environment,
    errors,
    free_port,
    wait_for,
)

SIGNALS = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP]
ENDLESS = {"steps": 10**6}


def meeting(ranks):
    return {"WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}


def has_all_signals(task, field):
    mask = re.search(rf"{field}:\s*(\w+)", Path(f"/proc/{task}/status").read_text())[1]
    return all(int(mask, 16) >> (number - 1) & 1 for number in SIGNALS)


def catches_signals(pid):
    return has_all_signals(pid, "SigCgt")


@pytest.mark.parametrize("number", SIGNALS, ids=lambda number: number.name)
@pytest.mark.parametrize(
    "place",
    [{"RANK": 0}, {"RANK": 1}, {"RANK": 0, "TORCHELASTIC_USE_AGENT_STORE": True}],
    ids=["for-rank-1", "for-rank-0", "for-the-store"],
)
def test_a_rank_that_waits_stops(new_run, group, place, number):
    run = new_run()
    rank = group.start(run.command(), meeting(2) | place)
    wait_for(lambda: catches_signals(rank.pid))
    rank.send_signal(number)
    assert group.statuses() == [75]
    assert f"interrupted by {number.name}" in group.log()
    assert not errors(group.log())
    assert not run.folder.exists()


def test_a_signal_to_one_rank_ends_the_meeting_for_all(new_run, group):
    """Two jobs at once, each without its last rank. In one, rank 0 gets the signal."""
    for _ in range(2):
        run, shared = new_run(), meeting(4)
        for rank in range(3):
            group.start(run.command(), shared | {"RANK": rank})
    for index in (1, 2, 4, 5):
        wait_for(lambda index=index: "that have not yet joined" in group.log(index))
    group[0].terminate()
    group[5].terminate()
    assert group.statuses() == [75] * 6, group.log()
    assert not errors(group.log())


def test_nproc_stops_before_it_has_started_its_ranks(new_run, group, tmp_path):
    (tmp_path / "flags.yaml").write_text("nproc: 2\n")
    fault = Fault(tmp_path / "calls", "flags.yaml", "hold")
    group.start(fault.prefix + new_run(config=tmp_path / "flags.yaml").command())
    fault.wait_until_held()
    group[0].terminate()
    assert group.statuses() == [75]


@pytest.mark.parametrize("host", [0, 1])
@pytest.mark.parametrize("target", ["parent", "rank"])
def test_a_host_whose_ranks_wait_for_another_stops(new_run, group, host, target):
    parent = group.start(new_run(nproc=2).command(), meeting(2) | {"RANK": host})
    wait_for(lambda: len(children(parent.pid)) == 2)
    os.kill(parent.pid if target == "parent" else children(parent.pid)[1], signal.SIGHUP)
    assert group.statuses() == [75], group.log()


@pytest.mark.sanitize
@pytest.mark.parametrize(("stuck", "target"), [(0, 0), (0, 1), (1, 0)])
def test_ranks_that_load_a_checkpoint_stop_and_change_nothing(
    new_run, group, tmp_path, stuck, target
):
    run = new_run().train(nproc=2, stop_after=3)
    before = contents(run.folder / "checkpoints"), run.status(), run.metrics()
    fault = Fault(tmp_path / "calls", "shard-0000", "hold")
    group.start_ranks(run.command(), 2, only=stuck, fault=fault)
    fault.wait_until_held()
    group[target].terminate()
    assert group.statuses() == [75, 75], group.log()
    assert not errors(group.log())
    assert (contents(run.folder / "checkpoints"), run.status(), run.metrics()) == before
    assert_identical(run.train(nproc=2), new_run().train(nproc=2))


@pytest.mark.parametrize("nproc", [1, 2])
@pytest.mark.parametrize("opener", [pty.openpty, os.pipe], ids=["terminal", "pipe"])
def test_a_hangup_saves_although_the_log_is_gone(new_run, group, opener, nproc):
    run = new_run(nproc=nproc, log_every=1000, **ENDLESS)
    reader, writer = opener()
    group.append(subprocess.Popen(run.command(), env=environment(), stdout=writer, stderr=writer))
    os.close(writer)
    wait_for(lambda: (run.folder / "status.json").exists())
    os.close(reader)
    wait_for(run.metrics)
    group[0].send_signal(signal.SIGHUP)
    assert group[0].wait(PATIENCE) == 75
    assert run.status()["reason"] == "SIGHUP"
    assert run.steps() == [len(run.metrics())]


@pytest.mark.parametrize("nproc", [1, 2])
def test_under_nohup_a_hangup_is_ignored(new_run, group, nproc):
    run = new_run(nproc=nproc, **ENDLESS)
    job = group.start(["nohup", *run.command()])
    wait_for(run.metrics)
    for pid in (job.pid, *children(job.pid)):
        os.kill(pid, signal.SIGHUP)
    (run.folder / "stop").touch()
    assert group.statuses() == [0]
    assert run.status()["state"] == "stopped"


def test_no_handler_runs_on_a_thread_that_multiplies(new_run, group):
    """In fp32, oneDNN's stack may then be a buffer on the heap, with no room for a handler."""
    run = new_run(precision="fp32", threads=2, **ENDLESS)
    job = group.start(run.command())
    wait_for(run.metrics)
    threads = [int(name) for name in os.listdir(f"/proc/{job.pid}/task")]
    (taker,) = [thread for thread in threads if not has_all_signals(thread, "SigBlk")]
    assert taker != job.pid
    for _ in range(300):
        job.send_signal(signal.SIGTERM)
    assert group.statuses() == [75]
    assert run.steps() == [len(run.metrics())]
