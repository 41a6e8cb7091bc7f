"""What compressed weights should be: our rule in PyTorch, and compressed-tensors' own files."""

import re

import numpy as np
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from product import report
from transformers import AutoModelForCausalLM

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
BLOCK_MATRIX = re.compile(r"\.layers\.\d+\..*_proj\.weight$")
SEQ_LEN = 19


def compressed(master, mask, dtype, bits=0, group=0):
    weight = torch.tensor(master).to(dtype)
    if bits:
        half = 2 ** (bits - 1)
        groups = weight.float().unflatten(1, (-1, group or weight.shape[1]))
        scale = (groups.abs().amax(-1, keepdim=True) / half).to(dtype).float()
        codes = (groups / torch.where(scale == 0, 1, scale)).round().clamp(-half, half - 1)
        weight = ((codes + 0.0) * scale).flatten(1).to(dtype)
    return weight if mask is None else torch.where(torch.tensor(mask) == 0, 0, weight)


def our_token_scales(value, args, **_):
    """In place of the library's compute_dynamic_scales_and_zp()."""
    return value.abs().amax(-1, keepdim=True) / 2 ** (args.num_bits - 1), None


def used_weights(state, dtype, bits=0, group=0):
    """From the state of a Llama's checkpoint."""
    return {
        name: compressed(array, state.get((name, "mask")), dtype, bits, group)
        if BLOCK_MATRIX.search(name)
        else torch.tensor(array).to(dtype)
        for (name, kind), array in state.items()
        if kind == "weight"
    }


def load(folder, kind=AutoModelForCausalLM, dtype=torch.float32):
    """As a user would, so it stays packed until its first forward pass. Fails on any tensor that is
    missing, unexpected or of the wrong shape."""
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model, found = kind.from_pretrained(folder, dtype=dtype, output_loading_info=True, **eager)
    assert not any(found.values()), found
    return model


def unpacked_weights(folder, dtype=torch.float32):
    model = load(folder, dtype=dtype)
    model(torch.zeros(1, 1, dtype=torch.long))
    return {k: v for k, v in model.state_dict().items() if not re.search(r"\.weight_\w+$", k)}


def loss_of(model, data):
    tokens = torch.tensor(np.load(data).astype(np.int64))
    count = (len(tokens) - 1) // SEQ_LEN * SEQ_LEN
    with torch.no_grad():
        logits = model(input_ids=tokens[:count].view(-1, SEQ_LEN)).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[1 : count + 1]).item()


def eval_loss(model, data, **flags):
    usual = {"seq_len": SEQ_LEN, "precision": "fp32", "device": "cpu", "threads": 1}
    return report("eval", model=model, data=data, **usual | flags)["loss"]


def pack(source, folder, weights, activations=None, ignore=("lm_head",), dtype=torch.float32):
    """The library's own way, as llm-compressor takes it."""
    model = load(source, dtype=dtype)
    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    config = QuantizationConfig(config_groups={"group_0": scheme}, ignore=list(ignore))
    apply_quantization_config(model, config, show_progress=False)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            groups = module.weight.detach().unflatten(1, (module.weight_scale.shape[1], -1))
            found = calculate_qparams(*groups.aminmax(dim=-1), module.quantization_scheme.weights)
            module.weight_scale.data, module.weight_zero_point.data = found
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return folder
