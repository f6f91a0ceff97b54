"""`diff`: the keys, shapes and values that differ, holding one item of each side at a time."""

from __future__ import annotations

import argparse
import bisect
import contextlib
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from .._disk.fingerprint import fingerprint, flat_bits
from .._formats.base import Checkpoint, Objects, Progress
from .._formats.detect import open_checkpoint
from .._formats.stored import Lazy, realise
from .._planning.template import flat
from .._tensors import is_dense
from .._text import count, show
from .entries import Path, children, is_pickled, is_tensor, leaves
from .output import FINE, FOUND, Result, progress, shortened, tensor_text

_CHUNK = 1 << 20  # Elements that are compared at a time.
Entries = dict[str, tuple[Path, Any]]


class Difference(NamedTuple):
    key: str
    kind: str  # "only in A", "only in B", "type", "shape", "dtype", "value" or "key"
    detail: str = ""


def run(arguments: argparse.Namespace) -> Result:
    objects = Objects.ANY if arguments.trust else Objects.PLAIN
    with contextlib.ExitStack() as stack:
        paths = arguments.a, arguments.b
        a, b = (stack.enter_context(open_checkpoint(path, arguments.trust)) for path in paths)
        a.require_intact(checksums=False)
        b.require_intact(checksums=False)
        comparison = _Comparison(a, b, stack.enter_context(progress("comparing", a.size)))
        found = list(
            comparison.entries(_entries(a.lazy(objects), ()), _entries(b.lazy(objects), ()))
        )
    data = {"same": not found, "differences": [difference._asdict() for difference in found]}
    lines = [f"{show(d.key) or '(top)'}: {d.kind}{d.detail and ': '}{d.detail}" for d in found]
    summary = count(len(found), "difference") if found else "No differences."
    return Result(FOUND if found else FINE, data, [*shortened(lines, arguments.all), summary])


def _entries(value: Any, path: Path) -> Entries:
    """By flat key, so that formats with another nesting can be compared."""
    entries: Entries = {}
    for own, part in leaves(value, path):
        entries[repr(own) if flat(own) in entries else flat(own)] = own, part
    return entries


class _Comparison:
    def __init__(self, a: Checkpoint, b: Checkpoint, advance: Progress) -> None:
        self._exact, self._advance = (a.is_exact, b.is_exact), advance

    def entries(self, *sides: Entries) -> Iterator[Difference]:
        for key in [key for key in sides[0] if key in sides[1]]:
            yield from self._values(key, sides[0].pop(key), sides[1].pop(key))
        # What is one item on one side, as torch 2.3 saved it, may be many keys on the other.
        for own, other in (sides, sides[::-1]):
            names = sorted(other)
            for key in [key for key, (_, value) in own.items() if is_pickled(value)]:
                span = slice(*(bisect.bisect_left(names, key + end) for end in "./"))
                if inside := {name: other.pop(name) for name in names[span] if name in other}:
                    path, item = own.pop(key)
                    opened = _entries(item.load(), path)
                    yield from self.entries(
                        *((opened, inside) if own is sides[0] else (inside, opened))
                    )
        for side, name, other_is_exact in zip(sides, "AB", self._exact[::-1]):
            for key, (_, value) in side.items():
                # Flattening leaves no trace of an empty dict, so its absence says nothing.
                if other_is_exact or not _is_empty_dict(value):
                    yield Difference(
                        key, f"only in {name}", tensor_text(value) if is_tensor(value) else ""
                    )

    def _values(self, key: str, *sides: tuple[Path, Any]) -> Iterator[Difference]:
        (path_a, a), (path_b, b) = sides
        self._advance(a.nbytes if isinstance(a, Lazy) else 0)
        if all(self._exact) and path_a != path_b:
            yield Difference(key, "key", f"{show(repr(path_a))} in A, {show(repr(path_b))} in B")
        a, b = (value.load() if is_pickled(value) else value for value in (a, b))
        if children(a) or children(b):
            yield from self.entries(_entries(a, path_a), _entries(b, path_b))
        elif is_tensor(a) and is_tensor(b):
            yield from _tensors(key, a, b)
        elif is_tensor(a) or is_tensor(b) or fingerprint(realise(a)) != fingerprint(realise(b)):
            kind = "value" if type(a) is type(b) else "type"
            yield Difference(key, kind, _where(a, b))


def _is_empty_dict(value: Any) -> bool:
    if is_pickled(value) and value.nbytes < 4096:
        value = value.item().outline()
    return isinstance(value, Mapping) and not value


def _tensors(key: str, a: Any, b: Any) -> Iterator[Difference]:
    if tuple(a.shape) != tuple(b.shape) or a.dtype != b.dtype:
        kind = "shape" if tuple(a.shape) != tuple(b.shape) else "dtype"
        yield Difference(key, kind, f"{tensor_text(a)} in A, {tensor_text(b)} in B")
        return
    a, b = (value.load() if isinstance(value, Lazy) else value for value in (a, b))
    if not (is_dense(a) and is_dense(b)):
        if fingerprint(a) != fingerprint(b):
            yield Difference(key, "value", "a sparse, quantized or other special tensor differs")
        return
    changed, gaps = 0, []
    for x, y in zip(*(flat_bits(value).split(_CHUNK) for value in (a, b))):
        # By their bits, so that NaN equals NaN.
        bits = [part.view(torch.uint8).view(-1, x.element_size()) for part in (x, y) if len(part)]
        if bits and not torch.equal(*bits):
            differs = bits[0].ne(bits[1]).any(dim=1)
            wide = torch.complex128 if x.is_complex() else torch.float64
            gap = (x.to(wide) - y.to(wide))[differs].abs().max()
            changed += int(differs.sum())
            gaps.append(
                (x - y).abs().max().double() if x.dtype == torch.int64 and gap < 2**53 else gap
            )
    if changed:
        largest = float(torch.stack(gaps).max())
        yield Difference(
            key, "value", f"{changed:,} of {a.numel():,} differ, by up to {largest:.6g}"
        )


def _where(a: Any, b: Any) -> str:
    """Long sequences print alike, so this names the first entry that differs."""
    if isinstance(a, (list, tuple)) and type(a) is type(b):
        for index, (x, y) in enumerate(zip(a, b)):
            if fingerprint(x) != fingerprint(y):
                return f"entry {index} is {_text(x)} in A, {_text(y)} in B"
        return f"{len(a):,} entries in A, {len(b):,} in B"
    return f"{_text(a)} in A, {_text(b)} in B"


def _text(value: Any) -> str:
    if isinstance(value, int) and value.bit_length() > 256:
        return "a huge integer"
    return tensor_text(value) if is_tensor(value) else show(reprlib.repr(value))
