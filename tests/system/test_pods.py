"""One process a pod or a task starts that host's ranks, and ranks of other jobs stay out."""

import os
import re
import sys

import pytest
import yaml
from hosts import ADDRESSES, two_hosts
from product import (
    BUILD,
    ROOT,
    Run,
    assert_identical,
    command,
    errors,
    execute,
    free_port,
    wait_for,
    warnings,
)
from simulated import planted

# A pod's own /etc/hosts is all that it looks names up in.
IN_POD = (
    'mount --bind "$1" /etc/hosts && mount --bind "$2" /etc/nsswitch.conf && shift 2 && exec "$@"'
)


@pytest.fixture(scope="module")
def two_by_two(job, tmp_path_factory):
    return Run(tmp_path_factory.mktemp("two_by_two"), **job).train(nproc=4, shard=2)


def ranks_of(log):
    return int(re.search(r"layout: (\d+) rank", log)[1])


def pod_environment(container, index):
    fields = {"metadata.annotations['batch.kubernetes.io/job-completion-index']": index}
    return {
        entry["name"]: entry.get("value") or fields[entry["valueFrom"]["fieldRef"]["fieldPath"]]
        for entry in container["env"]
    }


def test_the_manifests_pods_wait_for_each_other_and_carry_on_after_an_eviction(
    new_run, group, tmp_path
):
    service, job = yaml.safe_load_all((ROOT / "docs/examples/kubernetes.yaml").read_text())
    pod = job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert pod["subdomain"] == service["metadata"]["name"]
    run = new_run(steps=10**6)
    settings = {key.replace("_", "-"): str(value) for key, value in run.options.items()}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(settings))
    names, sources = tmp_path / "hosts", tmp_path / "nsswitch.conf"
    names.touch()
    sources.write_text("hosts: files\n")
    inside = ["unshare", "--mount", "sh", "-c", IN_POD, "sh", names, sources, "env", "-C", tmp_path]

    def start_pods(hosts, *more):
        for index in range(job["spec"]["completions"]):
            env = pod_environment(container, index) | {"PATH": f"{BUILD}:{os.environ['PATH']}"}
            group.start([*hosts[index], *inside, *container["command"], *more], env)

    with two_hosts() as hosts:
        start_pods(hosts)
        wait_for(lambda: "waiting for ranks 1-3 of 4" in group.log(0))
        wait_for(lambda: re.search(r"rank 2 on \S+ is waiting for rank 0", group.log(1)))
        names.write_text(f"{ADDRESSES[0]} {job['metadata']['name']}-0.{pod['subdomain']}\n")
        wait_for(run.metrics)
        group[1].terminate()
        assert group.statuses() == [75, 75], group.log()
        start_pods(hosts, "--stop-after", "2")
        assert group.statuses() == [75, 75, 0, 0], group.log()
    assert "4 ranks as 2 replicate x 2 shard" in group.log(0)
    unbroken = new_run(steps=10**6).train(nproc=4, shard=2, stop_after=run.steps()[-1])
    assert_identical(run, unbroken)


def host_variables(launcher, host, port):
    master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    pets = {f"PET_{key}": value for key, value in master.items()}
    pets |= {"PET_NNODES": 2, "PET_NODE_RANK": host}
    steps = {"SLURM_PROCID": host, "SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NUM_NODES": 2}
    mpi = {"RANK": host, "SIZE": 2, "LOCAL_RANK": 0, "LOCAL_SIZE": 1}
    return {
        "TrainJob": pets | {"PET_NPROC_PER_NODE": 2},
        "PyTorchJob": pets | master | {"PET_NPROC_PER_NODE": 2, "RANK": host, "WORLD_SIZE": 4},
        "the flag wins": pets | {"PET_NPROC_PER_NODE": "auto", "PET_NNODES": "2:2"},
        "bare": master | {"RANK": host, "WORLD_SIZE": 2},
        "srun": master | steps | {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_LOCALID": 0},
        "mpirun": master | {f"OMPI_COMM_WORLD_{key}": value for key, value in mpi.items()},
    }[launcher]


@pytest.mark.parametrize(
    "launcher", ["TrainJob", "PyTorchJob", "the flag wins", "bare", "srun", "mpirun"]
)
def test_two_hosts_of_two_ranks_train_as_one_job(new_run, two_by_two, group, launcher):
    run, port = new_run(nproc=None if launcher.endswith("Job") else 2), free_port()
    for host in range(2):
        group.start(run.command(), host_variables(launcher, host, port))
    assert group.statuses() == [0, 0], group.log()
    assert_identical(run, two_by_two)


def test_torchrun_in_a_pod_starts_the_ranks_once(new_run):
    env = {"PET_NNODES": 1, "PET_NODE_RANK": 0, "PET_NPROC_PER_NODE": 2}
    env |= {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": free_port()}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python"]
    with two_hosts() as hosts:
        assert ranks_of(execute(hosts[0] + torchrun + new_run().command(), env=env).stderr) == 2


@pytest.mark.parametrize(("value", "ranks"), [("auto", 1), ("cpu", 2), (3, 3)])
def test_a_pod_on_the_cpu_counts_its_ranks(new_run, value, ranks):
    cores = sorted(os.sched_getaffinity(0))[:2]
    words = ["taskset", "-c", ",".join(map(str, cores)), *new_run(steps=1).command()]
    log = execute(words, env={"PET_NNODES": 1, "PET_NPROC_PER_NODE": value}).stderr
    assert ranks_of(log) == (len(cores) if value == "cpu" else ranks)


@pytest.mark.simulator
@pytest.mark.parametrize("value", ["auto", "gpu"])
def test_a_pod_starts_a_rank_for_each_gpu(new_run, value):
    env = planted(devices=2) | {"PET_NNODES": 1, "PET_NPROC_PER_NODE": value}
    log = new_run(device="sim", steps=1).train(env=env).log
    assert ranks_of(log) == 2
    assert "idle" not in log


@pytest.mark.simulator
def test_idle_gpus_draw_a_warning_or_if_asked_for_a_note(new_run):
    log = new_run(device="sim", steps=1).train(env=planted(devices=5)).log
    assert re.search(r"^warning: 4 of a host's GPUs are left idle.*--nproc 5", log, re.MULTILINE)
    log = new_run(device="sim", steps=1, nproc=2).train(env=planted(devices=5)).log
    assert re.search(r"^3 of a host's GPUs are left idle", log, re.MULTILINE)


SEVERAL = {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}
TASKS = {"SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 4, "SLURM_STEP_NODELIST": "localhost"}


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"PET_NNODES": "1:4"}, "elastic"),
        ({"PET_NNODES": "two"}, "PET_NNODES is 'two'"),
        ({"PET_NNODES": 2}, "PET_NODE_RANK is not set"),
        ({"PET_NNODES": 2, "PET_RDZV_ENDPOINT": "localhost:1"}, "under torchrun"),
        ({"PET_NNODES": 2, "PET_NODE_RANK": 1}, "PET_MASTER_ADDR is not set"),
        ({"PET_NNODES": 2, "PET_NODE_RANK": 2}, "PET_NODE_RANK is '2'"),
        ({"PET_NODE_RANK": 1}, "without PET_NNODES"),
        ({"PET_NPROC_PER_NODE": "xpu"}, "PET_NPROC_PER_NODE is 'xpu'"),
        ({"PET_NPROC_PER_NODE": "gpu"}, "no GPU"),
    ],
)
def test_a_pod_that_cannot_join_does_not_train_alone(new_run, env, words):
    assert words in new_run().refusal(env=env)


@pytest.mark.parametrize(
    "env", [SEVERAL | {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 2}, TASKS | {"SLURM_STEP_NUM_NODES": 2}]
)
def test_nproc_is_refused_where_a_host_has_several_processes(new_run, env):
    assert "one process a host" in new_run(nproc=2).refusal(env=env)


def test_ranks_of_other_jobs_are_turned_away_and_the_job_trains(job, new_run, group):
    run = new_run()
    shared = SEVERAL | {"MASTER_PORT": free_port()}
    second = shared | {"RANK": 1}
    group.start(run.command(), shared)
    scoring = command("eval", model=job["model"], data=job["data"], device="cpu")
    for words, env, difference in [
        (new_run().command(), {}, "--out"),
        (scoring, {}, "command"),
        (run.command(), {"TORCHELASTIC_RUN_ID": "other"}, "job id"),
    ]:
        (message,) = errors(execute(words, 2, second | env).stderr)
        assert f"another job, with another {difference};" in message
    group.start(run.command(), second)
    assert group.statuses() == [0, 0], group.log()
    assert len(warnings(group.log(0))) == 3
    assert_identical(run, new_run().train(nproc=2))


def test_a_job_elsewhere_with_the_same_relative_folder_is_turned_away(new_run, group, tmp_path):
    run, shared = new_run(), SEVERAL | {"MASTER_PORT": free_port()}
    (tmp_path / "elsewhere").mkdir()
    own = ["env", "-C", tmp_path, *run.command(out=run.folder.name)]
    other = ["env", "-C", tmp_path / "elsewhere", *run.command(out=run.folder.name, seed=7)]
    group.start(own, shared)
    assert "another job" in execute(other, 2, shared | {"RANK": 1}).stderr
    group.start(own, shared | {"RANK": 1})
    assert group.statuses() == [0, 0], group.log()


@pytest.mark.parametrize("prefix", ["", "OMPI_COMM_WORLD_"])
def test_ranks_that_a_lone_pod_starts_itself_are_one_job(new_run, group, prefix):
    run = new_run(steps=2)
    shared = {"PET_NNODES": 1, "PET_NODE_RANK": 0, "PET_NPROC_PER_NODE": "auto"}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    for rank in range(2):
        group.start(run.command(), shared | {f"{prefix}RANK": rank, f"{prefix or 'WORLD_'}SIZE": 2})
    assert group.statuses() == [0, 0], group.log()
    assert ranks_of(group.log(0)) == 2


def test_ranks_of_one_job_may_have_different_working_directories(new_run, group, tmp_path):
    run = new_run(stop_after=3)
    (tmp_path / "elsewhere").mkdir()
    places = [(tmp_path, run.folder.name), (tmp_path / "elsewhere", f"../{run.folder.name}/")]
    for _ in range(2):
        shared = SEVERAL | {"MASTER_PORT": free_port()}
        for rank, (folder, out) in enumerate(places):
            group.start(["env", "-C", folder, *run.command(out=out)], shared | {"RANK": rank})
        assert set(group.statuses()) == {0}, group.log()
    assert run.steps() == [3, 6]


def test_a_rank_that_dies_in_the_meeting_may_come_again(new_run, group):
    run = new_run()
    shared = SEVERAL | {"WORLD_SIZE": 3, "MASTER_PORT": free_port()}
    for rank in range(2):
        group.start(run.command(), shared | {"RANK": rank})
    wait_for(lambda: "not yet joined" in group.log(1))
    group[1].kill()
    group[1].wait()
    for rank in (2, 1):
        group.start(run.command(), shared | {"RANK": rank})
    assert group.statuses() == [0, -9, 0, 0], group.log()
