"""The main job, made small: tune on chats with default flags, be killed, resume and export."""

import pytest
import reference
import torch
from bounds import bf16_bound
from corpora import lines
from product import Fault, Run, execute
from simulated import planted
from test_chat import CHATML, answer_mask, make_tokenizer, template_ids, turns
from transformers import AutoTokenizer
from transformers.utils import logging

SHAPE = {"vocab_size": 1000, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 32}
CHATS = [turns(f"{i}?", "the rain") for i in range(88)]


def held_out_loss(folder):
    model, tokenizer = reference.load(folder), AutoTokenizer.from_pretrained(folder)
    losses = []
    for chat in CHATS[80:]:
        ids = torch.tensor([template_ids(tokenizer, chat)])
        labels = ids.where(torch.tensor([answer_mask(tokenizer, chat)]).bool(), -100)
        losses.append(model(ids, labels=labels).loss.item())
    return sum(losses) / len(losses)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "where",
    [
        {"device": "cpu"},
        pytest.param({"device": "sim", "attention": "cudnn"}, marks=pytest.mark.simulator),
    ],
    ids=["cpu", "sim"],
)
def test_a_default_fine_tune_survives_a_kill_and_learns(tmp_path, caplog, where):
    model, data, export = tmp_path / "model", tmp_path / "chats", tmp_path / "tuned"
    make_tokenizer(reference.make_model(model, **SHAPE), CHATML)
    data.mkdir()
    for name, chats in (("train", CHATS[:80]), ("test", CHATS[80:])):
        (data / f"{name}.jsonl").write_bytes(lines({"messages": chat} for chat in chats))
    run = Run(tmp_path / "run", model=model, data=data, eval_data=data, nproc=2, **where)
    env = planted(cudnn="on")

    kill = Fault(tmp_path / "calls", "step-00000006.partial/shard", "kill")
    assert execute(kill.prefix + run.command(save_every=3, export=export), None, env).returncode
    assert run.steps() == [3]
    assert "resumed from" in run.train(env=env, export=export).log
    assert "warning" not in run.log
    assert ("attention: cuDNN" in run.log) == ("attention" in where)
    assert run.column("step") == list(range(1, 21))

    before = held_out_loss(model)
    logging.add_handler(caplog.handler)
    try:
        after = held_out_loss(export)
    finally:
        logging.remove_handler(caplog.handler)
    assert not caplog.text
    assert after < before - 0.02
    tokenizer = AutoTokenizer.from_pretrained(export)
    targets = sum(sum(answer_mask(tokenizer, chat)) for chat in CHATS[80:])
    assert run.metrics()[-1]["eval_loss"] == pytest.approx(after, bf16_bound(model, targets))
