"""A small fine-tune learns, and a run that cannot learn says so."""

import math
from functools import partial

import numpy as np
import pytest
import reference
import token_formats as write
import yaml
from product import assert_follows, assert_identical, report, tessera

DEFAULTS = dict.fromkeys(("seq_len", "global_batch", "steps", "warmup_steps", "min_lr"))


def examples(path, lengths, prompts=None):
    """Each trains on what follows its prompt, by default its second half."""
    generator = np.random.default_rng(0)
    tokens = [generator.integers(1, 20, length) for length in lengths]
    prompts = prompts or [length // 2 for length in lengths]
    masks = [np.arange(n) >= prompt for n, prompt in zip(lengths, prompts, strict=True)]
    return write.shard(path, tokens, masks)


def sizes(run):
    saved = yaml.safe_load((run.folder / "config.yaml").read_text())
    return saved["global-batch"], saved["seq-len"], saved["steps"]


@pytest.mark.parametrize(
    ("flags", "rates"),
    [
        ({"steps": 1}, [0.5]),
        ({"steps": 4, "schedule": "linear"}, [0.75, 0.5, 0.25, 0.125]),
        ({"steps": 4, "schedule": "linear", "decay_steps": 2}, [0.5, 0.25, 0, 0]),
        ({"steps": 3, "schedule": "wsd"}, [1, 1, 0.5]),
        ({"steps": 3, "schedule": "polynomial", "warmup_steps": 1}, [1, 0.25, 0.0625]),
        ({"steps": 2}, [0.5, (1 + math.cos(0.75 * math.pi)) / 2]),
        ({"steps": 2, "schedule": "linear", "min_lr": 0.005}, [0.75, 0.5]),
    ],
    ids=str,
)
def test_the_first_rate_of_zero_is_that_of_half_a_step_earlier(new_run, flags, rates):
    run = new_run(**{"lr": 0.01, "min_lr": 0, "warmup_steps": 0, "seq_len": 2} | flags).train()
    assert run.column("lr") == pytest.approx([0.01 * rate for rate in rates], 1e-12)


def test_a_single_step_makes_pytorch_s_update(job, new_run, tmp_path):
    flags = {"steps": 1, "min_lr": 0, "warmup_steps": 0}
    new_run(**flags).train(export=tmp_path / "model", export_dtype="fp32")
    reference.train(job | flags).assert_reached_by(tmp_path / "model")


def test_a_small_set_gets_a_useful_number_of_steps_on_any_mesh(new_run, tmp_path):
    data = examples(tmp_path / "a.h5", [61] * 320)
    new_run = partial(new_run, model=reference.make_model(tmp_path / "model", vocab_size=257))
    run = new_run(data=data, **DEFAULTS).train()
    assert sizes(run) == (8, 128, 21)
    assert "warning" not in run.log
    resumed = new_run(data=data, **DEFAULTS).train(stop_after=3, nproc=3).train()
    assert_follows(resumed, run)
    reset = new_run(data=data, **DEFAULTS).train(stop_after=1).train(stop_after=1, reset="data")
    assert sizes(reset) == sizes(run)
    prompt = {"prompt": "a" * 200, "max_new_tokens": 1, "tokenizer": "bytes"}
    assert "the model sees the last" not in tessera("generate", model=run.folder, **prompt).stderr


@pytest.mark.parametrize(
    ("flags", "lengths", "wanted"),
    [
        ({}, [61] * 320 + [300], (2, 512, 21)),
        ({"seq_len": 512}, [61] * 320, (2, 512, 20)),
        ({"model_set": "max_position_embeddings=500"}, [61] * 320, (2, 500, 20)),
        ({"epochs": 4}, [61] * 320, (8, 512, 20)),
        ({"document_mask": "off"}, [61] * 320, (2, 512, 20)),
        ({"steps": 25}, [61] * 320, (32, 512, 25)),
        ({"global_batch": 16}, [61] * 320, (16, 512, 3)),
        ({}, [513] * 640, (32, 512, 20)),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_given_stays_and_no_example_is_cut_for_it(
    new_run, tmp_path, flags, lengths, wanted
):
    data = examples(tmp_path / "a.h5", lengths)
    run = new_run(data=data, **DEFAULTS | flags).train(stop_after=1)
    assert sizes(run) == wanted
    assert "lose their ends" not in run.log


def test_few_steps_a_repeated_epoch_and_idle_ranks_draw_warnings(new_run, tmp_path):
    data = examples(tmp_path / "a.h5", [25] * 3)
    warnings = ("has only 19 steps", "more than an epoch", "2 of the 4 ranks get no data")

    def found(**flags):
        log = new_run(data=data, **{"steps": 20, "global_batch": 3} | flags).train(stop_after=1).log
        return [words for words in warnings if words in log]

    assert found() == found(nproc=4, tensor_parallel=2, global_batch=2) == []
    assert found(steps=19) == [warnings[0]]
    assert found(global_batch=4) == [warnings[1]]
    assert found(nproc=4, tensor_parallel=2, global_batch=1) == [warnings[2]]
    assert warnings[2] in tessera("plan", model="tiny", ranks=4, global_batch=2).stderr


@pytest.mark.sanitize
def test_an_example_whose_targets_are_all_cut_off_is_left_out_and_counted(new_run, tmp_path):
    """At a length of 24, token 24 is the last target."""
    lengths, prompts = [10, 40, 40, 12, 400] * 60, [5, 25, 24, 6, 399] * 60
    path = examples(tmp_path / "all.h5", lengths, prompts)
    generator = np.random.default_rng(0)
    made = [(generator.integers(1, 20, n), n, p) for n, p in zip(lengths, prompts, strict=True)]
    kept = [(tokens, np.arange(n) >= p) for tokens, n, p in made if p <= 24]
    without = write.shard(tmp_path / "kept.h5", *zip(*kept, strict=True))
    run = new_run(data=path, shuffle="on", steps=None).train(stop_after=4).train()
    assert "left out 120 examples with no target within --seq-len 24" in run.log
    assert "60 of those examples are longer" in run.log
    assert_identical(run, new_run(data=without, shuffle="on", steps=None).train())
    assert report("inspect", path, seq_len=24)["left_out"] == 120
    assert "120 have no target left" in tessera("inspect", path, seq_len=24).stdout


def test_data_with_no_target_within_the_length_is_refused(new_run, tmp_path):
    data = examples(tmp_path / "a.h5", [40] * 9, [30] * 9)
    assert "needs --seq-len 39" in new_run(data=data).refusal()


@pytest.mark.parametrize("nproc", [1, 2])
def test_a_run_without_an_update_fails_and_exports_nothing(new_run, tmp_path, nproc):
    data = examples(tmp_path / "a.h5", [20] * 9, [20] * 9)
    run = new_run(data=data, steps=4, export=tmp_path / "model", export_every=2, nproc=nproc)
    for _ in range(2):
        assert "no step updated the weights" in run.train(2, save_mode="sync").log
        assert run.status()["state"] == "failed"
        assert not list(tmp_path.glob("model*"))
    assert "was skipped" in tessera("export", run.folder, out=tmp_path / "start").stderr


def test_a_short_run_that_is_never_finite_fails(new_run, tmp_path):
    run = new_run(steps=2, export=tmp_path / "model")
    model = reference.load(run.options["model"])
    model.lm_head.weight.data[0, 0] = math.nan
    model.save_pretrained(tmp_path / "broken")
    assert "not finite" in run.train(1, model=tmp_path / "broken").log
    assert not (tmp_path / "model").exists()
