"""Small or cheap inputs that would take endless time or memory are refused, within a CPU and memory
limit that their real kin fit in."""

import itertools
import json
import lzma
import shutil
import struct

import pytest
from product import command, errors, execute, refusal, tessera

SMALL = {"model": "tiny", "model_set": "num_hidden_layers=1", "threads": 1, "seq_len": 8}
MIB = 1 << 20


def limited(name, *arguments, memory=400 * MIB, status=2, **options):
    limits = ["prlimit", f"--data={memory}", "--cpu=30"]
    (error,) = errors(execute(limits + command(name, *arguments, **options), status).stderr)
    return error


def objects(count):
    return b'{"a":[' + b"{}," * count + b"{}]}"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    options = {"data": "synthetic", "steps": 1, "seq_len": 8, "threads": 1}
    tessera("train", **SMALL | options, out=folder / "run", export=folder / "model")
    tuned = {"model": folder / "model", "lora_rank": 2, "export_format": "adapter"}
    tessera("train", **options, **tuned, out=folder / "tuned", export=folder / "adapter")
    (folder / "a.txt").write_text("text")
    tessera("prepare", folder / "a.txt", tokenizer="bytes", out=folder / "tokens")
    released = __file__.replace("test_bombs.py", "released/v1-corpus/tokenizer")
    shutil.copytree(released, folder / "tokenizer")
    return folder


@pytest.fixture
def files(originals, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(originals, tmp_path / "files"))
    return tmp_path / "files"


PREPARE = ["prepare", "a.txt", "--tokenizer", "tokenizer", "--out", "out"]
WITH_ADAPTER = ["export", "model", "--adapter", "adapter", "--out", "out"]
READERS = {
    "model/model.safetensors": ["inspect", "model"],
    "model/model.safetensors.index.json": ["inspect", "model"],
    "model/config.json": ["inspect", "model"],
    "adapter/adapter_config.json": WITH_ADAPTER,
    "adapter/adapter_model.safetensors": WITH_ADAPTER,
    "run/checkpoints/step-00000001/manifest.json": ["export", "run", "--out", "out"],
    "tokenizer/tokenizer.json": PREPARE,
    "tokenizer/tokenizer_config.json": PREPARE,
}


def plant(files, name, text):
    if name.endswith("index.json"):
        (files / "model/model.safetensors").unlink()
    prefix = struct.pack("<Q", len(text)) if name.endswith(".safetensors") else b""
    (files / name).write_bytes(prefix + text)


@pytest.mark.parametrize("name", READERS)
def test_json_of_countless_values_is_refused(name, files):
    plant(files, name, objects(4_000_000))
    log = execute(["prlimit", f"--data={400 * MIB}", *command(*READERS[name])], 2).stderr
    assert "far more JSON values" in log
    assert name.split("/")[-1] in log


@pytest.mark.parametrize("name", READERS)
def test_running_out_of_memory_names_the_file(name, files):
    plant(files, name, objects(900_000))
    error = limited(*READERS[name], memory=120 * MIB, status=1)
    assert "out of host memory while reading " in error
    assert error.endswith(f"{name}; raise ulimit -d")


def test_running_out_of_memory_names_the_corpus(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": "a" * 40 * MIB}))
    options = {"tokenizer": "bytes", "threads": 1, "out": tmp_path / "out"}
    error = limited("prepare", tmp_path / "a.jsonl", **options, memory=150 * MIB, status=1)
    assert "out of host memory" in error
    assert "a.jsonl" in error


def test_running_out_of_memory_is_not_skipped_as_damage(tmp_path):
    wide = [{"id": lzma.FILTER_LZMA2, "dict_size": 512 * MIB, "mf": lzma.MF_HC3}]
    (tmp_path / "a.txt.xz").write_bytes(lzma.compress(b"text", filters=wide))
    (tmp_path / "b.txt").write_text("text")
    options = {"tokenizer": "bytes", "threads": 1, "on_error": "skip", "out": tmp_path / "out"}
    error = limited("prepare", tmp_path, **options, status=1)
    assert "a.txt.xz" in error
    assert "out of host memory" in error


def test_a_header_of_very_many_tensors_is_read(files):
    entry = {"dtype": "F32", "shape": [0, 4096], "data_offsets": [0, 0]}
    header = {f"model.layers.{n}.mlp.experts.up_proj.weight": entry for n in range(150_000)}
    plant(files, "model/model.safetensors", json.dumps(header).encode())
    assert "mlp.experts.up_proj" in refusal("inspect", "model")


def aliases(levels):
    lines = ["- &a0 [x, x, x, x, x, x, x, x]"]
    lines += [f"- &a{n} [{', '.join([f'*a{n - 1}'] * 8)}]" for n in range(1, levels)]
    return "\n" + "\n".join(lines)


YAML = {
    "lists": ("[" * 300_000 + "]" * 300_000, "nested"),
    "mappings": ("{a: " * 150_000 + "}" * 150_000, "nested"),
    "blocks": ("\n" + "- " * 300_000 + "x", "nested"),
    "cycle": ("&a [*a]", "nested"),
    "aliases": (aliases(20), "aliases"),
    "anchors": ("[" + ", ".join(f"&a{n} x" for n in range(70_000)) + "]", "anchors"),
    "values": ("[" + "[]," * 3_000_000 + "]", "values"),
}


@pytest.mark.parametrize("kind", YAML)
def test_vast_yaml_is_refused(kind, tmp_path):
    text, cause = YAML[kind]
    (tmp_path / "a.yaml").write_text(f"data: {text}\n")
    assert cause in limited("plan", config=tmp_path / "a.yaml")

    (tmp_path / "set").mkdir()
    (tmp_path / "set/rows.jsonl").write_text('{"text": "a"}')
    (tmp_path / "set/README.md").write_text(f"---\nconfigs: {text}\n---\n")
    error = limited("prepare", tmp_path / "set", tokenizer="bytes", out=tmp_path / "out")
    assert "README.md" in error
    assert cause in error


def loop(folder):
    (folder / "inner").mkdir()
    for name in ("up", "again"):
        (folder / "inner" / name).symlink_to("..")


def farm(folder):
    """Two to the 30th paths, and no loop."""
    levels = [folder, *(folder.with_name(f"level-{n}") for n in range(30))]
    for upper, lower in itertools.pairwise(levels):
        lower.mkdir()
        for name in "ab":
            (upper / name).symlink_to(lower)


@pytest.mark.parametrize("link", [loop, farm])
def test_links_that_loop_or_multiply_are_refused(link, tmp_path):
    corpus, out = tmp_path / "corpus", tmp_path / "out"
    corpus.mkdir()
    (corpus / "a.txt").write_text("some text " * 20)
    link(corpus)
    for name in (corpus, f"{corpus}/**/*.txt"):
        assert "symbolic links" in limited("prepare", name, tokenizer="bytes", out=out)
    assert "symbolic links" in limited("train", **SMALL, data=corpus, out=out)
    assert "symbolic links" in limited(
        "train", **SMALL, data="synthetic", eval_data=corpus, out=out
    )


def test_a_folder_that_is_linked_twice_is_read_twice(tmp_path):
    (tmp_path / "corpus/a").mkdir(parents=True)
    (tmp_path / "corpus/a/a.txt").write_text("text")
    (tmp_path / "corpus/b").symlink_to("a")
    log = tessera("prepare", tmp_path / "corpus", tokenizer="bytes", out=tmp_path / "out").stderr
    assert "2 documents" in log


def test_links_in_a_models_folder_are_not_walked(files):
    loop(files / "model")
    loop(files / "tokenizer")
    tessera("export", "model", out="copy")
    tessera(*PREPARE)
