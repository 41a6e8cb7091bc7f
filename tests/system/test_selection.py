"""A seed changes which cases are drawn, and never the core or which tests run."""

import os
import sys
from pathlib import Path

import pytest
from product import execute

SUITE = """
import pytest

@pytest.mark.sanitize
@pytest.mark.sampled(2, core=lambda number: number == 7)
@pytest.mark.parametrize("number", range(21))
def test_grid(number):
    print(f"\\ngrid {number}")

def test_unmarked():
    print("\\nunmarked 0")

@pytest.mark.sanitize
def test_fuzzer(sample):
    for case in sample(range(1000), 10):
        print(f"\\nfuzzer {case}")
"""


@pytest.fixture
def cases(tmp_path):
    """Runs the suite above, and gives the cases that its grid and its fuzzer took."""
    (tmp_path / "test_suite.py").write_text(SUITE)

    def run(seed, *options, **env):
        env |= {"TESSERA_TEST_SEED": seed, "TESSERA_TEST_THOROUGH": ""}
        env |= {"PYTHONPATH": Path(__file__).parent, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}
        words = [sys.executable, "-m", "pytest", "-p", "selection", "-s", *options]
        output = execute(words, env=env, cwd=tmp_path).stdout
        assert f"TESSERA_TEST_SEED={seed}" in output or {"--thorough", "--drawable"} & {*options}
        assert ("unmarked 0" in output) != ("--sanitize" in options)
        lines = [line.split() for line in output.splitlines() if line]
        return [{int(w[1]) for w in lines if w[0] == name} for name in ("grid", "fuzzer")]

    return run


def test_a_seed_repeats_its_cases_and_another_keeps_only_the_core(cases):
    (grid, fuzzer), (other_grid, other_fuzzer) = cases("a"), cases("b")
    assert cases("a") == [grid, fuzzer]
    assert (len(grid), len(fuzzer)) == (3, 10)
    assert {7} <= grid & other_grid < grid
    assert 5 <= len(fuzzer & other_fuzzer) < 10

    drawable_grid, drawable = cases("c", "--drawable")
    assert drawable_grid == set(range(21))
    assert fuzzer | other_fuzzer < drawable


def test_thorough_takes_every_case(cases):
    assert cases("a", "--thorough") == [set(range(21)), set(range(1000))]


def test_the_sanitizers_repeat_a_files_first_case_its_fuzzers_and_some_others(cases):
    grid, fuzzer = cases("a", "--sanitize")
    # The first of the 21 cases, and an eighth of the other 20, rounded up.
    assert (0 in grid, len(grid), len(fuzzer)) == (True, 1 + 3, 10)


def test_there_is_a_seed_without_git(cases):
    assert cases("", PATH=os.devnull) == cases("0")
