"""Configurations mean what they mean to transformers: presets, config.json and --model-set."""

import json
import math
import random
import re

import model_files
import numpy as np
import pytest
import torch
from model_files import FAMILIES, build, drive, logits, settings, write_json
from product import Run, assert_identical, execute, refusal, report
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForPreTraining

PUBLISHED = {
    "llama2-7b": 6_738_415_616,
    "llama3-1b": 1_235_814_400,
    "llama3-8b": 8_030_261_248,
    "llama3.1-70b": 70_553_706_496,
    "mistral-7b": 7_241_732_096,
    "qwen2.5-1.5b": 1_543_714_304,
    "qwen2.5-7b": 7_615_616_512,
    "qwen3-8b": 8_190_735_360,
    "bert-base": 110_106_428,
    "bert-large": 336_226_108,
    "gpt2-124m": 124_439_808,
    "gpt2-1.5b": 1_557_611_200,
    "pythia-160m": 162_322_944,
    "pythia-12b": 11_846_072_320,
    "mixtral-8x7b": 46_702_792_704,
    "mixtral-8x22b": 140_620_634_112,
    "qwen1.5-moe-a2.7b": 14_315_784_192,
    "qwen2-57b-a14b": 57_408_658_944,
    "qwen3-30b-a3b": 30_532_122_624,
    "qwen3-235b-a22b": 235_093_634_560,
    "qwen3.5-0.8b": 752_393_024,
    "qwen3.5-2b": 1_881_825_088,
    "qwen3.5-4b": 4_205_751_296,
    "qwen3.5-9b": 8_953_803_264,
    "qwen3.5-27b": 26_895_998_464,
    "qwen3.5-35b-a3b": 34_660_610_688,
    "qwen3.5-122b-a10b": 122_111_526_912,
    "qwen3.5-397b-a17b": 396_346_350_336,
    "qwen3.6-27b": 26_895_998_464,
    "qwen3.6-35b-a3b": 34_660_610_688,
    "gemma2-2b": 2_614_341_888,
    "gemma2-9b": 9_241_705_984,
    "gemma2-27b": 27_227_128_320,
    "gemma3-270m": 268_098_176,
    "gemma3-1b": 999_885_952,
    "gemma3-4b": 3_880_263_168,
    "gemma3-12b": 11_766_034_176,
    "gemma3-27b": 27_009_346_304,
    "gemma4-e2b": 4_628_569_344,
    "gemma4-e4b": 7_463_013_376,
    "gemma4-12b": 11_907_350_272,
    "gemma4-26b-a4b": 25_233_141_760,
    "gemma4-31b": 30_697_345_280,
    "phi-3-mini": 3_821_079_552,
    "phi-4-mini": 3_836_021_760,
    "phi-4": 14_659_507_200,
    "olmo2-7b": 7_298_617_344,
    "olmo2-13b": 13_716_198_400,
    "olmo3-7b": 7_298_011_136,
    "olmo3-32b": 32_233_522_176,
    "olmoe-1b-7b": 6_919_161_856,
    "smollm3-3b": 3_075_098_624,
    "granite3.3-2b": 2_533_539_840,
    "granite3.3-8b": 8_170_864_640,
    "deepseek-v3": 671_026_404_352,
    "moonlight-16b-a3b": 15_960_108_544,
    "gpt-oss-20b": 20_914_757_184,
    "gpt-oss-120b": 116_829_156_672,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LAST, FIRST = ["full_attention", "sliding_attention"], ["sliding_attention", "full_attention"]
WINDOW = {"use_sliding_window": True, "sliding_window": 5}

# Each changes the logits of its family's small model.
SETTINGS = [
    ("llama", {"rms_norm_eps": 0.1}),
    ("llama", {"rope_theta": 50.0, "rope_scaling": {"type": "linear", "factor": 2.0}}),
    ("llama", {"rope_scaling": {}, "rope_parameters": {"rope_theta": 50.0}}),
    ("llama", {"rope_scaling": YARN, "rope_parameters": {"rope_theta": 50.0}}),
    ("llama", {"rope_scaling": YARN, "original_max_position_embeddings": 300}),
    ("llama", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
    ("llama", {"rope_parameters": YARN | {"truncate": False, "beta_fast": 2.0, "beta_slow": 0.1}}),
    ("mistral", {"sliding_window": None}),
    ("qwen2", WINDOW | {"max_window_layers": 1}),
    ("qwen2", WINDOW | {"layer_types": FIRST}),
    ("qwen3", WINDOW | {"layer_types": LAST, "max_window_layers": 0}),
    ("qwen3", {"attention_bias": True, "num_key_value_heads": None}),
    ("gpt2", {"activation_function": "gelu"}),
    ("gpt2", {"n_inner": 20, "tie_word_embeddings": False, "layer_norm_epsilon": 0.1}),
    ("gpt2", {"num_hidden_layers": 1}),
    ("gpt_neox", {"rotary_pct": 1.0, "rotary_emb_base": 50}),
    ("gpt_neox", {"rope_parameters": YARN | {"rope_theta": 50.0, "partial_rotary_factor": 0.7}}),
    ("gpt_neox", {"hidden_act": "gelu_pytorch_tanh", "use_parallel_residual": False}),
    ("gpt_neox", {"attention_bias": False, "tie_word_embeddings": True}),
]
REFUSED = [
    ("llama", {"model_type": "gemma"}, "gemma is not supported.*qwen3"),
    ("llama", {"model_type": None}, "model_type is missing"),
    ("llama", {"hidden_act": "gelu"}, "hidden_act gelu"),
    ("llama", {"quantization_config": {"bits": 4}}, "quantised.*made from"),
    ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type dynamic"),
    ("llama", {"rope_scaling": {"type": "yarn"}}, "factor"),
    ("llama", {"rope_parameters": {"full_attention": {}}}, "full_attention"),
    ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    ("llama", {"is_causal": False}, "is_causal"),
    ("llama", {"attention_dropout": 1}, "attention_dropout"),
    ("llama", {"num_key_value_heads": 3}, "num_key_value_heads 3"),
    ("mistral", {"layer_types": LAST}, "layer_types"),
    ("qwen2", {"layer_types": LAST}, "use_sliding_window"),
    ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights"),
    ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
    ("gpt2", {"activation_function": "relu"}, "activation_function relu"),
    ("gpt2", {"n_head": 5}, "n_embd 48 is not a multiple of n_head 5"),
    ("gpt_neox", {"rotary_pct": 0.25}, "rotary_pct"),
    ("gpt_neox", {"rope_theta": 50}, "rope_theta differs from rotary_emb_base"),
]


def written(tmp_path, configs, changes=()):
    paths = [write_json(tmp_path / f"{i}.json", config) for i, config in enumerate(configs)]
    return drive(paths, changes)


def test_presets_have_the_parameters_that_transformers_counts(sample):
    names = re.search(r"preset \((.*)\)", refusal("plan", model="nothing"))[1].split(", ")
    presets = dict(zip(names, drive(names), strict=True))
    assert {name: presets[name]["parameters"] for name in PUBLISHED} == PUBLISHED
    always = ["gpt2-124m", "qwen2.5-1.5b", "qwen2.5-7b", "qwen3-0.6b", "mistral-7b", "pythia-70m"]
    by_size = sorted(names, key=lambda name: -presets[name]["parameters"])
    smallest = {presets[name]["config"]["model_type"]: name for name in by_size}
    for name in {*always, *smallest.values(), *sample(names, 5)}:
        kind = AutoModelForPreTraining if name.startswith("bert") else AutoModelForCausalLM
        with torch.device("meta"):
            model = kind.from_config(AutoConfig.for_model(**presets[name]["config"]))
        assert presets[name]["parameters"] == model.num_parameters(), name
        assert presets[name]["config"]["architectures"] == [type(model).__name__]


def test_a_misspelt_preset_is_answered_with_those_that_are_like_it():
    assert refusal("plan", model="Gemma-3-27B").endswith("(such as gemma3-27b)")
    assert refusal("plan", model="qwen3-3").endswith("(such as qwen3-32b, qwen3-30b-a3b)")
    assert refusal("plan", model="x" * 3500).endswith(", bert-large)")


def test_a_configuration_is_written_with_the_meaning_that_it_was_read_with(tmp_path):
    """From both spellings, and with or without the key that only transformers 5 reads."""
    plain = {family: logits(build(settings(family))) for family in FAMILIES}
    for family, changes in [*((family, {}) for family in FAMILIES), *SETTINGS]:
        given = settings(family, **changes)
        model = build(given)
        wanted = logits(model)
        assert torch.equal(wanted, plain[family]) == (not changes), changes
        first, second = written(tmp_path, [given, json.loads(model.config.to_json_string())])
        assert "error" not in first, first
        assert "error" not in second, second
        assert first["parameters"] == model.num_parameters()
        older = {key: value for key, value in first["config"].items() if key != "rope_parameters"}
        for config in (first["config"], second["config"], older):
            assert torch.equal(logits(build(config)), wanted), (changes, config)
        assert written(tmp_path, [first["config"]]) == [first]


@pytest.mark.parametrize("preset", ["tiny-moe", "mixtral-8x7b", "olmoe-1b-7b", "gpt-oss-20b"])
def test_of_two_names_for_the_count_of_experts_the_same_one_wins(tmp_path, preset):
    given = drive([preset])[0]["config"] | {"num_experts": 10, "num_local_experts": 12}
    ours = written(tmp_path, [given])[0]["config"]
    assert AutoConfig.for_model(**ours).num_experts == AutoConfig.for_model(**given).num_experts


@pytest.mark.parametrize("family", FAMILIES)
def test_a_missing_key_has_the_default_of_transformers(tmp_path, family):
    shape = {"vocab_size": 99, "hidden_size": 256, "num_hidden_layers": 30}
    given = {"model_type": family, "intermediate_size": 8, "num_attention_heads": 32} | shape
    theirs = json.loads(AutoConfig.for_model(**given).to_json_string(use_diff=False))
    ours, full = (result["config"] for result in written(tmp_path, [given, theirs]))
    assert ours == {key: value for key, value in full.items() if not key.endswith("_token_id")}


def test_what_is_not_supported_is_refused_by_name(tmp_path):
    results = written(tmp_path, [settings(family, **changes) for family, changes, _ in REFUSED])
    for (_, changes, named), result in zip(REFUSED, results, strict=True):
        assert result.get("status") == 2, changes
        assert re.search(named, result["error"]), result
    assert "0.json: model_type gemma" in refusal("plan", model=tmp_path / "0.json")
    assert "1024 learned positions" in refusal("plan", model="gpt2-124m", seq_len=1025)


FIVE = {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0}}
LINEAR = {"rope_type": "linear", "factor": 3}


@pytest.mark.parametrize(
    ("family", "start", "changes", "meaning"),
    [
        ("llama", {}, ["hidden_size=96", "mlp_bias=False"], {"hidden_size": 96, "mlp_bias": False}),
        (
            "llama",
            FIVE,
            ["rope_theta=1e6"],
            {"rope_scaling": LINEAR | {"factor": 2, "rope_theta": 1e6}},
        ),
        ("llama", FIVE, ["rope_scaling.factor=3"], {"rope_scaling": LINEAR, "rope_theta": 50}),
        ("llama", FIVE, ["rope_scaling=null"], {"rope_theta": 50}),
        (
            "llama",
            FIVE,
            [f"rope_parameters={json.dumps(YARN)}"],
            {"rope_scaling": YARN, "rope_theta": 50},
        ),
        ("llama", {"rope_scaling": {"type": "dynamic"}}, ["rope_scaling=None"], {}),
        ("gpt2", {"hidden_size": 8}, ["n_embd=64"], {"n_embd": 64}),
        ("gpt2", {}, ["activation_function=gelu"], {"activation_function": "gelu"}),
        ("gpt_neox", FIVE, ["rope_scaling=null", "rope_theta=7"], {"rotary_emb_base": 7}),
        (
            "qwen2",
            {"layer_types": ["full_attention"] * 2},
            ["num_hidden_layers=1"],
            {"num_hidden_layers": 1},
        ),
    ],
)
def test_model_set_is_an_edit_of_the_configuration(tmp_path, family, start, changes, meaning):
    (got,) = written(tmp_path, [settings(family, **start)], changes)
    (wanted,) = written(tmp_path, [settings(family, **meaning)])
    assert got["config"] == wanted["config"]


@pytest.mark.parametrize(
    ("model", "change", "named"),
    [
        ("tiny", "layers=2", "num_hidden_layers"),
        ("tiny", "hidden_size", "KEY=VALUE"),
        ("tiny", "hidden_size=big", 'hidden_size is "big"'),
        ("tiny", "hidden_size.x=1", "no keys within"),
        ("tiny", "sliding_window=9", "no key 'sliding_window'"),
        ("tiny", "rope_scaling.factor=2", "rope_type"),
        ("tiny", 'rope_scaling={"factor": 2}', "rope_type"),
        ("llama3-1b", "rope_scaling.beta_fast=2", "beta_fast has no effect"),
        ("qwen2.5-7b", "max_window_layers=9", "use_sliding_window"),
        ("tiny", "rope_scaling.facter=2", "no key 'facter'"),
        ("gpt2-124m", "rope_theta=5", "no key 'rope_theta'"),
        ("qwen2.5-7b", "sliding_window=9", "use_sliding_window"),
    ],
)
def test_model_set_refuses_what_would_have_no_effect(model, change, named):
    assert named in refusal("plan", model=model, model_set=change)


def test_model_set_is_saved_with_the_run_and_checked_on_resuming(new_run, one_rank, tmp_path):
    run = new_run(model="tiny", model_set="num_hidden_layers=1", steps=2)
    words = ["--model-set", "rope_theta=50"]
    execute(run.command(stop_after=1) + words)
    assert "rope_theta was 50 and is now 10000" in run.refusal()
    assert "another model" in run.refusal(model_set=None)
    execute(run.command() + words)
    assert_identical(Run(tmp_path / "again", config=run.folder / "config.yaml").train(), run)
    counts = [report("plan", model=model)["parameters"] for model in (run.folder, "tiny")]
    assert counts[0] < counts[1] / 2
    assert "shape" in refusal("plan", model=one_rank.folder, model_set="num_hidden_layers=1")


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "qwen3"])
def test_fresh_weights_are_distributed_as_in_transformers(new_run, tmp_path, family):
    config = settings(family, initializer_range=0.05)
    run = new_run(model=write_json(tmp_path / "config.json", config), steps=1, lr=0, min_lr=0)
    run.train(export=tmp_path / "ours", export_dtype="fp32")
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)).save_pretrained(tmp_path / "b")
    ours, theirs = (model_files.tensors(tmp_path / name) for name in ("ours", "b"))
    assert ours.keys() == theirs.keys()
    for name, wanted in theirs.items():
        if wanted.dim() == 1:
            assert torch.equal(ours[name], wanted), name
        else:
            # Two estimates of a deviation from n values differ by 1 / sqrt(n) of it, typically.
            np.testing.assert_allclose(
                ours[name].std(), wanted.std(), 5 / math.sqrt(wanted.numel())
            )
            assert len(ours[name].unique()) > 0.99 * wanted.numel(), name


@pytest.mark.sanitize
def test_the_configuration_reader_survives_fuzzing(tmp_path):
    """Whatever it accepts, it writes in a form that reads back the same."""
    generator = random.Random(0)
    originals = [settings(family, **changes) for family, changes, *_ in SETTINGS + REFUSED[:8]]
    paths = [tmp_path / f"fuzzed-{i}.json" for i in range(1000)]
    for path in paths:
        text = json.dumps(model_files.mutated(generator, generator.choice(originals), originals))
        path.write_bytes(model_files.garbled(generator, text.encode(), len(text)))
    results = drive(paths) + drive(paths[:200], ["rope_scaling.rope_type=yarn", "rope_theta=9"])
    accepted = [result for result in results if "error" not in result]
    assert 100 < len(accepted) < 900
    assert {result["status"] for result in results if "error" in result} == {2}
    assert written(tmp_path, [result["config"] for result in accepted]) == accepted
