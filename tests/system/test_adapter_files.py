"""PEFT's folders are read as PEFT reads them, and a checkpoint knows its base model."""

import random
import shutil
import tarfile

import checkpoint_format
import model_files
import pytest
import reference
import torch
from model_files import read_json, tensors, write_json
from peft_reference import assert_same_logits, make_adapter, with_adapter
from product import assert_follows, assert_identical, contents, refusal, report, tessera
from safetensors.torch import save_file

pytestmark = pytest.mark.sanitize

BOTH = {"embed_tokens": [131, 132, 5], "lm_head": [131, 132, 5]}
KINDS = {
    "regular expression": ("llama", {"target_modules": r".*\.[02]\..*(q|down)_proj"}),
    "some layers": ("gpt2", {"layers_to_transform": [1], "target_modules": ["c_attn"]}),
    "biases": ("gpt_neox", {"bias": "all", "use_rslora": True}),
    "saved head": ("gpt_neox", {"modules_to_save": ["lm_head", "final_layer_norm"]}),
    "parted from its head": ("qwen2", {"modules_to_save": ["embed_tokens"]}),
    "parted and resized": ("qwen2", {"modules_to_save": ["lm_head"], "vocabulary": 140}),
    "kept tied": ("qwen2", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "only resized": ("gpt2", {"vocabulary": 133}),
    "tied token rows": ("qwen2", {"trainable_token_indices": [64, 63, 3, 4]}),
    "new token rows": ("llama", {"trainable_token_indices": BOTH, "vocabulary": 133}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_adapter_trains_on_as_in_peft_and_goes_back(bases, kind):
    name, config = KINDS[kind]
    adapter = make_adapter(bases.new_folder(), bases.model(name), **config)

    def base():
        model = reference.load(bases.model(name))
        model.resize_token_embeddings(config.get("vocabulary"))
        return model

    run = bases.run(name, adapter=adapter).train(stop_after=2).train(nproc=2, tensor_parallel=2)
    wanted = reference.train(run.options, with_adapter(base(), adapter, trainable=True))
    assert_follows(run, wanted)
    assert_same_logits(reference.load(bases.export(run.folder)), wanted.model)
    exported = bases.export(run.folder, format="adapter")
    assert_same_logits(with_adapter(base(), exported), wanted.model)
    assert_same_logits(reference.load(bases.export(exported)), wanted.model)


def test_biases_that_train_beside_lora_reach_peft(bases):
    run = bases.run("gpt2", lora_rank=2, lora_targets="c_attn", train_also="*.bias").train()
    adapter = bases.export(run.folder, format="adapter")
    loaded = with_adapter(reference.load(bases.model("gpt2")), adapter)
    assert_same_logits(loaded, reference.load(bases.export(run.folder)), 1e-5)


@pytest.fixture
def adapter(bases, tmp_path):
    return shutil.copytree(bases.adapter("llama"), tmp_path / "adapter")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"use_dora": True}, "use_dora is not supported"),
        ({"rank_pattern": {"q_proj": 2}}, "rank_pattern is not supported"),
        ({"alpha_pattern": {"q_proj": 2}}, "alpha_pattern is not supported"),
        ({"a_later_variant": {"on": 1}}, "a_later_variant is not supported"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights pissa"),
        ({"peft_type": "IA3"}, "peft_type is IA3"),
        ({"task_type": "SEQ_CLS"}, "task_type is SEQ_CLS"),
        ({"r": 5}, "its shape is"),
        ({"target_modules": ["q_proj"]}, "which target_modules leaves out"),
        ({"trainable_token_indices": [1, 1]}, "token 1 is there twice"),
        ({"trainable_token_indices": [1]}, "it lacks base_model.model.model.embed_tokens.token"),
        ({"base_model_name_or_path": "/gone"}, "give its base as the model, with --adapter"),
    ],
    ids=str,
)
def test_an_adapter_that_cannot_be_honoured_is_refused_by_name(bases, adapter, change, words):
    write_json(adapter / "adapter_config.json", read_json(adapter / "adapter_config.json") | change)
    assert words in refusal("eval", model=adapter, **bases.evaluation())


def test_adapters_for_other_places_are_refused(bases, adapter):
    def message(folder, name="llama"):
        return refusal("eval", model=bases.model(name), adapter=folder, **bases.evaluation())

    assert "no module of this model" in message(adapter, "gpt2")
    assert "its shape is" in message(adapter, "qwen3")
    for module in ("lm_head", "embed_tokens"):
        targets = ["q_proj", module]
        folder = make_adapter(bases.new_folder(), bases.model("llama"), target_modules=targets)
        assert f"{module}, which is supported only in the blocks" in message(folder)
    assert "not an adapter" in message(bases.run("llama", steps=2).train().folder)
    assert "is not a folder" in message(adapter / "adapter_config.json")
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    assert "pickled" in message(adapter)


def test_no_adapter_config_or_manifest_crashes_the_reader(bases, sample, tmp_path):
    name, config = KINDS["new token rows"]
    folder = make_adapter(tmp_path / "adapter", bases.model(name), **config)
    original = read_json(folder / "adapter_config.json")
    run = bases.run(name, adapter=folder, frozen_dtype="nf4", steps=2).train()
    manifest = checkpoint_format.read_manifest(run.checkpoint())
    models = []
    for seed in sample(range(600), 40):
        generator = random.Random(seed)
        models.append(shutil.copytree(folder, tmp_path / f"adapter-{seed}"))
        changed = model_files.mutated(generator, original, [original])
        write_json(models[-1] / "adapter_config.json", changed)
        models.append(shutil.copytree(run.checkpoint(), tmp_path / f"checkpoint-{seed}"))
        key = generator.choice(["adapter", "base"])
        changed = model_files.mutated(generator, manifest[key], [manifest[key]])
        checkpoint_format.write_manifest(models[-1], manifest | {key: changed})
    results = model_files.drive(models)
    assert len(results) == len(models)
    assert {result.get("status", 0) for result in results} == {0, 2}


@pytest.fixture
def run(bases, tmp_path):
    """It has been stopped, and has a base of its own to spoil."""
    base = shutil.copytree(bases.model("llama"), tmp_path / "base")
    return bases.run("llama", model=base, lora_rank=4).train(stop_after=2)


def test_a_checkpoint_holds_only_what_trains(run):
    assert all(".lora_" in name for name, _ in run.state())
    stored = sum(path.stat().st_size for path in run.checkpoint().glob("*.zst"))
    flags = {key: run.options[key] for key in ("model", "lora_rank", "precision", "device")}
    assert 0.8 < stored / report("plan", **flags)["checkpoint_bytes"] < 1.2
    assert report("inspect", run.folder, verify=True)["checkpoints"][0]["base"] == str(
        flags["model"]
    )
    assert f"in {flags['model']}, which must be kept" in tessera("inspect", run.folder).stdout


def test_one_changed_value_of_the_base_is_noticed_by_every_command(bases, run, tmp_path):
    base = run.options["model"]
    changed = tensors(base)
    changed["model.layers.1.mlp.up_proj.weight"][17, 3] += 1e-3
    save_file(changed, base / "model.safetensors")
    for message in (
        run.refusal(nproc=2, accept_changes=True),
        refusal("eval", model=run.folder, **bases.evaluation()),
        refusal("export", run.folder, out=tmp_path / "out"),
    ):
        assert f"{base} is not the base model that {run.checkpoint()} was trained on" in message
    assert not (tmp_path / "out").exists()
    assert (
        "its weights have changed" in tessera("inspect", run.folder, verify=True, status=1).stderr
    )


def test_a_base_that_is_gone_is_named_and_may_come_back_elsewhere(bases, run, tmp_path):
    base, moved = run.options["model"], tmp_path / "moved"
    merged = tensors(bases.export(run.folder))
    reference.load(base).save_pretrained(moved, max_shard_size="50KB")
    shutil.rmtree(base)
    assert f"its base model, {base}, is gone" in run.refusal()
    assert "is gone" in refusal("export", run.folder, out=tmp_path / "out")
    assert tensors(bases.export(run.folder, format="adapter"))
    model_files.assert_same_tensors(tensors(bases.export(moved, adapter=run.folder)), merged)
    assert "is not the base" in refusal(
        "export", bases.model("qwen3"), adapter=run.folder, out=base
    )

    assert_identical(run.train(model=moved), bases.run("llama", lora_rank=4).train())
    assert report("inspect", run.folder)["checkpoints"][-1]["base"] == str(moved)


def test_a_damaged_checkpoint_gives_way_to_the_one_before(bases, run):
    run.train(stop_after=1)
    shard = run.checkpoint() / "shard-00000.zst"
    shard.write_bytes(b"x" * 40 + shard.read_bytes()[40:])
    assert "skipping" in run.train().log
    assert_identical(run, bases.run("llama", lora_rank=4).train())


def test_the_base_may_be_a_checkpoint_or_fresh_weights(bases):
    parent = bases.run("llama").train(stop_after=2)
    plain = reference.load(bases.export(parent.folder))
    run = bases.run("llama", model=parent.folder, adapter=bases.adapter("llama"))
    assert "which its own run deletes" in run.train(stop_after=2).log
    parent.train()
    model = with_adapter(plain, bases.adapter("llama"), trainable=True)
    assert_follows(run.train(), reference.train(run.options, model))

    flags = {"model": bases.model("llama") / "config.json", "lora_rank": 2, "seed": 3}
    fresh = bases.run("llama", **flags).train(stop_after=2).train()
    assert_identical(fresh, bases.run("llama", **flags).train())
    loss = report("eval", model=fresh.folder, **bases.evaluation())["loss"]
    assert loss == pytest.approx(bases.loss(reference.load(bases.export(fresh.folder))), rel=1e-5)


def test_no_export_replaces_the_base_or_pefts_own_folder(bases, adapter):
    base = bases.export(bases.model("llama"))
    before = contents(base), contents(adapter)
    run = bases.run("llama", model=base, lora_rank=2)
    assert "is the base model" in run.refusal(export=base)
    assert "is the base model" in refusal("export", run.train().folder, out=base)
    assert "did not write" in refusal("export", run.folder, out=adapter, format="adapter")
    assert "has no adapter" in refusal(
        "export", base, out=adapter.with_name("new"), format="adapter"
    )
    assert (contents(base), contents(adapter)) == before


@pytest.mark.parametrize("name", ["out", "out.tar.gz"])
def test_train_exports_the_adapter_in_fp32_and_again_over_it(bases, tmp_path, name):
    run = bases.run("llama", lora_rank=2, export=tmp_path / name, export_format="adapter")
    run.train().train()
    if name != "out":
        with tarfile.open(tmp_path / name) as archive:
            archive.extractall(tmp_path / "out", filter="data")
    exported = tensors(tmp_path / "out")
    assert {value.dtype for value in exported.values()} == {torch.float32}
    for key, weight in run.weights().items():
        assert (exported["base_model.model." + key].numpy() == weight).all()


def test_a_merged_model_does_not_replace_the_adapter_that_it_is_made_from(bases):
    own = bases.export(bases.adapter("llama"), format="adapter")
    before = contents(own)
    assert "is the adapter" in refusal("export", own, out=own)
    assert "is the adapter" in bases.run("llama").refusal(adapter=own, export=own)
    again = bases.run("llama", adapter=own, export_format="adapter")
    assert "is the adapter" in again.refusal(export=own)
    assert contents(own) == before


def test_a_change_of_the_models_settings_is_honoured_or_named(bases, run, tmp_path):
    base, flags = run.options["model"], bases.evaluation()
    adapter = bases.export(run.folder, format="adapter")
    config = read_json(base / "config.json")
    config["rope_parameters"]["rope_theta"] = 5
    write_json(base / "config.json", config)
    wanted = bases.loss(with_adapter(reference.load(base), adapter))
    assert report("eval", model=base, adapter=run.folder, **flags)["loss"] == pytest.approx(wanted)
    assert report("eval", model=run.folder, **flags)["loss"] != pytest.approx(wanted)

    changed = bases.run("llama", lora_rank=2, model_set="rms_norm_eps=0.1").train()
    log = tessera("export", changed.folder, format="adapter", out=tmp_path / "out").stderr
    assert "config.json has (rms_norm_eps)" in log


def test_a_resume_notices_another_adapter_and_follows_a_base_that_has_moved(bases, run, tmp_path):
    base, moved = run.options["model"], tmp_path / "moved"
    other = {"adapter": bases.adapter("llama"), "lora_rank": None}
    assert "is not what the run began with" in run.refusal(reset="optimizer", **other)
    adapter = bases.export(run.folder, format="adapter")
    from_peft = bases.run("llama", model=base, adapter=adapter).train(stop_after=1)
    from_run = bases.run("llama", model=run.folder).train(stop_after=1)
    run.train()

    base.rename(moved)
    run.train(model=moved, export=tmp_path / "merged")
    assert tensors(tmp_path / "merged")
    from_run.train(model=moved)
    from_peft.train(model=moved, stop_after=1)
    tessera("export", moved, adapter=run.folder, format="adapter", out=adapter)
    assert "is not what the run began with" in from_peft.refusal(model=moved)
