"""An engine in this process."""

import dataclasses
import functools
import json
import os
import sys
from collections.abc import Mapping
from ctypes import byref, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _abi, _hub
from ._checks import c_text
from ._handle import Handle
from ._library import call, call_raw
from ._options import EngineOptions, fit_placement
from ._prompts import Prompt, RequestInputs
from ._request import Context, Request
from ._sampling_fields import suggestions
from ._tensors import TensorSource, as_safetensors
from ._text import ChatTemplate, TextCodec
from ._threads import interruptibly
from ._updating import Update
from .errors import Status, failure, invalid, logger
from .interface import MODES, SCHEDULING, TAGS, Engine
from .model_config import ModelConfig
from .outputs import EngineStatus, Rebalancing
from .sampling_params import SamplingParams

_PAUSE = "pause"


def _struct(update: Update) -> _abi.Update:
    version = None if update.version is None else c_text("version", update.version)
    return _abi.Update(**dataclasses.asdict(update) | {"version": version})


class LLM(Engine):
    """`model` is a folder or a Hub id. `engine_flags` are those of `berth serve`, with underscores.

    With a `seed`, requests that have none draw theirs from it, so a script repeats itself."""

    _max_pending = sys.maxsize  # the engine says when its queue is full

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        revision: str | None = None,
        download_dir: str | os.PathLike[str] | None = None,
        hf_token: str | bool | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        default_chat_template_kwargs: Mapping[str, Any] | None = None,
        seed: int | None = None,
        logprobs_mode: str | None = None,
        enable_return_routed_experts: bool = False,
        **engine_flags: Any,
    ) -> None:
        super().__init__(seed, logprobs_mode, enable_return_routed_experts)
        problems = []
        if tokenizer and str(tokenizer) != str(model):
            message = f"tokenizer is {tokenizer!r:.200}, but Berth reads the model's own"
            problems.append(failure(Status.UNSUPPORTED, message))
        if engine_flags.get("tokenizer_revision") == revision:
            engine_flags.pop("tokenizer_revision", None)
        args = EngineOptions(engine_flags, problems)
        download = {"revision": revision, "cache_dir": download_dir, "token": hf_token}
        self.folder = _hub.resolve(model, not args.options.dummy_weights, **download)
        template = ChatTemplate(self.folder, chat_template, default_chat_template_kwargs)

        def start() -> Handle:
            return Handle(args.for_folder(self.folder))

        # The current GPU is the calling thread's, so no other thread can open an engine on it.
        on_gpu = args.options.device in (_abi.Device.CUDA, _abi.Device.ROCM)
        if args.options.gpu_memory_utilization and engine_flags.get("device") is None:
            logger.warning('the engine runs on the CPU; for a GPU, pass device="cuda"')
        self._handle = start() if on_gpu else interruptibly(start)
        self._pause_reasons: set[str] = set()  # it resumes once each has had its own resume call
        self._info = info = _abi.Info()
        self._handle.call_raw("get_info", byref(info))
        self._context = Context(self._handle, info, TextCodec(self._handle, template))
        self.max_model_len = info.max_model_len
        self.model_config = self._model_config(os.fspath(model), logprobs_mode)
        if (defaults := suggestions(info)) and not args.options.override_generation_config:
            logger.warning(
                "without SamplingParams, sampling is %s, from generation_config.json; "
                'generation_config="vllm" turns that off',
                defaults,
            )
        if not args.options.max_model_len and info.max_model_len < info.trained_model_len:
            message = "max_model_len is lowered from %d to %d to fit max_total_tokens"
            logger.warning(message, info.trained_model_len, info.max_model_len)
        if info.max_num_seqs < info.asked_num_seqs:
            message = "max_num_seqs is lowered from %d to %d to fit max_mamba_cache_size"
            logger.warning(message, info.asked_num_seqs, info.max_num_seqs)
        if on_gpu and info.transport == b"exchange":
            logger.warning(
                "tokens go between the ranks through the host's memory, which is slow: either some"
                " share a GPU, or %s could not be started",
                "RCCL" if info.device == _abi.Device.ROCM else "NCCL",
            )

    @classmethod
    def from_engine_args(cls, engine_args: Any) -> "LLM":
        """Takes an `EngineArgs`."""
        return cls(**{key: value for key, value in vars(engine_args).items() if value is not None})

    def _model_config(self, model: str, logprobs_mode: str | None) -> ModelConfig:
        info = self._info
        return ModelConfig(
            model=model,
            tokenizer=model,
            max_model_len=info.max_model_len,
            quantization=None if info.quantization == b"none" else info.quantization.decode(),
            logprobs_mode=logprobs_mode or "raw_logprobs",
            dtype_name=_abi.Dtype(info.dtype).name.lower(),
            vocab_size=info.vocabulary,
            hidden_size=info.hidden_size,
            num_hidden_layers=info.layers,
            default_sampling=suggestions(info),
            hf_json=json.loads((self.folder / "config.json").read_bytes()),
        )

    def close(self) -> None:
        """Aborts every request and frees all memory. Dropping the last reference does the same."""
        self._handle.close()

    def get_tokenizer(self) -> Any:
        """transformers' tokenizer for the model, as in vLLM. Berth itself does not use it."""
        return self._tokenizer

    @functools.cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self.folder)

    def get_default_sampling_params(self) -> SamplingParams:
        """What generation_config.json suggests, which applies when `generate` is given none."""
        return SamplingParams(**suggestions(self._info))

    def _command(self, name: str, *arguments: Any) -> None:
        """For a call that may take long. It keeps its arguments alive if Ctrl-C ends the wait."""
        interruptibly(lambda: self._handle.call(name, *arguments))

    def _encode(self, text: str) -> list[int]:
        return self._context.text.encode(text)

    def _render(self, chat: Mapping[str, Any]) -> Prompt:
        return self._context.text.render(chat)

    def _submit(self, inputs: RequestInputs) -> Request:
        return Request(self._context, inputs)

    def status(self) -> EngineStatus:
        report = _abi.Report()
        self._handle.call_raw("get_report", byref(report))
        same = "paused missing_tensors plans_captured running kv_tokens_used"
        same += " weights_bytes kv_bytes scratch_bytes drafts draft_tokens accepted_tokens"
        return EngineStatus(
            state=_abi.State(report.state).name.lower(),
            asleep=[name for name, tag in TAGS.items() if report.asleep & tag],
            weight_version=report.weight_version.decode(),
            ranks=self._info.ranks,
            waiting=max(report.waiting, report.requests - report.running),
            **{name: getattr(report, name) for name in same.split()},
        )

    def is_sleeping(self) -> bool:
        status = self.status()
        return bool(status.asleep) or (status.paused and SCHEDULING in self._pause_reasons)

    def _pause_for(self, reason: str, mode: int) -> None:
        self._pause_reasons.add(reason)
        self._command("pause", mode)

    def _resume_from(self, reason: str) -> None:
        self._pause_reasons.discard(reason)
        if not self._pause_reasons:
            self._command("resume")

    def _sleep(self, level: int, mode: str) -> None:
        if level:
            self._command("sleep", level, MODES[mode])
        else:
            self._pause_for(SCHEDULING, MODES[mode])

    def _wake(self, tags: list[str]) -> None:
        if memory := sum({TAGS.get(tag, 0) for tag in tags}):
            self._command("wake", memory)
        if SCHEDULING in self._pause_reasons and (SCHEDULING in tags or not self.status().asleep):
            self._resume_from(SCHEDULING)

    def _release(self, tags: list[str]) -> None:
        self._command("release", sum({TAGS[tag] for tag in tags}), _abi.PauseMode.RETRACT)

    def _pause(self, mode: str, clear_cache: bool) -> None:
        self._pause_for(
            _PAUSE, _abi.PauseMode.RETRACT if mode == "keep" and clear_cache else MODES[mode]
        )
        if clear_cache:
            self.reset_prefix_cache()

    def resume_generation(self) -> None:
        self._resume_from(_PAUSE)

    def abort_all(self) -> int:
        count = c_size_t()
        self._command("abort_all", byref(count))
        return count.value

    def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        self._command("retract" if reset_running_requests else "flush_cache")
        return True

    def digest(self) -> int:
        digest = c_uint64()
        self._command("digest", None, byref(digest))
        return digest.value

    def _start(self, update: Update) -> int:
        struct = _struct(update)
        self._handle.call("update_start", byref(struct))
        return int(struct.id)

    def _read_folder(self, update: Update, folder: str | os.PathLike[str] | None) -> None:
        path = None if folder is None else c_text("folder", Path(folder))
        self._command("update_load", byref(_struct(update)), path)

    def _name(self, update: Update) -> None:
        self._command("update_name", byref(_struct(update)))

    def _finish(self, update: Update) -> None:
        self._handle.call("update_publish", byref(_struct(update)))

    def _abandon(self, update: Update, reason: str) -> None:
        self._handle.call("update_cancel", byref(_struct(update)), reason.encode())

    def _write(self, update: Update, sources: list[TensorSource]) -> None:
        addresses = [source.address(_abi.Device(self._info.device)) for source in sources]
        if not all(addresses):
            self._upload(update, sources)
            return
        tensors = (_abi.Tensor * len(sources))()
        for index, source in enumerate(sources):
            tensors[index] = _abi.Tensor(
                name=source.c_name,
                dtype=source.dtype,
                rank=len(source.shape),
                shape=source.shape,
                data=addresses[index],
                bytes=source.bytes,
            )
        self._handle.call("update_write", byref(_struct(update)), tensors, len(tensors))

    def _upload(self, update: Update, sources: list[TensorSource]) -> None:
        length, pieces = as_safetensors(sources)
        upload = c_void_p()
        with self._handle.in_use() as engine:
            try:
                call("update_upload", engine, byref(_struct(update)), length, byref(upload))
                for piece in pieces:
                    call("upload_write", upload, piece.ctypes.data, piece.size)
                call("upload_finish", upload, None)
            finally:
                call_raw("upload_close", upload)

    def _table(self, name: str, columns: int, kind: Any, *more: Any) -> NDArray[Any]:
        if not self._info.experts:
            raise invalid(f"this {self._info.family.decode()} model is dense, so it has no experts")
        table = np.empty((self._info.layers, columns), kind)
        self._command(name, table.ctypes.data_as(c_void_p), table.size, *more)
        return table

    def placement(self) -> NDArray[np.int32]:
        return self._table("get_placement", self._info.expert_slots, np.int32)

    def set_placement(self, placement: ArrayLike) -> int:
        table = fit_placement(placement, self._info)
        moved = c_size_t()
        self._command("set_placement", table, len(table), byref(moved))
        return moved.value

    def expert_load(self) -> NDArray[np.int64]:
        return self._table("get_recent_load", self._info.experts, np.int64)

    def total_expert_load(self, reset: bool = False) -> NDArray[np.int64]:
        """Like `expert_load`, but since the start or the last reset."""
        return self._table("get_expert_load", self._info.experts, np.int64, reset)

    def rebalance(self) -> Rebalancing:
        done = _abi.Rebalancing()
        self._command("rebalance", byref(done))
        return Rebalancing(done.balancedness_before, done.balancedness_after, done.slots_moved)
