"""Which cases run: a fixed core, and a sample of the others that changes with the seed.

Every test always runs, and with all of its parameters unless it is marked `sampled`. --sanitize
repeats some of the tests that are marked for it. --thorough runs every case of either.

A seed draws only from the front of a large set of cases. That keeps all that any seed can draw few
enough to be run at once, with --drawable, so that no commit fails on a case that was never tried.
"""

import math
import os
import random
import subprocess
from collections import defaultdict

import pytest
from product import ROOT

POOL_FACTOR = 3  # a test that takes n cases takes them from a fixed pool of this many times n
SANITIZED_SHARE = 8  # the sanitizers repeat a core, and one in this many of the other cases


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="Run every case.")
    parser.addoption("--drawable", action="store_true", help="Run all that any seed can draw.")
    parser.addoption("--sanitize", action="store_true", help="Run the tests marked `sanitize`.")


def commit():
    words = ["git", "rev-parse", "--verify", "HEAD"]
    try:
        return subprocess.check_output(words, cwd=ROOT, text=True, stderr=subprocess.PIPE).strip()
    except (OSError, subprocess.CalledProcessError):
        return "0"


def pytest_configure(config):
    """Workers inherit the seed, so they agree even if a commit is made while they start."""
    os.environ["TESSERA_TEST_SEED"] = os.environ.get("TESSERA_TEST_SEED") or commit()
    if os.environ.get("TESSERA_TEST_THOROUGH") == "1":
        config.option.thorough = True


def pytest_terminal_summary(terminalreporter, config):
    if not takes_all_drawable(config):
        seed = os.environ["TESSERA_TEST_SEED"]
        terminalreporter.write_line(f"The cases were sampled with TESSERA_TEST_SEED={seed}")


def takes_all_drawable(config):
    return config.option.thorough or config.option.drawable


def draw(config, name, cases, count):
    """The sanitized run draws other cases than the plain one."""
    if takes_all_drawable(config) or len(cases) <= count:
        return cases
    key = f"{os.environ['TESSERA_TEST_SEED']} {name} {config.option.sanitize}"
    return random.Random(key).sample(cases, count)


@pytest.fixture
def sample(request):
    """`sample(cases, count)` gives `count` cases: half are always the same, and half are drawn."""
    config, name = request.config, request.node.name

    def pick(cases, count):
        cases = list(cases)
        if config.option.thorough or len(cases) <= count:
            return cases
        pool = random.Random(name).sample(cases, min(len(cases), POOL_FACTOR * count))
        core = count // 2
        return pool[:core] + draw(config, name, pool[core:], count - core)

    return pick


def grid_cases(config, name, items):
    """@pytest.mark.sampled(count, core) keeps the parameters for which `core(**parameters)` is
    true, and draws `count` of the others."""
    mark = items[0].get_closest_marker("sampled")
    if not mark:
        return items
    core = [item for item in items if mark.kwargs["core"](**item.callspec.params)]
    others = [item for item in items if item not in core]
    return core + draw(config, name, others, mark.args[0])


def sanitized_cases(config, name, items):
    """Of one file. The fuzzers are what the sanitizers help most, so they are in the core."""
    marked = [item for item in items if item.get_closest_marker("sanitize")]
    core = marked[:1] + [item for item in marked[1:] if is_fuzzer(item)]
    others = [item for item in marked if item not in core]
    return core + draw(config, name, others, math.ceil(len(others) / SANITIZED_SHARE))


def is_fuzzer(item):
    return "sample" in item.fixturenames or "fuzzing" in item.originalname


def pytest_collection_modifyitems(config, items):
    """A case that the command line names is always kept."""
    sanitize, groups = config.option.sanitize, defaultdict(list)
    for item in items:
        groups[item.path.name + ("" if sanitize else f"::{item.originalname}")].append(item)
    cases_of = sanitized_cases if sanitize else grid_cases
    kept = {item for name, group in groups.items() for item in cases_of(config, name, group)}
    named = {argument.partition("::")[2] for argument in config.args if "[" in argument}
    kept |= {item for item in items if item.name in named}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]
