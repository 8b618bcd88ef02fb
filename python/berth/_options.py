"""Passes `LLM`'s keywords to the library, whose tables (src/config/options.h) define them."""

import ctypes
import functools
import itertools
import json
import operator
import os
import sys
import weakref
from collections.abc import Iterable, Mapping
from ctypes import byref, c_char_p, c_void_p
from pathlib import Path
from typing import Any

from . import _abi
from ._checks import c_text, int32_array
from ._library import call, call_raw, listed_by
from .errors import BerthError, failure, logger


@functools.cache
def known_options() -> dict[str, _abi.Option]:
    rows = listed_by("option", _abi.Option)
    names = {row.name.decode(): row for row in rows}
    return {name[2:].replace("-", "_"): row for name, row in names.items() if name[1] == "-"}


def _plain(value: Any) -> Any:
    """Turns the types of NumPy, torch and configuration libraries into JSON's."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return list(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "__index__"):
        return operator.index(value)
    return str(value).removeprefix("torch.")


def as_text(keyword: str, value: Any) -> bytes:
    """The value as a command line would have it."""
    if keyword == "init_expert_location":
        if isinstance(value, str | os.PathLike):
            return c_text(keyword, Path(value).absolute())
        value = {"physical_to_logical_map": int32_array(keyword, value, 2)}
    if not isinstance(value, str | int | float | list | tuple):
        value = _plain(value)
    if isinstance(value, bool | list | tuple | dict):
        value = json.dumps(value, default=_plain, skipkeys=True)
    return c_text(keyword, str(value).removeprefix("torch." * keyword.endswith("dtype")))


def _torch_is_for_rocm() -> bool:
    """Such a PyTorch calls AMD's GPUs "cuda", and so do the programs that use it."""
    return bool(getattr(getattr(sys.modules.get("torch"), "version", None), "hip", None))


class EngineOptions:
    """Checks the keywords at once, before any download. None is the default of each.
    One exception names every problem, beginning with `problems`."""

    def __init__(self, keywords: Mapping[str, Any], problems: Iterable[BerthError] = ()) -> None:
        self.options, self._args = _abi.Options(), c_void_p()
        call("args_open", byref(self.options), byref(self._args))
        weakref.finalize(self, call_raw, "args_close", self._args).atexit = False
        given = {keyword: value for keyword, value in keywords.items() if value is not None}
        refusals = list(problems)
        # In the table's order, so that the outcome does not depend on the caller's.
        for keyword in filter(given.__contains__, known_options()):
            try:
                self._set(keyword, given[keyword])
            except BerthError as refusal:
                refusals.append(refusal)
        unknown = sorted(given.keys() - known_options().keys())
        lines = [f"LLM() got an unexpected keyword argument {keyword!r}" for keyword in unknown]
        if message := "\n".join([*lines, *map(str, refusals)]):
            raise TypeError(message) if unknown else failure(refusals[0].status, message)
        if self.options.device == _abi.Device.CUDA and _torch_is_for_rocm():
            self.options.device = _abi.Device.ROCM
        warning = c_char_p()
        call("args_finish", self._args, byref(warning))
        notes = (call_raw("args_note", self._args, index) for index in itertools.count())
        for note in filter(None, [warning.value, *itertools.takewhile(bool, notes)]):
            logger.warning("%s", note.decode())

    def _set(self, keyword: str, value: Any) -> None:
        is_many = isinstance(value, Iterable) and not isinstance(value, str)
        for each in value if is_many and known_options()[keyword].is_list else [value]:
            call("args_set", self._args, keyword.encode(), as_text(keyword, each))

    def for_folder(self, folder: Path) -> _abi.Options:
        """The options point into `self`."""
        self.options.model = c_text("model", folder)
        call("args_place_experts", self._args)
        return self.options


def fit_placement(placement: Any, info: _abi.Info) -> ctypes.Array[ctypes.c_int32]:
    """Checks it against the model, and adds the rows of dense layers if they were left out."""
    rows, fitted = int32_array("a placement", placement, 2).copy(order="C"), c_void_p()
    shape = {"rows": rows.shape[0], "width": rows.shape[1]}
    table = _abi.ExpertTable(source=b"the placement", placement=rows.ctypes.data, **shape)
    call("expert_table_fit", byref(table), byref(info), byref(fitted))
    count: int = info.layers * info.expert_slots
    result = (ctypes.c_int32 * count)()
    ctypes.memmove(result, fitted, ctypes.sizeof(result))
    call_raw("free", fitted)
    return result
