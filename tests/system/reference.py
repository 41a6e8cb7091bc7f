"""The independent reference: transformers with PyTorch's optimizers, on one process."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from optimizer_reference import Optimizer
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging

logging.disable_progress_bar()
torch.set_num_threads(1)

# Nothing here is a multiple of a tile, a granule or a rank count that a test uses.
SMALL = {
    "model_type": "llama",
    "vocab_size": 131,
    "hidden_size": 64,
    "intermediate_size": 101,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}


def make_model(folder, base=SMALL, **changes):
    """Vectors differ from their usual constants, so that one left out or misplaced shows."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**base | changes))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * (0.1 if parameter.dim() == 1 else 0.03)
        for name, buffer in model.named_buffers():
            if name.endswith(("layer_scalar", "e_score_correction_bias")):
                buffer += torch.randn_like(buffer) * 0.2
        # Gemma 4 leaves the scores' scale to this norm. At 1 the softmax saturates, and rounding
        # alone takes PyTorch's fp32 nearly as far from its fp64 as the tests allow.
        for module in model.modules():
            if getattr(module, "scaling", None) == 1 and hasattr(module, "q_norm"):
                module.q_norm.weight *= module.head_dim**-0.5
    model.save_pretrained(folder)
    return folder


def make_tokens(path, vocabulary=SMALL["vocab_size"], count=20000, seed=0):
    """A skewed choice of tokens that mostly follow from the one before, so that the loss falls."""
    generator = np.random.default_rng(seed)
    common = generator.choice(vocabulary, 24, replace=False)
    successor = generator.choice(common, vocabulary)
    tokens = generator.integers(vocabulary, size=count)
    for i in np.flatnonzero(generator.random(count) < 0.8):
        tokens[i] = successor[tokens[i - 1]]
    np.save(path, tokens.astype(np.uint16 if vocabulary <= 1 << 16 else np.uint32))
    return path


def load(folder, **settings):
    """Fails on any tensor that is missing, unexpected or of the wrong shape."""
    settings.setdefault("experts_implementation", "eager")  # the default takes no odd sizes
    model, found = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, local_files_only=True, **settings
    )
    assert not any(found.values()), found
    return model


def weights_of(model):
    return {name: value.detach().numpy().copy() for name, value in model.named_parameters()}


def rate(step, lr, steps, warmup_steps, min_lr=0.0, schedule="cosine", **_):
    if step <= warmup_steps:
        return lr * step / warmup_steps
    ends_at_zero = step == steps and min_lr == 0
    done = (step - 0.5 * ends_at_zero - warmup_steps) / (steps - warmup_steps)
    shape = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return min_lr + (lr - min_lr) * shape[schedule]


def loss_of(model, tokens, samples, seq_len):
    rows = torch.tensor(np.stack([tokens[i * seq_len :][: seq_len + 1] for i in samples])).long()
    logits = model(rows[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


@dataclass
class Trajectory:
    model: torch.nn.Module
    start: dict
    lines: list = field(default_factory=list)

    def column(self, key):
        return [line[key] for line in self.lines]

    def assert_reached_by(self, folder, tolerance=1e-3):
        """Every tensor of an exported model has had the same update."""
        exported = weights_of(load(folder))
        for name, weight in weights_of(self.model).items():
            update = np.linalg.norm(weight - self.start[name])
            assert np.linalg.norm(exported[name] - weight) < tolerance * update, name


def stream_loss(options):
    tokens = np.load(options["data"]).astype(np.int64)
    batch, seq_len = options["global_batch"], options["seq_len"]

    def loss_at(model, step):
        samples = np.arange((step - 1) * batch, step * batch) % ((len(tokens) - 1) // seq_len)
        return loss_of(model, tokens, samples, seq_len)

    return loss_at


def train(options, model=None, loss_at=None):
    """Takes train's flags, with --shuffle off. `loss_at(model, step)` stands in for the data."""
    model, loss_at = (model or load(options["model"])).train(), loss_at or stream_loss(options)
    optimizer = Optimizer(model, options)
    result = Trajectory(model, weights_of(model))
    for step in range(1, options["steps"] + 1):
        model.step = step  # for a forward pass that changes as the run goes on
        loss = loss_at(model, step)
        model.zero_grad()
        loss.backward()
        clip = options.get("grad_clip", 1) or math.inf
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        lr = rate(step, **options)
        optimizer.step(lr)
        result.lines.append({"loss": loss.item(), "grad_norm": norm.item(), "lr": lr})
    return result
