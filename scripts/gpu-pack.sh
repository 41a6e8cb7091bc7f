#!/usr/bin/env bash
# Packs what gpu-check.sh needs into one archive, for a machine that has CUDA and PyTorch but no
# package manager or network. That machine's C library must be no older than this one's.
set -euo pipefail

usage() {
    cat <<'END'
usage: scripts/gpu-pack.sh [--build DIR] [--simulator] ARCHIVE.tar.xz|ARCHIVE.tar.gz
  --build DIR   where tessera and test_operations have been built (build)
  --simulator   pack the simulator's programs under their names, for gpu-check.sh --rehearse
END
}

root=$(cd "$(dirname "$0")/.." && pwd)
build=$root/build
programs=(tessera test_operations test_collectives)
sources=("${programs[@]}")
archive=
limit=$((50 * 1024 * 1024))
while (($#)); do
    case $1 in
    --build) build=${2:?--build takes a folder} && shift ;;
    --simulator) sources=(tessera-sim test_operations_sim test_collectives_sim) ;;
    --help) usage && exit ;;
    -*) usage >&2 && exit 2 ;;
    *) archive=$1 ;;
    esac
    shift
done
[[ $archive ]] || { usage >&2 && exit 2; }

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
pack=$scratch/tessera-gpu-check
mkdir -p "$pack"/{build,lib,libexec}

# The other machine has its own NVIDIA libraries and its own C and C++ run times.
theirs='^lib(cuda|cudart|cudnn.*|cublas.*|nccl|nv.*|c|m|dl|rt|pthread|resolv|stdc\+\+|gcc_s)\.so'
for i in "${!programs[@]}"; do
    if [[ ! -x $build/${sources[i]} ]]; then
        echo "$build/${sources[i]} is missing; cmake --build $build --target ${sources[*]}" >&2
        exit 2
    fi
    cp "$build/${sources[i]}" "$pack/libexec/${programs[i]}"
    ldd "$build/${sources[i]}" | while read -r name _ path _; do
        if [[ $path == /* && ! $name =~ $theirs ]]; then cp -L "$path" "$pack/lib/$name"; fi
    done
    # Only these programs see the packed libraries; Python must keep its own.
    cat >"$pack/build/${programs[i]}" <<'END'
#!/bin/sh
pack=$(dirname "$0")/..
export LD_LIBRARY_PATH="$pack/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
exec "$pack/libexec/$(basename "$0")" "$@"
END
    chmod +x "$pack/build/${programs[i]}"
done
(cd "$root" && cp --parents scripts/gpu-check.sh pyproject.toml bench/*.py tests/gpu/*.py \
    tests/system/{bert_files,bounds,dropout_masks,product,reference}.py \
    tests/system/{bert,compress,distill,dropping,expert,fp8,optimizer}_reference.py "$pack")

compressor=gzip
[[ $archive != *.xz ]] || compressor=xz
tar -C "$scratch" -c tessera-gpu-check | "$compressor" >"$archive"
bytes=$(stat -c %s "$archive")
echo "$archive: $((bytes >> 20)) MiB. Unpack it and run tessera-gpu-check/scripts/gpu-check.sh."
if ((bytes >= limit)); then
    echo "That is over the 50 MiB allowed; make a .tar.xz, or build with -DTESSERA_CPU=OFF." >&2
    exit 1
fi
