"""The GPU's benchmark counts rightly, on the stand-in driver. Its times mean nothing there."""

import json
import subprocess

import gpu as benchmark
import pytest
from gpu_kernels import MODELS, step_lines, write_layers
from support.checkpoints import write_json
from support.command import ENVIRONMENT
from support.engine import inspect
from support.gpus import GIB, environment, machine, set_gpus
from support.native import BUILD, abi

# Every width is whole panels and chunks, so that no padding is counted.
SHAPE = json.loads(benchmark.TINY_SHAPE.read_text())
SHAPE |= {"num_hidden_layers": 3, "moe_intermediate_size": 64}


def bench_kernels(folder, *flags, **variables):
    command = [BUILD / "bench_kernels", folder, "--flush=1", *flags]
    variables = ENVIRONMENT | environment() | variables
    return subprocess.run(command, env=variables, capture_output=True, text=True)


def steps_of(folder, steps, *flags, **variables):
    done = bench_kernels(folder, "--steps", steps, "--repeats=0", *flags, **variables)
    assert done.returncode == 0, done.stderr
    return [json.loads(line)["kernels"] for line in done.stdout.splitlines()[1:]]


def total(kernels, key, *operations):
    chosen = [each for each in kernels if each["layers"] and each["operation"] in operations]
    return sum(each[key] for each in chosen)


@pytest.fixture(scope="module")
def shape(tmp_path_factory):
    return write_json(tmp_path_factory.mktemp("shape") / "config.json", SHAPE).parent


@pytest.fixture(scope="module")
def reports(shape):
    return dict(zip(["one", "tail", "prompt"], steps_of(shape, "1@0,1@99+2@9,20"), strict=True))


MATMULS = "qkv", "output", "router", "experts up", "experts down"


@pytest.mark.parametrize(
    ("step", "rows", "wanted", "positions"),
    [("one", 1, 1, 1), ("tail", 3, 3, 100 + 2 * 10), ("prompt", 20, 1, 20 * 21 // 2)],
)
def test_the_flops_are_those_that_the_engine_counts(shape, reports, step, rows, wanted, positions):
    info, kernels = inspect(shape), reports[step]
    head = sum(each["flops"] for each in kernels if each["operation"] == "head")
    assert head == wanted * 2 * info.vocabulary * info.hidden_size
    for_a_token = info.layers * total(kernels, "flops", *MATMULS) / rows + head / wanted
    assert for_a_token == info.token_flops + info.logits_flops
    assert info.layers * total(kernels, "flops", "attention") == positions * info.position_flops
    assert {each["layers"] for each in kernels} == {0, info.layers - 1}


def test_the_bytes_follow_the_routing_and_the_depth(shape, reports):
    hidden, width, chosen = 64, 64, SHAPE["num_experts_per_tok"]
    one, prompt = (
        next(each for each in reports[step] if each["operation"] == "experts down")
        for step in ("one", "prompt")
    )
    assert one["experts"] == chosen < prompt["experts"] <= SHAPE["num_experts"]
    matrix, combining = hidden * width * 2, hidden * (2 * chosen + 2 * 4)
    assert one["bytes"] - combining == chosen * (matrix + 4 * width + 2 * hidden)
    assert prompt["bytes"] == prompt["experts"] * matrix + 20 * chosen * (2 * width + 2 * hidden)
    keys_and_values, queries_and_outputs = 2 * 32 * 2, 2 * 2 * 32 * 4
    expected = 120 * keys_and_values + 3 * queries_and_outputs
    assert total(reports["tail"], "bytes", "attention") == expected


H100_PROCESSORS = 132
REAL_STEPS = ["1@512", "8@512", "9@512", "32@512", "64@512", "256@512", "1@32000+63@512"]


@pytest.fixture(scope="module")
def real_layer(tmp_path_factory):
    """The kernels of a layer of Qwen3-30B-A3B on an H100, by step and by operation."""
    folder = tmp_path_factory.mktemp("real")
    write_layers(folder, MODELS["Qwen3-30B-A3B"], 1)  # in decode the last is like the rest
    found = steps_of(folder, ",".join(REAL_STEPS), "--dry", FAKE_CARD="h100")
    return {
        step: [each for each in kernels if each["layers"]]
        for step, kernels in zip(REAL_STEPS, found, strict=True)
    }


def main_kernel(kernels, operation):
    return [each for each in kernels if each["operation"] == operation][-1]


@pytest.mark.stand_in
@pytest.mark.unsanitized
class TestARealLayer:
    def test_one_row_takes_at_most_seven_kernels(self, real_layer):
        kernels = real_layer["1@512"]
        assert len(kernels) <= 7 and {*MATMULS, "attention"} <= {e["operation"] for e in kernels}

    @pytest.mark.parametrize("step", REAL_STEPS[1:])
    @pytest.mark.parametrize("operation", ["attention", "experts up", "experts down"])
    def test_from_eight_rows_every_multiprocessor_has_work(self, real_layer, step, operation):
        kernel = main_kernel(real_layer[step], operation)
        assert min(kernel["blocks"], kernel["tasks"]) >= H100_PROCESSORS

    @pytest.mark.parametrize("step", ["9@512", "32@512"])
    def test_up_to_32_rows_a_dense_matmul_has_a_task_for_16_outputs(self, real_layer, step):
        tasks = [main_kernel(real_layer[step], name)["tasks"] for name in ("qkv", "output")]
        assert tasks == [(32 + 2 * 4) * 128 // 16, 2048 // 16]

    def test_one_long_sequence_is_shared_out(self, real_layer):
        attention = main_kernel(real_layer["1@32000+63@512"], "attention")
        assert attention["kv_tiles"] == 4 * (32000 // 64 + 1 + 63 * (512 // 64 + 1))
        assert attention["most_kv_tiles"] <= 2 * attention["kv_tiles"] / H100_PROCESSORS


@pytest.mark.parametrize(
    ("model", "fused"),
    [
        ("Qwen3.5-35B-A3B", {"discretize", "route", "combine"}),
        ("GLM-4.7-Flash", {"route", "combine"}),
    ],
)
def test_recurrent_and_latent_layers_run_and_are_fused_too(tmp_path, model, fused):
    config = benchmark.tiny_version(MODELS[model]) | {"num_hidden_layers": 3}
    one, many = steps_of(write_json(tmp_path / "config.json", config).parent, "1@9,2@9+38")
    operations = [{each["operation"] for each in kernels} for kernels in (one, many)]
    assert operations[1] - operations[0] - {"experts", "gate"} == fused


def test_quantized_weights_take_other_kernels_and_fewer_bytes(shape, reports):
    (kernels,) = steps_of(shape, "1@0", "--quantization=int4")
    assert "gemv_int4" in {each["kernel"] for each in kernels}
    assert total(kernels, "bytes", "qkv") < total(reports["one"], "bytes", "qkv") / 2


@pytest.mark.stand_in
def test_the_kernels_are_those_that_the_card_gets(shape, gpu):
    """160 rows take wide tiles of experts, with as many stages as the card has room for."""
    (kernels,) = steps_of(shape, "160")
    (down,) = (each for each in kernels if each["operation"] == "experts down")
    kib = {b"h100": 227, b"l40s": 96}[machine.card]
    assert down["kernel"] == "wide_bf16" and down["shared_bytes"] == kib * 1024
    assert 32 < down["registers"] <= 255


@pytest.mark.parametrize("steps", ["0", "1@", "1,", "2@3@4", "1+1+1+1+1", "1@99999999999", "257@1"])
def test_a_step_that_makes_no_sense_is_refused(shape, steps):
    done = bench_kernels(shape, "--steps", steps, "--repeats=0")
    assert done.returncode == 1 and "step" in done.stderr


def test_the_floor_is_the_larger_of_the_two_times():
    card = {"layers": 2, "read_bandwidth": 1e12, "matrix_peak": 1e14}
    kernel = {"operation": "qkv", "kernel": "wide", "layers": 2, "experts": 0, "seconds": 40e-6}
    kernel |= {"blocks": 80, "threads": 256, "shared_bytes": 2048, "registers": 200, "tasks": 80}
    kernels = [kernel | {"bytes": 1e7, "flops": 1e8}, kernel | {"bytes": 1e7, "flops": 3e9}]
    step = {"step": "8", "rows": 8, "kernels": kernels, "layer_seconds": 50e-6}
    assert [line.split()[-3:] for line in step_lines(step, card, False)[1:]] == [
        ["40.0", "10.0", "25%"],
        ["40.0", "30.0*", "75%"],
        ["80.0", "40.0", "50%"],
        ["50.0", "40.0", "80%"],
    ]


@pytest.mark.stand_in
@pytest.mark.parametrize("gib", [79.1, 44.3, 22, 7.6])
def test_a_smaller_card_gets_fewer_layers_and_is_told(gpu, tmp_path, capsys, gib):
    """An H100, an L40S, an A10 and an RTX 3070, with the KV of 256 sequences at depth 512."""
    set_gpus(1, int(gib * GIB))
    options = {"device": abi.Device.CUDA, "gpu_memory_utilization": 1.0}
    benchmark.write_what_fits(
        tmp_path, MODELS["Qwen3-30B-A3B"], options | {"max_total_tokens": 256 * 576}
    )
    layers = inspect(tmp_path).layers
    layer, vocabulary = 2 * 623e6 + 256 * 576 * 2048, 2 * 2 * 151936 * 2048  # their bytes
    left = gib - (layers * layer + vocabulary) / GIB
    assert left > 2 and (layers == 48 if gib > 79 else left < 5)
    assert (f"{layers} of 48 layers" in capsys.readouterr().out) == (gib < 79)
