"""Modules, optimizers and other objects that have `state_dict()` and `load_state_dict()`."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from .._torch.tensors import is_sharded
from .containers import SCALARS, SEQUENCES, substitute
from .marks import Opaque, PerRank, Rank, is_stateful
from .reachable import holds_sharded


class TupleAsList(list[Any]):
    """A tuple that holds one rank's part of something. DCP would pickle a real tuple whole."""

    def __copy__(self) -> TupleAsList:
        return TupleAsList(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> TupleAsList:
        return TupleAsList(copy.deepcopy(list(self), memo))

    def __reduce_ex__(self, protocol: object) -> Any:
        """Torch 2.3 may pickle it all the same, and the item must open without this package."""
        return tuple, (list(self),)


# `async_save` can send the state to another process, where it must still be a list.
ForkingPickler.register(TupleAsList, lambda parts: (TupleAsList, (list(parts),)))


class StateDicts:
    """Asks each stateful object for its state once, because the call may be a collective."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, Any]] = {}
        self.has_sharded = False  # Whether `expanded` met a sharded tensor.

    def resolve(self, value: Any) -> Any:
        """A stateful object's state. Any other value is returned as it is."""
        if not is_stateful(value):
            return value
        if id(value) not in self._known:
            self._known[id(value)] = value, value.state_dict()
        return self._known[id(value)][1]

    def expanded(self, given: Any) -> Mapping[Any, Any]:
        """The state to save: `given`, with each object's state in the object's place.

        It shares every container that needed no change with the caller's.

        >>> StateDicts().expanded({"model": torch.nn.ReLU(), "step": 3})
        {'model': OrderedDict(), 'step': 3}
        """
        state = substitute(given, self._expand, skip=SCALARS | {Opaque})
        if not isinstance(state, Mapping):
            raise TypeError(
                "Expected a state dict, or an object with state_dict() and load_state_dict(), "
                f"got {type(given).__name__}."
            )
        return state

    def _expand(self, part: Any) -> Any:
        """Resolves one part, and makes sure that DCP will see each sharded tensor in it."""
        if type(part) is torch.Tensor and not vars(part):  # Nearly every part, so it comes first.
            return part
        part = self.resolve(part)
        if is_sharded(part):
            if any(placement.is_partial() for placement in getattr(part, "placements", ())):
                raise ValueError("A DTensor holds partial sums. Redistribute it before saving.")
            self.has_sharded = True
        elif not isinstance(part, (Mapping, list, torch.Tensor, PerRank)) and holds_sharded(part):
            if not isinstance(part, SEQUENCES):
                raise TypeError(
                    f"A {type(part).__name__} holds a DTensor or ShardedTensor, where DCP would "
                    "keep a single rank's shard. Put the tensor in a dict or a list."
                )
            return TupleAsList(part) if isinstance(part, tuple) else list(part)
        return part


def with_own_rank_keys(state: Any, rank: Rank) -> Any:
    """The state, with each `per_rank` value in a dict under this rank's key.

    >>> with_own_rank_keys({"seed": PerRank(7, "error")}, Rank(1, 8))
    {'seed': {'rank_1_of_8': opaque(7)}}
    """

    def swap(part: Any) -> Any:
        if type(part) is PerRank:
            return {rank.key: Opaque(part.state())}
        is_bundle = isinstance(part, SEQUENCES) and not isinstance(part, list)
        if is_bundle and _holds_per_rank(part):
            return TupleAsList(part) if isinstance(part, tuple) else list(part)
        return part

    skipped = SCALARS | {Opaque, torch.Tensor}
    return substitute(state, swap, skipped) if _holds_per_rank(state) else state


def _holds_per_rank(value: Any) -> bool:
    """Whether there is a `PerRank` in it. A search by levels is much faster than `reachable`."""
    level = [value]
    seen: dict[int, Any] = {}
    while level and PerRank not in map(type, level):
        new = {id(p): p for p in level if type(p) not in SCALARS and id(p) not in seen}
        seen |= new
        level = []
        for part in new.values():
            if isinstance(part, SEQUENCES):
                level += part
            elif isinstance(part, Mapping):
                level += part.values()
    return bool(level)


def as_plain_data(state: Any) -> Any:
    """The state for a torch file, which needs none of the marks that steer DCP.

    >>> as_plain_data({"seen": Opaque({1}), "pair": TupleAsList([2, 3])})
    {'seen': {1}, 'pair': (2, 3)}
    """

    def unmark(part: Any) -> Any:
        if type(part) is Opaque:
            return part.storable()
        return tuple(part) if type(part) is TupleAsList else part

    return substitute(state, unmark, SCALARS | {torch.Tensor})
