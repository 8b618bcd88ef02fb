"""Which rank a request goes to."""

import pytest
from support.traffic import NO_DRAFTS, PAGE, computed, prompt_of, submit, together


def test_a_request_goes_to_the_rank_that_holds_its_prefix(start, model_a):
    engine, stems = start(model_a, ranks=3), [prompt_of(3 * PAGE, seed) for seed in range(3)]
    together(engine, stems)
    assert len(set(computed(engine))) == 1, "without a prefix, each went where there was room"
    for stem in stems[::-1] + stems[:1] * 2:
        request = submit(engine, [*stem, 1])
        request.result()
        assert request.reply().cached_tokens == len(stem)


@pytest.mark.parametrize("batch", [1, 4, 16])
def test_a_shared_system_prompt_does_not_draw_every_request_to_one_rank(start, model_a, batch):
    engine = start(model_a, ranks=3, max_num_seqs=batch, max_total_tokens=4096, **NO_DRAFTS)
    system = prompt_of(32 * PAGE)
    submit(engine, system + [0], 1).result()
    before = engine.report().steps
    together(engine, [system + prompt_of(5, seed) for seed in range(24)], max_tokens=20)
    assert min(computed(engine)) > len(system)
    assert engine.report().steps - before <= 20 * max(8 // batch, 1) + 2


def test_a_request_waits_for_a_rank_whose_kv_holds_it(start, model_a):
    engine = start(model_a, ranks=2, max_total_tokens=16 * PAGE, **NO_DRAFTS)
    engine.pause()
    lengths = [(120, 120), (150, 4), (170, 50)]
    requests = [submit(engine, prompt_of(prompt), output) for prompt, output in lengths]
    engine.resume()
    assert [len(request.result().tokens) for request in requests] == [120, 4, 50]
    assert engine.report().steps == 120


@pytest.mark.parametrize("limit", [{"max_num_seqs": 2}, {"max_total_tokens": 8 * PAGE}], ids=str)
def test_samples_that_one_rank_cannot_hold_go_to_the_others(start, model_a, limit):
    engine, alone = start(model_a, ranks=3, **limit, **NO_DRAFTS), start(model_a, ranks=1, **limit)
    rules = {"n": 6, "max_tokens": 60, "prompt_logprobs": True}
    shared, single = (submit(each, prompt_of(3), **rules) for each in (engine, alone))
    assert shared.results() == single.results()
    assert shared.scores()[0].tobytes() == single.scores()[0].tobytes()
    assert all(computed(engine))
    assert engine.report().steps < 70


def test_waiting_requests_go_to_whichever_rank_runs_dry(start, model_a):
    engine = start(model_a, ranks=2, max_num_seqs=1, **NO_DRAFTS)
    engine.pause()
    requests = [submit(engine, [1], tokens) for tokens in [100] + [10] * 10]
    engine.resume()
    assert [len(request.result().tokens) for request in requests] == [100] + [10] * 10
    assert (engine.report().steps, computed(engine)) == (100, [100, 100])
