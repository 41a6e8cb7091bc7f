"""An export loads alone, appears whole, takes little memory and never costs a run anything."""

import math
import os
import shutil
import signal
import time

import model_files
import pipelines
import pytest
import reference
import torch
from model_files import FAMILIES, assert_same_tensors, logits, make, read_json, tensors
from product import (
    Fault,
    assert_identical,
    children,
    command,
    contents,
    deliver,
    execute,
    refusal,
    tessera,
    wait_for,
)
from transformers import AutoTokenizer, PreTrainedTokenizerFast

MIB = 1 << 20
INDEX = "model.safetensors.index.json"

# The archives that are unpacked here were made here.
pytestmark = pytest.mark.filterwarnings("ignore:Python 3.14 will, by default, filter")


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("family", FAMILIES)
def test_a_split_export_loads_alone_and_computes_the_same(tmp_path, family):
    model, out = make(tmp_path / "model", family), tmp_path / "out"
    wanted = logits(reference.load(model))
    tessera("export", model, out=out, dtype="fp32", max_shard_size="30kB")
    shutil.rmtree(model)
    assert torch.equal(logits(reference.load(out)), wanted)

    parts, index, listed = sorted(out.glob("*.safetensors")), read_json(out / INDEX), {}
    assert len(parts) > 2
    for number, path in enumerate(parts, 1):
        assert path.name == f"model-{number:05}-of-{len(parts):05}.safetensors"
        header, data = model_files.split_file(path)
        assert header.pop("__metadata__") == {"format": "pt"}
        assert len(data) <= 30000 or len(header) == 1
        listed |= dict.fromkeys(header, path.name)
    assert index["weight_map"] == listed
    assert index["metadata"]["total_size"] == sum(value.nbytes for value in tensors(out).values())


def test_the_tokenizer_template_and_generation_settings_come_along(tmp_path):
    model = make(tmp_path / "model", "qwen2")
    own = PreTrainedTokenizerFast(tokenizer_object=pipelines.save(tmp_path / "t.json", "qwen"))
    own.chat_template = "{{ messages[0].content }}<|im_end|>"
    own.save_pretrained(model)
    model_files.write_json(model / "generation_config.json", {"eos_token_id": [2, 7]})
    tessera("export", model, out=tmp_path / "out")
    loaded = AutoTokenizer.from_pretrained(tmp_path / "out", local_files_only=True)
    chat = [{"role": "user", "content": "hello"}]
    assert loaded.apply_chat_template(chat) == own.apply_chat_template(chat)
    assert reference.load(tmp_path / "out").generation_config.eos_token_id == [2, 7]


@pytest.mark.parametrize(
    ("flag", "name"), [(None, "bfloat16"), ("fp16", "float16"), ("fp32", "float32")]
)
def test_the_files_have_the_type_that_the_configuration_says(one_rank, tmp_path, flag, name):
    tessera("export", one_rank.folder, out=tmp_path / "out", dtype=flag)
    config = read_json(tmp_path / "out/config.json")
    assert config["dtype"] == config["torch_dtype"] == name
    held = {key: torch.tensor(value) for key, value in one_rank.weights().items()}
    wanted = {key: value.squeeze(-1).to(getattr(torch, name)) for key, value in held.items()}
    assert_same_tensors(tensors(tmp_path / "out"), wanted)


def test_fp16_refuses_a_weight_that_it_cannot_hold(tmp_path):
    model = model_files.build(model_files.settings("qwen2"))
    model.model.norm.weight.data[3] = 1e5
    model.save_pretrained(tmp_path / "model")
    message = refusal("export", tmp_path / "model", out=tmp_path / "out.tar.gz", dtype="fp16")
    assert "model.norm.weight" in message
    assert names(tmp_path) == ["model"]


@pytest.mark.parametrize(
    "suffix", [pytest.param(".tar.gz", marks=pytest.mark.sanitize), ".tar", ".tar.xz", ".zip"]
)
def test_an_archive_holds_the_folders_files(one_rank, tmp_path, suffix):
    archive = tmp_path / f"model{suffix}"
    for out in (tmp_path / "folder", archive, archive):
        tessera("export", one_rank.folder, out=out, max_shard_size="100kB")
    assert names(tmp_path) == ["folder", archive.name]
    shutil.unpack_archive(archive, tmp_path / "unpacked")
    assert files(tmp_path / "unpacked") == files(tmp_path / "folder")


def test_only_an_earlier_export_is_replaced(job, one_rank, tmp_path):
    out = tmp_path / "out"
    tessera("export", one_rank.folder, out=out, max_shard_size="100kB")
    tessera("export", one_rank.folder, out=out)
    assert names(out) == ["config.json", "generation_config.json", "model.safetensors"]

    (out / "notes.txt").write_text("mine")
    published = shutil.copytree(job["model"], tmp_path / "published")
    archive = shutil.make_archive(published, "gztar", published)
    before = contents(tmp_path)
    for target in (out, out / "notes.txt", published, archive):
        assert str(target) in refusal("export", one_rank.folder, out=target)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["out", "out.tar.gz"])
def test_an_export_appears_whole_or_not_at_all(one_rank, tmp_path, sample, name):
    """Whichever call fails or is the last, and running it again finishes it."""
    words = command("export", one_rank.folder, out=tmp_path / "here" / name, max_shard_size="200kB")
    counted = Fault(tmp_path / "count.log", "/here")
    execute(counted.prefix + words)

    def result():
        target = tmp_path / "here" / name
        if name == "out":
            return files(target)
        shutil.rmtree(tmp_path / "unpacked", ignore_errors=True)
        shutil.unpack_archive(target, tmp_path / "unpacked")
        return files(tmp_path / "unpacked")

    wanted = result()
    calls = list(enumerate(counted.calls(), 1))
    writes = [number for number, call in calls if call.startswith(("write", "fsync"))]
    cases = [("kill", number) for number, _ in sample(calls, 12)]
    for action, number in cases + [("ENOSPC", number) for number in sample(writes, 6)]:
        shutil.rmtree(tmp_path / "here")
        fault = Fault(tmp_path / "fault.log", "/here", action, number)
        assert execute(fault.prefix + words, None).returncode != 0
        assert not (tmp_path / "here" / name).exists() or result() == wanted
        execute(words)
        assert (result(), names(tmp_path / "here")) == (wanted, [name])


def test_two_exports_to_one_place_do_not_mix(one_rank, group, tmp_path):
    fault = Fault(tmp_path / "fault.log", "partial/model.safetensors", "hold", 3)
    group.start(fault.prefix + command("export", one_rank.folder, out=tmp_path / "out"))
    fault.wait_until_held()
    assert "another process" in refusal("export", one_rank.folder, out=tmp_path / "out")
    fault.release()
    assert group.statuses() == [0]
    reference.load(tmp_path / "out")


def peak_of_export(source, out, group):
    """Resident bytes at the most, read while the export is held at its last file."""
    fault = Fault(out.with_suffix(".log"), "partial/" + INDEX, "hold")
    process = group.start(
        fault.prefix + command("export", source, out=out, dtype="fp32", max_shard_size=1)
    )
    fault.wait_until_held()
    (child,) = children(process.pid)
    with open(f"/proc/{child}/status") as status:
        peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    fault.release()
    assert set(group.statuses()) == {0}
    return peak * 1024


def hollow_model(folder, config):
    """Its weights are zeros that take no room on the disk."""
    (found,) = model_files.drive([model_files.write_json(folder / "config.json", config)])
    header, end = {}, 0
    for name, shape in found["shapes"].items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    start = (folder / "model.safetensors").write_bytes(model_files.join_file(header))
    os.truncate(folder / "model.safetensors", start + end)
    return folder


def test_memory_does_not_grow_with_the_model(request, one_rank, new_run, group, tmp_path):
    """From a checkpoint whose matrices, transposed ones too, are larger than the export's buffers.

    The export has 120 MiB, or with --thorough over 1 GiB."""
    thorough = request.config.getoption("thorough")
    shape = (
        {"n_embd": 2048, "n_head": 16, "n_layer": 5}
        if thorough
        else {"n_embd": 1536, "n_layer": 1, "n_head": 12}
    )
    config = model_files.settings("gpt2", vocab_size=10000 if thorough else 2000, **shape)
    small = {"precision": "bf16", "optimizer_state": "bf16", "grad_dtype": "bf16"}
    run = new_run(
        model=hollow_model(tmp_path / "model", config), steps=1, seq_len=2, global_batch=1, **small
    )
    run.train(nproc=2, tensor_parallel=2, save_mode="sync")
    start = peak_of_export(one_rank.folder, tmp_path / "small", group)
    peak = peak_of_export(run.folder, tmp_path / "large", group)
    size = sum(path.stat().st_size for path in (tmp_path / "large").iterdir())
    shutil.rmtree(tmp_path / "large")
    print(f"{size / MIB:.0f} MiB exported in {start / MIB:.0f} + {(peak - start) / MIB:.0f} MiB")
    assert size > (1024 if thorough else 118) * MIB
    assert peak - start < 72 * MIB


def test_matrices_larger_than_the_buffers_come_out_right(tmp_path):
    model = make(
        tmp_path / "model",
        "gpt2",
        torch.bfloat16,
        n_embd=1200,
        n_head=10,
        n_layer=1,
        n_inner=8,
        vocab_size=1000,
    )
    tessera("export", model, out=tmp_path / "out")
    assert_same_tensors(tensors(tmp_path / "out"), tensors(model))


def exported(checkpoint, out):
    tessera("export", checkpoint, out=out)
    return files(out)


@pytest.mark.sanitize
def test_train_exports_on_the_way_and_at_the_end(new_run, tmp_path):
    out = tmp_path / "exports/model"
    run = new_run(export=out, export_every=5, keep=0, nproc=2).train(stop_after=7)
    assert names(out.parent) == ["model-step-00000005"]
    shutil.rmtree(out.parent)
    assert run.train().steps() == [5, 7, 10, 12]
    wanted = {"model": 12, "model-step-00000005": 5, "model-step-00000010": 10}
    for _ in range(2):
        assert names(out.parent) == list(wanted)
        for name, step in wanted.items():
            assert files(out.parent / name) == exported(run.checkpoint(step), tmp_path / "plain")
        assert "already finished" in run.train().log


def test_a_slow_export_neither_holds_training_up_nor_loses_a_step(new_run, group, tmp_path):
    run = new_run(export=tmp_path / "exports/model.tar", export_every=4, keep=1, save_every=1)
    fault = Fault(tmp_path / "fault.log", "partial/archive", "hold")
    group.start(fault.prefix + run.command())
    fault.wait_until_held()
    wait_for(lambda: run.status()["state"] == "finished")
    fault.release()
    assert group.statuses() == [0]
    wanted = [f"model-step-{step:08}.tar" for step in (4, 8, 12)]
    assert names(tmp_path / "exports") == [*wanted, "model.tar"]


def test_a_failed_export_does_not_lose_the_run(new_run, one_rank, tmp_path):
    out = tmp_path / "exports/model"
    run = new_run(export=out, export_every=5)
    fault = Fault(tmp_path / "fault.log", "partial/model.safetensors", "ENOSPC", 1, 1000)
    log = execute(fault.prefix + run.command(), 1).stderr
    assert "warning: step 5 was not exported" in log
    assert "error: the run is saved" in log
    assert (run.status()["state"], names(out.parent)) == ("finished", [])
    assert_identical(run, one_rank)
    run.train()
    assert len(names(out.parent)) == 3
    assert files(out) == exported(one_rank.folder, tmp_path / "plain")


def test_a_signal_abandons_the_last_export(new_run, group, tmp_path):
    run = new_run(export=tmp_path / "exports/model", steps=2)
    fault = Fault(tmp_path / "fault.log", "partial/config.json", "hold")
    process = group.start(fault.prefix + run.command())
    fault.wait_until_held()
    time.sleep(0.5)  # well into the export: the control thread has had its last turn
    deliver(children(process.pid)[0], signal.SIGTERM)
    fault.release()
    assert (group.statuses(), names(tmp_path / "exports")) == ([75], [])
    run.train()
    reference.load(tmp_path / "exports/model")


def test_an_export_that_could_not_work_is_refused_before_training(job, new_run, tmp_path):
    run = new_run(nproc=2, steps=1)
    assert "did not write" in run.refusal(export=job["model"])
    assert "own files" in run.refusal(export=run.folder)
    assert "not a folder" in run.refusal(export=job["data"] / "model")
    assert "--save-mode off" in run.refusal(export=tmp_path / "out", save_mode="off")
    assert "needs --export" in run.refusal(export_every=2)
    for _ in range(2):
        run.train(export=run.folder / "export")
    reference.load(run.folder / "export")
