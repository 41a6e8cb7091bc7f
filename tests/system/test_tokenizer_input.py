"""A tokenizer.json that is unsupported or damaged gets one message, and never a crash."""

import copy
import json
import random

import pipelines
import pytest
from pipelines import description
from product import refusal


def split(pattern, behavior="Isolated"):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": False}


BYTE_LEVEL = {"type": "ByteLevel"}
REFUSED = [
    ("normalizer", {"type": "NFKC"}, "normalizer: NFKC is not supported"),
    ("normalizer", {"type": "Replace", "pattern": {"Regex": " +"}, "content": " "}, "Regex"),
    ("normalizer", {"type": "Prepend", "prepend": "ab"}, "prepend"),
    ("normalizer", {"type": "Sequence", "normalizers": [{"type": "NFC"}] * 40}, "32 stages"),
    ("pre_tokenizer", {"type": "Whitespace"}, "pre_tokenizer: Whitespace is not supported"),
    ("pre_tokenizer", BYTE_LEVEL | {"novel": 1}, "novel is not supported"),
    ("pre_tokenizer", {"type": "Sequence", "pretokenizers": [BYTE_LEVEL, split("a")]}, "after"),
    ("pre_tokenizer", split("a", "Contiguous"), "Contiguous"),
    ("pre_tokenizer", split(r"\w+"), r"\w"),
    ("pre_tokenizer", split("(?<=a)b"), "(?<="),
    ("pre_tokenizer", split("[a-z&&[^b]]"), "&&"),
    ("pre_tokenizer", split("a{1,3}+"), "{1,3}+"),
    ("pre_tokenizer", split("a$"), "$"),
    ("pre_tokenizer", split("a*"), "empty"),
    ("pre_tokenizer", split("(a"), "not valid"),
    ("post_processor", {"type": "RobertaProcessing"}, "RobertaProcessing: cls must be a token"),
    ("post_processor", {"type": "TemplateProcessing", "single": []}, "sequence A"),
    ("decoder", {"type": "CTC"}, "decoder: CTC is not supported"),
    ("decoder", {"type": "Strip", "content": " ", "start": 1, "stop": 0}, "after Fuse"),
    ("added_tokens", [{"content": "x", "single_word": True}], "single_word"),
    ("version", "2.0", "version 2.0"),
    ("model", None, "not a tokenizer.json"),
    ("model.type", "Unigram", "Unigram is not supported"),
    ("model.dropout", 0.1, "dropout"),
    ("model.end_of_word_suffix", "</w>", "end_of_word_suffix"),
    ("model.unk_token", "<?>", "<?>"),
    ("model.merges", ["a b c"], "merge 1 is not a pair"),
    ("model.merges", [["a", "nowhere"]], "nowhere"),
    ("model.vocab.a", 1 << 40, "vocab: a is 1099511627776"),
    ("model.vocab.a", 0, "both have the id 0"),
]


def prepare_refusal(folder, tokenizer, text="some text", **options):
    (folder / "text.txt").write_text(text)
    out = folder / "out"
    message = refusal("prepare", folder / "text.txt", out=out, tokenizer=tokenizer, **options)
    assert not out.exists()
    return message


@pytest.mark.parametrize(("place", "value", "named"), REFUSED, ids=[row[2] for row in REFUSED])
def test_what_is_not_supported_is_refused_by_name(tmp_path, place, value, named):
    parent = changed = description("gpt2")
    *path, key = place.split(".")
    for step in path:
        parent = parent[step]
    parent[key] = value
    (tmp_path / "t.json").write_text(json.dumps(changed))
    message = prepare_refusal(tmp_path, tmp_path / "t.json")
    assert named in message.partition("t.json: ")[2]


@pytest.mark.sanitize
def test_what_is_no_tokenizer_is_refused_with_the_remedy(tmp_path):
    assert "does not exist" in prepare_refusal(tmp_path, tmp_path / "absent.json")
    assert "no tokenizer.json" in prepare_refusal(tmp_path, tmp_path)
    (tmp_path / "tokenizer.model").write_bytes(b"\n\x0e\n\x05<unk>")
    assert "save_pretrained" in prepare_refusal(tmp_path, tmp_path)
    assert "SentencePiece" in prepare_refusal(tmp_path, tmp_path / "tokenizer.model")
    (tmp_path / "tokenizer.json").write_text(pipelines.described("gpt2")[:5000])
    assert "not valid JSON" in prepare_refusal(tmp_path, tmp_path)


def test_a_pattern_that_would_never_finish_is_stopped(tmp_path):
    slow = description("gpt2") | {"pre_tokenizer": split("(?:a+)+[bc]")}
    (tmp_path / "t.json").write_text(json.dumps(slow))
    assert "cannot split" in prepare_refusal(tmp_path, tmp_path / "t.json", "a" * 60 + "!b")


def shrunk(family):
    """With few merges, so that a mutation mostly lands on something else."""
    whole = description(family)
    model = whole["model"]
    needed = {*pipelines.BERT_TOKENS, "<pad>", "##a", "##b"}
    if "merges" in model:
        model["merges"] = model["merges"][:8]
        needed |= {token for pair in model["merges"] for token in (*pair, "".join(pair))}
    kept = [t for t in model["vocab"] if t in needed or t in "<unk></s><s>abc" or "<0x2" in t]
    model["vocab"] = {token: i for i, token in enumerate(kept)}
    if family == "llama3":
        begin = whole["post_processor"]["processors"][1]["special_tokens"]["<|begin_of_text|>"]
        begin["ids"] = [len(kept)]
    return whole


def places(value, weight=1.0):
    """Each container and key, with a weight that keeps the vocabulary from taking every hit."""
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key, weight / max(len(value), 8)
        if isinstance(value[key], dict | list):
            yield from places(value[key], weight)


ODD = [None, True, False, -1, 0, 300, 1 << 24, 1 << 31, 1 << 62, 0.5, "", " ", "\u0120", [], {}]
SYNTAX = [*"\\[](){}?*+|^$ ,1a\u2581\U0001f600", r"\p{", r"\x{", "(?", r"\S"]


def mutated(generator, originals):
    whole = copy.deepcopy(generator.choice(originals))
    for _ in range(generator.randint(1, 2)):
        found = list(places(whole))
        parent, key, _ = generator.choices(found, [weight for *_, weight in found])[0]
        old, kind = parent[key], generator.random()
        if kind < 0.15:
            del parent[key]
        elif kind < 0.6 and isinstance(old, bool):
            parent[key] = not old
        elif kind < 0.6 and isinstance(old, str):
            at = generator.randint(0, len(old))
            parent[key] = old[:at] + generator.choice(SYNTAX) + old[at + generator.randint(0, 3) :]
        elif kind < 0.8:
            others = list(places(generator.choice(originals)))
            donor, name, _ = generator.choice([p for p in others if p[1] == key] or others)
            parent[key] = copy.deepcopy(donor[name])
        else:
            parent[key] = copy.deepcopy(generator.choice(ODD))
    data = bytearray(json.dumps(whole, ensure_ascii=False).encode())
    if generator.random() < 0.1:
        at = generator.randrange(len(data))
        data[at : at + generator.choice([0, 1, 50, len(data)])] = generator.randbytes(1)
    return data


def fuzz(folder, seed, count):
    """Whatever is accepted must also give the same ids in parts as whole, and valid text."""
    generator = random.Random(seed)
    originals = [shrunk(family) for family in pipelines.FAMILIES]
    paths = [folder / f"{i}.json" for i in range(count)]
    for path in paths:
        path.write_bytes(mutated(generator, originals))
    texts = [pipelines.random_text(generator, 20) for _ in range(3)]
    results = pipelines.drive(paths, texts, [generator.choices(range(-1, 60), k=30)])
    for path, result in zip(paths, results, strict=True):
        if "error" in result:
            assert path.name in result["error"]
        else:
            whole, *in_parts = result["encoded"]
            assert in_parts == [whole, whole], path
            assert None not in result["decoded"][0], path
    return sum("error" not in result for result in results)


@pytest.mark.sanitize
def test_the_reader_survives_fuzzing(tmp_path):
    assert 100 < fuzz(tmp_path, 0, 600) < 500
