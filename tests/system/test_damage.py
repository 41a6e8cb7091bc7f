"""Damage to a checkpoint is found and named, and never trained on."""

import copy
import json
import random
import shutil

import checkpoint_format
import pytest
from product import assert_identical, errors, report, tessera

pytestmark = pytest.mark.sanitize

# ASan cannot run under an address-space limit, so the cap is its own.
MEMORY_CAP = {"ASAN_OPTIONS": "max_allocation_size_mb=512:hard_rss_limit_mb=2048"}
ODD_NUMBERS = [-1, 0, 1, 2, 63, 2**20 + 1, 2**24, 2**31, 2**40, 2**62, 2**63 - 1, -(2**63)]


def flip(path, bit):
    data = bytearray(path.read_bytes())
    data[bit // 8] ^= 1 << bit % 8
    path.write_bytes(data)


def named_damage(run):
    (message,) = errors(tessera("inspect", run.folder, verify=True, status=1).stderr)
    return message


@pytest.fixture
def run(new_run):
    return new_run(nproc=2, save_every=2).train(stop_after=4)


def test_inspect_lists_checkpoints_tensors_and_layout(run):
    found = report("inspect", run.folder, verify=True)["checkpoints"]
    assert [(entry["step"], entry["verified"]) for entry in found] == [(2, True), (4, True)]
    assert found[1]["layout"] == {"ranks": 2, "replicate": 1, "shard": 2, "tensor": 1}
    shapes = {name: list(value.shape) for name, value in run.weights().items()}
    assert {tensor["name"]: tensor["shape"] for tensor in found[1]["tensors"]} == shapes
    assert found[1]["raw_bytes"] == sum(value.nbytes for value in run.state().values())
    assert "model.norm.weight" in tessera("inspect", run.checkpoint()).stdout


@pytest.mark.parametrize("name", ["shard-00001.zst", "manifest.json"])
def test_any_flipped_bit_is_named(run, sample, name):
    path = run.checkpoint() / name
    bits, choice = 8 * path.stat().st_size, random.Random(0)
    places = [choice.randrange(bits) for _ in range(500)]
    places += [bits - 1 - choice.randrange(8 * 5000) for _ in range(500)]  # the footer
    for bit in [0, bits - 1, *sample(places, 15)]:
        flip(path, bit)
        assert str(path) in named_damage(run), bit
        flip(path, bit)


@pytest.mark.parametrize("name", ["shard-00000.zst", "manifest.json"])
def test_a_cut_or_missing_file_is_named(run, name):
    path = run.checkpoint() / name
    whole = path.read_bytes()
    for data in (whole[:-1], whole[: len(whole) // 2], b"", whole + b"\0"):
        path.write_bytes(data)
        assert str(path) in named_damage(run)
    path.unlink()
    assert str(path) in named_damage(run)


@pytest.mark.parametrize("name", ["shard-00001.zst", "manifest.json"])
def test_resuming_skips_a_damaged_checkpoint_and_says_so(run, new_run, name):
    flip(run.checkpoint(4) / name, 8000)
    (run.folder / "checkpoints/.step-00000006.partial").mkdir()
    run.train()
    assert f"skipping {run.checkpoint(4)}" in run.log
    assert f"resumed from {run.checkpoint(2)}" in run.log
    assert_identical(run, new_run(nproc=2).train())


def test_with_no_valid_checkpoint_the_run_fails_rather_than_start_over(run):
    flip(run.checkpoint(4) / "shard-00001.zst", 8000)
    (run.checkpoint(2) / "manifest.json").unlink()
    assert "no checkpoint" in run.refusal()


def test_a_checkpoint_under_another_steps_name_is_skipped(run):
    run.checkpoint(2).rename(run.folder / "checkpoints/step-00000005")
    run.train()
    assert "it holds step 2" in run.log
    assert f"resumed from {run.checkpoint(4)}" in run.log


def test_a_manifest_that_is_wrong_under_a_valid_checksum_is_named(run):
    folder = run.checkpoint()
    manifest = checkpoint_format.read_manifest(folder)
    first, second = manifest["files"]
    for words, change in {
        "not a Tessera checkpoint's manifest": {"format": "other"},
        "its footer is not where": {"files": [first | {"frames": first["frames"] + 1}, second]},
    }.items():
        checkpoint_format.write_manifest(folder, manifest | change)
        assert words in named_damage(run)
    phase = manifest["phases"][0] | {"sources": []}
    checkpoint_format.write_manifest(folder, manifest | {"phases": [phase]})
    assert "a phase must have a source" in run.refusal()


def places_in(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(min(len(value), 2)):
            yield (*path, key)
            yield from places_in(value[key], (*path, key))


def survives(run, tmp_path):
    """A sanitizer's report also ends with status 1, and a crash with none of these."""
    for result in (
        tessera("inspect", run.folder, verify=True, status=None, env=MEMORY_CAP),
        tessera("export", run.folder, out=tmp_path / "out", status=None, env=MEMORY_CAP),
        tessera("train", **run.options, stop_after=1, save_mode="off", status=None, env=MEMORY_CAP),
    ):
        assert result.returncode in (0, 1, 2), result.stderr
        assert len(errors(result.stderr)) == (result.returncode != 0), result.stderr
        assert "Sanitizer" not in result.stderr
        assert "runtime error" not in result.stderr


def test_the_manifest_reader_survives_nonsense_with_a_valid_checksum(new_run, sample, tmp_path):
    run = new_run().train(stop_after=1)
    folder, kept = run.checkpoint(), shutil.copytree(run.checkpoint(), tmp_path / "kept")
    manifest = json.loads((folder / "manifest.json").read_text())
    values = [-1, 0, 2**24, 2**62, 1e308, None, "", "x" * 5000, [], {}]
    for place, value in sample([(p, v) for p in places_in(manifest) for v in values], 25):
        changed = parent = copy.deepcopy(manifest)
        for key in place[:-1]:
            parent = parent[key]
        parent[place[-1]] = value
        shutil.copytree(kept, folder, dirs_exist_ok=True)
        checkpoint_format.write_manifest(folder, changed)
        survives(run, tmp_path)


def test_the_frame_reader_survives_nonsense_with_valid_checksums(new_run, sample, tmp_path):
    run = new_run().train(stop_after=1)
    path, manifest = (
        run.checkpoint() / "shard-00000.zst",
        checkpoint_format.read_manifest(run.checkpoint()),
    )
    data = path.read_bytes()
    records = checkpoint_format.read_records(data, manifest["files"][0])
    for seed in sample(range(1000), 25):
        choice = random.Random(seed)
        body = bytearray(data[: len(data) - 8 - len(records) * checkpoint_format.RECORD.size])
        changed = [list(record) for record in records]
        record = choice.choice(changed)
        offset, size = record[9:11]
        if seed % 2:
            field = choice.randrange(11)
            record[field] = choice.choice([*ODD_NUMBERS, record[field] + 1, record[field] - 1])
        else:
            body[offset + choice.randrange(choice.choice([12, size]))] = choice.randrange(256)
            record[11] = checkpoint_format.xxhash.xxh3_64_intdigest(body[offset : offset + size])
        entry = checkpoint_format.write_file(path, bytes(body), changed)
        checkpoint_format.write_manifest(path.parent, manifest | {"files": [entry]})
        survives(run, tmp_path)
