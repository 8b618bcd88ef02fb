"""Every feature of the template language, against Jinja2 as transformers sets it up."""

import math
import random
import struct
import threading
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import jinja2
import pytest
from support.chat_templates import Chat, failure, on_one_day, reference
from support.native import SANITIZED, Status
from support.resource_limits import capped

VARIABLES = {
    "s": "  Héllo, wörld 🌍\n",
    "n": 7,
    "nothing": None,
    "xs": [3, 1, 2],
    "words": ["pear", "Apple", "fig", "apple"],
    "d": {"b": 1, "A": [1.5, None, True], "c": {"é": 'it\'s "x"\n'}},
    "tricky": {"items": "key", "pop": "key", "_hidden": 1},
    "people": [
        {"name": "Ann", "age": 31, "pet": {"kind": "cat"}},
        {"name": "bob", "age": 25, "pet": {"kind": "dog"}, "admin": True},
        {"name": "Cy", "age": 31, "pet": {"kind": "cat"}},
    ],
}

# Each line is printed as a list, so that types show too.
EXPRESSIONS = r"""
1, 1_000, 0x1F, 0o17, 0b101, 1.5, 1e3, 2.5E-7, 1_0.0_1, 9223372036854775807
true, True, false, False, none, None, missing
'a' "b" 'c', '\n\t\\\'\"\a\b\f\v\r', '\x41\u00e9\U0001F30D\101\0\q', "it's", '\u200b\xa0\U000e0001'
[], [1,], (), (1,), (1, 2), {}, {'a': {'b': 1}}, {1: 2, 1.0: 3, true: 4, none: 5, (1, 2): 6}
1 + 2 * 3 - 4, (1 + 2) * 3, 2 ** 3 ** 2, -2 ** 2, 2 ** -1, +n, --n, -xs[0], true + true, 2 ** 62
7 / 2, 6 / 3, 7 // 2, -7 // 2, 7 // -2, 7 // -1, 7 % 3, -7 % 3, 7 % -3, 6 % -3, 7 % -1
7.5 // 2, -7.5 // 2, -7.5 % 2, 6.0 % -3, 0.1 + 0.2, 1.5 * 2, 1 - 0.5, 4 ** 0.5, -0.0, 1 // 0.1
1e15, 1e16, 0.0001, 0.00001, 123456.789, 1.5e300, 5e-324, n * 1e308, n * -1e308
'a' + 'b', xs + [4], (1,) + (2,), 'ab' * 2, 2 * [1], 'a' * -1, [] * 3, 1 ~ 2.0 ~ none ~ missing
'a' + 1 ~ 2, 1 ~ 2 * 3, '<' + s | trim + '>', -n | abs, not n is none, not 1 in xs
1 < 2 < 3, 3 > 2 > 2, 1 == 1.0, 1 == true, 'a' != 'b', 2 >= 2, 2 <= 1, 9007199254740993 > 2.0 ** 53
'a' < 'B', 'é' > 'z', 'a' <= 'a', 'a' < 'ab', [1, 2] < [1, 3], [1] < [1, 0], (2,) >= (2,)
xs == [3, 1, 2], xs == (3, 1, 2), {'a': 1, 'b': 2} == {'b': 2, 'a': 1}, {'a': 1} == {'b': 1}
missing == absent, missing == none, none == none, '1' == 1, 1 > 2 > missing
'ö' in s, '' in '', 2 in xs, 5 not in xs, 'b' in d, 1 in d, 1 in missing, 1 in d.values()
0 or 'x', 'a' or missing.b, '' and missing.b, 1 and [], not {}, not 0.0, not missing, 1 or 0 and 0
1 if n else 2, 1 if nothing else 2 if n else 3, 1 if nothing
d.b, d['b'], d.c['é'], d.z, d[1], xs.0, [[1, 2]].0.1, xs[-1], xs[3], xs[-4], xs['a'], xs[true]
s[3], s[-2], s[99], nothing.a, nothing[0], n.a, d[missing], s.nope, xs.append, d.__class__
tricky.items is callable, tricky['items'], tricky.pop, tricky['pop'], tricky._hidden
d['items'] is defined, d['items']['type'], d['get']('b'), d.keys()[0]
xs[1:], xs[:-1], xs[::-1], xs[::2], xs[5:], xs[-9:9], xs[2:0:-1], xs[:], xs[none:2], (1, 2)[1:]
s[2:5], s[::-1], s[-3:], s[1::3], s[9:2:-2], s[4:2], ''[::-1], xs[9:-9:-1], xs[1:1:2]
range(3) | list, range(1, 4) | list, range(5, 0, -2) | list, range(0) | list, range(9)[2:4] | list
dict(a=1), dict(d, b=2), dict([(1, 2)]), namespace(a=1).a, namespace({'a': 2})['a'], namespace().a
strftime_now('%d %b %Y, %A%z%Z %%f é'), strftime_now(''), strftime_now('%f') | length
missing | default('x'), nothing | default('x'), '' | d('x', true), missing | d, 0 | d(boolean=true)
s | length, xs | count, d | length, missing | length, d.items() | length
s | trim, 'xxaxx' | trim('x'), 5 | trim, missing | trim, '\x1c\u3000a\x85' | trim, nothing | string
s | upper, s | lower, 'aB cD' | capitalize, "it's a (big)-dEAL" | title, 'straße ﬁ' | upper
'ΟΔΟΣ ΣΑΣ. Σ ΑΣ\'Α' | lower, 'İ' | lower, 'ǆa' | capitalize, 'ΑΣ ΑΑΣ' | title, "it's ΑΣ".title()
s | replace('l', 'L'), 'aaa' | replace('a', 'b', 2), 121 | replace(1, 3), 'éa' | replace('', '-')
'a\nb\n\nc\n' | indent, 'a\n\nb' | indent(2, true), 'a\n\nb' | indent('>', blank=true), '' | indent
'42' | int, ' -4_2 ' | int, '4.7' | int, 'x' | int, 'x' | int(5), -4.7 | int, true | int, none | int
'1.5' | float, '.5e1' | float, '5.' | float, '1e' | float(2), n | float
('-Inf' ~ missing) | float, ('nan' ~ missing) | float
-3 | abs, -1.5 | abs, 2.5 | round, 2.675 | round(2), n | round, 2.11 | round(1, 'ceil')
-0.5 | round(method='ceil'), n | round(0, 'floor')
'%s=%d%% %r' | format('a', 2.9, 'b'), '%s' % xs, '%s-%i' % (none, true), 'a' % d
'<a & "b\'>' | e, '<' | safe | escape, '<' + '>' | safe, '<' | safe + '>', '<' | safe ~ '>'
(' <' | safe | trim | upper | string)[0] + '<', ('<' | safe) * 2, 'ab' | safe | last
d | tojson, s | tojson, '<&\'>\x00\x1f\x7f\b\\' | tojson, (1, 2) | tojson, {1: 2, none: 0} | tojson
d | tojson(indent=2), [[], {}] | tojson(indent=0), xs | tojson(indent='\t'), (n * 1e308) | tojson
s | tojson(ensure_ascii=true), '\x7f' | tojson(true), d | tojson(separators=(',', ':'), sort_keys=1)
xs | first, xs | last, s | first, d | last, [] | first, missing | last, xs | select | first
'aé' | list, d | list, missing | list, xs | reverse | list, 'aé' | reverse, xs | select | reverse
xs | join, xs | join(', '), people | join('/', attribute='name'), 'ab' | join(1), d | join('-')
xs | sort, xs | sort(true), words | sort, words | sort(case_sensitive=true), words | sort(true)
people | sort(attribute='age', reverse=true) | join(attribute='name'), people | sort(attribute='x')
d | dictsort, d | dictsort(true)
{'a': 2, 'b': 1} | dictsort(by='value'), d | dictsort(reverse=true)
d | items | list, missing | items | list, words | unique | list, words | unique(true) | list
xs | min, xs | max, words | min, people | max(attribute='age'), [] | max
xs | sum, people | sum('age'), [[1], [2]] | sum(start=[]), people | unique(attribute='age') | list
words | map('upper') | list, words | map('replace', 'p', 'b') | list, nothing | map('trim') | list
people | map(attribute='pet.kind') | list, people | map(attribute='admin', default=0) | list
[[1, 2]] | map(attribute='1') | list, [[1, 2]] | map(attribute=0) | list
xs | select('odd') | list, xs | reject('>', 1) | list, [0, 1, ''] | select | list
people | selectattr('admin') | list, people | rejectattr('pet.kind', 'equalto', 'cat') | list
people | selectattr('name', 'in', ['Cy']) | list, not [] | select, 1 in xs | select
true is true, 1 is true, false is false, none is false, n is not none, n is divisibleby 7
n is odd, n is even, n is divisibleby(2), 1 is in xs, 1 is in [2], 'a' is eq 'a', n is ne 7
n is lt 8, n is le 7, n is gt 7, n is ge 7, n is lessthan 1, n is greaterthan 1
none is sameas none, 1 is sameas true, false is sameas false, 'a1' is lower, 'Aa' is upper
s.strip(), s.lstrip(), s.rstrip(), s.strip(' H\n🌍'), s.strip(none), s.strip(''), 'aa'.strip('a')
s.split(), s.split('l'), s.split(none, 1), 'a,b,,'.split(',', 2), ''.split(), ''.split(',')
s.rsplit(), s.rsplit(none, 1), 'a,b,c'.rsplit(',', maxsplit=1)
'aaa'.rsplit('aa'), ' a '.split(none, 0)
'a\r\nb\rc\u2028\n'.splitlines(), 'a\r\nb'.splitlines(true), ''.splitlines()
s.startswith('  H'), s.endswith(('x', '\n')), s.startswith('é', 3), 'a'.startswith('', 2)
s.find('l'), s.rfind('l'), s.find('z'), s.index('w')
s.rindex('l', 0, -5), s.find('l', 6), s.rfind('')
s.count('l'), 'aaa'.count('aa'), 'é'.count(''), s.count('l', 5), 'ab'.count('', 2, 1)
'a=b=c'.partition('='), 'a=b=c'.rpartition('='), 'a'.partition('='), 'a'.rpartition('=')
'abc'.removeprefix('a'), 'abc'.removesuffix('bc'), 'abc'.removeprefix('c'), ''.replace('', 'x')
s.replace('l', ''), 'aaa'.replace('a', 'b', 1), 'ab'.replace('', '-', 2), '-'.join(words)
s.upper(), s.lower(), s.title(), 'aB'.capitalize(), 'a'.islower(), '1'.islower(), 'É'.isupper()
'12'.isdigit(), ''.isdigit(), 'é'.isalpha(), 'a1'.isalpha(), 'a1'.isalnum(), ' \n'.isspace()
'{} {}'.format(1, xs), '{1}{0}{1}'.format('a', 'b'), '{{{x}}}'.format(x=none)
d.get('b'), d.get('z'), d.get('z', 0)
d.keys() | list, d.values() | list, d.items() | list, d.copy()
xs.index(1), xs.count(3), (1, 1).count(1)
""".strip().splitlines()

KINDS = (
    "missing, none, true, 1, 1.5, s, xs, (), range(1), d, d.keys(), xs|select, namespace(), range"
)
KIND_TESTS = (
    "defined undefined none boolean integer float number string mapping sequence iterable callable"
)

TEMPLATES = [
    # White space
    "",
    "a\n",
    "a\n\n",
    "a\r\nb\rc{{ 'd\r\ne' }}\r\n",
    "{ { } }} %} #} {",
    "  {% if true %}\n  a\n\t{% endif %}\n  {{ 1 }}\nb {% if true %} \nc{% endif %}",
    "a \n {%- if true -%} \n b \u3000{{- 1 -}}\xa0\n c {%- endif %}",
    "  {%+ if true +%}\n a {{+ 1 }}{% endif %}  {% if true %}b{% endif %}",
    "{% if true -%}\n  {% if true %}a{% endif %}{% endif %}\n  {% if true %}b{% endif %}",
    "a\n  {# note {{ #}\nb {#- note -#} c\n  {#+ note +#}\nd{#-#} e",
    "{% raw %}\n{{ a }}{% if %}\n  {% endraw %}\nb {%- raw -%} {# c {%- endraw -%} d",
    "{{ '}}' }}{{ {'a': {'b': 1}}}}{% set x = '%}' %}{{ x }}{{ 'a\\\nb' }}{{\n1\n-}} ",
    # Statements
    "{{ 1, 2 }} {{ nothing }} {{ missing }} {{ d }} {{ 1.0 }} {{ 'a\0b' }}",
    "{% for x in xs %}{% if x == 1 %}a{% elif x == 2 %}b{% else %}c{% endif %}{% endfor %}",
    "{% if n: %}a{% endif %}{% if 0 %}{{ n | unknown }}{% endif %}",
    "{% for k in d %}{{ k }}{% endfor %}{% for c in s %}{{ c }}|{% endfor %}",
    "{% for a, (b, c) in [(1, 'xy')] %}{{ a, b, c }}{% endfor %}",
    "{% for x in 1, 2 %}{{ x }}{% endfor %}",
    "{% for x in missing %}a{% else %}b{% endfor %}{% for x in xs %}a{% else %}b{% endfor %}",
    "{% for x in xs %}{% break %}{% else %}none finished{% endfor %}",
    "{% for x in xs %}{% for y in [] %}{% else %}{% break %}{% endfor %}a{% endfor %}",
    "{% for x in range(6) %}{% if x == 1 %}{% continue %}{% elif x == 4 %}{% break %}{% endif %}"
    "{{ x }}{% endfor %}",
    *(
        f"{{% for x in xs {condition} %}}"
        "{{ loop.index, loop.index0, loop.first, loop.last, loop.previtem, loop.nextitem }}"
        "{{ loop.revindex, loop.revindex0, loop['length'], loop.depth, loop.depth0, loop.other }}"
        "{{ loop.cycle('a', 'b') }}{% endfor %}"
        for condition in ("", "if x > 1")
    ),
    "{% for x in xs %}{% set outer = loop %}{% for y in xs if loop.first %}"
    "{{ outer.index, loop.index }}{% endfor %}{{ loop.index }}{% endfor %}",
    "{% set ns = namespace(go=1) %}{% for x in xs if ns.go %}{{ x }}"
    "{% set ns.go = 0 %}{% endfor %}",
    "{% set a, b = 1, 2 %}{% set a, b = b, a %}{{ a }}{{ b }}",
    "{% set x %} a{{ n }} {% endset %}[{{ x }}]{% set y | trim | upper %} b {% endset %}{{ y }}",
    "{% filter upper | replace('A', 'b') %}a{{ s }}{% endfilter %}",
    "a{% generation %}{% set n = 1 %}{{ n }}{% endgeneration %}{{ n }}",
    # Scopes
    "{% for x in xs %}{{ n }}{% set n = x %}{{ n }}{% endfor %}{{ n }}{{ x }}",
    "{% if true %}{% set x = 1 %}{% endif %}{{ x }}{% if false %}{% set n = 1 %}{% endif %}{{ n }}",
    "{% for x in xs %}[{{ n }}]{% endfor %}{% set n = 1 %}",
    "{% for x in xs %}[{{ n }}]{% endfor %}{% set n = n + 1 %}",
    "{% for x in xs %}[{{ n }}]{% endfor %}{% if true %}{% set n = 1 %}{% endif %}",
    "{% for x in xs %}{% for y in xs %}[{{ n }}]{% endfor %}{% set n = 1 %}{% endfor %}{{ n }}",
    "{% macro m() %}[{{ n }}]{% endmacro %}{{ m() }}{% set n = 1 %}{{ m() }}",
    "{% set ns = namespace(t=0) %}{% for x in xs %}{% set ns.t = ns.t + x %}{% endfor %}{{ ns.t }}",
    "{% set a = 'xxxx' + 'y' %}{% set b = a + '1' %}{% set c = a + '2' %}{{ a, b, c, b + b }}",
    "{% set a = xs + [0] %}{% set b = a + [1] %}{% set c = a + [2] %}{{ a, b, c }}",
    # Macros
    "{% macro m(a, b=a + 1, c=n) %}{{ a, b, c }}{% endmacro %}{{ m(1) }}{{ m(1, c=2) + m(a=0) }}",
    "{% macro m(n) %}{{ n is defined }}{% set y = 1 %}{% endmacro %}{{ m() | lower }}{{ y }}",
    "{% macro f(k) %}{{ k }}{{ f(k - 1) if k }}{% endmacro %}{{ f(60) }}",
    "{% macro m() %}{{ x }}{{ loop }}{% endmacro %}{% for x in xs %}[{{ m() }}]{% endfor %}",
    "{% for x in xs %}{% macro m() %}{{ x }}{% endmacro %}{% set f = m %}{{ f() }}{% endfor %}",
    # Unpacking and gathering arguments
    "{{ range(*[1, 9], ) | list, range(0, *(4, 2)) | list, dict(*missing), dict(z=1, **d) }}",
    "{{ s | replace(*'lL', **{'count': 1}), n is divisibleby(*[7]), '{b}{0}'.format(*d, **d) }}",
    "{% macro m(a, b=2, c=3) %}{{ a, b, c }}{% endmacro %}{{ m(c=5, *[1]) }}{{ m(**{'a': 0}) }}",
    "{% macro m(a, b=2) %}{{ a, b, varargs, kwargs }}{% endmacro %}"
    "{{ m() }}{{ m(*xs) }}{{ m(1, *xs, z=1, **d) }}{{ m(1, a=3, b=4) }}",
    "{% set kwargs = 1 %}{% macro m() %}{% for x in varargs %}{{ x, kwargs }}{% endfor %}"
    "{% endmacro %}{{ m(5, 6, k=7) }}",
    "{% macro m(varargs) %}{% set kwargs = n %}{{ varargs, kwargs }}{% endmacro %}{{ m(1) }}",
    "{% macro m() %}{% macro i() %}{{ varargs }}{% endmacro %}{{ i(2) }}{% endmacro %}{{ m(1) }}",
    *(f"{{{{ [{line}] }}}}" for line in EXPRESSIONS),
    *(
        f"{{% for x in {KINDS} %}}{{{{ x is {test} }}}}{{% endfor %}}"
        for test in KIND_TESTS.split()
    ),
]

# Jinja raises on each of these too.
ERRORS = [
    ("{{ missing.a }}", "'missing' is undefined"),
    ("{{ d.z[0] }}", "'z' is undefined"),
    ("{{ missing() }}", "'missing' is undefined"),
    ("{{ missing + 1 }}", "'missing' is undefined"),
    ("{{ missing < 1 }}", "'missing' is undefined"),
    ("{{ missing | tojson }}", "'missing' is undefined"),
    ("{{ missing | int }}", "'missing' is undefined"),
    ("{{ xs.append(1) }}", "'append' is undefined"),
    ("{{ d.update(d) }}", "'update' is undefined"),
    ("{{ s + n }}", "can't add a string and an integer"),
    ("{{ xs + (1,) }}", "can't add a list and a tuple"),
    ("{{ s < n }}", "a string and an integer have no order"),
    ("{{ -s }}", "needs a number, but got a string"),
    ("{{ n // 0 }}", "division by zero"),
    ("{{ n in s }}", "needs a string, but got an integer"),
    ("{{ 'a' in nothing }}", "none is not iterable"),
    ("{{ xs in d }}", "a list can't be a key"),
    ("{{ {xs: 1} }}", "a list can't be a key"),
    ("{{ nothing[1:] }}", "none can't be sliced"),
    ("{{ xs[::0] }}", "step of a slice is zero"),
    ("{{ n() }}", "an integer can't be called"),
    ("{{ xs | select | length }}", "an iterator has no length"),
    ("{{ xs | select | last }}", "needs a sequence"),
    ("{{ xs | select | tojson }}", "an iterator can't be written as JSON"),
    ("{{ s | items | list }}", "items needs a dict, but got a string"),
    ("{{ s | replace('a') }}", "replace needs the argument 'new'"),
    ("{{ s | trim(side=1) }}", "only 0 of these 1 arguments"),
    ("{{ s.split('') }}", "empty separator"),
    ("{{ s.index('z') }}", "did not find 'z'"),
    ("{{ xs.index(9) }}", "did not find"),
    ("{{ ','.join(xs) }}", "join needs a string, but got an integer"),
    ("{{ '%s %s' % n }}", "needs more than 1 values"),
    ("{{ '%s' % (n, n) }}", "uses 1 of 2 values"),
    ("{{ '{1}'.format(n) }}", "no value for {1}"),
    ("{{ '{'.format(n) }}", "unmatched '{'"),
    ("{{ range(100001) | length }}", "more than 100000 items"),
    ("{{ range(1, 2, 0) | length }}", "step of a range is zero"),
    ("{% for x in n %}{% endfor %}", "an integer is not iterable"),
    ("{% set a, b = xs %}", "can't unpack 3 values into 2 names"),
    ("{% set d.a = 1 %}", "only a namespace can have 'a' set, but 'd' is a dict"),
    ("{% macro m(a) %}{% endmacro %}{{ m(1, a=2) }}", "only 1 of these 2 arguments"),
    ("a\n\n{{ 1 +\n }}", "line 4: expected an expression, but found '}}'"),
    ("{# \n #}{{ 'a\nb' }}\n{{ 1 + none }}", "line 4: can't add an integer and none"),
    ("\n{{ 1\n", "line 2: '{{' is never closed by '}}'"),
    ("\n{{ 'a }}\n\n", "line 2: a string is never closed"),
    ("{# a", "'{#' is never closed"),
    ("{% raw %}a", "'raw' is never closed"),
    ("{% if n %}\na", "expected 'endif' for the block on line 1, but found the end"),
    ("{% for x in xs %}{% endif %}", "expected 'endfor' for the block on line 1, but found endif"),
    ("{% else %}", "'else' belongs to no block"),
    ("{% break %}", "'break' must be directly inside a loop"),
    ("{{ (1] }}", "expected ')', but found ']'"),
    ("{{ dict(a=1, 2) }}", "expected another named argument"),
    ("{{ range(*xs, 2) }}", "expected another named argument"),
    ("{{ range(*xs, *xs) }}", "expected another named argument"),
    ("{{ dict(**d, a=1) }}", "expected ')', but found 'a'"),
    ("{{ range(*n) }}", "an integer is not iterable"),
    ("{{ dict(**xs) }}", "** needs a dict, but got a list"),
    ("{{ dict(**missing) }}", "'missing' is undefined"),
    ("{{ dict(**{1: 2}) }}", "a key of ** needs a string"),
    ("{{ dict(b=1, **d) }}", "the argument 'b' is given twice"),
    ("{% macro m() %}{{ varargs }}{% endmacro %}{{ m(1, a=2) }}", "only 1 of these 2 arguments"),
    ("{% macro m() %}{% set kwargs = kwargs %}{% endmacro %}{{ m(a=2) }}", "only 0 of these 1"),
    ("{{ n ? 1 }}", "unexpected character '?'"),
    ("{{ '\\x4' }}", "an escape has 1 digits, but needs 2"),
]

# Jinja renders each of these.
REFUSALS = [
    ("{% with a = 1 %}{% endwith %}", "the tag 'with'"),
    ("{% block a %}{% endblock %}", "the tag 'block'"),
    ("{% for x in xs recursive %}{% endfor %}", "a recursive loop"),
    ("{% for x in xs %}{{ loop.changed(x) }}{% endfor %}", "'changed' of a loop"),
    ("{% macro m() %}{{ caller }}{% endmacro %}", "a macro that uses 'caller'"),
    ("{{ s | wordwrap }}", "the filter 'wordwrap'"),
    ("{{ words | map('center') | list }}", "the filter 'center'"),
    ("{{ s is escaped }}", "the test 'escaped'"),
    ("{{ s is sameas s }}", "'sameas' on a string"),
    ("{{ s.zfill is defined }}", "'zfill' of a string"),
    ("{{ (s | safe).replace('a', '<') }}", "'replace' of a string marked by `safe`"),
    ("{{ s | indent('>' | safe) }}", "an indentation marked by `safe`"),
    ("{{ joiner is defined }}", "'joiner'"),
    ("{{ d.keys() }}", "printing a view of a dict"),
    ("{{ d.keys() == d.keys() }}", "comparing a view of a dict"),
    ("{% set g = xs | select %}{{ g | first }}{{ g | first }}", "reading an iterator twice"),
    ("{{ '%5d' % n }}", "the format at '%5d'"),
    ("{{ '{:>3}'.format(n) }}", "the format {:>3}"),
    ("{{ 2 ** 64 }}", "more than 64 bits"),
    ("{{ 9223372036854775807 + 1 }}", "more than 64 bits"),
    ("{{ 9223372036854775808 }}", "more than 64 bits"),
    ("{{ 1e30 | int }}", "more than 64 bits"),
    ("{{ '٣' | int }}", "U+0663"),
    ("{{ '²'.isdigit() }}", "U+00B2"),
    ("{{ 'ß' | capitalize }}", "U+00DF"),
    ("{{ 1.5 | round(none) }}", "rounding to none places"),
    ("{{ 15 | round(-1) }}", "rounding to -1 places"),
    ("{{ people | sort(attribute='age,name') }}", "several attributes"),
    ("{{ '\\N{EN DASH}' }}", "the escape at '\\N"),
]

FOREVER = "{% set r = range(100000) %}{% for a in r %}{% for b in r %}BODY{% endfor %}{% endfor %}"
NESTED = (
    "{% set ns = namespace(x=[]) %}{% for i in range(COUNT) %}{% set ns.x = ITEM %}{% endfor %}"
)
DEEP_LIST = NESTED.replace("COUNT", "5000").replace("ITEM", "[ns.x]")
WIDE_LIST = NESTED.replace("COUNT", "99").replace("ITEM", "[ns.x, ns.x]")

LIMITS = {
    "endless loop": ("{% set t = 'a' * 99999 %}" + FOREVER.replace("BODY", "{{ t < t }}"), "steps"),
    "idle loop": (FOREVER.replace("BODY", ""), "steps"),
    "doubling value compared": (WIDE_LIST + "{{ ns.x == ns.x }}", "steps"),
    "long range": ("{{ range(100001) | length }}", "more than 100000 items"),
    "endless output": (FOREVER.replace("BODY", "x" * 1000), "a text of more than"),
    "endless macro": ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "levels deep"),
    "doubling text": (
        NESTED.replace("COUNT", "99").replace("ITEM", "ns.x ~ ns.x"),
        "a text of more than",
    ),
    "huge text": ("{{ 'ab' * 9223372036854775807 }}", "a text of more than"),
    "huge list": ("{{ [1] * 9223372036854775807 }}", "bytes of memory"),
    "deep list printed": (DEEP_LIST + "{{ ns.x }}", "levels deep"),
    "deep list as JSON": (DEEP_LIST + "{{ ns.x | tojson }}", "levels deep"),
    "deep list compared": (DEEP_LIST + "{{ ns.x == ns.x }}", "levels deep"),
    "parentheses": ("{{ " + "(" * 50000 + " }}", "levels deep"),
    "signs": ("{{ " + "- " * 50000 + "1 }}", "levels deep"),
    "negations": ("{{ " + "not " * 50000 + "1 }}", "levels deep"),
    "filters": ("{{ 1" + "|abs" * 50000 + " }}", "levels deep"),
    "blocks": ("{% if 1 %}" * 50000, "levels deep"),
    "targets": ("{% set " + "(" * 50000 + " %}", "levels deep"),
    "long source": ("x" * (2**20 + 1), "has 1048577 bytes; the limit is 1048576"),
}


@pytest.fixture(scope="module")
def render(tmp_path_factory):
    chat = Chat(tmp_path_factory.mktemp("model"))
    return lambda template, variables=VARIABLES: chat.render(
        chat_template=template, chat_template_kwargs=variables
    )


def jinja(template, variables=VARIABLES):
    return reference(template, chat_template_kwargs=variables)


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@pytest.mark.parametrize("template", TEMPLATES)
def test_renders_as_jinja_does(render, template):
    ours, theirs = on_one_day(lambda: (render(template), jinja(template)))
    assert ours == theirs


@pytest.mark.parametrize(("template", "message"), ERRORS)
def test_fails_where_jinja_does(render, template, message):
    with pytest.raises(
        (jinja2.TemplateError, ArithmeticError, LookupError, SyntaxError, TypeError, ValueError)
    ):
        jinja(template)
    found = failure(lambda: render(template))
    assert found.startswith("chat_template, line ")
    assert message in found


@pytest.mark.parametrize(("template", "name"), REFUSALS)
def test_what_is_not_supported_is_refused_by_name(render, template, name):
    jinja(template)
    assert name in failure(lambda: render(template), Status.UNSUPPORTED)


@pytest.mark.parametrize("case", LIMITS)
def test_a_runaway_template_meets_a_limit(render, case):
    template, message = LIMITS[case]

    def check():
        threading.stack_size((8192 if SANITIZED else 512) * 1024)  # a sanitizer's frames are larger
        with ThreadPoolExecutor(1) as pool:
            assert message in pool.submit(failure, lambda: render(template)).result()

    capped(check, mebibytes=512 + 32)


def test_gathering_text_in_a_loop_stays_within_the_memory_limit(render):
    template = (
        "{% set ns = namespace(text='', list=[]) %}{% for i in range(20000) %}"
        "{% set ns.text = ns.text + 'x' * 100 ~ i %}{% set ns.list = ns.list + [i] %}"
        "{% endfor %}{{ ns.text | length }} {{ ns.list | sum }}"
    )
    length = sum(100 + len(str(i)) for i in range(20000))
    assert render(template) == f"{length} {sum(range(20000))}"


def test_floats_print_as_in_python(render):
    generator = random.Random(1)
    numbers = list(struct.unpack("2000d", generator.randbytes(16000)))
    numbers += [round(generator.random() * 10**power, 6) for power in range(-6, 20)]
    numbers += [2.0**power for power in range(-1074, 1024)]
    numbers = [number for number in numbers if math.isfinite(number)]
    printed = render("{{ numbers | join(' ') }}", {"numbers": numbers})
    assert printed.split() == [repr(number) for number in numbers]


def test_every_character_behaves_as_in_python(render):
    # Only characters that every Unicode release since 3.2 has, so that versions don't matter.
    old = unicodedata.ucd_3_2_0
    text = "".join(c for c in map(chr, range(0x10000)) if old.category(c) not in ("Cn", "Cs"))
    template = (
        "{% for c in text %}{{ c, c.upper(), c.lower(), c.strip(), c.isalnum() }}\n{% endfor %}"
    )
    for c, line in zip(text, render(template, {"text": text}).splitlines(), strict=True):
        assert line == repr((c, c.upper(), c.lower(), c.strip(), c.isalnum()))
