"""A run touches only what it owns, and keeps what it has promised to keep."""

import shutil

import numpy as np
import pytest
import reference
from product import Fault, Run, assert_identical, contents, execute


@pytest.mark.parametrize(
    "name",
    [
        "config.yaml",
        "metrics.jsonl",
        "status.json",
        "save",
        "stop",
        ".lock",
        "checkpoints/step-00000010",
    ],
)
def test_a_folder_with_someone_s_file_under_a_run_s_name_is_refused(new_run, name):
    run = new_run()
    (run.folder / name).parent.mkdir(parents=True)
    (run.folder / name).write_text('{"state": "mine"}\n')
    assert f"would replace its {name}" in run.refusal()


def test_a_run_lives_beside_someone_s_other_files(new_run):
    run = new_run(save_every=1, keep=1, split="9,1", eval_batches=1, keep_best=True)
    names = ["notes.txt", "save/model.bin", "checkpoints/best", "checkpoints/.step-mine.partial"]
    for name in names:
        (run.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (run.folder / name).write_text("mine")
    before = contents(run.folder)
    run.train(stop_after=3).train()
    assert before.items() <= contents(run.folder).items()
    assert run.steps()[-1] == 12
    assert len(run.steps()) <= 2


def test_a_run_copied_without_its_hidden_files_carries_on(new_run, one_rank):
    run, copy = new_run().train(stop_after=3), new_run()
    shutil.copytree(run.folder, copy.folder, ignore=shutil.ignore_patterns(".*", "status.json"))
    assert_identical(copy.train(), one_rank)


def test_an_edited_config_and_a_stop_file_with_a_note_are_set_aside(new_run):
    run = new_run().train(stop_after=2)
    edited = (run.folder / "config.yaml").read_text() + "# why I chose this\n"
    (run.folder / "config.yaml").write_text(edited)
    (run.folder / "config.yaml").chmod(0o600)
    (run.folder / "stop").write_text("the loss looks odd")
    assert run.train().status()["reason"] == "the stop file"
    aside = {path.name: path.read_text() for path in (run.folder / "set-aside").iterdir()}
    assert aside == {"config-1.yaml": edited, "stop-1": "the loss looks odd"}
    assert [path.stat().st_mode & 0o777 for path in run.folder.rglob("config*.yaml")] == [0o600] * 2
    assert run.train().status()["state"] == "finished"


@pytest.mark.parametrize("name", ["notes.txt", "tokenizer/mine.json", "model/config.json"])
def test_retention_spares_a_checkpoint_that_holds_someone_s_file(new_run, name):
    run = new_run(save_every=2, keep=1).train(stop_after=2)
    (run.checkpoint() / name).parent.mkdir(exist_ok=True)
    (run.checkpoint() / name).write_text("mine")
    assert run.train().steps() == [2, 12]
    assert run.log.count("Tessera did not write") == 1


@pytest.mark.parametrize("where", ["elsewhere", "its own"])
def test_a_second_run_is_kept_out_of_the_first_one_s_checkpoints(new_run, tmp_path, where):
    first = new_run(save_every=2, checkpoint_dir=tmp_path / "far" if where == "elsewhere" else None)
    folder = (first.train(stop_after=6).folder / "checkpoints").resolve()
    before = contents(folder)
    linked = new_run()
    linked.folder.mkdir()
    (linked.folder / "checkpoints").symlink_to(folder)
    for message in (
        new_run(checkpoint_dir=folder).refusal(),
        new_run(checkpoint_dir=folder).refusal(resume=first.checkpoint(2)),
        new_run(checkpoint_dir=folder).refusal(lr=0.1, accept_changes=True),
        linked.refusal(),
    ):
        assert f"holds the checkpoints of the run {first.folder}" in message
    assert contents(folder) == before


def test_checkpoints_follow_a_run_that_has_moved_or_lost_its_folder(job, one_rank, tmp_path):
    flags = job | {"checkpoint_dir": tmp_path / "far", "stop_after": 3}
    first, moved, other = (Run(tmp_path / name, **flags) for name in ("first", "moved", "other"))
    first.train().folder.rename(moved.folder)
    shutil.rmtree(moved.train(accept_changes=True).folder)
    shutil.rmtree(moved.train(accept_changes=True).folder)
    assert "holds the checkpoints" in other.refusal(lr=0.1, accept_changes=True)
    assert other.train().history() == one_rank.history()[9:]


@pytest.mark.parametrize(
    ("launches", "kept"),
    [
        ([{"keep_every": 2}, {}, {}], [2, 4, 12]),
        ([{"keep_every": 2}, {"keep_every": 5}, {}], [2, 4, 5, 12]),
        ([{"keep": 3}, {"keep_every": 3}, {}], [3, 6, 12]),
        ([{"keep": 0}, {"keep": None}, {"keep": None}], list(range(1, 13))),
        ([{"keep": 5}, {"keep": None}, {"keep": None}], list(range(8, 13))),
    ],
    ids=["dropped", "changed", "given late", "keep all left out", "keep left out"],
)
def test_what_was_promised_stays_when_the_flags_change(new_run, launches, kept):
    run = new_run(save_every=1, keep=1, stop_after=4)
    for flags in launches:
        run.train(**flags)
    assert run.steps() == kept


@pytest.fixture(scope="module")
def worsening(tmp_path_factory):
    """Tokens on which the job's model is best early on."""
    return reference.make_tokens(tmp_path_factory.mktemp("far") / "far.npy", count=400, seed=1)


@pytest.mark.parametrize(
    "change",
    [
        {"eval_batches": 2},
        {"keep_best": False},
        {"keep_best": False, "eval_data": None, "eval_every": None, "eval_batches": None},
        {"seq_len": 16, "accept_changes": True},
    ],
    ids=str,
)
def test_the_best_step_outlasts_a_change_of_flags_and_is_the_best_again(new_run, worsening, change):
    run = new_run(eval_data=worsening, eval_every=1, eval_batches=1, keep_best=True, keep=1)
    best = 1 + int(np.argmin(run.train(stop_after=6).column("eval_loss")))
    saved = contents(run.checkpoint(best))
    assert best < 6
    run.train(save_every=1, stop_after=3, **change).train(save_every=1, accept_changes=True)
    assert contents(run.checkpoint(best)) == saved
    assert (run.folder / "checkpoints/best").resolve() == run.checkpoint(best)
    assert f"the best step is {best}," in run.log


def test_a_save_does_no_more_when_many_checkpoints_are_kept(new_run, tmp_path):
    def calls_of_a_save(keep):
        run = new_run(seq_len=2, steps=100, save_every=1, keep=keep, save_mode="sync")
        run.train(stop_after=keep + 1)
        fault = Fault(tmp_path / "calls", run.folder / "checkpoints")
        execute(fault.prefix + run.command(stop_after=3))
        commits = [
            i for i, call in enumerate(fault.calls()) if "rename" in call and "partial" in call
        ]
        return commits[-1] - commits[-2]

    assert calls_of_a_save(30) == calls_of_a_save(2)


def test_a_roll_back_keeps_as_many_as_the_run_last_did(new_run):
    run = new_run(save_every=2).train(keep=1, stop_after=2).train(keep=0, stop_after=2)
    assert run.train(resume=run.checkpoint(2)).steps() == [2, 4, 6, 8, 10, 12]


@pytest.mark.parametrize("outs", [["."], ["data/first", "data/second"]], ids=str)
def test_runs_in_and_around_their_corpus_do_not_become_part_of_it(new_run, tmp_path, outs):
    (tmp_path / "data/lost+found").mkdir(parents=True)
    for name in ("text.txt", "lost+found/#12"):
        (tmp_path / "data" / name).write_text("".join(f"{number}\n" for number in range(999)))
    flags = {"model": "tiny", "data": tmp_path / "data", "steps": 4, "stop_after": 2}
    wanted = new_run(**flags | {"data": tmp_path / "data/text.txt"}).train().train()
    runs = [Run(tmp_path / out, **new_run(**flags).options).train() for out in outs]
    for run in runs:
        assert_identical(run.train(), wanted)


def test_a_log_is_not_written_into_the_data(new_run, tmp_path):
    (tmp_path / "data").mkdir()
    text = tmp_path / "data/text.txt"
    text.write_text("some words " * 99)
    assert "is the run's data" in new_run(model="tiny", data=text).refusal(mllog=text)
    log = text.with_name("log.txt")
    assert "lies in the data" in new_run(model="tiny", data=text.parent).refusal(mllog=log)
