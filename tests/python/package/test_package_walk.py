"""Any history of calls through AsyncLLM or RemoteLLM, aborts among them, equals a fresh engine."""

import asyncio
import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor

import berth
import numpy as np
import pytest
from support.checkpoints import NORM, buckets, fused, shuffled, spoiled, widened
from support.models import EXPERTS, LAYERS
from support.package import bits, condition, detailed, equals_fresh, in_flight, library_bits, opened
from support.server import PATIENCE
from support.traffic import NO_DRAFTS, prompt_of, submit

MOST_LIVE = 6


class Threaded:
    """Gives RemoteLLM the shape of AsyncLLM."""

    def __init__(self, llm, pool):
        self.llm, self.pool = llm, pool

    def __getattr__(self, name):
        call = functools.partial(self.pool.submit, getattr(self.llm, name))
        return lambda *arguments, **keywords: asyncio.wrap_future(call(*arguments, **keywords))

    async def generate(self, prompt, params, request_id):
        yield (await self.__getattr__("generate")(prompt, params, use_tqdm=False))[0]

    async def abort(self, request_id):
        await self.abort_all()


@dataclasses.dataclass
class Job:
    prompt: list
    rules: dict
    task: asyncio.Task
    abortable: bool = False
    refusable: bool = False


class Walk:
    """Keeps its own account of the engine. A version starts with the number of its weights."""

    def __init__(self, llm, seed, folders, tensors):
        self.llm, self.random = llm, np.random.default_rng(seed)
        self.folders, self.tensors = folders, tensors
        self.asleep, self.paused, self.whole, self.version = set(), False, True, "0"
        self.placement = llm.llm.placement()
        self.jobs, self.updates = [], 0

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def state(self):
        cases = [(self.asleep, "asleep"), (not self.whole, "incomplete"), (self.paused, "paused")]
        return next((state for holds, state in cases if holds), "serving")

    def live(self):
        return [job for job in self.jobs if not job.task.done()]

    def samples(self):
        ended = [job for job in self.jobs if job.task.done() and job.task.result()]
        return [(job, sample) for job in ended for sample in job.task.result().outputs]

    async def follow(self, prompt, rules, name):
        try:
            return [out async for out in self.llm.generate(prompt, detailed(**rules), name)][-1]
        except berth.IncompleteError:
            return None

    async def generate(self):
        if len(self.live()) == MOST_LIVE:
            return
        prompt = prompt_of(40)[: self.pick(range(41))] + prompt_of(3, self.pick(range(9)))
        rules = {"n": self.pick([1, 2]), "seed": len(self.jobs), "max_tokens": self.pick([5, 120])}
        await self.send(prompt, rules)

    async def send(self, prompt, rules):
        before = in_flight(self.llm.llm)
        task = asyncio.create_task(self.follow(prompt, rules, str(len(self.jobs))))
        self.jobs.append(Job(prompt, rules, task, refusable=not self.whole))
        while not task.done() and in_flight(self.llm.llm) <= before and self.state() != "serving":
            await asyncio.sleep(0.001)
        await asyncio.sleep(0.002)

    def may_abort(self, jobs):
        for job in jobs:
            job.abortable = True

    async def abort(self):
        if live := self.live():
            job = self.pick(live)
            self.may_abort(live if isinstance(self.llm, Threaded) else [job])
            await self.llm.abort(str(job.rules["seed"]))

    def mode(self):
        mode = self.pick(["abort", "wait", "keep", "keep"])
        self.may_abort(self.live() if mode == "abort" else [])
        return mode

    async def pause(self):
        await self.llm.pause_generation(self.mode())
        self.paused = True

    async def resume(self):
        await self.llm.resume_generation()
        self.paused = False

    async def sleep(self):
        level = self.pick([1, 2])
        await self.llm.sleep(level, self.mode())
        self.asleep, self.whole = {"weights", "kv_cache"}, self.whole and level == 1

    async def wake(self, tags=None):
        tags = tags or self.pick([["weights"], ["kv_cache"]])
        await self.llm.wake_up(tags)
        self.asleep -= set(tags)

    async def move(self):
        rows = np.tile(np.arange(EXPERTS), (LAYERS, 1))
        rows = np.hstack([rows, self.random.integers(0, EXPERTS, (LAYERS, 2))])
        target = self.random.permuted(rows, axis=1)
        await self.llm.set_placement(target)
        self.placement = target

    async def rebalance(self):
        moved = (await self.llm.rebalance()).slots_moved
        before, self.placement = self.placement, await self.llm.placement()
        assert moved == (before != self.placement).sum()

    async def in_buckets(self, tensors, version):
        await self.llm.start_weight_update()
        for bucket in buckets(tensors, len(tensors) // 3):
            await self.llm.load_weights(bucket)
            await self.move()
        await self.llm.finish_weight_update(version)

    async def update(self, sides=(0, 1)):
        side, self.updates = self.pick(sides), self.updates + 1
        tensors = shuffled(self.pick([dict, fused])(self.tensors[side]), self.updates)
        write, source = self.pick(
            [
                (self.llm.reload_weights, self.folders[side]),
                (self.llm.load_weights, tensors),
                (self.in_buckets, tensors),
            ]
        )
        self.version = f"{side}-{self.updates}"
        await write(source, self.version)
        self.whole = True
        self.asleep.discard("weights")

    async def fail_an_update(self):
        with pytest.raises(berth.InvalidError, match=NORM):
            bad = {NORM: spoiled(self.tensors[0][NORM])}
            await self.llm.load_weights(bad, "never", partial=True)
        self.whole = False
        self.asleep.discard("weights")

    async def recover(self):
        await self.wake(["weights", "kv_cache"])
        if not self.whole:
            await self.update()
        await self.resume()

    async def step(self):
        live = self.live()  # one that reaches the server late may be refused before the step ends
        await self.pick(
            [self.generate] * 9
            + [self.recover] * 4
            + [self.abort, self.pause, self.sleep, self.update] * 2
            + [self.resume, self.wake, self.move, self.rebalance, self.fail_an_update]
        )()
        for job in live:
            job.refusable |= not self.whole
        assert condition(self.llm.llm)[:2] == (self.state(), self.version)
        assert (await self.llm.placement() == self.placement).all()

    def has_met_the_hard_cases(self):
        begun = [sample for _, sample in self.samples() if sample.token_ids]
        return any(sample.finish_reason == "abort" for sample in begun) and any(
            sample.first_weight_version[0] != sample.weight_version[0] for sample in begun
        )

    async def until_running(self):
        while not self.llm.llm.status().running and self.live():
            await asyncio.sleep(0.001)

    async def stage_the_hard_cases(self):
        """The walk's short requests meet them only by luck. This one takes thousands of steps."""
        await self.recover()
        await asyncio.wait([job.task for job in self.jobs])
        await self.send(prompt_of(3), {"n": 16, "seed": len(self.jobs), "max_tokens": 400})
        await self.until_running()
        await self.llm.pause_generation("keep")
        await self.update([1 - int(self.version[0])])
        await self.resume()
        await self.until_running()
        await self.abort()
        await asyncio.wait([self.jobs[-1].task])

    async def run(self):
        await self.llm.set_weight_version(self.version)
        for _ in range(150):
            await asyncio.wait_for(self.step(), PATIENCE)
        for _ in range(10):
            await asyncio.wait_for(self.stage_the_hard_cases(), PATIENCE)
            if self.has_met_the_hard_cases():
                break
        await self.recover()
        await asyncio.wait([job.task for job in self.jobs], timeout=PATIENCE)


def check(job, sample, references):
    count = len(sample.token_ids)
    whole = count == job.rules["max_tokens"]
    assert sample.finish_reason == ("length" if whole else "abort") and (whole or job.abortable)
    last = int(sample.weight_version[0])
    if count and sample.first_weight_version == sample.weight_version:
        rules = job.rules | {"max_tokens": count, "n": sample.index + 1}
        request = submit(references[last], job.prompt, **rules)
        expected, found = library_bits(request.result(sample.index)), bits(sample)
        assert found == expected
    elif count:  # it was carried across updates, so each token is one side's or the other's
        tokens = job.prompt + sample.token_ids
        scores = [submit(side, tokens, 0, prompt_logprobs=True).scores()[0] for side in references]
        same = np.array(scores)[:, -count:] == sample.token_logprobs
        assert same.any(axis=0).all() and same[last, -1]


@pytest.mark.parametrize("kind", ["async", "remote"])
def test_a_random_walk_always_equals_a_fresh_engine(
    kind, start, model_a, model_b, tensors_a, tensors_b, fresh_a, fresh_b
):
    folders = model_a, model_b
    tensors = [{name: widened(a) for name, a in side.items()} for side in (tensors_a, tensors_b)]
    flags = {"ep_num_redundant_experts": 2, "max_total_tokens": 512, "max_num_seqs": 6}
    flags["speculative_config"] = '{"method": "suffix", "suffix_decoding_min_token_prob": 0.001}'
    place = "embedded" if kind == "async" else kind
    with ThreadPoolExecutor(MOST_LIVE + 1) as pool, opened(place, model_a, **flags) as llm:
        driver = berth.AsyncLLM(llm) if kind == "async" else Threaded(llm, pool)
        walk = Walk(driver, len(kind), folders, tensors)
        asyncio.run(walk.run())
        side = int(walk.version[0])
        assert equals_fresh(llm, (fresh_a, fresh_b)[side])
        status, digest = llm.status(), llm.digest()
    assert (status.running, status.waiting, status.kv_tokens_used) == (0, 0, 0)
    references = [start(folder, no_prefix_cache=True, ranks=1, **NO_DRAFTS) for folder in folders]
    assert digest == references[side].digest()
    assert all(job.task.result() or job.refusable for job in walk.jobs)
    assert len(walk.samples()) > 20 and walk.has_met_the_hard_cases()
    for job, sample in walk.samples():
        check(job, sample, references)
