"""Compares Berth's greedy answers from a trained model with transformers in float32.

transformers scores Berth's tokens in one pass per prompt, so every position is compared, also those
after a divergence. The exit status is 1 if any divergence is more than a near-tie.
BERTH_BUILD names the folder that holds libberth.so, if that is not build/.
"""

import argparse
import dataclasses
import sys
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import torch
import transformers
from support.engine import Array, Engine, Output
from support.native import abi

PROMPTS = [
    "Why do ships float when a steel bolt sinks?",
    "Write a Python function that merges two sorted lists.",
    "A train leaves at 09:47 and arrives at 13:05. How long is the journey?",
    "Traduis en anglais : « Le port est fermé jusqu'à jeudi. »",
    "用两句话介绍长江。",
    "Write four lines of verse about a lighthouse in fog.",
    "Give me JSON for a person with a name, an age and two hobbies.",
    "hi",
    'What does this print?\n\n```c\nint x = 7;\nprintf("%d\\n", x / 2 + x % 2);\n```',
    "List five vegetables that grow well in shade.",
    "Erkläre kurz den Unterschied zwischen Wetter und Klima.",
    "Correct the grammar: Me and him has went to the libary yesterday.",
    "Is 391 a prime number? Show your reasoning.",
    "¿Qué puedo cocinar con huevos, patatas y cebolla?",
    "Write an SQL query for the three customers who spent the most last month.",
    "What story might these tell? 🌧️🚲💥🏥🍰",
    "Who was Ada Lovelace, and what is she remembered for?",
    "Draft a polite email asking my landlord to repair the heating.",
    "Continue the pattern: 2, 6, 12, 20, 30,",
    "Which day was busiest?\n"
    + "\n".join(f"Day {day}: {day * 37 % 101} boats came in." for day in range(1, 31)),
]
TOP_LOGPROBS = 20


@dataclasses.dataclass(frozen=True)
class Divergence:
    position: int
    berth_token: int
    transformers_token: int
    gap: float  # how much likelier transformers finds its own token, as a logprob


def divergences(output: Output, expected: Array) -> list[Divergence]:
    return [
        Divergence(position, token, int(row.argmax()), float(row.max() - row[token]))
        for position, (token, row) in enumerate(zip(output.tokens, expected, strict=True))
        if token != row.argmax()
    ]


def largest_difference(output: Output, expected: Array) -> float:
    at_top = np.take_along_axis(expected, output.top["token"], axis=1)
    return float(np.abs(output.top["value"] - at_top).max())


def teacher_forced(model: Any, prompt: list[int], tokens: list[int]) -> Array:
    """The distribution that transformers gives at the position of each of `tokens`."""
    with torch.inference_mode():
        inputs = torch.tensor([prompt + tokens[:-1]])
        logits = model(inputs, use_cache=False, logits_to_keep=len(tokens)).logits[0]
        return np.asarray(torch.log_softmax(logits.double(), -1))


def chat_prompt(tokenizer: Any, text: str) -> list[int]:
    messages = [{"role": "user", "content": text}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    return list(ids)


def model_folder(model: str) -> str:
    if Path(model).is_dir():
        return model
    patterns = ["*.json", "*.jinja", "model*.safetensors"]
    return huggingface_hub.snapshot_download(model, allow_patterns=patterns)


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or a Hub id")
    parser.add_argument("--prompts", type=int, default=len(PROMPTS), help="how many to use")
    parser.add_argument("--max-tokens", type=int, default=32, help="new tokens for each prompt")
    parser.add_argument("--kv-dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    parser.add_argument(
        "--near-tie", type=float, default=2e-3, help="the largest logprob gap that counts as a tie"
    )
    options = parser.parse_args(arguments)
    if options.prompts < 1 or options.max_tokens < 1:
        parser.error("--prompts and --max-tokens must be at least 1")
    return options


def main(arguments: list[str] | None = None) -> int:
    options = parse_arguments(arguments)
    folder = model_folder(options.model)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
    prompts = [chat_prompt(tokenizer, text) for text in PROMPTS[: options.prompts]]

    # Berth closes before transformers loads, so that memory holds one model at a time.
    with Engine(
        folder,
        kernels="portable",
        kv_dtype=abi.Dtype[options.kv_dtype.upper()],
        max_total_tokens=4096,
    ) as engine:
        sampling = {"max_tokens": options.max_tokens, "top_logprobs": TOP_LOGPROBS}
        requests = [engine.submit(prompt, **sampling) for prompt in prompts]
        for request in requests:
            request.wait(float("inf"))
        outputs = [request.result() for request in requests]
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )

    gaps, differences = [], []
    for number, (prompt, output) in enumerate(zip(prompts, outputs, strict=True), 1):
        expected = teacher_forced(model, prompt, output.tokens)
        differences.append(largest_difference(output, expected))
        print(f"{number:2}  {differences[-1]:.1e}  {output.text[:80]!r}", flush=True)
        for found in divergences(output, expected):
            gaps.append(found.gap)
            ours, theirs = map(tokenizer.decode, [found.berth_token, found.transformers_token])
            print(f"    token {found.position}: {ours!r}, not {theirs!r}; gap {found.gap:.1e}")

    tokens = sum(len(output.tokens) for output in outputs)
    ties = sum(gap <= options.near_tie for gap in gaps)
    print(
        f"{tokens - len(gaps)} of {tokens} tokens equal, {ties} near-ties, {len(gaps) - ties} wrong"
    )
    print(f"largest difference among the top {TOP_LOGPROBS} logprobs: {np.max(differences):.1e}")
    return int(ties < len(gaps))


if __name__ == "__main__":
    sys.exit(main())
