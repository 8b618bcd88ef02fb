"""Passes `LLM`'s keywords to the library, whose table (src/config/options.c) defines them."""

import ctypes
import functools
import json
import operator
import os
import weakref
from collections.abc import Mapping
from ctypes import byref, c_char_p, c_void_p
from pathlib import Path
from typing import Any

from . import _abi
from ._checks import c_text, int32_array
from ._library import call, call_raw, listed_by
from .errors import logger


@functools.cache
def _options() -> dict[str, _abi.Option]:
    rows = listed_by("option", _abi.Option)
    names = {row.name.decode(): row for row in rows}
    return {name[2:].replace("-", "_"): row for name, row in names.items() if name[1] == "-"}


def _plain(value: Any) -> Any:
    """Turns the types of NumPy, torch and configuration libraries into JSON's."""
    if isinstance(value, Mapping):
        return dict(value)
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


class EngineArgs:
    """Checks the keywords at once, before any download. None is the default of each."""

    def __init__(self, keywords: Mapping[str, Any]) -> None:
        self.options, self._args = _abi.Options(), c_void_p()
        call("args_open", byref(self.options), byref(self._args))
        weakref.finalize(self, call_raw, "args_close", self._args).atexit = False
        given = {keyword: value for keyword, value in keywords.items() if value is not None}
        if unknown := given.keys() - _options().keys():
            raise TypeError(f"LLM() got an unexpected keyword argument {min(unknown)!r}")
        # In the table's order, so that the outcome does not depend on the caller's.
        for keyword in filter(given.__contains__, _options()):
            value = given[keyword]
            is_list = _options()[keyword].is_list and not isinstance(value, str)
            for each in value if is_list else [value]:
                call("args_set", self._args, keyword.encode(), as_text(keyword, each))
        warning = c_char_p()
        call("args_finish", self._args, byref(warning))
        if warning.value:
            logger.warning("%s", warning.value.decode())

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
