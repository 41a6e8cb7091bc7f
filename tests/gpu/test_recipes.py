"""Other objectives, optimizers and compressions match PyTorch in fp32, and follow it in fp16."""

import functools
import json

import distill_reference
import numpy as np
import pytest
import reference
import torch
from bounds import WIDEST
from compress_reference import Compressed
from dropping_reference import Dropping
from product import assert_follows
from tokenizers import Tokenizer, models

# Low enough for no step of these small batches to overflow.
FP16 = {"precision": "fp16", "loss_scale": 256, "attention": "cudnn"}
LETTERS = [chr(0x4E00 + number) for number in range(reference.SMALL["vocab_size"])]
END, BETA = 0, 0.1


def with_optimizer(name, job, _folder):
    flags = {"optimizer": name}
    return flags, reference.train(job | flags)


def distillation(job, folder):
    teacher = reference.make_model(folder, hidden_size=96, head_dim=32, num_hidden_layers=2)
    flags = {"teacher": teacher, "distill_temperature": 2.0}
    student = reference.load(job["model"])
    return flags, distill_reference.train(job | flags, student, reference.load(teacher))


def with_hooks(kind, flags, job, _folder):
    model = reference.load(job["model"])
    kind(model, job | flags)
    return flags, reference.train(job | flags, model)


def bert(job, folder):
    import bert_files  # here, because these two alone need h5py
    import bert_reference

    longest = max(job["seq_len"], 12)
    shape = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2}
    model = bert_reference.make_model(folder, "bert", max_position_embeddings=longest, **shape)
    examples = bert_files.random_examples(17, reference.SMALL["vocab_size"], longest)
    flags = {"model": model, "data": bert_files.variable(folder / "examples.hdf5", examples)}
    flags |= {"seq_len": longest, "optimizer": "lamb", "eps": 1e-4, "seed": 0}
    return flags, bert_reference.train(job | flags, bert_reference.load(model), examples)


def answer_log_probability(model, prompt, answer):
    ids = torch.tensor([*prompt, *answer, END])
    logits = model(ids[None, :-1]).logits[0, len(prompt) - 1 :]
    return -torch.nn.functional.cross_entropy(logits, ids[len(prompt) :], reduction="sum")


def preferences(job, folder):
    """A letter is a token. The three texts of a pair each take up to a third of a row."""
    model = reference.make_model(folder, head_dim=64, bos_token_id=None, eos_token_id=END)
    vocabulary = {letter: number for number, letter in enumerate(LETTERS)}
    Tokenizer(models.BPE(vocabulary, [])).save(str(folder / "tokenizer.json"))
    generator, batch = np.random.default_rng(0), job["global_batch"]
    lengths = generator.integers(1, job["seq_len"] // 3 + 1, (job["steps"] * batch, 3))
    pairs = [[generator.integers(1, len(LETTERS), n).tolist() for n in row] for row in lengths]
    with (folder / "pairs.jsonl").open("w") as file:
        for pair in pairs:
            texts = ("".join(LETTERS[token] for token in ids) for ids in pair)
            row = dict(zip(("prompt", "chosen", "rejected"), texts, strict=True))
            print(json.dumps(row), file=file)
    start = reference.load(model).requires_grad_(False)

    def loss_at(policy, step):
        def reward(*sequence):
            now, before = (answer_log_probability(one, *sequence) for one in (policy, start))
            return BETA * (now - before)

        own = pairs[(step - 1) * batch : step * batch]
        margins = [reward(prompt, good) - reward(prompt, bad) for prompt, good, bad in own]
        return -torch.nn.functional.logsigmoid(torch.stack(margins)).mean()

    flags = {"model": model, "data": folder / "pairs.jsonl", "preference_beta": BETA}
    flags |= {"lr": 2e-4, "min_lr": 2e-5, "eps": 1e-6, "weight_decay": 0}
    return flags, reference.train(job | flags, loss_at=loss_at)


COMPRESSION = {"quantize_weights": 8, "quantize_group": 16, "quantize_activations": 8}
COMPRESSION |= {"prune": "2:4"}
DROPPING = {"drop_tokens_from": 3, "drop_tokens_steps": 6, "seed": 0}

# Each gives its flags and PyTorch's trajectory, which fp32 follows within the tolerance. Muon
# orthogonalises in bf16, and an activation's last bit can decide its eight-bit code.
RECIPES = {
    "lamb": (functools.partial(with_optimizer, "lamb"), 2e-4),
    "muon": (functools.partial(with_optimizer, "muon"), WIDEST),
    "bert": (bert, 2e-4),
    "distillation": (distillation, 2e-4),
    "preferences": (preferences, 5e-4),
    "compression": (functools.partial(with_hooks, Compressed, COMPRESSION), WIDEST),
    "dropping": (functools.partial(with_hooks, Dropping, DROPPING), 2e-4),
}


@pytest.mark.parametrize("name", RECIPES)
def test_one_rank_matches_and_two_follow_in_fp16(new_run, job, tmp_path, group, start, name):
    recipe, tolerance = RECIPES[name]
    flags, wanted = recipe(job, tmp_path / "files")
    assert_follows(new_run(**flags).train(), wanted, tolerance)
    is_split = name in ("muon", "distillation", "compression", "dropping")
    run = new_run(**flags, **FP16, tensor_parallel=1 + is_split)
    start(run, 2)
    assert group.statuses() == [0, 0], group.log()
    assert_follows(run, wanted, WIDEST)


def test_fp16_finds_its_scale_under_graphs_and_resumes_bit_for_bit(new_run):
    """With one token in a batch, the logits' gradient overflows at the first scale."""
    flags = {"precision": "fp16", "deterministic": True, "max_skipped_steps": 3, "steps": 12}
    flags |= {"seq_len": 1, "global_batch": 1, "micro_batch": 1}
    straight = new_run(**flags).train()
    assert straight.column("loss_scale")[:2] == [65536, 32768]
    assert straight.column("skipped_steps")[-1] < 12
    run = new_run(cuda_graphs=True, **flags).train(stop_after=5).train()
    assert run.history() == straight.history()
    assert run.shard_digests() == straight.shard_digests()
