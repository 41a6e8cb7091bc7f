"""Token dropping as docs/token-dropping.md defines it, on a model of transformers."""

import functools

import torch
from dropout_masks import bits, key_of


def kept_count(options, step):
    first, steps, length = (
        options[k] for k in ("drop_tokens_from", "drop_tokens_steps", "seq_len")
    )
    return min(first + (length - first) * (step - 1) // steps, length)


def subset(key, count, length):
    """Selection sampling."""
    kept = []
    for i in range(length):
        if (bits(key, i) >> 32) * (length - i) >> 32 < count - len(kept):
            kept.append(i)
    return torch.tensor(kept)


def layers_of(model):
    lists = [m for m in model.modules() if isinstance(m, torch.nn.ModuleList)]
    return lists[0]


class Dropping:
    """Takes train's flags. In training, each inner layer then runs on each sequence's kept tokens
    alone. A step's sequences come in their order, in one forward pass or in several."""

    def __init__(self, model, options, packed=False):
        self.model, self.options, self.packed, self.seen = model, options, packed, {}
        model.config.use_cache = False
        for number, layer in list(enumerate(layers_of(model)))[1:-1]:
            layer.forward = functools.partial(self.forward, layer.forward, number)

    def shorter(self, value, row, kept):
        """An argument of a layer, for one sequence's kept tokens."""
        if isinstance(value, tuple):
            return tuple(self.shorter(item, row, kept) for item in value)
        if not torch.is_tensor(value) or value.dim() < 2:
            return value
        value = value[row % len(value)][None]
        if value.dim() < 4:
            return value[:, kept]
        # A window counts the tokens that are kept.
        seen = kept if self.packed else torch.arange(len(kept))
        return value[:, :, seen][..., seen]

    def length_of(self, hidden, row, args):
        """Without an encoder's padding."""
        if not self.model.config.model_type.endswith(("bert", "berta")) or args[0] is None:
            return hidden.shape[1]
        mask = args[0][row, 0, 0]
        return int((mask if mask.dtype == torch.bool else mask == 0).sum())

    def forward(self, plain, layer, hidden, *args, **kwargs):
        if not self.model.training:
            return plain(hidden, *args, **kwargs)
        step, rows = self.model.step, []
        for row, states in enumerate(hidden):
            number = self.seen[step, layer] = self.seen.get((step, layer), -1) + 1
            key = key_of(2**64 - 1 - self.options["seed"], step, -2, layer, number)
            kept = subset(key, kept_count(self.options, step), self.length_of(hidden, row, args))
            own = {name: self.shorter(value, row, kept) for name, value in kwargs.items()}
            output = plain(states[kept][None], *self.shorter(args, row, kept), **own)
            rows.append(states.index_copy(0, kept, output[0]))
        return torch.stack(rows)
