"""Where two features meet: pairs that are refused, and some that must work."""

import json
import math

import pytest
from product import Run, refusal, report, tessera, warnings

SHAPE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 2, "vocab_size": 257, "max_position_embeddings": 32}
CPU = {"device": "cpu", "threads": 1, "precision": "fp32"}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """The flags of a tiny job for each objective."""
    folder = tmp_path_factory.mktemp("jobs")
    for family in "llama", "bert":
        (folder / f"{family}.json").write_text(json.dumps(SHAPE | {"model_type": family}))
    pairs = [{"prompt": f"{i} is", "chosen": " good", "rejected": " bad" * 2} for i in range(8)]
    (folder / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    (folder / "text.txt").write_text("A wren is a bird. " * 20)
    flags = CPU | {"global_batch": 4, "steps": 2, "lr": 1e-2}
    text = flags | {"model": folder / "llama.json", "data": folder / "text.txt"}
    Run(folder / "run", **text).train(tokenizer="bytes", export=folder / "base")
    text["model"] = folder / "base"
    return {
        "next-token": text,
        "preference": text | {"data": folder / "pairs.jsonl"},
        "masked-lm": flags | {"model": folder / "bert.json", "data": "synthetic"},
    }


@pytest.fixture
def run_of(jobs, tmp_path):
    return lambda job, name="run", **flags: Run(tmp_path / name, **jobs[job] | flags)


IN_TOKENS = ("warmup_tokens", "decay_tokens", "batch_ramp_tokens")
DROPPING = {"drop_tokens_from": 4, "drop_tokens_steps": 2}
REFUSED = [
    *[("masked-lm", {flag: 64}, "cannot be used with --objective masked-lm") for flag in IN_TOKENS],
    *[
        ("preference", flags, "cannot be used with --objective preference")
        for flags in (
            *[{flag: 64} for flag in IN_TOKENS],
            {"tokens": 64, "steps": None},
            {"packing": "off"},
            {"document_mask": "off"},
            {"seq_len_ramp_steps": 2},
            {"teacher": "tiny"},
            {"z_loss": 0.1},
            {"lora_dropout": 0.1, "lora_rank": 2},
        )
    ],
    ("preference", {"reference": "bert-base"}, "is an encoder"),
    ("next-token", {"objective": "masked-lm"}, "needs an encoder"),
    ("next-token", {"mask_rate": 0.2}, "is not masked-lm"),
    ("next-token", {"preference_loss": "ipo"}, "is not preference"),
    ("next-token", {"preference_beta": 0.2}, "is not preference"),
    ("masked-lm", {"reference": "tiny"}, "is not preference"),
    ("next-token", {"optimizer": "muon", "freeze": "*_proj.weight"}, "no matrix of the blocks"),
    ("next-token", {"statistics": "adam", "optimizer": "muon", "lora_rank": 2}, "--optimizer muon"),
    ("next-token", {"quantize_weights": 4, "lora_rank": 2}, "cannot go with an adapter"),
    ("next-token", {"prune": 0.5, "frozen_dtype": "nf4", "freeze": "*q_proj*"}, "weights in NF4"),
    ("next-token", {"quantize_weights": 8, "precision": "fp8"}, "round them again"),
    ("next-token", {"quantize_activations": 8, "precision": "fp8"}, "round them again"),
    ("next-token", {"quantize_group": 32, "prune": 0.5}, "without --quantize-weights"),
    ("next-token", {"compress_from": 1}, "has no effect without"),
    ("next-token", DROPPING, "a model of 2 layers"),
    ("next-token", DROPPING | {"seq_len": 4}, "because --seq-len is 4"),
    ("next-token", {"drop_tokens_from": 4}, "needs --drop-tokens-steps"),
    ("next-token", {"drop_tokens_steps": 4}, "needs --drop-tokens-from"),
    ("preference", DROPPING, "cannot be used with --objective preference"),
    (
        "next-token",
        {"keep_layers": 0, "lora_rank": 2, "export_format": "adapter", "export": "adapter"},
        "--export-format adapter",
    ),
]


@pytest.mark.parametrize(("job", "flags", "cause"), REFUSED, ids=str)
def test_plan_and_train_refuse_a_pair_alike(run_of, tmp_path, monkeypatch, job, flags, cause):
    monkeypatch.chdir(tmp_path)
    run = run_of(job, **flags)
    message = refusal("plan", **run.options)
    assert cause in message
    assert next(iter(flags)).replace("_", "-") in message
    assert refusal("train", **run.options) == message
    assert not run.steps()


@pytest.mark.parametrize("job", ["masked-lm", "preference"])
def test_examples_refuse_cudnns_dense_attention(jobs, job):
    gpu = {"device": "cuda", "precision": "bf16", "attention": "cudnn-dense"}
    assert "--attention cudnn-dense does not go with" in refusal("plan", **jobs[job] | gpu)


def assert_eval_repeats(run, **flags):
    scores = report("eval", data=run.options["data"], **CPU | flags)
    for key in "loss", "reward_chosen", "reward_rejected":
        assert scores[key] == pytest.approx(run.metrics()[-1][f"eval_{key}"], rel=1e-4, abs=1e-6)


@pytest.mark.parametrize(
    "flags",
    [
        {"keep_layers": 1, "model_set": "rope_theta=5"},
        {"add_token": "<new>", "preference_loss": "ipo", "preference_beta": 0.5},
        {"lora_rank": 2, "frozen_dtype": "nf4", "train_also": "*norm*"},
        {"model": "tiny", "model_set": "num_hidden_layers=1", "tokenizer": "bytes", "seed": 5},
    ],
    ids=str,
)
def test_eval_scores_a_run_against_the_model_that_it_began_as(jobs, run_of, flags):
    run = run_of("preference", eval_data=jobs["preference"]["data"], **flags).train()
    assert_eval_repeats(run, model=run.folder)
    assert "had one, and the head skips" not in run.log


def test_a_models_own_quantised_activations_go_with_it(jobs, run_of):
    model = run_of("next-token", "rounding", quantize_activations=3).train().folder
    run = run_of("preference", model=model, lora_rank=2, quantize_activations=3).train()
    assert run.column("loss")[0] == pytest.approx(math.log(2))
    fp8 = {"precision": "fp8", "device": "cpu"}
    assert "round them again" in refusal("plan", **jobs["next-token"] | fp8, teacher=model)
    assert "round them again" in refusal("eval", model=model, data="synthetic", **fp8)
    assert "round them again" in refusal("generate", model=model, prompt="A", **fp8)


def test_an_adapters_reference_is_its_base_as_the_flags_make_it(jobs, run_of, tmp_path):
    base = {"model": jobs["preference"]["model"], "frozen_dtype": "nf4"}
    base |= {"model_set": "rope_theta=5"}
    run = run_of("preference", eval_data=jobs["preference"]["data"], lora_rank=2, **base)
    run.train(export=tmp_path / "adapter", export_format="adapter")
    assert_eval_repeats(run, adapter=tmp_path / "adapter", **base)


@pytest.mark.parametrize("kind", ["folder", "run"])
def test_preferences_go_on_from_an_adapter_with_dropout(jobs, run_of, tmp_path, kind):
    tuned = run_of("next-token", "tuned", lora_rank=2, lora_dropout=0.1)
    tuned.train(export=tmp_path / "adapter", export_format="adapter")
    adapter = tuned.folder if kind == "run" else tmp_path / "adapter"
    run = run_of("preference", adapter=adapter, eval_data=jobs["preference"]["data"])
    tessera("train", config=run.train(stop_after=1).folder / "config.yaml")
    assert run.column("step") == [1, 2]
    assert_eval_repeats(run, model=run.folder)


def test_a_resume_may_give_up_preferences_and_must_name_a_reference_to_take_them_up(jobs, run_of):
    run = run_of("preference", steps=3).train(stop_after=1)
    text = {"data": jobs["next-token"]["data"], "stop_after": 1}
    assert "and now has none" in refusal("train", **run.options | text)
    run.train(**text, accept_changes=True)
    assert "had no reference" in refusal("train", **run.options, accept_changes=True)
    run.train(reference=run.options["model"], accept_changes=True)
    assert ["reward_margin" in line for line in run.metrics()] == [True, False, True]


def test_adams_flags_draw_a_warning_where_muon_takes_everything(run_of):
    (warning,) = warnings(run_of("next-token", optimizer="muon", lora_rank=2, eps=1).train().log)
    assert "--eps has no effect" in warning


def test_inspect_suggests_no_generating_with_an_encoder(run_of):
    summary = tessera("inspect", run_of("masked-lm").train().folder).stdout
    assert "tessera eval --model" in summary
    assert "generate" not in summary
