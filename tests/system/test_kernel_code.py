"""What nvcc makes of the memory-bound kernels for an H100: 16-byte accesses, and no spills."""

import re

import pytest
from product import BUILD, ROOT, execute

pytestmark = pytest.mark.simulator  # which also needs the CUDA toolkit

# The 16-byte loads and stores that one pack of each tensor takes: one in bf16, and two in fp32.
# In a kernel's symbol, `t` is bf16, `3F16` is fp16 and `f` is fp32.
WIDE_ACCESSES = {
    "norm": {"norm_forwardIt": (3, 2), "norm_forwardI3F16": (3, 2), "norm_backwardIt": (4, 3)},
    "swiglu": {"swiglu_forwardIt": (2, 1), "swiglu_backwardIt": (3, 2)},
    "rope": {"ropeIt": (6, 2), "ropeI3F16": (6, 2)},
    "loss": {"cross_entropyIt": (8, 4), "cross_entropyI3F16": (8, 4)},
    "optimizer": {"adamwIff": (8, 7), "adamwIft": (7, 7), "adamwItt": (4, 3)},
    "latent": {"move_latent_headsIt": (3, 3)},
    "head_packing": {"pack_headsIt": (8, 8)},
}
WIDE = r"\.(?:v4\.[bfu]32|v2\.[bfu]64)"


@pytest.mark.parametrize("name", WIDE_ACCESSES)
def test_accesses_are_sixteen_bytes_wide_and_nothing_spills(name, tmp_path):
    cache = (BUILD / "CMakeCache.txt").read_text()
    nvcc = re.search(r"^CUDAToolkit_NVCC_EXECUTABLE:\w+=(.*)", cache, re.MULTILINE)[1]
    options = ["-std=c++17", "-arch=sm_90", "-cubin", "--keep", "-Xptxas=-v", "-I", ROOT]
    report = execute([nvcc, *options, ROOT / f"kernels/cuda/ops/{name}.cu"], cwd=tmp_path).stderr
    kernels = (tmp_path / f"{name}.ptx").read_text().split(".entry ")[1:]
    clean = "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"
    frames = re.findall(r"\d+ bytes stack frame.*", report)
    assert len(frames) >= len(kernels)
    assert set(frames) == {clean}

    for symbol, (loads, stores) in WIDE_ACCESSES[name].items():
        variants = [code for code in kernels if symbol in code.partition("(")[0]]
        assert variants, symbol
        for code in variants:
            assert len(re.findall(r"\bld\.global\S*" + WIDE, code)) >= loads, symbol
            assert len(re.findall(r"\bst\.global\S*" + WIDE, code)) >= stores, symbol
