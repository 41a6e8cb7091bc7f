"""--precision fp16 follows fp32, with a loss scale that moves as PyTorch's GradScaler does."""

import numpy as np
import pytest
import reference
import torch
from bounds import assert_follows_in_fp16, bf16_bound
from checkpoint_format import read_manifest
from families import write_letters
from peft_reference import make_adapter, round_to_nf4, with_adapter
from product import assert_identical, assert_keeps_to_the_plan, refusal, report, tessera
from simulated import planted

RARE, PLANTED_STEP = 130, 3
ONE_TOKEN = {"global_batch": 1, "seq_len": 1}  # whose logits' gradient overflows at the first scale
ON_SIMULATOR = pytest.mark.simulator


@pytest.fixture(scope="module")
def job(job):
    return job | {"precision": "fp16", "steps": 5, "lr": 2e-3}


@pytest.fixture(scope="module")
def wanted(job):
    return reference.train(job)


@pytest.fixture(scope="module")
def trap(job, tmp_path_factory):
    """A token that occurs once, and whose embedding is zero. The first norm multiplies its gradient
    by a million, which overflows in that row's backward pass and nowhere else."""
    folder = tmp_path_factory.mktemp("trap")
    model = reference.load(reference.make_model(folder / "model", rms_norm_eps=1e-12))
    with torch.no_grad():
        model.model.embed_tokens.weight[RARE] = 0
    model.save_pretrained(folder / "model")
    tokens = np.minimum(np.load(job["data"]), RARE - 1)
    tokens[((PLANTED_STEP - 1) * job["global_batch"] + 1) * job["seq_len"] + 3] = RARE
    np.save(folder / "tokens.npy", tokens)
    return {"model": folder / "model", "data": folder / "tokens.npy"}


@pytest.fixture(scope="module")
def without_the_planted_step(job, trap):
    loss_at = reference.stream_loss(job | trap)

    def skipping(model, step):
        loss = loss_at(model, step)
        return loss.detach().requires_grad_() if step == PLANTED_STEP else loss

    return reference.train(job | trap, loss_at=skipping)


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    shape = {"model_type": "mixtral", "num_local_experts": 4, "num_hidden_layers": 1}
    return reference.make_model(tmp_path_factory.mktemp("mixtral"), **shape)


def scales_of_grad_scaler(skipped):
    """The scale that each step uses, when those steps overflow."""
    weight = torch.zeros(1, requires_grad=True)
    scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD([weight])
    scales = []
    for overflows in skipped:
        optimizer.zero_grad()
        scaler.scale(weight.sum() * (np.inf if overflows else 1)).backward()
        scales.append(scaler.get_scale())
        scaler.step(optimizer)
        scaler.update()
    return scales


def test_fp16_ends_within_two_percent_of_fp32(new_run):
    long = {"steps": 100, "warmup_steps": 10, "lr": 5e-3, "global_batch": 8}
    narrow, wide = (new_run(precision=name, **long).train() for name in ("fp16", "fp32"))
    first, last = wide.column("loss")[0], np.mean(wide.column("loss")[-10:])
    assert last < 0.4 * first
    assert np.mean(narrow.column("loss")[-10:]) == pytest.approx(last, rel=0.02)
    assert "loss_scale" not in wide.metrics()[0]


@pytest.mark.sampled(2, core=lambda layout: "tensor_parallel" in layout)
@pytest.mark.parametrize(
    "layout",
    [
        {"nproc": 3, "offload": "all"},
        {"nproc": 4, "shard": 2, "micro_batch": 1},
        {"nproc": 4, "tensor_parallel": 2, "recompute": "selective"},
        {"nproc": 2, "context_parallel": 2, "recompute": "full"},
        {"nproc": 4, "pipeline_parallel": 2, "micro_batch": 1},
    ],
    ids=str,
)
def test_every_mesh_follows_fp32_and_keeps_to_the_plan(new_run, wanted, layout):
    run = new_run(**layout).train()
    assert_follows_in_fp16(run, wanted)
    assert_keeps_to_the_plan(run, "shard")


@ON_SIMULATOR
def test_the_cuda_back_end_follows_fp32_with_cudnn_nccl_and_graphs(new_run):
    run = new_run(device="sim", nproc=2, tensor_parallel=2, seq_len=8, steps=3, loss_scale=4096)
    run.train(attention="cudnn", cuda_graphs=True, env=planted(cudnn="on"))
    assert_follows_in_fp16(run, reference.train(run.options))


@pytest.mark.sampled(1, core=lambda layout: layout == {"nproc": 2})
@pytest.mark.parametrize(
    "layout",
    [
        {"nproc": 2},
        {"nproc": 2, "shard": 1},
        {"nproc": 2, "tensor_parallel": 2},
        {"nproc": 2, "pipeline_parallel": 2, "offload": "optimizer"},
        {"nproc": 2, "grad_reduce_dtype": "bf16"},
    ],
    ids=str,
)
def test_an_overflow_on_one_rank_skips_the_step_on_all(
    new_run, trap, without_the_planted_step, layout
):
    run = new_run(**trap, **layout, save_every=1, keep=5).train()
    assert run.column("skipped") == [step == PLANTED_STEP for step in run.column("step")]
    assert run.column("loss_scale") == [65536] * 3 + [32768] * 2
    assert "step 3 was skipped: its gradients overflowed fp16 at a loss scale of 65536" in run.log
    before, after = run.state(PLANTED_STEP - 1), run.state(PLANTED_STEP)
    assert all((before[key] == after[key]).all() for key in before)
    wanted = without_the_planted_step.column("loss")
    np.testing.assert_allclose(run.column("loss"), wanted, bf16_bound(trap["model"], 120) / 8)


def test_it_resumes_bit_for_bit_before_and_after_an_overflow(new_run, trap):
    whole = new_run(**trap).train()
    pieces = new_run(**trap).train(stop_after=2).train(stop_after=1).train()
    assert_identical(pieces, whole)
    assert pieces.column("loss_scale") == whole.column("loss_scale")
    saved = read_manifest(pieces.checkpoint())["loss_scale"]
    assert saved == {"value": 32768, "good_steps": 2, "found": True}


def test_the_scale_moves_as_grad_scalers_does_across_a_resume(new_run, tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    model = reference.make_model(tmp_path / "model", **sizes)
    run = new_run(model=model, steps=2100, lr=1e-5, min_lr=0, tensorboard="off", **ONE_TOKEN)
    scales = run.train(stop_after=1000).train().column("loss_scale")
    assert scales == scales_of_grad_scaler(run.column("skipped"))
    assert {0.5, 2} < set(np.divide(scales[1:], scales[:-1]))


def test_only_the_search_for_the_first_scale_is_free_of_the_limit_on_skips(new_run, trap):
    run = new_run(max_skipped_steps=1, steps=2, **ONE_TOKEN).train(stop_after=1)
    assert "still overflowed fp16 at a loss scale of 32768" in run.train(status=1).log
    assert run.column("skipped") == [True, True]

    later = new_run(max_skipped_steps=1, **trap).train(status=1)
    assert "1 steps in a row were not finite, up to step 3" in later.log
    fixed = new_run(max_skipped_steps=2, loss_scale=1e9).train(status=1)
    assert "lower --loss-scale" in fixed.log
    assert fixed.column("loss_scale") == [1e9, 1e9]


def test_a_run_resumes_in_another_precision_and_with_another_scale(new_run, wanted):
    run = new_run(stop_after=1).train(precision="fp32").train(loss_scale=1000).train()
    assert "--loss-scale" in run.log
    run.train(precision="fp32").train()
    assert [line.get("loss_scale") for line in run.metrics()] == [None, 1000, 1000, None, 65536]
    assert_follows_in_fp16(run, wanted)


@pytest.mark.parametrize(
    "regulariser", [{"z_loss": 5}, {"model_set": "router_aux_loss_coef=100"}], ids=str
)
def test_the_scale_reaches_a_regulariser(new_run, mixtral, regulariser):
    """It makes most of the gradient. The bound leaves room for a token to choose another expert."""
    one_step = {"model": mixtral, "steps": 1, "warmup_steps": 0}
    narrow = new_run(**one_step, **regulariser, loss_scale=64, nproc=2, expert_parallel=2)
    wide, without = (new_run(**one_step, **more, precision="fp32") for more in (regulariser, {}))
    got, exact, least = (run.train().column("grad_norm")[0] for run in (narrow, wide, without))
    assert exact > 3 * least
    assert got == pytest.approx(exact, rel=0.05)


@pytest.mark.sampled(1, core=lambda tuning: tuning == "a part frozen")
@pytest.mark.parametrize("tuning", ["lora", "qlora", "a part frozen"])
def test_tuning_follows_fp32_across_a_resume(new_run, job, tmp_path, tuning):
    model = reference.load(job["model"])
    if tuning == "a part frozen":
        flags = {"freeze": "*embed_tokens*"}
        model.model.embed_tokens.weight.requires_grad = False
    else:
        flags = {"adapter": make_adapter(tmp_path / "adapter", job["model"])}
        flags["frozen_dtype"] = "nf4" if tuning == "qlora" else None
        model = round_to_nf4(model) if tuning == "qlora" else model
        model = with_adapter(model, flags["adapter"], True)
    run = new_run(nproc=2, **flags).train(stop_after=2).train()
    assert_follows_in_fp16(run, reference.train(job, model))


def test_eval_and_generate_follow_fp32(job, tmp_path):
    model = reference.make_model(tmp_path / "model")
    prompt = write_letters(model / "tokenizer.json")[5]
    data = reference.make_tokens(tmp_path / "few.npy", count=121)
    losses, texts = [], []
    for precision in "fp16", "fp32":
        flags = {"model": model, "precision": precision, "device": "cpu", "threads": 1}
        losses.append(report("eval", data=data, seq_len=24, **flags)["loss"])
        texts.append(tessera("generate", prompt=prompt, max_new_tokens=8, temperature=0, **flags))
    assert 0 < abs(losses[0] / losses[1] - 1) < bf16_bound(model, 120) / 8
    assert texts[0].stdout == texts[1].stdout


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"precision": "bf16", "loss_scale": 8}, "--loss-scale has no effect without"),
        ({"precision": "fp32", "loss_scale": "auto"}, "--loss-scale has no effect without"),
        ({"loss_scale": 0}, "--loss-scale is '0'"),
        ({"optimizer_state": "bf16"}, "need --precision bf16"),
        ({"grad_dtype": "bf16"}, "need --precision bf16"),
    ],
    ids=str,
)
def test_train_and_plan_refuse_what_makes_no_sense(new_run, changes, cause):
    run = new_run(**changes)
    assert cause in run.refusal()
    assert cause in refusal("plan", **run.options)


def test_what_is_beyond_fp16s_range_is_named(new_run, job, tmp_path):
    model = reference.load(job["model"])
    for name, weight in ("weight", 7e4), ("activation", 6e4):
        with torch.no_grad():
            model.model.norm.weight[:] = weight
        model.save_pretrained(tmp_path / name)
    message = refusal("train", **new_run(model=tmp_path / "weight").options)
    assert "model.norm.weight has a value of 70000, which fp16 cannot hold" in message
    run = new_run(model=tmp_path / "activation", max_skipped_steps=2).train(status=1)
    assert "fp16's range may be too small for this model" in run.log
