"""Structured output, on seeded weights.

    structured.py valid MODEL SCHEMAS   answers each *.json under SCHEMAS, and checks every answer
                                        that ends by itself with the jsonschema library
    structured.py speed MODEL           decodes a batch freely, and then under a schema

MODEL is a folder with a config.json and a tokenizer."""

import argparse
import collections
import json
import random
import re
import sys
import time
from pathlib import Path
from typing import Any

import jsonschema
import support.native  # noqa: F401 (finds the checkout's package, and its build)
import tokenizers
from berth import LLM, BerthError, SamplingParams, StructuredOutputsParams

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 150},
        "role": {"enum": ["admin", "user"]},
    },
    "required": ["name", "age", "role"],
}
PEOPLE = {"type": "array", "items": PERSON, "minItems": 100}


def closing_biases(model: Path, bias: float) -> dict[int, float]:
    """Seeded weights would stay inside one string until max_tokens."""
    tokenizer = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    return {tokenizer.encode(mark, add_special_tokens=False).ids[-1]: bias for mark in '",]}'}


def is_valid(schema: Any, text: str) -> bool:
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    try:
        return bool(kind(schema).is_valid(json.loads(text)))
    except json.JSONDecodeError:
        return False


def check_validity(llm: LLM, asked: argparse.Namespace) -> int:
    paths = sorted(asked.schemas.rglob("*.json"))
    random.Random(0).shuffle(paths)
    counts: collections.Counter[str] = collections.Counter()
    refusals: collections.Counter[str] = collections.Counter()
    biases, deadline = closing_biases(asked.model, asked.bias), time.monotonic() + asked.seconds
    for path in paths[: asked.count]:
        if time.monotonic() > deadline:
            break
        schema = json.loads(path.read_text())
        constraint = StructuredOutputsParams(json=schema)
        params = SamplingParams(
            n=asked.n, max_tokens=512, seed=0, logit_bias=biases, structured_outputs=constraint
        )
        counts["schemas"] += 1
        try:
            (output,) = llm.generate({"prompt_token_ids": [1]}, params, use_tqdm=False)
        except BerthError as error:
            keyword = re.search(r"the keyword (\S+)", str(error))
            refusals[keyword[1] if keyword else re.sub("'.*'", "", str(error))[:100]] += 1
            continue
        counts["accepted"] += 1
        for text in (each.text for each in output.outputs if each.finish_reason == "stop"):
            counts["answers that ended"] += 1
            if not is_valid(schema, text):
                counts["invalid"] += 1
                print(f"invalid: {path}: {text!a}", flush=True)
    print(json.dumps({"invalid": 0, **counts, "refusals": dict(refusals.most_common())}, indent=1))
    return counts["invalid"] > 0


def compare_speed(llm: LLM, asked: argparse.Namespace) -> int:
    prompts: Any = [{"prompt_token_ids": [1 + index]} for index in range(asked.batch)]
    biases = closing_biases(asked.model, asked.bias)
    for turn in range(asked.repeats + 1):
        rates = []
        for constraint in None, StructuredOutputsParams(json=PEOPLE):
            params = SamplingParams(
                max_tokens=asked.tokens,
                ignore_eos=True,
                logit_bias=biases if constraint else None,
                structured_outputs=constraint,
            )
            start = time.monotonic()
            outputs = llm.generate(prompts, params, use_tqdm=False)
            tokens = sum(len(output.outputs[0].token_ids) for output in outputs)
            rates.append(tokens / (time.monotonic() - start))
        note = "" if turn else ", with the first compilation"
        print(f"free {rates[0]:.1f}, constrained {rates[1]:.1f} tokens/s: ", end="")
        print(f"{rates[1] / rates[0]:.1%}{note}", flush=True)
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["valid", "speed"])
    parser.add_argument("model", type=Path)
    parser.add_argument("schemas", type=Path, nargs="?", default=Path())
    parser.add_argument("--count", type=int, default=1000, help="of the schemas, taken at random")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="at most, for those")
    parser.add_argument("--n", type=int, default=2, help="answers to each schema")
    parser.add_argument("--bias", type=float, help="on the tokens that close a value")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    arguments.bias = arguments.bias or {"valid": 3.0, "speed": 10.0}[arguments.what]
    threads = {"threads": arguments.threads} if arguments.threads else {}
    engine = LLM(arguments.model, load_format="dummy", max_total_tokens=8192, **threads)
    sys.exit((check_validity if arguments.what == "valid" else compare_speed)(engine, arguments))
