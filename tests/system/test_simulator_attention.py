"""A run takes cuDNN's attention wherever it can, and says so loudly wherever it cannot."""

import re

import numpy as np
import pytest
import reference
import token_formats
from families import config_of
from product import assert_identical, errors, report, tessera
from simulated import Watched, planted

pytestmark = pytest.mark.simulator

FALLBACK = "warning: attention falls back"
SHORT = {"device": "sim", "precision": "bf16", "steps": 2, "seq_len": 8, "global_batch": 2}


def cudnn(**settings):
    return planted(cudnn="on", **settings)


def warnings_of_attention(log):
    return [line for line in log.splitlines() if re.match("warning: .*attention", line)]


@pytest.fixture
def sim_run(new_run):
    return lambda **changes: new_run(**SHORT | changes)


@pytest.fixture
def few_tokens(tmp_path):
    return reference.make_tokens(tmp_path / "few.npy", count=20)


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    generator = np.random.default_rng(0)
    examples = [generator.integers(131, size=size) for size in (3, 4, 2, 5, 3, 3, 4, 2)]
    masks = [np.arange(len(example)) > 0 for example in examples]
    return token_formats.shard(tmp_path_factory.mktemp("packed") / "packed.h5", examples, masks)


@pytest.mark.parametrize(
    ("machine", "changes", "reason"),
    [
        (cudnn(fail="cudnn_plan_create"), {}, "cuDNN refuses the shape. Reason: it was planted"),
        (cudnn(fail="cudnn_plan_create"), {"nproc": 2}, "Reason: it was planted"),
        (cudnn(fail="cudnn_plan_create", fault_device=1), {"nproc": 2}, "rank 1 on .*was planted"),
        (cudnn(), {"precision": "fp32"}, "needs bf16 or fp16"),
        ({}, {}, "has no cuDNN"),
        (
            cudnn(sm=100),
            {"deterministic": True, "model_set": "attention_dropout=0.1"},
            "deterministic dropout on Blackwell",
        ),
    ],
    ids=str,
)
def test_a_fallback_is_one_warning_with_its_reason(sim_run, machine, changes, reason):
    (warning,) = warnings_of_attention(sim_run(**changes).train(env=machine).log)
    assert re.fullmatch(f"{FALLBACK} .*30 times slower.*{reason}", warning)


def test_eval_and_doctor_warn_too(job, few_tokens):
    scored = {"model": job["model"], "data": few_tokens, "seq_len": 8}
    for name, flags in (("eval", scored), ("doctor", {})):
        log = tessera(name, device="sim", env=cudnn(fail="cudnn_plan_create"), **flags).stderr
        assert re.search(f"{FALLBACK}.*Reason: it was planted", log)


def test_a_stage_of_a_length_ramp_that_falls_back_warns(sim_run, packed):
    run = sim_run(data=packed, seq_len_ramp_from=6, seq_len_ramp_steps=1).train(env=cudnn())
    assert "attention: cuDNN" in run.log
    assert re.search(f"{FALLBACK}.*multiple of 4", run.log)


@pytest.mark.parametrize("changes", [{}, {"attention": "plain"}, {"device": "cpu"}], ids=str)
def test_the_kernel_that_was_asked_for_is_no_warning(sim_run, changes):
    assert not warnings_of_attention(sim_run(**changes).train(env=cudnn()).log)


def test_insisting_on_cudnn_makes_its_refusal_an_error_of_one_line(sim_run):
    run = sim_run(attention="cudnn").train(2, cudnn(fail="cudnn_plan_create"))
    assert "Reason: it was planted" in errors(run.log)[0]
    assert "finalize_internal" not in run.log


@pytest.mark.parametrize("heads", [12, 16])
def test_the_self_check_has_room_for_many_heads_on_one_key_head(sim_run, tmp_path, heads):
    shape = {"num_attention_heads": heads, "num_key_value_heads": 1, "head_dim": 128}
    model = reference.make_model(tmp_path / "model", hidden_size=48, num_hidden_layers=1, **shape)
    run = sim_run(model=model, seq_len=256, global_batch=1, steps=1, attention="cudnn")
    assert "attention: cuDNN" in run.train(env=cudnn(sm=80)).log


def test_eval_takes_cudnn_where_only_the_backward_pass_is_refused(sim_run, few_tokens, tmp_path):
    model = reference.make_model(tmp_path / "model", head_dim=256, num_hidden_layers=1)
    assert FALLBACK in sim_run(model=model, steps=1).train(env=cudnn(sm=80)).log
    flags = {"model": model, "data": few_tokens, "seq_len": 8, "device": "sim"}
    assert "attention: cuDNN, forward" in tessera("eval", env=cudnn(sm=80), **flags).stderr


def test_dropout_on_sm_100_is_the_nearest_sixteenth_and_says_so(sim_run):
    def dropping(rate, sm):
        return sim_run(model_set=f"attention_dropout={rate}").train(env=cudnn(sm=sm))

    rounded, exact, elsewhere = dropping(0.1, 100), dropping(0.125, 100), dropping(0.1, 90)
    (warning,) = warnings_of_attention(rounded.log)
    assert "sixteenths, so attention dropout is 0.125 and not 0.1" in warning
    assert not warnings_of_attention(exact.log + elsewhere.log)
    assert rounded.history() == exact.history() != elsewhere.history()


def kernels_of_attention(work):
    plain = {"forward", "backward_keys", "backward_queries"}
    return {each.kernel for each in work} & (plain | {"cuDNN"})


@pytest.mark.parametrize("changes", [{}, {"model_set": "attention_dropout=0.25"}], ids=str)
@pytest.mark.parametrize("seq_len", [8, 6])
def test_a_packed_evaluation_set_leaves_trainings_kernel_alone(sim_run, packed, seq_len, changes):
    """cuDNN takes documents only at lengths that are a multiple of 4."""
    alone = sim_run(seq_len=seq_len, **changes).train(env=cudnn())
    watched = Watched(sim_run(seq_len=seq_len, eval_data=packed, **changes), cudnn="on")
    run = watched.run
    assert "attention: cuDNN" in run.log
    assert_identical(run, alone)

    falls_back = seq_len % 4 != 0
    warned = [line for line in warnings_of_attention(run.log) if "packed evaluation" in line]
    assert len(warned) == falls_back
    evaluation = [work for work in watched.work if work.follows(watched.updates[-1])]
    assert (kernels_of_attention(evaluation) == {"cuDNN"}) != falls_back
    flags = {"model": run.checkpoint(), "data": packed, "seq_len": seq_len, "precision": "bf16"}
    masked, unmasked = (
        report("eval", device="cpu", document_mask=choice, **flags)["loss"]
        for choice in ("on", "off")
    )
    got = run.column("eval_loss")[-1]
    assert abs(got - masked) < abs(got - unmasked) / 10


def test_the_self_check_covers_the_documents_of_an_evaluation_set(sim_run, packed):
    """Its first two calls are training's passes."""
    run = sim_run(eval_data=packed).train(1, cudnn(corrupt="cudnn_documents:3"))
    assert "plain avoids: attention's output" in errors(run.log)[0]


@pytest.mark.parametrize(
    ("family", "changes"),
    [("gemma2", {}), ("deepseek_v3", {"qk_nope_head_dim": 16, "v_head_dim": 16})],
    ids=["a cap, a scale and two windows", "values of another size"],
)
def test_every_layer_of_an_unusual_model_takes_cudnn(sim_run, tmp_path, family, changes):
    model = reference.make_model(tmp_path / "model", base=config_of(family), **changes)
    watched = Watched(sim_run(model=model), cudnn="on")
    step = [work for work in watched.work if work.follows(watched.updates[0])]
    assert kernels_of_attention(step) == {"cuDNN"}
    assert not warnings_of_attention(watched.run.log)


def test_a_shape_that_is_refused_takes_the_plain_kernel_alone_and_is_named(sim_run, tmp_path):
    """The first two plans are those of the sliding layers."""
    model = reference.make_model(tmp_path / "model", base=config_of("gemma2"))
    watched = Watched(sim_run(model=model), cudnn="on", fail="cudnn_plan_create:3")
    refused = "attention with heads of size 24 and no window"
    (warning,) = warnings_of_attention(watched.run.log)
    assert re.fullmatch(f"warning: {refused} falls back .*it was planted", warning)
    assert re.search(f"attention: cuDNN.*; plain kernel for {refused}", watched.run.log)
    step = [work for work in watched.work if work.follows(watched.updates[0])]
    assert kernels_of_attention(step) > {"cuDNN"}


def test_every_micro_batch_in_a_pipeline_takes_cudnn_with_documents(sim_run, packed):
    """cuDNN reads the documents' ends, and only from an aligned address."""
    run = sim_run(data=packed, nproc=2, pipeline_parallel=2, micro_batch=1, steps=1)
    run.train(env=cudnn())
    assert "attention: cuDNN" in run.log
    assert not warnings_of_attention(run.log)
