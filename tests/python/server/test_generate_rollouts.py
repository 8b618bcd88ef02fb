"""What a trainer reads from a reply, each decoded as its client decodes it."""

import itertools

import numpy as np
import pytest
from support.completions import (
    CHAT,
    COMPLETIONS,
    INFERENCE,
    PROMPT,
    ROUTES,
    SGLANG,
    body_for,
    events_of,
    logprobs_of,
    numpy_file,
    raw_numbers,
    tokens_of,
    with_logprobs,
)
from support.models import (
    CHOSEN,
    LAYERS,
    VOCABULARY,
    Transformers,
    encode,
    log_softmax,
    tiny_tokenizer,
)
from support.rollouts import LONGEST, requests_in
from support.server import Server, eventually
from support.traffic import prompt_of, small_engine

IN_FLOAT32 = "--kv-cache-dtype", "float32", "--kernels", "portable"
TOLERANCE = 2e-3


@pytest.fixture
def server(chat_server):
    return chat_server


@pytest.fixture(scope="module")
def oracle(chat_model):
    return Transformers(chat_model)


@pytest.fixture(scope="module")
def exact(chat_model):
    with Server(chat_model, *IN_FLOAT32) as running:
        yield running


def output_logits(oracle, tokens):
    return oracle.run(PROMPT + tokens[:-1])[0][len(PROMPT) - 1 :]


def top_k(logits, count):
    return np.where(logits >= np.sort(logits)[:, [-count]], logits, -np.inf)


def picked(logits, tokens):
    return log_softmax(logits)[range(len(tokens)), tokens]


def scored(server, tokens):
    """As prime-rl scores: the first key of each entry is the token itself."""
    body = body_for(INFERENCE, tokens, 1, {"prompt_logprobs": 1})
    first, *entries = server.post(INFERENCE, body)["prompt_logprobs"]
    assert first is None
    assert [int(next(iter(entry))) for entry in entries] == tokens[1:]
    return [next(iter(entry.values()))["logprob"] for entry in entries]


def test_decoding_and_scoring_give_the_same_bits_alone_or_among_64_others(server):
    def rollout(crowd):
        server.post("/reset_prefix_cache")
        body = with_logprobs(COMPLETIONS, [prompt_of(40), *crowd], 40)
        reply = server.post(COMPLETIONS, body)
        tokens = prompt_of(40) + tokens_of(reply)
        body = with_logprobs(COMPLETIONS, [*crowd, tokens], 0, echo=True)
        echoed = server.post(COMPLETIONS, body)["choices"][-1]["logprobs"]["token_logprobs"]
        assert echoed[40:] == logprobs_of(reply)
        return tokens, echoed

    tokens, logprobs = rollout([])
    assert rollout([prompt_of(length) for length in range(1, 65)]) == (tokens, logprobs)
    assert server.post(SGLANG, body_for(SGLANG, tokens))["meta_info"]["cached_tokens"] > 0
    assert scored(server, tokens) == logprobs[1:]
    meta = server.post(SGLANG, with_logprobs(SGLANG, tokens, 0, logprob_start_len=39))["meta_info"]
    expected = zip([None, *logprobs[40:]], tokens[39:], itertools.repeat(None))
    assert meta["input_token_logprobs"] == [list(entry) for entry in expected]


@pytest.mark.parametrize("stop", [[], ["a stop that never comes"]], ids=["plain", "with a stop"])
@pytest.mark.parametrize("route", ROUTES)
def test_every_route_gives_the_bits_that_the_library_gives(server, chat_model, route, stop):
    rules = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.01}
    rules |= {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": -0.7}
    with small_engine(chat_model) as engine:
        options = {"max_tokens": 60, "seed": 3, "ignore_eos": True}
        expected = engine.submit(
            PROMPT, logprobs_mode=int(route == SGLANG), **options, **rules
        ).result()
    body = with_logprobs(route, PROMPT, 60, rules | {"stop": stop})
    reply, events = server.post(route, body), events_of(server, route, body)
    assert tokens_of(reply) == expected.tokens
    assert np.float32(logprobs_of(reply)).tobytes() == expected.logprobs.tobytes()
    assert all(len(tokens_of(event)) == len(logprobs_of(event)) for event in events)
    parts = events[-1:] if route == SGLANG else events
    assert sum(map(tokens_of, parts), []) == expected.tokens
    assert sum(map(logprobs_of, parts), []) == logprobs_of(reply)


@pytest.mark.parametrize("mode", [None, "raw_logprobs", "processed_logprobs"])
def test_logprobs_are_in_the_mode_asked_for_or_in_the_dialect_s_own(
    serve, chat_model, oracle, mode
):
    server = serve(chat_model, *IN_FLOAT32, *(["--logprobs-mode", mode] if mode else []))
    for route in ROUTES:
        reply = server.post(route, with_logprobs(route, sampling={"temperature": 0.5, "top_k": 2}))
        logits = output_logits(oracle, tokens_of(reply))
        if mode == "processed_logprobs":
            logits = top_k(logits / 0.5, 2)
        elif route == SGLANG and not mode:
            logits = logits / 0.5
        assert logprobs_of(reply) == pytest.approx(picked(logits, tokens_of(reply)), abs=TOLERANCE)


def test_a_request_s_own_logprobs_mode_wins(serve, chat_model, oracle):
    server = serve(chat_model, *IN_FLOAT32, "--logprobs-mode", "processed_logprobs")
    body = with_logprobs(INFERENCE, sampling={"temperature": 0.5, "top_k": 2})
    for mode, temperature in ("raw_logprobs", 1), ("temperature_logprobs", 0.5):
        reply = server.post(INFERENCE, body | {"logprobs_mode": mode})
        logits = output_logits(oracle, tokens_of(reply)) / temperature
        assert logprobs_of(reply) == pytest.approx(picked(logits, tokens_of(reply)), abs=TOLERANCE)
    refused = server.request("POST", INFERENCE, body | {"logprobs_mode": "raw_logits"})
    assert refused.status == 400 and "temperature_logprobs" in refused.text


def test_a_tiny_temperature_is_greedy_and_its_logprobs_are_numbers(server):
    reply = server.post(SGLANG, with_logprobs(SGLANG, sampling={"temperature": 1e-4}, top=3))
    greedy = server.post(SGLANG, body_for(SGLANG, sampling={"temperature": 0}))
    assert tokens_of(reply) == tokens_of(greedy)
    assert [(type(value), value) for value in logprobs_of(reply)] == [(float, 0)] * 6


def test_likeliest_tokens_and_ranks_equal_transformers(exact, oracle):
    body = with_logprobs(INFERENCE, sampling={"prompt_logprobs": 2}, top=4)
    reply = exact.post(INFERENCE, body)
    tokens = PROMPT + tokens_of(reply)
    table = log_softmax(oracle.run(tokens)[0])
    order = np.argsort(-table).tolist()
    for at, entry in enumerate(reply["prompt_logprobs"][1:]):
        assert set(map(int, entry)) == {tokens[at + 1], *order[at][:2]}
        for token, listed in entry.items():
            assert listed["rank"] == order[at].index(int(token)) + 1
            assert listed["logprob"] == pytest.approx(table[at, int(token)], abs=TOLERANCE)
    content = reply["choices"][0]["logprobs"]["content"]
    for at, entry in enumerate(content, len(PROMPT)):
        listed = entry.pop("top_logprobs")
        assert listed[0] == entry
        expected = dict.fromkeys([tokens[at], *order[at - 1][:4]])
        assert [top["token_id"] for top in listed] == list(expected)
        for top, token in zip(listed, expected, strict=True):
            assert (top["token"], top["bytes"]) == (f"token_id:{token}", None)
            assert top["rank"] == order[at - 1].index(token) + 1
    assert max(entry["rank"] for entry in content) > 4

    body = with_logprobs(COMPLETIONS, echo=True, return_token_ranks=True)
    ranks = [row.index(token) + 1 for row, token in zip(order, tokens[1:], strict=False)]
    assert exact.post(COMPLETIONS, body)["choices"][0]["logprobs"]["token_ranks"] == [None, *ranks]

    body = with_logprobs(SGLANG, top=3, logprob_start_len=0, return_text_in_logprobs=True)
    meta = exact.post(SGLANG, body)["meta_info"]
    assert meta["input_token_logprobs"][0] == [None, PROMPT[0], tiny_tokenizer().decode(PROMPT[:1])]
    first, *tops = meta["input_top_logprobs"] + meta["output_top_logprobs"]
    assert first is None
    assert [[entry[1] for entry in top] for top in tops] == [row[:3] for row in order[:-1]]

    body = with_logprobs(COMPLETIONS, top=1, return_tokens_as_token_ids=True)
    tops = exact.post(COMPLETIONS, body)["choices"][0]["logprobs"]["top_logprobs"]
    for at, top in enumerate(tops, len(PROMPT)):
        assert set(top) == {f"token_id:{tokens[at]}", f"token_id:{order[at - 1][0]}"}


def compact(packed):
    return raw_numbers(packed["data"], packed["dtype"]).reshape(packed["shape"])


@pytest.mark.parametrize("start", [0, 1, 2, 30])
def test_routed_experts_in_every_encoding_equal_transformers(exact, oracle, start):
    prompt, from_start = prompt_of(35), {"routed_experts_prompt_start": start}
    asked = {"return_routed_experts": True, "routed_experts_start_len": start}
    reply = exact.post(SGLANG, body_for(SGLANG, prompt, **asked))
    expected = oracle.run(prompt + tokens_of(reply)[:-1])[1][start:]
    assert raw_numbers(reply["meta_info"]["routed_experts"]).tolist() == expected.ravel().tolist()

    for route in [COMPLETIONS, CHAT]:
        body = body_for(route, prompt, **asked)
        for whole in exact.post(route, body), events_of(exact, route, body)[-1]:
            assert whole["sglext"]["routed_experts"] == reply["meta_info"]["routed_experts"]
    for route in [COMPLETIONS, CHAT, INFERENCE]:
        choice = exact.post(route, body_for(route, prompt, sampling=from_start))["choices"][0]
        array = numpy_file(choice["routed_experts"])
        assert (array.dtype, array.tolist()) == (np.uint8, expected.tolist())

    body = body_for(INFERENCE, prompt, sampling=from_start, routed_experts_format="prime-rl")
    response = exact.request("POST", INFERENCE, body)
    assert b'"routed_experts":{"data":"' in response.body
    packed = response.json()["choices"][0]["routed_experts"]
    assert (packed["start"], compact(packed).tolist()) == (start, expected.tolist())


def test_flags_give_vllm_s_clients_routing_and_masks_unasked(serve, server, models):
    body = body_for(INFERENCE, length=40, sampling={"top_k": 3})
    assert not {"routed_experts", "sampling_mask"} & set(server.post(INFERENCE, body)["choices"][0])
    wide = models(num_experts=300, moe_intermediate_size=4, num_hidden_layers=1)
    flags = "--enable-return-routed-experts", "--return-sampling-mask"
    flagged = serve(wide, *flags, "--routed-experts-format", "prime-rl")
    choice = flagged.post(INFERENCE, body)["choices"][0]
    assert [len(kept) for kept in choice["sampling_mask"]] == [3] * 40
    assert "sampling_mask" not in flagged.post(INFERENCE, body_for(INFERENCE))["choices"][0]

    routed = compact(choice["routed_experts"])
    assert (routed.dtype, routed.shape) == (np.uint16, (len(PROMPT) + 39, 1, CHOSEN))
    assert routed.max() > 255
    choice = flagged.post(INFERENCE, body | {"routed_experts_format": "vllm"})["choices"][0]
    assert numpy_file(choice["routed_experts"]).tolist() == routed.tolist()
    body = body_for(SGLANG, length=40, sampling={"top_k": 3}, return_routed_experts=True)
    raw = raw_numbers(flagged.post(SGLANG, body)["meta_info"]["routed_experts"])
    assert raw.tolist() == routed.ravel().tolist()


def test_the_sampling_mask_in_every_encoding_is_the_nucleus(exact, oracle):
    rules = {"temperature": 0.7, "top_p": 0.6}
    body = with_logprobs(
        SGLANG, sampling=rules | {"custom_params": {"return_top_p_token_ids": True}}
    )
    reply = exact.post(SGLANG, body)
    logits = output_logits(oracle, tokens_of(reply)) / 0.7
    masks, within = [], np.full_like(logits, -np.inf)
    for at, row in enumerate(np.exp(log_softmax(logits))):
        order = np.argsort(-row)
        masks.append(sorted(order[: np.searchsorted(np.cumsum(row[order]), 0.6) + 1].tolist()))
        within[at, masks[-1]] = logits[at, masks[-1]]
    meta = reply["meta_info"]
    ids, offsets = raw_numbers(meta["top_p_token_ids"]), raw_numbers(meta["top_p_token_offsets"])
    assert [ids[start:end].tolist() for start, end in itertools.pairwise(offsets)] == masks
    assert logprobs_of(reply) == pytest.approx(picked(within, tokens_of(reply)), abs=TOLERANCE)

    meta = exact.post(SGLANG, body_for(SGLANG, sampling=rules, return_sampling_mask=True))[
        "meta_info"
    ]
    assert meta["output_token_sampling_mask"] == masks
    assert meta["output_token_sampling_logprobs"] == logprobs_of(reply)
    body = body_for(INFERENCE, sampling=rules, return_sampling_mask=True)
    assert exact.post(INFERENCE, body)["choices"][0]["sampling_mask"] == masks
    events = events_of(exact, INFERENCE, body)
    assert [kept for event in events for kept in event["choices"][0]["sampling_mask"]] == masks


def test_only_equal_salts_share_a_prefix(server):
    def cached(route, **fields):
        reply = server.post(route, body_for(route, prompt_of(50, seed=9), 1, **fields))
        return (reply.get("meta_info") or reply["usage"]["prompt_tokens_details"])["cached_tokens"]

    assert [cached(route, cache_salt="1") for route in ROUTES] == [0, 48, 48, 48]
    assert [cached(INFERENCE, cache_salt="12"), cached(INFERENCE)] == [0, 0]
    assert [cached(SGLANG, cache_salt="1", extra_key="2") for _ in range(2)] == [0, 48]


def test_an_sglang_batch_takes_a_value_for_each_prompt(server):
    texts = ["Berth", "é"]
    rules = [{"max_new_tokens": 3, "n": 2}, {"max_new_tokens": 9, "min_new_tokens": 9}]
    rules = [each | {"sampling_seed": 1} for each in rules]
    body = {
        "text": texts,
        "sampling_params": rules,
        "rid": ["a", "b"],
        "return_logprob": [False, True],
    }
    replies = server.post(SGLANG, body)
    assert [reply["meta_info"]["id"] for reply in replies] == ["a", "a", "b"]
    assert ["output_token_logprobs" in reply["meta_info"] for reply in replies] == [
        False,
        False,
        True,
    ]
    alone = server.post(SGLANG, {"input_ids": encode("é"), "sampling_params": rules[1]})
    assert tokens_of(replies[2]) == tokens_of(alone)
    assert alone["text"] == tiny_tokenizer().decode(tokens_of(alone))
    assert alone["meta_info"]["finish_reason"] == {"type": "length", "length": 9}
    last = {event.pop("index"): event for event in events_of(server, SGLANG, body)}
    for index, reply in enumerate(replies):
        assert min(one["meta_info"].pop("e2e_latency") for one in (reply, last[index])) > 0
        assert last[index] == reply


def test_sglang_names_what_matched_and_keeps_it_when_asked(server):
    forced = {"logit_bias": {encode("x")[0]: 100}}
    for stop, matched, text in [
        ({"stop": "xxx"}, "xxx", "xxx"),
        ({"stop_token_ids": encode("x")}, encode("x")[0], "x"),
    ]:
        for keep in False, True:
            body = body_for(SGLANG, sampling=forced | stop | {"no_stop_trim": keep})
            reply = server.post(SGLANG, body)
            assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": matched}
            assert (reply["text"], reply["output_ids"]) == (text * keep, encode(text))


def test_chat_gives_sglang_s_clients_their_fields(server):
    body = with_logprobs(CHAT, return_meta_info=True, return_prompt_token_ids=True)
    reply = server.post(CHAT, body)
    choice = reply["choices"][0]
    assert (choice["prompt_token_ids"], logprobs_of(choice)) == (PROMPT, logprobs_of(reply))


def test_allowed_tokens_and_biases_work_together(server):
    rules = {"allowed_token_ids": [5, 6, VOCABULARY - 1], "temperature": 100}
    reply = server.post(COMPLETIONS, body_for(COMPLETIONS, length=60, sampling=rules))
    assert set(tokens_of(reply)) == {5, 6, VOCABULARY - 1}
    rules["logit_bias"] = {"6": -1e6, "7": 1e6}
    reply = server.post(COMPLETIONS, body_for(COMPLETIONS, length=60, sampling=rules))
    assert set(tokens_of(reply)) == {5, VOCABULARY - 1}


def about(reply):
    """The part of a reply that names the weights and the finish."""
    return reply.get("meta_info") or reply["choices"][0]


def finish_of(reply):
    finish = about(reply)["finish_reason"]
    return finish["type"] if isinstance(finish, dict) else finish


def retracted_calls(server, bodies):
    """Sends the requests, and returns once each has some tokens and waits without its KV."""
    server.post("/pause_generation", {"mode": "retract"})
    calls = [server.send("POST", route, body) for route, body in bodies.items()]
    eventually(lambda: requests_in(server) == len(calls))
    server.post("/continue_generation", {})
    server.post(SGLANG, body_for(SGLANG, length=2))
    server.post("/pause_generation", {"mode": "retract"})
    return calls


def test_an_abort_returns_what_a_waiting_request_had(serve, long_model):
    server = serve(long_model, "--max-total-tokens", 5 * LONGEST)
    calls = retracted_calls(
        server, {route: with_logprobs(route, length=LONGEST - 100) for route in ROUTES}
    )
    server.post("/update_weight_version", {"new_version": "later", "abort_all_requests": False})
    unstarted = server.send(
        "POST", SGLANG, with_logprobs(SGLANG, rid="mine", return_routed_experts=True)
    )
    eventually(lambda: requests_in(server) == len(calls) + 1)
    server.post("/abort_request", {"rid": "mine"})
    reply = unstarted.result()
    assert (finish_of(reply), tokens_of(reply), logprobs_of(reply)) == ("abort", [], [])
    assert (about(reply)["weight_version"], about(reply)["routed_experts"]) == ("later", None)

    server.post("/abort_request", {"abort_all": True})
    server.post("/continue_generation", {})
    for route, call in zip(ROUTES, calls, strict=True):
        reply = call.result()
        assert (finish_of(reply), about(reply)["weight_version"]) == ("abort", "default")
        again = server.post(route, with_logprobs(route, length=len(tokens_of(reply))))
        assert (tokens_of(reply), logprobs_of(reply)) == (tokens_of(again), logprobs_of(again))


def test_a_request_across_an_update_names_both_versions_and_keeps_its_past(
    serve, long_model, model_b
):
    server, routing = (
        serve(long_model, "--max-total-tokens", 5 * LONGEST),
        {"return_routed_experts": True},
    )
    old = server.post(SGLANG, with_logprobs(SGLANG, length=2, **routing))
    bodies = {route: with_logprobs(route, length=LONGEST - 100, **routing) for route in ROUTES}
    calls = retracted_calls(server, bodies)
    server.post("/update_weights_from_disk", {"model_path": str(model_b), "weight_version": "b"})
    server.post("/continue_generation", {})
    new = server.post(SGLANG, with_logprobs(SGLANG, length=2, **routing))
    server.post("/abort_request", {"abort_all": True})
    assert (about(new)["weight_version"], "first_weight_version" in about(new)) == ("b", False)

    replies = [call.result() for call in calls]
    for reply in replies:
        assert logprobs_of(reply)[:2] == logprobs_of(old) != logprobs_of(new)
        for part in about(reply), reply.get("meta_info", reply):
            assert (part["first_weight_version"], part["weight_version"]) == ("default", "b")
    kept, first, second = (
        raw_numbers(about(one)["routed_experts"]).tolist() for one in (replies[-1], old, new)
    )
    assert len(kept) == (len(PROMPT) + len(tokens_of(replies[-1])) - 1) * LAYERS * CHOSEN
    assert kept[: len(first)] == first != second


def test_a_request_frozen_inside_its_prompt_names_the_weights_that_it_began_on(
    serve, long_model, model_b
):
    server = serve(long_model, "--max-num-batched-tokens", 4, "--no-enable-prefix-caching")

    def frozen_call():
        """With one token to make, a request that is still running is inside its prompt."""
        server.post("/pause_generation", {"mode": "in_place"})
        call = server.send("POST", SGLANG, body_for(SGLANG, prompt_of(2000), 1))
        eventually(lambda: requests_in(server))
        server.post("/continue_generation", {})
        eventually(lambda: not server.status()["waiting"])
        server.post("/pause_generation", {"mode": "in_place"})
        if server.status()["running"]:
            return call
        call.result()
        return None

    call = eventually(frozen_call)
    update = {"model_path": str(model_b), "weight_version": "b", "flush_cache": False}
    server.post("/update_weights_from_disk", update)
    server.post("/continue_generation", {})
    named = about(call.result())
    assert (named.get("first_weight_version"), named["weight_version"]) == ("default", "b")


def test_prompt_logprob_start_leaves_earlier_positions_null(server):
    def listed(**sampling):
        body = body_for(INFERENCE, sampling={"prompt_logprobs": 1} | sampling)
        return server.post(INFERENCE, body)["prompt_logprobs"]

    assert listed(prompt_logprob_start=3) == [None] * 4 + listed()[4:]


@pytest.mark.parametrize(
    ("route", "key"), [(INFERENCE, "return_token_ids"), (SGLANG, "return_prompt_token_ids")]
)
def test_the_routes_for_tokens_repeat_the_prompt_only_if_asked(server, route, key):
    assert server.post(route, body_for(route, **{key: True}))["prompt_token_ids"] == PROMPT
    plain = server.post(route, body_for(route, **{key: False}))
    assert "prompt_token_ids" not in plain and len(tokens_of(plain)) == 6
