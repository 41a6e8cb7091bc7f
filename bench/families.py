"""Compares a mixture of experts and a Qwen3.5 model with transformers, and the first with a dense
model of the same active parameters, all in one run. The method is throughput.py's."""

import argparse
import tempfile
from pathlib import Path

from throughput import Side, parse, sides

EXPERTS, DENSE, DELTA_RULE = "experts", "dense-twin", "delta-rule"


def compare(args: argparse.Namespace, folder: Path) -> None:
    step_tokens = args.global_batch * args.seq_len
    ours: dict[str, Side] = {}
    peers: dict[str, list[Side]] = {}
    for model in (EXPERTS, DENSE, DELTA_RULE):
        (folder / model).mkdir()
        ours[model], candidates = sides(args, model, folder / model)
        peers[model] = [] if model == DENSE else candidates

    for _ in range(args.rounds):
        for model, side in ours.items():
            print(f"{model} on {args.ranks} {args.device} rank(s), {step_tokens} tokens a step")
            for one in [side, *peers[model]]:
                one.measure(args)
            peers[model] = sorted(peers[model], key=Side.median)[:1]

    for model, side in ours.items():
        print(f"{model}: Tessera {step_tokens / side.median():.0f} tokens/s")
        for peer in peers[model]:
            speed, ratio = step_tokens / peer.median(), peer.median() / side.median()
            print(f"{model}: {peer.name} {speed:.0f} tokens/s; ratio {ratio:.2f}")
    print(f"{EXPERTS}: {ours[DENSE].median() / ours[EXPERTS].median():.2f} of {DENSE}'s speed")


def main() -> None:
    args = parse(argparse.ArgumentParser(description=__doc__))
    with tempfile.TemporaryDirectory() as folder:
        compare(args, Path(folder))


if __name__ == "__main__":
    main()
