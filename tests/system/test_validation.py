"""Evaluation during training."""

import numpy as np
import pytest
import reference
from product import Fault, assert_identical, contents, report, tessera

# Opening a file takes some dozens of calls, and each of two ranks then reads 150 rows.
LONG_SET, READ_IN_EVALUATION = 7200, 120


@pytest.fixture(scope="module")
def sets(job, tmp_path_factory):
    """Two samples of the training data's kind, and seven of another, which training makes worse."""
    folder = tmp_path_factory.mktemp("sets")
    np.save(folder / "near.npy", np.load(job["data"])[-50:])
    return folder / "near.npy", reference.make_tokens(folder / "far away.npy", count=170, seed=1)


def evaluated(run, key="eval_loss"):
    return {line["step"]: line[key] for line in run.metrics() if key in line}


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param({}, marks=pytest.mark.sanitize),
        {"nproc": 6, "tensor_parallel": 2, "recompute": "full", "offload": "all"},
        {"nproc": 4, "pipeline_parallel": 2, "micro_batch": 1},
        pytest.param({"nproc": 3, "device": "sim", "offload": "all"}, marks=pytest.mark.simulator),
    ],
    ids=["one rank", "mesh", "pipeline", "simulator"],
)
def test_every_set_scores_as_eval_does_and_training_is_undisturbed(job, new_run, sets, layout):
    """There are fewer samples than ranks, and the model has dropout."""
    layout = layout | {"model_set": "attention_dropout=0.1", "shuffle": "on", "steps": 5}
    named = {"eval_data": [f"own={sets[0]}", sets[1]], "test_data": sets[1], "eval_every": 3}
    run, plain = new_run(save_every=3, **named, **layout).train(), new_run(**layout).train()
    assert_identical(run, plain)
    assert run.column("shard_bytes") == plain.column("shard_bytes")

    flags = {key: job[key] for key in ("seq_len", "precision", "device")}
    keys = {"eval": sets[0], "eval_own": sets[0], "eval_far_away": sets[1], "test": sets[1]}
    for key, data in keys.items():
        assert list(evaluated(run, f"{key}_loss")) == ([5] if key == "test" else [3, 5])
        for step in evaluated(run, f"{key}_loss"):
            wanted = report("eval", model=run.checkpoint(step), data=data, **flags)
            for name in ("loss", "accuracy", "tokens"):
                assert run.metrics()[step - 1][f"{key}_{name}"] == pytest.approx(wanted[name], 1e-5)
        if key != "test":
            wanted = report("eval", model=job["model"], data=data, **flags)["loss"]
            assert evaluated(run, f"initial_{key}_loss") == {1: pytest.approx(wanted, 1e-5)}
    assert not evaluated(run, "initial_test_loss")


def test_several_test_sets_are_scored_whole_under_their_names(job, new_run, sets):
    run = new_run(test_data=[f"own={sets[0]}", sets[1]], split="8,0,2", eval_batches=1, steps=3)
    run.train(stop_after=1).train()
    flags = {key: job[key] for key in ("seq_len", "precision", "device")}
    for key, data in {"test_own": sets[0], "test_far_away": sets[1]}.items():
        wanted = report("eval", model=run.checkpoint(), data=data, **flags)
        assert evaluated(run, f"{key}_loss") == {3: pytest.approx(wanted["loss"], 1e-5)}
        assert evaluated(run, f"{key}_tokens") == {3: wanted["tokens"]}
    assert list(evaluated(run, "test_loss")) == [3]
    assert len(report("inspect", run.folder, step=2)["samples"]) == job["global_batch"]
    assert "as in --test-data NAME=PATH" in run.refusal(test_data=[sets[0], sets[0]])


def test_the_initial_loss_is_transformers_and_is_measured_once(job, new_run, sets):
    run = new_run(eval_data=sets[1], eval_every=0).train(stop_after=2)
    wanted = reference.loss_of(reference.load(job["model"]), np.load(sets[1]), range(7), 24).item()
    initial = run.metrics()[0]["initial_eval_loss"]
    assert initial == pytest.approx(wanted, 1e-5)
    assert f"eval at step 0: loss {initial:.4f}" in run.log
    assert "at step 0" not in run.train().log
    assert f"initial_eval_loss: {initial:.4f}" in run.log
    assert run.column("step") == list(range(1, 13))
    assert (evaluated(run, "initial_eval_loss"), list(evaluated(run))) == ({1: initial}, [12])
    assert report("inspect", run.checkpoint())["initial_eval_loss"] == initial
    assert "at step 0" not in new_run(test_data=sets[0], steps=3).train().log


def test_targets_and_the_best_step_ignore_the_initial_loss(new_run, sets):
    run = new_run(eval_data=sets[1], eval_every=0, keep_best=True).train()
    initial, last = run.metrics()[0]["initial_eval_loss"], run.metrics()[-1]["eval_loss"]
    assert initial < last
    assert (run.folder / "checkpoints/best").resolve() == run.checkpoint(12)
    run = new_run(eval_data=sets[1], eval_every=0, target_loss=(initial + last) / 2).train()
    assert (run.status()["step"], run.status()["reason"]) == (12, None)


@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_a_run_that_ends_in_its_initial_evaluation_starts_afresh(new_run, group, tmp_path, ending):
    long = reference.make_tokens(tmp_path / "long.npy", count=LONG_SET)
    flags = {"eval_data": long, "micro_batch": 1, "eval_every": 0, "steps": 3}
    run, fault = new_run(**flags), Fault(tmp_path / "calls", "long.npy", "hold", READ_IN_EVALUATION)
    group.start_ranks(run.command(), 2, only=0, fault=fault)
    fault.wait_until_held()
    getattr(group[1], ending)()
    fault.release()
    assert group.statuses() == ([75, 75] if ending == "terminate" else [1, -9])
    assert (run.steps(), run.metrics(), "eval at" in group.log()) == ([], [], False)
    whole = new_run(nproc=2, **flags).train()
    assert_identical(run.train(nproc=2), whole)
    assert evaluated(run, "initial_eval_loss") == evaluated(whole, "initial_eval_loss") != {}


def test_a_split_is_validated_on_the_way_and_tested_at_the_end(new_run):
    run = new_run(split="90,5,5", eval_batches=2).train()
    assert evaluated(run, "eval_tokens") == dict.fromkeys(range(2, 13, 2), 2 * 5 * 24)
    assert evaluated(run, "test_tokens") == {12: 999 // 24 * 24}


@pytest.mark.parametrize("name", ["loss", "accuracy"])
def test_a_target_finishes_the_run_for_good(new_run, sets, tmp_path, name):
    flags = {"eval_data": sets[0], "eval_every": 1, "test_data": sets[1]}
    scores = evaluated(new_run(**flags).train(), f"eval_{name}")
    met = [t for t, s in scores.items() if (s <= scores[6] if name == "loss" else s >= scores[6])]
    run = new_run(export=tmp_path / "model", **flags, **{f"target_{name}": scores[6]}).train()
    assert 1 < met[0] <= 6
    assert (run.steps(), list(evaluated(run, "test_loss"))) == (met[:1], met[:1])
    assert (run.status()["state"], run.status()["reason"]) == ("finished", f"--target-{name}")
    reference.load(tmp_path / "model")
    before = contents(run.folder)
    assert "already finished" in run.train().log
    assert contents(run.folder) == before
    assert run.train(**{f"target_{name}": None}).steps()[-1] == 12


def test_the_best_step_is_kept_through_resumes_and_a_roll_back(new_run, sets, tmp_path):
    run = new_run(eval_data=sets[1], eval_every=1, keep_best=True, keep=1, keep_every=1000)
    scores = evaluated(run.train(stop_after=8).train(save_every=1))
    best, link = min(scores, key=scores.get), run.folder / "checkpoints/best"
    assert best < 8
    assert (run.steps(), link.resolve()) == ([best, 12], run.checkpoint(best))
    tessera("export", link, out=tmp_path / "best")

    run.train(eval_data=sets[0], resume=run.checkpoint(best), stop_after=1)
    assert (run.steps(), link.resolve()) == ([best, best + 1], run.checkpoint(best + 1))


def test_resuming_from_the_best_link_applies_once_although_it_moves(new_run, sets):
    run = new_run(eval_data=sets[0], eval_every=2, keep_best=True).train(stop_after=3)
    link = run.folder / "checkpoints/best"
    assert run.train(resume=link, stop_after=3).steps()[-1] == 5
    assert link.resolve() == run.checkpoint(4)
    assert run.train(resume=link, stop_after=3).steps()[-1] == 8


def test_keep_best_starts_again_if_the_best_step_was_not_saved(new_run, sets):
    run = new_run(eval_data=sets[1], eval_every=1).train(stop_after=8)
    assert "starts again" in run.train(keep_best=True).log
    later = {step: loss for step, loss in evaluated(run).items() if step > 8}
    assert (run.folder / "checkpoints/best").resolve() == run.checkpoint(min(later, key=later.get))


def test_a_signal_during_an_evaluation_saves_its_step_on_all_ranks(job, new_run, group, tmp_path):
    long = reference.make_tokens(tmp_path / "long.npy", count=LONG_SET)
    run = new_run(eval_data=long, eval_every=4, micro_batch=1).train(nproc=2, stop_after=1)
    fault = Fault(tmp_path / "calls", "long.npy", "hold", READ_IN_EVALUATION)
    group.start_ranks(run.command(), 2, only=0, fault=fault)
    fault.wait_until_held()
    group[1].terminate()
    fault.release()
    assert group.statuses() == [75, 75]
    assert (run.steps(), evaluated(run)) == ([1, 4], {})
    assert "while step 4 was evaluated" in group.log()
    assert_identical(run.train(nproc=2), new_run(nproc=2, micro_batch=1).train())


def test_evaluation_that_makes_no_sense_is_refused(new_run, sets):
    run = new_run()
    assert "needs data to evaluate" in run.refusal(keep_best=True, test_data=sets[0])
    assert "both report eval_near_loss" in run.refusal(eval_data=[sets[0], sets[0]])
    assert "the validation set" in run.refusal(eval_data=sets[0], seq_len=50)
    assert "nowhere" in run.refusal(test_data="nowhere")
