"""Model folders that bitsandbytes itself quantised, and the weights that it reads from them."""

from pathlib import Path

import torch
from bitsandbytes.functional import QuantState, dequantize_4bit
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig


def save_quantized(
    source: Path,
    folder: Path,
    *,
    double: bool = False,
    kind: str = "nf4",
    storage: torch.dtype = torch.uint8,
    dtype: torch.dtype = torch.float32,
    shard_size: str = "1GB",
) -> Path:
    """Saves the model in `source` as load_in_4bit leaves it, without a tokenizer."""
    settings = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=kind,
        bnb_4bit_use_double_quant=double,
        bnb_4bit_quant_storage=storage,
    )
    model = AutoModelForCausalLM.from_pretrained(
        source, quantization_config=settings, dtype=dtype, device_map="cpu"
    )
    model.save_pretrained(folder, max_shard_size=shard_size)
    return folder


def dequantized_weights(folder: Path) -> dict[str, torch.Tensor]:
    """The quantised tensors in fp32, by their names on disk. A Conv1D's is [outputs, inputs]."""
    stored = {}
    for path in folder.glob("*.safetensors"):
        stored |= load_file(path)
    weights = {}
    for name in (key.partition(".quant_state.")[0] for key in stored if ".quant_state." in key):
        parts = {key: value for key, value in stored.items() if key.startswith(name + ".")}
        state = QuantState.from_dict(parts, torch.device("cpu"))
        state.dtype = torch.float32
        weights[name] = dequantize_4bit(stored[name], state)
    return weights
