"""Ranks meet under every launcher, and nothing else gets in."""

import os
import random
import re
import signal
import socket
import struct
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import yaml
from hosts import ADDRESSES, two_hosts
from product import (
    BUILD,
    ROOT,
    Fault,
    Run,
    assert_follows,
    assert_identical,
    children,
    errors,
    execute,
    free_port,
    tessera,
    wait_for,
    warnings,
)

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--monitor-interval=0.1"]


@pytest.fixture
def hosts():
    with two_hosts() as prefixes:
        yield prefixes


@pytest.fixture(scope="module")
def two_ranks(job, tmp_path_factory):
    return Run(tmp_path_factory.mktemp("two_ranks"), **job).train(nproc=2)


def rendezvous(mode, nodes=1, node=0):
    return {
        "standalone": ["--standalone"],
        "static": [f"--master-addr={ADDRESSES[0]}", "--master-port=29500", f"--node-rank={node}"],
        "c10d": ["--rdzv-backend=c10d", f"--rdzv-endpoint={ADDRESSES[0]}:29400", "--rdzv-id=job"],
    }[mode] + [f"--nnodes={nodes}", f"--local-addr={ADDRESSES[node]}"]


def dying_once(run, folder, rank):
    """The run's command, of which one rank is killed in the first attempt, as it saves step 8."""
    fault = Fault(folder / "calls", "step-00000008.partial/shard", "kill")
    prefix = " ".join(map(str, fault.prefix))
    script = f'[ $RANK = {rank} ] && mkdir {folder}/once 2>&- && exec {prefix} "$@"; exec "$@"'
    return ["sh", "-c", script, "sh", *run.command()]


@pytest.mark.parametrize("mode", ["standalone", "static", "c10d"])
def test_torchrun_starts_and_restarts_a_job(new_run, two_ranks, hosts, tmp_path, mode):
    run = new_run(save_every=4)
    agent = [*TORCHRUN, *rendezvous(mode), "--nproc-per-node=2", "--max-restarts=1"]
    log = execute(hosts[0] + agent + dying_once(run, tmp_path, 1)).stderr
    assert re.search(r"resumed from \S+ at step 4,", log)
    assert_identical(run, two_ranks)


@pytest.mark.parametrize(("mode", "victim"), [("static", 3), ("c10d", 0)])
def test_two_hosts_train_together_and_survive_a_killed_worker(
    new_run, one_rank, hosts, group, tmp_path, mode, victim
):
    run = new_run(save_every=4, timeout=60)
    for node, host in enumerate(hosts):
        agent = [*TORCHRUN, *rendezvous(mode, 2, node), "--nproc-per-node=2", "--max-restarts=3"]
        group.start(host + agent + dying_once(run, tmp_path, victim))
    assert group.statuses() == [0, 0], group.log()
    assert re.search(r"resumed from \S+ at step 4,", group.log())
    assert "2 replicate x 2 shard" in group.log()
    assert_follows(run, one_rank)
    assert_identical(run, new_run().train(nproc=4, shard=2))


def test_torchrun_shows_the_cause_of_a_failure(new_run, hosts):
    agent = [*TORCHRUN, *rendezvous("standalone"), "--nproc-per-node=2"]
    log = execute(hosts[0] + agent + new_run(shard=3).command(), 1).stderr
    assert "--shard 3 must divide" in log.partition("Root Cause")[2]


def slurm(rank, ranks, nodes):
    return {
        "SLURM_JOB_ID": 77,
        "SLURM_STEP_ID": 0,
        "SLURM_PROCID": rank,
        "SLURM_LOCALID": 0,
        "SLURM_STEP_NUM_TASKS": ranks,
        "SLURM_STEP_NODELIST": nodes,
    }


def test_srun_finds_the_first_host_of_its_list(new_run, one_rank, hosts, group):
    run = new_run()
    for rank, host in enumerate(hosts):
        group.start(host + run.command(), slurm(rank, 2, "10.99.0.[1-2,7],other"))
    assert group.statuses() == [0, 0], group.log()
    assert_follows(run, one_rank)


def test_a_batch_script_without_srun_is_one_rank(new_run, one_rank):
    assert_identical(new_run().train(env={"SLURM_PROCID": 0, "SLURM_NTASKS": 8}), one_rank)


def test_mpirun_needs_no_address_on_one_host(new_run, two_ranks, hosts, group):
    run = new_run()
    for rank in range(2):
        own = {"RANK": rank, "LOCAL_RANK": rank, "SIZE": 2, "LOCAL_SIZE": 2}
        env = {f"OMPI_COMM_WORLD_{key}": value for key, value in own.items()}
        group.start(hosts[0] + run.command(), env | {"PMIX_NAMESPACE": "job@1"})
    assert group.statuses() == [0, 0], group.log()
    assert_identical(run, two_ranks)


SRUN = """#!/bin/bash
export SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=localhost
SLURM_PROCID=1 SLURM_LOCALID=1 "$@" &
SLURM_PROCID=0 SLURM_LOCALID=0 "$@"
first=$?
wait $!
exit $((first > $? ? first : $?))
"""


def test_the_manuals_sbatch_script_requeues_until_done(new_run, hosts, group, tmp_path):
    script = (ROOT / "docs/examples/train.sbatch").read_text()
    assert f"```sh\n{script}```" in (ROOT / "docs/launch.md").read_text()
    requests = tmp_path / "requests"
    programs = {"job": script, "srun": SRUN, "scontrol": f"#!/bin/sh\necho $* >> {requests}"}
    for name, text in programs.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    run = new_run(steps=10**6)
    settings = {key.replace("_", "-"): str(value) for key, value in run.options.items()}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(settings))
    env = {"PATH": f"{tmp_path}:{BUILD}:{os.environ['PATH']}", "SLURM_JOB_ID": 77}
    words = [*hosts[0], "env", "-C", tmp_path, "./job"]

    job = group.start(words, env)
    wait_for(run.metrics)
    for task in children(children(job.pid)[0]):
        os.kill(task, signal.SIGUSR1)
    assert group.statuses() == [75]
    saved = run.steps()[-1]
    group.start(words, env)
    wait_for(lambda: len(run.metrics()) > saved)
    (run.folder / "stop").touch()
    assert group.statuses() == [75, 0]
    assert f"at step {saved}," in group.log(1)
    assert requests.read_text() == "requeue 77\n"
    group.start(words, env | {"SLURM_JOB_END_TIME": int(time.time()) + 5})
    assert group.statuses() == [75, 0, 75]
    assert requests.read_text() == "requeue 77\n" * 2


def test_torchrun_passes_slurms_warning_on_if_it_is_told_to(new_run, hosts, group):
    run = new_run(steps=10**6)
    agent = [*TORCHRUN, *rendezvous("standalone"), "--nproc-per-node=2"]
    agent += ["--signals-to-handle", "SIGTERM,SIGINT,SIGHUP,SIGUSR1"]
    group.start(hosts[0] + agent + run.command(), {"SLURM_JOB_ID": 77})
    wait_for(run.metrics)
    group[0].send_signal(signal.SIGUSR1)
    group.statuses()
    assert (run.status()["reason"], run.steps()) == ("SIGUSR1", [len(run.metrics())])
    assert not warnings(group.log())


@pytest.mark.parametrize(
    ("script", "remedy"),
    [
        ('"$@"; true', "start it with srun"),
        ('exec "$@"', None),
        ('SLURM_STEP_ID=0 "$@"; true', None),
        ('TORCHELASTIC_RUN_ID=a "$@"', "--signals-to-handle"),
        ('OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1 "$@"', "with SIGUSR1"),
    ],
)
def test_a_launch_that_loses_signals_draws_a_warning(new_run, script, remedy):
    batch = ["bash", "-c", f"export SLURM_JOB_ID=77 SLURM_TASK_PID=$$; {script}", "bash"]
    said = warnings(execute(batch + new_run(steps=1, warmup_steps=0, nproc=2).command()).stderr)
    assert [remedy in line for line in said] == ([True] if remedy else [])


def test_a_timeout_lists_the_missing_ranks(new_run, group):
    run = new_run(timeout=3)
    shared = {"WORLD_SIZE": 6, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    for rank in (1, 4, 0):
        group.start(run.command(), shared | {"RANK": rank})
    assert group.statuses() == [1, 1, 1]
    assert all("missing: 2-3, 5." in group.log(i) for i in range(3))
    assert not run.folder.exists()


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"RANK": 0}, "RANK and WORLD_SIZE go together"),
        ({"RANK": 2, "WORLD_SIZE": 2}, "RANK is '2'"),
        ({"RANK": 0, "WORLD_SIZE": "two"}, "WORLD_SIZE is 'two'"),
        ({"RANK": 0, "WORLD_SIZE": 2}, "MASTER_PORT is not set"),
        ({"RANK": 0, "WORLD_SIZE": 2, "MASTER_PORT": 1}, "MASTER_ADDR is not set"),
        (slurm(0, 2, "node[1-"), "cannot read the host list"),
    ],
)
def test_a_broken_environment_is_refused(new_run, env, words):
    assert words in new_run().refusal(env=env)


def test_ranks_with_different_flags_are_refused(new_run, group):
    run = new_run()
    shared = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    for rank in range(2):
        group.start(run.command(seed=rank), shared | {"RANK": rank})
    assert group.statuses() == [2, 2]
    assert "differ from rank 0's" in errors(group.log())[0]


def test_nproc_uses_loopback_alone(new_run, hosts, group):
    run = new_run(nproc=3, steps=10**6)
    job = group.start(hosts[0] + run.command())
    wait_for(run.metrics)
    tables = [Path(f"/proc/{job.pid}/net/{name}") for name in ("tcp", "tcp6")]
    lines = [line for table in tables if table.exists() for line in table.open().readlines()[1:]]
    assert {line.split()[1].split(":")[0] for line in lines} == {"0100007F"}


@pytest.mark.parametrize("binding", [{"OMP_PROC_BIND": "true"}, {"OMP_PLACES": "threads"}], ids=str)
def test_binding_openmp_costs_no_cores(new_run, binding):
    free, bound = (new_run(threads="auto", steps=1).train(env=env).log for env in ({}, binding))
    assert re.search(r"\d+ threads?\)", bound)[0] == re.search(r"\d+ threads?\)", free)[0]


def test_64_ranks_meet_and_take_a_step(job, new_run):
    """At their usual priority so many would make the tests beside them miss their timeouts."""
    size = {"model": "tiny", "seq_len": 8, "global_batch": 64, "steps": 1, "warmup_steps": 0}
    run = new_run(**size)
    execute(["nice", *run.command(nproc=64)])
    assert_follows(run, new_run(**size).train())


def stray_messages(seeds):
    greeting = tessera("--version").stdout.split(",")[0].encode()
    for seed in seeds:
        choice = random.Random(seed)
        rank, size = (choice.choice([-(2**31), -1, 0, 1, 2, 3, 2**31 - 1]) for _ in range(2))
        token = choice.randrange(2)
        if (token, rank, size) == (0, 1, 2):  # that would be the job's own rank
            rank = 0
        hello = struct.pack("<32sQii", greeting, token, rank, size) + choice.randbytes(400)
        noise = choice.randbytes(choice.randrange(3000))
        yield choice.choice(
            [hello, hello[: choice.randrange(60)], noise, b"GET / HTTP/1.1\r\n\r\n"]
        )


@pytest.mark.sanitize
def test_stray_connections_do_not_disturb_the_meeting(new_run, two_ranks, group, sample):
    run, port = new_run(), free_port()
    shared = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    shared["ASAN_OPTIONS"] = "max_allocation_size_mb=512:hard_rss_limit_mb=2048"
    group.start(run.command(), shared | {"RANK": 0})

    def connect():
        with suppress(ConnectionRefusedError):
            return socket.create_connection(("127.0.0.1", port))

    with ExitStack() as left_open:
        for number, message in enumerate(stray_messages(sample(range(3000), 300))):
            stray = wait_for(connect)
            with suppress(ConnectionError):
                stray.sendall(message)
            left_open.enter_context(stray) if number % 4 == 0 else stray.close()
        group.start(run.command(), shared | {"RANK": 1})
        assert group.statuses() == [0, 0], group.log()
    assert_identical(run, two_ranks)
