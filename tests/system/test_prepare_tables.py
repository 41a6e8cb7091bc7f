"""Parquet and Arrow files, in a build that has Apache Arrow and in one that has not."""

import gzip
import json
import os
import random
import shutil
from pathlib import Path

import pytest
from corpora import TEXTS, Bench, ids, lines, masks, mutated, tar
from pipelines import documents, save
from product import BUILD, ROOT, execute

PYTHON = ROOT / ".deps/arrow/bin/python3"
NAMES = ["snappy.parquet", "zstd.parquet", "none.parquet", "file.feather"]
NAMES += [f"{kind}.arrow" for kind in ("large_string", "string_view", "binary", "dictionary")]

pytestmark = pytest.mark.skipif(not PYTHON.exists(), reason="needs scripts/install-deps.sh")
needs_arrow = pytest.mark.skipif(not (BUILD / "tessera-arrow").exists(), reason="built without")


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    execute([PYTHON, Path(__file__).with_name("tables.py"), folder], input=json.dumps(TEXTS))
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


@needs_arrow
@pytest.mark.sanitize
def test_tables_of_any_kind_are_told_by_content_also_in_an_archive(bench, tables):
    members = {str(i): tables[name] for i, name in enumerate(NAMES)}
    assert bench.prepare("a", gzip.compress(tar(members))) == ids(*TEXTS) * len(NAMES)
    assert bench.prepare("a", tables["snappy.parquet"]) == ids(*TEXTS)


@needs_arrow
@pytest.mark.sanitize
def test_columns_of_ids_and_messages_mean_what_fields_do(bench, tables):
    assert bench.prepare("a", tables["tokens.parquet"]) == [[1, 2]] * 300
    assert masks(bench.out) == [[0, 1]] * 300
    library = save(bench.folder / "t.json", "qwen")
    library.add_special_tokens(["<|im_start|>"])
    library.save(str(bench.folder / "t.json"))
    turns = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yes"}]
    wanted = bench.prepare("a", lines([{"messages": turns}]), tokenizer="t.json")
    assert bench.prepare("a", tables["chat.parquet"], tokenizer="t.json") == wanted


@needs_arrow
def test_bad_tables_are_refused_by_row_and_cause(bench, tables):
    body = tables["body.parquet"]
    assert 'no field "text"; the table has id, body' in bench.refusal("a", body)
    assert 'a: row 2: the field "body" is null' in bench.refusal("a", body, field="body")
    assert bench.prepare("a", body, field="body", on_error="skip") == ids("a")
    assert "row 3 is not valid UTF-8" in bench.log
    for name in ("zstd.parquet", "file.feather", "binary.arrow"):
        assert "cut short or damaged" in bench.refusal(name, tables[name][:-20])
    for name in ("zstd.parquet", "binary.arrow"):
        assert "cut short or damaged" in bench.refusal(name, b"lost" + tables[name][4:-20])


@needs_arrow
def test_mangled_tables_are_read_or_refused(bench, tables, sample):
    for seed in sample(range(500), 8):
        generator = random.Random(seed)
        name = generator.choice(sorted(tables))
        bench.survives(name, mutated(tables[name], generator))


@pytest.mark.parametrize("name", ["zstd.parquet", "file.feather", "large_string.arrow"])
def test_a_build_without_arrow_gives_a_pipe_that_works(bench, tables, name):
    program = shutil.copy(BUILD / "tessera", bench.folder)
    path = bench.write("it's a table", tables[name])
    words = [program, *bench.command(path, eos="none", on_error="skip", holdout=0)[1:]]
    pipe = execute(words, 2).stderr.strip().split("run: ")[1]
    assert "\n" not in pipe
    search = os.pathsep.join([str(bench.folder), str(PYTHON.parent), os.environ["PATH"]])
    execute(["sh", "-c", pipe], env={"PATH": search})
    assert documents(bench.out) == [list(text.encode()) for text in TEXTS]
