"""Of a model with towers, the text model trains, and all else reaches the export unchanged."""

import re
import shutil

import pytest
import reference
import torch
import transformers
from buckets import BucketRun
from families import config_of
from model_files import assert_same_tensors, join_file, read_json, split_file, tensors, write_json
from peft import LoraConfig, get_peft_model
from peft_reference import SHORT, assert_same_logits, with_adapter
from product import assert_follows, refusal, report, tessera
from safetensors.torch import save_file
from test_import import STILL
from test_tokenizer_carrying import make_data

TOWER = {"hidden_size": 16, "intermediate_size": 16}
SIGLIP = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}
GEMMA4 = TOWER | {"num_hidden_layers": 1, "head_dim": 4, "use_clipped_linears": True}
UNIFIED = {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 8}
QWEN = TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 16}
WRAPPERS = {
    "gemma3": {"vision_config": SIGLIP | {"patch_size": 4}, "mm_tokens_per_image": 4},
    "gemma4": {"vision_config": GEMMA4 | {"position_embedding_size": 16}},
    "gemma4_unified": {"vision_config": UNIFIED | {"output_proj_dims": 16}},
    "qwen3_5": {"vision_config": QWEN},
    "qwen3_5_moe": {"vision_config": QWEN},
}
PROCESSORS = ("preprocessor_config.json", "processor_config.json")


def make(folder, wrapper="gemma3", text=None, save_original_format=True, **outer):
    """Its towers are in fp16, which no export would make of them."""
    text = config_of(wrapper + "_text") | (text or {})
    del text["model_type"]
    config = transformers.AutoConfig.for_model(
        wrapper, text_config=text, **WRAPPERS[wrapper] | outer
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder, save_original_format=save_original_format)
    weights = tensors(folder)
    weights |= {name: value.half() for name, value in towers(folder).items()}
    if wrapper.startswith("qwen"):
        weights["mtp.fc.weight"] = torch.randn(64, 128).bfloat16()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    for name in PROCESSORS:
        write_json(folder / name, {"of": name})
    return folder


def towers(folder):
    found = tensors(folder).items()
    return {k: v for k, v in found if "language_model." not in k and "lm_head" not in k}


def load(folder):
    model, found = transformers.AutoModelForImageTextToText.from_pretrained(
        folder,
        dtype=torch.float32,
        output_loading_info=True,
        attn_implementation="eager",
        experts_implementation="eager",
    )
    assert not any(found.values()), found
    return model


def export(source, out, **flags):
    tessera("export", source, out=out, **{"dtype": "fp32"} | flags)
    return out


def assert_carried(exported, model):
    assert_same_tensors(towers(exported), towers(model))
    got, wanted = read_json(exported / "config.json"), read_json(model / "config.json")
    for key in ("architectures", "model_type", "vision_config"):
        assert got[key] == wanted[key]
    for name in PROCESSORS:
        assert (exported / name).read_bytes() == (model / name).read_bytes()


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return make(tmp_path_factory.mktemp("gemma") / "model")


@pytest.mark.sanitize
def test_a_run_needs_no_source_and_keeps_one_copy_of_the_towers(new_run, gemma, tmp_path):
    model = shutil.copytree(gemma, tmp_path / "model")
    run = new_run(model=model, save_every=1, keep=3, **SHORT)
    wanted = reference.train(run.options, load(model))
    run.train(stop_after=2, nproc=2, tensor_parallel=2)
    shutil.rmtree(model)
    assert_follows(run.train(), wanted, 3e-4)
    copies = list(run.folder.rglob("*carried.safetensors"))
    assert run.steps() == [2, 3, 4]
    assert (len(copies), len({path.stat().st_ino for path in copies})) == (4, 1)

    alone = shutil.move(run.checkpoint(), tmp_path / "alone")
    shutil.rmtree(run.folder)
    archive = export(alone, tmp_path / "out.tar", max_shard_size="100KB")
    shutil.unpack_archive(archive, tmp_path / "out", filter="data")
    assert tensors(tmp_path / "out").keys() == tensors(gemma).keys()
    assert_carried(tmp_path / "out", gemma)
    assert_same_logits(load(tmp_path / "out"), wanted.model, 3e-4)

    data = bytearray((alone / "carried.safetensors").read_bytes())
    data[-1] ^= 1
    (alone / "carried.safetensors").write_bytes(data)
    assert "carried.safetensors is damaged" in refusal("export", alone, out=tmp_path / "none")


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_each_wrapper_computes_and_comes_back_as_it_was(new_run, tmp_path, wrapper):
    """The outer tying counts, whatever the text model's is."""
    model = make(
        tmp_path / "model",
        wrapper,
        {"tie_word_embeddings": True, "pad_token_id": 0},
        save_original_format=False,
        tie_word_embeddings=False,
    )
    run = new_run(model=model, **STILL).train()
    wanted = reference.stream_loss(run.options)(load(model), 1).item()
    assert run.column("loss") == [pytest.approx(wanted, 1e-5)]
    exported = export(run.folder, tmp_path / "out")
    assert_same_tensors(tensors(exported), tensors(model))
    assert_carried(exported, model)
    assert_same_logits(load(exported), load(model), 1e-6)


def test_an_adapter_has_the_names_of_the_wrapped_model(new_run, gemma, tmp_path):
    flags = {"lora_rank": 4, "train_also": "model.language_model.norm.weight", "lr": 1e-2}
    run = new_run(model=gemma, **SHORT | flags, export=tmp_path / "merged", export_dtype="fp32")
    assert not list(run.train().folder.rglob("*carried*"))
    assert_carried(tmp_path / "merged", gemma)
    adapter = export(run.folder, tmp_path / "adapter", format="adapter")
    adapted = with_adapter(load(gemma), adapter)
    assert_same_logits(adapted, load(tmp_path / "merged"))
    assert not [
        name for name, _ in adapted.named_parameters() if "lora" in name and "vision" in name
    ]
    again = export(gemma, tmp_path / "again", adapter=adapter)
    assert_same_tensors(tensors(again), tensors(tmp_path / "merged"))


def test_an_adapter_holds_a_parameter_that_lies_beside_modules_with_lora(new_run, tmp_path):
    model = make(tmp_path / "model", "qwen3_5")
    run = new_run(model=model, **SHORT | {"lr": 5e-2}, lora_rank=4, train_also="*A_log").train()
    adapter = export(run.folder, tmp_path / "adapter", format="adapter")
    merged = load(export(run.folder, tmp_path / "merged"))
    assert_same_logits(with_adapter(load(model), adapter), merged)


def test_an_adapter_that_reaches_the_towers_is_read_unless_it_trained_there(gemma, tmp_path):
    model = get_peft_model(load(gemma), LoraConfig(target_modules=["q_proj", "down_proj"]))

    def jitter(where):
        for name, parameter in model.named_parameters():
            if "lora_B" in name and where in name:
                parameter.data.normal_(std=0.05)
        model.save_pretrained(tmp_path / "adapter")
        return tmp_path / "adapter"

    assert_same_logits(load(export(gemma, tmp_path / "out", adapter=jitter("language"))), model)
    message = refusal("export", gemma, adapter=jitter("vision"), out=tmp_path / "none")
    assert re.search("vision_tower.* outside the text model", message)


def test_changes_and_new_tokens_reach_the_text_config(new_run, tmp_path):
    model = make(
        tmp_path / "model", text={"vocab_size": 300, "pad_token_id": 3}, eos_token_id=[1, 7]
    )
    run = new_run(model=model, data=make_data(tmp_path / "data", "gpt2"), steps=1, warmup_steps=0)
    assert "has no effect in a gemma3" in run.refusal(model_set="final_logit_softcapping=5")
    assert "nothing else trains" in run.refusal(freeze="*vision_tower*")
    run.train(model_set=["text_config.sliding_window=3", "rms_norm_eps=0.01"])
    exported = export(run.folder, tmp_path / "out")
    assert_carried(exported, model)
    text = load(exported).config.text_config
    assert (text.sliding_window, text.rms_norm_eps, text.pad_token_id) == (3, 0.01, 3)
    assert text.vocab_size == len(transformers.AutoTokenizer.from_pretrained(exported)) > 300


def test_carried_tensors_of_any_type_are_aligned_and_damaged_ones_refused(gemma, tmp_path):
    model = shutil.copytree(gemma, tmp_path / "model")
    odd = {"a.mask": torch.ones(3).bool(), "b.count": torch.tensor(7), "c.none": torch.ones(0, 2)}
    save_file(tensors(model) | odd, model / "model.safetensors")
    exported = export(model, tmp_path / "out", dtype="bf16")
    header, _ = split_file(exported / "model.safetensors")
    for name, value in tensors(exported).items():
        assert header[name]["data_offsets"][0] % value.element_size() == 0
        assert name not in odd or (value.dtype == odd[name].dtype and value.equal(odd[name]))
    header, data = split_file(model / "model.safetensors")
    header["a.mask"]["shape"] = [4]
    (model / "model.safetensors").write_bytes(join_file(header, data))
    assert "a.mask: its data_offsets do not match" in refusal("inspect", model)


def test_a_bare_config_stands_for_its_text_model(new_run, gemma, tmp_path):
    run = new_run(model=gemma / "config.json", steps=1, warmup_steps=0).train()
    exported = reference.load(export(run.folder, tmp_path / "out"))
    assert type(exported) is transformers.Gemma3ForCausalLM
    text = load(gemma).model.language_model
    assert report("plan", model=gemma)["parameters"] == text.num_parameters()


def test_the_towers_travel_through_a_bucket(job, bucket, gemma, tmp_path):
    model = shutil.copytree(gemma, tmp_path / "model")
    run = BucketRun(bucket, tmp_path / "run", **job | SHORT | {"model": model, "save_every": 1})
    run.train(stop_after=2, keep=1)
    shutil.rmtree(model)
    run.lose_host().train(keep=1, export=tmp_path / "out")
    assert_carried(tmp_path / "out", gemma)
    assert len([key for key in bucket.listed("run/step-") if "carried" in key]) == 1
