"""`inspect`: what a checkpoint holds, without reading tensor data or running its code."""

from __future__ import annotations

import argparse
import contextlib
import reprlib
from collections.abc import Iterator
from typing import Any

import torch

from .._errors import CheckpointError
from .._formats.checkpoint import Checkpoint, TrustLevel
from .._formats.detect import open_checkpoint
from .._formats.outlining import stand_in_name, unbuilt_parts
from .._formats.torch_file import TorchFile
from .._plan.whole import outline
from .._text import count, show
from .._tree.rules import is_tensor
from .._tree.tree import Node, flat
from .entries import ends, is_pickled, tree_of
from .findings import findings
from .options import located
from .origin import origin
from .output import FINE, FOUND, Result, shortened, size_text, tensor_text

_WHOLE_TREE = 200  # Keys. A larger tree shows the first entries of each container.
_FIRST = 10
_LARGEST_OPENED = 1 << 16


def run(arguments: argparse.Namespace) -> Result:
    with open_checkpoint(located(arguments, arguments.path), TrustLevel.PLAIN) as checkpoint:
        top = tree_of(outline(checkpoint))
        entries = [_entry(checkpoint, node) for node in ends(top)]
        damage = list(checkpoint.damage(checksums=False))
        written_by, protocol = origin(checkpoint), _protocol(checkpoint)
        trouble = findings(checkpoint, top)
        everything = arguments.all or len(entries) <= _WHOLE_TREE
        tree = [] if arguments.json else _tree(checkpoint, top, everything)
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
    all_clear = f" has nothing {'but the damage ' if damage else ''}to trip over."
    lines = [
        f"Path:        {checkpoint.path}",
        f"Format:      {checkpoint.format}{f', pickle protocol {protocol}' if protocol else ''}",
        f"Written by:  {written_by}",
        f"Holds:       {count(len(entries), 'key')}, {count(tensors, 'tensor')}, "
        f"{size_text(checkpoint.size)}",
        "",
        *tree,
        "",
        f"Stock torch {torch.__version__}{':' if trouble else all_clear}",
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
    index = max(places, key=lambda i: (checkpoint.manifest.is_pickle(i.fqn), places[i].length))
    with contextlib.suppress(CheckpointError, OSError):
        return checkpoint.open_item(index).protocol()
    return None


def _entry(checkpoint: Checkpoint, node: Node) -> dict[str, Any]:
    key, value = flat(node.names), node.value
    if is_tensor(value):
        dtype = str(value.dtype).removeprefix("torch.")
        return {
            "key": key,
            "type": "tensor",
            "dtype": dtype,
            "shape": list(value.shape),
            "bytes": value.nbytes,
        }
    if is_pickled(value):
        return {"key": key, "type": "pickle", "bytes": checkpoint.stored_size(value.key)}
    return {"key": key, "type": stand_in_name(value) or type(value).__name__}


def _tree(checkpoint: Checkpoint, top: Node, everything: bool) -> list[str]:
    if not top.children:
        return [_describe(checkpoint, top.value)]
    lines: list[str] = []
    for line in _branches(checkpoint, top, "", everything):
        if not everything and len(lines) == _WHOLE_TREE:
            return [*lines, "... (--all lists everything)"]
        lines.append(line)
    return lines


def _branches(checkpoint: Checkpoint, top: Node, indent: str, everything: bool) -> Iterator[str]:
    children = list(top.children.values())
    shown = children if everything else children[: _FIRST if indent else 2 * _FIRST]
    width = min(40, max(len(show(child.name, 120)) for child in shown))
    for child in shown:
        name, node = show(child.name, 120), _opened(checkpoint, child)
        if node.children:
            tensors = [leaf.value for leaf in node.leaves() if is_tensor(leaf.value)]
            size = size_text(sum(tensor.nbytes for tensor in tensors))
            total = f"  ({count(len(tensors), 'tensor')}, {size})" if tensors else ""
            yield f"{indent}{name}/{total}"
            yield from _branches(checkpoint, node, indent + "  ", everything)
        else:
            yield f"{indent}{name:<{width}}  {_describe(checkpoint, node.value)}"
    if len(shown) < len(children):
        yield f"{indent}... and {len(children) - len(shown):,} more (--all lists them)"


def _opened(checkpoint: Checkpoint, node: Node) -> Node:
    """A small DCP item is shown by its content, with its objects left unbuilt."""
    if is_pickled(node.value) and checkpoint.stored_size(node.value.key) <= _LARGEST_OPENED:
        with contextlib.suppress(CheckpointError, OSError):
            return tree_of(checkpoint.outline_of(node.value.key))
    return node


def _describe(checkpoint: Checkpoint, value: Any) -> str:
    if is_tensor(value):
        return f"{tensor_text(value)}  {size_text(value.nbytes)}"
    if is_pickled(value):
        return f"pickled value  {size_text(checkpoint.stored_size(value.key))}"
    if name := stand_in_name(value):
        return f"object {show(name)}"
    if isinstance(value, (bytes, bytearray)) and len(value) > 30:
        return f"{type(value).__name__}  {size_text(len(value))}"
    inside = [stand_in_name(part) or "a tensor" for part in unbuilt_parts(value)]
    if isinstance(value, int) and value.bit_length() > 256:
        inside = ["many digits"]
    return f"{type(value).__name__} with {show(inside[0])}" if inside else reprlib.repr(value)
