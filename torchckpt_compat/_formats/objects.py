"""Builds the objects in a torch file that its outline has only stand-ins for.

Torch's own loader builds them. It is kept from the classes that were not asked for, and from
the storages that only plain tensors use, which stay on disk.
"""

from __future__ import annotations

import contextlib
import io
import pickle
from collections.abc import Callable, Collection, Iterator, Mapping
from types import SimpleNamespace
from typing import IO, Any

import torch

from .._pickling import reader
from .._pickling.unpicklers import Foreign, MovedAwareUnpickler, foreign
from .._text import listing, show, show_path
from .._torch.serialization import Records, allowed_globals, is_weights_only_forced, load_records
from .._transfer.reading import Reading
from .._transfer.stored import StoredTensor
from .._tree.containers import SEQUENCES, emptied, entries_of, with_changes
from .._tree.reachable import parts_of, reachable
from .._tree.tree import Tree, flat
from .checkpoint import Checkpoint, NeedsTrustError, TrustLevel
from .outlining import (
    A_FUNCTION,
    BYTES_BUILDERS,
    OutlineUnpickler,
    StoredStorage,
    UnusualTensor,
    stand_in_name,
    unbuilt_parts,
)
from .zip_archive import ZipArchive

_IF_TRUSTED = "Pass weights_only=False if you trust the checkpoint, because that can run its code."
StandIns = Mapping[str, list[Any]]  # By the flat key of the leaf or the container that holds them.


def stand_ins_of(outline: Any) -> StandIns:
    """The parts of an outline that only torch's loader can build."""
    if not unbuilt_parts(outline):
        return {}
    found: dict[str, list[Any]] = {}
    tree = Tree.with_every_key(outline)
    for node in tree.root.walk():
        values = {id(child.value) for child in node.children.values()}
        others = [part for part in parts_of(node.value) if id(part) not in values]
        others += node.value if isinstance(node.value, Mapping) else ()
        # A tensor may stay on disk as a container's value, but not as its key or attribute.
        # Inside a slice, `unbuilt_parts` takes nothing for a value.
        parts = unbuilt_parts(node.value if node.is_leaf else slice(others))
        if parts:
            found.setdefault(flat(node.names), []).extend(parts)
    tree.dismantle()
    return found


def related_to(by_key: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    """The entries at, above or below any of the flat keys. The empty key is the top.

    >>> related_to({"run": [1], "run.args.seed": [2], "log": [3]}, ["run.args"])
    {'run': [1], 'run.args.seed': [2]}
    """
    asked = set(keys) if by_key else set()
    above = {head for key in asked for head in _heads(key)}
    return {k: v for k, v in by_key.items() if k in above or not asked.isdisjoint(_heads(k))}


class Selection:
    """The globals and storages of a file that torch's loader needs to build `wanted`.

    None means every object. With `lazily`, tensors in plain containers stay on disk.
    """

    def __init__(
        self, unpickler: OutlineUnpickler, outline: Any, wanted: StandIns | None, lazily: bool
    ) -> None:
        """Finds the globals that get a stand-in (`replaced`), and the `storages` to read."""
        everything, unbuilt = list(reachable(outline)), unbuilt_parts(outline)
        # Torch's functions for tensors fail on a stand-in, so unusual tensors are always built.
        tensors = [part for part in everything if type(part) is UnusualTensor]
        inside = list(reachable([unbuilt if wanted is None else wanted, tensors]))
        self.outline = outline
        self._left_out = set(map(id, unbuilt)).difference(map(id, inside))
        self.replaced = {} if wanted is None else _replaced_globals(unpickler.globals, inside)
        built = [p for p in everything if isinstance(p, Foreign) and p.name not in self.replaced]
        stored = reachable([built, inside] if lazily else everything)
        self.storages = {p.blob.name for p in stored if type(p) in (StoredTensor, StoredStorage)}

    def graft(self, outline: Any, loaded: Any, done: dict[int, Any]) -> Any:
        """Puts the outline's parts in the places of those that the loader did not really build."""
        if id(outline) in self._left_out or isinstance(loaded, Foreign):
            return outline
        if type(outline) is StoredTensor:
            return loaded if outline.blob.name in self.storages else outline
        if isinstance(loaded, (set, frozenset)) and not unbuilt_parts(outline):
            return outline
        if type(outline) is not type(loaded) or not isinstance(loaded, (dict, *SEQUENCES)):
            return loaded
        if id(loaded) not in done:
            pairs = zip(entries_of(outline), entries_of(loaded))
            parts = ((name, old, self.graft(part, old, done)) for (_, part), (name, old) in pairs)
            changes = {name: new for name, old, new in parts if new is not old}
            result = done[id(loaded)] = with_changes(loaded, changes)
            if isinstance(result, dict) and any(isinstance(name, Foreign) for name in result):
                done[id(loaded)] = emptied(result)
                for outlined, (name, value) in zip(outline, result.items()):
                    done[id(loaded)][outlined if isinstance(name, Foreign) else name] = value
        return done[id(loaded)]


def unpickle(archive: ZipArchive, trust: TrustLevel, checked: bool, only: Selection | None) -> Any:
    """Runs torch's loader on a zip file. Without a selection, it builds and reads everything."""
    replaced = only.replaced if only else {}

    def read_storage(name: str) -> torch.Tensor:
        if only is not None and name not in only.storages:
            # Memory that is never touched costs nothing.
            return torch.empty(archive.blob(name).size, dtype=torch.uint8, device="cpu")
        with Reading(checked=checked) as reading:
            return reading.bytes_of(archive.blob(name))

    class Trusting(MovedAwareUnpickler):
        """Builds any object. Torch's loader derives from it, and sets `persistent_load`."""

        def find_class(self, module: str, name: str) -> Any:
            return replaced.get(f"{module}.{name}") or super().find_class(module, name)

    class WeightsOnly:
        """The same for the objects that `weights_only=True` allows."""

        persistent_load: Callable[[Any], Any]

        def __init__(self, file: IO[bytes], **options: Any) -> None:
            self._file = file

        def load(self) -> Any:
            return reader.load_weights_only(self._file, self.persistent_load, replaced)

    weights_only = trust is not TrustLevel.ANY or is_weights_only_forced()
    module = SimpleNamespace(Unpickler=WeightsOnly if weights_only else Trusting)
    has_record = archive.members.__contains__
    records = Records(has_record, lambda name: archive.blob(name).read(checked), read_storage)
    loaded = load_records(records, module, weights_only)
    return loaded if only is None else only.graft(only.outline, loaded, {})


@contextlib.contextmanager
def explaining_refusal(
    path: str, item: str | None, trust: TrustLevel, wanted: Callable[[], StandIns]
) -> Iterator[None]:
    """Goes around an unpickling, and names the keys of the objects that `trust` does not allow."""

    def refused() -> list[tuple[str, str]]:
        unnamed = "torch.Tensor outside a dict's values"
        return [(stand_in_name(p) or unnamed, k) for k, parts in wanted().items() for p in parts]

    def places(found: list[tuple[str, str]]) -> str:
        keys = [(name, ".".join(filter(None, (item, key))) or "the top") for name, key in found]
        return listing(list(dict.fromkeys(f"{name} at {key}" for name, key in keys)))

    def needs_trust() -> NeedsTrustError:
        return NeedsTrustError(
            f"{show_path(path)} holds objects that are neither tensors nor plain data: "
            f"{places(refused())}. Unpickling them can run code."
        )

    # Torch's own objects, such as sparse tensors, are left to `weights_only=True`.
    if trust is TrustLevel.PLAIN and not all(name.startswith("torch.") for name, _ in refused()):
        raise needs_trust()
    try:
        yield
    except pickle.UnpicklingError as error:
        if trust is TrustLevel.PLAIN:
            raise needs_trust() from error
        if trust is TrustLevel.ANY:
            raise
        found = [(name, key) for name, key in refused() if name not in allowed_globals()]
        raise pickle.UnpicklingError(
            f"Weights only load failed. {show_path(path)} holds "
            f"{places(found) or show(item or 'an object')}, which weights_only=True refuses. "
            f"{_IF_TRUSTED} {show(error, 2000)}"
        ) from error


def safe_keys_of(checkpoint: Checkpoint) -> Callable[[str, bytes], Any] | None:
    """What builds a dict key from its text and pickle in a folder's record, and runs no code.

    None where the checkpoint is trusted, or where the text will do.
    """

    def no_storage(*identity: Any) -> Any:
        raise pickle.UnpicklingError("A key holds a storage.")

    def build(text: str, data: bytes) -> Any:
        with contextlib.suppress(Exception):  # Whatever the pickle provokes, it is refused below.
            if checkpoint.trust is TrustLevel.DEFAULT:
                key = OutlineUnpickler(data, 0, no_storage, True, True).load()
                if not unbuilt_parts(key):
                    return key
            return reader.load_weights_only(io.BytesIO(data), no_storage, {})
        raise pickle.UnpicklingError(
            f"Weights only load failed. {show_path(checkpoint.path)} has the dict key "
            f"{show(text)}, an object that weights_only=True refuses. {_IF_TRUSTED}"
        )

    return None if checkpoint.trust in (TrustLevel.ANY, TrustLevel.PLAIN) else build


def _replaced_globals(named: Mapping[str, Any], needed: list[Any]) -> dict[str, Any]:
    """Stand-ins for the globals of a pickle that the `needed` parts of its outline do not use."""
    names = set(filter(None, map(stand_in_name, needed)))
    # dill and cloudpickle store classes by value, and a stand-in for such a class has no list of
    # the globals that it needs. So nothing may be left out then.
    if any(name.endswith("(...)") for name in names):
        return {}
    has_arrays = any(type(part).__module__ == "numpy" for part in needed)
    replaced = {}
    for name in named.keys() - names:
        # Arrays outside the needed parts come from the outline, where they are data already.
        if name.startswith("numpy."):
            is_unused = not has_arrays
        else:
            is_unused = stand_in_name(named[name]) == name and not name.endswith("Storage")
        if is_unused:
            replaced[name] = foreign(name)
    # Protocol 2 spells an array's bytes with globals that `weights_only=True` may refuse.
    if not has_arrays and A_FUNCTION not in names and "numpy.dtype" in named:
        replaced.update(BYTES_BUILDERS)
    return replaced


def _heads(key: str) -> list[str]:
    """The flat key itself, and each one above it."""
    return ["", *(key[:end] for end, letter in enumerate(key) if letter == "."), key]
