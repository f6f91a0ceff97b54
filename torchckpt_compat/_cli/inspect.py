"""`inspect`: what a checkpoint holds, without reading tensor data or running its code."""

from __future__ import annotations

import argparse
import contextlib
import reprlib
from collections.abc import Iterator
from typing import Any

import torch

from .._errors import CheckpointError
from .._formats.detect import open_checkpoint
from .._formats.skeleton import foreign_name, parts
from .._formats.torch_file import TorchFile
from .._planning.template import flat
from .._text import count, show
from .entries import children, is_pickled, is_tensor, leaves
from .findings import findings
from .origin import origin
from .output import FINE, FOUND, Result, shortened, size_text, tensor_text

_WHOLE_TREE = 200  # Keys. A larger tree shows the first entries of each container.
_FIRST = 10
_LARGEST_OPENED = 1 << 16


def run(arguments: argparse.Namespace) -> Result:
    with open_checkpoint(arguments.path, trusted=False) as checkpoint:
        outline = checkpoint.outline()
        entries = [_entry(flat(path), value) for path, value in leaves(outline)]
        damage = list(checkpoint.damage(checksums=False))
        written_by, protocol = origin(checkpoint), _protocol(checkpoint)
        trouble = findings(checkpoint, outline)
        everything = arguments.all or len(entries) <= _WHOLE_TREE
        tree = [] if arguments.json else _tree(outline, everything)
    data = {
        "path": checkpoint.path,
        "format": checkpoint.format,
        "pickle_protocol": protocol,
        "written_by": written_by._asdict(),
        "bytes": checkpoint.size,
        "keys": entries,
        "findings": [finding._asdict() for finding in trouble],
        "damage": [problem._asdict() for problem in damage],
    }
    tensors = sum("shape" in entry for entry in entries)
    lines = [
        f"Path:        {checkpoint.path}",
        f"Format:      {checkpoint.format}{f', pickle protocol {protocol}' if protocol else ''}",
        f"Written by:  {written_by}",
        f"Holds:       {count(len(entries), 'key')}, {count(tensors, 'tensor')}, "
        f"{size_text(checkpoint.size)}",
        "",
        *tree,
        "",
        f"Stock torch {torch.__version__}{':' if trouble else ' has nothing to trip over.'}",
        *(f"- {f.problem} ({f'handled by {f.patch}' if f.patch else 'no patch'})" for f in trouble),
        *shortened([f"DAMAGED: {problem}" for problem in damage], arguments.all),
    ]
    return Result(FOUND if damage else FINE, data, lines)


def _protocol(checkpoint: Any) -> int | None:
    if isinstance(checkpoint, TorchFile):
        return checkpoint.unpickled[0].framing.protocol
    if checkpoint.format != "dcp" or not checkpoint.shards.places:
        return None
    # Only an item that is too large for protocol 2 has another, so the largest speaks for all.
    places = checkpoint.shards.places
    index = max(places, key=lambda i: (checkpoint.saved.is_pickle(i.fqn), places[i].length))
    with contextlib.suppress(CheckpointError, OSError):
        return checkpoint.shards.item(index).protocol()
    return None


def _entry(key: str, value: Any) -> dict[str, Any]:
    if is_tensor(value):
        dtype = str(value.dtype).removeprefix("torch.")
        return {
            "key": key,
            "type": "tensor",
            "dtype": dtype,
            "shape": value.shape,
            "bytes": value.nbytes,
        }
    if is_pickled(value):
        return {"key": key, "type": "pickle", "bytes": value.nbytes}
    return {"key": key, "type": foreign_name(value) or type(value).__name__}


def _tree(outline: Any, everything: bool) -> list[str]:
    if not children(outline):
        return [_describe(outline)]
    lines: list[str] = []
    for line in _branches(outline, "", everything):
        if not everything and len(lines) == _WHOLE_TREE:
            return [*lines, "... (--all lists everything)"]
        lines.append(line)
    return lines


def _branches(value: Any, indent: str, everything: bool) -> Iterator[str]:
    inner = children(value)
    shown = inner if everything else inner[: _FIRST if indent else 2 * _FIRST]
    width = min(40, max(len(show(name, 120)) for name, _ in shown))
    for name, part in shown:
        part = _opened(part)
        if children(part):
            tensors = [leaf for _, leaf in leaves(part) if is_tensor(leaf)]
            size = size_text(sum(tensor.nbytes for tensor in tensors))
            total = f"  ({count(len(tensors), 'tensor')}, {size})" if tensors else ""
            yield f"{indent}{show(name, 120)}/{total}"
            yield from _branches(part, indent + "  ", everything)
        else:
            yield f"{indent}{show(name, 120):<{width}}  {_describe(part)}"
    if len(shown) < len(inner):
        yield f"{indent}... and {len(inner) - len(shown):,} more (--all lists them)"


def _opened(value: Any) -> Any:
    """A small DCP item is shown by its content, with its objects left unbuilt."""
    if is_pickled(value) and value.nbytes <= _LARGEST_OPENED:
        with contextlib.suppress(CheckpointError, OSError, KeyError):
            return value.item().outline()
    return value


def _describe(value: Any) -> str:
    if is_tensor(value):
        return f"{tensor_text(value)}  {size_text(value.nbytes)}"
    if is_pickled(value):
        return f"pickled value  {size_text(value.nbytes)}"
    if name := foreign_name(value):
        return f"object {show(name)}"
    objects = {foreign_name(part): None for _, part in parts(value)}
    if isinstance(value, (bytes, bytearray)) and len(value) > 30:
        return f"{type(value).__name__}  {size_text(len(value))}"
    if any(objects) or (isinstance(value, int) and value.bit_length() > 256):
        return f"{type(value).__name__} with {show(next(filter(None, objects), 'many digits'))}"
    return reprlib.repr(value)
