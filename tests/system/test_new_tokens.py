"""New tokens get rows in the embedding and the head, which train with LoRA too."""

import json

import h5py
import numpy as np
import pytest
import reference
import torch
from corpora import lines
from model_files import read_json, tensors
from peft import AutoPeftModelForCausalLM
from peft_reference import assert_same_logits, with_adapter
from product import assert_follows, report, tessera
from test_tokenizer_carrying import CPU, make_model
from transformers import AutoTokenizer

ADDED = ["<a>", "<b>", "<c>"]
SPLIT = {"nproc": 4, "tensor_parallel": 2, "micro_batch": 1, "frozen_weights": "sharded"}


class Case:
    """A model with `spare` rows past its tokenizer, and data that is full of the new tokens."""

    def __init__(self, bases, folder, spare=0, **config):
        self.bases, self.model = bases, folder / "model"
        self.size = len(AutoTokenizer.from_pretrained(make_model(self.model, "gpt2")))
        make_model(self.model, "gpt2", vocab_size=self.size + spare, **config)
        self.rows = self.size + max(spare, len(ADDED))
        generator = np.random.default_rng(0)
        words = generator.choice([*ADDED, " the", " cat", "1"], (8, 80))
        (folder / "a.jsonl").write_bytes(lines(["".join(row) for row in words]))
        tessera(
            "prepare", folder / "a.jsonl", tokenizer=self.model, add_token=ADDED, out=folder / "d"
        )
        self.data = folder / "d"

    def run(self, **flags):
        return self.bases.run("llama", model=self.model, data=self.data, **flags)

    def grown(self):
        """With the mean that transformers draws its new rows closely around."""
        model = reference.load(self.model)
        matrices = (model.get_input_embeddings, model.get_output_embeddings)
        old, means = model.config.vocab_size, [one().weight.mean(0) for one in matrices]
        model.resize_token_embeddings(self.rows)
        for one, mean in zip(matrices, means, strict=True):
            torch.testing.assert_close(
                one().weight[old:], mean.expand(self.rows - old, -1), rtol=0, atol=1e-5
            )
            one().weight.data[old:] = mean
        return model

    def trained(self, model):
        with h5py.File(self.data / "tokens-000000.h5") as shard:
            np.save(self.data.with_suffix(".npy"), shard["tokens"][:])
        return reference.train(self.run().options | {"data": self.data.with_suffix(".npy")}, model)


@pytest.mark.sanitize
@pytest.mark.parametrize("tied", [False, True])
def test_the_model_grows_as_in_transformers_and_resumes(bases, tmp_path, tied):
    case = Case(bases, tmp_path, tie_word_embeddings=tied)
    run = case.run().train(stop_after=2, nproc=2, tensor_parallel=2).train()
    wanted = case.trained(case.grown())
    assert_follows(run, wanted)
    exported = bases.export(run.folder)
    assert read_json(exported / "config.json")["vocab_size"] == case.size + 3
    assert len(AutoTokenizer.from_pretrained(exported)) == case.size + 3
    wanted.assert_reached_by(exported)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("config", "flags"),
    [
        ({}, {}),
        ({"tie_word_embeddings": True}, {}),
        ({"spare": 1}, {"train_also": "lm_head.weight"}),
        pytest.param(
            {"spare": 9, "tie_word_embeddings": True},
            {"device": "sim"},
            marks=pytest.mark.simulator,
        ),
    ],
    ids=["untied", "tied", "a whole head", "spare rows on the simulator"],
)
def test_with_lora_only_the_new_rows_train_and_both_exports_have_them(
    bases, tmp_path, config, flags
):
    case, flags = Case(bases, tmp_path, **config), flags | {"lora_rank": 2}
    still = case.run(**flags, lr=0, min_lr=0).train(stop_after=1)
    start = with_adapter(case.grown(), bases.export(still.folder, format="adapter"), trainable=True)
    wanted = case.trained(start)
    run = case.run(**flags).train(stop_after=2, **SPLIT).train()
    assert_follows(run, wanted)

    merged = reference.load(bases.export(run.folder))
    assert_same_logits(merged, wanted.model)
    changed = merged.get_input_embeddings().weight != case.grown().get_input_embeddings().weight
    moved = merged.get_input_embeddings().weight - case.grown().get_input_embeddings().weight
    assert not changed[: case.size].any()
    assert (moved.abs().amax(1) > 1e-4).nonzero().flatten().tolist() == [
        case.size + i for i in range(3)
    ]

    adapter = bases.export(run.folder, format="adapter")
    assert not [name for name in tensors(adapter) if name.endswith("embed_tokens.weight")]
    ids = torch.arange(case.size - 5, case.size + 3)[None]
    loaded = AutoPeftModelForCausalLM.from_pretrained(adapter)
    torch.testing.assert_close(loaded(ids).logits, merged(ids).logits, rtol=0, atol=1e-5)
    assert "cannot take new tokens" in case.run().refusal(adapter=adapter, add_token="<d>")


def test_a_tokenizer_that_is_larger_than_the_embedding_grows_it(bases, tmp_path):
    case = Case(bases, tmp_path, spare=-4)
    (tmp_path / "b.txt").write_text("the cat sat " * 200)
    run = bases.run("llama", model=case.model, data=tmp_path / "b.txt", lora_rank=2).train()
    assert f"grown from {case.size - 4} to {case.size}" in run.log
    config = read_json(bases.export(run.folder, format="adapter") / "adapter_config.json")
    assert config["trainable_token_indices"]["lm_head"] == list(range(case.size - 4, case.size))


def test_the_plan_counts_the_new_rows(bases, tmp_path):
    model = Case(bases, tmp_path).model
    before, after = (report("plan", model=model, add_token=added) for added in ([], ADDED))
    assert after["parameters"] - before["parameters"] == 2 * 3 * 64


def test_one_command_teaches_a_base_model_chatml(bases, tmp_path):
    model = Case(
        bases, tmp_path, initializer_range=0.2
    ).model  # a frozen head must tell tokens apart
    chat = [{"role": "user", "content": "1"}, {"role": "assistant", "content": "the cat"}]
    (tmp_path / "chats.jsonl").write_text((json.dumps({"messages": chat}) + "\n") * 8)
    flags = {
        "chat_template": "chatml",
        "add_token": ["<|im_start|>", "<|im_end|>"],
        "lora_rank": 16,
    }
    flags |= {
        "steps": 100,
        "lr": 0.01,
        "global_batch": 1,
        "seq_len": 64,
        "export": tmp_path / "tuned",
    }
    tessera(
        "train", model=model, data=tmp_path / "chats.jsonl", out=tmp_path / "run", **flags, **CPU
    )

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "tuned")
    prompt = tokenizer.apply_chat_template(
        chat[:1], add_generation_prompt=True, return_tensors="pt"
    )
    (ids,) = reference.load(tmp_path / "tuned").generate(**prompt, max_new_tokens=20)
    assert tokenizer.decode(ids[prompt["input_ids"].shape[1] :]) == "the cat<|im_end|>"
    adapter = bases.export(tmp_path / "run", format="adapter")
    for source in ({"model": tmp_path / "run"}, {"model": model, "adapter": adapter}):
        assert tessera("generate", chat=True, prompt="1", **source, **CPU).stdout == "the cat\n"


def test_with_lora_a_token_that_the_tokenizer_has_can_be_made_to_train(bases, tmp_path):
    case = Case(bases, tmp_path, tie_word_embeddings=True)
    known = AutoTokenizer.from_pretrained(case.model).convert_tokens_to_ids("<|endoftext|>")
    flags = {"data": tmp_path / "a.jsonl", "add_token": ["<|endoftext|>", "<a>"]}
    assert "has no effect" in case.run().refusal(**flags)
    run = case.run(lora_rank=2).train(stop_after=2, **flags).train(**flags)
    before, after = (
        tensors(folder)["model.embed_tokens.weight"]
        for folder in (case.model, bases.export(run.folder))
    )
    assert (before != after[: case.size]).any(1).nonzero().flatten().tolist() == [known]
    config = read_json(bases.export(run.folder, format="adapter") / "adapter_config.json")
    assert config["trainable_token_indices"] == [known, case.size]


def test_tokens_added_to_a_tokenizer_from_elsewhere_train_on_spare_rows(bases, tmp_path):
    case = Case(bases, tmp_path, spare=9)
    bare = make_model(tmp_path / "bare", vocab_size=case.rows)
    flags = {"data": tmp_path / "a.jsonl", "tokenizer": case.model, "add_token": "<a>"}
    run = bases.run("llama", model=bare, lora_rank=2, **flags).train()
    config = read_json(bases.export(run.folder, format="adapter") / "adapter_config.json")
    assert config["trainable_token_indices"]["lm_head"] == [case.size]
    assert "the head is frozen" in case.run(freeze="lm_head*").train().log


def test_a_branch_cannot_gain_tokens(bases, tmp_path):
    flags = {"model": Case(bases, tmp_path).model, "data": tmp_path / "a.jsonl"}
    parent = bases.run("llama", **flags).train(stop_after=1)
    branch = bases.run("llama", resume=parent.checkpoint(), reset="data", **flags)
    assert "cannot gain tokens" in branch.refusal(add_token="<a>", accept_changes=True)
