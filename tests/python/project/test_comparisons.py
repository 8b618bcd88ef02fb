"""What bench/compare.py and bench/accuracy.py do without a peer."""

import json
import subprocess

import accuracy
import compare
import convert
import gguf
import make_shape
import numpy as np
import peers
import pytest
from support.native import COMMAND

TINY = make_shape.BENCHMARK | {
    "vocab_size": 96,
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "num_experts": 16,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
}


@pytest.fixture(scope="module")
def shape(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shape")
    make_shape.write_folder(folder, TINY, 0)
    return folder


def side(name, speeds, has_targets=True, **fields):
    runs = [compare.Run(speed, **{"bits": 4.5} | fields) for speed in speeds]
    return compare.Side(name, None, has_targets, runs)


def test_a_gguf_file_holds_the_folders_values(shape, tmp_path):
    from safetensors.torch import load_file

    convert.write_gguf(shape, tmp_path / "model.gguf")
    source = load_file(shape / "model.safetensors")
    found = {
        tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type)
        for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors
    }
    for values, name in [
        (found["blk.1.ffn_up_exps.weight"][11], "model.layers.1.mlp.experts.11.up_proj"),
        (found["blk.0.ffn_gate_inp.weight"], "model.layers.0.mlp.gate"),
        (found["blk.1.attn_k_norm.weight"], "model.layers.1.self_attn.k_norm"),
        (found["output.weight"], "lm_head"),
    ]:
        np.testing.assert_array_equal(values, source[f"{name}.weight"].float().numpy())
    sizes = convert.measure_gguf(tmp_path / "model.gguf")
    assert sizes.parameters == sum(tensor.numel() for tensor in source.values())
    assert (sizes.experts, sizes.unread) == (2 * 16 * 3 * 256 * 128 * 2, 96 * 256 * 2)


def test_tokens_that_are_not_random_or_not_run_are_unfair():
    distinct = len(set(np.random.default_rng(0).integers(16384, size=4224)))
    peers.check_tokens(f"loading\nspy: 4224 tokens, {distinct} distinct\n", 4224, 16384)
    for log, cause in [
        ("spy: 4224 tokens, 1 distinct", "not random"),
        ("spy: 4096 tokens, 3600 distinct", "4096 tokens of 4224"),
        ("", "0 tokens of 4224"),
    ]:
        with pytest.raises(peers.Unfair, match=cause):
            peers.check_tokens(log, 4224, 16384)


def test_a_peer_without_the_machines_instructions_is_noticed():
    cpuinfo = "flags : sse2 avx avx2 fma"
    assert peers.missing_instructions(cpuinfo, "AVX2 = 1 | AVX512 = 0 | FMA = 1") == []
    assert peers.missing_instructions(cpuinfo, "AVX = 1 | AVX2 = 0 | ARM_FMA = 1") == [
        "AVX2",
        "FMA",
    ]


def test_a_ratio_is_the_median_of_each_rounds():
    berth, peer = side("Berth", [30, 10, 22]), side("ik", [20, 10, 11])
    assert compare.judge(peer, berth, 1.5) == (True, "1.50 (1.00 to 2.00)", "1.5: met")
    assert compare.judge(peer, berth, 1.6) == (False, "1.50 (1.00 to 2.00)", "1.6: MISSED")
    assert compare.judge(peer, berth, 1.6, at_limit=True)[::2] == (True, "1.6: met")


@pytest.mark.parametrize(
    ("fields", "cause"), [({"experts": 8}, "reached 8 experts"), ({"bits": 5.1}, "5.10 bits")]
)
def test_unequal_work_gets_no_ratio(fields, cause):
    berth = side("Berth", [90], experts=111)
    passed, ratio, target = compare.judge(side("ik", [10], **fields), berth, 1)
    assert (passed, target) == (False, "")
    assert ratio.startswith("NOT FAIR") and cause in ratio


def test_engines_take_turns_and_an_unfair_one_drops_out():
    def cheat():
        raise peers.Unfair("one token")

    sides = [compare.Side("a", float), compare.Side("cheat", cheat), compare.Side("b", float)]
    assert "".join(each.name for each in compare.alternate(sides, 3)) == "abbaab"
    assert compare.judge(sides[1], sides[0], 1) == (False, "NOT FAIR: one token", "")


def test_an_interrupted_file_is_not_kept(tmp_path):
    def fail(path):
        path.write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        peers.cached(tmp_path / "file", fail)
    assert not list(tmp_path.iterdir())


def test_bench_counts_a_steps_experts_and_bytes_as_the_comparison_does(shape):
    words = [COMMAND, "bench", shape, "--json", "--only=decode", "--repeats=1"]
    flags = ["--batches=1,6", "--depth=600", "--decode=40"]
    printed = subprocess.run([*words, *flags], capture_output=True, check=True)
    single, batch, deep = json.loads(printed.stdout)["decode"]
    assert single["experts_reached"] == deep["experts_reached"] == 2
    assert batch["experts_reached"] == pytest.approx(16 * (1 - (14 / 16) ** 6), rel=0.1)
    assert (deep["batch"], deep["depth"], deep["tokens"]) == (1, 600, 40)
    for run in single, batch, deep:
        row = compare.Row("", run["batch"], run["depth"], run["tokens"], {})
        sizes = convert.measure_folder(shape, 2)
        expected = compare.step_bytes(TINY, row, sizes, run["experts_reached"])
        steps = run["tokens_per_second"] / run["batch"]
        assert run["bytes_per_second"] / steps == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("family", ["glm4_moe_lite", "gpt_oss"])
def test_so_it_does_with_a_latent_cache_or_a_window(family, tmp_path):
    sizes = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 2, "intermediate_size": 64}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 8, "moe_intermediate_size": 32}
    make_shape.write_folder(tmp_path, make_shape.SHAPES[family] | sizes | {"q_lora_rank": 32}, 0)
    words = [COMMAND, "bench", tmp_path, "--json", "--only=decode", "--repeats=1"]
    flags = ["--batches=1", "--depth=600", "--decode=8"]
    printed = subprocess.run([*words, *flags], capture_output=True, check=True)
    deep = json.loads(printed.stdout)["decode"][-1]
    convert.write_gguf(tmp_path, tmp_path / "model.gguf")
    sizes = convert.measure_folder(tmp_path, 2)
    assert convert.measure_gguf(tmp_path / "model.gguf").parameters == sizes.parameters
    row, config = compare.Row("", 1, 600, 8, {}), convert.read_config(tmp_path)
    expected = compare.step_bytes(config, row, sizes, deep["experts_reached"])
    assert deep["bytes_per_second"] / deep["tokens_per_second"] == pytest.approx(expected, rel=0.05)


def test_the_divergence_is_bounded_from_below_and_exact_over_every_token():
    import torch

    random = np.random.default_rng(0)
    logits = 4 * random.standard_normal((50, 300))
    moved = logits + 0.3 * random.standard_normal(logits.shape)
    p, q = (torch.distributions.Categorical(logits=torch.tensor(x)) for x in (logits, moved))
    exact = torch.distributions.kl_divergence(p, q).mean().item()
    reference = accuracy.log_softmax(logits)
    few, many, every = (accuracy.score_whole(reference, moved, top) for top in (3, 100, 300))
    assert few.divergence < many.divergence < exact < 1.01 * many.divergence
    assert [few.whole_divergence, every.divergence] == pytest.approx([exact, exact], rel=1e-4)
    assert few.agreement == np.mean(logits.argmax(1) == moved.argmax(1)) < 1
    kept = p.probs.gather(1, q.probs.topk(3).indices).sum(1).mean().item()
    assert few.remainder == pytest.approx(1 - kept)


def test_the_error_of_a_ratio_matches_its_scatter():
    random = np.random.default_rng(0)
    hardness = random.uniform(1, 3, (2000, 16))
    ours, theirs = (k * hardness * random.normal(1, 0.1, hardness.shape) for k in (3, 2))
    ratios, errors = np.array(list(map(accuracy.ratio_and_error, ours, theirs))).T
    assert ratios.mean() == pytest.approx(1.5, rel=0.01)
    assert errors.mean() == pytest.approx(ratios.std(), rel=0.1)


def test_a_divergence_passes_only_if_it_is_small_and_its_bound_as_tight():
    def scores(divergence, remainder):
        return np.array([accuracy.Score(divergence * k, np.nan, remainder, 0.9) for k in (1, 3)])

    peer = scores(0.1, 0.02)
    assert accuracy.judge(scores(0.105, 0.02), peer) == (True, "1.05 ± 0.00 (meets 1.1)")
    assert accuracy.judge(scores(0.12, 0.02), peer) == (False, "1.20 ± 0.00 (MISSES 1.1)")
    passed, verdict = accuracy.judge(scores(0.05, 0.03), peer)
    assert not passed and verdict.startswith("NOT FAIR")
