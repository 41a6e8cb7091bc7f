"""A field that changes what a row means is honoured or refused, and the rest are named once."""

import json

import datasets
import numpy as np
import pytest
import token_formats as write
from corpora import END, Bench, ids, lines, masks, stored
from pipelines import documents
from product import BUILD, refusal, report
from test_chat import CHATML, make_tokenizer, template_ids, turns

pytestmark = pytest.mark.sanitize
FORMS = ["json", "wrapped"] + ["parquet"] * (BUILD / "tessera-arrow").exists()


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


@pytest.fixture(scope="module")
def chatml(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    return folder, make_tokenizer(folder, CHATML)


def saved(bench, rows, form):
    if form == "parquet":
        keys = dict.fromkeys(key for row in rows for key in row)
        columns = {key: [row.get(key) for row in rows] for key in keys}
        datasets.Dataset.from_dict(columns).to_parquet(bench.folder / "table")
        return (bench.folder / "table").read_bytes()
    return lines(rows) if form == "json" else json.dumps({"data": rows}, indent=1)


def trained(bench, tokenizer):
    pairs = zip(documents(bench.out), masks(bench.out), strict=True)
    texts = [tokenizer.decode(np.compress(mask, tokens)) for tokens, mask in pairs]
    return [text.replace("<|im_end|>", "|") for text in texts]


def chat(first=None, asked=None, **fields):
    messages = turns("Legs?", "Six.", "Again.", "Eight.")
    messages[0] |= asked or {}
    messages[1] |= first or {}
    return {"messages": messages} | fields


@pytest.mark.parametrize("form", FORMS)
def test_turns_and_rows_that_say_not_to_train_are_not_trained_on(bench, chatml, form):
    folder, tokenizer = chatml
    silent = {"messages": [turn | {"weight": 0} for turn in turns("a", "b")]}
    rows = [
        *(chat({name: False}) for name in ("train", "training", "loss")),
        *(chat({name: 0}) for name in ("weight", "loss_weight")),
        chat({"masked": True}),
        chat({"weight": 1, "masked": False}, label=True, weight=1),
        chat(asked={"train": True}),
        *(silent, chat(label=False), chat(kto_tag=False), chat(weight=0), chat(train=False)),
    ]
    got = bench.prepare("a", saved(bench, rows, form), tokenizer=folder)
    assert got == [template_ids(tokenizer, chat()["messages"])] * 8
    assert trained(bench, tokenizer) == ["Eight.|"] * 6 + ["Six.|Eight.|", "Legs?|Six.|Eight.|"]
    assert "left out 5 rows whose label" in bench.log
    assert "not used" not in bench.log


def test_a_bad_answer_is_left_out_and_a_class_is_no_verdict(bench):
    pairs = [
        {"prompt": "a", "completion": "b", "label": label} for label in (False, "False", True, 0)
    ]
    assert bench.prepare("a", lines(pairs)) == ids("ab", "ab")
    assert 'warning: the examples\' "label" is taken for a class' in bench.log
    assert bench.prepare("a", lines([{"text": "a", "label": False, "weight": 2.5}])) == ids("a")
    assert "not used: label, weight" in bench.log
    assert "every row is marked" in bench.refusal("a", lines(pairs[:1]))


@pytest.mark.parametrize("form", FORMS)
def test_a_system_column_is_the_first_message(bench, chatml, form):
    folder, tokenizer = chatml
    plain, told = turns("Tide?", "Noon."), turns("Tide?", "Noon.", system="Be brief.")
    rows = [
        {"messages": plain, "system": "Be brief."},
        {"messages": told, "system": "Be brief."},
        {"messages": plain, "system_prompt": "Be brief."},
        {"prompt": "Tide?", "completion": "Noon.", "system": "Be brief."},
        {"messages": plain, "system": ""},
    ]
    got = bench.prepare("a", saved(bench, rows, form), tokenizer=folder, chat_template="chatml")
    assert got == [template_ids(tokenizer, told)] * 4 + [template_ids(tokenizer, plain)]
    assert trained(bench, tokenizer) == ["Noon.|"] * 5


@pytest.mark.parametrize("form", FORMS[::2])
@pytest.mark.parametrize(
    ("row", "words"),
    [
        (chat({"weight": 0.5}), 'messages[1]: "weight" is not 0, 1'),
        (chat({"train": "no"}), '"train" is not 0, 1'),
        (chat({"train_detail": [{"begin_offset": 0}]}), '"train_detail" is not supported'),
        (chat(weight=2), '"weight" is not 0, 1'),
        (chat(images=[{"bytes": "x"}]), '"images" changes'),
        (chat(chat_template_kwargs=["x"]), '"chat_template_kwargs" is a list'),
        ({"prompt": "a", "completion": "b", "tools": [{"name": "c"}]}, "give --as-chat"),
        ({"messages": turns("a", "b", system="one"), "system": "two"}, "system prompt differs"),
        ({"prompt": "a", "completion": "b", "system": "c"}, "--chat-template"),
        ({"prompt": "a", "completion": "b", "history": [["c", "d"]]}, '"history" changes'),
        ({"input_ids": [1, 2], "mask": [0, 1]}, "give a loss_mask"),
        ({"input_ids": [1, 2, 3], "seq_lengths": [1, 1]}, "accounts for 2 of the row's 3"),
        ({"input_ids": [1, 2, 3], "position_ids": [0, 1, 9]}, "skips positions"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(bench, chatml, row, words, form):
    assert words in bench.refusal("a", saved(bench, [row], form), tokenizer=chatml[0])


@pytest.mark.parametrize(
    "record",
    [
        {"seq_lengths": [2, 1, 3]},
        {"seq_lengths": [2, 1, 3, 2]},
        {"cu_seqlens": [0, 2, 3, 6]},
        {"seq_start_id": [0, 2, 3]},
        {"seq_lens": [2, 1, 3], "input_pos": [0, 1, 0, 0, 1, 2, 3, 4]},
        {"position_ids": [0, 1, 0, 0, 1, 2, 0, 0]},
        {"document_ids": [4, 4, 5, 6, 6, 6, -1, -1]},
        {"attention_mask": [1, 1, 2, 3, 3, 3, 0, 0]},
    ],
    ids=str,
)
def test_another_tool_s_packing_gives_the_documents_that_it_packed(bench, record):
    row = {"input_ids": [1, 2, 3, 4, 5, 6, 0, 0], "attention_mask": [1] * 6 + [0] * 2} | record
    row["labels"] = [-100, 2, 3, -100, -100, 6, -100, -100]
    for form in FORMS:
        got = bench.prepare("a", saved(bench, [row] * 2, form), shard_tokens=1)
        assert got == [[1, 2], [3], [4, 5, 6]] * 2
        assert masks(bench.out) == [[0, 1], [1], [0, 0, 1]] * 2


def test_packed_plain_documents_are_kept_apart_by_default(bench):
    texts = np.arange(40).reshape(4, 10)
    bench.prepare("a", lines({"input_ids": text.tolist()} for text in texts))
    flags = {"model": "tiny", "data": bench.out, "seq_len": 39, "threads": 1}
    joined, apart = (report("eval", document_mask=mask, **flags) for mask in (None, "on"))
    bench.prepare("a", lines([{"input_ids": texts.ravel().tolist(), "seq_lengths": [10] * 4}]))
    assert report("eval", **flags) == apart != joined


def test_a_mask_beside_a_text_is_not_dropped_for_the_text(bench):
    row = {"text": "ab", "input_ids": [97, 98], "completion_mask": [0, 1]}
    assert bench.prepare("a", lines([row])) == [[97, 98]]
    assert masks(bench.out) == [[0, 1]]


def test_token_files_whose_records_would_be_ignored_are_refused(tmp_path):
    rows = {"input_ids": [[5, 6, 7, 8, 9, 3]]}
    for record in (
        {"position_ids": [[0, 1, 2, 0, 1, 2]]},
        {"attention_mask": [[1, 1, 1, 2, 2, 0]]},
    ):
        path = write.hdf5(tmp_path / "a.h5", **rows, **record)
        assert "several documents in a row" in refusal("inspect", path)
    path = write.hdf5(tmp_path / "a.h5", **rows, position_ids=[[1, 1, 0, 1, 2, 3]])
    assert report("inspect", path)["tokens"] == 6
    path = write.datatrove(tmp_path / "a.ds", [[5, 6, 7]])
    (tmp_path / "a.ds.loss").write_bytes(b"\1\1\1")
    assert report("inspect", path)["tokens"] == 3
    (tmp_path / "a.ds.loss").write_bytes(b"\0\1\1")
    assert ".loss file masks tokens" in refusal("inspect", path)


@pytest.mark.parametrize("form", FORMS)
def test_unused_columns_are_named_once(bench, chatml, form):
    rows = [chat({"name": "Al"}, id=i, prompt="x") for i in range(5000)]
    rows[-1]["source"] = "web"
    bench.prepare("a", saved(bench, rows, form), tokenizer=chatml[0], threads=2)
    (line,) = (line for line in bench.log.splitlines() if "not used" in line)
    assert set(line.split(": ")[1].split(", ")) == {"name (of messages)", "id", "prompt", "source"}


def test_two_fields_are_refused(bench):
    rows = lines([{"title": "a", "body": "b"}])
    assert "--field is given twice" in bench.refusal("a", rows, field=["title", "body"])
    assert bench.prepare("a", rows, field=["body", "body"]) == ids("b")


def test_rows_that_an_object_wraps_are_read_and_any_advice_works(bench):
    rows = [{"text": "a"}, {"text": "b"}]
    bench.prepare("a.jsonl", lines(rows))
    plain = stored(bench.out)
    for field in (None, "data", "text"):
        bench.prepare("a.json", json.dumps({"version": 1, "data": rows}), field=field)
        assert stored(bench.out) == plain
    bodies = json.dumps({"data": [{"body": "a"}]})
    assert 'data[0]: the field "text" is missing; the row has body' in bench.refusal("a", bodies)
    assert bench.prepare("a", bodies, field="body") == ids("a")
    splits = json.dumps({"train": rows, "test": rows[:1]})
    assert "lists of rows: train, test. Name one with --field" in bench.refusal("a", splits)
    assert bench.prepare("a", splits, field="train") == ids("a", "b")
    assert "jq -c" in bench.refusal("a", json.dumps({"data": ["a", "b"]}), field="data")
    assert "system prompt" in bench.refusal("a", json.dumps({"system": "a", "data": rows}))
    broken = json.dumps({"data": [rows[0], 5, rows[1]]})
    assert bench.prepare("a", broken, on_error="skip") == [[97, END], [98, END]]
