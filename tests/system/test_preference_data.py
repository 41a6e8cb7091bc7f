"""Pairs of preferences, in any shape and format, are each two completions."""

import h5py
import pytest
from corpora import Bench, ids, lines, masks
from pipelines import documents
from product import Run, refusal, report, warnings
from test_chat import CHATML, make_tokenizer, turns
from test_row_shapes import FORMS, examples, saved, shared

pytestmark = pytest.mark.sanitize

ASKED = turns("Tide?", "Noon.", "And then?")
GOOD, BAD = ({"role": "assistant", "content": text} for text in ("[1] Midnight.", "42"))
WHOLE = {"chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD]}
STRINGS = {"chosen": GOOD["content"], "rejected": BAD["content"]}
CHATS = [
    {"prompt": ASKED, "chosen": [GOOD], "rejected": [BAD]},
    {"prompt": ASKED, "chosen": GOOD, "rejected": BAD},
    {"prompt": ASKED} | STRINGS,
    WHOLE,
    {"prompt": "And then?"} | WHOLE,
    {"prompt": ASKED} | WHOLE,
    {"messages": ASKED, "chosen": [GOOD], "rejected": [BAD]},
    {"conversations": shared(ASKED), "chosen": shared([GOOD])[0], "rejected": shared([BAD])[0]},
    {"instruction": "And then?", "history": [["Tide?", "Noon."]]} | STRINGS,
]


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    make_tokenizer(folder, CHATML)
    return folder


@pytest.fixture
def run(tmp_path):
    sizes = {"seq_len": 8, "global_batch": 2, "steps": 1, "device": "cpu", "threads": 1}
    return Run(tmp_path / "run", model="tiny", data=tmp_path / "a.jsonl", **sizes)


@pytest.mark.sampled(1, core=lambda form: form == "jsonl")
@pytest.mark.parametrize("form", FORMS)
def test_every_shape_of_chat_gives_the_two_completions(bench, tokenizer, form):
    rows = [{"prompt": ASKED, "completion": [answer]} for answer in (GOOD, BAD)]
    wanted = examples(bench, rows, tokenizer=tokenizer)
    for row in CHATS:
        assert examples(bench, [row], form, tokenizer=tokenizer) == wanted, row


@pytest.mark.sampled(1, core=lambda form: form == "csv")
@pytest.mark.parametrize("form", FORMS)
def test_strings_are_joined_and_a_missing_prompt_is_what_both_begin_with(bench, form):
    def answers(*rows, **flags):
        found = examples(bench, rows, form, **flags)
        return [bytes(t for t, m in zip(*one, strict=True) if m and t < 256) for one in found]

    assert answers({"prompt": "a"} | STRINGS) == [b"[1] Midnight.", b"42"]
    assert documents(bench.out) == ids("a[1] Midnight.", "a42")
    assert answers({"chosen": "It is blue", "rejected": "It is red"}) == [b" blue", b" red"]
    assert answers({"chosen": "grün", "rejected": "grön"}) == ["ün".encode(), "ön".encode()]
    assert answers({"chosen": "so ö", "rejected": "so ö!"}) == ["ö".encode(), "ö!".encode()]
    mapped = ["prompt=q", "chosen=good", "rejected=bad"]
    assert answers({"q": "a", "good": "b", "bad": "c"}, column=mapped) == [b"b", b"c"]


def test_as_chat_lays_strings_out_by_the_template(bench, tokenizer):
    row = {"prompt": "Tide?", "system": "Be brief."} | STRINGS
    chat = {"prompt": turns("Tide?", system="Be brief.")} | STRINGS
    wanted = examples(bench, [chat], tokenizer=tokenizer)
    assert examples(bench, [row], tokenizer=tokenizer, as_chat=True) == wanted


def test_a_row_that_is_a_conversation_too_is_a_pair_only_when_asked(bench, tokenizer, run):
    rows = [{"prompt": "And then?", "messages": WHOLE["chosen"]} | WHOLE]
    assert len(examples(bench, rows, tokenizer=tokenizer)) == 1
    assert "give --column chosen=chosen" in bench.log
    wanted = examples(bench, [WHOLE], tokenizer=tokenizer)
    assert examples(bench, rows, tokenizer=tokenizer, column="chosen=chosen") == wanted
    run.train(objective="preference", tokenizer=tokenizer, model_set="vocab_size=2000", seq_len=99)
    assert "reward_margin" in run.metrics()[0]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "a", "chosen": "b", "rejected": None}, 'the field "rejected" is null'),
        ({"prompt": "a", "chosen": 3, "rejected": "b"}, '"chosen" is a number'),
        ({"prompt": None} | STRINGS, 'the field "prompt" is null'),
        ({"question": "a"} | STRINGS, "give: --column prompt=question"),
        ({"chosen": [GOOD], "rejected": [BAD]}, "do not begin with the same message"),
        ({"prompt": "Other?"} | WHOLE, "neither answers the prompt nor"),
        ({"prompt": ASKED, "chosen": [GOOD], "rejected": []}, '"rejected" has no message from'),
        ({"chosen": "", "rejected": "a"}, '"chosen" has no token to score'),
        ({"prompt": "a", "completion": "b"}, "this is not a pair of preferences"),
    ],
)
def test_a_bad_pair_is_named(bench, tokenizer, row, cause):
    message = bench.refusal("a.jsonl", lines([WHOLE, row]), tokenizer=tokenizer)
    assert "a.jsonl: line 2: " in message
    assert cause in message


def test_a_pair_is_skipped_held_out_and_stored_whole(bench):
    rows = [{"prompt": f"{i}:", "chosen": "yes", "rejected": "no"} for i in range(30)]
    rows[3]["rejected"], rows[4]["weight"] = None, 0
    flags = {"holdout": 0.25, "shard_tokens": 20, "on_error": "skip"}
    kept = bench.prepare("a.jsonl", saved(rows, "jsonl"), **flags)
    assert "in 21 pairs" in bench.log
    found = kept + documents(bench.out / "holdout")
    wanted = [ids(f"{i}:yes", f"{i}:no") for i in range(30) if i not in (3, 4)]
    assert sorted(map(list, zip(found[::2], found[1::2], strict=True))) == sorted(wanted)
    assert masks(bench.out)[1] == [0, 0, 1, 1, 1]
    with h5py.File(min(bench.out.glob("*.h5"))) as shard:
        assert shard.attrs["tessera_format"] == 2, "earlier releases would train on both answers"


def test_a_pair_whose_answers_are_the_same_is_left_out_and_named(bench, run):
    good = [{"prompt": f"{i}", "chosen": "yes", "rejected": "no"} for i in range(2)]
    late = {"prompt": "a", "chosen": "0123456789 yes", "rejected": "0123456789 no"}
    filled = {"prompt": "a very long prompt", "chosen": "yes", "rejected": "no"}
    same = {"prompt": "a", "chosen": "yes", "rejected": "yes"}
    cause = "the chosen and rejected answers are the same"
    truncated = f"{cause} after truncation to --seq-len 8"

    bench.write("a.jsonl", lines([late]))
    assert f"a.jsonl: line 1: {truncated}, and the longer needs 15" in refusal(
        "train", **run.options
    )

    bench.prepare("a.jsonl", lines([late, good[0], same, filled, good[1]]), shard_tokens=30)
    said = "\n".join(warnings(run.train(data=bench.out).log))
    for line, reason in (1, truncated), (3, f"{cause};"), (4, truncated):
        assert f"a.jsonl: line {line}: {reason}" in said
    shown = report("inspect", bench.out, seq_len=8)
    assert (shown["pairs"], shown["rows"]) == (5, 2)
    texts = [document["text"] for document in shown["samples"][1]["documents"]]
    assert texts == ["1⟦yes<|endoftext|>⟧", "1⟦no<|endoftext|>⟧"]
    bench.write("a.jsonl", lines(good))
    assert run.history() == Run(bench.folder / "good", **run.options).train().history()


def test_a_plan_recognises_pairs_in_a_corpus_and_in_shards(bench, tokenizer):
    def planned(**flags):
        flags |= {"model": "tiny", "device": "cuda", "gpu": "h100"}
        return report("plan", **flags)["device_bytes"]

    bench.prepare("a.jsonl", lines([CHATS[-3]]), tokenizer=tokenizer)
    wanted = planned(objective="preference")
    assert planned(data=bench.folder / "a.jsonl") == planned(data=bench.out) == wanted
    assert planned(data=bench.write("b.jsonl", lines(["text"]))) == planned() < wanted


def test_data_and_objective_must_agree(bench, run):
    pairs = bench.write("a.jsonl", lines([{"prompt": "a"} | STRINGS]))
    bench.prepare("b.jsonl", lines([{"prompt": "a", "completion": "b"}]))
    for flags, cause in (
        ({"objective": "next-token"}, "--column completion=chosen"),
        ({"objective": "preference", "data": bench.out}, "holds no pairs"),
        ({"data": [pairs, bench.out]}, "holds no pairs"),
        ({"data": bench.out, "eval_data": pairs}, "holds pairs"),
        ({"train_on": "all"}, "--train-on all cannot be used with pairs"),
    ):
        assert cause in refusal("train", **run.options | flags)
