"""Under `ulimit -v` or `ulimit -d` a run is refused before step 1, or it finishes."""

import re

import pytest
import token_formats as formats
from product import Run, errors, execute

SMALL = {
    "model": "tiny",
    "model_set": "num_hidden_layers=1",
    "seq_len": 16,
    "global_batch": 2,
    "steps": 4,
    "save_every": 2,
    "export_every": 2,
    "device": "cpu",
}
FIRST_LIMIT = 280 << 20
UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
FEATURES = {
    "plain": ({"threads": 1}, "model", {}),
    "threads": ({"threads": 6, "offload": "all"}, "model.tar.xz", {"OMP_STACKSIZE": "64M"}),
    "lora": ({"threads": 2, "lora_rank": 8, "frozen_dtype": "nf4"}, "model.zip", {}),
    "ranks": ({"threads": 2, "nproc": 2}, "model.tar.zst", {}),
    "stages": (
        {"threads": 1, "nproc": 2, "pipeline_parallel": 2, "model_set": "num_hidden_layers=2"},
        "model",
        {},
    ),
}


@pytest.mark.parametrize("limit", ["as", "data"])
@pytest.mark.parametrize("feature", FEATURES)
def test_a_run_finishes_under_the_least_limit_that_it_starts_under(limit, feature, tmp_path):
    options, export, env = FEATURES[feature]
    data = formats.hdf5(tmp_path / "a.h5", "gzip", tokens=list(range(256)) * 4)
    run = Run(tmp_path / "run", **SMALL | options, data=data, eval_data=data)
    words, allowed, refused = run.command(export=tmp_path / export), FIRST_LIMIT, False
    for _ in range(60):
        result = execute(["prlimit", f"--{limit}={allowed}", *words], None, env)
        if result.returncode != 2 and (refused or run.folder.exists()):
            break
        if result.returncode != 2:  # too little to load this build's libraries, and plan
            allowed += 32 << 20
            continue
        error, refused = errors(result.stderr)[0], True
        assert f"ulimit -{'v' if limit == 'as' else 'd'}" in error
        assert not run.folder.exists()
        number, unit = re.search(r"misses by ([\d.]+) (\w+)", error).groups()
        allowed += int(float(number) * UNITS[unit]) + (1 << 20)
    assert refused
    assert result.returncode == 0, result.stderr
    assert not re.search("not saved|not exported", result.stderr)
    assert run.steps() == [2, 4]
    assert len(list(tmp_path.glob("model*"))) == 3
