"""--ignore-tensors: what a checkpoint carries beside the model is skipped, wherever it comes in."""

import numpy as np
import pytest
from berth import LLM, InvalidError, SamplingParams
from support.checkpoints import WEIGHTS_FILE, widened
from support.command import berth

EXTRA = {"critic.0.weight": np.ones((2, 3), np.float32), "model.probe": np.ones(1, np.int32)}
PATTERNS = ["critic.*", "*.probe"]
SMALL = {"max_total_tokens": 64, "threads": 1}


def logprobs(llm):
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=0)
    return llm.generate([1, 2, 3], params, use_tqdm=False)[0].outputs[0].token_logprobs.tolist()


@pytest.mark.parametrize("ranks", [1, 2])
def test_loads_and_updates_skip_them(altered, model_a, model_b, tensors_a, tensors_b, ranks):
    with LLM(model_a, **SMALL) as a, LLM(model_b, **SMALL) as b:
        of_a, of_b = logprobs(a), logprobs(b)
    first, second = altered(model_a, tensors_a | EXTRA), altered(model_b, tensors_b | EXTRA)
    with pytest.raises(InvalidError, match=r"model\.probe is not a tensor"):
        LLM(first, ignore_tensors="critic.*", **SMALL)
    with LLM(first, ignore_tensors=PATTERNS, tensor_parallel_size=ranks, **SMALL) as llm:
        assert logprobs(llm) == of_a
        llm.reload_weights(second)
        assert logprobs(llm) == of_b
        llm.load_weights(
            ({name: widened(each) for name, each in tensors_a.items()} | EXTRA).items()
        )
        assert logprobs(llm) == of_a


def test_an_upload_skips_them_and_the_start_says_so(serve, altered, model_a, tensors_a):
    folder = altered(model_a, tensors_a | EXTRA)
    started = berth("run", folder, "-p", "a", "--max-tokens=1", "--ignore-tensors", *PATTERNS)
    assert "skipping 2 tensors" in started.stderr and "--ignore-tensors" in started.stderr
    server = serve(model_a, "--ignore-tensors", *PATTERNS)
    reply = server.request("POST", "/berth/weights", (folder / WEIGHTS_FILE).read_bytes())
    assert reply.status == 200, reply.text


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ("*.mlp.gate.weight", r"layers\.0\.mlp\.gate\.weight, which the model needs"),
        ("a" * 4096, "4096"),
    ],
    ids=["needed", "long"],
)
def test_a_bad_pattern_is_refused_at_start(model_a, pattern, words):
    with pytest.raises(InvalidError, match=words):
        LLM(model_a, ignore_tensors=[pattern], load_format="dummy", **SMALL)
