#!/usr/bin/env python3
"""Prints docs/options.md, from the help that the option table gives."""

import os
import re
import subprocess
from pathlib import Path

BUILD = Path(os.environ.get("TESSERA_BUILD", Path(__file__).resolve().parents[1] / "build"))
INTRODUCTION = """\
# Options

`scripts/options-page.py` makes this page from `tessera COMMAND --help`.

A flag may be written `--seq-len 1024`, `--seq-len=1024` or `--seq_len 1024`. Numbers may be
`3e-4`; counts `512k`, `2M`, `10B` or `1T`, in powers of 1,000; sizes `80GiB`; and times `3h50m`.
`train` and `plan` read the same names from `--config run.yaml`; a flag that repeats is a list.
Of any other flag that is given twice the later counts, with a warning, but `--field` is
refused, and `--reset` and `--statistics` add up.

Paths are local, and may begin with `~`. Checkpoints, models and exports may also be in
[a bucket](buckets.md). Any other URL or a `$VARIABLE` is refused, and so is an output
whose name ends as that of a format which Tessera does not write, such as `.gguf`."""


def help_of(*words: str) -> str:
    return subprocess.check_output([BUILD / "tessera", *words, "--help"], text=True)


def main() -> None:
    groups: dict[str, dict[tuple[str, str], list[str]]] = {}
    for command in re.findall(r"^  ([a-z]+) ", help_of(), re.MULTILINE):
        text = re.sub(r"\n {8,}", "  ", help_of(command))
        for group, lines in re.findall(r"^(\w+):\n((?:  --.*\n)+)", text, re.MULTILINE):
            for flag, meaning in re.findall(r"^  (--\S+ \S*) +(.*)", lines, re.MULTILINE):
                key = (flag.strip(), " ".join(meaning.split()))
                groups.setdefault(group, {}).setdefault(key, []).append(command)
    print(INTRODUCTION)
    for group, options in groups.items():
        print(f"\n## {group}\n\n| Flag | Meaning | Commands |\n|---|---|---|")
        for (flag, meaning), commands in options.items():
            cells = [f"`{flag}`", meaning, ", ".join(commands)]
            print("|", " | ".join(cell.replace("|", "\\|") for cell in cells), "|")


if __name__ == "__main__":
    main()
