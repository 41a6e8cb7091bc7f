# Sourced by scripts that run stages side by side. A stage's output is held back and printed in one
# piece, with its time and its result, so that logs do not mix.

stage_logs=$(mktemp -d)
declare -A stage_groups=()

end_stages() {
    local group
    for group in "${stage_groups[@]}"; do kill -- "-$group" 2>/dev/null || true; done
    rm -rf "$stage_logs"
}
trap end_stages EXIT
trap 'exit 130' INT

# start_stage NAME COMMAND...
start_stage() {
    echo "== $1: started at $SECONDS s"
    # Job control gives the stage a process group to end it by. Without it the stage would also
    # ignore SIGINT, which some tests send.
    set -m
    (
        TIMEFORMAT='%0R s, with %0U + %0S s of CPU time'
        time "${@:2}"
    ) </dev/null >"$stage_logs/$1" 2>&1 &
    set +m
    stage_groups[$1]=$!
}

# finish_stage NAME: waits for the stage, prints its output and returns its status.
finish_stage() {
    local status=0 result=passed
    wait "${stage_groups[$1]}" || status=$?
    unset "stage_groups[$1]"
    ((status == 0)) || result="FAILED with status $status"
    printf '\n== %s\n' "$1"
    cat "$stage_logs/$1"
    echo "== $1: $result (at $SECONDS s)"
    return $status
}
