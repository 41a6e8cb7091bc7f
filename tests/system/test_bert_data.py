"""An encoder's data: BERT's stored examples in every layout, and examples made from text."""

import json
import shutil
from collections import Counter
from dataclasses import replace
from functools import partial

import bert_files
import h5py
import numpy as np
import pytest
import torch
from bert_files import Example, fixed, npy, packed, ragged, random_examples, variable
from product import BUILD, Run, assert_follows, execute, refusal, report, tessera
from transformers import AutoTokenizer, BertConfig, BertForMaskedLM, BertForPreTraining

TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", *(f"w{i}" for i in range(1500))]
UNK, CLS, SEP, MASK, STOP, WORD = range(1, 7)
POSITIONS = 32
EXAMPLES = random_examples(600, len(TOKENS), 24)
FEW = EXAMPLES[:6]
FLAGS = {"device": "cpu", "precision": "fp32", "threads": 1}
needs_arrow = pytest.mark.skipif(not (BUILD / "tessera-arrow").exists(), reason="built without")
lddl = partial(bert_files.lddl, tokens=TOKENS)


def write_vocabulary(folder, tokens=TOKENS):
    folder.mkdir(exist_ok=True)
    (folder / "vocab.txt").write_text("\n".join(tokens) + "\n")
    return folder / "vocab.txt"


def make_model(folder, kind):
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=len(TOKENS),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        max_position_embeddings=POSITIONS,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
        initializer_range=0.3,
    )
    kind(config).save_pretrained(folder)
    return write_vocabulary(folder).parent


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("bert"), BertForPreTraining)


@pytest.fixture(scope="module")
def without_pairs(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("bert"), BertForMaskedLM)


def loss_of(model, examples):
    with torch.no_grad():
        return BertForPreTraining.from_pretrained(model)(**bert_files.tensors(examples)).loss.item()


def shown(path, **options):
    """The examples as `inspect` gives them."""
    samples = report("inspect", path, **{"samples": 100_000} | options)["samples"]
    return [
        Example(
            sample["inputs"],
            sample["types"],
            [i for i, target in enumerate(sample["targets"]) if target is not None],
            [target for target in sample["targets"] if target is not None],
            sample["label"],
        )
        for sample in samples
    ]


def in_shards(path, examples, names, writers):
    """Of odd sizes, so that blocks of examples lie across them."""
    path.mkdir()
    ends = [0, 1, 130, 300, len(examples)]
    for i, name in enumerate(names):
        writers[i % len(writers)](path / name, examples[ends[i] : ends[i + 1]])
    return path


def hdf5_folder(path, examples):
    return in_shards(
        path, examples, ["a.h5", "b.hdf5", "c.hdf5", "d.h5"], [fixed, packed, variable]
    )


def length_bins(path, examples):
    names = [f"part.{i // 2}.parquet_{i % 2}" for i in range(4)]
    (in_shards(path, examples, names, [lddl]) / ".num_samples.json").write_text("{}")
    return path


LAYOUTS = {
    "fixed": partial(fixed, width=128),
    "fixed, compressed": partial(fixed, compression="gzip"),
    "fixed, after a user block": partial(fixed, userblock_size=8192),
    "variable": variable,
    "packed": packed,
    "packed, compressed": partial(packed, compression="gzip"),
    "packed, after a user block": partial(packed, userblock_size=512),
    "a folder": hdf5_folder,
    "a pattern": lambda path, examples: hdf5_folder(path, examples) / "*",
    "LDDL": lddl,
    "LDDL, in many pages": partial(lddl, row_group_size=250, data_page_size=1, write_batch_size=7),
    "LDDL, in length bins": length_bins,
}


def layouts(*names):
    return [pytest.param(name, marks=[needs_arrow] * ("LDDL" in name)) for name in names]


@pytest.mark.sanitize
@pytest.mark.parametrize("layout", layouts(*LAYOUTS))
def test_every_layout_gives_the_examples_that_were_written(model, tmp_path, layout):
    assert shown(LAYOUTS[layout](tmp_path / "data", EXAMPLES), model=model) == EXAMPLES


@pytest.fixture(scope="module")
def on_fixed(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fixed")
    data = fixed(folder / "data.hdf5", EXAMPLES)
    return Run(folder / "run", model=model, data=data, steps=4, global_batch=7, **FLAGS).train()


@pytest.mark.parametrize(
    "layout", layouts("variable", "packed", "a folder", "LDDL, in length bins")
)
def test_a_run_can_move_to_another_layout_and_gives_the_same_losses(on_fixed, tmp_path, layout):
    run = Run(tmp_path / "run", **on_fixed.options).train(stop_after=2, status=None)
    assert run.steps() == [2]
    run.train(data=LAYOUTS[layout](tmp_path / "data", EXAMPLES))
    assert run.history() == on_fixed.history()


def test_eval_gives_the_loss_of_transformers_over_a_whole_set(model, tmp_path):
    score = report("eval", model=model, data=packed(tmp_path / "data.h5", EXAMPLES), **FLAGS)
    assert score["loss"] == pytest.approx(loss_of(model, EXAMPLES), rel=1e-5)
    assert score["tokens"] == sum(len(example.labels) for example in EXAMPLES)


def test_a_folder_gives_training_validation_and_test_their_own_shards(model, tmp_path):
    parts = {"training": EXAMPLES[:9], "val": EXAMPLES[9:20], "test": EXAMPLES[20:33]}
    (data := tmp_path / "data").mkdir()
    for name, examples in parts.items():
        variable(data / f"wiki_{name}_0.hdf5", examples)
    sets = {"data": data, "eval_data": data, "test_data": data}
    run = Run(tmp_path / "run", model=model, steps=1, global_batch=9, lr=1e-12, **sets, **FLAGS)
    losses = {key: value for line in run.train().metrics() for key, value in line.items()}
    for key, examples in zip(["loss", "eval_loss", "test_loss"], parts.values(), strict=True):
        assert losses[key] == pytest.approx(loss_of(model, examples), rel=1e-5), key


def test_split_divides_the_examples_in_their_order(model, tmp_path):
    data = packed(tmp_path / "data.h5", EXAMPLES)
    score = report("eval", model=model, data=data, split="47,2,1", **FLAGS)
    assert score["loss"] == pytest.approx(loss_of(model, EXAMPLES[564:588]), rel=1e-5)


def test_a_large_set_is_shuffled_in_blocks_and_each_epoch_takes_every_example(model, tmp_path):
    count, batch = 9000, 1500
    data = fixed(tmp_path / "data.h5", [Example([CLS, MASK, SEP], [0] * 3, [1], [WORD], 0)] * count)
    run = Run(
        tmp_path / "run", model=model, data=data, steps=1, global_batch=batch, **FLAGS
    ).train()
    rows = [
        sample["row"]
        for step in range(1, 8)
        for sample in report("inspect", run.folder, step=step)["samples"]
    ]
    assert sorted(rows[:count]) == list(range(count))
    assert rows[count:] != rows[:batch]
    blocks = {row // 256 for row in rows[:8192]}
    assert len(blocks) == 32
    assert blocks != set(range(32))
    assert {row // 256 for row in rows[:batch]} == blocks


def make_documents():
    """Of sentences in which no word comes twice, so that a segment tells where it is from."""
    rng, words = np.random.default_rng(0), iter(range(WORD, len(TOKENS)))
    documents = []
    for sentences in [1, 2, 30, *rng.integers(2, 14, 36)]:
        lengths = rng.integers(2, 6, sentences)
        documents.append([t for n in lengths for t in [*(next(words) for _ in range(n)), STOP]])
    return documents


DOCUMENTS = make_documents()
STREAM = [token for document in DOCUMENTS for token in document]
OWNERS = [i for i, document in enumerate(DOCUMENTS) for _ in document]


def write_text(path, documents=DOCUMENTS):
    texts = [" ".join(TOKENS[token] for token in document) for document in documents]
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def write_array(path):
    np.save(path, np.array([t for document in DOCUMENTS for t in [CLS, *document, SEP]], "u2"))
    return path


def place_of(segment):
    """Where it lies in STREAM, which it must; None for a full stop alone."""
    if (word := next((i for i, token in enumerate(segment) if token != STOP), None)) is None:
        return None
    start = STREAM.index(segment[word]) - word
    assert STREAM[start : start + len(segment)] == segment
    assert OWNERS[start] == OWNERS[start + len(segment) - 1]
    return start


def test_an_epoch_of_text_has_every_token_once_and_no_example_spans_two_documents(
    without_pairs, tmp_path
):
    examples = shown(write_text(tmp_path / "text.jsonl"), model=without_pairs, seq_len=16)
    texts = [example.original()[1:-1] for example in examples]
    assert [token for text in texts for token in text] == STREAM
    assert len(examples) == sum(-(-len(document) // 14) for document in DOCUMENTS)
    for example, text in zip(examples, texts, strict=True):
        place_of(text)
        assert (example.ids[0], example.ids[-1], example.random_next) == (CLS, SEP, None)
        assert not any(example.types)


def test_tokens_without_boundaries_keep_their_separators(without_pairs, tmp_path):
    examples = shown(write_array(tmp_path / "tokens.npy"), model=without_pairs)
    inner = [token for example in examples for token in example.original()[1:-1]]
    assert [token for token in inner if token != SEP] == STREAM
    assert inner.count(SEP) > len(DOCUMENTS) * 3 // 4
    assert SEP not in {label for example in examples for label in example.labels}


@pytest.mark.sanitize
def test_half_of_the_pairs_follow_on_and_the_others_are_from_two_documents(model, tmp_path):
    examples = shown(write_text(tmp_path / "text.jsonl"), model=model, seq_len=16)
    lengths = {0: [], 1: []}
    for example in examples:
        ids, middle = example.original(), example.types.index(1)
        first, second = ids[1 : middle - 1], ids[middle:-1]
        assert ids == [CLS, *first, SEP, *second, SEP]
        assert example.types == [0] * middle + [1] * (len(ids) - middle)
        assert first[-1] == STOP or STOP not in (first + second)[:-1]
        lengths[example.random_next].append(len(second))
        if not example.random_next:
            place_of(first + second)
        elif None not in (places := [place_of(first), place_of(second)]):
            assert OWNERS[places[0]] != OWNERS[places[1]]
    assert len(lengths[1]) / len(examples) == pytest.approx(0.5, abs=1.5 / len(examples) ** 0.5)
    assert np.mean(lengths[0]) == pytest.approx(np.mean(lengths[1]), abs=1.5)


def with_unknown_words(documents):
    return [[UNK if token % 11 == 0 else token for token in document] for document in documents]


@pytest.mark.parametrize(
    ("kind", "rate"), [("text", None), ("text", 0.4), pytest.param("LDDL", None, marks=needs_arrow)]
)
def test_masks_have_berts_statistics_and_spare_the_special_tokens(model, tmp_path, kind, rate):
    if kind == "text":
        data = write_text(tmp_path / "text.jsonl", with_unknown_words(DOCUMENTS) * 25)
    else:
        written = random_examples(1500, len(TOKENS), POSITIONS, shortest=20)
        data = lddl(tmp_path / "part.0.parquet", written, masked=False)
    examples = shown(data, model=model, mask_rate=rate)
    if kind == "LDDL":
        assert [e.original() for e in examples] == [e.original() for e in written]
        assert [e.random_next for e in examples] == [e.random_next for e in written]
    pairs = [(e.ids[p], t) for e in examples for p, t in zip(e.positions, e.labels, strict=True)]
    ordinary = sum(token > MASK for example in examples for token in example.original())
    assert len(pairs) / ordinary == pytest.approx(rate or 0.15, abs=0.003)
    assert all(label > MASK and token >= MASK for token, label in pairs)
    fates = Counter(
        "mask" if t == MASK else "kept" if t == label else "other" for t, label in pairs
    )
    for fate, share in {"mask": 0.8, "kept": 0.1, "other": 0.1}.items():
        deviation = (share * (1 - share) / len(pairs)) ** 0.5
        assert fates[fate] / len(pairs) == pytest.approx(share, abs=3.5 * deviation), fate
    places = [p / (len(e.ids) - 1) for e in examples for p in e.positions]
    assert np.mean(places) == pytest.approx(0.5, abs=0.02)


def test_each_epoch_draws_afresh_and_alike_on_another_mesh_after_a_resume(model, tmp_path):
    """A step is an epoch. The resume leaves --mask-rate out, and so keeps it."""
    data = write_text(tmp_path / "text.jsonl", DOCUMENTS[3:12])
    count = report("inspect", data, model=model)["examples"]
    flags = {"model": model, "data": data, "global_batch": count, "steps": 3, "shuffle": "off"}
    flags |= FLAGS | {"lr": 1e-12, "mask_rate": 0.3}
    whole = Run(tmp_path / "whole", **flags).train()
    epochs = [shown(whole.folder, step=step) for step in (1, 2, 3)]
    assert whole.column("loss") == pytest.approx([loss_of(model, e) for e in epochs], rel=1e-5)
    changes = list(zip(epochs[0], epochs[1], strict=True))
    assert all(a.positions != b.positions for a, b in changes)
    assert any(a.random_next != b.random_next for a, b in changes)
    assert any(a.types.index(1) != b.types.index(1) for a, b in changes)

    moved = Run(tmp_path / "moved", **flags).train(stop_after=1, status=None)
    assert "--mask-rate" in moved.refusal(mask_rate=0.2)
    assert_follows(moved.train(nproc=2, micro_batch=3, mask_rate=None), whole)
    reseeded = Run(tmp_path / "reseeded", **flags).train(steps=1, seed=7)
    assert shown(reseeded.folder, step=1) != epochs[0]


def test_the_tokenizer_of_stored_examples_goes_into_the_export(model, tmp_path):
    shutil.copy(model / "config.json", tmp_path)
    flags = {"data": fixed(tmp_path / "data.h5", FEW), "steps": 1, "global_batch": 2} | FLAGS
    flags |= {"tokenizer": model / "vocab.txt", "export": tmp_path / "export"}
    Run(tmp_path / "run", model=tmp_path / "config.json", **flags).train()
    ids = AutoTokenizer.from_pretrained(tmp_path / "export")("w0 w1.").input_ids
    assert ids == [CLS, WORD, WORD + 1, STOP, SEP]
    flags["tokenizer"] = write_vocabulary(
        tmp_path / "other", [*TOKENS[:WORD], *TOKENS[WORD:][::-1]]
    )
    flags["export"] = None
    assert "another tokenizer" in refusal("train", model=model, out=tmp_path / "no", **flags)


def test_synthetic_data_needs_no_tokenizer(model):
    measured = report("inspect", "synthetic", model=model / "config.json")["measured"]
    assert measured["longest"] == POSITIONS
    assert measured["masked"] / measured["tokens"] == pytest.approx(0.15 * 29 / 32, abs=0.005)


def test_labels_that_the_model_has_no_head_for_are_named_and_left_out(without_pairs, tmp_path):
    data = fixed(tmp_path / "data.h5", FEW)
    result = tessera("eval", model=without_pairs, data=data, json=True, **FLAGS)
    assert result.stderr.count("next-sentence labels") == 1
    inputs = bert_files.tensors([replace(example, random_next=None) for example in FEW])
    wanted = BertForMaskedLM.from_pretrained(without_pairs)(**inputs).loss.item()
    assert json.loads(result.stdout)["loss"] == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("layout", layouts("a folder", "LDDL, in length bins"))
def test_unused_columns_are_named_once(model, tmp_path, layout):
    (data := tmp_path / "data").mkdir()
    for i in range(2):
        if layout == "a folder":
            fixed(data / f"{i}.h5", FEW, weights=np.ones(6))
        else:
            lddl(data / f"part.0.parquet_{i}", FEW, columns={"weights": [1.0] * 6})
    assert tessera("inspect", data, model=model).stderr.count("also has weights, which is") == 1


SOUND = Example([CLS, MASK, SEP, MASK, SEP], [0, 0, 0, 1, 1], [1, 3], [WORD, WORD], 0)
LONG = Example([CLS, MASK, SEP, *[WORD] * 29, SEP], [0] * 3 + [1] * 30, [1], [WORD], 0)
BAD_EXAMPLES = {
    "the masked position 5 is past the row's end": replace(SOUND, positions=[1, 5]),
    "the masked position 3 is listed twice": replace(SOUND, positions=[3, 3]),
    "token 1 is 1506, outside the model's vocabulary": replace(SOUND, ids=[2, 1506, 3, 4, 3]),
    "masked label 1 is -1, outside the model's": replace(SOUND, labels=[WORD, -1]),
    "type 2, and the model's type_vocab_size is 2": replace(SOUND, types=[0, 0, 0, 1, 2]),
    "its next-sentence label is 2": replace(SOUND, random_next=2),
    "it has 33 tokens, and the model has positions for 32": LONG,
}


@pytest.mark.sanitize
@pytest.mark.parametrize("cause", BAD_EXAMPLES)
@pytest.mark.parametrize(("write", "row"), [(fixed, 2), (variable, 2), (packed, 1)])
def test_a_bad_example_is_refused_with_its_file_and_row(model, tmp_path, write, row, cause):
    data = write(tmp_path / "data.h5", [*FEW[:2], BAD_EXAMPLES[cause], *FEW[2:]])
    message = refusal("inspect", data, model=model)
    assert f"{data}: row {row}: " in message
    assert cause in message


def cut_short(write):
    def written(path, examples):
        path.write_bytes(write(path, examples).read_bytes()[:-700])
        return path

    return written


def with_a_huge_list(path, examples):
    """The size of the heap's first object, which HDF5's library would copy."""
    data = bytearray(variable(path, examples).read_bytes())
    data[data.index(b"GCOL") + 27] = 64
    path.write_bytes(data)
    return path


def mixed(path, examples):
    path.mkdir()
    fixed(path / "a.h5", examples)
    return fixed(path / "b.h5", examples, next_sentence_labels=None).parent


def columns(**changes):
    return partial(lddl, columns=changes)


THREE = [SOUND] * 3
BAD_FILES = {
    "no data set named masked_lm_ids": partial(fixed, masked_lm_ids=None),
    "no data set named input_mask": partial(fixed, input_mask=None),
    "no data set named packed_masked_lm_len": partial(packed, packed_masked_lm_len=None),
    "/segment_ids has 2 rows, and /input_ids has 3": partial(fixed, segment_ids=[[0] * 5] * 2),
    "/segment_ids has 4 values": partial(fixed, segment_ids=[[0] * 4] * 3),
    "/input_ids has one dimension": partial(fixed, input_ids=[1, 2, 3]),
    "/input_ids has 3 dimensions": partial(fixed, input_ids=np.ones((3, 5, 1), "i4")),
    "/input_ids must be integers": partial(fixed, input_ids=np.ones((3, 5))),
    "row 0: /input_mask must be ones and then zeros": partial(
        fixed, input_mask=[[1, 0, 1, 1, 1]] * 3
    ),
    "row 0: it has no tokens": partial(fixed, input_mask=[[0] * 5] * 3),
    "row 1: /masked_lm_ids has 1 values": partial(
        variable, masked_lm_ids=ragged([[7, 7], [7], [7, 7]], "i2")
    ),
    "row 1: /input_ids has 5 values, where /packed_input_len calls for 6": partial(
        packed, packed_input_len=ragged([[5, 5], [6]], "i2")
    ),
    "row 0: example 1: the masked position 1 is before": partial(
        packed, masked_lm_positions=ragged([[1, 3, 1, 3], [1, 3]], "i2")
    ),
    "row 0 of /input_ids: the heap that holds it is damaged": with_a_huge_list,
    "truncated file": cut_short(fixed),
    "has next-sentence labels": mixed,
}
BAD_TABLES = {
    "no column named masked_lm_labels": columns(masked_lm_labels=None),
    "its column A must hold strings": columns(A=[[7]] * 3),
    "row 1: its B is null": columns(B=["w1", None, "w1"]),
    'row 2: its A has "W1", which is not a token': columns(A=["w1", "w1", "W1"]),
    "row 0: its num_tokens is 6": columns(num_tokens=[6] * 3),
    "row 0: the masked position 5 is past": columns(masked_lm_positions=[npy([1, 5])] * 3),
    "row 0: it has 1 masked positions, and 2": columns(masked_lm_positions=[npy([1])] * 3),
    "masked_lm_positions: it is not a .npy file": columns(masked_lm_positions=[b"\1\0\3\0"] * 3),
    "it should have 2 values": columns(masked_lm_positions=[npy([1, 3])[:-1]] * 3),
    "cut short or damaged": cut_short(lddl),
}


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "cause", [*BAD_FILES, *(pytest.param(cause, marks=needs_arrow) for cause in BAD_TABLES)]
)
def test_a_bad_file_is_refused_by_name(model, tmp_path, cause):
    name = "data.h5" if cause in BAD_FILES else "part.0.parquet_3"
    data = (BAD_FILES | BAD_TABLES)[cause](tmp_path / name, THREE)
    message = refusal("inspect", data, model=model)
    assert str(data) in message
    assert cause in message


def test_a_bad_row_that_opening_does_not_sample_is_found_by_verify_and_by_training(model, tmp_path):
    examples = [SOUND] * 5000
    examples[4 * 256] = replace(SOUND, positions=[1, 5])
    data = fixed(tmp_path / "data.h5", examples)
    assert report("inspect", data)["examples"] == 5000
    cause = f"{data}: row 1024: the masked position 5 is past the row's end"
    assert cause in refusal("inspect", data, verify=True)
    assert cause in refusal("train", model=model, data=data, out=tmp_path / "run", **FLAGS)


def test_flags_that_do_not_suit_the_data_are_refused(model, tmp_path):
    flags = {"model": model, "data": fixed(tmp_path / "data.h5", THREE)} | FLAGS
    run = Run(tmp_path / "run", **flags)
    assert "row 0: it has 5 tokens, more than --seq-len 4" in run.refusal(seq_len=4)
    assert "holds its own masks" in run.refusal(mask_rate=0.15)
    assert "holds its own masks" in refusal("eval", mask_rate=0.2, **flags)
    assert "not masked-lm" in refusal("plan", model="gpt2-124m", mask_rate=0.2)
    assert "train an encoder" in run.refusal(model="gpt2-124m")
    array = write_array(tmp_path / "tokens.npy")
    assert "--seq-len must be 5 or more" in run.refusal(data=array, seq_len=4)
    assert "give --tokenizer" in run.refusal(data=array, model=model / "config.json")
    small = write_vocabulary(tmp_path / "small", TOKENS[:10])
    assert "the tokenizer has only 10 ids" in refusal(
        "inspect", array, model=model, tokenizer=small
    )
    (tmp_path / "answers.jsonl").write_text('{"prompt": "w1", "completion": " w2"}\n')
    assert "for next-token training" in refusal("inspect", tmp_path / "answers.jsonl", model=model)


def test_without_arrow_hdf5_is_read_and_parquet_is_refused(model, tmp_path):
    program = shutil.copy(BUILD / "tessera", tmp_path)
    assert "3 examples" in execute([program, "inspect", packed(tmp_path / "a.h5", THREE)]).stdout
    words = [program, "inspect", lddl(tmp_path / "a.parquet", THREE), "--model", model]
    assert "this build reads no Parquet" in execute(words, status=2).stderr


@pytest.mark.parametrize(("size", "name"), [(512, "tokens"), (2048, "a.h5"), (65536, "a.hdf5")])
def test_tokens_in_hdf5_are_found_after_a_user_block(tmp_path, size, name):
    with h5py.File(tmp_path / name, "w", userblock_size=size) as file:
        file.create_dataset("tokens", data=np.array(STREAM, "u2"), chunks=(64,))
    found = report("inspect", tmp_path / name, seq_len=200, samples=1)
    assert (found["format"], found["samples"][0]["inputs"]) == ("HDF5", STREAM[:200])
