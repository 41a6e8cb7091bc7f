"""Compares a step in which the inner blocks keep a share of the tokens with one that keeps all.

The method is throughput.py's. Flags after `--` go to both sides.
"""

import argparse
import tempfile
from pathlib import Path

import work
from throughput import own_side, parse, shared_flags

NEVER_GROWING = 10**9  # steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="gpt2-124m", help="a shape's name, or a config.json")
    parser.add_argument("--kept", type=float, default=0.5, help="the share of the tokens")
    args = parse(parser)
    kept = int(args.kept * args.seq_len)
    dropping = work.flags(drop_tokens_from=kept, drop_tokens_steps=NEVER_GROWING)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shared = shared_flags(args, args.model, folder)
        whole = own_side(args, f"all {args.seq_len} tokens", shared, folder)
        shorter = own_side(args, f"{kept} tokens in the inner blocks", shared + dropping, folder)
        for side in [whole, shorter] * args.rounds:
            side.measure(args)
    print(
        f"{args.model}: a step takes {whole.median():.3f} s, and {shorter.median():.3f} s with "
        f"tokens dropped; ratio {whole.median() / shorter.median():.2f}"
    )


if __name__ == "__main__":
    main()
