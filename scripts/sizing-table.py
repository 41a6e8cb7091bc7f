#!/usr/bin/env python3
"""Prints the sizing table of docs/memory.md, from `tessera plan`."""

import json
import os
import subprocess
from pathlib import Path

BUILD = Path(os.environ.get("TESSERA_BUILD", Path(__file__).resolve().parents[1] / "build"))
SIZES = {
    "llama3-1b": (1, 8, 64, 1024),
    "llama3-8b": (1, 2, 8, 64, 1024),
    "llama3-70b": (1, 8, 16, 32, 64, 256, 1024),
}
SMALL_STATE = "--optimizer-state bf16 --grad-dtype bf16"
EXTRAS = ("", SMALL_STATE, f"{SMALL_STATE} --offload all")


def row(model: str, ranks: int) -> list[object]:
    flags = f"--model {model} --ranks {ranks} --seq-len 8192 --global-batch 512"
    for extra in EXTRAS:
        words = f"plan --json --device-memory 78.6GiB {flags} {extra}".split()
        output = subprocess.run([BUILD / "tessera", *words], capture_output=True, check=False)
        if mesh := json.loads(output.stdout)["recommended"]:
            return [
                " x ".join(str(mesh[axis]) for axis in ("replicate", "shard", "tensor")),
                mesh["micro_batch"],
                mesh["recompute"],
                f"{mesh['device_bytes'] / 2**30:.1f}",
                extra and f"`{extra}`",
            ]
    return ["does not fit", "", "", "", ""]


def main() -> None:
    print("| Model | GPUs | Replicate x shard x tensor | Micro-batch | Recompute | GiB | Needs |")
    print("|---" * 7 + "|")
    for model, sizes in SIZES.items():
        for ranks in sizes:
            print("|", " | ".join(map(str, [model, ranks, *row(model, ranks)])), "|")


if __name__ == "__main__":
    main()
