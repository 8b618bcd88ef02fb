"""What the generating routes refuse, ignore and fill in, and how text becomes a prompt."""

import random
import re

import pytest
import tokenizers
from berth._library import listed_by
from support.checkpoints import write_json
from support.completions import (
    CHAT,
    COMPLETIONS,
    HI,
    INFERENCE,
    PROMPT,
    ROUTES,
    SGLANG,
    body_for,
    events_of,
    logprobs_of,
    tokens_of,
    with_logprobs,
    with_template,
)
from support.models import END, MARK, STOP, TURN, VOCABULARY, encode, tiny_tokenizer
from support.native import ROOT, abi
from support.rollouts import queued


@pytest.fixture
def server(chat_server):
    return chat_server


def refusal(server, route, body, status=400):
    response = server.request("POST", route, body)
    assert response.status == status, response.text
    error = response.json()["error"]
    assert set(error) == ({"message"} if route == SGLANG else {"message", "type", "param", "code"})
    return error["message"]


BAD_SAMPLING = {
    "n": [0, 1025, 1.5, "1"],
    "temperature": [-1, "hot", float("nan"), float("inf")],
    "top_p": [0, 1.1],
    "top_k": [-2, 0.5],
    "min_p": [-0.1, 2],
    "repetition_penalty": [0],
    "presence_penalty": [3],
    "frequency_penalty": [-3],
    "stop": ["", 3, [3], [None], ["a\0"], ["x" * 1025], ["x"] * 257],
    "stop_token_ids": [3, [-1], [VOCABULARY], ["1"], [None], [2**32]],
    "logit_bias": [[], {"x": 1}, {"": 1}, {"-1": 1}, {"1x": 1}, {VOCABULARY: 1}, {"1": "much"}],
    "ignore_eos": [1],
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_bad_value_is_refused_by_name(server, route):
    own = {"max_tokens": [-1, 2**70], "seed": ["1", 0.5], "allowed_token_ids": [[], [VOCABULARY]]}
    own |= {"prompt_logprobs": [-1, 1025], "best_of": [2]}
    if route == SGLANG:
        own = {"max_new_tokens": [-1], "sampling_seed": ["1"], "top_k": [0], "custom_params": [1]}
    for key, values in [*BAD_SAMPLING.items(), *own.items()]:
        for value in values:
            assert key in refusal(server, route, body_for(route, sampling={key: value})), value
    for key, value in {"stream": "yes", "cache_salt": 1, "return_sampling_mask": 1}.items():
        assert key in refusal(server, route, body_for(route, **{key: value}))
    for prompt in [[], 3, {}, [-1], [VOCABULARY], [1, None], [1.5], [1, "a"], [[1], 2], None]:
        assert refusal(server, route, body_for(route, prompt))


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        (COMPLETIONS, {"prompt": [[1], [1, 999]]}, "prompt 1: the request: prompt[1] is 999"),
        (COMPLETIONS, {"prompt": [[1]] * 4097}, "4097 prompts; the limit is 4096"),
        (COMPLETIONS, {"prompt": [[1]] * 17, "n": 1024}, "17408 choices; the limit is 16384"),
        (COMPLETIONS, {"prompt": [1], "request_id": "x" * 257}, "257 bytes"),
        (COMPLETIONS, {"prompt": [1], "cache_salt": "x" * 4097}, "4097 bytes; the limit is 4096"),
        (SGLANG, {"text": "a", "extra_key": "x" * 4097}, "4097 bytes; the limit is 4096"),
        (COMPLETIONS, {"prompt": [1], "routed_experts_format": "x"}, "vllm or prime-rl"),
        (COMPLETIONS, {"prompt": [1], "return_sampling_mask": True}, "needs min_p, top_k or top_p"),
        (CHAT, {"messages": HI, "top_logprobs": 2}, "logprobs is not true"),
        (CHAT, {"messages": [{"content": "Hi"}]}, "messages[0].role is missing"),
        (INFERENCE, {"token_ids": [1]}, "sampling_params is missing"),
        (INFERENCE, {"token_ids": "Hi", "sampling_params": {}}, "list of token ids"),
        (SGLANG, {"text": "a", "input_ids": [1]}, "both text and input_ids"),
        (SGLANG, {"text": [1]}, "must be a string"),
        (SGLANG, {"text": ["a", "b"], "rid": ["a"]}, "rid has 1 entries, but there are 2"),
        ("/tokenize", {}, "prompt is missing"),
        ("/detokenize", {"tokens": [VOCABULARY]}, f"tokens[0] is {VOCABULARY}"),
    ],
)
def test_a_bad_request_says_what_was_found(server, route, body, words):
    assert words in refusal(server, route, body)


def test_biases_for_a_batch_are_bounded(serve, altered, chat_model):
    server = serve(altered(chat_model, vocab_size=9000), "--load-format", "dummy")
    body = {"prompt": [[1]] * 4000, "allowed_token_ids": [*range(9000)], "max_tokens": 0}
    assert "36000000 entries" in refusal(server, COMPLETIONS, body)


def known_fields():
    """Those in the server's own tables, and in the library's."""
    tables = (ROOT / "app/server/routes/generate").glob("*_fields.c")
    keys = {key for path in tables for key in re.findall(r'\{"(\w+)", ', path.read_text())}
    for field in listed_by("sampling_field", abi.SamplingField):
        keys |= {name.decode() for name in (field.name, field.sglang_name) if name}
    return sorted(keys)


def test_every_known_field_is_documented():
    page = (ROOT / "docs" / "generation.md").read_text()
    assert len(known_fields()) > 80
    assert [key for key in known_fields() if not re.search(rf"`{key}\b", page)] == []


def test_odd_values_in_any_fields_get_a_reply_or_a_refusal(server):
    keys = [*known_fields(), "messages", "tools", "text", "input_ids", "sampling_params"]
    values = [
        True,
        False,
        -1,
        0,
        1,
        3,
        0.5,
        1e300,
        "",
        "a",
        "\0",
        [],
        [2],
        [[1]],
        ["a"],
        {},
        {"1": 1},
    ]
    generator, served = random.Random(1), 0
    for _ in range(1000):
        route = generator.choice(ROUTES)
        odd = {key: generator.choice(values) for key in generator.sample(keys, 2)}
        body = with_logprobs(route, sampling=odd, stream=generator.random() < 0.3) | odd
        response = server.request("POST", route, body)
        assert response.status in (200, 400, 404), body
        assert response.events() if response.text.startswith("data: ") else response.json()
        served += response.status == 200
    assert 100 < served < 900


NAMED_TOOL = {"type": "function", "function": {"name": "clock"}}


@pytest.mark.parametrize(
    ("route", "nested", "key", "refused", "harmless"),
    [
        (CHAT, False, "response_format", {"json_schema": {}}, {}),
        (CHAT, False, "response_format", {"type": "xml"}, {"json_schema": None, "type": "text"}),
        (CHAT, False, "tool_choice", "always", "auto"),
        (CHAT, False, "tool_choice", {"type": "function"}, ""),
        (CHAT, False, "function_call", {"name": "clock"}, {}),
        (CHAT, False, "modalities", ["audio"], []),
        (CHAT, False, "separate_reasoning", False, True),
        (CHAT, False, "web_search_options", {}, None),
        (COMPLETIONS, False, "truncation_side", "right", ""),
        (SGLANG, False, "token_ids_logprob", [[0]], [[]]),
        (CHAT, False, "functions", [NAMED_TOOL["function"]], []),
        (CHAT, False, "modalities", ["text", "audio"], ["text"]),
        (COMPLETIONS, False, "suffix", "end", ""),
        (COMPLETIONS, True, "use_beam_search", True, False),
        (SGLANG, False, "image_data", ["a.png"], [None]),
        (SGLANG, False, "lora_path", "adapter", None),
        (INFERENCE, True, "prompt_logprob_token_ids", [0], []),
        (COMPLETIONS, True, "trace_decode_token_ids", [0], None),
        (SGLANG, True, "beam_width", 4, 1),
        (INFERENCE, False, "output_mode", "text", "tokens"),
        (INFERENCE, False, "content_parts", [{"type": "image_url"}], []),
        (INFERENCE, False, "encode_media_fragment", "image", None),
        (INFERENCE, False, "return_prompt_features", True, False),
        (COMPLETIONS, False, "ec_transfer_params", {"peer": "a"}, {}),
        (COMPLETIONS, False, "return_weight_versions", True, False),
        (COMPLETIONS, True, "watermark", {"enabled": True}, {"enabled": False}),
        (CHAT, False, "task", "title", None),
        (CHAT, False, "sampling_logprobs_mode", "support", "selected"),
        (CHAT, False, "return_prompt_text", True, False),
        (CHAT, False, "return_input_ids_in_sglext", True, False),
        (CHAT, False, "return_output_ids_in_sglext", True, False),
        (CHAT, False, "return_flat_raw_output_top_logprobs", True, False),
        (SGLANG, False, "return_flat_raw_top_logprobs", True, False),
        (SGLANG, False, "return_flat_raw_sampling_mask", True, False),
        (SGLANG, False, "return_indexer_topk", True, False),
        (SGLANG, False, "return_entropy", True, False),
        (SGLANG, False, "token_ids_logprob_rows", [[0]], []),
        (SGLANG, False, "token_indices_to_pool", [0], []),
        (SGLANG, False, "multi_item_delimiter_indices", [0], []),
        (SGLANG, False, "positional_embed_overrides", {"positions": [0]}, None),
        (SGLANG, False, "decision_layout", [2, 5], [None]),
        (SGLANG, False, "bidir_prefix_len", 0, -1),
        (SGLANG, False, "lora_id", "adapter", None),
        (SGLANG, False, "watermark", {"key": "a"}, {}),
        (SGLANG, True, "max_tokens", 3, None),
        (SGLANG, True, "min_tokens", 3, None),
        (SGLANG, True, "seed", 0, None),
        (SGLANG, True, "allowed_token_ids", [0], []),
        (SGLANG, True, "bad_words", ["no"], []),
        (SGLANG, True, "include_stop_str_in_output", True, False),
    ],
)
def test_an_unsupported_field_is_refused_unless_it_asks_for_nothing(
    server, route, nested, key, refused, harmless
):
    def body(value):
        return body_for(route, **{"sampling": {key: value}} if nested else {key: value})

    message = refusal(server, route, body(refused))
    assert key in message and "supported" in message
    assert len(tokens_of(server.post(route, body(harmless)))) == 6


@pytest.mark.parametrize("route", [COMPLETIONS, CHAT, INFERENCE])
def test_logprob_token_ids_lists_those_tokens_after_the_sampled_one(server, route):
    def rows(top, **sampling):
        body = with_logprobs(route, sampling=sampling, top=top, return_tokens_as_token_ids=True)
        reply = server.post(route, body)
        listed = reply["choices"][0]["logprobs"]
        found = listed.get("top_logprobs") or [
            {each["token"]: each["logprob"] for each in entry["top_logprobs"]}
            for entry in listed["content"]
        ]
        return list(zip(tokens_of(reply), found, strict=True))

    whole = rows(1024)
    wanted = [17, whole[1][0], 0]
    for (token, full), (_, some) in zip(whole, rows(1, logprob_token_ids=wanted), strict=True):
        names = dict.fromkeys(f"token_id:{each}" for each in (token, *wanted))
        assert list(some.items()) == [(name, full[name]) for name in names]
    for bad in [10**6], [0] * 1025:
        body = with_logprobs(route, sampling={"logprob_token_ids": bad})
        assert "logprob_token_ids" in refusal(server, route, body)
    if route != INFERENCE:
        assert "logprobs is not" in refusal(server, route, body_for(route, logprob_token_ids=[0]))


@pytest.mark.parametrize("route", ROUTES)
def test_null_is_the_default_and_an_unknown_field_is_ignored(server, route):
    nulls = dict.fromkeys(BAD_SAMPLING.keys() - {"ignore_eos"}) | {"novel": {"deep": [1]}}
    padded = body_for(route, sampling=nulls, stream=None, model=None, cache_salt=None, other=1)
    assert tokens_of(server.post(route, padded)) == tokens_of(server.post(route, body_for(route)))


def test_an_unchosen_length_is_the_dialect_s_own_or_the_rest_of_the_context(server):
    def lengths(prompt):
        return [
            len(tokens_of(server.post(route, body_for(route, prompt, None)))) for route in ROUTES
        ]

    assert lengths([1] * 850) == [16, 174, 174, 128]
    assert lengths([1] * 1020) == [4, 4, 4, 4]
    for length, expected in (None, 174), (5, 5):
        body = body_for(SGLANG, [1] * 850, length, {"use_remaining_context": True})
        assert len(tokens_of(server.post(SGLANG, body))) == expected


@pytest.mark.parametrize("route", ROUTES)
def test_a_request_that_can_never_fit_says_why_and_the_next_is_served(serve, chat_model, route):
    server = serve(chat_model, "--max-total-tokens", 64)
    assert "KV cache" in refusal(server, route, body_for(route, length=60))
    assert len(tokens_of(server.post(route, body_for(route)))) == 6


def test_a_full_queue_is_429_and_missing_weights_are_503(serve, chat_model):
    server = serve(chat_model, "--max-queued-requests", 1)
    server.post("/pause")
    waiting = queued(server)
    for route in ROUTES:
        assert refusal(server, route, body_for(route, stream=True), 429)
    server.post("/resume")
    waiting.result()
    server.post("/sleep?level=2")
    server.post("/wake_up")
    for route in ROUTES:
        assert "missing" in refusal(server, route, body_for(route), 503)


def test_generation_config_gives_defaults_to_openai_s_routes_alone(
    serve, server, chat_model, tmp_path
):
    suggested = {
        "temperature": 3.0,
        "top_k": 30,
        "top_p": 0.8,
        "min_p": 0.2,
        "repetition_penalty": 1.4,
    }
    write_json(
        with_template(chat_model, tmp_path) / "generation_config.json",
        suggested | {"do_sample": True},
    )
    suggesting = serve(tmp_path)

    def tokens(where, route, **rules):
        return tokens_of(where.post(route, body_for(route, length=100, sampling=rules)))

    assert tokens(server, CHAT) != tokens(server, CHAT, **suggested)
    for route in ROUTES:
        defaults = suggested if route in (COMPLETIONS, CHAT) else {}
        assert tokens(suggesting, route) == tokens(server, route, **defaults)
    assert tokens(suggesting, CHAT, top_k=-1, min_p=0) == tokens(
        server, CHAT, **suggested | {"top_k": 0, "min_p": 0}
    )


def test_every_end_token_that_a_file_names_stops_a_chat(serve, chat_model, tmp_path):
    write_json(
        with_template(chat_model, tmp_path) / "generation_config.json", {"eos_token_id": [TURN]}
    )
    write_json(tmp_path / "tokenizer_config.json", {"eos_token": "<|stop|>"})
    server = serve(tmp_path)
    for token, finish in [(END, "stop"), (TURN, "stop"), (STOP, "stop"), (MARK, "length")]:
        body = {"messages": HI, "max_tokens": 2, "logit_bias": {token: 100}}
        choice = server.post(CHAT, body | {"skip_special_tokens": False})["choices"][0]
        text = "<|mark|>" * 2 * (token == MARK)
        assert (choice["finish_reason"], choice["message"]["content"]) == (finish, text)


def test_there_is_one_bos_whoever_writes_it(serve, chat_model, tmp_path):
    tokenizer = tokenizers.Tokenizer.from_str(tiny_tokenizer().to_str())
    adds = tokenizers.processors.TemplateProcessing("<|mark|> $A", None, [("<|mark|>", MARK)])
    tokenizer.post_processor = adds
    tokenizer.save(str(with_template(chat_model, tmp_path) / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text("<|mark|>{{ messages[0].content }}")
    server, expected = serve(tmp_path), [MARK, *encode("Hi")]
    short = {"max_tokens": 1, "return_token_ids": True}
    for body in {"messages": HI}, {"messages": HI, "add_special_tokens": True}:
        assert server.post(CHAT, body | short)["prompt_token_ids"] == expected
        assert server.post("/tokenize", body)["tokens"] == expected
    for text in "Hi", "<|mark|>Hi":
        reply = server.post(COMPLETIONS, {"prompt": text} | short)
        assert reply["choices"][0]["prompt_token_ids"] == expected
        assert server.post(SGLANG, {"text": text})["meta_info"]["prompt_tokens"] == len(expected)
    assert server.post("/tokenize", {"prompt": "aa", "add_special_tokens": False})["count"] == 2


def test_tokenize_and_detokenize(server):
    text = 'aa"\0é<|turn|>'
    reply = server.post("/tokenize", {"prompt": text, "return_token_strs": True})
    strings = [*'aa"\0', "bytes:\\xc3", "bytes:\\xa9", "<|turn|>"]
    assert reply == {
        "count": 7,
        "max_model_len": 1024,
        "tokens": encode(text),
        "token_strs": strings,
    }
    assert server.post("/detokenize", {"tokens": reply["tokens"]}) == {"prompt": text}
    assert server.post("/detokenize", {"tokens": []}) == {"prompt": ""}


def test_reasoning_effort_reaches_the_template(server):
    def rendered(**fields):
        template = "{{ reasoning_effort }},{{ enable_thinking }}"
        tokens = server.post("/tokenize", {"messages": HI, "chat_template": template} | fields)
        return tiny_tokenizer().decode(tokens["tokens"])

    assert [rendered(reasoning_effort=effort) for effort in ("low", "none")] == [
        "low,",
        "none,False",
    ]
    own = {"enable_thinking": True}
    assert rendered(reasoning_effort="none", chat_template_kwargs=own) == "none,True"


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"reasoning_effort": "none"}, "none,False,False"),
        ({"reasoning": {"effort": "low"}, "reasoning_effort": "high"}, "low,,"),
        ({"reasoning": {"enabled": True}}, ",True,True"),
        ({"thinking": {"type": "disabled"}, "reasoning": {"enabled": True}}, ",False,False"),
        ({"thinking": {"type": "adaptive", "effort": "max"}}, "max,True,True"),
        ({"thinking": {}, "chat_template_kwargs": {"thinking": False}}, ",True,False"),
    ],
)
def test_every_way_to_ask_for_reasoning_reaches_the_template(server, fields, expected):
    template = "{{ reasoning_effort }},{{ enable_thinking }},{{ thinking }}"
    reply = server.post("/tokenize", {"messages": HI, "chat_template": template} | fields)
    assert tiny_tokenizer().decode(reply["tokens"]) == expected


def test_an_id_past_the_tokenizer_s_is_accepted_and_decodes_to_nothing(server):
    spare = VOCABULARY - 1
    body = body_for(COMPLETIONS, [spare, *encode("a")], 2, {"logit_bias": {spare: 100}}, echo=True)
    choice = server.post(COMPLETIONS, body)["choices"][0]
    assert (choice["text"], choice["token_ids"]) == ("a", [spare, spare])


@pytest.mark.parametrize(("limit", "kept"), [(3, 3), (-1, 1018)])
def test_a_prompt_is_truncated_from_the_left(server, limit, kept):
    text = "abcdefg" * 200
    body = body_for(COMPLETIONS, text, truncate_prompt_tokens=limit, echo=True)
    choice = server.post(COMPLETIONS, body)["choices"][0]
    assert choice["prompt_token_ids"] == encode(text)[-kept:]
    assert choice["text"] == text[-kept:] + tiny_tokenizer().decode(choice["token_ids"])


def test_usage_can_come_with_every_chunk(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *events, last = events_of(
        server, INFERENCE, body_for(INFERENCE, length=50, stream_options=options)
    )
    made = 0
    for event in events:
        made += len(tokens_of(event))
        assert event["usage"]["total_tokens"] == len(PROMPT) + made
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 50)


def test_a_model_without_a_tokenizer_serves_token_ids(serve, server, chat_model, tmp_path):
    (with_template(chat_model, tmp_path) / "tokenizer.json").unlink()
    bare = serve(tmp_path)
    for route in COMPLETIONS, INFERENCE, SGLANG:
        body = with_logprobs(route, top=2, sampling={"prompt_logprobs": 1})
        assert logprobs_of(bare.post(route, body)) == logprobs_of(server.post(route, body))
    needs_text = {
        COMPLETIONS: {"prompt": "a"},
        CHAT: {"messages": HI},
        "/detokenize": {"tokens": [1]},
    }
    for route, body in needs_text.items():
        assert "no tokenizer.json" in refusal(bare, route, body)
