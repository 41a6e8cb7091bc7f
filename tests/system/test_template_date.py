"""A template is given the day on which the work began, whenever it is carried on."""

import shutil
from datetime import datetime, timedelta, timezone

import pytest
from corpora import Bench, lines, stored
from pipelines import documents
from product import Fault, assert_identical, execute, report
from test_chat import CHATML, make_tokenizer, turns

# It is never the same day in these two.
EARLY, LATE = {"TZ": "WEST12"}, {"TZ": "EAST-13"}
ROWS = lines({"messages": turns(f"Twice {n}?", str(2 * n))} for n in range(30))


def day(hours):
    return datetime.now(timezone(timedelta(hours=hours))).strftime("%d %b %Y")


@pytest.fixture
def bench(tmp_path):
    bench = Bench(tmp_path)
    bench.tokenizer = make_tokenizer(tmp_path / "t", "{{ strftime_now('%d %b %Y') }}" + CHATML)
    bench.write("a.jsonl", ROWS)
    return bench


def days(bench, folder):
    return {bench.tokenizer.decode(tokens)[:11] for tokens in documents(folder)}


def prepare(bench, env, prefix=(), status=0, **options):
    words = bench.command("a.jsonl", **{"tokenizer": "t", "overwrite": False} | options)
    return execute([*prefix, *words], status, env, cwd=bench.folder).stderr


def test_prepare_takes_the_local_date_and_keeps_it_unless_it_overwrites(bench):
    before = day(-12)
    prepare(bench, EARLY)
    assert days(bench, bench.out) in ({before}, {day(-12)})
    first = stored(bench.out)
    prepare(bench, LATE)
    assert stored(bench.out) == first
    before = day(13)
    prepare(bench, LATE, overwrite=True)
    assert days(bench, bench.out) in ({before}, {day(13)})


def test_an_interrupted_prepare_keeps_its_date(bench):
    before, fault = day(-12), Fault(bench.folder / "calls", "tokens-000002.h5", "kill")
    prepare(bench, EARLY, fault.prefix, status=None, shard_tokens=200)
    assert "resuming after" in prepare(bench, LATE, shard_tokens=200)
    assert days(bench, bench.out) in ({before}, {day(-12)})


def test_a_run_keeps_its_date_when_it_must_prepare_again(bench, new_run):
    flags = {"model": "tiny", "model_set": "vocab_size=1000", "tokenizer": bench.folder / "t"}
    data = bench.folder / "a.jsonl"
    flags |= {"data": data, "steps": 3, "seq_len": 64, "nproc": 2}
    whole = new_run(**flags).train(env=EARLY)
    run = new_run(**flags)
    shutil.copytree(whole.folder / "data", run.folder / "data")  # as if it died before a checkpoint
    assert "preparing" not in run.train(env=LATE, stop_after=1).log
    shutil.rmtree(run.folder / "data")
    assert "preparing" in run.train(env=LATE).log
    assert_identical(run, whole)

    (shards,) = run.folder.glob("data/*")
    scored = {"model": run.folder, "seq_len": 64, "threads": 1}
    assert report("eval", data=data, env=LATE, **scored) == report("eval", data=shards, **scored)
