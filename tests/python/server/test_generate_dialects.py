"""Responses and Messages, through OpenAI's and Anthropic's own clients, against the chat route."""

import json

import anthropic
import openai
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseErrorEvent, ResponseStreamEvent
from support.completions import CHAT, HI, NAME, Scripted
from support.markup import JSON_TEMPLATE
from support.rollouts import metric, refusal, requests_in
from support.server import Server, eventually

DIALECTS = RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
COUNT = "/v1/messages/count_tokens"
TYPES = {
    RESPONSES: (pydantic.TypeAdapter(Response), pydantic.TypeAdapter(ResponseStreamEvent)),
    MESSAGES: (pydantic.TypeAdapter(Message), pydantic.TypeAdapter(RawMessageStreamEvent)),
}

SCRIPTS = {
    "calls": [
        *["<thi", "nk>\nWhere", "?\n</th", "ink>\n\nOne moment.\n<tool", '_call>\n{"name": "wea'],
        *['ther", "arguments": {"city": "Z', b"\xc3", b'\xbcrich"}}\n</tool_'],
        *['call>\n<tool_call>\n{"name": "clock", ', '"arguments": {}}\n</tool_call>'],
    ],
    "afterword": ['<tool_call>\n{"name": "clock", "arguments"', ": {}}\n</tool_call>", "Done."],
    "words": ["It is ", "sunny", ", and warm."],
    "typed": ['{"city": ', '"Oslo"}'],
}


class Place(pydantic.BaseModel):
    city: str


SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTIONS = [
    {"name": "weather", "description": "Today's", "parameters": SCHEMA},
    {"name": "clock", "parameters": {"type": "object", "properties": {}}},
]
TOOLS = {
    CHAT: [{"type": "function", "function": each} for each in FUNCTIONS],
    RESPONSES: [{"type": "function"} | each for each in FUNCTIONS],
    MESSAGES: [
        {"input_schema" if key == "parameters" else key: value for key, value in each.items()}
        for each in FUNCTIONS
    ],
}
CALLS = [("weather", {"city": "Zürich"}), ("clock", {})]

# Shows all that a dialect passes on.
TEMPLATE = (
    "{{ tools | tojson if tools }}{{ enable_thinking }} {{ reasoning_effort }}"
    "{% for message in messages %}{{ message.tool_call_id }}{{ message.is_error }}"
    "{% for call in message.tool_calls or [] %}{{ call.id }}{% endfor %}{% endfor %}"
) + JSON_TEMPLATE


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    scripted = Scripted(tmp_path_factory.mktemp("scripted"), SCRIPTS)
    (scripted.folder / "chat_template.jinja").write_text(TEMPLATE)
    return scripted


@pytest.fixture(scope="module")
def server(script):
    with Server(script.folder, "--served-model-name", NAME, "--max-model-len", 1024) as running:
        yield running


@pytest.fixture(scope="module")
def responses(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client.responses


@pytest.fixture(scope="module")
def messages(server):
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
        yield client.messages


def body_for(route, length=40, **fields):
    if route == RESPONSES:
        return {"input": "Hi", "max_output_tokens": length} | fields
    return {"messages": HI, "max_tokens": length} | fields


def named_events(server, route, body):
    response = server.request("POST", route, body | {"stream": True})
    assert response.status == 200, response.text
    *texts, rest = response.text.split("\n\n")
    events = [json.loads(text.partition("\ndata: ")[2]) for text in texts]
    assert [text.partition("\n")[0] for text in texts] == [f"event: {e['type']}" for e in events]
    assert rest == ""
    return events


def typed_events(server, route, body):
    """The clients don't check what they are sent, so their types do it here."""
    events = named_events(server, route, body)
    for event in events:
        TYPES[route][1].validate_python(event, strict=True)
    return events


def typed_reply(server, route, body):
    reply = server.post(route, body)
    TYPES[route][0].validate_python(reply, strict=True)
    return reply


def ending_of(route, events):
    return events[-1]["response"] if route == RESPONSES else events[-2]


def prompt_of(server, route, body):
    return server.post(route, body | {"return_token_ids": True})["prompt_token_ids"]


def chat_after_calls(ids, results):
    calls = [
        {"id": each, "type": "function", "function": {"name": name, "arguments": arguments}}
        for each, (name, arguments) in zip(ids, CALLS, strict=True)
    ]
    answer = {"reasoning_content": "Where?", "content": "One moment.", "tool_calls": calls}
    return [
        {"role": "system", "content": "Be brief."},
        *HI,
        {"role": "assistant"} | answer,
        *({"role": "tool", "tool_call_id": i} | r for i, r in zip(ids, results, strict=True)),
    ]


@pytest.mark.parametrize("streamed", [False, True])
def test_openai_s_client_finishes_a_tool_loop(server, script, responses, streamed):
    def ask(items, name):
        fields = {"model": NAME, "instructions": "Be brief.", "input": items}
        fields |= {"tools": TOOLS[RESPONSES]}
        fields |= {"extra_body": script.say(name) | {"return_token_ids": True}}
        if not streamed:
            return responses.create(**fields)
        with responses.stream(**fields) as stream:
            return stream.get_final_response()

    first = ask(HI, "calls")
    reasoning, _, *calls = first.output
    assert (reasoning.content[0].text, first.output_text) == ("Where?", "One moment.")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    assert first.usage.output_tokens_details.reasoning_tokens == 3
    assert [tool.name for tool in first.tools] == ["weather", "clock"]

    ids, outputs = [call.call_id for call in calls], ["Sun", [{"type": "input_text", "text": "9"}]]
    results = [
        {"type": "function_call_output", "call_id": each, "output": output}
        for each, output in zip(ids, outputs, strict=True)
    ]
    second = ask([*HI, *first.output, *results], "words")
    assert (second.status, second.output_text) == ("completed", "It is sunny, and warm.")
    chat = chat_after_calls(ids, [{"content": "Sun"}, {"content": "9"}])
    wanted = prompt_of(server, CHAT, body_for(CHAT, 0, messages=chat, tools=TOOLS[CHAT]))
    assert second.prompt_token_ids == wanted and len(set(ids)) == 2
    assert second.usage.input_tokens == len(wanted)


@pytest.mark.parametrize("streamed", [False, True])
def test_anthropic_s_client_finishes_a_tool_loop(server, script, messages, streamed):
    shared = {"model": NAME, "system": "Be brief.", "tools": TOOLS[MESSAGES]}

    def ask(turns, name):
        fields = shared | {"messages": turns, "max_tokens": 40, "extra_body": script.say(name)}
        if not streamed:
            return messages.create(**fields)
        with messages.stream(**fields) as stream:
            return stream.get_final_message()

    first = ask(HI, "calls")
    thinking, text, *calls = first.content
    assert (thinking.thinking, text.text, first.stop_reason) == (
        "Where?",
        "One moment.",
        "tool_use",
    )
    assert [(call.name, call.input) for call in calls] == CALLS and thinking.signature

    ids = [call.id for call in calls]
    given = [{"content": "Sun"}, {"content": [{"type": "text", "text": "No"}], "is_error": True}]
    results = [
        {"type": "tool_result", "tool_use_id": each} | result
        for each, result in zip(ids, given, strict=True)
    ]
    turns = [*HI, {"role": "assistant", "content": first.content}]
    turns.append({"role": "user", "content": results})
    second = ask(turns, "words")
    assert (second.stop_reason, second.content[0].text) == ("end_turn", "It is sunny, and warm.")

    chat = chat_after_calls(ids, given)
    wanted = prompt_of(server, CHAT, body_for(CHAT, 0, messages=chat, tools=TOOLS[CHAT]))
    again = messages.create(
        **shared, messages=turns, max_tokens=1, extra_body={"return_token_ids": True}
    )
    assert again.prompt_token_ids == wanted and len(set(ids)) == 2
    assert messages.count_tokens(**shared, messages=turns).input_tokens == len(wanted)
    assert again.usage.cache_read_input_tokens > 0
    assert again.usage.input_tokens + again.usage.cache_read_input_tokens == len(wanted)


def test_the_clients_parse_typed_answers(server, script, responses, messages):
    """Left to itself, the model would say its words."""
    biases = {str(script.ids["words"][0]): 6, str(script.ids["typed"][0]): 5}
    fields = {"model": NAME, "extra_body": {"temperature": 0, "logit_bias": biases}}
    assert responses.create(input="Hi", **fields).output_text == "It is sunny, and warm."
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        chat = client.chat.completions.parse(messages=HI, response_format=Place, **fields)
    answers = [
        chat.choices[0].message.parsed,
        responses.parse(input="Hi", text_format=Place, **fields).output_parsed,
        messages.parse(messages=HI, max_tokens=40, output_format=Place, **fields).parsed_output,
    ]
    assert answers == [Place(city="Oslo")] * 3


FORMAT = {"type": "json_schema", "schema": SCHEMA}
CHAT_FORMAT = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
CLOCK = {"type": "function", "function": {"name": "clock"}}


@pytest.mark.parametrize(
    ("route", "fields", "chat"),
    [
        (RESPONSES, {"text": {"format": FORMAT}}, {"response_format": CHAT_FORMAT}),
        (
            RESPONSES,
            {"text": {"format": {"type": "json_object"}}},
            {"response_format": {"type": "json_object"}},
        ),
        (RESPONSES, {"tool_choice": "required"}, {"tool_choice": "required"}),
        (RESPONSES, {"tool_choice": {"type": "function", "name": "clock"}}, {"tool_choice": CLOCK}),
        (
            RESPONSES,
            {
                "tool_choice": {
                    "type": "allowed_tools",
                    "mode": "required",
                    "tools": TOOLS[RESPONSES][1:],
                }
            },
            {
                "tool_choice": {
                    "type": "allowed_tools",
                    "allowed_tools": {"mode": "required", "tools": [CLOCK]},
                }
            },
        ),
        (MESSAGES, {"output_config": {"format": FORMAT}}, {"response_format": CHAT_FORMAT}),
        (MESSAGES, {"output_format": FORMAT}, {"response_format": CHAT_FORMAT}),
        (MESSAGES, {"tool_choice": {"type": "any"}}, {"tool_choice": "required"}),
        (MESSAGES, {"tool_choice": {"type": "tool", "name": "clock"}}, {"tool_choice": CLOCK}),
    ],
)
def test_a_constraint_is_that_of_the_same_chat(server, script, route, fields, chat):
    def tokens(route, asked):
        body = body_for(route, 30, return_token_ids=True) | script.say("words") | asked
        reply = server.post(
            route, body | ({"tools": TOOLS[route]} if "tool_choice" in asked else {})
        )
        return reply.get("choices", [reply])[0]["token_ids"]

    assert tokens(route, fields) == tokens(CHAT, chat) != tokens(route, {})


def without_ids(items):
    return [{k: v for k, v in item.items() if k not in ("id", "call_id")} for item in items]


@pytest.mark.parametrize("name", ["calls", "words", "afterword"])
def test_a_response_s_events_add_up_to_its_items(server, script, name):
    body = body_for(RESPONSES, tools=TOOLS[RESPONSES]) | script.say(name)
    created, _, *events, last = everything = typed_events(server, RESPONSES, body)
    assert (created["type"], last["type"]) == ("response.created", "response.completed")
    assert [event["sequence_number"] for event in everything] == list(range(len(everything)))
    items = last["response"]["output"]
    indices = [event["output_index"] for event in events]
    assert indices == sorted(indices)
    for index, item in enumerate(items):
        added, *inner, done = (event for event in events if event["output_index"] == index)
        assert (added["item"]["id"], done["item"]) == (item["id"], item)
        assert {event["item_id"] for event in inner} == {item["id"]}
        text = item["arguments"] if "arguments" in item else item["content"][0]["text"]
        assert "".join(event.get("delta", "") for event in inner) == text
    whole = typed_reply(server, RESPONSES, body)["output"]
    assert sorted(without_ids(items), key=str) == sorted(without_ids(whole), key=str)


@pytest.mark.parametrize("name", ["calls", "words", "afterword"])
def test_a_message_s_events_add_up_to_its_blocks(server, script, name):
    body = body_for(MESSAGES, tools=TOOLS[MESSAGES]) | script.say(name)
    start, *events, ending, stop = typed_events(server, MESSAGES, body)
    assert (start["type"], stop["type"]) == ("message_start", "message_stop")
    blocks, is_open = [], False
    for event in events:
        assert is_open == (event["type"] != "content_block_start")
        blocks += [] if is_open else [event["content_block"]]
        is_open = event["type"] != "content_block_stop"
        assert event["index"] == len(blocks) - 1
        for key in event.get("delta", {}).keys() - {"type"}:
            blocks[-1][key] = blocks[-1].get(key, "") + event["delta"][key]
        if not is_open and "partial_json" in blocks[-1]:
            blocks[-1]["input"] = json.loads(blocks[-1].pop("partial_json"))
    whole = typed_reply(server, MESSAGES, body)
    assert not is_open and ending["delta"]["stop_reason"] == whole["stop_reason"]
    blocks, wanted = (
        sorted(without_ids(each), key=lambda block: block["type"])
        for each in (blocks, whole["content"])
    )
    assert blocks == wanted


@pytest.mark.parametrize("route", DIALECTS)
def test_an_episode_has_the_bits_of_the_same_chat(chat_server, route):
    asked = {"seed": 3, "ignore_eos": True, "top_k": 5, "return_token_ids": True, "logprobs": True}
    asked |= {"top_logprobs": 2, "return_sampling_mask": True, "routed_experts_prompt_start": 0}
    asked |= {"prompt_logprobs": 1}
    chat = chat_server.post(CHAT, body_for(CHAT, 8) | asked)
    wanted = {key: chat[key] for key in ("prompt_token_ids", "prompt_logprobs", "weight_version")}
    for key in "token_ids", "logprobs", "sampling_mask", "routed_experts":
        wanted[key] = chat["choices"][0][key]
    assert len(wanted["token_ids"]) == 8 and all(wanted.values())
    body = body_for(route, 8) | asked
    streamed = ending_of(route, typed_events(chat_server, route, body))
    from_ids = body | {"input": None, "messages": None, "input_ids": chat["prompt_token_ids"]}
    for reply in streamed, typed_reply(chat_server, route, body), chat_server.post(route, from_ids):
        assert {key: reply[key] for key in wanted} == wanted


@pytest.mark.parametrize("asking", [{"include": ["message.output_text.logprobs"]}, {}])
def test_a_response_s_text_has_its_logprobs(server, script, asking):
    asked = script.say("words") | {"top_logprobs": 1}
    chat = server.post(CHAT, body_for(CHAT, 3, logprobs=True) | asked)
    wanted = chat["choices"][0]["logprobs"]["content"]
    body = body_for(RESPONSES, 3) | asked | asking
    reply = typed_reply(server, RESPONSES, body)
    assert reply["output"][0]["content"][0]["logprobs"] == wanted and "logprobs" not in reply
    deltas = [event for event in typed_events(server, RESPONSES, body) if "delta" in event]
    assert [entry for event in deltas for entry in event["logprobs"]] == wanted


def text(words, kind="text"):
    return {"type": kind, "text": words}


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


BRIEF = [{"role": "system", "content": [text("Be"), text("brief")]}, *HI]
THOUGHT = [*HI, assistant("Yes") | {"reasoning_content": "A\nB"}, *HI]
SUMMARY = {"type": "reasoning", "summary": [text("A", "summary_text"), text("B", "summary_text")]}
KEEP_ALL = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}


@pytest.mark.parametrize(
    ("route", "fields", "chat"),
    [
        (RESPONSES, {"input": [user([text("Hi", "input_text")])], "tools": []}, {}),
        (RESPONSES, {"input": [*HI, *HI]}, {"messages": [*HI, *HI]}),
        (RESPONSES, {"input": "a\0b"}, {"messages": [user("a\0b")]}),
        (
            RESPONSES,
            {"instructions": "Be", "input": [{"role": "developer", "content": "brief"}, *HI]},
            {"messages": BRIEF},
        ),
        (RESPONSES, {"input": [*HI, SUMMARY, assistant("Yes"), *HI]}, {"messages": THOUGHT}),
        (
            RESPONSES,
            {"reasoning": {"effort": "low", "summary": "auto"}},
            {"reasoning_effort": "low"},
        ),
        (
            RESPONSES,
            {"store": False, "truncation": "disabled", "include": ["reasoning.encrypted_content"]}
            | {"text": {"format": {"type": "text"}}, "prompt_cache_key": "a", "user": "b"},
            {},
        ),
        (
            MESSAGES,
            {"system": [text("x-anthropic-billing-header: 1"), text("Be"), text("brief")]},
            {"messages": BRIEF},
        ),
        (
            MESSAGES,
            {"messages": [user("a"), user("b")]},
            {"messages": [user([text("a"), text("b")])]},
        ),
        (
            MESSAGES,
            {"messages": [*HI, assistant("It is")]},
            {"messages": [*HI, assistant("It is")]}
            | {"continue_final_message": True, "add_generation_prompt": False},
        ),
        (
            MESSAGES,
            {"thinking": {"type": "enabled", "budget_tokens": 1024}}
            | {"output_config": {"effort": "high"}},
            {"chat_template_kwargs": {"enable_thinking": True, "reasoning_effort": "high"}},
        ),
        (
            MESSAGES,
            {"thinking": {"type": "disabled"}},
            {"chat_template_kwargs": {"enable_thinking": False}},
        ),
        (MESSAGES, {"context_management": KEEP_ALL, "metadata": {"user_id": "a"}}, {}),
    ],
)
def test_a_prompt_is_that_of_the_same_chat(server, route, fields, chat):
    wanted = prompt_of(server, CHAT, body_for(CHAT, 1) | chat)
    assert prompt_of(server, route, body_for(route, 1) | fields) == wanted


def test_the_options_on_calls_and_reasoning_are_kept(server, script):
    def kinds(route, **fields):
        body = body_for(route, tools=TOOLS[route], **fields) | script.say("calls")
        reply = typed_reply(server, route, body)
        return [each["type"] for each in reply["output" if route == RESPONSES else "content"]]

    assert kinds(RESPONSES, parallel_tool_calls=False) == ["reasoning", "message", "function_call"]
    assert kinds(RESPONSES, tool_choice="none") == ["reasoning", "message"]
    one = {"type": "auto", "disable_parallel_tool_use": True}
    unseen = {"type": "adaptive", "display": "omitted"}
    assert kinds(MESSAGES, tool_choice=one, thinking=unseen) == ["text", "tool_use"]
    assert kinds(MESSAGES, tool_choice={"type": "none"}) == ["thinking", "text"]


def test_a_response_says_that_it_was_cut_short(server, script):
    body = body_for(RESPONSES, 2) | script.say("words")
    last = typed_events(server, RESPONSES, body)[-1]
    assert last["type"] == "response.incomplete"
    for reply in typed_reply(server, RESPONSES, body), last["response"]:
        assert reply["status"] == reply["output"][0]["status"] == "incomplete"
        assert reply["incomplete_details"] == {"reason": "max_output_tokens"}


def test_a_message_says_why_it_ended(server, script):
    def ending(length, **fields):
        reply = typed_reply(
            server, MESSAGES, body_for(MESSAGES, length) | script.say("words") | fields
        )
        return reply["content"][0]["text"], reply["stop_reason"], reply["stop_sequence"]

    assert ending(2) == ("It is sunny", "max_tokens", None)
    assert ending(9, stop_sequences=["x", "y, a"]) == ("It is sunn", "stop_sequence", "y, a")
    assert ending(9, stop_sequences=["It"]) == ("", "stop_sequence", "It")
    assert ending(32000) == ("It is sunny, and warm.", "end_turn", None)
    assert ending(9, input_ids=[5] * 1023) == ("It is ", "model_context_window_exceeded", None)


def test_an_aborted_answer_does_not_look_finished(server):
    server.post("/pause")
    calls = [server.send("POST", route, body_for(route)) for route in DIALECTS]
    eventually(lambda: requests_in(server) == 2)
    server.post("/abort_requests", {})
    server.post("/resume")
    response, message = (call.result() for call in calls)
    assert Response.model_validate(response).status == "cancelled"
    assert Message.model_validate(message).stop_reason == "pause_turn"


def test_a_response_repeats_its_settings_as_strict_json(server):
    schema = {"a\n": [0.1, 1 / 3, -2, 2**64 - 1, None, True, "é\0"], "b": float("nan")}
    settings = {"instructions": "Be brief.", "temperature": 0.7, "metadata": {"run": "7"}}
    tool = {"type": "function", "name": "f", "parameters": schema}
    reply = typed_reply(server, RESPONSES, body_for(RESPONSES, 1, tools=[tool]) | settings)
    assert reply.items() >= settings.items()
    assert reply["tools"] == [tool | {"parameters": schema | {"b": None}}]


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
RESULT = {"type": "tool_result", "tool_use_id": "a"}


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id is not supported"),
        (RESPONSES, {"conversation": {"id": "c"}}, "conversation is not supported"),
        (RESPONSES, {"prompt": {"id": "p"}}, "prompt is not supported"),
        (RESPONSES, {"store": True}, "store is true"),
        (RESPONSES, {"background": True}, "background is true"),
        (RESPONSES, {"truncation": "auto"}, 'truncation is "auto"'),
        (RESPONSES, {"context_management": [{"type": "compaction"}]}, "context_management"),
        (RESPONSES, {"moderation": {"model": "m"}}, "moderation is not supported"),
        (RESPONSES, {"n": 2}, "n is 2"),
        (RESPONSES, {"messages": HI}, "this route takes input"),
        (RESPONSES, {"text": {"verbosity": "low"}}, "text: verbosity is 'low'"),
        (RESPONSES, {"text": {"format": {"type": "grammar"}}}, "text.format: the type 'grammar'"),
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "text.format: schema"),
        (RESPONSES, {"reasoning": {"summary": "concise"}}, "reasoning: summary is 'concise'"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0]: the type 'web_search'"),
        (RESPONSES, {"tools": [{"type": "function"}]}, "tools[0]: name"),
        (RESPONSES, {"tool_choice": {"type": "mcp"}}, "tool_choice: the type 'mcp'"),
        (RESPONSES, {"max_output_tokens": -1}, "max_output_tokens"),
        (RESPONSES, {"instructions": 5}, "instructions must be a string"),
        (RESPONSES, {"input": None}, "input is missing"),
        (RESPONSES, {"input": [None]}, "input[0]: it is of type null"),
        (RESPONSES, {"input": [*HI, {"id": "msg_1"}]}, "input[1]: the type 'item_reference'"),
        (RESPONSES, {"input": [{"role": "human", "content": "a"}]}, "input[0]: role is 'human'"),
        (
            RESPONSES,
            {"input": [user([{"type": "input_image"}])]},
            "content[0]: the type 'input_image'",
        ),
        (RESPONSES, {"input": [{"type": "function_call_output"}]}, "input[0]: call_id"),
        (
            RESPONSES,
            {"input": [{"type": "reasoning", "encrypted_content": "x"}]},
            "encrypted_content",
        ),
        (MESSAGES, {"container": "c"}, "container is not supported"),
        (MESSAGES, {"mcp_servers": [{"name": "m"}]}, "mcp_servers is not supported"),
        (MESSAGES, {"context_management": {"edits": [{"type": "compact"}]}}, "edits[0]"),
        (MESSAGES, {"n": 2}, "n is 2"),
        (MESSAGES, {"output_config": {"task_budget": {"total": 9}}}, "output_config: task_budget"),
        (MESSAGES, {"output_format": {"type": "regex"}}, "output_format: the type 'regex'"),
        (MESSAGES, {"thinking": {"type": "between_tools"}}, "thinking: the type 'between_tools'"),
        (MESSAGES, {"tools": [{"type": "bash_20250124"}]}, "tools[0]: type is 'bash_20250124'"),
        (MESSAGES, {"tools": [{"name": "f", "input_examples": [{}]}]}, "tools[0]: input_examples"),
        (MESSAGES, {"tool_choice": "auto"}, "tool_choice: it is of type string"),
        (MESSAGES, {"stop_sequences": "a"}, "stop_sequences"),
        (MESSAGES, {"system": [IMAGE]}, "system[0]: the type 'image'"),
        (MESSAGES, {"messages": None}, "messages"),
        (MESSAGES, {"messages": [user(5)]}, "messages[0]: content is of type int"),
        (MESSAGES, {"messages": [{"role": "tool", "content": "a"}]}, "role is 'tool'"),
        (MESSAGES, {"messages": [user([IMAGE])]}, "messages[0].content[0]: the type 'image'"),
        (MESSAGES, {"messages": [user([RESULT | {"content": [IMAGE]}])]}, "content[0].content[0]"),
        (MESSAGES, {"messages": [assistant([RESULT])]}, "the type 'tool_result'"),
        (MESSAGES, {"messages": [assistant([{"type": "redacted_thinking"}])]}, "redacted_thinking"),
        (MESSAGES, {"chat_template": "a"}, "--trust-request-chat-template"),
        (COUNT, {"messages": [user([IMAGE])]}, "the type 'image'"),
    ],
)
def test_what_can_t_be_honoured_is_refused_by_name(server, route, fields, cause):
    response = server.request("POST", route, body_for(route) | fields)
    assert cause in refusal(response, 400)
    if route == RESPONSES:
        assert [response.json()["error"]["param"]] == list(fields)
    else:
        assert ErrorResponse.model_validate(response.json()).error.type == "invalid_request_error"


def test_anthropic_s_key_has_the_rights_of_a_bearer_s(serve, script):
    server = serve(script.folder, "--api-key", "user", "--admin-api-key", "admin")

    def ask(model=str(script.folder), **keys):
        with anthropic.Anthropic(base_url=server.url, max_retries=0, **keys) as client:
            return client.messages.create(model=model, messages=HI, max_tokens=1)

    for keys in {"api_key": "user"}, {"auth_token": "user"}:
        assert ask(**keys).usage.output_tokens == 1
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        ask(api_key="use")
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        ask("another", api_key="user")
    for route in *DIALECTS, COUNT:
        assert server.request("POST", route, body_for(route)).status == 401
    for key, status in ("user", 403), ("admin", 200):
        headers = {"x-api-key": key, "Authorization": "Bearer another"}
        assert server.request("POST", "/resume", {}, headers).status == status


def test_the_limits_of_a_body_and_of_a_reply_hold(serve, chat_model):
    server = serve(chat_model, "--max-body-bytes", 10_000, "--served-model-name", NAME)
    too_long = server.request("POST", MESSAGES, body_for(MESSAGES, system="a" * 10_000))
    assert (too_long.status, too_long.json()["error"]["type"]) == (413, "request_too_large")

    wordy = {"logprobs": True, "top_logprobs": 100, "ignore_eos": True}
    for route in DIALECTS:
        body = body_for(route, 18) | wordy
        assert "is past its limit" in refusal(server.request("POST", route, body), 400)
        assert "is past its limit" in named_events(server, route, body)[-1]["error"]["message"]
    ResponseErrorEvent.model_validate(
        named_events(server, RESPONSES, body_for(RESPONSES, 18) | wordy)[-1]
    )
    fields = {"model": NAME, "stream": True, "extra_body": wordy}
    with (
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client,
        pytest.raises(openai.APIError, match="is past its limit"),
    ):
        list(client.responses.create(**body_for(RESPONSES, 18), **fields))
    with (
        anthropic.Anthropic(base_url=server.url, api_key="none") as client,
        pytest.raises(anthropic.APIStatusError, match="is past its limit"),
    ):
        list(client.messages.create(**body_for(MESSAGES, 18), **fields))
    eventually(lambda: metric(server, "berth:request_memory_bytes") == 0)


def test_what_a_waiting_response_keeps_is_in_the_budget(server):
    server.post("/pause")
    call = server.send("POST", RESPONSES, body_for(RESPONSES, 1, metadata={"a": "b" * 2**20}))
    eventually(lambda: requests_in(server) == 1)
    eventually(lambda: 2**20 < metric(server, "berth:request_memory_bytes") < 2.5 * 2**20)
    server.post("/resume")
    assert len(call.result()["metadata"]["a"]) == 2**20
    eventually(lambda: metric(server, "berth:request_memory_bytes") == 0)
