"""Stacks of experts are read in each form that transformers loads, and written as published."""

import re

import pytest
import reference
import torch
from families import config_of
from model_files import assert_same_tensors, tensors
from product import refusal, tessera
from test_import import STILL, rewrite, through

SIZES = {"vocab_size": 131, "hidden_size": 40, "num_hidden_layers": 2, "intermediate_size": 27}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 10}
SIZES |= {"num_experts_per_tok": 2, "pad_token_id": None}
MODELS = {
    "qwen3_moe": SIZES | {"num_experts": 6, "moe_intermediate_size": 27},
    "mixtral": SIZES | {"num_local_experts": 6},
    "gpt_oss": SIZES | {"num_local_experts": 6},
    "qwen3_5_moe_text": config_of("qwen3_5_moe_text"),
}


def make(folder, family, **changes):
    return reference.make_model(folder, MODELS[family] | {"model_type": family}, **changes)


@pytest.mark.sanitize
@pytest.mark.parametrize("family", MODELS)
def test_either_form_passes_through_a_sharded_run_to_the_published_one(new_run, tmp_path, family):
    saved = make(tmp_path / "saved", family)
    in_memory = reference.load(saved)
    in_memory.save_pretrained(tmp_path / "fused", save_original_format=False)
    published = tensors(tmp_path / "fused" if family == "qwen3_5_moe_text" else saved)
    assert_same_tensors(through(tmp_path / "fused", tmp_path / "out"), published)

    run = new_run(model=saved, nproc=3, **STILL).train()
    tessera("export", run.folder, out=tmp_path / "out", dtype="fp32", max_shard_size="20KB")
    assert_same_tensors(tensors(tmp_path / "out"), published)
    name = "model.layers.1.mlp.experts.gate_up_proj"
    stack = in_memory.get_parameter(name).detach()
    if family == "gpt_oss":
        stack = torch.cat([stack[..., 0::2], stack[..., 1::2]], -1).mT
    assert torch.equal(torch.tensor(run.weights()[name]), stack.flatten(0, 1))


def test_every_expert_is_accounted_for(tmp_path):
    good = tensors(model := make(tmp_path / "model", "qwen3_moe"))
    experts = "model.layers.1.mlp.experts."
    name = experts + "4.up_proj.weight"
    for weights, named in [
        ({key: good[key] for key in good if key != name}, f"lack {name}"),
        ({key: good[key] for key in good if experts not in key}, f"lack {experts}0.gate_proj"),
        (good | {experts + "6.up_proj.weight": good[name]}, "6.up_proj.weight: .* no such tensor"),
        (good | {name: good[name].T.contiguous()}, r"\[40, 27\], .* \[27, 40\]"),
        (good | {experts + "down_proj": torch.ones(6, 40, 27)}, "both fused and apart"),
    ]:
        rewrite(model, weights)
        assert re.search(named, refusal("inspect", model))


def test_no_two_fresh_experts_are_equal(new_run, tmp_path):
    run = new_run(model=make(tmp_path / "model", "qwen3_moe") / "config.json", **STILL).train()
    fresh = [v for k, v in through(run.folder, tmp_path / "out").items() if ".experts." in k]
    assert len({value.flatten()[:8].numpy().tobytes() for value in fresh}) == 2 * 6 * 3


def test_patterns_take_a_stack_whole_by_either_name_or_are_refused(new_run, tmp_path):
    model = make(tmp_path / "model", "mixtral")
    run = new_run(model=model, steps=1, warmup_steps=1)
    for flag, pattern in [("freeze", "*experts.3.*"), ("lr_factor", "*.w1.weight=0")]:
        assert re.search(
            r"block_sparse_moe.experts.\d.w\d.weight but not all of .*gate_up_proj",
            run.refusal(**{flag: pattern}),
        )
    frozen = ["*.0.block_sparse_moe.experts.*.w[13].weight", "layers.1.mlp.experts.down_proj"]
    run.train(freeze=frozen, lr_factor="*block_sparse_moe.gate*=0")
    before, after = tensors(model), through(run.folder, tmp_path / "out")
    still = r"layers.0.*\.w[13]\.|layers.1.*\.w2\.|moe.gate"
    for name, value in before.items():
        assert torch.equal(after[name], value) == bool(re.search(still, name)), name
