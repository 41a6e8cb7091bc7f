"""BERT trains to a target of masked accuracy, and MLPerf's compliance checker accepts its log."""

import sys

import bert_files
import pytest
import torch
from mlperf_logging.compliance_checker.mlp_parser import parse_file
from product import Run, execute, refusal
from transformers import BertConfig, BertForPreTraining

TARGET = 0.4


@pytest.fixture(scope="module")
def examples():
    return bert_files.random_examples(13, 61, 16)


@pytest.fixture(scope="module")
def flags(examples, tmp_path_factory):
    """The validation set is most of the training set, so that it is soon learnt. Neither the batch
    nor the ranks divide it."""
    folder = tmp_path_factory.mktemp("mlperf")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "max_position_embeddings": 16}
    BertConfig(vocab_size=61, num_hidden_layers=1, num_attention_heads=2, **sizes).to_json_file(
        folder / "config.json"
    )
    return {
        "model": folder / "config.json",
        "data": bert_files.variable(folder / "train.hdf5", examples),
        "eval_data": bert_files.fixed(folder / "eval.hdf5", examples[:11]),
        "global_batch": 8,
        "samples": 1600,
        "warmup_samples": 32,
        "optimizer": "lamb",
        "lr": 0.05,
        "eval_every": 5,
        "target_accuracy": TARGET,
        "precision": "fp32",
        "device": "cpu",
        "threads": 1,
    }


@pytest.fixture(scope="module")
def run(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    outputs = {"mllog": folder / "result.txt", "export": folder / "model", "export_dtype": "fp32"}
    return Run(folder / "run", nproc=2, **flags, **outputs).train()


def logged(run):
    events, failures = parse_file(str(run.options["mllog"]), ruleset="5.0.0")
    assert not failures
    return [(event.key, event.value["value"], event.value["metadata"]) for event in events]


def test_the_run_ends_when_the_whole_sets_masked_accuracy_reaches_the_target(run, examples):
    *earlier, last = [line for line in run.metrics() if "eval_accuracy" in line]
    assert max(line["eval_accuracy"] for line in earlier) < TARGET <= last["eval_accuracy"]
    assert last == run.metrics()[-1]
    assert "--target-accuracy has been reached" in run.log

    inputs = bert_files.tensors(examples[:11])
    with torch.no_grad():
        logits = BertForPreTraining.from_pretrained(run.options["export"])(**inputs)
    masked = inputs["labels"] != -100
    hits = logits.prediction_logits.argmax(-1)[masked] == inputs["labels"][masked]
    assert last["eval_tokens"] == len(hits)
    assert last["eval_accuracy"] == pytest.approx(hits.double().mean().item(), 1e-6)


def test_the_compliance_checker_accepts_the_log(run, tmp_path):
    checker = [sys.executable, "-m", "mlperf_logging.compliance_checker", "--werror"]
    rules = ["--usage", "training", "--ruleset", "5.0.0"]
    result = execute([*checker, *rules, str(run.options["mllog"])], cwd=tmp_path)
    assert "open_bert.yaml" in result.stderr
    assert "SUCCESS" in result.stderr


def test_the_log_claims_only_what_the_run_did(run):
    events = logged(run)
    values = {key: value for key, value, _ in events}
    wanted = {
        "submission_benchmark": "bert",
        "submission_division": "open",
        "cache_clear": False,
        "train_samples": 13,
        "eval_samples": 11,
        "target_accuracy": TARGET,
        "opt_name": "lamb",
        "opt_lamb_beta_1": 0.9,
        "opt_learning_rate_warmup_samples": 32,
    }
    assert {key: values[key] for key in wanted} == wanted
    assert not [key for key in values if "adamw" in key or key.endswith("warmup_steps")]
    scores = [(about["epoch_num"], value) for key, value, about in events if key == "eval_accuracy"]
    lines = [line for line in run.metrics() if "eval_accuracy" in line]
    assert scores == [(line["samples"], line["eval_accuracy"]) for line in lines]
    assert events[-1][2]["status"] == "success"


def test_a_part_of_the_set_and_a_missed_target_are_logged_as_such(flags, tmp_path):
    changes = {"samples": 16, "eval_batches": 1, "mllog": tmp_path / "result.txt"}
    events = logged(Run(tmp_path / "run", **flags | changes).train())
    assert [value for key, value, _ in events if key == "eval_samples"] == [8]
    assert events[-1][2]["status"] == "aborted"


@pytest.mark.parametrize("flag", ["warmup-tokens", "decay-tokens", "batch-ramp-tokens"])
def test_examples_cannot_be_counted_in_tokens(flags, tmp_path, flag):
    wanted = f"--{flag} cannot be used with --objective masked-lm"
    assert wanted in refusal("plan", model=flags["model"], device="cpu", **{flag: 99})
    assert wanted in Run(tmp_path / "run", **flags | {"warmup_samples": None, flag: 99}).refusal()
