"""The inference side of an RL step, through the Python package, beside vLLM's CPU back end.

    python bench/rollout.py [MODEL] [--vllm PYTHON] [--vllm-options JSON]

A step samples a group of answers to each prompt at temperature 1, with their logprobs. Then it
sleeps at level 2, wakes, and reloads the weights from their folder. Prompts are random tokens, new
in every round and the same for both engines, and every answer has its full length.

PYTHON is the interpreter of an environment that has vLLM. Each engine has a process of its own,
which runs the same code on all the cores. After a short warm-up they take turns, in an order that
alternates. vLLM's CPU back end ignores the sleep, so it only reloads.

Prints a line of JSON for each engine, and one with the median ratios. The exit status is 1 if a
ratio misses its target.
"""

import argparse
import contextlib
import importlib
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

TARGET = 3.5
WARM_UP = {"prompts": 1, "prompt_tokens": 16, "samples": 2, "tokens": 2}
VLLM_OPTIONS = {"dtype": "float32", "enforce_eager": True}  # Zen 3 has no BF16 arithmetic
# It would keep a core free, take most of the memory for KV, and report its use to its makers.
VLLM_ENVIRONMENT = {
    "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def take_step(package: Any, llm: Any, job: dict[str, Any]) -> dict[str, float]:
    params = package.SamplingParams(
        n=job["samples"], max_tokens=job["tokens"], ignore_eos=True, logprobs=0, detokenize=False
    )
    start = time.perf_counter()
    outputs = llm.generate(
        [{"prompt_token_ids": ids} for ids in job["ids"]], params, use_tqdm=False
    )
    lengths = [
        len(
            [
                found[token].logprob
                for token, found in zip(each.token_ids, each.logprobs, strict=True)
            ]
        )
        for output in outputs
        for each in output.outputs
    ]
    sampled = time.perf_counter()
    if lengths != [job["tokens"]] * (job["prompts"] * job["samples"]):
        sys.exit(f"the answers have {lengths} tokens, and not {job['tokens']} each")
    llm.sleep(level=2)
    llm.wake_up()
    llm.collective_rpc("reload_weights")
    return {"rollout": sampled - start, "step": time.perf_counter() - start}


def serve_steps(name: str, options: dict[str, Any]) -> None:
    """An engine's process: a job on each line of its input, and the seconds on its output."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to the standard output
    package = importlib.import_module(name)
    llm = package.LLM(**options)
    for line in sys.stdin:
        print(json.dumps(take_step(package, llm, json.loads(line))), file=replies, flush=True)


class Engine:
    def __init__(self, name: str, process: "subprocess.Popen[str]") -> None:
        self.name, self.process = name, process

    def step(self, job: dict[str, Any]) -> dict[str, float]:
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(job), file=self.process.stdin, flush=True)
        reply = next(iter(self.process.stdout or ()), None)
        if reply is None:
            sys.exit(f"{self.name} stopped with the status {self.process.wait()}")
        seconds: dict[str, float] = json.loads(reply)
        return seconds


@contextlib.contextmanager
def running(
    name: str, python: str, options: dict[str, Any], environment: dict[str, str]
) -> Iterator[Engine]:
    words = [python, __file__, "--engine", name, json.dumps(options)]
    pipe = subprocess.PIPE
    with subprocess.Popen(words, stdin=pipe, stdout=pipe, text=True, env=environment) as process:
        yield Engine(name, process)


def draw_job(sizes: dict[str, int], vocabulary: int, seed: int) -> dict[str, Any]:
    draws, length = random.Random(seed), sizes["prompt_tokens"]
    ids = [draws.choices(range(vocabulary), k=length) for _ in range(sizes["prompts"])]
    return {**sizes, "ids": ids}


def report(rounds: dict[str, list[dict[str, float]]], tokens: int) -> bool:
    for name, steps in rounds.items():
        row = {
            "engine": name,
            "tokens_per_second": round(tokens / statistics.median(s["rollout"] for s in steps), 1),
            "rollout_seconds": [round(s["rollout"], 3) for s in steps],
            "sleep_and_reload_seconds": [round(s["step"] - s["rollout"], 3) for s in steps],
        }
        print(json.dumps(row))
    if "vllm" not in rounds:
        return True
    pairs = list(zip(rounds["berth"], rounds["vllm"], strict=True))
    ratios = {part: [b[part] / a[part] for a, b in pairs] for part in ("rollout", "step")}
    medians = {f"{part}_ratio": statistics.median(each) for part, each in ratios.items()}
    met = min(medians.values()) >= TARGET
    print(json.dumps(medians | {"ratios": ratios, "target": TARGET, "met": met}))
    return met


def main(asked: argparse.Namespace) -> int:
    # Not at the top, since vLLM's environment runs this file too.
    from support.native import ROOT  # noqa: I001 (first, as it finds the checkout's package)
    from berth._hub import resolve

    folder, sizes = resolve(asked.model, True), {key: vars(asked)[key] for key in WARM_UP}
    vocabulary = json.loads((folder / "config.json").read_text())["vocab_size"]
    longest = max(each["prompt_tokens"] + each["tokens"] for each in (sizes, WARM_UP))
    common = {"model": str(folder), "max_model_len": longest, "skip_tokenizer_init": True}
    starts = [
        (
            "berth",
            sys.executable,
            common | asked.options,
            os.environ | {"PYTHONPATH": str(ROOT / "python")},
        )
    ]
    if asked.vllm:
        options = common | VLLM_OPTIONS | asked.vllm_options
        starts.append(("vllm", asked.vllm, options, VLLM_ENVIRONMENT | os.environ))
    with contextlib.ExitStack() as stack:
        engines = [stack.enter_context(running(*start)) for start in starts]
        for engine in engines:
            engine.step(draw_job(WARM_UP, vocabulary, 0))
        rounds: dict[str, list[dict[str, float]]] = {engine.name: [] for engine in engines}
        for seed in range(1, asked.rounds + 1):
            for engine in engines if seed % 2 else reversed(engines):
                rounds[engine.name].append(engine.step(draw_job(sizes, vocabulary, seed)))
    return not report(rounds, asked.prompts * asked.samples * asked.tokens)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is below 1")
    return int(text)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--vllm", metavar="PYTHON")
    parser.add_argument("--prompts", type=positive, default=4)
    parser.add_argument("--prompt-tokens", type=positive, default=256)
    parser.add_argument("--samples", type=positive, default=8, help="of each prompt")
    parser.add_argument("--tokens", type=positive, default=64, help="in each sample")
    parser.add_argument("--rounds", type=positive, default=3)
    keywords: dict[str, Any] = {"type": json.loads, "default": {}, "metavar": "JSON"}
    parser.add_argument("--options", **keywords, help="keywords for Berth's LLM")
    parser.add_argument("--vllm-options", **keywords, help=f"for vLLM's, over {VLLM_OPTIONS}")
    return parser.parse_args()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--engine"]:
        serve_steps(sys.argv[2], json.loads(sys.argv[3]))
    else:
        sys.exit(main(parse()))
