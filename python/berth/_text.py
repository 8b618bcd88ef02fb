"""The engine's tokenizer and the model's chat template."""

import contextlib
import ctypes
import json
import os
import weakref
from collections.abc import Mapping
from ctypes import POINTER, byref, c_int32, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from . import _abi
from ._checks import c_text
from ._handle import Handle
from ._library import call, call_raw
from ._options import as_text
from .errors import ConflictError, Status, failure


class ChatTemplate:
    """Read at once, because a trainer may delete the folder."""

    def __init__(
        self,
        folder: Path,
        template: str | os.PathLike[str] | None,
        default_kwargs: Mapping[str, Any] | None,
    ) -> None:
        options, self._chat = _abi.ChatOptions(), c_void_p()
        if template is not None:
            options.chat_template = c_text("chat_template", template)
        if default_kwargs is not None:
            options.default_kwargs = as_text("default_chat_template_kwargs", default_kwargs)
        call("chat_open_with", os.fsencode(folder), byref(options), byref(self._chat))
        weakref.finalize(self, call_raw, "chat_close", self._chat).atexit = False

    def render(self, chat: Mapping[str, Any]) -> bytes:
        request, text, length = json.dumps(chat).encode(), c_void_p(), c_size_t()
        call("chat_render", self._chat, request, len(request), byref(text), byref(length))
        rendered = ctypes.string_at(text, length.value)
        call_raw("free", text)
        return rendered


class TextCodec:
    def __init__(self, handle: Handle, template: ChatTemplate) -> None:
        self._handle, self._template = handle, template
        self._tokenizer = handle.call_raw("get_tokenizer")
        self._decoded_tokens: dict[int, str] = {}

    def _require_tokenizer(self) -> None:
        if not self._tokenizer:
            message = (
                "the model has no tokenizer.json, nor Kimi's tiktoken.model with its "
                "tokenizer_config.json, so it takes and gives token ids only"
            )
            raise failure(Status.UNSUPPORTED, message)

    def _encode(self, text: bytes, add_special: bool) -> list[int]:
        tokens, count = POINTER(c_int32)(), c_size_t()
        with self._handle.in_use():
            arguments = text, len(text), add_special, byref(tokens), byref(count)
            call("encode", self._tokenizer, *arguments)
        try:
            return list(tokens[: count.value])
        finally:
            call_raw("free", tokens)

    def encode(self, text: str) -> list[int]:
        """As the server does, it gives no second BOS to a text that starts with one."""
        self._require_tokenizer()
        tokens = self._encode(text.encode(), True)
        doubled = len(tokens) > 1 and [tokens[0]] == [tokens[1]] == self._encode(b"", True)[:1]
        return tokens[doubled:]

    def render(self, chat: Mapping[str, Any]) -> dict[str, Any]:
        self._require_tokenizer()
        rendered = self._template.render(chat)
        return {"prompt": rendered.decode(), "prompt_token_ids": self._encode(rendered, False)}

    def decode_token(self, token: int) -> str | None:
        """None without a tokenizer, or once the engine that owns it is closed."""
        if self._tokenizer and token not in self._decoded_tokens:
            with contextlib.suppress(ConflictError), self._handle.in_use():
                size = call_raw("token_bytes", self._tokenizer, token, None, 0)
                buffer = ctypes.create_string_buffer(size)
                call_raw("token_bytes", self._tokenizer, token, buffer, size)
                self._decoded_tokens[token] = buffer.raw.decode(errors="replace")
        return self._decoded_tokens.get(token)
