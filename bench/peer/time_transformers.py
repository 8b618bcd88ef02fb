"""Times transformers for compare.py, in a process of its own so that its memory is given back."""

import argparse
import time
from typing import Any

import numpy as np
import torch
import transformers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("tokens", help="a file of int32 [sequences][prompt + steps]")
    parser.add_argument("dtype")
    for name in ("sequences", "prompt", "threads"):
        parser.add_argument(name, type=int)
    settings = parser.parse_args()
    torch.set_num_threads(settings.threads)
    network = transformers.AutoModelForCausalLM.from_pretrained(
        settings.model, dtype=getattr(torch, settings.dtype)
    )
    tokens = torch.from_numpy(np.fromfile(settings.tokens, np.int32)).long()
    tokens = tokens.reshape(settings.sequences, -1)
    prompts, rest = tokens[:, : settings.prompt], tokens[:, settings.prompt :]

    def step(ids: Any, cache: Any = None) -> Any:
        return network(ids, past_key_values=cache, logits_to_keep=1).past_key_values

    with torch.inference_mode():
        step(prompts[:, :64])  # to warm up
        start = time.perf_counter()
        cache = step(prompts)
        if rest.numel():
            start = time.perf_counter()
            for column in rest.T:
                cache = step(column[:, None], cache)
        print((rest.numel() or prompts.numel()) / (time.perf_counter() - start))


if __name__ == "__main__":
    main()
