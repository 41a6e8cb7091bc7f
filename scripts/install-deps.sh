#!/usr/bin/env bash
# Installs what is missing on Debian or Ubuntu, and says so first. CUDA is left to you.
#
# usage: scripts/install-deps.sh [arrow|no-arrow] [text] [test-tools] [tests] [linters]
#   always       a compiler, CMake, the libraries, and Apache Arrow in .deps/arrow
#   arrow        fail, and not only warn, if Arrow cannot be installed
#   no-arrow     leave Arrow out, and with it Parquet and Arrow corpora
#   text         English text for the quick start
#   test-tools   ccache, Ninja and the other packages that the tests use
#   tests        those, PyTorch and transformers in .deps/python, and MinIO in .deps/minio
#   linters      what .ci/run checks the source with
set -euo pipefail
cd "$(dirname "$0")/.."

packages=(g++ make cmake pkg-config libdnnl-dev libgloo-dev libhdf5-dev libzstd-dev libxxhash-dev
    libjansson-dev libyaml-dev libarchive-dev libpcre2-dev libutf8proc-dev libsimdjson-dev
    zlib1g-dev libicu-dev libcsv-dev libcurl4-openssl-dev libssl-dev libxml2-dev)
wants_python=false wants_arrow=true needs_arrow=false
for part in "$@"; do
    case $part in
    arrow) needs_arrow=true ;;
    no-arrow) wants_arrow=false ;;
    text) packages+=(fortunes) ;;
    test-tools | tests)
        packages+=(ccache ninja-build libcmocka-dev dpkg-dev file iproute2 util-linux fortunes)
        # CMake fetches cuDNN's frontend with pip.
        python3 -m pip --version &>/dev/null || packages+=(python3-pip)
        needs_arrow=true
        [[ $part == test-tools ]] || wants_python=true
        ;;
    linters) packages+=(clang-format clang-tidy shellcheck) ;;
    *)
        echo "usage: $0 [arrow|no-arrow] [text] [test-tools] [tests] [linters]" >&2
        exit 2
        ;;
    esac
done
if $wants_arrow && ! command -v micromamba >/dev/null; then packages+=(python3-venv); fi

install_packages() {
    if ! command -v dpkg-query >/dev/null; then
        echo "This is not Debian or Ubuntu; these must be installed: ${packages[*]}" >&2
        return
    fi
    local package missing=() as_root=()
    for package in "${packages[@]}"; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    ((EUID == 0)) || as_root=(sudo)
    echo "Installing with ${as_root[*]:+sudo }apt-get: ${missing[*]}" >&2
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# conda-forge's PyTorch has a CPU build, which is far smaller than the one that pip installs.
install_python() {
    local folder=$PWD/.deps/python
    local common=("transformers>=5" pytest pytest-xdist h5py numpy safetensors pyyaml zstandard
        ruff mypy)
    # From their makers, by pip on both routes. TRL's chat templates are the tests' cases, and
    # docs/chats.md counts them, so a newer release is taken on purpose.
    local readers=(tensorboard mlperf-logging datasets "trl<1.22" peft accelerate bitsandbytes
        compressed-tensors)
    local torch
    local all="${common[*]} ${readers[*]}"
    [[ $(cat "$folder/installed" 2>/dev/null) != "$all" ]] || return 0
    echo "Installing into $folder: PyTorch $all" >&2
    rm -rf "$folder"
    if command -v micromamba >/dev/null; then
        micromamba create -y -q -p "$folder" -c conda-forge python=3.12 pytorch-cpu python-xxhash \
            pip "${common[@]}"
    else
        python3 -m venv "$folder"
        "$folder/bin/pip" install -q torch xxhash "${common[@]}"
    fi
    # Named by its version, the PyTorch that is there stays.
    torch=$("$folder/bin/python" -c 'from importlib.metadata import version; print(version("torch"))')
    "$folder/bin/python" -m pip install -q "torch==$torch" "${readers[@]}"
    echo "$all" >"$folder/installed"
}

# Debian has no Arrow. Both of these bring the C++ library, and pyarrow for the tests to write with.
install_arrow() {
    local folder=$PWD/.deps/arrow
    [[ ! -e $folder/installed ]] || return 0
    echo "Installing into $folder: Apache Arrow" >&2
    rm -rf "$folder"
    if command -v micromamba >/dev/null; then
        micromamba create -y -q -p "$folder" -c conda-forge python=3.12 "pyarrow-core>=21" libparquet
    else
        python3 -m venv "$folder" && "$folder/bin/pip" install -q "pyarrow>=21"
    fi && touch "$folder/installed"
}

# An S3 server for the tests, which Debian lacks, and AWS's own client to check on Tessera with.
install_bucket_tools() {
    local folder=$PWD/.deps/minio python=$PWD/.deps/python/bin/python
    "$python" -c 'import boto3' 2>/dev/null || "$python" -m pip install -q boto3
    if [[ -x $folder/bin/minio ]] || command -v minio >/dev/null; then return; fi
    if command -v micromamba >/dev/null; then
        echo "Installing into $folder: MinIO" >&2
        micromamba create -y -q -p "$folder" -c conda-forge "minio-server>=2024.12"
    else
        echo "The tests of buckets need MinIO: install micromamba, or put minio on the PATH." >&2
    fi
}

install_packages
if $wants_arrow && ! install_arrow; then
    echo "Apache Arrow could not be installed, so the build will not read Parquet or Arrow files." >&2
    if $needs_arrow; then exit 1; fi
fi
if $wants_python; then
    install_python
    install_bucket_tools
fi
