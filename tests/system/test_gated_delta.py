"""Qwen3.5's gated delta layers, in what test_family_grid.py's short sequences cannot show."""

import math

import families
import numpy as np
import pytest
import reference
import torch
from bounds import assert_follows_in_bf16
from families import config_of, write_letters
from model_files import read_json, tensors, write_json
from peft_reference import make_adapter, round_to_nf4, with_adapter
from product import assert_follows, assert_identical, refusal, tessera
from test_document_mask import Corpus

CONFIG = config_of("qwen3_5_text") | {"num_hidden_layers": 2, "max_position_embeddings": 280}
CONFIG |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_conv_kernel_dim": 4}
CONFIG["rope_parameters"] = {"rope_type": "default", "mrope_section": [1, 1, 1]}
CONFIG["use_cache"] = False  # transformers cannot make one for a model without attention
SEQ_LEN = 150  # two chunks and a part of one
# Three rows. An example of 2 tokens fills one position, and one of 151 a whole row.
EXAMPLES = [151, 70, 2, 65, 2, 12, 98, 50]
SPLIT = {"nproc": 2, "tensor_parallel": 2, "recompute": "selective"}


class Case(families.Case):
    """A model whose heads forget at every pace, from within a token to hardly within a row."""

    def __init__(self, job, folder, **changes):
        super().__init__("qwen3_5_text", job, folder, CONFIG | changes)
        model = self.load()
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.data = torch.tensor([-6.0, 2.5, -4.0, -1.0])
        model.save_pretrained(self.model)
        self.options |= {"steps": 3, "global_batch": 3, "seq_len": SEQ_LEN}


@pytest.fixture(scope="module")
def case(job, tmp_path_factory):
    return Case(job, tmp_path_factory.mktemp("delta"))


@pytest.fixture(scope="module")
def packed(case, tmp_path_factory):
    """The flags for packed examples, and what transformers makes of them one at a time."""
    corpus = Corpus(tmp_path_factory.mktemp("packed"), EXAMPLES, masked=True)
    return corpus.flags, reference.train(case.options, case.load(), corpus.loss)


@pytest.mark.sanitize
def test_the_state_crosses_chunks_and_every_tensor_trains_as_in_transformers(case):
    run, wanted = case.run().train(), reference.train(case.options, case.load())
    assert_follows(run, wanted)
    exported = case.export(run)
    wanted.assert_reached_by(exported)
    assert read_json(exported / "config.json")["rope_parameters"]["mrope_section"] == [1, 1, 1]


@pytest.mark.sanitize
def test_packed_documents_train_as_if_each_were_alone(case, packed):
    flags, wanted = packed
    assert_follows(case.run(**flags, **SPLIT, micro_batch=1).train(), wanted)
    assert_follows_in_bf16(case.run(**flags, precision="bf16").train(), wanted)


def test_documents_and_their_states_cross_the_context_ranks_cuts(case, packed):
    """Two ranks share each key head."""
    flags, wanted = packed
    assert_follows(case.run(**flags, nproc=4, context_parallel=4, micro_batch=1).train(), wanted)


@pytest.mark.simulator
def test_the_cuda_back_end_keeps_documents_apart_and_replays_as_graphs(case, packed):
    flags, wanted = packed
    assert_follows(case.run(**flags, device="sim").train(), wanted)
    short = {"device": "sim", "precision": "bf16", "seq_len": 9, "global_batch": 1}
    assert_identical(case.run(**short, cuda_graphs=True).train(), case.run(**short).train())


def test_a_model_without_attention_trains_with_any_of_its_tensors_frozen(job, tmp_path):
    case = Case(job, tmp_path, layer_types=["linear_attention"] * 2, linear_conv_kernel_dim=1)
    frozen = ["0.linear_attn.A_log", "0.linear_attn.in_proj_z", "0.linear_attn.norm"]
    frozen += ["1.linear_attn.dt_bias", "1.linear_attn.conv1d", "1.linear_attn.in_proj_qkv"]
    model = case.load()
    for name, parameter in model.named_parameters():
        parameter.requires_grad = not any(part in name for part in frozen)
    run = case.run(freeze=[f"*{part}*" for part in frozen], **SPLIT).train()
    assert_follows(run, reference.train(run.options, model))


def test_qlora_rounds_the_projections_and_leaves_the_convolution(case):
    adapter, model = make_adapter(next(case.folders), case.model), case.load()
    round_to_nf4(model, lambda name: "conv1d" not in name)
    run = case.run(adapter=adapter, frozen_dtype="nf4", **SPLIT).train()
    assert_follows(run, reference.train(run.options, with_adapter(model, adapter, True)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("sim", marks=pytest.mark.simulator)])
def test_generation_carries_the_state_and_starts_afresh_when_the_window_moves(
    case, device, tmp_path
):
    """The prompt takes a whole pass and one token more, and the text then outgrows the window."""
    letters = write_letters(tmp_path / "tokenizer.json")
    model, window, start = case.load(), CONFIG["max_position_embeddings"], 0
    ids = np.random.default_rng(0).integers(len(letters), size=257).tolist()
    with torch.no_grad():
        for _ in range(30):
            start = len(ids) - window // 2 if len(ids) - start > window else start
            ids.append(int(model(torch.tensor([ids[start:]])).logits[0, -1].argmax()))
    wanted = "".join(letters[i] for i in ids)
    flags = {"tokenizer": tmp_path / "tokenizer.json", "precision": "fp32", "device": device}
    got = tessera("generate", model=case.model, prompt=wanted[:257], max_new_tokens=30, **flags)
    assert start > 0
    assert got.stdout == wanted + "\n"


def test_fresh_values_are_drawn_as_transformers_draws_them(case, tmp_path):
    config = write_json(tmp_path / "config.json", CONFIG | {"linear_num_value_heads": 400})
    run = case.run(model=config, steps=1, seq_len=2, freeze=["*linear_attn*"]).train()
    fresh = {
        name.partition("linear_attn.")[2]: value
        for name, value in tensors(case.export(run)).items()
    }
    rates = fresh["A_log"].exp()
    assert 0.01 <= rates.min() < 1
    assert 15 < rates.max() <= 16
    assert rates.mean() == pytest.approx(8, abs=5 * 16 / math.sqrt(12 * 400))
    assert (fresh["dt_bias"] == 1).all()
    assert (fresh["norm.weight"] == 1).all()
    assert fresh["conv1d.weight"].std() == pytest.approx(CONFIG["initializer_range"], rel=0.05)


@pytest.mark.parametrize(
    ("changes", "flags", "said"),
    [
        ({}, {"nproc": 4, "tensor_parallel": 4}, "linear attention's 2 key heads"),
        ({"linear_num_value_heads": 3}, {}, "linear_num_value_heads 3 is not a multiple"),
        ({"linear_key_head_dim": 257}, {}, "linear_key_head_dim"),
        ({"linear_conv_kernel_dim": 9}, {}, "linear_conv_kernel_dim"),
        ({"hidden_act": "gelu"}, {}, "hidden_act"),
        ({"attn_output_gate": False}, {}, "attn_output_gate"),
        ({"layer_types": ["sliding_attention"] * 2}, {}, "linear_attention"),
    ],
)
def test_what_it_cannot_compute_is_refused_by_name(changes, flags, said, tmp_path):
    config = write_json(tmp_path / "config.json", CONFIG | changes)
    assert said in refusal("plan", model=config, seq_len=8, **flags)
