"""All requests together stay within one budget, and large ones lock no short one out."""

import contextlib
import json
import re
import socket

import pytest
from support.command import SANITIZED
from support.completions import CHAT, COMPLETIONS, HI, SGLANG, body_for, events_of, with_logprobs
from support.models import encode
from support.rollouts import LONGEST, metric, raw_request, refusal, requests_in
from support.server import PATIENCE, eventually

MIB = 2**20
SHORT = body_for(COMPLETIONS)
NOBODY_IS_TOO_SLOW = "--idle-timeout", 10_000


def held(server):
    return metric(server, "berth:request_memory_bytes")


@contextlib.contextmanager
def growing_by_at_most(server, size):
    """Bounds the real peak, whatever the server has counted, and expects the budget back."""
    server.post(COMPLETIONS, SHORT)
    before = server.memory("VmHWM")
    yield
    eventually(lambda: held(server) == 0)
    assert SANITIZED or server.memory("VmHWM") - before < size


def repeated_scores(n):
    """Little to compute, and about 2 MiB of reply for each choice."""
    return with_logprobs(SGLANG, [1] * 400, 1, {"n": n}, top=250, logprob_start_len=0)


def never_reading(server, body, stack):
    """The status of a request whose client stays connected, and reads nothing more."""
    link = stack.enter_context(socket.socket())
    link.settimeout(PATIENCE)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    link.connect(("127.0.0.1", server.port))
    link.sendall(raw_request(SGLANG, body))
    return int(link.recv(len("HTTP/1.1 200"), socket.MSG_WAITALL)[-3:])


@pytest.mark.parametrize("stream", [False, True])
def test_masks_end_their_request_as_soon_as_they_pass_the_limit(serve, altered, chat_model, stream):
    """All of them would take 2 GiB. The limit of 8 MiB is some 64 tokens' worth."""
    flat = altered(chat_model, vocab_size=32768)
    server = serve(flat, "--load-format", "dummy", "--max-body-bytes", MIB)
    rules = {"n": 64, "top_p": 0.999, "temperature": 100}
    body = body_for(SGLANG, [1], 256, rules | {"custom_params": {"return_top_p_token_ids": True}})
    with growing_by_at_most(server, 64 * MIB):
        if stream:
            message = events_of(server, SGLANG, body)[-1]["error"]["message"]
        else:
            message = refusal(server.request("POST", SGLANG, body), 400)
    assert f"past its limit of {8 * MIB}" in message
    assert metric(server, "vllm:generation_tokens_total") < 64 * 256 / 16


def test_replies_that_nobody_reads_share_one_budget(serve, chat_model):
    server = serve(chat_model, "--memory-budget", 64 * MIB, *NOBODY_IS_TOO_SLOW)
    with growing_by_at_most(server, 128 * MIB), contextlib.ExitStack() as clients:
        statuses = [never_reading(server, repeated_scores(8), clients) for _ in range(12)]
        assert statuses[0] == 200 and set(statuses[4:]) == {429}
        assert 32 * MIB < held(server) <= 64 * MIB
        response = server.request("POST", SGLANG, repeated_scores(8))
        assert "--memory-budget" in refusal(response, 429) and response.headers["Retry-After"]
        server.post(COMPLETIONS, SHORT)
    assert len(server.post(SGLANG, repeated_scores(8))) == 8


def test_a_client_that_never_reads_loses_its_memory_to_one_that_does(serve, chat_model):
    server = serve(chat_model, "--memory-budget", 32 * MIB, "--idle-timeout", 30)
    with contextlib.ExitStack() as clients:
        assert never_reading(server, repeated_scores(8), clients) == 200
        eventually(lambda: server.request("POST", SGLANG, repeated_scores(8)).status == 200)
        eventually(lambda: "the client was too slow" in server.log())


def test_a_request_that_could_never_fit_is_not_told_to_retry(serve, chat_model):
    server = serve(chat_model, "--memory-budget", 8 * MIB)
    assert "--memory-budget" in refusal(server.request("POST", SGLANG, repeated_scores(8)), 400)
    eventually(lambda: held(server) == 0)


def test_a_queue_of_small_bodies_with_a_large_n_is_bounded(serve, chat_model):
    server = serve(chat_model, "--memory-budget", 16 * MIB)
    many = body_for(COMPLETIONS, [1], 100, {"n": 1024})
    with growing_by_at_most(server, 32 * MIB):
        server.post("/pause")
        calls = [server.send("POST", COMPLETIONS, many) for _ in range(100)]

        def all_are_queued_or_refused():
            return requests_in(server) // 1024 + server.log().count(" 429 ") == len(calls)

        eventually(all_are_queued_or_refused)
        waiting = requests_in(server)
        assert 0 < waiting < 50 * 1024 and held(server) <= 16 * MIB
        short = server.send("POST", COMPLETIONS, SHORT)
        eventually(lambda: requests_in(server) == waiting + 1)
        for call in calls:
            call.hang_up()
        eventually(lambda: requests_in(server) == 1)
        server.post("/resume")
        short.result()


def test_a_body_is_reserved_whole_at_its_first_byte(serve, chat_model):
    """Otherwise many clients could each get half of theirs in, and none would be served."""
    server = serve(chat_model, "--memory-budget", 8 * MIB, *NOBODY_IS_TOO_SLOW)
    content = json.dumps(SHORT).encode().ljust(2 * MIB)
    first = server.send("POST", COMPLETIONS, content[:1], {"Content-Length": str(len(content))})
    eventually(lambda: held(server) == len(content))
    assert "--memory-budget" in refusal(server.request("POST", COMPLETIONS, content), 429)
    server.post(COMPLETIONS, SHORT)
    server.post("/flush_cache", content)
    first.connection.send(content[1:])
    first.result()


def test_a_large_reply_is_not_finished_for_a_client_that_has_left(serve, chat_model):
    server = serve(chat_model)

    def stopped_early():
        """The hang-up has to fall while the reply is being written."""
        before = len(server.log())
        call = server.send("POST", SGLANG, repeated_scores(100))
        eventually(lambda: held(server) > 32 * MIB)
        call.hang_up()
        line = eventually(lambda: re.search(r"/generate 499 .*\n", server.log()[before:]))
        eventually(lambda: held(server) == 0)
        return "the client hung up" in line[0]

    assert any(stopped_early() for _ in range(10))


def test_each_prompt_of_a_batch_repeats_its_own_logprobs(chat_server):
    """They are written once for all choices and events, as long as the prompt stays the same."""

    def scores(reply):
        return [reply["meta_info"][key] for key in ("input_token_logprobs", "input_top_logprobs")]

    def body(prompt, n):
        return with_logprobs(SGLANG, prompt, 20, {"n": n}, top=2, logprob_start_len=0)

    prompts = [[1, 2, 3], [4, 5, 6, 7], [8, 9]]
    alone = [scores(chat_server.post(SGLANG, body(prompt, 1))) for prompt in prompts]
    whole = chat_server.post(SGLANG, body(prompts, 2))
    assert [scores(choice) for choice in whole] == [each for each in alone for _ in range(2)]
    events = events_of(chat_server, SGLANG, body(prompts, 2))
    assert {event["index"] for event in events} == set(range(6))
    assert all(scores(event) == alone[event["index"] // 2] for event in events)


def test_a_request_s_own_template_gets_memory_in_proportion(serve, chat_model):
    server = serve(chat_model, "--trust-request-chat-template")
    with growing_by_at_most(server, 32 * MIB):
        for route in CHAT, "/tokenize":
            body = {"messages": HI, "chat_template": "{{ 'ab' * 33000000 }}"}
            assert "chat_template needs more" in refusal(server.request("POST", route, body), 400)
    long = [{"role": "user", "content": "a" * 4 * MIB}]
    body = {"messages": long, "chat_template": "{{ (messages[0].content * 4)[:3] }}"}
    assert server.post("/tokenize", body)["tokens"] == encode("aaa")


@pytest.mark.parametrize("piece", ["a", "an old tale, "], ids=["word", "prose"])
@pytest.mark.slow
def test_a_huge_prompt_is_refused_or_cut_without_being_tokenized(serve, chat_model, piece):
    """Tokenizing would take many times the text. Parsing its body takes three or four times."""
    server = serve(chat_model)
    body = body_for(COMPLETIONS, piece * (30_000_000 // len(piece)))
    with growing_by_at_most(server, 160 * MIB):
        assert "max_model_len" in refusal(server.request("POST", COMPLETIONS, body), 400)
        reply = server.post(COMPLETIONS, body | {"truncate_prompt_tokens": 20})
    assert reply["choices"][0]["prompt_token_ids"] == encode(piece * 100)[-20:]


def test_a_short_request_passes_a_full_batch(serve, long_model):
    """Few of these wait, but those that run would keep their places for thousands of steps."""
    server = serve(long_model, "--max-total-tokens", 16 * LONGEST, "--max-num-seqs", 256, ranks=1)
    alone = server.post(COMPLETIONS, SHORT)["choices"]
    endless = body_for(COMPLETIONS, [1], LONGEST - 100, {"n": 260})
    with contextlib.closing(server.send("POST", COMPLETIONS, endless).connection):
        eventually(lambda: server.status()["running"] >= 200)
        assert server.post(COMPLETIONS, SHORT)["choices"] == alone
        eventually(lambda: requests_in(server) == 260)
