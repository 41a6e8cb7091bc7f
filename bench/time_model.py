"""Sets the time model's estimates beside measured steps on this machine's CPU.

Each round runs `plan`, which measures the machine's rates anew, and then `train`. A case's figures
are the medians of its rounds, each run's first step aside. It fails if an estimate is out by more
than a fifth. It wants two cores, and a machine that is otherwise idle.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

import work

TOLERANCE = 0.2
SMALL = "--seq-len 256 --global-batch 8 --micro-batch 2"
LARGE = "--seq-len 512 --global-batch 2 --micro-batch 1"
LONG = "--seq-len 4096 --global-batch 1 --micro-batch 1"

# A shape, the size of a step, the ranks, and what else there is to say.
CASES = [
    ("llama-7m", SMALL, 1, ""),
    ("llama-7m", SMALL, 1, "--precision fp32"),
    ("llama-7m", SMALL, 1, "--recompute full"),
    ("llama-7m", SMALL, 1, "--lora-rank 16"),
    ("llama-7m", SMALL, 2, "--shard 2"),
    ("llama-7m", SMALL, 2, "--shard 1"),
    ("llama-7m", SMALL, 2, "--tensor-parallel 2"),
    ("llama-7m", SMALL, 2, "--pipeline-parallel 2"),
    ("llama-7m", SMALL, 2, "--pipeline-parallel 2 --pipeline-chunks 2"),
    ("llama-7m", LONG, 1, ""),
    ("llama-7m", LONG, 2, "--context-parallel 2"),
    ("llama-40m", LARGE, 1, ""),
    ("llama-40m", LARGE, 2, "--shard 2 --offload all"),
    ("llama-40m", LARGE, 2, "--pipeline-parallel 2"),
    ("odd-sizes", LARGE, 1, ""),
    ("experts", LARGE, 1, ""),
    ("experts", LARGE, 2, "--expert-parallel 2"),
    ("delta-rule", LARGE, 1, ""),
]


def compare(args: argparse.Namespace, model: str, flags: list[str]) -> tuple[float, float]:
    """A step's estimated and measured seconds."""
    estimates: list[float] = []
    steps: list[float] = []
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            config, tokens = work.write_inputs(model, 1 << 16, folder)
            shared = [*work.flags(model=config, device="cpu", save_mode="off"), *flags]
            plan = work.run([str(args.tessera), "plan", "--json", *shared])
            estimates.append(json.loads(plan.stdout)["step_seconds"])
            own = work.flags(data=tokens, out=folder / "run", steps=args.steps)
            work.run([str(args.tessera), "train", *shared, *own])
            lines = (folder / "run" / "metrics.jsonl").read_text().splitlines()
            steps += [json.loads(line)["step_seconds"] for line in lines[1:]]
    return statistics.median(estimates), statistics.median(steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--only", default="", help="the cases whose row has this text")
    parser.add_argument("--tessera", type=Path, default=work.TESSERA)
    args = parser.parse_args()

    print("| Model | Sequences | Ranks | Flags | Estimated, s | Measured, s | Error |")
    print("|---|---|---|---|---|---|---|")
    worst = 0.0
    for model, size, ranks, more in CASES:
        _, length, _, batch, _, _ = size.split()
        row = f"| `{model}` | {batch} of {length} | {ranks} | {more and f'`{more}` '}|"
        if args.only not in row:
            continue
        estimated, measured = compare(args, model, f"{size} --nproc {ranks} {more}".split())
        error = estimated / measured - 1
        worst = max(worst, abs(error))
        print(f"{row} {estimated:.2f} | {measured:.2f} | {error:+.0%} |", flush=True)
    print(f"\nThe largest error is {worst:.0%}.")
    sys.exit(worst > TOLERANCE)


if __name__ == "__main__":
    main()
