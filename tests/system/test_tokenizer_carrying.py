"""The tokenizer travels from the model or the data, through checkpoints, to export and generate."""

import json
import shutil

import checkpoint_format
import numpy as np
import pipelines
import pytest
import reference
import torch
import xxhash
from pipelines import description, save
from product import refusal, tessera, warnings
from transformers import AutoTokenizer, PreTrainedTokenizerFast

TEMPLATE = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
SAMPLE = " Hello,  w\u00f6rld\n\t1234 \U0001f600"
CPU = {"device": "cpu", "precision": "fp32", "threads": 1}


def make_model(folder, family=None, **changes):
    """Its embedding has spare rows, as most do."""
    reference.make_model(folder, **{"vocab_size": 1000, "num_hidden_layers": 1} | changes)
    if family:
        own = PreTrainedTokenizerFast(tokenizer_object=save(folder / "tokenizer.json", family))
        own.chat_template = TEMPLATE
        own.save_pretrained(folder)
    return folder


def make_data(folder, content):
    """From a bare tokenizer.json, which is then removed."""
    save(folder.with_suffix(".json"), content)
    folder.with_suffix(".txt").write_text(pipelines.CODE[:5000])
    tessera(
        "prepare", folder.with_suffix(".txt"), out=folder, tokenizer=folder.with_suffix(".json")
    )
    folder.with_suffix(".json").unlink()
    return folder


def tokenizer_files(folder):
    others = ("config.json", "model.safetensors")
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name not in others}


def export(source, folder):
    tessera("export", source, out=folder, dtype="fp32")
    return AutoTokenizer.from_pretrained(folder, local_files_only=True)


@pytest.mark.sanitize
def test_a_checkpoint_alone_exports_the_models_own_files(new_run, tmp_path):
    model = make_model(tmp_path / "model", "qwen")
    wanted = tokenizer_files(model)
    assert {"tokenizer.json", "chat_template.jinja", "generation_config.json"} <= wanted.keys()
    run = new_run(model=model, data=make_data(tmp_path / "data", "qwen"), steps=2, nproc=2)
    assert not warnings(run.train(stop_after=1).log)
    shutil.rmtree(model)
    alone = shutil.move(run.train().checkpoint(), tmp_path / "alone")
    shutil.rmtree(run.folder)

    assert checkpoint_format.read_manifest(alone)["tokenizer"]["from_data"] is False
    listed = checkpoint_format.read_manifest(alone)["tokenizer"]["files"]
    assert {entry["name"]: (entry["bytes"], entry["checksum"]) for entry in listed} == {
        name: (len(data), xxhash.xxh3_64_hexdigest(data)) for name, data in wanted.items()
    }
    for _ in range(2):
        assert export(alone, tmp_path / "export").chat_template == TEMPLATE
        assert tokenizer_files(tmp_path / "export") == wanted

    onward = new_run(model=alone, steps=1).train()
    assert tokenizer_files(onward.checkpoint() / "tokenizer") == wanted


@pytest.mark.parametrize(("family", "end"), [("gpt2", "<|endoftext|>"), ("llama2", "</s>")])
def test_a_model_without_a_tokenizer_takes_the_datas(new_run, tmp_path, family, end):
    config = make_model(tmp_path / "model", bos_token_id=7, eos_token_id=8) / "config.json"
    run = new_run(model=config, data=make_data(tmp_path / "data", family), steps=1).train()
    shutil.rmtree(tmp_path / "data")
    loaded, library = export(run.folder, tmp_path / "export"), save(tmp_path / "t.json", family)
    assert loaded(SAMPLE).input_ids == library.encode(SAMPLE).ids
    model = reference.load(tmp_path / "export")
    assert loaded.eos_token == end
    assert model.config.eos_token_id == model.generation_config.eos_token_id == loaded.eos_token_id
    assert model.config.bos_token_id == library.token_to_id("<s>")


def test_bytes_exports_as_a_tokenizer_with_the_same_ids(new_run, tmp_path):
    (tmp_path / "text.txt").write_text(pipelines.CODE[:500])
    tessera("prepare", tmp_path / "text.txt", out=tmp_path / "data", tokenizer="bytes")
    run = new_run(model=make_model(tmp_path / "model"), data=tmp_path / "data", steps=1).train()
    loaded = export(run.folder, tmp_path / "export")
    assert (loaded(SAMPLE).input_ids, loaded.eos_token_id) == (list(SAMPLE.encode()), 256)
    again = new_run(model=tmp_path / "export", data=tmp_path / "data", steps=1).train()
    assert not warnings(again.log)


def test_an_export_without_a_tokenizer_says_so(one_rank, tmp_path):
    assert "has no tokenizer" in tessera("export", one_rank.folder, out=tmp_path / "out").stderr
    assert "--tokenizer" in refusal("generate", model=one_rank.folder, prompt="a", **CPU)


def test_data_from_another_tokenizer_is_refused(new_run, tmp_path):
    data = make_data(tmp_path / "data", "llama2")
    run = new_run(model=make_model(tmp_path / "model", "qwen"), data=data, steps=1)
    assert 'id 0 is "<unk>" in the data and "!" to the model' in run.refusal()
    moved = shutil.copy(next(data.glob("*.h5")), tmp_path / "moved.h5")
    assert "another tokenizer" in run.refusal(data=moved)
    assert "another tokenizer" in run.train(accept_changes=True).log
    assert tokenizer_files(run.checkpoint() / "tokenizer") == tokenizer_files(data / "tokenizer")

    save(data / "tokenizer/tokenizer.json", "qwen")
    assert "prepare them again" in new_run(**run.options).refusal()


def test_the_model_may_have_more_tokens_than_the_datas_tokenizer(new_run, tmp_path):
    fewer = description("qwen")
    del fewer["added_tokens"][-1]
    model = make_model(tmp_path / "model", "qwen")
    run = new_run(model=model, data=make_data(tmp_path / "data", fewer), steps=1).train()
    assert not warnings(run.log)
    assert tokenizer_files(run.checkpoint() / "tokenizer") == tokenizer_files(model)


@pytest.mark.parametrize("damage", ["changed", "removed"])
def test_damage_to_a_carried_file_is_found(new_run, tmp_path, damage):
    run = new_run(model=make_model(tmp_path / "model", "qwen"), steps=2, save_every=1, nproc=2)
    path = run.train().checkpoint() / "tokenizer/chat_template.jinja"
    if damage == "changed":
        path.write_text(TEMPLATE.replace("m.", "n."))
    else:
        path.unlink()
    assert path.name in tessera("inspect", run.folder, verify=True, status=1).stderr
    assert path.name in refusal("export", run.folder, out=tmp_path / "export")
    assert "at step 1" in run.train().log
    assert run.checkpoint().joinpath("tokenizer", path.name).read_text() == TEMPLATE


def greedy(folder, ids, count, classes):
    model, ids = reference.load(folder), list(ids)
    for _ in range(count):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1, :classes].argmax()))
    return ids


def generate(model, **options):
    return tessera("generate", model=model, **{"prompt": SAMPLE} | CPU | options).stdout


@pytest.mark.parametrize("family", [pytest.param("llama2", marks=pytest.mark.sanitize), "qwen"])
def test_generate_continues_in_the_models_tokenizer(tmp_path, family):
    model = make_model(tmp_path / "model", family, eos_token_id=999)
    library = save(tmp_path / "t.json", family)
    ids = greedy(model, library.encode(SAMPLE).ids, 20, library.get_vocab_size())
    hidden = len(library.encode("").ids)

    def text(ids):
        return library.decode(ids[hidden:], skip_special_tokens=False).replace("\r", "\n") + "\n"

    assert text(ids).startswith(SAMPLE)
    assert generate(model, max_new_tokens=20) == text(ids)

    (model / "tokenizer.json").unlink()
    own_end = library.token_to_id({"llama2": "</s>", "qwen": "<|endoftext|>"}[family])
    wanted = text(ids[: [*ids, own_end].index(own_end)])
    assert generate(model, max_new_tokens=20, tokenizer=tmp_path / "t.json") == wanted


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
def test_generate_stops_at_any_end_of_text(tmp_path, name):
    model = make_model(tmp_path / "model", "qwen", eos_token_id=999)
    library = save(tmp_path / "t.json", "qwen")
    prompt = library.encode(SAMPLE).ids
    added = greedy(model, prompt, 8, library.get_vocab_size())[len(prompt) :]
    last = np.unique(added, return_index=True)[1].max()
    assert last > 0
    config = json.loads((model / name).read_text()) | {"eos_token_id": [999, added[last]]}
    (model / name).write_text(json.dumps(config))
    assert generate(model) == library.decode(prompt + added[:last], False) + "\n"


def test_generate_refuses_ids_that_the_model_lacks(tmp_path):
    model = make_model(tmp_path / "model", "qwen", vocab_size=901)
    assert "<|im_end|>" in refusal("generate", model=model, prompt="<|im_end|>", **CPU)
    assert "only 901" in refusal("generate", model=model, prompt="a", tokenizer=model, **CPU)
    assert "UTF-8" in refusal("generate", model=model, prompt="\udcff", **CPU)
