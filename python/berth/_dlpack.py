"""Views a DLPack tensor as a NumPy array. NumPy's own importer refuses BF16 and FP8."""

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._abi import Device

HOST = (1, 0)
_HOST_DEVICES = {1, 3, 11}  # plain memory, and that which CUDA or ROCm has pinned
_GPUS = {Device.CUDA: 2, Device.ROCM: 10}  # DLPack's type for the memory that an engine can read
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_FLOAT8 = {10: "float8_e4m3fn", 14: "float8_e8m0fnu"}
_VERSIONED_PREFIX_BYTES = 32  # a version, a context, a deleter and flags


class _Tensor(ctypes.Structure):
    _fields_ = [
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    ]


_name_of = ctypes.PYFUNCTYPE(c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _CapsuleOwner:
    """The base of the array. Its capsule is never marked as used, so it frees the tensor itself."""

    def __init__(self, capsule: object, tensor: _Tensor) -> None:
        size, shape = max(tensor.bits // 8, 1), tuple(tensor.shape[: tensor.ndim])
        if not tensor.data and all(shape):
            raise BufferError("it has no memory")
        strides = tensor.strides[: tensor.ndim] if tensor.strides else None
        self.capsule = capsule
        self.__array_interface__ = {
            "version": 3,
            "data": ((tensor.data or 0) + tensor.byte_offset, True),
            "typestr": f"|V{size}",
            "shape": shape,
            "strides": tuple(step * size for step in strides) if strides else None,
        }


def is_on_host(tensor: Any) -> bool:
    return tensor.__dlpack_device__()[0] in _HOST_DEVICES


def _export(tensor: Any, **request: Any) -> tuple[object, _Tensor]:
    try:
        capsule = tensor.__dlpack__(max_version=(1, 0), **request)
    except TypeError:  # from before DLPack 1.0
        capsule = tensor.__dlpack__(**request)
    name = _name_of(capsule)
    prefix = _VERSIONED_PREFIX_BYTES if name == b"dltensor_versioned" else 0
    return capsule, _Tensor.from_address(_pointer_of(capsule, name) + prefix)


def _as_array(capsule: object, found: _Tensor) -> tuple[str, NDArray[Any]]:
    kind = f"{_KINDS.get(found.code, f'type {found.code} of ')}{found.bits}"
    kind = _FLOAT8.get(found.code, kind)
    return kind if found.lanes == 1 else f"{kind}x{found.lanes}", np.asarray(
        _CapsuleOwner(capsule, found)
    )


def metadata(tensor: Any) -> tuple[str, NDArray[Any]]:
    """Like `view`, for a tensor on any device. The array's elements must not be read."""
    return _as_array(*_export(tensor))


def metadata_on_gpu(tensor: Any, device: Device) -> NDArray[Any] | None:
    if tensor.__dlpack_device__()[0] != _GPUS[device]:
        return None
    try:
        return metadata(tensor)[1]
    except BufferError:  # PyTorch exports only from its current GPU
        return None


def view(tensor: Any, **request: Any) -> tuple[str, NDArray[Any]]:
    """The name of the tensor's type, and its elements as plain bytes."""
    capsule, found = _export(tensor, **request)
    if found.device[0] not in _HOST_DEVICES:
        raise BufferError(f"it stayed on a device of DLPack's type {found.device[0]}")
    return _as_array(capsule, found)
