"""Engines on a GPU: a real one if BERTH_REAL_GPU is set, and otherwise the stand-in driver's."""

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
ON_GPU = {"device": abi.Device.CUDA, "max_batch_tokens": 64}
GIB = 2**30

# The stand-in plays an H100, and a card whose blocks have only 99 KiB of shared memory.
CARDS = ["real"] if REAL else ["h100", pytest.param("l40s", marks=pytest.mark.slow)]


def on_one_card(card):
    """For a test that is long, and little concerned with the card."""
    return pytest.mark.parametrize("gpu", ["real" if REAL else card], indirect=True)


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


machine = Machine()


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


@pytest.fixture(params=CARDS)
def gpu(request):
    """One GPU. The stand-in must have been given everything back by the test's end."""
    if REAL:
        keep_context()
    else:
        machine.card = request.param.encode()
        set_gpus(1)
    yield
    if not REAL:
        set_gpus(0)
        assert counts().objects == 0


@pytest.fixture
def on_gpu(gpu, request):
    """As `start`, whose engines close before `gpu` looks."""
    start = request.getfixturevalue("start")
    return lambda folder, **options: start(folder, **ON_GPU | options)


def load_four_gpus():
    if not REAL:
        set_gpus(4)
        ctypes.CDLL(str(NCCL_STAND_IN))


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
    return {"LD_LIBRARY_PATH": str(STAND_IN.parent), "FAKE_GPUS": "1", "FAKE_CARD": card}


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
