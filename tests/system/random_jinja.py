"""Random Jinja templates. Expressions mostly have the type that their place needs, so that most
templates render; the rest test that what raises in Python fails here too."""

import re

VARIABLES = {
    "text": ' Hi <b>&"it\'s"\n\tÜber ß ΣΑΣ 🙂\u3000',
    "word": "alpha,Beta,,gamma-ray",
    "empty": "",
    "count": 3,
    "real": 2.5,
    "nothing": None,
    "numbers": [3, -1, 2, 3],
    "words": ["b", "A", "a", "", "Ç"],
    "table": {"b": 1, "A": [1e16, 1e-5, -0.0, None, True], "items": {}, "k": "v\\\0\x7f\xad"},
    "rows": [
        {"role": "user", "content": "Q?\r\n", "n": 2},
        {"role": "assistant", "content": "<think>x</think>\n\nA.", "n": 1, "calls": [{"id": 7}]},
        {"role": "user", "content": "", "n": 2},
    ],
}

# A capital letter after $ stands for an expression: a String, an Integer, a Real, a Boolean, a
# List of strings, a list of Numbers, a list of Objects, a Dict, or Anything. The first of the
# two tables has no expression within. Integers stay small, since they repeat strings.
LEAVES = {
    "S": r"""text ; word ; empty ; 'a' ; "," ; ' ' ; 'A b' 'c' ; '\n' ; '\x41\u00e9\101\q\\'
        ; '}}%}' ; rows[1].content ; rows.0['role'] ; ns.s ; s ; '1_0' ; ' 2.50 ' ; '</think>'
        ; table.k""",
    "I": "count ; 0 ; 1 ; 2 ; -1 ; -2 ; 7 ; 0x1F ; 1_0 ; ns.i ; i ; true ; rows[0].n",
    "R": "real ; 0.1 ; 1e3 ; -7.5 ; 1.5E-7 ; 123456789.125 ; 1e22 ; 5.684341886080802e-14",
    "B": "true ; False ; loop is defined and loop.last ; missing is defined",
    "L": "words ; [] ; ['x', 'X'] ; ('p',) ; ()",
    "N": "numbers ; [2, 1] ; range(3) | list",
    "O": "rows ; rows[1:]",
    "D": "table ; {} ; rows[1] ; {'z': 1, 'Y': 2}",
    "A": "none ; nothing ; missing ; table.gone ; rows[9] ; x ; y ; count ; text.nope ; table.pop",
}
FORMS = {
    "S": """$S + $S ; $A ~ $A ; $S ~ $S + $S ; $S * $I ; $S[$I:] ; $S[:$I] ; $S[$I:$I:$I] ; $S[::-1]
        ; $S | trim ; $S | trim($S) ; $S.strip() ; $S.lstrip($S) ; $S.rstrip($S) ; $A | upper
        ; $S.lower() ; $S | capitalize ; $S | title ; $S.title() ; $A | string ; $S | safe ; $A | e
        ; $S | replace($S, $S) ; $S.replace($S, $S, $I) ; $L | join($S) ; $N | join ; $S.join($L)
        ; $O | join('|', attribute='role') ; $A | tojson ; $D | tojson(indent=$I) ; $S | reverse
        ; $A | tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':')) ; $S | indent
        ; $S | indent($I, first=$B, blank=$B) ; $S | indent('> ') ; '%s=%r%%' % ($A, $A)
        ; '%03d|%-6.2f|%5s|%g' % ($I, $R, $S, $R) ; '%s' | format($A) ; '%d' % $R
        ; '{}{{{k}}}{}'.format($A, $A, k=$A) ; '{1}{0}'.format($S, $I) ; $S if $B else $S
        ; $S or $S ; missing | default($S) ; $S | d($S, true) ; $S.removeprefix($S) ; m($A)
        ; $S.removesuffix($S) ; m($A, b=$A) ; m(*$L) ; $S.split('</think>')[-1]
        ; strftime_now('%d %b %Y, %A %-m %j %H:%M%z %%')""",
    "I": """$I + $I ; $I - $I * $I ; $I // $I ; $I % $I ; $I ** 2 ; -$I ; $S | length ; $L | count
        ; $D | length ; $S | int % 99 ; $R | int % 99 ; $I | abs ; $N | sum ; $S.find($S)
        ; $O | sum('n', 1) ; $S.rfind($S, $I) ; $S.find($S, $I) ; $S.count($S) ; $N.count($I)""",
    "R": """$R + $I ; $I / $I ; $R * $R ; $R // $R ; $R % $I ; $R - $R ; 2 ** -count ; $S | float
        ; $R | round ; $R | round(2) ; $R | abs ; -$R ; $I | float""",
    "B": """$A == $A ; $S != $S ; $I < $I <= $R ; $S >= $S ; $N > $N ; $S in $S ; $A not in $L
        ; $S in $D ; not $A ; $B and $B or $B ; not $B and $B ; $A is string ; $A is mapping
        ; $A is not none ; $A is defined ; $A is iterable ; $A is sequence ; $A is number
        ; $A is integer ; $A is float ; $A is boolean ; $A is true ; $A is false ; $A is callable
        ; $A is sameas none ; $A is sameas(true) ; $I is odd ; $I is even ; $I is divisibleby 3
        ; $I is in $N ; $I is ge($I) ; $S is eq $S ; $S is escaped ; $S.startswith($S)
        ; $S.endswith(($S, $S)) ; $S.isspace() ; word.isalpha() ; $S.isdigit() ; $S.islower()
        ; $D.items is callable""",
    "L": """[$S, $S] ; $L | list + [$S] ; $L[$I:] ; $L[::$I] ; $S.split() ; $S.split($S)
        ; $S.split(none, $I) ; $S.rsplit($S, $I) ; $S.rsplit(maxsplit=1) ; $S.splitlines($B)
        ; $S.partition($S) ; $S.rpartition(',') ; $S | list ; $L | sort ; $L | sort($B, $B)
        ; $L | unique | list ; $L | reverse | list ; $L | select | list ; $L * 2 ; $D | list
        ; $L | reject('equalto', $S) | list ; $L | map('upper') | list ; $D.keys() | list
        ; $L | map('replace', $S, $S) | list ; $O | map(attribute='role') | list""",
    "N": """[$I, $I,] ; $N + $N ; range($I, $I) | list ; range($I, $I, $I)[1:] | list ; $N | sort
        ; $N | select('odd') | list ; $N | select('>', $I) | list ; $L | map('length') | list
        ; $O | map(attribute='calls.0.id', default=0) | map('int') | list""",
    "O": """$O | selectattr('role', 'equalto', 'user') | list ; $O | rejectattr('calls') | list
        ; $O | sort(attribute='n,role', reverse=$B) ; $O | unique(attribute='n') | list ; $O[::-1]
        ; $O | selectattr('calls', 'defined') | list ; $O + $O""",
    "D": """{$S: $A, $S: $A} ; {$I: $A} ; dict(a=$A) ; dict($D, b=$A) ; dict($D | items)
        ; dict($D | dictsort) ; $D.copy() ; dict($D, z=1, **$D)""",
    "A": """$S ; $I ; $R ; $B ; $L ; $N ; $O ; $D ; $S ; $D ; ($A, $A) ; [$A] ; $A if $A ; $A or $A
        ; $A and $A ; $L[$I] ; $S[$I] ; $D[$S] ; $D.get($S) ; $D.get('b', $A) ; $D.b ; $L | first
        ; $N | last ; $S | first ; $L | max ; $N | min ; $O | max(attribute='n') ; $D | dictsort
        ; $D.values() | list ; $D.items() | list ; $D | dictsort(true, reverse=true)
        ; $L | select | first ; [$A | int(5)] ; $D['items'] is mapping""",
}
LOOP_MEMBERS = "index index0 revindex revindex0 first last length previtem nextitem cycle(1,2)"
TEXTS = ["a", " ", "  ", "\n", "\n\n", "\t", " \n ", "\r\n", "é", "{ ", "}", "%}", "\u3000", "#"]
# Assigning to count tests what a global is before its assignment.
NAMES = ["x", "y", "count"]


def tables(source):
    return {kind: re.split(r"\s+; ", forms) for kind, forms in source.items()}


class Writer:
    leaves, forms = tables(LEAVES), tables(FORMS)

    def __init__(self, generator):
        self.generator, self.pick = generator, generator.choice

    def chance(self, share):
        return self.generator.random() < share

    def fill(self, form, depth):
        def inner(match):
            kind = self.pick(list(FORMS)) if self.chance(0.015) else match[1]
            found = self.expression(kind, depth)
            return found if self.chance(0.04) else f"({found})"

        return re.sub(r"\$([A-Z])", inner, form)

    def expression(self, kind, depth=2):
        if depth == 0 or self.chance(0.25):
            kind = self.pick(list(FORMS)) if kind == "A" else kind
            return self.pick(self.leaves[kind])
        return self.fill(self.pick(self.forms[kind]), depth - 1)

    def text(self):
        return "".join(self.pick(TEXTS) for _ in range(self.generator.randint(0, 3)))

    def tag(self, words, marks="%%"):
        before, after = (self.pick(["", "", "", "-", "+"]) for _ in range(2))
        after = after.strip("+") if marks == "{}" else after
        return f"{self.text()}{{{marks[0]}{before} {words} {after}{marks[1]}}}{self.text()}"

    def block(self, words, depth, in_loop=False, middle=()):
        parts = [self.tag(self.fill(w, 1)) + self.body(depth, in_loop) for w in [words, *middle]]
        return "".join(parts) + self.tag("end" + words.split()[0])

    def loop(self, depth, in_loop):
        head = self.pick(
            ["x in $L", "y in $N", "x in $O", "x, y in $D.items()", "s in $S", "x in $D"]
        )
        head += self.pick(["", "", " if x", " if ns.i < 3", " if $B"])
        member = self.tag("loop." + self.pick(LOOP_MEMBERS.split()), "{}")
        rest = self.tag("else") + self.body(depth, in_loop) if self.chance(0.3) else ""
        body = [member, self.body(depth, True)]
        self.generator.shuffle(body)
        return self.tag("for " + self.fill(head, 1)) + "".join(body) + rest + self.tag("endfor")

    def statement(self, depth, in_loop):
        name = self.pick(NAMES)
        value = "$I" if name == "count" else "$A"
        settings = [f"{name} = {value}", "s = $S", "i = $I", "x, y = $A, $A", "ns.s = $S"]
        simple = [
            lambda: self.tag(self.expression(self.pick(list(FORMS)), 3), "{}"),
            lambda: self.tag(self.expression(self.pick("SSA")), "{}"),
            lambda: self.tag(name, "{}"),
            lambda: self.tag("set " + self.fill(self.pick([*settings, "ns.i = ns.i + 1"]), 1)),
            lambda: self.tag(self.pick(["break", "continue"])) if in_loop else self.tag("{{", "##"),
        ]
        nested = [
            lambda: self.loop(depth - 1, in_loop),
            lambda: self.loop(depth - 1, in_loop),
            lambda: self.block("if $B", depth - 1, in_loop, self.pick([[], ["elif $A", "else"]])),
            lambda: self.block(f"with {name} = {value}", depth - 1, in_loop),
            lambda: self.block(
                self.pick(["set x", "set s | trim", "filter upper | trim", "generation"]), depth - 1
            ),
            lambda: self.block("macro m(a, b=[a, x])", depth - 1),
            lambda: self.tag("raw").replace("+%}", "%}") + "{{ a }}{% b" + self.tag("endraw"),
        ]
        return self.pick(nested if depth > 0 and self.chance(0.45) else simple)()

    def body(self, depth, in_loop=False):
        return "".join(self.statement(depth, in_loop) for _ in range(self.generator.randint(1, 3)))

    def template(self):
        start = "{% set ns, s, i = namespace(s='n', i=0), 's', 1 %}"
        macro = "{% macro m(a, b=count) %}<{{ a }}{{ b }}{{ x }}>{% endmacro %}"
        return self.text() + start + macro + self.body(2)
