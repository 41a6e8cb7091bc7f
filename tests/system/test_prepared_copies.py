"""A run keeps one copy of a corpus's tokens, however often the corpus is touched or moved."""

import os

import pytest
from product import Fault, Run, assert_identical, contents, execute, tessera

SMALL = {"model": "tiny", "model_set": "num_hidden_layers=1", "threads": 1, "seq_len": 16}


@pytest.fixture
def run(tmp_path):
    (tmp_path / "a.txt").write_text(" ".join(map(str, range(500))))
    options = {"data": tmp_path / "a.txt", "global_batch": 2, "steps": 8, "keep": 8}
    return Run(tmp_path / "run", **SMALL, **options).train(stop_after=2)


def copies(run):
    return len(list(run.folder.glob("data/*/tokens-000000.h5")))


def test_a_touched_or_moved_corpus_leaves_one_copy(run, tmp_path):
    os.utime(tmp_path / "a.txt", (1, 1))
    run.train(stop_after=2)
    assert "preparing" not in run.train(stop_after=2).log
    moved = (tmp_path / "a.txt").rename(tmp_path / "b.txt")
    run.train(data=moved)
    assert len(os.listdir(run.folder / "data")) == 1
    assert_identical(run, Run(tmp_path / "unbroken", **run.options).train(data=moved))


def test_other_tokens_and_the_users_files_stay(run, tmp_path):
    for name in ("mine", "0123456789abcdef"):
        (run.folder / "data" / name).mkdir()
        (run.folder / "data" / name / "notes.txt").write_text("mine")
    before = contents(run.folder / "data")
    (tmp_path / "a.txt").write_text(" ".join(map(str, range(600))))
    run.train(accept_changes=True)
    assert before.items() <= contents(run.folder / "data").items()
    assert copies(run) == 2
    tessera("inspect", run.folder, step=1)


def test_a_kill_before_the_copy_is_dropped_leaves_one_all_the_same(run, tmp_path):
    (first,) = run.folder.glob("data/*")
    os.utime(tmp_path / "a.txt", (1, 1))
    fault = Fault(tmp_path / "calls", f"{first.name}/tokens-000000.h5", "kill")
    assert execute(fault.prefix + run.command(), status=None).returncode != 0
    assert copies(run) == 2
    run.train()
    assert os.listdir(run.folder / "data") == [first.name]
