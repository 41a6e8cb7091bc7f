"""An export to a bucket is the one that a disk gets, and spares what a disk's would."""

import io
import tarfile

import pytest
from buckets import BucketRun, Call, Hold, error, writes
from product import command, errors, refusal, tessera


def on_disk(source, folder, **options):
    tessera("export", source, out=folder, **options)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def exported(one_rank, tmp_path_factory):
    return on_disk(one_rank.folder, tmp_path_factory.mktemp("exported") / "model")


@pytest.mark.sanitize
def test_a_run_exports_on_its_way_and_at_its_end_from_any_host(job, bucket, exported, tmp_path):
    flags = {"export": bucket.url("model"), "export_every": 6, "keep": 1}
    run = BucketRun(bucket, tmp_path / "out", **job | flags)
    run.train(stop_after=7).lose_host().train()
    assert bucket.contents("model/") == bucket.contents("model-step-00000012/") == exported
    assert bucket.contents("model-step-00000006/").keys() == exported.keys()
    assert not [key for key in bucket.listed() if "partial" in key or "lock" in key]

    bucket.put("model/README.md", b"mine")
    before = bucket.contents()
    assert "already holds" in run.lose_host().train().log
    assert bucket.contents() == before
    other = BucketRun(bucket, tmp_path / "other", "other", **job | flags)
    assert "the export of another run" in other.refusal()


def test_a_roll_back_sets_abandoned_exports_aside(job, bucket, exported, tmp_path):
    flags = {"export": bucket.url("model"), "export_every": 6, "keep": 0}
    run = BucketRun(bucket, tmp_path / "out", **job | flags).train()
    bucket.put("model/README.md", b"mine")
    run.lose_host().train(resume=run.url(6), reset="optimizer")
    assert bucket.contents("set-aside/model/") == exported
    assert bucket.contents("set-aside/model-step-00000012/") == exported
    assert bucket.contents("model/") == bucket.contents("model-step-00000012/") | {
        "README.md": b"mine"
    }
    assert bucket.get("model/model.safetensors") != exported["model.safetensors"]


@pytest.mark.parametrize("answer", [None, error(501, "NotImplemented"), (405, [], b"")])
def test_a_server_that_cannot_copy_takes_exports_and_roll_backs(
    job, bucket, exported, tmp_path, answer
):
    def refusing(call):
        return answer if "x-amz-copy-source" in call.headers else call.forward()

    bucket.rule = refusing if answer else Call.forward_ignoring_copies
    flags = {"export": bucket.url("model"), "save_every": 6}
    run = BucketRun(bucket, tmp_path / "out", **job | flags).train()
    last = bucket.contents("run/step-00000012/")
    assert bucket.contents("model/") == exported
    run.train(resume=run.url(6), reset="optimizer")
    assert bucket.contents("run/set-aside/step-00000012/") == last
    assert bucket.contents("set-aside/model/") == exported


def test_an_empty_object_from_an_ignored_copy_is_not_taken_for_the_file(
    job, bucket, one_rank, group
):
    tessera("export", job["model"], out=bucket.url("model"), env=bucket.env)
    old = bucket.contents("model/")
    bucket.rule = hold = Hold(
        lambda call: writes("set-aside/model/")(call) and call.body, Call.forward_ignoring_copies
    )
    process = group.start(command("export", one_rank.folder, out=bucket.url("model")), bucket.env)
    hold.wait()
    process.kill()
    process.wait()
    hold.released.set()
    assert b"" in bucket.contents("set-aside/model/").values()
    tessera("export", one_rank.folder, out=bucket.url("model"), env=bucket.env)
    assert bucket.contents("set-aside/model/") == old


@pytest.mark.sanitize
def test_an_archive_and_a_whole_bucket_are_targets_too(bucket, one_rank, exported):
    for _ in range(2):
        tessera("export", one_rank.folder, out=bucket.url(""), env=bucket.env)
    assert {k: v for k, v in bucket.contents().items() if k[0] != "."} == exported
    for dtype in ("fp32", None):
        tessera("export", one_rank.folder, out=bucket.url("m.tgz"), dtype=dtype, env=bucket.env)
    with tarfile.open(fileobj=io.BytesIO(bucket.get("m.tgz"))) as archive:
        assert {item.name: archive.extractfile(item).read() for item in archive} == exported
    assert not bucket.listed("set-aside")


@pytest.mark.parametrize(
    ("target", "key"), [("model", "model/model.safetensors"), ("m.zip", "m.zip"), ("m", "m")]
)
def test_what_export_did_not_write_is_never_replaced(bucket, one_rank, new_run, target, key):
    bucket.put(key, b"mine")
    assert target in refusal("export", one_rank.folder, out=bucket.url(target), env=bucket.env)
    assert target in new_run(export=bucket.url(target)).refusal(env=bucket.env)
    assert bucket.contents() == {key: b"mine"}


def test_an_export_spares_the_model_and_the_checkpoints(job, bucket, one_rank, tmp_path):
    model = bucket.url("model")
    tessera("export", one_rank.folder, out=model, env=bucket.env)
    run = BucketRun(bucket, tmp_path / "out", **job | {"model": model})
    for target in ("model/", "run", "run/step-00000012", "run/metrics", ""):
        assert "--export" in run.refusal(export=bucket.url(target))


def test_a_target_that_cannot_be_written_is_refused_before_step_1(bucket, new_run):
    bucket.rule = lambda call: error(403, "AccessDenied") if writes("")(call) else call.forward()
    assert "AccessDenied" in new_run(export=bucket.url("model")).refusal(env=bucket.env)


@pytest.mark.parametrize("lists_all", [True, False])
def test_keys_that_are_limited_to_prefixes_serve(job, bucket, exported, tmp_path, lists_all):
    bucket.limit_keys(["run", "base"], lists_all)
    flags = {"model": bucket.upload(job["model"], "base"), "export_every": 6}
    run = BucketRun(bucket, tmp_path / "out", **job | flags, export=bucket.url("run/model"))
    run.train(stop_after=7).lose_host().train()
    assert bucket.contents("run/model/") == exported
    assert on_disk(bucket.url("run"), tmp_path / "model", env=bucket.env) == exported
    run.train(resume=run.url(6), reset="optimizer")
    assert bucket.contents("run/set-aside/model/") == exported


@pytest.mark.parametrize("lists_all", [True, False])
@pytest.mark.parametrize("taken", [True, False])
def test_an_export_with_no_room_beside_it_is_refused_with_a_name_that_works(
    job, bucket, one_rank, exported, tmp_path, lists_all, taken
):
    target, remedy = bucket.url("model"), bucket.url("model/final")
    if taken:
        tessera("export", job["model"], out=target, env=bucket.env)
    bucket.limit_keys(["run", "model"], lists_all)
    assert remedy in BucketRun(bucket, tmp_path / "out", **job).refusal(export=target)
    assert remedy in refusal("export", one_rank.folder, out=target, env=bucket.env)
    tessera("export", one_rank.folder, out=remedy, env=bucket.env)
    assert bucket.contents("model/final/") == exported


@pytest.mark.parametrize(
    ("method", "ending"),
    [
        ("PUT", "partial/model.safetensors"),
        ("DELETE", "model/model.safetensors"),
        ("DELETE", "partial/model.safetensors"),
    ],
)
def test_a_kill_loses_neither_the_old_export_nor_the_new(
    job, bucket, one_rank, exported, group, method, ending
):
    tessera("export", job["model"], out=bucket.url("model"), env=bucket.env)
    old = bucket.contents("model/")
    bucket.rule = hold = Hold(lambda call: call.method == method and call.key.endswith(ending))
    process = group.start(command("export", one_rank.folder, out=bucket.url("model")), bucket.env)
    hold.wait()
    process.kill()
    process.wait()
    hold.released.set()
    assert bucket.contents("model/") == old or "model/config.json" not in bucket.listed()
    tessera("export", one_rank.folder, out=bucket.url("model"), env=bucket.env)
    assert bucket.contents("model/") == exported
    assert bucket.contents("set-aside/model/") == old


def test_an_adapter_is_exported_and_used_from_a_bucket(job, bucket, new_run, tmp_path):
    run = new_run(lora_rank=2, export=bucket.url("lora"), export_format="adapter")
    assert not errors(run.train(env=bucket.env).log)
    assert bucket.contents("lora/") == on_disk(run.folder, tmp_path / "lora", format="adapter")
    merged = on_disk(job["model"], tmp_path / "merged", adapter=bucket.url("lora"), env=bucket.env)
    assert merged == on_disk(job["model"], tmp_path / "again", adapter=tmp_path / "lora")
