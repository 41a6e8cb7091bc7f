"""Prints a rank's peak memory on the CPU for full training, LoRA and QLoRA of one model.

Flags after `--` go to Tessera.
"""

import argparse
import json
import tempfile
from pathlib import Path

import work


def compare(args: argparse.Namespace, folder: Path) -> None:
    config, tokens = work.write_inputs(args.model, 2 * args.seq_len, folder)
    tessera = [str(args.tessera), "train"]
    shared = work.flags(
        model=config, data=tokens, seq_len=args.seq_len, global_batch=1, steps=2, device="cpu"
    )
    plan = work.run([str(args.tessera), "plan", *shared, "--json"])
    parameters = json.loads(plan.stdout)["parameters"]
    lora = work.flags(lora_rank=args.lora_rank)
    ways = {"full": [], "LoRA": lora, "QLoRA": [*lora, "--frozen-dtype", "nf4"]}
    print(f"{args.model}: {parameters / 1e6:.0f}M parameters, {args.seq_len} tokens a step")
    peaks = {}
    for name, flags in ways.items():
        out = work.flags(out=folder / name)
        peaks[name] = work.run([*tessera, *shared, *out, *flags, *args.flags]).peak_bytes
        print(
            f"  {name:<6}{peaks[name] >> 20:>7} MiB, {peaks[name] / parameters:5.2f} bytes a "
            f"parameter, {peaks[name] / peaks['full']:.3f} of full training",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="llama-200m", help="a shape's name, or a config.json")
    parser.add_argument("--seq-len", type=int, default=64)
    parser.add_argument("--lora-rank", type=int, default=16)
    parser.add_argument("--tessera", type=Path, default=work.TESSERA)
    parser.add_argument("flags", nargs="*", help="more of Tessera's, after --")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        compare(args, Path(folder))


if __name__ == "__main__":
    main()
