"""LLM and RemoteLLM generate what the library does, in vLLM's shapes."""

import ast
import contextlib
import io
import math
import os
import pickle
import subprocess
import sys

import berth
import numpy as np
import pytest
import tokenizers
from berth import LLM, RemoteLLM, SamplingParams, _completions
from support.checkpoints import read_tensors, write_json, write_shards
from support.completions import HI
from support.engine import Dtype, Logprobs
from support.mock_hub import MockHub
from support.models import EXPERTS, LAYERS, MARK, STOP, encode, libraries
from support.native import ROOT
from support.package import KINDS, bits, detailed, equals_fresh, library_bits, opened
from support.traffic import PROMPTS, SMALL, small_engine, submit

PROMPT = PROMPTS[2]


@pytest.fixture(scope="module", params=KINDS)
def llm(request, chat_model):
    with opened(request.param, chat_model) as llm:
        yield llm


@pytest.fixture(scope="module")
def engine(chat_model):
    with small_engine(chat_model) as engine:
        yield engine


def one(llm, params, prompt=PROMPT):
    (output,) = llm.generate(prompt, params, use_tqdm=False)
    return output


RULES = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "logit_bias": {7: 2.5}}
RULES |= {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": -0.7}


@pytest.mark.parametrize("mode", Logprobs)
def test_every_rule_and_every_result_is_the_librarys(llm, engine, mode):
    rules = RULES | {"n": 3, "max_tokens": 30, "seed": 2**64 - 5}
    request = submit(engine, PROMPT, logprobs_mode=mode, sampling_mask=True, **rules)
    name = f"{mode.name.lower()}_logprobs"
    output = one(llm, detailed(logprobs_mode=name, return_sampling_mask=True, **rules))
    assert (output.finished, output.weight_version, len(output.outputs)) == (True, "default", 3)
    for index, (sample, expected) in enumerate(zip(output.outputs, request.results(), strict=True)):
        assert bits(sample) == library_bits(expected)
        assert (sample.index, sample.text, sample.finish_reason) == (index, expected.text, "length")
        assert sample.sampling_mask == request.masks(index)
        assert sample.cumulative_logprob == pytest.approx(expected.logprobs.sum(), rel=1e-5)
        values, ranks = expected.logprobs.tolist(), request.output_ranks(index)
        rows = zip(expected.tokens, values, ranks, expected.top.tolist(), strict=True)
        for position, (token, value, own_rank, top) in zip(sample.logprobs, rows, strict=True):
            wanted = {token: (value, own_rank)}
            wanted |= {t: (v, rank) for rank, (t, v) in enumerate(top, 1) if t >= 0}
            found = [(t, (entry.logprob, entry.rank)) for t, entry in position.items()]
            assert found == list(wanted.items())


def test_a_prompt_is_scored_with_its_own_token_first(llm, engine):
    request = submit(engine, PROMPT, 0, prompt_logprobs=True, top_logprobs=2)
    values, top = request.scores()
    output = one(llm, SamplingParams(max_tokens=0, prompt_logprobs=2, logprobs=5))
    assert output.prompt_logprobs[0] is None and len(output.prompt_logprobs) == len(PROMPT)
    for at, position in list(enumerate(output.prompt_logprobs))[1:]:
        token, entry = next(iter(position.items()))
        assert (token, entry.logprob, entry.rank) == (PROMPT[at], values[at], request.ranks()[at])
        assert set(position) == {token, *top[at]["token"]}


def test_what_was_not_asked_for_is_none(llm):
    output = one(llm, SamplingParams(detokenize=False))
    sample = output.outputs[0]
    extras = sample.logprobs, sample.token_logprobs, sample.routed_experts, sample.sampling_mask
    assert (output.prompt_logprobs, *extras, sample.text) == (*[None] * 5, "")


def test_prompts_come_in_every_form_and_keep_their_order(llm, fresh_a):
    torch, _ = libraries()
    ids = encode("Hello")
    forms = ["Hello", {"prompt": "Hello"}, {"prompt_token_ids": ids, "cache_salt": "s"}, ids]
    forms += [np.array(ids), torch.tensor(ids), {"prompt_token_ids": torch.tensor(ids)}]
    outputs = llm.generate(forms, detailed(), use_tqdm=False)
    outputs += [one(llm, detailed(), form) for form in forms]
    assert all(output.prompt_token_ids == ids for output in outputs)
    assert all(bits(output.outputs[0]) == bits(outputs[0].outputs[0]) for output in outputs)
    assert [output.prompt for output in outputs[:3]] == ["Hello", "Hello", None]
    lengths = [40, 1, 9]
    outputs = llm.generate([ids] * 3, [detailed(max_tokens=n) for n in lengths], use_tqdm=False)
    assert [len(output.outputs[0].token_ids) for output in outputs] == lengths
    assert llm.generate([], use_tqdm=False) == [] and equals_fresh(llm, fresh_a)


def test_stops_limits_and_salts(llm):
    letter = encode("a")
    only = {"allowed_token_ids": [*letter, STOP], "max_tokens": 9}
    sample = one(llm, SamplingParams(logit_bias={STOP: -math.inf}, stop="aaa", **only)).outputs[0]
    assert (sample.text, sample.finish_reason, sample.stop_reason) == ("", "stop", "aaa")
    kept = {"include_stop_str_in_output": True, "skip_special_tokens": False, "min_tokens": 2}
    params = SamplingParams(logit_bias={STOP: 50}, stop_token_ids=[STOP], **only, **kept)
    sample = one(llm, params).outputs[0]
    assert (sample.text, sample.stop_reason) == ("aa<|stop|>", STOP)
    sample = one(llm, detailed(max_tokens=50, routed_experts_prompt_start=1000), [5] * 1020)
    assert sample.outputs[0].routed_experts.shape[:2] == (23, LAYERS)
    prompts = [{"prompt_token_ids": PROMPTS[3], "cache_salt": salt} for salt in "xxy"]
    assert [one(llm, None, prompt).num_cached_tokens for prompt in prompts] == [0, 32, 0]


def test_a_chat_is_rendered_as_transformers_renders_it(llm, chat_model):
    tokenizer = libraries()[1].AutoTokenizer.from_pretrained(chat_model)
    tools = [{"type": "function", "function": {"name": "look", "parameters": {}}}]
    chats = [HI, [*HI, {"role": "assistant", "content": "Yes?"}, *HI]]
    outputs = llm.chat(chats, tools=tools, use_tqdm=False) + llm.chat(HI, use_tqdm=False)
    cases = zip([*chats, HI], [tools, tools, None], outputs, strict=True)
    for chat, given, output in cases:
        text = tokenizer.apply_chat_template(
            chat, given, add_generation_prompt=True, tokenize=False
        )
        assert (output.prompt, output.prompt_token_ids) == (text, encode(text))


def test_a_ported_script_may_pass_what_asks_for_nothing(llm):
    spare = {"best_of": 2, "structured_outputs": None, "bad_words": [], "ignore_eos": np.True_}
    params = detailed(n=2, spaces_between_special_tokens=False, **spare)
    outputs = llm.chat([HI, HI], params, False, lora_request=None)
    assert params == detailed(n=2) and int(outputs[1].request_id) == int(outputs[0].request_id) + 1
    with pytest.raises(berth.InvalidError, match="lora_request"):
        llm.chat(HI, lora_request=object())
    with pytest.raises(berth.InvalidError, match="builtins.dict"):
        llm.generate(PROMPT, {})


def test_the_progress_bar_counts_prompts(llm, capsys):
    llm.generate(PROMPTS)
    assert "4/4" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("prompt", "params", "words"),
    [
        ([1, 307], {}, "307"),
        ([1, 2**32 + 1], {}, "4294967297"),
        ({"prompt_token_ids": [1.5]}, {}, "float64"),
        ({"prompt_token_ids": []}, {}, "empty"),
        ({"prompt": "a", "multi_modal_data": {}}, {}, "multi_modal_data"),
        ({}, {}, "needs prompt_token_ids"),
        ([1] * 1024, {}, "max_model_len"),
        ([1], {"n": 0}, "n is 0"),
        ([1], {"n": 1025}, "1025"),
        ([1], {"max_tokens": -1}, "max_tokens is -1"),
        ([1], {"top_p": 0}, "top_p is 0"),
        ([1], {"temperature": math.nan}, "temperature is nan"),
        ([1], {"stop": "a\0b"}, "NUL"),
        ([1], {"allowed_token_ids": [-1]}, "-1"),
        ([1], {"logprobs_mode": "raw_logits"}, "raw_logprobs"),
        ([1], {"output_kind": "delta"}, "output_kind"),
        ([1], {"skip_special_tokens": None}, "skip_special_tokens is None"),
        ([1], {"bad_words": [""]}, "bad_words"),
        ([1], {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens is 0"),
        ([1], {"best_of": 2}, "best_of is 2"),
        (b"abc", {}, "must be a list of 32-bit integers"),
    ],
)
def test_bad_input_is_a_value_error_that_names_it(llm, prompt, params, words):
    with pytest.raises(ValueError, match=words) as caught:
        one(llm, SamplingParams(**params), prompt)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (berth.InvalidError, str(caught.value))


@pytest.mark.parametrize("kind", KINDS)
def test_without_params_the_models_suggestions_apply(kind, model_a, altered):
    folder = altered(model_a)
    write_json(folder / "generation_config.json", {"do_sample": True, "top_k": 1})
    with opened(kind, folder) as llm:
        greedy = one(llm, SamplingParams(temperature=0)).outputs[0].token_ids
        assert one(llm, None).outputs[0].token_ids == greedy
        assert kind == "remote" or llm.get_default_sampling_params() == SamplingParams(top_k=1)
        assert one(llm, SamplingParams(seed=1)).outputs[0].token_ids != greedy


def test_more_prompts_than_the_queue_holds(model_a, fresh_a, shared_server):
    assert equals_fresh(LLM(model_a, max_queued_requests=1, **SMALL), fresh_a)
    assert equals_fresh(RemoteLLM(shared_server.url, max_connections=3), fresh_a)


def test_an_engines_seed_repeats_a_script_but_not_a_prompt(model_a):
    def script():
        llm = LLM(model_a, seed=3, enable_return_routed_experts=True, **SMALL)
        return [bits(one(llm, SamplingParams(logprobs=0)).outputs[0]) for _ in range(2)]

    first = script()
    assert first == script() and first[0] != first[1]


def test_tokens_are_spelled(model_a):
    params = SamplingParams(allowed_token_ids=encode("a"), max_tokens=1, logprobs=0)
    llm = LLM(model_a, **SMALL)
    ((token, entry),) = one(llm, params).outputs[0].logprobs[0].items()
    assert entry.decoded_token == llm.get_tokenizer().decode(token) == "a"
    assert llm.get_tokenizer() is llm.get_tokenizer()


@pytest.mark.parametrize("kind", KINDS)
def test_there_is_one_bos_whoever_writes_it(kind, model_a, altered):
    path = altered(model_a) / "tokenizer.json"
    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    adds = tokenizers.processors.TemplateProcessing("<|mark|> $A", None, [("<|mark|>", MARK)])
    tokenizer.post_processor = adds
    tokenizer.save(str(path))
    with opened(kind, path.parent) as llm:
        outputs = llm.generate(["Hi", "<|mark|>Hi"], use_tqdm=False)
        outputs += llm.chat(HI, chat_template="<|mark|>{{ messages[0].content }}", use_tqdm=False)
    assert [output.prompt_token_ids for output in outputs] == [[MARK, *encode("Hi")]] * 3


@pytest.mark.parametrize("dtype", ["u1", "<u2"])
@pytest.mark.parametrize("shape", [(1, 3, 2), (0, 3, 2), (1200, 48, 8)])
def test_routed_experts_are_read_as_numpy_wrote_them_without_ast(dtype, shape, monkeypatch):
    routes = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=shape, dtype=dtype)
    np.save(file := io.BytesIO(), routes)
    with monkeypatch.context() as patch:
        patch.delattr(ast, "parse")  # which in some Pythons is not safe among threads
        found = _completions._read_routes(file.getvalue())
    np.testing.assert_array_equal(found, routes.astype(np.int32), strict=True)


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ({"gpu_memory_utilization": 0.5}, 'pass device="cuda"'),
        ({"gpu_memory_utilization": 0.5, "device": "cpu"}, None),
        ({"max_total_tokens": 64}, "to 64 to fit max_total_tokens"),
        ({"max_total_tokens": 64, "max_model_len": 64}, None),
    ],
)
def test_a_default_that_may_surprise_is_warned_of(model_a, caplog, flags, warning):
    LLM(model_a, threads=1, **flags).close()
    assert [warning in message for message in caplog.messages] == [True] * bool(warning)


def test_flags_reach_the_engine(model_a, tmp_path):
    placement = [[*range(EXPERTS)][::-1] + [2, 2]] * LAYERS
    write_json(tmp_path / "map.json", {"physical_to_logical_map": placement})
    llm = LLM(
        model_a,
        dtype=libraries()[0].float32,
        kv_cache_dtype="bfloat16",
        kernels="reference",
        max_model_len=100,
        max_num_batched_tokens=40,
        enable_prefix_caching=False,
        enable_eplb=True,
        eplb_config={"window_size": 32, "step_interval": 77, "use_async": True},
        init_expert_location=tmp_path / "map.json",
        tensor_parallel_size=1,
        enable_sleep_mode=True,
        swap_space=4,
        cpu_offload_gb=0,
        enable_lora=False,
        tokenizer=str(model_a),
        **SMALL,
    )
    info = llm._info
    assert (info.dtype, info.kv_dtype, info.kernels) == (
        Dtype.FLOAT32,
        Dtype.BFLOAT16,
        b"reference",
    )
    assert (llm.max_model_len, info.max_batch_tokens, info.max_num_seqs) == (100, 40, 16)
    assert (info.window_steps, info.rebalance_steps) == (32, 77)
    assert llm.placement().tolist() == placement
    assert [one(llm, None, PROMPTS[3]).num_cached_tokens for _ in range(2)] == [0, 0]


@pytest.mark.parametrize(
    ("flags", "kind", "words"),
    [
        ({"max_modle_len": 5}, TypeError, "max_modle_len"),
        ({"dtype": "float64"}, ValueError, "bfloat16"),
        ({"threads": -1}, ValueError, "threads is -1"),
        ({"pipeline_parallel_size": 2}, ValueError, "not layers"),
        ({"eplb_config": {"window": 1}}, ValueError, "the key window"),
        ({"init_expert_location": [[0, 1]]}, ValueError, "it has 1 rows"),
        ({"kernels": "abacus"}, ValueError, "abacus"),
        ({"hf_overrides": len}, ValueError, "hf_overrides is not a JSON object"),
        ({"generation_config": "vlm"}, ValueError, "vlm/generation_config.json"),
        ({"tokenizer": "other"}, ValueError, "tokenizer is 'other'"),
    ],
)
def test_bad_flags_are_named(model_a, flags, kind, words):
    with pytest.raises(kind, match=words):
        LLM(model_a, **flags)


def test_a_path_that_is_no_folder_is_not_taken_for_a_hub_id(tmp_path):
    with pytest.raises(berth.InvalidError, match="is not a folder"):
        LLM(str(tmp_path / "absent"))


@pytest.mark.parametrize("index", ["model", "quant_model_weights"])  # the second is Ascend's
def test_a_private_hub_id_brings_what_is_read_and_no_torch(
    model_a, altered, tmp_path, fresh_a, index
):
    folder = altered(model_a)
    write_shards(folder, read_tensors(folder))
    (folder / "model.safetensors.index.json").rename(folder / f"{index}.safetensors.index.json")
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    script = f"""
import sys, berth
llm = berth.LLM("owner/tiny", hf_token="hf_right", download_dir="{tmp_path}/cache", **{SMALL})
params = berth.SamplingParams(seed=1, max_tokens=8, ignore_eos=True)
print(llm.generate({PROMPT}, params)[0].outputs[0].token_ids, "torch" in sys.modules)
"""
    with contextlib.closing(MockHub("owner/tiny")) as hub:
        hub.access = "private"
        hub.publish(files | {"consolidated.safetensors": b"unread", "pytorch_model.bin": b"unread"})
        changes = {"HF_ENDPOINT": hub.endpoint, "HF_HOME": str(tmp_path / "hub")}
        changes |= {"PYTHONPATH": str(ROOT / "python"), "HF_HUB_DISABLE_TELEMETRY": "1"}
        kept = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        done = subprocess.run(
            [sys.executable, "-c", script], env=kept | changes, capture_output=True, text=True
        )
    assert done.stdout == f"{fresh_a[2].tokens} False\n", done.stderr
    assert {path.name for path in tmp_path.glob("cache/*/snapshots/*/*")} == set(files)
