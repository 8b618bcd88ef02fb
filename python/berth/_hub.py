"""Turns a model's name into a folder."""

import json
import os
from pathlib import Path
from typing import Any

from .errors import Status, failure

_INDEX, _WEIGHTS = "model.safetensors.index.json", "model.safetensors"
_SIDE_FILES = [
    "*config.json",
    "quant_model_description.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*",
]


def resolve(model: str | os.PathLike[str], with_weights: bool, **download: Any) -> Path:
    """A folder is used as it is. Anything that only a path could be never reaches the Hub."""
    name = os.fspath(model)
    if os.path.isdir(name):
        return Path(name).absolute()
    is_path = not isinstance(model, str) or name.startswith(("/", ".", "~")) or name.count("/") > 1
    if is_path or os.path.lexists(name):
        raise failure(Status.NOT_FOUND, f"{name} is not a folder")

    from huggingface_hub import snapshot_download  # slow to import

    def fetch(names: list[str]) -> Path:
        return Path(snapshot_download(name, allow_patterns=names, **download))

    folder = fetch(_SIDE_FILES + ([_INDEX, _WEIGHTS] if with_weights else []))
    if with_weights and not (folder / _WEIGHTS).exists() and (folder / _INDEX).exists():
        download["revision"] = folder.name  # the commit, in case the branch moves meanwhile
        fetch(sorted(set(json.loads((folder / _INDEX).read_text())["weight_map"].values())))
    return folder
