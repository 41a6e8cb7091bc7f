"""TensorBoard's own readers show what metrics.jsonl holds."""

import numpy as np
import pytest
import yaml
from product import wait_for
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.util.tensor_util import make_ndarray


def accumulate(folder):
    """The reader behind the server."""
    return plugin_event_accumulator.EventAccumulator(str(folder), {"tensors": 0}).Reload()


def points(folder, tag):
    """The same from that reader and from the one that scripts use."""
    served = [
        (e.step, make_ndarray(e.tensor_proto).item()) for e in accumulate(folder).Tensors(tag)
    ]
    scripted = event_accumulator.EventAccumulator(str(folder), {"scalars": 0}).Reload()
    assert served == [(event.step, event.value) for event in scripted.Scalars(tag)]
    return served


def written(run, axis, key):
    return [(line[axis], np.float32(line[key])) for line in run.metrics() if key in line]


def assert_shows_the_lines(run, folder=None):
    folder = folder or run.folder / "tensorboard"
    assert points(folder, "train/loss") == written(run, "step", "loss")
    assert points(folder, "time/step_seconds") == written(run, "step", "step_seconds")
    for axis in ("samples", "tokens"):
        assert points(folder / axis, f"train_by_{axis}/loss") == written(run, axis, "loss")


def test_each_step_shows_once_after_a_kill_and_a_resume(new_run, group):
    run = new_run(steps=10**6, save_every=0).train(stop_after=3)
    killed = group.start(run.command())
    wait_for(lambda: len(run.metrics()) > 12)
    killed.kill()
    killed.wait()
    torn = sorted(run.folder.glob("tensorboard/*tfevents*"))[-1]
    torn.write_bytes(torn.read_bytes()[:-7])
    assert len(points(run.folder / "tensorboard", "train/loss")) > 8

    run.train(stop_after=5)
    assert run.column("step") == list(range(1, 9))
    assert_shows_the_lines(run)


def test_a_roll_back_hides_the_steps_that_it_passes_over(new_run):
    run = new_run(save_every=4, batch_ramp_samples=20).train()
    run.train(resume=run.checkpoint(4), stop_after=2)
    assert run.column("step") == list(range(1, 7))
    assert_shows_the_lines(run)


@pytest.mark.sanitize
def test_scores_and_the_configuration_go_to_the_folder_asked_for(new_run, job, tmp_path):
    evaluation = {"eval_data": f"wiki={job['data']}", "eval_every": 4, "eval_batches": 1}
    run = new_run(tensorboard_dir=tmp_path / "board", **evaluation).train(stop_after=2).train()
    assert not (run.folder / "tensorboard").exists()
    assert_shows_the_lines(run, tmp_path / "board")
    scores = points(tmp_path / "board", "eval_wiki/loss")
    initial = np.float32(run.metrics()[0]["initial_eval_wiki_loss"])
    assert scores == [(0, initial), *written(run, "step", "eval_wiki_loss")]
    assert [step for step, _ in scores] == [0, 4, 8, 12]
    for axis in ("samples", "tokens"):
        curve = points(tmp_path / "board" / axis, f"eval_by_{axis}/accuracy")
        assert curve[0] == points(tmp_path / "board", "eval/accuracy")[0]
        assert curve[1:] == written(run, axis, "eval_accuracy")

    board = accumulate(tmp_path / "board")
    assert list(board.PluginTagToContent("text")) == ["config"]
    text, _ = board.Tensors("config")
    shown = yaml.safe_load(make_ndarray(text.tensor_proto).item())
    assert (shown["lr"], shown["data"]) == (job["lr"], [str(job["data"])])


def test_it_can_be_off_and_a_folder_that_cannot_be_made_is_a_warning(new_run, one_rank, tmp_path):
    assert not (new_run(tensorboard="off").train().folder / "tensorboard").exists()
    (tmp_path / "file").touch()
    run = new_run(tensorboard_dir=tmp_path / "file/board", mllog=tmp_path / "file/log").train()
    assert "training goes on without TensorBoard's events" in run.log
    assert "training goes on without MLPerf's events" in run.log
    assert run.history() == one_rank.history()
