#!/usr/bin/env bash
# From a fresh clone to a Hugging Face model: builds Tessera, trains a tiny model on English text for
# about a minute on two ranks, stopping and resuming on the way, exports it and prints a sample.
#
# usage: scripts/quickstart.sh [RUN]     RUN is runs/quickstart unless given
set -euo pipefail
run=$(realpath -m "${1:-$(dirname "$0")/../runs/quickstart}")
cd "$(dirname "$0")/.."
build=${TESSERA_BUILD:-build}
steps=${QUICKSTART_STEPS:-1200}

scripts/install-deps.sh text
cmake -S . -B "$build"
cmake --build "$build" --parallel "$(nproc)" --target tessera

tessera() {
    printf '\n$ tessera %s\n' "${*@Q}" | sed -E "s/'([^' ]*)'/\1/g" >&2
    "$build/tessera" "$@"
}

# Two ranks on the CPU, or one on each GPU.
ranks=2
if "$build/tessera" doctor --device cuda >/dev/null 2>&1; then
    ranks=$(nvidia-smi --list-gpus | wc -l)
    [[ -z ${CUDA_VISIBLE_DEVICES-} ]] || ranks=$(tr , '\n' <<<"$CUDA_VISIBLE_DEVICES" | wc -l)
fi

texts=(/usr/share/games/fortunes/{education,humorists,literature,people,politics,science,wisdom,work})
train=(train --model tiny --data "$run/data" --out "$run" --nproc "$ranks"
    --seq-len 64 --global-batch 16 --steps "$steps")

tessera prepare "${texts[@]}" --tokenizer bytes --out "$run/data"
tessera "${train[@]}" --stop-after $((steps / 2))
tessera "${train[@]}"
tessera export "$run" --out "$run/model"
tessera generate --model "$run/model" --prompt "The " --seq-len 64 --temperature 0.5
