"""Markup made of special tokens, streamed arguments, and offsets around hidden tokens."""

import json

import openai
import pytest
import tokenizers
from support.completions import HI, NAME, Scripted
from support.markup import PLAIN_TEMPLATE, TOOLS
from support.server import Server

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

SPECIAL = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<pad>"]
SCRIPT = ["<think>", "Hm", "<pad>", "</think>", "So", "<tool_call>"]
SCRIPT += ['{"name": "weather", "arguments": {"city": "Be', 'rn"}}', "</tool_call>"]


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    made = Scripted(tmp_path_factory.mktemp("special"), {"call": SCRIPT})
    path = str(made.folder / "tokenizer.json")
    tokenizer = tokenizers.Tokenizer.from_file(path)
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<pad> $A", special_tokens=[("<pad>", tokenizer.token_to_id("<pad>"))]
    )
    tokenizer.save(path)
    return made


@pytest.fixture(scope="module")
def client(script):
    flags = "--served-model-name", NAME, "--trust-request-chat-template"
    with (
        Server(script.folder, *flags) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as connected,
    ):
        yield connected


def test_the_parser_sees_special_tokens_and_the_rest_stay_hidden(client, script):
    options = {"model": NAME, "messages": HI, "tools": TOOLS} | script.say("call")
    message = client.chat.completions.create(**options).choices[0].message
    (call,) = message.tool_calls
    assert (message.reasoning, message.content) == ("Hm", "So")
    assert (call.function.name, json.loads(call.function.arguments)) == (
        "weather",
        {"city": "Bern"},
    )


def test_a_stream_has_sent_the_arguments_of_a_call_that_is_cut_short(client, script):
    options = {"model": NAME, "messages": HI, "tools": TOOLS, "max_tokens": 7} | script.say("call")
    choices = [chunk.choices[0] for chunk in client.chat.completions.create(**options, stream=True)]
    calls = [call.function for choice in choices for call in choice.delta.tool_calls or []]
    assert [(call.name, call.arguments) for call in calls] == [("weather", '{"city": "Be')]
    assert choices[-1].finish_reason == "length"


def test_tools_that_could_not_be_parsed_are_refused(client):
    extra = {"chat_template": PLAIN_TEMPLATE}
    with pytest.raises(openai.BadRequestError, match="the request has tools"):
        client.chat.completions.create(model=NAME, messages=HI, tools=TOOLS, extra_body=extra)


def test_a_stop_string_may_be_a_special_token(client, script):
    options = {"model": NAME, "prompt": "Go", "stop": "<tool_call>"} | script.say("call")
    choice = client.completions.create(**options).choices[0]
    assert (choice.text, choice.stop_reason) == ("HmSo", "<tool_call>")


def test_offsets_count_only_the_text_that_is_returned(client, script):
    options = {"model": NAME, "prompt": "Go", "echo": True, "logprobs": 0, "max_tokens": 5}
    choice = client.completions.create(**options, **script.say("call")).choices[0]
    assert choice.logprobs.tokens == ["<pad>", "G", "o", *SCRIPT[:5]]
    assert (choice.text, choice.logprobs.text_offset) == ("GoHmSo", [0, 0, 1, 2, 2, 4, 4, 4])


def test_a_response_streams_a_call_that_is_cut_short_as_incomplete(client, script):
    tools = [{"type": "function", "name": "weather", "parameters": {}}]
    options = {"model": NAME, "input": "Hi", "tools": tools, "max_output_tokens": 7}
    options["extra_body"] = script.say("call")
    *_, last = client.responses.create(**options, stream=True)
    calls = [item for item in last.response.output if item.type == "function_call"]
    assert [(call.arguments, call.status) for call in calls] == [('{"city": "Be', "incomplete")]
    assert "function_call" not in [item.type for item in client.responses.create(**options).output]
