"""The few parts of Ray, verl and ROLL that the adapters import, for machines without them.

test_verl_installed.py and test_roll_installed.py run the frameworks themselves.
"""

import asyncio
import contextlib
import enum
import importlib
import inspect
import pickle
import sys
import types
from types import SimpleNamespace as Record

import pytest


@contextlib.contextmanager
def adapter(name, modules):
    """Imports berth.trainers.NAME among modules that hold only the names given."""
    with pytest.MonkeyPatch.context() as patch:
        for path, names in modules.items():
            module = types.ModuleType(path)
            vars(module).update(names)
            patch.setitem(sys.modules, path, module)
        patch.delitem(sys.modules, f"berth.trainers.{name}", raising=False)
        try:
            yield importlib.import_module(f"berth.trainers.{name}")
        finally:
            sys.modules.pop(f"berth.trainers.{name}", None)


# ---- Ray and verl


class Actor:
    """Copies each call's arguments, as Ray does."""

    def __init__(self, target):
        self.target = target

    def __getattr__(self, name):
        def remote(*arguments, **keywords):
            arguments, keywords = pickle.loads(pickle.dumps((arguments, keywords)))
            result = getattr(self.target, name)(*arguments, **keywords)
            return result if inspect.isawaitable(result) else asyncio.sleep(0, result)

        return Record(remote=remote)


def ray_modules():
    """`ray.started` has the options of every actor, and `ray.place` where the caller runs."""
    actors, started, place = {}, [], Record(node="node", device="0")

    def remote(cls):
        def options(**chosen):
            def start(*arguments):
                started.append(chosen)
                actors[chosen.get("name")] = actor = Actor(cls(*arguments))
                return actor

            return Record(remote=start)

        return Record(options=options)

    context = Record(
        get_node_id=lambda: place.node, get_accelerator_ids=lambda: {"GPU": [place.device]}
    )
    ray = {"remote": remote, "get_actor": actors.get, "get_runtime_context": lambda: context}
    return {
        "ray": ray | {"started": started, "place": place},
        "ray.util.scheduling_strategies": {"NodeAffinitySchedulingStrategy": lambda *_, **__: None},
    }


class VerlWorker:
    def __init__(self, node="node", device="0"):
        self.place = {"node": node, "device": device}

    def __ray_call__(self, function):
        vars(sys.modules["ray"].place).update(self.place)
        return function(self)


class RolloutReplica:
    def __init__(self, replica_rank, config, model_config, **changes):
        self.replica_rank, self.config, self.model_config = replica_rank, config, model_config
        self.max_concurrency = 1000
        self.is_reward_model = self.is_teacher_model = False
        self.rollout_mode, self.workers = "hybrid", [Actor(VerlWorker())]
        vars(self).update(changes)


class BaseRollout:
    def __init__(self, config, model_config, device_mesh):
        self.config = config


async def ensure_async_iterator(items):
    for item in items:
        yield item


def verl_modules():
    replicas = {}
    platform = Record(
        device_name="cpu",
        ray_resource_name=lambda: "GPU",
        ray_noset_envvars=list,
        visible_devices_envvar=lambda: "CUDA_VISIBLE_DEVICES",
    )
    return ray_modules() | {
        "verl.plugin.platform": {"get_platform": lambda: platform},
        "verl.utils.config": {"omega_conf_to_dataclass": lambda config: config},
        "verl.workers.rollout.base": {"_ROLLOUT_REGISTRY": {}, "BaseRollout": BaseRollout},
        "verl.workers.rollout.replica": {
            "CONTROL_METHOD_CONCURRENCY": 16,
            "RolloutMode": Record(HYBRID="hybrid"),
            "RolloutReplica": RolloutReplica,
            "RolloutReplicaRegistry": Record(register=replicas.__setitem__, get=replicas.get),
            "TokenOutput": Record,
        },
        "verl.workers.rollout.utils": {"ensure_async_iterator": ensure_async_iterator},
    }


# ---- ROLL


class RollWorker:
    def __init__(self, worker_config):
        self.worker_config, self.rank = worker_config, 0

    def initialize(self, pipeline_config):
        self.pipeline_config = pipeline_config


class InferenceStrategy:
    def __init__(self, worker):
        self.worker, self.worker_config = worker, worker.worker_config


class Wire:
    """A collective group whose rank 0 is the test."""

    def __init__(self):
        self.sent, self.joined = [], []

    def init_collective_group(self, world_size, rank, *_):
        self.joined.append(rank)

    def broadcast(self, tensor, source, group_name, async_op):
        sent = self.sent.pop(0)
        return Record(wait=lambda: tensor.copy_(sent))


def roll_modules(torch):
    def concatenate(prompts, answers, samples):
        return torch.cat([prompts.repeat_interleave(samples, dim=0), answers], dim=1)

    def unpadded(tokens, masks):
        return [row[mask > 0].tolist() for row, mask in zip(tokens, masks, strict=True)]

    platform = Record(device_type="cpu", communication_backend="gloo", init=lambda: None)
    platform.set_device = lambda _: None
    return ray_modules() | {
        "roll.distributed.executor.worker": {"Worker": RollWorker},
        "roll.distributed.scheduler.decorator": {
            "Dispatch": Record(ONE_TO_ALL=None),
            "register": lambda **_: lambda method: method,
        },
        "roll.distributed.strategy.strategy": {"InferenceStrategy": InferenceStrategy},
        "roll.pipeline.base_worker": {"InferWorker": RollWorker},
        "roll.platforms": {"current_platform": platform},
        "roll.utils.collective": {"collective": Wire()},
        "roll.utils.cuda_ipc_utils": {
            "MultiprocessingSerializer": Record(deserialize=pickle.loads)
        },
        "roll.utils.functionals": {
            "concatenate_input_and_output": concatenate,
            "gather_unpadded_input_ids": unpadded,
        },
        "roll.utils.offload_states": {
            "OffloadStateType": enum.StrEnum("OffloadStateType", "model_params other_params")
        },
        "roll.utils.send_recv_utils": {
            "monkey_patch_torch_reductions": lambda: None,
            "named_tensors_from_bucket": lambda bucket: bucket,
        },
    }
