"""One conversation, in any shape and format, gets the ids of apply_chat_template and one mask."""

import csv
import io
import json
import random
import shlex
from datetime import date
from importlib.util import find_spec
from pathlib import Path

import datasets
import numpy as np
import pipelines
import pyarrow
import pyarrow.parquet
import pytest
from corpora import Bench, ids, lines, masks
from pipelines import documents
from product import BUILD, execute, refusal
from test_chat import CHATML, make_tokenizer, template_ids, turns

pytestmark = pytest.mark.sanitize
needs_arrow = pytest.mark.skipif(not (BUILD / "tessera-arrow").exists(), reason="built without")
FORMS = ["jsonl", "csv"] + ["parquet", "arrow"] * (BUILD / "tessera-arrow").exists()


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """With Qwen3's own template, which has tools and reasoning."""
    folder = tmp_path_factory.mktemp("qwen")
    template = Path(find_spec("trl").origin).parent / "chat_templates/qwen3.jinja"
    return folder, make_tokenizer(folder, template.read_text())


def saved(rows, form):
    keys = list(dict.fromkeys(key for row in rows for key in row))
    if form == "jsonl":
        return lines(rows)
    if form == "csv":
        with io.StringIO(newline="") as file:
            writer = csv.DictWriter(file, keys)
            writer.writeheader()
            for row in rows:
                writer.writerow({k: v if type(v) is str else json.dumps(v) for k, v in row.items()})
            return file.getvalue()
    table = pyarrow.table({key: [row.get(key) for row in rows] for key in keys})
    with io.BytesIO() as file:
        if form == "parquet":
            pyarrow.parquet.write_table(table, file)
        else:
            with pyarrow.ipc.new_stream(file, table.schema) as writer:
                writer.write_table(table)
        return file.getvalue()


def examples(bench, rows, form="jsonl", **options):
    got = bench.prepare(f"a.{form}", saved(rows, form), **options)
    return list(zip(got, masks(bench.out), strict=True))


def trained(tokenizer, found):
    return [tokenizer.decode(np.compress(mask, tokens)) for tokens, mask in found]


def shared(messages):
    names = {"system": "system", "user": "human", "assistant": "gpt"}
    return [{"from": names[one["role"]], "value": one["content"]} for one in messages]


def in_parts(message):
    parts = [message["content"][:3], message["content"][3:]]
    return message | {"content": [{"type": "text", "text": part} for part in parts]}


RULES, TEXTS = "Be brief.", ["Tide?", "Noon.", "Translate.\nGröße", 'It is "size".']
CHAT = turns(*TEXTS, system=RULES)
SHAPES = [
    {"messages": CHAT},
    {"messages": json.dumps(CHAT)},
    {"messages": CHAT[1:], "system_prompt": RULES},
    {"messages": [in_parts(message) for message in CHAT]},
    {"conversation": CHAT},
    {"conversations": shared(CHAT)},
    {"conversations": shared(CHAT[1:]), "system": RULES, "tools": ""},
    {"prompt": CHAT[:2], "completion": CHAT[2:]},
    {
        "system": RULES,
        "history": [TEXTS[:2]],
        "instruction": "Translate.",
        "input": "Größe",
        "output": TEXTS[3],
    },
]


@pytest.mark.parametrize("form", FORMS)
def test_a_chat_is_the_same_in_every_shape(bench, form):
    tokenizer = make_tokenizer(bench.folder / "t", CHATML)
    for row in SHAPES:
        found = examples(bench, [row], form, tokenizer="t")
        assert [tokens for tokens, _ in found] == [template_ids(tokenizer, CHAT)], row
        assert trained(tokenizer, found) == [f"{TEXTS[1]}<|im_end|>{TEXTS[3]}<|im_end|>"], row
        assert "not used" not in bench.log


def test_rows_may_end_with_any_kind_of_line_end(bench):
    for end in (b"\r\n", b"\r"):
        assert bench.prepare("a.jsonl", lines(["a", "b\r"]).replace(b"\n", end)) == ids("a", "b\r")


def function(name, required, **properties):
    parameters = {"type": "object", "properties": properties, "required": required}
    return {"name": name, "description": f"Calls {name}.", "parameters": parameters}


def calling(name, arguments, **more):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]} | more


def tool_chat(schema, arguments):
    asked, answer = turns("Go.", "Done.")
    messages = [asked, calling(schema["name"], arguments), {"role": "tool", "content": "7"}, answer]
    return {"messages": messages, "tools": [{"type": "function", "function": schema}]}


TIDE = function("tide", ["port"], port={"type": "string"}, days={"type": "integer"})
SCALE = function("scale", ["by"], by={"type": "number"}, days={"type": "number"})
ARGUMENTS = {"port": "Łeba", "days": 2}
THOUGHT = {"type": "thinking", "thinking": "Why?"}


@pytest.mark.parametrize("form", FORMS)
def test_a_tool_call_is_the_same_in_every_shape(bench, qwen, form):
    folder, tokenizer = qwen
    row, text = tool_chat(TIDE, ARGUMENTS), json.dumps(ARGUMENTS)
    asked, _, result, answer = row["messages"]
    older = {
        "role": "assistant",
        "content": None,
        "function_call": {"arguments": text, "name": "tide"},
    }
    said = [
        ("human", "Go."),
        ("function_call", json.dumps({"name": "tide", "arguments": ARGUMENTS})),
    ]
    said += [("observation", "7"), ("gpt", "Done.")]
    shapes = [
        row | {"tools": json.dumps(row["tools"])},
        row | {"messages": [asked, calling("tide", text, content=None), result, answer]},
        {"messages": [asked, older, result | {"role": "function"}, answer], "functions": [TIDE]},
        {"conversations": [{"from": a, "value": b} for a, b in said], "tools": json.dumps([TIDE])},
    ]
    wanted = examples(bench, [row], tokenizer=folder)
    assert wanted[-1][0] == template_ids(tokenizer, row["messages"], tools=row["tools"])
    assert "Łeba" in "".join(trained(tokenizer, wanted))
    for shape in [row, *shapes]:
        assert examples(bench, [shape], form, tokenizer=folder) == wanted, shape


@pytest.mark.parametrize("form", FORMS)
def test_reasoning_and_calls_may_be_parts_of_the_content(bench, qwen, form):
    folder, tokenizer = qwen
    call = {"type": "tool_call", "value": json.dumps({"name": "tide", "arguments": ARGUMENTS})}
    chat = [*turns("Go."), calling("tide", ARGUMENTS, content="So.", reasoning_content="Why?")]
    for thought in THOUGHT, {"type": "reasoning", "value": "Why?"}:
        parted = turns(
            [{"type": "text", "text": "Go."}], [thought, {"type": "text", "value": "So."}, call]
        )
        found = examples(bench, [{"messages": parted}], form, tokenizer=folder)
        assert [tokens for tokens, _ in found] == [template_ids(tokenizer, chat)]


@needs_arrow
def test_the_keys_that_a_table_fills_in_are_no_part_of_a_tool_or_its_call(bench, qwen):
    optional = {"anyOf": [{"type": "string"}, {"type": "null"}]}
    rows = [
        tool_chat(SCALE, {"by": 0.5, "days": 1.5}),
        tool_chat(function("wait", ["days"], days={"type": "integer"}), {"days": 2}),
        tool_chat(TIDE, {"port": "Łeba"}) | {"chat_template_kwargs": {"enable_thinking": True}},
        tool_chat(function("name", ["nick"], nick=optional), {"nick": None}),
    ]
    rows[2]["tools"][0]["function"] = function(
        "tide", [], days={"type": "integer"}, port={"type": "string"}
    )
    wanted = examples(bench, rows, tokenizer=qwen[0])
    assert examples(bench, rows, "parquet", tokenizer=qwen[0]) == wanted
    assert "2 may have become 2.0" in bench.log

    def refusal(*more):
        return bench.refusal("a", saved([*rows, *more], "parquet"), tokenizer=qwen[0])

    assert "no tool's schema says" in refusal({"messages": rows[0]["messages"]})
    assert '"nick" was null or left out' in refusal(tool_chat(function("n", [], nick=optional), {}))
    unset = function("n", ["nick"], nick=optional | {"default": None})
    dated = tool_chat(function("n", ["day"], day={"type": "string"}), {"day": date(2024, 2, 9)})
    assert "a table's date" in refusal(dated)
    assert '"default" of null' in refusal(tool_chat(unset, {"nick": "Al"}))


@needs_arrow
def test_what_the_datasets_library_stores_as_json_is_read_as_it_was(bench, qwen):
    rows = [tool_chat(TIDE, {"days": 2, "port": None}), tool_chat(SCALE, {"by": 2.0, "days": 1})]
    wanted = examples(bench, rows, tokenizer=qwen[0])
    features = datasets.Features({key: datasets.List(datasets.Json()) for key in rows[0]})
    dataset = datasets.Dataset.from_list(rows, features=features)
    dataset.to_parquet(bench.folder / "table")
    dataset.save_to_disk(bench.folder / "saved")
    for name in ("table", "saved"):
        bench.run(name, tokenizer=qwen[0])
        assert list(zip(documents(bench.out), masks(bench.out), strict=True)) == wanted


def test_reasoning_and_a_rows_variables_reach_the_template(bench, qwen):
    folder, tokenizer = qwen
    messages = turns("Tide?", "Noon.")
    messages[1]["reasoning_content"] = "Moon."
    found = examples(bench, [{"messages": messages}], tokenizer=folder)
    assert found[0][0] == template_ids(tokenizer, messages)
    assert "Moon." in trained(tokenizer, found)[0]

    plain = make_tokenizer(bench.folder / "t", "{{ title }}" + CHATML)
    rows = [{"messages": CHAT, "chat_template_kwargs": {"title": "Tides"}}]
    for form in FORMS:
        ((tokens, _),) = examples(bench, rows, form, tokenizer="t")
        assert tokens == template_ids(plain, CHAT, title="Tides")


def test_the_developer_is_the_system_to_a_template_that_would_drop_it(bench, qwen):
    told = [CHAT[0] | {"role": "developer"}, *CHAT[1:3]]
    found = examples(bench, [{"messages": told}], tokenizer=qwen[0])
    assert found[0][0] == template_ids(qwen[1], CHAT[:3])


def test_the_examples_of_one_conversation_are_held_out_together(bench, qwen):
    folder, tokenizer = qwen
    rows = [{"messages": turns(f"<{n}>", "a", "b", "c")} for n in range(8)]
    for row in rows:
        row["messages"][1]["reasoning_content"] = "why"
    examples(bench, rows, tokenizer=folder, holdout=0.25)
    held_out = [
        tokenizer.decode(tokens).split("<|im_end|>")[0]
        for tokens in documents(bench.out / "holdout")
    ]
    assert (len(held_out), len(set(held_out))) == (4, 2)


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (
            {"messages": turns([{"type": "image_url"}], "a")},
            'the type "image_url" is not supported',
        ),
        (
            {"conversations": [{"from": "bard2", "value": "a"}]},
            'conversations[0]: the role "bard2"',
        ),
        ({"messages": turns("a", None)}, 'messages[1]: "content" is null'),
        ({"messages": turns("q", [{"text": "a"}, THOUGHT])}, "its reasoning, then its text"),
        ({"messages": turns([THOUGHT], "a")}, "only the assistant can have reasoning"),
        ({"messages": turns("q", [{"type": "tool_call", "name": "tide"}])}, 'no "value"'),
        (tool_chat(TIDE, "{port"), "arguments: it is a string, and not valid JSON"),
        (tool_chat(TIDE, "[1]"), "arguments: it is a list, not an object"),
        (tool_chat(TIDE, {"days": float("nan")}), "NaN"),
        (tool_chat(TIDE, {"days": 2**63}), "beyond 63 bits"),
        (tool_chat(TIDE, {}) | {"functions": [TIDE]}, "keep one"),
        ({"instruction": "a", "output": "b", "history": [["c"]]}, "pairs of strings"),
        ({"instruction": "a", "output": 4}, '"output" is a number'),
    ],
)
def test_what_no_template_could_be_given_is_refused(bench, qwen, row, words):
    assert words in bench.refusal("a", lines([row]), tokenizer=qwen[0])


def test_rows_with_any_value_in_any_place_are_read_or_skipped(bench, qwen, sample):
    values = [None, "", "x", "[1]", "{}", 0, 1.5, True, [], [[]], [None], {}, {"name": 1}, [{}]]

    def mangled(value, generator):
        if generator.random() < 0.06:
            return generator.choice(values)
        if isinstance(value, dict):
            kept = (key for key in value if generator.random() > 0.03)
            return {key: mangled(value[key], generator) for key in kept}
        return [mangled(one, generator) for one in value] if isinstance(value, list) else value

    for seed in sample(range(100), 2):
        generator = random.Random(seed)
        shapes = [*SHAPES, *[tool_chat(TIDE, ARGUMENTS)] * 9] * 30
        rows = [mangled(row, generator) for row in shapes]
        data = lines(row for row in rows if isinstance(row, dict))
        assert len(bench.prepare("a.jsonl", data, tokenizer=qwen[0], on_error="skip")) > 30


def test_strings_go_through_the_template_on_request(bench):
    tokenizer = make_tokenizer(bench.folder / "t", CHATML)
    rows = [{"prompt": "Tide?", "completion": "Noon."}]
    assert trained(tokenizer, examples(bench, rows, tokenizer="t", train_on="all")) == [
        "Tide?Noon.<|im_end|>"
    ]
    wanted = examples(
        bench, [{"instruction": "Tide?", "input": "", "output": "Noon."}], tokenizer="t"
    )
    assert wanted[0][0] == template_ids(tokenizer, turns("Tide?", "Noon."))
    assert examples(bench, rows, tokenizer="t", as_chat=True) == wanted


def test_the_last_answer_of_a_history_can_be_trained_on_alone(bench):
    tokenizer = make_tokenizer(bench.folder / "t", CHATML)
    found = examples(bench, SHAPES, tokenizer="t", train_on="last")
    assert trained(tokenizer, found) == [f"{TEXTS[3]}<|im_end|>"] * len(SHAPES)


def advised(bench, name, message, **options):
    """Runs prepare again with the flags that the message ends with."""
    flags = shlex.split(message[message.index("--", message.rindex(": ")) :])
    execute([*bench.command(name, **options), *flags], cwd=bench.folder)
    return documents(bench.out)


@pytest.mark.parametrize("form", FORMS)
def test_columns_of_other_names_are_mapped_as_the_refusal_advises(bench, form):
    rows = [{"id": "7", "answer": "4", "the question": "2+2=", "label": False}]
    message = bench.refusal(f"a.{form}", saved(rows, form))
    assert message.endswith("--column 'prompt=the question' --column completion=answer")
    rows[0]["label"] = True
    bench.write(f"a.{form}", saved(rows, form))
    assert advised(bench, f"a.{form}", message) == ids("2+2=4")

    swapped = [{"text": "Good", "label": "false", "prompt": "unused"}]
    flags = {"column": ["prompt=text", "completion=label"]}
    assert bench.prepare(f"a.{form}", saved(swapped, form), **flags) == ids("Goodfalse")
    assert "not used: prompt" in bench.log


@pytest.mark.parametrize("form", FORMS)
def test_a_prompt_beside_one_answer_is_refused_with_the_flags_that_join_them(bench, form):
    tokenizer = make_tokenizer(bench.folder / "t", CHATML)
    name, asked, answer = f"a.{form}", CHAT[:-1], CHAT[-1]
    for row in (
        {"conversations": shared(asked), "chosen": shared(CHAT)[-1]},
        {"messages": asked, "chosen": [answer]},
        {"messages": asked, "completion": TEXTS[3]},
    ):
        message = bench.refusal(name, saved([row], form), tokenizer="t")
        assert advised(bench, name, message, tokenizer="t") == [template_ids(tokenizer, CHAT)]
        assert sum(masks(bench.out)[0]) == len(tokenizer.encode(f"{TEXTS[3]}<|im_end|>"))


def test_a_completion_that_repeats_its_prompt_is_refused(bench):
    tokenizer = make_tokenizer(bench.folder / "t", CHATML)
    for prompt in TEXTS[0], CHAT[:2]:
        data = lines([{"prompt": prompt, "chosen": CHAT}])
        message = bench.refusal("a", data, tokenizer="t", column="completion=chosen")
        assert advised(bench, "a", message, tokenizer="t") == [template_ids(tokenizer, CHAT)]


@pytest.mark.parametrize(
    ("row", "flags"),
    [
        ({"prompt": "a", "other": "b", "chosen": "c"}, "--column completion=chosen"),
        ({"prompt": CHAT[:2], "chosen": CHAT[2:3]}, "--column completion=chosen"),
        ({"instruction": "a", "input": "", "chosen": "c"}, "--column output=chosen"),
    ],
)
def test_the_advice_takes_the_chosen_answer(bench, row, flags):
    assert bench.refusal("a", lines([row])).endswith(f"as with: {flags}")


def test_a_bad_row_among_many_on_one_line_is_named_by_its_place(bench):
    rows = [{"text": "a"}, {"text": "b"}, {"text": 3}]
    assert "a.json: line 1: row 3: the field" in bench.refusal("a.json", json.dumps(rows))


def test_plain_completions_for_a_chat_model_are_told_of_its_template(bench):
    make_tokenizer(bench.folder / "t", CHATML)
    for tokenizer, as_chat, told in ("t", None, True), ("t", True, False), ("bytes", None, False):
        examples(bench, [{"prompt": "a", "completion": "b"}], tokenizer=tokenizer, as_chat=as_chat)
        assert ("--as-chat" in bench.log) == told


def test_a_base_model_is_told_how_to_get_a_template(bench):
    pipelines.save(bench.folder / "t.json", "gpt2")
    for row in SHAPES[5], SHAPES[8]:
        message = bench.refusal("a", lines([row]), tokenizer="t.json")
        assert (
            "--chat-template chatml --add-token '<|im_start|>' --add-token '<|im_end|>'" in message
        )
    message = bench.refusal("a", lines([row]), tokenizer="t.json", chat_template="llama3")
    flags = shlex.split(message[message.index("--add-token") :])
    execute(
        [*bench.command("a", tokenizer="t.json", chat_template="llama3"), *flags], cwd=bench.folder
    )


def test_a_text_beside_a_conversation_wins_with_a_warning(bench):
    tokenizer = make_tokenizer(bench.folder / "t", CHATML)
    row = {"instruction": "a", "output": "b", "text": "c"}
    assert bench.prepare("a", lines([row])) == ids("c")
    assert "--column output=output" in bench.log
    got = bench.prepare("a", lines([row]), tokenizer="t", column="output=output")
    assert got == [template_ids(tokenizer, turns("a", "b"))]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"column": "system=note"}, "--column system=note has no effect"),
        ({"column": "text=nothing"}, "--column text=nothing has no effect"),
        ({"column": "note=text"}, "the field comes first: --column text=note"),
        ({"column": "question=note"}, 'there is no field "question"'),
        ({"column": ["text=note", "text=text"]}, "already has the column"),
        ({"column": "text"}, "FIELD=COLUMN"),
        ({"as_chat": True}, "--as-chat has no effect"),
        ({"train_on": "last"}, "--train-on has no effect"),
        ({"template_var": "a=1"}, "--template-var has no effect"),
        ({"chat_template": "missing.jinja"}, "--chat-template has no effect"),
    ],
    ids=str,
)
def test_a_flag_without_effect_is_refused(bench, flags, words):
    assert words in bench.refusal("a", lines([{"text": "a", "note": "b"}]), **flags)


def test_a_run_needs_each_flag_for_one_of_its_inputs(bench, new_run):
    pairs = bench.write("pairs.jsonl", lines([{"q": "Tide?", "a": "Noon."}] * 30))
    texts = bench.write("texts.jsonl", lines(["Some text."] * 30))
    flags = {"model": "tiny", "data": texts, "eval_data": pairs, "steps": 1}
    run = new_run(column=["prompt=q", "completion=a"], **flags).train()
    for _ in range(2):
        assert "--train-on has no effect" in run.train(2, train_on="last").log


def test_each_setting_that_decides_tokens_has_its_own_prepared_folder(bench, new_run):
    template = bench.write("t.jinja", "{{ title }}" + CHATML)
    make_tokenizer(bench.folder / "t", CHATML)
    data = bench.write("a.jsonl", lines([{"q": "Tide?", "a": "Noon.", "b": "Late."}] * 30))
    model = {"model": "tiny", "model_set": "vocab_size=1000", "tokenizer": bench.folder / "t"}
    run, grown = (new_run(**model, data=data, steps=1, seq_len=64) for _ in range(2))
    flags = {"column": ["prompt=q", "completion=a"]}
    changes = [{}, {"as_chat": True}, {"chat_template": template}, {"template_var": "title=A"}]
    changes += [{"train_on": "all"}, {"column": ["prompt=q", "completion=b"]}]
    for change in [*changes, None]:
        if change is None:
            template.write_text("B{{ title }}" + CHATML)
        flags |= change or {}
        run.train(status=None if change != {} else 0, **flags)
    grown.train(add_token="Tide", **flags)  # a run that has begun cannot gain a token
    names = {path.name for one in (run, grown) for path in one.folder.glob("data/*")}
    assert len(names) == len(changes) + 2


@pytest.mark.parametrize("field", ["prompt", "input_ids"])
def test_a_null_field_is_named(field, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({field: None}))
    error = refusal("prepare", tmp_path / "a.jsonl", tokenizer="bytes", out=tmp_path / "out")
    assert f'"{field}" is null' in error
