"""A trainer's tensors, as the engine reads them: in place, or else a few MiB at a time."""

import json
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from . import _dlpack
from ._abi import Device, Dtype
from ._checks import c_text
from ._threads import check_stop
from .errors import invalid

Weights: TypeAlias = Mapping[str, Any] | Iterable[tuple[str, Any]]

PIECE_BYTES = 4 * 2**20
_MAX_RANK = 4
# Containers whose tensors all exist already. A length does not show that: a progress bar around a
# generator has one, as has a lazy mapping.
_MATERIALIZED: tuple[type, ...] = list, tuple, type({}.items())
_TYPES = {
    "bfloat16": (Dtype.BFLOAT16, "BF16"),
    "float16": (Dtype.FLOAT16, "F16"),
    "float32": (Dtype.FLOAT32, "F32"),
    "float8_e4m3fn": (Dtype.FLOAT8_E4M3, "F8_E4M3"),
    "float8_e8m0fnu": (Dtype.FLOAT8_E8M0, "F8_E8M0"),
    "uint8": (Dtype.UINT8, "U8"),
    "int8": (Dtype.INT8, "I8"),
    "int32": (Dtype.INT32, "I32"),
    "int64": (Dtype.INT64, "I64"),
}


def _is_torch(tensor: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(tensor, torch.Tensor)


def _detached(tensor: Any) -> Any:
    """Trainers offload a tensor by shrinking its storage, which leaves its shape as it was."""
    storage = tensor.untyped_storage()
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = tensor.storage_offset() + sum((size - 1) * step for size, step in steps)
    held = storage.nbytes() if storage.data_ptr() else 0
    if tensor.numel() and held < (needed := (last + 1) * tensor.element_size()):
        raise BufferError(f"it needs {needed} bytes, but its storage has {held}; is it offloaded?")
    return tensor.detach()


def _is_sliceable(tensor: Any) -> bool:
    return hasattr(tensor, "shape") and hasattr(tensor, "__getitem__")


def _on_host(tensor: Any) -> tuple[str, NDArray[Any]]:
    """Copies only what is on a device."""
    if isinstance(tensor, np.ndarray):
        return tensor.dtype.name if tensor.dtype.isnative else tensor.dtype.str, tensor
    if _is_torch(tensor):  # DLPack can't describe torch's lazily negated views
        return _dlpack.view(tensor.cpu().resolve_neg())
    if _dlpack.is_on_host(tensor):
        return _dlpack.view(tensor)
    return _dlpack.view(tensor, dl_device=_dlpack.HOST, copy=True)


class TensorSource:
    """One named tensor."""

    def __init__(self, name: str, tensor: Any) -> None:
        self.name, self.c_name = name, c_text("a tensor's name", name)
        if hasattr(tensor, "full_tensor"):
            raise invalid(f"{name} is sharded over processes; pass its full_tensor()")
        if not hasattr(tensor, "__dlpack__"):
            raise invalid(f"{name} is a {type(tensor).__name__}, and not a DLPack tensor")
        try:
            kind, sample, shape = self._inspect(_detached(tensor) if _is_torch(tensor) else tensor)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise invalid(f"{name} can't be read: {error}") from error
        if kind not in _TYPES:
            raise invalid(f"{name} is {kind}, but must be one of {', '.join(_TYPES)}")
        self.dtype, self.stored_type = _TYPES[kind]
        self.shape: tuple[int, ...] = tuple(shape)
        self._item_bytes = sample.itemsize
        self.bytes = math.prod(self.shape) * sample.itemsize

    def _inspect(self, tensor: Any) -> tuple[str, NDArray[Any], Sequence[int]]:
        """Its type, an array of that type, and its shape."""
        self._data = tensor
        if isinstance(tensor, np.ndarray) or _dlpack.is_on_host(tensor):
            kind, self._data = _on_host(tensor)
            return kind, self._data, self._data.shape
        if _is_sliceable(tensor):
            return *_on_host(tensor[(slice(0, 1),) * len(tensor.shape)]), tensor.shape
        kind, metadata = _dlpack.metadata(tensor)
        return kind, metadata, metadata.shape

    def address(self, device: Device) -> int | None:
        """Where an engine on that device can read it as it is, if it can."""
        data = self._data
        negated = _is_torch(data) and data.is_neg()
        if device != Device.CPU and not isinstance(data, np.ndarray) and not negated:
            data = self._metadata = _dlpack.metadata_on_gpu(data, device)
        plain = isinstance(data, np.ndarray) and data.flags.c_contiguous
        return data.ctypes.data if plain and data.size and data.ndim <= _MAX_RANK else None

    def pieces(self) -> Iterator[NDArray[np.uint8]]:
        """Its bytes in row-major order."""
        for part in self._slices(
            self._data if _is_sliceable(self._data) else _on_host(self._data)[1]
        ):
            check_stop()
            array = _on_host(part)[1].view(f"u{self._item_bytes}")
            yield np.ascontiguousarray(array).reshape(-1).view(np.uint8)

    def _slices(self, part: Any) -> Iterator[Any]:
        size = math.prod(part.shape) * self._item_bytes
        if size <= PIECE_BYTES:
            yield part
        elif rows := PIECE_BYTES // (size // part.shape[0]):
            for start in range(0, part.shape[0], rows):
                yield part[start : min(start + rows, part.shape[0]), ...]
        else:
            for index in range(part.shape[0]):
                yield from self._slices(part[index, ...])


def _source(pair: Any) -> TensorSource:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise invalid(f"weights are pairs of a name and a tensor, not of {type(pair).__name__}")
    return TensorSource(*pair)


def _pairs(weights: Weights) -> Iterable[tuple[str, Any]]:
    return weights.items() if isinstance(weights, Mapping) else weights


def is_one_bucket(weights: Weights) -> bool:
    return isinstance(_pairs(weights), _MATERIALIZED)


def buckets(weights: Weights) -> Iterator[list[TensorSource]]:
    """Tensors that all exist already go together, so that all are checked before any is written.

    Any other iterable may make each on demand, or reuse one buffer, so its tensors go singly."""
    pairs = _pairs(weights)
    if is_one_bucket(weights):
        if pairs:
            yield [_source(pair) for pair in pairs]
    else:
        yield from map(lambda pair: [_source(pair)], pairs)  # a loop would hold the last pair


def as_safetensors(sources: Sequence[TensorSource]) -> tuple[int, Iterator[NDArray[np.uint8]]]:
    """The length of a safetensors file with these tensors, and its pieces."""
    entries, end = {}, 0
    for source in sources:
        if source.name in entries:
            raise invalid(f"{source.name} is given twice")
        span = [end, end := end + source.bytes]
        entries[source.name] = {
            "dtype": source.stored_type,
            "shape": source.shape,
            "data_offsets": span,
        }
    header = json.dumps(entries).encode()
    header = len(header).to_bytes(8, "little") + header

    def pieces() -> Iterator[NDArray[np.uint8]]:
        yield np.frombuffer(header, np.uint8)
        for source in sources:
            yield from source.pieces()

    return len(header) + end, pieces()
