"""Completions and chat, through OpenAI's own client."""

import json

import openai
import pytest
from support.completions import HI, NAME, PROMPT, Scripted
from support.markup import MARKUP_TEMPLATE, TOOLS
from support.models import END, encode, tiny_tokenizer
from support.server import Server

# The client marks its own completions call as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

SCRIPTS = {
    "json": [
        *["<thi", "nk>\nWhere", "?\n</th", "ink>\n\nOne moment.\n<tool", '_call>\n{"name": "wea'],
        *['ther", "arguments": {"city": "Z', b"\xc3", b'\xbcrich"}}\n</tool_'],
        *['call>\n<tool_call>\n{"name": "clock", ', '"arguments": {}}\n</tool_call>'],
    ],
    "markup": [
        *["It is far.\n</think>\n\n<tool_call>\n<func", "tion=weather>\n<parameter=days>\n1"],
        *["2\n</parameter>\n<parameter=city>\n34\n</parameter>\n", "</function>\n</tool_call>"],
    ],
    "words": ["one E", "ND E", "N", "D! two"],
    "odd": ['"\\\0\x1f\u2028', b"\xe2\x82", b"\xac\xf0\x9f", b"\x98\x80", "long" * 100],
}


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    return Scripted(tmp_path_factory.mktemp("scripted"), SCRIPTS)


@pytest.fixture(scope="module")
def actor(script):
    with (
        Server(
            script.folder, "--served-model-name", NAME, "--trust-request-chat-template"
        ) as running,
        client_of(running) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def client(chat_server):
    with client_of(chat_server) as connected:
        yield connected


def joined_completions(chunks):
    """The choices that a stream adds up to. In each chunk, ids and logprobs pair one to one."""
    choices = {}
    for piece in (piece.model_dump() for chunk in chunks for piece in chunk.choices):
        whole = choices.setdefault(piece["index"], piece)
        if whole is piece:
            continue
        assert whole["finish_reason"] is None
        assert len(piece["token_ids"]) == len(piece["logprobs"]["token_logprobs"])
        for key, values in piece.pop("logprobs").items():
            whole["logprobs"][key] += values
        whole |= piece | {key: whole[key] + piece[key] for key in ["text", "token_ids"]}
    return [choices[index] for index in range(len(choices))]


def test_a_chat_takes_a_seed_of_64_bits(client):
    def answer(seed):
        messages = [{"role": "user", "content": "Hi"}]
        reply = client.chat.completions.create(
            model=NAME, messages=messages, seed=seed, max_tokens=20
        )
        return reply.choices[0].message

    assert answer(2**64 - 2) == answer(2**64 - 2) != answer(2**64 - 3)


def test_a_completion_has_its_choices_by_prompt_and_then_by_sample(client):
    options = {"model": NAME, "seed": 2**63 + 1, "extra_body": {"return_token_ids": True}}
    prompts = ["Berth", "é"]
    reply = client.completions.create(prompt=prompts, n=2, **options)
    assert (reply.object, reply.model, reply.weight_version) == ("text_completion", NAME, "default")
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert len({tuple(choice.token_ids) for choice in reply.choices}) == 4
    for choice in reply.choices:
        prompt = encode(prompts[choice.index // 2])
        alone = client.completions.create(prompt=prompt, n=2, **options).choices[choice.index % 2]
        assert (choice.prompt_token_ids, choice.token_ids) == (prompt, alone.token_ids)
        assert choice.text == tiny_tokenizer().decode(choice.token_ids)
        assert choice.finish_reason == ("stop" if choice.token_ids[-1] == END else "length")
    assert max(len(choice.token_ids) for choice in reply.choices) == 16
    made = sum(len(choice.token_ids) for choice in reply.choices)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (7, made)
    assert reply.usage.total_tokens == 7 + made
    other = client.completions.create(prompt=prompts, **options | {"seed": 2**63 + 2})
    assert other.choices[0].token_ids != reply.choices[0].token_ids


@pytest.mark.parametrize("echo", [False, True])
def test_a_completion_stream_equals_the_whole_reply(client, echo):
    extra = {"return_token_ids": True, "ignore_eos": True, "prompt_logprobs": 1}
    never = [f"{chr(letter)}never" for letter in range(32, 127)]
    options = {"model": NAME, "prompt": [PROMPT, PROMPT[:2]], "n": 2, "seed": 1, "max_tokens": 300}
    options |= {"logprobs": 2, "echo": echo, "stop": never, "extra_body": extra}
    whole = client.completions.create(**options)
    usage = {"include_usage": True}
    *chunks, last = client.completions.create(**options, stream=True, stream_options=usage)
    expected = [choice.model_dump(exclude={"weight_version"}) for choice in whole.choices]
    assert joined_completions(chunks) == expected
    assert (last.choices, last.usage) == ([], whole.usage)
    assert {chunk.to_dict()["usage"] for chunk in chunks} == {None}
    assert {(chunk.id, chunk.weight_version) for chunk in chunks} == {(last.id, "default")}


def test_a_chat_is_the_completion_of_its_rendered_prompt(client):
    parts = [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]
    call = {"id": "a", "type": "function", "function": {"name": "clock", "arguments": '{"a":1}'}}
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "Noon"},
    ]
    rendered = (
        "<|turn|>system\nBe brief.<|end|>\n<|turn|>user\nH\ni<|end|>\n<|turn|>assistant\n"
        '<tool_call>\n{"name": "clock", "arguments": {"a": 1}}\n</tool_call><|end|>\n'
        "<|turn|>tool\nNoon<|end|>\n<|turn|>assistant\n"
    )
    options = {"model": NAME, "seed": 4, "extra_body": {"return_token_ids": True}}
    chat = client.chat.completions.create(
        messages=messages, max_completion_tokens=20, logprobs=True, top_logprobs=3, **options
    )
    plain = client.completions.create(prompt=rendered, max_tokens=20, logprobs=3, **options)
    choice, expected = chat.choices[0], plain.choices[0]
    assert (chat.object, chat.prompt_token_ids) == ("chat.completion", encode(rendered))
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert [entry.logprob for entry in choice.logprobs.content] == expected.logprobs.token_logprobs
    for entry, top in zip(choice.logprobs.content, expected.logprobs.top_logprobs, strict=True):
        assert [one.logprob for one in entry.top_logprobs] == sorted(top.values(), reverse=True)[:3]


def summary(choice):
    message = choice.message
    calls = [
        (one.function.name, json.loads(one.function.arguments)) for one in message.tool_calls or []
    ]
    reasoning = getattr(message, "reasoning", None)
    assert reasoning == getattr(message, "reasoning_content", None)
    return reasoning, message.content or None, calls, choice.finish_reason


def chat_both_ways(client, **options):
    """A whole reply, which must equal what the client itself assembles from a stream."""
    options = {"model": NAME, "messages": HI, "n": 2, "logprobs": True} | options
    whole = client.chat.completions.create(**options)
    with client.chat.completions.stream(**options) as stream:
        for _ in stream:
            pass
        streamed = stream.current_completion_snapshot
    for ours, theirs in zip(whole.choices, streamed.choices, strict=True):
        assert summary(ours) == summary(theirs)
        assert ours.logprobs.model_dump() == theirs.logprobs.model_dump()
    return whole


def test_tool_calls_and_reasoning_are_parsed(actor, script):
    options = {"tools": TOOLS} | script.say("json")
    reply = chat_both_ways(actor, **options)
    calls = [("weather", {"city": "Zürich"}), ("clock", {})]
    assert summary(reply.choices[1]) == ("Where?", "One moment.", calls, "tool_calls")
    assert len({call.id for choice in reply.choices for call in choice.message.tool_calls}) == 4

    single = chat_both_ways(
        actor, parallel_tool_calls=False, extra_body={"include_reasoning": False}, **options
    )
    assert summary(single.choices[0]) == (None, "One moment.", calls[:1], "tool_calls")
    cut = chat_both_ways(actor, max_tokens=5, **options)
    assert summary(cut.choices[0]) == (
        "Where?",
        'One moment.\n<tool_call>\n{"name": "wea',
        [],
        "length",
    )
    _, content, none, finish = summary(
        chat_both_ways(actor, tool_choice="none", **options).choices[0]
    )
    assert (content.count("<tool_call>"), none, finish) == (2, [], "stop")


def test_replies_have_the_client_s_own_types(actor, script):
    """The client builds its objects without checking them, unless it is told to."""
    strict = actor.copy(_extra_kwargs={"_strict_response_validation": True})
    assert [model.id for model in strict.models.list()] == [NAME]
    options = {"model": NAME, "n": 2} | script.say("json")
    assert len(strict.completions.create(prompt="Go", logprobs=2, **options).choices) == 2
    options |= {"messages": HI, "tools": TOOLS, "logprobs": True, "top_logprobs": 2}
    whole = strict.chat.completions.create(**options)
    usage = {"include_usage": True}
    *_, last = strict.chat.completions.create(**options, stream=True, stream_options=usage)
    assert last.usage.completion_tokens == whole.usage.completion_tokens


def test_markup_calls_follow_a_prompt_that_ends_in_think(actor, script):
    extra = {"chat_template": MARKUP_TEMPLATE, "chat_template_kwargs": {"opening": "<think>\n"}}
    reply = chat_both_ways(actor, tools=TOOLS, extra_body=extra, **script.say("markup"))
    calls = [("weather", {"days": 12, "city": "34"})]
    assert summary(reply.choices[0]) == ("It is far.", None, calls, "tool_calls")
    assert reply.choices[0].message.content is None


@pytest.mark.parametrize(("keep", "text"), [(False, "one END "), (True, "one END END!")])
def test_a_stop_string_that_spans_three_tokens(actor, script, keep, text):
    options = {"model": NAME, "prompt": "Go", "stop": ["never", "END!"]} | script.say("words")
    options["extra_body"] = {"include_stop_str_in_output": keep}
    choice = actor.completions.create(**options).choices[0]
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (text, "stop", "END!")
    chunks = actor.completions.create(**options, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == text


def test_only_a_stop_token_of_the_request_is_named(actor, script):
    options, second = {"model": NAME, "prompt": "Go"} | script.say("words"), script.ids["words"][1]
    choice = actor.completions.create(**options, extra_body={"stop_token_ids": [second]}).choices[0]
    assert (choice.text, choice.stop_reason) == ("one E", second)
    choice = actor.completions.create(**options).choices[0]
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (
        "one END END! two",
        "stop",
        None,
    )


@pytest.mark.parametrize("limit", range(1, 6))
def test_replies_are_valid_wherever_the_limit_cuts_a_character(actor, script, limit):
    pieces = [p if isinstance(p, bytes) else p.encode() for p in SCRIPTS["odd"][:limit]]
    choice = chat_both_ways(actor, max_tokens=limit, **script.say("odd")).choices[0]
    assert choice.message.content == b"".join(pieces).decode(errors="replace")
    assert [bytes(entry.bytes) for entry in choice.logprobs.content] == pieces


def test_echo_lists_the_prompt_and_offsets_count_characters(actor, script):
    options = {"model": NAME, "prompt": "aé", "echo": True, "logprobs": 0} | script.say("words")
    choice = actor.completions.create(max_tokens=2, **options).choices[0]
    assert choice.text == "aéone END E"
    assert choice.logprobs.tokens == ["a", "bytes:\\xc3", "bytes:\\xa9", "one E", "ND E"]
    assert choice.logprobs.text_offset == [0, 1, 2, 2, 7]
    assert choice.logprobs.token_logprobs[0] is choice.logprobs.top_logprobs[0] is None
    scored = actor.completions.create(max_tokens=0, **options).choices[0]
    assert (scored.text, scored.logprobs.token_logprobs) == (
        "aé",
        choice.logprobs.token_logprobs[:3],
    )


def test_errors_reach_the_client_as_its_own_exceptions(client):
    with pytest.raises(openai.NotFoundError, match="'other'.*'tiny'") as caught:
        client.completions.create(model="other", prompt="Hi")
    assert caught.value.param == "model"
    with pytest.raises(openai.BadRequestError, match="temperature is -1") as caught:
        client.chat.completions.create(model=NAME, messages=HI, temperature=-1, stream=True)
    assert caught.value.param == "temperature"
    raising = {"chat_template": "{{ raise_exception('Roles must alternate') }}"}
    with pytest.raises(openai.BadRequestError, match="Roles must alternate"):
        client.chat.completions.create(model=NAME, messages=HI, extra_body=raising)
    assert client.chat.completions.create(model=NAME, messages=HI, max_tokens=1).choices


def test_a_sample_that_fails_is_an_error_also_in_a_stream(client):
    extra = {"allowed_token_ids": [END], "min_tokens": 1}
    with pytest.raises(openai.BadRequestError, match="no token could be chosen"):
        client.completions.create(model=NAME, prompt="Hi", extra_body=extra)
    with pytest.raises(openai.APIError, match="no token could be chosen"):
        list(client.completions.create(model=NAME, prompt="Hi", extra_body=extra, stream=True))
