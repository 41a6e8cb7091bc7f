"""LoRA trains as PEFT's does, on every mesh and both back ends."""

import re

import checkpoint_format
import numpy as np
import pytest
import reference
import torch
from bounds import assert_follows_in_bf16
from dropout_masks import drop, key_of, step_key
from model_files import read_json, tensors
from peft_reference import assert_same_logits, make_adapter, with_adapter
from product import assert_follows, assert_identical, refusal, report

SIMULATOR = pytest.mark.simulator
EVERY_AXIS = {"nproc": 4, "tensor_parallel": 2, "micro_batch": 2, "recompute": "full"}
LAYOUTS = {
    "shared key head": {"nproc": 4, "tensor_parallel": 4, "recompute": "selective"},
    "offload": {"nproc": 2, "tensor_parallel": 2, "offload": "all", "offload_horizon": 1},
    "hybrid": {"nproc": 4, "shard": 2, "micro_batch": 1},
    "all sharded": {"nproc": 3, "micro_batch": 1, "frozen_weights": "sharded"},
}


@pytest.mark.sanitize
@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "gpt2", "gpt_neox"])
def test_it_follows_peft_across_a_resume_on_another_mesh_and_exports_both_ways(bases, name):
    run = bases.run(name, adapter=bases.adapter(name)).train(stop_after=2).train(**EVERY_AXIS)
    wanted = bases.wanted(name)
    assert_follows(run, wanted)

    adapter = bases.export(run.folder, format="adapter")
    assert tensors(adapter).keys() == tensors(bases.adapter(name)).keys()
    loaded = with_adapter(reference.load(bases.model(name)), adapter)
    assert_same_logits(loaded, wanted.model)
    assert_same_logits(reference.load(bases.export(run.folder)), loaded, 1e-5)


@pytest.mark.sampled(2, core=lambda name, layout: (name, layout) == ("llama", "shared key head"))
@pytest.mark.parametrize("name", ["llama", "qwen2", "gpt_neox"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_layout_changes_the_result(bases, name, layout):
    run = bases.run(name, adapter=bases.adapter(name), **LAYOUTS[layout])
    assert_follows(run.train(), bases.wanted(name))


@pytest.mark.parametrize(
    "flags",
    [
        {"optimizer_state": "bf16", "grad_dtype": "bf16", "nproc": 2},
        pytest.param({"device": "sim", "nproc": 2, "frozen_weights": "sharded"}, marks=SIMULATOR),
    ],
    ids=["cpu", "simulator"],
)
def test_bf16_stays_within_its_bounds(bases, flags):
    run = bases.run("qwen2", adapter=bases.adapter("qwen2"), precision="bf16", **flags)
    assert_follows_in_bf16(run.train(), bases.wanted("qwen2"))


def test_a_fresh_adapter_begins_as_pefts_does(bases):
    run = bases.run("gpt2", lora_rank=32, lr=0, min_lr=0, steps=1, warmup_steps=0).train()
    adapter = bases.export(run.folder, format="adapter")
    config = read_json(adapter / "adapter_config.json")
    assert (config["r"], config["lora_alpha"], config["lora_dropout"]) == (32, 32, 0)
    assert config["target_modules"] == ["c_attn", "c_proj", "c_fc"]
    assert config["base_model_name_or_path"] == str(bases.model("gpt2"))
    found = tensors(adapter)
    assert found.keys() == tensors(bases.adapter("gpt2")).keys()
    assert len({value[0, 0].item() for name, value in found.items() if "lora_A" in name}) == 12
    for name, value in found.items():
        scaled = value * value.shape[1] ** 0.5
        if "lora_B" in name:
            assert not value.any()
        else:
            assert 0.98 < -scaled.min() <= 1, name
            assert 0.98 < scaled.max() <= 1, name
            assert scaled.std() == pytest.approx(3**-0.5, rel=0.05), name


@pytest.mark.parametrize(
    ("name", "flags", "config"),
    [
        (
            "llama",
            {"lora_rank": 4, "lora_alpha": 12, "rslora": True, "lora_targets": "q_proj,v_proj"},
            {"r": 4, "lora_alpha": 12, "use_rslora": True, "target_modules": ["q_proj", "v_proj"]},
        ),
        (
            "gpt2",
            {"lora_rank": 3, "lora_targets": "mlp.c_proj, h.2.attn.c_attn", "nproc": 2},
            {"r": 3, "lora_alpha": 3, "target_modules": ["mlp.c_proj", "h.2.attn.c_attn"]},
        ),
        (
            "qwen2",
            {"lora_rank": 2, "lora_targets": "up_proj", "train_also": ["lm_head.*", "*norm*"]},
            {"r": 2, "lora_alpha": 2, "target_modules": ["up_proj"], "ensure_weight_tying": True}
            | {
                "modules_to_save": [
                    "embed_tokens",
                    "norm",
                    "input_layernorm",
                    "post_attention_layernorm",
                ]
            },
        ),
    ],
    ids=["rslora", "some layers", "whole modules"],
)
def test_the_flags_mean_what_pefts_settings_do(bases, name, flags, config):
    """PEFT starts from the adapter that a run with a rate of 0 exports."""
    still = bases.run(name, **flags | {"lr": 0, "min_lr": 0}).train(stop_after=1)
    start = bases.export(still.folder, format="adapter")
    theirs = make_adapter(bases.new_folder(), bases.model(name), **config)
    assert tensors(start).keys() == tensors(theirs).keys()
    (theirs / "adapter_model.safetensors").write_bytes(
        (start / "adapter_model.safetensors").read_bytes()
    )
    run = bases.run(name, **flags).train()
    base = reference.load(bases.model(name))
    wanted = reference.train(run.options, with_adapter(base, theirs, trainable=True))
    assert_follows(run, wanted)
    adapter = bases.export(run.folder, format="adapter")
    assert_same_logits(with_adapter(reference.load(bases.model(name)), adapter), wanted.model)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("llama", {"nproc": 4, "tensor_parallel": 2, "micro_batch": 1, "recompute": "full"}),
        ("gpt2", {}),
        pytest.param(
            "llama",
            {"device": "sim", "nproc": 2, "tensor_parallel": 2, "cuda_graphs": True},
            marks=SIMULATOR,
        ),
    ],
    ids=["split", "fused", "simulator"],
)
def test_each_module_drops_its_own_inputs_whatever_the_mesh(bases, name, layout):
    run = bases.run(name, adapter=bases.adapter(name), lora_dropout=0.3, seed=5, **layout).train()
    listed = [one["name"] for one in checkpoint_format.read_manifest(run.checkpoint())["tensors"]]
    model = with_adapter(reference.load(bases.model(name)), bases.adapter(name), trainable=True)
    steps = []
    model.register_forward_pre_hook(lambda *_: steps.append(len(steps) + 1))

    def hook_for(path):
        purpose = (
            2**64 - 1 - listed.index(path.removeprefix("base_model.model.") + ".lora_A.weight")
        )
        return lambda _, inputs, __: drop(inputs[0], 0.3, key_of(step_key(5, steps[-1]), purpose))

    for path, module in model.named_modules():
        if path.endswith(".lora_dropout.default"):
            module.register_forward_hook(hook_for(path.removesuffix(".lora_dropout.default")))
    assert_follows(run, reference.train(run.options, model))
    assert not np.allclose(run.column("loss"), bases.wanted(name).column("loss"), 1e-3)


def test_a_resume_repeats_the_bits_and_needs_the_adapters_folder_no_more(bases):
    adapter = make_adapter(bases.new_folder(), bases.model("llama"), modules_to_save=["norm"])
    flags = {"adapter": adapter, "precision": "bf16", "nproc": 2, "lora_dropout": 0.1}
    unbroken = bases.run("llama", **flags).train()
    run = bases.run("llama", **flags).train(stop_after=2)
    adapter.rename(adapter.with_name("gone"))
    assert_identical(run.train(), unbroken)


def test_part_of_an_adapter_can_be_frozen(bases):
    frozen = ["*k_proj.lora_A*", "*.0.*"]
    run = bases.run("llama", adapter=bases.adapter("llama"), freeze=frozen).train(stop_after=2)
    model = with_adapter(reference.load(bases.model("llama")), bases.adapter("llama"), True)
    for name, parameter in model.named_parameters():
        parameter.requires_grad &= "k_proj.lora_A" not in name and ".0." not in name
    wanted = reference.train(run.options, model)
    assert_follows(run.train(nproc=2), wanted)
    assert_same_logits(reference.load(bases.export(run.folder)), wanted.model)


def test_eval_takes_an_adapter_a_run_or_an_adapter_alone(bases):
    flags, base, adapter = bases.evaluation(), bases.model("gpt_neox"), bases.adapter("gpt_neox")
    wanted = bases.loss(with_adapter(reference.load(base), adapter))
    assert abs(wanted - bases.loss(reference.load(base))) > 1e-3
    assert report("eval", model=base, adapter=adapter, **flags)["loss"] == pytest.approx(wanted)
    assert report("eval", model=adapter, nproc=2, **flags)["loss"] == pytest.approx(wanted)

    run = bases.run("gpt_neox", adapter=adapter).train()
    wanted = pytest.approx(bases.loss(bases.wanted("gpt_neox").model), rel=1e-5)
    assert report("eval", model=run.folder, nproc=2, tensor_parallel=2, **flags)["loss"] == wanted
    assert report("eval", model=base, adapter=run.folder, **flags)["loss"] == wanted


def test_a_run_of_lora_given_as_the_model_goes_on_with_its_adapter(bases):
    first = bases.run("llama", lora_rank=2, train_also="model.norm.*").train()
    second = bases.run("llama", model=first.folder).train()
    model = with_adapter(
        reference.load(bases.model("llama")), bases.export(first.folder, format="adapter"), True
    )
    assert_follows(second, reference.train(second.options, model))
    assert second.weights().keys() == first.weights().keys()


def test_the_default_rate_is_that_of_fresh_weights(bases):
    def peak(**flags):
        return max(bases.run("llama", lr=None, min_lr=None, **flags).train().column("lr"))

    assert peak(lora_rank=2) == pytest.approx(10 * peak())


def test_the_flops_leave_out_the_gradients_that_are_not_computed(bases):
    line = bases.run("llama", adapter=bases.adapter("llama")).train().metrics()[-1]
    model = bases.wanted("llama").model
    linears = [one.weight for one in model.modules() if isinstance(one, torch.nn.Linear)]
    flops = sum((6 if one.requires_grad else 4) * one.numel() for one in linears) + 6 * 3 * 19 * 64
    assert line["tflops_per_rank"] == pytest.approx(line["tokens_per_second"] * flops / 1e12)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"lora_alpha": 4}, "--lora-alpha needs --lora-rank"),
        ({"lora_dropout": 0.1}, "--lora-dropout needs --lora-rank"),
        ({"lora_targets": "q_proj"}, "--lora-targets needs --lora-rank"),
        ({"rslora": True}, "--rslora needs --lora-rank"),
        ({"lora_rank": 4, "lora_targets": "q_proj,c_attn"}, "'c_attn' is no linear.*down_proj"),
        ({"lora_rank": 4, "lora_targets": "proj"}, "'proj' is no linear layer"),
        ({"lora_rank": 4, "lora_targets": "lm_head"}, r"--train-also '\*lm_head.weight'"),
        ({"lora_rank": 4, "lora_targets": "q_proj", "train_also": "*q_proj*"}, "has no effect"),
        ({"lora_rank": 4, "freeze": "*norm*"}, "frozen already"),
        ({"lora_rank": 4, "lr_factor": "*embed*=2"}, "only frozen tensors"),
        ({"export_format": "adapter"}, "needs --export"),
        ({"export_format": "adapter", "export": "out"}, "needs --lora-rank"),
    ],
    ids=str,
)
def test_a_flag_that_would_do_nothing_is_refused_by_train_and_plan(bases, flags, words):
    assert re.search(words, bases.run("llama").refusal(**flags))
    assert re.search(words, refusal("plan", model=bases.model("llama"), **flags))


def test_an_adapter_keeps_its_form(bases):
    run = bases.run("llama", lora_rank=4, accept_changes=True).train(stop_after=1)
    assert "has rank 4, and --lora-rank is 8" in run.refusal(lora_rank=8)
    assert "has alpha 4" in run.refusal(lora_alpha=8)
    assert "without --rslora" in run.refusal(rslora=True)
    assert "other matrices" in run.refusal(lora_targets="q_proj")
    assert "has rank 6" in bases.run("llama").refusal(adapter=bases.adapter("llama"), lora_rank=4)
    full = bases.run("llama", accept_changes=True).train(stop_after=1)
    assert "without an adapter" in full.refusal(lora_rank=4)
    assert "without an adapter" in full.refusal(adapter=bases.adapter("llama"))
    fused = bases.run("gpt2", lora_rank=4)
    assert "whole or not at all" in fused.refusal(freeze="*lora_B.weight[[]k]")
