"""A chat template and its default variables, given in place of the model's on every way in."""

import json
import shutil

import pytest
from berth import LLM, BerthError, SamplingParams
from support.checkpoints import write_json
from support.command import berth
from support.completions import CHAT, HI
from support.markup import TOOLS
from support.rollouts import refusal

GIVEN = "{{ messages[0].content }},{{ mood }},{{ eos_token }},t"
DEFAULTS = {"mood": "calm", "eos_token": "."}


@pytest.fixture(scope="module")
def bare(reciter, tmp_path_factory):
    folder = shutil.copytree(reciter, tmp_path_factory.mktemp("bare") / "model")
    write_json(folder / "tokenizer_config.json", {"eos_token": "<end>"})
    return folder


@pytest.fixture(params=["file", "text"])
def given(request, tmp_path):
    path = tmp_path / "{my} template.jinja"
    path.write_text(GIVEN, encoding="utf-8-sig")
    return path if request.param == "file" else GIVEN


def test_the_server_says_how_to_give_a_template_and_then_takes_it(serve, bare, given):
    body = {"messages": HI, "temperature": 0}
    assert "with --chat-template" in refusal(serve(bare).request("POST", CHAT, body), 400)
    flags = "--chat-template", given, "--default-chat-template-kwargs", json.dumps(DEFAULTS)
    server = serve(bare, *flags)
    assert server.post(CHAT, body)["choices"][0]["message"]["content"] == "uvwxyz"
    assert server.get("/tokenizer_info")["chat_template"] == GIVEN
    for mood, shown in ("glad", b"glad"), (None, b"calm"):
        reply = server.post("/tokenize", body | {"chat_template_kwargs": {"mood": mood}})
        assert bytes(reply["tokens"]) == b"Hi,%s,.,t" % shown


def test_run_says_how_to_give_a_template_and_then_takes_it(bare, given):
    assert berth("run", bare, text="w\nx\n").stderr.count("--chat-template") == 1
    flags = "--chat-template", given, "--default-chat-template-kwargs", json.dumps(DEFAULTS)
    result = berth("run", bare, "-p", "Hi", *flags)
    assert result.stdout == "uvwxyz\n"
    assert f"prompt: {len('Hi,calm,.,t')} tokens" in result.stderr
    assert "--chat-template" not in result.stderr


def test_llm_says_how_to_give_a_template_and_then_takes_it(bare, given):
    with LLM(bare, max_total_tokens=256) as llm, pytest.raises(BerthError, match="chat_template"):
        llm.chat(HI)
    keywords = {"chat_template": given, "default_chat_template_kwargs": DEFAULTS}
    with LLM(bare, max_total_tokens=256, **keywords) as llm:
        assert llm.chat(HI, SamplingParams(max_tokens=1))[0].prompt == "Hi,calm,.,t"
        own = llm.chat(HI, SamplingParams(max_tokens=1), chat_template="{{ mood }}")
        assert own[0].prompt == "calm"


def test_it_replaces_every_template_of_the_model(reciter, tmp_path):
    folder = shutil.copytree(reciter, tmp_path / "model")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("its own")
    with LLM(folder, max_total_tokens=256, chat_template="{{ tools | length }}") as llm:
        output = llm.chat(HI, SamplingParams(max_tokens=1), tools=TOOLS)
    assert output[0].prompt == str(len(TOOLS))


@pytest.mark.parametrize("command", [["run", "-p", "Hi"], ["serve", "--port", 0]], ids=str)
@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("--chat-template", "absent.jinja", "neither Jinja text nor a file to read"),
        ("--chat-template", "\n{% if %}", "line 2: expected an expression"),
        ("--default-chat-template-kwargs", "[]", "default_chat_template_kwargs"),
        ("--default-chat-template-kwargs", '{"tools": []}', "'tools', which belongs in"),
    ],
)
def test_a_mistake_is_named_before_the_model_is_loaded(tmp_path, command, flag, value, message):
    assert message in berth(command[0], tmp_path, *command[1:], flag, value, expect=1).stderr
