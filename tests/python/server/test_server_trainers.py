"""A training step as each trainer's client makes it, call for call, and the README's own."""

import base64
import json
import math
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.checkpoints import HEAD
from support.models import CHOSEN, END, LAYERS
from support.native import ROOT
from support.rollouts import (
    LONGEST,
    ROOMY,
    bits,
    bits_of,
    endless,
    expected,
    finish_of,
    refusal,
    safetensors,
)
from support.server import PATIENCE, RANKS, eventually
from support.traffic import PROMPTS, small_engine


def prime_rollout(server, prompt, salt, tokens=8):
    sampling = {
        "temperature": 1.0,
        "max_tokens": tokens,
        "ignore_eos": True,
        "seed": 1,
        "logprobs": 1,
        "stop_token_ids": [END],
        "skip_special_tokens": False,
    }
    body = {"model": "policy", "token_ids": prompt, "sampling_params": sampling, "cache_salt": salt}
    return server.send("POST", "/inference/v1/generate", body)


def prime_bits(call):
    (choice,) = call.result()["choices"]
    content = choice["logprobs"]["content"]
    assert [entry["token"] for entry in content] == [f"token_id:{n}" for n in choice["token_ids"]]
    assert all(math.isfinite(entry["logprob"]) and entry["logprob"] > -9999 for entry in content)
    return bits(choice["token_ids"], [entry["logprob"] for entry in content])


def prime_update(server, folder):
    assert server.post("/pause?mode=keep&clear_cache=false") == {"status": "paused"}
    response = server.request("POST", "/update_weights", {"weight_dir": str(folder)})
    assert server.post("/resume") == {"status": "resumed"}
    return response


def test_a_step_of_prime_rl(serve, model_a, model_b, fresh_a, fresh_b, tmp_path):
    server = serve(model_a, "--served-model-name=policy", "--logprobs-mode=processed_logprobs")
    assert server.get("/health") == ""
    assert [model["id"] for model in server.get("/v1/models")["data"]] == ["policy"]
    assert [prime_bits(prime_rollout(server, p, "0")) for p in PROMPTS] == expected(fresh_a)

    sampling = {"max_tokens": 1, "temperature": 1.0, "top_p": 1.0, "prompt_logprobs": 1}
    tokens = PROMPTS[1] + fresh_a[1].tokens
    body = {"model": "policy", "token_ids": tokens, "sampling_params": sampling}
    first, *entries = server.post("/inference/v1/generate", body)["prompt_logprobs"]
    scores = [next(iter(entry.items())) for entry in entries][-8:]
    assert first is None
    scored = bits([int(key) for key, _ in scores], [value["logprob"] for _, value in scores])
    assert scored == expected(fresh_a)[1]

    step = shutil.copytree(model_b, tmp_path / "step_1")
    (step / "STABLE").touch()
    names = []
    for _attempt in range(2):
        assert prime_update(server, step).json() == {"status": "ok"}
        names.append(server.status()["weight_version"])
    assert "default" != names[0] == names[1]
    assert [prime_bits(prime_rollout(server, p, "1")) for p in PROMPTS] == expected(fresh_b)

    # It resumes after a failed update too, and must not be told to retry with a 5xx.
    assert "step_2" in refusal(prime_update(server, tmp_path / "step_2"), 400)
    assert [prime_bits(prime_rollout(server, p, "2")) for p in PROMPTS] == expected(fresh_b)
    families = {family.name for family in text_string_to_metric_families(server.get("/metrics"))}
    assert {"vllm:cache_config_info", "vllm:kv_cache_usage_perc"} <= families


def test_prime_rl_carries_a_rollout_across_its_update(serve, long_model, model_b):
    server = serve(long_model, *ROOMY)
    call = endless(server)
    assert prime_update(server, model_b).status == 200
    used = server.status()["kv_tokens_used"]
    eventually(lambda: server.status()["kv_tokens_used"] > used)
    server.post("/abort_requests", {})
    reply, version = call.result(), server.status()["weight_version"]
    assert finish_of(reply) == "abort" and version != "default"
    names = {"first_weight_version": "default", "weight_version": version}
    assert reply["meta_info"].items() >= (names | {"weight_versions": ["default", version]}).items()


@pytest.mark.slow
def test_a_choice_names_the_weights_that_scored_its_prompt(serve, altered, long_model, tensors_a):
    """There is room for one sample at a time, so the second begins only after the update. The stop
    token's logit is 0, which never wins until the update makes all the others 0 too."""
    stop, head = 5, tensors_a[HEAD].copy()
    head[stop] = 0
    server = serve(altered(long_model, tensors_a | {HEAD: head}), *ROOMY, "--max-num-seqs", 1)
    body = {"prompt": PROMPTS[1], "n": 2, "prompt_logprobs": 0, "ignore_eos": True, "top_k": 1}
    body |= {"logit_bias": {stop: 1e-3}, "stop_token_ids": [stop]}
    call = server.send("POST", "/v1/completions", body | {"max_tokens": LONGEST - 100})
    eventually(lambda: server.status()["kv_tokens_used"] > 16)
    server.post("/pause?mode=keep&clear_cache=false")
    assert (server.status()["running"], server.status()["waiting"]) == (1, 1)
    server.post("/berth/weights?partial=true&weight_version=b", safetensors({HEAD: 0 * head}))
    server.post("/resume")
    reply = call.result()
    for named in reply, *reply["choices"]:
        assert (named["first_weight_version"], named["weight_version"]) == ("default", "b")
        assert named["weight_versions"] == ["default", "b"]
    plain = server.post("/v1/completions", body | {"max_tokens": 1})
    assert plain.keys() & {"first_weight_version", "weight_versions"} == set()


def slime_rollout(server, prompt, **changes):
    sampling = {
        "temperature": 1.0,
        "top_p": 1.0,
        "top_k": -1,
        "max_new_tokens": 8,
        "stop": None,
        "stop_token_ids": None,
        "skip_special_tokens": False,
        "no_stop_trim": True,
        "spaces_between_special_tokens": False,
        "sampling_seed": 1,
        "ignore_eos": True,
    }
    body = {"input_ids": prompt, "return_logprob": True, "return_routed_experts": True}
    return server.post("/generate", body | {"sampling_params": sampling | changes})


def check_slime_rollouts(server, outputs, version):
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        reply = slime_rollout(server, prompt)
        assert bits_of(reply) == bits(output.tokens, output.logprobs)
        assert reply["meta_info"]["weight_version"] == version
        routed = np.frombuffer(base64.b64decode(reply["meta_info"]["routed_experts"]), np.int32)
        assert (routed.reshape(len(prompt) + 7, LAYERS, CHOSEN) == output.routed).all()


@pytest.mark.parametrize("colocated", [False, True])
def test_a_step_of_slime(serve, long_model, model_b, fresh_a, fresh_b, tmp_path, colocated):
    flags = ["--enable-return-routed-experts"] + ["--enable-memory-saver"] * colocated
    server = serve(long_model, *ROOMY, *flags)
    settings = {"tp_size": RANKS, "pp_size": 1, "ep_size": RANKS, "disaggregation_mode": "null"}
    settings |= {"enable_memory_saver": colocated, "enable_return_routed_experts": True}
    assert server.get("/server_info").items() >= (settings | {"dtype": "bfloat16"}).items()
    server.get("/health_generate")

    check_slime_rollouts(server, fresh_a, "default")
    nucleus = {"top_p": 0.9, "custom_params": {"return_top_p_token_ids": True}}
    offsets = slime_rollout(server, PROMPTS[1], **nucleus)["meta_info"]["top_p_token_offsets"]
    assert len(base64.b64decode(offsets)) == 4 * (8 + 1)

    surplus = endless(server)
    assert server.get("/v1/loads?include=core")["loads"][0]["num_running_reqs"] == 1
    server.post("/abort_request", {"abort_all": True})
    (load,) = server.get("/v1/loads?include=core")["loads"]
    assert (load["num_running_reqs"], load["num_waiting_reqs"]) == (0, 0)
    assert finish_of(surplus.result()) == "abort"

    if colocated:
        assert server.get("/flush_cache").startswith("Cache flushed.")
        assert server.post("/release_memory_occupation", {}) is None
        assert set(server.status()["memory"].values()) == {0}
        assert server.post("/resume_memory_occupation", {"tags": ["weights"]}) is None
    assert server.post("/pause_generation", {})["status"] == "ok"
    assert server.get("/flush_cache").startswith("Cache flushed.")
    folder = shutil.copytree(model_b, tmp_path / "weight_v000001")
    update = {"model_path": str(folder), "weight_version": "1"}
    assert server.post("/update_weights_from_disk", update)["success"] is True
    shutil.rmtree(folder)
    assert server.post("/continue_generation", {})["status"] == "ok"
    if colocated:
        tags = {"tags": ["kv_cache", "cuda_graph"]}
        assert server.post("/resume_memory_occupation", tags) is None

    assert server.get("/get_weight_version") == {"weight_version": "1"}
    assert server.get("/model_info")["model_path"] == str(folder)
    check_slime_rollouts(server, fresh_b, "1")


def test_slime_s_check_of_its_first_update(serve, model_a, model_b):
    server = serve(model_a)

    def check(action):
        return server.request("POST", "/weights_checker", {"action": action})

    assert "no snapshot" in refusal(check("compare"), 400)
    (rank,) = check("checksum").json()["ranks"]
    with small_engine(model_a) as engine:
        assert rank["checksums"] == {name: f"{engine.digest(name):016x}" for name in engine.names()}
        assert rank["per_gpu_checksum"] == f"{engine.digest():016x}"

    assert check("snapshot").json()["success"] is True
    assert check("reset_tensors").json()["success"] is True
    assert server.status()["missing_tensors"] == len(rank["checksums"])
    assert "missing" in refusal(check("compare"), 400)
    server.post("/update_weights_from_disk", {"model_path": str(model_b)})
    assert check("compare").json()["success"] is False
    assert next(iter(rank["checksums"])) in refusal(check("compare"), 400)
    server.post("/update_weights_from_disk", {"model_path": str(model_a)})
    assert check("compare").json()["success"] is True


def test_a_reset_of_some_tensors_does_not_drop_them_all(serve, model_a):
    server, reset = serve(model_a), {"action": "reset_tensors"}
    norm = ["model.norm.weight"]
    for key, value in {"selector": "draft", "names": norm, "skip_tensor_list": norm}.items():
        assert key in refusal(server.request("POST", "/weights_checker", reset | {key: value}), 400)
    assert server.status()["missing_tensors"] == 0
    everything = {"selector": "all", "names": None, "skip_tensor_list": []}
    server.post("/weights_checker", reset | everything)
    assert server.status()["missing_tensors"] > 0


def readme_lines():
    section = re.search(
        r"^## Serve\n(.*?)(?=^## |\Z)", (ROOT / "README.md").read_text(), re.M | re.S
    )
    assert section, "README.md has no heading Serve"
    return re.search(r"```sh\n(.*?)```", section[1], re.S)[1]


def test_the_readme_s_lines(serve, altered, model_a, tmp_path):
    """The line that starts the server gives its flags to one of ours, which the rest then drive."""
    start = re.search(r"^\S*berth serve (\S+)([^&#\n]*).*\n", lines := readme_lines(), re.M)
    folder = altered(model_a)
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{m.content}}{% endfor %}")
    server = serve(folder, *start[2].split())
    script = re.sub(r"^(export )?MODEL=.*\n", "", lines.replace(start[0], ""), flags=re.M)
    script = script.replace(":8000", f":{server.port}")
    if not start[1].strip('"').startswith("$"):
        script = script.replace(start[1], str(folder))
    prelude = f"MODEL={json.dumps(str(folder))}\n"
    shell = ["bash", "-euo", "pipefail", "-c", prelude + script]
    environment = os.environ | {"LD_PRELOAD": ""}  # curl hangs with a sanitizer's runtime preloaded
    subprocess.run(shell, cwd=tmp_path, env=environment, check=True, timeout=PATIENCE)

    def statuses():
        return re.findall(r" (?:GET|POST|PUT) \S+ (\d+) ", server.log())

    eventually(lambda: len(statuses()) >= len(re.findall(r"^\s*curl ", script, re.M)))
    assert set(statuses()) == {"200"}, server.log()
    assert "state asleep" in server.log()
    assert server.status()["state"] == "serving"
    assert server.status()["weight_version"] != "default"
