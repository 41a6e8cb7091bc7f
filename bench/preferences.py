"""Compares Tessera with TRL's DPOTrainer on pairs of mixed length.

Both sides read the same file of strings, in which a word is a token, and run the reference in every
step. A prompt and an answer each have from an eighth to a half of --seq-len. The method is
throughput.py's. Flags after `--` go to Tessera.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import work
from throughput import Side, compare, own_side, parse, peers, shared_flags
from tokenizers import Tokenizer, models, pre_tokenizers

FIELDS = ("prompt", "chosen", "rejected")


def write_tokenizer(vocabulary: int, path: Path) -> None:
    words = ["<eos>", *(f"w{number}" for number in range(1, vocabulary))]
    ids = {word: number for number, word in enumerate(words)}
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token="<eos>"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.add_special_tokens(["<eos>"])
    tokenizer.save(str(path))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<eos>"}
    path.with_name("tokenizer_config.json").write_text(json.dumps(settings))


def write_pairs(args: argparse.Namespace, vocabulary: int, path: Path) -> None:
    """Every step has the same lengths, so that steps can be compared."""
    generator = np.random.default_rng(0)
    spread = np.linspace(args.seq_len // 8, args.seq_len // 2 - 1, args.global_batch).astype(int)
    lengths = np.stack([generator.permutation(spread) for _ in FIELDS], axis=1)

    def text(length: int) -> str:
        return "".join(f" w{number}" for number in generator.integers(1, vocabulary, length))

    pairs = [dict(zip(FIELDS, map(text, row), strict=True)) for row in [*lengths] * args.steps]
    path.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    print(f"{len(pairs)} pairs, whose prompts and answers average {lengths.mean():.0f} tokens")


def sides(args: argparse.Namespace, folder: Path) -> tuple[list[Side], list[Side]]:
    pairs, tokenizer = folder / "pairs.jsonl", folder / "tokenizer.json"
    shared = shared_flags(args, args.model, folder, pairs)
    vocabulary = json.loads((folder / "config.json").read_text())["vocab_size"]
    write_tokenizer(vocabulary, tokenizer)
    write_pairs(args, vocabulary, pairs)
    own = own_side(args, "Tessera bf16", shared + work.flags(tokenizer=tokenizer), folder)
    command = work.python_ranks("preferences_peer.py", args.ranks) + shared
    return [own], peers(args, "TRL", command, has_experts=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="qwen-100m", help="a shape's name, or a config.json")
    args = parse(parser, unit="pairs", seq_len=512, steps=3, rounds=2, peer_mode=["eager"])
    if args.global_batch % (args.micro_batch * args.ranks) or args.seq_len < 8:
        parser.error("it takes whole micro-batches and a --seq-len of 8 or more")
    with tempfile.TemporaryDirectory() as folder:
        compare(args, *sides(args, Path(folder)))


if __name__ == "__main__":
    main()
