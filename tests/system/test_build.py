"""What CMake requires of NVIDIA's libraries."""

import pytest
from product import ROOT, execute


@pytest.mark.simulator
def test_an_nccl_that_may_hang_is_not_built_with(tmp_path):
    (tmp_path / "include").mkdir()
    (tmp_path / "include/nccl.h").write_text(
        "#define NCCL_MAJOR 2\n#define NCCL_MINOR 26\n#define NCCL_PATCH 5\n"
    )
    settings = ["-DTESSERA_CUDA=ON", f"-DNCCL_INCLUDE_DIR={tmp_path / 'include'}"]
    message = execute(["cmake", "-S", ROOT, "-B", tmp_path / "build", *settings], 1).stderr
    assert all(words in " ".join(message.split()) for words in ("2.27.3 or later", "has 2.26.5"))
