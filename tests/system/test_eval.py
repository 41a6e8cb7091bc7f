"""`eval` gives what transformers does, and counts each token once on any layout."""

import math

import numpy as np
import pytest
import reference
import torch
from product import errors, refusal, report, tessera

SEQ_LEN = 24


def measured(folder, tokens):
    count = (len(tokens) - 1) // SEQ_LEN * SEQ_LEN
    ids = torch.tensor(tokens[: count + 1].astype(np.int64))
    with torch.no_grad():
        logits = reference.load(folder)(ids[:-1].view(-1, SEQ_LEN)).logits.flatten(0, 1)
    loss = torch.nn.functional.cross_entropy(logits, ids[1:]).item()
    accuracy = (logits.argmax(1) == ids[1:]).double().mean().item()
    return {"loss": loss, "perplexity": math.exp(loss), "accuracy": accuracy, "tokens": count}


@pytest.fixture(scope="module")
def trained(one_rank, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "model"
    tessera("export", one_rank.folder, out=folder, dtype="fp32")
    return folder


@pytest.fixture
def flags(one_rank, tmp_path):
    where = {"model": one_rank.folder, "data": tmp_path / "tokens.npy"}
    return where | {"seq_len": SEQ_LEN, "precision": "fp32", "device": "cpu", "threads": 1}


@pytest.mark.parametrize("samples", [2, 23])
@pytest.mark.parametrize(
    "layout",
    [
        pytest.param({}, marks=pytest.mark.sanitize),
        {"nproc": 3, "micro_batch": 2},
        {"nproc": 5, "shard": 1},
        pytest.param({"nproc": 4, "tensor_parallel": 2}, marks=pytest.mark.sanitize),
        {"nproc": 8, "shard": 1, "tensor_parallel": 4, "micro_batch": 5},
        {"nproc": 6, "pipeline_parallel": 3, "micro_batch": 1},
        pytest.param({"device": "sim"}, marks=pytest.mark.simulator),
        pytest.param(
            {"device": "sim", "nproc": 4, "tensor_parallel": 2, "micro_batch": 4},
            marks=pytest.mark.simulator,
        ),
    ],
    ids=str,
)
def test_any_layout_counts_each_token_once(job, trained, flags, layout, samples):
    tokens = np.load(job["data"])[-(samples * SEQ_LEN + 10) :]
    np.save(flags["data"], tokens)
    wanted = measured(trained, tokens)
    assert wanted["accuracy"] > 0.1
    assert report("eval", **flags | layout) == pytest.approx(wanted, rel=1e-5)


def test_bf16_is_close_and_the_result_reads_as_text(job, trained, flags):
    wanted = measured(trained, np.load(job["data"]))
    words = tessera("eval", **flags | {"data": job["data"], "precision": "bf16"}).stdout.split()
    assert float(words[words.index("loss") + 1]) == pytest.approx(wanted["loss"], rel=2**-8)
    assert words[-2:] == [str(wanted["tokens"]), "tokens"]


def test_what_cannot_be_evaluated_is_refused(job, flags):
    np.save(flags["data"], np.arange(SEQ_LEN))
    assert "needs 25" in refusal("eval", nproc=2, **flags)
    flags["data"] = job["data"]
    assert "valid values" in refusal("eval", nproc=3, tensor_parallel=3, **flags)
    assert "does not fit" in refusal("eval", nproc=2, device_memory="1KiB", **flags)


def test_weights_that_are_not_finite_are_a_failure(job, flags, tmp_path):
    model = reference.load(job["model"])
    model.model.norm.weight.data[0] = math.nan
    model.save_pretrained(tmp_path / "model")
    result = tessera("eval", status=1, **flags | {"model": tmp_path / "model", "data": job["data"]})
    assert "not finite" in errors(result.stderr)[0]
    assert not result.stdout
