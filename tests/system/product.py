"""Drives the real program, as a user would.

Keyword arguments become flags, and a list repeats its flag.
`device="sim"` takes the CUDA back end on the simulator.
"""

import fcntl
import hashlib
import itertools
import json
import math
import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("TESSERA_BUILD", ROOT / "build")).resolve()
PATIENCE = 240  # seconds after which a test gives up on a process; not a measure of speed
FIRST_PORT, WORKER_PORTS = 10000, 250
PORT_TURNS = itertools.count(os.getpid())
LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_", "MASTER_", "SLURM_", "OMPI_", "TORCHELASTIC_")
LAUNCHER_VARIABLES += ("PET_",)
NO_AWS_ACCOUNT = {
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_EC2_METADATA_DISABLED": "true",
}


def command(name, *arguments, **options):
    program = "tessera"
    if options.get("device") == "sim":
        program, options["device"] = "tessera-sim", "cuda"
    words = [BUILD / program, name, *arguments]
    for key, value in options.items():
        for one in value if isinstance(value, list) else [value]:
            if one is not None and one is not False:
                words += ["--" + key.replace("_", "-")] + ([] if one is True else [one])
    return [str(word) for word in words]


def environment(extra=None):
    """Without any launcher that the tests themselves run under, or their user's AWS account."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith((*LAUNCHER_VARIABLES, "AWS_"))}
    return kept | NO_AWS_ACCOUNT | {key: str(value) for key, value in (extra or {}).items()}


def execute(words, status=0, env=None, timeout=PATIENCE, **keywords):
    """`status=None` accepts any."""
    result = subprocess.run(
        [str(word) for word in words],
        env=environment(env),
        capture_output=True,
        text=True,
        errors="replace",
        timeout=timeout,
        check=False,
        **keywords,
    )
    assert status in (None, result.returncode), f"status {result.returncode}:\n{result.stderr}"
    return result


def tessera(name, *arguments, status=0, env=None, **options):
    return execute(command(name, *arguments, **options), status, env)


def report(name, *arguments, **options):
    return json.loads(tessera(name, *arguments, json=True, **options).stdout)


def errors(log):
    return [line for line in log.splitlines() if "error:" in line]


def warnings(log):
    """Besides the one that every test's short run draws."""
    return [
        line for line in log.splitlines() if "warning:" in line and "the run has only" not in line
    ]


def refusal(name, *arguments, **options):
    """The one message of a command that must end with status 2."""
    result = tessera(name, *arguments, status=2, **options)
    assert len(errors(result.stderr)) == 1, result.stderr
    return errors(result.stderr)[0]


class Run:
    """A run's folder and the flags that make it."""

    def __init__(self, folder, **options):
        self.folder = Path(folder)
        self.options = options | {"out": folder}
        self.log = ""

    def command(self, **changes):
        return command("train", **self.options | changes)

    def train(self, status=0, env=None, **changes):
        self.log = execute(self.command(**changes), status, env).stderr
        return self

    def refusal(self, **changes):
        """Also checks that the folder is left as it was."""
        before = contents(self.folder)
        message = refusal("train", **self.options | changes)
        assert contents(self.folder) == before
        return message

    def metrics(self):
        path = self.folder / "metrics.jsonl"
        text = path.read_text() if path.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]

    def column(self, key):
        return [line[key] for line in self.metrics()]

    def history(self):
        """What does not depend on the clock."""
        keys = ("step", "loss", "grad_norm", "lr", "tokens", "skipped_steps")
        return [[line[key] for key in keys] for line in self.metrics()]

    def status(self):
        return json.loads((self.folder / "status.json").read_text())

    def steps(self):
        return sorted(int(path.name[5:]) for path in self.folder.glob("checkpoints/step-*"))

    def checkpoint(self, step=None):
        return self.folder / f"checkpoints/step-{self.steps()[-1] if step is None else step:08}"

    def shard_digests(self):
        """Digests, because under -v pytest takes many minutes to show how megabytes differ."""
        shards = sorted(self.checkpoint().glob("shard-*"))
        assert shards
        return [hashlib.sha256(path.read_bytes()).hexdigest() for path in shards]

    def state(self, step=None):
        import checkpoint_format  # here, because tests/gpu runs where its packages are missing

        return checkpoint_format.read(self.checkpoint(step))

    def weights(self, step=None):
        return {name: array for (name, kind), array in self.state(step).items() if kind == "weight"}


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def assert_same_arrays(got, wanted):
    assert got.keys() == wanted.keys()
    for key in wanted:
        assert got[key].tobytes() == wanted[key].tobytes(), key


def assert_identical(got, wanted):
    assert got.history() == wanted.history()
    assert_same_arrays(got.state(), wanted.state())


def assert_follows(got, wanted, tolerance=1e-4):
    """`wanted` is a Run or a reference's Trajectory."""
    for key in ("loss", "grad_norm"):
        np.testing.assert_allclose(got.column(key), wanted.column(key), tolerance, err_msg=key)


def assert_sends_as_planned(run, plan=None, masked=False):
    """In every step. The experts' rows are left out, since they go where the routers send them.
    Tensor ranks may spare the head's three floats for each token that has no target: those of the
    rows that fill a micro-batch up or, with `masked` data, any."""
    plan = plan or report("plan", **run.options)
    for name in plan["bytes_sent"].keys() - {"expert", "tensor"}:
        assert set(run.column(f"{name}_bytes")) == {plan["bytes_sent"][name]}, name
    rows = math.ceil(run.options["global_batch"] / (plan["shard"] * plan["replicate"]))
    idle_rows = plan["micro_batch"] * plan["micro_batches"] - (0 if masked else rows)
    tokens = range(idle_rows * run.options["seq_len"] + 1)
    allowed = {plan["bytes_sent"]["tensor"] - 12 * (plan["tensor"] - 1) * n for n in tokens}
    assert set(run.column("tensor_bytes")) <= allowed


def assert_keeps_to_the_plan(run, axis, masked=False):
    """In memory and in traffic, of which `axis` has some."""
    plan = report("plan", **run.options)
    assert plan["bytes_sent"][axis] > 0
    assert_sends_as_planned(run, plan, masked)
    assert set(run.column("device_bytes")) == {plan["device_bytes"]}


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return result


def free_port():
    """From this worker's own block, below the ephemeral range. There Gloo may take a port before
    rank 0 does, and then accepts rank 1 as its peer, which breaks both jobs."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    for _ in range(WORKER_PORTS):
        port = FIRST_PORT + worker * WORKER_PORTS + next(PORT_TURNS) % WORKER_PORTS
        with socket.socket() as probe, suppress(OSError):
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("no port is free")


def children(pid):
    return [
        int(child)
        for task in Path(f"/proc/{pid}/task").iterdir()
        for child in (task / "children").read_text().split()
    ]


def deliver(pid, number):
    """Sends a signal, and waits until a thread has taken it. On a busy machine that thread may
    otherwise not run before the others have finished what the signal was to stop."""
    os.kill(pid, number)

    def is_taken():
        with suppress(FileNotFoundError, ProcessLookupError):
            lines = Path(f"/proc/{pid}/status").read_text().splitlines()
            fields = dict(line.split(":", 1) for line in lines)
            return "Z" in fields["State"] or not int(fields["ShdPnd"], 16) >> (number - 1) & 1
        return True

    wait_for(is_taken)


@contextmanager
def build_folder():
    """For tests that run the build system, which two must not at once."""
    with (BUILD / "tests.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield BUILD


class Fault:
    """A plan for injector.c: `action` on calls `first` to `last` among those that name `text`."""

    def __init__(self, log, text, action="none", first=1, last=None):
        self.log = Path(log)
        self.first = first
        self.prefix = [BUILD / "injector", text, first, last or first, action, log]

    def calls(self):
        return self.log.read_text().splitlines() if self.log.exists() else []

    def wait_until_held(self):
        wait_for(lambda: len(self.calls()) >= self.first)

    def release(self):
        self.log.unlink()


class Processes(list):
    """Commands that run side by side, each with its log in a file."""

    def __init__(self, folder):
        super().__init__()
        self.folder = Path(folder)

    def start(self, words, env=None):
        with (self.folder / f"process-{len(self)}.log").open("w") as log:
            words = [str(word) for word in words]
            self.append(subprocess.Popen(words, env=environment(env), stdout=log, stderr=log))
        return self[-1]

    def start_ranks(self, words, ranks, env=None, only=None, fault=None):
        """From the bare variables. `env` and `fault` go to every rank, or to rank `only`."""
        shared = {"WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        for rank in range(ranks):
            chosen = only in (None, rank)
            own = env if env and chosen else {}
            prefix = fault.prefix if fault and chosen else []
            self.start(prefix + words, shared | {"RANK": rank} | own)

    def statuses(self, seconds=PATIENCE):
        deadline = time.monotonic() + seconds
        try:
            return [process.wait(max(deadline - time.monotonic(), 0)) for process in self]
        except subprocess.TimeoutExpired as expired:
            so_far = [process.poll() for process in self]
            raise AssertionError(f"statuses {so_far} after {seconds} s:\n{self.log()}") from expired

    def log(self, index=None):
        indices = range(len(self)) if index is None else [index]
        return "".join((self.folder / f"process-{i}.log").read_text() for i in indices)


@contextmanager
def processes(folder):
    """Ends whatever is still running, a launcher by way of its own clean-up."""
    group = Processes(folder)
    try:
        yield group
    finally:
        for process in group:
            process.terminate()
        for process in group:
            try:
                process.wait(5)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
