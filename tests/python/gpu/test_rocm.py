"""What is ROCm's own. The families and the lifecycle have their tests beside CUDA's."""

import importlib.util
import subprocess
from pathlib import Path

import pytest
from berth import LLM
from support.gpus import AMD_CARD, on_one_card
from support.models import libraries
from support.native import ROOT, abi

pytestmark = [pytest.mark.stand_in, pytest.mark.unsanitized]


def test_what_berth_declares_of_hip_has_the_abi_of_its_headers():
    if not (triton := importlib.util.find_spec("triton")):
        pytest.skip("HIP's headers come with the triton package")
    headers = Path(triton.origin).parent / "backends" / "amd" / "include"
    command = ["c++", "-std=c++17", "-fsyntax-only", "-isystem", headers, "-I", ROOT / "src"]
    subprocess.run([*command, ROOT / "tests/gpu/driver/declarations.cpp"], check=True)


@on_one_card(AMD_CARD)
def test_cuda_means_amds_gpu_where_pytorch_calls_it_that(model_a, gpu, monkeypatch):
    monkeypatch.setattr(libraries()[0].version, "hip", "7.1.25424")
    with LLM(model_a, device="cuda", max_total_tokens=64, max_num_batched_tokens=2) as llm:
        assert llm._info.device == abi.Device.ROCM
