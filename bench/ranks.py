"""Measures live balancing under mpirun: its gain, its cost to a step, and each rank's memory.

    python bench/ranks.py MODEL_FOLDER [--only gain,prefill,decode,memory] [-- ENGINE FLAGS]

All but `memory` run on 2 ranks of one thread each. Prompts are drawn from a few token ids, so the
router itself favours some experts; the skewed placement then puts each layer's busier half on rank
0. The exit status is 1 if any figure misses its bound.

gain             The same prompts under the skewed placement and after a rebalance, in turns, in
                 steps of 192 tokens a rank. The prediction takes each layer's experts to last as
                 long as its busiest rank's rows, at the measured mean time of a row. In the last
                 layer it counts only the rows that give logits. Only spare slots let a faster rank
                 take rows from a slower one: add `-- --ep-num-redundant-experts 16`.
prefill, decode  The gaps between the tokens of a stream that is in every step, during a rebalance
                 and while every slot changes rank. The engine times its own counting of load.
memory           VmHWM on 2 and 4 ranks, through a step of 512 tokens a rank while every slot moves.
"""

import argparse
import contextlib
import http.client
import itertools
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from server import MIB, Result, Server, command, completion, model_parser, parse, report

RANKS = 2
DEFAULT_STEP_TOKENS = 512  # the engine's, on each rank
MARGIN = 128 * MIB
LEAST_GAIN_SHARE = 0.85
MOST_STEP_RATIO = 2
MOST_COUNTING_SHARE = 0.01

Placement = list[list[int]]


class Job:
    """A server on several ranks, and the traffic that it is measured with."""

    def __init__(self, settings: argparse.Namespace, server: Server, ranks: int, step: int) -> None:
        self.settings, self.server, self.ranks, self.step_tokens = settings, server, ranks, step
        self.config = json.loads((settings.model / "config.json").read_text())
        self.random = random.Random(0)
        self.tokens = self.random.sample(range(self.config["vocab_size"]), settings.distinct_tokens)

    def prompt(self) -> dict[str, Any]:
        return {"prompt": self.random.choices(self.tokens, k=self.step_tokens), "max_tokens": 1}

    def complete(self, request: dict[str, Any]) -> None:
        self.server.call("POST", "/v1/completions", request)

    def reports(self) -> list[dict[str, Any]]:
        reports: list[dict[str, Any]] = self.server.call("GET", "/berth/ranks")["ranks"]
        return reports

    def since(self, start: list[dict[str, Any]], key: str) -> list[float]:
        return [now[key] - then[key] for now, then in zip(self.reports(), start, strict=True)]

    def experts(self, key: str) -> Any:
        return self.server.call("GET", "/berth/experts")[key]

    def place(self, placement: Placement) -> int:
        body = {"physical_to_logical_map": placement}
        return int(self.server.call("POST", "/berth/experts", body)["slots_moved"])

    def rebalance(self) -> int:
        return int(self.server.call("POST", "/berth/rebalance")["slots_moved"])

    def move_every_slot(self) -> int:
        """Each rank hands all that it has to the next, which leaves the balance as it is."""
        rows = self.experts("physical_to_logical_map")
        each = len(rows[0]) // self.ranks
        return self.place([row[-each:] + row[:-each] for row in rows])

    def skew(self) -> None:
        rows, counts = self.experts("physical_to_logical_map"), self.experts("logical_count")
        pairs = zip(rows, counts, strict=True)
        self.place([sorted(row, key=load.__getitem__, reverse=True) for row, load in pairs])

    def prefill(self, requests: list[dict[str, Any]]) -> float:
        """Seconds for them all, queued before the first step so that every step is full."""
        self.server.call("POST", "/pause")
        with ThreadPoolExecutor(len(requests)) as clients:
            calls = [clients.submit(self.complete, request) for request in requests]
            while self.server.call("GET", "/berth/status")["waiting"] < len(calls):
                if any(call.done() for call in calls):
                    break
                time.sleep(0.01)
            start = time.perf_counter()
            self.server.call("POST", "/resume")
            for call in calls:
                call.result()
        return time.perf_counter() - start

    @contextlib.contextmanager
    def traffic(self, clients: int, request: Callable[[], dict[str, Any]]) -> Iterator[None]:
        ended = threading.Event()

        def keep_asking() -> None:
            while not ended.is_set():
                self.complete(request())

        with ThreadPoolExecutor(clients) as pool:
            calls = [pool.submit(keep_asking) for _ in range(clients)]
            try:
                yield
            finally:
                ended.set()
                while not all(call.done() for call in calls):
                    self.server.call("POST", "/abort_requests", {})
                    time.sleep(0.05)
            for call in calls:
                call.result()

    @contextlib.contextmanager
    def steps(self) -> Iterator[Iterator[float]]:
        """The length of each step, from a stream that gets a token in every one."""
        request = completion(self.settings, 0, 1024) | {"stream": True}
        connection = http.client.HTTPConnection("127.0.0.1", self.server.port)
        with contextlib.closing(connection):
            connection.request("POST", "/v1/completions", json.dumps(request))
            events = (line for line in connection.getresponse() if line.startswith(b"data: {"))
            times = (time.perf_counter() for _ in events)
            yield (later - earlier for earlier, later in itertools.pairwise(times))


@contextlib.contextmanager
def serving(settings: argparse.Namespace, ranks: int, step_tokens: int) -> Iterator[Job]:
    flags = ["--port=0", "--threads=1", "--no-enable-prefix-caching", "--disable-access-log"]
    flags += [f"--max-num-batched-tokens={step_tokens}", f"--max-num-seqs={min(step_tokens, 256)}"]
    launcher = ["mpirun", "-n", str(ranks), "--oversubscribe"]
    launcher += ["--allow-run-as-root"] if os.geteuid() == 0 else []
    errors = None if settings.verbose else subprocess.DEVNULL
    with subprocess.Popen(
        launcher + command(settings, "serve", *flags),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=errors,
        text=True,
    ) as process:
        try:
            yield Job(settings, Server.once_listening(process), ranks, step_tokens)
        finally:
            process.send_signal(signal.SIGUSR1)


def busiest_rows(job: Job, tokens: int, prompts: int) -> float:
    """Expert rows on each layer's busiest rank. The last layer runs only a prompt's last token."""
    loads = job.experts("rank_load")
    rows = [tokens] * (len(loads) - 1) + [prompts]
    shares = [max(load) / sum(load) if any(load) else 0 for load in loads]
    chosen: int = job.config["num_experts_per_tok"]
    return chosen * sum(count * share for count, share in zip(rows, shares, strict=True))


def measure_gain(job: Job) -> Result:
    """The prediction: a layer's experts last as long as its busiest rank's rows take, at the mean
    cost of a row before the rebalance, and nothing else in a step changes."""
    requests = [job.prompt() for _ in range(RANKS * job.settings.steps)]
    tokens = len(requests) * job.step_tokens
    before, after, predicted = [], [], []
    for _ in range(job.settings.repeats):
        job.skew()
        start = job.reports()
        before.append(job.prefill(requests))
        experts_before = job.since(start, "expert_seconds")
        row_seconds = sum(experts_before) / sum(job.since(start, "expert_rows"))
        skewed_rows = busiest_rows(job, tokens, len(requests))
        outcome = job.server.call("POST", "/berth/rebalance")
        start = job.reports()
        after.append(job.prefill(requests))
        experts_after = job.since(start, "expert_seconds")
        saved_rows = skewed_rows - busiest_rows(job, tokens, len(requests))
        predicted.append(before[-1] / (before[-1] - saved_rows * row_seconds) - 1)
    gain = statistics.median(old / new - 1 for old, new in zip(before, after, strict=True))
    share = gain / statistics.median(predicted)
    return share >= LEAST_GAIN_SHARE, outcome | {
        "tokens_per_second_before": [tokens / seconds for seconds in before],
        "tokens_per_second_after": [tokens / seconds for seconds in after],
        "last_expert_seconds": {"before": experts_before, "after": experts_after},
        "gain": gain,
        "predicted_gain": statistics.median(predicted),
        "share_of_prediction": share,
    }


def watch_moves(
    job: Job, traffic: contextlib.AbstractContextManager[None], move: Callable[[], int], usual: int
) -> dict[str, Any]:
    """Times `usual` steps, and then the steps during a move, but no more than three times as many:
    the rest of the move goes on without traffic."""
    with ThreadPoolExecutor(1) as mover, job.steps() as steps:
        next(steps)
        with traffic:
            lengths = list(itertools.islice(steps, 2, 2 + usual))  # two for the traffic to arrive
            moving, during = mover.submit(move), []
            for length in itertools.islice(steps, 3 * usual):
                during.append(length)
                if moving.done():
                    break
            whole = moving.done()
            during.append(next(steps))
    return {
        "slots_moved": moving.result(),
        "steps_watched": len(during),
        "watched_to_the_end": whole,
        "usual_seconds": statistics.median(lengths),
        "slowest_over_usual": max(during) / statistics.median(lengths),
    }


def measure_steps(
    job: Job, clients: int, request: Callable[[], dict[str, Any]], usual: int
) -> Result:
    job.skew()
    start = job.reports()
    moves = {
        name: watch_moves(job, job.traffic(clients, request), move, usual)
        for name, move in [("rebalance", job.rebalance), ("every_slot", job.move_every_slot)]
    }
    times = zip(job.since(start, "counting_seconds"), job.since(start, "step_seconds"), strict=True)
    counting = max(counting / stepping for counting, stepping in times)
    sent = sum(job.since(start, "token_bytes_sent")) / sum(job.since(start, "computed_tokens"))
    smooth = all(figures["slowest_over_usual"] <= MOST_STEP_RATIO for figures in moves.values())
    figures = {"counting_share": counting, "bytes_per_token": sent}
    return smooth and counting < MOST_COUNTING_SHARE, moves | figures


def measure_prefill(job: Job) -> Result:
    return measure_steps(job, 3 * RANKS, job.prompt, usual=3)


def measure_decode(job: Job) -> Result:
    seeds = itertools.count(1)
    others = job.settings.batch - 1
    return measure_steps(job, others, lambda: completion(job.settings, next(seeds), 400), usual=20)


def measure_memory(job: Job) -> Result:
    with ThreadPoolExecutor(1) as mover:
        moving = mover.submit(job.move_every_slot)
        job.prefill([job.prompt() for _ in range(job.ranks)])
        moved = moving.result()
    memory = job.server.call("GET", "/berth/status")["memory"]
    bound = int(1.02 * memory["weights_bytes"] + memory["kv_bytes"]) // job.ranks + MARGIN
    peaks = [each["peak_bytes"] for each in job.reports()]
    return min(peaks) > 0 and max(peaks) <= bound, {
        "ranks": job.ranks,
        "slots_moved": moved,
        "weights_bytes": memory["weights_bytes"] // job.ranks,
        "peak_bytes": peaks,
        "bound_bytes": bound,
    }


TIMED: dict[str, Callable[[Job], Result]] = {
    "gain": measure_gain,
    "prefill": measure_prefill,
    "decode": measure_decode,
}


def main() -> int:
    parser = model_parser(__doc__, [*TIMED, "memory"])
    parser.add_argument("--distinct-tokens", type=int, default=32, help="in all the prompts")
    parser.add_argument("--step-tokens", type=int, default=192, help="of a rank, when timed")
    parser.add_argument("--steps", type=int, default=2, help="in a throughput run")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--batch", type=int, default=8, help="sequences in a step of decode")
    settings = parse(parser)
    held = []
    if timed := [name for name in settings.only if name in TIMED]:
        with serving(settings, RANKS, settings.step_tokens) as job:
            job.prefill([job.prompt() for _ in range(RANKS)])  # touches scratch, and counts a load
            held += [report(name, TIMED[name](job)) for name in timed]
    for ranks in (2, 4) if "memory" in settings.only else ():
        with serving(settings, ranks, DEFAULT_STEP_TOKENS) as job:
            held.append(report("memory", measure_memory(job)))
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
