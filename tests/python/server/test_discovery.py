"""What clients and routers ask before they send work."""

import json

import openai
import pytest
from support.markup import JSON_TEMPLATE
from support.rollouts import queued, refusal
from support.server import eventually


def test_openai_s_client_retrieves_the_model_by_a_name_with_a_slash(serve, model_a):
    server = serve(model_a, "--served-model-name", "acme/tiny moe")
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        assert client.models.retrieve("acme/tiny moe") == client.models.list().data[0]
        with pytest.raises(openai.NotFoundError, match="acme/tiny moe"):
            client.models.retrieve("acme/tiny")
    assert server.get("/v1/models/acme/tiny%20moe")["id"] == "acme/tiny moe"


def test_tokenizer_info_has_the_settings_and_the_template_in_use(serve, chat_model, altered):
    folder = altered(chat_model)
    token = {"content": "<|end|>", "special": True}
    config = {"eos_token": token, "added_tokens_decoder": {"7": token}, "model_max_length": 99}
    unused = {"chat_template": "stale", "vocab_file": "/home/someone/vocab.json"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | unused))
    server = serve(folder)
    (folder / "tokenizer_config.json").unlink()  # as a trainer may
    assert server.get("/tokenizer_info") == {
        "eos_token": "<|end|>",
        "added_tokens_decoder": {"7": "<|end|>"},
        "model_max_length": 99,
        "chat_template": JSON_TEMPLATE,
    }
    (folder / "tokenizer.json").unlink()
    assert "has no tokenizer" in refusal(serve(folder).request("GET", "/tokenizer_info"), 400)


def test_load_counts_waiting_requests_and_ping_ignores_a_pause(serve, model_a):
    server = serve(model_a)
    server.post("/pause")
    calls = [queued(server), queued(server)]
    eventually(lambda: server.get("/load") == {"server_load": 2})
    assert [server.request(method, "/ping").status for method in ("GET", "POST")] == [200, 200]
    server.post("/resume")
    for call in calls:
        call.result()
    eventually(lambda: server.get("/load") == {"server_load": 0})
