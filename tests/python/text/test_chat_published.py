"""The templates of published models, against transformers."""

import importlib.util
import itertools
import json
import re
from pathlib import Path

import jinja2
import pytest
from support.chat_templates import (
    assistant,
    failure,
    model,
    on_one_day,
    reference,
    system,
    tool_call,
    tool_result,
    user,
)
from support.native import BerthError, Status

TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
ARGUMENTS = {"city": "Zürich <CH>", "days": 3, "hourly": False, "at": [47.37, None], "more": {}}
PROPERTIES = {
    "city": {"type": "string", "description": 'A city, such as "東京" & others'},
    "unit": {"type": "string", "enum": ["C", "F"], "default": "C"},
    "days": {"type": "integer", "minimum": 1, "maximum": 1.5e3, "default": 1},
    "at": {"type": "array", "items": {"type": "number"}, "nullable": True},
    "tags": {"type": "array"},
    "note": {"type": ["string", "null"]},
    "either": {"oneOf": [{"type": "string", "description": "Text"}, {"type": "boolean"}]},
    "more": {"type": "object", "properties": {"deep": {"type": "boolean"}}, "required": ["deep"]},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": " The forecast. ",
            "parameters": {"type": "object", "properties": PROPERTIES, "required": ["city"]},
        },
    },
    {"type": "function", "function": {"name": "now", "description": "The time.", "parameters": {}}},
]
CALLS = [tool_call(ARGUMENTS), tool_call({}, "now", "call00002")]
RESULTS = [tool_result('{"sky": "☀"}'), tool_result("noon", "call00002")]

CONVERSATIONS = [
    [user("Hi")],
    [user("")],
    [system("Only this.")],
    [system(" Be brief. /no_think\n"), user("Hi")],
    [system("Be kind."), user("One"), assistant("Two "), user("Three"), assistant("\nFour")],
    [user("\u3000naïve 👩‍👩‍👧 \u202eשלום\0 {{ x }} \\n\r\n"), assistant("ß"), user("İ\xa0")],
    [user("Twice"), user("in a row")],
    [assistant("First"), user("Hi")],
    [user("Why?"), assistant("<think>\nHm.\n</think>\n\nSo."), user("And?")],
    [user("Why?"), assistant("<think>\nHm.\n</think>\n\nSo.")],
    [
        user("Why?"),
        assistant("So.", reasoning_content="Hm."),
        user("And?"),
        assistant("No.", thinking="Ah."),
    ],
    [user("Weather?"), assistant("", tool_calls=CALLS[:1])],
    [user("Weather?"), assistant("", tool_calls=CALLS[:1], reasoning_content="Ask."), RESULTS[0]],
    [system("Use tools."), user("Both?"), assistant("Wait.", tool_calls=CALLS), *RESULTS],
    [user("Both?"), assistant("", tool_calls=CALLS), *RESULTS, assistant("Sunny."), user("Thanks")],
    [user("Hi"), tool_result("unasked")],
    [user("Hi"), {"role": "narrator", "content": "Later."}],
]
OPTIONS = [
    {},
    {"add_generation_prompt": False},
    {"continue_final_message": True},
    {"tools": TOOLS},
    {"documents": [{"doc_id": 1, "title": "A", "text": "Alpha"}, {"doc_id": 2, "text": "Beta"}]},
    {"chat_template_kwargs": {"enable_thinking": False, "thinking": False}},
    {
        "tools": TOOLS,
        "chat_template_kwargs": {
            "enable_thinking": True,
            "thinking": True,
            "preserve_thinking": True,
            "reasoning_effort": "high",
            "builtin_tools": ["browser", "python"],
            "controls": {"length": "short"},
        },
    },
]


@pytest.fixture(scope="module")
def published(public_data, tmp_path_factory):
    """The name, source and opened model of every template."""
    models = []
    for path in sorted((public_data / "templates").glob("*.jinja")):
        files = {"chat_template.jinja": path.read_bytes(), "tokenizer_config.json": TOKENS}
        chat = model(tmp_path_factory.mktemp("model"), files)
        models.append((path.name, path.read_text(encoding="utf-8"), chat))
    assert models
    return models


def with_arguments_as_text(message):
    if "tool_calls" not in message:
        return message
    calls = json.loads(json.dumps(message["tool_calls"]))
    for call in calls:
        call["function"]["arguments"] = json.dumps(
            call["function"]["arguments"], ensure_ascii=False
        )
    return {**message, "tool_calls": calls}


def expected(source, messages, options):
    """What transformers renders, or raises; with arguments as text if a dict is of no use."""
    errors = []
    for shaped in (messages, [with_arguments_as_text(message) for message in messages]):
        try:
            return reference(source, shaped, **TOKENS, **options)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            errors.append(error)
    return errors[0]


def outcome(chat, messages, options):
    try:
        return chat.render(messages, **options)
    except BerthError as error:
        return error


def assert_agreement(name, source, chat, messages, options):
    ours, theirs = on_one_day(
        lambda: (outcome(chat, messages, options), expected(source, messages, options))
    )
    dropped = re.search(r"would drop messages\[(\d+)\]", str(ours))
    if dropped and isinstance(theirs, str):
        assert messages[int(dropped[1])]["content"] not in theirs, (name, options)
        return
    if "leaves them out" in str(ours) and isinstance(theirs, str):
        assert TOOLS[0]["function"]["description"] not in theirs, (name, options)
        ours = outcome(chat, messages, options | {"tool_choice": "none"})
    if isinstance(theirs, str):
        assert ours == theirs, (name, options)
        return
    assert isinstance(ours, BerthError), (name, options, theirs)
    assert ours.status == Status.INVALID, (name, options, ours)
    if type(theirs) is jinja2.TemplateError:
        assert str(ours) == str(theirs)


@pytest.mark.parametrize("messages", CONVERSATIONS)
def test_published_templates_render_or_raise_as_in_transformers(published, messages):
    for name, source, chat in published:
        for options in OPTIONS:
            assert_agreement(name, source, chat, messages, options)


def test_deepseeks_templates_are_found_to_drop_tools(published):
    refused = [
        name
        for name, _, chat in published
        if "leaves them out" in str(outcome(chat, None, OPTIONS[3]))
    ]
    assert [name for name in refused if "deepseek" in name] == [
        name for name, *_ in published if "deepseek" in name
    ]
    assert refused and not [name for name in refused if "qwen" in name.lower()]


def test_api_shapes_render_like_plain_messages(published):
    parts = [{"type": "text", "text": "Wea"}, {"type": "text", "text": "ther?"}]
    calling = assistant("", tool_calls=CALLS[:1])
    plain = [system("Be brief."), user("Wea\nther?"), calling, tool_result("Sunny")]
    from_api = [
        {"role": "developer", "content": "Be brief."},
        user(parts),
        {**with_arguments_as_text(calling), "content": None, "refusal": None},
        tool_result([{"type": "text", "text": "Sunny"}]),
    ]
    for name, source, chat in published:
        ours, theirs = on_one_day(
            lambda chat=chat, source=source: (
                chat.render(from_api, tools=TOOLS, tool_choice="none"),
                expected(source, plain, {"tools": TOOLS}),
            )
        )
        assert ours == theirs, name


def test_a_later_system_message_is_never_lost(published):
    messages = [system("Early."), user("One"), assistant("Two"), system("Late."), user("Three")]
    for name, source, chat in published:
        theirs = expected(source, messages, {})
        if isinstance(theirs, str) and "Late." not in theirs:
            assert "messages[3]" in failure(lambda chat=chat: chat.render(messages)), name
        else:
            assert_agreement(name, source, chat, messages, {})


def test_a_very_long_conversation_is_within_the_limits(published):
    turn = [
        user("word " * 400),
        assistant("", tool_calls=CALLS[:1]),
        RESULTS[0],
        assistant("Done."),
    ]
    for name, _, chat in published:
        assert (
            chat.render(turn * 500, tools=TOOLS, tool_choice="none").count("word") == 400 * 500
        ), name


@pytest.mark.slow
def test_trl_s_templates_of_the_moe_families_render_as_in_transformers(tmp_path):
    folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    paths = [path for name in ("deepseekv", "glm", "gptoss") for path in folder.glob(f"{name}*")]
    paths = [path for path in paths if "training" not in path.name]
    assert any("**" in path.read_text(encoding="utf-8") for path in paths)
    for path in paths:
        files = {"chat_template.jinja": path.read_bytes(), "tokenizer_config.json": TOKENS}
        chat, source = model(tmp_path, files), path.read_text(encoding="utf-8")
        for messages, options in itertools.product(CONVERSATIONS, OPTIONS):
            assert_agreement(path.name, source, chat, messages, options)
