"""Every family, and every way of tuning, goes through a pipeline as through one rank."""

import pytest
import reference
import test_document_mask as documents
import test_new_tokens as new_tokens
from expert_reference import assert_routes_alike
from families import GRID, config_of
from peft_reference import assert_same_logits, with_adapter
from product import assert_follows
from test_families import DROPPING, Family
from test_freezing import CASES, reference_of
from test_pipeline import mesh

LAYER_INPUTS = "gemma4_text with layer inputs"
CORE = (LAYER_INPUTS, "qwen3_5_moe_text", "gemma4_unified_text")


@pytest.mark.sampled(2, core=lambda name: name in CORE)
@pytest.mark.parametrize("name", GRID)
def test_a_family_matches_transformers_with_as_many_stages_as_layers(grid_case, name):
    case, layers = grid_case(name), config_of(name)["num_hidden_layers"]
    run = case.run(micro_batch=2, **mesh(layers, layers)).train()
    assert_routes_alike(run, case.wanted)
    assert_same_logits(case.load(case.export(run)), case.wanted.model)


@pytest.mark.sampled(1, core=lambda layout: layout.get("tensor_parallel") == 2)
@pytest.mark.parametrize(
    "layout",
    [
        mesh(4, 2, pipeline_chunks=2, tensor_parallel=2, recompute="full"),
        mesh(4, 2, context_parallel=2, recompute="selective"),
        mesh(6, 3, offload="all", offload_horizon=1),
        pytest.param(mesh(2, 2, pipeline_chunks=2, device="sim"), marks=pytest.mark.simulator),
    ],
    ids=str,
)
def test_layer_inputs_and_lent_keys_cross_the_cuts_on_any_mesh(grid_case, layout):
    case = grid_case(LAYER_INPUTS)
    assert_follows(case.run(micro_batch=1, **layout).train(), case.wanted)


@pytest.mark.sampled(1, core=lambda layout: "pipeline_chunks" in layout)
@pytest.mark.parametrize(
    "layout",
    [
        mesh(4, 2, expert_parallel=2, pipeline_chunks=2),  # not every stage has experts
        mesh(8, 2, expert_parallel=2, recompute="full"),
        mesh(8, 2, expert_parallel=4, tensor_parallel=2, context_parallel=2),
        pytest.param(mesh(4, 2, expert_parallel=2, device="sim"), marks=pytest.mark.simulator),
    ],
    ids=str,
)
def test_the_ranks_of_a_stage_divide_its_experts(grid_case, layout):
    case = grid_case("qwen2_moe")
    run = case.run(micro_batch=1, **layout).train()
    assert_routes_alike(run, case.wanted)
    assert_same_logits(case.load(case.export(run)), case.wanted.model)


@pytest.mark.sampled(1, core=lambda name: name == "dropping gpt2")
@pytest.mark.parametrize("name", DROPPING)
def test_dropout_has_the_masks_of_one_rank(job, tmp_path, name):
    family = Family(name, job, tmp_path)
    assert_follows(family.train(micro_batch=1, recompute="full", **mesh(3, 3)), family.wanted)


@pytest.mark.sampled(1, core=lambda name, masked: name == "qwen2" and masked)
@pytest.mark.parametrize("masked", [True, False], ids=["masked examples", "a stream"])
@pytest.mark.parametrize("name", ["qwen2", "gpt2"])
def test_packed_documents_train_and_score_as_if_each_were_alone(job, tmp_path, name, masked):
    lengths = documents.EXAMPLES if masked else documents.DOCUMENTS
    case = documents.Case(name, documents.Corpus(tmp_path, lengths, masked), job, tmp_path)
    assert_follows(case.train(micro_batch=1, **mesh(3, 3)), case.wanted)
    scored = case.evaluate(micro_batch=2, **mesh(2, 2))
    assert scored["tokens"] == case.corpus.targets
    assert scored["loss"] == pytest.approx(case.wanted.column("loss")[0], rel=1e-5)


@pytest.mark.sampled(1, core=lambda name, frozen: (name, frozen) == ("qwen2", "gathered"))
@pytest.mark.parametrize("frozen", ["gathered", "sharded", "nf4"])
@pytest.mark.parametrize("name", ["qwen2", "llama"])
def test_lora_follows_peft(bases, name, frozen):
    storage = {"frozen_dtype" if frozen == "nf4" else "frozen_weights": frozen}
    run = bases.run(name, adapter=bases.adapter(name), micro_batch=1, **storage, **mesh(4, 2))
    wanted = bases.wanted(name, nf4=frozen == "nf4")
    assert_follows(run.train(), wanted)
    if frozen != "nf4":
        adapter = bases.export(run.folder, format="adapter")
        assert_same_logits(with_adapter(reference.load(bases.model(name)), adapter), wanted.model)


@pytest.mark.sampled(1, core=lambda case: case == "lower blocks")
@pytest.mark.parametrize("case", CASES)
def test_stages_that_are_frozen_in_part_or_whole_follow_pytorch(bases, case):
    name, freeze, train_also = CASES[case]
    run = bases.run(name, freeze=freeze, train_also=train_also, micro_batch=1)
    run.train(stop_after=2, **mesh(3, 3)).train(**mesh(4, 2))
    wanted = reference_of(bases, *CASES[case])
    assert_follows(run, wanted)
    assert_same_logits(reference.load(bases.export(run.folder)), wanted.model)


@pytest.mark.sampled(1, core=lambda lora_rank: False)
@pytest.mark.parametrize("lora_rank", [0, 4])
def test_new_tokens_of_a_tied_embedding_train_as_on_one_rank(bases, tmp_path, lora_rank):
    case = new_tokens.Case(bases, tmp_path, tie_word_embeddings=True, num_hidden_layers=2)
    alone, staged = (
        case.run(lora_rank=lora_rank, micro_batch=2, **layout).train()
        for layout in ({}, mesh(2, 2))
    )
    assert_follows(staged, alone)
    assert_same_logits(*(reference.load(bases.export(run.folder)) for run in (staged, alone)))
