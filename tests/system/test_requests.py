"""Each request is carried out once, history is set aside, and no signal changes the outcome."""

import json
import shutil
import signal

import checkpoint_format
import pytest
import reference
from product import (
    Fault,
    Run,
    assert_identical,
    assert_same_arrays,
    children,
    contents,
    deliver,
    execute,
    processes,
)


def set_aside_lines(run):
    paths = sorted(run.folder.glob("set-aside/metrics-*.jsonl"))
    return [[json.loads(line) for line in path.read_text().splitlines()] for path in paths]


@pytest.fixture
def rolled_back(new_run):
    """At step 8, after a roll-back to step 4 with another rate."""
    run = new_run(save_every=2, keep=0).train(stop_after=6)
    run.options |= {"resume": run.checkpoint(4), "accept_changes": True, "lr": 1e-3}
    return run.train(stop_after=4)


@pytest.mark.parametrize(
    "change",
    [{"lr": 2e-3}, {"lr": None}, {"steps": 10}, {"seed": 7}, {"precision": "bf16"}, "data"],
    ids=str,
)
def test_a_second_roll_back_with_other_settings_is_carried_out_once(rolled_back, tmp_path, change):
    run, abandoned = rolled_back, rolled_back.metrics()[4:]
    if change == "data":
        change = {"data": reference.make_tokens(tmp_path / "other.npy", seed=1)}
    run.options |= change
    assert run.train(stop_after=1).steps() == [2, 4, 5]
    assert set_aside_lines(run)[-1] == abandoned
    assert run.train(stop_after=1).steps() == [2, 4, 5, 6]


@pytest.mark.parametrize(
    "change", [{"nproc": 2}, {"steps": 20}, {"save_every": 1}, "moved"], ids=str
)
def test_a_roll_back_is_not_repeated_for_what_leaves_its_steps_alone(rolled_back, tmp_path, change):
    if change == "moved":
        change = {"data": shutil.copy(rolled_back.options["data"], tmp_path / "moved.npy")}
    rolled_back.options |= change
    assert rolled_back.train(stop_after=1).train(stop_after=1).steps()[-1] == 10
    assert "this --resume has been carried out" in rolled_back.log


@pytest.mark.parametrize("between", [{"resume": None, "lr": 3e-3}, {"reset": "optimizer"}], ids=str)
def test_a_request_is_new_again_after_another(rolled_back, between):
    wanted = rolled_back.state(6)
    rolled_back.train(stop_after=2, **between).train(stop_after=2)
    assert rolled_back.steps() == [2, 4, 6]
    assert_same_arrays(rolled_back.state(6), wanted)


def test_each_phase_resets_the_optimizer_once(new_run):
    run = new_run(stop_after=2).train()
    for lr, updates in ((1e-3, 2), (1e-3, 4), (2e-3, 2)):
        run.train(reset="optimizer,schedule", lr=lr)
        assert checkpoint_format.read_manifest(run.checkpoint())["updates"] == updates


def test_a_new_request_for_a_checkpoint_that_is_gone_is_refused(rolled_back):
    shutil.rmtree(rolled_back.checkpoint(4))
    assert "this is a new request" in rolled_back.refusal(lr=2e-3)


def test_resuming_from_a_backup_keeps_the_history_before_it(new_run, one_rank, tmp_path):
    run = new_run(save_every=2, keep=2).train(stop_after=2)
    backup = shutil.copytree(run.checkpoint(), tmp_path / "backup")
    later = run.train(stop_after=6).metrics()[2:]
    assert_identical(run.train(resume=backup), one_rank)
    assert set_aside_lines(run) == [later]


def test_a_roll_back_can_be_undone_without_mixing_the_two_histories(rolled_back, one_rank):
    run, abandoned = rolled_back, rolled_back.metrics()[4:]
    run.train(resume=run.folder / "checkpoints/set-aside/step-00000006", lr=5e-3)
    assert run.history() == one_rank.history()[:4] + one_rank.history()[6:]
    assert_same_arrays(
        run.state(6),
        checkpoint_format.read(run.options["resume"].parent / "set-aside/step-00000006"),
    )
    assert set_aside_lines(run)[-1] == abandoned


def test_another_run_s_checkpoint_sets_all_of_a_folder_s_history_aside(new_run, one_rank):
    run = new_run(lr=1e-3).train(stop_after=3)
    lines, state = run.metrics(), run.state()
    run.train(resume=one_rank.folder, lr=5e-3, steps=13, accept_changes=True)
    assert (run.column("step"), set_aside_lines(run)) == ([13], [lines])
    assert_same_arrays(
        checkpoint_format.read(run.folder / "checkpoints/set-aside/step-00000003"), state
    )


@pytest.mark.parametrize("source", ["checkpoint", "run"])
def test_a_killed_branch_restarts_after_its_parent_has_moved_on(
    new_run, one_rank, tmp_path, source
):
    parent = new_run(save_every=2, keep=1).train(stop_after=4)
    branch = new_run(resume=parent.checkpoint() if source == "checkpoint" else parent.folder)
    execute(Fault(tmp_path / "calls", "step-00000012", "kill").prefix + branch.command(), 137)
    assert parent.train().steps() == [12]
    assert branch.train().history() == one_rank.history()[4:]


def test_a_stop_request_outlives_a_kill_and_is_then_spent(new_run, tmp_path):
    run = new_run().train(stop_after=2)
    (run.folder / "stop").touch()
    execute(
        Fault(tmp_path / "calls", ".status.json.partial", "kill", 6).prefix + run.command(), 137
    )
    assert run.train().status()["reason"] == "the stop file"
    assert run.train().status()["state"] == "finished"


@pytest.mark.parametrize("limit", ["the stop file", "--stop-after"])
def test_a_signal_does_not_turn_a_stop_into_a_pause(new_run, group, tmp_path, limit):
    """Status 75 would have the job queued again, and run on past where it was to stop."""
    run = new_run(stop_after=2).train()
    if limit == "the stop file":
        (run.folder / "stop").touch()
    # Held before the first step's vote, or after the signals were read for the last step's.
    name, call = ("events.out", 1) if limit == "the stop file" else (run.folder / "save", 2)
    fault = Fault(tmp_path / "calls", name, "hold", call)
    process = group.start(fault.prefix + run.command())
    fault.wait_until_held()
    deliver(children(process.pid)[0], signal.SIGTERM)
    fault.release()
    assert group.statuses() == [0]
    assert (run.status()["state"], run.status()["reason"]) == ("stopped", limit)


def signal_during_evaluation(run, group, tmp_path):
    """Of step 4, shortly before the last read of its data."""
    count = Fault(tmp_path / "calls", "long.npy")
    copy = shutil.copytree(run.folder, tmp_path / "copy")
    with processes(copy) as trial:
        words = run.command(out=copy, export=tmp_path / "third", stop_after=3)
        trial.start_ranks(words, 2, only=0, fault=count)
        assert trial.statuses() == [0, 0]
    fault = Fault(tmp_path / "held", "long.npy", "hold", len(count.calls()) - 40)
    group.start_ranks(run.command(), 2, only=0, fault=fault)
    fault.wait_until_held()
    group[1].terminate()
    fault.release()
    assert group.statuses() == [75, 75]
    assert "while step 4 was evaluated" in group.log()


@pytest.mark.parametrize(
    "flags",
    [{"target_loss": 100}, {"keep_best": True, "export_best": True}, {"steps": 4}],
    ids=["target", "best", "last step"],
)
def test_an_evaluation_that_a_signal_cuts_short_is_made_up(new_run, group, tmp_path, flags):
    long = reference.make_tokens(tmp_path / "long.npy", count=3000, seed=1)
    flags = flags | {"eval_data": long, "test_data": long, "eval_every": 4, "micro_batch": 1}
    whole, run = (new_run(export=tmp_path / name, **flags) for name in ("whole", "broken"))
    whole.train(nproc=2)
    run.train(nproc=2, stop_after=1)
    signal_during_evaluation(run, group, tmp_path)
    assert (run.steps()[-1], run.status()["state"]) == (4, "interrupted")
    assert not (tmp_path / "broken").exists()

    assert_identical(run.train(nproc=2), whole)
    assert run.status() == whole.status()
    for key in ("eval_loss", "eval_accuracy", "test_loss"):
        assert [m.get(key) for m in run.metrics()] == [m.get(key) for m in whole.metrics()]
    weights = [(tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "broken")]
    assert weights[0] == weights[1]
    before = contents(run.folder)
    assert "eval at step" not in run.train(nproc=2).log
    assert contents(run.folder) == before


def test_a_stop_does_not_give_a_diverging_run_more_steps(new_run):
    whole, run = (new_run(lr=1e30, max_skipped_steps=5) for _ in range(2))
    whole.train(1)
    run.train(stop_after=4).train(1)
    assert run.status() == whole.status()


def test_a_roll_back_is_the_same_request_after_the_project_has_moved(job, tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    run = Run("run", **job, save_every=2).train(stop_after=4)
    run.train(resume=run.checkpoint(2), stop_after=3)
    monkeypatch.chdir((tmp_path / "project").rename(tmp_path / "moved"))
    assert run.train(resume=run.checkpoint(2), stop_after=3).steps()[-1] == 8


def test_a_link_that_follows_its_run_is_one_request_and_a_new_copy_another(new_run, tmp_path):
    parent, latest = new_run(keep=1, stop_after=2).train(), tmp_path / "latest"
    latest.symlink_to(parent.checkpoint())
    backup = shutil.copytree(parent.checkpoint(), tmp_path / "backup")
    linked, copied = (new_run(resume=path, stop_after=1).train() for path in (latest, backup))
    parent.train().train()
    assert linked.train().steps()[-1] == copied.train().steps()[-1] == 4
    latest.unlink()
    latest.symlink_to(parent.checkpoint())
    shutil.rmtree(backup)
    shutil.copytree(parent.checkpoint(), backup)
    assert (linked.train().steps()[-1], copied.train().steps()[-1]) == (5, 7)


def test_a_longer_branch_carries_on_although_its_warm_up_grows_with_it(new_run):
    parent = new_run().train(stop_after=2)
    flags = {"warmup_steps": None, "warmup_fraction": 0.25, "accept_changes": True}
    branch = new_run(resume=parent.folder, **flags).train()
    assert branch.train(steps=24, stop_after=1).steps()[-1] == 13
