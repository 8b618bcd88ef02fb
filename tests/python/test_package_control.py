"""States, experts, Ctrl-C, and the end of an engine."""

import os
import socket
import sys
import threading
import traceback
import weakref

import berth
import pytest
from berth import LLM, RemoteLLM, interface
from models import CHOSEN, EXPERTS, LAYERS
from packaged import (
    KINDS,
    condition,
    detailed,
    endless,
    equals_fresh,
    in_flight,
    interrupted,
    kept_busy,
    opened,
)
from rollouts import LONGEST
from serving import eventually
from traffic import PROMPTS, SMALL


@pytest.fixture(params=KINDS)
def llm(request, long_model):
    with opened(request.param, long_model, max_total_tokens=LONGEST) as llm:
        yield llm


def has_sent(llm, method):
    """Whether some thread has handed this call to the engine."""
    if isinstance(llm, LLM):
        return llm._handle._users
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    return any({method, "result"} <= {at.f_code.co_name for at, _ in stack} for stack in stacks)


def test_sleep_gives_back_what_its_level_says(llm, fresh_a):
    def held():
        status = llm.status()
        return status.asleep, status.weights_bytes > 0, status.kv_bytes > 0

    llm.sleep()
    assert llm.is_sleeping() and held() == (["weights", "kv_cache"], True, False)
    llm.wake_up()
    llm.release(["kv_cache"])
    assert held() == (["kv_cache"], True, False)
    llm.sleep(level=2)
    assert held() == (["weights", "kv_cache"], False, False)
    llm.wake_up(["weights"])
    llm.reload_weights()
    assert held() == (["kv_cache"], True, False)
    for call in lambda: llm.wake_up(["cache"]), lambda: llm.sleep(3), lambda: llm.sleep(1, "nap"):
        with pytest.raises(ValueError, match="must be one of"):
            call()
    llm.wake_up()
    assert not llm.is_sleeping() and equals_fresh(llm, fresh_a)


def test_experts_are_counted_and_moved(llm, fresh_a):
    routed = llm.generate(PROMPTS[3], detailed(), use_tqdm=False)[0].outputs[0].routed_experts
    counts = [
        [(routed[:, at] == expert).sum() for expert in range(EXPERTS)] for at in range(LAYERS)
    ]
    assert llm.expert_load().tolist() == counts and routed.shape == (37 + 7, LAYERS, CHOSEN)
    if isinstance(llm, LLM):
        assert llm.total_expert_load(reset=True).tolist() == counts
        assert not llm.total_expert_load().any()
    target = llm.placement()[:, ::-1]
    assert llm.set_placement(target) == LAYERS * (EXPERTS - 1)
    for bad, words in (target * 0, "has no slot"), (target.T, "rows"), (target / 1, "float64"):
        with pytest.raises(berth.InvalidError, match=words):
            llm.set_placement(bad)
    assert llm.rebalance() == berth.Rebalancing(1.0, 1.0, 0)
    assert (llm.placement() == target).all() and equals_fresh(llm, fresh_a)


def test_ctrl_c_cancels_a_generation(llm, fresh_a):
    with interrupted(lambda: llm.status().running):
        llm.generate(PROMPTS, endless(), use_tqdm=False)
    eventually(lambda: not in_flight(llm))
    assert equals_fresh(llm, fresh_a)


def test_a_generation_that_waits_says_why(llm, monkeypatch, caplog):
    monkeypatch.setattr(interface, "_QUIET_SECONDS", 0)
    llm.sleep()
    with interrupted(lambda: "the engine is asleep" in caplog.text):
        llm.generate([1], use_tqdm=False)


def test_ctrl_c_calls_off_an_update_that_waits_for_requests(llm, fresh_a):
    with kept_busy(llm) as busy:
        with interrupted(lambda: has_sent(llm, "_begin")):
            llm.load_weights({}, "never")
        assert not busy.done()
    assert busy.result()[0].outputs[0].finish_reason == "abort"
    assert equals_fresh(llm, fresh_a) and condition(llm) == ("serving", "default", 0)


def test_ctrl_c_ends_the_wait_for_a_sleep_but_not_the_sleep(llm):
    with kept_busy(llm), interrupted(lambda: has_sent(llm, "_sleep")):
        llm.sleep(mode="wait")
    eventually(llm.is_sleeping)


def test_closing_ends_the_calls_of_other_threads(long_model):
    llm = LLM(long_model, threads=1, max_total_tokens=LONGEST)
    with kept_busy(llm) as busy:
        waiting = threading.Thread(target=llm.sleep, args=(1, "wait"))
        waiting.start()
        eventually(lambda: has_sent(llm, "_sleep"))
        llm.close()
        waiting.join()
        assert busy.result()[0].outputs[0].finish_reason == "abort"
    llm.close()
    for call in llm.status, llm.placement, lambda: llm.generate("text"):
        with pytest.raises(berth.ConflictError, match="closed"):
            call()


def test_dropping_an_engine_closes_it_at_once(model_a):
    llm = LLM(model_a, **SMALL)
    llm.generate([1], use_tqdm=False)
    llm.sleep()
    handle = weakref.ref(llm._handle)
    del llm
    eventually(lambda: handle() is None)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_refused_and_does_no_harm(model_a, fresh_a):
    with LLM(model_a, **SMALL) as llm:
        if (child := os.fork()) == 0:
            try:
                llm.close()
                llm.status()
            except berth.ConflictError as error:
                os._exit("fork" not in str(error))
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0 and equals_fresh(llm, fresh_a)


def test_a_servers_keys_and_its_absence(serve, model_a):
    url = serve(model_a, "--api-key", "user", "--admin-api-key", "admin").url
    with pytest.raises(berth.BerthError, match="key"):
        RemoteLLM(url)
    with pytest.raises(berth.BerthError, match="key"):
        RemoteLLM(url, api_key="user").sleep()
    assert RemoteLLM(url + "/", api_key="admin").load_weights({}) == 0
    with pytest.raises(ValueError, match="must be like"):
        RemoteLLM(url.removeprefix("http://"))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(berth.BerthError, match="no answer from http://127.0.0.1"):
            RemoteLLM(f"http://127.0.0.1:{deaf.getsockname()[1]}")
