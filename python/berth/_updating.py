"""The half of `Engine` that writes weights, and keeps an update whole across calls and threads."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import os
import threading
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ._tensors import Source, Weights, buckets
from ._threads import check_stop, interruptibly
from .errors import BerthError, ConflictError, Status, failure, invalid
from .outputs import EngineStatus

if TYPE_CHECKING:
    from typing import Self


@dataclasses.dataclass
class Update:
    """One that is open."""

    of_one_call: bool
    ticket: int | None  # a server's name for it
    failure: str | None = None
    waiting: list[None] = dataclasses.field(default_factory=list)  # buckets; a list needs no lock

    def check(self) -> None:
        if self.failure is not None:
            message = f"the update has failed, and must be begun again: {self.failure}"
            raise failure(Status.CONFLICT, message)


class Updating(abc.ABC):
    def __init__(self) -> None:
        self._update_lock = threading.RLock()
        self._update: Update | None = None

    @abc.abstractmethod
    def status(self) -> EngineStatus: ...

    def load_weights(self, weights: Weights, version: str | None = None) -> int:
        """Writes a state_dict, or pairs of a name and a tensor, and says how many there were.
        It is part of the open update, or else an update of its own."""
        return self._load(self._join(), weights, version)

    def _join(self) -> Update | None:
        """The open update, which now can't succeed unless `_load` follows."""
        update = self._update
        if not update or update.of_one_call:
            return None
        update.waiting.append(None)
        return update

    def _load(self, meant: Update | None, weights: Weights, version: str | None) -> int:
        """`meant` was open when the call was made. A bucket that waited for its turn until that had
        ended must not become an update of its own, which would serve part of a model."""
        with self._update_lock:
            if meant and meant is not self._update:
                raise failure(Status.CONFLICT, "the update has ended, and this bucket is too late")
            if meant:
                meant.waiting.pop()
            if self._update:
                return self._write_all(self._update, weights, version)
            update = self._open(None, of_one_call=True)
            with self._abandoned_on_error():
                if not (count := self._write_all(update, weights, version)):
                    raise invalid("there are no tensors to load; has an iterator been used up?")
            self.finish_weight_update()
            return count

    def _write_all(self, update: Update, weights: Weights, version: str | None) -> int:
        update.check()
        try:
            if version is not None:
                self.set_weight_version(version)
            count = 0
            for bucket in buckets(weights):
                check_stop()
                self._write(bucket)
                count += len(bucket)
                bucket.clear()  # before the next tensor is made
            check_stop()
        except BaseException as error:
            # The engine knows nothing of a tensor that never reached it.
            update.failure = str(error) or type(error).__name__
            with contextlib.suppress(BerthError):  # so that no request waits for it
                self._abandon()
            raise
        return count

    @contextlib.contextmanager
    def update(self, version: str | None = None) -> Iterator[Self]:
        """Makes the `load_weights` calls inside it one update. An exception abandons it."""
        self.start_weight_update(version)
        with self._abandoned_on_error():
            yield self
        self.finish_weight_update()

    @contextlib.contextmanager
    def _abandoned_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            # If the engine has gone, the first error says more.
            with contextlib.suppress(BerthError):
                self.abandon_weight_update()
            raise

    def start_weight_update(self, version: str | None = None) -> None:
        """Returns once the requests that can run have finished. New ones wait for its end."""
        self._open(version, of_one_call=False)

    def _open(self, version: str | None, of_one_call: bool) -> Update:
        with self._update_lock:
            if self._update and (self._update.failure or self.status().state != "updating"):
                self.abandon_weight_update()
            if self._update or self._is_updated_by_another():
                whose = "" if self._update else " for another client"
                message = f"an update is open{whose}; finish or abandon it first"
                raise failure(Status.CONFLICT, message)
            ticket = interruptibly(self._begin, undo=self._abandon)
            with self._abandoned_on_error():
                self._update = update = Update(of_one_call, ticket)
                if version is not None:
                    self.set_weight_version(version)
            return update

    def _is_updated_by_another(self) -> bool:
        return False

    def finish_weight_update(self, version: str | None = None) -> None:
        """Publishes the update's version, or raises if any part of it failed."""
        with self._update_lock:
            if not self._update:
                raise failure(Status.CONFLICT, "no update is open, so there is nothing to publish")
            if self._update.waiting and not self._update.failure:
                self._update.failure = "it was finished before all its buckets had been written"
            with self._abandoned_on_error():
                self._update.check()
            if version is not None:
                try:
                    self.set_weight_version(version)
                except ConflictError:
                    self.abandon_weight_update()
                    raise
            with self._abandoned_on_error():
                self._finish()
            self._update = None

    def abandon_weight_update(self) -> None:
        """Whatever the update wrote is missing until a later one writes it."""
        with self._update_lock:
            try:
                self._abandon()
            finally:
                self._update = None

    @abc.abstractmethod
    def reload_weights(
        self, folder: str | os.PathLike[str] | None = None, version: str | None = None
    ) -> None:
        """Reads a whole model from a folder on the engine's machine; by default, the latest."""

    def collective_rpc(self, method: str, *, kwargs: Mapping[str, Any] | None = None) -> list[None]:
        """Only "reload_weights", which is how vLLM's scripts come back from a level-2 sleep."""
        rest = dict(kwargs or {})
        folder, version = rest.pop("weights_path", None), rest.pop("weight_version", None)
        if method != "reload_weights" or rest:
            raise failure(
                Status.UNSUPPORTED,
                f"collective_rpc has {min(rest, default=method)!r}, but takes only reload_weights, "
                "with weights_path and weight_version; pass tensors to load_weights",
            )
        self.reload_weights(folder, version)
        return [None]

    @abc.abstractmethod
    def set_weight_version(self, version: str) -> None:
        """Renames the weights. In an open update, it sets the version to publish."""

    @abc.abstractmethod
    def digest(self) -> int:
        """A hash of all the weights in memory, whatever their placement."""

    @abc.abstractmethod
    def _begin(self) -> int | None: ...

    @abc.abstractmethod
    def _write(self, sources: list[Source]) -> None: ...

    @abc.abstractmethod
    def _finish(self) -> None: ...

    @abc.abstractmethod
    def _abandon(self) -> None: ...
