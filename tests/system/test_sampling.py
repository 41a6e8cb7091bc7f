"""Which samples a step takes: blends, epochs, splits and packing."""

from collections import Counter

import numpy as np
import pytest
import reference
import token_formats as write
import torch
from product import assert_follows, assert_identical, refusal, report


def samples_of(run, *steps):
    return [s for step in steps for s in report("inspect", run.folder, step=step)["samples"]]


def rows_from(samples, source):
    return [sample["row"] for sample in samples if sample["source"] == str(source)]


@pytest.fixture
def sources(tmp_path):
    """Of 20, 7 and 40 rows."""
    sizes = enumerate((20, 7, 40))
    return [
        reference.make_tokens(tmp_path / f"{i}.npy", count=24 * n + 1, seed=i) for i, n in sizes
    ]


@pytest.mark.sanitize
def test_a_blend_keeps_its_shares_and_trains_on_what_inspect_shows(job, new_run, sources):
    run = new_run(data=sources, data_weights="0.5,0.3,0.2", shuffle="on", global_batch=10, steps=4)
    samples = samples_of(run.train(nproc=3, lr=0, min_lr=0), 1, 2, 3, 4)
    model = reference.load(job["model"])
    for step, loss in enumerate(run.column("loss")):
        batch = samples[10 * step :][:10]
        assert [len(rows_from(batch, source)) for source in sources] == [5, 3, 2]
        losses = [reference.loss_of(model, np.load(s["source"]), [s["row"]], 24) for s in batch]
        assert loss == pytest.approx(torch.stack(losses).mean().item(), rel=1e-5)
    assert sorted(rows_from(samples, sources[1])[:7]) == list(range(7))
    assert f"{sources[1]} ran out: epoch 2 begins in step 3" in run.log


def test_without_weights_an_epoch_takes_every_row_once(new_run, sources):
    run = new_run(data=sources, shuffle="on", global_batch=67, steps=None, epochs=2).train()
    assert run.column("step") == [1, 2]
    epochs = [samples_of(run, step) for step in (1, 2)]
    for source, count in zip(sources, (20, 7, 40), strict=True):
        first, second = (rows_from(epoch, source) for epoch in epochs)
        assert sorted(first) == sorted(second) == list(range(count))
        assert first != second


def test_a_blend_resumes_bit_for_bit_from_its_configuration(new_run, sources):
    flags = {"data": sources, "data_weights": "1,0,3", "shuffle": "on"}
    run = new_run(**flags).train(stop_after=5)
    run.options = {"config": run.folder / "config.yaml"}
    assert_identical(run.train(), new_run(**flags).train())


@pytest.mark.sanitize
def test_each_source_goes_on_from_its_next_unseen_row_however_the_blend_changes(new_run, sources):
    a, b, c = sources
    run = new_run(data=[a, b], data_weights="1,1").train(stop_after=1)
    assert "--data-weights was 1,1 and is now 1,4" in run.refusal(data_weights="1,4")
    assert "--data was" in run.refusal(data=[b, a])
    for data, weights in [([a, b], "4,1"), ([c, a], "2,3"), ([c], None), ([b, c, a], None)]:
        run.train(data=data, data_weights=weights, accept_changes=True, stop_after=2)
    samples = samples_of(run, *range(1, 10))
    assert not rows_from(samples[15:35], b)
    for source, count in zip(sources, (20, 7, 40), strict=True):
        rows = rows_from(samples, source)
        assert len(rows) >= 5
        assert rows == [i % count for i in range(len(rows))]


def test_the_epoch_is_the_share_of_the_rows_in_use_that_has_been_drawn(new_run, sources):
    run = new_run(data=sources, batch_ramp_steps=4, batch_ramp_from=1, log_every=1)
    run.train(stop_after=3).train(stop_after=2)
    assert run.column("epoch") == [samples / 67 for samples in run.column("samples")]
    assert f"epoch {run.column('epoch')[-1]:.2f}  " in run.log
    run.train(data=sources[2], accept_changes=True, stop_after=2)
    drawn = rows_from(samples_of(run, *range(1, 8)), sources[2])
    assert run.column("epoch")[-1] == len(drawn) / 40
    assert run.train(data=sources[2], reset="data", stop_after=1).column("epoch")[-1] == 5 / 40


@pytest.mark.parametrize(
    ("length", "steps"), [({"tokens": "1.2k"}, 10), ({"tokens": 121}, 2), ({"epochs": 0.02}, 4)]
)
def test_a_length_may_be_in_tokens_or_epochs(new_run, length, steps):
    run = new_run(steps=None, **length).train(stop_after=1).train()
    assert run.status()["step"] == steps
    assert "keep one" in run.refusal(steps=3)


def test_a_split_gives_training_and_evaluation_their_own_tokens(job, new_run, tmp_path):
    parts = np.split(np.load(job["data"]), [1000, 1400])
    for number, part in enumerate(parts):
        np.save(tmp_path / f"{number}.npy", part)
    run = new_run(split="5,2,93", shuffle="on").train()
    assert_identical(run, new_run(data=tmp_path / "0.npy", shuffle="on").train())
    assert "--split was 5,2,93" in run.refusal(split="6,1,93")
    flags = {key: job[key] for key in ("model", "seq_len", "device")}
    for number, part in [(1, None), (2, "test")]:
        wanted = report("eval", data=tmp_path / f"{number}.npy", **flags)
        assert report("eval", data=job["data"], split="5,2,93", part=part, **flags) == wanted
    assert "no test part" in refusal("eval", data=job["data"], split="9,1", part="test", **flags)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"data_weights": "1,2"}, "each of the 1 --data"),
        ({"data_weights": "0"}, "not all 0"),
        ({"data_weights": "nan"}, "--data-weights is 'nan'"),
        ({"split": "1,2,3,4"}, "such as 98,1,1"),
        ({"split": "0,1"}, "no train part"),
        ({"split": "1,9999"}, "this part of"),
        ({"document_mask": "on"}, "does not store"),
    ],
    ids=str,
)
def test_sampling_that_makes_no_sense_is_refused(new_run, flags, words):
    assert words in new_run().refusal(**flags)


def make_examples(count, longest, seed=0):
    """The id that pads is also trained on. Some examples have one token, and some no target."""
    generator = np.random.default_rng(seed)
    lengths = generator.integers(1, longest + 1, count)
    examples = [generator.integers(0, 6, length) for length in lengths]
    masks = [np.arange(length) >= generator.integers(length + 1) for length in lengths]
    return examples, masks


def unpacked(samples):
    found = []
    for sample in samples:
        starts = [document["start"] for document in sample["documents"]]
        for start, end in zip(starts, [*starts[1:], None], strict=True):
            found.append((*sample["inputs"][start:end], *sample["targets"][start:end]))
    return found


@pytest.mark.sanitize
@pytest.mark.parametrize(("count", "longest"), [(3000, 40), (40000, 2), (300, 150)])
def test_every_example_is_packed_once_and_whole_with_little_padding(tmp_path, count, longest):
    examples, masks = make_examples(count, longest)
    write.shard(tmp_path / "a.h5", examples[:99], masks[:99])
    write.shard(tmp_path / "b.h5", examples[99:], masks[99:])
    found = report("inspect", tmp_path, seq_len=100, samples=count)
    wanted = [
        (*ids[:-1][:100].tolist(), *np.where(mask, ids, None)[1:101].tolist())
        for ids, mask in zip(examples, masks, strict=True)
        if 1 < len(ids) <= 101 or mask[1:101].any()
    ]
    assert Counter(unpacked(found["samples"])) == Counter(wanted)
    assert found["cut"] == sum(len(ids) > 101 for ids in examples)
    assert sum(sample["padding"] for sample in found["samples"]) < 0.05 * 100 * found["rows"]


@pytest.mark.parametrize("left", [False, True])
def test_padded_rows_with_labels_are_the_same_examples(tmp_path, left):
    examples, masks = make_examples(200, 30)
    labels = [np.where(mask, ids, -100) for ids, mask in zip(examples, masks, strict=True)]
    rows = write.hdf5(
        tmp_path / "rows.h5",
        input_ids=write.padded(examples, 0, left),
        attention_mask=write.padded([np.ones(len(ids), bool) for ids in examples], 0, left),
        labels=write.padded(labels, 0, left),
    )
    shard = write.shard(tmp_path / "shard.h5", examples, masks)
    got, wanted = (report("inspect", path, seq_len=24, samples=200) for path in (rows, shard))
    assert unpacked(got["samples"]) == unpacked(wanted["samples"])


def test_very_unequal_masks_give_one_loss_however_the_batch_is_split(job, new_run, tmp_path):
    """Each example fills a row, and two of them have no target."""
    examples = np.load(job["data"])[:150].astype(np.int64).reshape(6, 25)
    masks = np.arange(25) >= np.array([1, 25, 24, 25, 20, 3])[:, None]
    flags = {"data": write.shard(tmp_path / "a.h5", examples, masks), "global_batch": 6, "steps": 3}
    whole = new_run(**flags).train()
    for layout in [{"micro_batch": 1}, {"nproc": 6}, {"nproc": 4, "shard": 2, "micro_batch": 1}]:
        assert_follows(new_run(**flags, **layout).train(), whole)

    model = reference.load(job["model"])
    loss = model(torch.tensor(examples), labels=torch.tensor(np.where(masks, examples, -100))).loss
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    first = whole.metrics()[0]
    assert (first["loss"], first["grad_norm"]) == pytest.approx((loss.item(), norm.item()), 1e-4)


def test_steps_without_a_target_are_skipped_and_do_not_end_the_run(new_run, tmp_path):
    examples = np.ones((20, 25), int)
    data = write.shard(tmp_path / "a.h5", examples, examples * (np.arange(20) >= 15)[:, None])
    run = new_run(data=data, steps=4, max_skipped_steps=2).train()
    assert run.column("skipped") == [True, True, True, False]


def test_verify_reads_every_label(tmp_path):
    labels = np.ones((900, 4), int)
    labels[2, 2] = -7
    data = write.hdf5(tmp_path / "a.h5", input_ids=labels * 0, labels=labels)
    assert report("inspect", data, samples=0)["documents"] == 900
    assert "is -7" in refusal("inspect", data, samples=0, verify=True)


@pytest.mark.parametrize("column", [0, 3])
def test_verify_reads_an_example_from_its_first_token_to_its_last(tmp_path, column):
    ids = np.ones((900, 4), int)
    ids[2, column] = -7
    data = write.hdf5(tmp_path / "a.h5", input_ids=ids, labels=np.ones_like(ids))
    assert report("inspect", data, samples=0)["documents"] == 900
    assert f"offset {8 + column} is -7" in refusal("inspect", data, samples=0, verify=True)


def test_cut_examples_are_counted_in_the_log(new_run, tmp_path):
    examples = [np.ones(length, int) for length in (25, 26, 90, 3)]
    log = new_run(data=write.shard(tmp_path / "a.h5", examples, examples), steps=1).train().log
    assert "4 examples packed in 4 samples of 24" in log
    assert "2 of those examples are longer" in log
