"""The built library and command, and the parts of berth.h that every test needs."""

import ctypes
import enum
import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("BERTH_BUILD", ROOT / "build")).resolve()
COMMAND = BUILD / "berth"

library = ctypes.CDLL(str(BUILD / "libberth.so"))


class Status(enum.IntEnum):
    OK = 0
    INVALID = 1
    UNSUPPORTED = 2
    NOT_FOUND = 3
    IO = 4
    NO_MEMORY = 5
    INCOMPLETE = 6
    CONFLICT = 7
    BUSY = 8
    RANK_LOST = 9


class ErrorStruct(ctypes.Structure):
    _fields_ = [("status", ctypes.c_int), ("message", ctypes.c_char * 1020)]


class BerthError(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = Status(status)


def call(name, *arguments):
    """Calls a function whose last parameter is a berth_error, and raises if it fails."""
    error = ErrorStruct()
    status = getattr(library, name)(*arguments, ctypes.byref(error))
    if status != Status.OK:
        assert error.status == status
        raise BerthError(status, error.message.decode())
