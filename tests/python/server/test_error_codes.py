"""An error's berth_status crosses HTTP as a number, in every dialect."""

import json

import berth
import pytest
from berth.errors import Status
from support.completions import INFERENCE, ROUTES, body_for, events_of


def outcome(server, path, body=None):
    response = server.request("POST", path, body)
    status = response.headers["Berth-Status"]
    return response.status, status and Status(int(status))


def test_every_error_reply_has_its_status_in_a_header(serve, chat_model):
    server = serve(chat_model)
    assert outcome(server, "/flush_cache") == (200, None)
    assert outcome(server, "/nowhere") == (404, Status.NOT_FOUND)
    assert outcome(server, "/pause?mode=soon") == (400, Status.INVALID)
    assert outcome(server, "/update_weights_from_ipc") == (400, Status.UNSUPPORTED)
    assert outcome(server, "/finish_weight_update") == (409, Status.CONFLICT)
    server.post("/weights_checker", {"action": "reset_tensors"})
    assert outcome(server, "/weights_checker") == (400, Status.INCOMPLETE)
    for route in ROUTES:
        assert outcome(server, route, body_for(route)) == (503, Status.INCOMPLETE)


def test_a_stream_that_has_begun_has_it_in_the_last_event(serve, chat_model):
    server = serve(chat_model, "--max-body-bytes", 100_000)
    too_long = body_for(INFERENCE, [1] * 500, 1, {"prompt_logprobs": 30})
    last = events_of(server, INFERENCE, too_long)[-1]
    assert last["berth_status"] == Status.INVALID and last["error"]["code"] == 400


def test_a_remote_engine_raises_the_status_that_a_local_one_does(serve, model_a, tmp_path):
    def statuses(llm):
        found = []
        (tmp_path / "config.json").write_text(json.dumps({"model_type": "novel"}))
        for folder in tmp_path / "missing", tmp_path:
            with pytest.raises(berth.BerthError) as caught:
                llm.reload_weights(str(folder))
            found.append(caught.value.status)
        llm.sleep(level=2)
        with pytest.raises(berth.BerthError) as caught:
            llm.digest()
        return [*found, caught.value.status]

    with berth.LLM(str(model_a), threads=1, max_total_tokens=1024) as local:
        expected = statuses(local)
    assert statuses(berth.RemoteLLM(serve(model_a).url)) == expected
    assert Status.NOT_FOUND in expected and Status.INCOMPLETE in expected
