"""--cuda-graphs changes no bit, with the real cuBLASLt, cuDNN and NCCL."""

import pytest

EXACT = {"precision": "bf16", "attention": "cudnn", "deterministic": True}
DROPPING = {"model_set": "attention_dropout=0.2"}


def outcome(run):
    return run.history(), run.shard_digests()


@pytest.mark.parametrize(
    "changes",
    [
        DROPPING | {"optimizer_state": "bf16", "grad_dtype": "bf16"},
        DROPPING | {"attention": "plain", "recompute": "full", "offload": "all"},
    ],
    ids=str,
)
def test_graphs_change_no_bit_on_one_gpu(new_run, changes):
    direct, graphed = (new_run(cuda_graphs=on, **EXACT | changes).train() for on in (False, True))
    assert "allowed for graphs" not in graphed.log
    assert outcome(graphed) == outcome(direct)


@pytest.mark.parametrize("mesh", [{"shard": 2}, {"tensor_parallel": 2}], ids=str)
def test_graphs_change_no_bit_on_two_ranks(new_run, group, start, mesh):
    direct, graphed = (new_run(cuda_graphs=on, **EXACT | mesh) for on in (False, True))
    for run in (direct, graphed):
        start(run, 2)
        assert not any(group.statuses()), group.log()
    assert outcome(graphed) == outcome(direct)
