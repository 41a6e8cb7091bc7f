"""What a run says of itself: metrics.jsonl, the log, the terminal and `inspect`."""

import fcntl
import os
import pty
import re
import shutil
import struct
import subprocess
import termios
import time
from contextlib import suppress

import numpy as np
import pytest
import reference
import torch
from product import Fault, assert_identical, environment, execute, report, tessera, wait_for
from torch.optim.optimizer import register_optimizer_step_post_hook

PHASES = ("forward", "backward", "communication", "optimizer", "data", "saving")
EVERYTHING = "parameters,gradients,adam"


def phase_seconds(line):
    return [line[f"{phase}_seconds"] for phase in PHASES]


def test_counts_and_rates_follow_from_their_definitions(one_rank, job, expected):
    config, batch, length = expected.model.config, job["global_batch"], job["seq_len"]
    matmul_weights = sum(
        weight.numel()
        for name, weight in expected.model.named_parameters()
        if weight.dim() == 2 and "embed" not in name
    )
    flops = 6 * matmul_weights + 6 * config.num_hidden_layers * length * config.hidden_size
    plan = report("plan", **one_rank.options)
    for step, line in enumerate(one_rank.metrics(), 1):
        assert (line["samples"], line["tokens"]) == (step * batch, step * batch * length)
        assert line["tokens_per_second"] == pytest.approx(batch * length / line["step_seconds"])
        assert line["tflops_per_rank"] == pytest.approx(line["tokens_per_second"] * flops / 1e12)
        assert line["device_bytes"] == plan["device_bytes"]
        assert line["host_peak_bytes"] > 0
        assert line["communication_seconds"] == line["slowest_rank"] == line["lag_seconds"] == 0
        assert not {"mfu", "param_norm", "zero_gradients", "adam_m_norm"} & line.keys()


@pytest.mark.parametrize("device", ["cpu", pytest.param("sim", marks=pytest.mark.simulator)])
def test_the_phases_fit_in_their_step(new_run, job, device):
    run = new_run(device=device, steps=3, seq_len=8, micro_batch=2, eval_data=job["data"])
    for line in run.train(eval_every=1, eval_batches=8).metrics():
        assert sum(phase_seconds(line)) <= line["step_seconds"] * (1 + 1e-5)
        assert min(line[f"{phase}_seconds"] for phase in ("forward", "backward", "optimizer")) > 0
        assert line["data_seconds"] > 0 == line["saving_seconds"]
        assert "mfu" not in line
    assert "MFU" not in run.log


@pytest.mark.parametrize("mesh", [{"shard": 2}, {"tensor_parallel": 2}], ids=str)
def test_several_ranks_report_their_communication_and_the_slowest(new_run, mesh):
    run = new_run(nproc=2, seq_len=4, steps=3, **mesh)
    for line in run.train().metrics():
        assert line["communication_seconds"] > 0 == line["saving_seconds"]
        assert min(phase_seconds(line)) >= 0
        assert line["slowest_rank"] in (0, 1)
        assert line["lag_seconds"] > 0


def test_a_wait_for_the_disk_counts_as_saving_in_the_step_after(new_run, group, tmp_path):
    run, held = new_run(steps=3, save_every=2, save_mode="sync"), 0.3
    fault = Fault(tmp_path / "calls", "step-00000002.partial/shard", "hold")
    group.start(fault.prefix + run.command())
    fault.wait_until_held()
    time.sleep(held)
    fault.release()
    assert group.statuses() == [0]
    first, second, third = run.column("saving_seconds")
    assert first == second == 0
    assert run.column("step_seconds")[2] >= third >= held


@pytest.fixture(scope="module")
def torch_statistics(job):
    lines = []

    def measure(optimizer, *_):
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]

        def flat(part):
            return torch.cat([part(weight).detach().double().flatten() for weight in weights])

        values, first = flat(lambda w: w), flat(lambda w: optimizer.state[w]["exp_avg"])
        second = flat(lambda w: optimizer.state[w]["exp_avg_sq"])
        measures = {
            "param_norm": values.norm(),
            "param_max": values.abs().max(),
            "zero_gradients": (flat(lambda w: w.grad) == 0).sum(),
            "adam_m_norm": first.norm(),
            "adam_m_max": first.abs().max(),
            "adam_v_mean": second.mean(),
            "adam_v_max": second.max(),
        }
        lines.append({key: value.item() for key, value in measures.items()})

    with register_optimizer_step_post_hook(measure):
        reference.train(job | {"steps": 3})
    return lines


@pytest.mark.parametrize(
    "layout",
    [
        {},
        pytest.param({"nproc": 3, "offload": "optimizer"}, marks=pytest.mark.sanitize),
        {"nproc": 4, "tensor_parallel": 4},  # each key head is on two ranks, and norms on all
        {"nproc": 4, "shard": 2},
        pytest.param({"device": "sim", "nproc": 2, "offload": "all"}, marks=pytest.mark.simulator),
    ],
    ids=str,
)
def test_statistics_are_pytorchs_on_any_layout(new_run, torch_statistics, layout):
    run = new_run(steps=3, statistics=EVERYTHING, **layout).train()
    for line, wanted in zip(run.metrics(), torch_statistics, strict=True):
        assert line["zero_gradients"] == wanted["zero_gradients"] > 0
        assert {key: line[key] for key in wanted} == pytest.approx(wanted, rel=1e-4, abs=0)


def test_watching_changes_no_bit(new_run, one_rank, tmp_path):
    run = new_run(statistics=EVERYTHING, profile="2:5", mllog=tmp_path / "mllog", log_every=1)
    assert_identical(run.train(), one_rank)


def test_only_the_statistics_asked_for_are_written(new_run):
    (line,) = new_run(statistics="gradients", stop_after=1).train().metrics()
    assert {"zero_gradients", "param_norm", "adam_m_norm"} & line.keys() == {"zero_gradients"}
    assert "parameters,gradients,adam" in new_run(statistics="weights").refusal()


def test_the_log_averages_each_interval_and_ends_with_a_summary(new_run, job):
    run = new_run(log_every=5, eval_data=job["data"], eval_every=0, eval_batches=1).train()
    losses, last = run.column("loss"), run.metrics()[-1]
    shown = re.findall(r"^step (\d+)/12  loss (\S+)", run.log, re.MULTILINE)
    spans = ((0, 5), (5, 10), (10, 12))
    assert shown == [(str(end), f"{np.mean(losses[start:end]):.4f}") for start, end in spans]
    assert "\r" not in run.log
    summary = run.log.partition("summary: 12 steps and 1.4k tokens")[2]
    assert f"loss from {losses[0]:.4f} to {losses[-1]:.4f}" in summary
    assert f"eval: loss {last['eval_loss']:.4f}" in summary
    assert all(phase in summary for phase in PHASES)


@pytest.mark.parametrize("columns", [40, 120])
def test_a_terminal_gets_a_bar_that_fits_it(new_run, columns):
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    env, text = environment({"TERM": "xterm"}), b""
    with subprocess.Popen(new_run().command(), stderr=terminal, env=env) as process:
        os.close(terminal)
        with suppress(OSError):  # how a terminal says that its other end has closed
            while more := os.read(screen, 4096):
                text += more
    os.close(screen)
    assert process.returncode == 0
    bars = re.findall(r"(step \d+/12 \[#*\.*\] loss [^\r\n]*)\r\x1b\[K", text.decode())
    assert bars
    assert max(map(len, bars)) < columns
    assert re.search(r"step 12/12 .*\r\n", text.decode())


@pytest.mark.sanitize
def test_lines_that_the_disk_refused_are_written_later(new_run, one_rank, tmp_path):
    def train(*plan):
        run, fault = new_run(), Fault(tmp_path / "calls", "metrics.jsonl", *plan)
        run.log = execute(fault.prefix + run.command()).stderr
        return run, fault.calls()

    writes = [number for number, call in enumerate(train()[1], 1) if call.startswith("write")]
    for first, last in ((writes[2], writes[8]), (writes[-1], writes[-1])):
        run, _ = train("ENOSPC", first, last)
        assert run.log.count("No space left on device; training goes on") == 1
        assert run.history() == one_rank.history()


@pytest.mark.sanitize
def test_inspect_shows_the_time_left_and_the_curve(new_run):
    run = new_run(steps=200, seq_len=4).train(stop_after=128)
    with (run.folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 129, "loss": 1')  # as a reader may find a line that is being written
    shown, pairs = report("inspect", run.folder)["metrics"], np.reshape(run.column("loss"), (-1, 2))
    assert shown["last"] == run.metrics()[-1]
    assert shown["seconds_left"] == pytest.approx(72 * np.mean(run.column("step_seconds")[-50:]))
    np.testing.assert_allclose(shown["curve"], np.c_[np.arange(2, 129, 2), pairs.mean(1)])

    text = tessera("inspect", run.folder).stdout
    assert "stopped at step 128 of 200" in text
    assert "of training left" in text
    rows = re.findall(r"^ *([\d.]+) \|(.*)$", text, re.MULTILINE)
    drawn = {at: float(loss) for loss, row in rows for at, mark in enumerate(row) if mark == "*"}
    half_a_row = np.ptp(pairs.mean(1)) / (len(rows) - 1) / 2 + 1e-4
    np.testing.assert_allclose([drawn[at] for at in range(64)], pairs.mean(1), atol=half_a_row)


def test_inspect_tells_a_running_job_from_a_killed_one(new_run, group, one_rank):
    run = new_run(steps=10**6)
    process = group.start(run.command())
    wait_for(run.metrics)
    assert not report("inspect", run.folder)["died"]
    process.kill()
    process.wait()
    assert "its job is gone" in tessera("inspect", run.folder).stdout
    finished = report("inspect", one_rank.folder)
    assert (finished["died"], finished["metrics"]["seconds_left"]) == (False, None)


@pytest.mark.sanitize
def test_inspect_sums_a_run_up_on_one_screen_and_keeps_the_rest_for_details(new_run, tmp_path):
    far = reference.make_tokens(tmp_path / "far.npy", count=170, seed=1)
    run = new_run(eval_data=far, eval_every=1, save_every=1, keep=0, export=tmp_path / "model")
    text = tessera("inspect", run.train(stop_after=9).folder).stdout
    initial, losses = run.metrics()[0]["initial_eval_loss"], run.column("eval_loss")
    best = int(np.argmin(losses)) + 1
    assert best < 9
    assert len(text.splitlines()) <= 24
    for words in (
        f"step 9: loss {run.column('loss')[-1]:.4f}, epoch {45 / 833:.2f}",
        f"initial_eval_loss {initial:.4f}",
        f"best eval_loss {min(losses):.4f} at step {best}",
        f"\neval_loss {losses[-1]:.4f} at step 9",
        "steps 9, 8, 7, 6, 5, 4 and 3 earlier",
        f"export: {tmp_path}/model, once the run has finished",
        "the same command",
    ):
        assert words in text
    details = tessera("inspect", run.folder, details=True).stdout
    assert details.count("compressed to") == 9
    assert "model.norm.weight" in details
    assert "model.norm.weight" not in text
    assert f"export: {tmp_path}/model\n" in tessera("inspect", run.train().folder).stdout

    (run.checkpoint(12) / "manifest.json").write_text("{")
    assert "step-00000012: DAMAGED" in tessera("inspect", run.folder).stdout
    shutil.rmtree(run.folder / "checkpoints")
    found = report("inspect", run.folder)
    shown = [found[key] for key in ("initial_eval_loss", "best_eval_loss", "best_step")]
    assert shown == [initial, min(losses), best]
    assert "no effect" in tessera("inspect", far, details=True, status=2).stderr
