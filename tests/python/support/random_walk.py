"""A seeded random walk over the engine's commands, checked against a model of its state."""

import dataclasses
import functools
import re

import numpy as np

from support.checkpoints import buckets, fused, serialized, shuffled, spoiled, without
from support.engine import KV_CACHE, WEIGHTS, Finish, Mode, Request, State
from support.models import EXPERTS, ROUTER_BIAS
from support.native import Status
from support.quantized import SLOT_FORMATS, Checkpoint, merged
from support.traffic import (
    COIN,
    DRAFTS,
    NO_DRAFTS,
    PAGE,
    Brake,
    accepts_and_rejects,
    begins,
    condition,
    fixed_parts,
    prompt_of,
    random_placement,
    refused,
    send,
    submit,
    wait_for_tokens,
)

STEMS = [prompt_of(40, seed) for seed in range(2)]


def is_stack(name):
    """Whether a tensor holds all of a layer's experts, each of which the engine counts as one."""
    return bool(re.search(r"\.experts\.\D", name))


@dataclasses.dataclass
class Job:
    request: Request
    sampling: dict
    # For each update that it lived through: the weights before it, and each sample's tokens then.
    history: list = dataclasses.field(default_factory=list)
    abortable: bool = False
    holds_kv: bool = False
    on_old_kv: bool = False

    def counts(self):
        return [self.request.view(index).token_count for index in range(self.sampling["n"])]


class Walk:
    """Drives an engine at random, and keeps its own account of what the engine should be."""

    def __init__(self, engine, seed, sources, save, start):
        """Each of the two sources gives, for every tensor of the model, those that hold it."""
        self.engine, self.random = engine, np.random.default_rng(seed)
        self.sources, self.save, self.start = sources, functools.cache(save), start
        self.names = list(sources[0])
        self.mix = (0,) * len(self.names)
        self.missing, self.asleep, self.paused, self.version = set(), 0, False, "default"
        self.kept = set()  # the buffers that a sleep holds, which are back once the weights wake
        self.placement = engine.placement()
        self.live, self.ended, self.references = [], [], {}
        self.brake, self.interrupted = Brake(0.0002), 0

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def tensors(self, mix):
        return merged(self.sources[side][name] for name, side in zip(self.names, mix, strict=True))

    def everything(self, side, seed):
        tensors = merged(self.sources[side].values())
        layouts = [dict, fused] if len(tensors) == len(self.names) else [dict]
        return shuffled(self.pick(layouts)(tensors), seed)

    def reference(self, mix):
        if mix not in self.references:
            folder = self.save(mix)
            self.references[mix] = self.start(folder, no_prefix_cache=True, ranks=1, **NO_DRAFTS)
        return self.references[mix]

    def state(self):
        conditions = [
            (self.asleep, State.ASLEEP),
            (self.missing, State.INCOMPLETE),
            (self.paused, State.PAUSED),
        ]
        return next((state for holds, state in conditions if holds), State.SERVING)

    def collect(self):
        for job in [job for job in self.live if job.request.reply().ended]:
            job.history.append((self.mix, job.counts()))
            self.live.remove(job)
            self.ended.append(job)

    def generate(self):
        prompt = self.pick(STEMS)[: self.random.integers(41)] + prompt_of(3, self.pick(range(9)))
        sampling = {
            "n": self.pick([1, 1, 3]),
            "seed": self.pick(range(1000)),
            "max_tokens": self.pick(range(1, 40)),
        }
        sampling |= COIN if sampling["seed"] % 3 == 0 else {}
        if self.state() == State.INCOMPLETE:
            with refused(Status.INCOMPLETE):
                submit(self.engine, prompt, **sampling)
            return
        request = submit(self.engine, prompt, notify=self.brake, **sampling)
        self.live.append(Job(request, sampling))
        if self.state() == State.SERVING and self.pick([True, False]):
            wait_for_tokens(request, 1)

    def cancel(self):
        if self.live:
            job = self.pick(self.live)
            job.abortable = True
            job.request.cancel()
            job.request.result()

    def interrupt(self, command, keeps_kv=False):
        mode = self.pick([Mode.ABORT, Mode.DRAIN, Mode.KEEP, Mode.KEEP, Mode.RETRACT, Mode.RETRACT])
        serving, halted = self.state() == State.SERVING, self.paused or self.asleep
        command(mode)
        for job in self.live:
            job.abortable |= mode == Mode.ABORT
            if not keeps_kv or mode == Mode.RETRACT:
                job.holds_kv = False
            elif serving:
                job.holds_kv = True
        self.collect()
        self.interrupted += sum(any(job.counts()) for job in self.live) * serving
        if (mode == Mode.ABORT and not halted) or (mode == Mode.DRAIN and serving):
            assert not self.live

    def pause(self):
        self.interrupt(self.engine.pause, keeps_kv=True)
        self.paused = True

    def sleep(self):
        command, argument, tags = self.pick(
            [
                (self.engine.sleep, 1, KV_CACHE),
                (self.engine.sleep, 2, WEIGHTS | KV_CACHE),
                (self.engine.release, WEIGHTS, WEIGHTS),
                (self.engine.release, KV_CACHE, KV_CACHE),
            ]
        )
        self.interrupt(functools.partial(command, argument))
        self.asleep |= tags | (WEIGHTS if command == self.engine.sleep else 0)
        if tags & WEIGHTS:
            self.kept |= {name for name in self.names if name.endswith(ROUTER_BIAS)} - self.missing
            self.missing = set(self.names)

    def note_wake(self, tags):
        self.asleep &= ~tags
        if tags & WEIGHTS:
            self.missing, self.kept = self.missing - self.kept, set()

    def resume(self):
        self.engine.resume()
        self.paused = False

    def wake(self):
        tags = self.pick([0, 0, WEIGHTS, KV_CACHE])
        self.engine.wake(tags)
        self.note_wake(tags or WEIGHTS | KV_CACHE)

    def move(self):
        info = self.engine.info
        if not info.experts:
            return
        target = random_placement(info, self.random)
        self.engine.place(target)
        self.placement = np.where(np.c_[info.has_experts[: info.layers]], target, self.placement)

    def rebalance(self):
        if not self.engine.info.experts:
            return
        outcome, before = self.engine.rebalance(), self.placement
        self.placement = self.engine.placement()
        assert outcome.slots_moved == (before != self.placement).sum()
        assert outcome.balancedness_before <= outcome.balancedness_after <= 1

    def flush(self):
        self.engine.flush_cache()

    def write(self, command, names, side, succeeds=True):
        """Requests that can run must end before the write; the others carry on after it."""
        serving, version = self.state() == State.SERVING, f"v{self.random.integers(10**6)}"
        if not serving:
            self.collect()
            for job in self.live:
                job.history.append((self.mix, job.counts()))
                job.on_old_kv |= job.holds_kv
        command(version)
        if serving:
            self.collect()
            assert not self.live
        sides = zip(self.names, self.mix, strict=True)
        self.mix = tuple(side if name in names else old for name, old in sides)
        self.note_wake(WEIGHTS)
        if succeeds:
            self.missing, self.version = self.missing - set(names), version
        else:
            self.missing |= set(names)

    def update_folder(self):
        side = self.pick([0, 1])
        folder = self.save((side,) * len(self.names))
        self.write(functools.partial(self.engine.update_folder, folder), self.names, side)

    def some_tensors(self):
        side = self.pick([0, 1])
        some = self.pick(buckets(shuffled(self.sources[side], self.pick(range(99))), 20))
        return side, list(some), merged(some.values())

    def update_tensors(self):
        side, names, tensors = self.some_tensors()
        self.write(functools.partial(self.engine.patch, tensors), names, side)

    def update_in_buckets(self):
        side = self.pick([0, 1])
        tensors = self.everything(side, self.pick(range(99)))

        def command(version):
            self.engine.begin()
            for bucket in buckets(tensors, len(tensors) // self.pick([3, 10])):
                self.engine.update(bucket)
                self.pick([self.move, self.flush])()
            self.engine.finish(version)

        self.write(command, self.names, side)

    def upload(self):
        side = self.pick([0, 1])
        content = serialized(self.everything(side, side))
        command = functools.partial(send, self.engine, content, 200_000, between=self.move)
        self.write(command, self.names, side)

    def fail_an_update(self):
        side, names, tensors = self.some_tensors()
        last = names[-1]
        shape = self.engine.describe(last)
        bad = spoiled(np.zeros(shape.shape[: shape.rank], np.float32), at=is_stack(last) - 1)

        def command(version):
            self.engine.begin()
            self.engine.update(tensors, version)
            if self.pick([True, False]):
                with refused(Status.INVALID, last):
                    self.engine.update({last: bad}, version)
            self.engine.abandon()

        self.write(command, names, side, succeeds=False)

    def offer_a_bad_update(self):
        _, _, tensors = self.some_tensors()
        last = max(tensors, key=lambda name: tensors[name].size)
        with refused(Status.INVALID, last):
            self.engine.update(without(tensors, last) | {last: tensors[last][1:]}, "never")

    def recover(self):
        self.engine.wake()
        self.note_wake(WEIGHTS | KV_CACHE)
        if self.missing:
            self.pick([self.update_folder, self.update_in_buckets, self.upload])()
        self.resume()

    def step(self):
        self.pick(
            [self.generate] * 10
            + [self.recover] * 4
            + [self.pause, self.sleep, self.move] * 2
            + [self.cancel, self.resume, self.wake, self.flush, self.offer_a_bad_update]
            + [self.rebalance, self.upload]
            + [self.update_folder, self.update_tensors, self.update_in_buckets, self.fail_an_update]
        )()
        missing = sum(self.engine.info.experts if is_stack(name) else 1 for name in self.missing)
        assert condition(self.engine) == (self.state(), self.version, missing)
        assert (self.engine.placement() == self.placement).all()
        ranks = {(rank.map_digest, rank.plans_captured) for rank in self.engine.rank_reports()}
        assert len(ranks) == 1

    def check(self, job, index):
        """Each run of tokens has the bits of a fresh engine on the weights that gave it."""
        output, prompt = job.request.result(index), job.request.prompt
        assert output.finish == Finish.LENGTH or (output.finish == Finish.ABORTED and job.abortable)
        assert (output.finish == Finish.LENGTH) == (
            len(output.tokens) == job.sampling["max_tokens"]
        )
        begin = 0
        for mix, counts in job.history[:1] if job.on_old_kv else job.history:
            end = counts[index]
            if end > begin:
                engine = self.reference(mix)
                if begin == 0 and end == len(output.tokens):
                    assert begins(submit(engine, prompt, **job.sampling).result(index), output)
                else:
                    scored = submit(engine, prompt + output.tokens[:end], 0, prompt_logprobs=True)
                    logprobs, top = (part[len(prompt) + begin :] for part in scored.scores())
                    assert logprobs.tobytes() == output.logprobs[begin:end].tobytes()
                    assert top.tobytes() == output.top[begin:end].tobytes()
            begin = end


# Seven experts leave spare slots on 2, 3 or 4 ranks, and twelve leave none.
WALKS = [("float", 1, 12, 0), ("float", 2, 7, 3), ("float", 3, 7, 3), ("float", 4, 12, 0)]
WALKS += [(name, ranks, 7, 2) for name in SLOT_FORMATS for ranks in (1, 3)]
WALKS += [(name, ranks, 7, 2) for name in ("fp8 e8m0", "ct nvfp4") for ranks in (1, 3)]


def walk_and_check(start, altered, quantized, name, ranks, experts, spare, steps=0, shape=None):
    """Gives the engine, a folder with the weights that it ended on, and the options for that."""
    seed, steps = (
        WALKS.index((name, ranks, experts, spare)),
        steps or (200 if name == "float" else 120),
    )
    changes = {"num_experts": experts} if experts != EXPERTS else {}
    if name == "float":
        changes |= {"family": "qwen3_moe", "hidden_size": 77, "moe_intermediate_size": 37}
    a, b = (quantized(name, side, **changes | (shape or {})) for side in (0, 1))
    least = (0.15 if name == "float" else 0.125) * steps
    return walk_between(
        start, altered, a, b, seed, steps, least, ranks=ranks, redundant_experts=spare
    )


def unit_by_unit(engine, folder):
    """A folder of floats as a Checkpoint, with the tensors that an engine on it lists."""
    return Checkpoint(folder, {}, {name: {name: engine.read(name)} for name in engine.names()}, {})


def walk_between(start, altered, a, b, seed, steps, least_requests, **options):
    """The same for two Checkpoints, on an engine with these further options."""
    start = functools.partial(start, **a.options)
    engine = start(
        a.folder,
        threads=1 + seed % 2,
        max_total_tokens=12 * PAGE,
        max_num_seqs=6,
        max_batch_tokens=24,
        speculative_tokens=3,
        **DRAFTS | options,
    )
    before = fixed_parts(engine)
    walk = Walk(
        engine,
        seed,
        (a.modules, b.modules),
        lambda mix: altered(a.folder, walk.tensors(mix)),
        start,
    )
    for step in range(1000):  # whether a pause catches a request depends on timing
        if step >= steps and walk.interrupted:
            break
        walk.step()
    walk.recover()
    for job in walk.live:
        job.request.result()
    last = COIN | {"n": 1, "seed": 1, "max_tokens": 14}  # which no abort can keep from drafting
    walk.live.append(Job(submit(engine, [1], **last), last))
    walk.live[-1].request.result()
    walk.collect()

    assert accepts_and_rejects(engine)
    assert len(walk.ended) > least_requests and walk.interrupted > 0
    for job in walk.ended:
        for index in range(job.sampling["n"]):
            walk.check(job, index)
    report = engine.report()
    assert (report.requests, report.kv_tokens_used, fixed_parts(engine)) == (0, 0, before)
    return engine, walk.save(walk.mix), a.options
