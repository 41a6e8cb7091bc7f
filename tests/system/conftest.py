"""A small model, tokens that it can learn, and runs of the two."""

import functools
import gc
import itertools
import os
import signal
from contextlib import suppress

import pytest
from product import Run, processes, tessera

pytest_plugins = ["selection"]


def pytest_configure():
    """There are more ranks and threads than cores, so one that spins keeps a core from the one that
    it waits for. OpenMP can be told to sleep. Gloo's event thread spins when it has preempted the
    holder of its lock, and under the batch policy, which children inherit, it never preempts."""
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """PyTorch and transformers import millions of objects, none of them garbage."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """Without the CUDA toolkit there is no CUDA back end to simulate."""
    if "cuda" in tessera("--version").stdout:
        return
    for item in items:
        if item.get_closest_marker("simulator"):
            item.add_marker(pytest.mark.skip(reason="this build has no CUDA back end"))


@pytest.fixture(scope="session", autouse=True)
def signals_reach_children():
    """Under nohup, or in a script's background job, children would inherit ignored signals. One
    that is caught and dropped has its default action in them."""
    for number in (signal.SIGHUP, signal.SIGINT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    """The flags that most tests start from. No rank count from 2 to 4 divides the batch."""
    import reference  # here, because the process that only starts the workers needs no PyTorch

    folder = tmp_path_factory.mktemp("job")
    return {
        "model": reference.make_model(folder / "model"),
        "data": reference.make_tokens(folder / "tokens.npy"),
        "seq_len": 24,
        "global_batch": 5,
        "steps": 12,
        "lr": 5e-3,
        "warmup_steps": 2,
        "min_lr": 5e-4,
        "shuffle": "off",
        "precision": "fp32",
        "device": "cpu",
        "threads": 1,
    }


@pytest.fixture(scope="session")
def expected(job):
    """What transformers makes of the job."""
    import reference

    return reference.train(job)


@pytest.fixture(scope="session")
def one_rank(job, tmp_path_factory):
    """The job, trained on one rank. Tests only read it."""
    return Run(tmp_path_factory.mktemp("one_rank"), **job).train()


@pytest.fixture
def new_run(job, tmp_path):
    """Makes a Run of the job, with some flags changed, in a folder of its own."""
    numbers = itertools.count()
    return lambda **changes: Run(tmp_path / f"run-{next(numbers)}", **job | changes)


@pytest.fixture
def group(tmp_path):
    with processes(tmp_path) as started:
        yield started


@pytest.fixture(scope="session")
def bases(job, tmp_path_factory):
    """Models to tune, with PEFT's adapters for them."""
    from peft_reference import Bases

    return Bases(job, tmp_path_factory)


@pytest.fixture(scope="session")
def grid_case(job, tmp_path_factory):
    """From the name of an entry in families.py to its Case, which no test may change."""
    from families import Case

    return functools.cache(lambda name: Case(name, job, tmp_path_factory.mktemp("grid")))


@pytest.fixture(scope="module")
def family_named(job, tmp_path_factory):
    """From the name of a model in test_families.py to its Family."""
    from test_families import Family

    return functools.cache(lambda name: Family(name, job, tmp_path_factory.mktemp("family")))


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    from buckets import running_server

    with running_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def bucket(s3_server):
    from buckets import new_bucket

    with new_bucket(s3_server) as made:
        yield made
