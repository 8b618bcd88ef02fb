"""Owns a berth_engine, which must not be used during or after its close."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from ctypes import byref, c_void_p
from typing import Any

from . import _abi
from ._library import ask, call
from ._threads import POLL_SECONDS
from .errors import BerthError, Status, failure


class Handle:
    def __init__(self, options: _abi.Options) -> None:
        self._engine = c_void_p()
        self._process = os.getpid()
        self._changed = threading.Condition()
        self._users = 0
        self._closing = False
        call("open", byref(options), byref(self._engine))

    @property
    def is_inherited(self) -> bool:
        """A forked child has the engine's memory, but none of its threads."""
        return os.getpid() != self._process

    @contextlib.contextmanager
    def held(self) -> Iterator[c_void_p]:
        if self.is_inherited:
            raise failure(Status.CONFLICT, "an engine does not survive fork; open one in the child")
        with self._changed:
            if self._closing:
                raise failure(Status.CONFLICT, "the engine is closed")
            self._users += 1
        try:
            yield self._engine
        finally:
            with self._changed:
                self._users -= 1
                self._changed.notify_all()

    def call(self, name: str, *arguments: Any) -> None:
        with self.held() as engine:
            call(name, engine, *arguments)

    def ask(self, name: str, *arguments: Any) -> Any:
        with self.held() as engine:
            return ask(name, engine, *arguments)

    def close(self) -> None:
        if self.is_inherited:
            return
        with self._changed:
            self._closing = True
            while self._users:  # some may be waiting for requests to drain
                with contextlib.suppress(BerthError):
                    call("abort_all", self._engine, None)
                self._changed.wait(POLL_SECONDS)
            engine, self._engine = self._engine, c_void_p()
            ask("close", engine)

    def __del__(self) -> None:
        if self._engine and not sys.is_finalizing():
            self.close()
