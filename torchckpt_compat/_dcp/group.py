"""Steps that all ranks take together, so that a failure on one raises on all."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from .._errors import CheckpointError
from .._text import cause
from .._tree.per_rank import Rank


class Group:
    def __init__(self, process_group: Any = None, alone: bool = False) -> None:
        self.process_group = process_group
        together = not alone and dist.is_available() and dist.is_initialized()
        self.is_alone = not together
        self.rank = dist.get_rank(process_group) if together else 0  # -1 outside the group.
        self.size = dist.get_world_size(process_group) if together and self.rank >= 0 else 1

    def as_rank(self) -> Rank:
        return Rank(max(self.rank, 0), self.size)

    def step(
        self,
        each: Callable[[], Any] = lambda: None,
        first: Callable[[list[Any]], list[Any] | None] = lambda results: None,
    ) -> Any:
        """Runs `each` on every rank, then `first` on rank 0 with all their results.

        Returns this rank's entry of the list that `first` gives, if it gives one.
        """
        if self.size == 1:
            return (first([each()]) or [None])[0]
        leader = 0 if self.process_group is None else dist.get_global_rank(self.process_group, 0)
        own_error, message = self._attempt(lambda: pickle.dumps(each()))
        messages: Any = [None] * self.size if self.rank == 0 else None
        dist.gather_object(message, messages, leader, self.process_group)
        if self.rank == 0:
            outcome = next((m for m in messages if isinstance(m, _Failure)), None)
            if outcome is None:
                own_error, outcome = self._attempt(lambda: self._combine(first, messages))
            messages = [outcome] * self.size if isinstance(outcome, _Failure) else outcome
        reply: list[Any] = [None]
        dist.scatter_object_list(reply, messages, leader, self.process_group)
        if isinstance(own_error, (Exception, KeyboardInterrupt, SystemExit)):
            raise own_error
        if isinstance(reply[0], _Failure):
            raise reply[0].error() from own_error
        return pickle.loads(reply[0])

    def _combine(self, first: Callable[[list[Any]], Any], messages: list[bytes]) -> list[bytes]:
        replies = first([pickle.loads(message) for message in messages]) or [None] * self.size
        return [pickle.dumps(reply) for reply in replies]

    def _attempt(self, work: Callable[[], Any]) -> tuple[BaseException | None, Any]:
        try:
            return None, work()
        except BaseException as error:
            return error, _Failure(self.rank, error)


def error_from(rank: int, error: BaseException) -> Exception:
    """Another rank's error, as an ordinary exception that names the rank."""
    return _Failure(rank, error).error()


class _Failure:
    """An error as text, because an exception of the user's own may not pickle."""

    def __init__(self, rank: int, error: BaseException) -> None:
        known = [k for k in type(error).__mro__ if k.__module__ in ("builtins", "torchckpt_compat")]
        usable = isinstance(error, Exception) and not isinstance(error, UnicodeError)
        self.kind = known[0] if usable and known[0] is not Exception else CheckpointError
        self.errno = getattr(error, "errno", None) if isinstance(error, OSError) else None
        is_clear = type(error) is self.kind or isinstance(error, CheckpointError)
        text = f"{error}" if is_clear else cause(error)
        self.text = f"{text} (on rank {rank})"

    def error(self) -> Exception:
        try:
            return self.kind(self.text) if self.errno is None else self.kind(self.errno, self.text)
        except TypeError:
            return CheckpointError(self.text)
