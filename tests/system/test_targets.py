"""An export or `prepare` loses nothing at its target, and no kill changes what ends up there."""

import json
import os
import shlex
import shutil
import signal
import stat
import struct
import tarfile
from contextlib import suppress
from pathlib import Path

import pytest
from product import (
    Fault,
    Run,
    children,
    command,
    contents,
    deliver,
    execute,
    refusal,
    tessera,
    wait_for,
)

SMALL = {
    "model": "tiny",
    "model_set": "num_hidden_layers=1",
    "data": "synthetic",
    "seq_len": 16,
    "global_batch": 2,
    "threads": 1,
    "steps": 4,
    "schedule": "constant",
    "warmup_steps": 0,
    "lr": 0.01,
    "accept_changes": True,
}
TEXT = "".join(f"{number}\n" for number in range(2000))
WEIGHTS = "model.safetensors"
ACL = "system.posix_acl_access"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(TEXT)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run with every step's checkpoint. Tests only read it."""
    return Run(tmp_path_factory.mktemp("trained"), **SMALL, save_every=1, keep=0).train()


@pytest.fixture(scope="module")
def plain(trained, tmp_path_factory):
    """The files of an export of each of its steps."""
    folder = tmp_path_factory.mktemp("plain")
    for step in trained.steps():
        tessera("export", trained.checkpoint(step), out=folder / str(step))
    return {step: files(folder / str(step)) for step in trained.steps()}


def small(folder, **changes):
    return Run(folder, **SMALL | changes)


def files(path):
    """Of a folder, or of an archive."""
    if path.is_dir():
        return {str(f.relative_to(path)): f.read_bytes() for f in path.rglob("*") if f.is_file()}
    with tarfile.open(path) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def names(folder):
    return sorted(os.listdir(folder))


def prepare(out, text="text.txt", **options):
    return command("prepare", text, **{"out": out, "tokenizer": "bytes", "threads": 1} | options)


def changing_calls(counted):
    """The numbers of the calls that move or delete something."""
    calls = enumerate(counted.calls(), 1)
    return [number for number, call in calls if call.startswith(("rename", "unlink", "rmdir"))]


def test_no_export_replaces_its_source_under_any_name(trained, tmp_path):
    base = tmp_path / "base"
    tessera("export", trained.folder, out=base, dtype="fp32")
    (tmp_path / "link").symlink_to(base)
    snapshot = tmp_path / "hub/models--own--base/snapshots/abc"
    shutil.copytree(base, snapshot, copy_function=os.symlink)
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text("abc")
    before, env = contents(tmp_path), {"HF_HUB_CACHE": tmp_path / "hub"}
    pairs = [(base, target) for target in ("base/", "link", "new/../base")]
    for source, target in [*pairs, ("link", base), ("own/base", base), ("own/base", snapshot)]:
        assert "no export replaces" in refusal("export", source, out=target, env=env)
        run = small("run", model=source, model_set=None)
        assert "no export replaces" in run.refusal(export=target, env=env)
    assert "no export replaces" in small("run", model=base / "config.json").refusal(export=base)
    assert contents(tmp_path) == before


def test_export_does_not_replace_the_model_that_a_run_began_from(trained):
    tessera("export", trained.folder, out="base")
    small("run", model="base", model_set=None).train()
    assert "no export replaces" in refusal("export", "run", out="base")


@pytest.mark.parametrize("name", ["model", "run/export"])
def test_a_run_that_has_moved_with_its_export_still_owns_it(plain, tmp_path, name):
    small("old/run", export=f"old/{name}").train(steps=2)
    (tmp_path / "old" / name / "README.md").write_text("mine")
    os.rename("old", "new")
    small("new/run", export=f"new/{name}").train()
    assert files(tmp_path / "new" / name) == plain[4] | {"README.md": b"mine"}


def test_no_export_on_the_way_replaces_the_model_or_a_users_folder(trained, tmp_path):
    tessera("export", trained.folder, out="m-step-00000002")
    (tmp_path / "n-step-00000004").mkdir()
    (tmp_path / "n-step-00000004/notes.txt").write_text("mine")
    run = small("run", model="m-step-00000002", model_set=None, export_every=2)
    assert "no export replaces" in run.refusal(export="m")
    assert "notes.txt" in run.refusal(export="n")


def test_no_export_replaces_the_runs_template_or_lies_in_a_checkpoint(trained, tmp_path):
    tessera("export", trained.folder, out="model")
    (tmp_path / "model/chat_template.jinja").write_text("{{ messages }}")
    run = small("run", chat_template="model/chat_template.jinja")
    assert "chat template" in run.refusal(export="model")
    for target in (trained.checkpoint(1) / "model", trained.checkpoint(9)):
        assert "place of a checkpoint" in refusal("export", trained.folder, out=target)


def test_what_the_user_put_in_a_runs_export_outlasts_reruns_and_later_steps(plain, tmp_path):
    out = tmp_path / "model"
    run = small("run", export=out).train(steps=2)
    config = json.loads((out / "config.json").read_text()) | {"use_cache": False}
    mine = {
        "tokenizer.json": b"{}",
        "README.md": b"mine",
        "config.json": json.dumps(config).encode(),
    }
    for name, data in mine.items():
        (out / name).write_bytes(data)
    written = (out / WEIGHTS).stat()
    run.train(steps=2)
    assert files(out) == plain[2] | mine
    assert (out / WEIGHTS).stat().st_mtime_ns == written.st_mtime_ns
    run.train()
    assert files(out) == plain[4] | mine
    assert not (tmp_path / "set-aside").exists()

    assert "set-aside" in run.train(export_dtype="fp32").log
    assert files(tmp_path / "set-aside/model") == {"config.json": mine["config.json"]}
    assert json.loads((out / "config.json").read_text())["dtype"] == "float32"
    assert (out / "README.md").read_text() == "mine"


@pytest.mark.parametrize("name", ["model", "model.tar"])
def test_another_runs_export_is_refused_while_it_exists_and_then_set_aside(plain, tmp_path, name):
    out = tmp_path / name
    small("first", export=out).train()
    second = small("second", export=out, lr=0.5)
    assert "another run" in second.refusal()
    shutil.rmtree("first")
    assert f"set-aside/{name}" in second.train().log
    assert files(tmp_path / "set-aside" / name) == plain[4] != files(out)


def test_export_replaces_only_an_earlier_step_of_the_same_run(trained, plain, tmp_path):
    out = tmp_path / "model"
    tessera("export", trained.checkpoint(1), out=out)
    (out / "tokenizer.json").write_text("{}")
    tessera("export", trained.checkpoint(3), out=out)
    assert files(out) == plain[3] | {"tokenizer.json": b"{}"}
    assert not (tmp_path / "set-aside").exists()
    tessera("export", trained.checkpoint(2), out=out)
    assert files(tmp_path / "set-aside/model") == plain[3]

    tuned = plain[2][WEIGHTS][:-2] + b"\1\2"
    (out / WEIGHTS).write_bytes(tuned)
    tessera("export", trained.checkpoint(4), out=out)
    assert (tmp_path / "set-aside/model.2" / WEIGHTS).read_bytes() == tuned
    assert files(out) == plain[4]


def test_hidden_names_beside_a_target_are_the_users(trained, tmp_path):
    hidden = [
        tmp_path / f".{n}.{end}" for n in ("model", "data") for end in ("partial", "replaced")
    ]
    for folder in hidden:
        folder.mkdir()
        (folder / "config.json").write_text("mine")
    for step in (1, 2):
        tessera("export", trained.checkpoint(step), out="model")
    assert ".data.partial holds config.json" in execute(prepare("data"), 2).stderr
    assert [files(folder) for folder in hidden] == [{"config.json": b"mine"}] * 4


@pytest.mark.parametrize(("name", "recorded"), [("m", True), ("m.tar", True), ("m", False)])
def test_a_roll_back_sets_the_abandoned_exports_aside(plain, tmp_path, name, recorded):
    out, aside = tmp_path / "out" / name, tmp_path / "out/set-aside"
    steps = {step: name.replace("m", f"m-step-{step:08}") for step in range(1, 5)}
    run = small("run", keep=0)
    run.train(export=out, export_every=1)
    if not recorded:
        (run.folder / "checkpoints/.exports.json").unlink()
    back = {"resume": run.checkpoint(2), "lr": 0.5}
    run.train(**back, stop_after=1)
    assert [step for step in steps if (out.parent / steps[step]).exists()] == [1, 2]
    assert (aside / name).exists() == recorded

    run.train(**back, export=out, export_every=1)
    wanted = {steps[3]: plain[3], steps[4]: plain[4], name: plain[4]}
    assert {path.name: files(path) for path in aside.iterdir()} == wanted
    tessera("export", run.folder, out="new")
    assert files(out) == files(out.parent / steps[4]) == files(tmp_path / "new") != plain[4]


def test_a_copy_of_a_run_rolls_back_without_the_originals_exports(tmp_path):
    small("run", export="out/m", export_every=2, keep=0).train()
    before = contents(tmp_path / "out")
    copy = small(shutil.copytree("run", "copy"), keep=0)
    copy.train(resume=copy.checkpoint(2), lr=0.5)
    assert contents(tmp_path / "out") == before


def test_a_checkpoint_is_kept_until_its_export_is_made(plain, tmp_path):
    run = small("run", export="out/m", export_every=1, keep=1)
    fault = Fault(tmp_path / "calls", "partial/" + WEIGHTS, "ENOSPC", 1, 1000)
    execute(fault.prefix + run.command(), 1)
    run.train()
    assert [files(path) for path in sorted(tmp_path.glob("out/m-*"))] == list(plain.values())


def test_a_signal_leaves_no_export_out(plain, group, tmp_path):
    run = small("run", export="out/m", export_every=1, keep=1)
    fault = Fault(tmp_path / "calls", "partial/config.json", "hold")
    process = group.start(fault.prefix + run.command(steps=10**6))
    fault.wait_until_held()
    wait_for(lambda: len(run.steps()) >= 4)
    deliver(children(process.pid)[0], signal.SIGTERM)
    fault.release()
    assert group.statuses() == [75]
    last = run.steps()[-1] + 1
    run.train(steps=last)
    assert names("out") == ["m", *(f"m-step-{step:08}" for step in range(1, last + 1))]
    assert files(tmp_path / "out/m-step-00000001") == plain[1]


@pytest.mark.parametrize("move", ["extend", "roll back"])
@pytest.mark.parametrize("watched", ["work/out", ".exports.json"])
def test_a_kill_at_any_move_does_not_change_the_exports(tmp_path, sample, move, watched):
    work = tmp_path / "work"
    run = small(work / "run", export=work / "out/m", export_every=2, keep=0)
    back = {"resume": run.checkpoint(2), "lr": 0.5}
    words = run.command(**back if move == "roll back" else {"steps": 6})

    def begin():
        shutil.rmtree(work, ignore_errors=True)
        run.train(max_shard_size="1MB")
        (work / "out/m/notes.txt").write_text("mine")

    begin()
    old = files(work / "out/m")
    counted = Fault(tmp_path / "calls", watched)
    execute(counted.prefix + words)
    wanted, new = contents(work / "out"), files(work / "out/m")
    for number in sample(changing_calls(counted), 5):
        begin()
        execute(Fault(tmp_path / "calls", watched, "kill", number).prefix + words, None)
        visible = {n: data for n, data in files(work / "out/m").items() if not n.startswith(".")}
        assert "config.json" not in visible or visible in (old, new)
        execute(words)
        assert contents(work / "out") == wanted


def test_half_replaced_shards_are_refused_until_prepare_has_run_again(tmp_path, sample):
    out = tmp_path / "data"
    for name, count in (("old.jsonl", 60), ("new.jsonl", 40)):
        rows = [json.dumps({"text": f"{name} {row} " * 10}) for row in range(count)]
        (tmp_path / name).write_text("\n".join(rows))
    first, second = (
        prepare(out, name, shard_tokens=2000, holdout=0.1, overwrite=True)
        for name in ("old.jsonl", "new.jsonl")
    )
    execute(first)
    old = files(out)
    counted = Fault(tmp_path / "calls", str(out))
    execute(counted.prefix + second)
    new = files(out)
    moves = [n for n in changing_calls(counted) if ".h5" in counted.calls()[n - 1]]
    for number in sample(moves, 6):
        execute(first)
        execute(Fault(tmp_path / "calls", str(out), "kill", number).prefix + second, None)
        if {n: data for n, data in files(out).items() if not n.startswith(".")} not in (old, new):
            assert "partly written" in small("run").refusal(data=out)
        execute(second)
        assert files(out) == new


def test_overwrite_sets_aside_what_prepare_did_not_write(tmp_path):
    out = tmp_path / "data"
    execute(prepare(out, add_token="<a>"))
    execute(prepare(out, add_token="<b>", overwrite=True))
    assert not (tmp_path / "set-aside").exists()
    mine = {"tokenizer/tokenizer.json": b"edited", "tokenizer/chat_template.jinja": b"added"}
    mine["tokens-000007.h5"] = b"no shard of ours"
    for name, data in mine.items():
        (out / name).write_bytes(data)
    assert "set-aside" in execute(prepare(out, overwrite=True)).stderr
    assert files(tmp_path / "set-aside/data") == mine
    assert names(out) == ["tokens-000000.h5"]


def access_of(path):
    info = path.stat()
    return info.st_mode, info.st_uid, info.st_gid, os.getxattr(path, ACL)


def make_private(path, mode):
    """The owner's alone, but for one user whom an ACL lets read."""
    entries = [(0x01, 7, -1), (0x02, 5, os.getuid()), (0x04, 0, -1), (0x10, 5, -1), (0x20, 0, -1)]
    os.setxattr(
        path, ACL, struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *e) for e in entries)
    )
    path.chmod(mode)
    return access_of(path)


def test_targets_keep_their_permissions(trained, tmp_path):
    model, data, archive = tmp_path / "model", tmp_path / "data", tmp_path / "model.tar"
    model.mkdir()
    data.mkdir()
    tessera("export", trained.checkpoint(1), out=archive)
    wanted = {path: make_private(path, 0o2750) for path in (model, data)}
    wanted[archive] = make_private(archive, 0o640)
    run = small("run", export=model, export_every=2).train(steps=2)
    wanted[model / WEIGHTS] = make_private(model / WEIGHTS, 0o640)
    run.train()
    tessera("export", trained.checkpoint(1), out=model)
    tessera("export", trained.checkpoint(2), out=archive)
    execute(prepare(data))
    execute(prepare(data, eos="none", overwrite=True))
    wanted[tmp_path / "set-aside/model"] = wanted[tmp_path / "model-step-00000002"] = wanted[model]
    assert {path: access_of(path) for path in wanted} == wanted


@pytest.mark.parametrize(("name", "written"), [("m", "config.json"), ("m.tar", "archive")])
def test_a_draft_that_replaces_something_is_private(trained, group, tmp_path, name, written):
    tessera("export", trained.checkpoint(1), out=name)
    fault = Fault(tmp_path / "calls", "partial/" + written, "hold")
    group.start(fault.prefix + command("export", trained.folder, out=name))
    fault.wait_until_held()
    (draft,) = tmp_path.rglob("*.partial")
    assert stat.S_IMODE(draft.stat().st_mode) == 0o700
    fault.release()
    assert group.statuses() == [0]


@pytest.mark.parametrize(
    ("mounting", "name"),
    [
        ("mount --bind disk root/vol", "root/vol"),
        ("mount --bind disk root/vol && cd root/vol", "."),
        (
            "mount -t tmpfs -o size=16k none root && mkdir root/vol && mount -o remount,ro root"
            " && mount --bind disk root/vol && mkdir -p disk/lost+found && ln -sfn root/vol link",
            "link",
        ),
    ],
    ids=["bound", "current", "linked"],
)
def test_a_mount_point_takes_exports_and_shards(trained, plain, tmp_path, mounting, name):
    def mounted(*commands):
        script = " && ".join([mounting, *map(shlex.join, commands)])
        execute(["unshare", "-rm", "bash", "-c", script])

    disk, text = tmp_path / "disk", tmp_path / "text.txt"
    disk.mkdir()
    (tmp_path / "root/vol").mkdir(parents=True)
    run = small(tmp_path / "run", export=name, export_every=2)
    again = command("export", trained.checkpoint(1), out=name)
    mounted(run.command(steps=2), run.command(), again)
    folders = {"vol-step-00000002/": 2, "vol-step-00000004/": 4, ".set-aside/vol/": 4, "": 1}
    wanted = {at + n: data for at, step in folders.items() for n, data in plain[step].items()}
    assert (files(disk), names("root")) == (wanted, ["vol"])

    shutil.rmtree(disk)
    disk.mkdir()
    mounted(
        prepare(name, text, eos="none"), prepare(name, text, overwrite=True), prepare(name, text)
    )
    execute(prepare("plain"))
    assert files(disk) == files(tmp_path / "plain")


def test_a_target_that_cannot_be_written_is_refused_before_any_work(tmp_path):
    (tmp_path / "link").symlink_to("nowhere/at/all")
    (tmp_path / "vol").mkdir()
    for target, cause in (("link", "leads nowhere"), ("vol", "can be written to")):
        for words in (small("run", export=target).command(), prepare(target)):
            script = "mount -t tmpfs -o ro none vol && " + shlex.join(words)
            assert cause in execute(["unshare", "-rm", "bash", "-c", script], 2).stderr
    assert names(tmp_path) == ["link", "text.txt", "vol"]


def test_a_run_writes_nothing_that_its_next_launch_would_read_as_data(tmp_path):
    (tmp_path / "corpus").mkdir()
    shutil.copy("text.txt", "corpus")
    run = small("corpus/run", data="corpus", export_every=1, stop_after=2)
    assert "lies in the data" in run.refusal(export="corpus/model")
    assert "lies in the data" in run.refusal(export="corpus/model", data="corpus/*")
    assert "lies in the data" in run.refusal(export="model", checkpoint_dir="corpus/saved")
    assert run.train(export="corpus/run/model").train(export="corpus/run/model").steps()[-1] == 4
    beside = small("run", data="corpus/*.txt", export="corpus/model", export_every=1, stop_after=2)
    assert beside.train().train().steps()[-1] == 4


def test_a_copy_of_a_run_leaves_the_original_s_exports_alone():
    first = Run("first", **SMALL, save_every=1, keep=0, export="m", export_every=2).train()
    exports = sorted(Path().glob("m*"))
    for export in exports:  # as on a file system without extended attributes
        with suppress(OSError):
            os.removexattr(export, "user.tessera")
    before = [contents(export) for export in exports]
    copy = Run(shutil.copytree(first.folder, "copy"), **SMALL)
    copy.train(resume=copy.checkpoint(1), lr=0.02)
    assert [contents(export) for export in exports] == before


def test_a_checkpoint_whose_export_is_blocked_is_kept_by_later_launches(plain):
    run = Run("run", **SMALL, save_every=1, keep=1).train(stop_after=2)
    blocked = Path("m-step-00000002")
    blocked.mkdir()
    (blocked / "notes.txt").write_text("mine")
    assert run.train(export="m", export_every=2).steps() == [2, 4]
    shutil.rmtree(blocked)
    run.train(export="m", export_every=2)
    assert (blocked / WEIGHTS).read_bytes() == plain[2][WEIGHTS]


def test_a_signal_does_not_cost_a_stopped_run_its_export(group, plain, tmp_path):
    run = Run("run", **SMALL, export="m", export_every=2, stop_after=2)
    fault = Fault(tmp_path / "calls", ".m-step-00000002", "hold")
    process = group.start(fault.prefix + run.command())
    fault.wait_until_held()
    wait_for(lambda: "stopped at step 2" in group.log())
    deliver(children(process.pid)[0], signal.SIGTERM)
    fault.release()
    assert group.statuses() == [0]
    assert Path("m-step-00000002", WEIGHTS).read_bytes() == plain[2][WEIGHTS]
