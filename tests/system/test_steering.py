"""Schedules, ramps, z-loss, rules by tensor and spikes, against the manual's formulas."""

import math
from fnmatch import fnmatch

import numpy as np
import pytest
import reference
import torch
from bounds import assert_follows_in_bf16
from product import assert_follows, assert_identical, report

PEAK, FLOOR = 5e-3, 5e-4


def between(left):
    return FLOOR + (PEAK - FLOOR) * left


@pytest.mark.parametrize(
    ("flags", "rate"),
    [
        ({"schedule": "wsd"}, lambda t: between(min(1, (12 - t) / 2))),
        ({"schedule": "wsd", "decay_steps": 5}, lambda t: between(min(1, (12 - t) / 5))),
        ({"schedule": "wsd", "decay_steps": 50}, lambda t: between((12 - t) / 10)),
        ({"schedule": "polynomial"}, lambda t: between(((12 - t) / 10) ** 2)),
        (
            {"schedule": "polynomial", "schedule_power": 0.5, "decay_steps": 4},
            lambda t: between(math.sqrt(max(6 - t, 0) / 4)),
        ),
        ({"schedule": "exponential"}, lambda t: PEAK * 0.1 ** ((t - 2) / 10)),
        ({"schedule": "inverse-sqrt"}, lambda t: PEAK * math.sqrt(2 / t)),
        ({"schedule": "inverse-sqrt", "min_lr": 3e-3}, lambda t: max(3e-3, PEAK * (2 / t) ** 0.5)),
        ({"schedule": "linear", "decay_steps": 20}, lambda t: between((22 - t) / 20)),
        (
            {"schedule": "cosine", "decay_steps": 6},
            lambda t: between(math.cos(math.pi * min(t - 2, 6) / 12) ** 2),
        ),
        ({"schedule": "constant", "warmup_steps": None, "warmup_fraction": 0.17}, lambda t: PEAK),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_a_schedule_follows_its_formula_across_a_resume(new_run, flags, rate):
    run = new_run(seq_len=2, **flags).train(stop_after=7).train()
    assert run.column("lr") == pytest.approx([PEAK / 2, PEAK, *map(rate, range(3, 13))], 1e-12)


def ramp(step, start, full, steps):
    return start + (full - start) * min(8 * (step - 1) // steps, 8) // 8


STEERED = {
    "global_batch": 11,
    "seq_len": 44,
    "batch_ramp_from": 2,
    "batch_ramp_steps": 10,
    "seq_len_ramp_from": 6,
    "seq_len_ramp_steps": 5,
    "eps": 1e-5,  # the first steps have so few tokens that a smaller one magnifies rounding
    "z_loss": 0.02,
    "lr_factor": ["*mlp*=0.5", "*layers.0.mlp.up*=3", "lm_head.weight=0"],
    "weight_decay_for": ["*norm*=2", "*embed*=0"],
}


def last_match(rules, name, value):
    for pattern, _, number in (rule.partition("=") for rule in rules):
        value = float(number) if fnmatch(name, pattern) else value
    return value


@pytest.fixture(scope="module")
def steered(job):
    """What PyTorch makes of the job with STEERED."""
    model, tokens = reference.load(job["model"]), np.load(job["data"]).astype(np.int64)
    groups = [
        {
            "params": [value],
            "factor": last_match(STEERED["lr_factor"], name, 1),
            "weight_decay": last_match(STEERED["weight_decay_for"], name, 0.1 * (value.dim() > 1)),
        }
        for name, value in model.named_parameters()
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-5)
    result, samples, seen = reference.Trajectory(model, {}), 0, 0
    for step in range(1, 13):
        batch = ramp(step, 2, 11, 10)
        length = 44 if step > 5 else max(6, ramp(step, 6, 44, 5) // 8 * 8)
        rows = [tokens[44 * i :][: length + 1] for i in range(samples, samples + batch)]
        rows = torch.tensor(np.stack(rows))
        logits = model(rows[:, :-1]).logits.flatten(0, 1)
        loss = torch.nn.functional.cross_entropy(logits, rows[:, 1:].flatten())
        optimizer.zero_grad()
        (loss + 0.02 * logits.logsumexp(1).square().mean()).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        for group in optimizer.param_groups:
            group["lr"] = reference.rate(step, **job) * group["factor"]
        optimizer.step()
        samples, seen = samples + batch, seen + batch * length
        line = {"loss": loss.item(), "grad_norm": norm.item(), "samples": samples, "tokens": seen}
        result.lines.append(line)
    return result


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param({"micro_batch": 3}, marks=pytest.mark.sanitize),
        {"nproc": 6, "tensor_parallel": 2, "micro_batch": 1, "recompute": "full", "offload": "all"},
        {"nproc": 6, "pipeline_parallel": 3, "micro_batch": 1},
        pytest.param(
            {"device": "sim", "nproc": 2, "tensor_parallel": 2, "micro_batch": 4},
            marks=pytest.mark.simulator,
        ),
    ],
    ids=["one rank", "mesh", "pipeline", "simulator"],
)
def test_ramps_z_loss_and_rules_mean_what_they_do_in_pytorch(new_run, steered, layout):
    run = new_run(**STEERED, **layout).train()
    assert_follows(run, steered)
    for key in ("samples", "tokens"):
        assert run.column(key) == steered.column(key)
    for name, wanted in reference.weights_of(steered.model).items():
        np.testing.assert_allclose(run.weights()[name], wanted, atol=5e-4, err_msg=name)
    found = report("inspect", run.folder, step=3)
    assert [(s["row"], len(s["inputs"])) for s in found["samples"]] == [(4, 16), (5, 16), (6, 16)]


@pytest.mark.simulator
def test_fused_attention_is_planned_again_for_each_length(new_run):
    flags = {"precision": "bf16", "steps": 3, "seq_len_ramp_from": 8, "seq_len_ramp_steps": 2}
    fused = new_run(device="sim", attention="cudnn", split="9,1", eval_batches=1, **flags)
    fused.train(env={"TESSERA_SIM_CUDNN": "on"})
    assert_follows_in_bf16(fused, new_run(split="9,1", **flags).train())


def test_a_budget_of_tokens_allows_for_the_ramps(new_run, steered):
    wanted = steered.column("tokens")[6]
    assert len(new_run(steps=None, tokens=wanted, **STEERED).train().metrics()) == 7
    assert len(new_run(steps=None, tokens=wanted + 1, **STEERED).train().metrics()) == 8


@pytest.mark.parametrize(("batch", "steps"), [(10, 7), (1, 25)])
def test_a_budget_counts_the_steps_done_at_the_batch_that_they_had(new_run, batch, steps):
    run = new_run(steps=None, tokens=45 * 24).train(stop_after=5)
    run.train(global_batch=batch, accept_changes=True, stop_after=1).train(global_batch=batch)
    assert (run.column("step")[-1], run.column("tokens")[-1]) == (steps, 45 * 24)


def test_a_schedule_that_does_not_decay_drops_the_decay_steps(new_run):
    run = (
        new_run(decay_steps=5)
        .train(stop_after=3)
        .train(schedule="constant", decay_steps=None, accept_changes=True)
    )
    assert run.column("lr")[-1] == PEAK


@pytest.fixture
def spiky(job, tmp_path):
    """Steps 3 and 14, and all from 17 on, have one token over and over."""
    tokens = np.load(job["data"])
    tokens[2 * 120 : 3 * 120] = tokens[13 * 120 : 14 * 120] = tokens[16 * 120 :] = 7
    np.save(tmp_path / "spiky.npy", tokens)
    return tmp_path / "spiky.npy"


@pytest.mark.parametrize("device", ["cpu", pytest.param("sim", marks=pytest.mark.simulator)])
def test_spikes_are_skipped_and_counted_until_they_are_usual(new_run, spiky, device):
    flags = {"steps": 36, "lr": 1e-5, "min_lr": 0, "max_skipped_steps": 1, "device": device}
    run = new_run(data=spiky, skip_spikes=2, save_every=1, keep=0, **flags).train()
    typical, wanted = 0, []
    for count, norm in enumerate(run.column("grad_norm"), 1):
        wanted.append(count > 10 and norm > 2 * typical)
        typical += ((2 * typical if wanted[-1] else norm) - typical) * max(1 / count, 0.05)
    assert run.column("skipped") == wanted
    assert [wanted[step - 1] for step in (3, 13, 14, 15, 17, 36)] == [0, 0, 1, 0, 1, 0]
    assert run.metrics()[-1]["spikes"] == sum(wanted)
    assert (
        run.weights(14)["lm_head.weight"].tobytes() == run.weights(13)["lm_head.weight"].tobytes()
    )


def test_a_run_with_everything_on_resumes_bit_for_bit(job, new_run, spiky):
    flags = STEERED | {"data": [job["data"], spiky], "data_weights": "1,9", "split": "90,2,1"}
    flags |= {
        "steps": None,
        "tokens": "9k",
        "lr": 1e-5,
        "min_lr": 0,
        "warmup_steps": None,
        "warmup_fraction": 0.1,
    }
    flags |= {"schedule": "wsd", "skip_spikes": 1.5, "precision": "bf16"}
    flags |= {"eval_every": 3, "keep_best": True, "target_loss": 0.1, "nproc": 2}
    unbroken, run = new_run(**flags).train(), new_run(**flags)
    for steps in (2, 4, 7, 0):
        run.train(stop_after=steps)
    assert_identical(run, unbroken)
    assert run.metrics()[-1]["spikes"] > 0
    for key in ("eval_loss", "test_loss", "spikes", "samples"):
        assert [m.get(key) for m in run.metrics()] == [m.get(key) for m in unbroken.metrics()]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"schedule": "exponential", "min_lr": 0}, "--min-lr"),
        ({"schedule": "constant", "decay_steps": 3}, "no effect"),
        ({"warmup_fraction": 0.1}, "keep one"),
        ({"batch_ramp_from": 2}, "needs --batch-ramp-steps"),
        ({"seq_len_ramp_from": 25, "seq_len_ramp_steps": 3}, "from 1 to 24"),
        ({"lr_factor": "mlp=2"}, "matches no tensor"),
        ({"weight_decay_for": "*mlp*"}, "a pattern and a number"),
        ({"skip_spikes": 0.5}, "above 1"),
    ],
    ids=str,
)
def test_steering_that_makes_no_sense_is_refused(new_run, flags, words):
    assert words in new_run().refusal(**flags)


def test_a_ramp_that_is_left_out_on_resuming_is_named_and_can_be_dropped(new_run):
    run = new_run(steps=4).train(batch_ramp_from=2, batch_ramp_steps=8, stop_after=2)
    assert "--batch-ramp-steps was 8 and is now 0" in run.refusal()
    assert np.diff(run.train(accept_changes=True).column("samples")).tolist() == [2, 5, 5]
