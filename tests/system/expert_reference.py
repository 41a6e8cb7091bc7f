"""Training with experts: transformers' model, and the balance loss of docs/experts.md."""

from contextlib import contextmanager

import numpy as np
import reference
import torch


@contextmanager
def routings(model):
    """Collects each router's logits and choices, by layer, as the model runs."""
    found, hooks = {}, []
    for name, module in model.named_modules():
        if type(module).__name__.lower().endswith("topkrouter"):
            layer = int(name.split("layers.")[1].split(".")[0])

            def keep(_module, _inputs, outputs, layer=layer):
                found.setdefault(layer, []).append((outputs[0], outputs[2]))

            hooks.append(module.register_forward_hook(keep))
    yield found
    for hook in hooks:
        hook.remove()


def row_loss(model, row):
    """A row is its documents, each (inputs, targets), which run alone. Gives the sum of their
    losses, and for each layer the row's balance term and how many tokens chose each expert."""
    with routings(model) as found:
        logits = torch.cat([model(inputs[None]).logits[0] for inputs, _ in row])
    targets = torch.cat([targets for _, targets in row])
    terms, counts = [], {}
    for layer, parts in found.items():
        scores, choices = (torch.cat(column) for column in zip(*parts, strict=True))
        tokens, experts = scores.shape
        counts[layer] = torch.bincount(choices.flatten(), minlength=experts)
        terms.append(experts * (counts[layer] / tokens * scores.softmax(-1).mean(0)).sum())
    return torch.nn.functional.cross_entropy(logits, targets, reduction="sum"), terms, counts


def stream_rows(options):
    """`rows_at` for a stream of tokens, with --shuffle off."""
    tokens = torch.tensor(np.load(options["data"]).astype(np.int64))
    batch, length = options["global_batch"], options["seq_len"]

    def rows_at(step):
        starts = length * np.arange((step - 1) * batch, step * batch)
        return [[(tokens[at : at + length], tokens[at + 1 : at + length + 1])] for at in starts]

    return rows_at


def train(options, model=None, rows_at=None):
    """As reference.train(), and its lines have the routers' metrics too. The balance loss is in
    the gradient, and not in `loss`."""
    model = model or reference.load(options["model"], attn_implementation="eager")
    coefficient = getattr(model.config, "router_aux_loss_coef", 0)
    rows_at, routed = rows_at or stream_rows(options), []

    def loss_at(model, step):
        rows = rows_at(step)
        losses, terms, counts = zip(*(row_loss(model, row) for row in rows), strict=True)
        balance = coefficient * torch.stack([term for row in terms for term in row]).mean()
        loads = {layer: sum(row[layer] for row in counts).double() for layer in counts[0]}
        routed.append(
            {f"expert_load_{i}": (load.max() / load.mean()).item() for i, load in loads.items()}
            | {"idle_experts": sum(int((load == 0).sum()) for load in loads.values())}
            | {"balance_loss": balance.item()}
        )
        targets = sum(int((targets >= 0).sum()) for row in rows for _, targets in row)
        return sum(losses) / targets + (balance - balance.detach())

    result = reference.train(options, model, loss_at)
    result.lines = [line | more for line, more in zip(result.lines, routed, strict=True)]
    return result


def assert_routes_alike(run, wanted):
    """The loss and the gradient's norm, and the routers' metrics."""
    for key in wanted.lines[0]:
        np.testing.assert_allclose(run.column(key), wanted.column(key), 1e-4, err_msg=key)
