"""Pipeline and context ranks on NCCL give the one-rank result."""

import pytest
import reference
from bounds import assert_follows_in

FUSED = {"precision": "bf16", "attention": "cudnn"}


@pytest.fixture(scope="module")
def tied(job, tmp_path_factory):
    """Five layers, which no count of stages here divides, and what transformers makes of them."""
    shape = {"head_dim": 64, "num_hidden_layers": 5, "tie_word_embeddings": True}
    model = reference.make_model(tmp_path_factory.mktemp("tied"), intermediate_size=176, **shape)
    return model, reference.train(job | {"model": model})


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [
        # Each rank is both the other's next stage and the one before it, so messages cross.
        (2, {"pipeline_parallel": 2, "pipeline_chunks": 2, "micro_batch": 1}),
        (4, {"pipeline_parallel": 2, "micro_batch": 1, "offload": "all"} | FUSED),
        (4, {"context_parallel": 4} | FUSED),  # two ranks repeat each key head
        (4, {"pipeline_parallel": 2, "context_parallel": 2, "recompute": "full"}),
    ],
    ids=str,
)
def test_ranks_match_transformers(new_run, tied, group, start, ranks, changes):
    model, wanted = tied
    run = new_run(model=model, **changes)
    start(run, ranks)
    assert group.statuses() == [0] * ranks, group.log()
    assert_follows_in(run.options["precision"], run, wanted)
