"""`per_rank`: a value of which each rank saves and gets back its own.

It is stored as a dict with one `opaque` item for each rank, under a key such as `rank_1_of_8`.
"""

from __future__ import annotations

import re
import sys
from typing import Any, NamedTuple

from .containers import Mark, substitute
from .opaque import Opaque

RANK_KEY = re.compile(r"rank_(\d{1,9})_of_(\d{1,9})")
_ON_RESIZE = ("error", "keep")
is_in_use = False  # Saves look for marks only in a program that has made one.


class Rank(NamedTuple):
    number: int = 0
    world_size: int = 1

    @property
    def key(self) -> str:
        return f"rank_{self.number}_of_{self.world_size}"


class PerRank(Mark):
    __slots__ = ("on_resize",)

    def __init__(self, value: Any, on_resize: str) -> None:
        self.value, self.on_resize = value, on_resize

    def __repr__(self) -> str:
        return f"per_rank({self.value!r})"

    def __reduce_ex__(self, protocol: object) -> Any:
        """Saves that know the mark replace it first. Any other would keep one rank's value."""
        distributed = getattr(sys.modules.get("torch"), "distributed", None)
        if distributed and distributed.is_available() and distributed.is_initialized():
            raise TypeError(
                "per_rank() works in the dicts and lists of dcp.save, async_save and "
                "save_state_dict_to_disk, with the patches on. Anywhere else it would keep only "
                "one rank's value. Take it out of other objects, or use one of those calls."
            )
        return Opaque(self.state()).__reduce_ex__(protocol)

    def state(self) -> Any:
        """The value to save, with each object's state in the object's place."""
        return substitute(self.value, _plain)


def _plain(part: Any) -> Any:
    while isinstance(part, Mark) or is_stateful(part):
        inner = part.value if isinstance(part, Mark) else part.state_dict()
        if inner is part:
            break
        part = inner
    return part


def per_rank(value: Any, on_resize: str = "error") -> Any:
    """Marks state that differs between ranks, such as RNG state or a data loader.

    Use it in the state to save and in the template. After a load, this rank's value stands in its
    place. An object with `state_dict()` is loaded in place. On another number of ranks the load
    fails, unless `on_resize="keep"`, which keeps the live value and warns.
    """
    global is_in_use
    if on_resize not in _ON_RESIZE:
        raise ValueError(f"Unknown on_resize {on_resize!r}. Use 'error' or 'keep'.")
    is_in_use = True
    while isinstance(value, Mark):
        value = value.value
    return PerRank(value, on_resize)


def is_stateful(value: object) -> bool:
    kind = type(value)
    return callable(getattr(kind, "state_dict", None)) and callable(
        getattr(kind, "load_state_dict", None)
    )
