"""With its checkpoints in a bucket, a run needs nothing of any disk to carry on."""

import itertools
import json
import random
import shutil
import signal

import checkpoint_format
import pytest
import reference
from buckets import SECRET, BucketRun, Call, Hold, error, writes
from product import (
    PATIENCE,
    Run,
    assert_same_arrays,
    contents,
    errors,
    free_port,
    report,
    wait_for,
)

ENDLESS = {"steps": 10**6}


@pytest.fixture
def run(job, bucket, tmp_path):
    return BucketRun(bucket, tmp_path / "out", **job | {"save_every": 2})


def assert_ends_as(run, unbroken):
    assert run.history() == unbroken.history()
    assert_same_arrays(run.state(), unbroken.state())


@pytest.fixture(scope="module")
def wide(job, tmp_path_factory):
    """Each of two ranks has a shard of two parts."""
    model = reference.make_model(tmp_path_factory.mktemp("wide"), intermediate_size=8192)
    return job | {"model": model, "steps": 6, "save_every": 2, "keep": 2, "seq_len": 8}


def test_a_run_outlasts_its_server_its_hosts_and_their_disks(wide, bucket, group, tmp_path):
    unbroken = Run(tmp_path / "unbroken", **wide, nproc=2).train()
    run = BucketRun(bucket, tmp_path / "host-0/out", **wide)
    chance = random.Random(0)

    def flaky(call):
        return error(503, "SlowDown") if chance.random() < 0.1 else call.forward_in_short_pages()

    def launch():
        meeting = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        for rank in range(2):
            words = run.command(out=tmp_path / f"host-{rank}/out")
            group.start(words, bucket.env | meeting | {"RANK": rank})

    def second_part_of(step):
        return lambda call: f"step-{step:08}" in call.key and call.query.get("partNumber") == "2"

    later = Hold(second_part_of(6), flaky)
    bucket.rule = first = Hold(second_part_of(4), later)
    launch()
    first.wait()
    bucket.server.kill()
    first.released.set()
    bucket.server.start()
    later.wait()
    for process in group:
        process.kill()
    group.statuses()
    later.released.set()
    assert "was not saved" not in group.log()
    assert run.steps() == [2, 4]
    assert bucket.unfinished_uploads()

    shutil.rmtree(tmp_path / "host-0")
    launch()
    assert group.statuses()[2:] == [0, 0], group.log()
    assert_ends_as(run, unbroken)
    assert run.steps() == [4, 6]
    assert not (tmp_path / "host-1").exists()
    assert not bucket.unfinished_uploads()
    assert any("continuation-token" in call.query for call in bucket.calls)


def test_replies_that_are_lost_or_lie_cost_no_save(wide, bucket, tmp_path):
    def flip(call):
        call.body = call.body[:-1] + bytes([call.body[-1] ^ 1])
        return call.forward()

    def lose(call):
        call.forward()

    faults = {
        "begin": [lose],
        "part": [flip, lose],
        "complete": [lambda _: error(200, "InternalError"), lambda _: (200, [], b" \n"), lose],
        "manifest.json": [flip, lose],
        ".lock": [lose],
    }

    def rule(call):
        kinds = {"uploads": "begin", "partNumber": "part", "uploadId": "complete"}
        kind = next((kinds[k] for k in kinds if k in call.query), call.key.split("/")[-1])
        is_due = call.method in ("PUT", "POST") and faults.get(kind)
        return faults[kind].pop(0)(call) if is_due else call.forward()

    bucket.rule = rule
    run = BucketRun(bucket, tmp_path / "out", **wide | {"steps": 2}).train()
    assert not any(faults.values())
    assert report("inspect", run.folder, verify=True, env=bucket.env)["checkpoints"][0]["verified"]
    assert not bucket.unfinished_uploads()


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_an_upload_that_the_server_forgets_is_written_again(wide, bucket, tmp_path, mode):
    due = [
        lambda call: "shard-" in call.key and call.query.get("partNumber") == "2",
        lambda call: "shard-" in call.key and call.method == "POST",
        lambda call: call.key.endswith("safetensors"),
    ]

    def rule(call):
        if "uploadId" in call.query and call.method != "DELETE" and due and due[0](call):
            due.pop(0)
            upload = {"Key": call.key, "UploadId": call.query["uploadId"]}
            bucket.client.abort_multipart_upload(Bucket=bucket.name, **upload)
        return call.forward()

    bucket.rule = rule
    flags = wide | {"steps": 3, "save_mode": mode, "export_dtype": "fp32"}
    run = BucketRun(bucket, tmp_path / "out", **flags).train(export=bucket.url("model"))
    unbroken = Run(tmp_path / "unbroken", **flags).train(export=tmp_path / "model")
    assert not due
    assert_same_arrays(run.state(2), checkpoint_format.read(unbroken.checkpoint(2)))
    assert bucket.contents("model/") == {p.name: p.read_bytes() for p in tmp_path.glob("model/*")}


def test_a_server_with_bare_404s_and_no_listing_of_uploads_serves(wide, bucket, tmp_path):
    def asks_for_uploads(call):
        return call.method == "GET" and "uploads" in call.query

    def rule(call):
        if asks_for_uploads(call):
            return 200, [], b"<ListBucketResult><IsTruncated>false</IsTruncated></ListBucketResult>"
        reply = call.forward()
        return (404, [], b"") if reply[0] == 404 else reply

    bucket.rule = rule
    run = BucketRun(bucket, tmp_path / "out", **wide | {"steps": 2}).train(stop_after=1)
    run.lose_host().train(export=bucket.url("model"))
    assert run.steps() == [1, 2]
    assert bucket.listed("model/config.json")
    asked = [call.query["prefix"] for call in bucket.calls if asks_for_uploads(call)]
    assert len(asked) == len(set(asked)) > 0


def test_a_server_that_forgets_every_upload_fails_the_save(wide, bucket, tmp_path):
    lost = error(404, "NoSuchUpload")
    bucket.rule = lambda call: lost if "partNumber" in call.query else call.forward()
    run = BucketRun(bucket, tmp_path / "out", **wide | {"steps": 1}).train(1)
    assert "NoSuchUpload" in errors(run.log)[0]


@pytest.mark.sanitize
def test_the_manifest_is_written_last_and_deleted_first(run, bucket, one_rank, tmp_path):
    run.train(keep=1, keep_every=5)
    assert_ends_as(run, one_rank)
    assert run.steps() == [5, 10, 12]
    for step, method, place in [(12, "PUT", -1), (8, "DELETE", 0)]:
        keys = [c.key for c in bucket.calls if c.method == method and f"n/step-{step:08}/" in c.key]
        assert len(keys) > 1
        assert keys[place].endswith("manifest.json")
    assert {key.split("/")[1] for key in bucket.listed()} == {
        ".lineage.json",
        "metrics",
        *(f"step-{step:08}" for step in run.steps()),
    }
    stored = [*bucket.contents().values(), *filter(None, contents(run.folder).values())]
    assert not any(SECRET.encode() in data for data in [*stored, run.log.encode()])
    copy = bucket.download("run", tmp_path / "synced")
    assert len(report("inspect", copy, verify=True)["checkpoints"]) == 3


def test_training_goes_on_while_a_shard_is_uploaded(run, bucket, group):
    bucket.rule = hold = Hold(writes("shard-"))
    group.start(run.command(save_every=5), bucket.env)
    hold.wait()
    wait_for(lambda: len(run.metrics()) > 7)
    assert run.steps() == []
    hold.released.set()
    assert group.statuses() == [0]


def test_a_failed_save_keeps_the_last_and_leaves_nothing_behind(run, bucket, one_rank):
    denied = writes("step-00000004/manifest")
    bucket.rule = lambda call: error(403, "AccessDenied") if denied(call) else call.forward()
    assert "AccessDenied" in errors(run.train(1, keep=1, stop_after=4).log)[0]
    assert run.steps() == [2]
    assert_ends_as(run.lose_host().train(keep=1, save_every=3), one_rank)
    assert not bucket.listed("run/step-00000004")


def test_a_damaged_checkpoint_is_skipped_and_set_aside(run, bucket, one_rank):
    run.train(stop_after=6, save_every=4)
    bucket.client.delete_object(Bucket=bucket.name, Key="run/step-00000006/shard-00000.zst")
    assert "skipping" in run.lose_host().train(save_every=0).log
    assert_ends_as(run, one_rank)
    assert bucket.listed("run/set-aside/step-00000006/manifest.json")


def test_bytes_damaged_on_their_way_are_fetched_again(job, bucket, tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(map(str, range(3000))))
    flags = {"model": "tiny", "data": tmp_path / "text.txt", "tokenizer": "bytes", "steps": 2}
    run = BucketRun(bucket, tmp_path / "out", **job | flags).train(stop_after=1)
    flipped = set()

    def flip_each_once(call):
        status, headers, body = call.forward()
        part = call.key, call.headers.get("range")
        if call.key.startswith("run/step-") and status == 206 and part not in flipped:
            flipped.add(part)
            at = len(body) // 2
            body = body[:at] + bytes([body[at] ^ 0x40]) + body[at + 1 :]
        return status, headers, body

    bucket.rule = flip_each_once
    (checkpoint,) = report("inspect", run.folder, verify=True, env=bucket.env)["checkpoints"]
    assert checkpoint["verified"]
    assert {key.split("/")[2] for key, _ in flipped} == {
        "manifest.json",
        "shard-00000.zst",
        "tokenizer",
    }
    flipped.clear()
    assert "skipping" not in run.lose_host().train().log
    assert run.steps() == [1, 2]
    assert not bucket.listed("run/set-aside")


def test_a_stalled_upload_ends_when_the_job_fails(run, bucket, group):
    bucket.rule = hold = Hold(writes("shard-00000"))
    group.start_ranks(run.command(**ENDLESS), 2, bucket.env)
    hold.wait()
    group[1].kill()
    assert group[0].wait(PATIENCE) == 1
    hold.released.set()
    assert not any(map(writes("manifest"), bucket.calls))


def test_what_tessera_did_not_write_stays(run, bucket):
    run.train(stop_after=2)
    theirs = {"notes", "step-00000002/notes", "step-00000001/shard-00000.zst", "best.txt"}
    for name in [*theirs, "step-00000006/notes"]:
        bucket.put(f"run/{name}", b"mine")
    run.train(keep=1)
    assert run.steps() == [2, 12]
    kept = {name for name, data in bucket.contents("run/").items() if data == b"mine"}
    assert kept == theirs | {"set-aside/step-00000006/notes"}


@pytest.mark.sanitize
def test_a_roll_back_sets_history_aside_once_on_whatever_host(run, bucket):
    before = run.train(keep=0, save_every=4).lose_host().bucket.contents("run/")
    back = {"keep": 0, "save_every": 4, "resume": run.url(4), "lr": 1e-3, "accept_changes": True}
    bucket.calls.clear()
    run.train(**back, stop_after=2)
    assert sum(call.sent for call in bucket.calls if "12/shard" in call.key) < 1000
    run.lose_host().train(**back)
    assert run.column("step") == list(range(1, 13))
    assert run.steps() == [4, 6, 8, 12]
    aside = bucket.contents("run/set-aside/")
    assert before["metrics/part-000000"].endswith(aside.pop("metrics-1.jsonl"))
    assert aside == {
        k: v for k, v in before.items() if k[:13] in ("step-00000008", "step-00000012")
    }
    assert bucket.get("run/metrics/part-000000") == (run.folder / "metrics.jsonl").read_bytes()


def test_a_kill_in_a_roll_back_loses_nothing(run, bucket, group):
    before = run.train(keep=0, save_every=4).bucket.contents("run/step-00000008/")
    back = {"keep": 0, "resume": run.url(4), "reset": "optimizer"}
    for chosen in (
        writes("set-aside/step-00000008/manifest"),
        lambda call: call.method == "DELETE" and call.key.startswith("run/step-00000008/shard"),
    ):
        bucket.rule = hold = Hold(chosen)
        process = group.start(run.command(**back), bucket.env)
        hold.wait()
        process.kill()
        process.wait()
        hold.released.set()
    run.train(**back)
    assert bucket.contents("run/set-aside/step-00000008/") == before
    assert not bucket.listed("run/set-aside/step-00000008.")


def test_a_kill_at_any_write_changes_nothing_in_the_end(job, bucket, group, sample, tmp_path):
    def new_run(name):
        flags = {"steps": 4, "save_every": 2, "keep": 1, "export": bucket.url(f"{name}/model")}
        return BucketRun(bucket, tmp_path / name, f"{name}/run", **job | flags)

    def is_write(call):
        return call.method != "GET" and not call.key.endswith(".lock")

    def outcome(run):
        """Manifests and records name their run. One that has finished deletes nothing more."""
        spared = ("run/set-aside", *(f"run/step-{step:08}" for step in run.steps()[:-1]))
        objects = bucket.contents(f"{run.folder.name}/").items()
        kept = {key: data for key, data in objects if not key.startswith(spared)}
        return {key: key.endswith(("zst", "safetensors")) and data for key, data in kept.items()}

    unbroken = new_run("unbroken").train()
    for number in sample(range(sum(map(is_write, bucket.calls))), 4):
        run, turns = new_run(f"killed-{number}"), itertools.count(-number)
        bucket.rule = hold = Hold(lambda call, turns=turns: is_write(call) and next(turns) == 0)
        process = group.start(run.command(), bucket.env)
        hold.wait()
        process.kill()
        process.wait()
        hold.released.set()
        shutil.rmtree(run.folder, ignore_errors=True)
        assert run.train().history() == unbroken.history(), number
        assert outcome(run) == outcome(unbroken), number


def test_a_long_history_comes_back_whole_to_an_old_host(run, bucket, tmp_path):
    long = {"steps": 1500, "seq_len": 2, "global_batch": 1, "save_every": 250}
    run.train(**long, stop_after=100)
    old = shutil.copytree(run.folder, tmp_path / "old", symlinks=True)
    with (old / "metrics.jsonl").open("a") as file:
        file.write('{"step": 101, "loss": 0}\n')
    run.lose_host().train(**long, stop_after=1300)
    whole = (run.folder / "metrics.jsonl").read_bytes()
    old.rename(run.lose_host().folder)
    bucket.calls.clear()
    run.train(**long)
    assert (run.folder / "metrics.jsonl").read_bytes().startswith(whole)
    assert run.column("step") == list(range(1, 1501))
    assert '"loss": 0}' in (run.folder / "set-aside/metrics-1.jsonl").read_text()
    assert not any(map(writes("metrics/part-000000"), bucket.calls))
    parts = bucket.contents("run/metrics/")
    assert b"".join(parts.values()) == (run.folder / "metrics.jsonl").read_bytes()


def test_a_save_takes_as_many_requests_however_many_are_kept(run, bucket):
    bucket.rule = Call.forward_in_short_pages
    run.train(steps=16, save_every=1, keep=100, save_mode="sync")
    calls = [call for call in bucket.calls if not call.key.endswith(".lock")]
    commits = [i for i, call in enumerate(calls) if writes("manifest")(call)]
    assert len({later - earlier for earlier, later in itertools.pairwise(commits)}) == 1


def test_the_best_step_is_kept_and_found(job, run, bucket, tmp_path):
    other = reference.make_tokens(tmp_path / "other.npy", count=500, seed=1)
    flags = {"eval_data": other, "eval_every": 2, "keep_best": True, "keep": 1, "lr": 0.03}
    run.train(**flags, stop_after=6).lose_host().train(**flags)
    scores = {line["step"]: line["eval_loss"] for line in run.metrics() if "eval_loss" in line}
    best = min(scores, key=scores.get)
    assert run.steps() == [best, 12]
    for path in (bucket.url("run/best"), run.folder / "checkpoints/best"):
        assert report("inspect", path, env=bucket.env)["checkpoints"][0]["step"] == best


def test_lora_resumes_on_a_base_in_the_bucket(job, run, bucket, new_run):
    lora = {"lora_rank": 2, "model": bucket.upload(job["model"], "base")}
    run.train(**lora, stop_after=5).lose_host().train(**lora)
    assert_ends_as(run, new_run(lora_rank=2).train())


def test_each_host_prepares_text_for_itself(job, bucket, group, tmp_path):
    text = " ".join(map(str, range(3000)))
    flags = {"model": "tiny", "data": "text.txt", "seq_len": 16, "global_batch": 3, "steps": 4}
    flags = job | flags | {"tokenizer": "bytes", "shard": 3}

    def launch(name, **changes):
        """Two hosts, of two ranks and of one, whose copies of the text differ in their times."""
        meeting = {"WORLD_SIZE": 3, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        for rank, (host, local, size) in enumerate([(0, 0, 1), (1, 0, 2), (1, 1, 2)]):
            folder = tmp_path / f"{name}-{host}"
            if not local:
                folder.mkdir()
                (folder / "text.txt").write_text(text)
            words = ["env", "-C", folder, *BucketRun(bucket, "out", **flags).command(**changes)]
            place = {"RANK": rank, "LOCAL_RANK": local, "LOCAL_WORLD_SIZE": size}
            group.start(words, bucket.env | meeting | place)
        assert not any(group.statuses()), group.log()
        return BucketRun(bucket, tmp_path / f"{name}-0/out")

    launch("old", stop_after=2).lose_host()
    run = launch("new")
    unbroken = Run(tmp_path / "unbroken", **flags | {"data": tmp_path / "new-0/text.txt"})
    assert_ends_as(run, unbroken.train(nproc=3))
    assert [path.name for path in (tmp_path / "new-1/out").iterdir()] == ["data"]


def test_a_live_job_keeps_its_prefix_and_a_frozen_one_loses_it(run, bucket, group, tmp_path):
    endless = ENDLESS | {"save_every": 10**5}
    first = group.start(run.command(**endless), bucket.env)
    wait_for(run.metrics)
    second = BucketRun(bucket, tmp_path / "second", **run.options)
    assert "another job is running" in errors(second.train(2, **endless).log)[0]

    def aged(call):
        status, headers, body = call.forward()
        return status, [*headers, ("Last-Modified", "Mon, 01 Jan 2024 00:00:00 GMT")], body

    first.send_signal(signal.SIGSTOP)
    bucket.rule = aged
    holder = group.start(second.command(**endless), bucket.env)
    wait_for(second.metrics)
    first.send_signal(signal.SIGCONT)
    assert first.wait(PATIENCE) == 1
    assert "has taken" in group.log(0)
    holder.terminate()
    assert holder.wait(PATIENCE) == 75
    assert second.steps() == [second.status()["step"]]
    assert "run/.lock" not in bucket.listed()


def test_a_dead_hosts_lock_is_waited_out(run, bucket):
    holder = {"token": "0" * 15 + "1", "host": "gone", "space": "another", "process": 1}
    bucket.put("run/.lock", json.dumps(holder).encode())
    assert "sign of life from its job on gone" in run.train().log


def test_a_run_moves_from_a_disk_into_a_bucket(run, bucket, one_rank):
    on_disk = Run(run.folder, **run.options | {"checkpoint_dir": None}).train(stop_after=5)
    bucket.upload(on_disk.folder, "copy")
    bucket.upload(on_disk.folder / "checkpoints", "run")
    shutil.rmtree(on_disk.folder / "checkpoints")
    assert "copy/checkpoints" in run.refusal(checkpoint_dir=bucket.url("copy"))
    run.train(stop_after=2).train(checkpoint_dir=None, stop_after=2)
    assert_ends_as(run.lose_host().train(), one_rank)


def test_the_same_command_carries_on_from_another_working_folder(
    run, bucket, group, one_rank, tmp_path
):
    for name, stop_after in (("first", 5), ("second", 3), ("first", None)):
        (tmp_path / name).mkdir(exist_ok=True)
        words = ["env", "-C", tmp_path / name, *run.command(out="out", stop_after=stop_after)]
        assert group.start(words, bucket.env).wait(PATIENCE) == 0, group.log()
    assert_ends_as(BucketRun(bucket, tmp_path / "first/out"), one_rank)


def test_another_runs_prefix_is_refused(run, bucket, tmp_path):
    run.train(stop_after=2)
    assert "holds the checkpoints of the run" in run.refusal(out=tmp_path / "other")
    assert "keeps its checkpoints in" in run.refusal(checkpoint_dir=bucket.url("elsewhere"))


@pytest.mark.parametrize(
    ("method", "text"), [("PUT", ""), ("PUT", "rank-1"), ("GET", "rank-1"), ("DELETE", "rank-")]
)
def test_a_bucket_that_cannot_take_a_save_is_refused_before_step_1(run, bucket, method, text):
    bucket.rule = lambda call: (
        error(403, "AccessDenied") if call.method == method and text in call.key else call.forward()
    )
    assert "AccessDenied" in errors(run.train(2, nproc=2).log)[0]
    assert not run.metrics()


def test_a_bucket_out_of_reach_is_never_taken_for_an_empty_one(run, bucket, sample):
    """Whichever one request of a restart fails, the restart fails or carries on."""
    impatient = {"AWS_MAX_ATTEMPTS": 1}
    run.train(stop_after=4, keep=0).lose_host()
    before = bucket.contents()
    bucket.calls.clear()
    run.train(stop_after=1, keep=0).lose_host()
    calls = next(i for i, call in enumerate(bucket.calls) if writes("step-00000005")(call))
    for failing in sample(range(calls), 12):
        for key in set(bucket.listed()) - before.keys():
            bucket.client.delete_object(Bucket=bucket.name, Key=key)
        bucket.put("run/metrics/part-000000", before["run/metrics/part-000000"])
        turns = itertools.count()
        bucket.rule = lambda call, turns=turns, failing=failing: (
            error(500, "InternalError") if next(turns) == failing else call.forward()
        )
        run.train(None, impatient, stop_after=1, keep=0)
        assert errors(run.log) or run.column("step") == [1, 2, 3, 4, 5], failing
        assert "skipping" not in run.log
        now = bucket.contents()
        assert all(now[key].startswith(data) for key, data in before.items()), failing
        shutil.rmtree(run.folder, ignore_errors=True)


def test_the_plan_counts_the_parts_of_an_upload(job):
    flags = {"model": "gpt2-124m", "device": "cpu"}
    on_disk = report("plan", **flags)["host_bytes"]
    in_bucket = report("plan", **flags, checkpoint_dir="s3://any/run", out="out")["host_bytes"]
    assert 32 << 20 <= in_bucket - on_disk <= 64 << 20
