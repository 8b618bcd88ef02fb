"""What the tests of the trainers' adapters share."""

import asyncio
import functools
import shutil

import numpy as np
from berth import LLM, SamplingParams

from support.checkpoints import WEIGHTS_FILE, edit_json

PROMPT = [3, 1, 4, 1, 5]
EXACT = {"kv_cache_dtype": "float32", "max_total_tokens": 2048, "threads": 1}
PLAIN_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
# torch's grouped product refuses the odd sizes that other tests' models have.
ROUND_SIZES = {"hidden_size": 64, "moe_intermediate_size": 32}


def shift_experts(llm):
    """Every expert goes to the next slot, and so some to another rank. Gives the engine's ranks,
    and the slots that moved."""
    return llm.status().ranks, llm.set_placement(np.roll(llm.placement(), 1, axis=1))


def trainable(model, folder):
    """A copy whose tokenizer has all that a trainer asks of one."""
    shutil.copytree(model, folder)
    edit_json(
        folder / "tokenizer_config.json",
        tokenizer_class="TokenizersBackend",
        pad_token="<|end|>",
        extra_special_tokens=["<|im_end|>"],
        chat_template=PLAIN_TEMPLATE,
    )
    return folder


def fresh_sample(folder, prompt=PROMPT, **sampling):
    """What a new engine draws with the seed 5."""
    with LLM(folder, **EXACT) as llm:
        params = SamplingParams(**{"seed": 5, "logprobs": 0} | sampling)
        return llm.generate([prompt], params, use_tqdm=False)[0].outputs[0]


def fresh_start(folder, prompt=PROMPT, **sampling):
    sample = fresh_sample(folder, prompt, **sampling)
    return sample.token_ids, sample.token_logprobs.tolist()


def torch_weights(folder):
    from safetensors.torch import load_file

    return list(load_file(folder / WEIGHTS_FILE).items())


def in_a_loop(test):
    """Runs an asynchronous test, and fails it if it hangs."""

    @functools.wraps(test)
    def run(*arguments, **keywords):
        asyncio.run(asyncio.wait_for(test(*arguments, **keywords), 300))

    return run


async def until(holds):
    while not holds():
        await asyncio.sleep(0.001)
