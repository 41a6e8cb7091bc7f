"""Corpora as they really arrive: with special tokens spelt out, long windows, and damage."""

import gzip

import numpy as np
import pytest
import zstandard
from corpora import Bench, ids, lines, masks, tar
from pipelines import save
from product import Run

pytestmark = pytest.mark.sanitize


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


@pytest.mark.parametrize(
    ("begin", "end"), [("", "</s>"), ("<s>", ""), ("<s>", "</s>"), ("<s><s>", "</s></s>")]
)
def test_a_text_gets_one_begin_and_one_end(bench, begin, end):
    library = save(bench.folder / "t.json", "llama2")
    first, last = library.token_to_id("<s>"), library.token_to_id("</s>")

    def wanted(text):
        own = library.encode(begin + text + end, add_special_tokens=False).ids
        return [[first, *own[begin.count("<") : len(own) - end.count("<")], last]]

    long = "the rain</s><s>" * 40000 + "x"
    for name, data, text in [
        ("a.jsonl", lines([begin + "rain" + end]), "rain"),
        ("a.txt", begin + "rain" + end, "rain"),
        ("b.txt", begin + long + end, long),
        ("b.jsonl", lines([{"prompt": begin + "sky?\n", "completion": "A" + end}]), "sky?\nA"),
    ]:
        assert bench.prepare(name, data, tokenizer="t.json") == wanted(text), name
    (mask,) = masks(bench.out)
    assert mask == [0] * (len(mask) - 2) + [1, 1]


@pytest.mark.parametrize(("family", "end"), [("gpt2", "<|endoftext|>"), ("llama2", "</s>")])
def test_a_line_break_after_the_end_token_brings_no_second_one(bench, family, end):
    library = save(bench.folder / "t.json", family)
    for text, more in ((f"rain{end}\n", []), ("rain\n", [library.token_to_id(end)])):
        assert bench.prepare("a.txt", text, tokenizer="t.json") == [library.encode(text).ids + more]


def test_zstd_with_its_longest_window_is_read(bench):
    """A writer that does not know the size ahead declares the whole window."""
    settings = zstandard.ZstdCompressionParameters(window_log=31, enable_ldm=True, hash_log=8)
    writer = zstandard.ZstdCompressor(compression_params=settings).compressobj()
    data = writer.compress(lines(["a", "b"])) + writer.flush()
    assert zstandard.get_frame_parameters(data).window_size == 2**31
    assert bench.prepare("a.jsonl.zst", data * 2, on_error="skip") == ids("a", "b") * 2
    assert "skip" not in bench.log


def test_half_an_emoji_matters_only_in_a_field_that_is_used(bench):
    text = "\\ud83d 🙂 \ufdd0"
    rows = [{"title": half, half: 1, "text": "🙂\\ud83d"} for half in ("a\ud83d", "\ude42\ud83d")]
    assert bench.prepare("a", lines([*rows, text])) == ids("🙂\\ud83d", "🙂\\ud83d", text)
    for row in ({"text": "\ud83d"}, {"prompt": "\ude42", "completion": "a"}):
        assert "line 1: invalid Unicode" in bench.refusal("a", lines([row]))


ZEROS = bytes(1 << 20)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        *((name, ZEROS) for name in ("a.txt", "a.jsonl", "a.parquet", "a.tar", "a")),
        ("a.txt", bytes(3)),
        ("a.txt", b"words\n" * 50000 + ZEROS[:512] + b"more"),
        ("a.jsonl", lines(["a"]) + ZEROS[:512]),
        ("a.gz", gzip.compress(b"words" + ZEROS)),
        ("a.tar", tar({"a.txt": ZEROS})),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
def test_nuls_from_a_failed_copy_are_no_text(bench, name, data):
    assert "filled with NUL bytes" in bench.refusal(name, data)
    bench.write("good.txt", "good")
    bench.run(name, "good.txt", on_error="skip")
    assert "1 bad" in bench.log


def test_train_takes_no_file_of_nuls_for_tokens(bench):
    run = Run(bench.folder / "run", model="tiny", seq_len=8, global_batch=1, steps=1, threads=1)
    for name in ("a.txt", "a.bin", "a"):
        assert "NUL bytes" in run.train(2, data=bench.write(name, ZEROS)).log
    bench.write("set/a.bin", np.arange(250, dtype="u2").tobytes())
    assert (
        "b.bin: it is filled with NUL"
        in run.train(2, data=bench.write("set/b.bin", bytes(64)).parent).log
    )
    half = bench.write("b.bin", np.arange(1, 250, dtype="u2").tobytes() * 40 + ZEROS)
    assert "only zeros around token" in run.train(data=half).log
    assert run.status()["state"] == "finished"
