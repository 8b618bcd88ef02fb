"""Turns a model's name into a folder."""

import ctypes
import glob
import os
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from . import _abi
from ._library import call, call_raw, listed_by
from .errors import Status, failure, logger

_SIDE_KINDS = _abi.FileKind.FILE_CONFIG, _abi.FileKind.FILE_TEXT


def _shards(index: Path) -> list[str]:
    names, length = c_void_p(), c_size_t()
    call("list_shards", bytes(index), byref(names), byref(length))
    listed = ctypes.string_at(names, length.value)
    call_raw("free", names)
    return listed.decode().split("\0")[:-1]


def resolve(model: str | os.PathLike[str], with_weights: bool, **download: Any) -> Path:
    """A folder is used as it is. Anything that only a path could be never reaches the Hub."""
    name = os.fspath(model)
    if os.path.isdir(name):
        return Path(name).absolute()
    is_path = not isinstance(model, str) or name.startswith(("/", ".", "~")) or name.count("/") > 1
    if is_path or os.path.lexists(name):
        raise failure(Status.NOT_FOUND, f"{name} is not a folder")

    from huggingface_hub import snapshot_download  # slow to import

    def fetch(files: list[str]) -> Path:
        patterns = list(map(glob.escape, files))
        try:
            folder = Path(snapshot_download(name, allow_patterns=patterns, **download))
        except OSError as refusal:
            status = getattr(getattr(refusal, "response", None), "status_code", None)
            if status != 401 or download.get("token") is False:
                raise
            download["token"] = False  # an expired one fails even a request that needs none
            try:
                folder = fetch(files)
            except OSError:
                raise refusal from None
            logger.warning("the Hub rejects the token; going on without it")
        download["revision"] = folder.name  # the commit, in case the branch moves meanwhile
        return folder

    files = {file.name.decode(): file.kind for file in listed_by("model_file", _abi.ModelFile)}
    side = [file for file, kind in files.items() if kind in _SIDE_KINDS]
    folder = fetch(side)
    for file in [file for file in files if with_weights and file not in side]:
        if (fetch([file]) / file).exists():  # the first that the model has is the one that is read
            if files[file] == _abi.FileKind.FILE_INDEX:
                fetch(_shards(folder / file))
            break
    return folder
