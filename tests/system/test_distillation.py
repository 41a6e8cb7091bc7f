"""A student learns from a frozen teacher as it does in PyTorch, on any mesh."""

import functools
import shutil

import bert_files
import bert_reference
import distill_reference
import numpy as np
import peft_reference
import pytest
import reference
import torch
from bounds import assert_losses_follow_in_bf16
from families import config_of, write_letters
from model_files import write_json
from product import (
    Run,
    assert_follows,
    assert_identical,
    assert_sends_as_planned,
    refusal,
    report,
    tessera,
)
from simulated import planted
from test_document_mask import EXAMPLES, SEQ_LEN, Corpus
from test_head import STEPS, Chats
from transformers import AutoModel

SHORT = {"steps": 4, "warmup_steps": 1, "seq_len": 19, "lr": 1e-3, "min_lr": 1e-4, "eps": 1e-6}
SOFT = {"distill_weight": 0.7, "distill_temperature": 2.5}
NARROW = {"hidden_size": 40, "num_hidden_layers": 4}
# A student and its teacher. They differ in family, width, depth, GQA heads and tying.
PAIRS = {
    "capped teacher": (reference.SMALL, config_of("gemma2") | NARROW | {"num_key_value_heads": 1}),
    "capped student": (config_of("gemma2"), config_of("granite") | NARROW),
    "scaled student": (config_of("granite"), peft_reference.MODELS["gpt2"] | {"resid_pdrop": 0.3}),
    "expert teacher": (reference.SMALL, config_of("qwen3_5_moe_text")),
    "lending teacher": (config_of("olmo2"), config_of("gemma4_text with layer inputs")),
}
PIPELINE = {"nproc": 2, "pipeline_parallel": 2, "micro_batch": 1}
LAYOUTS = {
    "one rank": {"micro_batch": 2, "recompute": "full", "offload": "all", "offload_horizon": 1},
    "tensor and shard": {"nproc": 4, "tensor_parallel": 2, "micro_batch": 2},
    "replicate": {"nproc": 2, "shard": 1},
    "gathered": {"nproc": 2, "frozen_weights": "gathered"},
    "context": {"nproc": 2, "context_parallel": 2},
    "pipeline": PIPELINE,
    "sharded pipeline": PIPELINE | {"nproc": 4, "reshard_after_forward": "on"},
}
CORE = [
    ("capped student", "tensor and shard"),
    ("scaled student", "context"),
    ("lending teacher", "pipeline"),
]


class Pair:
    def __init__(self, job, folder, student, teacher):
        self.student = reference.make_model(folder / "student", student)
        self.teacher = reference.make_model(folder / "teacher", teacher)
        self.options = job | SHORT | SOFT | {"model": self.student, "teacher": self.teacher}

    def models(self):
        folders = (self.student, self.teacher)
        return [reference.load(folder, attn_implementation="eager") for folder in folders]

    @functools.cached_property
    def wanted(self):
        return distill_reference.train(self.options, *self.models())


@pytest.fixture(scope="module")
def pair_named(job, tmp_path_factory):
    return functools.cache(lambda name: Pair(job, tmp_path_factory.mktemp("pair"), *PAIRS[name]))


@pytest.fixture(scope="module")
def pair(pair_named):
    return pair_named("capped teacher")


@pytest.fixture(scope="module")
def stopped(pair, tmp_path_factory):
    """After two steps. Tests only read it."""
    return Run(tmp_path_factory.mktemp("stopped"), **pair.options).train(stop_after=2)


@pytest.fixture
def resumable(stopped, tmp_path):
    shutil.copytree(stopped.folder, tmp_path / "copy")
    return Run(tmp_path / "copy", **stopped.options)


def assert_is_taught(run, wanted):
    assert_follows(run, wanted)
    for key in ("cross_entropy", "teacher_kl"):
        np.testing.assert_allclose(run.column(key), wanted.column(key), 1e-4, err_msg=key)


@pytest.mark.sanitize
def test_it_follows_pytorch_across_a_resume_on_another_mesh(pair, new_run, tmp_path):
    run = new_run(**pair.options).train(stop_after=2, nproc=4, tensor_parallel=2)
    run.train(**PIPELINE, distill_weight=None, export=tmp_path / "student", export_dtype="fp32")
    assert_is_taught(run, pair.wanted)
    pair.wanted.assert_reached_by(tmp_path / "student")


@pytest.mark.sampled(2, core=lambda name, layout: (name, layout) in CORE)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", PAIRS)
def test_any_pair_on_any_mesh_follows_pytorch_and_the_plan(pair_named, new_run, name, layout):
    pair = pair_named(name)
    run = new_run(**pair.options | LAYOUTS[layout] | {"global_batch": 5}).train()
    assert_is_taught(run, pair.wanted)
    plan = report("plan", **run.options)
    assert max(run.column("device_bytes")) <= plan["device_bytes"]
    if "pipeline" not in layout:
        assert set(run.column("device_bytes")) == {plan["device_bytes"]}
    if "tensor" not in layout:
        assert_sends_as_planned(run, plan)


def test_the_plan_counts_what_tensor_ranks_send_for_a_teacher(pair, new_run):
    run = new_run(**pair.options | {"nproc": 2, "tensor_parallel": 2, "steps": 2}).train()
    assert_sends_as_planned(run)


def test_only_the_teachers_experts_are_divided(pair_named, new_run):
    pair = pair_named("expert teacher")
    run = new_run(**pair.options, nproc=2, expert_parallel=2).train()
    assert_is_taught(run, pair.wanted)
    assert min(run.column("expert_bytes")) > 0


def test_an_interleaved_pipeline_cuts_each_model_at_its_own_places(job, new_run, tmp_path):
    depths = [reference.SMALL | {"num_hidden_layers": layers} for layers in (4, 7)]
    pair = Pair(job, tmp_path, depths[0], depths[1] | {"hidden_size": 40})
    run = new_run(**pair.options, **PIPELINE, pipeline_chunks=2).train()
    assert_is_taught(run, pair.wanted)


def test_lora_on_chats_learns_only_at_their_targets(pair, new_run, tmp_path):
    chats = Chats(tmp_path, STEPS)
    adapter = peft_reference.make_adapter(tmp_path / "adapter", pair.student)
    flags = pair.options | chats.flags | {"adapter": adapter}
    student, teacher = pair.models()
    student = peft_reference.with_adapter(student, adapter, trainable=True)
    run = new_run(**flags, nproc=2, tensor_parallel=2, micro_batch=1).train()
    assert_is_taught(run, distill_reference.train(flags, student, teacher, chats.scored))


def test_the_teacher_too_sees_each_packed_document_alone(pair_named, new_run, tmp_path):
    pair, corpus = pair_named("scaled student"), Corpus(tmp_path, EXAMPLES, masked=True)
    flags = pair.options | corpus.flags | {"seq_len": SEQ_LEN, "steps": 2}

    def scored(model, _step):
        logits = torch.cat([model(inputs[None]).logits[0] for inputs, _ in corpus.pieces])
        targets = torch.cat([targets for _, targets in corpus.pieces])
        return logits[targets >= 0], targets[targets >= 0]

    wanted = distill_reference.train(flags, *pair.models(), scored)
    assert_is_taught(new_run(**flags, micro_batch=2).train(), wanted)


def test_some_layers_of_bert_learn_from_another_bert(job, new_run, tmp_path):
    """The examples' lengths differ, and so do those of the messages between stages."""
    examples = bert_files.random_examples(20, 131, 24)
    student = bert_reference.make_model(tmp_path / "student", "bert")
    teacher = bert_reference.make_model(tmp_path / "teacher", "bert", hidden_size=24)
    flags = job | SHORT | SOFT | {"model": student, "teacher": teacher, "keep_layers": "1,3"}
    flags |= {
        "data": bert_files.variable(tmp_path / "a.hdf5", examples),
        "seq_len": 24,
        "eps": 1e-4,
    }

    def scored(model, step):
        batch = bert_files.tensors(examples[5 * (step - 1) : 5 * step])
        labels, sentences = batch.pop("labels"), batch.pop("next_sentence_label")
        output = model(**batch)
        next_sentence = torch.nn.functional.cross_entropy(output.seq_relationship_logits, sentences)
        return output.prediction_logits[labels >= 0], labels[labels >= 0], next_sentence

    cut = bert_reference.load(student)
    del cut.bert.encoder.layer[::2]
    wanted = distill_reference.train(flags, cut, bert_reference.load(teacher), scored)
    run = new_run(**flags).train(stop_after=2, nproc=4, tensor_parallel=2, context_parallel=2)
    assert_is_taught(run.train(**PIPELINE, export=tmp_path / "cut"), wanted)
    assert bert_reference.load(tmp_path / "cut").config.num_hidden_layers == 2

    for family, changes, cause in [
        ("roberta", {}, "counts positions from 2"),
        ("bert", {"type_vocab_size": 1}, "type_vocab_size of 1"),
    ]:
        config = bert_reference.SMALL | changes | {"model_type": family}
        other = write_json(tmp_path / "other.json", config)
        assert cause in refusal("plan", **flags | {"teacher": other})
    bare = bert_reference.make_model(tmp_path / "bare", "bert", AutoModel)
    assert "it lacks cls.predictions" in refusal(
        "train", **new_run(**flags).options | {"teacher": bare}
    )
    assert f"its teacher is in {teacher}," in tessera("inspect", run.folder).stdout


def test_the_logits_of_both_go_in_chunks(job, new_run, tmp_path):
    """A chunk has 136 of the 288 rows, by default weight and temperature."""
    wide = {"vocab_size": 60001, "hidden_size": 8, "num_hidden_layers": 1}
    wide = reference.SMALL | wide | {"num_attention_heads": 2, "tie_word_embeddings": True}
    pair = Pair(job, tmp_path, wide, wide | {"hidden_size": 12})
    flags = {key: value for key, value in pair.options.items() if key not in SOFT}
    flags |= {"seq_len": 72, "global_batch": 4, "micro_batch": 4, "steps": 1}
    assert_is_taught(new_run(**flags).train(), distill_reference.train(flags, *pair.models()))
    both = 2 * 288 * wide["vocab_size"] * 4
    assert report("plan", **flags)["device_bytes_by_purpose"]["loss"] < both / 2


def test_evaluation_scores_the_student_alone(pair, new_run, tmp_path):
    held_out = reference.make_tokens(tmp_path / "held_out.npy", count=200, seed=1)
    run = new_run(**pair.options, **PIPELINE, eval_data=held_out, eval_every=2).train()
    assert_is_taught(run, pair.wanted)
    flags = {key: pair.options[key] for key in ("seq_len", "precision", "device", "threads")}
    alone = report("eval", model=run.folder, data=held_out, **flags)
    assert run.metrics()[-1]["eval_loss"] == pytest.approx(alone["loss"], rel=1e-5)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_sixteen_bits_stay_close(pair, new_run, precision):
    scale = {"loss_scale": 256} if precision == "fp16" else {}
    run = new_run(**pair.options | {"precision": precision} | scale).train()
    assert_losses_follow_in_bf16(run, pair.wanted)
    assert_follows(run, pair.wanted, 0.02)


@pytest.mark.simulator
@pytest.mark.parametrize(
    "layout", [{"tensor_parallel": 2}, {"pipeline_parallel": 2}, {"shard": 2}], ids=str
)
@pytest.mark.sampled(1, core=lambda layout: "tensor_parallel" in layout)
def test_the_cuda_back_end_follows_pytorch(pair, new_run, layout):
    flags = pair.options | layout | {"device": "sim", "nproc": 2, "micro_batch": 2}
    assert_is_taught(new_run(**flags).train(env=planted(order=5)), pair.wanted)


@pytest.mark.simulator
def test_graphs_change_no_bit_and_cudnn_takes_both_models(pair_named, new_run):
    flags = pair_named("scaled student").options | {"device": "sim", "precision": "bf16"}
    flags |= {"seq_len": 8, "batch_ramp_from": 2, "batch_ramp_steps": 3, "micro_batch": 1}
    flags |= {"attention": "cudnn"}
    runs = [new_run(**flags, cuda_graphs=on).train(env=planted(cudnn="on")) for on in (True, False)]
    assert_identical(*runs)


def test_the_plan_shards_the_teacher_and_counts_its_time():
    flags = {"model": "llama3-1b", "gpu": "h100", "micro_batch": 1, "recompute": "none"}
    alone, taught = (
        report("plan", **flags, ranks=8, shard=8, teacher=teacher)
        for teacher in (None, "llama3-8b")
    )
    purposes = [plan["device_bytes_by_purpose"] for plan in (alone, taught)]
    assert purposes[1]["weights"] - purposes[0]["weights"] == pytest.approx(
        2 * 8.03e9 / 8, rel=0.01
    )
    assert purposes[1]["optimizer"] == purposes[0]["optimizer"]
    assert taught["checkpoint_bytes"] == alone["checkpoint_bytes"]
    # A forward pass of 7.5 billion parameters, beside three passes of 1.2 billion.
    assert 2.2 < taught["step_seconds"] / alone["step_seconds"] < 4


def test_a_teacher_may_move_and_the_run_resumes_bit_for_bit(pair, resumable, new_run, tmp_path):
    moved = shutil.copytree(pair.teacher, tmp_path / "moved")
    assert_identical(resumable.train(teacher=moved), new_run(**pair.options).train())


def test_a_resume_notices_another_teacher_or_none(pair, resumable, tmp_path):
    other = pair.models()[1]
    with torch.no_grad():
        other.model.layers[2].mlp.up_proj.weight[7, 3] += 0.01
    other.save_pretrained(tmp_path / "other")
    assert "its weights differ" in refusal(
        "train", **resumable.options | {"teacher": tmp_path / "other"}
    )
    assert "--distill-weight was 0.7 and is now 0.2" in resumable.refusal(distill_weight=0.2)
    without = dict.fromkeys(["teacher", *SOFT])
    assert f"the teacher {pair.teacher}, and now has none" in resumable.refusal(**without)

    resumable.train(teacher=tmp_path / "other", accept_changes=True, stop_after=1)
    assert "is not the one that it trained with" in resumable.log
    last = resumable.train(**without, accept_changes=True).metrics()[-1]
    assert last["step"] == 4
    assert "teacher_kl" not in last


def test_a_run_that_teaches_stays_where_it_was_although_it_trains_on(pair, resumable, new_run):
    """The student begins as its teacher, from which it then has nothing to learn."""
    flags = pair.options | {"model": resumable.checkpoint(), "teacher": resumable.folder}
    whole, parted = new_run(**flags).train(), new_run(**flags).train(stop_after=2)
    assert whole.column("teacher_kl")[0] == 0
    resumable.train()
    assert_identical(parted.train(), whole)


def test_an_export_spares_the_teacher(pair, stopped, new_run, tmp_path):
    tessera("export", stopped.folder, out=tmp_path / "first")
    run = new_run(**pair.options | {"teacher": tmp_path / "first", "export": tmp_path / "first"})
    assert "--export would replace the teacher" in refusal("train", **run.options)


@pytest.mark.parametrize("name", ["train", "plan"])
def test_a_teacher_with_another_tokenizer_is_refused(pair, new_run, tmp_path, name):
    student, teacher = (shutil.copytree(f, tmp_path / f.name) for f in (pair.student, pair.teacher))
    letters = write_letters(student / "tokenizer.json")
    text = (student / "tokenizer.json").read_text()
    (teacher / "tokenizer.json").write_text(text.replace(letters[9], "x"))
    run = new_run(**pair.options | {"model": student, "teacher": teacher})
    message = refusal(name, **run.options)
    assert "another vocabulary" in message
    assert f'id 9 is "x", and to that of the model that trains it is "{letters[9]}"' in message
    (teacher / "tokenizer.json").write_text(text + "\n")
    tessera("plan", **run.options)


@pytest.mark.parametrize(
    ("teacher", "changes", "cause"),
    [
        (
            {"vocab_size": 140},
            {},
            "another vocabulary, of 140 tokens where the model that trains has 131",
        ),
        ({"num_attention_heads": 2}, {"nproc": 4, "tensor_parallel": 4}, "the teacher's 2 heads"),
        ({"num_hidden_layers": 1}, PIPELINE, "more stages than the teacher's 1 layer"),
        ({"model_type": "gpt2", "max_position_embeddings": 16}, {}, "--teacher: --seq-len 19"),
        ({"model_type": "bert"}, {}, "is an encoder"),
        (None, {}, "--distill-weight has no effect without --teacher"),
        (None, {"teacher": "./absent"}, "--teacher: ./absent is not a file"),
        ({}, {"distill_weight": 1.5}, "--distill-weight"),
        ({}, {"distill_temperature": 0}, "--distill-temperature"),
    ],
    ids=str,
)
def test_bad_input_names_its_cause(pair, new_run, tmp_path, teacher, changes, cause):
    path = None if teacher is None else write_json(tmp_path / "t.json", reference.SMALL | teacher)
    run = new_run(**pair.options | {"teacher": path} | changes)
    assert cause in refusal("plan", **run.options)
    assert cause in refusal("train", **run.options)
    assert not run.steps()
