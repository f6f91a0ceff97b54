"""Compares a template with a manifest. It reads no data, and changes neither's values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .._formats.manifest import Manifest, SavedNode, refuse_absurd_paths
from .._text import show
from .._torch.casts import is_narrowing
from .._torch.tensors import is_quantized, is_sharded, whole_shape
from .._tree.tree import Kind, Node, Tree
from . import builders, drift, modules, optimizers
from .builders import Builder
from .edits import Edits
from .plan import LoadPlan, Mismatch, Rules
from .rebuild import Rebuilder
from .subtree_restore import SubtreeRestore

_WRAPPERS = (Kind.OPAQUE, Kind.BUNDLE)


class Matcher:
    """Each of its public methods makes a plan, and may be called once."""

    def __init__(
        self, template: Tree, manifest: Manifest, rules: Rules, edits: Edits | None = None
    ) -> None:
        self._template, self._manifest, self._rules = template, manifest, rules
        self._edits = edits = edits or Edits.none(template)
        self._flattened = edits.unchanged  # The template's leaves, as this torch flattens it.
        self._saved = manifest.entries
        self._plan = LoadPlan(template, manifest, rules, edits.taken)
        self._unnamed: set[str] = set()  # The saved keys that the template does not have.
        self._gaps = 0

    def nested(self) -> LoadPlan:
        """The usual load: each key of the template is looked for in the checkpoint."""
        if self._rules.structure:
            self._open_bundles(self._template.root)
        self._unnamed = self._saved.keys() - self._template.leaves.keys() - self._edits.added.keys()
        self._visit_children(self._template.root, None)
        self._visit_added()
        unread = self._unnamed - self._plan.reads.keys()
        if self._rules.structure and unread:
            self._plan.has_unread_tensors = any(map(self._manifest.is_tensor, unread))
            nodes = filter(_is_top_of_plain_state, self._template.containers.values())
            self._plan.with_unread = [node.saved_path for node in nodes if self._has_unread(node)]
        return self._finished()

    def top_level_only(self, is_direct: bool) -> LoadPlan:
        """For `flatten_state_dict=False`. Unless `is_direct`, torch loads values into a copy."""
        for node in list(self._template.root.children.values()):
            if node in self._edits.taken or (is_direct and node.key not in self._flattened):
                continue
            if node.key in self._saved:
                self._read(node.key, node, by_torch=is_direct)
            elif node.key in self._flattened:
                self._plan.missing.append(node.key)
        self._visit_added()
        return self._finished()

    def everything(self, wanted: Callable[[str], bool]) -> LoadPlan:
        """For a load without a template, or with one that torch made up from the metadata."""
        for key in filter(wanted, self._saved):
            self._stage(key, self._template.leaves.get(key))
        refuse_absurd_paths(self._manifest.root, "")
        rebuilder = Rebuilder(self._rules.trusted, self._plan.reads.__contains__)
        if builder := rebuilder.builder(self._manifest.root, ""):
            self._plan.writes.append((self._template.root, builder))
        return self._finished()

    def _finished(self) -> LoadPlan:
        for key, target in self._plan.reads.items():
            entry = self._saved[key]
            if not entry.is_pickle and isinstance(target, torch.Tensor):
                if entry.dtype != target.dtype and is_narrowing(entry.dtype, target.dtype):
                    self._plan.narrowed.append(key)
                shape = entry.shape if torch.nn.parameter.is_lazy(target) else whole_shape(target)
                if entry.shape != shape:
                    self._plan.mismatched.append(Mismatch(key, entry.shape, torch.Size(shape)))
        return self._plan

    def _open_bundles(self, top: Node) -> None:
        """A file holds a tuple's tensors one by one, and so does a folder if they are sharded."""
        for node in [leaf for leaf in top.leaves() if leaf.kind is Kind.BUNDLE]:
            is_inside = self._manifest.is_flattened and self._manifest.pickle_above(node.key)
            if node.key not in self._saved and not is_inside and node not in self._edits.taken:
                saved = self._manifest.find(node.saved_path)
                if saved is None or saved.is_list:
                    self._open_bundles(self._template.opened(node))

    def _visit(self, node: Node, holder: str | None = None) -> None:
        """`holder` is a pickled item further up that may have the plain parts of `node`."""
        key, rules = node.key, self._rules
        if node in self._edits.taken:
            return
        if node.kind is Kind.PER_RANK and rules.structure and not holder:
            return self._read_own_rank(node)
        if node.is_leaf and key in self._saved:
            return self._read(key, node, by_torch=None)
        if holder and not node.has_tensor and not self._matches(node):
            return self._pick(holder, key, node)
        if node.is_leaf:
            return self._absent(key, node)
        if self._manifest.is_pickle(key) and self._may_be_one_item(node):
            if not node.has_tensor:
                return self._read_one_item(node)
            holder = key if rules.partial else None
        is_restorable = node.kind is Kind.LIST or not node.children
        if rules.structure and is_restorable and self._restore_whole(key, node):
            return
        if key in self._flattened and not node.has_tensor and key not in self._template.leaves:
            # Torch 2.3 and earlier take this container for one item, and report it as missing.
            if not rules.structure:
                return self._plan.missing.append(key)
            self._plan.changed["structure"].append(key)
        self._visit_children(node, holder)

    def _visit_children(self, node: Node, holder: str | None) -> None:
        decides = isinstance(node.owner, torch.nn.Module) and modules.decides_for_itself(
            node, self._template, self._manifest, self._rules.partial
        )
        if decides and self._restore_whole(node.key, node, takes_anything=True):
            return
        settled = self._visit_optimizer(node) if self._rules.optimizers else set()
        for child in list(node.children.values()):
            if child not in settled:
                self._visit(child, holder)

    def _visit_optimizer(self, node: Node) -> set[Node]:
        """Settles the state that only one side has. Returns the children that need no visit."""
        if node.kind is not Kind.DICT or not node.has_tensor or node in self._edits.touched:
            return set()
        manifest = self._manifest
        if not optimizers.is_nested(node):
            stateless = set(optimizers.flat_keys_without_saved_state(node, manifest))
            for child in stateless:
                self._write(child, builders.Fixed(None), "optimizer")
            return stateless
        state, lists = node.children["state"], optimizers.saved_lists_of_parameters(node, manifest)
        # Torch 2.3 saved an optimizer without tensors, or its empty state, as one item.
        for whole in (node, state) if optimizers.is_keyed_by_id(node) else ():
            if manifest.is_pickle(whole.key) and whole.has_tensor:
                self._write(whole, self._stage(whole.key, None), "optimizer")
                return set(node.children.values()) if whole is node else {state}
        if not lists or not state.children:
            return set()
        if optimizers.is_keyed_by_id(node):
            return {state} if self._restore_state_by_id(state) else set()
        stateless = set(optimizers.without_saved_state(node, manifest))
        for key in lists if stateless else ():
            self._stage(key, None)
        for own in state.children.values():
            if own in stateless:
                builder = builders.NoState(own.key, own.name, lists, not self._rules.partial)
                self._write(own, builder, "optimizer")
            else:
                self._visit(own)
        return {state}

    def _restore_state_by_id(self, state: Node) -> bool:
        """The optimizer ends with exactly the saved state, whether it had more or less."""
        saved = self._manifest.find(state.saved_path)
        keys = set(saved.keys()) if saved else set()
        if keys == {leaf.key for leaf in state.leaves()}:
            return False
        if not keys:
            self._write(state, builders.Fixed({}), "optimizer")
            return True
        self._plan.changed["optimizer"].append(state.key)
        return self._restore_whole(state.key, state, may_shrink=True)

    def _read_own_rank(self, node: Node) -> None:
        if not self._restore_whole(node.key, node):
            self._absent(node.key, node)

    def _visit_added(self) -> None:
        for key, (value, node) in self._edits.added.items():
            if key not in self._saved:
                self._absent(key, node)
            elif node is None or _torch_can_assign(node) or isinstance(value, torch.Tensor):
                self._plan.reads[key] = value
            else:
                self._read(key, node, by_torch=False)

    def _read(self, key: str, node: Node, by_torch: bool | None) -> None:
        """`by_torch` says whether torch's own write of a pickled value lands in the template.

        With None, that depends on the keys above the node.
        """
        rules, reads = self._rules, self._plan.reads
        if not self._saved[key].is_pickle:
            if node.kind is Kind.TENSOR:
                reads[key] = self._destination(node)
            elif not (rules.structure or (rules.drift and node.name == "step")):
                reads[key] = node.value  # Torch refuses this, in its own words.
            elif not self._restore_whole(key, node):
                self._plan.missing.append(key)
        elif key in self._plan.staged:
            self._write(node, builders.Item(key))
        elif not rules.structure:
            reads[key] = node.value
        elif node.kind in _WRAPPERS:
            self._write(self._template.opened_fully(node), self._stage(key, None))
        elif rules.through_torch and (_torch_can_assign(node) if by_torch is None else by_torch):
            reads[key] = node.value
        else:
            self._write(node, self._stage(key, None), "structure")

    def _absent(self, key: str, node: Node | None) -> None:
        rules, plan = self._rules, self._plan
        if node is None:
            return plan.missing.append(key)
        if node.kind is Kind.TENSOR and is_sharded(node.value) and not self._is_flattened(node):
            return  # Torch leaves out a ShardedTensor of which this rank has no shard.
        if rules.structure and self._is_placeholder(node) and self._restore_whole(key, node):
            return
        outcome = drift.outcome(node, self._was_saved) if rules.drift else None
        is_legacy = rules.legacy and self._manifest.maybe_legacy and not node.has_tensor
        holder = self._manifest.pickle_above(key) if is_legacy else None
        # The item has no counterpart in the template, because of a rename or another nesting.
        if holder and (key in self._edits.added or self._template.node(holder) is None):
            self._pick(holder, key, node)
        elif outcome is drift.KEEP:
            plan.changed["drift"].append(key)
        elif outcome is not None:
            value = outcome if outcome is drift.DROP else outcome[0]
            self._write(node, builders.Fixed(value), "drift")
        elif (self._template.opened(node) if node.kind is Kind.OPAQUE else node).leaves_a_trace:
            plan.missing.append(key)

    def _is_flattened(self, node: Node) -> bool:
        is_bundled = any(
            type(part.value) is not list for part in node.above() if part.kind is Kind.LIST
        )
        return is_bundled or node.key in self._flattened

    def _is_placeholder(self, node: Node) -> bool:
        """Whether a leaf asks for whatever container was saved in its place."""
        if node.kind is Kind.OPAQUE or node.value is None or isinstance(node.value, list):
            return True
        # To DCP a tuple is one value, so any leaf may take it.
        saved = self._manifest.find(node.saved_path) if self._manifest.has_structure else None
        container = saved and saved.container
        return bool(container and container.names is None and type(container.example) is not list)

    def _may_be_one_item(self, node: Node) -> bool:
        if node.key in self._template.leaves:  # The item belongs to a key with a dot in it.
            return False
        if node.key in self._flattened and not node.has_tensor:
            return True
        if self._matches(node):
            return False
        return self._rules.legacy or (self._rules.structure and not self._manifest.maybe_legacy)

    def _read_one_item(self, node: Node) -> None:
        if node.key not in self._flattened:
            rule = "legacy" if self._manifest.maybe_legacy else "structure"
            self._write(self._opened(node), self._stage(node.key, None), rule)
        elif self._rules.structure and any(leaf.kind is not Kind.PLAIN for leaf in node.leaves()):
            self._write(self._opened(node), self._stage(node.key, None))
        else:  # Torch 2.3 and earlier match it themselves.
            self._read(node.key, node, by_torch=None)

    def _pick(self, holder: str, key: str, node: Node) -> None:
        """Takes one value out of the pickled item `holder`."""
        self._stage(holder, None)
        rules, node = self._rules, self._opened(node)
        is_listed = rules.drift and drift.outcome(node, lambda sibling: True) is not None
        required = not rules.partial and not is_listed and node.leaves_a_trace
        self._write(node, builders.InsideItem(holder, key[len(holder) + 1 :], required), "legacy")

    def _opened(self, node: Node) -> Node:
        return self._template.opened_fully(node, leave=self._edits.taken)

    def _restore_whole(
        self, key: str, node: Node, *, takes_anything: bool = False, may_shrink: bool = False
    ) -> bool:
        """Returns False where there is nothing to rebuild, and the keys match one by one.

        With `may_shrink`, tensors that were not saved are dropped. With `takes_anything`, those
        of another shape are replaced as well.
        """
        is_asked = takes_anything or may_shrink
        is_edited = node.children and node in self._edits.touched
        if key == node.key and (is_edited or (not is_asked and self._is_as_saved(node))):
            return False
        if self._manifest.is_pickle(key) and not node.is_leaf and not self._may_be_one_item(node):
            return False
        saved = self._manifest.find(node.saved_path if key == node.key else (key,))
        if saved is None or (not node.is_leaf and saved.key in self._template.leaves):
            return False
        if node.children and not is_asked and self._is_as_saved(node, saved):
            return False
        self._gaps = refuse_absurd_paths(saved, key, self._gaps)
        if node.kind is Kind.OPAQUE:
            node = self._template.opened(node)
            self._open_bundles(node)
        for part in node.walk() if takes_anything else ():
            part.takes_anything = True
        restore = SubtreeRestore(self._plan, self._edits, self._stage, node, may_shrink)
        builder = restore.builder(saved, key, node)
        if builder is None:
            return False
        self._plan.subtrees.append(restore.subtree)
        self._write(node, builder, "structure" if restore.is_reshaped and not is_asked else None)
        return True

    def _is_as_saved(self, node: Node, saved: SavedNode | None = None) -> bool:
        """Whether a container has just the saved keys, so that they can be matched one by one.

        Without `saved` it is a quick test, which fails if any key of the checkpoint is unnamed.
        """
        if node.is_leaf or not self._all_saved(node):
            return False
        if self._manifest.has_structure and not (saved and self._has_saved_layout(node, saved)):
            return False
        if not self._unnamed.isdisjoint(saved.keys()) if saved else self._unnamed:
            return False
        # A dict that stands twice in a list cannot take two values.
        return not any(id(part.value) in self._template.repeated for part in node.walk())

    def _has_saved_layout(self, node: Node, saved: SavedNode) -> bool:
        """Whether each container has the recorded keys, so that it can be filled where it is."""
        if node.is_leaf:
            return True
        if (node.kind is Kind.LIST) != saved.is_list or list(node.children) != saved.steps():
            return False
        if not node.children:
            return saved.container is not None and type(saved.container.example) is type(node.value)
        pairs = ((child, saved.children.get(step)) for step, child in node.children.items())
        return all(other and self._has_saved_layout(own, other) for own, other in pairs)

    def _matches(self, node: Node) -> bool:
        return node.leaves_a_trace and self._all_saved(node)

    def _all_saved(self, node: Node) -> bool:
        leaves = node.leaves()
        return all(leaf.key in self._saved and leaf.kind is not Kind.PER_RANK for leaf in leaves)

    def _was_saved(self, node: Node) -> bool:
        return self._edits.key_of(node) in self._saved

    def _has_unread(self, node: Node) -> bool:
        reads = self._plan.reads
        if not any(leaf.key in reads for leaf in node.leaves()):
            return False
        saved = self._manifest.find(node.saved_path)
        keys = saved.keys() if saved else ()
        return any(key in self._unnamed and key not in reads for key in keys)

    def _write(self, node: Node, builder: Builder, rule: str | None = None) -> None:
        self._plan.writes.append((node, builder))
        if rule is not None:
            self._plan.changed[rule].append(node.key)

    def _stage(self, key: str, node: Node | None) -> builders.Item:
        """Reads an entry for a builder: into the node's tensor, or else into a new one."""
        plan, entry = self._plan, self._saved[key]
        plan.staged.add(key)
        if entry.is_pickle:
            plan.reads[key] = None
        elif node is not None and node.kind is Kind.TENSOR:
            plan.reads[key] = self._destination(node)
        elif is_quantized(entry.dtype):
            plan.refusal = f"{show(key)} is quantized, so the template needs a tensor for it."
        else:
            plan.reads[key] = torch.empty(entry.shape, dtype=entry.dtype, device="meta")
            plan.fresh.add(key)
        return builders.Item(key)

    def _destination(self, node: Node) -> Any:
        value = self._flattened.get(node.key, node.value)
        return node.value if node.takes_anything else value


def _torch_can_assign(node: Node) -> bool:
    """True if all containers above are lists or dicts with string keys, as torch assumes."""
    steps = (part for part in (node, *node.above()) if part.parent is not None)
    return not node.takes_anything and all(
        type(part.name) is str or (part.parent and isinstance(part.parent.value, list))
        for part in steps
    )


def _is_top_of_plain_state(node: Node) -> bool:
    """Whether it is a dict without tensors whose parent has some, or is the root."""
    if node.has_tensor or not node.children or node.parent is None:
        return False
    return node.parent.has_tensor or node.parent.parent is None
