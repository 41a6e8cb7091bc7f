#!/usr/bin/env python3
"""Fails unless the tests have executed 95% of the lines of the CUDA and NCCL back ends.

Configure with -DTESSERA_COVERAGE=ON, build, run this with --reset, run the tests, then run this.
"""

import argparse
import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BACK_END = [
    *(path for kind in ("c", "cpp", "cu") for path in ROOT.glob(f"kernels/cuda/**/*.{kind}")),
    ROOT / "shard/collectives/collective_nccl.c",
]
REQUIRED = 0.95


def executed_lines(build: Path) -> dict[Path, dict[int, bool]]:
    """A line counts once, however many programs and template instances hold it."""
    words = [os.environ.get("GCOV", "gcov"), "--json-format", "--stdout"]
    files: dict[Path, dict[int, bool]] = defaultdict(lambda: defaultdict(bool))
    for notes in build.rglob("*.gcno"):
        output = subprocess.run([*words, str(notes)], capture_output=True, check=True).stdout
        for file in json.loads(output)["files"]:
            path = (build / file["file"]).resolve()
            if path in BACK_END or ROOT / "kernels/cuda" in path.parents:
                for line in file["lines"]:
                    files[path][line["line_number"]] |= line["count"] > 0
    return files


def report(files: dict[Path, dict[int, bool]]) -> float:
    for path, lines in sorted(files.items()):
        missed = [str(number) for number, executed in sorted(lines.items()) if not executed]
        count = f"{len(lines) - len(missed)}/{len(lines)}"
        print(f"{path.relative_to(ROOT)!s:<36}{count:>9}  {' '.join(missed)}".rstrip())
    every = [executed for lines in files.values() for executed in lines.values()]
    print(f"{sum(every)} of {len(every)} lines were executed: {sum(every) / len(every):.1%}")
    return sum(every) / len(every)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("--reset", action="store_true", help="forget what has been executed")
    args = parser.parse_args()
    if args.reset:
        for path in args.build.rglob("*.gcda"):
            path.unlink()
        return
    files = executed_lines(args.build.resolve())
    if absent := sorted(path.name for path in BACK_END if path not in files):
        sys.exit(
            f"there are no counters for {', '.join(absent)}; configure with "
            "-DTESSERA_COVERAGE=ON where cuDNN is found, and build the target 'tests'"
        )
    if report(files) < REQUIRED:
        sys.exit(f"at least {REQUIRED:.0%} must be")


if __name__ == "__main__":
    main()
