"""--packing off: each example has a sample to itself."""

import numpy as np
import pytest
import reference
import token_formats as write
import torch
from product import assert_follows, assert_identical, refusal, report
from test_sampling import samples_of
from test_small_runs import DEFAULTS, examples, sizes


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    """The file, and the examples that are left at a length of 24: some have one token, some are
    cut, and some are cut before their first target."""
    generator = np.random.default_rng(0)
    tokens = [generator.integers(1, 20, length) for length in generator.integers(1, 32, 150)]
    masks = [np.arange(len(ids)) >= generator.integers(len(ids)) for ids in tokens]
    path = write.shard(tmp_path_factory.mktemp("chats") / "a.h5", tokens, masks)
    cut = [(ids[:25], mask[:25]) for ids, mask in zip(tokens, masks, strict=True)]
    return path, [(ids, mask) for ids, mask in cut if mask[1:].any()]


def padded_loss(model, batch):
    """As a trainer that pads its batches computes it."""
    ids, labels = np.zeros((len(batch), 25), np.int64), np.full((len(batch), 25), -100)
    for row, (tokens, mask) in enumerate(batch):
        ids[row, : len(tokens)] = tokens
        labels[row, : len(tokens)] = np.where(mask, tokens, -100)
    return model(input_ids=torch.tensor(ids), labels=torch.tensor(labels)).loss


@pytest.mark.sanitize
def test_training_is_that_of_padded_batches_across_a_resume_on_a_mesh(job, new_run, chats):
    path, kept = chats
    job = job | {"lr": 1e-3}  # on so few targets the usual rate amplifies fp32's rounding
    wanted = reference.train(job, loss_at=lambda m, t: padded_loss(m, kept[5 * t - 5 : 5 * t]))
    run = new_run(data=path, packing="off", lr=job["lr"]).train(stop_after=5)
    assert "--packing was off and is now on" in run.refusal(packing=None)
    assert_follows(run.train(nproc=2), wanted)
    assert run.column("epoch") == [5 * step / len(kept) for step in range(1, 13)]


def test_eval_and_inspect_take_the_examples_one_by_one(job, chats):
    path, kept = chats
    found = report("inspect", path, seq_len=24, packing="off", samples=200)
    assert found["rows"] == len(kept) > report("inspect", path, seq_len=24)["rows"]
    assert [sample["inputs"] for sample in found["samples"]] == [list(i[:-1]) for i, _ in kept]
    flags = {key: job[key] for key in ("model", "seq_len", "precision", "device")}
    wanted = padded_loss(reference.load(job["model"]), kept).item()
    assert report("eval", data=path, packing="off", **flags)["loss"] == pytest.approx(wanted, 1e-5)


def test_a_change_of_packing_or_of_length_keeps_the_place_in_the_epoch(new_run, tmp_path):
    run = new_run(data=examples(tmp_path / "a.h5", [7] * 160)).train(stop_after=2)
    assert "--data" not in run.refusal(packing="off")
    run.train(packing="off", accept_changes=True, stop_after=1)
    run.train(packing="off", seq_len=12, accept_changes=True, stop_after=1)
    samples = samples_of(run, 2, 3, 4)
    assert [sample["row"] for sample in samples] == [*range(5, 10), *range(40, 50)]
    assert [len(sample["documents"]) for sample in samples] == [4] * 5 + [1] * 10
    assert run.column("epoch") == [20 / 160, 40 / 160, 45 / 160, 50 / 160]


@pytest.mark.parametrize(
    ("flags", "lengths", "wanted"),
    [
        ({}, [61] * 640, (32, 64, 20)),
        ({}, [61] * 159 + [130], (8, 192, 20)),
        ({"steps": 25, "document_mask": "off"}, [61] * 9, (32, 64, 25)),
        ({"epochs": 2, "seq_len": 100}, [61] * 160, (16, 100, 20)),
        ({}, [61] * 79 + [600], (4, 512, 20)),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_sizes_follow_the_examples(new_run, tmp_path, flags, lengths, wanted):
    run = new_run(data=examples(tmp_path / "a.h5", lengths), packing="off", **DEFAULTS | flags)
    assert sizes(run.train(stop_after=1)) == wanted


def test_it_is_refused_where_it_has_no_effect(job, new_run, one_rank, chats):
    assert "stream of tokens" in new_run(packing="off").refusal()
    assert "stream of tokens" in refusal("inspect", job["data"], packing="off")
    flags = {key: job[key] for key in ("model", "data", "device")}
    assert "stream of tokens" in refusal("eval", packing="off", **flags)
    assert "--packing is for data" in refusal("inspect", one_rank.folder, packing="off")
    blend = {"data": [chats[0], job["data"]], "packing": "off", "steps": 3}
    evaluated = new_run(eval_data=job["data"], eval_batches=1, **blend)
    assert_identical(evaluated.train(), new_run(**blend).train())
