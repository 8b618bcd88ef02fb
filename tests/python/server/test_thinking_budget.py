"""The reasoning is closed at its budget, under each dialect's name for that."""

import json

import anthropic
import pytest
from berth import SamplingParams
from support.completions import CHAT, COMPLETIONS, HI, INFERENCE, NAME, SGLANG, body_for, tokens_of
from support.engine import Logprobs, Mode
from support.marked import Marked
from support.models import encode
from support.package import opened

MARKS = [
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought", "<channel|>"),
    ("Here is my thought process:", "Here is my response:"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    (" to=self<|message|>", "<|eom|><|start|>assistant"),
    ("<|content_thinking|>", "<|end_message|><|message_model|>"),
]


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    return Marked(tmp_path_factory.mktemp("marked"))


def budget(tokens):
    return {"has_thinking_budget": True, "thinking_budget": tokens}


def test_every_familys_reasoning_is_closed_at_the_budget(start, marked):
    engine = start(marked.folder, dummy_weights=True)

    def said(prompt, tokens, length, biases=None, **more):
        biases = marked.biases({"x": 50} | (biases or {}))
        options = {"max_tokens": length, "logit_bias": biases} | budget(tokens) | more
        return marked.decode(engine.generate(marked.encode(prompt), **options).tokens)

    for opening, close in MARKS:
        length = len(marked.encode(close)) + 2
        assert said(f"a{opening}", 3, 3 + length) == f"xxx{close}xx"
        assert said(f"a{opening}", 0, length) == f"{close}xx"
        assert said(f"a{opening}bb", 3, 1 + length) == f"x{close}xx"
        assert said(f"a{opening}b{close}", 0, 2) == "xx"
        assert said(f"a{opening}b<|turn|>", 0, 2) == "xx"

    # The model opens it, and does so again within its answer, where that is only text.
    assert said("a", 2, 6, {"<think>": 60}) == "<think>" * 3 + "</think>" + "<think>" * 2
    assert (
        said("a<think>", 2, 4, {"</think>": 110, "x": 100, "y": 80, "z": 60}, presence_penalty=70)
        == "</think>xyz"
    )
    choice = {"structured_outputs": json.dumps({"choice": ["yes"]})}
    assert said("a<think>", 2, 9, {"y": 9}, **choice) == "xx</think>yes<|stop|>"
    text = {"structured_outputs": json.dumps({"regex": "<think>x{3}"})}
    assert said("a", 1, 9, {"<think>": 9}, **text) == "<think>xxx<|stop|>"


def test_a_budget_changes_no_bit_before_it_and_none_depends_on_the_batch(start, model_a):
    prompt, close = encode("a<think>"), encode("</think>")
    options = {"max_tokens": 60, "temperature": 1, "ignore_eos": True}
    options["logprobs_mode"] = Logprobs.PROCESSED
    alone, crowded = start(model_a), start(model_a, max_total_tokens=128)
    cases = [options | {"seed": tokens} | budget(tokens) for tokens in (1, 9, 20, 35)]
    crowded.pause(Mode.KEEP)
    requests = [crowded.submit(prompt, **case) for case in cases]
    crowded.resume()
    for case, request in zip(cases, requests, strict=True):
        result, at = request.result(), case["thinking_budget"]
        free = alone.generate(prompt, **options, seed=at)
        assert result == alone.generate(prompt, **case)
        assert result.tokens[: at + len(close)] == free.tokens[:at] + close
        assert result.logprobs[: at + len(close)].tolist() == [
            *free.logprobs[:at],
            *[0] * len(close),
        ]
        # A rollout that is resumed halfway through the mark goes on as it would have.
        done = result.tokens[: at + 3]
        rest = alone.generate(prompt + done, **case | {"max_tokens": 60 - len(done)})
        assert done + rest.tokens == result.tokens
    assert sum(request.reply().preemptions for request in requests) > 0


@pytest.mark.parametrize(
    ("route", "sampling", "fields"),
    [
        (COMPLETIONS, {"thinking_token_budget": 2}, {}),
        (INFERENCE, {"thinking_token_budget": 2}, {}),
        (CHAT, {}, {"thinking": {"type": "enabled", "budget_tokens": 2}}),
        (CHAT, {"custom_params": {"thinking_budget": 2}}, {}),
        (SGLANG, {"custom_params": {"thinking_budget": 2}}, {}),
        (SGLANG, {}, {"max_thinking_tokens": 2}),
    ],
)
def test_each_dialects_name_sets_it(chat_server, route, sampling, fields):
    body = body_for(route, encode("a<think>"), 10, sampling, **fields)
    assert tokens_of(chat_server.post(route, body))[2:] == encode("</think>")
    unlimited = json.loads(json.dumps(body).replace(": 2}", ": -1}"))
    assert tokens_of(chat_server.post(route, unlimited))[2:] != encode("</think>")
    wrong = json.loads(json.dumps(body).replace(": 2}", ": -2}"))
    assert chat_server.request("POST", route, wrong).status == 400


def test_anthropics_client_gets_its_answer_after_the_budget(chat_server):
    extra = {"chat_template_kwargs": {"opening": "<think>"}, "logit_bias": {encode("x")[0]: 50}}
    with anthropic.Anthropic(base_url=chat_server.url, api_key="none", max_retries=0) as client:
        thought, answer = client.messages.create(
            model=NAME,
            messages=HI,
            max_tokens=15,
            thinking={"type": "enabled", "budget_tokens": 5},
            extra_body=extra,
        ).content
    assert (thought.thinking, answer.text) == ("xxxxx", "xx")


@pytest.mark.parametrize("kind", ["embedded", "remote"])
def test_the_package_takes_vllms_parameter(model_a, kind):
    params = SamplingParams(thinking_token_budget=1, max_tokens=10, logit_bias={encode("x")[0]: 50})
    with opened(kind, model_a) as llm:
        assert llm.generate("a<think>", params)[0].outputs[0].text == "x</think>x"
