"""A bad flag, configuration or file gets one message and status 2, and changes nothing."""

import json
import random
import shutil

import numpy as np
import pytest
from product import Run, assert_identical, command, errors, execute, refusal, tessera

pytestmark = pytest.mark.sanitize

COMMANDS = ("prepare", "train", "plan", "eval", "generate", "export", "inspect", "doctor")


@pytest.fixture(scope="module")
def run(job, tmp_path_factory):
    """Half done. Every refusal checks that its folder stays as it is."""
    return Run(tmp_path_factory.mktemp("half"), **job).train(stop_after=6)


@pytest.mark.parametrize("nproc", [1, 3])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"seq_length": 8}, "did you mean --seq-len?"),
        ({"lr": "fast"}, "--lr is 'fast'"),
        ({"lr": "nan"}, "--lr is 'nan'"),
        ({"lr": -1}, "--lr is '-1'"),
        ({"min_lr": 1}, "--min-lr 1 is above --lr"),
        ({"steps": 1.5}, "whole number"),
        ({"steps": "1e30"}, "whole number"),
        ({"global_batch": 0}, "--global-batch is '0'"),
        ({"precision": "fp4"}, "fp32|bf16"),
        ({"device_memory": "big"}, "80GiB"),
        ({"max_runtime": "soon"}, "3h50m"),
        ({"reset": "all"}, "optimizer,schedule,data"),
        ({"grad_dtype": "bf16"}, "need --precision bf16"),
        ({"seq_len": 20000}, "has 20000 tokens"),
        ({"model": None}, "--model is missing"),
        ({"model": ""}, "--model is empty"),
        ({"model": "huge"}, "preset (tiny"),
        ({"model": "tiny"}, "holds another model"),
        ({"data": "nowhere.npy"}, "nowhere.npy"),
        ({"config": "nowhere.yaml"}, "nowhere.yaml"),
        ({"resume": "nowhere"}, "neither a checkpoint nor a run"),
        ({"resume": "never"}, "holds a checkpoint"),
        ({"device_memory": "1KiB"}, "does not fit"),
    ],
    ids=str,
)
def test_a_bad_flag_is_refused(run, change, words, nproc):
    assert words in run.refusal(nproc=nproc, **change)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b"sead: 1\n", "did you mean --seed?"),
        (b"seed: one\n", "--seed is 'one'"),
        (b"seed: 1\nseed: 2\n", "given twice"),
        (b"seed: [1, 2]\n", "takes one value"),
        (b"- seed\n", "lines such as"),
        (b"keep: 1\n\tseed: : 2\n", "line 2"),
        (b"keep: 1\n---\nseed: 2\n", "second document"),
        (b"\xff\x00\x01", "not valid YAML"),
    ],
)
def test_a_bad_configuration_is_refused(run, tmp_path, text, words):
    (tmp_path / "run.yaml").write_bytes(text)
    message = run.refusal(config=tmp_path / "run.yaml")
    assert "run.yaml" in message
    assert words in message


def test_flags_win_over_the_configuration_in_any_spelling(job, one_rank, tmp_path):
    (tmp_path / "run.yaml").write_bytes(b"\xef\xbb\xbf# mine\r\nlr: 1\r\nseq_len: 24\r\n")
    run = Run(tmp_path / "run", **job | {"lr": None, "seq_len": None, "min_lr": None})
    execute([*run.command(config=tmp_path / "run.yaml"), "--lr=5e-3", "--min_lr", "0.0005"])
    assert_identical(run, one_rank)


def test_a_mangled_configuration_is_read_or_refused(one_rank, tmp_path, sample):
    whole = (one_rank.folder / "config.yaml").read_bytes()
    for seed in sample(range(1000), 30):
        choice, text = random.Random(seed), bytearray(whole)
        for _ in range(choice.randint(1, 3)):
            text[choice.randrange(len(text))] = choice.choice(b"\0\n\t :-[{&*!\"'9e\xff")
        (tmp_path / "run.yaml").write_bytes(text)
        result = tessera("plan", config=tmp_path / "run.yaml", status=None)
        assert (result.returncode, len(errors(result.stderr))) in ((0, 0), (2, 1)), result.stderr


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"vocab_size": 2**40}, "vocab_size"),
        ({"model_type": "t5"}, "t5"),
        ({"hidden_act": "tanh"}, "hidden_act"),
    ],
    ids=str,
)
def test_a_bad_model_is_refused_by_its_key(job, run, tmp_path, change, words):
    config = json.loads((job["model"] / "config.json").read_text()) | change
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert words in run.refusal(model=tmp_path / "config.json")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_cut_file_of_a_model_is_named_and_no_run_begins(job, new_run, tmp_path, name):
    path = shutil.copytree(job["model"], tmp_path / "model") / name
    path.write_bytes(path.read_bytes()[:-9])
    run = new_run(model=path.parent, nproc=2)
    assert str(path) in run.refusal()
    assert not run.folder.exists()


@pytest.mark.parametrize("offset", [7, 24 * 5 * 8 + 3])
def test_an_id_outside_the_vocabulary_is_named_by_file_and_offset(job, new_run, tmp_path, offset):
    tokens = np.load(job["data"])
    tokens[offset] = 131
    np.save(tmp_path / "bad.npy", tokens)
    (message,) = errors(new_run(data=tmp_path / "bad.npy", nproc=2).train(2).log)
    assert f"bad.npy: the token at offset {offset} is 131" in message


def test_out_must_be_a_runs_folder(job, run):
    assert "is a file" in run.refusal(out=job["data"])
    assert "is a checkpoint" in run.refusal(out=run.checkpoint())


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help_and_refuses_what_it_does_not_know(name):
    assert name in tessera("--help").stdout
    assert tessera(name, help=True).stdout.startswith(f"usage: tessera {name}")
    assert "--frobnicate" in refusal(name, frobnicate=1)


def test_mistakes_of_usage_say_what_is_expected():
    assert "no command 'trian'" in refusal("trian")
    assert "needs two dashes" in refusal("train", "-model", "tiny")
    assert "needs a value" in refusal("train", "--model")
    assert "'extra' was not expected" in refusal("plan", "extra", model="tiny")
    assert "a path is missing" in refusal("export", out="anywhere")


def test_output_that_cannot_be_written_is_a_failure():
    script = ["sh", "-c", '"$@" >/dev/full', "sh", *command("plan", model="tiny")]
    assert "cannot write the output" in execute(script, 1).stderr
