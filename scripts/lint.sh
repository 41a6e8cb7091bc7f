#!/usr/bin/env bash
# Formatting, linters and type checks. clang-tidy takes its flags from a configured build.
#
# usage: scripts/lint.sh [--thorough]
#   --thorough   Let clang's analyser follow each function for as long as it does by default.
set -euo pipefail
cd "$(dirname "$0")/.."
build=${TESSERA_BUILD:-build}
PATH=$PWD/.deps/python/bin:$PATH

# The analyser takes a function's unvisited branches first, and spends the rest of its budget on
# further combinations of them. At the default of 225,000 nodes that is most of the linters' time.
case ${1-} in
"") nodes=25000 ;;
--thorough) nodes=225000 ;;
*) echo "usage: $0 [--thorough]" >&2 && exit 2 ;;
esac

git ls-files -z '*.[ch]' '*.cpp' '*.cu' '*.cuh' | xargs -0 clang-format --dry-run --Werror
scripts/check-includes.sh
shellcheck scripts/*.sh scripts/*.bash packaging/*.bash .ci/run
ruff format --check --quiet
ruff check --quiet
mypy

# Each C file of this build once, although some are compiled for several instruction sets.
python - "$build" <<'EOF'
import json, pathlib, sys
build = pathlib.Path(sys.argv[1]).resolve()
entries = {entry["file"]: entry for entry in json.loads((build / "compile_commands.json").read_text())}
kept = [entry for name, entry in entries.items() if name.endswith(".c") and str(build) not in name]
(build / "tidy").mkdir(exist_ok=True)
(build / "tidy/compile_commands.json").write_text(json.dumps(kept))
(build / "tidy/files").write_text("".join(entry["file"] + "\0" for entry in kept))
EOF
# One file a process: the va_list checker keeps names from one file to the next (LLVM bug 41311),
# and then mistakes other functions for va_start, at random.
GLIBC_TUNABLES=glibc.malloc.hugetlb=1 \
    xargs -0 -a "$build/tidy/files" -n 1 -P "$(nproc)" clang-tidy --quiet -p "$build/tidy" \
    --extra-arg=-Wno-unknown-warning-option --extra-arg=-fno-caret-diagnostics \
    --extra-arg={-Xclang,-analyzer-config,-Xclang,max-nodes="$nodes"}
