"""The files beside a tokenizer.json change its ids as in AutoTokenizer, or are refused."""

import json
import random
import shutil

import checkpoint_format
import h5py
import pipelines
import pytest
import reference
import xxhash
from model_files import write_json
from pipelines import assert_agrees, description, documents, save
from product import assert_identical, refusal, tessera
from transformers import AutoTokenizer

PLAIN = "PreTrainedTokenizerFast"
CLASSES = {
    "gpt2": "GPT2Tokenizer",
    "neox": "GPTNeoXTokenizerFast",
    "qwen": "Qwen2Tokenizer",
    "mistral": "LlamaTokenizer",
    "qwen3_5": "Qwen3_5Tokenizer",
    "gemma": "GemmaTokenizer",
}
NEW = ["<ponder>", "<pad>", "<img>", "<A\u030a>", "<n\0l>", "the"]
TEXTS = [
    "Hello",
    " Hello</s>there <|endoftext|> x <unk><|padding|> [L] y [R] z<|im_end|>",
    *(f"a {token} b{token}c" for token in [*NEW, "<\u00c5>"]),
]
CPU = {"device": "cpu", "precision": "fp32", "threads": 1}


def token(content, **flags):
    return {"content": content} | flags


def make(folder, family, special_tokens_map=None, added_tokens=None, **config):
    save(folder / "tokenizer.json", family)
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": PLAIN} | config)
    for name, value in (("special_tokens_map", special_tokens_map), ("added_tokens", added_tokens)):
        if value is not None:
            write_json(folder / f"{name}.json", value)
    return folder


def assert_as_transformers(folder, result=None):
    result = result or pipelines.drive([folder], TEXTS)[0]
    assert "error" not in result, result
    wanted = AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids
    assert result["encoded"] == [wanted] * 3, folder


def decoder(*tokens):
    return {"added_tokens_decoder": {str(1000 - i): one for i, one in enumerate(tokens)}}


CASES = {
    "decoder": decoder(token("<ponder>"), token("<img>", special=True), token("the")),
    "stripping": decoder(token("<ponder>", lstrip=True), token("<|endoftext|>", rstrip=True)),
    "normalized": decoder(token("<A\u030a>")),
    "special is not normalized": decoder(token("<A\u030a>", special=True)),
    "named": {"pad_token": "<pad>", "image_token": "<img>", "bos_token": "<ponder>"},
    "named object": {"pad_token": token("<pad>", lstrip=True, __type="AddedToken")},
    "additional": {"additional_special_tokens": ["<img>", "<n\0l>"]},
    "extra list": {"extra_special_tokens": ["<img>", "<pad>"]},
    "extra object": {"extra_special_tokens": {"image_token": "<img>"}, "pad_token": "<pad>"},
    "map": {
        "pad_token": "<img>",
        "special_tokens_map": {
            "pad_token": token("<pad>", rstrip=True),
            "additional_special_tokens": ["<ponder>"],
        },
    },
    "added_tokens.json": {"added_tokens": {"<img>": 1001, "<A\u030a>": 1000}},
    "a class drops what the decoder lacks": {
        "tokenizer_class": "Qwen2Tokenizer",
        "added_tokens_decoder": {},
    },
    "a decoder hides the older files": decoder(token("<ponder>"))
    | {"added_tokens": {"<img>": 1001}, "special_tokens_map": {"pad_token": "<pad>"}},
}


@pytest.mark.sanitize
@pytest.mark.parametrize("case", CASES)
def test_a_token_that_only_another_file_lists_is_a_token(tmp_path, case):
    assert_as_transformers(make(tmp_path, "qwen", **CASES[case]))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("gpt2", {"add_prefix_space": True}),
        ("neox", {"add_prefix_space": True}),
        ("qwen", {"add_prefix_space": True, "add_bos_token": True, "bos_token": "<pad>"}),
        ("qwen", {"add_prefix_space": True, "tokenizer_class": PLAIN, "pad_token": "<pad>"}),
        ("mistral", {"legacy": True}),
        ("mistral", {"add_prefix_space": False}),
        ("llama2", {"legacy": False, "tokenizer_class": "LlamaTokenizerFast"}),
    ],
)
def test_a_classs_settings_are_honoured(tmp_path, family, config):
    config = {"tokenizer_class": CLASSES.get(family)} | config
    assert_as_transformers(make(tmp_path, family, **config))


@pytest.mark.parametrize("model_type", ["phi3", "mistral", "granite", "deepseek_v3", "llama"])
def test_the_models_type_can_overrule_the_class(tmp_path, model_type):
    """Phi-3 names LlamaTokenizer, which would put no space after a special token."""
    make(tmp_path, "llama2", tokenizer_class="LlamaTokenizer", legacy=False)
    write_json(tmp_path / "config.json", {"model_type": model_type})
    assert_as_transformers(tmp_path)


def random_settings(generator, family):
    def some(values, most=2):
        return generator.sample(list(values), generator.randint(0, most))

    def flags():
        names = some(["lstrip", "rstrip", "normalized"], 3)
        return {name: generator.random() < 0.5 for name in names}

    def named(**marks):
        content = generator.choice([*NEW, "<|endoftext|>"])
        return generator.choice([content, token(content, **flags(), **marks)])

    def special(**marks):
        keys = some(["bos_token", "unk_token", "pad_token", "image_token", "audio_token"], 3)
        lists = some(["additional_special_tokens", "extra_special_tokens"])
        return {key: named(**marks) for key in keys} | {key: some(NEW) for key in lists}

    config = special(__type="AddedToken")
    config["tokenizer_class"] = generator.choice([PLAIN, CLASSES[family]])
    if generator.random() < 0.2:
        config["extra_special_tokens"] = {"video_token": generator.choice(NEW)}
    if generator.random() < 0.5:
        own = {str(one.pop("id")): one | flags() for one in description(family)["added_tokens"]}
        more = [token(one, special=generator.random() < 0.5, **flags()) for one in some(NEW, 3)]
        config["added_tokens_decoder"] = decoder(*more)["added_tokens_decoder"] | own
    numbered = {one: 1100 - i for i, one in enumerate(some(NEW))}
    return config | {"special_tokens_map": special(), "added_tokens": numbered}


@pytest.mark.sanitize
def test_any_mixture_of_the_files_gives_transformers_ids(tmp_path, sample):
    folders = []
    for seed in sample(range(1000), 60):
        generator = random.Random(seed)
        family = generator.choice(list(CLASSES))
        folders.append(make(tmp_path / str(seed), family, **random_settings(generator, family)))
    for folder, result in zip(folders, pipelines.drive(folders, TEXTS), strict=True):
        assert_as_transformers(folder, result)


REFUSED = [
    ({"split_special_tokens": True}, "split_special_tokens"),
    ({"fast_tokenizer_files": ["tokenizer.4.0.json"]}, "fast_tokenizer_files"),
    ({"add_prefix_space": True, "tokenizer_class": None}, "add_prefix_space"),
    ({"add_prefix_space": True, "tokenizer_class": "GPT2Tokenizer"}, "add_prefix_space"),
    (decoder(token("<ponder>", single_word=True)), "single_word"),
    (decoder(token("<ponder>")) | {"tokenizer_class": "Qwen2Tokenizer"}, "<ponder>"),
    ({"added_tokens_decoder": {"first": token("<ponder>")}}, "first"),
    ({"added_tokens": {"<ponder>": "1"}}, "added_tokens.json"),
    ({"pad_token": 7}, "special tokens"),
]


def prepare(folder, tokenizer, text="a<ponder>b " * 200, name="data", **options):
    (folder / "text.txt").write_text(text)
    tessera("prepare", folder / "text.txt", out=folder / name, tokenizer=tokenizer, **options)
    return folder / name


@pytest.mark.sanitize
@pytest.mark.parametrize(("config", "named"), REFUSED, ids=[row[1] for row in REFUSED])
def test_a_setting_that_is_not_honoured_is_refused(tmp_path, config, named):
    (tmp_path / "text.txt").write_text("text")
    options = {"out": tmp_path / "out", "tokenizer": make(tmp_path / "t", "qwen", **config)}
    message = refusal("prepare", tmp_path / "text.txt", **options)
    assert named in message.replace(str(tmp_path), "")


def test_fix_mistral_regex_is_refused_where_it_would_change_the_pattern(tmp_path):
    for family in ("llama3", "nemo"):
        large = description(family) | {"post_processor": None}
        vocabulary = large["model"]["vocab"]
        vocabulary |= {f"unused{i}": i for i in range(len(vocabulary), 100001)}
        make(tmp_path / family, large, fix_mistral_regex=True)
    broken, fixed = pipelines.drive([tmp_path / "llama3", tmp_path / "nemo"], TEXTS)
    assert "fix_mistral_regex" in broken["error"]
    assert_as_transformers(tmp_path / "nemo", fixed)


@pytest.mark.parametrize("end", ["e", "<img>"])
def test_the_choice_of_end_token_changes_no_id_of_the_stored_tokenizer(tmp_path, end):
    source = make(tmp_path / "t", "gpt2", additional_special_tokens=["<pad>", "<img>"])
    stored = prepare(tmp_path, source, eos=end) / "tokenizer"
    got, wanted = (AutoTokenizer.from_pretrained(one)(TEXTS).input_ids for one in (stored, source))
    assert got == wanted


def test_the_fingerprint_is_of_the_tokens_alone(tmp_path):
    for name in ("decoder", "a decoder hides the older files", "named"):
        folder = make(tmp_path / name, "qwen", **CASES[name])
        vocabulary, wanted = AutoTokenizer.from_pretrained(folder).get_vocab(), 0
        for content in sorted(vocabulary, key=vocabulary.get):
            seed = (wanted + vocabulary[content]) % 2**64
            wanted = xxhash.xxh3_64_intdigest(content.encode(), seed)
        with h5py.File(next(prepare(folder, folder).glob("*.h5"))) as shard:
            assert f"{wanted:016x}" in str(shard.attrs["tokenizer"])


def make_model(folder, family="qwen", **config):
    reference.make_model(folder, vocab_size=1000, num_hidden_layers=1)
    return make(folder, family, **config)


def add_to_config(folder, more):
    path = folder / "tokenizer_config.json"
    write_json(path, json.loads(path.read_text()) | more)


@pytest.mark.parametrize("more", [decoder(token("<ponder>")), {"split_special_tokens": True}])
def test_a_run_keeps_shards_made_from_tokenizer_json_alone(new_run, tmp_path, more):
    """Version 0.1 made them so, whatever the configuration said."""
    model = make_model(tmp_path / "model")
    shards = prepare(tmp_path, model)
    options = {"model": model, "data": tmp_path / "text.txt", "steps": 3}
    unbroken, run = new_run(**options).train(), new_run(**options).train(stop_after=1)
    checkpoint_format.drop_data_version(run.checkpoint())
    shutil.rmtree(run.folder / "data")
    for folder in (model, shards / "tokenizer"):
        add_to_config(folder, more)
    (own,) = (run.train(stop_after=1).folder / "data").iterdir()
    assert_identical(run.train(), unbroken)
    assert list((run.folder / "data").iterdir()) == [own]
    assert_identical(new_run(**options | {"data": shards}).train(), unbroken)
    shutil.rmtree(shards / "tokenizer")
    assert_identical(new_run(**options | {"data": shards}).train(), unbroken)


def test_the_same_tokenizer_json_with_other_added_tokens_is_another_tokenizer(new_run, tmp_path):
    data = prepare(tmp_path, make(tmp_path / "t", "qwen", **decoder(token("<ponder>"))))
    model = make_model(tmp_path / "model", **decoder(token("<img>")))
    assert '"<ponder>" in the data and "<img>"' in new_run(model=model, data=data).refusal()


def with_nuls(family):
    """In the vocabulary, merges, added tokens and the pipeline, beside escapes that look alike."""
    whole = description(family) | {"post_processor": None}
    model = whole["model"]
    for content in ("\0", "\1", "0", "a\0", "\0\0", "a\0\0\0", "\0" + "0", "\1" + "0", r"\u0000"):
        model["vocab"].setdefault(content, len(model["vocab"]))
    model["merges"] += [["\0", "\0"], ["a", "\0"], ["a\0", "\0\0"], ["\0", "0"], ["\1", "0"]]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "special"], False)
    for i, content in enumerate(["<n\0l>", "<n\0 m>", "<n"]):
        whole["added_tokens"].append(token(content, id=2000 + i, normalized=i == 1, **flags))
    return whole


@pytest.mark.sanitize
@pytest.mark.parametrize("variant", ["llama2", "llama3", "whole words", "pipeline"])
def test_nul_is_a_character_like_any_other(tmp_path, variant):
    whole = with_nuls("llama3" if variant == "llama3" else "llama2")
    if variant == "whole words":
        whole["model"]["ignore_merges"] = True
        whole["model"]["merges"] = [" ".join(pair) for pair in whole["model"]["merges"]]
        whole["normalizer"] = None
    if variant == "pipeline":
        whole["normalizer"] = {"type": "Replace", "pattern": {"String": "q"}, "content": "\0"}
        pattern = {"Regex": "[\0b]0"}
        split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
        whole["pre_tokenizer"] = split
    save(tmp_path / "t.json", whole)
    texts = ["\0", "a\0\0\0", "aq\0000\0010", r"\u0000", "x <n\0l> <n\0 m><n\0", "\0" * 50]
    assert_agrees(tmp_path / "t.json", texts)


@pytest.mark.sanitize
def test_nul_goes_through_a_run_to_the_export_and_generate(new_run, tmp_path):
    config = {"eos_token": "<e\0>", "tokenizer_class": None, "note\0": "a\0b"}
    tokenizer, text = make(tmp_path / "t", with_nuls("llama2"), **config), "a\0<n\0l>" * 6
    data = prepare(tmp_path, tokenizer, text)
    model = reference.make_model(tmp_path / "model", vocab_size=1000, num_hidden_layers=1)
    options = {"seq_len": 8, "global_batch": 1, "steps": 40, "lr": 2e-2}
    run = new_run(model=model, data=data, export=tmp_path / "out", **options).train()
    loaded = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (loaded.eos_token, loaded.init_kwargs["note\0"]) == ("<e\0>", "a\0b")
    assert documents(data) == [[*loaded(text).input_ids, loaded.eos_token_id]]
    generated = tessera("generate", model=run.folder, prompt="a", max_new_tokens=6, **CPU).stdout
    assert "<n\0l>" in generated


def test_generate_takes_a_padding_token_that_the_model_has_no_row_for(tmp_path):
    size = save(tmp_path / "t.json", "qwen").get_vocab_size()
    model = reference.make_model(tmp_path / "model", vocab_size=size, num_hidden_layers=1)
    options = {"model": model, "tokenizer": make(tmp_path / "t", "qwen", pad_token="<pad>")} | CPU
    assert tessera("generate", prompt="ab", max_new_tokens=1, **options).stdout.startswith("ab")
    assert "<pad>" in refusal("generate", prompt="a<pad>", **options)
