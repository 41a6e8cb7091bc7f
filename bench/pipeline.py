"""Compares Tessera's pipeline with torch.distributed.pipelining, with a stage on each rank.

Each side runs 1F1B and, with --chunks above 1, the interleaved schedule too, and its best counts.
The method is throughput.py's. Flags after `--` go to Tessera.
"""

import argparse
import tempfile
from pathlib import Path

import work
from throughput import Side, compare, own_side, parse, peers, shared_flags


def sides(args: argparse.Namespace, folder: Path) -> tuple[list[Side], list[Side]]:
    shared = shared_flags(args, args.model, folder)
    own, candidates = [], []
    for chunks in args.chunks:
        schedule = "1F1B" if chunks == 1 else f"{chunks} chunks"
        mesh = work.flags(pipeline_parallel=args.ranks, pipeline_chunks=chunks)
        own.append(own_side(args, f"Tessera bf16, {schedule},", shared + mesh, folder))
        command = work.python_ranks("pipeline_peer.py", args.ranks) + shared
        command += work.flags(chunks=chunks)
        candidates += peers(args, f"PyTorch, {schedule},", command, has_experts=False)
    return own, candidates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="llama-40m", help="an untied Llama's shape or config")
    parser.add_argument("--chunks", type=int, nargs="+", default=[1, 2], help="stages a rank")
    args = parse(parser, ranks=2, seq_len=512, global_batch=8, micro_batch=1, steps=3)
    if args.ranks < 2 or args.lora_rank or args.global_batch % args.micro_batch:
        parser.error("it takes two --ranks or more, whole micro-batches, and no --lora-rank")
    with tempfile.TemporaryDirectory() as folder:
        compare(args, *sides(args, Path(folder)))


if __name__ == "__main__":
    main()
