"""Compares a template with a manifest. It reads no data, and changes neither's values."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch

from .._formats.manifest import Manifest, SavedNode, refuse_absurd_paths
from .._torch.modules import is_extra_state
from .._torch.tensors import is_narrowing, is_sharded, whole_shape
from .._tree.containers import ABSENT
from .._tree.tree import Kind, Node, Tree, below
from . import drift, optimizers
from .edits import Edits
from .plan import Item, LoadPlan, Mismatch, Rules, Whole
from .restore import Restore


class Matcher:
    """Makes one `LoadPlan`, through one call of `nested`, `top_level_only` or `everything`."""

    def __init__(
        self,
        template: Tree,
        manifest: Manifest,
        rules: Rules,
        edits: Edits,
        decides_for_itself: Callable[[Node], bool] = lambda node: False,
    ) -> None:
        """An object that `decides_for_itself` gets its saved state as it is, fitting or not."""
        self._template, self._manifest, self._rules, self._edits = template, manifest, rules, edits
        self._decides_for_itself = decides_for_itself
        self._flattened = edits.unchanged  # The template's leaves, as this torch flattens it.
        self._saved = manifest.entries
        self._plan = LoadPlan(template, manifest, rules, edits)
        self._unnamed: set[str] = set()  # The saved keys that the template does not have.
        self._gaps = 0  # In all the lists that are restored whole.

    def nested(self, misfits: Mapping[Node, str]) -> LoadPlan:
        """Plans the usual load, in which each key of the template is looked for.

        `misfits` are the optimizers that were saved for other parameters, each with the refusal.
        """
        for node in misfits:
            self._edits.leave_out(node)
        if self._rules.structure:
            self._open_bundles(self._template.root)
        self._unnamed = self._saved.keys() - self._template.leaves.keys() - self._edits.added.keys()
        self._visit_children(self._template.root, None)
        self._visit_added()
        unread = self._unnamed - self._plan.reads.keys()
        if self._rules.structure and unread:
            self._plan.has_unread_tensors = any(map(self._manifest.is_tensor, unread))
            nodes = filter(_is_top_of_plain_state, self._template.containers.values())
            self._plan.with_unread = [n.saved_path for n in nodes if self._has_any_of(n, unread)]
        if self._rules.partial:
            self._plan.kept_optimizers = [node.key or "the optimizer" for node in misfits]
        elif misfits and not self._plan.missing:  # A missing key is the better explanation.
            self._plan.refusal = next(iter(misfits.values()))
        return self._finished()

    def top_level_only(self, is_direct: bool) -> LoadPlan:
        """Plans for `flatten_state_dict=False`. Unless `is_direct`, torch loads into a copy."""
        for node in list(self._template.root.children.values()):
            if node in self._edits.taken or (is_direct and node.key not in self._flattened):
                continue
            if node.key in self._saved:
                self._read(node.key, node, by_torch=is_direct)
            elif node.key in self._flattened:
                self._plan.missing.append(node.key)
        self._visit_added()
        return self._finished()

    def everything(self, is_wanted: Callable[[str], bool]) -> LoadPlan:
        """Plans a load into a template that torch made up from the metadata."""
        values = dict.fromkeys(filter(is_wanted, self._saved), ABSENT)
        for key in values:
            self._plan.stage(key, self._template.leaves.get(key))
        refuse_absurd_paths(self._manifest.root, "")
        self._plan.write(self._template.root, Whole(self._manifest.root, None, values))
        return self._finished()

    def _finished(self) -> LoadPlan:
        """Notes the tensors of another dtype or shape, and the meta tensors that are read."""
        plan = self._plan
        for key, target in plan.reads.items():
            entry = self._saved[key]
            if not entry.is_pickle and isinstance(target, torch.Tensor):
                if entry.dtype != target.dtype and is_narrowing(entry.dtype, target.dtype):
                    plan.narrowed.append(key)
                shape = entry.shape if torch.nn.parameter.is_lazy(target) else whole_shape(target)
                if entry.shape != shape:
                    plan.mismatched.append(Mismatch(key, entry.shape, torch.Size(shape)))
        metas = self._template.metas
        keys = {id(target): key for key, target in plan.reads.items()} if metas else {}
        for node in metas:
            key, target = node.key, self._edits.for_metas.get(node)
            if target is not None and plan.reads.get(key) is not target:
                key = keys.get(id(target), key)  # A subclass may have renamed it.
            is_read = self._manifest.is_tensor(key) and torch.is_tensor(plan.reads.get(key))
            if is_read and key not in plan.fresh:
                plan.replaced[node] = key
        return plan

    def _open_bundles(self, top: Node) -> None:
        """Opens the tuples whose tensors were saved one by one: in a file, or because of shards."""
        for node in [leaf for leaf in top.leaves() if leaf.kind is Kind.BUNDLE]:
            is_inside = self._manifest.is_flattened and self._manifest.pickle_above(node.key)
            if node.key not in self._saved and not is_inside and node not in self._edits.taken:
                saved = self._manifest.find(node.saved_path)
                if saved is None or saved.is_list:
                    self._open_bundles(self._template.opened(node))

    def _visit(self, node: Node, holder: str | None = None) -> None:
        """Plans one node. `holder` is a pickled item further up that may have its plain parts."""
        key, rules = node.key, self._rules
        if node in self._edits.taken:
            return
        if node.kind is Kind.PER_RANK and rules.structure and not holder:
            return None if self._restore_whole(key, node) else self._absent(key, node)
        is_other = rules.structure and not holder and self._is_other_extra_state(node)
        if is_other and self._restore_whole(key, node, takes_anything=True):
            return
        if node.is_leaf and key in self._saved:
            return self._read(key, node)
        if holder and not node.has_tensor and not self._matches(node):
            return self._pick(holder, key, node)
        if node.is_leaf:
            return self._absent(key, node)
        if self._manifest.is_pickle(key) and self._may_be_one_item(node):
            if not node.has_tensor:
                return self._read_one_item(node)
            holder = key if rules.partial else None
        is_restorable = node.kind is Kind.LIST or not node.children or self._is_data(node)
        if rules.structure and is_restorable and self._restore_whole(key, node):
            return
        if key in self._flattened and not node.has_tensor and key not in self._template.leaves:
            # Torch 2.3 and earlier take this container for one item, and report it as missing.
            if not rules.structure:
                return self._plan.missing.append(key)
            self._plan.changed["structure"].append(key)
        self._visit_children(node, holder)

    def _is_data(self, node: Node) -> bool:
        """Whether a dict's keys are part of its value, and no choice of what to read.

        It has no tensors, and either lies below the top level of an object's state or was saved
        empty. Torch needs every key of an optimizer that goes by name.
        """
        if node.has_tensor:
            return False
        above = list(node.above())
        is_inside = node.state_of is None and any(part.state_of is not None for part in above)
        if not is_inside and (not self._manifest.has_structure or self._matches(node)):
            return False
        saved = self._manifest.find(node.saved_path)
        if saved is None or saved.key is not None or (saved.children and not is_inside):
            return False
        if any(map(self._manifest.is_sharded, saved.keys())):
            return False
        if any(optimizers.is_nested(n) and not optimizers.is_keyed_by_id(n) for n in above):
            return False
        holds_objects = any(child.holds_objects for child in node.children.values())
        return not holds_objects and not any(map(optimizers.is_optimizer, node.walk()))

    def _is_other_extra_state(self, node: Node) -> bool:
        """Whether it is a module's extra state, and was saved with other keys or another size."""
        if not is_extra_state(node.key):
            return False
        leaves, saved = list(node.leaves()), self._manifest.find(node.saved_path)
        if saved is None or any(map(self._manifest.is_sharded, saved.keys())):
            return False
        if any(is_sharded(leaf.value) or leaf.kind is Kind.PER_RANK for leaf in leaves):
            return False
        if set(saved.keys()) != {leaf.key for leaf in leaves}:
            return not self._rules.partial or self._all_saved(node)
        shapes = (
            (leaf.value.shape, self._saved[leaf.key].shape) for leaf in leaves if leaf.has_tensor
        )
        return any(then is not None and now != then for now, then in shapes)

    def _visit_children(self, node: Node, holder: str | None) -> None:
        decides = node.owner is not None and self._decides_for_itself(node)
        if decides and self._restore_whole(node.key, node, takes_anything=True):
            return
        settled = self._visit_optimizer(node) if self._rules.optimizers else set()
        for child in list(node.children.values()):
            if child not in settled:
                self._visit(child, holder)

    def _visit_optimizer(self, node: Node) -> set[Node]:
        """Settles the state that only one side has. Returns the children that need no visit."""
        plan, manifest = self._plan, self._manifest
        if node.kind is not Kind.DICT or not node.has_tensor or node in self._edits.touched:
            return set()
        if not optimizers.is_nested(node):
            stateless = set(optimizers.flat_keys_without_saved_state(node, manifest))
            for child in stateless:
                plan.write(child, None, "optimizer")
            return stateless
        state, is_by_id = node.children[optimizers.STATE], optimizers.is_keyed_by_id(node)
        # Torch 2.3 saved an optimizer without tensors, or its empty state, as one item.
        for whole in (node, state) if is_by_id else ():
            if manifest.is_pickle(whole.key) and whole.has_tensor:
                plan.write(whole, plan.stage(whole.key), "optimizer")
                return set(node.children.values()) if whole is node else {state}
        lists = optimizers.parameter_lists(node, manifest)
        if not lists or not state.children:
            return set()
        if is_by_id:
            return {state} if self._restore_state_by_id(state) else set()
        unsaved = dict.fromkeys(optimizers.without_saved_state(node, manifest), lists)
        for key in lists if unsaved else ():
            plan.stage(key)
        for child in unsaved:
            plan.changed["optimizer"].append(child.key)
        plan.stateless |= unsaved
        for child in state.children.values():
            if child not in unsaved:
                self._visit(child)
        if self._unnamed and not self._rules.partial:
            self._restore_unplaced_state(node)
        return {state}

    def _restore_unplaced_state(self, node: Node) -> None:
        """Adds the saved state of each parameter that has none just now, such as a frozen one."""
        state = node.children[optimizers.STATE]
        names = optimizers.names_in(node.value) - state.children.keys()
        if not names or any(is_sharded(leaf.value) for leaf in state.leaves()):
            return
        for name in sorted(names):
            place = Node(state, name, name, below(state.key, name), None)
            saved = self._manifest.find(place.saved_path)
            keys = list(saved.keys()) if saved else []
            if keys and not any(map(self._manifest.is_sharded, keys)):
                self._restore_whole(place.key, place)

    def _restore_state_by_id(self, state: Node) -> bool:
        """Gives an optimizer exactly the saved state. Returns False if its keys match already."""
        saved = self._manifest.find(state.saved_path)
        keys = set(saved.keys()) if saved else set()
        if keys == {leaf.key for leaf in state.leaves()}:
            return False
        if not keys:
            self._plan.write(state, {}, "optimizer")
            return True
        self._plan.changed["optimizer"].append(state.key)
        return self._restore_whole(state.key, state, may_shrink=True)

    def _visit_added(self) -> None:
        """Plans the keys that a planner subclass added or renamed."""
        for key, (value, node) in self._edits.added.items():
            if key not in self._saved:
                self._absent(key, node)
            elif node is None or _torch_can_assign(node) or isinstance(value, torch.Tensor):
                self._plan.reads[key] = value
            else:
                self._read(key, node, by_torch=False)

    def _read(self, key: str, node: Node, by_torch: bool | None = None) -> None:
        """Plans a leaf whose key was saved.

        `by_torch` says whether torch's own write of a pickled value lands in the template. With
        None, that depends on the keys above the node.
        """
        plan, rules = self._plan, self._rules
        if not self._saved[key].is_pickle:
            if node.kind is Kind.TENSOR:
                plan.reads[key] = self._edits.tensor_to_fill(node)
            elif not (rules.structure or (rules.drift and node.name == "step")):
                plan.reads[key] = node.value  # Torch refuses this, in its own words.
            elif not self._restore_whole(key, node):
                plan.missing.append(key)
        elif key in plan.staged:
            plan.write(node, Item(key))
        elif not rules.structure:
            plan.reads[key] = node.value
        elif node.kind in (Kind.OPAQUE, Kind.BUNDLE):
            plan.write(self._template.opened_fully(node), plan.stage(key))
        elif rules.through_torch and (_torch_can_assign(node) if by_torch is None else by_torch):
            plan.reads[key] = node.value
        else:
            plan.write(node, plan.stage(key), "structure")

    def _absent(self, key: str, node: Node | None) -> None:
        """Plans a leaf whose key was not saved. It is missing, unless a rule accounts for it."""
        rules, plan = self._rules, self._plan
        if node is None:
            return plan.missing.append(key)
        if node.kind is Kind.TENSOR and is_sharded(node.value) and not self._is_flattened(node):
            return  # Torch leaves out a ShardedTensor of which this rank has no shard.
        if rules.structure and self._takes_a_container(node) and self._restore_whole(key, node):
            return
        default = drift.value_for(node, plan.was_saved) if rules.drift else ABSENT
        is_legacy = rules.legacy and self._manifest.maybe_legacy and not node.has_tensor
        holder = self._manifest.pickle_above(key) if is_legacy else None
        # The item has no counterpart in the template, because of a rename or another nesting.
        if holder and (key in self._edits.added or self._template.node(holder) is None):
            self._pick(holder, key, node)
        elif default is drift.KEEP:
            plan.changed["drift"].append(key)
        elif default is not ABSENT:
            plan.write(node, default, "drift")
        elif (self._template.opened(node) if node.kind is Kind.OPAQUE else node).leaves_a_trace:
            plan.missing.append(key)

    def _is_flattened(self, node: Node) -> bool:
        """Whether the load has a flat key for the node: from torch, or from an opened tuple."""
        lists = (part for part in node.above() if part.kind is Kind.LIST)
        return node.key in self._flattened or any(type(part.value) is not list for part in lists)

    def _takes_a_container(self, node: Node) -> bool:
        """Whether a leaf asks for whatever container was saved in its place."""
        if node.kind is Kind.OPAQUE or node.value is None or isinstance(node.value, list):
            return True
        # To DCP a tuple is one value, so any leaf may take it.
        saved = self._manifest.find(node.saved_path) if self._manifest.has_structure else None
        container = saved and saved.container
        return bool(container and container.names is None and type(container.example) is not list)

    def _may_be_one_item(self, node: Node) -> bool:
        """Whether the pickled item with a container's key may be that whole container."""
        if node.key in self._template.leaves:  # The item belongs to a key with a dot in it.
            return False
        if node.key in self._flattened and not node.has_tensor:
            return True
        if self._matches(node):
            return False
        return self._rules.legacy or (self._rules.structure and not self._manifest.maybe_legacy)

    def _read_one_item(self, node: Node) -> None:
        """Plans a container without tensors that was saved as one pickled item."""
        plan = self._plan
        if node.key not in self._flattened:
            rule = "legacy" if self._manifest.maybe_legacy else "structure"
            plan.write(self._opened(node), plan.stage(node.key), rule)
        elif self._rules.structure and any(leaf.kind is not Kind.PLAIN for leaf in node.leaves()):
            plan.write(self._opened(node), plan.stage(node.key))
        else:  # Torch 2.3 and earlier match it themselves.
            self._read(node.key, node)

    def _pick(self, holder: str, key: str, node: Node) -> None:
        """Plans to take one value out of the pickled item `holder`."""
        self._plan.stage(holder)
        rules, node = self._rules, self._opened(node)
        has_drifted = rules.drift and drift.value_for(node, lambda sibling: True) is not ABSENT
        is_required = not rules.partial and not has_drifted and node.leaves_a_trace
        self._plan.write(node, Item(holder, key[len(holder) + 1 :], is_required), "legacy")

    def _opened(self, node: Node) -> Node:
        """Opens the marks and tuples in a node, so that the merge finds its tensors."""
        return self._template.opened_fully(node, leave=self._edits.taken)

    def _restore_whole(
        self, key: str, node: Node, *, takes_anything: bool = False, may_shrink: bool = False
    ) -> bool:
        """Plans to rebuild the saved value. False if there is none, or its keys match one by one.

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
        restore = Restore(self._plan, node, may_shrink)
        value = restore.placeholder_for(saved)
        self._plan.write(node, value, "structure" if restore.is_reshaped and not is_asked else None)
        return True

    def _is_as_saved(self, node: Node, saved: SavedNode | None = None) -> bool:
        """Whether a container has just the saved keys, so that they can be matched one by one.

        Without `saved` it is a quick test, which fails if any key of the checkpoint is unnamed.
        """
        if node.is_leaf or not self._all_saved(node):
            return False
        if self._manifest.has_structure and not (saved and _has_saved_layout(node, saved)):
            return False
        if not self._unnamed.isdisjoint(saved.keys()) if saved else self._unnamed:
            return False
        # A dict that stands twice in a list cannot take two values.
        return not any(id(part.value) in self._template.repeated for part in node.walk())

    def _matches(self, node: Node) -> bool:
        """Whether the node has leaves, and each was saved under its key."""
        return node.leaves_a_trace and self._all_saved(node)

    def _all_saved(self, node: Node) -> bool:
        leaves = node.leaves()
        return all(leaf.key in self._saved and leaf.kind is not Kind.PER_RANK for leaf in leaves)

    def _has_any_of(self, node: Node, unread: set[str]) -> bool:
        """Whether a dict of which something is read was saved with one of the `unread` keys."""
        if not any(leaf.key in self._plan.reads for leaf in node.leaves()):
            return False
        saved = self._manifest.find(node.saved_path)
        return saved is not None and not unread.isdisjoint(saved.keys())


def _has_saved_layout(node: Node, saved: SavedNode | None) -> bool:
    """Whether each container has the recorded keys, so that it can be filled where it is."""
    if saved is None or node.is_leaf:
        return saved is not None
    if (node.kind is Kind.LIST) != saved.is_list or list(node.children) != saved.steps():
        return False
    if not node.children:
        return saved.container is not None and type(saved.container.example) is type(node.value)
    return all(_has_saved_layout(n, saved.children.get(step)) for step, n in node.children.items())


def _torch_can_assign(node: Node) -> bool:
    """Whether all containers above are lists or dicts with string keys, as torch assumes."""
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
