"""A compressed run reads and exports as its forward pass used it, plain or packed."""

import functools
import itertools
import shutil

import bert_files
import bert_reference
import checkpoint_format
import families
import numpy as np
import pytest
import reference
import test_families
import test_wrapped_models
import torch
import transformers
from compressed_tensors.quantization.lifecycle import forward
from compressed_tensors.utils.match import match_name
from model_files import assert_same_tensors, read_json, tensors
from packed_reference import (
    BLOCK_MATRIX,
    DTYPES,
    SEQ_LEN,
    eval_loss,
    load,
    loss_of,
    our_token_scales,
    unpacked_weights,
    used_weights,
)
from product import Run, assert_identical, refusal, report, tessera, warnings
from safetensors.torch import save_file

# Two tensor ranks cut the 96 columns of down_proj within a group.
SHAPE = {"intermediate_size": 96, "num_hidden_layers": 2, "attention_bias": True}
SHORT = {"steps": 2, "warmup_steps": 1, "seq_len": SEQ_LEN}
FOUR_BITS = {"quantize_weights": 4, "quantize_group": 32, "prune": "2:4"}
BY_ROW = {"quantize_weights": 4, "quantize_group": 0}
TENSOR_RANKS = {"nproc": 4, "tensor_parallel": 2}
KINDS = {
    "fp32": FOUR_BITS,
    "bf16 on tensor ranks": FOUR_BITS | TENSOR_RANKS | {"precision": "bf16"},
    "fp16 in 8 bits": {"quantize_weights": 8, "prune": 0.3, "precision": "fp16", "loss_scale": 64},
    "pruned": {"prune": 0.5, "precision": "bf16", "optimizer": "muon"},
    "4 bits": {"quantize_weights": 4, "quantize_group": 32},
    "3 bits": {"quantize_weights": 3, "quantize_group": 16},
    "activations": {"quantize_weights": 8, "quantize_activations": 8},
    "4 bits with activations": FOUR_BITS | {"quantize_activations": 4},
}


@pytest.fixture(scope="module")
def held(job, tmp_path_factory):
    path = tmp_path_factory.mktemp("held") / "tokens.npy"
    np.save(path, np.load(job["data"])[-(10 * SEQ_LEN + 1) :])
    return path


@pytest.fixture(scope="module")
def flags(job, held, tmp_path_factory):
    model = reference.make_model(tmp_path_factory.mktemp("llama"), **SHAPE)
    return job | SHORT | {"model": model, "eval_data": held}


@pytest.fixture(scope="module")
def trained(flags, tmp_path_factory):
    """From the name of one of KINDS to its run, which no test may change."""
    return functools.cache(
        lambda kind: Run(tmp_path_factory.mktemp("run"), **flags | KINDS[kind]).train()
    )


@pytest.fixture
def export(tmp_path):
    numbers = itertools.count()

    def exported(source, **flags):
        folder = tmp_path / f"export-{next(numbers)}"
        exported.log = tessera("export", source, out=folder, **flags).stderr
        return folder

    return exported


def wanted_of(run, step=None):
    bits, group = (run.options.get(key, 0) for key in ("quantize_weights", "quantize_group"))
    return used_weights(run.state(step), DTYPES[run.options["precision"]], bits, group)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def warned(log, words):
    return any(words in line for line in warnings(log))


@pytest.mark.sanitize
@pytest.mark.parametrize("kind", list(KINDS)[:6])
def test_the_export_is_the_rule_applied_to_the_masters_and_the_mask(trained, export, kind):
    run = trained(kind)
    assert any(slot == "mask" for _, slot in run.state()) == ("prune" in run.options)
    assert_same_tensors(tensors(export(run.folder)), wanted_of(run))
    assert not warned(export.log, "exactly")


def block_matrices(folder):
    matrices = [value for name, value in tensors(folder).items() if BLOCK_MATRIX.search(name)]
    assert len(matrices) == 14
    return matrices


def test_a_2_4_export_has_two_values_in_any_four(trained, export):
    for matrix in block_matrices(export(trained("fp32").folder)):
        assert (matrix.view(-1, 4) != 0).sum(1).max() == 2


def test_a_4_bit_export_has_sixteen_levels_in_a_group(trained, export):
    groups = torch.cat([m.view(-1, 32) for m in block_matrices(export(trained("4 bits").folder))])
    assert 14 <= max(len(group.unique()) for group in groups) <= 16


@pytest.mark.parametrize("kind", ["fp32", "bf16 on tensor ranks", "pruned", "activations"])
def test_eval_of_a_run_gives_the_loss_that_it_logged(trained, held, kind):
    run = trained(kind)
    layout = {key: run.options.get(key) for key in ("precision", *TENSOR_RANKS)}
    logged = run.metrics()[-1]["eval_loss"]
    assert eval_loss(run.folder, held, **layout) == pytest.approx(logged, rel=1e-6)


@pytest.mark.sanitize
@pytest.mark.parametrize("kind", ["fp32", "bf16 on tensor ranks", "fp16 in 8 bits", "activations"])
def test_a_packed_export_unpacks_to_the_very_values_that_were_used(trained, export, kind):
    run = trained(kind)
    packed, precision = export(run.folder, format="packed"), run.options["precision"]
    assert [line for line in warnings(export.log) if "no tokenizer" not in line] == []
    assert_same_tensors(unpacked_weights(packed, DTYPES[precision]), wanted_of(run))
    assert_same_tensors(tensors(export(packed, dtype=precision)), wanted_of(run))


def test_transformers_gives_evals_loss_on_a_packed_export(trained, export, held):
    run = trained("fp32")
    packed, wanted = export(run.folder, format="packed"), eval_loss(run.folder, held)
    assert loss_of(load(packed), held) == pytest.approx(wanted, rel=1e-5)
    assert eval_loss(packed, held) == wanted
    assert wanted != pytest.approx(eval_loss(trained("4 bits").folder, held), rel=1e-3)


@pytest.mark.parametrize(
    ("kind", "bytes_a_weight"), [("bf16 on tensor ranks", 1 / 2 + 2 / 32), ("fp16 in 8 bits", 1.03)]
)
def test_the_packed_files_are_as_small_as_their_bits(trained, export, kind, bytes_a_weight):
    plain, packed = (export(trained(kind).folder, format=form) for form in ("model", "packed"))
    weights = sum(matrix.numel() for matrix in block_matrices(plain))
    headers = 14 * 300
    assert size_of(plain) - size_of(packed) > (2 - bytes_a_weight) * weights - headers


@pytest.mark.parametrize(
    ("kind", "layout"),
    [("activations", "int-quantized"), ("4 bits with activations", "pack-quantized")],
)
def test_a_packed_export_says_that_activations_are_rounded(
    trained, export, held, monkeypatch, kind, layout
):
    """The library's scale for a token is amax / 127.5 and ours amax / 128, so it is given ours."""
    run = trained(kind)
    packed, wanted = export(run.folder, format="packed"), eval_loss(run.folder, held)
    bits = run.options["quantize_activations"]
    assert warned(export.log, "vLLM") == (layout == "pack-quantized")
    assert read_json(packed / "config.json")["quantization_config"]["format"] == layout
    assert eval_loss(packed, held) == wanted
    monkeypatch.setattr(forward, "compute_dynamic_scales_and_zp", our_token_scales)
    assert loss_of(load(packed), held) == pytest.approx(wanted, rel=1e-5)

    for source in (run.folder, packed):
        plain = export(source, dtype="fp32")
        assert warned(export.log, f"rounds its activations to {bits} bits")
    assert eval_loss(plain, held) != wanted
    assert eval_loss(plain, held, quantize_activations=bits) == wanted


def test_an_adapter_keeps_its_rounded_activations_and_cannot_be_packed(
    flags, export, held, tmp_path
):
    run = Run(tmp_path / "run", **flags, lora_rank=2, quantize_activations=4).train()
    logged = pytest.approx(run.metrics()[-1]["eval_loss"], rel=1e-6)
    assert eval_loss(run.folder, held) == logged
    assert eval_loss(flags["model"], held, adapter=run.folder) == logged
    for form in ("adapter", "model"):
        export(run.folder, format=form)
        assert warned(export.log, "rounds its activations to 4 bits")
    assert "merging its adapter" in refusal(
        "export", run.folder, out=tmp_path / "no", format="packed"
    )


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "use",
    [TENSOR_RANKS, {"nproc": 3, "keep_layers": "1"}, {"lora_rank": 2, "threads": 2}, "teacher"],
    ids=str,
)
def test_a_later_run_takes_a_compressed_one_as_it_takes_its_export(
    trained, flags, export, tmp_path, use
):
    source = trained("fp32").folder
    runs = [
        Run(tmp_path / name, **flags | ({use: one} if use == "teacher" else use | {"model": one}))
        for name, one in [("of-run", source), ("of-export", export(source))]
    ]
    assert_identical(*(run.train() for run in runs))
    assert_same_tensors(*(tensors(export(run.folder)) for run in runs))


def test_generate_continues_alike_from_a_run_and_its_exports(trained, export, tmp_path):
    letters = families.write_letters(tmp_path / "tokenizer.json")
    flags = {"prompt": "".join(letters[5:9]), "tokenizer": tmp_path / "tokenizer.json"}
    flags |= {"temperature": 0, "max_new_tokens": 40, "seq_len": 64}
    flags |= {"precision": "fp32", "device": "cpu"}
    run = trained("4 bits with activations").folder
    sources = (run, export(run, format="packed"), export(run))
    texts = [tessera("generate", model=source, **flags).stdout for source in sources]
    assert texts[0] == texts[1] != texts[2]


def test_matrices_of_several_frames_are_read_in_any_pieces(flags, export, held, tmp_path):
    """down_proj has more than a frame's values, and its rows' scales span the tensor ranks."""
    wide = {"hidden_size": 136, "intermediate_size": 8200, "num_hidden_layers": 1}
    model = reference.make_model(tmp_path / "model", **wide)
    options = BY_ROW | {"model": model, "prune": 0.5, "steps": 1, "global_batch": 1}
    run = Run(tmp_path / "run", **flags | options | {"eval_data": None}).train()
    plain, packed = export(run.folder), export(run.folder, format="packed")
    assert_same_tensors(tensors(plain), wanted_of(run))
    assert_same_tensors(unpacked_weights(packed), tensors(plain))
    cut = {"nproc": 2, "tensor_parallel": 2, "threads": 2}
    assert len({eval_loss(one, held, **cut) for one in (run.folder, plain, packed)}) == 1


@pytest.mark.parametrize(
    ("kind", "form", "dtype", "exact"),
    [
        ("fp32", "model", "bf16", False),
        ("fp32", "packed", "fp16", False),
        ("bf16 on tensor ranks", "model", "fp32", True),
        ("bf16 on tensor ranks", "packed", "fp32", False),
    ],
)
def test_another_type_is_honoured_with_a_warning_if_it_changes_the_values(
    trained, export, kind, form, dtype, exact
):
    found = tensors(export(trained(kind).folder, format=form, dtype=dtype))
    assert {v.dtype for v in found.values() if v.is_floating_point()} == {DTYPES[dtype]}
    assert warned(export.log, "does not hold exactly") != exact


def test_a_run_packs_its_exports_from_the_step_where_compression_begins(flags, export, tmp_path):
    target = tmp_path / "model"
    later = {"steps": 3, "compress_from": 2, "export_every": 1, "export_format": "packed"}
    run = Run(tmp_path / "run", **flags | FOUR_BITS | later, export=target).train()
    assert warned(run.log, "not yet quantised")
    assert [path.name[-1] for path in sorted(tmp_path.glob("model-step-*"))] == ["2", "3"]
    assert_same_tensors(unpacked_weights(tmp_path / "model-step-00000002"), wanted_of(run, 2))
    assert_same_tensors(unpacked_weights(target), wanted_of(run))
    assert "already holds" in run.train().log
    run.train(export_format="model")
    assert_same_tensors(tensors(target), wanted_of(run))

    early = run.checkpoint(1)
    masters = {name: torch.tensor(array) for name, array in run.weights(1).items()}
    assert_same_tensors(tensors(export(early, dtype="fp32")), masters)
    assert warned(export.log, "from before --compress-from")
    assert "--compress-from" in refusal("export", early, out=tmp_path / "no", format="packed")
    assert "not compressed yet" in tessera("inspect", early).stdout
    assert report("inspect", early)["checkpoints"][0]["compression"] == {"begun": False}


def test_the_same_masters_are_exported_again_if_they_are_compressed_otherwise(flags, tmp_path):
    last = {"compress_from": 2, "save_every": 1, "export": tmp_path / "model"}
    run = Run(tmp_path / "run", **flags | BY_ROW | last).train()
    before = run.shard_digests()
    run.options["quantize_weights"] = 8
    run.train(resume=run.checkpoint(1), accept_changes=True)
    assert run.shard_digests() == before
    assert_same_tensors(tensors(tmp_path / "model"), wanted_of(run))


def test_a_finished_run_is_not_exported_as_compressed_by_flags_that_it_never_had(flags, tmp_path):
    run = Run(tmp_path / "run", **flags, export=tmp_path / "model").train()
    run.options |= BY_ROW | {"accept_changes": True}
    assert "saved with no compression" in run.train(status=2).log
    run.train(steps=3)
    assert_same_tensors(tensors(tmp_path / "model"), wanted_of(run))


def test_inspect_says_how_a_run_is_compressed(trained, one_rank):
    folder = trained("4 bits with activations").folder
    text = "4-bit weights in groups of 32; pruned to 2:4; 4-bit activations by token"
    assert text in tessera("inspect", folder).stdout
    assert text in tessera("inspect", folder, details=True).stdout
    wanted = {"weight_bits": 4, "group": 32, "activation_bits": 4, "dtype": "fp32"}
    wanted |= {"pruned_share": 0, "two_of_four": True, "begun": True, "text": text}
    assert report("inspect", folder)["checkpoints"][-1]["compression"] == wanted
    assert "compression" not in report("inspect", one_rank.folder)["checkpoints"][-1]


def test_several_files_in_an_archive_hold_the_same_tensors(trained, export, held, tmp_path):
    run = trained("fp32")
    tessera("export", run.folder, out=tmp_path / "m.tar.gz", format="packed", max_shard_size=3000)
    shutil.unpack_archive(tmp_path / "m.tar.gz", tmp_path / "m", filter="data")
    files = read_json(tmp_path / "m/model.safetensors.index.json")["weight_map"]
    name = "model.layers.0.mlp.up_proj.weight"
    assert files[name + "_packed"] != files[name + "_scale"]
    assert_same_tensors(tensors(tmp_path / "m"), tensors(export(run.folder, format="packed")))
    assert_same_tensors(unpacked_weights(tmp_path / "m"), wanted_of(run))
    assert eval_loss(tmp_path / "m", held) == eval_loss(run.folder, held)


def test_a_bucket_takes_a_packed_export_and_gives_it_back(trained, export, held, bucket):
    run = trained("fp32")
    tessera("export", run.folder, out=bucket.url("model"), format="packed", env=bucket.env)
    packed = export(run.folder, format="packed")
    assert bucket.contents("model/") == {path.name: path.read_bytes() for path in packed.iterdir()}
    assert eval_loss(bucket.url("model"), held, env=bucket.env) == eval_loss(packed, held)


CONFIGS = {name: families.config_of(name) for name in families.GRID}
CONFIGS |= {name: test_families.COMMON | own for name, own in test_families.EXACT.items()}
UNPACKABLE = {"gpt2": "Conv1D", "gpt_oss": "experts", "gemma4_text with experts": "experts"}
CORE = ("phi3", "gpt_neox", "mixtral", "qwen3_5_moe_text", "gemma4_text with layer inputs")


@pytest.fixture
def packed_run(job, tmp_path):
    """From a model to a run of it, and its packed export."""

    def make(model, **changes):
        target = tmp_path / "packed"
        flags = job | SHORT | BY_ROW | {"model": model, "prune": 0.25, "lr": 1e-3} | changes
        return Run(tmp_path / "run", **flags, export=target, export_format="packed"), target

    return make


@pytest.mark.sampled(2, core=lambda name: name in CORE)
@pytest.mark.parametrize("name", [name for name in CONFIGS if name not in UNPACKABLE])
def test_each_family_is_packed_as_transformers_loads_it(packed_run, held, tmp_path, name):
    run, packed = packed_run(reference.make_model(tmp_path / "model", base=CONFIGS[name]))
    wanted = eval_loss(run.train().folder, held)
    assert loss_of(load(packed), held) == pytest.approx(wanted, rel=1e-5)
    assert eval_loss(packed, held) == wanted


def test_experts_in_groups_unpack_to_the_same_bits_beside_a_carried_layer(
    packed_run, export, tmp_path
):
    """DeepSeek-V3's layer 61 predicts a further token, and vLLM loads it unquantised."""
    even = {"intermediate_size": 32, "moe_intermediate_size": 16, "v_head_dim": 16}
    even |= {"kv_lora_rank": 16, "q_lora_rank": 32}
    model = reference.make_model(tmp_path / "model", base=CONFIGS["deepseek_v3"] | even)
    extra = {"model.layers.61.eh_proj.weight": torch.randn(64, 128)}
    save_file(tensors(model) | extra, model / "model.safetensors", {"format": "pt"})
    run, packed = packed_run(model, quantize_group=16, precision="bf16", nproc=2, expert_parallel=2)
    plain = export(run.train().folder)
    assert_same_tensors(*(unpacked_weights(one, torch.bfloat16) for one in (packed, plain)))
    assert_same_tensors(tensors(export(packed)), tensors(plain))
    ignore = read_json(packed / "config.json")["quantization_config"]["ignore"]
    for layer, ignored in [(61, True), (6, False), (1, False)]:
        assert any(match_name(f"model.layers.{layer}.eh_proj", one) for one in ignore) == ignored


@pytest.mark.sampled(1, core=lambda wrapper: wrapper == "gemma3")
@pytest.mark.parametrize("wrapper", test_wrapped_models.WRAPPERS)
def test_a_wrapped_model_is_packed_and_its_towers_are_not(packed_run, held, tmp_path, wrapper):
    model = test_wrapped_models.make(tmp_path / "model", wrapper, {"pad_token_id": 0})
    run, packed = packed_run(model)
    wanted = eval_loss(run.train().folder, held)
    test_wrapped_models.assert_carried(packed, model)
    loaded = load(packed, transformers.AutoModelForImageTextToText)
    assert loss_of(loaded, held) == pytest.approx(wanted, rel=1e-5)
    assert eval_loss(packed, held) == wanted
    if wrapper.startswith("qwen"):  # whose text model also loads alone, under other names
        alone = transformers.AutoModelForCausalLM.from_pretrained(
            packed, experts_implementation="eager"
        )
        assert loss_of(alone, held) == pytest.approx(wanted, rel=1e-5)


@pytest.mark.sampled(0, core=lambda family: family == "bert")
@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_an_encoder_is_packed_and_its_heads_are_not(packed_run, tmp_path, family):
    examples = bert_files.random_examples(7, 131, SEQ_LEN)
    for example in examples if family == "roberta" else []:
        example.types, example.random_next = [0] * len(example.ids), None
    data = bert_files.variable(tmp_path / "examples.hdf5", examples)
    run, packed = packed_run(bert_reference.make_model(tmp_path / "model", family), data=data)
    wanted = eval_loss(run.train().folder, data)
    with torch.no_grad():
        found = bert_reference.scores(bert_reference.load(packed), examples)
    assert found["loss"].item() == pytest.approx(wanted, rel=1e-5)
    assert eval_loss(packed, data) == wanted


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [(name, {}, cause) for name, cause in UNPACKABLE.items()]
    + [("mixtral", {"quantize_activations": 8}, "does not quantise the inputs of experts")],
    ids=str,
)
def test_what_transformers_cannot_load_packed_is_refused_and_exports_plain(
    packed_run, export, held, tmp_path, name, changes, cause
):
    run, packed = packed_run(
        reference.make_model(tmp_path / "model", base=CONFIGS[name]), **changes
    )
    assert cause in run.refusal()
    assert cause in refusal("plan", **run.options)
    run.train(export=None, export_format=None)
    assert cause in refusal("export", run.folder, out=packed, format="packed")
    assert not packed.exists()
    plain = export(run.folder)
    assert eval_loss(plain, held, **changes) == eval_loss(run.folder, held)


def test_only_weights_of_4_or_8_bits_are_packed(trained, flags, one_rank, tmp_path):
    target = tmp_path / "packed"
    packing = flags | {"out": tmp_path / "run", "export": target, "export_format": "packed"}
    for kind, cause in [("3 bits", "have 3 bits"), ("pruned", "not quantised")]:
        assert cause in refusal("export", trained(kind).folder, out=target, format="packed")
        assert cause in refusal("plan", **packing | KINDS[kind])
    assert "not quantised" in refusal("export", one_rank.folder, out=target, format="packed")
    assert "only a run" in refusal("export", flags["model"], out=target, format="packed")
    assert "needs --export" in refusal("train", **packing | FOUR_BITS | {"export": None})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"group": 5}, "does not divide"),
        ({"dtype": "e4m3"}, "dtype"),
        ({"two_of_four": True}, "has no mask"),
    ],
    ids=str,
)
def test_a_manifest_that_does_not_fit_its_tensors_is_refused(trained, tmp_path, changes, cause):
    folder = shutil.copytree(trained("4 bits").checkpoint(), tmp_path / "step")
    manifest = checkpoint_format.read_manifest(folder)
    manifest["compression"] |= changes
    checkpoint_format.write_manifest(folder, manifest)
    assert cause in refusal("export", folder, out=tmp_path / "model")


def with_master(run, folder, value):
    """A copy of its checkpoint, with one weight of a block's matrix changed."""
    shutil.copytree(run.checkpoint(), folder)
    manifest, state = checkpoint_format.read_manifest(folder), run.state()
    state["model.layers.1.mlp.up_proj.weight", "weight"][3, 5] = value
    frames = []
    for index, tensor in enumerate(manifest["tensors"]):
        for slot, kind in enumerate(checkpoint_format.kinds_of(tensor)):
            array = state[tensor["name"], kind]
            box = (0, 0, len(array), array.size // len(array))
            frames.append(((index, slot, 0, *box, 0, array.size), array.ravel()))
    manifest["files"] = [checkpoint_format.write_shard(folder, 0, frames)]
    checkpoint_format.write_manifest(folder, manifest)
    return folder


@pytest.mark.parametrize(
    ("value", "cause"), [(np.nan, "not finite"), (np.inf, "not finite"), (1e5, "fp16 cannot hold")]
)
def test_a_weight_that_no_code_stands_for_is_refused(trained, tmp_path, value, cause):
    source = with_master(trained("4 bits"), tmp_path / "step", value)
    message = refusal("export", source, out=tmp_path / "packed", format="packed", dtype="fp16")
    assert "layers.1.mlp.up_proj.weight" in message
    assert cause in message
    assert not (tmp_path / "packed").exists()
