"""The routes around a weight sync, as vLLM's and SGLang's clients read them."""

import pytest
from support.checkpoints import NORM, serialized
from support.weight_senders import fails


def test_server_info_has_what_trl_reads_of_vllms_config(shared_server, serve, model_a):
    config = shared_server.get("/server_info?config_format=json")["vllm_config"]
    assert (config["weight_transfer_config"]["backend"], config["lora_config"]) == ("nccl", None)
    model = config["model_config"]
    assert (model["dtype"], model["logprobs_mode"]) == ("torch.bfloat16", "raw_logprobs")

    given = '{"backend": "ipc", "packed_layout": "buckets"}'
    flags = ["--weight-transfer-config", given, "--logprobs-mode", "processed_logprobs"]
    server = serve(model_a, *flags, "--return-sampling-mask")
    config = server.get("/server_info?config_format=json")["vllm_config"]
    assert config["weight_transfer_config"] == {"backend": "ipc", "packed_layout": "buckets"}
    model = config["model_config"]
    assert (model["logprobs_mode"], model["return_sampling_mask"]) == ("processed_logprobs", True)


def test_the_layout_of_packed_broadcasts_is_never_guessed(shared_server):
    info = {"master_address": "127.0.0.1", "master_port": shared_server.port, "packed": True}
    body = {"init_info": info | {"rank_offset": 1, "world_size": 2}}
    fails(shared_server.request("POST", "/init_weight_transfer_engine", body), 400, "packed_layout")


@pytest.mark.parametrize(
    ("config", "words"),
    [('{"backend": "sparse_nccl"}', "nccl"), ('{"layout": 1}', "packed_layout"), ("{", "JSON")],
)
def test_a_transfer_config_that_can_not_be_honoured_is_refused(serve, model_a, config, words):
    with pytest.raises(RuntimeError, match=f"--weight-transfer-config.*{words}"):
        serve(model_a, "--weight-transfer-config", config)


def test_sleep_and_wake_answer_as_vllm_does(serve, model_a):
    server = serve(model_a)
    assert server.post("/sleep?level=1") == {"status": "sleeping", "level": 1}
    assert server.post("/wake_up?tags=weights") == {"status": "sleeping", "tags": ["weights"]}
    assert server.post("/wake_up") == {"status": "awake", "tags": None}
    assert server.post("/release_kv_cache_memory") == {"status": "kv_cache_released"}
    status = server.status()
    assert (status["asleep"], status["memory"]["kv_bytes"]) == (["kv_cache"], 0)
    assert server.post("/wake_up?tags=kv_cache") == {"status": "awake", "tags": ["kv_cache"]}


def test_vllms_checker_and_the_finish_compare_with_a_baseline(serve, model_a, tensors_a, tensors_b):
    server = serve(model_a)
    baseline = server.post("/weight_checker", {"action": "checksum"})["checksums"]
    assert baseline.keys() == tensors_a.keys()
    assert server.post("/weight_checker", {"action": "reset"}) == {"status": "reset"}
    fails(server.request("POST", "/weight_checker", {"action": "compare"}), 400, "baseline")

    server.post("/start_weight_update")
    server.post("/berth/weights", serialized(tensors_a | {NORM: tensors_b[NORM]}))
    fails(server.request("POST", "/finish_weight_update", {"baseline": []}), 400, "baseline")
    reply = server.post("/finish_weight_update", {"baseline": baseline | {"a.stranger": "0"}})
    assert (reply["match"], reply["mismatches"]) == (False, ["a.stranger", NORM])
    server.post("/berth/weights", serialized(tensors_a))
    reply = server.post("/weight_checker", {"action": "compare", "baseline": baseline})
    assert reply == {"match": True, "mismatches": []}


def test_sglangs_checker_skips_what_it_is_told_to(serve, model_a, tensors_a, tensors_b):
    server, skipping = serve(model_a), {"skip_tensor_list": ["model.norm"], "selector": "target"}
    before = server.post("/weights_checker", skipping)
    (rank,) = before["ranks"]
    assert tensors_a.keys() - rank["checksums"].keys() == {NORM}
    assert [place["role"] for place in rank["parallelism_info"]] == ["target"]
    server.post("/weights_checker", {"action": "snapshot"})
    server.post("/berth/weights?partial=true", serialized({NORM: tensors_b[NORM]}))
    assert server.post("/weights_checker", skipping) == before
    assert server.post("/weights_checker", {"action": "compare"} | skipping)["success"]
    fails(server.request("POST", "/weights_checker", {"action": "compare"}), 400, NORM)
    server.post("/weights_checker", {"action": "reset_tensors", "skip_tensor_list": ["visual."]})
    assert server.status()["missing_tensors"] == len(tensors_a)


def test_routes_that_dial_out_or_map_files_need_the_admin_key(serve, model_a):
    server = serve(model_a, "--api-key", "user", "--admin-api-key", "admin")
    paths = """/init_weight_transfer_engine /init_broadcaster /init_weights_update_group
    /update_weights /update_weights_from_distributed /update_weights_from_tensor /collective_rpc
    /shutdown_weight_transfer_engine /destroy_weights_update_group /begin_weight_update
    /end_weight_update /weight_checker /release_kv_cache_memory"""
    for path in paths.split():
        assert server.request("POST", path, {}, {"Authorization": "Bearer user"}).status == 403
