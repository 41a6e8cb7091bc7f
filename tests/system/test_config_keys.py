"""No key of transformers' configuration classes is ignored in silence, or has another default."""

import copy
import dataclasses
import json

import pytest
import torch
from families import GRID, config_of
from model_files import build, drive, write_json
from transformers import AutoConfig, PreTrainedConfig

NEEDED = ["model_type", "vocab_size", "hidden_size", "intermediate_size"]
NEEDED += ["num_hidden_layers", "num_attention_heads"]


def read(tmp_path, configs):
    return drive([write_json(tmp_path / f"{i}.json", config) for i, config in enumerate(configs)])


def spelt_out(config):
    return json.loads(AutoConfig.for_model(**copy.deepcopy(config)).to_json_string(use_diff=False))


def other_values(config):
    """For each switch, size, number and activation of the family's own."""
    values = spelt_out(config)
    common = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    for field in dataclasses.fields(AutoConfig.for_model(config["model_type"])):
        key, value = field.name, values.get(field.name)
        if key in common or key in NEEDED or key.endswith("_token_id"):
            continue
        if "bool" in str(field.type):
            yield key, not value
        elif "float" in str(field.type):
            yield key, 0.3
        elif isinstance(value, int):
            yield key, 2 * value or 2
        elif key.startswith("hidden_act"):
            yield key, "silu" if value == "gelu" else "gelu"


def training_logits(config):
    """`build` seeds the generator, so equal rates of dropout drop the same values."""
    with torch.no_grad():
        return build(config).train()(torch.arange(19)[None] * 5 % 131, use_cache=False).logits


@pytest.mark.sampled(1, core=lambda name: name == "mixtral")
@pytest.mark.parametrize("name", GRID)
def test_each_key_is_honoured_or_refused_by_name(tmp_path, name):
    changes = list(other_values(config_of(name)))
    configs = [config_of(name) | {key: value} for key, value in changes]
    results = read(tmp_path, configs)
    assert sum("error" not in result for result in results) > 5
    for (key, _), config, result in zip(changes, configs, results, strict=True):
        if "error" in result:
            assert key in result["error"]
        else:
            assert torch.equal(training_logits(result["config"]), training_logits(config)), key


@pytest.mark.parametrize("family", sorted({config_of(name)["model_type"] for name in GRID}))
def test_each_default_is_that_of_transformers(tmp_path, family):
    theirs = spelt_out({"model_type": family})
    bare = {key: theirs[key] for key in NEEDED if key in theirs}
    ours, full = (result["config"] for result in read(tmp_path, [bare, theirs]))
    assert ours == {key: value for key, value in full.items() if not key.endswith("_token_id")}
