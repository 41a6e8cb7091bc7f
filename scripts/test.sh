#!/usr/bin/env bash
# Installs what the tests need, builds, and runs every test: a fixed core of its cases, and a sample
# of the others that is seeded by TESSERA_TEST_SEED or else by the commit.
#
# usage: scripts/test.sh [--thorough] [--sanitize] [--build-only] [PYTEST ARGUMENT...]
#   --thorough     Run every case.
#   --sanitize     Build with ASan and UBSan, and run the tests that are marked for them.
#   --build-only   Stop when the test programs are built.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/stages.bash

default_build=build build_only=false
cmake_options=() ctest_options=() pytest_options=()
for argument in "$@"; do
    case $argument in
    --build-only) build_only=true && continue ;;
    --thorough) export TESSERA_TEST_THOROUGH=1 ;;
    --sanitize)
        default_build=build-sanitize
        # Without a GPU only test_cudnn calls cuDNN, and the sanitizers cannot see into that.
        cmake_options=(-DTESSERA_SANITIZE=ON -DTESSERA_FIND_CUDNN=OFF)
        ctest_options=(--label-exclude unsanitized)
        ;;
    esac
    pytest_options+=("$argument")
done
export TESSERA_BUILD=${TESSERA_BUILD:-$default_build}
export TESSERA_TEST_SEED=${TESSERA_TEST_SEED:-$(git rev-parse --verify HEAD 2>/dev/null || echo 0)}
cores=$(nproc)
# Tests share the cores, so a thread that spins only delays the one that it waits for.
export OMP_WAIT_POLICY=${OMP_WAIT_POLICY:-passive}

scripts/install-deps.sh test-tools
$build_only || start_stage Python scripts/install-deps.sh tests
if command -v ninja >/dev/null; then export CMAKE_GENERATOR=${CMAKE_GENERATOR:-Ninja}; fi
cmake -S . -B "$TESSERA_BUILD" "${cmake_options[@]}"
# In its depend mode ccache does not preprocess a file that it must then compile.
CCACHE_DEPEND=1 cmake --build "$TESSERA_BUILD" --parallel "$cores" --target all tests
if $build_only; then exit; fi
finish_stage Python

status=0
start_stage ctest ctest --test-dir "$TESSERA_BUILD" --parallel "$cores" \
    --output-on-failure --no-tests=error "${ctest_options[@]}"
# The extra worker takes the core of one whose test waits for a timeout or for the disk.
PATH=$PWD/.deps/python/bin:$PATH python -m pytest --numprocesses $((cores + 1)) --maxprocesses 8 \
    --dist worksteal "${pytest_options[@]}" || status=$?
finish_stage ctest || status=$?
echo "To repeat these cases: TESSERA_TEST_SEED=${TESSERA_TEST_SEED@Q} scripts/test.sh${*:+ ${*@Q}}"
exit $status
