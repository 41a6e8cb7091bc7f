"""An export has all that its source's tokenizer and configuration had, and says what it changes."""

import json
import logging
import shutil

import model_files
import pipelines
import pytest
import reference
import torch
from model_files import FAMILIES, logits, read_json, write_json
from pipelines import description, save
from product import refusal, tessera
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

TEMPLATE = (
    "{# The model's own. #}{% for m in messages %}"
    "{{ '<|im_start|>' + m['role'] + '\\n' + m['content'] + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
NAMED = {"default": TEMPLATE, "tool_use": "{{ tools }}", "rag": "{{ documents }}"}
CHAT = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "It is me."}]
SAMPLE = "It's 12345  caf\u00e9s, cafe\u0301s\n\n <|im_end|>"
OTHERS = ["tokenizer.model", "tokenizer.model.v3", "tekken.json", "tokenization_own.py"]
NO_LIMIT = int(1e30)


def make(folder, family="llama", style="qwen", template=TEMPLATE, **saving):
    model_files.make(folder, family, vocab_size=1000)
    library = save(folder / "tokenizer.json", style)
    library.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    own = PreTrainedTokenizerFast(tokenizer_object=library, eos_token="<|endoftext|>")
    own.chat_template = template
    own.save_pretrained(folder, **saving)
    return folder


def rows(folder, row=None):
    (folder / "rows.jsonl").write_text((json.dumps(row or {"messages": CHAT}) + "\n") * 32)
    return folder / "rows.jsonl"


def tokenizer_files(folder):
    others = ("config.json", "generation_config.json", "model.safetensors")
    paths = [path for path in folder.rglob("*") if path.is_file() and path.name not in others]
    return {path.relative_to(folder): path.read_bytes() for path in paths}


def warnings(log):
    return [line for line in log.splitlines() if "warning:" in line]


@pytest.fixture
def tune(new_run, tmp_path):
    def run(model, data, **options):
        size = {"steps": 2, "warmup_steps": 1, "global_batch": 1, "export": tmp_path / "out"}
        return new_run(model=model, data=data, **size | options)

    return run


@pytest.mark.sanitize
@pytest.mark.parametrize("prepared", [False, True])
def test_every_file_of_the_tokenizer_reaches_the_export(tune, tmp_path, prepared):
    model, data = make(tmp_path / "model", template=NAMED), rows(tmp_path)
    AutoTokenizer.from_pretrained(model).backend_tokenizer.model.save(str(model))
    write_json(model / "added_tokens.json", {})
    for name in OTHERS:
        (model / name).write_bytes(name.encode() + b"\0\xff")
    generation = {"do_sample": True, "temperature": 0.6, "eos_token_id": [2, 7], "own": [None]}
    write_json(model / "generation_config.json", generation)
    wanted = tokenizer_files(model)
    assert len(wanted) == 12
    if prepared:
        copy = shutil.copytree(model, tmp_path / "copy")
        for _ in range(2):
            tessera("prepare", data, out=tmp_path / "data", tokenizer=copy)
        data = tmp_path / "data"
    run = tune(model, data).train(stop_after=1)
    shutil.rmtree(model)
    assert "chat template" not in "".join(warnings(run.train().log))

    for target in ("again", "again", "again.zip"):
        tessera("export", run.folder, out=tmp_path / target)
    shutil.unpack_archive(tmp_path / "again.zip", tmp_path / "unpacked")
    for name in ("out", "again", "unpacked"):
        assert tokenizer_files(tmp_path / name) == wanted
    loaded = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert loaded.chat_template == NAMED
    ends = {"eos_token_id": [loaded.convert_tokens_to_ids("<|im_end|>"), 2, 7]}
    assert read_json(tmp_path / "out/generation_config.json") == generation | ends

    (tmp_path / "again/additional_chat_templates/notes.txt").write_text("mine")
    assert "did not write" in refusal("export", run.folder, out=tmp_path / "again")


@pytest.mark.sanitize
@pytest.mark.parametrize("in_files", [False, True])
def test_replacing_the_template_warns_and_keeps_the_named_ones(tune, tmp_path, in_files):
    model = make(tmp_path / "model", template=NAMED, save_jinja_files=in_files)
    run = tune(model, rows(tmp_path), chat_template="chatml").train()
    (warning,) = [line for line in warnings(run.log) if "chat template" in line]
    assert f"({len(TEMPLATE)} bytes) is replaced" in warning
    source, loaded = (AutoTokenizer.from_pretrained(tmp_path / name) for name in ("model", "out"))
    assert loaded.chat_template["default"] != TEMPLATE
    assert loaded.chat_template | {"default": TEMPLATE} == NAMED
    assert loaded.apply_chat_template(CHAT) == source.apply_chat_template(CHAT)
    assert repr(loaded.model_max_length) == repr(NO_LIMIT)


@pytest.mark.sanitize
def test_a_nul_in_a_template_is_kept(tune, tmp_path):
    named = NAMED | {"default": "{# \0 #}" + TEMPLATE, "rag": "\0"}
    model = make(tmp_path / "model", template=named, save_jinja_files=False)
    tune(make(tmp_path / "base", template=None), rows(tmp_path), tokenizer=model).train()
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == named["default"]
    shutil.rmtree(tmp_path / "out")
    tune(model, rows(tmp_path), chat_template="chatml").train()
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template["rag"] == "\0"


def test_data_prepared_with_another_template_warns_in_prepare_and_in_train(tune, tmp_path):
    model, data = make(tmp_path / "model"), tmp_path / "data"
    log = tessera("prepare", rows(tmp_path), out=data, tokenizer=model, chat_template="chatml")
    assert "is replaced" in log.stderr
    assert "is replaced" in tune(model, data).train().log


def test_completions_leave_the_models_template_alone(tune, tmp_path):
    model, copy = make(tmp_path / "model"), make(tmp_path / "copy", template="{{ messages }}")
    completions = rows(tmp_path, {"prompt": "q", "completion": "a"})
    tessera("prepare", completions, out=tmp_path / "data", tokenizer=copy)
    tune(model, tmp_path / "data").train()
    assert tokenizer_files(tmp_path / "out") == tokenizer_files(model)


def test_tuning_keeps_what_transformers_takes_from_the_models_type_and_config(tune, tmp_path):
    """As in GPT-2's first releases, which name no class and have no generation_config.json."""
    model = model_files.make(tmp_path / "model", "gpt2", vocab_size=1000, pad_token_id=3)
    end = save(model / "tokenizer.json", "gpt2").token_to_id("<|endoftext|>")
    (model / "generation_config.json").unlink()
    write_json(model / "config.json", read_json(model / "config.json") | {"max_length": 33})
    tune(model, rows(tmp_path, {"prompt": "q", "completion": "a"})).train()
    source, loaded = (AutoTokenizer.from_pretrained(tmp_path / name) for name in ("model", "out"))
    assert (type(loaded), loaded.special_tokens_map) == (type(source), source.special_tokens_map)
    before, after = (reference.load(tmp_path / name).generation_config for name in ("model", "out"))
    assert (after.pad_token_id, after.max_length) == (before.pad_token_id, before.max_length)
    assert after.eos_token_id == [end, before.eos_token_id]


@pytest.mark.parametrize(("family", "style"), [("qwen2", "qwen"), ("llama", "llama3")])
def test_transformers_does_not_call_a_large_tokenizer_broken(tmp_path, caplog, family, style):
    large = description(style) | {"post_processor": None}
    vocabulary = large["model"]["vocab"]
    vocabulary |= {f"unused{i}": i for i in range(len(vocabulary), 100001)}
    model = model_files.make(tmp_path / "model", family)
    library = save(model / "tokenizer.json", large)
    assert not warnings(tessera("export", model, out=tmp_path / "out").stderr)
    logger = logging.getLogger("transformers")
    logger.addHandler(caplog.handler)
    try:
        loaded = AutoTokenizer.from_pretrained(tmp_path / "out")
    finally:
        logger.removeHandler(caplog.handler)
    assert not caplog.text
    assert loaded("It's 12345").input_ids == library.encode("It's 12345").ids


def test_an_export_that_transformers_saved_again_is_not_replaced(tmp_path):
    model = model_files.make(tmp_path / "model", "llama")
    tessera("export", model, out=tmp_path / "out")
    AutoModelForCausalLM.from_pretrained(tmp_path / "out").save_pretrained(tmp_path / "tuned")
    assert "did not write" in refusal("export", model, out=tmp_path / "tuned")


KEYS = {
    "use_cache": False,
    "task_specific_params": {"text-generation": {"max_length": 50, "temperature": 0.7}},
    "licence": None,
}
OWN_KEYS = {
    "gpt2": {"n_ctx": 24, "summary_type": "last"},
    "qwen2": {"sliding_window": 32768, "use_sliding_window": False, "max_window_layers": 21},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_key_of_the_configuration_reaches_the_export(tune, job, tmp_path, family):
    model = model_files.make(tmp_path / "model", family)
    wanted = read_json(model / "config.json") | KEYS | OWN_KEYS.get(family, {})
    write_json(model / "config.json", wanted | {"auto_map": {"AutoModel": "modeling_own.Own"}})
    tessera("export", model, out=tmp_path / "direct", dtype="fp32")
    assert torch.equal(logits(reference.load(tmp_path / "direct")), logits(reference.load(model)))
    run = tune(model, job["data"], export_dtype="fp32").train(stop_after=1)
    shutil.rmtree(model)
    run.train()
    del wanted["transformers_version"]
    for name in ("direct", "out"):
        config = read_json(tmp_path / name / "config.json")
        assert {key: config.get(key, "lost") for key in wanted} == wanted
        assert "auto_map" not in config


@pytest.mark.parametrize(
    ("family", "keys", "changes", "wanted"),
    [
        ("gpt2", {"n_ctx": 40, "hidden_size": 48}, ["n_positions=32", "n_embd=16"], {"n_ctx": 32}),
        ("gpt2", {}, [], {"n_ctx": 40}),
        ("qwen3", {"layer_types": ["full_attention"] * 2}, ["num_hidden_layers=1"], {}),
        ("llama", {"attention_dropout": 0.1}, ["attention_dropout=0"], {"attention_dropout": 0}),
    ],
)
def test_model_set_wins_over_the_sources_keys(tune, job, tmp_path, family, keys, changes, wanted):
    config = write_json(tmp_path / "config.json", model_files.settings(family, **keys | KEYS))
    tune(config, job["data"], model_set=changes).train()
    loaded = reference.load(tmp_path / "out").config
    assert {key: getattr(loaded, key) for key in wanted | KEYS} == wanted | KEYS


@pytest.mark.parametrize(
    ("family", "style", "names_class"),
    [
        *[("qwen2", style, True) for style in ("qwen", "llama3", "gpt2", "llama2")],
        *[(family, "llama3", False) for family in FAMILIES],
        ("qwen3", "llama3", True),
        ("qwen3", "qwen", False),
        ("gpt2", "gpt2", False),
        ("gpt_neox", "neox", False),
    ],
)
def test_a_warning_says_when_transformers_will_split_otherwise(
    tmp_path, family, style, names_class
):
    model = model_files.make(tmp_path / "model", family)
    library = save(model / "tokenizer.json", style)
    if names_class:
        write_json(model / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})
    log = tessera("export", model, out=tmp_path / "out").stderr
    texts = [SAMPLE, pipelines.CODE[:3000], " unreachable"]
    wanted = [library.encode(text).ids for text in texts]
    differs = AutoTokenizer.from_pretrained(tmp_path / "out")(texts).input_ids != wanted
    assert ("its own pattern" in log) == differs


def test_train_warns_of_qwen2_with_the_datas_tokenizer_and_its_remedy_works(tune, tmp_path):
    library = save(tmp_path / "t.json", "llama3")
    model = model_files.make(tmp_path / "model", "qwen2", vocab_size=1000)
    run = tune(model, rows(tmp_path, {"text": SAMPLE}), tokenizer=tmp_path / "t.json").train()
    assert any("qwen2" in line and "PreTrainedTokenizerFast" in line for line in warnings(run.log))
    loaded = PreTrainedTokenizerFast.from_pretrained(tmp_path / "out")
    assert loaded(SAMPLE).input_ids == library.encode(SAMPLE).ids


@pytest.mark.parametrize(
    ("style", "name"),
    [
        ("gpt2", "GPT2Tokenizer"),
        ("qwen", "GPT2Tokenizer"),
        ("mistral", "LlamaTokenizer"),
        ("llama2", "LlamaTokenizer"),
    ],
)
def test_the_log_says_when_the_named_class_splits_otherwise(tmp_path, style, name):
    model = model_files.make(tmp_path / "model", "llama")
    library = save(model / "tokenizer.json", style)
    write_json(model / "tokenizer_config.json", {"tokenizer_class": name})
    log = tessera("export", model, out=tmp_path / "out").stderr
    ids = AutoTokenizer.from_pretrained(tmp_path / "out")(" " + SAMPLE).input_ids
    assert (name in log) == (ids != library.encode(" " + SAMPLE).ids)
