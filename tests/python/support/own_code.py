"""Runs the modules with which other projects send weights, on a CPU, and mocks their others.

BERTH_SENDERS lists folders, as PATH does. A project is a folder in one of those: an installed
package, named as vllm-0.36.0 is, or a checkout, named as its repository is.
"""

import asyncio
import base64
import contextlib
import ctypes
import importlib
import importlib.machinery
import os
import socket
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import requests
import torch
from torch.multiprocessing import reductions

from support.trainer_gpu import NCCL_VERSION, Communicator, uuid_of
from support.weight_senders import LOOPBACK

MOCKED = {"vllm", "sglang", "slime", "miles", "prime_rl", "skyrl", "ray", "megatron"}
MOCKED |= {"sglang_router"}
VLLM = [
    "vllm.distributed.utils",
    "vllm.distributed.device_communicators.pynccl",
    "vllm.distributed.device_communicators.pynccl_wrapper",
    "vllm.utils.math_utils",
]
VLLM += [
    f"vllm.distributed.weight_transfer.{name}"
    for name in ["base", "clients", "nccl_common", "nccl_engine", "ipc_engine", "packed_tensor"]
]
SGLANG = [
    "sglang.srt.utils.serialization",
    "sglang.srt.utils.patch_torch",
    "sglang.srt.weight_sync.tensor_bucket",
]


def source(name):
    for folder in filter(None, os.environ.get("BERTH_SENDERS", "").split(os.pathsep)):
        if (Path(folder) / name).is_dir():
            return Path(folder) / name
    pytest.skip(f"BERTH_SENDERS has no {name}")


def free_port():
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


class Device(type):
    def __call__(cls, *arguments):
        return torch.device("cpu")

    def __instancecheck__(cls, value):
        return isinstance(value, torch.device)


class TorchOnCpu:
    """torch, with the CPU for its one GPU. Streams and events do nothing."""

    device = Device("device", (), {})

    def __init__(self):
        self.cuda, self.accelerator, self.Event = (mock.MagicMock() for _ in range(3))
        self.cuda.get_device_properties().uuid = uuid_of(0)
        self.cuda.current_device.return_value = 0
        self.accelerator.current_device_index.return_value = 0

    def __getattr__(self, name):
        return getattr(torch, name)

    def empty(self, *shape, device=None, **options):
        return torch.empty(*shape, **options)

    def zeros(self, *shape, device=None, **options):
        return torch.zeros(*shape, **options)


class Mocked(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, mock.MagicMock(name=name))
        return getattr(self, name)


class Importer:
    def __init__(self, roots, real):
        self.roots, self.real, self.torch = roots, set(real), TorchOnCpu()

    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in MOCKED:
            return importlib.machinery.ModuleSpec(name, self, is_package=name not in self.real)
        return None

    def create_module(self, spec):
        return None if spec.name in self.real else Mocked(spec.name)

    def exec_module(self, module):
        if module.__name__ in self.real:
            paths = (root / f"{module.__name__.replace('.', '/')}.py" for root in self.roots)
            path = next(filter(Path.exists, paths))
            exec(compile(path.read_text(), path, "exec"), vars(module))
            module.torch = self.torch


@contextlib.contextmanager
def own_code(roots, real):
    """Within it, the modules named in `real` are imported from `roots`."""
    importer = Importer(roots, real)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "meta_path", [importer, *sys.meta_path])
        patch.setitem(sys.modules, "pybase64", base64)
        patch.setattr(torch.Tensor, "record_stream", lambda *_: None)
        patch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)
        try:
            yield patch
        finally:
            for name in [each for each in sys.modules if each.partition(".")[0] in MOCKED]:
                del sys.modules[name]


def module(name):
    return importlib.import_module(name)


def use_stand_in_nccl(world_size):
    """Puts the stand-in beneath vLLM's PyNcclCommunicator, in the place of libnccl.so.2."""
    pynccl = module("vllm.distributed.device_communicators.pynccl")
    nccl, library = Communicator(world_size), mock.MagicMock()
    sizes = {0: 1, 1: 1, 2: 4, 4: 8, 6: 2, 7: 4, 9: 2}  # by ncclDataType_t

    def broadcast(source, target, count, dtype, root, communicator, stream):
        data = bytearray(ctypes.string_at(source, count * sizes[dtype]))
        nccl.broadcast(torch.frombuffer(data, dtype=torch.uint8), root)

    library.ncclGetRawVersion.return_value = NCCL_VERSION
    library.ncclGetUniqueId = lambda: pynccl.ncclUniqueId.from_buffer_copy(nccl.id)
    library.ncclCommInitRank = lambda *_: nccl.join()
    library.ncclAllReduce = lambda *_: nccl.warm_up()
    library.ncclBroadcast = broadcast
    pynccl.NCCLLibrary = lambda path: library
    pynccl.envs = types.SimpleNamespace(VLLM_DISABLE_PYNCCL=False)
    pynccl._warmup_deferred = lambda: False
    pynccl.cudaStream_t = lambda handle: None
    pynccl.PyNcclCommunicator._resolve_stream = lambda self, stream: (self.comm, None)
    module("vllm.distributed.utils").envs.VLLM_USE_SCHED_YIELD = False
    return contextlib.closing(nccl)


def share_through(exporter, patch):
    """Has torch's reduce_tensor give handles of the stand-in. A sender may go on writing to a
    tensor that it has shared, so each is copied again before every call."""
    shared, post = [], requests.post

    def reduce_tensor(tensor):
        arguments = exporter.arguments(tensor)
        shared.extend([(tensor, exporter.files[-1])] if tensor.numel() else [])
        return reductions.rebuild_cuda_tensor, tuple(arguments)

    def refill_and_post(*arguments, **options):
        for tensor, path in shared:
            exporter.fill(tensor, path)
        return post(*arguments, **options)

    patch.setattr(reductions, "reduce_tensor", reduce_tensor)
    patch.setattr(requests, "post", refill_and_post)


@contextlib.contextmanager
def sglang_serializer(patch):
    """With its patch of torch's reductions, which is undone afterwards."""
    utilities = module("sglang.srt.utils")
    utilities.MultiprocessingSerializer = module(SGLANG[0]).MultiprocessingSerializer
    device = module("sglang.srt.utils.device")
    device.is_mlu = device.is_npu = lambda: False
    before = dict(vars(reductions))
    module("sglang.srt.utils.patch_torch").monkey_patch_torch_reductions()
    try:
        yield utilities.MultiprocessingSerializer
    finally:
        for name in vars(reductions).keys() - before.keys():
            delattr(reductions, name)
        vars(reductions).update(before)
        patch.undo()
        reductions.init_reductions()


class Actor:
    """As a Ray actor: `actor.method.remote(...)` runs on the actor's own thread."""

    def __init__(self, target):
        self.target, self.thread = target, ThreadPoolExecutor(1)
        ray = module("ray")
        ray.get = lambda refs: (
            [ref.result() for ref in refs] if type(refs) is list else refs.result()
        )
        ray._private.services.get_node_ip_address.return_value = LOOPBACK

    def __getattr__(self, name):
        def remote(*arguments, **options):
            return self.thread.submit(getattr(self.target, name), *arguments, **options)

        return types.SimpleNamespace(remote=remote)


def engine_actor(engine_class, server):
    """slime's or miles's own client of a server."""
    engine = object.__new__(engine_class)
    engine.node_rank, engine.server_host, engine.server_port = 0, LOOPBACK, server.port
    return Actor(engine)


def skyrl_client(server):
    """SkyRL's own, but for its fan-out to many servers."""
    with pytest.MonkeyPatch.context() as patch:
        for name in "aiohttp", "orjson":
            patch.setitem(sys.modules, name, Mocked(name))
        module(
            "skyrl.backends.skyrl_train.inference_servers.base"
        ).InferenceEngineInterface = object
        client = module("skyrl.backends.skyrl_train.inference_servers.remote_inference_client")

    class OneServer(client.RemoteInferenceClient):
        def __init__(self):
            pass

        async def _call_all_servers(self, path, body):
            reply = await asyncio.to_thread(requests.post, server.url + path, json=body)
            assert reply.status_code == 200, reply.text

    return OneServer()


@contextlib.contextmanager
def one_process_group():
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        yield torch.distributed.group.WORLD
    finally:
        torch.distributed.destroy_process_group()
