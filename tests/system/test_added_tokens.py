"""--add-token gives the ids of add_special_tokens(), in files that transformers loads."""

import shutil

import pytest
from corpora import Bench, lines
from pipelines import documents
from product import assert_identical
from test_tokenizer_carrying import export, make_model, tokenizer_files
from test_tokenizer_settings import CASES, CLASSES, TEXTS, make
from transformers import AutoTokenizer

ADDED = ["<|turn|>", "Hello", "\u27e6end\u27e7", "x"]  # "x" is in every vocabulary
SAMPLES = [*TEXTS, "<|turn|>a <|turn|> b\u27e6end\u27e7\n axe"]
SETTINGS = {name: ("qwen", case) for name, case in CASES.items() if "drops" not in name}
SETTINGS |= {name: (name, {"tokenizer_class": CLASSES[name]}) for name in CLASSES}


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


@pytest.mark.sanitize
@pytest.mark.parametrize("case", SETTINGS)
def test_new_tokens_have_the_ids_that_transformers_gives_them(bench, case):
    family, settings = SETTINGS[case]
    wanted = AutoTokenizer.from_pretrained(make(bench.folder / "own", family, **settings))
    special = set(wanted.all_special_tokens)
    wanted.add_special_tokens({"extra_special_tokens": ADDED}, replace_extra_special_tokens=False)
    got = bench.prepare("a.jsonl", lines(SAMPLES), tokenizer="own", add_token=ADDED, eos="none")
    assert got == wanted(SAMPLES).input_ids

    loaded = AutoTokenizer.from_pretrained(bench.out / "tokenizer")
    assert loaded(SAMPLES).input_ids == got
    assert loaded.get_vocab() == wanted.get_vocab()
    assert set(loaded.all_special_tokens) >= special
    assert loaded.decode(loaded.convert_tokens_to_ids(ADDED), skip_special_tokens=True) == ""


def test_bytes_gains_tokens_after_its_end_of_text(bench):
    assert bench.prepare("a.txt", "a<new>", add_token="<new>") == [[97, 257, 256]]


def test_a_token_that_would_change_nothing_is_refused(bench):
    assert "has that token, with the id 256" in bench.refusal("a", "a", add_token="<|endoftext|>")
    assert "given twice" in bench.refusal("a", "a", add_token=["<a>", "<a>"])
    assert "UTF-8" in bench.refusal("a", "a", add_token="\udcff")
    assert "needs a tokenizer" in bench.refusal("a", "a", add_token="<a>", tokenizer=None)


@pytest.mark.parametrize("by", ["train", "prepare"])
def test_new_tokens_reach_the_export_across_a_resume(bench, new_run, by):
    model = make_model(bench.folder / "model", "qwen")
    wanted = AutoTokenizer.from_pretrained(model)
    wanted.add_special_tokens({"extra_special_tokens": ADDED})
    path = bench.write("a.jsonl", lines(SAMPLES * 4))
    bench.run(path, tokenizer=model, add_token=ADDED)
    flags = {"data": path, "add_token": ADDED} if by == "train" else {"data": bench.out}
    run = new_run(model=model, steps=2, nproc=2, **flags).train(stop_after=1)
    if by == "prepare":
        assert "cannot gain tokens" in run.refusal(add_token="<late>")
    else:
        assert [documents(one) for one in run.folder.glob("data/*")] == [documents(bench.out)]

    loaded = export(run.train().folder, bench.folder / "export")
    assert loaded(SAMPLES).input_ids == wanted(SAMPLES).input_ids
    for name in ("generation_config.json", "chat_template.jinja"):
        assert tokenizer_files(bench.folder / "export")[name] == tokenizer_files(model)[name]


def test_tokens_are_added_to_the_model_where_the_data_has_no_tokenizer(new_run, tmp_path):
    assert "needs a tokenizer" in new_run(steps=1).refusal(add_token="<a>")
    run = new_run(model=make_model(tmp_path / "model", "qwen"), steps=1)
    assert "has no effect" in run.refusal(add_token="<|im_end|>")
    size = len(AutoTokenizer.from_pretrained(tmp_path / "model"))
    run.train(add_token="<a>")
    assert export(run.folder, tmp_path / "export")("<a>").input_ids == [size]


def test_a_model_of_bytes_that_has_grown_prepares_its_text_again(bench, new_run):
    data = bench.write("a.jsonl", lines(["a <new> text"] * 30))
    flags = {"model": "tiny", "data": data, "add_token": "<new>", "steps": 2}
    run = new_run(**flags).train(stop_after=1)
    shutil.rmtree(run.folder / "data")
    assert_identical(run.train(), new_run(**flags).train())
