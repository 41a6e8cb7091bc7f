"""Weights in MXFP4 or FP8 are read as transformers dequantises them, or refused with the cause."""

import random
import re

import pytest
import reference
import torch
from families import config_of
from model_files import (
    assert_same_tensors,
    drive,
    join_file,
    mutated,
    read_json,
    split_file,
    tensors,
    write_json,
)
from product import refusal, report
from test_expert_files import make
from test_import import STILL, rewrite, through
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

BLOCK = (16, 8)  # neither divides a 27 by 44 matrix


def finish(folder, weights, quantization):
    rewrite(folder, weights)
    config = read_json(folder / "config.json")
    write_json(folder / "config.json", config | {"quantization_config": quantization})


def in_mxfp4(folder):
    """Gives the weights that the folder stands for."""
    plain = tensors(make(folder, "gpt_oss", hidden_size=96, intermediate_size=32))
    stored = dict(plain)
    for name in [name for name in plain if re.search("experts.*proj$", name)]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(116, 126, blocks.shape[:-1], dtype=torch.uint8)
        stored |= {name + "_blocks": blocks, name + "_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    finish(folder, stored, {"quant_method": "mxfp4"})
    return plain


def in_fp8(folder):
    """Likewise. transformers dequantises only whole blocks, so the edges are padded for it."""
    plain = tensors(make(folder, "qwen3_moe", hidden_size=44))
    stored = dict(plain)
    for name in [name for name in plain if name.endswith("proj.weight")]:
        rows, columns = plain[name].shape
        grid = -(-rows // BLOCK[0]), -(-columns // BLOCK[1])
        codes = torch.randint(256, (grid[0] * BLOCK[0], grid[1] * BLOCK[1]), dtype=torch.uint8)
        codes = torch.where(codes % 128 == 127, 0, codes).view(torch.float8_e4m3fn)
        scales = (torch.rand(grid) / 1000).to(torch.bfloat16 if "attn" in name else torch.float32)
        stored |= {name: codes[:rows, :columns].contiguous(), name + "_scale_inv": scales}
        whole = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
        plain[name] = whole[:rows, :columns].contiguous()
    finish(folder, stored, {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": BLOCK})
    return plain


@pytest.mark.sanitize
@pytest.mark.parametrize("quantize", [in_mxfp4, in_fp8])
def test_each_rank_dequantises_its_slice_and_the_export_is_plain(new_run, tmp_path, quantize):
    model = tmp_path / "model"
    wanted = quantize(model)
    run = new_run(model=model, nproc=3, **STILL).train()
    got = through(run.folder, tmp_path / "out")
    assert got.keys() == wanted.keys()
    for name, value in wanted.items():
        assert torch.equal(got[name], value), name
    assert_same_tensors(through(model, tmp_path / "direct"), wanted)
    assert "quantization_config" not in read_json(tmp_path / "out/config.json")
    parameters = sum(value.numel() for value in wanted.values())
    assert report("plan", model=model / "config.json")["parameters"] == parameters


def test_a_quantised_layer_that_is_only_carried_is_exported_in_bf16(tmp_path):
    model = reference.make_model(tmp_path / "model", config_of("deepseek_v3"))
    name, plain = "model.layers.61.eh_proj.weight", tensors(model)
    codes, scales = torch.randn(32, 16).to(torch.float8_e4m3fn), torch.rand(2, 2)
    stored = plain | {name: codes, name + "_scale_inv": scales}
    finish(model, stored, {"quant_method": "fp8", "weight_block_size": BLOCK})
    wanted = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.bfloat16)
    assert_same_tensors(through(model, tmp_path / "out"), plain | {name: wanted})
    reference.load(tmp_path / "out")


def assert_refused(model, cases):
    good = tensors(model)
    for changes, named in cases:
        rewrite(model, {k: v for k, v in (good | changes).items() if v is not None})
        assert re.search(named, refusal("export", model, out=model.with_name("out")))
    rewrite(model, good)


def test_mxfp4_that_does_not_fit_is_refused_by_name(tmp_path):
    in_mxfp4(model := tmp_path / "model")
    name = "model.layers.1.mlp.experts.down_proj"
    codes, scales = name + "_blocks", name + "_scales"
    good = tensors(model)
    assert_refused(
        model,
        [
            ({scales: None}, f"lack {scales}"),
            ({scales: good[scales][:, 1:].contiguous()}, rf"{scales}: its shape is \[6, 95, 1\]"),
            ({scales: good[scales].float()}, "F32, and should be U8"),
            ({scales: torch.full_like(good[scales], 255)}, "not finite"),
            ({codes: good[codes][1:], scales: good[scales][1:]}, r"\[5, 96, 32\].*\[6, 96, 32\]"),
        ],
    )


def test_fp8_that_does_not_fit_is_refused_by_name(tmp_path):
    in_fp8(model := tmp_path / "model")
    name = "model.layers.1.mlp.experts.2.up_proj.weight"
    scales, good = name + "_scale_inv", tensors(model)
    assert_refused(
        model,
        [
            ({scales: None}, f"lack {scales}"),
            ({scales: good[scales].T.contiguous()}, r"weight_block_size of \[16, 8\].*\[6, 2\]"),
            ({scales: good[scales] / 0}, "not finite"),
            ({name: good[name].view(torch.float8_e5m2)}, "F8_E5M2, and should be F8_E4M3"),
            ({name: good[name].float()}, "F32, and should be F8_E4M3"),
        ],
    )
    config = read_json(model / "config.json")
    for change in [{"weight_block_size": None}, {"activation_scheme": "static"}]:
        settings = config["quantization_config"] | change
        write_json(model / "config.json", config | {"quantization_config": settings})
        assert next(iter(change)) in refusal("plan", model=model)
    write_json(model / "config.json", config | {"quantization_config": None})
    assert "quantization_config" in refusal("inspect", model)


@pytest.mark.sanitize
@pytest.mark.parametrize("quantize", [in_mxfp4, in_fp8])
def test_no_header_crashes_the_reader(tmp_path, sample, quantize):
    quantize(tmp_path / "model")
    header, data = split_file(tmp_path / "model/model.safetensors")
    config = read_json(tmp_path / "model/config.json")
    ours = {k: v for k, v in header.items() if re.search(r"0\.mlp.experts\.(0|[a-z])", k)}
    folders = []
    for number in sample(range(1000), 40):
        changed = mutated(random.Random(number), ours, list(ours.values()))
        folders.append(write_json(tmp_path / str(number) / "config.json", config).parent)
        (folders[-1] / "model.safetensors").write_bytes(join_file(header | changed, data))
    assert {result.get("status", 0) for result in drive(folders)} <= {0, 2}
