"""Stages 2, 3, 6, 9, 10 and 16 of scripts/gpu-check.sh, for a GPU or a rehearsal on the simulator.

They use only the packages that a PyTorch machine has, so they compare checkpoints as files.
"""

import itertools
import os
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).resolve().parents[1] / "system"))

import reference
from product import PATIENCE, Run, free_port, processes, report


@pytest.fixture(scope="session")
def rehearsal():
    return "TESSERA_REHEARSAL" in os.environ


@pytest.fixture(scope="session")
def job(tmp_path_factory, rehearsal):
    """On a GPU, a sequence spans two of cuDNN's tiles and a part."""
    folder = tmp_path_factory.mktemp("job")
    shape = {"head_dim": 64, "intermediate_size": 176, "max_position_embeddings": 8192}
    return {
        "model": reference.make_model(folder / "model", **shape),
        "data": reference.make_tokens(folder / "tokens.npy"),
        "seq_len": 8 if rehearsal else 320,
        "global_batch": 5,
        "micro_batch": 2,
        "steps": 3 if rehearsal else 8,
        "lr": 2e-3,
        "warmup_steps": 2,
        "min_lr": 2e-4,
        "shuffle": "off",
        "precision": "fp32",
        "device": "cuda",
        # Ranks that wait in vain say for what, before the test gives up on them.
        "timeout": PATIENCE // 2 if rehearsal else 40,
    }


@pytest.fixture(scope="session")
def expected(job):
    return reference.train(job)


@pytest.fixture
def new_run(job, tmp_path):
    numbers = itertools.count()
    return lambda **changes: Run(tmp_path / f"run-{next(numbers)}", **job | changes)


@pytest.fixture
def group(tmp_path):
    with processes(tmp_path) as started:
        yield started


@pytest.fixture(scope="session")
def gpus():
    return report("doctor", device="cuda")["devices"]


@pytest.fixture
def start(group, gpus):
    """NCCL lets ranks share a GPU only if it takes them for different hosts."""

    def start_ranks(run, ranks):
        shared = {"WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        for rank in range(ranks):
            own = {"RANK": rank, "NCCL_DEBUG": "WARN"}
            if gpus < ranks:
                own |= {"NCCL_HOSTID": f"rank-{rank}", "NCCL_IB_DISABLE": 1, "NCCL_NVLS_ENABLE": 0}
            group.start(run.command(), shared | own)

    return start_ranks
