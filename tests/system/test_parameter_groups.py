"""--lr-factor and --weight-decay-for take Hugging Face's names, as torch's parameter groups do."""

from fnmatch import fnmatch

import model_files
import pytest
import reference
import torch
from model_files import FAMILIES
from product import assert_follows, assert_same_arrays

NO_DROPOUT = {"gpt2": {"embd_pdrop": 0, "attn_pdrop": 0, "resid_pdrop": 0}}
# A key's bias has no true gradient, and Adam would magnify its rounding under a smaller epsilon.
SHORT = {"steps": 3, "warmup_steps": 1, "eps": 1e-4}
RULES = {
    "gpt2": (["*.c_attn.weight=3", "transformer.h.1.attn.c_attn.bias=0.2"], ["*.bias=4"]),
    "gpt_neox": (["*.query_key_value.bias=3", "lm_head.weight=0.2"], ["*.weight=2"]),
}


def make(folder, family, **changes):
    config = model_files.settings(family, **NO_DROPOUT.get(family, {}), **changes)
    return reference.make_model(folder, base=config)


def last_match(rules, name, value):
    for pattern, _, number in (rule.partition("=") for rule in rules):
        value = float(number) if fnmatch(name, pattern) else value
    return value


def train_in_groups(options, factors, decays):
    model, loss_at = reference.load(options["model"]).train(), reference.stream_loss(options)
    groups = [
        {
            "params": [value],
            "factor": last_match(factors, name, 1),
            "weight_decay": last_match(decays, name, 0.1 * (value.dim() > 1)),
        }
        for name, value in model.named_parameters()
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=options["eps"])
    result = reference.Trajectory(model, reference.weights_of(model))
    for step in range(1, options["steps"] + 1):
        loss = loss_at(model, step)
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        for group in optimizer.param_groups:
            group["lr"] = reference.rate(step, **options) * group["factor"]
        optimizer.step()
        result.lines.append({"loss": loss.item(), "grad_norm": norm.item()})
    return result


@pytest.mark.parametrize("layout", [{}, {"nproc": 2, "tensor_parallel": 2}], ids=["one", "tensor"])
@pytest.mark.parametrize("family", RULES)
def test_fused_qkv_is_updated_as_by_adamw_in_groups(new_run, tmp_path, family, layout):
    factors, decays = RULES[family]
    run = new_run(model=make(tmp_path / "model", family), **SHORT | layout)
    export = {"export": tmp_path / "out", "export_dtype": "fp32"}
    run.train(lr_factor=factors, weight_decay_for=decays, **export)
    wanted = train_in_groups(run.options, factors, decays)
    assert_follows(run, wanted)
    wanted.assert_reached_by(tmp_path / "out")


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_name_means_its_own_tensor(new_run, tmp_path, family, tied):
    """Every other parameter is frozen by each of its names in turn, and then the rest."""
    folder = make(tmp_path / "model", family, tie_word_embeddings=tied, num_hidden_layers=1)
    model = reference.load(folder)
    start, prefix = reference.weights_of(model), model.base_model_prefix + "."
    owners = {id(value): name for name, value in model.named_parameters()}
    names = {name: owners[id(value)] for name, value in model.state_dict(keep_vars=True).items()}
    names |= {name.removeprefix(prefix): owner for name, owner in names.items()}
    if family == "gpt_neox":
        names["embed_out.weight"] = names["lm_head.weight"]
    assert model_files.tensors(folder).keys() <= names.keys()
    for frozen in (list(start)[::2], list(start)[1::2]):
        factors = [f"{name}=0" for name, owner in names.items() if owner in frozen]
        options = {"steps": 1, "warmup_steps": 1, "weight_decay_for": "*=1", "lr_factor": factors}
        run = new_run(model=folder, export_dtype="fp32", **options)
        run.train(export=run.folder / "out")
        end = reference.weights_of(reference.load(run.folder / "out"))
        assert [name for name in start if (start[name] == end[name]).all()] == frozen


def test_a_tied_head_is_the_embedding_and_a_part_keeps_its_name(new_run, tmp_path):
    def weights(*factors):
        return new_run(model=tmp_path / "model", lr_factor=list(factors), **SHORT).train().weights()

    make(tmp_path / "model", "gpt2")
    assert_same_arrays(
        weights("lm_head.*=0.5", "*c_attn.weight=2"),
        weights("*.wte.*=0.5", r"*c_attn.weight\[[qkv]\]=2"),
    )
    for pattern in ("c_attn.weight", "embed_out.weight", "transformer.lm_head.weight"):
        run = new_run(model=tmp_path / "model", weight_decay_for=f"{pattern}=0")
        assert "matches no tensor" in run.refusal()
