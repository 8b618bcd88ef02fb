"""Under a response format, markup that is spelt within the answer is content."""

import json

import anthropic
import openai
import pytest
from support.completions import CHAT, COMPLETIONS, HI, NAME, Scripted
from support.marked import CALL_SIGNS, Marked, template_for

MARKUP = (
    ' <tool_call>{"name": "a"}</tool_call></think><think><response></response><function=a>'
    "</function><|end|><|start|>assistant<|channel|>analysis<|message|>x<|return|><|eom|>"
    '<|end_message|><|message_model|><|python_tag|>{"name": "a"}[TOOL_CALLS]a[ARGS]{} '
)
TOOLS = [{"type": "function", "function": {"name": "a", "parameters": {}}}]
SIGNS = {name: CALL_SIGNS[name] for name in ("openai", "muse", "inkling", "llama3_json", "mistral")}
SIGNS |= {"hermes": CALL_SIGNS["hermes"], "qwen3_coder": CALL_SIGNS["qwen3_coder"]}
SIGNS["granite"] = "<tool_call> <think></think> <response></response>"
MESSAGE_ENDS = {"openai": "<|end|>", "muse": "<|eom|>", "inkling": "<|end_message|>"}


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    return Marked(tmp_path_factory.mktemp("marked"))


@pytest.fixture(scope="module")
def server(marked):
    with marked.server() as started:
        yield started


def both_ways(server, body):
    """The content and the calls' names, which a stream must agree on."""
    with openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0) as client:
        fields = {"model": client.models.list().data[0].id, "messages": HI, "extra_body": body}
        whole = client.chat.completions.create(**fields).choices[0]
        chunks = [each.choices[0] for each in client.chat.completions.create(**fields, stream=True)]
    names = [call.function.name for call in whole.message.tool_calls or []]
    begun = [call.function.name for each in chunks for call in each.delta.tool_calls or []]
    assert "".join(each.delta.content or "" for each in chunks) == (whole.message.content or "")
    assert [name for name in begun if name] == names and whole.finish_reason != "length"
    return whole.message.content, names


@pytest.mark.parametrize("family", SIGNS)
def test_a_choice_comes_back_whole(server, marked, family):
    """A choice leaves the model only the spelling: by special tokens, or else byte by byte."""
    closers = {MESSAGE_ENDS.get(family, "</think>"): 30}
    headers = {"f": 25, "u": 25, "<|content_text|>": 45}
    body = {"chat_template": template_for(SIGNS[family]), "temperature": 0, "max_tokens": 500}
    for text, more, biases in [
        (MARKUP, {"tools": TOOLS}, {" ": 40, "<|channel|>": 45}),
        (MARKUP + "<|end_message|>", {}, {"<": 20, "<think>": 26}),
        ("y" + MARKUP + "<|end|>", {"include_stop_str_in_output": True}, {"<|channel|>": 20}),
    ]:
        fields = {"guided_choice": [text], "logit_bias": marked.biases(closers | headers | biases)}
        assert both_ways(server, body | more | fields) == (text, [])


def test_a_special_token_that_a_constraint_spells_is_not_hidden(server, marked):
    body = {"prompt": "a", "guided_choice": ["b[THINK]c"], "temperature": 0}
    body |= {"logit_bias": marked.biases({"[THINK]": 50}), "logprobs": 0}
    (choice,) = server.post(COMPLETIONS, body | {"include_stop_str_in_output": True})["choices"]
    assert choice["text"] == "b[THINK]c" and len(choice["logprobs"]["tokens"]) == 4
    assert choice["logprobs"]["text_offset"] == [0, 1, 8, 9]


CALL = '<tool_call>\n{"name": "a", "arguments": {}}\n</tool_call>'
ANSWER = json.dumps({"says": "<tool_call>{'name': 'a'} </think> <|end|> "})
OBJECT = {"response_format": {"type": "json_object"}}
ANY_TEXT = {"structural_tag": {"type": "structural_tag", "format": {"type": "any_text"}}}
# A family, a constraint, what the model says, and the content and the calls that are made of it.
STARTS = [
    ("hermes", OBJECT, "<think>a</think>\n\n" + CALL, None, ["a"]),
    ("hermes", {"regex": r"[\s\S]*"}, "<think>b</think>\n\n\n " + CALL, "\n " + CALL, []),
    ("hermes", {"regex": ".*"}, "<tool_call> is a <tool_call>", "<tool_call> is a <tool_call>", []),
    ("hermes", {"regex": ".*"}, " <think>c</think>", " <think>c</think>", []),
    ("hermes", ANY_TEXT, "So " + CALL, "So", ["a"]),
    ("llama3_json", OBJECT, '{"name": "a"}', '{"name": "a"}', []),
    ("llama3_json", OBJECT, '{"name": "a", "parameters": {}}', None, ["a"]),
    ("openai", OBJECT, "<|channel|>final<|message|>" + ANSWER, ANSWER, []),
]


def test_only_the_start_of_an_answer_can_be_markup(serve, tmp_path):
    scripted = Scripted(tmp_path, {said: [said] for _, _, said, *_ in STARTS})
    server = serve(tmp_path, "--trust-request-chat-template", "--served-model-name", NAME)
    for family, constraint, said, content, calls in STARTS:
        body = {"chat_template": template_for(SIGNS[family]), "tools": TOOLS, "max_tokens": 3}
        assert both_ways(server, body | constraint | scripted.say(said)) == (content, calls)

    more = scripted.say(STARTS[-1][2]) | {"chat_template": template_for(SIGNS["openai"])}
    shape = {"type": "json_schema", "schema": {"type": "object"}}
    body = {"input": "Hi", "max_output_tokens": 3, "text": {"format": shape | {"name": "a"}}}
    (message,) = server.post("/v1/responses", body | more)["output"]
    assert message["content"][0]["text"] == ANSWER
    more["output_config"] = {"format": shape}
    with (
        anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client,
        client.messages.stream(model=NAME, messages=HI, max_tokens=3, extra_body=more) as stream,
    ):
        assert stream.get_final_text() == ANSWER


def test_a_prompt_that_opens_the_content_gets_no_second_header(server):
    template = template_for(SIGNS["openai"]) + "<|channel|>final<|message|>"
    body = {"messages": HI, "chat_template": template, "guided_choice": ["yes"], "max_tokens": 9}
    assert server.post(CHAT, body)["choices"][0]["message"]["content"] == "yes"
