"""A few seconds of the soak. `make soak` runs it for half an hour."""

import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from support.mpi import needs_mpi
from support.soak import Soak, ask_fresh_servers

SECONDS = float(os.environ.get("BERTH_SOAK_SECONDS", 3))
ROUND_SECONDS = 30
CLIENTS = 8
ALLOWED_GROWTH = 2048, 0, 8  # KiB, descriptors and mappings
FLAGS = (
    *("--enable-eplb", "--eplb-config", '{"step_interval": 20, "num_redundant_experts": 3}'),
    *("--max-total-tokens", 512),  # so that requests are preempted
    *("--speculative-config", '{"method": "suffix", "suffix_decoding_min_token_prob": 0.1}'),
    "--disable-access-log",
)


def run_round(soak, seed, seconds):
    over = threading.Event()

    def client(draw):
        try:
            while not over.is_set():
                soak.converse(draw)
        finally:
            over.set()

    with ThreadPoolExecutor(CLIENTS) as threads:
        clients = [threads.submit(client, random.Random(f"{seed} {i}")) for i in range(CLIENTS)]
        draw, end = random.Random(seed), time.monotonic() + seconds
        try:
            while time.monotonic() < end and not over.is_set():
                soak.disturb(draw)
        finally:
            over.set()
    for each in clients:
        each.result()


@needs_mpi
def test_two_ranks_lose_no_request_and_change_no_bit_whatever_happens(serve, model_a, checkpoints):
    folders = {each.name: each.folder for each in checkpoints}
    questions = ask_fresh_servers(folders, 20 + int(SECONDS) // 4)
    soak = Soak(serve(model_a, *FLAGS, ranks=2), checkpoints, questions)
    soak.update(random.Random(0))
    holdings = []
    for seed in range(max(1, round(SECONDS / ROUND_SECONDS))):
        run_round(soak, seed, min(SECONDS, ROUND_SECONDS))
        holdings.append(soak.holdings())
        print(f"round {seed}: KiB, descriptors and mappings {holdings[-1].tolist()}", flush=True)
    print(*(f"{count:9,} {what}" for what, count in sorted(soak.counts.items())), sep="\n")
    assert soak.counts["whole samples equal to a fresh start"] > 0
    assert [rank["plans_captured"] for rank in soak.server.get("/berth/ranks")["ranks"]] == [1, 1]
    if warm := len(holdings) // 6:  # allocators and thread stacks take some rounds to fill
        assert (holdings[-1] - holdings[warm] <= ALLOWED_GROWTH).all()
