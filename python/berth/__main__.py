"""Becomes the `berth` command that the package carries."""

import os
import signal
import sys

from ._abi import BUNDLE


def main() -> None:
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # Python ignores these, and exec would keep that
        signal.signal(number, signal.SIG_DFL)
    os.environ.setdefault("BERTH_PYTHON", sys.executable)  # for the relay of weights by gloo
    command = BUNDLE / "berth"
    try:
        os.execv(command, ["berth", *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"berth: can't run {command}: {error.strerror}")


if __name__ == "__main__":
    main()
