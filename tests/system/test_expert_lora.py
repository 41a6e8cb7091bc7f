"""LoRA and NF4 on mixtures of experts are PEFT's, in training and in its files."""

import expert_reference
import pytest
import reference
import torch
from bounds import assert_follows_in_bf16
from model_files import read_json, tensors, write_json
from peft_reference import assert_same_logits, make_adapter, round_to_nf4, with_adapter
from product import Run, assert_follows, refusal, report
from safetensors.torch import save_file

STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
SPREAD = {"nproc": 4, "tensor_parallel": 2, "expert_parallel": 2, "recompute": "full"}
BRIEF = {"steps": 3, "global_batch": 3}


def base_of(bases, name):
    return reference.load(bases.model(name), attn_implementation="eager")


def trained_by_peft(run, base, adapter):
    return expert_reference.train(run.options, with_adapter(base, adapter, trainable=True))


def shapes(folder):
    return {name: value.shape for name, value in tensors(folder).items()}


def assert_exports_both_ways(bases, name, run, wanted):
    loaded = with_adapter(base_of(bases, name), bases.export(run.folder, format="adapter"))
    assert_same_logits(loaded, wanted.model)
    merged = reference.load(bases.export(run.folder), attn_implementation="eager")
    assert_same_logits(merged, loaded, 1e-5)


ADAPTERS = {
    "qwen2_moe": {},
    "gpt_oss": {"target_modules": ["v_proj"], "target_parameters": [*STACKS, "router.weight"]}
    | {"rank_pattern": {"experts.down_proj": 2}, "alpha_pattern": {"gate_up_proj": 7}}
    | {"use_rslora": True},
    "mixtral": {"target_modules": ["q_proj", "w2"], "modules_to_save": ["gate"]},
    "qwen3_moe": {"target_modules": ["q_proj"], "modules_to_save": ["experts"]},
}


@pytest.mark.sampled(1, core=lambda name: name in ("qwen2_moe", "gpt_oss"))
@pytest.mark.parametrize("name", ADAPTERS)
def test_pefts_adapter_trains_on_across_meshes_and_exports_both_ways(bases, name):
    adapter = make_adapter(bases.new_folder(), bases.model(name), **ADAPTERS[name])
    run = bases.run(name, adapter=adapter, **BRIEF).train(stop_after=1, **SPREAD)
    wanted = trained_by_peft(run, base_of(bases, name), adapter)
    assert_follows(run.train(nproc=3), wanted)
    assert shapes(bases.export(run.folder, format="adapter")) == shapes(adapter)
    assert_exports_both_ways(bases, name, run, wanted)


TARGETS = [
    ("qwen2_moe", "all-linear", "target_modules"),
    ("qwen2_moe", "shared_expert.gate_proj,shared_expert.up_proj", "target_modules"),
    ("qwen2_moe", "gate_proj,up_proj,down_proj", "target_modules"),
    ("qwen3_moe", "layers.1.mlp.experts.gate_up_proj", "target_parameters"),
    ("mixtral", "w1,w3,gate,k_proj", "target_modules"),
    ("qwen3_5_moe", "gate_proj,up_proj,down_proj", "target_modules"),
    ("qwen3_5_moe", "experts.down_proj,experts.gate_up_proj", "target_parameters"),
    ("gemma4", "all-linear", "target_modules"),
    ("gpt_oss", "all-linear", "target_modules"),
    ("gpt_oss", "down_proj,gate_up_proj,router.weight", "target_parameters"),
]


@pytest.mark.sampled(2, core=lambda name, targets, key: (name, targets, key) == TARGETS[0])
@pytest.mark.parametrize(("name", "targets", "key"), TARGETS)
def test_targets_mean_what_they_do_in_peft(bases, name, targets, key):
    """PEFT's own configuration of those names takes our tensors, and gives our logits."""
    config = {"target_modules": [], key: targets if targets == "all-linear" else targets.split(",")}
    run = bases.run(name, lora_rank=6, lora_alpha=15, lora_targets=targets, **BRIEF).train()
    ours = bases.export(run.folder, format="adapter")
    theirs = make_adapter(bases.new_folder(), bases.model(name), **config)
    assert shapes(ours) == shapes(theirs)
    save_file(tensors(ours), theirs / "adapter_model.safetensors")
    merged = reference.load(bases.export(run.folder), attn_implementation="eager")
    for adapter in (ours, theirs):
        assert_same_logits(with_adapter(base_of(bases, name), adapter), merged, 1e-5)


def old_adapter(bases, name, **config):
    """As PEFT wrote under transformers 4: a pair for the router and each expert's each matrix.
    Gives the folder, and the model's tensors with the pairs merged in."""
    torch.manual_seed(2)
    folder, merged, pairs = bases.new_folder(), tensors(bases.model(name)), {}
    for key, weight in merged.items():
        module = key.removesuffix(".weight")
        if ".experts." in key or module.endswith(".gate"):
            a, b = 0.1 * torch.randn(3, weight.shape[1]), 0.1 * torch.randn(weight.shape[0], 3)
            pairs[f"base_model.model.{module}.lora_A.weight"] = a
            pairs[f"base_model.model.{module}.lora_B.weight"] = b
            weight += 2 * b @ a
    folder.mkdir()
    save_file(pairs, folder / "adapter_model.safetensors")
    modules = sorted({key.split(".")[-3] for key in pairs})
    settings = {"peft_type": "LORA", "r": 3, "lora_alpha": 6, "target_modules": modules}
    write_json(folder / "adapter_config.json", settings | config)
    return folder, merged


@pytest.mark.sampled(1, core=lambda name: name == "mixtral")
@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_an_adapter_with_a_pair_for_each_expert_merges_and_trains_on(bases, name):
    adapter, merged = old_adapter(bases, name)
    found = tensors(bases.export(bases.model(name), adapter=adapter))
    for key, value in merged.items():
        torch.testing.assert_close(found[key], value, msg=key)
    run = bases.run(name, adapter=adapter, nproc=2, expert_parallel=2, **BRIEF).train()
    assert_follows(run, trained_by_peft(run, base_of(bases, name), adapter))


def test_what_cannot_be_honoured_is_refused_by_name(bases):
    def planned(**flags):
        return refusal("plan", model=bases.model("qwen3_moe"), **flags)

    def evaluated(adapter):
        model = bases.model("qwen3_moe")
        return refusal("eval", model=model, adapter=adapter, **bases.evaluation())

    assert "gate_proj and up_proj are one matrix" in planned(lora_rank=2, lora_targets="up_proj")
    assert "experts.gate_up_proj, " in planned(lora_rank=2, lora_targets="experts.0.up_proj")
    assert "--lora-dropout 0" in planned(lora_rank=2, lora_dropout=0.1)
    report(
        "plan", model=bases.model("qwen3_moe"), lora_rank=2, lora_dropout=0.1, lora_targets="q_proj"
    )

    adapter, _ = old_adapter(bases, "qwen3_moe", lora_dropout=0.1)
    assert "--lora-dropout 0" in planned(adapter=adapter)
    config = read_json(adapter / "adapter_config.json")
    for change, words in [
        ({"use_rslora": True}, "use_rslora is not supported"),
        ({"rank_pattern": {"layers.0.mlp.experts.down_proj": 3}}, "rank_pattern is not supported"),
        ({"target_parameters": ["q_proj.weight"]}, "target_parameters is not supported for"),
    ]:
        write_json(adapter / "adapter_config.json", config | change)
        assert words in evaluated(adapter)
    write_json(adapter / "adapter_config.json", config)
    some = {key: value for key, value in tensors(adapter).items() if ".experts.2." not in key}
    save_file(some, adapter / "adapter_model.safetensors")
    assert "experts.2.gate_proj.lora_A.weight; LoRA must be on all" in evaluated(adapter)


def qlora(bases, **flags):
    """No expert of this model is whole blocks of NF4."""
    adapter = bases.adapter("qwen2_moe")
    run = bases.run("qwen2_moe", adapter=adapter, frozen_dtype="nf4", **BRIEF | flags)
    return run, trained_by_peft(run, round_to_nf4(base_of(bases, "qwen2_moe")), adapter)


def test_stacks_in_nf4_have_bitsandbytes_values_on_any_mesh(bases):
    run, wanted = qlora(bases)
    run.train(stop_after=1).train(stop_after=2, frozen_weights="sharded", **SPREAD)
    assert_follows(run.train(nproc=4, expert_parallel=4), wanted)
    assert_same_logits(reference.load(bases.export(run.folder)), wanted.model)


def test_nf4_passes_over_idle_experts(bases):
    """Two tokens at a time leave some experts idle. These have biases."""
    flags = {"lora_rank": 2, "lora_targets": ",".join(STACKS), "frozen_dtype": "nf4"}
    run = bases.run("gpt_oss", **flags | BRIEF).train()
    evaluation = bases.evaluation() | {"seq_len": 2, "micro_batch": 1}
    merged = report("eval", model=bases.export(run.folder), **evaluation)["loss"]
    assert report("eval", model=run.folder, **evaluation)["loss"] == pytest.approx(merged, rel=1e-6)


@pytest.mark.simulator
def test_it_runs_on_the_simulator(bases):
    run, wanted = qlora(bases, device="sim", cuda_graphs=True)
    assert_follows(run.train(), wanted)
    run = Run(bases.new_folder(), **run.options | {"precision": "bf16"})
    assert_follows_in_bf16(run.train(), wanted)
