"""Python handles a signal only between two calls into C, so long calls get a thread."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

T = TypeVar("T")
# A signal that lands on another thread does not wake the main one, so every wait ends this often.
POLL_SECONDS = 0.1


def _start(work: Callable[[], T], future: Future[T]) -> None:
    """Not in a pool: a call that waits must neither hold up the next one nor the exit."""

    def run() -> None:
        if future.running() or future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=run, name="berth", daemon=True).start()


def in_background(work: Callable[[], T]) -> Future[T]:
    """The future can't be cancelled."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    _start(work, future)
    return future


def call_off(future: Future[Any], undo: Callable[[], None]) -> None:
    """`undo` may overtake the call that it is meant for, so it is repeated until that has ended."""
    while not future.done():
        undo()
        wait([future], POLL_SECONDS)
    undo()


def interruptibly(work: Callable[[], T], undo: Callable[[], None] | None = None) -> T:
    """Ctrl-C ends the wait. The work goes on, unless `undo` calls it off."""
    if threading.current_thread() is not threading.main_thread():
        return work()
    future: Future[T] = Future()
    try:
        _start(work, future)
        while not wait([future], POLL_SECONDS).done:
            pass
    except BaseException:
        if not future.cancel() and undo:
            call_off(future, undo)
        raise
    return future.result()
