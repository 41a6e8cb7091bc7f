"""Evaluation during training."""

import numpy as np
import pytest
import reference
from product import Fault, assert_identical, contents, report, tessera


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
        pytest.param({"nproc": 3, "device": "sim", "offload": "all"}, marks=pytest.mark.simulator),
    ],
    ids=["one rank", "mesh", "simulator"],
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
    assert (run.steps(), link.resolve()) == ([best + 1], run.checkpoint(best + 1))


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
    long = reference.make_tokens(tmp_path / "long.npy", count=3000)
    run = new_run(eval_data=long, eval_every=4, micro_batch=1)
    fault = Fault(tmp_path / "calls", "long.npy", "hold", 40)
    group.start_ranks(run.command(), 2, only=0, fault=fault)
    fault.wait_until_held()
    group[1].terminate()
    fault.release()
    assert group.statuses() == [75, 75]
    assert (run.steps(), evaluated(run)) == ([4], {})
    assert "while step 4 was evaluated" in group.log()
    assert_identical(run.train(nproc=2), new_run(nproc=2, micro_batch=1).train())


def test_evaluation_that_makes_no_sense_is_refused(new_run, sets):
    run = new_run()
    assert "needs data to evaluate" in run.refusal(keep_best=True, test_data=sets[0])
    assert "both report eval_near_loss" in run.refusal(eval_data=[sets[0], sets[0]])
    assert "the validation set" in run.refusal(eval_data=sets[0], seq_len=50)
    assert "nowhere" in run.refusal(test_data="nowhere")
