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
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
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


def test_scopes_and_laziness_are_jinja_s():
    sources = [
        "{% for n in numbers %}{{ count }}{% endfor %}{% set count = 1 %}",
        "{% for n in numbers %}{{ count }}{% endfor %}{% if real %}{% set count = 1 %}{% endif %}",
        "{% for n in numbers %}{{ x }}{% set x = n %}{{ x }}{% endfor %}{{ x }}",
        "{% macro f(n) %}{{ n }}{{ f(n - 1) if n }}{{ late }}{% endmacro %}"
        "{% set late = 1 %}{{ f(3) }}",
        "{% set ns = namespace(on=1) %}{% for n in numbers if ns.on %}{{ n }}"
        "{% set ns.on = 0 %}{% endfor %}",
        "{% set g = numbers | select %}{{ g | list }}{{ g | list }}{{ 1 if [] | select }}",
        "{% for n in numbers %}{% continue %}{% else %}never completed{% endfor %}",
        "{{ table.items is callable }} {{ table['items'] }} {{ words.append is defined }}",
        "{{ ''.__class__ }}{{ '<' + '<' | safe + '\"' }}{{ '<' ~ '<' | safe }}",
        "a\r\n  {% if count %}\r\n\tb\n  {%+ endif +%}\n {# c #}\n{{ '' }}\n\n",
    ]
    for source, got in zip(sources, render(*sources, **VARIABLES), strict=True):
        assert got["text"] == reference(source, VARIABLES), source


@pytest.mark.parametrize(
    ("source", "wanted"),
    [
        ("{{ '<' + a + '>' ~ b }}", "<⟦a: One, two ⟧>⟦b:3⟧"),
        ("{{ (a ~ '!')[3:] | upper | trim }}", "⟦a:E, TWO ⟧!"),
        (
            "{% macro m(x) %}[{{ x.split(',')[1] }}]{% endmacro %}{{ m(a) * 2 }}",
            "[⟦a: two ⟧][⟦a: two ⟧]",
        ),
        ("{% set s %}{{ a.strip() }}.{% endset %}{{ s | replace('two', '2') }}", "⟦a:One, 2⟧."),
        ("{{ {'k': c, 'n': b} | tojson }}", '{"k": ⟦c:{"é": ["\\n"]}⟧, "n": ⟦b:3⟧}'),
        ("{{ '%s/{}'.format(b) % a[1] }}{{ c | join('-') }}", "⟦a:O⟧/⟦b:3⟧⟦c:é⟧"),
        ("{{ ' One, two ' }}{{ a | length }}", " One, two 10"),
    ],
)
def test_each_byte_keeps_its_origin(source, wanted):
    (got,) = render(source, a=" One, two ", b=3, c={"é": ["\n"]})
    text = got["text"].encode()
    for start, end, name in reversed(got["spans"]):
        text = text[:start] + f"⟦{name}:{text[start:end].decode()}⟧".encode() + text[end:]
    assert text.decode() == wanted


def test_what_is_not_implemented_is_refused_by_name():
    cases = {
        "{{ text | wordwrap }}": "the filter wordwrap",
        "{{ words | map('center') | list }}": "the filter center",
        "{{ text is lower }}": "the test lower",
        "{{ text.zfill(3) }}": "zfill()",
        "{{ joiner() }}": "joiner()",
        "\n{% include 'other' %}": "line 2: the tag include",
        "{% call f() %}{% endcall %}": "the tag call",
        "{% macro f() %}{{ varargs }}{% endmacro %}": "varargs",
        "{% for n in numbers recursive %}{% endfor %}": "recursive loops",
        "{{ 2 ** 64 }}": "integers of over 64 bits",
        "{{ '{:>4}'.format(1) }}": "format()'s fields",
        "{{ numbers | select }}": "printing a generator",
    }
    for words, got in zip(cases.values(), render(*cases, **VARIABLES), strict=True):
        assert words in got["error"]
        assert "supported" in got["error"]


def test_a_template_is_stopped_at_its_limits():
    state = "{% set ns = namespace(a=[1], b=[1], s='x') %}"

    def repeated(count, setting):
        return f"{state}{{% for _ in range({count}) %}}{{% set {setting} %}}{{% endfor %}}"

    doubled = repeated(80, "ns.a = [ns.a, ns.a] %}{% set ns.b = [ns.b, ns.b]")
    cases = {
        "{% set r = range(99999) %}" + "{% for a in r %}" * 2 + "{% endfor %}" * 2: "steps",
        doubled + "{{ ns.a == ns.b }}": "steps",
        repeated(80, "ns.s = ns.s ~ ns.s"): "memory",
        "{{ 'x' * 2 ** 62 }}": "memory",
        "{{ [[1]] | tojson(indent=2 ** 40) }}": "memory",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}": "nests",
        repeated(5000, "ns.a = [ns.a]") + "{{ ns.a }}": "nests",
        "{{ range(100001) }}": "at most 100000",
        "{{ " + "(" * 9999 + ")" * 9999 + " }}": "nesting",
        "{{ " + "-" * 9999 + "1 }}": "nesting",
        "{{ a" + ".b" * 9999 + " }}": "nesting",
        "{% if 1 %}" * 9999: "nesting",
        "x" * (2**20 + 1): "1 MiB",
    }
    for (source, words), got in zip(cases.items(), render(*cases), strict=True):
        assert words in got["error"], source[:200]


def test_a_mangled_template_renders_as_in_jinja2_or_fails(sample):
    """Half begin as real templates, and half as generated ones."""
    pieces = [bytes([byte]) for byte in b"{}%#-+'\"\\[]().,|:=*~ \n01\0"]
    pieces += [b" not ", b" if ", b" is ", b"{% endif %}", b"{% raw %}", b"{{", b"{#", b"\\u"]
    real = [path.read_bytes() for path in trl_templates().values() if path.stat().st_size < 3000]
    variables = VARIABLES | {"messages": VARIABLES["rows"], "bos_token": "<s>", "eos_token": "</s>"}
    sources = []
    for seed in sample(range(40_000), 1500):
        generator = random.Random(seed)
        source = generator.choice(real) if seed % 2 else generated(seed).encode()
        sources.append(mutated(source, generator, pieces).decode(errors="replace"))
    rendered = 0
    for source, got in zip(sources, render(*sources, **variables), strict=True):
        # What is broken only where it is never reached may pass.
        if "text" in got and (wanted := reference(source, variables)) is not None:
            assert got["text"] == wanted, source
            rendered += 1
    assert rendered > 0.1 * len(sources)
