"""CSV and TSV files, as spreadsheets save them, give the rows that Python's csv module reads."""

import csv
import gzip
import io
import json
import random
import shutil

import checkpoint_format
import pandas
import pyarrow
import pytest
from corpora import Bench, ids, lines, masks, mutated, stored, zipped
from pipelines import documents
from product import assert_identical
from test_chat import CHATML, make_tokenizer, template_ids, turns

pytestmark = pytest.mark.sanitize

PAIRS = [
    ['Größe; "大きさ", 🙂?', " Two,\n\nlines\t\\n "],
    ["[1, 2]", '{"role": "user"}'],
    ["12", "TRUE"],
]
TABLE = [["prompt", "completion"], *PAIRS]
WANTED = ids(*map("".join, PAIRS))


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def written(rows, **style):
    with io.StringIO(newline="") as file:
        csv.writer(file, **style).writerows(rows)
        return file.getvalue()


PLAIN = written(TABLE, lineterminator="\n")
FORMS = {
    "excel.csv": written(TABLE).encode("utf-8-sig"),
    "semicolons.CSV": written(TABLE, delimiter=";"),
    "tabs.tsv": written(TABLE, delimiter="\t"),
    "unicode text.txt": written(TABLE, delimiter="\t").encode("utf-16"),
    "quoted.csv": written(TABLE, quoting=csv.QUOTE_ALL),
    "windows.csv": PLAIN.replace("\n", "\r\n"),
    "mac.csv": PLAIN.replace("\n", "\r"),
    "unended.csv": PLAIN[:-1],
    "nameless": PLAIN,
    "packed.csv.gz": gzip.compress(PLAIN.encode()),
    "archive.zip": zipped({"inner/a.csv": PLAIN}),
    "titled.csv": "sep=;\n" + written([["Survey", ""], [], *TABLE], delimiter=";"),
    "gaps.csv": written([*TABLE[:2], [], ["", ""], ["  "], *TABLE[2:], []]),
    "names.csv": written([["Prompt ", "COMPLETION"], *PAIRS]),
    "trailing.csv": written([TABLE[0], *([*pair, ""] for pair in PAIRS)]),
    "joined.csv": written(TABLE[:2]) + "\ufeff" + written([TABLE[0], *PAIRS[1:]]),
    "padded.csv": written(TABLE, quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "indexed.csv": pandas.DataFrame(PAIRS, columns=TABLE[0]).to_csv(),
}


def test_every_way_of_saving_a_table_gives_the_shards_of_its_json(bench):
    rows = csv.DictReader(io.StringIO(PLAIN, newline=""))
    assert bench.prepare("a.jsonl", lines(rows)) == WANTED
    wanted = stored(bench.out)
    for name, data in FORMS.items():
        bench.prepare(name, data)
        assert stored(bench.out) == wanted, name
        assert ("above the header" in bench.log) == (name == "titled.csv")


def test_random_cells_are_read_as_python_reads_them(bench, sample):
    for seed in sample(range(200), 4):
        generator = random.Random(seed)
        pieces = [*',;\t"\n \\|é[', '""', "word" * 5000]
        cells = ["x" + "".join(generator.choices(pieces, k=9)) for _ in range(80)]
        rows = [["text", "note"], *zip(cells[::2], cells[1::2], strict=True)]
        data = written(rows, delimiter=generator.choice(",;\t"))
        assert bench.prepare("a.csv", data, threads=2) == ids(*cells[::2])


def test_a_quote_within_a_bare_cell_is_a_character(bench):
    data = 'text\tsize\na 5" nail, "bent"\t1\n'
    (row,) = csv.DictReader(io.StringIO(data), delimiter="\t")
    assert bench.prepare("a.tsv", data) == ids(row["text"])


def test_commas_in_a_file_of_tabs_are_text(bench):
    words = "a, text, of, commas"
    assert bench.prepare("a.tsv", f"text\n{words}\n") == ids(words)
    assert bench.prepare("a.csv", f"text\tid\n{words}\t1\n") == ids(words)


def test_cells_hold_messages_ids_and_switches(bench):
    tokenizer = make_tokenizer(bench.folder / "t", CHATML)
    chat = turns("Tide?", "Noon.", system="Be brief.")
    rows = [
        ["messages", "prompt", "completion", "system", "train"],
        [json.dumps(chat, indent=1), "", "", "", "1"],
        [json.dumps(chat[1:]), "", "", "Be brief.", "TRUE"],
        ["", json.dumps(chat[:2]), json.dumps(chat[2:]), "", ""],
        [json.dumps(turns("a", "b")), "", "", "", "FALSE"],
    ]
    got = bench.prepare("a.csv", written(rows), tokenizer="t")
    assert got == [template_ids(tokenizer, chat)] * 3
    assert bench.prepare("a.csv", 'input_ids,labels\n"[1, 2]","[-100, 2]"') == [[1, 2]]
    assert masks(bench.out) == [[0, 1]]

    for column in ("messages", "prompt"):
        data = pandas.DataFrame({column: [str(chat)[:-9]], "completion": "a"}).to_csv()
        assert "json.dumps()" in bench.refusal("a.csv", data, tokenizer="t")


def test_cells_hold_messages_as_pandas_and_datasets_write_them(bench):
    tokenizer = make_tokenizer(bench.folder / "t", CHATML)
    texts = ["It's None,  True", '"} {"\t\\x41\\', "'\" \x7f\xa0\u200b\U000e0001🙂\r\n", "array(["]
    chat = turns(*texts)
    parted = [one | {"content": [{"text": one["content"]}], "masked": None} for one in chat]
    for row in (
        {"messages": chat},
        {"messages": parted},
        {"prompt": chat[:3], "completion": chat[3]},
    ):
        for table in pandas.DataFrame([row]), pyarrow.Table.from_pylist([row]).to_pandas():
            got = bench.prepare("a.csv", table.to_csv(), tokenizer="t")
            assert got == [template_ids(tokenizer, chat)], row


@pytest.mark.parametrize(
    ("rest", "words"),
    [
        ("a,b,c\n", "row 4: it has 3 cells, and the header 2"),
        ("a\n", "row 4: it has 1 cell, and the header 2"),
        ('a,"b\nc,d\n', "row 4: the file ends within a cell"),
        ('a,"b\nc,"d"\n', "row 4: a cell in quotes goes on"),
        ("a,\n", 'row 4: the field "completion" is null, or an empty cell'),
        ("caf\udce9,b\n", "row 4 is not valid UTF-8"),
        ("a,b" + "\0" * 99, "row 4: the file is filled with NUL bytes"),
    ],
)
def test_a_bad_row_is_refused_by_its_number_in_a_spreadsheet(bench, rest, words):
    data = ('prompt,completion\r\n"x\r\ny",z\r\n\r\n' + rest).encode(errors="surrogateescape")
    assert f"a.csv: {words}" in bench.refusal("a.csv", data)
    assert bench.prepare("a.csv", data, on_error="skip") == ids("x\nyz")


def test_a_header_is_never_guessed(bench):
    data = "Question,Kind\nWhy?,text\nHow?,prompt\n"
    assert "--column prompt=Question --column completion=Kind" in bench.refusal("a.csv", data)
    assert "among Question, Kind." in bench.refusal("a.csv", ",Question,Kind\n0,Why?,a\n")
    assert bench.prepare("a.csv", data, field="question") == ids("Why?", "How?")
    assert 'two columns are named "text"' in bench.refusal("a.csv", "text,Text\na,b\n")
    for prose in ("Text\nof a book\n", "Text, and more\nof it, too\n"):
        assert bench.prepare("a.txt", prose) == ids(prose)


def test_mangled_tables_are_read_or_refused(bench, sample):
    for seed in sample(range(1000), 12):
        pieces = (b'"', b",", b"\r", b"\n", b"\0", b"\xff", b"[{")
        bench.survives("a.csv", mutated(PLAIN.encode(), random.Random(seed), pieces))


def test_a_run_that_began_on_a_table_as_text_goes_on_so(bench, new_run):
    data = bench.write("a.csv", PLAIN * 9)
    as_text = bench.write("a.md", PLAIN * 9)
    whole = new_run(model="tiny", data=as_text, steps=4).train()
    run = new_run(model="tiny", data=as_text, steps=4).train(stop_after=2)
    checkpoint_format.drop_key(run.checkpoint(), "reads_csv")
    assert "read as plain text" in run.train(data=data, stop_after=1).log
    shutil.rmtree(run.folder / "data")
    assert_identical(run.train(data=data), whole)

    run.train(data=data, reset="data", steps=5, accept_changes=True)
    assert WANTED * 9 in [documents(folder) for folder in run.folder.glob("data/*")]
