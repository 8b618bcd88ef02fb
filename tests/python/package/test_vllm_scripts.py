"""The names and keywords of vLLM's offline scripts."""

import asyncio
import dataclasses
import pickle
import time

import berth
import pytest
from berth import LLM, AsyncEngineArgs, AsyncLLMEngine, EngineArgs, InvalidError, SamplingParams
from berth._options import EngineOptions
from berth.inputs import TokensPrompt
from support import command
from support.checkpoints import read_json, write_json
from support.package import KINDS, bits, opened
from support.traffic import PROMPTS, SMALL

PROMPT = PROMPTS[2]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


@pytest.fixture(scope="module", params=KINDS)
def llm(request, model_a):
    with opened(request.param, model_a) as llm:
        yield llm


def one(llm, prompt=PROMPT, **params):
    params = SamplingParams(**{"seed": 1, "max_tokens": 4, "ignore_eos": True} | params)
    return llm.generate(TokensPrompt(prompt_token_ids=prompt), params, use_tqdm=False)[0]


def scores(folder, **keywords):
    with LLM(folder, **SMALL | keywords) as llm:
        llm.reload_weights(folder)  # which compares the folder's config with the running one
        return bits(one(llm, logprobs=0, return_routed_experts=True).outputs[0])


def test_the_version_is_the_command_s():
    assert command.berth("--version").stdout == f"berth {berth.__version__}\n"


def test_engine_args_carry_keywords(model_a, caplog):
    keywords = {"model_impl": "auto", "optimization_level": 2, "limit_mm_per_prompt": {"image": 0}}
    args = EngineArgs(model=str(model_a), max_model_len=64, **keywords | SMALL)
    assert pickle.loads(pickle.dumps(args)) == args and args.dtype is None
    config = read_json(model_a / "config.json")
    with LLM(**dataclasses.asdict(args)) as llm:
        assert llm.model_config.max_model_len == 64
        assert llm.model_config.get_vocab_size() == config["vocab_size"]
        assert llm.model_config.hf_text_config.hidden_size == config["hidden_size"]
        assert str(llm.model_config.dtype) == "torch.bfloat16"
    assert not caplog.records

    async def started():
        args = AsyncEngineArgs(model_a, speculative_config={"method": "ngram"}, **SMALL)
        async with AsyncLLMEngine.from_engine_args(args) as engine:
            async for output in engine.generate(PROMPT, SamplingParams(logprob_token_ids=[1])):
                assert all(1 in row for row in output.outputs[0].logprobs)

    asyncio.run(started())
    assert "speculative decoding have no effect" in caplog.text


def test_one_exception_names_every_problem():
    refused = {"tokenizer": "other", "kv_cache_dtype": "fp8", "enable_lora": True}
    for unknown, kind in ({}, InvalidError), ({"typo": 1, "typo2": 1}, TypeError):
        with pytest.raises(kind) as caught:
            LLM("absent/model", **refused, **unknown)
        for line, keyword in zip(str(caught.value).splitlines(), unknown | refused, strict=True):
            assert keyword in line


@pytest.mark.parametrize(
    ("keyword", "value", "field", "expected"),
    [
        ("max_model_len", "32K", "max_model_len", 32768),
        ("context_length", "25.6k", "max_model_len", 25600),
        ("max_model_len", -1, "max_model_len", 0),
        ("chunked_prefill_size", 131072, "max_batch_tokens", 65536),
        ("disable_radix_cache", True, "no_prefix_cache", True),
        ("disable_radix_cache", False, "no_prefix_cache", False),
    ],
)
def test_another_spelling_sets_the_same_field(keyword, value, field, expected):
    assert getattr(EngineOptions({keyword: value}).options, field) == expected


def test_the_cache_may_be_sized_in_bytes(model_a):
    with LLM(model_a, threads=1, kv_cache_memory_bytes="2M") as llm:
        assert 0.9 * 2**21 < llm.status().kv_bytes <= 2**21


def test_overrides_compute_what_an_edited_config_does(model_a, altered):
    def with_rope(theta, **more):
        return altered(model_a, rope_parameters={"rope_theta": theta} | more)

    base, scaled = with_rope(300.0), with_rope(300.0, **YARN)
    plain, expected = scores(base), scores(scaled)
    assert expected != plain
    assert scores(base, rope_scaling=YARN) == expected
    assert scores(base, hf_overrides={"text_config": {"rope_parameters": YARN}}) == expected
    assert scores(base, rope_scaling=YARN, tensor_parallel_size=2) == expected
    assert scores(with_rope(7.0), rope_theta=300, rope_scaling=YARN) == expected
    assert scores(scaled, hf_overrides={"rope_scaling": None}) == plain


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"hf_overrides": {"architectures": ["XForSequenceClassification"]}}, "only generates"),
        ({"hf_overrides": {"note": "x" * 4096}}, "at most 4096"),
        ({"override_generation_config": {"num_beams": 2}}, "the key num_beams"),
        ({"override_generation_config": {"top_p": 0}}, "top_p"),
    ],
)
def test_an_override_that_can_not_be_honoured_is_refused(model_a, keywords, cause):
    with pytest.raises(InvalidError, match=cause):
        LLM(model_a, **keywords)


def test_generation_config_chooses_the_default_sampling(model_a, altered, caplog):
    folder = altered(model_a)
    write_json(folder / "generation_config.json", {"do_sample": True, "top_k": 2})

    def defaults(model, **keywords):
        with LLM(model, **SMALL | keywords) as llm:
            return llm.get_default_sampling_params()

    assert defaults(folder, generation_config="vllm") == SamplingParams() and not caplog.records
    assert defaults(model_a, generation_config=folder) == defaults(folder)
    assert defaults(folder) == SamplingParams(top_k=2) and "'top_k': 2" in caplog.text
    changes = {"temperature": 0, "top_k": -1, "max_new_tokens": 5}
    changed = defaults(folder, override_generation_config=changes)
    assert changed == SamplingParams(temperature=0, max_tokens=5)


def test_a_prompt_is_truncated_from_the_left(llm):
    expected = one(llm, PROMPT[-3:]).outputs[0].token_ids
    cut = one(llm, truncate_prompt_tokens=3)
    assert (cut.prompt_token_ids, cut.outputs[0].token_ids) == (PROMPT[-3:], expected)
    (cut,) = llm.generate(PROMPT, tokenization_kwargs={"truncate_prompt_tokens": 2}, use_tqdm=False)
    assert cut.prompt_token_ids == PROMPT[-2:]
    cut = one(llm, [1] * (llm.max_model_len + 1), truncate_prompt_tokens=-1)
    assert len(cut.prompt_token_ids) == llm.max_model_len - 4


@pytest.mark.parametrize("mode", ["raw", "temperature", "processed"])
def test_logprob_token_ids_equal_those_of_the_whole_vocabulary(llm, model_a, mode):
    params = {"temperature": 0.7, "top_k": 5, "repetition_penalty": 1.3}
    params["logprobs_mode"] = f"{mode}_logprobs"
    (whole,) = one(llm, logprobs=read_json(model_a / "config.json")["vocab_size"], **params).outputs
    wanted = [0, 17, *whole.logprobs[1]][:4]
    (some,) = one(llm, logprob_token_ids=wanted, **params).outputs
    for drawn, ours, row in zip(whole.token_ids, some.logprobs, whole.logprobs, strict=True):
        assert list(ours) == list(dict.fromkeys([drawn, *wanted]))
        assert ours.pop(drawn) == row[drawn]
        for token, entry in ours.items():
            assert entry.rank is None
            assert max(entry.logprob, -9999) == (row[token].logprob if token in row else -9999)


def test_metrics_follow_the_clock(model_a):
    with LLM(model_a, **SMALL) as llm:
        wall, before = time.time(), time.monotonic()
        times = one(llm, n=2).metrics
    assert before < times.queued_ts < times.scheduled_ts < times.first_token_ts
    assert times.first_token_ts < times.last_token_ts < time.monotonic()
    assert times.first_token_latency == times.first_token_ts - times.queued_ts
    assert wall <= times.arrival_time <= time.time() and times.num_generation_tokens == 8
