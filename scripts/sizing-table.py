#!/usr/bin/env python3
"""Prints the table of plans in docs/performance.md, from `tessera plan --search`.

usage: scripts/sizing-table.py [MODEL...]
"""

import json
import os
import subprocess
import sys
from pathlib import Path

BUILD = Path(os.environ.get("TESSERA_BUILD", Path(__file__).resolve().parents[1] / "build"))
SHORT, LONG = 8192, 131072
# The GPUs and the length of each row.
ROWS = {
    "llama3.1-8b": [(8, SHORT), (64, SHORT), (512, SHORT), (4096, SHORT), (8, LONG), (512, LONG)],
    "llama3.1-70b": [(8, SHORT), (64, SHORT), (512, SHORT), (4096, SHORT), (8, LONG), (512, LONG)],
    "llama3.1-405b": [(8, SHORT), (64, SHORT), (512, SHORT), (4096, SHORT), (4096, LONG)],
}
TITLES = ["Model", "GPUs", "Length", "Mesh", "Micro-batch", "Recompute", "Offload", "GiB"]
TITLES += ["Step, s", "Tokens/s a GPU", "MFU"]


def mesh_text(plan: dict[str, int]) -> str:
    axes = ("pipeline", "replicate", "shard", "context", "tensor")
    parts = [f"{plan[axis]} {axis}" for axis in axes if plan[axis] > 1]
    if plan["chunks"] > 1:
        parts[0] += f" of {plan['chunks']} chunks"
    return " x ".join(parts)


def row(model: str, ranks: int, length: int) -> list[object]:
    tokens = 2**24 if ranks == 4096 else 2**22
    sizes = f"--ranks {ranks} --seq-len {length} --global-batch {tokens // length}"
    words = f"plan --json --search --gpu h100 --model {model} {sizes}".split()
    output = subprocess.run([BUILD / "tessera", *words], capture_output=True, check=False)
    plan = json.loads(output.stdout)
    if not plan["fits"]:
        return ["does not fit", *[""] * 7]
    return [
        mesh_text(plan),
        plan["micro_batch"],
        plan["recompute"],
        plan["offload"],
        f"{plan['device_bytes'] / 2**30:.0f}",
        f"{plan['step_seconds']:,.1f}",
        f"{plan['tokens_per_second'] / ranks:,.0f}",
        f"{plan['mfu']:.0%}",
    ]


def main() -> None:
    print("|", " | ".join(TITLES), "|")
    print("|---" * len(TITLES) + "|")
    for model in sys.argv[1:] or ROWS:
        for ranks, length in ROWS[model]:
            cells = [model, f"{ranks:,}", f"{length:,}", *row(model, ranks, length)]
            print("|", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    main()
