"""--keep-layers makes the model that transformers is with the other layers taken out."""

import shutil

import distill_reference
import peft_reference
import pytest
import reference
import test_wrapped_models as wrapped
from distill_reference import with_layers
from families import GRID, config_of
from model_files import read_json, write_json
from peft_reference import assert_same_logits
from product import assert_follows, assert_identical, refusal, report, tessera

# The others keep 1 and 2, so that the layers' kinds no longer follow the family's rule.
KEPT = {"gemma4_text with layer inputs": [0, 1, 3, 4], "qwen2_moe": [1, 2], "moonlight": [1]}
KEPT |= {"qwen3_5_moe_text": [0, 2]}
CORE = ("gemma3_text", "gemma4_text with layer inputs", "qwen2_moe", "deepseek_v3")


def listed(layers):
    return ",".join(map(str, layers))


@pytest.mark.sampled(2, core=lambda name: name in CORE)
@pytest.mark.parametrize("name", GRID)
def test_each_layer_stays_what_it_was_and_transformers_loads_the_export(grid_case, name):
    case, kept = grid_case(name), KEPT.get(name, [1, 2])
    run = case.run(keep_layers=listed(kept), lr=0, min_lr=0, steps=1).train(nproc=2)
    exported = case.load(case.export(run))
    assert exported.config.num_hidden_layers == len(kept)
    assert_same_logits(exported, with_layers(case.load(), kept))


@pytest.mark.sampled(1, core=lambda wrapper: False)
@pytest.mark.parametrize("wrapper", wrapped.WRAPPERS)
def test_a_model_with_towers_is_cut_within_its_wrapper(new_run, tmp_path, wrapper):
    three = {"num_hidden_layers": 3, "pad_token_id": 0}
    three |= {"layer_types": ["full_attention"] * 3, "num_kv_shared_layers": 0}
    model = wrapped.make(tmp_path / "model", wrapper, three, save_original_format=False)
    run = new_run(model=model, keep_layers="0,2", **wrapped.STILL).train()
    exported = wrapped.export(run.folder, tmp_path / "out")
    wrapped.assert_carried(exported, model)
    wanted = reference.stream_loss(run.options)(wrapped.load(exported), 1).item()
    assert run.column("loss") == [pytest.approx(wanted, 1e-5)]
    assert wrapped.load(exported).config.text_config.num_hidden_layers == 2


def test_a_cut_model_learns_from_the_whole_across_a_resume(job, new_run, tmp_path):
    flags = job | {"teacher": job["model"], "keep_layers": "0,2", "steps": 4, "eps": 1e-6}
    run = new_run(**flags).train(stop_after=2, nproc=2, tensor_parallel=2)
    assert "began with the layers 0,2" in run.refusal(keep_layers="0-1", accept_changes=True)
    run.train(nproc=2, pipeline_parallel=2, export=tmp_path / "cut", export_dtype="fp32")
    student = with_layers(reference.load(job["model"]), [0, 2])
    wanted = distill_reference.train(flags, student, reference.load(job["model"]))
    assert_follows(run, wanted)
    assert_same_logits(reference.load(tmp_path / "cut"), wanted.model)


def test_a_run_resumes_without_the_model_that_it_was_cut_from(job, new_run, tmp_path):
    model = shutil.copytree(job["model"], tmp_path / "model")
    whole, parted = (new_run(model=model, keep_layers="1-2", steps=4) for _ in range(2))
    whole.train()
    parted.train(stop_after=2)
    shutil.rmtree(model)
    assert_identical(parted.train(), whole)


def test_lora_finds_its_layers_in_the_whole_base_again(job, new_run, tmp_path):
    cut = tmp_path / "cut"
    new_run(keep_layers="0,2", lr=0, min_lr=0, steps=1, warmup_steps=1).train(
        export=cut, export_dtype="fp32"
    )
    wanted = new_run(model=cut, lora_rank=4, steps=4).train()
    run = new_run(keep_layers="0,2", lora_rank=4, steps=4)
    assert "cannot go with --keep-layers" in run.refusal(
        export=tmp_path / "a", export_format="adapter"
    )
    assert_identical(run.train(stop_after=2).train(), wanted)
    for one in (run, wanted):
        tessera("export", one.folder, out=one.folder.with_suffix(".merged"), dtype="fp32")
    assert_same_logits(
        *(reference.load(one.folder.with_suffix(".merged")) for one in (run, wanted))
    )
    assert "--keep-layers" in refusal("export", run.folder, out=tmp_path / "a", format="adapter")


def test_eval_scores_a_choice_of_layers(job, tmp_path):
    data = reference.make_tokens(tmp_path / "tokens.npy", count=3 * 24 + 1)
    flags = job | {"data": data, "global_batch": 3}
    given = {key: flags[key] for key in ("model", "data", "seq_len", "precision", "device")}
    wanted = reference.stream_loss(flags)(with_layers(reference.load(job["model"]), [1]), 1)
    assert report("eval", **given, keep_layers=1)["loss"] == pytest.approx(wanted.item(), rel=1e-5)


def test_an_unused_list_of_layer_types_does_not_reach_the_export(job, new_run, tmp_path):
    model = shutil.copytree(job["model"], tmp_path / "model")
    config = read_json(model / "config.json") | {"layer_types": ["full_attention"] * 3}
    write_json(model / "config.json", config)
    new_run(model=model, keep_layers="0,2", steps=2).train(export=tmp_path / "cut")
    assert reference.load(tmp_path / "cut").config.num_hidden_layers == 2


@pytest.mark.parametrize(
    ("name", "layers", "cause"),
    [
        ("granite", "0,3", "no layer 3; its layers are 0 to 2"),
        ("granite", "0-2", "no effect"),
        ("granite", "2,0", "rising order"),
        ("granite", "1,1", "each once"),
        ("granite", "0,,1", "such as 0,2,5-7"),
        ("granite", "-1", "such as 0,2,5-7"),
        ("granite", "0-99999999999999999999", "no model has a layer"),
        ("gemma4_text", "0", "must have full attention, and layer 0 slides"),
        ("gemma4_text with layer inputs", "0,4", "layer 4 takes its keys and values from layer 1"),
    ],
)
def test_what_cannot_be_cut_is_refused(new_run, tmp_path, name, layers, cause):
    run = new_run(model=write_json(tmp_path / "model.json", config_of(name)), keep_layers=layers)
    assert cause in refusal("plan", **run.options)
    assert cause in refusal("train", **run.options)


def test_an_adapter_cannot_be_cut(job, new_run, tmp_path):
    adapter = peft_reference.make_adapter(tmp_path / "adapter", job["model"])
    assert "cannot cut an adapter" in refusal(
        "train", **new_run(adapter=adapter, keep_layers=0).options
    )
