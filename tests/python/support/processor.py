"""The kernel sets that this processor runs.

Linux says which those are. If Berth were asked, a fault in its detection would skip their tests.
"""

import re
from pathlib import Path

import pytest

CPUINFO = Path("/proc/cpuinfo").read_text()
FLAGS = set(re.search(r"^(?:flags|Features)\s*:(.*)", CPUINFO, re.M)[1].split())

AVX2 = {"avx2", "fma"}
AVX512 = AVX2 | {"avx512bw"}
# These give the reference kernels' bits. Berth prefers them in this order.
EXACT = {
    "avx512-vnni": AVX512 | {"avx512_vnni"},
    "avx512": AVX512,
    "avx2-vnni": AVX2 | {"avx_vnni"},
    "avx2": AVX2,
    "neon-dot": {"asimddp"},
    "neon": {"asimd"},
}
# These round a matmul's inputs to bfloat16.
ROUNDING = {
    "avx512-bf16": EXACT["avx512-vnni"] | {"avx512_bf16"},
    "amx-bf16": EXACT["avx512-vnni"] | {"amx_bf16", "amx_int8"},
}


def available(kernel_sets):
    return [name for name, needed in kernel_sets.items() if needed <= FLAGS]


def portable():
    return [*available(EXACT), "reference"][0]


def fastest():
    gaining = ["amx-bf16", "avx512-bf16"] if "AuthenticAMD" in CPUINFO else ["amx-bf16"]
    return [*(name for name in gaining if name in available(ROUNDING)), portable()][0]


def require(kernels):
    if lacking := (EXACT | ROUNDING)[kernels] - FLAGS:
        pytest.skip(f"/proc/cpuinfo lacks {', '.join(sorted(lacking))}")


def tuned_kernel_sets():
    return available(EXACT) or pytest.skip("/proc/cpuinfo lacks AVX2 and NEON")
