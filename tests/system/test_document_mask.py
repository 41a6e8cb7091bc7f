"""Documents that share a row train as transformers trains them one at a time."""

import functools
import itertools
import re

import h5py
import numpy as np
import pytest
import reference
import torch
from bounds import assert_follows_in_bf16
from product import Run, assert_follows, assert_identical, report
from test_families import COMMON, EXACT, MODELS

SEQ_LEN = 36
# An example of 2 tokens fills one position, and one of 37 a whole row.
EXAMPLES = [9, 2, 37, 21, 5, 14, 2, 30, 3, 12, 17, 7, 11]
# In the stream, documents end on a row's edge, just before and just after it, and one spans a row.
DOCUMENTS = [10, 1, 25, 35, 2, 78, 5, 1, 1, 23]
POSITION_KINDS = ("mistral", "gpt2", "gpt_neox")  # rotated, learned, partly rotated
SPLIT = {"nproc": 2, "tensor_parallel": 2, "recompute": "full"}
FUSED = {"device": "sim", "precision": "bf16", "attention": "cudnn"}


class Corpus:
    """A shard, and the pieces of it that see nothing but themselves, as (inputs, targets)."""

    def __init__(self, folder, lengths, masked):
        tokens = np.load(reference.make_tokens(folder / "tokens.npy", count=sum(lengths)))
        offsets = np.cumsum([0, *lengths])
        trained = np.random.default_rng(1).random(len(tokens)) < (0.7 if masked else 1)
        trained[offsets[1:] - 1], trained[offsets[:-1]] = True, False
        self.path = folder / "shard.h5"
        with h5py.File(self.path, "w") as shard:
            shard["tokens"], shard["document_offsets"] = tokens, offsets.astype(np.uint64)
            if masked:
                shard["loss_mask"] = trained.astype(np.uint8)
        if masked:
            spans = [(start, end - 1) for start, end in itertools.pairwise(offsets)]
        else:
            assert len(tokens) % SEQ_LEN == 1
            spans = itertools.pairwise(sorted({*offsets[:-1], *range(0, len(tokens), SEQ_LEN)}))
        ids = torch.tensor(tokens.astype(np.int64))
        targets = ids.where(torch.tensor(trained), -100)
        self.pieces = [(ids[start:end], targets[start + 1 : end + 1]) for start, end in spans]
        self.targets = sum(int((targets >= 0).sum()) for _, targets in self.pieces)
        self.flags = {"data": self.path, "document_mask": None if masked else "on"}

    def loss(self, model, _step=None):
        logits = torch.cat([model(inputs[None]).logits[0] for inputs, _ in self.pieces])
        return torch.nn.functional.cross_entropy(logits, torch.cat([t for _, t in self.pieces]))


class Case:
    """A model and a corpus, all of whose five rows are in every step."""

    def __init__(self, name, corpus, job, folder):
        self.corpus = corpus
        model = reference.make_model(folder / "model", base=COMMON, **MODELS[name])
        short = {"steps": 3, "warmup_steps": 1, "lr": 1e-3, "min_lr": 1e-4, "global_batch": 5}
        self.options = job | short | corpus.flags | {"model": model, "seq_len": SEQ_LEN}
        self.folders = (folder / f"run-{number}" for number in itertools.count())

    @functools.cached_property
    def wanted(self):
        return reference.train(self.options, loss_at=self.corpus.loss)

    def train(self, env=None, status=0, **changes):
        run = Run(next(self.folders), **self.options | changes).train(status, env)
        assert status or re.search(f"data: .* in 5 samples of {SEQ_LEN}", run.log)
        return run

    def evaluate(self, **changes):
        keys = ("model", "data", "document_mask", "seq_len", "precision", "device", "threads")
        return report("eval", **{key: self.options[key] for key in keys} | changes)


@pytest.fixture(scope="module")
def case_of(job, tmp_path_factory):
    corpora = {
        "packed": Corpus(tmp_path_factory.mktemp("packed"), EXAMPLES, masked=True),
        "stream": Corpus(tmp_path_factory.mktemp("stream"), DOCUMENTS, masked=False),
    }
    return functools.cache(
        lambda name, kind: Case(name, corpora[kind], job, tmp_path_factory.mktemp("case"))
    )


@pytest.mark.parametrize(
    ("name", "kind"),
    [(name, "packed") for name in EXACT] + [(name, "stream") for name in POSITION_KINDS],
)
def test_training_matches_the_documents_taken_one_at_a_time(case_of, name, kind):
    case = case_of(name, kind)
    assert_follows(case.train(), case.wanted)
    if name in POSITION_KINDS:
        assert_follows(case.train(**SPLIT), case.wanted)


@pytest.mark.sanitize
def test_a_mesh_with_filler_rows_changes_nothing(case_of):
    case = case_of("gpt2", "packed")
    layout = {"nproc": 4, "tensor_parallel": 2, "micro_batch": 1, "offload": "all"}
    assert_follows(case.train(**layout), case.wanted)


@pytest.mark.parametrize(("name", "kind"), [("gpt2", "packed"), ("mistral", "stream")])
def test_evaluation_matches_too_and_needs_the_mask(case_of, name, kind):
    case = case_of(name, kind)
    wanted = case.wanted.column("loss")[0]
    got = case.evaluate(nproc=2, tensor_parallel=2)
    assert got["tokens"] == case.corpus.targets
    assert got["loss"] == pytest.approx(wanted, rel=1e-5)
    assert case.evaluate(document_mask="off")["loss"] != pytest.approx(wanted, rel=1e-3)


def test_dropout_is_the_same_on_any_layout_and_when_recomputed(case_of):
    case = case_of("dropping gpt2", "packed")
    kept = case.train(recompute="none")
    assert_identical(case.train(recompute="full", offload="all", offload_horizon=1), kept)
    assert_follows(case.train(micro_batch=2, **SPLIT), kept)


@pytest.mark.parametrize("name", ["mistral", "dropping gpt2"])
def test_rows_of_one_document_give_the_bits_of_no_mask(case_of, name, tmp_path):
    whole = Corpus(tmp_path, [5 * SEQ_LEN + 1], masked=False)
    on, off = (
        case_of(name, "packed").train(data=whole.path, document_mask=choice)
        for choice in ("on", "off")
    )
    assert "documents are kept apart" in on.log
    assert_identical(on, off)


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("name", "kind", "layout"), [("mistral", "stream", {}), ("gpt2", "packed", SPLIT)], ids=str
)
def test_the_cuda_back_end_matches(case_of, name, kind, layout):
    case = case_of(name, kind)
    assert_follows(case.train(device="sim", **layout), case.wanted)


@pytest.mark.simulator
def test_fused_attention_takes_documents_in_layers_with_and_without_a_window(case_of):
    case = case_of("qwen2", "packed")
    run = case.train({"TESSERA_SIM_CUDNN": "on"}, **FUSED)
    assert "attention: cuDNN" in run.log
    assert_follows_in_bf16(run, case.wanted)


@pytest.mark.simulator
@pytest.mark.parametrize(("call", "named"), [(1, "output"), (2, "gradient of the values")])
def test_the_self_check_notices_attention_across_documents(case_of, call, named):
    fault = {"TESSERA_SIM_CUDNN": "on", "TESSERA_SIM_CORRUPT": f"cudnn_documents:{call}"}
    run = case_of("qwen2", "packed").train(fault, status=1, **FUSED)
    assert f"plain avoids: attention's {named}" in run.log
