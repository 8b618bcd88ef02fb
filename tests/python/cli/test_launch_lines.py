"""vLLM's and SGLang's launch lines start, are honoured, or are refused with every reason."""

import json
import shlex

import pytest
from berth._library import listed_by
from support.checkpoints import write_json
from support.command import MOE, berth
from support.completions import COMPLETIONS, SGLANG, body_for, tokens_of, with_logprobs
from support.hub_user import MODEL
from support.native import COMMAND, abi

VLLM_LINE = """--trust-remote-code --enforce-eager --enable-prefix-caching --enable-chunked-prefill
    --enable-expert-parallel --enable-auto-tool-choice --tool-call-parser hermes -O3
    --reasoning-parser qwen3 --no-async-scheduling --limit-mm-per-prompt.video 0 -cc.mode=3
    --cudagraph-capture-sizes 1 2 4 --load-format safetensors --max-logprobs -1 --no-enable-lora
    --structured-outputs-config.backend xgrammar --speculative-config.method mtp --spec-tokens 2
    --pipeline-parallel-size 1 --disable-uvicorn-access-log --max-num-batched-tokens 0.1k"""
SGLANG_LINE = """--enable-metrics --enable-deterministic-inference --context-length 100 --nnodes 1
    --max-running-requests 3 --chunked-prefill-size 7 --disable-radix-cache
    --grammar-backend auto"""


def unseeded(server):
    return [tokens_of(server.post(COMPLETIONS, body_for(COMPLETIONS, sampling={"seed": None})))]


def test_accepted_flags_change_no_answer(serve, shared_server, model_a):
    body = with_logprobs(COMPLETIONS)
    expected = shared_server.post(COMPLETIONS, body)["choices"]
    vllm, sglang = (serve(model_a, *line.split()) for line in (VLLM_LINE, SGLANG_LINE))
    for server in vllm, sglang:
        assert server.post(COMPLETIONS, body)["choices"] == expected
    assert vllm.log().count("speculative decoding have no effect") == 1
    assert "no effect" not in sglang.log()
    info = sglang.get("/server_info")
    assert (info["context_length"], info["max_running_requests"]) == (100, 3)
    long = body_for(SGLANG, [1] * 50)
    assert [sglang.post("/generate", long)["meta_info"]["cached_tokens"] for _ in "12"] == [0, 0]


def test_one_start_reports_every_problem():
    problems = {
        "--kv-cache-dtype fp8": "no quantized KV cache",
        "--enable-lora": "--enable-lora is set, but Berth loads no adapters",
        "--lora-modules a=b c=d": "merge one into the weights",
        "--max-modle-len 5 6": "unknown flag --max-modle-len",
        "--grammar-backend outlines": "xgrammar",
        "--structured-outputs-config.disable_any_whitespace true": "the key disable_any_whitespace",
        "--mamba-ssm-dtype bfloat16": "states are float32",
        "--no-threads": "unknown flag --no-threads",
        "--context-length 1x": '--context-length is "1x"',
        "--hf-overrides []": "not a JSON object",
        "--tokenizer-path other": "Berth reads the model's own",
    }
    words = shlex.split(" ".join(problems))
    lines = berth("serve", "--model-path", "m", *words, expect=2).stderr.splitlines()
    for line, cause in zip(lines, problems.values(), strict=True):
        assert cause in line


def test_no_option_is_listed_twice():
    names = [option.name for option in listed_by("option", abi.Option)]
    assert len(names) == len(set(names))


def test_the_model_may_be_a_flag_or_follow_a_name(moe):
    assert json.loads(berth("inspect", "--json", "--model", moe).stdout)["supported"]
    assert "unexpected argument" in berth("inspect", moe, "--model", moe, expect=2).stderr
    for words in ["a", "./absent"], ["a", "b", "--model=./absent"]:
        result = berth("serve", "--port=0", "--served-model-name", *words, expect=1)
        assert "./absent" in result.stderr


def test_a_method_of_quantization_must_be_the_checkpoint_s(moe, quantized):
    berth("inspect", quantized("fp8 block").folder, "--quantization", "fp8")
    assert "holds floats" in berth("inspect", moe, "-q", "fp8", expect=1).stderr


def test_several_names_a_seed_and_tokens_as_ids(serve, model_a):
    flags = "--served-model-name", "one", "two", "--return-tokens-as-token-ids"
    servers = [serve(model_a, *flags, "--seed", seed) for seed in (0, 0, 1)]
    first, again, other = (unseeded(server) + unseeded(server) for server in servers)
    assert first == again != other and first[0] != first[1]
    server = servers[0]
    assert [card["id"] for card in server.get("/v1/models")["data"]] == ["one", "two"]
    assert server.get("/v1/models/two")["id"] == "two"
    reply = server.post(COMPLETIONS, with_logprobs(COMPLETIONS, model="two"))
    assert reply["model"] == "one"
    assert reply["choices"][0]["logprobs"]["tokens"] == [f"token_id:{t}" for t in tokens_of(reply)]
    assert server.request("POST", COMPLETIONS, body_for(COMPLETIONS, model="three")).status == 404


@pytest.mark.parametrize(
    ("flags", "defaults", "line"),
    [
        ("", {"top_k": 2}, "default sampling is top_k 2, from generation_config.json"),
        ("--generation-config vllm", {}, None),
        ("--sampling-defaults openai", {}, None),
        (
            "--override-generation-config.temperature 0 --override-generation-config "
            '{"presence_penalty":-2,"max_new_tokens":9}',
            {"temperature": 0, "presence_penalty": -2, "max_tokens": 9},
            "temperature 0, top_k 2, presence_penalty -2, max_new_tokens 9",
        ),
    ],
)
def test_default_sampling_is_announced_and_can_be_changed(
    serve, shared_server, model_a, altered, flags, defaults, line
):
    folder = altered(model_a)
    write_json(folder / "generation_config.json", {"do_sample": True, "top_k": 2})
    server = serve(folder, *flags.split())
    assert line in server.log() if line else "sampling" not in server.log()
    expected = shared_server.post(COMPLETIONS, body_for(COMPLETIONS, length=30, sampling=defaults))
    assert tokens_of(server.post(COMPLETIONS, body_for(COMPLETIONS, length=30))) == tokens_of(
        expected
    )


def test_the_hub_s_folder_and_token_may_be_flags(user, hub):
    hub.access = "private"
    hub.publish({"config.json": json.dumps(MOE).encode()})
    flags = "--download-dir", "elsewhere", "--hf-token", "hf_right"
    user.finish(user.spawn([COMMAND, "inspect", MODEL, *flags]))
    assert list(user.home.glob("elsewhere/*/snapshots/*/config.json")) and not user.cache.exists()
