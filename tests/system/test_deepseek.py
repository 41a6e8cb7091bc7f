"""What deepseek_v3 has beyond test_family_grid.py: the router's fixed bias, and its refusals."""

import pytest
import torch
from families import Case, config_of
from model_files import write_json
from product import assert_follows, errors, tessera
from safetensors.torch import load_file, save_file

BIAS = "e_score_correction_bias"


def biases_in(folder):
    weights = load_file(folder / "model.safetensors")
    return {name: tensor for name, tensor in weights.items() if name.endswith(BIAS)}


def test_it_follows_transformers_with_expert_parallelism(grid_case):
    case = grid_case("deepseek_v3")
    run = case.run(nproc=4, tensor_parallel=2, expert_parallel=4).train()
    assert_follows(run, case.wanted)


def test_the_selection_bias_stays_in_fp32_from_import_to_export(job, tmp_path):
    """In bf16 these biases would be equal. In fp32 they send every token to the last three."""
    case = Case("deepseek_v3", job, tmp_path)
    file = case.model / "model.safetensors"
    bias = 4096 + 1.25 * torch.arange(12.0)
    assert len(bias.bfloat16().unique()) == 1
    changed = {name: bias.clone() for name in biases_in(case.model)}
    save_file(load_file(file) | changed, file, {"format": "pt"})

    run = case.run(precision="bf16", weight_decay_for="*=0.5", nproc=2).train(stop_after=2)
    run.train(nproc=1)
    assert set(run.column("idle_experts")) == {2 * 9}
    assert "trains:" not in run.log
    tessera("export", run.folder, out=tmp_path / "export", dtype="bf16")
    torch.testing.assert_close(biases_in(tmp_path / "export"), changed, rtol=0, atol=0)


@pytest.mark.parametrize(
    "change",
    [
        {"num_key_value_heads": 2},
        {"head_dim": 18},
        {"v_head_dim": 7},
        {"qk_nope_head_dim": 506},
        {"n_shared_experts": 0},
        {"n_group": 5},
        {"scoring_func": "softmax"},
        {"topk_method": "greedy"},
        {"moe_layer_freq": 2},
    ],
    ids=str,
)
def test_a_setting_that_is_not_computed_is_refused_by_name(change, tmp_path):
    config = write_json(tmp_path / "config.json", config_of("deepseek_v3") | change)
    (key,) = change
    assert key in errors(tessera("plan", model=config, status=2).stderr)[0]
