"""Makes Berth the rollout engine of TRL's GRPOTrainer or RLOOTrainer, in the place that TRL keeps
for vLLM."""

import contextlib
import dataclasses
import itertools
import random
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
from trl import GRPOTrainer, RLOOTrainer
from trl.generation.vllm_generation import VLLMGeneration, empty_cache

from .._abi import MAX_SAMPLES, Device, Dtype
from ..errors import Status, failure, invalid, logger
from ..interface import Engine
from ..llm import LLM
from ..outputs import RequestOutput
from ..sampling_params import SamplingParams
from ._common import drawn_logprobs

Trainer: TypeAlias = GRPOTrainer | RLOOTrainer

_MOST_MASK_TOKENS = 2**33  # in one request: half of the room that the engine gives an answer


def use_berth(
    trainer: Trainer,
    llm: Engine | None = None,
    *,
    after_load: Callable[[], object] | None = None,
    **engine_flags: Any,
) -> "Rollouts":
    """From now on, `trainer` generates with Berth, which it keeps in step with its model.

    Every process of the trainer calls this. Each gets an engine on the trainer's device and in its
    type, with `engine_flags` as further keywords of LLM; or it brings an `llm`, which may be a
    client of one server. `after_load` is called whenever new weights are in the engine, before it
    generates."""
    _check(trainer)
    if llm is None:
        llm = _start_engine(trainer, engine_flags)
    elif engine_flags:
        raise invalid(f"{min(engine_flags)} is for a new engine, but an llm was given")
    if isinstance(llm, LLM):
        _warn_of_rounding(trainer, llm)
    config = trainer.model.config.get_text_config()
    if getattr(trainer, "tools", None) and llm.max_model_len < config.max_position_embeddings:
        logger.warning(
            "TRL lets tool results fill the model's whole context, but a conversation past the "
            "engine's max_model_len of %d will end the training",
            llm.max_model_len,
        )
    rollouts = Rollouts(trainer, llm, after_load)
    trainer.vllm_generation, trainer.use_vllm = rollouts, True
    trainer.vllm_mode = "server"  # in which every process makes the same number of calls
    trainer._last_loaded_step = -1
    return rollouts


def _start_engine(trainer: Trainer, given: dict[str, Any]) -> LLM:
    model, args = trainer.model, trainer.args
    if not model.name_or_path:
        raise invalid("the trainer's model was not loaded from a folder; save it, and pass an LLM")
    flags = {
        "revision": (args.model_init_kwargs or {}).get("revision"),
        "max_model_len": args.vllm_max_model_length,
        "device": "cuda" if trainer.accelerator.device.type == "cuda" else "cpu",
    }
    if (flags | given)["device"] in ("cuda", "rocm"):
        flags |= {"dtype": "bfloat16", "gpu_memory_utilization": args.vllm_gpu_memory_utilization}
    else:
        # The default, float16, is finer than bfloat16 but would blur a float32 model's logprobs.
        exact_kv = "float32" if model.dtype == torch.float32 else None
        flags |= {"dtype": model.dtype, "kv_cache_dtype": exact_kv}
    return LLM(model.name_or_path, **flags | given)


def _warn_of_rounding(trainer: Trainer, llm: LLM) -> None:
    """A step changes a weight by less than a coarser type can hold, so the two policies drift."""
    ours, theirs = Dtype(llm._info.dtype).name.lower(), str(trainer.model.dtype).split(".")[-1]
    if ours not in (theirs, "float32"):
        logger.warning(
            "the trainer's weights are %s, but the engine rounds them to %s%s, so its logprobs "
            "will differ from the trainer's",
            theirs,
            ours,
            ", as it always does on a GPU" if llm._info.device != Device.CPU else "",
        )


def _corrects(trainer: Trainer) -> bool:
    """Whether the loss uses the engine's logprobs. RLOO's never does."""
    return bool(getattr(trainer.args, "vllm_importance_sampling_correction", False))


def _check(trainer: Trainer) -> None:
    """TRL checks the last two itself, but only when it starts vLLM."""
    args = trainer.args
    if not hasattr(args, "use_vllm") or not hasattr(trainer, "eos_token_ids"):
        raise invalid(f"Berth serves GRPOTrainer and RLOOTrainer, but not {type(trainer).__name__}")
    if args.use_vllm:
        raise invalid("use_vllm is set, so the trainer already has an engine; leave it off")
    if not _corrects(trainer):
        return
    if args.repetition_penalty != 1:
        raise invalid(
            "the trainer's logprobs have no repetition_penalty, so with one, "
            "vllm_importance_sampling_correction must be off"
        )
    if args.loss_type == "vespo" and not args.vllm_importance_sampling_mode.startswith("token_"):
        raise invalid(
            "the vespo loss needs a vllm_importance_sampling_mode that starts with token_"
        )


def _sampling(trainer: Trainer) -> SamplingParams:
    args = trainer.args
    settings = {
        "max_tokens": args.max_completion_length,
        "temperature": args.temperature,
        "top_p": args.top_p,
        "top_k": args.top_k or 0,
        "min_p": args.min_p or 0.0,
        "repetition_penalty": args.repetition_penalty,
        "stop_token_ids": trainer.eos_token_ids,
        "logprobs": 0,
        "logprobs_mode": "processed_logprobs",
        "detokenize": False,
    }
    settings |= args.generation_kwargs or {}
    if args.vllm_structured_outputs_regex is not None:  # it wins, as in TRL
        settings["structured_outputs"] = {"regex": args.vllm_structured_outputs_regex}
    params = SamplingParams(**settings)
    # Given the tokens that filters and constraints left, the trainer normalizes over the same ones
    # as the engine.
    constrained = bool(params.structured_outputs or params.allowed_token_ids or params.bad_words)
    filtered = params.top_p < 1 or params.top_k > 0 or params.min_p > 0 or constrained
    params.return_sampling_mask = filtered and params.temperature > 0 and _corrects(trainer)
    return params


class Rollouts(VLLMGeneration):
    """What the trainer calls. TRL's base class gathers sharded weights, and merges LoRA adapters
    into copies of theirs.

    `llm` is the engine, `params` is how it samples, and `outputs` what the engine last gave."""

    def __init__(
        self, trainer: Trainer, llm: Engine, after_load: Callable[[], object] | None
    ) -> None:
        super().__init__(trainer.model, trainer.accelerator, trainer.processing_class)
        self.trainer, self.llm, self.after_load = trainer, llm, after_load
        self.params = _sampling(trainer)
        self.outputs: list[RequestOutput] = []
        self._vocabulary: int = trainer.model.config.get_text_config().vocab_size
        self._shared = not isinstance(llm, LLM)
        self._in_charge = not self._shared or self.accelerator.is_main_process
        self._seeds, self._seeded_step = random.Random(), -1
        self._asleep = False
        self._sleep()

    def _init_vllm(self) -> None:
        """The engine has started already."""

    def sync_weights(self) -> None:
        with self._timed("load"), torch.no_grad():
            weights = self._iter_named_params()
            if self._in_charge:
                empty_cache()
                self.llm.load_weights(weights, version=str(self.trainer.state.global_step))
                self.llm.wake_up()
            else:
                for _ in weights:  # gathering a sharded tensor takes every process
                    pass
        self._asleep = False
        if self.after_load and self._in_charge:
            self.after_load()
        self._meet()

    def generate(
        self, prompts: list[list[int]], images: Any, num_generations: int, profiler: Any = None
    ) -> tuple[Any, ...]:
        """One completion for each prompt. The trainer repeats a prompt to get more."""
        if images and any(images):
            raise invalid("a prompt has images, but Berth takes only text")
        if self._asleep:
            self.sync_weights()
        groups = list(_runs(prompts, self._most_samples()))
        with self._timed("generate"), profiler or contextlib.nullcontext():
            self.outputs = self.llm.generate(
                [{"prompt_token_ids": prompt} for prompt, _ in groups],
                [self._params_for(count) for _, count in groups],
                use_tqdm=False,
            )
        samples = [sample for output in self.outputs for sample in output.outputs]
        if any(sample.finish_reason == "abort" for sample in samples):
            raise failure(Status.CONFLICT, "a rollout was cut short by another user of the engine")
        with self._timed("sleep"):
            self._sleep()
        return (
            prompts,
            [sample.token_ids for sample in samples],
            [[[logprob] for logprob in drawn_logprobs(sample)] for sample in samples],
            [[[token] for token in sample.token_ids] for sample in samples],
            [sample.sampling_mask for sample in samples]
            if self.params.return_sampling_mask
            else None,
        )

    def _most_samples(self) -> int:
        """Without top_k, a request reserves a whole vocabulary for the mask of every token."""
        params = self.params
        if not params.return_sampling_mask or params.top_k > 0:
            return int(MAX_SAMPLES)
        each = (params.max_tokens or self.llm.max_model_len) * self._vocabulary
        return min(max(_MOST_MASK_TOKENS // each, 1), MAX_SAMPLES)

    def _params_for(self, count: int) -> SamplingParams:
        """Seeds depend on the step, so that a run that is resumed draws the same ones."""
        step = self.trainer.state.global_step
        if step != self._seeded_step:
            self._seeds.seed(f"{self.trainer.args.seed} {self.accelerator.process_index} {step}")
            self._seeded_step = step
        seed = self._seeds.getrandbits(63) if self.params.seed is None else self.params.seed
        return dataclasses.replace(self.params, n=count, seed=seed)

    def _sleep(self) -> None:
        if self.trainer.args.vllm_enable_sleep_mode:
            self._meet()
            if self._in_charge:
                self.llm.sleep(level=2)
            self._asleep = True

    def _meet(self) -> None:
        if self._shared:
            self.accelerator.wait_for_everyone()

    @contextlib.contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.trainer._log_metric(f"berth/{phase}_seconds", time.perf_counter() - start)


def _runs(prompts: list[list[int]], most: int) -> Iterator[tuple[list[int], int]]:
    """Equal neighbours become one request, and so share a prefill."""
    for prompt, equals in itertools.groupby(prompts):
        count = len(list(equals))
        for start in range(0, count, most):
            yield prompt, min(count - start, most)
