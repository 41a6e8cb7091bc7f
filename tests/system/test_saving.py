"""When checkpoints are written, which are kept, and what a failing disk does."""

import os
import random
import shutil

import pytest
import reference
from product import (
    Fault,
    assert_identical,
    assert_same_arrays,
    command,
    contents,
    execute,
    report,
    tessera,
    wait_for,
)

ENDLESS = {"steps": 10**6, "seq_len": 4}


def test_background_and_foreground_saves_write_the_same_shards(new_run):
    modes = [new_run(nproc=2, save_every=1, keep=0, save_mode=m).train() for m in ("sync", "async")]
    assert modes[0].steps() == modes[1].steps() == list(range(1, 13))
    for path in modes[0].folder.glob("checkpoints/*/*.zst"):
        assert (
            path.read_bytes() == (modes[1].folder / path.relative_to(modes[0].folder)).read_bytes()
        )


def test_training_goes_on_beside_a_save_and_the_next_save_waits(new_run, group, tmp_path):
    run = new_run(save_every=4, keep=0)
    fault = Fault(tmp_path / "calls", "step-00000004.partial/shard", "hold")
    group.start(fault.prefix + run.command())
    wait_for(lambda: len(run.metrics()) >= 8)
    assert (len(run.metrics()), run.steps()) == (8, [])
    fault.release()
    assert group.statuses() == [0]
    assert_same_arrays(run.state(4), new_run().train(stop_after=4).state())
    assert run.steps() == [4, 8, 12]


def test_replicas_share_the_writing(new_run, one_rank):
    run = new_run(nproc=3, shard=1).train()
    whole = (one_rank.checkpoint() / "shard-00000.zst").stat().st_size
    sizes = [path.stat().st_size for path in run.checkpoint().glob("*.zst")]
    assert sizes == pytest.approx([whole / 3] * 3, rel=0.1)


def test_auto_saves_in_the_foreground_when_no_snapshot_fits(job, new_run):
    size = {"model": "llama-40m", "seq_len": 4, "global_batch": 1, "device": "cpu", "threads": 1}
    limit = report("plan", save_mode="sync", **size)["host_bytes"]
    run = new_run(host_memory=limit, steps=1, **size).train()
    assert "save mode: sync" in run.log
    assert "--save-mode sync" in run.refusal(save_mode="async")
    (checkpoint,) = report("inspect", run.folder)["checkpoints"]
    assert checkpoint["weights_stored_bytes"] < 0.85 * checkpoint["weights_raw_bytes"]


def test_small_tensors_compress_too(new_run):
    run = new_run(model="tiny", nproc=2, steps=2).train()
    (checkpoint,) = report("inspect", run.folder)["checkpoints"]
    assert checkpoint["weights_stored_bytes"] < 0.85 * checkpoint["weights_raw_bytes"]


def test_a_commit_is_synced_before_it_is_named(new_run, tmp_path):
    run, fault = new_run(steps=1), Fault(tmp_path / "calls", "checkpoints")
    execute(fault.prefix + run.command())
    steps = [call.split() for call in fault.calls() if call.startswith(("fsync", "rename"))]
    assert [(name[:5], os.path.basename(path)) for name, path in steps[-8:]] == [
        ("fsync", "shard-00000.zst"),
        ("fsync", ".step-00000001.partial"),
        ("fsync", "generation_config.json"),
        ("fsync", "tokenizer"),
        ("fsync", "manifest.json"),
        ("fsync", ".step-00000001.partial"),
        ("renam", ".step-00000001.partial"),
        ("fsync", "checkpoints"),
    ]


def test_control_files_save_and_stop(new_run, group):
    run = new_run(nproc=2, **ENDLESS)
    group.start(run.command())
    wait_for(run.metrics)
    (run.folder / "save").touch()
    wait_for(run.steps)
    (run.folder / "stop").touch()
    assert group.statuses() == [0]
    assert (run.status()["state"], run.status()["reason"]) == ("stopped", "the stop file")
    assert run.steps()[-1] == run.status()["step"] == len(run.metrics())
    assert run.train(stop_after=2).status()["reason"] == "--stop-after"


def test_the_clock_saves_and_stops(new_run, group):
    run = new_run(nproc=2, save_every_minutes=0.001, keep=0, **ENDLESS)
    group.start(run.command())
    wait_for(lambda: len(run.steps()) >= 2)
    group[0].terminate()
    assert group.statuses() == [75]
    assert run.train(max_runtime="1s").status()["reason"] == "--max-runtime"
    assert run.steps()[-1] == len(run.metrics())


def test_retention_keeps_the_newest_and_the_milestones(new_run):
    assert new_run(save_every=1, keep=2, keep_every=5).train().steps() == [5, 10, 11, 12]
    assert new_run(save_every=0).train().steps() == [12]


def test_retention_goes_by_step_and_spares_what_is_not_its_own(new_run, one_rank):
    run = new_run(save_every=2, keep=0).train(stop_after=8)
    folder = run.folder / "checkpoints"
    for name in ("notes", "step-00000002.bak", "step-2", "step-00000003"):
        (folder / name).mkdir()
        (folder / name / "mine.txt").write_text("keep this")
    shutil.copytree(new_run().train(stop_after=1).checkpoint(), folder / "step-00000001")
    foreign = {k: v for k, v in contents(folder).items() if "mine" in k.name or "01/" in str(k)}
    for path in folder.rglob("*"):
        os.utime(path, (random.Random(str(path.name)).randrange(2 * 10**9),) * 2)

    run.train(keep=1, resume=run.checkpoint(4), stop_after=1)
    names = {path.name for path in folder.iterdir()}
    assert {n for n in names if len(n) == 13} == {"step-00000001", "step-00000003", "step-00000005"}
    assert len(list((folder / "set-aside").iterdir())) == 2
    assert foreign.items() <= contents(folder).items()
    assert run.history() == one_rank.history()[:5]


def test_a_checkpoint_that_is_being_exported_is_not_deleted(new_run, group, tmp_path):
    run = new_run(save_every=1, keep=1).train(stop_after=2)
    wanted = run.weights()
    fault = Fault(tmp_path / "calls", "model.safetensors", "hold")
    group.start(fault.prefix + command("export", run.folder, out=tmp_path / "out", dtype="fp32"))
    fault.wait_until_held()
    assert run.train(stop_after=2).steps() == [2, 4]
    fault.release()
    assert group.statuses() == [0]
    assert_same_arrays(reference.weights_of(reference.load(tmp_path / "out")), wanted)
    assert run.train().steps() == [12]


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_failed_save_on_one_rank_is_given_up_on_all(new_run, group, tmp_path, mode):
    run = new_run(save_every=4, keep=0, save_mode=mode)
    fault = Fault(tmp_path / "calls", "step-00000008.partial/shard", "ENOSPC", 3)
    group.start_ranks(run.command(), 2, only=1, fault=fault)
    assert group.statuses() == [0, 0]
    assert "step 8 was not saved" in group.log()
    assert "No space left" in group.log()
    assert sorted(os.listdir(run.folder / "checkpoints")) == ["step-00000004", "step-00000012"]


def test_three_failed_saves_in_a_row_stop_the_run(new_run, one_rank, tmp_path):
    run = new_run(save_every=2, keep=1).train(stop_after=2)
    fault = Fault(tmp_path / "calls", ".partial/shard", "EIO", 1, 10**6)
    assert "3 checkpoints in a row" in execute(fault.prefix + run.command(), 1).stderr
    assert (run.status()["state"], run.steps()) == ("failed", [2])
    assert "Input/output error" in run.status()["reason"]
    assert_identical(run.train(), one_rank)


def test_a_disk_that_is_too_small_is_announced(new_run):
    assert "too little for" in new_run(keep=10**9, steps=1).train().log


def test_a_run_that_diverges_stops_without_saving_over_good_state(new_run):
    run = new_run(save_every=1, keep=2, max_skipped_steps=4).train(stop_after=2)
    run.train(1, lr=1e30, accept_changes=True)
    assert "4 steps in a row were not finite" in run.status()["reason"]
    assert run.steps() == [2, 3]
    tessera("inspect", run.folder, verify=True)


def test_a_shard_too_large_for_the_page_cache_s_window_loads_on_any_mesh(new_run):
    wide = {"model": "tiny", "model_set": "vocab_size=60000", "seq_len": 4, "steps": 2}
    run, whole = new_run(**wide).train(stop_after=1), new_run(**wide).train()
    assert (run.checkpoint() / "shard-00000.zst").stat().st_size > 48 * 2**20
    branch = new_run(resume=run.checkpoint(), nproc=2, **wide).train()
    assert_same_arrays(branch.state(1), run.state(1))
    assert_identical(run.train(), whole)
