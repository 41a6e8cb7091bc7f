"""The interpreter gives what transformers' Jinja gives, or fails and names what it lacks."""

import random
import warnings

import pytest
import random_jinja
from corpora import mutated
from random_jinja import VARIABLES
from templating import DRIVER_DATE, compiled, drive, trl_templates

pytestmark = pytest.mark.sanitize


def render(*templates, **variables):
    return drive("jinja", templates=templates, variables=variables)


def reference(source, variables):
    """None where it raises."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return compiled(source).render(variables, strftime_now=DRIVER_DATE.strftime)
    except Exception:
        return None


def generated(seed):
    return random_jinja.Writer(random.Random(seed)).template()


def test_generated_templates_render_as_in_jinja2(sample):
    sources = [generated(seed) for seed in sample(range(20_000), 800)]
    rendered = unsupported = 0
    for source, got in zip(sources, render(*sources, **VARIABLES), strict=True):
        wanted = reference(source, VARIABLES)
        if wanted is not None and "not supported" in got.get("error", ""):
            unsupported += 1
            continue
        assert got.get("text") == wanted, (source, got)
        rendered += wanted is not None
    assert rendered > 0.6 * len(sources)
    assert unsupported < 0.05 * len(sources)
