"""Modules, optimizers and other objects that have `state_dict()` and `load_state_dict()`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from .._torch.tensors import is_sharded
from .containers import SCALARS, SEQUENCES, substitute
from .opaque import Opaque
from .reachable import holds_sharded


class TupleAsList(list[Any]):
    """A tuple that holds sharded tensors. DCP would pickle a real tuple, shards and all."""


def is_stateful(value: object) -> bool:
    kind = type(value)
    return callable(getattr(kind, "state_dict", None)) and callable(
        getattr(kind, "load_state_dict", None)
    )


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
        """
        state = substitute(given, self._expand, skip=SCALARS | {Opaque})
        if not isinstance(state, Mapping):
            raise TypeError(
                "Expected a state dict, or an object with state_dict() and load_state_dict(), "
                f"got {type(given).__name__}."
            )
        return state

    def _expand(self, part: Any) -> Any:
        part = self.resolve(part)
        if is_sharded(part):
            if any(placement.is_partial() for placement in getattr(part, "placements", ())):
                raise ValueError("A DTensor holds partial sums. Redistribute it before saving.")
            self.has_sharded = True
        elif not isinstance(part, (Mapping, list, torch.Tensor)) and holds_sharded(part):
            if not isinstance(part, SEQUENCES):
                raise TypeError(
                    f"A {type(part).__name__} holds a DTensor or ShardedTensor, where DCP would "
                    "keep a single rank's shard. Put the tensor in a dict or a list."
                )
            return TupleAsList(part) if isinstance(part, tuple) else list(part)
        return part
