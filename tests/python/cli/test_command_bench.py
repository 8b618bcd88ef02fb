"""`berth bench`: what it reports, and never how fast."""

import re

import pytest
from support.command import (
    berth,
    berth_json,
)
from support.native import SANITIZED


def test_bench_reports_every_phase(moe):
    found = berth_json("bench", moe, "--repeats", 1, "--prefill", 40)
    assert found["prefill"]["tokens"] == 40
    assert [(run["batch"], run["tokens"]) for run in found["decode"]] == [
        (1, 128),
        (8, 128),
        (32, 119),
    ]
    for run, unit in [(found["prefill"], "flops"), (found["decode"][0], "bytes")]:
        share = run[f"{unit}_per_second"] / run[f"peak_{unit}_per_second"]
        assert run["share_of_peak"] == pytest.approx(share, rel=1e-4)
    assert found["reload"].keys() == {"seconds", "memcpy_seconds", "times_memcpy"}
    assert len(found["sleep"]) == 5
    if SANITIZED:
        assert "not measurable" in found["memory"]["skipped"]
    else:
        # The gibibyte on which bandwidth is measured must not be counted.
        assert found["memory"]["asleep_bytes"] <= found["memory"]["peak_bytes"]
        assert found["memory"]["peak_bytes"] <= found["memory"]["allowed_bytes"]


def test_the_hash_of_bench_follows_the_weights_alone(moe):
    def logprobs_hash(*flags):
        phase = ["--only", "decode", "--batches", 3, "--decode", 5, "--repeats", 2]
        found = berth_json("bench", moe, *phase, *flags)
        assert not found.keys() & {"memory", "prefill", "reload", "sleep"}
        return found["logprobs_hash"]

    assert logprobs_hash("--threads", 1) == logprobs_hash("--threads", 2)
    assert logprobs_hash("--load-format", "dummy") != logprobs_hash()


@pytest.mark.parametrize(("name", "peak"), [("fp8 block", "float32"), ("gptq", "int8")])
def test_prefill_is_held_to_the_peak_of_its_arithmetic(quantized, name, peak):
    found = berth_json(
        "bench", quantized(name).folder, "--only=prefill", "--prefill=9", "--repeats=1"
    )
    assert found["prefill"]["peak_type"] == peak


def test_bench_prints_a_table(moe):
    flags = ["--only=sleep,reload,prefill", "--prefill=9", "--repeats=1", "--load-format=dummy"]
    labels = re.findall(r"^(.+?)  ", berth("bench", moe, *flags).stdout, re.MULTILINE)
    assert labels == [
        "prefill 9",
        "reload",
        "sleep, level 1",
        "sleep, level 2",
        "hash of the logprobs",
    ]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--only=prefill", "--prefill=4096"], "--prefill is 4096"),
        (["--only=decode", "--batches=8", "--max-num-seqs=4"], "--batches has 8"),
        (["--only=decode", "--batches=64", "--max-total-tokens=256"], "room for 4 tokens"),
        (["--only=decode", "--depth=4095"], "--depth 4095 needs room for 4097"),
    ],
)
def test_bench_refuses_sizes_that_do_not_fit(moe, flags, cause):
    assert cause in berth("bench", moe, *flags, expect=1).stderr
