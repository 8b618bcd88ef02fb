"""Berth as an inference strategy of ROLL.

ROLL's list of strategies is closed, but a worker's class is not. So a config keeps the name
"vllm", whose requests and weight updates this takes, and names BerthWorker as its `worker_cls`.
"""

import asyncio
from collections.abc import Iterable, Iterator
from typing import Any

import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from roll.distributed.executor.worker import Worker
from roll.distributed.scheduler.decorator import Dispatch, register
from roll.distributed.strategy.strategy import InferenceStrategy
from roll.pipeline.base_worker import InferWorker
from roll.platforms import current_platform
from roll.utils.collective import collective
from roll.utils.cuda_ipc_utils import MultiprocessingSerializer
from roll.utils.functionals import concatenate_input_and_output, gather_unpadded_input_ids
from roll.utils.offload_states import OffloadStateType
from roll.utils.send_recv_utils import monkey_patch_torch_reductions, named_tensors_from_bucket

from .._checks import one_of
from ..errors import invalid
from ..sampling_params import SamplingParams
from ._common import answer, check_one_host, drawn_logprobs, engine_device, start_engine

_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
# vLLM's name for each key of ROLL's generation config.
_SAMPLING = {
    "max_new_tokens": "max_tokens",
    "num_return_sequences": "n",
    "eos_token_id": "stop_token_ids",
    "stop_strings": "stop",
} | {name: name for name in ("temperature", "top_p", "top_k", "repetition_penalty")}
# ROLL turns the first two into a worker's devices. The third would join its workers into one vLLM.
_NOT_FOR_BERTH = (
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "data_parallel_size",
    "VLLM_USE_V1",
)
_NO_LORA = "Berth takes no LoRA adapters, so lora_target must not be set"


def _start_receiving(dtypes: list[Any], shapes: list[Any], group: str) -> list[tuple[Any, Any]]:
    """Each tensor of a broadcast, and the transfer that will fill it."""
    tensors = [
        torch.empty(
            shape,
            dtype=getattr(torch, dtype) if isinstance(dtype, str) else dtype,
            device=current_platform.device_type,
        )
        for dtype, shape in zip(dtypes, shapes, strict=True)
    ]
    return [(each, collective.broadcast(each, 0, group, async_op=True)) for each in tensors]


class Listener:
    """The trainer counts each of an engine's devices as a member of its broadcast group, and torch
    lets a process join only once. So each device but the first has this actor, which receives the
    weights and drops them."""

    def choose_device(self, index: int) -> None:
        current_platform.set_device(index)

    def join(self, *group: Any) -> None:
        collective.init_collective_group(*group)

    def receive(self, dtypes: list[Any], shapes: list[Any], group: str) -> None:
        for _, transfer in _start_receiving(dtypes, shapes, group):
            transfer.wait()


class BerthStrategy(InferenceStrategy):
    """`strategy_config` holds the keywords of berth.LLM, and `sleep_level`."""

    strategy_name = "berth"

    async def initialize(self, model_provider: Any = None) -> None:
        model_args = self.worker_config.model_args
        if model_args.lora_target is not None:
            raise invalid(_NO_LORA)
        places = self.worker_config.resource_placement_groups
        check_one_host((place["node_rank"] for place in places), "tensor_parallel_size")
        self._devices = max(self.worker_config.num_gpus_per_worker, 1)
        given = self.worker_config.strategy_args.strategy_config
        flags = {
            "device": engine_device(current_platform.device_type),
            "tensor_parallel_size": self._devices,
            "dtype": _DTYPES.get(model_args.dtype, "auto"),
            "seed": self.worker.pipeline_config.seed + self.worker.rank,
        } | {key: given[key] for key in given if key not in _NOT_FOR_BERTH}
        self.sleep_level = one_of("sleep_level", flags.pop("sleep_level", 1), {1: 1, 2: 2})
        self.model = start_engine(model_args.model_name_or_path, flags)
        self.tokenizer = self.model.llm.get_tokenizer()
        self.is_model_in_gpu = True
        self._updates, self._update_lock = 0, asyncio.Lock()
        self._update: int | None = None  # the id of this step's
        self._listeners: list[Any] = []

    # ---- Generating

    async def generate_request(self, payload: dict[str, Any]) -> dict[str, Any]:
        _refuse_media(payload)
        settings = dict(payload["sampling_params"])
        settings.pop("output_kind", None)  # an aborted request always gives what it has
        params = SamplingParams(**settings)
        samples = (await answer(self.model, payload["input_ids"], params, payload["rid"])).outputs
        return {
            "output_token_ids": [sample.token_ids for sample in samples],
            "finish_reasons": [sample.finish_reason for sample in samples],
            "output_logprobs": []
            if params.logprobs is None
            else list(map(drawn_logprobs, samples)),
        }

    async def generate(self, batch: Any, generation_config: dict[str, Any]) -> Any:
        """Each padded prompt with its answer, once for each sample, padded on the right."""
        _refuse_media(batch.non_tensor_batch)
        if generation_config.get("num_beams", 1) > 1 or generation_config.get("use_beam_search"):
            raise invalid("the generation config asks for a beam search, which Berth does not have")
        params = SamplingParams(**{new: generation_config[old] for old, new in _SAMPLING.items()})
        padded = batch.batch["input_ids"]
        prompts = gather_unpadded_input_ids(padded, batch.batch["attention_mask"])
        outputs = await asyncio.gather(*(answer(self.model, ids, params) for ids in prompts))
        answers = torch.nn.utils.rnn.pad_sequence(
            [padded.new_tensor(each.token_ids) for output in outputs for each in output.outputs],
            batch_first=True,
            padding_value=self.tokenizer.pad_token_id,
        )
        return concatenate_input_and_output(padded, answers, params.n)

    async def abort_requests(self, request_ids: Iterable[str]) -> None:
        await self.model.abort(request_ids)

    # ---- Sleeping

    async def load_states(self, *_: Any, **__: Any) -> None:
        await self.model.wake_up()
        self.is_model_in_gpu = True

    async def offload_states(self, include: Any = None, non_blocking: bool = False) -> None:
        wanted = include is None or OffloadStateType.model_params in include
        if wanted and self.worker.pipeline_config.is_actor_infer_colocated:
            await self.model.sleep(self.sleep_level)
            self.is_model_in_gpu = False

    # ---- Weights

    async def update_parameter_in_bucket(
        self, serialized_named_tensors: list[bytes], is_lora: bool = False
    ) -> None:
        """From trainers on the same devices, each of which sends the same bucket. All are opened,
        since a sender keeps a shared tensor until a receiver has opened and dropped it."""

        def unpack() -> Iterator[tuple[str, Any]]:
            monkey_patch_torch_reductions()
            first, *_ = map(MultiprocessingSerializer.deserialize, serialized_named_tensors)
            yield from named_tensors_from_bucket(**first)

        await self._load(unpack(), is_lora)

    async def setup_collective_group(
        self,
        master_address: str,
        master_port: int,
        rank_offset: int,
        world_size: int,
        group_name: str,
        backend: str | None = None,
    ) -> None:
        backend = backend or current_platform.communication_backend
        where = master_address, master_port, backend, group_name
        await self._start_listeners()
        joins = [
            listener.join.remote(world_size, rank, *where)
            for rank, listener in enumerate(self._listeners, rank_offset + 1)
        ]
        collective.init_collective_group(world_size, rank_offset, *where)
        await asyncio.gather(*joins)

    async def _start_listeners(self) -> None:
        """They inherit this worker's environment, and so see its devices."""
        if self._listeners or self._devices == 1:
            return
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        actor = ray.remote(Listener).options(num_cpus=0, scheduling_strategy=here)
        self._listeners = [actor.remote() for _ in range(1, self._devices)]
        started = [each.choose_device.remote(at) for at, each in enumerate(self._listeners, 1)]
        await asyncio.gather(*started)

    async def broadcast_parameter(
        self,
        names: list[str],
        dtypes: list[Any],
        shapes: list[Any],
        group_name: str,
        is_lora: bool = False,
    ) -> None:
        """From a trainer elsewhere. All are asked for first, so no refusal leaves it waiting."""
        others = [each.receive.remote(dtypes, shapes, group_name) for each in self._listeners]
        arriving = _start_receiving(dtypes, shapes, group_name)

        def receive() -> Iterator[tuple[str, Any]]:
            for _, transfer in arriving:
                transfer.wait()
            yield from zip(names, (tensor for tensor, _ in arriving), strict=True)

        await self._load(receive(), is_lora)
        await asyncio.gather(*others)

    async def _load(self, tensors: Iterator[tuple[str, Any]], is_lora: bool) -> None:
        """ROLL does not announce an update, so its first bucket begins one. The tensors are made
        inside the engine's call, where a failure to make them fails the update too."""
        if is_lora:
            raise invalid(_NO_LORA)
        async with self._update_lock:
            if self._update is None:
                self._update = await self.model.start_weight_update(str(self._updates + 1))
            await self.model.load_weights(tensors, update=self._update)

    async def process_weights_after_loading(self, *_: Any, **__: Any) -> None:
        """Publishes the update. ROLL calls this at every step, also one that sent nothing."""
        async with self._update_lock:
            update, self._update = self._update, None
            if update is not None:
                await self.model.finish_weight_update(update=update)
                self._updates += 1


def _refuse_media(request: Any) -> None:
    if "multi_modal_data" in request:
        raise invalid("a request has multi_modal_data, but Berth takes only token ids")


class BerthWorker(InferWorker):
    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    async def initialize(self, pipeline_config: Any) -> None:
        name = self.worker_config.strategy_args.strategy_name
        if name != "vllm":
            raise invalid(f"strategy_name is {name}, but BerthWorker takes the requests of vllm")
        Worker.initialize(self, pipeline_config)
        self.strategy = BerthStrategy(self)
        await self.strategy.initialize()
        self.tokenizer = self.strategy.tokenizer
        await self.strategy.offload_states()
        current_platform.init()  # ROLL reads torch's memory counters in this process
