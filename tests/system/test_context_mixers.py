"""Context ranks divide any count of heads among them, and train as transformers does."""

import pytest
from bounds import assert_follows_in_bf16
from peft_reference import assert_same_logits
from product import assert_follows, assert_identical, assert_keeps_to_the_plan
from simulated import Watched, planted
from test_context_parallel import mesh
from test_families import Family

NINE_HEADS = {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3}
# By the query heads that the context ranks get.
SHARES = {
    "5 4": mesh(2, micro_batch=2),  # each across two KV heads
    "3 3 3 0": mesh(4, recompute="full"),
    "2 2 2 2 1": mesh(5, recompute="selective"),
    "2 1 2 1 2 1": mesh(6),
    "2 1 of each tensor rank's": mesh(2, tensor=3, micro_batch=2),
}
# Of 4 query heads, and of the delta rule's 8 value heads and 4 key heads. The gradients' buffers
# are used again by each micro-batch, and hold something else before it.
SPARE_RANKS = {
    "2 2 0, or 3 3 2": mesh(3, micro_batch=2, recompute="selective"),
    "1 1 0, or 2 2 0": mesh(3, tensor=2, micro_batch=2, recompute="full"),
}
UNUSUAL_MIXERS = ["gpt_oss", "qwen3_5_text", "deepseek_v3", "moonlight", "olmo2", "olmoe", "phi3"]
UNUSUAL_MIXERS += ["gemma4_text", "gemma4_text with layer inputs"]
CORE = [("gpt_oss", "2 2 0, or 3 3 2"), *(("qwen3_5_text", shares) for shares in SPARE_RANKS)]


@pytest.fixture(scope="module")
def dropping(job, tmp_path_factory):
    return Family("dropping qwen2", job, tmp_path_factory.mktemp("nine"), **NINE_HEADS)


@pytest.mark.sampled(1, core=lambda shares: shares in ("5 4", "3 3 3 0"))
@pytest.mark.parametrize("shares", SHARES)
def test_nine_heads_keep_their_kv_heads_and_their_dropout_masks(dropping, shares):
    run = dropping.train(**SHARES[shares])
    assert_follows(run, dropping.wanted)
    assert_keeps_to_the_plan(run, "context")


@pytest.mark.sanitize
@pytest.mark.sampled(1, core=lambda name, shares: (name, shares) in CORE)
@pytest.mark.parametrize("shares", SPARE_RANKS)
@pytest.mark.parametrize("name", UNUSUAL_MIXERS)
def test_a_rank_adds_nothing_to_the_weights_of_heads_that_it_lacks(grid_case, name, shares):
    case = grid_case(name)
    run = case.run(**SPARE_RANKS[shares]).train()
    assert_follows(run, case.wanted)
    assert_same_logits(case.load(case.export(run)), case.wanted.model)
    assert_keeps_to_the_plan(run, "context")


@pytest.mark.simulator
@pytest.mark.sampled(1, core=lambda name: name == "qwen3_5_text")
@pytest.mark.parametrize("name", ["qwen3_5_text", "gpt_oss", "deepseek_v3"])
def test_gpus_with_uneven_heads_follow_one_rank(grid_case, name):
    short = {"steps": 2, "global_batch": 2, "micro_batch": 1, "seq_len": 10}
    case = grid_case(name)
    assert_follows(case.run(device="sim", **short, **mesh(3)).train(), case.run(**short).train())


@pytest.mark.simulator
@pytest.mark.sampled(1, core=lambda context: False)
@pytest.mark.parametrize("context", [2, 4])
def test_each_ranks_heads_take_fused_attention_and_replay_as_graphs(
    job, new_run, tmp_path, context
):
    family = Family("qwen2", job, tmp_path, **NINE_HEADS)
    short = family.options | {"steps": 3, "global_batch": 1, "seq_len": 12}
    fused = short | {"device": "sim", "precision": "bf16", "attention": "cudnn"} | mesh(context)
    graphed = Watched(new_run(**fused, cuda_graphs=True), cudnn="on")
    assert graphed.at_exit["graph_launches"] > graphed.at_exit["graphs"] > 0
    assert "plain kernel" not in graphed.run.log
    assert_identical(graphed.run, new_run(**fused).train(env=planted(cudnn="on")))
    assert_follows_in_bf16(graphed.run, new_run(**short).train())
