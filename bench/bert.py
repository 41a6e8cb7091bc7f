"""Compares Tessera with transformers' BertForPreTraining on examples of mixed length.

Both sides read the same HDF5 file in NVIDIA's fixed layout, and use AdamW. A quarter of the
examples fill --seq-len and the mean is half of it, about as in MLPerf's data. The peer pads a
micro-batch only to its longest example. The method is throughput.py's. Flags after `--` go to
Tessera.
"""

import argparse
import json
import tempfile
from pathlib import Path

import h5py
import numpy as np
import work
from throughput import Side, compare, own_side, parse, peers, shared_flags

MASK_RATE, MASK_ID = 0.15, 103


def step_lengths(args: argparse.Namespace, generator: np.random.Generator) -> list[int]:
    full = args.global_batch // 4
    rest = np.linspace(args.seq_len / 16, args.seq_len * 29 / 48, args.global_batch - full)
    return [int(length) for length in generator.permutation([*rest, *[args.seq_len] * full])]


def write_examples(args: argparse.Namespace, vocabulary: int, path: Path) -> None:
    """Every step has the same lengths, so that steps can be compared."""
    generator = np.random.default_rng(0)
    lengths = np.array(step_lengths(args, generator) * args.steps)[:, None]
    places = np.arange(args.seq_len)
    filled = places < lengths
    ids = generator.integers(MASK_ID + 1, vocabulary, filled.shape, np.int32) * filled
    positions = np.zeros((len(lengths), round(MASK_RATE * args.seq_len)), np.int32)
    labels = np.zeros_like(positions)
    for row, (length,) in enumerate(lengths):
        count = max(round(MASK_RATE * length), 1)
        chosen = np.sort(generator.choice(np.arange(1, length), count, replace=False))
        positions[row, :count], labels[row, :count] = chosen, ids[row, chosen]
        ids[row, chosen] = MASK_ID
    with h5py.File(path, "w") as file:
        file["input_ids"], file["input_mask"] = ids, filled.astype(np.int8)
        file["segment_ids"] = (filled & (places >= lengths // 2)).astype(np.int8)
        file["masked_lm_positions"], file["masked_lm_ids"] = positions, labels
        file["next_sentence_labels"] = generator.integers(2, size=len(lengths), dtype=np.int8)
    print(f"{len(lengths)} examples, which average {lengths.mean():.0f} tokens")


def sides(args: argparse.Namespace, folder: Path) -> tuple[list[Side], list[Side]]:
    examples = folder / "examples.hdf5"
    shared = shared_flags(args, args.model, folder, examples)
    config = json.loads((folder / "config.json").read_text())
    config |= dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob"], args.dropout)
    (folder / "config.json").write_text(json.dumps(config))
    write_examples(args, config["vocab_size"], examples)
    command = work.python_ranks("bert_peer.py", args.ranks) + shared
    own = own_side(args, "Tessera bf16", shared, folder)
    return [own], peers(args, "transformers", command, has_experts=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="bert-base", help="a shape's name, or a config.json")
    parser.add_argument("--dropout", type=float, default=0.1)
    sizes = {"seq_len": 512, "global_batch": 8, "micro_batch": 8, "steps": 3, "rounds": 2}
    args = parse(parser, unit="examples", peer_mode=["eager"], **sizes)
    if args.seq_len < 64:
        parser.error("it takes a --seq-len of 64 or more")
    with tempfile.TemporaryDirectory() as folder:
        compare(args, *sides(args, Path(folder)))


if __name__ == "__main__":
    main()
