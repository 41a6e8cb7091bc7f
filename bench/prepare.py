"""Times prepare beside the tokenizers library's batch encoding, on the same cores.

The corpus is the given texts, cut into documents and repeated up to the size. prepare is timed as a
whole: it starts, reads JSON Lines, and writes and syncs shards. The library is timed on encoding
alone, with the documents in memory, by its fastest call. A figure is the best of the rounds.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import h5py
import work
from tokenizers import Tokenizer

DOCUMENT_CHARACTERS = 4000
BATCH_DOCUMENTS = 1000
MEGABYTE = 1_000_000


@dataclass(order=True)
class Timing:
    seconds: float
    cpu_seconds: float
    tokens: int
    peak_bytes: int = 0


def documents_of(paths: list[Path], size: int) -> list[str]:
    text = "".join(path.read_text(errors="replace") for path in paths)
    parts = [text[i : i + DOCUMENT_CHARACTERS] for i in range(0, len(text), DOCUMENT_CHARACTERS)]
    return list(itertools.islice(itertools.cycle(parts), size // DOCUMENT_CHARACTERS))


def time_library(tokenizer: Tokenizer, documents: list[str]) -> Timing:
    begun, cpu, tokens = time.perf_counter(), time.process_time(), 0
    for i in range(0, len(documents), BATCH_DOCUMENTS):
        tokens += sum(map(len, tokenizer.encode_batch_fast(documents[i : i + BATCH_DOCUMENTS])))
    return Timing(time.perf_counter() - begun, time.process_time() - cpu, tokens)


def peak_of(process: int) -> int:
    """From /proc, because the rusage of a child counts this interpreter's memory too."""
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))


def time_prepare(args: argparse.Namespace, corpus: Path) -> Timing:
    with tempfile.TemporaryDirectory() as folder:
        words = [str(args.tessera), "prepare", str(corpus)]
        words += work.flags(out=Path(folder, "out"), tokenizer=args.tokenizer, eos="none")
        begun, cpu, peak = time.perf_counter(), sum(os.times()[2:4]), 0
        with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
            while process.poll() is None:
                peak = max(peak, peak_of(process.pid))
                time.sleep(0.01)
            if process.returncode:
                sys.exit(process.communicate()[1])
        seconds, cpu = time.perf_counter() - begun, sum(os.times()[2:4]) - cpu
        tokens = sum(len(h5py.File(path)["tokens"]) for path in Path(folder).glob("out/*.h5"))
    return Timing(seconds, cpu, tokens, peak)


def show(name: str, timing: Timing, peer: Timing) -> None:
    rate = timing.tokens / timing.seconds
    peak = f"{timing.peak_bytes / 2**20:.0f}" if timing.peak_bytes else ""
    print(
        f"{name:<28}{timing.seconds:>9.2f}{timing.cpu_seconds:>9.2f}{rate / 1e6:>12.2f}"
        f"{rate * peer.seconds / peer.tokens:>8.1f}{peak:>10}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--tokenizer", required=True, help="a tokenizer.json")
    parser.add_argument("--megabytes", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--tessera", type=Path, default=work.TESSERA)
    args = parser.parse_args()

    documents = documents_of(args.texts, args.megabytes * MEGABYTE)
    tokenizer = Tokenizer.from_file(args.tokenizer)
    peer = min(time_library(tokenizer, documents) for _ in range(args.rounds))
    cores = f"{work.threads_per_rank(1)} cores"
    print(f"{cores:<28}{'seconds':>9}{'CPU s':>9}{'M tokens/s':>12}{'ratio':>8}{'peak MiB':>10}")
    show(f"tokenizers, {args.megabytes} MB", peer, peer)
    forms = {
        "JSON Lines": "".join(json.dumps({"text": text}) + "\n" for text in documents),
        "one text": "".join(documents),
    }
    for (form, content), times in itertools.product(forms.items(), (1, 10)):
        with tempfile.NamedTemporaryFile("w") as corpus:
            corpus.writelines([content] * times)
            corpus.flush()
            ours = min(time_prepare(args, Path(corpus.name)) for _ in range(args.rounds))
        if form == "JSON Lines" and ours.tokens != peer.tokens * times:
            sys.exit(f"prepare gave {ours.tokens} tokens, and the library {peer.tokens * times}")
        show(f"{form}, {args.megabytes * times} MB", ours, peer)


if __name__ == "__main__":
    main()
