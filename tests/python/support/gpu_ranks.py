"""What engines do in the process of the `with_nccl` fixture. Each function gives results that must
not depend on the number of ranks."""

import numpy as np

from support.gpus import ON_GPU, REAL, counts
from support.traffic import (
    COIN,
    DRAFTS,
    accepts_and_rejects,
    fixed_parts,
    prompt_of,
    random_placement,
    small_engine,
    submit,
    together,
)

# With few sequences, a step of more rows has messages that the host sizes.
MOST_FIXED_ROWS = 64


def engine_on(ranks, folder, **options):
    engine = small_engine(folder, ranks=ranks, **ON_GPU | options)
    assert REAL or engine.info.transport == (b"nccl" if ranks > 1 else b"none")
    return engine


def decode_and_prefill(ranks, folder):
    """The long prompt's second chunk is scheduled while its first runs, beside others' decoding."""
    chunk = MOST_FIXED_ROWS + 1
    with engine_on(ranks, folder, max_batch_tokens=chunk) as engine:
        outputs = together(engine, [prompt_of(2), prompt_of(2 * chunk), prompt_of(5)], max_tokens=3)
        return outputs, engine.expert_load().tolist()


def crowd(ranks, folder):
    """While steps run ahead, samples stop, others take their seats, and pages run out. The last one
    to start has a grammar, which keeps every rank from running ahead."""
    cases = [(length, {}) for length in range(10, 16)]
    cases += [(9, {"stop_tokens": list(range(0, 256, 2))}), (2, {"stop_tokens": list(range(128))})]
    cases += [(2, {"structured_outputs": '{"regex": "[ab]+"}', "ignore_eos": False})]
    with engine_on(ranks, folder, max_total_tokens=64, max_num_seqs=3) as engine:
        engine.pause()
        requests = [submit(engine, prompt_of(length), 8, **rules) for length, rules in cases]
        engine.resume()
        outputs = [request.result() for request in requests]
        assert engine.report().preemptions > 0 and any(len(each.tokens) < 8 for each in outputs)
        return outputs


def steps_with_one_rank_full(folder, longest):
    """Each rank has four pages. One request takes rank 0. Two samples go to rank 1 together, which
    holds only one of them to its end. They are soon done, unless they wait for the first."""
    with engine_on(2, folder, max_total_tokens=64) as engine:
        engine.pause()
        requests = [submit(engine, prompt_of(2), longest), submit(engine, prompt_of(15), 30, n=2)]
        engine.resume()
        for request in requests:
            request.results()
        assert engine.report().preemptions > 0
        return engine.report().steps


def draft(ranks, folder):
    with engine_on(ranks, folder, speculative_tokens=3, **DRAFTS) as engine:
        output = submit(engine, prompt_of(5), 14, **COIN).result()
        assert accepts_and_rejects(engine)
        return output, engine.expert_load().tolist()


def sleep_move_and_update(ranks, folder, other):
    random, outputs = np.random.default_rng(0), []
    with engine_on(ranks, folder, redundant_experts=3, max_batch_tokens=4) as engine:
        captured = fixed_parts(engine), REAL or counts().graphs_made
        for change in (
            lambda: engine.place(random_placement(engine.info, random)),
            lambda: (engine.sleep(1), engine.wake()),
            lambda: (engine.sleep(2), engine.wake(), engine.update_folder(other)),
            engine.rebalance,
        ):
            change()
            outputs += together(engine, [prompt_of(1), prompt_of(3)], max_tokens=2)
        assert (fixed_parts(engine), REAL or counts().graphs_made) == captured
        return outputs


def prefill_in_rounds(ranks, folder, rows):
    """Also gives the ranks' counts, and how many kernels did not have to wait for a transfer."""
    before = 0 if REAL else counts().launches_beside_transfers
    with engine_on(ranks, folder, max_batch_tokens=rows) as engine:
        output = submit(engine, prompt_of(rows), 1).result()
        traffic = [(rank.expert_rows, rank.token_bytes_sent) for rank in engine.rank_reports()]
        return output, traffic, REAL or counts().launches_beside_transfers - before
