"""The kernels of experts, the delta rule and the other kinds of attention match transformers."""

import expert_reference
import pytest
import reference
from bounds import assert_losses_follow_in_bf16
from product import assert_follows

WINDOWED = {"head_dim": 64, "sliding_window": 5}
EXPERTS = {"model_type": "qwen3_moe", "head_dim": 64, "moe_intermediate_size": 48}
EXPERTS |= {"num_experts": 8, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.1}
# Where a token takes every expert, rounding to bf16 cannot change its choice.
SHAPES = {
    "gemma2": WINDOWED | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 48},
    "gpt_oss": WINDOWED | {"num_local_experts": 3, "num_experts_per_tok": 3},
    "qwen3_5_text": {"head_dim": 64, "full_attention_interval": 2}
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 2},
}


def model_and_trajectory(folder, job, shape):
    model = reference.make_model(folder, pad_token_id=None, **shape)
    train = expert_reference.train if "num_experts_per_tok" in shape else reference.train
    return model, train(job, reference.load(model, attn_implementation="eager"))


@pytest.mark.parametrize("family", SHAPES)
def test_one_rank_matches_in_both_precisions(new_run, job, tmp_path, family):
    shape = SHAPES[family] | {"model_type": family}
    model, wanted = model_and_trajectory(tmp_path / "model", job, shape)
    assert_follows(new_run(model=model).train(), wanted)
    rounded = new_run(model=model, precision="bf16", attention="cudnn").train()
    assert_losses_follow_in_bf16(rounded, wanted)


def test_two_ranks_that_divide_the_experts_match(new_run, job, tmp_path, group, start):
    model, wanted = model_and_trajectory(tmp_path / "model", job, EXPERTS)
    run = new_run(model=model, expert_parallel=2)
    start(run, 2)
    assert group.statuses() == [0, 0], group.log()
    assert_follows(run, wanted)
