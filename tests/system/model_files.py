"""Hugging Face folders of each family, and ways to look into them and to spoil them."""

import copy
import json
import struct

import torch
from product import BUILD, execute
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

SHAPE = {"vocab_size": 131, "hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = SHAPE | {"intermediate_size": 53, "num_key_value_heads": 2}
ENDS = {"bos_token_id": 1, "eos_token_id": 2}
FAMILIES = {
    "llama": GROUPED | {"attention_bias": True, "mlp_bias": True},
    "mistral": GROUPED | {"sliding_window": 7},
    "qwen2": GROUPED | {"tie_word_embeddings": True},
    "qwen3": GROUPED | {"head_dim": 16},
    "gpt2": {"vocab_size": 131, "n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": 40},
    "gpt_neox": SHAPE | {"intermediate_size": 53, "rotary_pct": 0.5},
}


def settings(family, **changes):
    """A config.json that leaves all it can to the defaults."""
    return copy.deepcopy({"model_type": family} | FAMILIES[family] | ENDS | changes)


def build(config):
    """Equal shapes get equal weights, none of them a constant."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(**copy.deepcopy(config))
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(std=0.3)
    return model


def logits(model):
    with torch.no_grad():
        return model.eval()(torch.arange(32)[None] * 5 % 131).logits


def make(folder, family, dtype=torch.float32, max_shard_size="1GB", **changes):
    build(settings(family, **changes)).to(dtype).save_pretrained(
        folder, max_shard_size=max_shard_size
    )
    return folder


def tensors(folder):
    found = {}
    for path in sorted(folder.glob("*.safetensors")):
        found |= {name: value.clone() for name, value in load_file(path).items()}
    return found


def assert_same_tensors(got, wanted):
    assert got.keys() == wanted.keys()
    for name, value in wanted.items():
        assert (got[name].dtype, got[name].shape) == (value.dtype, value.shape), name
        assert torch.equal(*(x.flatten().view(torch.uint8) for x in (got[name], value))), name


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))
    return path


def read_json(path):
    return json.loads(path.read_text())


def split_file(path):
    """A safetensors file's header and data."""
    whole = path.read_bytes()
    (length,) = struct.unpack_from("<Q", whole)
    return json.loads(whole[8 : 8 + length]), whole[8 + length :]


def join_file(header, data=b""):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def drive(models, changes=()):
    """What model_driver.c makes of each model."""
    words = [BUILD / "model_driver", *(f"+{change}" for change in changes), *models]
    return [json.loads(line) for line in execute(words).stdout.split("\n")[:-1]]


ODD = [None, True, False, -1, 0, 1, 3, 4096, 1 << 31, 1 << 62, -(1 << 63), 0.5, 1e300, "", [], {}]


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def mutated(generator, original, donors):
    """With a value removed, nudged, or replaced by an odd one; or with a key of one of `donors`."""
    whole = copy.deepcopy(original)
    for _ in range(generator.randint(1, 2)):
        parent, key = generator.choice(list(places(whole)) or [(whole, "key")])
        kind = generator.random()
        if kind < 0.15 and parent:
            del parent[key]
        elif kind < 0.4 and parent and type(parent[key]) is int:
            parent[key] += generator.choice([-4, -1, 1, 4])
        elif kind < 0.65:
            name, value = generator.choice(list(generator.choice(donors).items()))
            whole[name] = copy.deepcopy(value)
        else:
            parent[key] = copy.deepcopy(generator.choice(ODD))
    return whole


def garbled(generator, data, within):
    """Now and then, with bytes near the start changed, added or cut."""
    data = bytearray(data)
    if generator.random() < 0.2:
        at = generator.randrange(min(within, len(data)))
        data[at : at + generator.choice([0, 1, 1, 50, len(data)])] = generator.randbytes(1)
    return data
