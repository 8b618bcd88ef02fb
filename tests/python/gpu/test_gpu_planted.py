"""Faults planted in the kernels' sources, which the conformance suite must catch."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support.gpus import environment
from support.native import BUILD, ROOT

pytestmark = [pytest.mark.stand_in, pytest.mark.slow]

# The file, what is replaced by what, the kernel that gets the fault, the part that is run, and
# words of its complaint.
FAULTS = {
    "a missing barrier": (
        "kernels/gemv.cuh",
        (
            "multiply(first + warp_index());\n        block_barrier();",
            "multiply(first + warp_index());",
        ),
        ("gemv_bf16", "linear", "kernel_gemv_bf16, .* race: byte"),
    ),
    "a wrong fragment index": (
        "vendor/device.cuh",
        ('"r"(a[1]), "r"(a[2])', '"r"(a[2]), "r"(a[1])'),
        ("gemv_bf16", "linear", "FAILED linear, .* 1 rows from 0, in a bucket of 1: row 0"),
    ),
    "a wrong descriptor": (
        "vendor/device.cuh",
        ("8 * LINE_BYTES / VEC_BYTES", "0 * LINE_BYTES / VEC_BYTES"),
        ("wide_bf16", "linear", "FAILED linear, .* against the CPU"),
    ),
    "a read past a buffer": (
        "kernels/matmul.cuh",
        ("(column < columns ? column : 0)", "column"),
        ("narrow", "linear", "kernel_narrow, .* out of bounds: it reads"),
    ),
    "a missing wait for a copy": (
        "kernels/attention.cuh",
        ("await_copies<0>();", "await_copies<1>();"),
        ("paged_f16_64", "attention", "kernel_paged_f16_64, .* target of a copy in flight"),
    ),
    "a missing wait for the kernel ahead": (
        "kernels/gemv.cuh",
        ("if (job.chosen_last)\n        await_inputs();", ""),
        ("gemv_bf16", "graphs", "kernel_gemv_bf16, .* before it waits for the kernel ahead"),
    ),
    "a missing wait for a wgmma": (
        "vendor/device.cuh",
        ("wgmma.wait_group.sync.aligned 0", "wgmma.wait_group.sync.aligned 1"),
        ("wide_bf16", "linear", "kernel_wide_bf16, .* wgmma"),
    ),
    "a missing wait for the wgmma before": (
        "kernels/gemm_hopper.cuh",
        ("wgmma_wait_for_earlier();", ""),
        ("wide_bf16", "linear", "kernel_wide_bf16, .* wgmma"),
    ),
    "a partial result read through L1": (
        "kernels/sections.cuh",
        ("load_fresh(next + four)", "next[four]"),
        ("paged_f16_128", "attention", "kernel_paged_f16_128, .* another block of this launch"),
    ),
    "a missing proxy fence": (
        "kernels/gemm_hopper.cuh",
        ("<DEEP_AHEAD - 2>();\n        wgmma_publish();", "<DEEP_AHEAD - 2>();"),
        ("wide_bf16", "linear", "kernel_wide_bf16, .* no proxy fence"),
    ),
}


def cached(name):
    return re.search(rf"^{name}:\w+=(.*)$", (BUILD / "CMakeCache.txt").read_text(), re.M)[1]


def compile_kernel(sources, kernel, options):
    """The PTX of that one alone, which takes nvcc a fifth of the time."""
    nvcc = [cached("CUDAToolkit_NVCC_EXECUTABLE"), "-arch=compute_90a", "--options-file", options]
    nvcc += ["--diag-suppress=177", f"-I{ROOT / 'include'}", f"-I{sources}", "-o", "-"]
    module = sources / "backend/gpu/kernels/kernels.cu"
    text = module.read_text().replace("NVIDIA_KERNELS(DEFINE_KERNEL)", "")
    # Every kernel's name is a macro that drops its row of the list, but for this one's.
    names = re.findall(r"\.entry kernel_(\w+)", options.with_name("compute_90a.ptx").read_text())
    text += "".join(f"#define ONLY_{name}(...)\n" for name in names if name != kernel)
    text += f"#define ONLY_{kernel} DEFINE_KERNEL\n"
    text += "#define CHOOSE(name, ...) ONLY_##name(name, __VA_ARGS__)\nNVIDIA_KERNELS(CHOOSE)\n"
    module.write_text(text)
    ptx = subprocess.run([*nvcc, "-ptx", module], stdout=subprocess.PIPE, text=True, check=True)
    return ptx.stdout[ptx.stdout.index(".visible .entry") :]


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(tmp_path, name):
    path, (sound, faulty), (kernel, part, complaint) = FAULTS[name]
    variables = environment() | {"FAKE_CARD": "h100", "FAKE_KERNELS": str(tmp_path)}
    sources = shutil.copytree(ROOT / "src", tmp_path / "src")
    source = sources / "backend/gpu" / path
    assert source.read_text().count(sound) == 1
    source.write_text(source.read_text().replace(sound, faulty))

    built = Path(cached("BERTH_FATBIN") or BUILD / "gpu/kernels.fatbin").parent
    others = (built / "sm_90.ptx").read_text().replace(f".entry kernel_{kernel}(", ".entry unused(")
    planted = compile_kernel(sources, kernel, built / "nvcc.options")
    (tmp_path / "sm_90.ptx").write_text(others + planted)

    # It would go on after a wrong result, so it is stopped at its first line.
    program = [BUILD / "tests/gpu/operations/gpu_operations", part]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(program, env=variables, **output) as running:
        said = running.stdout.readline()
        running.kill()
    assert re.search(complaint, said)
