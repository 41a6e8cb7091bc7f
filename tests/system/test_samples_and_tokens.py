"""A run's length, schedule and batch ramp in samples or tokens, against Megatron-LM's rules."""

import itertools
import math

import pytest
from product import assert_identical, refusal

PEAK, FLOOR = 5e-3, 5e-4
# Of the job's flags, those that count steps are taken away.
UNCOUNTED = {"steps": None, "warmup_steps": None, "global_batch": 10}


def megatron_rate(style, taken, warmup, decay_end, wsd_decay=0):
    """OptimizerParamScheduler's, after so many samples or tokens."""
    if taken <= warmup:
        return PEAK * taken / warmup
    if taken > decay_end:
        return FLOOR
    if style == "inverse-sqrt":
        return max(FLOOR, PEAK * math.sqrt(warmup / taken))
    done = (taken - warmup) / (decay_end - warmup)
    if style == "wsd":
        done = max(taken - (decay_end - wsd_decay), 0) / wsd_decay
    left = (1 + math.cos(math.pi * done)) / 2 if style == "cosine" else 1 - done
    return FLOOR + (PEAK - FLOOR) * left


def megatron_samples(start, increment, full, ramp, total):
    """The samples taken after each step with --rampup-batch-size START INCREMENT RAMP."""
    taken, each_stage = [0], ramp / ((full - start) // increment)
    while taken[-1] < total:
        grown = start + increment * int(taken[-1] / each_stage)
        taken.append(taken[-1] + (full if taken[-1] > ramp else grown))
    return taken[1:]


@pytest.mark.parametrize(
    ("unit", "style", "decay"),
    [
        pytest.param("samples", "cosine", 55, marks=pytest.mark.sanitize),
        ("tokens", "linear", None),
        ("samples", "wsd", 25),
        ("tokens", "inverse-sqrt", None),
    ],
)
def test_the_batch_and_the_rate_are_megatrons_across_a_resume(job, new_run, unit, style, decay):
    size = job["seq_len"] if unit == "tokens" else 1
    lengths = {unit: 90, f"batch_ramp_{unit}": 44, f"warmup_{unit}": 13, f"decay_{unit}": decay}
    flags = {name: length * size for name, length in lengths.items() if length}
    run = new_run(**UNCOUNTED, **flags, schedule=style, batch_ramp_from=2)
    run.train(stop_after=5).train(nproc=2, stop_after=3)
    run.train(**{unit: None, f"warmup_{unit}": None, f"decay_{unit}": None})  # these are inherited

    samples = megatron_samples(2, 1, 10, 44, 90)
    assert run.column("samples") == samples
    end = 13 + decay if style == "cosine" else samples[-1]
    wanted = [megatron_rate(style, taken, 13, end, decay) for taken in samples]
    assert run.column("lr") == pytest.approx(wanted, 1e-6)


def test_whole_batches_of_samples_are_the_run_that_steps_give(job, new_run, one_rank):
    batch = job["global_batch"]
    flags = {"steps": None, "warmup_steps": None, "samples": 12 * batch}
    assert_identical(new_run(**flags, warmup_samples=2 * batch).train(), one_rank)


def test_the_rate_follows_the_samples_when_the_batch_changes_and_after_a_reset(new_run):
    run = new_run(**UNCOUNTED, samples=100, warmup_samples=30, schedule="linear")
    run.train(stop_after=2).train(global_batch=20, accept_changes=True)
    assert run.column("samples") == [10, 20, 40, 60, 80, 100]
    wanted = [megatron_rate("linear", taken, 30, 100) for taken in run.column("samples")]
    assert run.column("lr") == pytest.approx(wanted, 1e-6)

    run.train(global_batch=20, reset="schedule", samples=60)
    wanted += [megatron_rate("linear", taken, 30, 60) for taken in (20, 40, 60)]
    assert run.column("lr") == pytest.approx(wanted, 1e-6)


def test_tokens_allow_for_a_length_ramp(new_run):
    ramps = {"seq_len_ramp_steps": 4, "seq_len_ramp_from": 8, "batch_ramp_tokens": 400}
    run = new_run(**UNCOUNTED, **ramps, tokens=1000, warmup_tokens=300).train()
    tokens, samples = [0, *run.column("tokens")], [0, *run.column("samples")]
    batches = [after - before for before, after in itertools.pairwise(samples)]
    assert batches == [min(10, 2 + 8 * taken // 400) for taken in tokens[:-1]]
    wanted = [megatron_rate("cosine", taken, 300, tokens[-1]) for taken in tokens[1:]]
    assert run.column("lr") == pytest.approx(wanted, 1e-6)


def test_the_step_in_which_the_rate_reaches_zero_is_not_wasted(new_run):
    flags = {"warmup_samples": 0, "decay_samples": 22, "min_lr": 0, "schedule": "linear"}
    rates = new_run(**UNCOUNTED, **flags, samples=40).train().column("lr")
    assert rates == pytest.approx([PEAK * left / 22 for left in (12, 2, 1, 0)], 1e-6)


def test_a_share_takes_the_decays_unit_and_the_saved_configuration_repeats_the_run(
    new_run, tmp_path
):
    flags = {"samples": 60, "warmup_fraction": 0.25, "decay_samples": 30, "batch_ramp_samples": 8}
    run = new_run(**UNCOUNTED, **flags, batch_ramp_from=5).train()
    end = run.column("samples")[-1]
    warmup = round(end / 4)
    wanted = [megatron_rate("cosine", n, warmup, warmup + 30) for n in run.column("samples")]
    assert run.column("lr") == pytest.approx(wanted, 1e-6)

    again = type(run)(tmp_path / "again", config=run.folder / "config.yaml")
    assert_identical(again.train(), run)
    in_steps = {"warmup_steps": 1, "decay_steps": 2, "batch_ramp_steps": 1, "steps": 4}
    other = type(run)(tmp_path / "other", config=run.folder / "config.yaml", **in_steps).train()
    assert other.column("samples") == [5, 15, 25, 35]
    assert other.column("lr") == pytest.approx([PEAK, (PEAK + FLOOR) / 2, FLOOR, FLOOR], 1e-6)


def test_another_unit_on_resuming_is_a_change_like_any_other(new_run):
    run = new_run().train(stop_after=1)
    flags = {"warmup_steps": None, "warmup_samples": 20, "stop_after": 1}
    assert "--warmup-samples was auto and is now 20" in run.refusal(**flags)
    assert run.train(**flags, accept_changes=True).column("lr")[1] == pytest.approx(PEAK / 2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"samples": 9, "tokens": 9}, "--samples and --tokens say the same thing"),
        ({"warmup_samples": 9, "warmup_fraction": 0.1}, "say the same thing"),
        ({"decay_steps": 9, "decay_tokens": 9}, "say the same thing"),
        ({"batch_ramp_steps": 9, "batch_ramp_samples": 9}, "say the same thing"),
        ({"warmup_steps": 9, "decay_samples": 9}, "a schedule counts in one unit"),
        ({"decay_tokens": 9, "schedule": "constant"}, "--decay-tokens has no effect"),
        ({"lr_warmup_samples": 9}, "use --warmup-steps, --warmup-samples"),
    ],
)
def test_flags_that_conflict_are_refused_by_plan_and_train(job, tmp_path, flags, message):
    assert message in refusal("plan", model=job["model"], device="cpu", **flags)
    sizes = {key: job[key] for key in ("model", "data", "seq_len", "device")}
    assert message in refusal("train", out=tmp_path / "run", **sizes, **flags)
