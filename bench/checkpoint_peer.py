"""Saves and loads a model and AdamW's state with torch.distributed.checkpoint; prints the times."""

import argparse
import json
import os
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import peer
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import async_save, save


def measure(args: argparse.Namespace) -> dict[str, list[float]]:
    model = peer.wrap(peer.fresh_model(args.model, peer.join("cpu")))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    ids = torch.arange(16)[None]
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    seconds: dict[str, list[float]] = defaultdict(list)

    def state() -> dict[str, Any]:
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    @contextmanager
    def timed(name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        seconds[name].append(time.perf_counter() - start)

    for number in range(args.rounds):
        folder = args.out / str(number)
        with timed("plain"):
            save(state(), checkpoint_id=folder / "plain")
        with timed("stall"):
            pending: Any = async_save(state(), checkpoint_id=folder / "async")
        pending.result()
        with timed("load"):
            loaded = state()
            load(loaded, checkpoint_id=folder / "plain")
            set_state_dict(
                model,
                optimizer,
                model_state_dict=loaded["model"],
                optim_state_dict=loaded["optimizer"],
            )
        if dist.is_initialized():
            dist.barrier()
        if os.environ.get("RANK", "0") == "0":
            shutil.rmtree(folder)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--out", type=Path, required=True)
    for name in ("rounds", "threads"):
        parser.add_argument(f"--{name}", type=int, required=True)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    seconds = measure(args)
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(seconds))
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
