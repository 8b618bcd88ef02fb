"""Trainers that send weights as vLLM's, SGLang's, prime-rl's and SkyRL's clients do, over torch's
real store. tests/python/sync/test_own_code.py has those projects' own code do the same."""

import base64
import contextlib
import ctypes
import dataclasses
import datetime
import os
import pickle
import socket
import sys

import numpy as np
import torch
import torch.distributed as dist

from support.gpus import NCCL_STAND_IN, RCCL_STAND_IN, device_name, environment
from support.native import ROOT
from support.server import Server
from support.traffic import small_engine
from support.trainer_gpu import NCCL_LIBRARY, PATIENCE, Communicator, Shared, raw, uuid_of

LOOPBACK = "127.0.0.1"
# What the package's `berth serve` sets up, for a server from the build.
WITH_RELAY = {"BERTH_PYTHON": sys.executable, "GLOO_SOCKET_IFNAME": "lo"}
WITH_RELAY["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(ROOT / "python"), os.getenv("PYTHONPATH")])
)


def gpu_server(folder, *flags, ranks=1, by_mpi=False):
    """Threads have a stand-in GPU each. Processes share one, since its NCCL is between threads."""
    variables = environment() | {"FAKE_GPUS": "1" if by_mpi else str(ranks)}
    variables["LD_LIBRARY_PATH"] += os.pathsep + str(
        (RCCL_STAND_IN if device_name() == "rocm" else NCCL_STAND_IN).parent
    )
    flags = [
        f"--device={device_name()}",
        "--max-num-batched-tokens=8",
        "--max-total-tokens",
        64,
        *flags,
    ]
    flags += [] if by_mpi else ["--tensor-parallel-size", ranks]
    return Server(
        folder,
        "--nccl-library",
        NCCL_LIBRARY,
        '--weight-transfer-config={"packed_layout": "chunks"}',
        *flags,
        environment=variables,
        ranks=ranks if by_mpi else 1,
    )


def to_torch(arrays):
    def convert(array):
        if array.dtype == np.uint16:
            return torch.from_numpy(array.view(np.int16).copy()).view(torch.bfloat16)
        tensor = torch.from_numpy(array.copy())
        return tensor.view(torch.float8_e4m3fn) if array.dtype == np.uint8 else tensor

    return {name: convert(array) for name, array in arrays.items()}


def checksum(server):
    return server.post("/weights_checker", {})["per_engine_checksum"]


def checksum_of(folder, arrays=None):
    """Of a fresh engine on the CPU, which is given any arrays in one plain call."""
    with small_engine(folder) as engine:
        if arrays:
            engine.update(arrays)
        return f"{engine.digest():016x}"


def logprobs(server, count=4):
    body = {"input_ids": [3, 1], "sampling_params": {"max_new_tokens": count, "temperature": 0}}
    details = server.post("/generate", body | {"return_logprob": True})["meta_info"]
    return details["output_token_logprobs"]


def condition(server):
    status = server.status()
    return status["state"], status["weight_version"]


def succeeds(response):
    assert response.status == 200, response.text


def fails(response, status, *words):
    assert response.status == status, response.text
    assert all(word in response.text for word in words), response.text


@contextlib.contextmanager
def joined(trainer, **info):
    with trainer:
        succeeds(trainer.init(**info))
        yield trainer


@contextlib.contextmanager
def update(server, version=None):
    server.post("/start_weight_update", {})
    yield
    server.post("/finish_weight_update", {"weight_version": version})


def listing(tensors, dtypes_key="dtype_names"):
    return {
        "names": list(tensors),
        dtypes_key: [str(each.dtype).removeprefix("torch.") for each in tensors.values()],
        "shapes": [list(each.shape) for each in tensors.values()],
    }


def encoded(value):
    return base64.b64encode(pickle.dumps(value)).decode()


# ---- Framings: the tensors that a sender broadcasts


def flattened(tensors):
    return torch.from_numpy(np.concatenate([raw(each) for each in tensors.values()]))


def packed_buckets(tensors, size):
    bucket = {}
    for name, tensor in tensors.items():
        bucket[name] = tensor
        if sum(each.nbytes for each in bucket.values()) > size:
            yield flattened(bucket)
            bucket = {}
    if bucket:
        yield flattened(bucket)


def packed_chunks(tensors, size):
    """Each chunk, with the tensors that start in it."""
    size, stream, spans = size // 16 * 16, bytearray(), {}
    for name, tensor in tensors.items():
        stream += b"\xff" * (-len(stream) % 16)
        spans[name] = len(stream), len(stream) + tensor.nbytes
        stream += bytes(raw(tensor))
    for start in range(0, len(stream), size):
        end = max(min(last, start + size) for first, last in spans.values() if first < start + size)
        starting = {name: tensors[name] for name in spans if 0 <= spans[name][0] - start < size}
        yield torch.frombuffer(stream[start:end], dtype=torch.uint8), starting


# ---- Groups


class UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_byte * 128)]


class Trainer:
    """Its store listens only after the init call has been sent, and waits for every rank."""

    def __init__(self, server, senders=1, **nccl):
        self.server, self.senders = server, senders
        self.world_size = senders + server.get("/get_world_size")["world_size"]
        self.nccl = Communicator(self.world_size, senders, **nccl)
        self.socket = socket.socket()
        self.socket.bind((LOOPBACK, 0))
        self.port, self.store = self.socket.getsockname()[1], None

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.die()

    def open_store(self):
        self.socket.listen()
        workers = self.world_size - self.senders + 1
        timeout = datetime.timedelta(seconds=PATIENCE)
        options = {"master_listen_fd": self.socket.detach()}
        self.store = dist.TCPStore(LOOPBACK, self.port, workers, True, timeout, **options)

    def die(self):
        self.store = None
        self.socket.close()
        self.nccl.close()

    def send(self, path, body, broadcasts, src=0):
        """Like most senders, it looks at the reply only after its broadcasts."""
        call = self.server.send("POST", path, body)
        with contextlib.suppress(ConnectionError):
            for tensor in broadcasts:
                self.nccl.broadcast(tensor, src)
        return call.response()


class VllmTrainer(Trainer):
    def meet(self, path, body):
        call = self.server.send("POST", path, body)
        self.open_store()
        self.store.set("broadcast_from/0/0", pickle.dumps(UniqueId.from_buffer_copy(self.nccl.id)))
        return self.form(call)

    def form(self, call):
        self.nccl.join()
        with contextlib.suppress(ConnectionError):
            self.nccl.warm_up()
        return call.response()

    def init(self, by_id=False, **info):
        info |= {"rank_offset": self.senders, "world_size": self.world_size}
        path = "/init_weight_transfer_engine"
        if by_id:
            info["nccl_unique_id_b64"] = base64.b64encode(self.nccl.id).decode()
            return self.form(self.server.send("POST", path, {"init_info": info}))
        info |= {"master_address": LOOPBACK, "master_port": self.port}
        return self.meet(path, {"init_info": info})

    def update(self, tensors, broadcasts=None, **info):
        body = {"update_info": listing(tensors) | info}
        sent = tensors.values() if broadcasts is None else broadcasts
        return self.send("/update_weights", body, sent, info.get("src", 0))


class PrimeTrainer(VllmTrainer):
    def init(self):
        body = {"host": LOOPBACK, "port": self.port, "rank_offset": 0, "timeout": 60}
        return self.meet("/init_broadcaster", body | {"inference_world_size": self.world_size - 1})

    @staticmethod
    def broadcasts(layers):
        yield torch.tensor([len(layers)])
        for layer in layers:
            by_dtype = {}
            for name, tensor in layer.items():
                by_dtype.setdefault(tensor.dtype, {})[name] = tensor
            described = {
                dtype: [(name, each.shape, each.numel()) for name, each in tensors.items()]
                for dtype, tensors in by_dtype.items()
            }
            data = torch.frombuffer(bytearray(pickle.dumps(described)), dtype=torch.uint8)
            yield from (torch.tensor([len(data)]), data, *map(flattened, by_dtype.values()))

    def update(self, layers):
        return self.send("/update_weights", {"weight_dir": "step_1"}, self.broadcasts(layers))


class TorchTrainer(Trainer):
    """As torch.distributed's NCCL backends: the id is made at the first broadcast."""

    def __init__(self, server, name="weight_update_group", backend="old", **nccl):
        super().__init__(server, **nccl)
        self.name, self.backend = name, backend

    def init_body(self):
        body = {"master_address": LOOPBACK, "master_port": str(self.port), "rank_offset": 1}
        return body | {"world_size": self.world_size, "group_name": self.name}

    def init(self):
        call = self.server.send("POST", "/init_weights_update_group", self.init_body())
        self.open_store()
        return call.response()

    def group_store(self, device="cuda"):
        store = self.store
        for prefix in self.name, f"{self.name}/", f"{device}/":
            store = dist.PrefixStore(prefix, store)
        return store

    def form(self):
        if self.backend == "old":
            self.group_store().set("0", self.nccl.id)
        else:
            dist.PrefixStore(self.name, self.group_store()).set("nccl_storekey_0", self.nccl.id)
        self.nccl.join()

    def announce(self, tensors, **fields):
        body = listing(tensors, "dtypes") | {"group_name": self.name} | fields
        call = self.server.send("POST", "/update_weights_from_distributed", body)
        if not self.nccl.peers:
            self.form()
        return call

    def update(self, tensors, broadcasts=None, **fields):
        call = self.announce(tensors, **fields)
        with contextlib.suppress(ConnectionError):
            for tensor in tensors.values() if broadcasts is None else broadcasts:
                self.nccl.broadcast(tensor)
        return call.response()


class GlooTrainer(TorchTrainer):
    """Over real gloo."""

    def init(self):
        body = self.init_body() | {"backend": "gloo"}
        call = self.server.send("POST", "/init_weights_update_group", body)
        self.open_store()
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=LOOPBACK)]
        options._timeout = datetime.timedelta(seconds=PATIENCE)
        self.group = dist.ProcessGroupGloo(self.group_store("cpu"), 0, self.world_size, options)
        return call.response()

    def announce(self, tensors, **fields):
        body = listing(tensors, "dtypes") | {"group_name": self.name} | fields
        return self.server.send("POST", "/update_weights_from_distributed", body)

    def update(self, tensors, broadcasts=None, **fields):
        call = self.announce(tensors, **fields)
        with contextlib.suppress(RuntimeError):
            for tensor in tensors.values() if broadcasts is None else broadcasts:
                self.group.broadcast(tensor, 0).wait()
        return call.response()

    def die(self):
        self.group = None
        super().die()


# ---- CUDA IPC


@dataclasses.dataclass
class FlattenedTensorMetadata:
    name: str
    shape: torch.Size
    dtype: torch.dtype
    start_idx: int
    end_idx: int
    numel: int


@dataclasses.dataclass
class LocalSerializedTensor:
    values: list


def sglang_tensor(exporter, tensor, gpu):
    arguments = exporter.arguments(tensor, gpu)
    arguments[6] = uuid_of(gpu)
    return Shared(arguments)


def sglang_bucket(exporter, tensors, gpu):
    metadata, start = [], 0
    for name, each in tensors.items():
        span = start, (start := start + each.nbytes), each.nbytes
        metadata.append(FlattenedTensorMetadata(name, each.shape, each.dtype, *span))
    whole = flattened(tensors) if tensors else torch.empty(0, dtype=torch.uint8)
    return {"flattened_tensor": sglang_tensor(exporter, whole, gpu), "metadata": metadata}


def from_tensor(server, pickled, **fields):
    """`pickled` has a value for each rank."""
    body = {"serialized_named_tensors": [encoded(each) for each in pickled]} | fields
    return server.request("POST", "/update_weights_from_tensor", body)


def by_gpu(exporter, tensor, gpus):
    return {uuid_of(gpu): tuple(exporter.arguments(tensor, gpu)) for gpu in gpus}


def from_handles(server, tensors, handles, **info):
    info |= listing(tensors) | {"ipc_handles_pickled": encoded(handles)}
    return server.request("POST", "/update_weights", {"update_info": info})


def ipc_chunks(server, exporter, tensors, size, gpus):
    """Makes vLLM's packed calls one at a time, through one buffer on each GPU."""
    chunks = list(packed_chunks(tensors, size))
    handles = by_gpu(exporter, chunks[0][0], gpus)
    buffers = exporter.files[-len(gpus) :]
    for index, (chunk, starting) in enumerate(chunks):
        for path in buffers:
            exporter.fill(chunk, path)
        info = {"chunk_capacity": None if index else size, "last": index == len(chunks) - 1}
        yield from_handles(server, starting, {} if index else handles, **info)
