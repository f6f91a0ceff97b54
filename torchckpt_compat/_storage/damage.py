"""What is wrong with a file, as data and as an error."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from .._errors import DamagedCheckpointError
from .._text import show

LFS_POINTER = "it is a git-LFS pointer, not the data. Run `git lfs pull`"


class Damage(NamedTuple):
    file: str
    key: str | None
    problem: str

    def __str__(self) -> str:
        at = "" if self.key is None else f", key {show(self.key)}"
        return f"{show(self.file, 1000)}{at}: {self.problem}"


class DamageError(DamagedCheckpointError):
    def __init__(self, damage: Damage) -> None:
        super().__init__(f"The checkpoint is damaged. {damage}.")
        self.damage = damage

    def __reduce__(self) -> Any:
        return DamagedCheckpointError, self.args


def refuse(damage: Iterable[Damage]) -> None:
    """Raises the first problem, if there is one."""
    for first in damage:
        raise DamageError(first)


def is_lfs_pointer(head: bytes) -> bool:
    return head.startswith(b"version https://git-lfs")
