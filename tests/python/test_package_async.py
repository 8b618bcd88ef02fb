"""AsyncLLM streams, aborts and updates without holding up its event loop."""

import asyncio
import functools

import berth
import pytest
from berth import AsyncLLM, RequestOutputKind
from packaged import bits, condition, detailed, endless, equals_fresh, in_flight
from rollouts import LONGEST
from serving import PATIENCE, eventually
from traffic import PROMPTS


def on_a_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(asyncio.wait_for(test(**fixtures), PATIENCE))

    return run


@pytest.fixture
def llm(long_model):
    llm = AsyncLLM(long_model, threads=1, max_total_tokens=LONGEST)
    yield llm
    asyncio.run(llm.close())


async def drained(stream):
    return [output async for output in stream]


@on_a_loop
async def test_every_kind_of_stream_adds_up_to_the_blocking_answer(llm):
    rules = {"n": 2, "max_tokens": 300, "prompt_logprobs": 0, "top_k": 9}
    params = functools.partial(detailed, return_sampling_mask=True, **rules)
    (whole,) = llm.llm.generate(PROMPTS[1], params(), use_tqdm=False)
    streams = [llm.generate(PROMPTS[1], params(output_kind=kind)) for kind in RequestOutputKind]
    growing, deltas, (final,) = await asyncio.gather(*map(drained, streams))
    assert [output.finished for output in growing] == [False] * (len(growing) - 1) + [True]
    scores = [delta.prompt_logprobs for delta in deltas if delta.prompt_logprobs]
    assert scores == [whole.prompt_logprobs] == [growing[-1].prompt_logprobs]
    for index, expected in enumerate(whole.outputs):
        assert bits(growing[-1].outputs[index]) == bits(final.outputs[index]) == bits(expected)
        assert growing[-1].outputs[index].logprobs == expected.logprobs
        parts = [part for delta in deltas for part in delta.outputs if part.index == index]
        for field in "text", "token_ids", "logprobs", "token_logprobs", "sampling_mask":
            joined = [item for part in parts for item in getattr(part, field)]
            assert joined == list(getattr(expected, field))
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]


@on_a_loop
async def test_an_abort_ends_one_stream_with_what_it_has(llm):
    first, second = (llm.generate([1], endless(), name) for name in ("first", "second"))
    with pytest.raises(berth.InvalidError, match="in flight"):
        llm.generate([1], endless(), "first")
    begun = await anext(first)
    assert not begun.finished
    await llm.abort(["first", "unknown"])
    (last,) = await drained(first)
    assert (last.request_id, last.outputs[0].finish_reason) == ("first", "abort")
    tokens = begun.outputs[0].token_ids
    assert tokens and last.outputs[0].token_ids[: len(tokens)] == tokens
    assert not (await anext(second)).finished


@on_a_loop
async def test_a_stream_that_is_left_cancels_its_request(llm):
    await llm.pause_generation()
    reader = asyncio.create_task(drained(llm.generate([1], endless())))
    dropped = llm.generate([1], endless())
    await asyncio.to_thread(eventually, lambda: in_flight(llm.llm) == 16)
    reader.cancel()
    del dropped
    await asyncio.to_thread(eventually, lambda: not in_flight(llm.llm))


@on_a_loop
async def test_a_cancelled_update_is_called_off(llm, fresh_a):
    async def update():
        async with llm.update("never"):
            await asyncio.Event().wait()

    stream = llm.generate([1], endless(), "busy")
    for is_open in False, True:
        task = asyncio.create_task(update())
        await asyncio.to_thread(eventually, lambda o=is_open: llm.llm._updating == o)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        await llm.abort("busy")
        assert equals_fresh(llm.llm, fresh_a) and condition(llm.llm) == ("serving", "default", 0)
    await stream.aclose()


@on_a_loop
async def test_closing_ends_every_stream(llm):
    reader = asyncio.create_task(drained(llm.generate([1], endless())))
    await llm.close()
    assert (await reader)[-1].outputs[0].finish_reason == "abort"


def test_it_has_every_method_of_the_blocking_engine():
    public = {name for name in dir(berth.LLM) if not name.startswith("_")}
    assert public - set(dir(AsyncLLM)) == {"chat", "get_tokenizer"}
