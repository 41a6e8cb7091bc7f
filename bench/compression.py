"""Gives a model's held-out loss after the same training with and without a compression.

The run without it is scored as it is, and again when compressed afterwards. Flags after `--` say
what the compression is.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import work


def train(args: argparse.Namespace, folder: Path, flags: list[str]) -> float:
    """Gives the median seconds of a step."""
    run = work.flags(model=args.model, out=folder, steps=args.steps, lr=args.lr)
    run += work.flags(global_batch=args.global_batch, eval_every=0, eval_batches=1)
    work.run([str(args.tessera), "train", *data_flags(args), *run, *flags])
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return float(statistics.median(json.loads(line)["step_seconds"] for line in lines))


def data_flags(args: argparse.Namespace) -> list[str]:
    return work.flags(data=args.data, split=args.split, seq_len=args.seq_len)


def score(args: argparse.Namespace, title: str, model: object, flags: list[str]) -> None:
    words = [str(args.tessera), "eval", "--json", *data_flags(args), *work.flags(model=model)]
    result = json.loads(work.run(words + flags).stdout)
    print(f"{title:<40}{result['loss']:.4f} over {result['tokens']} tokens", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--split", default="95,5")
    parser.add_argument("--seq-len", type=int, default=256)
    parser.add_argument("--global-batch", type=int, default=4)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--lr", default="auto")
    parser.add_argument("--tessera", type=Path, default=work.TESSERA)
    parser.add_argument("flags", nargs="*", default=["--quantize-weights", "4"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        plain, aware = Path(folder) / "plain", Path(folder) / "aware"
        score(args, "as it came", args.model, [])
        score(args, "as it came, then compressed", args.model, args.flags)
        plain_seconds = train(args, plain, [])
        score(args, "trained", plain, [])
        score(args, "trained, then compressed", plain, args.flags)
        aware_seconds = train(args, aware, args.flags)
        score(args, "trained with the compression", aware, [])
    print(f"a step takes {plain_seconds:.2f} s without it, and {aware_seconds:.2f} s with it")


if __name__ == "__main__":
    main()
