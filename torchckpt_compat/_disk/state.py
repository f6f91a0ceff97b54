"""Turns the caller's state into plain containers, and hands loaded values back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from .._containers import SCALARS, substitute, with_changes
from .._opaque import Opaque
from .._planning.layout import TupleAsList
from .._tensors import holds_sharded, is_sharded

_LEAVES = SCALARS | {torch.Tensor, torch.nn.Parameter, Opaque}


def is_stateful(value: object) -> bool:
    methods = (getattr(type(value), name, None) for name in ("state_dict", "load_state_dict"))
    return all(map(callable, methods))


class State:
    """`value` has the state dict of each module, optimizer or other stateful object in its place.

    It shares every container that needed no change with the caller's.
    """

    def __init__(self, given: Any) -> None:
        self.given, self.is_sharded = given, False
        self._own_state: dict[int, Any] = {}
        self._done: dict[int, tuple[Any, Any]] = {}
        self.value = substitute(given, self._expand, self._done, _LEAVES)
        if not isinstance(self.value, Mapping):
            raise TypeError(
                "Expected a state dict, or an object with state_dict() and load_state_dict(), "
                f"got {type(given).__name__}."
            )

    def hand_back(self) -> None:
        """After a load into `value`."""
        self._hand_back(self.given, self.value)

    def _expand(self, part: Any) -> Any:
        if type(part) in (dict, list):
            return part
        if is_sharded(part):
            if any(placement.is_partial() for placement in getattr(part, "placements", ())):
                raise ValueError("A DTensor holds partial sums. Redistribute it before saving.")
            self.is_sharded = True
        elif is_stateful(part):
            self._own_state[id(part)] = state = part.state_dict()
            return substitute(state, self._expand, self._done, _LEAVES)
        elif not isinstance(part, (dict, list)) and holds_sharded(part):
            if not isinstance(part, (tuple, Mapping)):
                raise TypeError(
                    f"A {type(part).__name__} holds a DTensor or ShardedTensor, where DCP would "
                    "keep a single rank's shard. Put the tensor in a dict or a list."
                )
            return TupleAsList(part) if isinstance(part, tuple) else dict(part)
        return part

    def _hand_back(self, given: Any, loaded: Any) -> Any:
        if id(given) in self._own_state:
            given.load_state_dict(self._hand_back(self._own_state[id(given)], loaded))
            return given
        if self._done.get(id(given), (given, given))[1] is given:
            return loaded
        if isinstance(given, Mapping) and isinstance(loaded, Mapping):
            parts = {k: self._hand_back(given.get(k), part) for k, part in loaded.items()}
            for key, part in parts.items():
                if key not in given or part is not given[key]:
                    given[key] = part  # type: ignore[index]
            return given
        if isinstance(given, (list, tuple)) and isinstance(loaded, (list, tuple)):
            items = [*map(self._hand_back, given, loaded), *loaded[len(given) :]]
            same_length = len(items) == len(given)
            kind = tuple if isinstance(given, tuple) else list
            return with_changes(given, dict(enumerate(items))) if same_length else kind(items)
        return loaded
