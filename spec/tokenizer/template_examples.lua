-- Templates, each with what Jinja 3.1 renders when set up as in transformers. They seed the fuzzer too.
return {
  { "a\n  {% if 1 %}\n b\n  {%+ endif +%}\n c {#- d #}\n {{- 1 -}} \n e\n", "a\n b\n  \n c1e" },
  { "  {# a #}\n  {{ 1 }}\n{% raw %}\n{{ b }}\n  {% endraw %}\r\nc", "  1\n\n{{ b }}\nc" },
  {
    [[{{ 'a\n\x41\u00e9\101\d' "b" }} {{ {'a': {'b': 1}} }} {{ (1,) }} {{ [none, true, "it's", '\xa0é'] }}]],
    "a\nAéA\\db {'a': {'b': 1}} (1,) [None, True, \"it's\", '\\xa0é']",
  },
  {
    "{{ 7 / 2 }} {{ 4 / 2 }} {{ -7 // 2 }} {{ -7 % 3 }} {{ 2 ** 3 ** 2 }} {{ 1e16 }} {{ 0.1 + 0.2 }} {{ 1e-5 }}",
    "3.5 2.0 -4 2 64 1e+16 0.30000000000000004 1e-05",
  },
  {
    "{{ 1 ~ 2 * 3 }} {{ 'ab' * 2 }} {{ [1] + [2] * 2 }} {{ -1|abs }} {{ true + 1 }} {{ 1_000 }}",
    "16 abab [1, 2, 2] 1 2 1000",
  },
  {
    "{{ 1 < 2 < 2 }} {{ 1 == 1.0 }} {{ [1, 2] < [1, 3] }} {{ 'a' not in 'b' }} {{ {'a': 1} == {'a': true} }}",
    "False True True True True",
  },
  { "{{ 0 or '' or 'a' }} {{ 1 and [] }} {{ not x }} {{ 'a' if x }} {{ 1 if x else 2 if y else 3 }}", "a [] True  3" },
  {
    "{{ x }}{{ x|length }} {{ x|default(false) }} {{ ''|d('a', true) }} {{ none.a is defined }} {{ [1][5] }}",
    "0 False a False ",
  },
  {
    "{{ 'aéb'[1] }} {{ 'aéb'[::-1] }} {{ 'abc'[-2:] }} {{ [1, 2, 3][:-1] }} {{ [[1, 2]].0.1 }} {{ 'é'|length }}",
    "é béa bc [1, 2] 2 1",
  },
  {
    "{{ {'items': 1}['items'] }} {{ {'items': 1}.items()|list }} {{ {'a': false}.get('a', 1) }} {{ {}.get(1) }}",
    "1 [('items', 1)] False None",
  },
  {
    "{{ ' a  b c '.split() }} {{ ' a b c '.split(none, 1) }} {{ 'a,b,c'.rsplit(',', 1) }} {{ 'éaé'.strip('é') }}",
    "['a', 'b', 'c'] ['a', 'b c '] ['a,b', 'c'] a",
  },
  {
    "{{ 'ab'.startswith(('x', 'a')) }} {{ 'ab'.endswith('') }} {{ 'éa'.find('a') }} {{ 'ab'.replace('', '-') }}",
    "True True 1 -a-b-",
  },
  {
    [[{{ 'a b-c'|title }} {{ "it's".title() }} {{ 'aB'|capitalize }} {{ 'É'|lower }} {{ '\u3000a '|trim }}]],
    "A B-C It'S Ab é a",
  },
  {
    "{{ '%s %02d %.1f%%' % ('a', 1, 2) }} {{ '{}{{{a}}}'.format(1, a=2) }} {{ '%r'|format('a') }}",
    "a 01 2.0% 1{2} 'a'",
  },
  {
    [[{{ 'a\n\nb'|indent(2, true) }} {{ 'a\r\nb\n'.splitlines() }} {{ '-'.join('ab') }} {{ '12'.isdigit() }}]],
    "  a\n\n  b ['a', 'b'] a-b True",
  },
  { [[{{ '<' + '<'|safe + '"' }} {{ '<'|e }} {{ '<'|safe ~ '<' }}]], "&lt;<&#34; &lt; <<" },
  { "{{ '3.7'|int }} {{ 'a'|int(5) }} {{ '2'|float }} {{ 2.5|round }} {{ 0.126|round(2) }}", "3 5 2.0 2.0 0.13" },
  {
    [[{{ {'b': [1.0, none], 'a': {}, 1: '<é\n'}|tojson }} {{ '😀'|tojson(ensure_ascii=true) }}]],
    [[{"b": [1.0, null], "a": {}, "1": "<é\n"} "\ud83d\ude00"]],
  },
  {
    "{{ {'b': [1], 'a': []}|tojson(indent=1, sort_keys=true) }} {{ {'a': [1, 2]}|tojson(separators=(',', ':')) }}",
    '{\n "a": [],\n "b": [\n  1\n ]\n} {"a":[1,2]}',
  },
  {
    "{{ ['b', 'A', 'a']|sort }} {{ {'b': 1, 'a': 2}|dictsort }} {{ ['a', 'A']|unique|list }} {{ [1, 3]|max }}",
    "['A', 'a', 'b'] [('a', 2), ('b', 1)] ['a'] 3",
  },
  {
    "{{ [1, 2]|sum }} {{ [1, 2]|reverse|first }} {{ 'ab'|last }} {{ [{'a': 1}, {'a': 2}]|join(',', 'a') }}",
    "3 2 b 1,2",
  },
  { "{{ [{'a': {'b': 1}}, {'a': {}}]|map(attribute='a.b', default=0)|map('string')|list }}", "['1', '0']" },
  {
    "{{ [{'a': 1}, {}]|selectattr('a', 'equalto', 1)|list }} {{ [0, 1, 2]|select|reject('odd')|list }}",
    "[{'a': 1}] [2]",
  },
  { "{% set g = [1]|select %}{{ g|list }} {{ g|list }} {{ 1 if g else 0 }}", "[1] [] 1" },
  {
    "{{ 1 is number }} {{ 'a' is iterable }} {{ {} is not sequence }} {{ 4 is divisibleby 2 }} {{ 1 is in [1] }}",
    "True True False True True",
  },
  { "{% set a = 1 %}{% for i in range(2) %}{{ a }}{% set a = 2 %}{{ a }}{% endfor %}{{ a }}", "12121" },
  { "{% set n = namespace(a=0) %}{% for i in range(5, 0, -2) %}{% set n.a = n.a + i %}{% endfor %}{{ n.a }}", "9" },
  { "{% for a in 'abc' if a != 'b' %}{{ loop.index }}{{ loop.last }}{{ loop.previtem }}{% endfor %}", "1False2Truea" },
  {
    "{% for a, (b, c) in [(1, 'xy')] %}{{ c }}{{ loop.cycle(1, 2) }}{% endfor %}",
    "y1",
  },
  { "{% for a in x %}{% else %}-{% endfor %} {{ [1, 2].index(2) }}", "- 1" },
  {
    "{% for i in range(9) %}{% if i == 1 %}{% continue %}{% elif i == 3 %}{% break %}{% endif %}{{ i }}{% endfor %}",
    "02",
  },
  { "{% macro f(n, s='.') %}{{ n ~ s ~ f(n - 1, s=s) if n }}{% endmacro %}{{ f(2) }}{{ f(1, '!') }}", "2.1.1!" },
  { "{% set a | upper %}b{{ 1 }}{% endset %}{% filter trim|replace('B', 'c') %} {{ a }} {% endfilter %}", "c1" },
  { "{% set a, b = 1, 2 %}{{ dict({'a': a}, b=b) }}", "{'a': 1, 'b': 2}" },
}
