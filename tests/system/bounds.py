"""How far a run in bf16 may be from the same run in fp32, derived from the number format.

Rounding to bf16 errs by at most the unit roundoff u = 2^-8, evenly spread, so with a standard
deviation of u / sqrt(3). Independent errors add in squares along a token's path through the model,
and shrink by the root of their number when they are averaged. A processor's instructions decide
which errors a run draws but not how large they are, so a bound of five deviations holds on any.
"""

import json
import math
from pathlib import Path

import numpy as np
from product import assert_follows

UNIT_ROUNDOFF = 2**-8
DEVIATIONS = 5
# A block rounds the results of two norms, four matmuls, attention and the activation.
BLOCK_ROUNDINGS = 8
OTHER_ROUNDINGS = 3  # the embedding, the last norm and the logits
# A few tokens carry most of the gradient, so its norm averages over no more than about this many.
# That gives three blocks a deviation of u, which is what PyTorch's own bf16 shows.
TOKENS_IN_A_NORM = 9
# No model or batch earns more room than this, which is 1.95%.
WIDEST = 5 * UNIT_ROUNDOFF


def bf16_bound(model, count, updates=0):
    """The relative bound on a mean of `count` values, each from a pass through the saved `model`.
    `updates` counts the times that the weights themselves have been rounded."""
    config = json.loads((Path(model) / "config.json").read_text())
    layers = config.get("num_hidden_layers") or config["n_layer"]
    hidden = config.get("hidden_size") or config["n_embd"]
    # Large weights magnify the error of a matmul's input.
    gain = max(1, config["initializer_range"] * math.sqrt(hidden))
    roundings = BLOCK_ROUNDINGS * layers + OTHER_ROUNDINGS + updates
    return min(DEVIATIONS * gain * UNIT_ROUNDOFF * math.sqrt(roundings / 3 / count), WIDEST)


def errors_of(run, wanted, key):
    got, expected = np.array(run.column(key)), np.array(wanted.column(key))
    assert got.shape == expected.shape
    return got / expected - 1


def assert_losses_follow_in_bf16(run, wanted):
    steps, tokens = np.array(run.column("step")), np.diff(run.column("tokens"), prepend=0)
    updates = (steps - 1) * (run.options.get("optimizer_state") == "bf16")
    bounds = [bf16_bound(run.options["model"], *step) for step in zip(tokens, updates, strict=True)]
    np.testing.assert_array_less(abs(errors_of(run, wanted, "loss")), bounds, "loss")


def assert_follows_in_bf16(run, wanted):
    """`wanted` is a Run or a reference's Trajectory. One step's norm is too noisy to show a scale
    that is wrong by 1%, but noise averages out over the steps and a wrong scale does not."""
    assert_losses_follow_in_bf16(run, wanted)
    model, errors = run.options["model"], errors_of(run, wanted, "grad_norm")
    np.testing.assert_array_less(abs(errors), bf16_bound(model, TOKENS_IN_A_NORM), "grad_norm")
    bias = bf16_bound(model, TOKENS_IN_A_NORM * len(errors))
    assert abs(errors.mean()) < bias, f"grad_norm is biased: {errors}"


def assert_follows_in_fp16(run, wanted):
    """It has three bits more than bf16."""
    tokens = np.diff(run.column("tokens"), prepend=0)
    for key, counts in ("loss", tokens), ("grad_norm", [TOKENS_IN_A_NORM]):
        bounds = [bf16_bound(run.options["model"], count) / 8 for count in counts]
        assert (abs(errors := errors_of(run, wanted, key)) < bounds).all(), (key, errors, bounds)


def assert_follows_in(precision, run, wanted):
    {"fp32": assert_follows, "bf16": assert_follows_in_bf16}[precision](run, wanted)


# One rounding to E4M3 errs by at most the first of these, and one to E5M2 by the second.
E4M3_ROUNDOFF, E5M2_ROUNDOFF = 2**-4, 2**-3


def assert_follows_in_fp8(run, wanted):
    """A matmul sums many roundings, which leaves its result about as wrong as one of them. The
    loss averages that over a step's tokens, and the norm over the few that carry the gradient."""
    tokens = np.diff(run.column("tokens"), prepend=0)
    norm = E5M2_ROUNDOFF / math.sqrt(TOKENS_IN_A_NORM)
    for key, bound in ("loss", E4M3_ROUNDOFF / np.sqrt(tokens)), ("grad_norm", norm):
        np.testing.assert_array_less(abs(errors_of(run, wanted, key)), bound, key)
