"""States, experts, Ctrl-C, and the end of an engine."""

import contextlib
import gc
import os
import signal
import socket
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_void_p

import berth
import numpy as np
import pytest
from berth import LLM, RemoteLLM, _generating, _tensors
from support.checkpoints import NORM
from support.gpus import counts, gpu, set_gpus, stand_in  # noqa: F401 (a fixture)
from support.models import CHOSEN, EXPERTS, LAYERS
from support.package import (
    KINDS,
    condition,
    detailed,
    endless,
    equals_fresh,
    in_flight,
    interrupted,
    is_draining,
    kept_busy,
    opened,
)
from support.rollouts import LONGEST
from support.server import PATIENCE, eventually
from support.traffic import PROMPTS, SMALL


@pytest.fixture(params=KINDS)
def llm(request, long_model):
    with opened(request.param, long_model, max_total_tokens=LONGEST) as llm:
        yield llm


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
    llm.collective_rpc("reload_weights")
    llm.release([])
    llm.wake_up([])
    assert held() == (["kv_cache"], True, False)
    with pytest.raises(ValueError, match="load_weights"):
        llm.collective_rpc("update_weight")
    for call in lambda: llm.wake_up(["cache"]), lambda: llm.sleep(3), lambda: llm.sleep(1, "nap"):
        with pytest.raises(ValueError, match="must be one of"):
            call()
    llm.wake_up()
    assert not llm.is_sleeping() and equals_fresh(llm, fresh_a)


def test_a_level_0_sleep_and_a_pause_are_lifted_each_by_its_own_call(llm):
    for tags in ["scheduling"], None:
        llm.sleep(level=0)
        llm.resume_generation()
        assert llm.is_sleeping() and condition(llm)[0] == "paused"
        llm.wake_up(tags)
        assert not llm.is_sleeping() and condition(llm)[0] == "serving"
    llm.sleep(level=0)
    llm.pause_generation()
    llm.wake_up()
    assert not llm.is_sleeping() and condition(llm)[0] == "paused"
    llm.resume_generation()
    assert condition(llm)[0] == "serving"


def test_a_reset_may_drop_the_kv_of_running_requests(llm):
    with kept_busy(llm):
        llm.pause_generation("keep", clear_cache=False)
        assert llm.reset_prefix_cache() and llm.status().kv_tokens_used
        assert llm.reset_prefix_cache(True) and not llm.status().kv_tokens_used


def test_a_generation_waits_for_a_queue_that_others_have_filled(long_model, fresh_a, monkeypatch):
    monkeypatch.setattr(_generating, "POLL_SECONDS", 0.01)
    llm = LLM(long_model, threads=1, max_total_tokens=LONGEST, max_queued_requests=1)
    with ThreadPoolExecutor(1) as pool, llm:
        with kept_busy(llm):
            second = pool.submit(equals_fresh, llm, fresh_a)
            with pytest.raises(TimeoutError):
                second.result(0.1)
        assert second.result(PATIENCE)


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
    monkeypatch.setattr(_generating, "_WARN_AFTER_SECONDS", 0)
    llm.sleep()
    with interrupted(lambda: "the engine is asleep" in caplog.text):
        llm.generate([1], use_tqdm=False)


def test_ctrl_c_calls_off_an_update_that_waits_for_requests(llm, fresh_a):
    with kept_busy(llm) as busy:
        with interrupted(lambda: is_draining(llm)):
            llm.load_weights({}, "never")
        assert not busy.done()
    assert busy.result()[0].outputs[0].finish_reason == "abort"
    assert equals_fresh(llm, fresh_a) and condition(llm) == ("serving", "default", 0)


def test_ctrl_c_ends_the_wait_for_a_sleep_but_not_the_sleep(llm):
    with kept_busy(llm), interrupted(lambda: is_draining(llm)):
        llm.sleep(mode="wait")
    eventually(llm.is_sleeping)


def test_closing_ends_the_calls_of_other_threads(long_model):
    llm = LLM(long_model, threads=1, max_total_tokens=LONGEST)
    with kept_busy(llm) as busy:
        waiting = threading.Thread(target=llm.sleep, args=(1, "wait"))
        waiting.start()
        eventually(lambda: is_draining(llm))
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
    gc.disable()
    try:
        with contextlib.suppress(berth.InvalidError):
            llm.reload_weights(model_a / "absent")
        del llm
        eventually(lambda: handle() is None)
    finally:
        gc.enable()


def test_a_signals_handler_may_close_the_engine_inside_a_call(model_a, monkeypatch):
    def stop(*_):
        llm.close()
        sys.exit("terminated")

    llm = LLM(model_a, **SMALL)
    monkeypatch.setattr(
        _tensors.TensorSource, "pieces", lambda _: signal.raise_signal(signal.SIGUSR1)
    )
    before = signal.signal(signal.SIGUSR1, stop)
    try:
        with pytest.raises(SystemExit, match="terminated"):
            llm.load_weights({NORM: np.ones(154, np.float32)[::2]}, partial=True)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert not llm._handle._engine


@pytest.mark.stand_in
def test_an_engine_takes_the_callers_current_gpu(model_a, gpu):  # noqa: F811
    driver, context = stand_in(), c_void_p()
    set_gpus(2)
    driver.cuDevicePrimaryCtxRetain(byref(context), 1)
    driver.cuCtxPushCurrent_v2(context)
    try:
        with LLM(model_a, device="cuda", max_total_tokens=64, max_num_batched_tokens=2):
            assert [size > 0 for size in counts().mapped_bytes[:2]] == [False, True]
    finally:
        driver.cuCtxPopCurrent_v2(byref(context))
        driver.cuDevicePrimaryCtxRelease_v2(1)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_generation_is_cancelled_though_a_forked_child_holds_its_socket(serve, long_model):
    llm = RemoteLLM(serve(long_model).url)
    llm.pause_generation()
    request = llm._submit(llm._prepare([1], None, "0"))
    eventually(lambda: in_flight(llm))
    if (child := os.fork()) == 0:
        try:
            signal.pause()
        finally:
            os._exit(0)
    try:
        request.close()
        eventually(lambda: not in_flight(llm))
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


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
    admin = RemoteLLM(url + "/", api_key="admin")
    assert admin.load_weights({NORM: np.ones(77, "f")}, partial=True) == 1
    with pytest.raises(ValueError, match="must be like"):
        RemoteLLM(url.removeprefix("http://"))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(berth.BerthError, match="no answer from http://127.0.0.1"):
            RemoteLLM(f"http://127.0.0.1:{deaf.getsockname()[1]}")
