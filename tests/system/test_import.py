"""Published weights arrive exactly, or are refused with the reason and the remedy."""

import json
import random
import re
import shutil

import model_files
import pytest
import torch
from model_files import FAMILIES, assert_same_tensors, join_file, make, split_file, tensors
from product import Fault, execute, refusal, tessera
from safetensors.torch import save_file

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
STILL = {"steps": 1, "lr": 0, "min_lr": 0}


def through(model, out, dtype="fp32"):
    tessera("export", model, out=out, dtype=dtype)
    return tensors(out)


def rewrite(folder, weights):
    save_file(
        {name: value.clone() for name, value in weights.items()}, folder / "model.safetensors"
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_import_then_export_is_bit_identical(tmp_path, family):
    for name, dtype in DTYPES.items():
        model = make(tmp_path / name, family, dtype, "1GB" if name == "fp32" else "20KB")
        assert (model / "model.safetensors.index.json").exists() == (name != "fp32")
        assert_same_tensors(through(model, tmp_path / "out", name), tensors(model))


@pytest.mark.parametrize(
    ("family", "ranks", "tensor"),
    [
        ("gpt2", 3, 1),
        pytest.param("gpt2", 4, 2, marks=pytest.mark.sanitize),
        ("gpt_neox", 4, 2),
        ("llama", 4, 4),
    ],
)
def test_weights_pass_through_any_layout_unchanged(new_run, tmp_path, family, ranks, tensor):
    model = make(tmp_path / "model", family, torch.bfloat16)
    run = new_run(model=model, nproc=ranks, tensor_parallel=tensor, **STILL).train()
    assert_same_tensors(through(run.folder, tmp_path / "out", "bf16"), tensors(model))


def test_fused_tensors_are_taken_apart_as_transformers_does(new_run, tmp_path):
    """A round trip alone would not show a mistake that the export undoes."""
    for family, name in [
        ("gpt2", "transformer.h.1.attn.c_attn.weight"),
        ("gpt_neox", "gpt_neox.layers.1.attention.query_key_value.weight"),
    ]:
        fused = tensors(make(tmp_path / family, family))[name]
        parts = fused.T.chunk(3) if family == "gpt2" else fused.view(4, 3, 12, 48).unbind(1)
        held = new_run(model=tmp_path / family, **STILL).train().weights()
        for letter, part in zip("qkv", parts, strict=True):
            assert held[f"{name}[{letter}]"].tobytes() == part.numpy().tobytes()


def test_a_rank_reads_only_its_slice(new_run, group, tmp_path):
    model = make(tmp_path / "model", "mistral", sliding_window=None, vocab_size=40000)
    run = new_run(model=model, save_mode="off", **STILL)
    fault = Fault(tmp_path / "alone.log", "model.safetensors")
    execute(fault.prefix + run.command())
    shared = Fault(tmp_path / "shared.log", "model.safetensors")
    group.start_ranks(run.command(out=tmp_path / "shared"), 3, only=1, fault=shared)
    assert group.statuses() == [0] * 3
    whole, part = (sum("pread" in call for call in log.calls()) for log in (fault, shared))
    assert 0.25 * whole < part < 0.4 * whole


@pytest.mark.parametrize(
    ("family", "prefix", "buffers"),
    [
        ("gpt2", "transformer.", ["h.0.attn.bias", "h.1.attn.masked_bias"]),
        (
            "gpt_neox",
            "",
            [
                "gpt_neox.layers.0.attention." + end
                for end in ("bias", "masked_bias", "rotary_emb.inv_freq")
            ],
        ),
        ("qwen2", "model.", ["layers.0.self_attn.rotary_emb.inv_freq"]),
    ],
)
def test_older_files_load_too(tmp_path, family, prefix, buffers):
    """With buffers, without the prefix, and with data that is not aligned."""
    wanted = tensors(model := make(tmp_path / "model", family))
    old = {name.removeprefix(prefix): value for name, value in wanted.items()}
    rewrite(model, old | {name: torch.ones(1, 1, 3, 3, dtype=torch.bool) for name in buffers})
    header, data = split_file(model / "model.safetensors")
    header["__metadata__"] = {"pad": ""}
    header["__metadata__"]["pad"] = "x" * ((1 - len(join_file(header))) % 8)
    (model / "model.safetensors").write_bytes(join_file(header, data))
    assert_same_tensors(through(model, tmp_path / "out"), wanted)


def test_a_tied_head_may_be_saved_too_if_it_is_equal(new_run, tmp_path):
    model = make(
        tmp_path / "model", "llama", tie_word_embeddings=True, attention_bias=False, mlp_bias=False
    )
    wanted = tensors(model)
    head = wanted["model.embed_tokens.weight"].clone()
    both = wanted | {"lm_head.weight": head}
    assert "lm_head.weight" not in wanted
    for saved in (both, {name: value for name, value in both.items() if "embed" not in name}):
        rewrite(model, saved)
        assert_same_tensors(through(model, tmp_path / "out"), wanted)

    head[-1, -1] += 1
    rewrite(model, both)
    run = new_run(model=model, nproc=2, **STILL)
    assert "tie_word_embeddings" in run.refusal()
    run.train(model_set="tie_word_embeddings=false")
    assert_same_tensors(through(run.folder, tmp_path / "out"), both)


def test_every_tensor_is_accounted_for(tmp_path):
    good = tensors(model := make(tmp_path / "model", "gpt2"))
    name = "transformer.h.1.mlp.c_fc.weight"
    for weights, named in [
        (good | {"score.weight": torch.ones(2)}, "score.weight: .* no such tensor"),
        ({key: good[key] for key in good if key != name}, f"lack {name}"),
        (good | {name: good[name].T.contiguous()}, r"\[192, 48\], .* \[48, 192\]"),
        (good | {name: good[name].to(torch.int8)}, "I8.*quantised"),
        (good | {"wpe.weight": good["transformer.wpe.weight"]}, "wpe.weight: it is also in"),
    ]:
        rewrite(model, weights)
        assert re.search(named, refusal("export", model, out=tmp_path / "out"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model"]


def test_damaged_files_are_refused(tmp_path):
    model = make(tmp_path / "model", "qwen2", max_shard_size="60KB")
    path = sorted(model.glob("*.safetensors"))[-1]
    whole, (header, data) = path.read_bytes(), split_file(path)
    first, second = [name for name in header if "layernorm" in name][:2]
    for content, named in [
        (whole[:-1], "cut short"),
        (b"", "cut short"),
        (whole + b"\0", "after its last tensor"),
        (join_file(header | {first: header[second]}, data), "overlap"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ]:
        path.write_bytes(content)
        assert re.search(f"{path.name}.*{named}", refusal("export", model, out=tmp_path / "out"))
    path.unlink()
    assert f"{path.name}, which is missing" in refusal("export", model, out=tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("pytorch_model.bin", "save_pretrained"),
        ("consolidated.00.pth", "save_pretrained"),
        ("adapter_model.safetensors", "give the folder that has adapter_config.json"),
        ("model-q4.gguf", "GGUF"),
        ("model-00001-of-00002.safetensors", "index.json"),
        ("model.tar.gz", "unpack"),
    ],
)
def test_other_forms_of_weights_are_refused_with_the_remedy(new_run, tmp_path, name, remedy):
    (folder := tmp_path / "model").mkdir()
    (folder / name).write_bytes(b"PK\3\4")
    assert remedy in new_run(model=folder / name).refusal()
    assert remedy in new_run(model=folder).refusal()
    model_files.write_json(folder / "config.json", model_files.settings("llama"))
    assert remedy in new_run(model=folder).refusal()


def test_a_hub_name_is_found_in_the_cache(job, new_run, one_rank, tmp_path):
    """The cache's snapshots are links to files with other names."""
    repository = tmp_path / "cache/models--owner--model"
    run = new_run(model="owner/model", steps=job["steps"])
    env = {"HF_HUB_CACHE": tmp_path / "cache"}
    assert "hf download owner/model" in run.refusal(env=env)
    for part in ("blobs", "refs", "snapshots/0a1b"):
        (repository / part).mkdir(parents=True)
    (repository / "refs/main").write_text("0a1b")
    for blob, name in enumerate(["config.json", "model.safetensors"]):
        assert "hf download owner/model" in run.refusal(env=env)
        shutil.copy(job["model"] / name, repository / f"blobs/{blob}")
        (repository / "snapshots/0a1b" / name).symlink_to(f"../../blobs/{blob}")
    run.train(env=env, stop_after=2)
    shutil.rmtree(repository)
    assert run.train(env=env).history() == one_rank.history()


@pytest.mark.sanitize
def test_the_safetensors_reader_survives_fuzzing(tmp_path):
    generator = random.Random(0)
    small = {"vocab_size": 3, "n_embd": 4, "n_head": 2, "n_layer": 1, "n_positions": 2}
    model = make(tmp_path / "model", "gpt2", **small)
    header, data = split_file(model / "model.safetensors")
    index = {"weight_map": dict.fromkeys(list(header)[1:4], "part")}
    folders = [tmp_path / str(i) for i in range(600)]
    for folder in folders:
        folder.mkdir()
        (folder / "config.json").symlink_to(model / "config.json")
        own_index, own_header = index, header
        if generator.random() < 0.2:
            own_index = model_files.mutated(generator, index, [index])
        else:
            own_header = model_files.mutated(generator, header, [header, {"x": {}, "y": 1}])
        (folder / "model.safetensors.index.json").write_text(json.dumps(own_index))
        whole = join_file(own_header, data)
        within = generator.choice([8, len(whole)])
        (folder / "part").write_bytes(model_files.garbled(generator, whole, within))
    results = model_files.drive(folders)
    assert 20 < sum("error" not in result for result in results) < 300
    for folder, result in zip(folders, results, strict=True):
        assert "error" not in result or (result["status"] == 2 and str(folder) in result["error"])
