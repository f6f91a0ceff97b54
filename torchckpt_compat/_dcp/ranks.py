"""The ranks of a save or load, and the ways in which they talk to each other."""

from __future__ import annotations

import pickle
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from .._engine.patch import Releases, release_of
from .._errors import CheckpointError
from .._text import cause
from .._torch import dcp
from .._transfer.staging import memory_of
from .._tree.marks import Opaque, Rank
from .._tree.stateful import with_own_rank_keys
from .._tree.tree import DCP, Tree

if TYPE_CHECKING:
    from torch.distributed.checkpoint import SavePlanner

_LARGEST_PADDED = 64 << 10  # Bytes.
# By the job's store, which `destroy_process_group` lets go of. The connections go with it.
_private_groups: weakref.WeakKeyDictionary[dist.Store, PrivateGroup] = weakref.WeakKeyDictionary()


class Group:
    """The ranks of a process group, or this process alone."""

    def __init__(self, process_group: dist.ProcessGroup | None = None, alone: bool = False) -> None:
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

        Returns this rank's entry of the list that `first` gives, if it gives one. A failure on one
        rank raises on all.
        """
        if self.size == 1:
            return (first([each()]) or [None])[0]
        own_error, message = self._attempt(lambda: pickle.dumps(each()))
        messages = self.gather(message)
        if self.rank == 0:
            outcome = next((m for m in messages if isinstance(m, _Failure)), None)
            if outcome is None:
                own_error, outcome = self._attempt(lambda: self._combine(first, messages))
            messages = [outcome] * self.size if isinstance(outcome, _Failure) else outcome
        reply = self.scatter(messages)
        if isinstance(own_error, (Exception, KeyboardInterrupt, SystemExit)):
            raise own_error
        if isinstance(reply, _Failure):
            raise reply.error() from own_error
        return pickle.loads(reply)

    def gather(self, message: object) -> Any:
        """On rank 0, the list of all ranks' messages. None on the others."""
        messages = [None] * self.size if self.rank == 0 else None
        dist.gather_object(message, messages, self._global_rank(0), self.process_group)
        return messages

    def scatter(self, messages: list[Any] | None) -> Any:
        """This rank's entry of rank 0's list."""
        reply = [None]
        dist.scatter_object_list(reply, messages, self._global_rank(0), self.process_group)
        return reply[0]

    def collect(self, data: bytes) -> list[bytes]:
        """On rank 0, every rank's bytes. Large ones go one by one, because a gather pads all."""
        is_small = len(data) <= _LARGEST_PADDED or self.rank == 0
        messages = self.gather(data if is_small else len(data)) or []
        devices = (self.process_group or dist.group.WORLD)._device_types
        device = "cpu" if not devices or torch.device("cpu") in devices else devices[0].type
        if not is_small:
            tensor = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(device)
            dist.send(tensor, self._global_rank(0), self.process_group)
        for rank, size in enumerate(messages):
            if isinstance(size, int):
                tensor = torch.empty(size, dtype=torch.uint8, device=device)
                dist.recv(tensor, self._global_rank(rank), self.process_group)
                tensor = tensor.cpu()
                messages[rank] = bytes(memory_of(tensor))
        return messages

    def _global_rank(self, rank: int) -> int:
        group = self.process_group
        return rank if group is None else dist.get_global_rank(group, rank)

    def _combine(self, first: Callable[[list[Any]], Any], messages: list[bytes]) -> list[bytes]:
        replies = first([pickle.loads(message) for message in messages]) or [None] * self.size
        return [pickle.dumps(reply) for reply in replies]

    def _attempt(self, work: Callable[[], Any]) -> tuple[BaseException | None, Any]:
        try:
            return None, work()
        except BaseException as error:
            return error, _Failure(self.rank, error)


class PrivateGroup(Group):
    """All ranks of the job, on gloo connections that only `async_save` uses.

    Two threads that share a group can issue their collectives in another order on each rank. This
    is no torch process group, so it does not change how later groups are counted and named. It
    connects at its first use, in the saving thread.
    """

    def __init__(self, store: dist.Store) -> None:
        super().__init__()
        self._store, self._timeout = dist.PrefixStore("torchckpt_compat", store), dcp.job_timeout()
        self._gloo: dist.ProcessGroupGloo | None = None
        self._has_tried = False

    @classmethod
    def of_job(cls) -> PrivateGroup | None:
        """None if there is no job, or if its backend only imitates other ranks."""
        if not (dist.is_available() and dist.is_initialized() and dist.is_gloo_available()):
            return None
        if not any(real in str(dist.get_backend()) for real in ("gloo", "ccl", "undefined")):
            return None
        store = dcp.job_store()
        return _private_groups.get(store) or _private_groups.setdefault(store, cls(store))

    def gather(self, message: object) -> Any:
        if self.rank:
            return self._send(message, 0)
        return [message, *map(self._receive, range(1, self.size))]

    def scatter(self, messages: list[Any] | None) -> Any:
        if messages is None or self.rank:
            return self._receive(0)
        for rank in range(1, self.size):
            self._send(messages[rank], rank)
        return messages[0]

    def broadcast(self, message: object) -> Any:
        """Rank 0's message. It spreads down a binary tree of the ranks."""
        message = self._receive((self.rank - 1) // 2) if self.rank else message
        for rank in range(2 * self.rank + 1, min(2 * self.rank + 3, self.size)):
            self._send(message, rank)
        return message

    def _send(self, message: object, rank: int) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(message)), dtype=torch.uint8)
        for tensor in (torch.tensor([len(data)], device="cpu"), data):
            self._connected().send([tensor], rank, 0).wait()

    def _receive(self, rank: int) -> Any:
        size = torch.tensor([0], device="cpu")
        self._connected().recv([size], rank, 0).wait()
        data = torch.empty(int(size), dtype=torch.uint8, device="cpu")
        self._connected().recv([data], rank, 0).wait()
        return pickle.loads(memory_of(data))

    def _connected(self) -> dist.ProcessGroupGloo:
        """It is never tried again, because ranks could then pair up different saves."""
        if not self._has_tried:
            self._has_tried = True
            store = dist.PrefixStore(str(self._wait_for_all_ranks()), self._store)
            self._gloo = dist.ProcessGroupGloo(store, self.rank, self.size, self._timeout)
        if self._gloo is None:
            raise CheckpointError("The ranks failed to connect for an earlier async_save.")
        return self._gloo

    def _wait_for_all_ranks(self) -> int:
        """Returns the number of this meeting, because a restarted job may find its old store.

        It polls: a wait inside the store would keep the training thread from using the store.
        """
        add, tickets, pause = self._store.add, {}, 0.001
        deadline = time.monotonic() + self._timeout.total_seconds()
        add("meeting", int(self.rank == 0))
        while time.monotonic() < deadline and dist.is_initialized():
            number = add("meeting", 0)
            if number not in tickets:
                tickets[number] = add(f"{number}/arrived", 1)
            if self.rank == 0 and add(f"{number}/arrived", 0) == self.size:
                add(f"{number}/begun", 1)
            if tickets[number] <= self.size and add(f"{number}/begun", 0):
                return number
            time.sleep(pause := min(2 * pause, 0.25))
        raise CheckpointError(
            f"async_save timed out, because not all ranks called it within {self._timeout}."
        )


def with_rank_keys(state: Any, planner: SavePlanner | None, group: Group) -> Any:
    """The state as DCP stores it, with each `per_rank` value in a dict under its rank's key."""
    marked = with_own_rank_keys(state, group.as_rank())
    if marked is not state and not getattr(planner, "flatten_state_dict", True):
        raise ValueError("per_rank() needs a planner with flatten_state_dict=True.")
    return marked


def share_on_old_torch(marked: Any, group: Group) -> None:
    """Up to 2.3, torch saves a dict without tensors as one item, from one rank.

    So that rank needs the `per_rank` values of all, which costs one exchange.
    """
    rank = group.as_rank()
    if group.size == 1 or release_of(torch.__version__) in Releases(since=(2, 4)):
        return
    nodes = Tree(marked, DCP, ambiguous=()).containers.values()
    dicts = {node.key: node.value for node in nodes if list(node.children) == [rank.key]}
    values = {key: by_rank[rank.key].storable() for key, by_rank in dicts.items()}
    everyone = group.step(lambda: values, lambda all_values: [all_values] * len(all_values))
    for by_rank in dicts.values():  # So that all ranks end with the same order, and compare equal.
        by_rank.clear()
    for number, values in enumerate(everyone):
        for key in dicts.keys() & values.keys():
            dicts[key][rank._replace(number=number).key] = Opaque(values[key])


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
