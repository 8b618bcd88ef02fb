"""Compares Berth's rollouts with what the trainer's own forward pass made of the same tokens."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from berth import CompletionOutput, RequestOutput
from berth.trainers.trl import Rollouts
from numpy.typing import NDArray


@dataclass
class Findings:
    sequences: int = 0
    tokens: int = 0  # that were compared
    gap: float = 0.0  # the largest among those
    margins: list[float] = field(
        default_factory=list
    )  # at a sequence's first difference in routing
    usual_margin: float = 0.0  # between the last expert that is chosen and the next


@dataclass
class Step:
    outputs: list[RequestOutput]
    tokens: NDArray[np.int64]  # [sequence, position], padded on both sides
    real: NDArray[np.bool_]
    logprobs: NDArray[np.float32]  # of the token after each position
    scores: NDArray[np.float32]  # router logits: [sequence, position, layer, expert]
    chosen: NDArray[np.int64]


class Audit:
    """Only keeps tensors while the trainer runs, so that a timed run can be audited too."""

    def __init__(self, model: Any, rollouts: Rollouts) -> None:
        self.rollouts = rollouts
        self.steps: list[Step] = []
        self.layers: list[Any] = []
        for layer in model.model.layers:
            layer.mlp.gate.register_forward_hook(lambda _, __, out: self.layers.append(out))
        model.register_forward_hook(self.keep, with_kwargs=True)

    def keep(self, _: Any, __: Any, inputs: dict[str, Any], output: Any) -> None:
        tokens = inputs["input_ids"].numpy()
        scores, _, chosen = (
            np.stack([part.detach().numpy().reshape(*tokens.shape, -1) for part in parts], axis=2)
            for parts in zip(*self.layers, strict=True)
        )
        self.layers.clear()
        real, logprobs = inputs["attention_mask"].numpy() > 0, output.log_probs.detach().numpy()
        self.steps.append(Step(self.rollouts.outputs, tokens, real, logprobs, scores, chosen))

    def findings(self) -> Findings:
        found, wins = Findings(), []
        for step in self.steps:
            # The trainer shuffles its batch. Equal tokens have equal bits, so any twin will do.
            samples = {
                tuple(output.prompt_token_ids + sample.token_ids): sample
                for output in step.outputs
                for sample in output.outputs
            }
            for row, real in enumerate(step.real):
                compare(step, row, samples[tuple(step.tokens[row, real].tolist())], found)
            ranked, count = np.sort(step.scores[step.real]), step.chosen.shape[-1]
            wins.append(ranked[..., -count] - ranked[..., -count - 1])
        found.usual_margin = float(np.median(np.concatenate(wins)))
        return found


def compare(step: Step, row: int, sample: CompletionOutput, found: Findings) -> None:
    assert sample.routed_experts is not None and sample.token_logprobs is not None
    positions = np.flatnonzero(step.real[row])[:-1]  # the last token is never run
    ours, theirs = np.sort(sample.routed_experts), np.sort(step.chosen[row, positions])
    agreed = len(positions)
    for agreed, layer in np.argwhere((ours != theirs).any(axis=-1))[:1]:
        disputed = np.setxor1d(ours[agreed, layer], theirs[agreed, layer])
        found.margins.append(float(np.ptp(step.scores[row, positions[agreed], layer, disputed])))

    start = len(positions) - len(sample.token_ids)
    trainers = step.logprobs[row, positions[start:agreed]]
    gaps = np.abs(trainers - sample.token_logprobs[: len(trainers)])
    found.sequences += 1
    found.tokens += len(gaps)
    found.gap = float(gaps.max(initial=found.gap))
