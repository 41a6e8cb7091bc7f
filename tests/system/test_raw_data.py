"""`train`, `eval` and `inspect` prepare text by themselves; `inspect` shows it as text again."""

import os
import shutil
import signal
import time

import pytest
import token_formats as write
from hosts import ADDRESSES, two_hosts
from product import (
    Fault,
    assert_identical,
    command,
    contents,
    free_port,
    refusal,
    report,
    tessera,
    wait_for,
)

pytestmark = pytest.mark.sanitize

TEXT = "".join(f"Line {number} of a text, with é and \033 in it.\n" for number in range(60))
TINY = {"model": "tiny", "steps": 4}


@pytest.fixture
def text(tmp_path):
    (tmp_path / "a text.txt").write_text(TEXT)
    return tmp_path / "a text.txt"


def test_text_is_prepared_once_and_trains_as_its_shards_do(new_run, text, tmp_path):
    tessera("prepare", text, out=tmp_path / "shards", tokenizer="bytes")
    run = new_run(data=text, nproc=2, **TINY).train(stop_after=2)
    assert "preparing" in run.log
    assert "preparing" not in run.train().log
    assert_identical(run, new_run(data=tmp_path / "shards", nproc=2, **TINY).train())

    tuned = new_run(model=run.folder, data=text, steps=1).train()
    first = report("inspect", tuned.folder, step=1)["samples"][0]
    assert first["inputs"] == list(TEXT.encode()[:24])


def test_texts_of_one_name_size_and_time_are_told_apart_beside_a_token_type(
    new_run, text, tmp_path
):
    other = tmp_path / "other" / text.name
    other.parent.mkdir()
    other.write_text(TEXT.upper())
    shutil.copystat(text, other)
    run = new_run(data=[text, other], token_type="uint16", **TINY).train()
    first, second = report("inspect", run.folder, step=1)["samples"][:2]
    assert [first["inputs"][:4], second["inputs"][:4]] == [list(b"Line"), list(b"LINE")]


def test_text_that_has_changed_is_refused(new_run, text):
    run = new_run(data=text, **TINY).train(stop_after=2)
    before = contents(run.folder)
    text.write_text(TEXT.upper())
    assert "--data was" in run.train(2).log
    assert before.items() <= contents(run.folder).items()


def test_a_model_without_a_tokenizer_needs_the_flag(new_run, text):
    run = new_run(data=text, model_set="vocab_size=300", **TINY)
    assert "--tokenizer" in run.train(2, nproc=2).log
    assert run.train(tokenizer="bytes").status()["state"] == "finished"


def test_the_other_ranks_outwait_a_long_preparation_and_heed_a_signal(
    new_run, text, group, tmp_path
):
    run = new_run(data=text, timeout=2, **TINY)
    fault = Fault(tmp_path / "calls", "tokens-000000.h5", "hold")
    group.start_ranks(run.command(), 2, only=0, fault=fault)
    fault.wait_until_held()
    time.sleep(2.5)
    group[1].terminate()
    assert group.statuses() == [75, 75], group.log()
    assert run.train(timeout=None).status()["state"] == "finished"


@pytest.fixture
def scratch(tmp_path):
    (tmp_path / "scratch").mkdir()
    return tmp_path / "scratch"


def test_eval_and_inspect_read_a_corpus_as_its_shards_and_leave_nothing(scratch, tmp_path):
    table = tmp_path / "set" / "test.csv"
    table.parent.mkdir()
    table.write_text("q,a\n" + "".join(f"Twice {n}?,{2 * n}\n" for n in range(40)))
    flags = {"column": ["prompt=q", "completion=a"], "train_on": "all", "eos": "none"}
    tessera("prepare", table, out=tmp_path / "shards", tokenizer="bytes", **flags)
    before, env = contents(tmp_path), {"TMPDIR": scratch}

    model = {"model": "tiny", "seq_len": 32, "threads": 1, "precision": "fp32"}
    wanted = report("eval", data=tmp_path / "shards", **model)
    got = report("eval", data=table.parent, nproc=2, env=env, **model, **flags)
    assert got == pytest.approx(wanted, 1e-5)

    wanted = report("inspect", tmp_path / "shards")
    got = report("inspect", table, tokenizer="bytes", env=env, **flags)
    assert got["samples"] == [sample | {"source": str(table)} for sample in wanted["samples"]]
    assert report("inspect", table, model="tiny", env=env, **flags) == got
    assert "give --tokenizer" in refusal("inspect", table, env=env, **flags)
    assert "--column prompt=q --column completion=a" in refusal(
        "eval", data=table, env=env, **model
    )
    assert contents(tmp_path) == before


def test_hosts_that_share_no_folder_each_prepare_for_eval(text, group, tmp_path):
    flags = {"model": "tiny", "data": text, "seq_len": 32, "threads": 1, "precision": "fp32"}
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": free_port()}
    with two_hosts() as hosts:
        for rank, host in enumerate(hosts):
            (tmp_path / f"tmp{rank}").mkdir()
            env = job | {"RANK": rank, "TMPDIR": f"tmp{rank}"}
            group.start([*host, "env", "-C", tmp_path, *command("eval", **flags)], env)
        assert group.statuses() == [0, 0], group.log()
    assert f"loss {report('eval', **flags)['loss']:.6f}"[:-2] in group.log(0)
    assert not list(tmp_path.glob("tmp?/*"))


def test_an_eval_that_is_killed_with_its_group_leaves_nothing(text, scratch, group):
    text.write_text(TEXT * 1000)
    words = command("eval", model="tiny", data=text, threads=1)
    process = group.start(["setsid", *words], {"TMPDIR": scratch})
    wait_for(lambda: "fresh weights" in group.log())
    assert any(scratch.rglob("*.h5"))
    os.killpg(process.pid, signal.SIGKILL)
    wait_for(lambda: not any(scratch.iterdir()))


def test_flags_for_rows_are_refused_where_there_are_none(new_run, job, one_rank):
    assert "--train-on has no effect" in new_run().refusal(train_on="last")
    assert "no effect" in refusal("eval", model=job["model"], data=job["data"], column="text=a")
    assert "no effect" in refusal("inspect", job["data"], add_token="<a>")
    assert "no effect" in refusal("inspect", job["data"], model="tiny")
    assert "no effect" in refusal("inspect", one_rank.folder, as_chat=True)


def test_inspect_decodes_samples_and_marks_what_is_trained(text, tmp_path):
    tessera("prepare", text, out=tmp_path / "shards", tokenizer="bytes")
    output = tessera("inspect", tmp_path / "shards", seq_len=40, samples=1).stdout
    assert "L⟦ine 0 of a text, with é and \\x1b in it.\nLi⟧" in output

    examples = [list(b"Q: 1+1? A: 2."), list(b"Hi")]
    masks = [[0] * 11 + [1, 1], [0, 1]]
    masked = write.shard(tmp_path / "masked.h5", examples, masks)
    (sample,) = report("inspect", masked, tokenizer="bytes")["samples"]
    assert [document["text"] for document in sample["documents"]] == ["Q: 1+1? A: ⟦2.⟧", "H⟦i⟧"]
    assert "72⟦ 105⟧" in tessera("inspect", masked).stdout


def test_inspect_describes_a_model(job, expected, tmp_path):
    found = report("inspect", job["model"])
    assert found["parameters"] == expected.model.num_parameters()
    assert (found["has_weights"], report("inspect", "tiny")["has_weights"]) == (True, False)
    (shutil.copytree(job["model"], tmp_path / "model") / "model.safetensors").unlink()
    assert "safetensors" in refusal("inspect", tmp_path / "model")
