"""Each kind of layer keeps the documents of a row of examples apart, whatever its length is."""

import copy
import itertools
import random

import expert_reference
import numpy as np
import pytest
import reference
import torch
from corpora import lines
from families import GRID, config_of, write_letters
from model_files import write_json
from product import Run, assert_follows
from test_families import COMMON, MODELS
from test_sampling import samples_of

BETA = 0.1
CONFIGS = {name: config_of(name) for name in GRID} | {"gpt2": COMMON | MODELS["gpt2"]}
OFFLOAD = {"offload": "activations", "offload_horizon": 1, "recompute": "none"}
MESHES = {
    "pipeline": {"nproc": 2, "pipeline_parallel": 2, "micro_batch": 2, "recompute": "full"},
    "context": {"nproc": 4, "context_parallel": 2, "tensor_parallel": 2, "micro_batch": 3},
    "offload": {"nproc": 2, "micro_batch": 2} | OFFLOAD,
}
CORE = [("gpt2", "context"), ("mixtral", "offload")]
CASES = dict(zip(GRID, itertools.cycle(MESHES))) | dict(CORE)


def pairs_run(job, folder, name, **flags):
    """Of three pairs a row can be longer than GPT-2's 40 positions."""
    model = reference.make_model(folder / "model", base=CONFIGS[name])
    *letters, end = write_letters(model / "tokenizer.json")
    write_json(model / "tokenizer_config.json", {"eos_token": end})
    generator = random.Random(0)

    def text():
        return "".join(generator.choices(letters, k=generator.randint(2, 9)))

    rows = [{"prompt": text(), "chosen": text(), "rejected": text()} for _ in range(15)]
    (folder / "pairs.jsonl").write_bytes(lines(rows))
    sizes = {"steps": 3, "warmup_steps": 1, "seq_len": 19, "lr": 1e-3, "min_lr": 1e-4, "eps": 1e-6}
    flags |= {"model": model, "data": folder / "pairs.jsonl", "preference_beta": BETA}
    return Run(folder / "run", **job | sizes | flags)


def sides_of(sample):
    inputs = torch.tensor(sample["inputs"])
    targets = torch.tensor([-100 if target is None else target for target in sample["targets"]])
    middle = sample["documents"][1]["start"]
    return [(inputs[:middle], targets[:middle]), (inputs[middle:], targets[middle:])]


def train_alone(run, coefficient):
    """transformers runs each document by itself. Also gives each step's balance loss."""
    model = reference.load(run.options["model"], attn_implementation="eager")
    start, balances = copy.deepcopy(model).requires_grad_(False), []

    def loss_at(model, step):
        sides = [side for sample in samples_of(run, step) for side in sides_of(sample)]
        own = [expert_reference.row_loss(model, [side]) for side in sides]
        before = torch.stack([expert_reference.row_loss(start, [side])[0] for side in sides])
        rewards = BETA * (before - torch.stack([loss for loss, _, _ in own]))
        loss = -torch.nn.functional.logsigmoid(rewards[::2] - rewards[1::2]).mean()
        if not coefficient:
            return loss
        balance = coefficient * torch.stack([term for _, terms, _ in own for term in terms]).mean()
        balances.append(balance.item())
        return loss + (balance - balance.detach())

    return reference.train(run.options, model, loss_at), balances


def assert_follows_documents_alone(run, name):
    wanted, balances = train_alone(run, CONFIGS[name].get("router_aux_loss_coef", 0))
    assert_follows(run, wanted)
    if balances:
        np.testing.assert_allclose(run.column("balance_loss"), balances, 1e-4)


@pytest.mark.sampled(1, core=lambda name, mesh: (name, mesh) in CORE)
@pytest.mark.parametrize(("name", "mesh"), CASES.items())
def test_pairs_train_as_if_each_document_were_alone(job, tmp_path, name, mesh):
    assert_follows_documents_alone(pairs_run(job, tmp_path, name, **MESHES[mesh]).train(), name)


@pytest.mark.simulator
def test_a_group_of_experts_exchanges_rows_of_different_lengths(job, tmp_path):
    name, mesh = "qwen3_5_moe_text", MESHES["offload"] | {"expert_parallel": 2}
    run = pairs_run(job, tmp_path, name, **mesh, device="sim", steps=2).train()
    assert_follows_documents_alone(run, name)
