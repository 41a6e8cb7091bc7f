"""No text from a user's files, names or flags can steer a terminal or forge a line."""

import json
import os
import re
import subprocess
import tarfile

import pytest
from product import PATIENCE, command, environment, tessera

SMALL = {"model": "tiny", "model_set": "num_hidden_layers=1", "threads": 1, "seq_len": 32}
UNSAFE = "\x1b[2J\x07\r\x7f\x9b\x85\u2028\u202e\u2066\nforged"
SHOWN = r"\x1b[2J\x07\r\u007f\u009b\u0085\u2028\u202e\u2066\nforged"
NAME = UNSAFE + os.fsdecode(b"\xe9") + "é日"


def shown(name, *arguments, status=0, **options):
    """Both streams of a command, which must be safe."""
    result = subprocess.run(
        command(name, *arguments, **options),
        env=environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=PATIENCE,
        check=False,
    )
    text = result.stdout.decode()
    assert result.returncode == status, text
    assert not re.search("[\0-\t\v-\x1f\x7f-\x9f\u2028\u202e\u2066]|^forged", text, re.MULTILINE)
    return text


def test_a_flag_is_escaped():
    assert SHOWN + r"\xe9é日" in shown("train", steps=NAME, status=2)


def test_a_rows_key_and_an_archives_member_are_escaped(tmp_path):
    rows = tmp_path / "rows.jsonl"
    rows.write_text(json.dumps({"text": "a", UNSAFE: "b"}))
    assert r"\x1b[2J" in shown("prepare", rows, tokenizer="bytes", out=tmp_path / "a")
    rows.write_text("{bad")
    with tarfile.open(tmp_path / "rows.tar", "w", format=tarfile.GNU_FORMAT) as archive:
        archive.add(rows, "\x1b[2J\nforged.jsonl")
    log = shown("prepare", tmp_path / "rows.tar", tokenizer="bytes", out=tmp_path / "b", status=2)
    assert r"\x1b[2J\nforged" in log


def test_the_keys_of_a_config_are_escaped(tmp_path):
    keys = ["sequence_len", "micro_batch_size", "num_epochs", "output_dir", "base_model", UNSAFE]
    (tmp_path / "a.yaml").write_text(json.dumps(dict.fromkeys(keys, 1)))
    assert SHOWN in shown("plan", config=tmp_path / "a.yaml", status=2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("escaping") / NAME
    folder.mkdir()
    (folder / "a.txt").write_text((UNSAFE.replace("\n", "") + " ") * 20)
    options = {"data": folder / "a.txt", "steps": 1, "export": folder / "model", "nproc": 2}
    assert SHOWN in shown("train", **SMALL, **options, out=folder / "run")
    return folder


def test_reports_are_escaped(folder):
    assert SHOWN in shown("inspect", folder / "run")
    assert SHOWN in shown("inspect", folder / "run", details=True)
    assert SHOWN in shown("plan", model=folder / "model", device="cpu")
    assert r"\u009b\u0085\u2028\u202e" in shown("inspect", folder / "run", step=1)


def test_json_is_escaped_and_keeps_its_value(folder):
    text = shown("inspect", folder / "run", step=1, json=True)
    report = json.loads(text[text.index("{\n") :])
    assert "\x7f\x9b\x85\u2028\u202e" in json.dumps(report, ensure_ascii=False)


def test_a_suggested_command_works_as_it_is_shown(folder):
    word = re.search(r"generate --model (\S+) ", tessera("inspect", folder / "run").stdout)[1]
    echoed = subprocess.check_output(["bash", "-c", f"printf %s {word}"])
    assert echoed == os.fsencode(folder / "run")
