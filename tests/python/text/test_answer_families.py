"""Every family's markup: what its template writes, by Jinja2, is read back."""

import importlib.util
import json
import random
import re
from pathlib import Path

import jinja2
import jsonschema
import pytest
from support.chat_templates import Chat, assistant, model, reference, tool_call, tool_result, user
from support.markup import PROPERTIES, Parser
from support.native import BerthError

TEXT = 'Zürich\'s "7" <b>\\n\n{x}, y'
ARGUMENTS = {"city": TEXT, "note": "7", "days": -3, "scale": 0.5, "hourly": True}
ARGUMENTS |= {"at": [1.5, "x", None], "more": {"a": {"b": False}}}
SCHEMA = {key: {"description": "A value"} | PROPERTIES[key] for key in ARGUMENTS}
SCHEMA["note"] = SCHEMA["city"]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "A tool",
            "parameters": {"type": "object", "properties": properties, "required": []},
        },
    }
    for name, properties in [("weather", SCHEMA), ("clock", {})]
]
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
# These name `tool_calls`, but write none.
SILENT = ("deepseek_r1_distill", "deepseekv3_v3", "mistral_v2")
# These put a string between quotes without escaping it, so no reader can find its end.
UNESCAPED = {"lfm2_2_5", "lfm2_2_5_v2", "lfm2_2_5_vl_v2"}


def read(chat, prompt, text, **request):
    """The answer, which must be the same whole, byte by byte, and in random pieces."""
    parser, data = Parser(chat, 3, prompt, **{"tools": TOOLS} | request), text.encode()
    whole, generator = parser.feed(data, last=True), random.Random(len(data))
    for index, longest in [(1, 1), (2, 40)]:
        at = 0
        while at < len(data):
            parser.push(data[at : (at := at + generator.randint(1, longest))], index=index)
        assert parser.feed(b"", last=True, index=index) == whole
        assert parser.streamed(index) == parser.streamed()
    calls = [(name, json.loads(arguments)) for name, arguments in whole[2]]
    return whole[0].decode(), whole[1].decode(), calls


def written_turn(source, calls):
    """The prompt, the turn that follows it, and those of the calls that the template writes."""
    prompt = reference(source, [user("QUESTION")], tools=TOOLS, **TOKENS)
    for some, spell in [(calls, dict), (calls, json.dumps), (calls[:1], dict)]:
        made = [tool_call(spell(arguments), name) for name, arguments in some]
        messages = [user("QUESTION"), assistant("", reasoning_content="Hm.", tool_calls=made)]
        try:
            text = reference(source, messages, tools=TOOLS, add_generation_prompt=False, **TOKENS)
        except (jinja2.TemplateError, TypeError):
            continue
        # Only the prompt may open the reasoning, or close it.
        tail = prompt.rpartition("QUESTION")[2]
        opening = re.split(r"</?think>|<\|channel>", tail)[0]
        turn = text.rpartition("QUESTION")[2]
        assert turn.startswith(opening)
        turn = re.sub(r"^</think>|^<think></think>", "", turn.removeprefix(opening))
        return opening, turn, [call for call in some if call[0] in turn]
    return prompt, "", []


def check_round_trips(paths, tmp_path):
    checked = 0
    for path in paths:
        source = path.read_text(encoding="utf-8")
        if "tool_calls" not in source:
            continue
        plain = path.stem.removesuffix("_training") in UNESCAPED
        calls = [("weather", ARGUMENTS | ({"city": "Bern"} if plain else {})), ("clock", {})]
        prompt, turn, written = written_turn(source, calls)
        if not written:
            assert path.stem.startswith(SILENT), path.name
            continue
        chat = model(tmp_path, {"chat_template.jinja": source})
        reasoning, content, found = read(chat, prompt, turn)
        assert json.dumps(found, sort_keys=True) == json.dumps(written, sort_keys=True), path.name
        assert reasoning == ("Hm." if "Hm." in turn else ""), path.name
        # All that is left is the token that ends the turn.
        assert re.fullmatch(
            r"\s*(<[^<>]*(end|eot|turn|_response|/s|/assistant)[^<>]*>\s*)*", content
        ), path.name
        checked += 1
    return checked


def test_calls_that_trls_templates_write_are_read_back(tmp_path):
    folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    # A training template is its original with marks for the loss.
    paths = [path for path in sorted(folder.glob("*.jinja")) if "_training" not in path.name]
    assert check_round_trips(paths, tmp_path) >= 70


def test_calls_that_published_templates_write_are_read_back(public_data, tmp_path):
    assert check_round_trips(sorted((public_data / "templates").glob("*.jinja")), tmp_path) >= 13


CALL = '{"name": "weather", "arguments": {"days": 3}}'
HARMONY = "<|channel|><|message|>functions."
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
GRANITE = "<|start_of_role|><|tool_call|><think></think><response></response>"
LLAMA = '<|start_header_id|>"parameters": '
KIMI = "<|tool_call_argument_begin|>"


def dsml(outer):
    value = '<｜DSML｜parameter name="days" string="false">3</｜DSML｜parameter>'
    call = f'<｜DSML｜invoke name="weather">\n{value}\n</｜DSML｜invoke>'
    return f"<｜DSML｜{outer}>\n{call}\n</｜DSML｜{outer}>"


@pytest.mark.parametrize(
    ("signs", "text", "reasoning", "content", "calls"),
    [
        (GRANITE, f"<|tool_call|>[{CALL}, {CALL}]", "", "", 2),
        (GRANITE, f"<tool_call> [{CALL}] Done", "", " Done", 1),
        (GRANITE, "<think>Hm.</think><response>Yes</response>", "Hm.", "Yes", 0),
        (GRANITE, "<response>Yes</response>", "", "<response>Yes</response>", 0),
        (HARMONY, f"{ANALYSIS}<|channel|>final<|message|>Yes\n", "Hm.", "Yes\n", 0),
        (HARMONY, f"{ANALYSIS}{ANALYSIS}<|channel|>fin", "Hm.\nHm.", "", 0),
        (HARMONY, "No header", "", "No header", 0),
        (
            HARMONY,
            f"{ANALYSIS}<|channel|>commentary<|message|>Wait<|end|><|start|>assistant<|channel|>"
            'commentary to=functions.weather <|constrain|>json<|message|>{"days":3}',
            *["Hm.", "Wait", 1],
        ),
        (LLAMA, '{"name": "Ann", "parameters": {}}', "", '{"name": "Ann", "parameters": {}}', 0),
        (LLAMA, f"<|python_tag|>{CALL}; {CALL}", "", "", 2),
        (
            KIMI,
            "So<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:12"
            f'{KIMI}{{"days": 3}}<|tool_call_end|><|tool_calls_section_end|>',
            *["", "So", 1],
        ),
        (
            "<minimax:tool_call>",
            '<minimax:tool_call>\n<invoke name="weather">\n<parameter name="days">3</parameter>\n'
            "</invoke>\n</minimax:tool_call>",
            *["", "", 1],
        ),
        *[(dsml(outer), dsml(outer), "", "", 1) for outer in ["function_calls", "tool_calls"]],
    ],
)
def test_answers_that_no_template_here_writes(tmp_path, signs, text, reasoning, content, calls):
    expected = (reasoning, content, [("weather", {"days": 3})] * calls)
    assert read(Chat(tmp_path), "", text, chat_template=signs) == expected


SMALL = {"type": "integer", "minimum": 3, "maximum": 7}
STRICT = {
    "properties": {
        "a": {"$ref": "#/$defs/small"},
        "b": {"type": "array", "prefixItems": [{"const": None}], "items": SMALL, "maxItems": 2},
        "c": {
            "oneOf": [
                SMALL,
                {"type": "integer", "multipleOf": 2},
                {"type": "string", "pattern": "^x"},
            ]
        },
    },
    "required": ["a"],
    "additionalProperties": {"type": "boolean"},
    "maxProperties": 3,
    "$defs": {"small": SMALL},
}


@pytest.mark.parametrize(
    ("signs", "shape"),
    [
        (LLAMA, '{{ "parameters": {}, "name": "f"}}'),
        (HARMONY, " to=functions.f<|message|>{}"),
        (KIMI, f"<|tool_call_begin|>f:0{KIMI}{{}}<|tool_call_end|>"),
    ],
)
def test_a_call_of_a_strict_tool_counts_only_if_it_fits_the_schema(tmp_path, signs, shape):
    chat, generator, fitted = Chat(tmp_path), random.Random(0), 0
    values = [3, 4, 8, 9, True, None, "xy", "yx", [], [None, 3], [3], [None, 2], [None, 3, 3]]
    for _ in range(300):
        keys = generator.sample("bcde", generator.randint(0, 3))
        arguments = {"a": 5} if generator.random() < 0.8 else {}
        arguments |= {key: generator.choice(values) for key in keys}
        fits = jsonschema.Draft202012Validator(STRICT).is_valid(arguments)
        text, strict = shape.format(json.dumps(arguments)), generator.random() < 0.9
        tools = [{"name": "f", "parameters": STRICT, "strict": strict}]
        expected = ("", "", [("f", arguments)]) if fits or not strict else ("", text, [])
        assert read(chat, "", text, chat_template=signs, tools=tools) == expected
        fitted += fits
    assert 50 < fitted < 250


def test_a_strict_call_is_checked_by_the_escapes_that_its_grammar_knows(tmp_path):
    schema = {"properties": {"a": {"pattern": r"^\u{1F600}\u00e9\x41$"}}}
    request = {"chat_template": HARMONY}
    request["tools"] = [{"name": "f", "parameters": schema, "strict": True}]
    for value, fits in ("😀éA", True), ("u{1F600}éA", False):
        text = " to=functions.f<|message|>" + json.dumps({"a": value})
        assert read(Chat(tmp_path), "", text, **request)[2] == [("f", {"a": value})] * fits


def test_a_tagged_value_is_read_as_its_schema_allows(tmp_path):
    schema = {"properties": {"a": {"anyOf": [SMALL, {"type": "string"}]}, "b": {"type": "array"}}}
    request = {"chat_template": "<tool_call></arg_key><arg_value>"}
    request["tools"] = [{"name": "f", "parameters": schema, "strict": True}]
    for key, written, value in [
        ("a", "3", 3),
        ("a", "2", "2"),
        ("b", '["</arg_value></tool_call>"]', ["</arg_value></tool_call>"]),
    ]:
        text = f"<tool_call>f<arg_key>{key}</arg_key><arg_value>{written}</arg_value></tool_call>"
        assert read(Chat(tmp_path), "", text, **request) == ("", "", [("f", {key: value})])


@pytest.mark.parametrize(
    ("signs", "ids"),
    [
        ("[TOOL_CALLS]", "c00000000 123456789 123456789 c00000000 "),
        (KIMI, "functions.weather:0 functions.clock:1 functions.clock:1 functions.weather:0 "),
        ("<tool_call>", "call_1 123456789 123456789 call_1 "),
    ],
)
def test_calls_and_results_get_the_ids_that_the_template_needs(tmp_path, signs, ids):
    template = (
        "{% for m in messages %}{% for call in m.tool_calls %}{{ call.id }} {% endfor %}"
        "{% if m.role == 'tool' %}{{ m.tool_call_id }} {% endif %}{% endfor %}"
    )
    calls = [tool_call({}, "weather", "call_1"), tool_call({}, "clock", "123456789")]
    turns = [
        assistant("", tool_calls=calls),
        tool_result("", "123456789"),
        tool_result("", "call_1"),
    ]
    assert Chat(tmp_path).render(turns, chat_template=template + signs) == ids + signs


def test_a_role_reaches_the_prompt_or_is_named(tmp_path):
    known = "{% for m in messages if m.role in ['user', 'critic'] %}{{ m.content }}{% endfor %}"
    chat = model(tmp_path, {"chat_template.jinja": known})
    assert chat.render([user("a"), {"role": "critic", "content": "b"}]) == "ab"
    for role in "User", "human", "function", "tool", "system":
        with pytest.raises(BerthError, match=rf"drop messages\[0\], whose role is '{role}'"):
            chat.render([{"role": role, "content": "b"}, user("a")])


def test_every_kind_of_text_part_is_taken(tmp_path):
    template = "{% for m in messages %}{{ m.reasoning_content }}|{{ m.content }};{% endfor %}"
    parts = ["1", *({"type": kind, "text": "2"} for kind in ["text", "input_text", "output_text"])]
    parts += [{"type": "refusal", "refusal": "3"}, {"type": "thinking", "thinking": "4"}]
    parts += [{"type": "thinking", "thinking": [{"type": "text", "text": "5"}]}]
    messages = [user(parts), assistant(parts), assistant(None, refusal="No")]
    rendered = Chat(tmp_path).render(messages, chat_template=template)
    assert rendered == "|1\n2\n2\n2\n3\n4\n5;4\n5|1\n2\n2\n2\n3;|No;"
