"""Data that changes under a run stops it, before a step is trained on the change."""

import os
import shutil

import h5py
import numpy as np
import pytest
import token_formats as formats
from product import Fault, Run, command, errors, execute, free_port, tessera

SMALL = {
    "model": "tiny",
    "model_set": "num_hidden_layers=1",
    "threads": 1,
    "seq_len": 16,
    "global_batch": 2,
    "steps": 24,
    "save_every": 4,
    "save_mode": "sync",
    "keep": 1,
    "document_mask": "off",
}
DOCUMENTS = list(np.random.default_rng(0).integers(1, 256, (40, 100)))


def npy(path, documents):
    np.save(path, np.concatenate(documents).astype("u2"))
    return path


def shards(folder, documents):
    """More than are kept open at once."""
    folder.mkdir()
    for number, document in enumerate(documents):
        formats.shard(folder / f"{number:02}.h5", [document])
    return folder


def virtual(path, documents):
    tokens = np.concatenate(documents).astype("u2")
    formats.hdf5(path.with_name("source.h5"), tokens=tokens)
    layout = h5py.VirtualLayout(tokens.shape, "u2")
    layout[:] = h5py.VirtualSource("source.h5", "tokens", tokens.shape)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("tokens", layout)
    return path


def linked(path, documents):
    formats.shard(path.with_name("linked.h5"), documents)
    with h5py.File(path, "w") as file:
        file["tokens"] = h5py.ExternalLink("linked.h5", "tokens")
    return path


def external(path, documents):
    tokens = np.concatenate(documents).astype("u2")
    with h5py.File(path, "w") as file:
        file.create_dataset("tokens", data=tokens, external=str(path.with_name("external.raw")))
    return path


# By the file that is changed: the writer, and the name that it is given.
FILES = {
    "a.h5": (formats.shard, "a.h5"),
    "source.h5": (virtual, "a.h5"),
    "linked.h5": (linked, "a.h5"),
    "external.raw": (external, "a.h5"),
    "a.npy": (npy, "a.npy"),
    "a.bin": (formats.megatron, "a"),
    "a.idx": (formats.megatron, "a"),
    "a.ds": (formats.datatrove, "a.ds"),
    "a.ds.index": (formats.datatrove, "a.ds"),
    "a.ds.metadata": (formats.datatrove, "a.ds"),
    "llmc.bin": (formats.llmc, "llmc.bin"),
    "a.tokens": (formats.bare, "a.tokens"),
    "many/09.h5": (shards, "many"),
}


def edited(path):
    data = bytearray(path.read_bytes())
    data[-2] ^= 1
    return data


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def grow(path):
    with path.open("ab") as file:
        file.write(bytes(8))


def rewrite(path):
    data = edited(path)
    with path.open("r+b") as file:
        file.write(data)


def rewrite_keeping_times(path):
    before = path.stat()
    rewrite(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace(path):
    path.with_name("new").write_bytes(edited(path))
    path.with_name("new").rename(path)


def delete(path):
    path.unlink()


def hold(group, fault, words, change):
    """Makes the change while the command is held at a system call; gives its status."""
    group.start(fault.prefix + words)
    fault.wait_until_held()
    change()
    fault.release()
    return group.statuses()[0]


def first_save(tmp_path):
    return Fault(tmp_path / "calls", "step-00000004", "hold")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return Run(folder / "run", **SMALL, data=npy(folder / "a.npy", DOCUMENTS)).train()


CASES = [(name, rewrite) for name in FILES] + [
    (name, change)
    for name in ("a.h5", "a.idx", "many/09.h5")
    for change in (truncate, grow, rewrite_keeping_times, replace, delete)
]


@pytest.mark.parametrize(("name", "change"), CASES)
def test_a_changed_file_stops_the_run(name, change, tmp_path, group, unbroken):
    write, given = FILES[name]
    run = Run(tmp_path / "run", **SMALL, data=write(tmp_path / given, DOCUMENTS))
    path = tmp_path / name
    assert hold(group, first_save(tmp_path), run.command(), lambda: change(path)) == 2
    (error,) = errors(group.log())
    assert f"{path} " in error
    assert "while it was in use" in error
    assert run.history() == unbroken.history()[: len(run.history())]
    assert run.status()["state"] == "failed"
    tessera("inspect", run.checkpoint(), verify=True)


def test_the_run_goes_on_once_the_file_is_back(tmp_path, group, unbroken):
    path = formats.shard(tmp_path / "a.h5", DOCUMENTS)
    run, whole = Run(tmp_path / "run", **SMALL, data=path), path.read_bytes()
    assert hold(group, first_save(tmp_path), run.command(), lambda: truncate(path)) == 2
    path.write_bytes(whole)
    assert run.train().history() == unbroken.history()


def test_a_file_that_keeps_its_content_stops_nothing(tmp_path, group, unbroken):
    folder = shards(tmp_path / "many", DOCUMENTS)

    def handle():
        for number, path in enumerate(sorted(folder.iterdir())):
            if number % 4 == 0:
                path.chmod(0o400)
            elif number % 4 == 1:
                os.link(path, tmp_path / path.name)
            elif number % 4 == 2:
                os.utime(path, (1, 1))
            else:
                os.rename(shutil.copy(path, tmp_path / "copy"), path)

    run = Run(tmp_path / "run", **SMALL, data=folder)
    assert hold(group, first_save(tmp_path), run.command(), handle) == 0
    assert run.history() == unbroken.history()


@pytest.mark.parametrize(
    ("change", "status"), [(rewrite, 2), (lambda path: path.chmod(0o400), 0)], ids=["edit", "chmod"]
)
def test_a_file_too_large_to_hash_is_told_by_its_time(change, status, tmp_path, group):
    path = npy(tmp_path / "a.npy", DOCUMENTS * 3000)
    run = Run(tmp_path / "run", **SMALL, data=path)
    assert hold(group, first_save(tmp_path), run.command(), lambda: change(path)) == status


def test_a_changed_evaluation_set_stops_the_run(tmp_path, group):
    held_out = formats.shard(tmp_path / "held.h5", DOCUMENTS[:2])
    data = npy(tmp_path / "a.npy", DOCUMENTS)
    run = Run(tmp_path / "run", **SMALL, data=data, eval_data=held_out, eval_every=8)
    assert hold(group, first_save(tmp_path), run.command(), lambda: truncate(held_out)) == 2
    assert f"{held_out} changed" in errors(group.log())[0]
    assert run.steps() == [4]


def test_one_ranks_copy_stops_them_all(tmp_path, group):
    fault, copies = first_save(tmp_path), [npy(tmp_path / f"{n}.npy", DOCUMENTS) for n in "ab"]
    run = Run(tmp_path / "run", **SMALL)
    shared = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    group.start(fault.prefix + run.command(data=copies[0]), shared | {"RANK": 0})
    group.start(run.command(data=copies[1]), shared | {"RANK": 1})
    fault.wait_until_held()
    rewrite(copies[1])
    fault.release()
    assert 0 not in group.statuses()
    assert f"{copies[1]} changed" in group.log(0)
    assert run.steps()[-1] < 12


@pytest.mark.parametrize("change", [truncate, grow, rewrite, replace])
def test_a_corpus_that_changes_is_not_published(change, tmp_path, group):
    corpus, out = tmp_path / "rows.jsonl", tmp_path / "shards"
    corpus.write_text('{"text": "a row of some words"}\n' * 200_000)
    words = command("prepare", corpus, tokenizer="bytes", threads=1, on_error="skip", out=out)
    fault = Fault(tmp_path / "calls", "tokens-000000", "hold")
    assert hold(group, fault, words, lambda: change(corpus)) == 2
    assert f"{corpus} changed" in errors(group.log())[0]
    assert not out.exists()


def test_weights_that_change_while_they_are_read_are_refused(tmp_path, group, unbroken):
    model = tmp_path / "model"
    tessera("export", unbroken.folder, out=model)
    words = command("export", model, out=tmp_path / "copy")
    listed = Fault(tmp_path / "listed", "model/model.safetensors")
    execute(listed.prefix + command("export", model, out=tmp_path / "trial"))
    fault = Fault(tmp_path / "calls", "model/model.safetensors", "hold", len(listed.calls()) - 5)
    assert hold(group, fault, words, lambda: rewrite(model / "model.safetensors")) == 2
    assert f"{model}/model.safetensors changed" in errors(group.log())[0]
    assert not (tmp_path / "copy").exists()
