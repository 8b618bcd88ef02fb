"""Servers on the stand-in GPUs, and new weights for each test to send them."""

import contextlib
import itertools

import numpy as np
import pytest
from support.checkpoints import read_tensors

SEEDS = itertools.count()


@pytest.fixture(scope="session")
def tiny(models):
    """One layer, since the kernels that pack it are interpreted."""
    return models(dtype="bfloat16", num_hidden_layers=1, num_experts=4, vocab_size=272)


class Weights:
    """Values that no test has had, and what a fresh engine makes of them."""

    def __init__(self, folder):
        from support.weight_senders import checksum_of, to_torch

        random = np.random.default_rng(next(SEEDS))
        self.arrays = {
            name: array ^ random.integers(0, 64, array.shape, np.uint16)
            for name, array in read_tensors(folder).items()
        }
        self.tensors, self.checksum = to_torch(self.arrays), checksum_of(folder, self.arrays)


@pytest.fixture
def new(tiny):
    return Weights(tiny)


@pytest.fixture
def newer(tiny):
    return Weights(tiny)


@pytest.fixture(scope="session")
def gpu_servers(tiny):
    from support.weight_senders import gpu_server

    with contextlib.ExitStack() as stack:
        started = {}

        def get(ranks):
            if ranks not in started:
                started[ranks] = stack.enter_context(gpu_server(tiny, ranks=ranks))
            return started[ranks]

        yield get


def serving(server, tiny):
    """Whatever a test leaves behind, the next finds the server serving."""
    yield server
    for path in "/berth/abandon_update", "/shutdown_weight_transfer_engine", "/wake_up", "/resume":
        server.request("POST", path, {})
    if server.status()["state"] != "serving":
        server.post("/update_weights_from_disk", {"model_path": str(tiny)})


@pytest.fixture
def one(gpu_servers, tiny):
    """A server with one rank."""
    yield from serving(gpu_servers(1), tiny)


@pytest.fixture
def two(gpu_servers, tiny):
    yield from serving(gpu_servers(2), tiny)


@pytest.fixture
def exporter():
    from support.trainer_gpu import Exporter

    with contextlib.closing(Exporter()) as made:
        yield made
