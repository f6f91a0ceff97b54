"""`diff`: the keys, shapes and values that differ, holding one item of each side at a time."""

from __future__ import annotations

import argparse
import bisect
import contextlib
import reprlib
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from .._formats.checkpoint import Checkpoint, TrustLevel
from .._formats.detect import open_checkpoint
from .._formats.manifest import Entry
from .._plan.whole import outline, read_entries
from .._storage.damage import refuse
from .._text import count, show
from .._torch.tensors import is_dense
from .._transfer.reading import Progress
from .._tree.fingerprint import fingerprint, flat_bits
from .._tree.rules import is_tensor
from .._tree.tree import Kind, Node, flat
from .entries import ends, is_pickled, tree_of
from .options import located
from .output import FINE, FOUND, Result, progress, shortened, tensor_text

_CHUNK = 1 << 20  # Elements that are compared at a time.
_LARGEST_EMPTY_DICT = 4096  # Bytes, as a DCP item.
Names = tuple[Any, ...]


class Difference(NamedTuple):
    key: str
    kind: str  # "only in A", "only in B", "type", "shape", "dtype", "value" or "key"
    detail: str = ""


class _Side:
    """A part of one checkpoint, by flat key, so that formats with another nesting compare."""

    def __init__(self, checkpoint: Checkpoint, value: Any, above: Names = ()) -> None:
        self.checkpoint, top = checkpoint, tree_of(value)
        self.leaves: dict[str, tuple[Names, Any]] = {}
        paths = [((*above, *node.names), node.value) for node in ends(top)]
        uses = Counter(flat(names) for names, _ in paths)
        for names, leaf in paths:
            self.leaves[repr(names) if uses[flat(names)] > 1 else flat(names)] = names, leaf
        containers = (node for node in top.walk() if node.children)
        self.kinds = {(*above, *node.names): _kind(node) for node in containers}

    def read(self, value: Any) -> Any:
        is_unread = type(value) is Entry
        return read_entries(self.checkpoint, [value.key])[value.key] if is_unread else value

    def part(self, keys: list[str]) -> _Side:
        """Moves some leaves to a side of their own."""
        part = _Side(self.checkpoint, {})
        part.leaves, part.kinds = {key: self.leaves.pop(key) for key in keys}, self.kinds
        return part

    def is_empty_dict(self, value: Any) -> bool:
        if is_pickled(value) and self.checkpoint.stored_size(value.key) < _LARGEST_EMPTY_DICT:
            value = self.checkpoint.outline_of(value.key)
        return isinstance(value, Mapping) and not value


def run(arguments: argparse.Namespace) -> Result:
    trust = TrustLevel.ANY if arguments.trust else TrustLevel.PLAIN
    with contextlib.ExitStack() as stack:
        sides = []
        for path in (arguments.a, arguments.b):
            checkpoint = stack.enter_context(
                open_checkpoint(located(arguments, path), trust, checked=False)
            )
            refuse(checkpoint.damage(checksums=False))
            checkpoint.build_objects_for([""], None)
            sides.append(_Side(checkpoint, outline(checkpoint)))
        advance = stack.enter_context(progress("comparing", sides[0].checkpoint.size))
        found = list(_compare(*sides, advance=advance))
    data = {"same": not found, "differences": [difference._asdict() for difference in found]}
    lines = [f"{show(d.key) or '(top)'}: {d.kind}{d.detail and ': '}{d.detail}" for d in found]
    summary = count(len(found), "difference") if found else "No differences."
    return Result(FOUND if found else FINE, data, [*shortened(lines, arguments.all), summary])


def _compare(a: _Side, b: _Side, *, advance: Progress) -> Iterator[Difference]:
    for names in min(a.kinds, b.kinds, key=len):
        kinds = a.kinds.get(names), b.kinds.get(names)
        if None not in kinds and kinds[0] != kinds[1]:
            yield Difference(flat(names), "type", f"a {kinds[0]} in A, a {kinds[1]} in B")
    for key in [key for key in a.leaves if key in b.leaves]:
        yield from _compare_leaf(key, a, b, advance)
    # What is one item on one side, as DCP saves a tuple, may be many keys on the other.
    for own, other in ((a, b), (b, a)):
        keys = sorted(other.leaves)
        for key in [key for key, (_, value) in own.leaves.items() if is_pickled(value)]:
            span = slice(*(bisect.bisect_left(keys, key + end) for end in "./"))
            if inside := [name for name in keys[span] if name in other.leaves]:
                names, item = own.leaves.pop(key)
                pair = _Side(own.checkpoint, own.read(item), names), other.part(inside)
                yield from _compare(*(pair if own is a else pair[::-1]), advance=advance)
    for own, other, name in ((a, b, "A"), (b, a, "B")):
        for key, (_, value) in own.leaves.items():
            # Flattening leaves no trace of an empty dict, so its absence says nothing.
            if other.checkpoint.is_exact or not own.is_empty_dict(value):
                detail = tensor_text(value) if is_tensor(value) else ""
                yield Difference(key, f"only in {name}", detail)


def _compare_leaf(key: str, a: _Side, b: _Side, advance: Progress) -> Iterator[Difference]:
    (names_a, x), (names_b, y) = a.leaves.pop(key), b.leaves.pop(key)
    advance(x.nbytes if type(x) is Entry else 0)
    if a.checkpoint.is_exact and b.checkpoint.is_exact and names_a != names_b:
        yield Difference(key, "key", f"{show(repr(names_a))} in A, {show(repr(names_b))} in B")
    x, y = a.read(x) if is_pickled(x) else x, b.read(y) if is_pickled(y) else y
    if is_tensor(x) and is_tensor(y):
        if tuple(x.shape) != tuple(y.shape) or x.dtype != y.dtype:
            kind = "shape" if tuple(x.shape) != tuple(y.shape) else "dtype"
            yield Difference(key, kind, f"{tensor_text(x)} in A, {tensor_text(y)} in B")
        else:
            yield from _tensors(key, a.read(x), b.read(y))
    elif tree_of(x).children or tree_of(y).children:
        sides = _Side(a.checkpoint, x, names_a), _Side(b.checkpoint, y, names_b)
        yield from _compare(*sides, advance=advance)
    elif is_tensor(x) or is_tensor(y) or fingerprint(x) != fingerprint(y):
        yield Difference(key, "value" if type(x) is type(y) else "type", _where(x, y))


def _kind(node: Node) -> str:
    """DCP keeps neither a mapping's class nor a list's, so those count by their family."""
    family = next(
        (kind for kind in (list, tuple) if isinstance(node.value, kind)), type(node.value)
    )
    return "dict" if node.kind is Kind.DICT else family.__name__


def _tensors(key: str, a: Any, b: Any) -> Iterator[Difference]:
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
