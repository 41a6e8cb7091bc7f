"""A run's config.yaml reads back to the same settings, whatever bytes its paths hold."""

import os
import shutil

import pytest
import yaml
from product import command, execute, report, tessera

SMALL = {"model": "tiny", "model_set": "num_hidden_layers=1", "threads": 1, "seq_len": 8}
NAMES = [
    b"caf\xe9",
    b"\xff\xfe",
    b"a\x7f\x01\x1b",
    *(name.encode() for name in ("a\x85b", "a\u2028b\u2029", "\ufeffa", "\uffff", "\U0010fee9")),
    *(b" a\n\tb\r ", b"a\"'\\ #: [,", b"1e3", b"null", b"true", b"0x10", b"!!binary"),
]


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokens")
    (folder / "text.txt").write_text(" ".join(map(str, range(300))))
    tessera("prepare", folder / "text.txt", tokenizer="bytes", out=folder / "data")
    return folder / "data"


def test_a_run_resumes_from_its_config_whatever_its_paths_hold(tmp_path, tokens):
    names = [os.fsdecode(name) for name in NAMES]
    for name in names:
        shutil.copytree(tokens, tmp_path / name)
    out = os.fsdecode(b"r\xfcn")
    first = command("train", **SMALL, data=names, out=out, steps=2, stop_after=1)
    execute(first, cwd=tmp_path)
    config = tmp_path / out / "config.yaml"
    text = config.read_bytes()
    assert [os.fsencode(name) for name in yaml.safe_load(text)["data"]] == NAMES

    assert "finished at step 2" in execute(command("train", config=config), cwd=tmp_path).stderr
    assert config.read_bytes() == text
    execute(command("inspect", out, step=2), cwd=tmp_path)


def test_an_adapter_finds_a_base_whose_path_is_not_utf8(tmp_path, tokens):
    base, run = tmp_path / os.fsdecode(b"mod\xe8le"), tmp_path / "run"
    tessera("train", **SMALL, data=tokens, steps=1, out=tmp_path / "first", export=base)
    tuning = {"model": base, "data": tokens, "lora_rank": 2, "seq_len": 8, "threads": 1}
    tessera("train", **tuning, steps=2, stop_after=1, out=run)
    tessera("train", config=run / "config.yaml")
    tessera("export", run, out=tmp_path / "merged")


def test_a_long_value_is_read_back_whole(tmp_path, tokens):
    weights = "1" + " " * 5000 + ",3"
    run = tmp_path / "run"
    options = {"data": [tokens, tokens], "data_weights": weights, "steps": 2, "stop_after": 1}
    tessera("train", **SMALL, **options, out=run)
    tessera("train", config=run / "config.yaml")
    assert report("inspect", run)["status"]["state"] == "finished"
    assert yaml.safe_load((run / "config.yaml").read_text())["data-weights"] == weights
