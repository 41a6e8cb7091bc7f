"""What an earlier version stored still opens. The folders under released/ never change.

Each has data, a run that was stopped, and the metrics of the rest of it. v1 has token shards and
four ranks. v1-corpus has folders and rows that a new run reads differently, and the default batch.
v2-lora has an adapter with new tokens and a whole norm, over a base in NF4 that has since moved.
v2-pairs has shards of preferences, and a run on them with LAMB and a reference.
v3-compressed has 4-bit weights that are pruned to 2:4, with their masks, from two tensor ranks.
"""

import json
import shutil
from pathlib import Path

import checkpoint_format
import numpy as np
import pytest
import reference
import torch
import yaml
from packed_reference import used_weights
from peft_reference import assert_same_logits, round_to_nf4, with_adapter
from product import Run, assert_same_arrays, command, execute, tessera
from safetensors.numpy import load_file

pytestmark = pytest.mark.sanitize


@pytest.fixture(params=sorted((Path(__file__).parent / "released").iterdir()), ids=lambda p: p.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def test_a_stored_run_carries_on_from_its_own_configuration(stored):
    log = execute(command("train", config="run/config.yaml"), cwd=stored).stderr
    assert "resumed from run/checkpoints/step-00000004" in log
    unbroken = [json.loads(line) for line in (stored / "unbroken.jsonl").read_text().splitlines()]
    if unbroken[-1]["lr"] == 0:  # a last step is no longer wasted
        saved = yaml.safe_load((stored / "run/config.yaml").read_text())
        schedule = [saved[key] for key in ("lr", "steps", "warmup-steps")]
        unbroken[-1]["lr"] = reference.rate(saved["steps"], *schedule)
    for key in ("step", "loss", "grad_norm", "lr", "tokens"):
        wanted = [line[key] for line in unbroken]
        np.testing.assert_allclose(Run(stored / "run").column(key), wanted, 1e-4, err_msg=key)


def test_a_stored_checkpoint_verifies_and_exports_whole(stored):
    execute(command("inspect", "run", verify=True), cwd=stored)
    execute(command("export", "run", out="model", dtype="fp32"), cwd=stored)
    exported, weights = reference.load(stored / "model"), Run(stored / "run").weights()
    assert (stored / "model/tokenizer.json").exists()
    if "compression" in checkpoint_format.read_manifest(Run(stored / "run").checkpoint()):
        used = used_weights(Run(stored / "run").state(), torch.float32, bits=4, group=4)
        weights = {name: value.numpy() for name, value in used.items()}
    if not (stored / "base").exists():
        assert_same_arrays(reference.weights_of(exported), weights)
        return
    tessera("export", stored / "run", out=stored / "adapter", format="adapter")
    adapter = load_file(stored / "adapter/adapter_model.safetensors")
    assert_same_arrays(adapter, {"base_model.model." + name: one for name, one in weights.items()})
    base = round_to_nf4(reference.load(stored / "base"))
    base.resize_token_embeddings(exported.config.vocab_size)
    assert_same_logits(exported, with_adapter(base, stored / "adapter"), 1e-5)


CORPUS_RUN = {
    "model": "config.json",
    "tokenizer": "tokenizer",
    "data": ["chats", "texts", "tokens"],
    "eval_data": "tokens/val.bin",
    "epochs": 10,
    "lr": 0.02,
    "min_lr": 0.001,
    "precision": "fp32",
    "device": "cpu",
}


@pytest.fixture
def corpus(tmp_path):
    return shutil.copytree(Path(__file__).parent / "released/v1-corpus", tmp_path / "stored")


def train_in(folder, **changes):
    return execute(command("train", **CORPUS_RUN | changes), cwd=folder).stderr


@pytest.mark.parametrize("place", [{"out": "run"}, {"out": "branch", "resume": "run"}], ids=str)
def test_the_same_command_keeps_the_data_batch_and_length_that_a_run_began_with(corpus, place):
    train_in(corpus, stop_after=1, **place)
    respelt = {"data": ["chats/", "./texts", "tokens"], "accept_changes": True}
    log = train_in(corpus, nproc=2, **place, **respelt)
    assert "20 examples packed in 8 samples of 256" in log
    assert "val.bin) will be both trained on and evaluated" in log
    wanted = [json.loads(line) for line in (corpus / "unbroken.jsonl").read_text().splitlines()]
    got = Run(corpus / place["out"]).metrics()[-2:]
    for key in ("step", "loss", "tokens"):
        np.testing.assert_allclose([m[key] for m in got], [m[key] for m in wanted[4:]], 1e-4)
    shown = execute(command("inspect", place["out"], step=6), cwd=corpus).stdout
    assert "step 6 has 32 samples of 256" in shown


def test_a_stored_run_reads_as_a_new_one_does_once_its_data_is_reset(corpus):
    def data(log):
        return [line.partition("): ")[2] for line in log.splitlines() if " samples of " in line][:3]

    sizes = {"global_batch": 32, "seq_len": 256, "epochs": None, "steps": 6}
    reset = train_in(corpus, out="run", reset="data", **sizes)
    assert data(reset) == data(train_in(corpus, out="new", **sizes))
    assert "11 examples packed" in reset


def test_a_stored_run_whose_only_step_had_a_rate_of_zero_is_not_exported(new_run, tmp_path):
    run = new_run(steps=1, warmup_steps=0, min_lr=0).train()
    checkpoint_format.drop_data_version(run.checkpoint())
    assert "no step updated the weights" in run.refusal(export=tmp_path / "model")
    assert run.train(steps=3, accept_changes=True).steps()[-1] == 3
