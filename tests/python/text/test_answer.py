"""Splitting an answer into reasoning, content and tool calls."""

import itertools
import json
import random
import re

import pytest
from support.chat_templates import Chat, assistant, failure, user
from support.markup import JSON_TEMPLATE, MARKUP_TEMPLATE, PLAIN_TEMPLATE, TOOLS, Parser
from support.native import Status
from support.resource_limits import capped

WEATHER = '<tool_call>\n{"name": "weather", "arguments": {"city": "Bern"}}\n</tool_call>'
OPEN_CALL = '<tool_call>{"name": "a", "arguments": {"b": "'
CALLED = ("weather", {"city": "Bern"})


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return Chat(tmp_path_factory.mktemp("untemplated"))


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def parse(chat, text, **request):
    """The whole answer, which must be what it is when it comes byte by byte."""
    parser = Parser(chat, answers=2, **{"tools": TOOLS} | request)
    whole = parser.feed(text.encode(), last=True)
    for byte in text.encode():
        parser.feed(bytes([byte]), index=1)
    assert parser.feed(b"", last=True, index=1) == whole
    calls = [(name, strict_json(arguments)) for name, arguments in whole[2]]
    return whole[0].decode(), whole[1].decode(), calls


def markup(name="weather", **values):
    parameters = "".join(
        f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in values.items()
    )
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<think>\nWhy?\n\nSo.\n</think>\n\n Yes.\n", ("Why?\n\nSo.", " Yes.\n", [])),
        ("\n<think></think>Yes", ("", "Yes", [])),
        ("<think>\nCut short\n</thi", ("Cut short\n</thi", "", [])),
        ("\n<thin", ("", "\n<thin", [])),
        ("Not first: <think>a</think>", ("", "Not first: <think>a</think>", [])),
        (f"<think>So\n{WEATHER}\n</think>Done", ("So", "Done", [CALLED])),
        (f"<think>{OPEN_CALL}</think>c", (OPEN_CALL, "c", [])),
        ('<think><tool_call>{"name": ?</think>', ('<tool_call>{"name": ?', "", [])),
        (f"<think>\nAsk.\n</think>\n\n{WEATHER}\n{WEATHER}\n", ("Ask.", "", [CALLED, CALLED])),
        (f"Before.\n{WEATHER}\nAfter.\n", ("", "Before.\nAfter.\n", [CALLED])),
        ('<tool_call>{"name":"clock"}</tool_call>', ("", "", [("clock", {})])),
        (
            '<tool_call>{"arguments": {"a": "</tool_call>\\"}"}, "name": "new"}</tool_call>',
            ("", "", [("new", {"a": '</tool_call>"}'})]),
        ),
        (f'<tool_call>{{"name": "open\n{WEATHER}', ("", '<tool_call>{"name": "open', [CALLED])),
    ],
)
def test_an_answer_is_split(chat, text, expected):
    assert parse(chat, text, chat_template=JSON_TEMPLATE) == expected


@pytest.mark.parametrize(
    "inside",
    [
        *["", "weather", "{}", '{"name": ""}', '{"name": 3}', '{"name": "a", "name": "b"}'],
        *['{"name": "a", "parameters": {}}', '{"name": "a", "arguments": []}', '{"name": "a"} x'],
        *[
            f'{{"name": "a", "arguments": {{"x": {value}}}}}'
            for value in [
                "NaN",
                "01",
                "1.",
                "'x'",
                '"\n"',
                '"\\x"',
                '"\\u12"',
                "[1,]",
                "tru",
                "{1:2}",
            ]
        ],
        '{"name": "a", "arguments": {"x": ' + "[" * 100 + "]" * 100 + "}}",
    ],
)
def test_a_malformed_call_stays_content(chat, inside):
    text = f"So: \n<tool_call>\n{inside}\n</tool_call>\n"
    assert parse(chat, text, chat_template=JSON_TEMPLATE) == ("", text, [])


def test_markup_with_a_long_name_or_one_that_runs_on_stays_content(chat):
    for text in markup(**{"k" * 257: 1}), markup("k" * 257), markup('a"'), markup("a\n<b"):
        assert parse(chat, text, chat_template=MARKUP_TEMPLATE) == ("", text, [])


@pytest.mark.parametrize(
    ("template", "whole"), [(JSON_TEMPLATE, WEATHER), (MARKUP_TEMPLATE, markup(city="Bern"))]
)
def test_a_call_that_is_cut_short_anywhere_stays_content(chat, template, whole):
    before_stop = whole.removesuffix("</tool_call>")
    for text in whole, before_stop:
        assert parse(chat, text, chat_template=template) == ("", "", [CALLED])
    for end in range(len(before_stop) - 1):
        assert parse(chat, whole[:end], chat_template=template) == ("", whole[:end], [])


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        *[
            ("city", text, text)
            for text in ["7", "True", '"a"', "", "\n two\nlines \n", "</tool_call>"]
        ],
        *[
            ("days", "7", 7),
            ("days", " -7 ", -7),
            ("days", "7 or 8", "7 or 8"),
            ("days", "[]", "[]"),
        ],
        *[("scale", "1e-3", 0.001), ("scale", "NaN", "NaN"), ("unknown", "7", "7")],
        *[("hourly", "True", True), ("hourly", "false", False), ("hourly", "1", "1")],
        *[("at", '[1, "é"]', [1, "é"]), ("at", "[1,", "[1,"), ("more", '{"a": {}}', {"a": {}})],
        *[("note", "None", None), ("note", "7", "7"), ("either", "7", 7), ("either", "null", None)],
        *[("unit", '{"a": 1}', {"a": 1}), ("unit", "C", "C")],
    ],
)
def test_markup_is_typed_by_the_schema(chat, key, written, value):
    _, content, calls = parse(chat, markup(**{key: written}), chat_template=MARKUP_TEMPLATE)
    assert json.dumps([content, calls]) == json.dumps(["", [("weather", {key: value})]])


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"$ref": "#/$defs/count"}, "7", 7),
        ({"$ref": "#/$defs/word"}, "[7]", "[7]"),
        ({"$ref": "#/$defs/loop"}, "7", 7),
        ({"allOf": [{"type": ["integer", "string"]}, {"type": "string"}]}, "7", "7"),
        ({"anyOf": [{"$ref": "#/$defs/count"}, {"type": "null"}]}, "7", 7),
        ({"enum": [1, 2]}, "2", 2),
        ({"enum": ["1", "2"]}, "2", "2"),
        ({"const": True}, "True", True),
        ({"type": "string", "nullable": True}, "null", None),
        ({"type": "integer"}, "None", None),
        ({"type": "float"}, "1.5", 1.5),
        ({"type": "List[int]"}, "[1]", [1]),
        ({"items": {}}, "['it\\'s', None, '\\xe9\\U0001f600']", ["it's", None, "é😀"]),
        ({"description": "Anything"}, '{"a": 1}', {"a": 1}),
    ],
)
def test_any_way_to_write_a_schema_types_the_value(chat, schema, written, value):
    loop = {"anyOf": [{"$ref": "#/$defs/loop"}] * 2}
    shared = {"$defs": {"count": {"type": "integer"}, "word": {"type": "string"}, "loop": loop}}
    named = {"properties": {"x": schema}}
    for parameters in named, {"allOf": [named]}, {"additionalProperties": schema}:
        tools = [{"function": {"name": "weather", "parameters": parameters | shared}}]
        calls = parse(chat, markup(x=written), chat_template=MARKUP_TEMPLATE, tools=tools)[2]
        assert json.dumps(calls) == json.dumps([("weather", {"x": value})])


def test_a_call_survives_one_missing_tag_and_never_swallows_the_next(chat):
    both = markup(city="Bern", days=3) + "\n" + markup(days=4)
    calls = [("weather", {"city": "Bern", "days": 3}), ("weather", {"days": 4})]
    for tag in re.finditer("</parameter>\n|<tool_call>\n|\n</tool_call>", both):
        text = both[: tag.start()] + both[tag.end() :]
        assert parse(chat, text, chat_template=MARKUP_TEMPLATE) == ("", "", calls), text
    text = "<tool_call>\n<function=weather>\n<parameter=city>\nBern\n" + markup(days=4)
    assert parse(chat, text, chat_template=MARKUP_TEMPLATE) == ("", text, [])


def test_arguments_stream_and_close_only_with_a_whole_call(chat):
    parser = Parser(chat, chat_template=MARKUP_TEMPLATE, tools=TOOLS)
    for piece, arguments in [
        (b'<tool_call>\n<function=weather>\n<parameter=note>\nA "b\n', b'{"note": "A \\"b'),
        (b"</parameter>\n<parameter=days>\n1", b'{"note": "A \\"b", "days": '),
        (b"2\n</parameter>\n", b'{"note": "A \\"b", "days": 12'),
    ]:
        assert parser.feed(piece) == (b"", b"", [])
        assert parser.streamed() == [("weather", arguments, False, False)]
    assert parser.feed(b"Oops")[1].startswith(b"<tool_call>")
    parser.feed(markup("clock").encode())
    assert parser.streamed() == [("weather", arguments, True, False), ("clock", b"{}", True, True)]


def test_markup_that_the_template_or_the_request_does_not_know_passes_through(chat):
    text = f"\n<think>\na\n</think>\n\n{WEATHER}\n"
    assert parse(chat, text, chat_template=PLAIN_TEMPLATE, tool_choice="none") == ("", text, [])
    refusal = failure(lambda: parse(chat, text, chat_template=PLAIN_TEMPLATE), Status.UNSUPPORTED)
    assert "the request has tools" in refusal
    for request in [{"tools": []}, {"tool_choice": "none"}, {"chat_template": MARKUP_TEMPLATE}]:
        request = {"chat_template": JSON_TEMPLATE} | request
        assert parse(chat, text, **request) == ("a", f"{WEATHER}\n", [])


def test_the_prompt_decides_where_the_answer_starts(chat):
    def after(text, **request):
        return parse(chat, text, chat_template=JSON_TEMPLATE, **request)[:2]

    assert after("\na\n</think>\nb", chat_template_kwargs={"opening": "<think>"}) == ("a", "b")
    closed = {"opening": "<think>\n\n</think>\n\n"}
    assert after("<think>a", chat_template_kwargs=closed) == ("", "<think>a")
    begun = [user("Hi"), assistant("It", reasoning_content="So")]
    assert after("<think>a", messages=begun, continue_final_message=True) == ("", "<think>a")
    thinking = {"messages": begun, "continue_final_message": "reasoning_content"}
    assert after("\na</think>b", **thinking) == ("\na", "b")


def test_only_what_may_be_markup_is_held_back(chat):
    parser = Parser(chat, chat_template=JSON_TEMPLATE, tools=TOOLS)
    assert parser.feed(b"<think>a<b\n</") == (b"a<b", b"", [])
    assert parser.feed(b"think>c <tool") == (b"a<b", b"c", [])
    assert parser.feed(b"_call> is a tag")[1] == b"c <tool_call> is a tag"
    assert parser.feed(WEATHER[:-1].encode())[2] == []
    assert parser.feed(b">")[2] == [("weather", '{"city": "Bern"}')]


@pytest.mark.parametrize("opening", ["", "<think>a", "a", "<tool_call>", '<tool_call>{"name": "'])
def test_endless_blanks_are_not_scanned_again_for_each_piece(chat, opening):
    """A model that has collapsed in training writes such answers."""
    parser = Parser(chat, chat_template=JSON_TEMPLATE, tools=TOOLS)
    blank, count = b"\n" if opening == "<think>a" else b" ", 20_000

    def check():
        parser.push(opening.encode() + blank * 4_000_000)
        for _ in range(count):
            parser.push(blank)
        assert b"".join(parser.feed(b"b", last=True)[:2]).endswith(blank * count + b"b")

    capped(check, mebibytes=128)


FRAGMENTS = [
    *["<think>", "</think>", "<tool_call>", "</tool_call>", "<function=weather>", "</function>"],
    *["<parameter=days>", "</parameter>", '{"name": "a"', '"arguments": {', "}", '"', ",", "\\"],
    *["\n", "\n\n", " ", "<", "</", "7", "é", "word", "\0", WEATHER, markup(days=3, city="x")],
]


@pytest.mark.parametrize("template", [JSON_TEMPLATE, MARKUP_TEMPLATE], ids=["json", "markup"])
def test_any_chunking_gives_the_whole_and_loses_nothing(chat, template):
    generator, with_calls = random.Random(5), 0
    for _ in range(1500):
        parts = generator.choices(FRAGMENTS, k=generator.randrange(14))
        text = "".join(["<think>"] * generator.randrange(2) + parts).encode()
        parser = Parser(chat, answers=2, chat_template=template, tools=TOOLS)
        whole = parser.feed(text, last=True)
        cuts = sorted(generator.choices(range(len(text) + 1), k=generator.randrange(20)))
        for start, end in itertools.pairwise([0, *cuts, len(text)]):
            so_far = parser.feed(text[start:end], index=1)
            assert [all[: len(part)] for part, all in zip(so_far, whole, strict=True)] == [*so_far]
        assert parser.feed(b"", last=True, index=1) == whole, text

        reasoning, content, calls = whole
        with_calls += bool(calls)
        for _, arguments in calls:
            assert isinstance(strict_json(arguments), dict)
        if not calls:
            bare = re.sub(rb"\A\s*<think>(.*?)(?:</think>|\Z)", rb"\1", text, flags=re.S)
            assert re.sub(rb"\s", b"", reasoning + content) == re.sub(rb"\s", b"", bare), text
    assert with_calls > 100


def test_a_parser_refuses_misuse(chat):
    parser = Parser(chat, chat_template=PLAIN_TEMPLATE)
    assert "no answer 1" in failure(lambda: parser.feed(b"a", index=1))
    assert parser.feed(b"a", last=True) == parser.feed(b"")
    assert "has ended" in failure(lambda: parser.feed(b"b"))
    assert "0 answers" in failure(lambda: Parser(chat, answers=0, chat_template=PLAIN_TEMPLATE))
