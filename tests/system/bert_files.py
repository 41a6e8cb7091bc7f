"""Examples for masked language modelling, and the files that BERT's trainers store them in.

Each writer takes a path and examples, and returns what --data is given.
"""

import io
from dataclasses import dataclass

import h5py
import numpy as np


@dataclass
class Example:
    """`[CLS] A [SEP] B [SEP]` after masking. `labels` were at `positions` before it."""

    ids: list
    types: list
    positions: list
    labels: list
    random_next: int | None

    def original(self):
        ids = np.array(self.ids)
        ids[self.positions] = self.labels
        return ids.tolist()


def random_examples(count, vocabulary, longest, shortest=5, seed=0, specials=(2, 3, 4)):
    """`specials` are [CLS], [SEP] and [MASK], and the other tokens lie above them. The share that
    is masked varies widely, so that a mean of means shows."""
    rng = np.random.default_rng(seed)
    first, separator, mask = specials
    examples = []
    for _ in range(count):
        length = int(rng.integers(shortest, longest + 1))
        middle = int(rng.integers(2, length - 2))
        ids = rng.integers(max(specials) + 1, vocabulary, length)
        ids[[0, middle, -1]] = first, separator, separator
        words = np.setdiff1d(np.arange(1, length - 1), [middle])
        positions = np.sort(rng.choice(words, rng.integers(1, 2 + len(words) // 3), replace=False))
        labels = ids[positions].tolist()
        ids[positions[rng.random(len(positions)) < 0.8]] = mask
        types = [0] * (middle + 1) + [1] * (length - middle - 1)
        examples.append(
            Example(ids.tolist(), types, positions.tolist(), labels, int(rng.integers(2)))
        )
    return examples


def tensors(examples):
    """The keywords of transformers' BertForPreTraining."""
    import torch

    labels = [[-100] * len(example.ids) for example in examples]
    for row, example in zip(labels, examples, strict=True):
        for position, label in zip(example.positions, example.labels, strict=True):
            row[position] = label
    arrays = {
        "input_ids": padded([e.ids for e in examples], "i8"),
        "token_type_ids": padded([e.types for e in examples], "i8"),
        "attention_mask": padded([[1] * len(e.ids) for e in examples], "i8"),
        "labels": padded(labels, "i8", filler=-100),
    }
    if examples[0].random_next is not None:
        arrays["next_sentence_label"] = np.array([e.random_next for e in examples])
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def padded(rows, dtype, width=None, filler=0):
    array = np.full((len(rows), width or max(map(len, rows))), filler, dtype)
    for line, row in zip(array, rows, strict=True):
        line[: len(row)] = row
    return array


def ragged(rows, dtype):
    array = np.empty(len(rows), h5py.vlen_dtype(np.dtype(dtype)))
    for i, row in enumerate(rows):
        array[i] = np.array(row, dtype)
    return array


def write_hdf5(path, arrays, compression=None, userblock_size=None, **changes):
    """`changes` replace data sets, or with None leave them out."""
    with h5py.File(path, "w", userblock_size=userblock_size) as file:
        for name, array in (arrays | changes).items():
            if array is not None:
                file.create_dataset(name, data=array, compression=compression)
    return path


def next_sentence_labels(examples):
    labels = [example.random_next for example in examples]
    return None if None in labels else np.array(labels, "i1")


def fixed(path, examples, width=None, **options):
    arrays = {
        "input_ids": padded([e.ids for e in examples], "i4", width),
        "input_mask": padded([[1] * len(e.ids) for e in examples], "i1", width),
        "segment_ids": padded([e.types for e in examples], "i1", width),
        "masked_lm_positions": padded([e.positions for e in examples], "i4"),
        "masked_lm_ids": padded([e.labels for e in examples], "i4"),
        "next_sentence_labels": next_sentence_labels(examples),
    }
    return write_hdf5(path, arrays, **options)


def variable(path, examples, **options):
    arrays = {
        "input_ids": ragged([e.ids for e in examples], "i2"),
        "segment_ids": ragged([e.types for e in examples], "i1"),
        "masked_lm_positions": ragged([e.positions for e in examples], "i2"),
        "masked_lm_ids": ragged([e.labels for e in examples], "i2"),
        "next_sentence_labels": next_sentence_labels(examples),
    }
    return write_hdf5(path, arrays, **options)


def packed(path, examples, **options):
    """Rows of two, three and one example in turn, in their order."""
    rows, rest = [], list(examples)
    while rest:
        size = (len(rows) + 1) % 3 + 1
        rows, rest = [*rows, rest[:size]], rest[size:]

    def joined(dtype, values_of):
        return ragged([[v for e in row for v in values_of(e)] for row in rows], dtype)

    def positions(row):
        starts = np.cumsum([0] + [len(e.ids) for e in row])
        return [start + p for start, e in zip(starts[:-1], row, strict=True) for p in e.positions]

    arrays = {
        "input_ids": joined("i2", lambda e: e.ids),
        "segment_ids": joined("i1", lambda e: e.types),
        "masked_lm_positions": ragged([positions(row) for row in rows], "i2"),
        "masked_lm_ids": joined("i2", lambda e: e.labels),
        "packed_input_len": joined("i2", lambda e: [len(e.ids)]),
        "packed_masked_lm_len": joined("i2", lambda e: [len(e.positions)]),
        "next_sentence_labels": joined("i1", lambda e: [e.random_next]),
    }
    return write_hdf5(path, arrays, **options)


def npy(values, dtype="u2"):
    file = io.BytesIO()
    np.save(file, np.array(values, dtype))
    return file.getvalue()


def lddl(path, examples, tokens, masked=True, columns=None, **options):
    """`tokens` are the strings by id. `columns` replace columns, or with None leave them out, and
    `options` are pyarrow's."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def spelt(ids):
        return " ".join(tokens[i] for i in ids)

    rows = [(e.ids if masked else e.original(), e.types.index(1)) for e in examples]
    table = {
        "A": [spelt(ids[1 : b - 1]) for ids, b in rows],
        "B": [spelt(ids[b:-1]) for ids, b in rows],
        "is_random_next": [bool(e.random_next) for e in examples],
        "num_tokens": pa.array([len(e.ids) for e in examples], pa.uint16()),
    }
    if masked:
        table["masked_lm_positions"] = [npy(e.positions) for e in examples]
        table["masked_lm_labels"] = [spelt(e.labels) for e in examples]
    table = {
        name: column for name, column in (table | (columns or {})).items() if column is not None
    }
    pq.write_table(pa.table(table), path, **options)
    return path
