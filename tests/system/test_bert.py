"""BERT and RoBERTa train, tune and evaluate as in transformers, on every mesh and back end."""

import functools
import itertools

import bert_files
import bert_reference
import numpy as np
import pytest
import reference
import torch
from bert_reference import load, load_masked_lm, make_model, scores
from bounds import WIDEST
from model_files import read_json, tensors, write_json
from peft import LoraConfig, get_peft_model
from peft_reference import round_to_nf4, with_adapter
from product import Run, assert_follows, assert_identical, refusal, report, tessera, warnings
from safetensors.torch import save_file
from transformers import AutoModel, AutoModelForMaskedLM, AutoTokenizer

TOLERANCE = 2e-4
DROPOUT = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.2}
COMPUTE = {"precision": "fp32", "device": "cpu", "threads": 1}
# The keys' bias has no gradient but rounding noise, which the usual epsilon would magnify.
RATES = {"lr": 1e-2, "warmup_steps": 1, "min_lr": 1e-3, "eps": 1e-4}
JOB = COMPUTE | RATES | {"seq_len": 24, "global_batch": 5, "steps": 4, "shuffle": "off", "seed": 3}
MESHES = {
    "tensor": {"nproc": 4, "tensor_parallel": 2, "micro_batch": 2, "recompute": "full"},
    "context": {"nproc": 4, "context_parallel": 2, "tensor_parallel": 2, "recompute": "selective"},
    "pipeline": {"nproc": 4, "pipeline_parallel": 2, "tensor_parallel": 2, "micro_batch": 1},
    "interleaved": {"nproc": 2, "pipeline_parallel": 2, "pipeline_chunks": 2, "micro_batch": 1},
    "replicas": {"nproc": 4, "shard": 2, "micro_batch": 1},
}


class Case:
    """A model with dropout, its examples, and what transformers makes of training on them."""

    def __init__(self, family, folder):
        self.folder, self.numbers = folder, itertools.count()
        self.examples = bert_files.random_examples(17, 131, 24)
        for example in self.examples[::2]:  # the padding id, at a position that is scored
            example.ids[example.positions[0]] = int(family == "roberta")
        if family == "roberta":
            for example in self.examples:
                example.types, example.random_next = [0] * len(example.ids), None
        self.options = JOB | {
            "model": make_model(self.new_folder(), family, **DROPOUT),
            "data": bert_files.variable(folder / "examples.hdf5", self.examples),
            "optimizer": "lamb" if family == "bert" else "adamw",
        }

    def new_folder(self):
        return self.folder / str(next(self.numbers))

    def run(self, **flags):
        return Run(self.new_folder(), **self.options | flags)

    def export(self, source, **flags):
        folder = self.new_folder()
        tessera("export", source, out=folder, dtype="fp32", **flags)
        return folder

    def evaluate(self, model, **flags):
        return report("eval", model=model, **COMPUTE | {"data": self.options["data"]} | flags)

    def train(self, model, examples=None):
        return bert_reference.train(self.options, model, examples or self.examples)

    @functools.cached_property
    def wanted(self):
        return self.train(load(self.options["model"]))

    def assert_same_loss(self, got, wanted):
        with torch.no_grad():
            got, wanted = (scores(model.eval(), self.examples)["loss"] for model in (got, wanted))
        assert got.item() == pytest.approx(wanted.item(), rel=1e-5)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return functools.cache(lambda family: Case(family, tmp_path_factory.mktemp(family)))


@pytest.fixture
def bert(cases):
    return cases("bert")


@pytest.mark.sanitize
@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_it_follows_transformers_across_meshes_and_into_its_export(cases, family):
    case = cases(family)
    run = case.run().train(stop_after=1).train(stop_after=2, **MESHES["tensor"])
    assert_follows(run.train(nproc=3, micro_batch=1), case.wanted, TOLERANCE)
    for key in ("masked_lm_loss", "next_sentence_loss") if family == "bert" else ():
        np.testing.assert_allclose(run.column(key), case.wanted.column(key), TOLERANCE)
    exported = reference.weights_of(load(case.export(run.folder)))
    for name, weight in reference.weights_of(case.wanted.model).items():
        update = np.linalg.norm(weight - case.wanted.start[name])
        if not name.endswith("key.bias"):
            assert np.linalg.norm(exported[name] - weight) < 1e-3 * update, name


@pytest.mark.sampled(
    1, core=lambda family, mesh: (family, mesh) in [("bert", "pipeline"), ("roberta", "context")]
)
@pytest.mark.parametrize("family", ["bert", "roberta"])
@pytest.mark.parametrize("mesh", ["context", "pipeline", "interleaved", "replicas"])
def test_the_mesh_does_not_change_the_mathematics(cases, family, mesh):
    run = cases(family).run(**MESHES[mesh]).train()
    assert_follows(run, cases(family).wanted, TOLERANCE)


def test_recomputing_and_offloading_change_no_bit(bert):
    kept = bert.run(recompute="none").train()
    for recompute in ("selective", "full"):
        again = bert.run(recompute=recompute, offload="all", offload_horizon=1).train()
        assert_identical(again, kept)


@pytest.mark.simulator
def test_it_runs_on_the_simulator(bert):
    run = bert.run(device="sim").train(stop_after=2, **MESHES["tensor"] | {"nproc": 2})
    assert_follows(run.train(cuda_graphs=True), bert.wanted, TOLERANCE)


@pytest.mark.parametrize("flags", [{}, {"nproc": 4, "tensor_parallel": 2, "micro_batch": 2}])
def test_evaluation_pools_the_masked_positions_of_the_whole_set(bert, flags, tmp_path):
    """Half of the labels are the model's own first choice, so that the accuracy is far from 0."""
    model = load(bert.options["model"]).eval()
    examples = bert_files.random_examples(11, 131, 24, seed=1)
    with torch.no_grad():
        for example in examples[::2]:
            logits = model(**bert_files.tensors([example])).prediction_logits
            example.labels = logits[0, example.positions].argmax(-1).tolist()
        wanted = scores(model, examples)
    data = bert_files.fixed(tmp_path / "held.hdf5", examples)
    got = bert.evaluate(bert.options["model"], data=data, **flags)
    assert 0.2 < wanted["accuracy"] < 0.8
    for key, value in wanted.items():
        assert got[key] == pytest.approx(value.item(), rel=1e-5), key


def test_without_labels_the_loss_is_the_masked_one_alone(bert, tmp_path):
    examples = bert_files.random_examples(17, 131, 24)
    for example in examples:
        example.random_next = None
    run = bert.run(data=bert_files.variable(tmp_path / "bare.hdf5", examples)).train()
    assert_follows(run, bert.train(load(bert.options["model"]), examples), TOLERANCE)
    assert "next_sentence_loss" not in run.metrics()[0]


def test_a_head_of_many_chunks_adds_up_their_gradients(tmp_path):
    """The logits of a chunk are 256 rows of this vocabulary, and half of the batch has fewer."""
    examples = bert_files.random_examples(96, 32768, 24, shortest=20)
    assert 300 < sum(len(example.positions) for example in examples) < 450
    model = make_model(tmp_path / "model", "bert", vocab_size=32768, num_hidden_layers=1)
    data = bert_files.variable(tmp_path / "examples.hdf5", examples)
    options = JOB | {"model": model, "data": data, "global_batch": 96, "steps": 2}
    whole, halves = (
        Run(tmp_path / str(size), micro_batch=size, save_mode="off", **options).train()
        for size in (96, 48)
    )
    assert_follows(whole, halves, 1e-5)


def test_freezing_the_lower_layers_and_nf4(bert):
    def is_frozen(name):
        return "embeddings" in name or "layer.0." in name

    run = bert.run(freeze=["*embeddings*", "*layer.0.*"], frozen_dtype="nf4")
    model = round_to_nf4(load(bert.options["model"]), is_frozen)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = not is_frozen(name)
    wanted = bert.train(model)
    assert_follows(run.train(stop_after=2, **MESHES["tensor"]).train(), wanted, TOLERANCE)
    bert.assert_same_loss(load(bert.export(run.folder)), wanted.model)


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_an_adapter_comes_from_peft_and_goes_back(cases, family):
    case = cases(family)
    base, adapter = case.options["model"], case.new_folder()
    targets = ["query", "value", "intermediate.dense", "output.dense"]
    whole = ["cls.seq_relationship"] if family == "bert" else ["lm_head.dense"]
    config = LoraConfig(r=3, target_modules=targets, modules_to_save=whole, init_lora_weights=False)
    get_peft_model(load(base), config).save_pretrained(adapter)
    wanted = case.train(with_adapter(load(base), adapter, trainable=True))
    run = case.run(adapter=adapter).train(stop_after=2, **MESHES["tensor"] | {"nproc": 2}).train()
    assert_follows(run, wanted, TOLERANCE)
    case.assert_same_loss(load(case.export(run.folder)), wanted.model)
    exported = with_adapter(load(base), case.export(run.folder, format="adapter"))
    case.assert_same_loss(exported, wanted.model)


def test_the_published_spelling_keeps_its_next_sentence_head(bert, tmp_path):
    """It has TensorFlow's names and the head's copies, and names the class without that head."""
    model = bert.options["model"]
    files = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): value
        for name, value in tensors(model).items()
    }
    files["cls.predictions.decoder.bias"] = files["cls.predictions.bias"].clone()
    files["bert.embeddings.position_ids"] = torch.arange(26)[None]
    config = read_json(model / "config.json") | {"architectures": ["BertForMaskedLM"]}
    write_json(tmp_path / "config.json", config)
    save_file(files, tmp_path / "model.safetensors")
    assert bert.evaluate(tmp_path) == bert.evaluate(model)

    files["cls.predictions.decoder.bias"] += 1
    save_file(files, tmp_path / "model.safetensors")
    message = refusal("eval", model=tmp_path, data=bert.options["data"], **COMPUTE)
    assert "cls.predictions.decoder.bias differs from cls.predictions.bias" in message

    del files["cls.predictions.decoder.bias"], files["cls.predictions.transform.dense.bias"]
    save_file(files, tmp_path / "model.safetensors")
    message = refusal("eval", model=tmp_path, data=bert.options["data"], **COMPUTE)
    assert "lack cls.predictions.transform.dense.bias" in message


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_a_bare_encoder_gets_a_new_head_and_keeps_its_pooler(cases, family):
    case = cases(family)
    bare = make_model(case.new_folder(), family, AutoModel)
    run = case.run(model=bare, steps=1, warmup_steps=0, freeze=["*encoder*"]).train()
    assert any("newly initialised" in line for line in warnings(run.log))
    exported = case.export(run.folder)
    load_masked_lm(exported, unexpected=["pooler"])
    got, wanted = (AutoModel.from_pretrained(folder) for folder in (exported, bare))
    for part in ("encoder", "pooler"):
        torch.testing.assert_close(*(getattr(m, part).state_dict() for m in (got, wanted)))


def test_labels_are_not_dropped_in_silence_and_the_head_can_be_added(bert):
    model = make_model(bert.new_folder(), "bert", AutoModelForMaskedLM)
    run = bert.run(model=model).train()
    assert_follows(run, bert.train(load_masked_lm(model)), TOLERANCE)
    assert "are not used, since the model has no such head" in run.log
    run = bert.run(model=model, model_set='architectures=["BertForPreTraining"]').train()
    assert run.column("next_sentence_loss")[0] == pytest.approx(np.log(2), abs=0.1)
    load(bert.export(run.folder))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("position_embedding_type", "relative_key"),
        ("is_decoder", True),
        ("add_cross_attention", True),
        ("tie_word_embeddings", False),
        ("hidden_act", "relu"),
        ("hidden_act", "silu"),
        ("pad_token_id", None),
    ],
)
def test_a_setting_that_cannot_be_computed_is_refused_by_name(key, value, tmp_path):
    config = write_json(tmp_path / "config.json", {"model_type": "roberta", key: value})
    assert key in refusal("plan", model=config)


def test_what_an_encoder_cannot_do_is_refused_by_name(cases):
    bert, roberta = cases("bert"), cases("roberta")
    assert "cannot generate" in refusal("generate", model=bert.options["model"], prompt="a")
    for objective in ("next-token", "preference"):
        assert f"--objective {objective}" in bert.run().refusal(objective=objective)
        assert "encoder" in refusal("plan", model="bert-base", objective=objective)
    assert "--objective masked-lm" in refusal("plan", model="tiny", objective="masked-lm")
    assert "24 learned positions" in roberta.run().refusal(seq_len=25)


@pytest.mark.sampled(1, core=lambda precision, device: (precision, device) == ("bf16", "cpu"))
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("sim", marks=pytest.mark.simulator)])
def test_both_losses_train_in_16_bits(bert, precision, device):
    """The next-sentence loss has most of the gradient, so the norm shows its scale."""
    scale = 256 if precision == "fp16" else None
    run = bert.run(precision=precision, device=device, loss_scale=scale).train()
    assert_follows(run, bert.wanted, WIDEST)


def test_kept_layers_take_along_the_norms_that_end_them(bert):
    model = load(bert.options["model"])
    layers = model.bert.encoder.layer
    model.bert.encoder.layer = torch.nn.ModuleList([layers[0], layers[2]])
    assert_follows(bert.run(keep_layers="0,2").train(), bert.train(model), TOLERANCE)


@pytest.mark.sampled(1, core=lambda family, whole: len(whole) == 2)
@pytest.mark.parametrize(
    ("family", "whole"),
    [
        ("bert", ["cls.*", "*word_embeddings*"]),
        ("bert", ["cls.*"]),
        ("roberta", ["lm_head.*"]),
        ("roberta", ["*word_embeddings*"]),
    ],
)
def test_what_trains_whole_beside_an_adapter_loads_in_peft(cases, family, whole):
    case = cases(family)
    run = case.run(lora_rank=2, train_also=whole).train()
    adapter = case.export(run.folder, format="adapter")
    merged = load(case.export(run.folder))
    case.assert_same_loss(with_adapter(load(case.options["model"]), adapter), merged)
    assert case.evaluate(adapter) == case.evaluate(run.folder)


@pytest.mark.parametrize("whole", ["cls", "decoder"])
def test_an_adapter_that_unties_the_head_is_refused(bert, whole, tmp_path):
    config = LoraConfig(target_modules=["query"], modules_to_save=[whole])
    get_peft_model(load(bert.options["model"]), config).save_pretrained(tmp_path)
    assert "must stay tied" in bert.run(adapter=tmp_path).refusal()


def test_a_preset_trains_on_text_and_its_export_has_its_padding_and_takes_a_token(tmp_path):
    words = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]", ".", *"abcdefgh"]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    (tmp_path / "text.txt").write_text("a b c . d e . f g h . " * 40)
    sizes = {"vocab_size": len(words), "hidden_size": 24, "num_hidden_layers": 1}
    options = JOB | {"model": "bert-base", "model_set": [f"{k}={v}" for k, v in sizes.items()]}
    options |= {"data": tmp_path / "text.txt", "tokenizer": tmp_path / "vocab.txt"}
    Run(tmp_path / "run", **options).train(export=tmp_path / "export")
    assert load(tmp_path / "export").config.pad_token_id == 3
    assert AutoTokenizer.from_pretrained(tmp_path / "export").pad_token_id == 3

    options |= {"model": tmp_path / "export", "model_set": None, "tokenizer": None, "lr": None}
    (tmp_path / "text.txt").write_text("a b <new> . d e . " * 40)
    Run(tmp_path / "more", **options | {"min_lr": None}).train(
        add_token="<new>", export=tmp_path / "grown"
    )
    assert len(load(tmp_path / "grown").cls.predictions.bias) == len(words) + 1


@pytest.mark.parametrize(("optimizer", "rate"), [("adamw", 3e-4), ("lamb", 3e-3)])
def test_a_fresh_encoder_takes_a_low_rate_without_lamb(bert, optimizer, rate):
    model = bert.options["model"] / "config.json"
    run = bert.run(model=model, optimizer=optimizer, lr=None, min_lr=None).train()
    assert run.column("lr")[0] == rate
