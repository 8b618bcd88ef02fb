"""Draws the reward, the gap in logprobs and the time of each phase, from a trainer's log."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

Log = list[dict[str, float]]

GAP = "sampling/sampling_logp_difference/max"
PHASES = {"load": "wake and load", "move": "move experts", "generate": "generate", "sleep": "sleep"}


def column(log: Log, key: str) -> list[float]:
    return [entry[key] for entry in log]


def plot(path: Path, runs: dict[str, Log], without_updates: Log | None = None) -> None:
    """The times are those of the first run."""
    figure = Figure(figsize=(12, 3.6), dpi=100, layout="constrained")
    rewards, gaps, times = figure.subplots(1, 3)
    for label, log in runs.items():
        rewards.plot(column(log, "step"), column(log, "reward"), label=label)
        gaps.semilogy(column(log, "step"), column(log, GAP))
    if without_updates:
        steps, gap = column(without_updates, "step"), column(without_updates, GAP)
        gaps.semilogy(steps, gap, "--", color="tab:red", label="weight updates left out")
        gaps.legend(frameon=False, loc="center right")
    rewards.set(title="Reward", ylabel="share of letters in order", ylim=(0, 1))
    rewards.legend(frameon=False, loc="upper left")
    gaps.set(title="Berth's logprobs against the trainer's", ylabel="largest gap", ylim=(1e-7, 10))

    log = next(iter(runs.values()))
    spent = [column(log, f"berth/{phase}_seconds") for phase in PHASES]
    training = column(log, "seconds") - np.sum(spent, axis=0)
    colors = ["tab:purple", "tab:olive", "tab:cyan", "black", "lightgray"]
    labels = [*PHASES.values(), "train"]
    times.stackplot(column(log, "step"), *spent, training, labels=labels, colors=colors)
    times.set(title="Time of a step", ylabel="seconds", ylim=(0, 1.4 * times.get_ylim()[1]))
    times.legend(frameon=False, loc="upper left", ncols=3, columnspacing=1, handlelength=1)
    for axes in rewards, gaps, times:
        axes.set(xlabel="step", xmargin=0)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)
