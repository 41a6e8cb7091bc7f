"""No layout changes the mathematics, and any layout reads any other's checkpoint."""

import itertools
import shutil

import numpy as np
import pytest
import reference
from bounds import assert_losses_follow_in_bf16
from product import Run, assert_follows, assert_identical, assert_same_arrays, tessera

# replicate, shard, tensor. At tensor 4 two ranks share each of the model's key/value heads.
MESHES = [(2, 1, 1), (1, 7, 1), (2, 3, 1), (1, 1, 2), (1, 3, 2), (2, 2, 2), (1, 1, 4), (2, 1, 4)]
# Each axis alone and all together, with and without gradient accumulation.
CORE = [((2, 1, 1), 1), ((1, 7, 1), "auto"), ((1, 1, 4), "auto"), ((2, 2, 2), 1)]
MEMORY = [
    {"recompute": recompute, "offload": offload, "reshard_after_forward": reshard}
    for recompute in ("none", "selective", "full")
    for offload in ("none", "activations", "optimizer", "all")
    for reshard in ("on", "off")
]


def flags(mesh):
    replicate, shard, tensor = mesh
    return {"nproc": replicate * shard * tensor, "shard": shard, "tensor_parallel": tensor}


def name_of(mesh):
    return "x".join(map(str, mesh))


@pytest.fixture(scope="module")
def wide(job, tmp_path_factory):
    """A batch that gives seven ranks something to accumulate, and its run on one."""
    return Run(tmp_path_factory.mktemp("wide"), **job | {"global_batch": 11, "steps": 5}).train()


@pytest.mark.sampled(2, core=lambda mesh, micro_batch: (mesh, micro_batch) in CORE)
@pytest.mark.parametrize("micro_batch", ["auto", 1])
@pytest.mark.parametrize("mesh", MESHES, ids=name_of)
def test_a_mesh_follows_one_rank_and_saving_memory_changes_no_bit(
    new_run, wide, sample, mesh, micro_batch
):
    layout = wide.options | flags(mesh) | {"micro_batch": micro_batch}
    plain = new_run(**layout | MEMORY[0]).train()
    assert_follows(plain, wide)
    for memory in sample(MEMORY[1:], 2):
        assert_identical(new_run(**layout | memory).train(), plain)


@pytest.mark.parametrize("horizon", [1, 2, 5])
def test_any_offload_horizon_changes_no_bit_in_bf16(new_run, horizon):
    layout = {"precision": "bf16", "micro_batch": 2, "nproc": 2, "steps": 4}
    offloaded = new_run(recompute="full", offload="all", offload_horizon=horizon, **layout)
    assert_identical(offloaded.train(), new_run(**layout).train())


def test_any_layout_resumes_and_exports_any_other(new_run, one_rank, sample, tmp_path):
    meshes = [(1, 1, 1), *MESHES]
    ring = list(zip(meshes, meshes[1:] + meshes[:1], strict=True))
    others = sorted(set(itertools.permutations(meshes, 2)) - set(ring))
    saved = {mesh: new_run().train(stop_after=9, **flags(mesh)) for mesh in meshes}
    for writer, reader in ring + sample(others, 3):
        run = new_run()
        shutil.copytree(saved[writer].folder, run.folder)
        assert_follows(run.train(**flags(reader)), one_rank)

    for run in saved.values():
        tessera("export", run.folder, out=run.folder / "model", dtype="fp32")
        weights = reference.weights_of(reference.load(run.folder / "model"))
        assert_same_arrays(weights, run.weights())
        for name, wanted in saved[1, 1, 1].weights().items():
            np.testing.assert_allclose(weights[name], wanted, atol=5e-4, err_msg=name)


def test_weights_pass_through_every_layout_unchanged(new_run, one_rank):
    source = one_rank
    for mesh in MESHES:
        still = {"lr": 0, "min_lr": 0, "steps": 1, "warmup_steps": 0}
        source = new_run(model=source.folder, **still, **flags(mesh)).train()
        assert_same_arrays(source.weights(), one_rank.weights())


@pytest.mark.sampled(1, core=lambda mesh: mesh == (2, 1, 4))
@pytest.mark.parametrize("mesh", [(2, 2, 2), (2, 1, 4), (3, 1, 1)], ids=name_of)
def test_replicas_never_drift_apart(new_run, mesh):
    """A checkpoint holds one copy, so a replica that drifted would resume to other bits."""
    layout = flags(mesh) | {"precision": "bf16", "micro_batch": 1}
    assert_identical(new_run(**layout).train(stop_after=6).train(), new_run(**layout).train())


def test_padding_of_the_vocabulary_takes_no_probability_and_is_not_exported(new_run, tmp_path):
    vocabulary = 50257
    model = reference.make_model(tmp_path / "m", vocab_size=vocabulary, num_hidden_layers=1)
    data = reference.make_tokens(tmp_path / "t.npy", vocabulary, 2000)
    tokens = np.load(data)
    tokens[::7] = vocabulary - 1
    np.save(data, tokens)
    runs = [new_run(model=model, data=data, steps=3, **flags((1, 1, n))) for n in (1, 2, 4)]
    wanted = reference.train(runs[0].options)
    for run in runs:
        assert_follows(run.train(), wanted)
    tessera("export", runs[-1].folder, out=tmp_path / "out")
    assert reference.load(tmp_path / "out").lm_head.weight.shape == (vocabulary, 64)


@pytest.mark.sampled(1, core=lambda mesh: mesh == (1, 1, 1))
@pytest.mark.parametrize("mesh", [(1, 1, 1), (2, 1, 2), (1, 3, 1)], ids=name_of)
def test_eight_bytes_a_parameter_follow_the_fp32_curve(new_run, mesh):
    long = {"steps": 100, "lr": 1e-3, "min_lr": 0, "micro_batch": 2}
    small = {"precision": "bf16", "optimizer_state": "bf16", "grad_dtype": "bf16"} | flags(mesh)
    wanted = new_run(**long).train()
    run = new_run(**long, **small).train(stop_after=50).train()
    assert wanted.column("loss")[-1] < 0.6 * wanted.column("loss")[0]
    assert_losses_follow_in_bf16(run, wanted)
    assert_identical(run, new_run(**long, **small).train())


@pytest.mark.parametrize(
    ("layout", "words"),
    [
        ({"nproc": 3, "tensor_parallel": 3}, "valid values: 1, 2, 4"),
        ({"nproc": 3, "tensor_parallel": 2}, "must divide the number of ranks"),
        ({"nproc": 6, "shard": 4}, "valid values: 1, 2, 3, 6"),
        ({"nproc": 4, "tensor_parallel": 4, "seq_len": 2}, "too short"),
    ],
)
def test_an_impossible_mesh_is_refused_before_loading(job, new_run, tmp_path, layout, words):
    shutil.copytree(job["model"], tmp_path / "model")
    (tmp_path / "model/model.safetensors").write_text("never read")
    assert words in new_run(model=tmp_path / "model").refusal(**layout)
