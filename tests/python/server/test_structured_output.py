"""Constraints, held to the jsonschema library and to `re`, on seeded weights that obey nothing."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from berth import SamplingParams, StructuredOutputsParams
from support.completions import (
    CHAT,
    COMPLETIONS,
    HI,
    INFERENCE,
    PROMPT,
    SGLANG,
    Scripted,
    body_for,
    tokens_of,
)
from support.engine import Finish, Logprobs, Mode
from support.markup import MARKUP_TEMPLATE, PLAIN_TEMPLATE
from support.models import END, encode, tiny_tokenizer
from support.native import BerthError, Status, abi
from support.package import opened

CLOSING = dict.fromkeys(encode('",]}'), 4) | {END: 4}
SMALL = {"type": "integer", "minimum": 3, "maximum": 7}
LONG = "a" * 100_000
NODE = {"properties": {"next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}, "required": ["next"]}


def constraint(**kind):
    return {"structured_outputs": json.dumps(kind)}


def answers(engine, prompt=PROMPT, **kind):
    options = {"n": 8, "max_tokens": 150, "temperature": 1, "seed": 1, "logit_bias": CLOSING}
    results = engine.submit(prompt, **options, **constraint(**kind)).results()
    ended = [result.text for result in results if result.finish == Finish.STOPPED]
    assert ended
    return ended


def pet(kind):
    return {"properties": {"kind": {"const": kind}, "age": SMALL}, "required": ["kind"]}


# Beside plain ones, each that xgrammar alone would not enforce.
SCHEMAS = [
    NODE,
    {"type": "object", "required": ["a"], "additionalProperties": SMALL},
    {"$ref": "#/$defs/a", "maximum": 4, "$defs": {"a": SMALL}},
    {
        "allOf": [
            {"properties": {"a": SMALL}},
            {"required": ["a"], "properties": {"a": {"minimum": 7}}},
        ]
    },
    {"type": "string", "enum": ["a", 1, "bcd", None], "maxLength": 2},
    {"type": "integer", "anyOf": [{"minimum": 5, "maximum": 6}, {"const": "a"}]},
    {"type": "object", "oneOf": [{"$ref": "#/$defs/a"}, pet("dog")], "$defs": {"a": pet("cat")}},
    {"properties": {"a": SMALL, "b": SMALL}, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
    {"minLength": 12, "maxLength": 14},
    {"type": "string", "pattern": r"^é.[^a]\S\W$|^(x|y){2}$"},
    {"type": "array", "prefixItems": [SMALL], "items": {"type": "boolean"}, "minItems": 2},
    {"patternProperties": {"^[ab]$": SMALL}, "minProperties": 1},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5},
    {"type": "number", "multipleOf": 3, "minimum": 1, "maximum": 20},
]


@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_every_answer_that_ends_is_valid(start, model_a, schema):
    for text in answers(start(model_a), json=schema):
        jsonschema.Draft202012Validator(schema).validate(json.loads(text))


def used_often(definition):
    """Every use is rewritten by itself, since something stands beside its $ref."""
    uses = [{"$ref": "#/$defs/a", "minimum": i} for i in range(300)]
    return {"json": {"prefixItems": uses, "$defs": {"a": definition, LONG: {}}}}


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ({"json": {"properties": {"a": {"uniqueItems": True}}}}, "uniqueItems.*property 'a'"),
        ({"json": {"not": {}}}, "keyword not"),
        ({"json": {"oneOf": [SMALL, {"type": "number"}]}}, "keyword oneOf"),
        ({"json": {"pattern": "a+", "maxLength": 3}}, "keyword maxLength"),
        ({"json": {"pattern": "(?!a)b"}}, "keyword pattern"),
        ({"json": {"type": "number", "multipleOf": 0.1}}, "keyword multipleOf"),
        ({"json": {"$ref": "other.json"}}, r"keyword \$ref"),
        ({"json": {"$ref": "#"}}, "circle"),
        ({"json": SMALL | {"maximum": 1}}, "no value fits"),
        ({"json": {"allOf": [{"anyOf": [{"minimum": 1}] * 9}] * 12}}, "too complex"),
        (used_often({"$ref": f"#/$defs/{LONG}"}), "unions written out"),
        (used_often({"properties": {LONG: {}}}), "unions written out"),
        (used_often({"required": [LONG]}), "unions written out"),
        (used_often({"const": [LONG]}), "unions written out"),
        ({"json": {"title": "a" * 2**20}}, "the limit is"),
        ({"regex": "a^b"}, "would not be enforced"),
        ({"regex": "(" * 30000 + "a" + ")" * 30000}, "(?i)deep|nest"),
        ({"regex": "a", "choice": ["a"]}, "both regex and choice"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"json": {}, "whitespace_pattern": " "}, "whitespace_pattern"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_not_be_enforced_is_refused_by_name(start, model_a, kind, words):
    with pytest.raises(BerthError, match=words):
        start(model_a).submit(PROMPT, max_tokens=1, **constraint(**kind))


@pytest.mark.unsanitized
def test_a_slow_schema_is_refused_while_others_run(start, model_a):
    engine, properties = start(model_a), {f"p{i}": {"type": "integer"} for i in range(2000)}
    slow = constraint(json={"properties": properties, "maxProperties": 1000})
    with ThreadPoolExecutor() as pool:
        refused = pool.submit(engine.submit, PROMPT, max_tokens=1, **slow)
        assert answers(engine, regex="a+")
        with pytest.raises(BerthError, match="too complex: it takes"):
            refused.result()


def test_a_meter_can_refuse_a_compilation(start, model_a):
    charged = []

    def charge(_, size, error):
        charged.append(size)
        return Status.BUSY if size >= 2**18 else Status.OK

    meter = abi.Meter(charge=abi.field_type(abi.Meter, "charge")(charge))
    engine = start(model_a)
    with pytest.raises(BerthError):
        engine.submit(PROMPT, max_tokens=1, meter=meter, **constraint(regex="a+"))
    assert charged[-1] >= 2**18
    assert answers(engine, regex="a+")


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_bits_are_the_same_in_any_batch(start, model_a, ranks):
    options = {"max_tokens": 60, "temperature": 1, "logprobs_mode": Logprobs.PROCESSED}
    kinds = [constraint(json=NODE), {}, constraint(regex="[a-f]{50}"), constraint(json_object=True)]
    alone, crowded = start(model_a, ranks=1), start(model_a, ranks=ranks, max_total_tokens=128)
    cases = [options | kind | {"seed": seed} for seed, kind in enumerate(kinds * 2)]
    crowded.pause(Mode.KEEP)  # or one could end while the next one's grammar is compiled
    requests = [crowded.submit(PROMPT, **case) for case in cases]
    crowded.resume()
    for case, request in zip(cases, requests, strict=True):
        assert request.result() == alone.submit(PROMPT, **case).result()
    assert sum(request.reply().preemptions for request in requests) > 0


def test_logprobs_and_the_sampling_mask_are_of_the_allowed_tokens(start, model_a):
    engine, allowed = start(model_a), sorted(encode("abc"))
    options = {"max_tokens": 9, "temperature": 1, "seed": 1}
    raw = dict(engine.submit(PROMPT, top_logprobs=300, **options).result().top[0].tolist())
    options |= {"logprobs_mode": Logprobs.PROCESSED, "sampling_mask": True, "ignore_eos": True}
    request = engine.submit(PROMPT, min_tokens=5, **options, **constraint(regex="[abc]"))
    result, total = request.result(), math.log(sum(math.exp(raw[token]) for token in allowed))
    assert request.masks() == [allowed, [END]] and result.finish == Finish.STOPPED
    assert result.logprobs.tolist() == pytest.approx([raw[result.tokens[0]] - total, 0], abs=1e-5)


@pytest.mark.parametrize(
    ("route", "fields", "pattern"),
    [
        (COMPLETIONS, {"guided_choice": ["yes", "no"]}, "yes|no"),
        (COMPLETIONS, {"guided_regex": r"\d{3}"}, r"\d{3}"),
        (COMPLETIONS, {"guided_json": json.dumps(SMALL)}, "[3-7]"),
        (COMPLETIONS, {"guided_grammar": 'start: "a" B\nB: "b"'}, "ab"),
        (COMPLETIONS, {"response_format": {"type": "json_object"}}, r"(?s)\{.*"),
        (INFERENCE, {"structured_outputs": {"json": SMALL, "regex": None}}, "[3-7]"),
        (
            INFERENCE,
            {"allowed_token_ids": encode("ab"), "bad_words": ["aa", "bb"]},
            "(ab){3}|(ba){3}",
        ),
        (SGLANG, {"json_schema": json.dumps(SMALL)}, "[3-7]"),
        (SGLANG, {"ebnf": 'root ::= "a" "b"'}, "ab"),
    ],
)
def test_each_dialects_name_constrains(chat_server, route, fields, pattern):
    tokens = tokens_of(chat_server.post(route, body_for(route, sampling=fields)))
    assert re.fullmatch(pattern, tiny_tokenizer().decode(tokens))


def chat(server, favoured="", **fields):
    """A favoured text's bytes are likelier than all others."""
    biases = {str(token): 100 for token in encode(favoured)}
    body = {"messages": HI, "seed": 1, "max_tokens": 200, "n": 6, "logit_bias": biases}
    return [choice["message"] for choice in server.post(CHAT, body | fields)["choices"]]


def test_a_constraint_starts_after_the_reasoning(start, model_a, chat_server):
    engine, rules = start(model_a), constraint(choice=["yes"])
    for prompt, allowed in [("a<think>\n", 256), ("a<think></think>", 1)]:
        request = engine.submit(
            encode(prompt), max_tokens=1, temperature=1, sampling_mask=True, **rules
        )
        assert request.result() and len(request.masks()[0]) in range(allowed // 2 + 1, allowed + 1)
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": SMALL}}
    assert all(
        3 <= int(each["content"]) <= 7
        for each in chat(chat_server, "34567", response_format=schema)
    )
    for message in chat(chat_server, "<", response_format=schema, max_tokens=20):
        assert message["reasoning"] == "<" * 13 or message["reasoning"] == "<" * 12


def tool(name, **more):
    properties = {"days": SMALL, "unit": {"enum": ["c", "f"]}}
    parameters = {"type": "object", "properties": properties, "required": ["days", "unit"]}
    return {"type": "function", "function": {"name": name, "parameters": parameters} | more}


@pytest.mark.parametrize("template", [None, MARKUP_TEMPLATE], ids=["json", "tagged"])
def test_a_forced_call_is_made_and_fits_its_schema(chat_server, template):
    fields = {
        "tools": [tool("a"), tool("b")],
        "chat_template": template,
        "parallel_tool_calls": False,
    }
    subset = {"allowed_tools": {"mode": "required", "tools": [{"function": {"name": "a"}}]}}
    for choice, names in [
        ("required", {"a", "b"}),
        (subset, {"a"}),
        ({"function": {"name": "b"}}, {"b"}),
    ]:
        messages = chat(chat_server, "o", tool_choice=choice, n=16, temperature=5, **fields)
        calls = [message["tool_calls"][0]["function"] for message in messages]
        assert {call["name"] for call in calls} == names
        for call in calls:
            jsonschema.validate(json.loads(call["arguments"]), tool("a")["function"]["parameters"])


def test_no_call_escapes_its_constraint_by_where_it_is_written(serve, tmp_path):
    scripts = {
        "in the reasoning": [
            "<think>\n",
            '<tool_call>\n{"name": "b", "arguments": {}}\n</tool_call>',
        ],
        "without its outer tag": ["<function=b>\n</function>"],
    }
    scripted = Scripted(tmp_path, scripts)
    server = serve(tmp_path, "--trust-request-chat-template")
    only_a = {"allowed_tools": {"mode": "auto", "tools": [{"function": {"name": "a"}}]}}
    for name, template in zip(scripts, [None, MARKUP_TEMPLATE], strict=True):
        fields = scripted.say(name) | {"tools": [tool("a"), tool("b")], "chat_template": template}
        (free,) = chat(server, n=1, max_tokens=4, **fields)
        (held,) = chat(server, n=1, max_tokens=4, tool_choice=only_a, **fields)
        assert free["tool_calls"][0]["function"]["name"] == "b" and not held.get("tool_calls")


def test_a_constraint_sees_the_markup_that_the_parser_sees(chat_server):
    plain = {"chat_template": PLAIN_TEMPLATE, "max_tokens": 3, "n": 1}
    no_tools = {"allowed_tools": {"mode": "auto", "tools": []}}
    assert chat(chat_server, "x", tool_choice=no_tools, **plain)[0]["content"] == "xxx"
    plain |= {"structured_outputs": {"choice": ["y"]}}
    (message,) = chat(chat_server, "x", chat_template_kwargs={"opening": "<think>"}, **plain)
    assert message["reasoning"] == "xxx"
    begun = [*HI, {"role": "assistant", "reasoning_content": "Well", "content": ""}]
    body = {"messages": begun, "continue_final_message": "reasoning_content", "regex": "y"}
    reply = chat_server.request("POST", CHAT, body | {"add_generation_prompt": False})
    assert reply.status == 400 and "under a constraint" in reply.text


def test_responses_and_messages_take_a_format_and_force_a_call(chat_server):
    greedy = {"temperature": 0, "chat_template_kwargs": {"opening": "</think>"}}
    shape = {"format": {"type": "json_schema", "name": "a", "schema": SMALL}}
    body = {"input": "Hi", "max_output_tokens": 9, "text": shape}
    (message,) = chat_server.post("/v1/responses", body | greedy)["output"]
    assert message["content"][0]["text"] in list("34567")
    tools = [{"name": "a", "input_schema": tool("a")["function"]["parameters"]}]
    body = {"messages": HI, "max_tokens": 400, "tools": tools}
    body["tool_choice"] = {"type": "tool", "name": "a"}
    (call,) = chat_server.post("/v1/messages", body | greedy)["content"]
    jsonschema.validate(call["input"], tools[0]["input_schema"])


def test_only_a_strict_tool_is_refused_for_its_schema(chat_server):
    unique = {"properties": {"a": {"uniqueItems": True}}}
    assert chat(
        chat_server, tools=[tool("a", parameters=unique)], tool_choice="required", max_tokens=1
    )
    assert (
        chat(chat_server, "x", tools=[tool("a", strict=True)], max_tokens=2)[0]["content"] == "xx"
    )
    body = {"messages": HI, "tools": [tool("a", parameters=unique, strict=True)]}
    reply = chat_server.request("POST", CHAT, body)
    assert reply.status == 400 and "uniqueItems" in reply.text


@pytest.mark.parametrize("kind", ["embedded", "remote"])
def test_the_package_takes_vllms_parameters(model_a, kind):
    rules = StructuredOutputsParams(regex="[ab]{4}")
    with opened(kind, model_a) as llm:
        for name in "structured_outputs", "guided_decoding":
            params = SamplingParams(bad_words=["aa", "bb"], **{name: rules})
            assert llm.generate("Hi", params)[0].outputs[0].text in ("abab", "baba")
