"""Where templates come from, and what happens to a request before it reaches one."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.chat_templates import (
    Chat,
    assistant,
    failure,
    model,
    reference,
    system,
    tool_call,
    user,
)
from support.native import Status

TOOLS = [{"type": "function", "function": {"name": "weather"}}]
TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}</>{% endfor %}"
NAMED = [{"name": name, "template": name} for name in ("rag", "tool_use", "default")]
CONFIG = "tokenizer_config.json"
TOOL_USE = "additional_chat_templates/tool_use.jinja"


@pytest.fixture
def chat(tmp_path):
    return model(tmp_path, {"chat_template.jinja": TURNS})


def normalized(chat, message):
    return json.loads(chat.render([message], chat_template="{{ messages[0] | tojson }}"))


@pytest.mark.parametrize(
    ("files", "without_tools", "with_tools"),
    [
        ({CONFIG: {"chat_template": "config"}}, "config", "config"),
        ({CONFIG: {"chat_template": NAMED}}, "default", "tool_use"),
        ({CONFIG: {"chat_template": NAMED}, "chat_template.jinja": "file"}, "file", "file"),
        ({"chat_template.jinja": "file", TOOL_USE: "tools"}, "file", "tools"),
        ({"additional_chat_templates/default.jinja": "named"}, "named", "named"),
        ({CONFIG: {"chat_template": None}, "chat_template.json": {"chat_template": "j"}}, "j", "j"),
        ({CONFIG: {"chat_template": "c"}, "chat_template.json": {"chat_template": "j"}}, "c", "c"),
        ({"chat_template.jinja": ""}, "", ""),
    ],
)
def test_template_sources_have_an_order(tmp_path, files, without_tools, with_tools):
    chat = model(tmp_path, files)
    assert chat.render() == chat.render(tools=[]) == without_tools
    assert chat.render(tools=TOOLS, tool_choice="none") == with_tools
    assert chat.render(tools=TOOLS, tool_choice="none", chat_template="request") == "request"


def test_a_template_that_leaves_the_tools_out_is_named(chat):
    assert "leaves them out" in failure(lambda: chat.render(tools=TOOLS), Status.UNSUPPORTED)
    moody = {"tools": TOOLS, "chat_template": "{{ tools[0].function.name if messages[1] }}"}
    assert chat.render([user("Hi")] * 2, **moody) == "weather"
    assert "leaves them out" in failure(lambda: chat.render(**moody), Status.UNSUPPORTED)
    assert chat.render(tools=TOOLS, chat_template="{{ tools | length }}") == "1"


@pytest.mark.parametrize("files", [{}, {CONFIG: {}}, {TOOL_USE: "tools"}])
def test_a_model_without_a_template_opens(tmp_path, files):
    chat = model(tmp_path, files)
    assert "no default chat template" in failure(chat.render, Status.NOT_FOUND)
    assert chat.render(chat_template="given") == "given"


def test_special_tokens_come_from_the_config_and_then_the_map(tmp_path):
    config = {
        "bos_token": "<s>",
        "eos_token": {"content": "</s>", "lstrip": False},
        "unk_token": None,
        "add_bos_token": True,
        "extra_special_tokens": {"image_token": "<image>"},
    }
    fallback = {"bos_token": "<other>", "pad_token": {"content": "<pad>"}}
    chat = model(tmp_path, {CONFIG: config, "special_tokens_map.json": fallback})
    template = "{{ bos_token, eos_token, pad_token, image_token, unk_token, add_bos_token }}"
    expected = "('<s>', '</s>', '<pad>', '<image>', Undefined, Undefined)"
    assert chat.render(chat_template=template) == expected
    replaced = chat.render(chat_template=template, chat_template_kwargs={"bos_token": ""})
    assert replaced == expected.replace("<s>", "")


@pytest.mark.parametrize("name", ["chat_template.jinja", CONFIG])
def test_a_byte_order_mark_and_crlf_change_nothing(tmp_path, name):
    template = "{% for m in messages %}\n  {{ m.content + '\n' }}\n  {% endfor %}\nend\n"
    text = json.dumps({"chat_template": template}, indent=1) if name == CONFIG else template
    chat = model(tmp_path, {name: "\ufeff" + text.replace("\n", "\r\n")})
    assert chat.render() == reference(template)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"chat_template.jinja": "a\n{{ }}"}, "chat_template.jinja, line 2: expected"),
        ({"chat_template.jinja": b"a\n\n\xff"}, "chat_template.jinja, line 3: the byte 0xff"),
        ({CONFIG: {"chat_template": "{% if %}"}}, f"chat_template of {CONFIG}, line 1"),
        ({"chat_template.jinja": "fine", TOOL_USE: "{{"}, f"{TOOL_USE}, line 1"),
    ],
)
def test_a_broken_template_fails_the_rendering_and_not_the_open(tmp_path, files, message):
    chat = model(tmp_path, files)
    assert message in failure(lambda: chat.render(tools=TOOLS))
    assert chat.render(chat_template="given") == "given"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({CONFIG: '{"bos_token": '}, f"{CONFIG} is not a JSON object"),
        ({CONFIG: {"bos_token": 1}}, f"{CONFIG}: bos_token is an integer, but must be a string"),
        ({CONFIG: {"chat_template": {}}}, "chat_template is a dict, but must be a string"),
        ({CONFIG: {"chat_template": [{"name": "default"}]}}, "a named template is missing"),
        ({"chat_template.jinja": "version https://git-lfs.github.com/spec/v1"}, "Git LFS pointer"),
    ],
)
def test_a_damaged_file_fails_the_open(tmp_path, files, message):
    assert message in failure(lambda: model(tmp_path, files))


def test_a_missing_folder_is_not_a_model_without_a_template(tmp_path):
    assert "absent is not a folder" in failure(lambda: Chat(tmp_path / "absent"), Status.NOT_FOUND)


def test_the_request_becomes_variables(chat):
    template = "{{ tools, documents, add_generation_prompt, extra }}"
    fields = {
        "tools": TOOLS,
        "documents": [{"text": "a\0b"}],
        "add_generation_prompt": False,
        "chat_template_kwargs": {"extra": [-(2**63), 2**63 - 1, 1e30, {"a": '"\\u0000": 9' * 30}]},
    }
    assert chat.render(chat_template=template) == "(None, None, True, Undefined)"
    assert chat.render(chat_template=template, **fields) == reference(template, **fields)


def test_text_parts_are_joined(chat):
    parts = [{"type": "text", "text": "one "}, {"type": "text", "text": "two"}]
    assert normalized(chat, user(parts)) == user("one \ntwo")


def test_a_part_that_is_not_text_is_refused_by_name(chat):
    parts = [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": "a.png"}}]
    message = failure(lambda: chat.render([user(parts)]), Status.UNSUPPORTED)
    assert "messages[0].content[1].type is 'image_url'" in message


def test_members_that_hold_nothing_go_but_content_stays(chat):
    calls = [tool_call({})]
    assert normalized(chat, assistant(None, tool_calls=calls)) == assistant("", tool_calls=calls)
    assert normalized(chat, {"role": "assistant", "tool_calls": [], "name": None}) == assistant("")


@pytest.mark.parametrize(
    ("given", "seen"),
    [('{"a":[1,"é"]}', {"a": [1, "é"]}), ("", {}), ('{"a":', '{"a":'), ("[1]", "[1]")],
)
def test_arguments_become_a_dict_if_they_spell_one(chat, given, seen):
    calls = [tool_call(given), {"name": "flat", "arguments": given}]
    expected = [tool_call(seen), {"name": "flat", "arguments": seen}]
    assert normalized(chat, assistant("", tool_calls=calls))["tool_calls"] == expected


@pytest.mark.parametrize(("given", "text"), [('{"a":1}', '{"a":1}'), ({"a": "é"}, '{"a": "é"}')])
def test_a_template_that_needs_arguments_as_text_gets_text(chat, given, text):
    template = "{{ '>' + messages[0].tool_calls[0].function.arguments }}"
    messages = [assistant(None, tool_calls=[tool_call(given)])]
    assert chat.render(messages, chat_template=template) == ">" + text


@pytest.mark.parametrize("field", ["reasoning_content", "thinking", "reasoning"])
def test_reasoning_reaches_a_template_under_the_name_that_it_reads(chat, field):
    template = "{{ messages[0].reasoning_content }} {{ messages[0].thinking }}"
    assert chat.render([assistant("", **{field: "hm"})], chat_template=template) == "hm hm"


def test_empty_reasoning_does_not_hide_another_field(chat):
    template = "{{ messages[0].reasoning_content }} {{ messages[0].thinking }}"
    message = assistant("", reasoning_content="", thinking="", reasoning="hm")
    assert chat.render([message], chat_template=template) == "hm hm"


@pytest.mark.parametrize("text", ["{'a': True,}", '{"a": 1 /* one */}'])
def test_arguments_that_would_be_altered_stay_text(chat, text):
    message = normalized(chat, assistant(None, tool_calls=[tool_call(text)]))
    assert message["tool_calls"][0]["function"]["arguments"] == text


EDGES = [edge + step for edge in (-(2**63), 2**63, 2**64, 10**400) for step in (-1, 0, 1)]


def test_integers_of_any_size_are_written_as_they_were_given(chat):
    lookalikes = [1e30, -(2.0**63), f"{2**70}", f"\\\" {2**70} '", {f"{2**70}": 2**70}]
    tools = [{"enum": EDGES + lookalikes}]
    template = (
        "{{ tools | tojson }} {{ tools }}{% for n in tools[0].enum %}"
        "{{ n ~ (n is integer, n is number, n is float, not n, n == 'a') }}{% endfor %}"
    )
    assert chat.render(tools=tools, chat_template=template) == reference(template, tools=tools)
    call = assistant(None, tool_calls=[tool_call(json.dumps(tools[0]))])
    assert normalized(chat, call)["tool_calls"][0]["function"]["arguments"] == tools[0]


@pytest.mark.parametrize(
    "use",
    ["n + 1", "-n", "n > 0", "n == 0", "n | int", "n | float", "n | abs", "n | round", "'%d' % n"]
    + ["range(n)", "'ab'[:n]", "n is odd", "[n, 1] | max"],
)
def test_an_integer_beyond_64_bits_is_never_computed_with(chat, use):
    fields = {"chat_template": "{{ " + use + " }}", "chat_template_kwargs": {"n": 2**64}}
    assert "64 bits" in failure(lambda: chat.render(**fields), Status.UNSUPPORTED)


def test_every_escaped_character_arrives_as_itself(chat):
    text = "".join(map(chr, range(0x10000, 0x110000, 0x101))) + "\\ud876\\udc00 \\\U0002d800"
    body = {"messages": [user(text)], "chat_template": "{{ messages[0].content }}"}
    assert chat.render_bytes(json.dumps(body).encode()) == text


def test_developer_becomes_system_unless_the_template_knows_it(chat):
    messages = [{"role": "developer", "content": "Be brief."}]
    mentions = "{# developer #}{{ 'a developer' and '' }}" + TURNS
    knows = "{% if messages[0].role == 'developer' %}" + TURNS + "{% endif %}"
    assert chat.render(messages, chat_template=mentions) == "<system>Be brief.</>"
    assert chat.render(messages, chat_template=knows) == "<developer>Be brief.</>"


def test_later_instructions_are_rendered_or_refused_but_never_dropped(chat):
    messages = [system("A"), user("B"), system("A")]
    skips = TURNS.replace("messages", "messages if m.role != 'system'")
    assert chat.render(messages) == "<system>A</><user>B</><system>A</>"
    message = failure(
        lambda: chat.render(messages, chat_template="{{ messages[0].content }}" + skips)
    )
    assert "would drop a system or developer message from messages[2] on" in message


def test_a_template_that_raises_fails_only_that_request(tmp_path):
    template = "{{ raise_exception('One at a time, é!') if messages[1] }}fine"
    chat = model(tmp_path, {"chat_template.jinja": template})
    messages = [user("a"), assistant("", tool_calls=[tool_call("{}")])]
    assert failure(lambda: chat.render(messages)) == "One at a time, é!"
    assert chat.render() == "fine"


@pytest.mark.parametrize("content", ["One, two", "One, two, \n", ""])
@pytest.mark.parametrize("field", [True, "reasoning_content"])
@pytest.mark.parametrize("trim", ["", " | trim"])
def test_the_final_message_is_continued_as_in_transformers(chat, content, field, trim):
    template = TURNS.replace(
        "{{ m.content }}", f"{{{{ m.thinking{trim} }}}}|{{{{ m.content{trim} }}}}"
    )
    messages = [user("One, two"), assistant(content, reasoning_content=content)]
    ours = chat.render(messages, chat_template=template, continue_final_message=field)
    assert ours == reference(template, messages, continue_final_message=field)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": []}, "messages is missing or empty"),
        ({"messages": "Hi"}, "messages is a string, but must be a list"),
        ({"messages": [user("a"), 1]}, "messages[1] is an integer, but must be an object"),
        ({"messages": [{"content": "a"}]}, "messages[0].role is missing"),
        ({"messages": [user(1)]}, "messages[0].content is an integer, but must be a string or"),
        ({"messages": [user([None])]}, "messages[0].content[0] is none, but must be an object"),
        ({"messages": [user([{"type": "text"}])]}, "messages[0].content[0].text is missing"),
        ({"messages": [assistant("", tool_calls=[1])]}, "messages[0].tool_calls[0] is an integer"),
        ({"tools": {}}, "tools is a dict, but must be a list"),
        ({"documents": ["a"]}, "documents[0] is a string, but must be an object"),
        ({"add_generation_prompt": 1}, "add_generation_prompt is an integer, but must be true"),
        ({"chat_template": 1}, "chat_template is an integer, but must be a string"),
        ({"chat_template_kwargs": {"tools": []}}, "has 'tools', which belongs in the request"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "are both set"),
        ({"continue_final_message": "thinking"}, "the final message's 'thinking' is missing"),
        ({"continue_final_message": True, "chat_template": "x"}, "so it can't be continued"),
    ],
)
def test_a_bad_request_says_what_is_wrong(chat, fields, message):
    assert message in failure(lambda: chat.render(**fields))


@pytest.mark.parametrize(
    ("request_bytes", "status", "message"),
    [
        (b'{"messages": [', Status.INVALID, "the chat request is not a JSON object"),
        (b'{"messages": "\xed\xa0\x80"}', Status.INVALID, "0xed is not valid UTF-8"),
        (b'{"tools": [{"a\\u0000b" : 1}]}', Status.INVALID, "a key holds a NUL"),
    ],
)
def test_json_is_never_read_as_something_else(chat, request_bytes, status, message):
    assert message in failure(lambda: chat.render_bytes(request_bytes), status)


def test_threads_share_one_handle(tmp_path):
    template = (
        "{% for i in range(300) %}{{ 'joined ' 'literals ' + messages[0].content }}{% endfor %}"
    )
    chat = model(tmp_path, {"chat_template.jinja": template})
    with ThreadPoolExecutor(4) as pool:
        rendered = list(pool.map(lambda i: chat.render([user(str(i))]), range(400)))
    assert rendered == [f"joined literals {i}" * 300 for i in range(400)]
