"""LAMB is apex's, and Muon is torch.optim.Muon, on every mesh and across a resume."""

import collections
import functools

import checkpoint_format
import expert_reference
import numpy as np
import pytest
import reference
from peft_reference import with_adapter
from product import assert_follows, assert_identical, assert_same_arrays, report, warnings
from simulated import Watched, planted

# With the usual epsilon, Adam turns the rounding of a gradient near 0 into a whole step.
FLAGS = {
    "lamb": {"optimizer": "lamb", "eps": 1e-5, "lr": 2e-2, "beta2": 0.999},
    "muon": {"optimizer": "muon", "eps": 1e-5, "lr": 2e-3},
}
OF_CURVES = 2e-4
# Of each tensor's whole update. Muon magnifies bf16's rounding up to 484 times in the directions
# that a gradient lacks, so PyTorch differs from itself by 4% if its weights start 1e-7 apart.
OF_UPDATES = {"lamb": 1e-3, "muon": 0.12}
STEERING = {"llama": {"lr_factor": ["*mlp*=0.5"], "weight_decay_for": ["*norm*=0.3", "*o_proj*=0"]}}

MESHES = {
    "one rank": {},
    "shards": {"nproc": 3},
    "replicas": {"nproc": 3, "shard": 1},
    "tensor and shards": {"nproc": 4, "tensor_parallel": 2, "offload": "optimizer"},
    "tensor and replicas": {"nproc": 4, "tensor_parallel": 2, "shard": 1},
    "shared heads": {"nproc": 4, "tensor_parallel": 4},
    "context": {"nproc": 4, "context_parallel": 2, "shard": 1},
    "pipeline": {"nproc": 4, "pipeline_parallel": 2},
    "experts": {"nproc": 4, "expert_parallel": 2},
    "experts and replicas": {"nproc": 4, "expert_parallel": 2, "shard": 2},
    "experts and tensor": {"nproc": 4, "tensor_parallel": 2, "expert_parallel": 1},
}
# A model, the mesh of its first steps, and that of the others.
RESUMES = [
    ("llama", "shards", "tensor and shards"),
    ("qwen3_moe", "experts", "experts and replicas"),
    ("qwen2", "pipeline", "replicas"),
    ("llama", "shared heads", "context"),
    ("gpt2", "one rank", "tensor and replicas"),
    ("qwen3_moe", "shards", "experts and tensor"),
]
both = pytest.mark.parametrize("optimizer", FLAGS)


def run_of(bases, base, optimizer, **changes):
    return bases.run(base, **FLAGS.get(optimizer, {}) | STEERING.get(base, {}) | changes)


@pytest.fixture(scope="module")
def wanted(bases):
    @functools.cache
    def train(model, optimizer):
        options = run_of(bases, model, optimizer).options
        return (expert_reference if model == "qwen3_moe" else reference).train(options)

    return train


@pytest.mark.sampled(1, core=lambda optimizer, resume: resume in RESUMES[:3])
@pytest.mark.parametrize("resume", RESUMES, ids=", ".join)
@both
def test_it_follows_pytorch_across_a_resume_on_another_mesh(bases, wanted, optimizer, resume):
    model, first, then = resume
    run = run_of(bases, model, optimizer).train(stop_after=2, **MESHES[first])
    run.train(**MESHES[then])
    assert_follows(run, wanted(model, optimizer), OF_CURVES)
    wanted(model, optimizer).assert_reached_by(bases.export(run.folder), OF_UPDATES[optimizer])


@pytest.mark.sampled(1, core=lambda optimizer: False)
@both
def test_it_trains_an_adapter_as_pytorch_does(bases, optimizer):
    run = run_of(bases, "qwen2", optimizer, adapter=bases.adapter("qwen2"))
    model = with_adapter(reference.load(bases.model("qwen2")), bases.adapter("qwen2"), True)
    trained = reference.train(run.options, model)
    run.train(**MESHES["tensor and shards"])
    assert_follows(run, trained, OF_CURVES)
    exported = bases.export(run.folder, format="adapter")
    got = reference.weights_of(with_adapter(reference.load(bases.model("qwen2")), exported))
    for name, weight in reference.weights_of(model).items():
        update = np.linalg.norm(weight - trained.start[name])
        assert np.linalg.norm(got[name] - weight) <= OF_UPDATES[optimizer] * update, name


NUMERICS = {
    "bf16 state": {"precision": "bf16", "optimizer_state": "bf16", "grad_dtype": "bf16"},
    "fp16": {"precision": "fp16", "loss_scale": 1024},
    "fp8": {"precision": "fp8", "freeze": "*layers.0.*"},
}


@pytest.mark.sampled(1, core=lambda optimizer, numerics: numerics == "fp16")
@pytest.mark.parametrize("numerics", NUMERICS)
@both
def test_a_resume_and_offloading_change_no_bit(bases, optimizer, numerics):
    """A checkpoint holds one copy, so a replica that drifted would resume to other bits."""
    flags = NUMERICS[numerics] | MESHES["tensor and replicas"]
    whole = run_of(bases, "qwen2", optimizer, **flags).train()
    broken = run_of(bases, "qwen2", optimizer, offload="optimizer", **flags)
    assert_identical(broken.train(stop_after=2).train(), whole)
    exact = run_of(bases, "qwen2", optimizer, freeze=flags.get("freeze")).train()
    np.testing.assert_allclose(whole.column("loss"), exact.column("loss"), 0.02)
    assert set(broken.column("device_bytes")) == {report("plan", **broken.options)["device_bytes"]}


@both
def test_a_skipped_step_changes_nothing(bases, optimizer):
    """The third step's gradients overflow."""
    run = run_of(bases, "llama", optimizer, precision="fp16", loss_scale=64, nproc=2)
    run.train(stop_after=2).train(stop_after=1, loss_scale=2**40, accept_changes=True)
    assert run.column("skipped") == [False, False, True]
    assert_same_arrays(run.state(3), run.state(2))


def test_a_checkpoint_names_the_slots_and_another_optimizer_takes_only_its_own(bases):
    run = bases.run("llama", steps=6, optimizer="muon").train(stop_after=1)
    for tensor in checkpoint_format.read_manifest(run.checkpoint())["tensors"]:
        is_muons = tensor["name"].endswith("_proj.weight")
        assert tensor.get("slots") == (["master", "momentum_buffer"] if is_muons else None)
    assert "--optimizer was muon and is now lamb" in run.refusal(optimizer="lamb")
    assert "add --reset optimizer" in run.refusal(optimizer="lamb", accept_changes=True)
    run.train(optimizer="lamb", reset="optimizer", stop_after=1)
    assert "--optimizer was lamb and is now adamw" in run.refusal(optimizer=None)
    run.train(optimizer="adamw", accept_changes=True)
    assert checkpoint_format.read_manifest(run.checkpoint())["updates"] == 5


def test_adams_statistics_leave_out_what_muon_trains(bases):
    run = bases.run("llama", optimizer="muon", statistics="adam", nproc=2).train()
    seconds = [x.ravel() for (_, kind), x in run.state().items() if kind == "second_moment"]
    assert run.column("adam_v_mean")[-1] == pytest.approx(np.concatenate(seconds).mean(), rel=1e-5)


def test_lambs_default_rate_is_ten_times_that_of_the_others(bases):
    flags = {"lr": None, "min_lr": None, "steps": 1}
    rates = [bases.run("llama", optimizer=name, **flags).train().column("lr") for name in FLAGS]
    assert rates == [[3e-3], [3e-4]]


def test_an_optimizer_with_nothing_to_do_says_so(bases):
    muon = bases.run("llama", optimizer="muon")
    assert "no matrix of the blocks trains" in muon.refusal(freeze="*_proj.weight")
    assert "nothing to measure" in muon.refusal(lora_rank=2, statistics="adam")
    assert "use --optimizer adamw, lamb or muon" in muon.refusal(optimizer="adamw_torch")
    lamb = bases.run("llama", optimizer="lamb", weight_decay=0, steps=1).train()
    assert ["every step is Adam's" in line for line in warnings(lamb.log)] == [True]


def test_the_plan_counts_their_memory_and_time():
    job = {"model": "llama3-8b", "gpu": "h100", "ranks": 8, "seq_len": 2048, "global_batch": 8}
    job |= {"tensor_parallel": 1, "shard": 8, "recompute": "full", "micro_batch": 1}
    adamw, lamb, muon = (report("plan", optimizer=name, **job) for name in ("adamw", *FLAGS))
    assert adamw["step_seconds"] < lamb["step_seconds"] < muon["step_seconds"]
    assert 0 <= lamb["device_bytes"] - adamw["device_bytes"] <= 2**21
    # Muon has one moment less, in the blocks' 6.98 billion parameters.
    saved = adamw["checkpoint_bytes"] - muon["checkpoint_bytes"]
    assert saved == 4 * 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)


@pytest.mark.simulator
@both
def test_the_cuda_back_end_follows_pytorch(bases, wanted, optimizer):
    flags = {"device": "sim", "nproc": 2, "tensor_parallel": 2, "offload": "optimizer"}
    run = run_of(bases, "llama", optimizer, **flags).train(env=planted(order="late"))
    assert_follows(run, wanted("llama", optimizer), OF_CURVES)
    wanted("llama", optimizer).assert_reached_by(bases.export(run.folder), OF_UPDATES[optimizer])


SHORT_ON_GPUS = {"device": "sim", "precision": "bf16", "seq_len": 4, "steps": 1, "warmup_steps": 0}


@pytest.mark.simulator
@both
def test_graphs_change_no_bit(bases, optimizer):
    flags = SHORT_ON_GPUS | {"steps": 3, "optimizer_state": "bf16", "global_batch": 1}
    graphed = run_of(bases, "odd", optimizer, cuda_graphs=True, **flags).train()
    assert_identical(graphed, run_of(bases, "odd", optimizer, **flags).train())


def work_of_a_step(bases, optimizer, **mesh):
    """On the first GPU, and with the start of the run."""
    run = run_of(bases, "odd", optimizer, **SHORT_ON_GPUS | mesh)
    return collections.Counter(work.kernel for work in Watched(run).work)


@pytest.mark.simulator
def test_lamb_adds_one_collective_however_many_groups_there_are(bases):
    """The pipeline gives the tied embedding a group of its own."""
    mesh = {"nproc": 2, "pipeline_parallel": 2, "model": bases.model("qwen2"), "global_batch": 2}
    adamw, lamb = (work_of_a_step(bases, name, **mesh) for name in ("adamw", "lamb"))
    added = {name: count for name, count in (lamb - adamw).items() if name.startswith("nccl")}
    assert added == {"ncclAllReduce": 1}


@pytest.mark.simulator
@pytest.mark.sampled(1, core=lambda shard: False)
@pytest.mark.parametrize("shard", [1, 3])
def test_each_of_three_ranks_orthogonalises_a_third_of_the_matrices(bases, shard):
    """Each of the 21 is divided by its norm, and mixed twice in each of five iterations."""
    assert work_of_a_step(bases, "muon", nproc=3, shard=shard)["muon_mix"] == 7 * 11
