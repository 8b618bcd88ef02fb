"""Engines on a GPU: a real one if BERTH_REAL_GPU is set, and otherwise the stand-in driver's.

With BERTH_GPU=rocm it is AMD's in every test.
"""

import contextlib
import ctypes
import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from ctypes import byref, c_char_p, c_size_t, c_void_p

import numpy as np
import pytest

from support.engine import tensor_for
from support.models import libraries
from support.native import BUILD, abi

REAL = bool(os.environ.get("BERTH_REAL_GPU"))
STAND_IN = BUILD / "tests" / "gpu" / "driver" / "cuda" / "libcuda.so.1"
NCCL_STAND_IN = STAND_IN.parents[1] / "nccl" / "libnccl.so.2"
HIP_STAND_IN = STAND_IN.parents[1] / "amdhip64" / "libamdhip64.so.7"
RCCL_STAND_IN = STAND_IN.parents[1] / "rccl" / "librccl.so.1"
ALL_ON_ROCM = os.environ.get("BERTH_GPU") == "rocm"
AMD_CARD = "mi300x"
# Its device follows the card of the `gpu` fixture.
ON_GPU = {"device": abi.Device.ROCM if ALL_ON_ROCM else abi.Device.CUDA, "max_batch_tokens": 64}
GIB = 2**30

# The stand-in plays an H100, and a card whose blocks have only 99 KiB of shared memory.
ONLY_CARD = "real" if REAL else AMD_CARD if ALL_ON_ROCM else None
CARDS = [ONLY_CARD] if ONLY_CARD else ["h100", pytest.param("l40s", marks=pytest.mark.slow)]
AND_AMD = [] if ONLY_CARD else [pytest.param(AMD_CARD, marks=pytest.mark.unsanitized)]


def on_one_card(card, *others):
    """For a test that is long, and little concerned with the card."""
    return pytest.mark.parametrize("gpu", [ONLY_CARD or card, *others], indirect=True)


def device_name():
    return ON_GPU["device"].name.lower()


def some(cases, *interpreted):
    """All the cases on a real GPU, and those named on the PTX interpreter, which is slow."""
    assert set(interpreted) <= set(cases)
    return list(cases if REAL else interpreted)


TALLIES = "objects calls failures graphs_made graph_runs early_launches waits bytes_to_device"
TALLIES += " bytes_to_host bytes_by_network unmasked_thread_starts graph_runs_ahead"
TALLIES += " modules_compiled launches_beside_transfers waits_beside_transfers"


class Counts(ctypes.Structure):
    _fields_ = [("mapped_bytes", c_size_t * 8)] + [(name, c_size_t) for name in TALLIES.split()]


class Machine(ctypes.Structure):
    _fields_ = [("gpus", c_size_t), ("size", c_size_t), ("card", c_char_p), ("driver", c_size_t)]


machine = Machine(card=AMD_CARD.encode() if ALL_ON_ROCM else None)


@functools.cache
def stand_in():
    """Once it is loaded, the library finds it by its name."""
    if not STAND_IN.exists():
        pytest.skip("this build has no CUDA")
    with contextlib.suppress(OSError):
        ctypes.CDLL(STAND_IN.name, os.RTLD_NOLOAD)
        pytest.skip("a real driver is loaded already")
    driver = ctypes.CDLL(str(STAND_IN))
    driver.fake_tensor.restype = c_void_p
    return driver


@functools.cache
def hip_stand_in():
    stand_in()
    if not HIP_STAND_IN.exists():
        pytest.skip("this build has no ROCm")
    return ctypes.CDLL(str(HIP_STAND_IN))


@contextlib.contextmanager
def playing(card):
    before = machine.card, ON_GPU["device"]
    if card == AMD_CARD:
        hip_stand_in()
    machine.card = card.encode()
    ON_GPU["device"] = abi.Device.ROCM if card == AMD_CARD else abi.Device.CUDA
    set_gpus(1)
    yield
    machine.card, ON_GPU["device"] = before
    set_gpus(0)


@functools.cache
def keep_context():
    """Otherwise every engine makes a context and destroys it, which takes longer than its test."""
    driver = ctypes.CDLL(STAND_IN.name)
    assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(byref(c_void_p()), 0) == 0


def counts():
    found = Counts()
    stand_in().fake_get_counts(byref(found))
    return found


def set_gpus(count, size=8 * GIB):
    machine.gpus, machine.size = count, size
    stand_in().fake_set_machine(byref(machine))


def one_gpu(request):
    """One GPU. The stand-in must have been given everything back by the test's end."""
    if REAL:
        if not ALL_ON_ROCM:
            keep_context()
        yield
        return
    with playing(request.param):
        yield
    assert counts().objects == 0


gpu = pytest.fixture(one_gpu, params=CARDS, name="gpu")
# A module that imports this has it in place of `gpu`.
gpu_of_each_vendor = pytest.fixture(one_gpu, params=CARDS + AND_AMD, name="gpu")


@pytest.fixture
def on_gpu(gpu, request):
    """As `start`, whose engines close before `gpu` looks."""
    start = request.getfixturevalue("start")
    return lambda folder, **options: start(folder, **ON_GPU | options)


def load_four_gpus():
    if not REAL:
        set_gpus(4)
        for library in [HIP_STAND_IN, RCCL_STAND_IN] if ALL_ON_ROCM else [NCCL_STAND_IN]:
            ctypes.CDLL(str(library))


@pytest.fixture(scope="module")
def with_nccl():
    """Calls a function where each of four ranks has a GPU, or on all the real ones that there are.

    That takes a process of its own, since here torch has loaded the real NCCL."""
    if not REAL:
        stand_in()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), load_four_gpus) as process:
        yield lambda function, *arguments: process.submit(function, *arguments).result()


def environment():
    """For a process of its own to find the GPU."""
    if REAL:
        return {}
    stand_in()
    card = (machine.card or b"h100").decode()
    folder = (HIP_STAND_IN if card == AMD_CARD else STAND_IN).parent
    return {"LD_LIBRARY_PATH": str(folder), "FAKE_GPUS": "1", "FAKE_CARD": card}


@contextlib.contextmanager
def on_device(tensors, index=0):
    """The tensors as a trainer has them: on the GPU, and still being written when it calls."""
    with contextlib.ExitStack() as stack:
        structs, kept = [], []
        for name, array in tensors.items():
            raw = np.concatenate([[np.uint8(0)], array.reshape(-1).view(np.uint8)])  # unaligned
            if REAL:
                torch, _ = libraries()
                kept.append(torch.from_numpy(raw).pin_memory().cuda(index, non_blocking=True))
                address = kept[-1].data_ptr()
            else:
                kept.append(raw)
                arguments = c_void_p(raw.ctypes.data), c_size_t(raw.size), c_size_t(index)
                address = stand_in().fake_tensor(*arguments)
                stack.callback(stand_in().fake_free_tensor, c_void_p(address))
            structs.append(tensor_for(name, array, data=address + 1))
        yield structs
