"""Folders that compressed-tensors wrote are read as transformers reads them, or refused by name."""

import random
import shutil

import pytest
import reference
import torch
from compressed_tensors.quantization.lifecycle import forward
from families import config_of
from model_files import assert_same_tensors, drive, mutated, read_json, tensors, write_json
from packed_reference import (
    DTYPES,
    SEQ_LEN,
    eval_loss,
    load,
    loss_of,
    our_token_scales,
    pack,
    unpacked_weights,
)
from product import assert_identical, refusal, tessera
from safetensors.torch import save_file

pytestmark = pytest.mark.sanitize

GROUPS = {"num_bits": 4, "strategy": "group", "group_size": 16}
ROWS = {"num_bits": 8, "strategy": "channel"}
TOKENS = {"num_bits": 8, "strategy": "token", "dynamic": True}
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    return reference.make_model(folder, intermediate_size=48, num_hidden_layers=2, mlp_bias=True)


@pytest.fixture(scope="module")
def packed(source, tmp_path_factory):
    return pack(source, tmp_path_factory.mktemp("packed"), GROUPS)


@pytest.fixture(scope="module")
def held(tmp_path_factory):
    return reference.make_tokens(tmp_path_factory.mktemp("held") / "t.npy", count=8 * SEQ_LEN + 1)


def unpacked_by_tessera(folder, out, dtype="fp32"):
    tessera("export", folder, out=out, dtype=dtype)
    assert "quantization_config" not in read_json(out / "config.json")
    return tensors(out)


@pytest.mark.parametrize(
    ("weights", "dtype", "ignore"),
    [
        (GROUPS | {"actorder": "weight"}, "bf16", ["lm_head"]),
        (ROWS | {"num_bits": 4}, "fp16", ["re:.*down_proj"]),
        (GROUPS | {"num_bits": 8}, "fp32", []),
    ],
    ids=str,
)
def test_the_values_are_those_that_the_library_unpacks(source, tmp_path, weights, dtype, ignore):
    folder = pack(source, tmp_path / "packed", weights, ignore=ignore, dtype=DTYPES[dtype])
    assert UP + "_packed" in tensors(folder)
    wanted = {k: v.float() for k, v in unpacked_weights(folder, DTYPES[dtype]).items()}
    assert_same_tensors(unpacked_by_tessera(folder, tmp_path / "plain"), wanted)


def test_a_packed_model_trains_on_any_layout_as_its_values_do(new_run, packed, tmp_path):
    unpacked_by_tessera(packed, tmp_path / "plain")
    flags = {"steps": 2, "nproc": 6, "tensor_parallel": 2}
    assert_identical(*(new_run(model=m, **flags).train() for m in (packed, tmp_path / "plain")))


@pytest.mark.parametrize(("weights", "bits"), [(ROWS, 8), (GROUPS, 4)], ids=str)
def test_dynamic_activations_are_rounded(source, held, tmp_path, monkeypatch, weights, bits):
    """The first is in int-quantized. The library is given our scale for a token."""
    folder = pack(source, tmp_path / "packed", weights, TOKENS | {"num_bits": bits})
    monkeypatch.setattr(forward, "compute_dynamic_scales_and_zp", our_token_scales)
    found = eval_loss(folder, held)
    assert found == pytest.approx(loss_of(load(folder), held), rel=1e-5)
    assert found != eval_loss(folder, held, quantize_activations=0)


@pytest.mark.parametrize(
    ("ignore", "cause"),
    [([], "cover lm_head.weight"), (["lm_head", "re:.*1.mlp.up_proj"], "leave out " + UP)],
)
def test_activations_of_other_matrices_than_ours_are_refused(source, tmp_path, ignore, cause):
    folder = pack(source, tmp_path / "packed", ROWS, TOKENS, ignore)
    assert cause in refusal("inspect", folder)


def test_activations_in_a_model_with_experts_are_refused(tmp_path):
    source = reference.make_model(tmp_path / "source", base=config_of("mixtral"))
    assert "with experts" in refusal("inspect", pack(source, tmp_path / "packed", ROWS, TOKENS))


def with_settings(packed, folder, level, changes):
    shutil.copytree(packed, folder)
    config = read_json(folder / "config.json")
    settings = config["quantization_config"]
    groups = settings["config_groups"]
    levels = {"model": settings, "group": groups["group_0"], "groups": groups}
    (levels | {"weights": groups["group_0"]["weights"]})[level].update(changes)
    return write_json(folder / "config.json", config).parent


@pytest.mark.parametrize(
    ("level", "changes", "cause"),
    [
        ("weights", {"symmetric": False}, "symmetric is false"),
        ("weights", {"actorder": "group"}, "actorder is group"),
        ("weights", {"actorder": True}, "actorder is true"),
        ("weights", {"type": "float"}, "type is float"),
        ("weights", {"num_bits": 3}, "num_bits is 3"),
        ("weights", {"dynamic": True}, "dynamic is true"),
        ("weights", {"strategy": "tensor", "group_size": None}, "strategy is tensor"),
        ("weights", {"group_size": None}, "group_size"),
        ("weights", {"block_structure": [8, 8]}, "block_structure"),
        ("weights", {"num_bits": 8}, "as 8-bit codes"),
        ("weights", {"group_size": 8}, "weight_scale: its shape"),
        ("weights", {"group_size": 7}, "does not divide"),
        ("group", {"input_activations": {"num_bits": 8}}, "input_activations: dynamic is false"),
        ("group", {"input_activations": TOKENS | {"strategy": "tensor"}}, "strategy is tensor"),
        ("group", {"input_activations": TOKENS | {"symmetric": False}}, "symmetric is false"),
        ("group", {"input_activations": TOKENS | {"type": "float"}}, "type is float"),
        ("group", {"output_activations": TOKENS}, "output_activations"),
        ("group", {"format": "marlin-24"}, "format is marlin-24"),
        ("group", {"weights": None}, "without weights"),
        ("groups", {"more": {"targets": ["x"], "weights": ROWS}}, "group_0 and more differ"),
        ("groups", {"W4A16": ["Linear"]}, "W4A16"),
        ("model", {"config_groups": {}}, "no config_groups"),
        ("model", {"quantization_status": "frozen"}, "quantization_status is frozen"),
        ("model", {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
        ("model", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("model", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
    ],
    ids=str,
)
def test_any_other_setting_is_refused_by_name(packed, tmp_path, level, changes, cause):
    assert cause in refusal("inspect", with_settings(packed, tmp_path / "m", level, changes))


@pytest.mark.parametrize(
    ("level", "changes"),
    [
        ("model", {"sparsity_config": {"format": "dense", "sparsity_structure": "2:4"}}),
        ("groups", {"more": {"targets": ["x"], "weights": {"num_bits": 4, "group_size": 16}}}),
        ("group", {"format": None}),
    ],
    ids=str,
)
def test_settings_that_leave_the_numbers_alone_are_taken(packed, held, tmp_path, level, changes):
    folder = with_settings(packed, tmp_path / "m", level, changes)
    assert eval_loss(folder, held) == eval_loss(packed, held)


def with_tensor(packed, folder, suffix, change):
    weights = tensors(shutil.copytree(packed, folder))
    weights[UP + suffix] = change(weights.get(UP + suffix))
    save_file({k: v for k, v in weights.items() if v is not None}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("suffix", "change", "cause"),
    [
        ("_scale", lambda _: None, f"lack {UP}_scale"),
        ("_shape", lambda _: None, f"lack {UP}_shape"),
        ("_packed", lambda _: None, "no such tensor"),
        ("_packed", lambda old: old.float(), "should be I32"),
        ("_packed", lambda old: old[:, 1:].clone(), "as 4-bit codes of [48, 64]"),
        ("_scale", lambda old: old.T.contiguous(), f"{UP}_scale: its shape"),
        ("_scale", lambda old: old.int(), f"{UP}_scale: its dtype"),
        ("_scale", lambda old: old / 0, "not finite"),
        ("_shape", lambda old: -old, "not the shape of a matrix"),
        ("_shape", lambda old: old.flip(0), "as 4-bit codes of [64, 48]"),
        ("_g_idx", lambda _: torch.zeros(64).int(), f"{UP}_g_idx"),
        ("_zero_point", lambda _: torch.zeros(6, 4).int(), f"{UP}_zero_point"),
        ("", lambda _: torch.zeros(48, 64), "it is also in"),
    ],
)
def test_a_damaged_or_mismatched_tensor_is_named(packed, tmp_path, suffix, change, cause):
    folder = with_tensor(packed, tmp_path / "m", suffix, change)
    assert cause in refusal("export", folder, out=tmp_path / "plain")


def test_a_shape_in_32_bits_is_read(packed, held, tmp_path):
    folder = with_tensor(packed, tmp_path / "m", "_shape", lambda old: old.int())
    assert eval_loss(folder, held) == eval_loss(packed, held)


def test_fuzzing_the_settings_gives_a_model_or_a_refusal(packed, tmp_path, sample):
    config, folders = read_json(packed / "config.json"), []
    settings = config["quantization_config"]
    for seed in sample(range(2000), 100):
        changed = {"quantization_config": mutated(random.Random(seed), settings, [settings])}
        folders.append(write_json(tmp_path / f"{seed}/config.json", config | changed).parent)
        (folders[-1] / "model.safetensors").symlink_to(packed / "model.safetensors")
    assert {result.get("status", 0) for result in drive(folders)} == {0, 2}
