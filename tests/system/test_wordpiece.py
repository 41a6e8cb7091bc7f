"""BERT's tokenizer gives the ids of the tokenizers library and of transformers' BertTokenizer."""

import json
import random
import unicodedata

import pipelines
import pytest
from model_files import write_json
from pipelines import BERT_TOKENS, assert_agrees, description, documents, save
from product import refusal, tessera
from test_tokenizer import ASSIGNED, in_lines, plain_bytes, thinned
from tokenizers import normalizers, pre_tokenizers
from transformers import AutoTokenizer, BertTokenizer

TEXTS = ["H\u00e9llo, W\u00f6rld! \u4e00\u4e01 [MASK] <mask>", *pipelines.texts(3, 20)]
EDGES = [0x4DBF, 0x9FFF, 0xE000, 0x2A6DF, 0x2B81F, 0x2B91F, 0x2CEAF, 0xF0000, 0x10FFFD, 0x10FFFF]
CHARACTERS = [chr(code) for code in [0, *thinned(ASSIGNED), *EDGES]]


@pytest.mark.parametrize("strip_accents", [True, False])
def test_every_character_is_normalised_as_in_the_library(tmp_path, strip_accents):
    marks = [c for c in CHARACTERS if unicodedata.combining(c)]
    generator = random.Random(0)
    mixed = ["\u00e9" + "".join(generator.choices([*marks, "\u200b"], k=6)) for _ in range(5000)]
    path = plain_bytes(tmp_path / "t.json", normalizers.BertNormalizer(strip_accents=strip_accents))
    assert_agrees(path, in_lines(CHARACTERS + mixed), decode=False)


def test_words_end_at_the_librarys_punctuation(tmp_path):
    path = plain_bytes(tmp_path / "t.json", split=pre_tokenizers.BertPreTokenizer())
    assert_agrees(path, in_lines([f"a{c}" for c in CHARACTERS]), decode=False)


@pytest.mark.sanitize
def test_a_word_that_is_too_long_or_cannot_be_finished_is_one_unknown_token(tmp_path):
    untyped = description("cased_bert")
    del untyped["model"]["type"]
    library = save(tmp_path / "t.json", untyped)
    words = ["a" * 100, "a" * 101, "\u00e9" * 100, "a" * 200000, "aaaqq", "a\0a", "\0"]
    assert [library.encode(word).tokens[1:-1] == ["[UNK]"] for word in words[:2]] == [False, True]
    assert_agrees(tmp_path / "t.json", words)


def assert_as_transformers(path, tokenizer):
    (result,) = pipelines.drive([path], TEXTS)
    assert result.get("encoded") == [tokenizer(TEXTS).input_ids] * 3, result.get("error")


def write_vocab_txt(path, family, start="", end="\n"):
    ids = description(family)["model"]["vocab"]
    tokens = [token if token == token.strip() else f"[unused{ids[token]}]" for token in ids]
    path.parent.mkdir(exist_ok=True)
    path.write_bytes((start + end.join(tokens) + end).encode())
    return path


SETTINGS = [
    {"do_lower_case": False},
    {"do_lower_case": True, "strip_accents": False},
    {"do_lower_case": False, "strip_accents": True, "tokenize_chinese_chars": False},
]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("file", ["tokenizer.json", "vocab.txt"])
def test_the_classs_settings_apply_as_in_transformers(tmp_path, file, settings):
    (save if file == "tokenizer.json" else write_vocab_txt)(tmp_path / file, "bert")
    write_json(tmp_path / "tokenizer_config.json", settings)
    write_json(tmp_path / "config.json", {"model_type": "bert"})
    assert_as_transformers(tmp_path, AutoTokenizer.from_pretrained(tmp_path))


@pytest.mark.sanitize
def test_a_vocab_txt_saved_on_windows_gives_the_same_ids(tmp_path):
    write_vocab_txt(tmp_path / "clean/vocab.txt", "bert")
    saved = write_vocab_txt(tmp_path / "bert-vocab.txt", "bert", start="\ufeff", end="\r\n")
    assert_as_transformers(saved, BertTokenizer.from_pretrained(tmp_path / "clean"))


@pytest.mark.parametrize(
    ("tokens", "settings", "cause"),
    [
        ([*BERT_TOKENS, "A", "a"], {}, "do_lower_case"),
        (BERT_TOKENS[:-1], {}, "lacks the mask_token [MASK]"),
        ([], {}, "it is empty"),
        ([*BERT_TOKENS, "\0"], {}, "not text in UTF-8"),
        (BERT_TOKENS, {"tokenizer_class": "BertJapaneseTokenizer"}, "only for BertTokenizer"),
    ],
)
def test_a_vocab_txt_that_could_give_wrong_ids_is_refused(tmp_path, tokens, settings, cause):
    (tmp_path / "vocab.txt").write_text("".join(f"{token}\n" for token in tokens))
    write_json(tmp_path / "tokenizer_config.json", settings)
    (tmp_path / "text.txt").write_text("a")
    options = {"tokenizer": tmp_path / "vocab.txt", "out": tmp_path / "out"}
    assert cause in refusal("prepare", tmp_path / "text.txt", **options)


@pytest.mark.parametrize("family", ["bert", "cased", "roberta", "vocab.txt"])
def test_transformers_loads_the_tokenizer_beside_the_shards_with_its_mask(tmp_path, family):
    path = tmp_path / "given" / (family if family == "vocab.txt" else "t.json")
    if family == "vocab.txt":
        write_vocab_txt(path, "bert")
    else:
        save(
            path,
            json.loads(pipelines.bert(lowercase=False).to_str()) if family == "cased" else family,
        )
    texts = [text for text in TEXTS[:1] + TEXTS[-20:] if text.strip() and "\0" not in text]
    (tmp_path / "text.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))
    tessera("prepare", tmp_path / "text.jsonl", tokenizer=path, out=tmp_path / "out")
    loaded = AutoTokenizer.from_pretrained(tmp_path / "out/tokenizer")
    assert loaded.mask_token == ("<mask>" if family == "roberta" else "[MASK]")
    assert documents(tmp_path / "out") == loaded(texts).input_ids
