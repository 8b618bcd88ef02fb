"""A trainer's side of the stand-in GPU: its end of NCCL, and memory that it shares by CUDA IPC.

tests/gpu/driver has Berth's side. Tensors are torch's, on the CPU.
"""

import contextlib
import itertools
import os
import secrets
import socket
import struct
from pathlib import Path

import torch
from torch.multiprocessing import reductions

from support.gpus import STAND_IN

NCCL_LIBRARY = STAND_IN.parents[1] / "trainer_nccl" / "libtrainer_nccl.so.2"
NCCL_VERSION = 23007
HELLO, BROADCAST, ALL_REDUCE = range(3)
HEADER = struct.Struct("=4Q")
PATIENCE = 60


def raw(tensor):
    return tensor.detach().contiguous().view(-1).view(torch.uint8).numpy()


class Communicator:
    """Plays every sender of a group. A collective returns only when all receivers have had it, and
    raises ConnectionError if one has aborted."""

    def __init__(self, world_size, senders=1, version=NCCL_VERSION):
        self.world_size, self.senders, self.version = world_size, senders, version
        name = f"berth-nccl-{secrets.token_hex(8)}".encode()
        self.id = name.ljust(128, b"\0")
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind(b"\0" + name)
        self.listener.listen()
        self.listener.settimeout(PATIENCE)
        self.peers, self.sizes = [], []
        self.rank, self.device = 0, torch.device("cpu")

    def join(self):
        ranks = []
        for _ in range(self.world_size - self.senders):
            self.peers.append(self.listener.accept()[0])
            self.peers[-1].settimeout(PATIENCE)
            _, rank, _, world_size = HEADER.unpack(self.peers[-1].recv(HEADER.size))
            assert world_size == self.world_size
            ranks.append(rank)
        assert sorted(ranks) == list(range(self.senders, self.world_size))
        for peer in self.peers:
            with contextlib.suppress(ConnectionError):  # all leave once one has refused the version
                peer.sendall(HEADER.pack(HELLO, 0, self.version, self.world_size))

    def collective(self, kind, root, data):
        for peer in self.peers:
            peer.sendall(HEADER.pack(kind, root, len(data), 0) + bytes(data))
        for peer in self.peers:
            if not peer.recv(1):
                raise ConnectionError("a receiver has aborted")

    def warm_up(self):
        self.collective(ALL_REDUCE, 0, bytes(4))

    def broadcast(self, tensor, src=0, stream=None):
        if tensor.numel():
            self.sizes.append(tensor.nbytes)
            self.collective(BROADCAST, src, raw(tensor))

    def close(self):
        for each in self.listener, *self.peers:
            each.close()


def uuid_of(gpu):
    return f"61616161-6161-6161-6161-6161616161{gpu:02x}"


class Shared:
    """Pickles as torch.multiprocessing pickles a CUDA tensor."""

    def __init__(self, arguments):
        self.arguments = arguments

    def __reduce__(self):
        return reductions.rebuild_cuda_tensor, tuple(self.arguments)


class Exporter:
    """Exports copies of tensors. The counters are in a file that torch itself has made."""

    STORAGE_OFFSET, FIRST_ELEMENT = 512, 3

    def __init__(self):
        storage = torch.UntypedStorage._new_using_filename_cpu(10000 * 8)
        self.counter_file = storage._share_filename_cpu_()[1]
        self.counters = torch.empty(0, dtype=torch.int64).set_(storage).zero_()
        self.numbers, self.files = itertools.count(), []
        self.passed_event = self.new_file(b"passed")

    def new_file(self, content):
        path = Path(f"/dev/shm/berth-test-{os.getpid()}-{secrets.token_hex(6)}")
        path.write_bytes(content)
        self.files.append(path)
        return path

    def fill(self, tensor, path):
        with path.open("r+b") as file:
            file.seek(self.STORAGE_OFFSET + self.FIRST_ELEMENT * tensor.element_size())
            file.write(raw(tensor))

    def arguments(self, tensor, gpu=0, event=None):
        """Those of rebuild_cuda_tensor. The tensor is inside its storage, and that inside its
        allocation, which is files[-1]."""
        head = [torch.Tensor, tensor.size(), tensor.stride()]
        kind = [torch.storage.TypedStorage, tensor.dtype, gpu]
        if tensor.numel() == 0:
            return [*head, 0, *kind, None, 0, 0, False, None, 0, None, None]
        path, number = self.new_file(b""), next(self.numbers)
        self.fill(tensor, path)
        self.counters[number] = 1
        handle = b"\3c" + (bytes([gpu]) + f"/{path.name}".encode()).ljust(64, b"\0")
        storage = [handle, path.stat().st_size - self.STORAGE_OFFSET, self.STORAGE_OFFSET]
        event_handle = f"/{(event or self.passed_event).name}".encode().ljust(64, b"\0")
        ending = [False, self.counter_file, number, event_handle, True]
        return [*head, self.FIRST_ELEMENT, *kind, *storage, *ending]

    def unreleased(self):
        return int(self.counters.count_nonzero())

    def close(self):
        for path in self.files:
            with contextlib.suppress(FileNotFoundError):
                path.unlink()
