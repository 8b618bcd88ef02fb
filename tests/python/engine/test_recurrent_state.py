"""The state of recurrent layers: its snapshots, and the same bits whatever happened before."""

import numpy as np
import pytest
from support.command import berth, berth_json
from support.engine import Mode, inspect
from support.models import HYBRIDS, VOCABULARY
from support.random_walk import unit_by_unit, walk_between
from support.traffic import NO_DRAFTS, PAGE, answers, fresh, frozen, prompt_of, submit, together

# A prompt's snapshot is at the last boundary of a page that is this far from its end.
MARGIN = 8
ROOMY = {"max_total_tokens": 8192}
LONG = {"max_position_embeddings": 8192}


@pytest.fixture(params=HYBRIDS)
def folder(request, models):
    return models(request.param)


@pytest.fixture
def qwen(models):
    return models("qwen3_5_moe", **LONG)


def cached(engine, prompt, max_tokens=1):
    request = submit(engine, prompt, max_tokens)
    return request.result(), request.reply().cached_tokens


def test_prefill_gives_the_bits_of_decode(start, folder):
    engine, prompt = start(folder, no_prefix_cache=True), prompt_of(45)
    decoded = submit(engine, prompt, 60, top_logprobs=VOCABULARY).result()
    request = submit(
        engine, prompt + decoded.tokens, 1, top_logprobs=VOCABULARY, prompt_logprobs=True
    )
    assert request.scores()[1][len(prompt) :].tobytes() == decoded.top.tobytes()


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("slots", [1, 2, 7, 64])
@pytest.mark.slow
def test_batches_chunks_hits_and_preemptions_change_no_bit(start, folder, ranks, slots):
    shared = prompt_of(5 * PAGE)
    prompts = [shared[: 20 * (seed % 5)] + prompt_of(1 + 7 * seed, seed) for seed in range(9)]
    limits = {"max_mamba_cache_size": slots, "max_batch_tokens": 23, "max_total_tokens": 12 * PAGE}
    engine = start(folder, ranks=ranks, threads=2, **limits)
    assert together(engine, prompts * 2, max_tokens=40) == fresh(folder, prompts, 40) * 2
    report = engine.report()
    assert report.preemptions > 0 or slots < 7
    assert report.cached_tokens == 0 if slots == 1 else report.cached_tokens > 0 or slots == 2


@pytest.mark.parametrize("length", [23, 24, 48, 100])
def test_a_repeated_prompt_is_a_hit(start, folder, length):
    engine, prompt = start(folder), prompt_of(length)
    cold, _ = cached(engine, prompt, 20)
    assert cached(engine, prompt, 20) == (cold, (length - MARGIN) // PAGE * PAGE)


def test_the_third_request_finds_a_shared_system_prompt(start, folder):
    engine, system = start(folder), prompt_of(70)
    prompts = [system + prompt_of(40, seed) for seed in range(4)]
    outputs, hits = zip(*(cached(engine, prompt) for prompt in prompts), strict=True)
    assert (list(outputs), hits) == (fresh(folder, prompts, 1), (0, 0, 64, 64))


def test_a_crowd_computes_its_system_prompt_twice_at_most(start, qwen):
    engine, system = start(qwen, **ROOMY), prompt_of(640)
    together(engine, [system + prompt_of(30, seed) for seed in range(12)], max_tokens=1)
    assert engine.report().computed_tokens == 2 * 640 + 12 * 30


@pytest.mark.parametrize("keeps_answers", [True, False], ids=["kept", "without the reasoning"])
@pytest.mark.slow
def test_each_turn_of_a_chat_computes_little_more_than_its_new_tokens(start, qwen, keeps_answers):
    """The second is as Qwen's templates are: they drop the <think> that ended the last prompt."""
    engine, cold = start(qwen, **ROOMY), start(qwen, no_prefix_cache=True, **ROOMY)
    history, opening = [], [1, 2, 3, 4]
    for turn in range(10):
        question = prompt_of(50 + turn, turn)
        prompt = history + question + opening
        output, hits = cached(engine, prompt, 90)
        assert output == submit(cold, prompt, 90).result()
        known = len(history) if keeps_answers or turn == 0 else len(history) - 20
        assert known - hits <= (PAGE if keeps_answers else PAGE + MARGIN), turn
        history = (
            prompt + output.tokens if keeps_answers else history + question + output.tokens[-20:]
        )


@pytest.mark.parametrize("slots", [0, 24], ids=["room for all", "a full engine"])
@pytest.mark.slow
def test_so_it_does_in_many_chats_at_once(start, qwen, slots):
    engine, cold = (
        start(qwen, max_mamba_cache_size=slots, **ROOMY),
        start(qwen, no_prefix_cache=True, **ROOMY),
    )
    histories = [[] for _ in range(12)]
    for turn in range(6):
        histories = [each + prompt_of(45 + index, turn) for index, each in enumerate(histories)]
        prompts, before = (
            [each + [1, 2, 3, 4] for each in histories],
            engine.report().computed_tokens,
        )
        outputs = together(engine, prompts, max_tokens=40)
        assert outputs == together(cold, prompts, max_tokens=40)
        assert engine.report().computed_tokens - before < 12 * (20 + 56 + 4 + 40 + PAGE + MARGIN), (
            turn
        )
        histories = [
            each + output.tokens[-20:] for each, output in zip(histories, outputs, strict=True)
        ]
    assert engine.report().snapshots_evicted == 0 or not slots


def test_samples_that_wait_for_a_snapshot_hold_up_no_other_request(start, qwen):
    engine = start(qwen, **ROOMY, **NO_DRAFTS)
    together(engine, [prompt_of(40, seed) for seed in range(4)], n=4, max_tokens=3)
    engine.pause(Mode.DRAIN)
    assert engine.report().steps == 4


@pytest.mark.parametrize("slots", [0, 4], ids=["room for all", "two at a time"])
@pytest.mark.slow
def test_eight_samples_compute_their_prompt_once(start, qwen, slots):
    engine, prompt = start(qwen, max_mamba_cache_size=slots, **ROOMY), prompt_of(2048)
    outputs = submit(engine, prompt, 40, n=8).results()
    assert engine.report().computed_tokens == 2048 + 7 * PAGE + 8 * 39
    assert outputs == submit(start(qwen, no_prefix_cache=True, **ROOMY), prompt, 40, n=8).results()
    assert len({tuple(output.tokens) for output in outputs}) == 8


@pytest.mark.slow
def test_a_long_prompt_leaves_snapshots_on_its_way(start, qwen):
    engine, prompt = start(qwen, **ROOMY), prompt_of(4400)
    cached(engine, prompt)
    assert cached(engine, [*prompt[:4200], 1])[1] == 4096


def test_the_oldest_snapshot_is_evicted(start, qwen):
    engine = start(qwen, max_mamba_cache_size=4)
    prompts = [prompt_of(30, seed) for seed in range(4)]
    cold = [cached(engine, prompt)[0] for prompt in prompts]
    assert cached(engine, prompts[-1]) == (cold[-1], PAGE)
    assert cached(engine, prompts[0]) == (cold[0], 0)


@pytest.mark.parametrize("family", HYBRIDS)
def test_no_state_outlives_an_update(start, models, family):
    engine, other = start(models(family)), models(family, seed=1)
    prompts = [prompt_of(60), prompt_of(5)]
    answers(engine, prompts, 40)
    engine.update_folder(other)
    assert answers(engine, prompts, 40) == fresh(other, prompts, 40)
    assert engine.report().cached_tokens == 0


def test_a_request_that_sleeps_is_computed_again(start, folder):
    engine = start(folder)
    request = frozen(engine, prompt_of(30), max_tokens=60)
    engine.sleep(1, Mode.KEEP)
    assert engine.report().kv_bytes == 0
    engine.wake()
    engine.resume()
    assert [request.result()] == fresh(folder, [prompt_of(30)], 60)


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        pytest.param(
            family, ranks, marks=[] if (family, ranks) == ("qwen3_5_moe", 3) else pytest.mark.slow
        )
        for family in HYBRIDS
        for ranks in (1, 3)
    ],
)
def test_a_random_walk_with_scarce_snapshots_always_equals_a_fresh_engine(
    start, altered, models, family, ranks
):
    def by_unit(seed):
        folder = models(family, seed=seed)
        return unit_by_unit(start(folder), folder)

    seed, spare = 2 * list(HYBRIDS).index(family) + ranks // 3, 2 * (family != "qwen3_5")
    options = {"ranks": ranks, "redundant_experts": spare, "max_mamba_cache_size": 6}
    engine, _, _ = walk_between(start, altered, by_unit(0), by_unit(1), seed, 120, 15, **options)
    assert engine.report().cached_tokens > 0


def test_states_are_counted_and_limit_the_sequences(qwen):
    few, more = (
        inspect(qwen, max_mamba_cache_size=slots, max_total_tokens=64) for slots in (8, 12)
    )
    # Two layers of six heads, padded to 32 by 32, and three inputs of 124 channels, padded too.
    assert few.state_bytes == 2 * 4 * (6 * 32 * 32 + np.ceil(3 * 124 / 16) * 16)
    assert more.kv_bytes - few.kv_bytes == 4 * few.state_bytes
    assert (few.state_slots, few.max_num_seqs, more.max_num_seqs) == (8, 4, 6)
    assert inspect(qwen, max_mamba_cache_size=8, no_prefix_cache=True).max_num_seqs == 8
    assert inspect(qwen).max_num_seqs == 256
    assert (
        "for 8 sequences and snapshots" in berth("inspect", qwen, "--max-mamba-cache-size=8").stdout
    )


def test_the_command_says_that_it_runs_fewer_sequences(qwen):
    said = berth(
        "run", qwen, "--raw", "-p", "a", "--max-tokens=1", "--max-mamba-cache-size=8"
    ).stderr
    assert "--max-num-seqs is lowered from 256 to 4" in said


def test_the_default_sizes_fit_the_machine(models, altered):
    """Each state has 1 GiB, and each token 1 MiB of KV."""
    heads = {
        "linear_num_value_heads": 512,
        "linear_key_head_dim": 512,
        "linear_value_head_dim": 512,
    }
    folder = altered(
        models("qwen3_5"),
        num_attention_heads=512,
        num_key_value_heads=512,
        head_dim=512,
        hidden_size=8,
        **heads,
    )
    (folder / "model.safetensors").unlink()
    found = berth_json("inspect", folder, "--max-num-batched-tokens=8")
    assert found["state_bytes"] > 2**30 and found["max_mamba_cache_size"] >= 6
    assert found["fits"] or found["available_bytes"] < 8 * 2**30


def test_a_model_without_recurrent_layers_ignores_the_option(model_a):
    info = inspect(model_a, max_mamba_cache_size=1)
    assert (info.state_slots, info.state_bytes, info.max_num_seqs) == (0, 0, 256)


@pytest.mark.parametrize("quantization", ["auto", "int4"])
@pytest.mark.slow
def test_berth_check_passes(folder, quantization):
    assert berth_json("check", folder, f"--quantization={quantization}")["passed"]
