"""The optimizers in PyTorch: its own AdamW and Muon, and LAMB as apex defines it."""

from fnmatch import fnmatch

import torch


class Lamb(torch.optim.Optimizer):
    """apex's FusedLAMB, with bias correction, decoupled decay and no `use_nvlamb`. The caller has
    clipped the gradients."""

    def __init__(self, groups, lr=1e-3, betas=(0.9, 0.999), eps=1e-6, weight_decay=0.01):
        super().__init__(
            groups, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        )

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            (beta1, beta2), decay = group["betas"], group["weight_decay"]
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                step = state["step"] = state.get("step", 0) + 1
                first = state["exp_avg"] = beta1 * state.get("exp_avg", 0) + (1 - beta1) * p.grad
                second = beta2 * state.get("exp_avg_sq", 0) + (1 - beta2) * p.grad**2
                state["exp_avg_sq"] = second
                root = (second / (1 - beta2**step)).sqrt() + group["eps"]
                update = first / (1 - beta1**step) / root + decay * p
                trusts = decay != 0 and p.norm() > 0 and update.norm() > 0
                p -= group["lr"] * (p.norm() / update.norm() if trusts else 1) * update


def matrices(name, tensor):
    """Views of the logical matrices in one of a block's parameters, or in its gradient."""
    if name.endswith("c_attn.weight"):
        return tensor.chunk(3, dim=1)
    if name.endswith("experts.gate_up_proj"):
        return [half for expert in tensor for half in expert.chunk(2)]
    return list(tensor) if name.endswith("experts.down_proj") else [tensor]


def is_block_matrix(name, parameter):
    in_block = any(part in name for part in (".layers.", ".layer.", ".h."))
    return in_block and parameter.dim() >= 2 and not name.endswith(("bias", "conv1d.weight"))


def by_pattern(rules, name, default):
    """The last of some PATTERN=X that matches."""
    pairs = [rule.rpartition("=") for rule in rules or []]
    return ([default] + [float(x) for pattern, _, x in pairs if fnmatch(name, pattern)])[-1]


class Optimizer:
    """What train's flags ask for, on the parameters that train."""

    def __init__(self, model, options):
        kind = options.get("optimizer", "adamw")
        self.named = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.views, groups, muon_groups = {}, [], []
        for name, p in self.named.items():
            decays = p.dim() >= 2 and not name.endswith("bias")
            decay = options.get("weight_decay", 0.1) if decays else 0
            group = {
                "weight_decay": by_pattern(options.get("weight_decay_for"), name, decay),
                "factor": by_pattern(options.get("lr_factor"), name, 1),
            }
            if kind == "muon" and is_block_matrix(name, p):
                self.views[name] = matrices(name, p.data)
                muon_groups.append(group | {"params": self.views[name]})
            else:
                groups.append(group | {"params": [p]})
        betas = (options.get("beta1", 0.9), options.get("beta2", 0.95))
        rule = Lamb if kind == "lamb" else torch.optim.AdamW
        self.parts = [rule(groups, betas=betas, eps=options.get("eps", 1e-8))] if groups else []
        if muon_groups:
            self.parts.append(torch.optim.Muon(muon_groups, adjust_lr_fn="match_rms_adamw"))

    def step(self, lr):
        for name, views in self.views.items():
            for view, gradient in zip(views, matrices(name, self.named[name].grad), strict=True):
                view.grad = gradient
        for part in self.parts:
            for group in part.param_groups:
                group["lr"] = lr * group["factor"]
            part.step()
