"""Memory and threads follow the limits of every control group that a rank is in.

Each rank is shown a made-up /proc and /sys/fs/cgroup, in a mount namespace of its own."""

import os
import re

import pytest
from product import execute, free_port

GIB = 2**30
V1_UNLIMITED = 9223372036854771712
MOUNT = 'mount --bind "$1" /sys/fs/cgroup && mount --bind "$2" /proc && shift 2 && exec "$@"'
TOO_LARGE = {"model": "llama3-8b", "data": "synthetic"}


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    return folder


def inside(folder, groups, mounts, files, rank=0, machine="a"):
    """A prefix for a command. `mounts` are (root, point, v1 controllers or None), and `files` lie
    under /sys/fs/cgroup. The machine has 16 GiB available."""
    lines = [
        f"3{i} 1 0:3{i} {root} /sys/fs/cgroup{point} rw shared:1 - "
        + (f"cgroup cgroup rw,{controllers}" if controllers else "cgroup2 cgroup2 rw")
        for i, (root, point, controllers) in enumerate(mounts)
    ]
    proc = {
        "self/cgroup": groups,
        "self/mountinfo": "\n".join(lines),
        "meminfo": f"MemAvailable: {16 * 2**20} kB",
        "sys/kernel/random/boot_id": machine,
    }
    places = write(folder / "cgroup", files), write(folder / f"proc-{rank}", proc)
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", MOUNT, "sh", *places]


def memory_of(log):
    return float(re.search(r"and has ([\d.]+) GiB", log)[1])


V2 = [("/", "", None)]
HYBRID = [("/", "/memory", "memory"), ("/", "/cpu,cpuacct", "cpu,cpuacct"), ("/", "/unified", None)]
MEMORY = {
    "no limit": ("0::/a", V2, {"a/memory.max": "max"}, 16),
    "v2, its own": ("0::/a/b", V2, {"a/b/memory.max": 3 * GIB, "a/memory.max": 5 * GIB}, 3),
    "v2, above": ("0::/a/b/c", V2, {"a/b/c/memory.max": "max", "a/memory.max": 5 * GIB}, 5),
    "v2, a sibling's": ("0::/a/b", V2, {"a/b/memory.max": 6 * GIB, "a/c/memory.max": GIB}, 6),
    "v2, high": ("0::/a", V2, {"a/memory.max": 5 * GIB, "a/memory.high": 2 * GIB}, 2),
    "v2, used less cache": (
        "0::/a/b",
        V2,
        {
            "a/b/memory.max": 6 * GIB,
            "a/memory.max": 8 * GIB,
            "a/memory.current": 7 * GIB,
            "a/memory.stat": f"anon {GIB}\ninactive_file {GIB}\nactive_file {2 * GIB}",
        },
        4,
    ),
    "v2, a namespace": ("0::/", V2, {"memory.max": 3 * GIB}, 3),
    "v2, mounted from above a namespace": (
        "0::/",
        [("/../..", "/host", None)],
        {"host/memory.max": 7 * GIB},
        7,
    ),
    "v2, mounted elsewhere": (
        "0::/a/b",
        [("/a", r"/odd\040place", None)],
        {"odd place/b/memory.max": 3 * GIB},
        3,
    ),
    "v1, above": (
        "4:memory:/slurm/job/step\n2:cpu,cpuacct:/other\n0::/",
        HYBRID,
        {
            "memory/slurm/job/step/memory.limit_in_bytes": V1_UNLIMITED,
            "memory/slurm/job/memory.limit_in_bytes": 6 * GIB,
            "memory/slurm/job/memory.usage_in_bytes": 5 * GIB,
            "memory/slurm/job/memory.stat": f"total_inactive_file {3 * GIB}",
            "memory/other/memory.limit_in_bytes": GIB,
        },
        4,
    ),
    "v1, a container": (
        "4:memory:/docker/abc",
        [("/docker/abc", "/memory", "memory")],
        {"memory/memory.limit_in_bytes": 3 * GIB},
        3,
    ),
    "v1, above what is visible": (
        "4:memory:/pods/pod/abc",
        [("/pods/pod/abc", "/memory", "memory")],
        {
            "memory/memory.limit_in_bytes": V1_UNLIMITED,
            "memory/memory.stat": f"hierarchical_memory_limit {5 * GIB}",
        },
        5,
    ),
    "hybrid, in v2": ("2:cpu,cpuacct:/\n0::/a", HYBRID, {"unified/a/memory.max": 2 * GIB}, 2),
}


@pytest.mark.parametrize("case", MEMORY)
def test_the_tightest_memory_limit_is_the_budget(new_run, tmp_path, case):
    *layout, gibibytes = MEMORY[case]
    log = execute(inside(tmp_path, *layout) + new_run(**TOO_LARGE).command(), 2).stderr
    assert memory_of(log) == gibibytes


@pytest.mark.parametrize(
    ("files", "machines", "gibibytes"),
    [
        ({"job/memory.max": 6 * GIB}, "aa", 3),
        ({"job/memory.max": 6 * GIB}, "ab", 6),
        ({"job/0/memory.max": 5 * GIB, "job/1/memory.max": 5 * GIB}, "aa", 5),
        ({"job/0/memory.max": 12 * GIB, "job/1/memory.max": 12 * GIB}, "aa", 8),
        ({"job/memory.max": 12 * GIB, "job/1/memory.max": 2 * GIB}, "aa", 2),
    ],
    ids=["one group", "two machines", "a group each", "one machine", "the poorest"],
)
def test_ranks_share_only_the_limits_that_they_have_in_common(
    new_run, group, tmp_path, files, machines, gibibytes
):
    run = new_run(**TOO_LARGE)
    shared = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    for rank, machine in enumerate(machines):
        prefix = inside(tmp_path, f"0::/job/{rank}", V2, files, rank, machine)
        group.start(prefix + run.command(), shared | {"RANK": rank})
    assert group.statuses() == [2, 2]
    assert memory_of(group.log()) == gibibytes


def quota(path, microseconds):
    return {f"{path}/cpu.cfs_quota_us": microseconds, f"{path}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("groups", "mounts", "files", "cores"),
    [
        ("0::/a/b", V2, {"a/b/cpu.max": "max 100000", "a/cpu.max": "50000 100000"}, 1),
        ("0::/a/b", V2, {"a/b/cpu.max": "150000 100000", "a/cpu.max": "max 100000"}, 2),
        (
            "2:cpu,cpuacct:/a/b",
            HYBRID,
            quota("cpu,cpuacct/a/b", -1) | quota("cpu,cpuacct/a", 100000),
            1,
        ),
        ("2:cpu,cpuacct:/a\n3:cpuset:/b", HYBRID, quota("cpu,cpuacct/b", 100000), 1024),
    ],
    ids=["v2, above", "v2, a part counts", "v1, above", "v1, another's"],
)
def test_threads_follow_the_cpu_quota(new_run, tmp_path, groups, mounts, files, cores):
    words = new_run(threads="auto", steps=1).command()
    log = execute(
        inside(tmp_path, groups, mounts, files) + words, env={"OMP_NUM_THREADS": ""}
    ).stderr
    assert int(re.search(r"(\d+) threads?\)", log)[1]) == min(cores, len(os.sched_getaffinity(0)))
