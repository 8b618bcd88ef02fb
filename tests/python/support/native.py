"""The built library and command, and the parts of berth.h that every test needs."""

import ctypes
import os
import sys
import types
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[3]
BUILD = Path(os.environ.get("BERTH_BUILD", ROOT / "build")).resolve()
COMMAND = BUILD / "berth"
# For a process that a test starts. Following a loaded library's thread-local storage can crash
# LeakSanitizer, which finds that memory without it.
LEAK_CHECK = {"ASAN_OPTIONS": "detect_leaks=1:intercept_tls_get_addr=0"}
SANITIZED = b"-fsanitize" in (BUILD / "compile_commands.json").read_bytes()

# The package under test is the checkout's, on the build's library.
os.environ["BERTH_LIBRARY"] = str(BUILD / "libberth.so")
sys.path.insert(0, str(ROOT / "python"))
from berth import _abi as abi  # noqa: E402
from berth._library import functions  # noqa: E402
from berth.errors import BerthError, Status  # noqa: E402

library: Any = types.SimpleNamespace(
    **{f"berth_{name}": each for name, each in functions().items()}
)

__all__ = [
    "BUILD",
    "COMMAND",
    "ROOT",
    "SANITIZED",
    "BerthError",
    "Status",
    "abi",
    "call",
    "library",
]


def call(name: str, *arguments: object) -> None:
    """Calls a function whose last parameter is a berth_error, and raises if it fails."""
    error = abi.Error()
    status = getattr(library, name)(*arguments, ctypes.byref(error))
    if status != Status.OK:
        assert error.status == status
        raise BerthError(status, error.message.decode())
