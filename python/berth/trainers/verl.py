"""Berth as a rollout engine of verl. Importing this module registers the name "berth".

Each rollout replica gets a Ray actor with an engine, which has a rank on each of its devices.
"""

import asyncio
import collections
import hashlib
import itertools
import math
import os
import random
from collections.abc import AsyncIterator
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from verl.plugin.platform import get_platform
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.base import _ROLLOUT_REGISTRY, BaseRollout
from verl.workers.rollout.replica import (
    CONTROL_METHOD_CONCURRENCY,
    RolloutMode,
    RolloutReplica,
    RolloutReplicaRegistry,
    TokenOutput,
)
from verl.workers.rollout.utils import ensure_async_iterator

from ..errors import invalid
from ..sampling_params import SamplingParams
from ._common import answer, check_one_host, drawn_logprobs, engine_device, start_engine

Bucket = list[tuple[str, Any]]


def _server_name(replica_rank: int) -> str:
    return f"berth_server_{replica_rank}"


def _replica_size(config: Any) -> int:
    """Berth splits the model in its own way, whichever of these asks for the devices."""
    sizes = "tensor_model_parallel_size", "data_parallel_size", "pipeline_model_parallel_size"
    return int(math.prod(getattr(config, size) for size in sizes))


class BerthServer:
    """The actor. Its public methods are those that verl calls on a rollout server."""

    def __init__(self, config: Any, folder: str, hybrid: bool, max_concurrency: int) -> None:
        self.config, self.hybrid, self.max_concurrency = config, hybrid, max_concurrency
        self.global_steps: int | None = None
        self._requests, self._most_requests = 0, math.inf
        self._asked: collections.Counter[str] = collections.Counter()
        # Only a hybrid trainer is sure to send weights before its first rollout.
        dummy = hybrid and config.load_format.startswith("dummy")
        flags = {
            "device": engine_device(get_platform().device_name),
            "tensor_parallel_size": _replica_size(config),
            "dtype": config.dtype,
            "load_format": "dummy" if dummy else "auto",
            "quantization": config.quantization,
            "gpu_memory_utilization": config.gpu_memory_utilization,
            "max_queued_requests": max_concurrency,
            "max_model_len": config.max_model_len,
            "max_num_seqs": config.max_num_seqs,
            "max_num_batched_tokens": config.max_num_batched_tokens,
            "enable_prefix_caching": config.enable_prefix_caching,
            "logprobs_mode": config.logprobs_mode,
            "enable_return_routed_experts": config.enable_rollout_routing_replay,
        }
        self.engine = start_engine(folder, flags | dict(config.engine_kwargs.get("berth") or {}))

    async def generate(
        self, prompt_ids: list[int], sampling_params: dict[str, Any], request_id: str, **media: Any
    ) -> TokenOutput:
        for name, value in media.items():
            if value is not None:
                raise invalid(f"a request has {name}, but Berth takes only token ids")
        if self._requests >= self._most_requests:
            extra = {"global_steps": self.global_steps}
            return TokenOutput(token_ids=[], stop_reason="aborted", extra_fields=extra)
        params = self._sampling(sampling_params, prompt_ids, request_id)
        self._requests += 1
        try:
            output = await answer(self.engine, prompt_ids, params)
        finally:
            self._requests -= 1
        (sample,) = output.outputs
        return TokenOutput(
            token_ids=sample.token_ids,
            log_probs=None if params.logprobs is None else drawn_logprobs(sample),
            routed_experts=sample.routed_experts,
            stop_reason="aborted" if sample.finish_reason == "abort" else "completed",
            extra_fields={
                "global_steps": self.global_steps,
                "num_cached_tokens": output.num_cached_tokens,
            },
        )

    def _sampling(self, given: dict[str, Any], prompt: list[int], name: str) -> SamplingParams:
        config, given = self.config, dict(given)
        room = config.prompt_length + config.response_length - len(prompt)
        defaults = {
            "max_tokens": given.pop("max_new_tokens", max(min(config.response_length, room), 1)),
            "logprobs": 0 if given.pop("logprobs", False) else None,
            "repetition_penalty": config.repetition_penalty,
            "ignore_eos": config.ignore_eos,
            "seed": self._seed(prompt, name),
        }
        return SamplingParams(**defaults | given)

    def _seed(self, prompt: list[int], name: str) -> int:
        """With full_determinism, verl's request ids are the same in every run, and may be the same
        for all the samples of a prompt. Those must still differ, so repeats are counted."""
        key = hashlib.sha256(f"{name} {prompt}".encode()).hexdigest()
        self._asked[key] += 1
        origin = f"{self.config.seed} {self.global_steps} {key} {self._asked[key]}"
        return random.Random(origin).getrandbits(63)

    async def sleep(self) -> None:
        """A standalone engine shares its device with nothing."""
        if self.hybrid and self.config.free_cache_engine:
            await self.engine.sleep(level=2, mode="wait")

    async def wake_up(self, tags: list[str] | None = None) -> None:
        await self.engine.wake_up(tags)

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        """Later requests wait for resume_generation, or are turned away to be sent again.
        Each that waits holds one of Ray's calls, and the commands that end the wait need some."""
        most_held = self.max_concurrency - CONTROL_METHOD_CONCURRENCY
        self._most_requests = 0 if reject_request else most_held
        await self.engine.pause_generation("abort")

    async def resume_generation(self) -> None:
        await self.engine.resume_generation()
        self._most_requests = math.inf

    async def clear_kv_cache(self) -> None:
        await self.engine.reset_prefix_cache()

    async def release_kv_cache(self) -> None:
        if self.config.free_cache_engine:
            await self.engine.release(["kv_cache"])

    async def resume_kv_cache(self) -> None:
        await self.engine.wake_up(["kv_cache"])

    async def start_update(self, global_steps: int | None) -> int:
        version = None if global_steps is None else str(global_steps)
        return await self.engine.start_weight_update(version)

    async def load_bucket(self, update: int, bucket: Bucket) -> None:
        await self.engine.load_weights(bucket, update=update)

    async def finish_update(self, update: int, global_steps: int | None) -> None:
        await self.engine.finish_weight_update(update=update)
        if global_steps not in (None, self.global_steps):
            self._asked.clear()
            self.global_steps = global_steps

    async def abandon_update(self, update: int) -> None:
        await self.engine.abandon_weight_update(update=update)

    async def check_started(self) -> None:
        """Ray raises the constructor's error from the first call."""


def _whereabouts(_: Any) -> tuple[str, list[str]]:
    """Runs in a worker."""
    context = ray.get_runtime_context()
    devices = context.get_accelerator_ids()[get_platform().ray_resource_name()]
    return context.get_node_id(), devices


class BerthReplica(RolloutReplica):
    """Starts the actor, and is the trainer's handle on it."""

    async def launch_servers(self) -> None:
        if self.is_reward_model or self.is_teacher_model:
            raise invalid(
                "Berth is verl's engine for the policy, not for a reward or teacher model"
            )
        places = await asyncio.gather(*(x.__ray_call__.remote(_whereabouts) for x in self.workers))
        nodes, devices = zip(*places, strict=True)
        check_one_host(nodes, "the rollout's tensor_model_parallel_size or data_parallel_size")
        platform = get_platform()
        environment = dict.fromkeys(platform.ray_noset_envvars(), "1")
        environment[platform.visible_devices_envvar()] = ",".join(itertools.chain(*devices))
        name = _server_name(self.replica_rank)
        actor = ray.remote(BerthServer).options(
            name=name,
            scheduling_strategy=NodeAffinitySchedulingStrategy(nodes[0], soft=False),
            runtime_env={"env_vars": environment},
            max_concurrency=self.max_concurrency,
        )
        folder = omega_conf_to_dataclass(self.model_config).local_path
        hybrid = self.rollout_mode == RolloutMode.HYBRID
        server = actor.remote(self.config, folder, hybrid, self.max_concurrency)
        await server.check_started.remote()
        # verl's load balancer only tells servers apart by their address.
        self.servers, self._server_handle, self._server_address = [server], server, name

    async def start_profile(self, **_: Any) -> None:
        """verl's profilers trace torch, which the engine does not use."""

    stop_profile = start_profile


class BerthRollout(BaseRollout):
    """Lives in each worker. The first of a replica's workers speaks to the actor for them all."""

    def __init__(
        self, config: Any, model_config: Any, device_mesh: Any, replica_rank: int = -1
    ) -> None:
        super().__init__(config, model_config, device_mesh)
        replica, place = divmod(int(os.environ["RANK"]), _replica_size(self.config))
        self.replica_rank = replica if replica_rank == -1 else replica_rank
        self.is_leader_rank = place == 0

    @property
    def server(self) -> Any:
        """It starts after the workers."""
        return ray.get_actor(_server_name(self.replica_rank))

    async def resume(self, tags: list[str]) -> None:
        if self.is_leader_rank:
            await self.server.wake_up.remote(tags)

    async def release(self) -> None:
        if self.is_leader_rank:
            await self.server.sleep.remote()

    async def update_weights(
        self,
        weights: Any,
        wire_format: str = "named_tensors",
        global_steps: int | None = None,
        peft_config: Any = None,
        **_: Any,
    ) -> None:
        if wire_format != "named_tensors":
            raise invalid(f"the weights come as {wire_format}, but Berth takes named_tensors")
        if peft_config is not None:
            raise invalid("Berth takes no LoRA adapters; set actor_rollout_ref.model.lora.merge")
        if not self.is_leader_rank:
            async for _tensor in ensure_async_iterator(weights):  # gathering takes every worker
                pass
            return
        server = self.server
        update = await server.start_update.remote(global_steps)
        try:
            async for bucket in self._buckets(weights):
                await server.load_bucket.remote(update, bucket)
        except BaseException:
            await server.abandon_update.remote(update)
            raise
        await server.finish_update.remote(update, global_steps)

    async def _buckets(self, weights: Any) -> AsyncIterator[Bucket]:
        """Of copies: the trainer may reuse its memory, and a view pickles all of its base."""
        limit = self.config.checkpoint_engine.update_weights_bucket_megabytes * 2**20
        bucket: Bucket = []
        held = 0
        async for name, tensor in ensure_async_iterator(weights):
            if bucket and held + tensor.nbytes > limit:
                yield bucket
                bucket, held = [], 0
            bucket.append((name, tensor.detach().to("cpu", copy=True)))
            held += tensor.nbytes
        if bucket:
            yield bucket


_ROLLOUT_REGISTRY["berth", "async"] = f"{__name__}.BerthRollout"
RolloutReplicaRegistry.register("berth", lambda: BerthReplica)
