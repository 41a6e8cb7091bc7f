"""Quantisation-aware training and pruning follow their definitions in PyTorch, on any mesh.

Where an activation lies on a tie, fp32's last bit decides its code, and all that follows is then
rounded otherwise. So activations are held over a run at a batch that averages that out, and
sharply in single steps on data that comes near no tie.
"""

import functools
import json

import bert_files
import bert_reference
import distill_reference
import expert_reference
import numpy as np
import peft_reference
import pytest
import reference
import torch
from compress_reference import Compressed, mask_of
from families import GRID, config_of
from product import (
    assert_follows,
    assert_identical,
    assert_keeps_to_the_plan,
    assert_same_arrays,
    refusal,
    report,
)
from safetensors.torch import load_file, save_file
from simulated import planted

TOLERANCE = 2e-4
SHORT = {"steps": 4, "warmup_steps": 1, "seq_len": 19, "lr": 1e-3, "min_lr": 1e-4, "eps": 1e-6}
# Two tensor ranks cut the MLP's second group of 32 in half, and four cut attention's too.
LLAMA = reference.SMALL | {"intermediate_size": 96}
FOUR_BITS = {"quantize_weights": 4, "quantize_group": 32}
METHODS = {
    "groups": FOUR_BITS,
    "rows": {"quantize_weights": 3, "quantize_group": 0},
    "activations": {"quantize_activations": 8, "global_batch": 400, "micro_batch": 100},
    "share": {"prune": 0.3},
    "2:4": {"prune": "2:4", "compress_from": 1},
    "both": FOUR_BITS | {"prune": 0.55, "compress_from": 2},
}
ONE_STEP = {"steps": 1, "global_batch": 2, "seq_len": 8, "quantize_activations": 4}
CLEAR_OF_TIES = 3e-5  # of a step; fp32's error in an activation is a few times less
TENSOR = {"nproc": 4, "tensor_parallel": 2}
PIPELINE = {"nproc": 2, "pipeline_parallel": 2, "micro_batch": 1}
LAYOUTS = {
    "tensor": {"nproc": 4, "tensor_parallel": 4, "recompute": "selective"},
    "three shards": {"nproc": 3, "recompute": "full", "offload": "all", "offload_horizon": 1},
    "replicate": {"nproc": 4, "shard": 2},
    "context": {"nproc": 4, "context_parallel": 2, "tensor_parallel": 2},
    "pipeline": PIPELINE | {"nproc": 4},
}


def load(options):
    model = reference.load(options["model"], attn_implementation="eager")
    adapter = options.get("adapter")
    return peft_reference.with_adapter(model, adapter, trainable=True) if adapter else model


def trained(options, train=reference.train):
    model = load(options)
    Compressed(model, options)
    return train(options, model)


def clear_of_ties(options, folder, train=reference.train):
    """The flags of one step with four-bit activations, and what PyTorch makes of it."""
    for seed in range(100):
        data = reference.make_tokens(folder / "clear.npy", count=17, seed=seed)
        found, model = options | ONE_STEP | {"data": data}, load(options)
        compressed = Compressed(model, found)
        wanted = train(found, model)
        if CLEAR_OF_TIES < compressed.nearest_tie < 1:
            return found, wanted
    raise AssertionError("all data comes near a tie")


@pytest.fixture(scope="module")
def flags(job, tmp_path_factory):
    return job | SHORT | {"model": reference.make_model(tmp_path_factory.mktemp("llama"), LLAMA)}


@pytest.fixture(scope="module")
def wanted_by(flags):
    return functools.cache(lambda method: trained(flags | METHODS[method]))


def masks_of(run, step=None):
    return {name: array for (name, kind), array in run.state(step).items() if kind == "mask"}


@pytest.mark.parametrize("method", METHODS)
def test_it_follows_pytorch_on_one_rank_and_on_four_and_resumes_bit_for_bit(
    flags, wanted_by, new_run, method
):
    options = flags | METHODS[method]
    assert_follows(new_run(**options).train(), wanted_by(method), TOLERANCE)
    whole = new_run(**options, **TENSOR).train()
    assert_follows(whole, wanted_by(method), TOLERANCE)
    assert_keeps_to_the_plan(whole, "tensor")
    resumed = new_run(**options, **TENSOR).train(stop_after=1)
    assert_identical(resumed.train(stop_after=1).train(), whole)


@pytest.mark.sanitize
@pytest.mark.sampled(3, core=lambda method, layout: (method, layout) == ("both", "tensor"))
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("method", [method for method in METHODS if method != "activations"])
def test_no_mesh_changes_it_even_across_a_resume(flags, wanted_by, new_run, method, layout):
    run = new_run(**flags | METHODS[method]).train(stop_after=3, **LAYOUTS[layout])
    assert_follows(run.train(), wanted_by(method), TOLERANCE)


@pytest.mark.sampled(2, core=lambda name: name in ("qwen2_moe", "gemma2"))
@pytest.mark.parametrize("name", GRID)
def test_every_familys_matrices_and_inputs_are_quantised(grid_case, tmp_path, name):
    case = grid_case(name)
    options = case.options | {"quantize_weights": 5, "quantize_group": 0}
    options, wanted = clear_of_ties(options, tmp_path, case.entry.train)
    run = case.run(**options, nproc=2, tensor_parallel=2, recompute="full").train()
    assert_follows(run, wanted, TOLERANCE)
    assert_keeps_to_the_plan(run, "tensor")


@pytest.fixture(scope="module")
def one_step(flags, tmp_path_factory):
    return clear_of_ties(flags | FOUR_BITS | {"prune": "2:4"}, tmp_path_factory.mktemp("clear"))


@pytest.mark.sanitize
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_gradient_takes_the_rounded_inputs_on_any_mesh(one_step, new_run, layout):
    options, wanted = one_step
    run = new_run(**options | LAYOUTS[layout]).train()
    assert_follows(run, wanted, TOLERANCE)
    state = run.state()
    for name, parameter in wanted.model.named_parameters():
        moment = 0.1 * parameter.grad.numpy()
        error = np.linalg.norm(state[name, "first_moment"] - moment)
        assert error < TOLERANCE * np.linalg.norm(moment), name


def test_activations_are_rounded_only_once_it_begins(flags, new_run):
    plain = new_run(**flags).train().column("loss")
    later = new_run(**flags, quantize_activations=3, compress_from=2).train().column("loss")
    assert later[:2] == plain[:2]
    assert later[2] != pytest.approx(plain[2], rel=1e-3)


def test_gpt2_groups_and_prunes_along_the_inputs_of_its_transposed_files(flags, new_run, tmp_path):
    model = reference.make_model(tmp_path / "gpt2", peft_reference.MODELS["gpt2"], n_inner=100)
    options = flags | {"model": model, "quantize_weights": 4, "quantize_group": 4, "prune": 0.5}
    assert_follows(new_run(**options, **TENSOR).train(), trained(options), TOLERANCE)


def test_each_expert_is_pruned_by_itself_and_no_router_is(flags, new_run, tmp_path):
    config = config_of("mixtral") | {"num_local_experts": 4, "intermediate_size": 48}
    options = flags | {"model": reference.make_model(tmp_path / "mixtral", config), "steps": 2}
    options |= {"quantize_weights": 4, "quantize_group": 16, "prune": 0.4}
    run = new_run(**options, nproc=4, expert_parallel=2).train()
    assert_follows(run, trained(options, expert_reference.train), TOLERANCE)
    assert not [name for name in masks_of(run) if name.endswith("gate.weight")]


def test_an_encoder_is_compressed_but_for_its_heads(job, new_run, tmp_path):
    examples = bert_files.random_examples(20, 131, 24)
    options = job | SHORT | {"seq_len": 24, "eps": 1e-4, "seed": 3, "prune": 0.5}
    options |= {"quantize_weights": 4, "quantize_group": 0}
    options["model"] = bert_reference.make_model(tmp_path / "bert", "bert")
    options["data"] = bert_files.variable(tmp_path / "a.hdf5", examples)
    model = bert_reference.load(options["model"])
    Compressed(model, options)
    wanted = bert_reference.train(options, model, examples)
    assert_follows(new_run(**options, nproc=2, tensor_parallel=2).train(), wanted, TOLERANCE)


@pytest.mark.parametrize("prune", [0.29, "2:4"])
def test_ties_and_zeros_give_the_same_mask_on_any_mesh(flags, new_run, tmp_path, prune):
    """The weights have few values, some rows are zeros, and a tensor rank's even part of the MLP
    would end within a four."""
    model = reference.make_model(tmp_path / "coarse", LLAMA, intermediate_size=100)
    weights = load_file(model / "model.safetensors")
    for name in [name for name in weights if name.endswith("proj.weight")]:
        weights[name] = (weights[name] * 32).round() / 32
        weights[name][1] = 0
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    wanted = {
        name: mask_of(weight, prune).numpy()
        for name, weight in weights.items()
        if name.endswith("proj.weight")
    }
    options = flags | {"model": model, "prune": prune, "quantize_weights": 4, "quantize_group": 4}
    for layout in {}, TENSOR, PIPELINE | {"nproc": 4, "shard": 1, "offload": "optimizer"}:
        run = new_run(**options | layout).train(stop_after=2)
        assert_same_arrays(masks_of(run), wanted)
        assert np.isfinite(run.column("loss")).all()


def test_a_mask_outlasts_a_reset_optimizer_but_not_another_share(flags, new_run):
    run = new_run(**flags | {"prune": 0.5, "lr": 0.1}).train(stop_after=2)
    masks = masks_of(run)
    assert_same_arrays(masks_of(run.train(reset="optimizer", stop_after=1)), masks)
    assert "--prune was 0.5 and is now 0.75" in run.refusal(prune=0.75)
    weights = run.weights()
    wanted = {name: mask_of(torch.tensor(weights[name]), 0.75).numpy() for name in masks}
    assert_same_arrays(masks_of(run.train(prune=0.75, accept_changes=True)), wanted)


def test_frozen_matrices_are_compressed_too(flags, new_run):
    options = flags | METHODS["both"] | {"freeze": "*.k_proj.weight"}
    model = reference.load(options["model"])
    for name, parameter in model.named_parameters():
        parameter.requires_grad = "k_proj" not in name
    Compressed(model, options)
    run = new_run(**options, **TENSOR).train(stop_after=3)
    assert_follows(run.train(), reference.train(options, model), TOLERANCE)


@pytest.mark.parametrize("optimizer", ["lamb", "muon"])
def test_other_optimizers_take_it(flags, new_run, optimizer):
    options = flags | {"prune": "2:4", "optimizer": optimizer}
    wanted = trained(options)
    got = new_run(**options, nproc=2).train().column("loss")
    np.testing.assert_allclose(got, wanted.column("loss"), TOLERANCE)


def test_lora_takes_the_rounded_inputs(flags, new_run, tmp_path):
    adapter = peft_reference.make_adapter(tmp_path / "adapter", flags["model"])
    options, wanted = clear_of_ties(flags | {"adapter": adapter}, tmp_path)
    assert_follows(new_run(**options, nproc=2, tensor_parallel=2).train(), wanted, TOLERANCE)


def test_the_model_as_it_was_teaches_its_compressed_self(flags, new_run):
    options = flags | FOUR_BITS | {"prune": "2:4", "teacher": flags["model"]}
    student, teacher = (reference.load(flags["model"]) for _ in range(2))
    Compressed(student, options)
    wanted = distill_reference.train(options, student, teacher)
    run = new_run(**options, **TENSOR).train()
    assert_follows(run, wanted, TOLERANCE)
    np.testing.assert_allclose(run.column("teacher_kl"), wanted.column("teacher_kl"), TOLERANCE)


def test_eval_compresses_any_model_as_training_would(flags, new_run):
    method = FOUR_BITS | {"prune": 0.55, "quantize_activations": 6}
    shared = {key: flags[key] for key in ("model", "data", "seq_len", "precision", "device")}
    model = reference.load(flags["model"])
    Compressed(model, method)
    tokens = np.load(flags["data"]).astype(np.int64)
    with torch.no_grad():
        wanted = reference.loss_of(model, tokens, range((len(tokens) - 1) // 19), 19).item()
    got = report("eval", **shared | method, nproc=2, tensor_parallel=2)
    assert got["loss"] == pytest.approx(wanted, rel=TOLERANCE)
    run = new_run(**flags | method | {"steps": 1}, eval_data=flags["data"]).train()
    manifest = json.loads((run.checkpoint() / "manifest.json").read_text())
    assert manifest["evaluation"]["initial_loss"] == pytest.approx(wanted, rel=TOLERANCE)


def test_only_a_compressed_step_is_the_best_or_reaches_a_target(flags, new_run):
    """At two bits the loss leaps, so the steps before would win."""
    options = flags | {"quantize_weights": 2, "prune": 0.99, "compress_from": 3, "lr": 3e-3}
    run = new_run(**options, eval_data=flags["data"], eval_every=1, eval_batches=2, keep_best=True)
    losses = run.train().column("eval_loss")
    assert losses[1] < min(losses[2:])
    assert (run.folder / "checkpoints/best").resolve().name in ("step-00000003", "step-00000004")
    early = new_run(**run.options | {"out": None} | {"target_loss": 99})
    assert early.train().status()["step"] == 3


@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp8"])
def test_other_precisions_stay_near_and_resume_bit_for_bit(flags, wanted_by, new_run, precision):
    method = "2:4" if precision == "fp8" else "groups"
    options = flags | METHODS[method] | {"precision": precision, "nproc": 2}
    options["loss_scale"] = 256 if precision == "fp16" else None
    whole = new_run(**options).train()
    np.testing.assert_allclose(whole.column("loss"), wanted_by(method).column("loss"), 0.01)
    assert_identical(new_run(**options).train(stop_after=2).train(), whole)


@pytest.mark.simulator
def test_the_cuda_back_end_follows_pytorch(flags, wanted_by, one_step, new_run):
    split = {"device": "sim", "nproc": 2, "tensor_parallel": 2, "offload": "optimizer"}
    for options, wanted in (flags | METHODS["both"], wanted_by("both")), one_step:
        run = new_run(**options | split, recompute="selective").train(env=planted(order=5))
        assert_follows(run, wanted, TOLERANCE)


@pytest.mark.simulator
def test_graphs_change_no_bit_when_it_begins(flags, new_run):
    options = flags | METHODS["both"] | ONE_STEP | {"device": "sim", "precision": "bf16"}
    options |= {"global_batch": 3, "micro_batch": 1, "steps": 5, "compress_from": 3}
    assert_identical(*(new_run(**options, cuda_graphs=on).train() for on in (True, False)))


@pytest.mark.parametrize(
    ("changes", "group"),
    [({}, 32), ({"quantize_weights": 8}, 0), ({"model_set": "intermediate_size=100"}, 0)],
)
def test_the_group_is_chosen_to_fit_and_recorded(flags, new_run, changes, group):
    options = flags | {"model": flags["model"] / "config.json", "quantize_weights": 4, "steps": 1}
    run = new_run(**options | changes).train()
    manifest = json.loads((run.checkpoint() / "manifest.json").read_text())
    assert manifest["compression"]["group"] == manifest["settings"]["quantize-group"] == group


def test_a_chosen_group_goes_with_its_bits(flags, new_run):
    run = new_run(**flags, quantize_weights=8).train(stop_after=1)
    assert "4-bit weights in groups of 32" in run.train(quantize_weights=4, accept_changes=True).log
    again = new_run(config=run.folder / "config.yaml", quantize_weights=0, **flags).train()
    assert "compression" not in again.log.replace(str(run.folder.parent), "")
    twice = new_run(**flags | {"model": run.folder}, quantize_weights=4).train()
    assert "quantised already" in twice.log


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"quantize_weights": 1}, "takes 2 to 8 bits"),
        ({"quantize_activations": 9}, "quantize-activations"),
        ({"quantize_weights": 4, "quantize_group": 64}, "the 96 inputs of"),
        *[({"prune": text}, "it takes 2:4, or the share") for text in ("1", "50%", "nan", "4:8")],
        ({"prune": "2:4", "model_set": "intermediate_size=98"}, "has 98 inputs"),
        (
            {"prune": "2:4", "model_set": "head_dim=6", "nproc": 4, "tensor_parallel": 4},
            "would cut through the fours of --prune 2:4; valid values: 1, 2",
        ),
        ({"prune": 0.5, "compress_from": 5}, "past the run's last step"),
    ],
    ids=str,
)
def test_what_cannot_be_done_is_refused(flags, changes, cause):
    assert cause in refusal("plan", **flags | {"model": flags["model"] / "config.json"} | changes)
