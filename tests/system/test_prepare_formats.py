"""prepare reads rows and text in any wrapping, and says where bad input is."""

import bz2
import gzip
import json
import lzma
import os
import random
import subprocess
import zipfile

import pytest
import zstandard
from corpora import TEXTS, Bench, ids, lines, mutated, tar, zipped
from pipelines import documents

pytestmark = pytest.mark.sanitize

ROWS = [{"id": i, "text": text, "meta": {"text": [1.5, None]}} for i, text in enumerate(TEXTS)]
PLAIN = lines(ROWS, ensure_ascii=False)
HALVES = lines(ROWS[:2]), lines(ROWS[2:])
MAC = {"._a.jsonl": b"\0\5\x16\7", "__MACOSX/d/x": b"\xff", "d/.DS_Store": b"\xff"}
MEMBERS = {"./d/é 1.jsonl": HALVES[0], **MAC, "d/2.JSONL.GZ": gzip.compress(HALVES[1])}
PACKERS = {
    "gzip": lambda data: gzip.compress(data, mtime=0),
    "zstd": zstandard.ZstdCompressor(write_checksum=True).compress,
    "xz": lambda data: lzma.compress(data, preset=0),
    "bzip2": bz2.compress,
    "tar": lambda data: tar({"in.jsonl": data}),
    "zip": lambda data: zipped({"in.jsonl": data}),
}
FORMS = {
    "escaped.jsonl": lines(ROWS),
    "no suffix": PLAIN,
    "wrong suffix.txt": PLAIN,
    "marked, crlf é.NDJSON": b"\xef\xbb\xbf" + PLAIN.replace(b"\n", b"\r\n"),
    "blank.jsonl": b"\n \n" + PLAIN.replace(b"\n", b"\n\t\r\n").rstrip(),
    "joined.jsonl": b"".join(b"\xef\xbb\xbf" + half for half in HALVES),
    "utf-16.jsonl": PLAIN.decode().encode("utf-16"),
    "utf-16 without a mark": PLAIN.decode().encode("utf-16-be"),
    "odd numbers.jsonl": lines(r | {"a": [float("nan"), -float("inf"), 2**99]} for r in ROWS),
    "array.json": json.dumps(ROWS).encode(),
    "indented array": json.dumps(ROWS, indent=2).encode("utf-8-sig"),
    "indented rows.json": lines(ROWS, indent=1),
    **{f"joined {name}": b"".join(map(PACKERS[name], HALVES)) for name in list(PACKERS)[:5]},
    "mac.tar": tar(MEMBERS),
    "mac.TGZ": gzip.compress(tar(MEMBERS)) + bytes(100),
    "mac.zip": zipped(MEMBERS),
    "nested": tar(
        {
            "inner.zip": zipped(MEMBERS),
            "none.gz": gzip.compress(b""),
            "none.zip": zipped({}),
            "none.bz2": bz2.compress(b""),
            "none.zst": zstandard.compress(b""),
        }
    ),
}


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


@pytest.mark.parametrize("name", FORMS)
def test_the_same_rows_in_any_form_give_the_same_documents(bench, name):
    assert bench.prepare(name, FORMS[name]) == ids(*TEXTS)


@pytest.mark.parametrize("name", ["array.json", "mac.zip", "joined zstd"])
def test_standard_input_is_told_by_its_content(bench, name):
    with subprocess.Popen(["cat", bench.write(name, FORMS[name])], stdout=subprocess.PIPE) as cat:
        bench.run("-", stdin=cat.stdout)
    assert documents(bench.out) == ids(*TEXTS)


def test_each_text_file_in_an_archive_is_a_document(bench):
    texts = ['{"a": 1} is an object', "[1] is a note", "BZh is not bzip2"]
    members = {f"{i}.txt": text.encode() for i, text in enumerate(texts)}
    assert bench.prepare("a.zip", zipped(members | {"folder/": b""})) == ids(*texts)


def test_field_names_the_text_and_empty_texts_are_counted(bench):
    rows = lines([{"text": "no", "body": "yes"}, {"body": ""}])
    assert bench.prepare("a", rows, field="body") == ids("yes")
    assert "left out 1 empty row" in bench.log


def test_patterns_and_folders_give_their_files_in_name_order(bench):
    for name in ("d/b.jsonl", "d/a.jsonl", "d/sub/c.jsonl", "d/sub/xc.jsonl", "d/.hidden.jsonl"):
        bench.write(name, lines([name[2:-6]]))
    bench.write("d/state.json", "{}")
    os.mkfifo(bench.folder / "d/pipe")
    for pattern, names in {
        "d": "a b sub/c sub/xc",
        "d/*.jsonl": "a b",
        "d/{b,a}.jsonl": "b a",
        "**/[ac].jsonl": "a sub/c",
    }.items():
        bench.run(pattern)
        assert documents(bench.out) == ids(*names.split())
    bench.run("d/*.txt", status=2)
    assert "no file matches d/*.txt" in bench.log


BAD_ROWS = {
    "not valid JSON: ": b'{"text": "cut',
    "end of file expected": b'{"text": "a"} {"text": "b"}',
    "not valid UTF-8": b'{"text": "na\xefve"}',
    "invalid Unicode": b'{"text": "\\ud800"}',
    '"text" is missing; the row has id, body': b'{"id": 1, "body": "a"}',
    '"text" is null': b'{"text": null}',
    '"text" is a list': b'{"text": ["a"]}',
    "a string, not an object": b'"text"',
    "1024 levels": b'{"text": "a", "b": ' + b"[" * 5000 + b"]" * 5000 + b"}",
}


@pytest.mark.parametrize("cause", BAD_ROWS)
def test_a_bad_row_is_named_with_its_file_line_and_cause(bench, cause):
    data = HALVES[0] + b"\n" + BAD_ROWS[cause] + b"\n" + HALVES[1]
    message = bench.refusal("a.tar.gz", gzip.compress(tar({"in.jsonl": data})))
    assert "a.tar.gz:in.jsonl: line 4" in message
    assert cause in message


def test_skipping_goes_on_and_counts(bench):
    data = HALVES[0] + b"\n".join(BAD_ROWS.values()) + b"\n" + HALVES[1]
    assert bench.prepare("a.jsonl", data, on_error="skip") == ids(*TEXTS)
    assert f"skipped {len(BAD_ROWS)} bad rows" in bench.log
    assert "everything was skipped" in bench.refusal("b.jsonl", b"{\n", on_error="skip")


def test_the_first_bad_row_is_the_one_named_however_far_in(bench):
    data = lines(["a"] * 30000) + b"{}\n" + lines(["a"] * 30000) + b"bad\n"
    assert "line 30001:" in bench.refusal("a.gz", gzip.compress(data)[:-1], threads=4)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b'[{"text": "a"},\n{"text":\n a}]', "line 3: not valid JSON"),
        (b'[{"text": "a"}\n{"text": "b"}]', "line 2: not valid JSON: expected ','"),
        (b'[{"text": "a"},\n{"text": "b', "line 2: not valid JSON: the file is cut short"),
        (b'[{"text": "a"}\n', "line 2: not valid JSON: the file is cut short"),
        ('{"text": "a"}\n{"text": "\ud800"}'.encode("utf-16", "surrogatepass"), "2 is not valid"),
        (b"\x89HDF\r\n", "give it to --data"),
        (b"7z\xbc\xaf", "7z file"),
    ],
)
def test_other_bad_files_are_refused(bench, data, words):
    assert words in bench.refusal("a.json", data)


@pytest.mark.parametrize("packer", PACKERS)
def test_a_cut_or_damaged_archive_is_refused(bench, packer):
    generator = random.Random(0)
    rows = lines(generator.randbytes(20).hex() for _ in range(4096)).ljust(512 * 450, b"\n")
    whole = PACKERS[packer](rows)
    end = 512 * 451 if packer == "tar" else len(whole) - 1
    joined = [] if packer in ("tar", "zip") else [whole + whole[:5]]
    for data in (whole[: len(whole) // 2], whole[:end], *joined):
        message = bench.refusal("bad", data)
        assert "error: bad" in message
        assert f"{packer} data is cut short" in message


@pytest.mark.parametrize("packer", ["tar", "zip"])
def test_an_archive_without_its_first_bytes_is_not_read_as_text(bench, packer):
    assert f"{packer} data is cut short or damaged" in bench.refusal(f"a.{packer}", b"plain text")


def test_an_encrypted_archive_is_named(bench):
    """Bit 0 of the flags, in the member's header and in the directory."""
    data = bytearray(zipped({"a.txt": b"secret words"}))
    data[6] |= 1
    data[data.index(b"PK\1\2") + 8] |= 1
    assert "the archive is encrypted" in bench.refusal("a.zip", bytes(data))


def test_checksums_are_checked(bench):
    stored = gzip.compress(lines(["good"]), 0), zipped({"a": b"good"}, zipfile.ZIP_STORED)
    for data in (*stored, gzip.compress(tar({"a": b"good"}), 0)):
        assert "damaged" in bench.refusal("a", data.replace(b"good", b"evil"))


def test_a_skipped_file_leaves_its_whole_rows_and_none_of_its_text(bench):
    long = b"word " * 200_000
    members = {
        "1.txt": b"first",
        "2.txt": long + b"\xff" + long,
        "3.txt.gz": gzip.compress(long)[:-20],
        "4.jsonl.gz": gzip.compress(lines(["kept", "lost"]), 0)[:-12],
        "5.txt": b"last",
    }
    assert bench.prepare("a.tar", tar(members), on_error="skip") == ids("first", "kept", "last")
    assert "3 bad files" in bench.log


def test_layers_have_a_limit(bench):
    data = b"text"
    for _ in range(8):
        data = gzip.compress(data)
    assert bench.prepare("a", data) == ids("text")
    assert "more than 8 layers" in bench.refusal("a", gzip.compress(data))


def rows_of(data):
    """What Python makes of lines or of an array, or None."""
    try:
        text = data.decode().strip(" \r\n")
        filled = (line for line in text.split("\n") if line.strip(" \r"))
        rows = json.loads(text) if text[0] == "[" else map(json.loads, filled)
        return ids(*filter(None, (row["text"] for row in rows))) or None
    except (ValueError, LookupError, TypeError, AttributeError):
        return None


def test_mangled_json_is_read_as_python_reads_it_or_refused(bench, sample):
    pieces = [*(bytes([byte]) for byte in b'{}[]",:\\\n\r\0\xff '), b"NaN", b"\\u00", b"9" * 30]
    agreed = 0
    for seed in sample(range(3000), 40):
        data = mutated(
            random.Random(seed).choice([PLAIN, FORMS["array.json"]]), random.Random(seed), pieces
        )
        got, wanted = bench.survives("a.json", data), rows_of(data)
        assert got in (wanted, None), data
        agreed += got is not None
    assert agreed > 0


def test_mangled_files_of_any_form_are_read_or_refused(bench, sample):
    for seed in sample(range(3000), 40):
        generator = random.Random(seed)
        name = generator.choice(list(FORMS))
        on_error = generator.choice(["stop", "skip"])
        bench.survives(name, mutated(FORMS[name], generator), on_error=on_error)
