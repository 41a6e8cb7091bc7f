"""A run, a checkpoint or a model in a bucket serves as it does on a disk, by AWS's settings."""

import itertools

import pytest
from buckets import KEY, REGION, SECRET, Call, error
from product import assert_same_arrays, contents, errors, refusal, report, tessera

ODD_PREFIX = "a b+c/é%41&=?#"


def loss(job, model, env=None, **options):
    flags = {key: job[key] for key in ("data", "seq_len", "device", "threads", "precision")}
    return report("eval", model=model, env=env, **flags | options)["loss"]


def files(folder):
    return {path.relative_to(folder): data for path, data in contents(folder).items()}


@pytest.fixture
def stored(bucket, one_rank):
    return bucket.upload(one_rank.folder, "run")


@pytest.mark.sanitize
def test_every_command_reads_a_run_through_short_pages(job, bucket, one_rank, tmp_path):
    url, env = bucket.upload(one_rank.folder, ODD_PREFIX), bucket.env
    for name in ("a", "b", "c", "z"):
        bucket.put(f"{ODD_PREFIX}/checkpoints/{name}", b"")
    bucket.rule = Call.forward_in_short_pages
    (checkpoint,) = report("inspect", url, verify=True, env=env)["checkpoints"]
    assert (checkpoint["step"], checkpoint["verified"]) == (12, True)
    assert any("continuation-token" in call.query for call in bucket.calls)
    assert loss(job, url, env) == loss(job, one_rank.folder)
    tessera("export", url + "/", out=tmp_path / "theirs", env=env)
    tessera("export", one_rank.folder, out=tmp_path / "ours")
    assert files(tmp_path / "theirs") == files(tmp_path / "ours")


def test_a_model_in_a_bucket_trains_as_on_a_disk(job, bucket, one_rank, new_run):
    run = new_run(model=bucket.upload(job["model"], "model")).train(env=bucket.env)
    assert_same_arrays(run.state(), one_rank.state())


def test_a_rank_fetches_only_its_own_frames(bucket, new_run):
    parent = new_run(nproc=2, shard=2, save_every=6).train()
    url = bucket.upload(parent.checkpoint(6), "step-00000006")
    branch = new_run(nproc=2, shard=2, resume=url).train(env=bucket.env)
    assert_same_arrays(branch.state(), parent.state())
    size = sum(path.stat().st_size for path in parent.checkpoint(6).glob("shard-*"))
    assert size <= sum(call.sent for call in bucket.calls if "shard-" in call.key) < 1.25 * size


def test_failures_that_pass_are_outlasted(job, bucket, stored, one_rank):
    faults = itertools.cycle([error(503, "SlowDown"), None, error(500, "InternalError")])
    turns = itertools.count()
    bucket.rule = lambda call: call.forward() if next(turns) % 6 else next(faults)
    assert loss(job, stored, bucket.env) == loss(job, one_rank.folder)


def test_a_request_is_tried_as_often_as_aws_max_attempts_says(bucket, stored):
    bucket.rule = lambda _: error(503, "SlowDown")
    log = tessera("inspect", stored, env=bucket.env | {"AWS_MAX_ATTEMPTS": 3}, status=1).stderr
    assert "SlowDown" in errors(log)[0]
    assert len(bucket.calls) == 3


@pytest.mark.parametrize(
    "fault", [None, error(403, "AccessDenied"), error(404, "NoSuchBucket"), (404, [], b"")]
)
def test_a_failure_to_read_is_not_taken_for_damage(bucket, new_run, fault):
    url = bucket.upload(new_run(save_every=6).train().folder, "run")
    bucket.rule = lambda call: fault if "12/shard" in call.key else call.forward()
    branch = new_run(resume=url).train(status=1, env=bucket.env | {"AWS_MAX_ATTEMPTS": 1})
    assert "skipping" not in branch.log
    assert not branch.folder.exists()


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "wrong-secret"}, "AWS_SECRET_ACCESS_KEY"),
        ({"AWS_ACCESS_KEY_ID": "nobody"}, "AWS_ACCESS_KEY_ID"),
        ({"AWS_ACCESS_KEY_ID": ""}, "no credentials"),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_WEB_IDENTITY_TOKEN_FILE": "t"}, "WEB_IDENTITY"),
        ({"AWS_PROFILE": "absent"}, "AWS_PROFILE"),
        ({"AWS_ENDPOINT_URL_S3": "127.0.0.1"}, "AWS_ENDPOINT_URL"),
        ({"AWS_MAX_ATTEMPTS": "few"}, "AWS_MAX_ATTEMPTS"),
    ],
)
def test_settings_that_cannot_work_are_refused_by_name(bucket, changes, words):
    message = refusal("inspect", bucket.url("run"), env=bucket.env | changes)
    assert words in message
    assert SECRET not in message
    assert "wrong-secret" not in message


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("s3://absent/run", "NoSuchBucket"),
        ("s3://{}/nothing", "no checkpoint"),
        ("s3://", "names no bucket"),
        ("s3://{}/a/../run", ".."),
        ("s3://me:hush@{}/run", "AWS_ACCESS_KEY_ID"),
    ],
)
def test_a_url_that_leads_nowhere_is_refused(bucket, url, words):
    message = refusal("inspect", url.format(bucket.name), env=bucket.env)
    assert words in message
    assert "hush" not in message


def test_a_profile_gives_temporary_keys_and_the_endpoint(bucket, stored, tmp_path):
    role = {"RoleArn": "arn:aws:iam::000000000000:role/any", "RoleSessionName": "test"}
    keys = bucket.server.connect("sts").assume_role(**role)["Credentials"]
    (tmp_path / "credentials").write_text(
        f"[default]\naws_access_key_id = nobody\n\n[spot]\n# aws_session_token = old\n"
        f"aws_access_key_id={keys['AccessKeyId']}\r\naws_session_token = {keys['SessionToken']}\n"
        f"aws_secret_access_key = {keys['SecretAccessKey']}"
    )
    (tmp_path / "config").write_text(
        f"[profile spot]\nservices = own\nregion = {REGION}\n[profile spot2]\nrole_arn = a\n"
        f"[services own]\ns3 =\n  endpoint_url = {bucket.env['AWS_ENDPOINT_URL']}/\n"
    )
    env = bucket.env | {
        "AWS_ACCESS_KEY_ID": "",
        "AWS_SECRET_ACCESS_KEY": "",
        "AWS_ENDPOINT_URL": "",
        "AWS_SHARED_CREDENTIALS_FILE": tmp_path / "credentials",
        "AWS_CONFIG_FILE": tmp_path / "config",
    }
    assert report("inspect", stored, env=env | {"AWS_PROFILE": "spot"})["checkpoints"]
    assert all(KEY not in call.headers["authorization"] for call in bucket.calls)
    assert "role_arn" in refusal("inspect", stored, env=env | {"AWS_PROFILE": "spot2"})


def test_the_server_corrects_a_wrong_region(bucket, stored):
    assert report("inspect", stored, env=bucket.env | {"AWS_REGION": ""})["checkpoints"]
    assert sum(REGION not in call.headers["authorization"] for call in bucket.calls) <= 1
