"""What a cluster's file system does to a run is found out, or waited out, before step 1."""

import fcntl
import os
import signal

import pytest
from product import BUILD, Fault, assert_identical, children, contents, execute, free_port


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("".join(f"{number}\n" for number in range(999)))
    return {"model": "tiny", "data": tmp_path / "text.txt", "steps": 3}


@pytest.mark.parametrize("second_host", ["empty", "has the folder", "with text"])
def test_a_folder_that_is_not_shared_is_refused_before_step_1(
    new_run, group, text, tmp_path, second_host
):
    (tmp_path / "disk").mkdir()
    run = new_run(**text if second_host == "with text" else {})
    run.folder = run.options["out"] = tmp_path / "disk/run"
    script = f"mount -t tmpfs local {tmp_path / 'disk'}"
    if second_host == "has the folder":
        script += f" && mkdir -p {run.folder}/checkpoints"
    alone = ["unshare", "--map-root-user", "--mount", "sh", "-c", f'{script} && exec "$@"', "sh"]
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    group.start(run.command(), job | {"RANK": 0})
    group.start(alone + run.command(), job | {"RANK": 1})
    assert group.statuses() == [2, 2]
    assert "all ranks must share" in group.log(0)
    assert run.metrics() == []
    assert list(run.folder.glob("checkpoints/*")) == []


@pytest.mark.parametrize("call", ["rename", "fsync"])
def test_a_folder_that_cannot_take_a_save_is_refused_and_left_as_it_was(new_run, tmp_path, call):
    run = new_run(stop_after=2).train()
    count = Fault(tmp_path / "calls", ".rehearsal")
    execute(count.prefix + run.command())
    number = 1 + [line.startswith(call) for line in count.calls()].index(True)
    before = contents(run.folder)
    fault = Fault(tmp_path / "calls", ".rehearsal", "EIO", number)
    log = execute(fault.prefix + run.command(resume=run.checkpoint(2)), 2).stderr
    assert "no checkpoint can be saved" in log
    assert contents(run.folder) == before


@pytest.mark.parametrize("data", ["tokens", "text"])
def test_a_rank_waits_for_a_folder_that_it_cannot_see_yet(new_run, group, text, data):
    run = new_run(save_every=1, **text if data == "text" else {"steps": 3})
    stale = {"LD_PRELOAD": BUILD / "tests/system/libstale_lookups.so", "STALE_NAME": run.folder}
    group.start_ranks(run.command(), 2, stale | {"STALE_SECONDS": 1}, only=1)
    assert group.statuses() == [0, 0], group.log()
    assert run.steps() == [1, 2, 3]


def test_a_lock_that_a_dead_host_holds_is_taken_over(new_run, one_rank):
    run = new_run().train(stop_after=2)
    with (run.folder / ".lock").open("r+") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "shows no life" in run.train(timeout=4).log
    assert_identical(run, one_rank)


def test_a_job_that_was_only_frozen_writes_nothing_once_its_folder_is_taken(
    new_run, group, tmp_path
):
    run = new_run(save_mode="sync", save_every=4)
    fault = Fault(tmp_path / "calls", "step-00000008.partial/shard", "hold", 2)
    group.start(fault.prefix + run.command())
    fault.wait_until_held()
    (frozen,) = children(group[0].pid)
    os.kill(frozen, signal.SIGSTOP)
    try:
        run.train(timeout=4, stop_after=1)
        before = contents(run.folder)
    finally:
        fault.release()
        os.kill(frozen, signal.SIGCONT)
    assert group.statuses() == [1]
    assert "another job has taken" in group.log()
    assert contents(run.folder) == before


def test_a_job_that_is_busy_with_something_else_keeps_its_lock(new_run, group, tmp_path):
    run = new_run().train(stop_after=2)
    fault = Fault(tmp_path / "calls", "step-00000002/shard", "hold")
    group.start(fault.prefix + run.command())
    fault.wait_until_held()
    assert "another job is running" in run.refusal()
    fault.release()
    assert group.statuses() == [0]


def test_a_job_that_found_the_folder_new_gives_way_to_one_that_used_it(new_run, group, tmp_path):
    run = new_run()
    fault = Fault(tmp_path / "calls", "model.safetensors", "hold")
    group.start(fault.prefix + run.command())
    fault.wait_until_held()
    before = contents(run.train().folder)
    fault.release()
    assert group.statuses() == [2]
    assert contents(run.folder) == before
