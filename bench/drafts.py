"""Speculative decoding against plain decoding, on a trained model.

    drafts.py                                  both cases, at every batch
    drafts.py --only edit                      a greedy code edit
    drafts.py --only groups --batches 1,8,32   groups of 8 at temperature 1

Two engines hold the same weights, and one of them drafts. They take turns, in an order that
alternates. A rate counts the time from a run's first token to its last. Each pair of runs has its
own seed and cache_salt, so nothing is drafted from an earlier run, and the two must give the same
tokens and logprobs. What an engine learns about its own speed is kept, as in a server, but no run
is left out as a warm-up.

A batch under 8 is one group of that size. Prints a line of JSON for each measurement, with the
median ratio, and exits with 1 if one misses its target."""

import argparse
import json
import statistics
import sys
from dataclasses import dataclass
from typing import Any

import support.native  # noqa: F401 (finds the checkout's package, and its build)
from berth import LLM, SamplingParams

GROUP = 8
TARGETS = {"edit": 1.7, "groups": 0.97}

CODE = """class Inventory:
    def __init__(self):
        self.items = {}

    def add(self, name, count):
        if count <= 0:
            raise ValueError("count must be positive")
        self.items[name] = self.items.get(name, 0) + count

    def remove(self, name, count):
        if self.items.get(name, 0) < count:
            raise KeyError(f"not enough {name} in stock")
        self.items[name] -= count
        if self.items[name] == 0:
            del self.items[name]

    def total(self):
        return sum(self.items.values())

    def report(self):
        lines = []
        for name in sorted(self.items):
            lines.append(f"{name}: {self.items[name]}")
        return ", ".join(lines)
"""
EDIT = "Add type hints to every method of this class. Reply with the whole code."
EDIT += f"\n\n```python\n{CODE}```"
PROBLEMS = [
    "A shop sells {a} boxes of {b} pencils a day, and gives {c} pencils away. How many pencils "
    "leave the shop in a week?",
    "A train covers {a} km in {b} minutes, and then waits for {c} minutes. What is its average "
    "speed in km/h?",
    "A tank holds {a} litres. A pump adds {b} litres a minute, while {c} litres an hour leak out. "
    "How much does it hold after two hours?",
]


@dataclass
class Case:
    name: str
    questions: list[str]
    samples: int
    temperature: float
    tokens: int


def groups(batch: int, turn: int, tokens: int) -> Case:
    count = max(batch // GROUP, 1)
    questions = [
        PROBLEMS[index % len(PROBLEMS)].format(a=31 + 7 * index, b=12 + index, c=5 + index % 4)
        + " Think step by step."
        for index in range(turn * count, (turn + 1) * count)
    ]
    return Case("groups", questions, min(batch, GROUP), 1.0, tokens)


def run(llm: LLM, case: Case, seed: int) -> tuple[float, list[Any]]:
    """The rate in tokens a second, and the answers."""
    params = SamplingParams(
        n=case.samples, temperature=case.temperature, max_tokens=case.tokens, seed=seed, logprobs=0
    )
    tokenizer = llm.get_tokenizer()
    prompts: Any = [
        {
            "prompt": tokenizer.apply_chat_template(
                [{"role": "user", "content": question}], add_generation_prompt=True, tokenize=False
            ),
            "cache_salt": str(seed),
        }
        for question in case.questions
    ]
    outputs = llm.generate(prompts, params, use_tqdm=False)
    samples = [each for out in outputs for each in out.outputs]
    answers = [(each.token_ids, each.cumulative_logprob) for each in samples]
    times = [out.metrics for out in outputs if out.metrics]
    seconds = max(each.last_token_ts for each in times) - min(each.first_token_ts for each in times)
    return sum(len(tokens) - 1 for tokens, _ in answers) / seconds, answers


def measure(plain: LLM, drafting: LLM, cases: list[Case], first_seed: int) -> bool:
    before = drafting.status()
    rates: dict[LLM, list[float]] = {plain: [], drafting: []}
    tokens = 0
    for seed, case in enumerate(cases, first_seed):
        answers = []
        for llm in (plain, drafting) if seed % 2 else (drafting, plain):
            rate, found = run(llm, case, seed)
            rates[llm].append(rate)
            answers.append(found)
        if answers[0] != answers[1]:
            sys.exit(f"drafts changed an answer: {case.name}, seed {seed}")
        tokens += sum(len(each) for each, _ in answers[0])
    after, case = drafting.status(), cases[0]
    ratios = [fast / slow for slow, fast in zip(rates[plain], rates[drafting], strict=True)]
    ratio = statistics.median(ratios)
    row = {
        "measurement": case.name,
        "batch": len(case.questions) * case.samples,
        "plain_tokens_per_second": round(statistics.median(rates[plain]), 1),
        "ratio": round(ratio, 3),
        "ratios": [round(each, 3) for each in ratios],
        "tokens": tokens,
        "draft_tokens": after.draft_tokens - before.draft_tokens,
        "accepted_tokens": after.accepted_tokens - before.accepted_tokens,
        "target": TARGETS[case.name],
        "met": ratio >= TARGETS[case.name],
    }
    print(json.dumps(row), flush=True)
    return ratio >= TARGETS[case.name]


def main(asked: argparse.Namespace) -> int:
    turns = range(asked.repeats)
    plans = []
    if asked.only != "groups":
        plans.append([Case("edit", [EDIT], 1, 0.0, asked.tokens) for _ in turns])
    if asked.only != "edit":
        for batch in map(int, asked.batches.split(",")):
            plans.append([groups(batch, turn, asked.tokens) for turn in turns])
    options = {"quantization": asked.quantization, "threads": asked.threads, "device": asked.device}
    options |= {"max_num_seqs": asked.max_num_seqs}
    with (
        LLM(asked.model, speculative_config={"method": "none"}, **options) as plain,
        LLM(asked.model, speculative_config={"method": asked.method}, **options) as drafting,
    ):
        met = [
            measure(plain, drafting, cases, index * asked.repeats)
            for index, cases in enumerate(plans)
        ]
    return not all(met)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--only", choices=list(TARGETS))
    parser.add_argument("--batches", default="1,8,32,64,128,256", help="of the groups")
    parser.add_argument("--tokens", type=int, default=224, help="in an answer, at most")
    parser.add_argument("--repeats", type=int, default=3, help="pairs of runs behind each ratio")
    parser.add_argument("--method", default="suffix", help="none shows the machine's own noise")
    parser.add_argument("--quantization", default="int4")
    parser.add_argument("--max-num-seqs", type=int, help="above a batch, to leave room for drafts")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--device")
    sys.exit(main(parser.parse_args()))
