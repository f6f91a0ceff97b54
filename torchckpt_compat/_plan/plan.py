"""What goes into a comparison of template and checkpoint, and what comes out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from .._errors import CheckpointError
from .._formats.manifest import Manifest, SavedNode
from .._text import show
from .._torch.tensors import can_overflow, is_quantized, tied
from .._tree.marks import Rank
from .._tree.tree import Kind, Node, Path, Tree
from . import messages
from .edits import Edits

SafeKey = Callable[[str, bytes], Any]  # Builds a dict key, given its text and its pickle.


@dataclass(frozen=True)
class Rules:
    """Which differences between template and checkpoint a load may bridge."""

    trusted: bool  # Whether a dict key that the record holds as a pickle may be unpickled.
    safe_key: SafeKey | None = None  # Else what builds such a key. With neither, it is its text.
    legacy: bool = True  # Containers that torch 2.3 saved as one item.
    structure: bool = True  # Lists, empty dicts, None, opaque and key types.
    drift: bool = True  # Keys that torch added to or removed from optimizers and schedulers.
    optimizers: bool = True  # State that only some of an optimizer's parameters have.
    rank: Rank | None = field(default_factory=Rank)  # For `per_rank`. None takes any rank's.
    partial: bool = False  # Keys that the checkpoint lacks keep their values.
    # Whether torch's planner carries out the load. It assigns some values itself, and it
    # replaces a tensor inside a pickled item if the shapes differ.
    through_torch: bool = False
    # Whether the reader is known to call `commit_tensor`. Torch does not demand that of a reader.
    reader_commits: bool = False


class Item(NamedTuple):
    """A placeholder for a saved entry, or for the value with the flat name `inside` in it."""

    key: str
    inside: str | None = None
    is_required: bool = False  # Whether it is an error if the entry has no such value.


class Whole(NamedTuple):
    """A placeholder for a saved value that is rebuilt from all its entries."""

    saved: SavedNode
    guide: Node | None  # The template's value at that place, which lends its types.
    # By flat key: ABSENT for each entry to read, and each value of the guide that stays.
    values: dict[str, Any]


@dataclass
class Extras:
    """The saved keys that a value gains when it is restored whole. Other ranks may own them."""

    key: str  # That of the value.
    was_empty: bool
    keys: list[str] = field(default_factory=list)
    # Those in a dict of which the template has other tensors. It may have left them out.
    optional: list[str] = field(default_factory=list)
    # Those in list entries beyond the template's last module or optimizer.
    surplus: list[str] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)  # The keys that a dict loses in turn.
    is_all_new: bool = False  # Whether the template names none of the value's saved keys.


class Mismatch(NamedTuple):
    """A tensor that was saved with another shape than the template's."""

    key: str
    saved: torch.Size
    current: torch.Size


@dataclass
class LoadPlan:
    """What a load would do. Making it reads no data, and changes neither side."""

    template: Tree
    manifest: Manifest
    rules: Rules
    edits: Edits

    # What to read.
    reads: dict[str, Any] = field(default_factory=dict)  # Flat key -> the tensor to fill, if any.
    staged: set[str] = field(default_factory=set)  # The entries that placeholders stand for.
    fresh: set[str] = field(default_factory=set)  # Staged tensors that the template lacks.
    awaited: set[str] = field(default_factory=set)  # Staged entries whose values `apply` copies.

    # Where it goes.
    writes: list[tuple[Node, Any]] = field(default_factory=list)  # A value or a placeholder.
    # Tensors, such as meta tensors, that give way to the new one that is read under a key.
    replaced: dict[Node, str] = field(default_factory=dict)
    # Parameters with no saved state, each with the entries that list the saved parameters.
    stateless: dict[Node, tuple[str, ...]] = field(default_factory=dict)
    extras: list[Extras] = field(default_factory=list)

    # What does not fit.
    missing: list[str] = field(default_factory=list)
    mismatched: list[Mismatch] = field(default_factory=list)
    refusal: str | None = None  # Why the load cannot go on, for any other reason.
    narrowed: list[str] = field(default_factory=list)  # Read into a dtype that holds less.
    resized: list[str] = field(default_factory=list)  # `per_rank` values that stay as they are.
    # With `partial`, the live optimizers that stay as they are, because their parameters changed.
    kept_optimizers: list[str] = field(default_factory=list)
    has_unread_tensors: bool = False
    with_unread: list[Path] = field(default_factory=list)  # Dicts that may leave keys unread.

    # The keys that each rule changed.
    changed: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def stage(self, key: str, node: Node | None = None) -> Item:
        """Plans to read an entry for a placeholder: into the node's tensor, or into a new one."""
        entry = self.manifest.entries[key]
        self.staged.add(key)
        if entry.is_pickle:
            self.reads[key] = None
        elif node is not None and node.kind is Kind.TENSOR:
            self.reads[key] = self.edits.tensor_to_fill(node)
        elif is_quantized(entry.dtype):
            self.refusal = f"{show(key)} is quantized, so the template needs a tensor for it."
        else:
            self.reads[key] = torch.empty(entry.shape, dtype=entry.dtype, device="meta")
            self.fresh.add(key)
        return Item(key)

    def was_saved(self, node: Node) -> bool:
        """Whether the checkpoint has an entry for the node, under the key that the planner uses."""
        return self.edits.renamed.get(node, node.key) in self.manifest.entries

    def write(self, node: Node, value: Any, rule: str | None = None) -> None:
        """Plans to give the node a value or a placeholder. The log credits it to `rule`."""
        self.writes.append((node, value))
        if rule is not None:
            self.changed[rule].append(node.key)

    def keys_that_can_overflow(self) -> list[str]:
        """The keys that are read into a dtype with a smaller range, so their values need a look."""
        saved, keys = self.manifest.entries, filter(self.reads.__contains__, self.narrowed)
        return [key for key in keys if can_overflow(saved[key].dtype, self.reads[key].dtype)]

    def tied_keys(self) -> list[list[str]]:
        """Each group of saved tensors that are read into one tensor."""
        keys = filter(self.manifest.is_tensor, self.reads)
        return tied((key, self.reads[key]) for key in keys if torch.is_tensor(self.reads[key]))

    def raise_if_refused(self, allow_other_shapes: bool, remedy: str = "") -> None:
        """Raises the error that stops the load, if any. `remedy` ends the one about shapes."""
        if self.refusal:
            raise CheckpointError(self.refusal)
        if self.missing and not self.rules.partial:
            raise messages.missing_keys_error(self.missing, self.manifest, self.template)
        if self.mismatched and not allow_other_shapes:
            raise ValueError(messages.other_shapes(self.mismatched, remedy))
