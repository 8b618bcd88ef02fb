"""What the text modules promise must survive the server's own reading and writing of JSON."""

import json

import pytest
from support.completions import (
    CHAT,
    HI,
    ROUTES,
    SGLANG,
    body_for,
    events_of,
    logprobs_of,
    tokens_of,
    with_logprobs,
)
from support.models import encode


def test_a_schema_s_huge_integers_reach_the_prompt_exactly(chat_server):
    tools = [{"minimum": -(2**63) - 1, "maximum": 2**64, "enum": [2**63, 2**64 - 1, 10**40]}]
    body = {"messages": HI, "tools": tools, "chat_template": "{{ tools | tojson }}"}
    body["tool_choice"] = "none"
    reply = chat_server.post(CHAT, body | {"max_tokens": 1, "return_token_ids": True})
    assert reply["prompt_token_ids"] == encode(json.dumps(tools))


def test_a_seed_beyond_64_bits_is_not_taken_for_another(chat_server):
    response = chat_server.request("POST", CHAT, body_for(CHAT, sampling={"seed": 2**64}))
    assert response.status == 400 and f"seed is {2**64}," in response.text


@pytest.mark.parametrize("route", ROUTES)
def test_text_held_for_a_stop_string_never_parts_ids_from_logprobs(chat_server, route):
    never = {"stop": [f"{chr(letter)}never" for letter in range(32, 127)]}
    body = with_logprobs(route, length=200, sampling=never)
    whole, pairs = chat_server.post(route, body), []
    for event in events_of(chat_server, route, body):
        if route == SGLANG or event["choices"][0].get("token_ids"):
            chunk = list(zip(tokens_of(event), logprobs_of(event), strict=True))
            pairs = chunk if route == SGLANG else pairs + chunk  # SGLang repeats all so far
        else:
            assert not any((event["choices"][0].get("logprobs") or {}).values())
    assert pairs == list(zip(tokens_of(whole), logprobs_of(whole), strict=True))
    assert len(pairs) == 200
