"""What inspecting says of a config, against transformers and against the engine that it opens."""

import math
import shutil

import numpy as np
import pytest
from support.checkpoints import read_json
from support.command import berth_json
from support.engine import Dtype, inspect
from support.models import FAMILIES, libraries
from support.native import Status, abi
from support.traffic import SMALL, refused

# Total and active parameters as their names or model cards round them, in billions.
SUPPORTED = {
    "Qwen--Qwen3-0.6B": (0.6, 0.6),
    "Qwen--Qwen3-8B": (8.2, 8.2),
    "Qwen--Qwen3-30B-A3B": (30.5, 3.3),
    "Qwen--Qwen3-30B-A3B-Instruct-2507": (30.5, 3.3),
    "Qwen--Qwen3-235B-A22B": (235, 22),
    "Qwen--Qwen3-Coder-480B-A35B-Instruct": (480, 35),
    "mistralai--Mixtral-8x7B-v0.1": (46.7, 12.9),
}
# Their format, and the bytes of each weight of an expert.
LARGE = {
    "deepseek-ai--DeepSeek-R1": ("fp8", 1 + 4 / 128),
    "nvidia--Qwen3-235B-A22B-NVFP4": ("ModelOpt NVFP4", 1 / 2 + 1 / 16),
    "openai--gpt-oss-20b": ("MXFP4", 1 / 2 + 1 / 32),
    "zai-org--GLM-5": ("none", 2),
}


@pytest.fixture
def published(public_data, tmp_path, name):
    shutil.copy(public_data / "configs" / f"{name}.json", tmp_path / "config.json")
    for side_file in (public_data / "configs").glob(f"{name}.*.json"):
        shutil.copy(side_file, tmp_path / side_file.name.removeprefix(f"{name}."))
    return tmp_path


def transformers_parameters(folder):
    torch, transformers = libraries()
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        return transformers.AutoModelForCausalLM.from_config(config).num_parameters()


@pytest.mark.parametrize("name", SUPPORTED)
def test_a_published_config_has_its_published_size(published, name):
    info = inspect(published)
    assert info.parameters == transformers_parameters(published)
    billions = info.parameters / 1e9, info.active_parameters / 1e9
    assert billions == pytest.approx(SUPPORTED[name], rel=0.02)
    assert (info.dtype, info.kv_dtype) == (Dtype.BFLOAT16, Dtype.FLOAT16)
    assert 2 * info.parameters <= info.weights_bytes < 2.02 * info.parameters
    assert info.kv_bytes <= 2 * 2**30
    assert info.max_model_len == min(info.trained_model_len, info.max_total_tokens)


@pytest.mark.parametrize(
    ("name", "state_mib"),
    [
        ("Qwen--Qwen3.5-35B-A3B", 63),
        ("Qwen--Qwen3-Next-80B-A3B", 75),
        ("Qwen--Qwen3-VL-30B-A3B-Instruct", 0),
    ],
)
def test_a_published_hybrid_or_multimodal_config_has_its_language_models_size(published, state_mib):
    torch, transformers = libraries()
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(published).get_text_config()
        layers = transformers.AutoModel.from_config(config).num_parameters()
    info = inspect(published)
    assert info.parameters == layers + config.vocab_size * config.hidden_size
    assert round(info.state_bytes / 2**20) == state_mib


@pytest.mark.parametrize("name", ["Qwen--Qwen3-30B-A3B-FP8"])
def test_a_published_fp8_config_takes_a_byte_a_weight_and_its_scales(published):
    info = inspect(published)
    floats = 2 * info.vocabulary * info.hidden_size + info.layers * info.experts * info.hidden_size
    expected = 2 * floats + (info.parameters - floats) * (1 + 4 / 128)
    assert (info.quantization, info.weights_bytes) == (b"fp8", pytest.approx(expected, rel=1e-3))


@pytest.mark.parametrize("name", LARGE)
def test_a_published_config_is_sized_for_any_number_of_ranks(published, name):
    config, whole = read_json(published / "config.json"), inspect(published)
    biases = sum(whole.has_experts) * whole.experts * ("topk_method" in config)  # no parameters
    assert whole.parameters == transformers_parameters(published) + biases
    weights = (
        3 * whole.hidden_size * config.get("moe_intermediate_size", config["intermediate_size"])
    )
    assert whole.quantization.decode() == LARGE[name][0]
    assert whole.expert_bytes == pytest.approx(weights * LARGE[name][1], rel=0.01)
    for ranks in (3, 8, 64):
        info = berth_json("inspect", published, "--ranks", ranks)
        elsewhere = whole.experts - math.ceil(whole.experts / ranks)
        spared = sum(whole.has_experts) * elsewhere * whole.expert_bytes
        assert info["weights_bytes"] == whole.weights_bytes - spared


@pytest.mark.parametrize("name", ["deepseek-ai--DeepSeek-V4-Flash"])
def test_a_published_config_that_berth_does_not_run_is_refused_by_name(published):
    with refused(Status.UNSUPPORTED, "deepseek_v4"):
        inspect(published)


@pytest.mark.parametrize("family", FAMILIES)
def test_inspecting_tells_what_opening_will_give(models, start, family):
    expected, found = inspect(models(family), **SMALL), start(models(family)).info
    assert (found.family.decode(), found.vocabulary, found.layers) == (family, 307, 3)
    for field, _ in abi.Info._fields_:
        same = np.array_equal(getattr(found, field), getattr(expected, field))
        assert same or field == "available_bytes", field
