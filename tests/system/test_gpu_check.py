"""gpu-check.sh is rehearsed from its pack on the simulator, so that no typo wastes a visit."""

import os
import re
import sys

import pytest
from product import BUILD, ROOT, execute

pytestmark = pytest.mark.simulator

STAGES, STAGE_SECONDS = 16, 9 * 60

# The checks of the stages that measure targets, with the sides that they time.
BENCHMARKS = {"11 12": 5, "13": 2, "14 14 14 15 15 15": 6}

# Stand-ins for what a GPU machine has, and for a package that it lacks.
MACHINE = {
    "compute-sanitizer": '#!/bin/sh\nwhile [ "${1#--}" != "$1" ]; do shift 2; done\nexec "$@"\n',
    "nvidia-smi": "#!/bin/sh\necho 3072\n",
    "zstandard.py": "raise ImportError\n",
    # Each stage imports PyTorch anew, and a quarter of that is looking for garbage in vain.
    "sitecustomize.py": "import gc\ngc.set_threshold(10**6)\n",
}


@pytest.fixture(scope="module")
def gpu_check(tmp_path_factory):
    folder = tmp_path_factory.mktemp("visit")
    execute([ROOT / "scripts/gpu-pack.sh", "--build", BUILD, "--simulator", folder / "pack.tar.gz"])
    execute(["tar", "-xf", "pack.tar.gz"], cwd=folder)
    for name, text in MACHINE.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    machine = {"PATH": f"{folder}:{os.environ['PATH']}", "PYTHONPATH": folder}
    machine["PYTHON"] = sys.executable

    def run(*stages, status=0, env=None, patience=3):
        words = ["tessera-gpu-check/scripts/gpu-check.sh", "--rehearse", "--patience", patience]
        words += stages
        # The script's own limits come first: it then says what hung, and ends what it started.
        timeout = STAGE_SECONDS * patience * (len(stages) or STAGES)
        output = execute(words, None, machine | (env or {}), timeout, cwd=folder)
        log = (folder / "gpu-check.log").read_text(errors="replace")
        assert output.returncode == status, output.stdout + output.stderr + log[-8000:]
        return output.stdout

    return run


def table(output):
    return re.findall(r"^(\d+) {4,5}(?=\S).{42}(\S+)", output, re.MULTILINE)


# A stage's number for each of its checks. Stages 2, 3, 4, 6, 9, 10, 11, 13 and 16 each start
# PyTorch anew, and 1 repeats what ctest runs.
@pytest.mark.sampled(1, core=lambda numbers: numbers.startswith("5"))
@pytest.mark.parametrize(
    "numbers", ["5 7 7 8 8", "1 1 1 1 1 2 2 2", "3 3", "4", "6 6 6", "9", "10", *BENCHMARKS, "16"]
)
def test_every_stage_passes(gpu_check, numbers):
    checks = numbers.split()
    output = gpu_check(*dict.fromkeys(checks))
    assert table(output) == [(stage, "passed") for stage in checks]
    assert "no figure above is a GPU's" in output
    timings = re.findall(r'"tokens_per_second": *\d+', output)
    assert len(timings) == 2 * ("6" in checks)
    comparisons = re.findall(r"tokens/s, +3072 MiB at most, start-up \d", output)
    assert len(comparisons) == (BENCHMARKS | {"4": 2}).get(numbers, 0)
    assert ("floor (us)" in output) == ("5" in checks)
    if "1" in checks:
        # Each check's result, and each of its tests', comes before the next check begins.
        results = ("[       OK ] rope", "small shapes: passed", "stage 1: operations, model shapes")
        results += ("test_one_rank.py::test_", "stage 2: packed training")
        assert sorted(results, key=output.index) == list(results)


def test_with_no_stage_named_it_runs_them_all(gpu_check, tmp_path):
    output = gpu_check(env=on_path(tmp_path, timeout="true"))
    later = " ".join(["10", *BENCHMARKS, "16"]).split()
    assert [stage for stage, _ in table(output)] == [*"11111222334566677889", *later]


def test_it_goes_on_after_a_failure_and_shows_the_cause(gpu_check):
    output = gpu_check(5, 4, status=1, env={"TESSERA_SIM_FAIL": "cublasLtCreate"})
    assert table(output) == [("5", "FAILED"), ("4", "FAILED")]
    assert output.count("opening GPU 0: cublasLtCreate") == 2


def test_a_refusal_by_cudnn_fails_every_check_that_is_meant_for_it(gpu_check):
    output = gpu_check(4, 5, 7, 8, status=1, env={"TESSERA_SIM_FAIL": "cudnn_plan_create"})
    assert table(output) == [(stage, "FAILED") for stage in "457788"]
    assert "Reason: it was planted" in output


def on_path(folder, **programs):
    for name, text in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}"}


@pytest.mark.parametrize("stage", range(1, STAGES + 1))
def test_each_stage_is_stopped_within_nine_minutes(gpu_check, tmp_path, stage):
    calls = tmp_path / "calls"
    gpu_check(stage, env=on_path(tmp_path, timeout=f'echo "$@" >>{calls}'), patience=1)
    limits = re.findall(r"--kill-after=(\d+) (\d+) ", calls.read_text())
    assert len(limits) == len(calls.read_text().splitlines())
    assert sum(int(grace) + int(limit) for grace, limit in limits) < STAGE_SECONDS


def test_pytest_is_interrupted_so_that_it_reports_and_cleans_up(gpu_check, tmp_path):
    """SIGALRM tells `timeout` that the limit has passed, once it is waiting for its child."""
    python = """case $1 in -c) exit ;; esac
trap 'echo "it had time to clean up"; exit 2' INT
until grep -q '^State:.S' /proc/$PPID/status; do :; done
kill -ALRM $PPID
for _ in $(seq 60); do sleep 1; done"""
    env = on_path(tmp_path, python=python) | {"PYTHON": tmp_path / "python"}
    output = gpu_check(3, status=1, env=env)
    assert table(output) == [("3", "passed"), ("3", "TIMED")]
    assert "it had time to clean up" in output
