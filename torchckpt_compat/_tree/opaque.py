"""`opaque`: a value that DCP stores as one item."""

from __future__ import annotations

import copy
import operator
from typing import Any

from .containers import Mark, substitute


class Opaque(Mark):
    """Neither a mapping nor a list, so DCP does not look inside. It pickles as its plain value."""

    __slots__ = ()

    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"opaque({self.value!r})"

    def __copy__(self) -> Opaque:
        return Opaque(self.value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Opaque:
        """`async_save` stages a copy, which must still be one item."""
        return Opaque(copy.deepcopy(self.value, memo))

    def __reduce_ex__(self, protocol: object) -> Any:
        return operator.getitem, ((self.storable(),), 0)

    def storable(self) -> Any:
        from .reachable import holds_sharded

        if holds_sharded(self.value):
            raise ValueError(
                "opaque() holds a DTensor or ShardedTensor, of which one item would keep a single "
                "rank's shard. Move the sharded tensor out of the opaque or per_rank value."
            )
        return self.value


def opaque(value: Any) -> Any:
    """Marks state whose shape changes during a run, so that DCP stores and restores it whole.

    Use it in `state_dict()`. After a load the plain value stands in its place.
    """
    from multiprocessing.reduction import ForkingPickler

    # `async_save` can send the state to another process, where it must still be marked.
    ForkingPickler.register(Opaque, lambda marked: (opaque, (marked.value,)))
    return value if type(value) is Opaque else Opaque(value)


def without_opaque(value: Any) -> Any:
    """Unwraps every `opaque` and `per_rank` in mappings and sequences."""
    return substitute(value, lambda part: part.value if isinstance(part, Mark) else part)
