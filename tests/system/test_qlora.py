"""Frozen matrices in NF4 have bitsandbytes' values on any mesh, and its folders load."""

import json
import re

import bnb_files
import pytest
import reference
import torch
from bounds import assert_follows_in_bf16
from model_files import read_json, tensors, write_json
from peft_reference import MODELS, assert_same_logits, round_to_nf4, with_adapter
from product import assert_follows, refusal, report, tessera
from safetensors.torch import save_file

GIB = 2**30
SHARDED = {"nproc": 4, "tensor_parallel": 2, "frozen_weights": "sharded", "recompute": "full"}


def qlora(bases, name, **flags):
    return bases.run(name, adapter=bases.adapter(name), frozen_dtype="nf4", **flags)


@pytest.mark.sanitize
@pytest.mark.parametrize("name", ["qwen2", "odd", "gpt2", "gpt_neox"])
def test_it_follows_bitsandbytes_across_meshes_and_merges_what_it_trained_on(bases, name):
    run = qlora(bases, name).train(stop_after=1).train(stop_after=2, **SHARDED)
    wanted = bases.wanted(name, nf4=True)
    assert_follows(run.train(nproc=4, tensor_parallel=4), wanted)
    assert_same_logits(reference.load(bases.export(run.folder)), wanted.model)
    loss = report("eval", model=run.folder, **bases.evaluation())["loss"]
    assert loss == pytest.approx(bases.loss(wanted.model), rel=1e-5)
    assert abs(run.column("loss")[0] / bases.wanted(name).column("loss")[0] - 1) > 2e-4


@pytest.mark.simulator
def test_it_runs_on_the_simulator(bases):
    assert_follows(qlora(bases, "odd", device="sim", **SHARDED).train(), bases.wanted("odd", True))
    run = qlora(bases, "qwen2", device="sim", precision="bf16", cuda_graphs=True).train()
    assert_follows_in_bf16(run, bases.wanted("qwen2", True))


def test_it_goes_with_freezing_alone(bases):
    run = bases.run("odd", freeze=["*k_proj*", "*.0.*"], frozen_dtype="nf4")
    model = reference.load(bases.model("odd"))
    round_to_nf4(model, lambda name: "k_proj" in name or ".0." in name)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = "k_proj" not in name and ".0." not in name
    wanted = reference.train(run.options, model)
    assert_follows(run.train(stop_after=2, **SHARDED).train(), wanted)
    assert_same_logits(reference.load(bases.export(run.folder)), wanted.model)


def dequantized(bases, name, folder):
    model = reference.load(bases.model(name))
    for key, value in bnb_files.dequantized_weights(folder).items():
        model.get_parameter(key).data.copy_(value.T if name == "gpt2" else value)
    return model


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("name", "saving"),
    [
        ("qwen2", {"double": True, "shard_size": "20KB"}),
        ("gpt2", {"storage": torch.bfloat16}),
        ("gpt_neox", {}),
    ],
    ids=["double, in shards", "transposed", "fused by head"],
)
def test_a_folder_that_bitsandbytes_saved_loads_and_stays_in_nf4(bases, name, saving, tmp_path):
    folder = bnb_files.save_quantized(bases.model(name), tmp_path / "nf4", **saving)
    run = bases.run(name, model=folder, adapter=bases.adapter(name))
    model = with_adapter(dequantized(bases, name, folder), bases.adapter(name), trainable=True)
    assert_follows(run.train(stop_after=2).train(**SHARDED), reference.train(run.options, model))
    assert "frozen matrices are in NF4" in run.log
    merged = bases.export(run.folder)
    assert "quantization_config" not in read_json(merged / "config.json")
    assert_same_logits(reference.load(merged), model)
    assert_same_logits(reference.load(bases.export(folder)), dequantized(bases, name, folder), 1e-7)


@pytest.mark.sanitize
def test_other_quantised_or_damaged_folders_are_refused_by_name(bases, tmp_path):
    folder = bnb_files.save_quantized(bases.model("llama"), tmp_path / "nf4", double=True)
    config, stored = read_json(folder / "config.json"), tensors(folder)
    for change, words in [
        ({"bnb_4bit_quant_type": "fp4"}, "fp4"),
        ({"load_in_4bit": False, "_load_in_4bit": False, "load_in_8bit": True}, "8"),
        ({"quant_method": "gptq"}, "gptq"),
    ]:
        settings = config["quantization_config"] | change
        write_json(folder / "config.json", config | {"quantization_config": settings})
        assert words in refusal("inspect", folder).partition("config.json")[2]
    write_json(folder / "config.json", config)

    name = "model.layers.1.mlp.up_proj.weight"
    key = name + ".quant_state.bitsandbytes__nf4"

    def with_state(**changes):
        text = json.dumps(json.loads(bytes(stored[key].tolist())) | changes).encode()
        return {key: torch.tensor(list(text), dtype=torch.uint8)}

    for changes in [
        with_state(shape=[64, 101]),
        with_state(blocksize=0),
        with_state(nested_blocksize=1),
        {name: stored[name][:-1]},
        {name + ".absmax": stored[name + ".absmax"][:-1]},
        {name + ".nested_absmax": None},
        {name + ".quant_map": -stored[name + ".quant_map"]},
    ]:
        kept = {key: value for key, value in (stored | changes).items() if value is not None}
        save_file(kept, folder / "model.safetensors")
        assert name in refusal("inspect", folder), list(changes)


def test_nf4_that_cannot_be_had_is_refused(bases, tmp_path):
    assert "add --lora-rank or --freeze" in bases.run("llama").refusal(frozen_dtype="nf4")
    narrow = reference.make_model(
        tmp_path / "m", base=MODELS["gpt_neox"], hidden_size=40, rotary_pct=1
    )
    run = bases.run("llama", model=narrow, lora_rank=2, frozen_dtype="nf4")
    assert "cannot store gpt_neox.layers.0.attention.query_key_value" in run.refusal()


def test_nf4_is_stored_and_gathered_in_four_and_a_half_bits():
    flags = {"model": "llama-40m", "ranks": 2, "device": "cpu", "frozen_weights": "sharded"}
    flags |= {"freeze": "*", "train_also": "model.norm.*", "global_batch": 2}
    wide, narrow = report("plan", **flags), report("plan", frozen_dtype="nf4", **flags)
    config = report("inspect", "llama-40m")["config"]
    tables = 1 if config["tie_word_embeddings"] else 2
    in_blocks = wide["parameters"] - tables * config["vocab_size"] * config["hidden_size"]
    saved = pytest.approx(in_blocks * (2 - 4.5 / 8) / 2, rel=0.01)
    by_purpose = [plan["device_bytes_by_purpose"]["weights"] for plan in (wide, narrow)]
    assert by_purpose[0] - by_purpose[1] == saved
    assert wide["bytes_sent"]["shard"] - narrow["bytes_sent"]["shard"] == saved


def test_the_plan_fits_8b_in_12_gib_and_says_how_far_70b_is_from_two_of_24():
    flags = {"lora_rank": 16, "frozen_dtype": "nf4", "seq_len": 2048}
    assert report("plan", model="llama3-8b", device_memory="12GiB", **flags)["fits"]
    result = tessera(
        "plan", model="llama3-70b", ranks=2, device_memory="24GiB", json=True, status=2, **flags
    )
    missed = float(re.search(r"misses by ([\d.]+) GiB", result.stderr)[1])
    assert missed == pytest.approx(json.loads(result.stdout)["device_bytes"] / GIB - 24, abs=0.06)
