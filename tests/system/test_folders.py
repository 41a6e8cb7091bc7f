"""A folder is read as the tool that wrote it would read it. `datasets` is the reference."""

import gzip
import json

import datasets
import numpy as np
import pytest
from corpora import Bench, ids, lines, tar, zipped
from pipelines import documents
from product import BUILD, Run, report

datasets.disable_progress_bars()
needs_arrow = pytest.mark.skipif(not (BUILD / "tessera-arrow").exists(), reason="built without")
TINY = {"model": "tiny", "seq_len": 20, "global_batch": 2, "steps": 2, "threads": 1}
CARD = "---\nlicense: mit\n{}---\n# A data set\n"


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


def write(bench, names, card=None):
    """Each file has one document: its own name."""
    for name in names:
        data = lines([name]) if ".json" in name else name.encode()
        bench.write(f"set/{name}", gzip.compress(data) if name.endswith(".gz") else data)
    if card is not None:
        bench.write("set/README.md", CARD.format(card))


def read(bench, *inputs):
    bench.run(*inputs or ["set"])
    return [bytes(document[:-1]).decode() for document in documents(bench.out)]


SUBSETS = """configs:
- config_name: other
  data_files: "other/*"
- config_name: main
  default: true
  data_files:
  - split: train
    path: [a/*, "b/**/*.jsonl"]
  - split: train_extra
    path: extra.jsonl
  - split: validation
    path: c.jsonl
tags: [x]
"""
SHARDS = [f"data/{name}-00000-of-00001.jsonl" for name in ("test", "train", "unsupervised")]


@pytest.mark.parametrize(
    ("names", "card"),
    [
        ([*SHARDS, "loader.py", "LICENSE", "logo.png"], ""),
        (["c4-train.00.json.gz", "c4-train.01.json.gz", "c4-validation.00.json.gz"], ""),
        (["dev.jsonl", "stats.jsonl", "testing.jsonl", "training.jsonl"], None),
        (["test/a.jsonl", "train/a.jsonl", "train/test-cases.jsonl", "unsup/a.jsonl"], None),
        (["TinyStories-train.txt", "TinyStories-valid.txt", "README.md"], None),
        (["contest.jsonl", "latest.jsonl", "restraint.jsonl", "values.jsonl"], ""),
        (["a/test.jsonl", "b/x/1.jsonl", "c.jsonl", "extra.jsonl", "other/train.jsonl"], SUBSETS),
    ],
    ids=["hub", "words", "files", "folders", "prose", "no splits", "card"],
)
def test_a_folder_gives_the_training_split_that_datasets_gives(bench, names, card):
    write(bench, names, card)
    cache = str(bench.folder / "cache")
    wanted = list(
        datasets.load_dataset(str(bench.folder / "set"), cache_dir=cache)["train"]["text"]
    )
    assert sorted(read(bench)) == sorted(wanted)
    for name in names:
        (line,) = (line for line in bench.log.splitlines() if f"set/{name}" in line)
        assert ("reading" if name in wanted else "left out") in line


@needs_arrow
@pytest.mark.sanitize
def test_a_saved_data_set_gives_its_training_split_without_its_caches(bench):
    splits = {"train": ["a", "b", "c"], "train_more": ["d"], "test": ["e"]}
    made = {name: datasets.Dataset.from_dict({"text": texts}) for name, texts in splits.items()}
    datasets.DatasetDict(made).save_to_disk(bench.folder / "set", num_shards={"train": 2})
    datasets.load_from_disk(bench.folder / "set").map(lambda row: {"text": row["text"].upper()})
    assert list(bench.folder.glob("set/train/cache-*.arrow"))
    assert read(bench) == read(bench, "set/train") == splits["train"]
    assert read(bench, "set/test") == splits["test"]
    (bench.folder / "set/train/data-00001-of-00002.arrow").unlink()
    bench.run("set", status=2)
    assert "data-00001-of-00002.arrow is missing" in bench.log


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("names", "left_out"),
    [
        (["a.jsonl", "b.txt", "test.jsonl"], ["test.jsonl"]),
        (["a.txt", "b.txt", "blood test.txt", "c.txt", "night train.txt"], []),
        (["README.md", "guide.md", "test.py", "train.py"], []),
        (["books/a.jsonl", "wiki/Train.jsonl", "wiki/VAL.jsonl"], ["wiki/VAL.jsonl"]),
        (["training_data/test.jsonl", "training_data/train.jsonl"], ["training_data/test.jsonl"]),
        (["test.jsonl"], []),
        (["training_data_test.jsonl", "training_data_train.jsonl"], ["training_data_test.jsonl"]),
        (["LICENSE", "license.py", "notice.txt"], ["LICENSE"]),
    ],
    ids=[
        "mixed",
        "stories",
        "code",
        "several sets",
        "one level down",
        "nothing else",
        "two words",
        "licence",
    ],
)
def test_a_corpus_loses_only_what_is_held_out(bench, names, left_out):
    write(bench, names)
    assert read(bench) == [name for name in names if name not in left_out]


@pytest.mark.sanitize
def test_several_subsets_without_a_default_are_refused_unless_one_alone_is_there(bench):
    card = "configs:\n- {config_name: en, data_dir: en}\n- {config_name: de, data_dir: de}\n"
    write(bench, ["en/test.jsonl", "en/train.jsonl"], card)
    assert read(bench) == ["en/train.jsonl"]
    write(bench, ["de/train.jsonl"])
    bench.run("set", status=2)
    assert "2 subsets (en, de)" in bench.log
    bench.write("set/README.md", CARD.format("configs: " + "[" * 10**6 + "\n"))
    bench.run("set", status=2)
    assert "README.md: its configs have over" in bench.log


def test_a_pattern_takes_every_match_and_warns_of_a_held_out_one(bench):
    write(bench, ["test.jsonl", "train.jsonl"])
    for inputs in (["set/*"], ["set/test.jsonl", "set/train.jsonl"]):
        assert read(bench, *inputs) == ["test.jsonl", "train.jsonl"]
        assert "warning: input: reading 1 file (set/test.jsonl) named as a" in bench.log


@pytest.mark.sanitize
@pytest.mark.parametrize("pack", [tar, zipped])
def test_an_archive_of_a_data_set_gives_its_training_split(bench, pack):
    members = {"s/README.md": b"# S", "s/wiki.train.raw": b"a", "s/wiki.valid.raw": b"b"}
    assert bench.prepare("set", pack(members)) == ids("a")
    assert "set:s/wiki.valid.raw" in bench.log
    members = {f"training_data/{name}.jsonl": lines([name]) for name in ("test", "train")}
    members["training_data/cache-0f.arrow"] = b"a copy"
    assert bench.prepare("training_data.x", pack(members)) == ids("train")
    assert bench.prepare("set", pack({"driving-test.txt": b"a", "b.txt": b"b"})) == ids("a", "b")
    assert "warning" not in bench.log
    bench.prepare("set", pack({"train/a.txt": b"a", "unsupervised/b.txt": b"b"}))
    assert "warning: archives: read members of more than one split" in bench.log
    assert bench.prepare("valid.x", pack({"valid/0.txt": b"b"})) == ids("b")


def tokens(folder, **values):
    folder.mkdir()
    for name, value in values.items():
        np.tile([value, value + 1], 50 * value).astype("<u2").tofile(folder / f"{name}.bin")
    return folder


def trained_tokens(run):
    manifest = json.loads((run.checkpoint() / "manifest.json").read_text())
    return manifest["phases"][-1]["sources"][0]["tokens"]


def test_a_folder_of_tokens_gives_each_flag_its_own_split(tmp_path):
    folder = tokens(tmp_path / "set", fineweb_train_01=1, fineweb_train_02=2, val=4, test=8)
    run = Run(tmp_path / "run", data=folder, eval_data=folder, test_data=folder, **TINY).train()
    assert trained_tokens(run) == 300
    assert "both" not in run.log
    for key, name in (("eval_loss", "val.bin"), ("test_loss", "test.bin")):
        alone = report("eval", model=run.folder, data=folder / name, seq_len=20)
        assert run.metrics()[-1][key] == pytest.approx(alone["loss"], 1e-5)
    assert report("eval", model=run.folder, data=folder, seq_len=20)["tokens"] == 380
    assert report("inspect", folder)["tokens"] == 300


@pytest.mark.sanitize
@pytest.mark.parametrize("data", ["set", "set/*.bin"])
def test_an_evaluation_set_is_left_out_of_a_folder_under_any_name(tmp_path, data):
    folder = tokens(tmp_path / "set", a=1, b=2, c=4)
    (tmp_path / "link.bin").symlink_to(folder / "a.bin")
    sets = {"eval_data": f"mine={tmp_path}/link.bin", "test_data": folder / "c.bin"}
    run = Run(tmp_path / "run", data=tmp_path / data, nproc=2, **sets, **TINY).train(stop_after=1)
    assert trained_tokens(run.train()) == 200
    assert f"left out 2 files ({folder}/a.bin, {folder}/c.bin) of the evaluation sets" in run.log
    assert set(report("inspect", run.folder, step=2)["samples"][0]["inputs"]) == {2, 3}


def test_text_that_is_evaluated_is_not_prepared_for_training(bench):
    for name, letter in (("a.txt", "a"), ("b.txt", "b")):
        bench.write(f"set/{name}", letter * 100)
    folder = bench.folder / "set"
    run = Run(bench.folder / "run", data=folder, eval_data=folder / "b.txt", **TINY)
    assert trained_tokens(run.train(stop_after=1)) == 101
    assert "--data was" in run.train(2, eval_data=None).log


@pytest.mark.parametrize("name", ["set/a.bin", "set", "a.txt"])
def test_what_is_named_for_both_is_used_with_a_warning(tmp_path, name):
    tokens(tmp_path / "set", a=1)
    (tmp_path / "a.txt").write_text("a" * 99)
    run = Run(tmp_path / "run", data=tmp_path / name, eval_data=tmp_path / name, **TINY).train()
    assert trained_tokens(run) == 100
    assert run.log.count("will be both trained on and evaluated") == 1
