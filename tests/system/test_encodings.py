"""Text and rows give the same tokens however they were saved."""

import json

import pytest
from corpora import Bench, ids, lines

TEXT = "Größe, 大きさ and 🙂 in a line that is mostly Latin.\n" * 8
WIDE = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", *WIDE])
def test_a_byte_order_mark_names_the_encoding_and_is_not_text(bench, encoding):
    rows = json.dumps({"text": TEXT}, ensure_ascii=False)
    assert bench.prepare("a.txt", f"\ufeff{TEXT}".encode(encoding)) == ids(TEXT)
    assert bench.prepare("a.jsonl", f"\ufeff{rows}".encode(encoding)) == ids(TEXT)
    assert "holds no text" in bench.refusal("b.txt", "\ufeff".encode(encoding))


@pytest.mark.parametrize("encoding", WIDE[:2])
@pytest.mark.parametrize("title", ["", "Преступление и наказание\n", "\t" * 16])
def test_utf_16_without_a_mark_is_read_whatever_its_title(bench, encoding, title):
    assert bench.prepare("a.txt", (title + TEXT).encode(encoding)) == ids(title + TEXT)


def test_text_may_begin_as_the_mark_of_utf_7_does(bench):
    assert bench.prepare("a.txt", "+/v8AAAA is base64") == ids("+/v8AAAA is base64")


@pytest.mark.parametrize("encoding", WIDE)
def test_what_is_no_character_is_refused_by_its_line_and_encoding(bench, encoding):
    message = bench.refusal("a.txt", "\ufeffa\nb\ud800c".encode(encoding, "surrogatepass"))
    assert f"line 2 is not valid {encoding.upper()[:6]}" in message


@pytest.mark.parametrize("encoding", WIDE)
def test_a_wide_tokenizer_file_is_refused_by_its_encoding(bench, encoding):
    tokenizer = bench.write("wide.json", "\ufeff{}".encode(encoding))
    message = bench.refusal("a.txt", TEXT, tokenizer=tokenizer)
    assert f"it is {encoding.upper()[:6]}; save it as UTF-8" in message


@pytest.mark.parametrize(
    "number", [float("nan"), float("-inf"), 10**400], ids=["nan", "inf", "big"]
)
def test_a_number_that_only_python_writes_may_be_in_any_field_but_those_in_use(bench, number):
    text = 'NaN, "Infinity" and ' + "9" * 30
    assert bench.prepare("a", lines([{"score": number, "text": text}])) == ids(text)
    assert "input_ids[1] is not a whole" in bench.refusal("a", lines([{"input_ids": [1, number]}]))
