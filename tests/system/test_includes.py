"""scripts/check-includes.sh passes a tree whose includes point one way, and refuses any other."""

import pytest
from product import ROOT, execute

# Each file, with what it includes.
VALID = {
    "base/error.h": [],
    "base/error.c": ["base/error.h"],
    "data/tokenizer/encoder.h": ["base/error.h"],
    "data/loader.h": ["data/tokenizer/encoder.h"],
    "kernels/device.h": ["base/error.h"],
    "shard/mesh.h": ["kernels/device.h"],
    "models/block.h": ["shard/mesh.h"],
    "checkpoint/store.h": ["models/block.h", "data/tokenizer/encoder.h"],
    "engine/run/folder.h": ["checkpoint/store.h"],
    "engine/train/step.h": ["engine/run/folder.h", "data/loader.h"],
    "engine/train/loop.c": ["engine/train/loop.h", "engine/train/step.h"],
    "engine/train/loop.h": [],
    "engine/cli/options/options.h": ["base/error.h"],
    "engine/cli/main.c": ["engine/cli/options/options.h", "engine/train/loop.h"],
}


def check(root, files, status):
    for name, included in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("".join(f'#include "{header}"\n' for header in included))
    result = execute([ROOT / "scripts/check-includes.sh", root], status)
    return result.stdout + result.stderr


def test_includes_that_point_one_way_pass(tmp_path):
    assert not check(tmp_path, VALID, 0)


@pytest.mark.parametrize(
    ("planted", "words"),
    [
        pytest.param(
            {"engine/train/step.c": ["engine/train/loop.h"]},
            ["modules include each other", "engine/train/step", "engine/train/loop"],
            id="module cycle",
        ),
        pytest.param(
            {"engine/run/status.c": ["engine/train/loop.h"]},
            ["folders include each other", "engine/run", "engine/train"],
            id="sub-folder cycle",
        ),
        pytest.param(
            {"engine/run/log/text.c": ["engine/train/loop.h"]},
            ["with those inside them", "engine/run", "engine/train"],
            id="cycle through an inner folder",
        ),
        pytest.param(
            {"shard/layout.c": ["models/block.h"]},
            ["shard may include only", "shard/layout.c"],
            id="upward include",
        ),
        pytest.param(
            {"checkpoint/cursor.c": ["data/loader.h"]},
            ["checkpoint may include only", "checkpoint/cursor.c"],
            id="sideways include",
        ),
        pytest.param(
            {"engine/plan/memory.c": ["engine/cli/options/options.h"]},
            ["only engine/cli may include the options", "engine/plan/memory.c"],
            id="options outside engine/cli",
        ),
    ],
)
def test_any_other_include_is_refused_and_named(tmp_path, planted, words):
    output = check(tmp_path, VALID | planted, 1)
    assert all(part in output for part in words), output
