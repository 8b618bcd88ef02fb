"""Calls under a constraint, in every markup, from seeded weights that obey nothing. The parser must
read back what the grammar allowed, and the jsonschema library judges the arguments."""

import json
import re

import jsonschema
import pytest
from support.completions import CHAT, HI, Scripted
from support.marked import CALL_SIGNS, CLOSERS, TRAPS, WORDS, Marked, template_for
from support.native import ROOT

SMALL = {"type": "integer", "minimum": 3, "maximum": 7}
TEXT = {"type": "string"}
SCHEMAS = {
    "plan": {
        "type": "object",
        "properties": {
            "note": {"anyOf": [TEXT, SMALL, {"type": "array", "items": SMALL, "minItems": 1}]},
            "days": SMALL,
            "city": TEXT,
            "unit": {"enum": ["c", "1", 2, None]},
            "stops": {"type": "array", "items": TEXT, "minItems": 1, "maxItems": 2},
            "at": {"$ref": "#/$defs/place"},
        },
        "required": ["days", "city", "stops"],
        "additionalProperties": False,
        "$defs": {"place": {"properties": {"near": {"type": "boolean"}}, "required": ["near"]}},
    },
    "tune": {"properties": {"on": {"type": "boolean"}, "level": SMALL, "tag": {"enum": ["1", 2]}}},
    "clock": {},
}
# No grammar enforces these, so any arguments will do.
LOOSE = {
    "set": {"properties": {"a": {"uniqueItems": True}}},
    "text": TEXT,
    "map": {"type": "object"},
}


def tools_for(schemas, **more):
    return [
        {"type": "function", "function": {"name": name, "parameters": schema} | more}
        for name, schema in schemas.items()
    ]


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    return Marked(tmp_path_factory.mktemp("marked"))


@pytest.fixture(scope="module")
def server(marked):
    with marked.server() as started:
        yield started


def answers(server, marked, biases, **fields):
    """Those that ended by themselves, which must be most."""
    biases = dict.fromkeys(" \t\r\n", -3) | biases
    body = {"messages": HI, "seed": 1, "temperature": 1, "max_tokens": 400, "n": 6}
    body |= {"logit_bias": marked.biases(biases), "return_token_ids": True} | fields
    choices = server.post(CHAT, body)["choices"]
    ended = [choice for choice in choices if choice["finish_reason"] != "length"]
    assert len(ended) >= len(choices) / 2
    return [(choice["message"], marked.decode(choice["token_ids"])) for choice in ended]


def calls_made(server, marked, markup, **fields):
    biases = dict.fromkeys(TRAPS + WORDS, 4) | dict.fromkeys([*CLOSERS, '<|"|>', *'"]})'], 5)
    biases |= dict.fromkeys(["</think>", "<channel|>", "<|end|>", "<|eom|>", "<|end_message|>"], 5)
    biases |= {"<|stop|>": 5.5, "</tool_call>": 5, "=": 3, ":": 3, ">": 3, "<": 2}
    fields["chat_template"] = template_for(CALL_SIGNS[markup])
    made = []
    for message, text in answers(server, marked, biases, **fields):
        assert message.get("tool_calls") and not message["content"], text
        calls = [call["function"] for call in message["tool_calls"]]
        made += [(call["name"], json.loads(call["arguments"]), text) for call in calls]
    return made


def test_every_markup_is_listed():
    table = (ROOT / "src/text/markup.c").read_text().partition("call_markups[] = {")[2]
    rows = re.findall(r'^    \{"(\w+)"', table.partition("\n};")[0], re.MULTILINE)
    assert rows == [name.removesuffix("_list") for name in CALL_SIGNS]


# One markup of each syntax runs under the sanitizers too.
SANITIZED = "openai", "qwen3_coder", "kimi_k2", "gemma4", "lfm2", "llama3_json"
MARKUPS = [
    pytest.param(name, marks=[] if name in SANITIZED else pytest.mark.unsanitized)
    for name in CALL_SIGNS
]


@pytest.mark.parametrize("markup", MARKUPS)
def test_a_forced_call_is_read_back_and_fits_its_schema(server, marked, markup):
    strict, named = tools_for(SCHEMAS, strict=True), {"function": {"name": "plan"}}
    chosen = calls_made(server, marked, markup, tools=strict[1:], tool_choice="required")
    planned = calls_made(server, marked, markup, tools=strict, tool_choice=named)
    assert [name for name, *_ in planned] == ["plan"] * len(planned)
    for name, arguments, text in chosen + planned:
        assert jsonschema.Draft202012Validator(SCHEMAS[name]).is_valid(arguments), text
    loose = {"tools": tools_for(LOOSE), "tool_choice": "required", "parallel_tool_calls": False}
    for _, arguments, text in calls_made(server, marked, markup, **loose):
        assert isinstance(arguments, dict), text


@pytest.mark.parametrize(
    ("markup", "name", "schema", "words"),
    [
        ("hermes", "a", TEXT, "must describe an object"),
        ("hermes", 'a"b', {}, "a name that can't be read"),
        ("qwen3_coder", "a", {"properties": {"a>b": SMALL}}, "'a>b' is not supported as a key"),
        ("lfm2", "a", {"properties": {"a=b": SMALL}}, "'a=b' is not supported as a key"),
        ("gemma4", "a", {"properties": {"a": {"properties": {"b:": SMALL}}}}, "'b:' is not"),
        ("gemma4", "a", {"properties": {"a": {"maxLength": 3}}}, "maxLength"),
        ("glm45", "a", {"additionalProperties": SMALL}, "more than a list of properties"),
    ],
)
def test_a_strict_tool_that_a_markup_cant_write_is_refused(server, markup, name, schema, words):
    body = {"messages": HI, "chat_template": template_for(CALL_SIGNS[markup])}
    reply = server.request("POST", CHAT, body | {"tools": tools_for({name: schema}, strict=True)})
    assert reply.status == 400 and words in reply.json()["error"]["message"]


def test_no_escape_lets_an_additional_key_repeat_a_named_one(server, marked):
    schema = {"properties": {"a": SMALL, "/": SMALL}, "additionalProperties": {"type": "null"}}
    biases = {"\\u0061": 6, "\\/": 6, '"': 7, ",": 7, "}": 6, "b": 6}
    fields = {"chat_template": ":", "json_schema": schema, "n": 24}
    made = [json.loads(each["content"]) for each, _ in answers(server, marked, biases, **fields)]
    assert any(key.startswith("b") and "a" in key for answer in made for key in answer)
    for answer in made:
        jsonschema.validate(answer, schema)


HARMONY = "<|channel|>final<|message|>So<|end|><|start|>assistant"
INKLING = "<|content_text|>So<|end_message|><|message_model|>"
# Ways to a call of b, and then what the model may still say while b is not allowed.
ESCAPES = [
    ("llama3_json", '{ "name": "b", "parameters": {}}'),
    ("llama3_json", '\n{"parameters": {}, "name": "b"}'),
    ("llama3_json", '{"type": "function", "name": "b"}'),
    ("llama3_json", '{" arguments": {}, "name": "b"}'),
    ("llama3_json", '<|python_tag|>{"name": "b"}'),
    ("openai", HARMONY + " to=functions.b<|message|>{}"),
    ("inkling", INKLING + '<|content_invoke_tool_json|>{"name": "b"}'),
]
KEPT = [
    ("llama3_json", '{"named": 1} and {"name": "b"}', '{"named": 1} and {"name": "b"}', 0),
    ("llama3_json", "<b>", "<b>", 0),
    ("llama3_json", '{"type": "function", "name": "a", "parameters": {}}', None, 1),
    ("llama3_json", 'So <|python_tag|>{"name": "a", "parameters": {}}', "So", 1),
    (
        "openai",
        HARMONY + "<|channel|>commentary to=functions.a <|constrain|>json<|message|>{}",
        "So",
        1,
    ),
    (
        "inkling",
        INKLING + 'a<|content_invoke_tool_json|>{"name": "a", "args": {}}<|end_message|>',
        "So",
        1,
    ),
    ("inkling", "<|content_text|>So<|end_message|>", "So", 0),
]


def test_under_auto_only_calls_are_held_to_the_tools(serve, tmp_path):
    scripted = Scripted(tmp_path, {text: [text] for _, text, *_ in ESCAPES + KEPT})
    server = serve(tmp_path, "--trust-request-chat-template")
    only_a = {"allowed_tools": {"mode": "auto", "tools": [{"function": {"name": "a"}}]}}

    def say(markup, text, **fields):
        body = {"messages": HI, "max_tokens": 2, "tools": tools_for({"a": {}, "b": {}})}
        body |= scripted.say(text) | {"chat_template": template_for(CALL_SIGNS[markup])}
        message = server.post(CHAT, body | fields)["choices"][0]["message"]
        names = [call["function"]["name"] for call in message.get("tool_calls", [])]
        return message["content"], names

    for markup, text in ESCAPES:
        assert say(markup, text)[1] == ["b"], text
        assert "b" not in say(markup, text, tool_choice=only_a)[1], text
    for markup, text, content, calls in KEPT:
        assert say(markup, text, tool_choice=only_a) == (content, ["a"] * calls), text
