"""`inspect`: what a checkpoint holds, who wrote it, and what stock torch would trip over.

It reads no tensor data, and runs none of the checkpoint's code.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import itertools
import reprlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch

from .._api.whole import outline
from .._engine.patch import release_of
from .._errors import CheckpointError
from .._formats.checkpoint import Checkpoint
from .._formats.outlining import stand_in_name, unbuilt_parts
from .._formats.record import record_of
from .._formats.torch_file import OldFile, TorchFile, ZipFile
from .._plan import drift
from .._text import LISTED, count, listing, show
from .._torch.serialization import allowed_globals, refuses_old_format
from .._tree.containers import looks_integer
from .._tree.tree import Kind, Node, Path, flat, is_tensor
from .checkpoints import ends, is_pickled, opened, tree_of
from .output import FINE, FOUND, Result, shortened, size_text, tensor_text

if TYPE_CHECKING:
    from .._formats.folder import Folder

_WHOLE_TREE = 200  # Keys. A larger tree shows the first entries of each container.
_FIRST = 10
_LARGEST_OPENED = 1 << 16  # Bytes of a DCP item.
_MISSING = "it reports missing keys"


def run(arguments: argparse.Namespace) -> Result:
    with opened(arguments, arguments.path) as checkpoint:
        top = tree_of(outline(checkpoint))
        entries = [_entry(checkpoint, node) for node in ends(top)]
        damage = list(checkpoint.damage(checksums=False))
        written_by, protocol, trouble = _about_format(checkpoint, top)
        differing = checkpoint.differing
        everything = arguments.all or len(entries) <= _WHOLE_TREE
        tree = [] if arguments.json else _tree(checkpoint, top, everything)
    data = {
        "path": checkpoint.path,
        "format": checkpoint.format,
        "pickle_protocol": protocol,
        "written_by": written_by._asdict(),
        "bytes": checkpoint.size,
        "keys": entries,
        "differs_between_ranks": list(differing.kinds),
        "findings": [finding._asdict() for finding in trouble],
        "damage": [problem._asdict() for problem in damage],
    }
    tensors = sum("shape" in entry for entry in entries)
    all_clear = f" has nothing {'but the damage ' if damage else ''}to trip over."
    keys = listing(list(differing.kinds), len(differing.kinds) if arguments.all else LISTED)
    differ = f"{count(differing.world_size, 'rank')} hold different values under {keys}"
    lines = [
        f"Path:        {checkpoint.path}",
        f"Format:      {checkpoint.format}{f', pickle protocol {protocol}' if protocol else ''}",
        f"Written by:  {written_by}",
        f"Holds:       {count(len(entries), 'key')}, {count(tensors, 'tensor')}, "
        f"{size_text(checkpoint.size)}",
        *[f"Per rank:    {differ}"] * bool(differing.kinds),
        "",
        *tree,
        "",
        f"Stock torch {torch.__version__}{':' if trouble else all_clear}",
        *(f"- {f.problem} ({f'handled by {f.patch}' if f.patch else 'no patch'})" for f in trouble),
        *shortened([f"DAMAGED: {problem}" for problem in damage], arguments.all),
    ]
    return Result(FOUND if damage else FINE, data, lines)


def _about_format(checkpoint: Checkpoint, top: Node) -> tuple[Origin, int | None, list[Finding]]:
    """Its origin, its pickle protocol and the findings, which only torch's own formats have."""
    if isinstance(checkpoint, TorchFile):
        protocol = checkpoint.unpickled[0].framing.protocol
        return _origin_of_file(checkpoint), protocol, list(_findings_in_file(checkpoint))
    if checkpoint.format != "dcp":
        return Origin(), None, []
    folder = cast("Folder", checkpoint)
    return _origin_of_folder(folder), _protocol_of(folder), list(_findings_in_folder(folder, top))


def _protocol_of(folder: Folder) -> int | None:
    """Only an item that is too large for protocol 2 has another, so the largest speaks for all."""
    if places := folder.shards.places:
        index = max(places, key=lambda i: (folder.manifest.is_pickle(i.fqn), places[i].length))
        with contextlib.suppress(CheckpointError, OSError):
            return folder.open_item(index).protocol()
    return None


def _entry(checkpoint: Checkpoint, node: Node) -> dict[str, Any]:
    """One leaf, as `--json` lists it."""
    key, value = flat(node.names), node.value
    if is_tensor(value):
        dtype, shape = str(value.dtype).removeprefix("torch."), list(value.shape)
        return {"key": key, "type": "tensor", "dtype": dtype, "shape": shape, "bytes": value.nbytes}
    if is_pickled(value):
        return {"key": key, "type": "pickle", "bytes": checkpoint.stored_size(value.key)}
    return {"key": key, "type": stand_in_name(value) or type(value).__name__}


def _tree(checkpoint: Checkpoint, top: Node, everything: bool) -> list[str]:
    """The lines that show the keys."""
    if not top.children:
        return [_describe(checkpoint, top.value)]
    lines = _branches(checkpoint, top, "", everything)
    shown = list(itertools.islice(lines, None if everything else _WHOLE_TREE))
    return [*shown, "... (--all lists everything)"] if any(lines) else shown


def _branches(checkpoint: Checkpoint, top: Node, indent: str, everything: bool) -> Iterator[str]:
    """Yields a line for each child of a container, with the child's own lines after it."""
    children = list(top.children.values())
    shown = children if everything else children[: _FIRST if indent else 2 * _FIRST]
    width = min(40, max(len(show(child.name, 120)) for child in shown))
    for child in shown:
        name, node = show(child.name, 120), _with_content(checkpoint, child)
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


def _with_content(checkpoint: Checkpoint, node: Node) -> Node:
    """The tree inside a small DCP item, with its objects left unbuilt. Any other node stays."""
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


# Which releases could have written it


class Origin(NamedTuple):
    """A range of torch releases. Each bound is a feature that real ones write or lack."""

    oldest: str | None = None
    newest: str | None = None

    def __str__(self) -> str:
        if not self.newest:
            return f"torch {self.oldest} or later" if self.oldest else "any torch"
        if not self.oldest:
            return f"torch {self.newest} or earlier"
        span = self.oldest if self.oldest == self.newest else f"{self.oldest} to {self.newest}"
        return f"torch {span}"


def _origin_of_file(file: TorchFile) -> Origin:
    if not isinstance(file, ZipFile):
        return Origin()
    if ".format_version" in file.archive.members:
        return Origin("2.7")
    return Origin("2.1" if "byteorder" in file.archive.members else None, "2.6")


def _origin_of_folder(folder: Folder) -> Origin:
    """The record names the release. Without one, the metadata's fields bound it."""
    if record := record_of(folder.metadata):
        return Origin(str(record.get("torch")), str(record.get("torch")))
    fields, properties = vars(folder.metadata), folder.reader.property_count
    if "storage_meta" not in fields:
        if any("sharded_tensor" in module for module, _ in folder.reader.globals):
            return Origin(None, "2.2")
        return Origin("2.3" if properties else None, "2.3")
    if properties > 5:
        return Origin("2.15")
    if "version" in fields:
        return Origin("2.9", "2.15" if properties else None)
    if fields["storage_meta"] is None:
        return Origin("2.4", "2.8")
    has_modules = "modules" in vars(fields["storage_meta"])
    return Origin("2.7", "2.8") if has_modules else Origin("2.4", "2.6")


# What stock torch, as installed here, would trip over


class Finding(NamedTuple):
    """One problem, and the patch that handles it, if there is one."""

    problem: str
    patch: str | None


def _findings_in_file(file: TorchFile) -> Iterator[Finding]:
    unpickler, _ = file.unpickled
    label, opcodes = unpickler.framing.protocol, unpickler.framing.opcodes_from
    if isinstance(file, OldFile) and refuses_old_format():
        yield Finding("weights_only=True refuses the old format: rewrite it with `convert`", None)
    elif label < 2:
        yield Finding("weights_only=True refuses pickle protocols 0 and 1", None)
    elif opcodes > 2:
        yield Finding(f"weights_only=True refuses the opcodes of protocol {label}", "safe_load")
    elif label > 2 and _release() >= (2, 4):
        yield Finding(f"weights_only=True loads it, but warns about protocol {label}", "safe_load")
    allowed = allowed_globals()
    if refused := sorted(name for name in unpickler.globals if name not in allowed):
        problem = f"weights_only=True refuses {listing(refused)}: allow-list or trust them"
        yield Finding(problem, None)


def _findings_in_folder(folder: Folder, top: Node) -> Iterator[Finding]:
    release, is_legacy = _release(), "storage_meta" not in vars(folder.metadata)
    if tolerated := folder.reader.tolerated:
        yield Finding(f"it cannot read .metadata, with {', '.join(tolerated)}", "newer_metadata")
    containers = [node for node in top.walk() if node.children]
    dicts = [node for node in containers if node.kind is Kind.DICT]
    pickled = [node.path for node in top.leaves() if is_pickled(node.value)]
    if is_legacy and release >= (2, 4) and (keys := _pickled_containers(folder, pickled)):
        has_fallback = release > (2, 4)
        outcome = "its fallback undoes a planner's edits" if has_fallback else _MISSING
        yield Finding(f"{listing(keys)}: saved as one item, so {outcome}", "legacy_flattening")
    plain = [node.key for node in dicts if node.parent and not node.has_tensor]
    if not is_legacy and release < (2, 4) and plain:
        yield Finding(f"{listing(plain)}: flattened, so {_MISSING}", "saved_structure")
    numbered = [node.key for node in dicts if any(map(looks_integer, node.children))]
    if keys := numbered + [node.key for node in containers if node.kind is Kind.LIST]:
        problem = "it reads only the entries that the template has, and makes keys strings"
        yield Finding(f"{listing(keys)}: {problem}", "saved_structure")
    if keys := [key for node in dicts for key in _drifted(node.path, node.value)]:
        yield Finding(f"{listing(keys)}: not saved, so {_MISSING}", "drifted_keys")
    if (2, 2) <= release < (2, 4) and (keys := [flat(path) for path in pickled if len(path) == 1]):
        yield Finding(f"{listing(keys)}: dcp.load does not hand them back", "load_write_back")


def _release() -> tuple[int, int]:
    return release_of(torch.__version__) or (99, 0)


def _pickled_containers(folder: Folder, paths: list[Path]) -> list[str]:
    """The keys of items that hold a container. Each must be opened, so it tries only the first."""
    keys = []
    for key in (key for key in map(flat, paths[:2000]) if folder.manifest.is_pickle(key)):
        with contextlib.suppress(Exception):  # Damage is for `verify` to report.
            keys += [key] if tree_of(folder.outline_of(key)).children else []
    return keys


def _drifted(path: Path, saved: Mapping[Any, Any]) -> list[str]:
    """The optimizer and scheduler keys that this torch would ask for, and that `saved` lacks."""
    if drift.is_scheduler(saved):
        rows = [row for row in drift.SCHEDULER_KEYS if row.beside in saved]
        names = {row.name for row in rows if _release() in row.releases}
    elif path[-2:-1] == ("param_groups",) and "params" in saved:
        names = _group_keys_here(frozenset(saved))
    else:
        # With `flatten_optimizer_state_dict`, the first parameter's group speaks for all.
        parts = [key.rpartition(".") for key in map(str, saved) if key.startswith("param_groups.")]
        group = frozenset(name for parameter, _, name in parts if parameter == parts[0][0])
        names = {f"{parts[0][0]}.{name}" for name in _group_keys_here(group)} if parts else set()
    return [flat((*path, name)) for name in sorted(names) if name not in saved]


@functools.cache
def _group_keys_here(saved: frozenset[str]) -> set[str]:
    """The drifting keys of the installed optimizer that best fits a saved parameter group."""
    listed = {row.name for row in drift.GROUP_KEYS}
    fitting = [keys for keys in _keys_of_optimizers() if keys - listed <= saved]
    best = max(fitting, key=lambda keys: (len(keys - listed), -len(keys - saved)), default=set())
    return best & listed


@functools.cache
def _keys_of_optimizers() -> list[set[str]]:
    """The keys of a parameter group, for each optimizer of the installed torch."""
    found = []
    for kind in (value for value in vars(torch.optim).values() if isinstance(value, type)):
        with contextlib.suppress(Exception):  # The base class, for one, takes other arguments.
            found.append(set(kind([torch.zeros(1, 1)], lr=0.1).defaults))
    return found
