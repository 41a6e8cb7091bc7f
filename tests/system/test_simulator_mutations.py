"""The simulator can fail: it notices a lost wait or barrier, a transpose and a host pointer."""

import mutations
import pytest

STEPS = {"seq_len": 8, "global_batch": 4, "micro_batch": 1, "steps": 2}
# Between them these take each kernel, each axis of the mesh and each way of saving memory.
OTHER_RUNS = [
    ("gpt2", {"nproc": 4, "shard": 2, "offload": "all", "recompute": "selective"}),
    ("qwen3", {"nproc": 4, "tensor_parallel": 2, "recompute": "full", "save_every": 1}),
    ("gpt_neox", {"nproc": 2, "reshard_after_forward": "off", "split": "9,1", "eval_batches": 1}),
]


def waits_and_barriers_reached(folder):
    shape = mutations.DEEP | {"num_key_value_heads": 2}
    runs = [
        mutations.Scenario(folder, "train", shape | {"model_type": family}, **STEPS, **layout)
        for family, layout in OTHER_RUNS
    ]
    waits = [wait for wait in mutations.dropped_waits(runs) if wait.kind == "stream wait"]
    sites = {site for run in runs for site in run.sites}
    barriers = {site for site in sites if site.startswith(("barrier-", "syncwarp-"))}
    return {wait.name for wait in waits if not wait.excuse()}, barriers


@pytest.mark.simulator
def test_every_planted_fault_is_noticed(tmp_path):
    kinds = mutations.tally(tmp_path, quick=True)
    assert kinds.keys() == {"stream wait", "host wait", "barrier", "transpose", "host pointer"}
    assert not [name for verdicts in kinds.values() for name in verdicts["missed"]]

    # A wait or a barrier that the tally's scenarios do not reach would otherwise go untried.
    waits, barriers = waits_and_barriers_reached(tmp_path)
    assert set() < waits <= set(kinds["stream wait"]["noticed"])
    assert set() < barriers <= set(kinds["barrier"]["noticed"])
