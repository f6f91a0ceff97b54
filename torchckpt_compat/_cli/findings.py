"""What stock torch, as installed here, would trip over in a checkpoint."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from .._engine.patch import release_of
from .._formats.checkpoint import Checkpoint
from .._formats.torch_file import OldFile, TorchFile
from .._plan import drift
from .._text import listing
from .._torch.serialization import allowed_globals, refuses_old_format
from .._tree.containers import looks_integer
from .._tree.tree import Kind, Node, Path, flat
from .entries import is_pickled, tree_of


class Finding(NamedTuple):
    problem: str
    patch: str | None


def findings(checkpoint: Checkpoint, top: Node) -> list[Finding]:
    if isinstance(checkpoint, TorchFile):
        return list(_in_file(checkpoint))
    return list(_in_folder(checkpoint, top)) if checkpoint.format == "dcp" else []


def _in_file(file: TorchFile) -> Iterator[Finding]:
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


def _in_folder(folder: Any, top: Node) -> Iterator[Finding]:
    release, is_legacy = _release(), "storage_meta" not in vars(folder.metadata)
    if tolerated := folder.reader.tolerated:
        yield Finding(f"it cannot read .metadata, with {', '.join(tolerated)}", "newer_metadata")
    containers = [node for node in top.walk() if node.children]
    dicts = [node for node in containers if node.kind is Kind.DICT]
    pickled = [node.path for node in top.leaves() if is_pickled(node.value)]
    if is_legacy and release >= (2, 4) and (keys := _pickled_containers(folder, pickled)):
        outcome = (
            "it reports missing keys"
            if release == (2, 4)
            else "its fallback undoes a planner's edits"
        )
        yield Finding(f"{listing(keys)}: saved as one item, so {outcome}", "legacy_flattening")
    plain = [node.key for node in dicts if node.parent and not node.has_tensor]
    if not is_legacy and release < (2, 4) and plain:
        yield Finding(f"{listing(plain)}: flattened, so it reports missing keys", "saved_structure")
    numbered = [node.key for node in dicts if any(map(looks_integer, node.children))]
    if keys := numbered + [node.key for node in containers if node.kind is Kind.LIST]:
        problem = "it reads only the entries that the template has, and makes keys strings"
        yield Finding(f"{listing(keys)}: {problem}", "saved_structure")
    if keys := [key for node in dicts for key in _drifted(node.path, node.value)]:
        yield Finding(f"{listing(keys)}: not saved, so it reports missing keys", "drifted_keys")
    if (2, 2) <= release < (2, 4) and (keys := [flat(path) for path in pickled if len(path) == 1]):
        yield Finding(f"{listing(keys)}: dcp.load does not hand them back", "load_write_back")


def _release() -> tuple[int, int]:
    return release_of(torch.__version__) or (99, 0)


def _pickled_containers(folder: Any, paths: list[Path]) -> list[str]:
    """Enough of them to list. Each has to be opened to tell."""
    keys = []
    for key in (key for key in map(flat, paths[:2000]) if folder.manifest.is_pickle(key)):
        with contextlib.suppress(Exception):  # Damage is for `verify` to report.
            keys += [key] if tree_of(folder.outline_of(key)).children else []
    return keys


def _drifted(path: Path, saved: Mapping[Any, Any]) -> list[str]:
    """The listed keys that this torch would put in the template, and the checkpoint lacks."""
    if drift.is_scheduler(saved):
        rows = [row for row in drift.SCHEDULER_KEYS if row.beside in saved]
        names = {row.name for row in rows if _release() in row.releases}
    elif path[-2:-1] == ("param_groups",) and "params" in saved:
        names = _group_keys_here(frozenset(saved))
    else:
        flat_keys = [key for key in saved if str(key).startswith("param_groups.")]
        prefix = flat_keys[0].rpartition(".")[0] if flat_keys else None
        own = {key.rpartition(".")[2] for key in flat_keys if key.rpartition(".")[0] == prefix}
        names = {f"{prefix}.{name}" for name in _group_keys_here(frozenset(own))} if own else set()
    return [flat((*path, name)) for name in sorted(names) if name not in saved]


@functools.cache
def _group_keys_here(saved: frozenset[str]) -> set[str]:
    """The listed keys of the optimizer here that best fits a saved parameter group."""
    listed = {row.name for row in drift.GROUP_KEYS}
    fitting = [keys for keys in _optimizers() if keys - listed <= saved]
    best = max(fitting, key=lambda keys: (len(keys - listed), -len(keys - saved)), default=set())
    return best & listed


@functools.cache
def _optimizers() -> list[set[str]]:
    found = []
    kinds: list[Any] = list(filter(inspect.isclass, vars(torch.optim).values()))
    for kind in kinds:
        with contextlib.suppress(Exception):  # The base class, for one, takes other arguments.
            found.append(set(kind([torch.zeros(1, 1)], lr=0.1).defaults))
    return found
