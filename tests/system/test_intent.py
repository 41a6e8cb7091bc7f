"""The model, the step and the place that a user names are those that are exported."""

import re
import shlex
import shutil

import pytest
import reference
import torch
from product import (
    BUILD,
    Run,
    assert_identical,
    assert_same_arrays,
    command,
    errors,
    execute,
    refusal,
    tessera,
)


def exported(folder):
    return reference.weights_of(reference.load(folder))


@pytest.fixture
def other(job, tmp_path):
    """The job's model with one tensor changed, as by a merged adapter."""
    model = reference.load(job["model"])
    with torch.no_grad():
        model.model.layers[1].self_attn.v_proj.weight += 1e-3
    model.save_pretrained(tmp_path / "other")
    return tmp_path / "other"


@pytest.mark.sanitize
def test_another_model_is_a_changed_setting(job, new_run, one_rank, other, tmp_path):
    run = new_run().train(stop_after=4)
    for model in (other, job["model"] / "config.json", one_rank.folder):
        message = run.refusal(model=model, export=tmp_path / "out", nproc=2)
        assert f"--model was {job['model']} and is now {model}" in message
    assert not (tmp_path / "out").exists()
    assert "its weights are not used" in run.train(model=other, accept_changes=True).log
    assert_identical(run.train(model=other), one_rank)


def test_a_model_may_move_or_go_but_not_change_under_its_name(job, new_run, one_rank, other):
    first, moved = other.with_name("first"), other.with_name("moved")
    run = new_run(model=shutil.copytree(job["model"], first)).train(stop_after=2)
    reference.load(first).save_pretrained(moved, max_shard_size="100kB")
    shutil.rmtree(first)
    run.train(stop_after=2).train(stop_after=2, model=moved)
    shutil.rmtree(moved)
    shutil.copytree(other, moved)
    assert "has other weights than the run began with" in run.refusal(model=moved)
    assert_identical(run.train(model=run.folder), one_rank)


def test_the_run_that_a_run_began_from_may_train_on_but_not_be_replaced(new_run):
    parent = new_run().train(stop_after=2)
    child = new_run(model=parent.folder).train(stop_after=2)
    parent.train()
    assert child.train().status()["state"] == "finished"
    shutil.rmtree(parent.folder)
    parent.train(stop_after=2, lr=1e-3)
    assert "has other weights than the run began with" in child.refusal()


def test_the_best_step_is_named_and_can_be_exported(new_run, tmp_path):
    far = reference.make_tokens(tmp_path / "far.npy", count=200, seed=5)
    flags = {"eval_data": far, "eval_every": 1, "keep_best": True, "export_dtype": "fp32"}
    run = Run(tmp_path / "my run", **new_run(**flags).options | {"export": tmp_path / "model"})
    losses = run.train().column("eval_loss")
    best = losses.index(min(losses)) + 1
    assert best < 12
    assert_same_arrays(exported(tmp_path / "model"), run.weights())
    advice = re.search(rf"best step is {best},.*: tessera (.*) DIR.*--export-best", run.log)[1]
    execute([BUILD / "tessera", *shlex.split(advice), tmp_path / "advised", "--dtype=fp32"])
    run.train(export_best=True)
    for folder in ("model", "advised"):
        assert_same_arrays(exported(tmp_path / folder), run.weights(best))


def run_in(folder, name, *arguments, status=0, **options):
    words = command(name, *arguments, **options)
    return execute(words, status, {"HOME": folder / "home"}, cwd=folder).stderr


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("flag", "value", "words"),
    [
        *(
            (flag, "s3://bucket/x", "URL")
            for flag in ("out", "export", "checkpoint_dir", "tensorboard_dir", "mllog", "resume")
        ),
        *((flag, "hf://a/b", "URL") for flag in ("model", "data", "tokenizer", "config")),
        ("eval_data", "name=https://localhost/a.bin", "URL"),
        ("out", "gs:/bucket/x", "URL"),
        ("out", "me@host:/runs/x", "remote"),
        ("export", "me@host:runs/x", "remote"),
        ("export", "s3:bucket/x", "remote"),
        ("out", "$SCRATCH/x", "variable"),
        ("out", "run.tar.gz", "not supported"),
        *(("export", f"m.{end}", "not supported") for end in ("GGUF", "onnx", "pt", "tar.bz2")),
    ],
)
def test_a_place_that_cannot_be_written_is_refused(job, tmp_path, flag, value, words):
    (message,) = errors(run_in(tmp_path, "train", status=2, **job | {"out": "run", flag: value}))
    assert words in message
    assert not list(tmp_path.iterdir())


def test_export_and_prepare_refuse_them_too(one_rank, tmp_path):
    (tmp_path / "a.txt").write_text("a")
    for out in ("s3://bucket/m", "m.gguf", "m.safetensors", "m.parquet"):
        run_in(tmp_path, "export", one_rank.folder, out=out, status=2)
        run_in(tmp_path, "prepare", "a.txt", tokenizer="bytes", out=out, status=2)
    assert "URL" in run_in(tmp_path, "inspect", "s3://bucket/run", status=2)
    assert [path.name for path in tmp_path.iterdir()] == ["a.txt"]
    for out in ("qwen2.5-1.5b", "m.gguf/", "at 12:30/m"):
        run_in(tmp_path, "export", one_rank.folder, out=out)
        assert (tmp_path / out / "model.safetensors").exists()


@pytest.mark.sanitize
def test_a_tilde_is_the_home_folder(job, tmp_path):
    (tmp_path / "home").mkdir()
    shutil.copy(job["data"], tmp_path / "home/a.npy")
    config = "out: ~/run\ndata: ['~/*.npy']\neval-data: mine=~/a.npy\nexport: ~/model\n"
    (tmp_path / "home/c.yaml").write_text(config)
    run_in(tmp_path, "train", config="~/c.yaml", **job | {"data": None, "steps": 1})
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    assert "eval_mine_loss" in Run(tmp_path / "home/run").metrics()[0]
    assert (tmp_path / "home/model/config.json").exists()


def test_a_run_that_is_in_a_folder_named_tilde_carries_on_there(job, tmp_path):
    run_in(tmp_path, "train", out="./~/run", stop_after=1, **job)
    assert "resumed from" in run_in(tmp_path, "train", out="~/run", stop_after=1, **job)
    assert not (tmp_path / "home").exists()


def test_a_flag_that_is_given_twice_loses_nothing_in_silence(new_run):
    run = new_run().train(stop_after=1, seed=[1, 0])
    assert "--seed is given more than once" in run.log
    assert "given twice" in run.refusal(field=["a", "b"])
    changes = {"reset": ["optimizer", "schedule"], "beta1": 0.5, "lr": 0.01, "stop_after": 1}
    assert run.train(**changes).steps()[-1] == 2


@pytest.mark.parametrize(
    "flags",
    [
        {"min_lr": 1},
        {"lr": None, "min_lr": 1e-3},
        {"schedule": "exponential", "min_lr": 0},
        {"schedule": "constant", "decay_steps": 3},
        {"epochs": 1},
        {"warmup_fraction": 0.1},
        {"skip_spikes": 0.5},
        {"steps": 10**10, "global_batch": 2**24, "seq_len": 512},
        {"lr_factor": "nothing*=2"},
        {"weight_decay_for": "*"},
        {"data_weights": "1,2"},
        {"split": "a,b"},
        {"keep_best": True},
        {"target_loss": 1},
        {"eval_data": ["a/x.npy", "b/x.npy"]},
        {"export_every": 2},
        {"export_best": True},
        {"export": "/proc/version/x"},
        {"export": "x", "save_mode": "off"},
        {"profile": "13:14"},
        {"profile": "x"},
        {"cuda_graphs": True},
        {"attention": "cudnn"},
        pytest.param({"attention": "cudnn", "device": "sim"}, marks=pytest.mark.simulator),
    ],
    ids=str,
)
def test_plan_refuses_what_train_refuses(new_run, flags):
    run = new_run(**flags)
    assert refusal("plan", **run.options) == run.refusal()
    assert not run.folder.exists()


def test_plan_takes_train_s_flags_without_its_data(new_run):
    flags = {"data": "not/here", "steps": None, "epochs": 2, "profile": "5:6", "split": "9,1"}
    assert "32 sequences" in tessera("plan", **new_run(global_batch=None, **flags).options).stdout
