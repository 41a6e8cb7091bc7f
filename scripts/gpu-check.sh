#!/usr/bin/env bash
# Settles on a real GPU what the simulator cannot. It prints each result as it comes, goes on after a
# failure and ends in a table.
set -uo pipefail

usage() {
    cat <<'END'
usage: scripts/gpu-check.sh [OPTIONS] [STAGE...]
Stages, all by default. Each can be run by itself, and ends in under 9 minutes.
  1  every operation: small, model-sized, past 2^31 elements, and under compute-sanitizer
  2  training against PyTorch, packed too; resuming and export
  3  two and four NCCL ranks, on one GPU if there are too few
  4  tokens/s, peak memory and time to the first step, beside PyTorch with torch.compile
  5  each operation's time beside its floor
  6  --cuda-graphs: the same bits, and tokens/s without and with them
  7  cuDNN's attention on small shapes, with windows, dropout and documents
  8  cuDNN's attention on models' shapes and past 2^31 elements
  9  experts, expert parallelism, the delta rule, capped scores and sinks against PyTorch
 10  pipeline and context parallelism on two and four NCCL ranks, as in 3
 11  the targets for Qwen2.5-1.5B on an H100, in bf16 and FP8, beside torch.compile
 12  those for Qwen2.5-7B, which PyTorch cannot fit
 13  that for LoRA on Llama 3 8B, beside PEFT with torch.compile
 14  tokens/s of packed documents, masked and ragged, and of chats with few targets
 15  tokens/s on all the GPUs with gradients sent as fp32 and as bf16, and with tensor ranks
 16  fp16, BERT, LAMB, Muon, DPO, distillation, compression and token dropping against PyTorch
Options:
  --build DIR    where tessera, test_operations and test_collectives are (build)
  --log FILE     where all output goes (gpu-check.log)
  --patience N   multiply the time limits by N
  --rehearse     tiny sizes and PyTorch on the CPU, for a pack made with --simulator
PYTHON names a Python with torch, transformers and pytest (python3).
END
}

root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
build=$root/build
log=gpu-check.log
patience=1
rehearse=
stages=()
while (($#)); do
    case $1 in
    [1-9] | 1[0-6]) stages+=("$1") ;;
    --build) build=${2:?--build takes a folder} && shift ;;
    --log) log=${2:?--log takes a file} && shift ;;
    --patience) patience=${2:-} && shift ;;
    --rehearse) rehearse=1 ;;
    --help) usage && exit ;;
    *) usage >&2 && exit 2 ;;
    esac
    shift
done
[[ $patience =~ ^[1-9][0-9]*$ ]] || { usage >&2 && exit 2; }
((${#stages[@]})) || stages=({1..16})

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
: >"$log" || exit 2
rows=()
failures=0
export PYTHONUNBUFFERED=1 TESSERA_BUILD=$build

# A packed program was built elsewhere, and here NVIDIA's libraries may be only among Python's.
if [[ -d $root/libexec ]]; then
    nvidia=$("$python" 2>>"$log" -c 'import glob, nvidia
print(*(lib + ":" for path in nvidia.__path__ for lib in glob.glob(path + "/*/lib")), sep="")')
    export LD_LIBRARY_PATH=$nvidia${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/cuda/lib64
fi

# Wherever cuDNN is meant it is insisted on, so that a refusal fails and is not timed or checked as
# the plain kernel.
plain=("$build/test_operations" cuda --attention plain)
fused=("$build/test_operations" cuda --attention cudnn)
only=()
attention=(--only attention)
large=--large
huge=--huge
timing=--time
work=(--model qwen2.5-1.5b --seq-len 1024 --global-batch 128 --micro-batch 8 --steps 6)
# Short kernels, where launching them costs the most.
launch_bound=(--model gpt2-124m --seq-len 1024 --global-batch 32 --micro-batch 4 --steps 12)
# The work of each target in docs/performance.md.
qwen_small=(--model qwen2.5-1.5b --global-batch 512 --micro-batch 8 --steps 4)
qwen_large=(--model qwen2.5-7b --global-batch 512 --micro-batch 4 --steps 3)
llama=(--model llama3-8b --seq-len 4096 --global-batch 32 --micro-batch 1 --steps 4)
chats=(--model qwen2.5-1.5b --seq-len 8192 --global-batch 16 --micro-batch 1 --steps 5)
gpus=$(nvidia-smi -L 2>>"$log" | wc -l)
# One micro-batch a step, so that the gradients' traffic shows.
sharded=(--model qwen2.5-1.5b --global-batch $((4 * gpus)) --micro-batch 4 --steps 12)
if [[ $rehearse ]]; then
    gpus=2
    sharded=(--model tiny --seq-len 8 --global-batch 2 --micro-batch 1 --steps 2)
    only=(--only rope)
    attention=(--only attention_survives)
    large=--deterministic # the model shapes are too slow for the simulator
    huge=--huge=19
    timing=--time=tiny
    work=(--model tiny --seq-len 8 --global-batch 2 --micro-batch 1 --steps 2 --peer-device cpu)
    qwen_small=("${work[@]}") qwen_large=("${work[@]}") llama=("${work[@]}") chats=("${work[@]}")
    launch_bound=(--model tiny --seq-len 4 --global-batch 1 --steps 3 --model-set num_hidden_layers=1)
    export TESSERA_REHEARSAL=1 TESSERA_SIM_CUDNN=on TESSERA_SIM_DEVICES=1 TORCH_COMPILE_DISABLE=1
fi

add_row() {
    rows+=("$(printf '%-6s%-42s%-13s%s' "$@")")
    echo "stage $1: $2: $3${4:+ after $4 s}" | tee -a "$log"
}

# attempt SECONDS COMMAND...: leaves the output in $scratch/output and in the log as it comes, and
# shows the lines that match $shown. At the limit it sends $signal, and 15 s later it kills.
signal=TERM
shown='^\[ +(OK|FAILED|SKIPPED) +\] [a-z]|::test_.* (PASSED|FAILED|ERROR|SKIPPED)'
attempt() {
    echo "== ${*:2}" >>"$log"
    timeout --signal="$signal" --kill-after=15 $(($1 * patience)) "${@:2}" 2>&1 </dev/null |
        tee "$scratch/output" | tee -a "$log" | grep --text --line-buffered -E "$shown"
    return "${PIPESTATUS[0]}"
}

# check TITLE SECONDS COMMAND...: adds a row, and shows the end of a failure's output.
check() {
    local began=$SECONDS result
    echo "stage $stage: $1"
    attempt "${@:2}"
    case $? in
    0) result=passed ;;
    124) result="TIMED OUT" ;;
    *) ((SECONDS - began >= $2 * patience)) && result="TIMED OUT" || result=FAILED ;;
    esac
    [[ $result == passed || $shown == ^ ]] || tail -n 20 "$scratch/output" | cut -c 1-200
    add_row "$stage" "$1" "$result" $((SECONDS - began))
    [[ $result == passed ]] && return
    failures=$((failures + 1))
    return 1
}

# As check, for a command whose output is the point.
measure() {
    shown=^ check "$@"
}

# On SIGINT pytest ends the ranks that it started, and reports the failures so far.
check_with_pytest() {
    signal=INT check "$1" "$2" "$python" -m pytest -v --tb=short -rf "$root/tests/gpu/$3"
}

# A stage's limits, with 15 s for each, add up to under 9 minutes. Where cuDNN runs they allow 3 s for
# each plan that it compiles.
stage_1() {
    local sanitizer=(compute-sanitizer --error-exitcode 1 --target-processes all)
    check "operations, small shapes" 90 "${plain[@]}" "${only[@]}"
    check "operations, model shapes" 100 "${plain[@]}" --large "${only[@]}"
    check "operations, past 2^31 elements" 80 "${plain[@]}" "$huge" "${only[@]}"
    # Some machines lack the tool, and in some sandboxes it refuses the GPU.
    if attempt 20 "${sanitizer[@]}" "${plain[@]}" --only never_recorded; then
        check "compute-sanitizer, memory" 100 "${sanitizer[@]}" --tool memcheck \
            "${plain[@]}" "${only[@]}"
        check "compute-sanitizer, shared-memory races" 50 "${sanitizer[@]}" --tool racecheck \
            "${plain[@]}" --only attention_survives
    else
        add_row 1 compute-sanitizer unavailable
    fi
}

stage_2() {
    measure "tessera doctor" 50 "$build/tessera" doctor --device cuda
    check_with_pytest "training, resuming and export" 300 test_one_rank.py
    check_with_pytest "packed training and evaluation" 140 test_packed.py
}

stage_3() {
    check "sends, receives and all-to-all" 100 "$build/test_collectives" cuda
    check_with_pytest "two and four ranks" 400 test_ranks.py
}

# benchmark TITLE SECONDS SCRIPT FLAG...
benchmark() {
    measure "$1" "$2" "$python" "$root/bench/$3" --device cuda --tessera "$build/tessera" \
        --rounds 1 "${@:4}"
}

stage_4() {
    benchmark "speed and memory beside PyTorch" 510 throughput.py --peer-mode compiled \
        "${work[@]}" -- --attention cudnn
}

stage_5() {
    measure "time per operation" 300 "${fused[@]}" "$timing"
}

# time_training TITLE FLAG...: prints the last step's tokens/s.
time_training() {
    local run=$scratch/run
    rm -rf "$run"
    check "$1" 90 "$build/tessera" train --device cuda --attention cudnn --data synthetic \
        --save-mode off --out "$run" "${launch_bound[@]}" "${@:2}" &&
        tail -n 1 "$run/metrics.jsonl" | grep -o '"tokens_per_second": *[0-9]*' | tee -a "$log"
}

stage_6() {
    check_with_pytest "graphs change no bit" 300 test_graphs.py
    time_training "speed without graphs"
    time_training "speed with graphs" --cuda-graphs
}

stage_7() {
    check "cuDNN's attention, small shapes" 400 "${fused[@]}" "${attention[@]}"
    check "cuDNN's self-check" 90 "${fused[@]}" --only self_check
}

stage_8() {
    check "cuDNN's attention, model shapes" 360 "${fused[@]}" "$large" "${attention[@]}"
    check "cuDNN's attention, past 2^31 elements" 120 "${fused[@]}" "$huge" --only attention
}

stage_9() {
    check_with_pytest "experts and other kinds of layer" 480 test_layers.py
}

stage_10() {
    check_with_pytest "pipeline and context parallelism" 480 test_axes.py
}

stage_11() {
    benchmark "Qwen2.5-1.5B, bf16 and FP8" 510 throughput.py --precision bf16 fp8 \
        --peer-mode compiled "${qwen_small[@]}" -- --attention cudnn
}

stage_12() {
    benchmark "Qwen2.5-7B, bf16 and FP8" 510 throughput.py --precision bf16 fp8 --peer-mode none \
        "${qwen_large[@]}" -- --attention cudnn --optimizer-state bf16 --grad-dtype bf16
}

stage_13() {
    benchmark "LoRA on Llama 3 8B" 510 throughput.py --lora-rank 16 --peer-mode compiled \
        "${llama[@]}" -- --attention cudnn
}

# time_chats TITLE SHARE ATTENTION: with that share of the tokens as targets.
time_chats() {
    benchmark "$1" 150 chats.py --peer-mode none --target-share "$2" "${chats[@]}" \
        -- --attention "$3"
}

stage_14() {
    time_chats "packed documents, masked" 1 cudnn-dense
    time_chats "packed documents, ragged" 1 cudnn
    time_chats "chats, a quarter as targets" 0.25 cudnn
}

# time_ranks TITLE FLAG...
time_ranks() {
    benchmark "$1" 110 throughput.py --peer-mode none --ranks "$gpus" "${sharded[@]}" \
        -- --attention cudnn "${@:2}"
}

stage_15() {
    if ((gpus < 2 || gpus % 2)); then
        add_row 15 "traffic, on an even number of GPUs" unavailable
        return
    fi
    [[ $rehearse ]] && local -x TESSERA_SIM_DEVICES=$gpus
    time_ranks "gradients sent as fp32" --shard "$gpus"
    time_ranks "gradients sent as bf16" --shard "$gpus" --grad-reduce-dtype bf16
    time_ranks "two tensor ranks" --tensor-parallel 2
}

stage_16() {
    check_with_pytest "fp16, other objectives and optimizers" 510 test_recipes.py
}

for stage in "${stages[@]}"; do
    case $stage in
    1) stage_1 ;;
    2) stage_2 ;;
    3) stage_3 ;;
    4) stage_4 ;;
    5) stage_5 ;;
    6) stage_6 ;;
    7) stage_7 ;;
    8) stage_8 ;;
    9) stage_9 ;;
    10) stage_10 ;;
    11) stage_11 ;;
    12) stage_12 ;;
    13) stage_13 ;;
    14) stage_14 ;;
    15) stage_15 ;;
    16) stage_16 ;;
    esac
done

{
    printf '\n%-6s%-42s%-13s%s\n' stage check result seconds
    printf '%s\n' "${rows[@]}"
    [[ $rehearse ]] && echo "This was a rehearsal: no figure above is a GPU's."
    echo "$failures failed; all output is in $log"
} | tee -a "$log"
((failures == 0))
