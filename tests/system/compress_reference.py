"""Quantisation and pruning as docs/compression.md defines them, on a model of transformers."""

import math
from fractions import Fraction

import torch
from optimizer_reference import is_block_matrix, matrices
from torch.nn import functional
from torch.overrides import TorchFunctionMode

ROUTERS = ("mlp.gate.weight", "router.weight", "router.proj.weight", "shared_expert_gate.weight")
# Where the input and the weight are among the arguments.
MATMULS = {functional.linear: (0, 1), torch.addmm: (1, 2), torch.Tensor.matmul: (0, 1)}


def quantize(x, bits, group=0):
    """In groups along the last dimension, with a straight-through gradient."""
    groups, half = x.detach().unflatten(-1, (-1, group or x.shape[-1])), 2 ** (bits - 1)
    scale = groups.abs().amax(-1, keepdim=True) / half
    codes = (groups / scale.where(scale > 0, 1)).round().clamp(-half, half - 1)
    return (codes * scale).flatten(-2) + (x - x.detach())


def nearest_tie(x, bits):
    """How near a token's value comes to the middle between two levels, in steps."""
    codes = x.detach() / x.detach().abs().amax(-1, keepdim=True) * 2 ** (bits - 1)
    return (codes % 1 - 0.5).abs().nan_to_num(1).min().item()


def largest(values, count):
    """A mask of so many along the last dimension. Of equal ones it has the first."""
    order = values.abs().argsort(dim=-1, descending=True, stable=True)
    return torch.zeros_like(values).scatter(-1, order[..., :count], 1.0)


def mask_of(matrix, prune):
    """Of an [out, in] matrix."""
    if prune == "2:4":
        return largest(matrix.unflatten(-1, (-1, 4)), 2).flatten(-2)
    kept = math.ceil((1 - Fraction(str(prune))) * matrix.numel())
    return largest(matrix.flatten(), kept).view(matrix.shape)


def is_compressed(name, parameter):
    feeds_blocks = name.endswith("per_layer_model_projection.weight")
    return feeds_blocks or (is_block_matrix(name, parameter) and not name.endswith(ROUTERS))


class RoundedInputs(TorchFunctionMode):
    """Rounds the input of each matmul with one of some weights."""

    def __init__(self, weights, bits):
        super().__init__()
        self.storages = {weight.untyped_storage().data_ptr() for weight in weights}
        self.bits, self.nearest_tie = bits, 1

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        if self.bits and function in MATMULS:
            x, weight = MATMULS[function]
            if args[weight].untyped_storage().data_ptr() in self.storages:
                self.nearest_tie = min(self.nearest_tie, nearest_tie(args[x], self.bits))
                args = (*args[:x], quantize(args[x], self.bits), *args[x + 1 :])
        return function(*args, **kwargs or {})


class Compressed:
    """Takes train's flags, and makes the model's forward pass follow them."""

    def __init__(self, model, options):
        self.model, self.options, self.masks, self.nearest_tie = model, options, {}, 1
        self.named = {name: p for name, p in model.named_parameters() if is_compressed(name, p)}
        self.plain_forward, model.forward = model.forward, self.forward

    def out_by_in(self, name, tensor):
        """A view."""
        kind = self.model.config.model_type
        return tensor.mT if kind == "gpt2" or (kind == "gpt_oss" and "experts" in name) else tensor

    def mask(self, name):
        if name not in self.masks:
            weight = self.named[name].detach()
            self.masks[name] = torch.empty_like(weight)
            parts = zip(matrices(name, self.masks[name]), matrices(name, weight), strict=True)
            for mask, matrix in parts:
                chosen = mask_of(self.out_by_in(name, matrix), self.options["prune"])
                self.out_by_in(name, mask).copy_(chosen)
        return self.masks[name]

    def weight(self, name):
        weight = self.named[name]
        if bits := self.options.get("quantize_weights"):
            rows = quantize(self.out_by_in(name, weight), bits, self.options["quantize_group"])
            weight = self.out_by_in(name, rows)
        return weight * self.mask(name) if self.options.get("prune") else weight

    def put(self, weights):
        for name, weight in weights.items():
            module, _, key = name.rpartition(".")
            self.model.get_submodule(module)._parameters[key] = weight

    def forward(self, *args, **kwargs):
        if getattr(self.model, "step", math.inf) <= self.options.get("compress_from", 0):
            return self.plain_forward(*args, **kwargs)
        weights = {name: self.weight(name) for name in self.named}
        self.put(weights)
        rounding = [weight for name, weight in weights.items() if "lora_B" not in name]
        with RoundedInputs(rounding, self.options.get("quantize_activations")) as inputs:
            output = self.plain_forward(*args, **kwargs)
        self.put(self.named)
        self.nearest_tie = min(self.nearest_tie, inputs.nearest_tie)
        return output
