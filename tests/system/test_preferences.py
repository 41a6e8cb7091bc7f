"""DPO trains as TRL's own trainer does, on every mesh and both back ends."""

import functools
import math
import shutil

import numpy as np
import pytest
import reference
import trl_reference
from bounds import WIDEST
from corpora import lines
from peft_reference import make_adapter
from product import Run, assert_follows, assert_identical, refusal, report, tessera
from test_chat import TEMPLATES, make_tokenizer
from trl_reference import REWARDS, make_pairs

SIMULATOR = pytest.mark.simulator
TOLERANCE = 5e-4
SHAPES = ["strings", "whole strings", "chats", "whole chats"]
LOSSES = {"sigmoid": 0.1, "ipo": 0.4, "hinge": 0.7}
SMALL = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 45}
LAYOUTS = {
    "tensor": {"nproc": 2, "tensor_parallel": 2, "micro_batch": 3, "recompute": "full"},
    "context": {"nproc": 2, "context_parallel": 2, "micro_batch": 2},
    "pipeline": {"nproc": 2, "pipeline_parallel": 2, "micro_batch": 1},
    "shard": {"nproc": 3, "micro_batch": 1, "frozen_weights": "sharded"},
    "replicate": {"nproc": 2, "shard": 1, "offload": "all", "offload_horizon": 1},
    "all": {"nproc": 8, "tensor_parallel": 2, "context_parallel": 2, "pipeline_parallel": 2},
}


class Pairs:
    """A model with a tokenizer, pairs of each shape, and what TRL makes of them."""

    def __init__(self, job, folders):
        self.folders = folders
        self.model = self.make_model()
        sizes = {"steps": 4, "seq_len": 64, "lr": 1e-3, "weight_decay": 0}
        rate = {"schedule": "constant", "warmup_steps": 0, "min_lr": None}
        self.flags = job | sizes | rate | {"model": self.model, "eval_every": 0}
        self.wanted = functools.cache(self.ask_trl)
        self.adapter = functools.cache(self.make_adapter)

    def make_model(self, **changes):
        """Nothing follows this template's end of turn, where TRL would score that too."""
        folder = self.folders.mktemp("model")
        ends = {"eos_token": "<|eot_id|>", "pad_token": "<|eot_id|>"}
        tokenizer = make_tokenizer(folder, TEMPLATES["llama3"], llama=True, **ends)
        return reference.make_model(folder, **SMALL | {"vocab_size": len(tokenizer)} | changes)

    def run(self, shape="strings", loss="sigmoid", **flags):
        folder = self.folders.mktemp("pairs")
        (folder / "train.jsonl").write_bytes(lines(make_pairs(shape, 20)))
        (folder / "held.jsonl").write_bytes(lines(make_pairs(shape, 3, seed=1)))
        data = {"data": folder / "train.jsonl", "eval_data": folder / "held.jsonl"}
        if loss != "sigmoid":
            flags |= {"preference_loss": loss, "preference_beta": LOSSES[loss]}
        if shape.endswith("strings"):
            flags.setdefault("seq_len", 24)
        return Run(folder / "run", **self.flags | data | flags)

    def make_adapter(self, tuning):
        """A fresh one is the one that Tessera draws, since A is random."""
        folder = self.folders.mktemp("adapter")
        if tuning == "adapter":
            return make_adapter(folder, self.model, lora_dropout=0.3)
        untrained = self.run(**self.tuning(tuning), lr=0, steps=1).train()
        tessera("export", untrained.folder, out=folder, format="adapter", dtype="fp32")
        return folder

    def tuning(self, name):
        if name == "adapter":
            return {"adapter": self.adapter(name)}
        return {"lora_rank": 4, "lora_alpha": 16} if name == "lora" else {}

    def ask_trl(self, shape, loss, tuning, **flags):
        options = self.run(shape, loss, **flags).options
        adapter = None if tuning == "full" else self.adapter(tuning)
        pairs, held_out = make_pairs(shape, 20), make_pairs(shape, 3, seed=1)
        return trl_reference.train(options, pairs, held_out, adapter)


@pytest.fixture(scope="module")
def pairs(job, tmp_path_factory):
    return Pairs(job, tmp_path_factory)


def assert_scores_follow(got, wanted, prefix="eval_"):
    for key in ("loss", *REWARDS):
        assert got[prefix + key] == pytest.approx(wanted[f"eval_{key}"], TOLERANCE, 2e-5), key


def assert_follows_trl(run, wanted):
    """While the model is the reference, the accuracy is that of rounding errors."""
    assert_follows(run, wanted, TOLERANCE)
    for key in REWARDS:
        first = key == "reward_accuracy"
        got, expected = run.column(key)[first:], wanted.column(key)[first:]
        np.testing.assert_allclose(got, expected, TOLERANCE, 2e-5, err_msg=key)
    assert_scores_follow(run.metrics()[-1], wanted.lines[-1])


CORE = {
    ("strings", "sigmoid", "full"),
    ("whole chats", "ipo", "full"),
    ("chats", "hinge", "lora"),
    ("whole strings", "sigmoid", "adapter"),
}


@pytest.mark.sampled(1, core=lambda shape, loss, tuning: (shape, loss, tuning) in CORE)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("tuning", ["full", "lora", "adapter"])
def test_it_follows_trl_across_a_resume_on_another_mesh(pairs, shape, loss, tuning):
    run = pairs.run(shape, loss, **pairs.tuning(tuning)).train(stop_after=2)
    assert "lose" in run.log, "no pair is truncated"
    assert_follows_trl(run.train(**LAYOUTS["tensor"]), pairs.wanted(shape, loss, tuning))


@pytest.mark.sampled(1, core=lambda layout, lora: (layout, lora) in {("all", 0), ("shard", 1)})
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("lora", [0, 1])
def test_no_layout_changes_the_result(pairs, layout, lora):
    case = ("chats", "hinge", "lora") if lora else ("whole chats", "ipo", "full")
    run = pairs.run(*case[:2], **pairs.tuning(case[2]), **LAYOUTS[layout]).train()
    assert_follows_trl(run, pairs.wanted(*case))
    assert set(run.column("device_bytes")) == {report("plan", **run.options)["device_bytes"]}


@SIMULATOR
@pytest.mark.parametrize(
    ("case", "flags"),
    [
        (("whole chats", "ipo", "full"), LAYOUTS["context"]),
        (("chats", "hinge", "lora"), {"cuda_graphs": True, "micro_batch": 2}),
    ],
    ids=["context", "lora in graphs"],
)
def test_the_cuda_back_end_follows_trl(pairs, case, flags):
    run = pairs.run(*case[:2], **pairs.tuning(case[2]), **flags, device="sim")
    assert_follows_trl(run.train(), pairs.wanted(*case))


def test_logits_that_take_several_chunks_give_the_same_result(pairs):
    """A chunk has 32 MiB, which is 40 rows here and 80 on two tensor ranks."""
    model = pairs.make_model(vocab_size=200000, hidden_size=8, num_hidden_layers=1, head_dim=4)
    flags = {"model": model, "steps": 1, "global_batch": 2, "eval_data": None, "save_mode": "off"}
    flags |= {"loss": "ipo", "micro_batch": 2}
    whole = pairs.run(**flags | {"micro_batch": 1}, nproc=2, tensor_parallel=2).train()
    assert_follows(pairs.run(**flags).train(), whole)


def test_a_named_reference_serves_training_and_eval(pairs):
    other = pairs.make_model(model_type="qwen2", num_hidden_layers=1, hidden_size=48)
    run = pairs.run(reference=other).train()
    wanted = pairs.wanted("strings", "sigmoid", "full", reference=other)
    assert_follows_trl(run, wanted)

    flags = {key: run.options[key] for key in ("seq_len", "precision", "device", "threads")}
    flags |= {"model": run.folder, "data": run.options["eval_data"]}
    scores = report("eval", **flags)
    assert_scores_follow(scores, wanted.lines[-1], prefix="")
    assert (scores["pairs"], scores["accuracy"]) == (3, scores["reward_accuracy"])
    assert "perplexity" not in scores
    assert report("eval", **flags, reference=run.folder)["reward_margin"] == 0
    assert "give --reference" in refusal("eval", **flags | {"model": pairs.model})


def test_eval_measures_an_adapter_against_its_base(pairs):
    run = pairs.run("chats", "hinge", **pairs.tuning("lora")).train()
    names = ("seq_len", "precision", "device", "threads", "preference_loss", "preference_beta")
    flags = {key: run.options[key] for key in names}
    adapter = run.folder.with_name("adapter")
    tessera("export", run.folder, out=adapter, format="adapter", dtype="fp32")
    for model in {"model": run.folder}, {"model": pairs.model, "adapter": adapter}:
        scores = report("eval", data=run.options["eval_data"], **flags | model)
        assert_scores_follow(scores, pairs.wanted("chats", "hinge", "lora").lines[-1], prefix="")


def test_the_reference_stays_the_starting_model_and_nothing_is_dropped_out(pairs, tmp_path):
    whole = pairs.run(precision="bf16").train()
    assert whole.column("loss")[0] == pytest.approx(math.log(2), 1e-3)
    model = shutil.copytree(pairs.model, tmp_path / "model")
    flags = {"model": model, "model_set": "attention_dropout=0.5", "precision": "bf16"}
    run = pairs.run(**flags).train(stop_after=2)
    assert "preference-beta" in run.refusal(preference_beta=0.5)
    assert_identical(run.train(), whole)


def test_with_lora_the_reference_has_no_weights_of_its_own(pairs):
    """What trains beside an adapter changes the model under it, so that needs a copy."""

    def planned(**flags):
        sizes = {"seq_len": 16, "global_batch": 1, "precision": "bf16", "device": "cpu"}
        return report("plan", model="llama3-1b", lora_rank=4, **sizes | flags)["device_bytes"]

    alone, weights = planned(), 2 * 1.2e9
    assert planned(objective="preference") - alone < 0.05 * weights
    assert planned(objective="preference", train_also="model.norm.*") - alone > weights


def test_what_trains_beside_lora_is_left_out_of_the_reference(pairs):
    flags = pairs.tuning("lora") | {"train_also": ["lm_head.*", "*norm*"]}
    named = pairs.run(**flags, reference=pairs.model).train()
    assert_follows(pairs.run(**flags).train(stop_after=2).train(), named, 1e-6)


def test_experts_train_alike_on_any_mesh(pairs):
    experts = {"model_type": "mixtral", "num_local_experts": 4, "router_aux_loss_coef": 0.5}
    model = pairs.make_model(**experts)
    one = pairs.run(model=model, micro_batch=5).train()
    assert_follows(pairs.run(model=model, nproc=2, expert_parallel=2, micro_batch=1).train(), one)
    assert one.column("balance_loss")[0] == pytest.approx(0.5 * 2, 0.5)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"z_loss": 1e-4}, "--z-loss cannot be used with --objective preference"),
        ({"lora_rank": 2, "lora_dropout": 0.1}, "--lora-dropout cannot be used with --objective"),
        ({"teacher": "tiny"}, "--teacher cannot be used with --objective preference"),
        ({"preference_beta": 0}, "--preference-beta"),
        ({"objective": "next-token", "preference_loss": "ipo"}, "--preference-loss has no effect"),
        ({"objective": "next-token", "reference": "tiny"}, "--reference has no effect"),
    ],
)
def test_flags_that_make_no_sense_are_refused(pairs, flags, cause):
    assert cause in refusal("plan", model=pairs.model, **{"objective": "preference"} | flags)


def test_fp16s_loss_scale_reaches_the_gradient(pairs):
    run = pairs.run(precision="fp16", loss_scale=256, nproc=2, tensor_parallel=2).train()
    assert_follows(run, pairs.wanted("strings", "sigmoid", "full"), WIDEST)
