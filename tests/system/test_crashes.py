"""Whatever goes wrong and whenever, the same command ends where an unbroken run does."""

import random
import re
import shutil
import time

import pytest
from product import Fault, Run, assert_identical, processes, tessera, wait_for

RANKS = 2


def launch(run, folder, timeout=None, **how):
    with processes(folder) as group:
        group.start_ranks(run.command(timeout=timeout), RANKS, **how)
        return group.statuses(), group.log()


def resumed_step(log):
    assert "weights: loaded" not in log, log
    found = re.search(r"weights: resumed from .* at step (\d+)", log)
    return found and int(found[1])


@pytest.mark.parametrize("mode", ["async", "sync"])
@pytest.mark.parametrize("action", ["kill", "ENOSPC", "EIO", "short"])
def test_a_fault_in_any_system_call_loses_nothing(job, tmp_path, sample, mode, action):
    """The launch under test loads step 1, saves steps 2 and 3, and deletes 1 and 2."""
    one_layer = {"model": tmp_path / "config.json", "steps": 3, "save_every": 1, "keep": 1}
    config = (job["model"] / "config.json").read_text()
    one_layer["model"].write_text(config.replace('layers": 3', 'layers": 1'))
    start, unbroken, run = (
        Run(tmp_path / name, **job | one_layer, save_mode=mode) for name in ("a", "b", "victim")
    )
    start.train(nproc=RANKS, stop_after=1)
    unbroken.train(nproc=RANKS)

    def attempt(rank, *plan):
        shutil.rmtree(run.folder, ignore_errors=True)
        shutil.copytree(start.folder, run.folder)
        fault = Fault(tmp_path / "calls", run.folder, *plan)
        # Call 1 comes before the ranks meet, when a dead rank looks like one that starts late.
        timeout = 2 if plan == ("kill", 1) else None
        return fault, *launch(run, tmp_path, timeout, only=rank, fault=fault)

    cases = [
        (rank, number)
        for rank in range(RANKS)
        for number, call in enumerate(attempt(rank)[0].calls(), 1)
        if action != "short" or call.startswith("write")
    ]
    assert len(cases) > 100
    unmet = [(int(mode == "sync"), 1)] if action == "kill" else []
    for rank, number in unmet + sample(cases, 10):
        fault, statuses, log = attempt(rank, action, number)
        where = f"rank {rank}, call {number} {fault.calls()[number - 1 : number]}:\n{log}"
        assert set(statuses) <= ({0} if action == "short" else {0, 1, 2, 137}), where
        assert "weights: fresh" not in log, where
        announced = max(map(int, ["1", *re.findall(r"saved \S+step-(\d+)", log)]))
        assert run.steps(), where
        assert run.steps()[-1] >= announced, where
        tessera("inspect", run.folder, verify=True)
        newest = run.steps()[-1]
        assert resumed_step(run.train(nproc=RANKS).log) == newest, where
        assert run.history() == unbroken.history(), where
        assert_identical(run, unbroken)
        assert run.status()["state"] == "finished", where


def test_kills_at_random_moments_lose_nothing(new_run, tmp_path, sample):
    kills = sample(range(200), 15)
    endless = {"steps": 10**6, "save_every": 2, "keep": 1, "shuffle": "on", "precision": "bf16"}
    run, committed = new_run(**endless), 0
    for seed in kills:
        choice = random.Random(seed)
        with processes(tmp_path) as group:
            group.start_ranks(run.command(), RANKS)
            if choice.random() < 0.8:  # the others strike during start-up
                wait_for(lambda group=group: "step " in group.log(0).partition("memory:")[2])
            if seed == kills[len(kills) // 2]:  # on a busy machine none may have got so far
                wait_for(run.steps)
            time.sleep(choice.uniform(0, 0.15))
            victims = choice.choice([[0], [1], [0, 1]]) if "layout:" in group.log(0) else [0, 1]
            for rank in victims:
                group[rank].kill()
            assert set(group.statuses()) <= {1, -9}
            if committed and "weights:" in group.log():
                assert resumed_step(group.log()) == committed
        assert max([0, *run.steps()]) >= committed
        committed = max([0, *run.steps()])
    assert committed > 0
    run.train(nproc=RANKS, stop_after=2)
    unbroken = new_run(**endless).train(nproc=RANKS, stop_after=committed + 2, save_every=0)
    assert_identical(run, unbroken)
