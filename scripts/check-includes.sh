#!/usr/bin/env bash
# Fails unless includes point one way: down the top-level folders in the order below, and without a
# cycle among sub-folders or among modules. A module is a header with the sources of its name.
#
# usage: scripts/check-includes.sh [ROOT]
set -euo pipefail
cd "${1:-$(dirname "$0")/..}"

declare -A below=(
    [base]=""
    [bucket]="base"
    [data]="base"
    [kernels]="base"
    [shard]="base|kernels"
    [models]="base|kernels|shard"
    [checkpoint]="base|bucket|kernels|shard|models|data/tokenizer"
    [engine]="base|bucket|kernels|shard|models|checkpoint|data"
)
for folder in "${!below[@]}"; do [[ -d $folder ]] || unset "below[$folder]"; done
status=0
refuse() {
    echo "$1" >&2
    status=1
}

# "INCLUDER INCLUDED" on each line.
edges=$(grep -rE '^\s*#\s*include\s*"' "${!below[@]}" | sed -E 's/:[^"]*"([^"]*)".*/ \1/')

for folder in "${!below[@]}"; do
    if grep "^$folder/" <<<"$edges" | grep -vE " ($folder|${below[$folder]})/"; then
        refuse "$folder may include only itself and: ${below[$folder]//|/ }"
    fi
done
if grep -v '^engine/cli/' <<<"$edges" | grep ' engine/cli/'; then
    refuse "only engine/cli may include the options; give the module a settings struct of its own"
fi

# Shortens each path by a pattern, and lets tsort name any loop that is left.
check_order() {
    sed -E "$2" <<<"$edges" | tsort >/dev/null || refuse "these $1 include each other"
}
check_order modules 's/\.[a-z]+( |$)/\1/g'
check_order folders 's,/[^/ ]+( |$),\1,g'
check_order "folders, with those inside them," 's,/[^/ ]+( |$),\1,g; s,([^/ ]+/[^/ ]+)/[^ ]+,\1,g'
exit $status
