"""The independent reference for distillation, and for a model with some of its layers."""

import copy

import numpy as np
import reference
import torch
from torch.nn import functional

PER_LAYER_LISTS = ("layer_types", "no_rope_layers")


def terms(student, teacher, targets, /, distill_weight=0.5, distill_temperature=1.0, **_):
    """From both models' logits at the targets."""
    soft = [
        (logits / distill_temperature).log_softmax(-1) for logits in (student, teacher.detach())
    ]
    divergence = functional.kl_div(*soft, reduction="batchmean", log_target=True)
    hard = functional.cross_entropy(student, targets)
    loss = (1 - distill_weight) * hard + distill_weight * distill_temperature**2 * divergence
    return {"loss": loss, "cross_entropy": hard, "teacher_kl": divergence}


def stream_logits(options):
    tokens = torch.tensor(np.load(options["data"]).astype(np.int64))
    batch, length = options["global_batch"], options["seq_len"]

    def scored(model, step):
        samples = range((step - 1) * batch, step * batch)
        rows = torch.stack([tokens[i * length :][: length + 1] for i in samples])
        return model(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten()

    return scored


def train(options, student, teacher, scored=None):
    """Takes train's flags. `scored(model, step)` gives the logits and ids of its targets, and
    then any other terms of the loss."""
    scored, lines = scored or stream_logits(options), []

    def loss_at(model, step):
        logits, targets, *others = scored(model, step)
        with torch.no_grad():
            taught, *_ = scored(teacher.eval(), step)
        found = terms(logits, taught, targets, **options)
        found["loss"] = found["loss"] + sum(others)
        lines.append({key: value.item() for key, value in found.items()})
        z_loss = options.get("z_loss", 0) * logits.logsumexp(1).square().mean()
        return found["loss"] + z_loss - z_loss.detach()

    result = reference.train(options, student, loss_at)
    result.lines = [ours | theirs for ours, theirs in zip(lines, result.lines, strict=True)]
    return result


def with_layers(model, kept):
    """The model itself, with the other layers out of its list. Each keeps the kind that it was
    built with, and the lists that the forward pass reads follow."""
    body = model.base_model
    name = "h" if hasattr(body, "h") else "layers"
    count = len(getattr(body, name))
    setattr(body, name, torch.nn.ModuleList(getattr(body, name)[i] for i in kept))
    body.config = copy.copy(body.config)  # the layers go on reading theirs by their old numbers
    for key in PER_LAYER_LISTS:
        if getattr(body.config, key, None):
            setattr(body.config, key, [getattr(body.config, key)[i] for i in kept])
    if getattr(body, "hidden_size_per_layer_input", 0):
        body.config.num_hidden_layers = len(kept)
        table, projection = body.embed_tokens_per_layer, body.per_layer_model_projection
        table.weight.data = table.weight.unflatten(1, (count, -1))[:, kept].flatten(1)
        projection.weight.data = projection.weight.unflatten(0, (count, -1))[kept].flatten(0, 1)
    model.config.use_cache = body.config.use_cache = False
    return model
