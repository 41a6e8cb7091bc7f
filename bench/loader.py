"""How fast one loader thread delivers shuffled tokens from the page cache, under 1,024 open files.

Build it first: cmake --build build --target loader_speed
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import h5py
import numpy as np
import work
from numpy.typing import NDArray

Tokens = NDArray[np.uint16]
DOCUMENT_TOKENS = 400  # on average


def write_shard(path: Path, tokens: Tokens, masked: bool = False) -> None:
    """Laid out as `prepare` does."""
    ends = np.random.default_rng(0).integers(len(tokens), size=len(tokens) // DOCUMENT_TOKENS)
    chunks = (min(len(tokens), 65536),)
    with h5py.File(path, "w") as shard:
        shard.create_dataset("tokens", data=tokens, chunks=chunks)
        shard["document_offsets"] = np.unique([0, *ends, len(tokens)]).astype(np.uint64)
        if masked:
            shard.create_dataset("loss_mask", data=(tokens % 2).astype(np.uint8), chunks=chunks)


def write_many(folder: Path, tokens: Tokens) -> None:
    for number, part in enumerate(np.array_split(tokens, 10_000)):
        write_shard(folder / f"{number:05}.h5", part)


WRITERS: dict[str, Callable[[Path, Tokens], None]] = {
    "a shard": lambda folder, tokens: write_shard(folder / "a.h5", tokens),
    "a shard a tenth as large": lambda folder, tokens: write_shard(folder / "a.h5", tokens[::10]),
    "a flat file": lambda folder, tokens: np.save(folder / "a.npy", tokens),
    "packed examples": lambda folder, tokens: write_shard(folder / "a.h5", tokens, masked=True),
    "10,000 shards": write_many,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=100_000_000)
    parser.add_argument("--program", type=Path, default=work.TESSERA.with_name("loader_speed"))
    args = parser.parse_args()
    tokens = np.random.default_rng(0).integers(50257, size=args.tokens, dtype=np.uint16)
    for name, write in WRITERS.items():
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder), tokens)
            output = work.run(["prlimit", "--nofile=1024", str(args.program), folder]).stdout
        seconds, rate = map(float, output.split())
        print(f"{name:<26}opens in {seconds:6.3f} s {rate / 1e6:7.1f}M tokens/s", flush=True)


if __name__ == "__main__":
    main()
