"""Plans the load of an open checkpoint into the caller's state."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from torch import Size

from .._errors import CheckpointError
from .._formats.checkpoint import Checkpoint
from .._formats.manifest import Manifest, SavedNode
from .._text import listing, show
from .._torch.tensors import whole_shape
from .._tree.containers import look_up
from .._tree.rules import DCP, is_tensor
from .._tree.stateful import StateDicts
from .._tree.tree import Tree
from . import modules, parameters, ties
from .edits import Edits
from .match import Matcher
from .plan import LoadPlan, Mismatch, Rules
from .rename import Rename, new_keys, renamed, with_new_parameter_names


def plan_load(
    state: Any, objects: StateDicts, checkpoint: Checkpoint, rules: Rules, rename: Rename | None
) -> LoadPlan:
    """Returns the plan for a one-call load or a check. It reads only small, plain values.

    A plan can show that a pickled object hides keys that the template wants. The checkpoint then
    builds that object, and the plan is made again.
    """
    saved_objects = StateDicts()
    checkpoint.build_objects_for(_keys_in(rename), saved_objects.resolve)
    while True:
        template = _template(state, objects, checkpoint)
        manifest = checkpoint.manifest
        if rename:
            manifest = renamed(manifest, new_keys(manifest.entries, rename), template)
        manifest = renamed(manifest, modules.wrapper_renames(template, manifest), template)
        read = functools.partial(read_values, checkpoint, manifest)
        plan = _match(template, manifest, rules, read)
        sources = [manifest.entries[key].source for key in plan.reads]
        # Opening a bundle can bring a collision to light.
        known = checkpoint.tell_apart(())
        is_settled = known is None or known == checkpoint.tell_apart(
            _keys_from_other_paths(template, checkpoint, rename)
        )
        if is_settled and not checkpoint.build_objects_for(
            [*sources, *plan.missing], saved_objects.resolve
        ):
            break
        template.dismantle()
    _require_mapping(checkpoint, manifest)
    tied = ties.saved_twins(template, plan.missing, plan.reads)
    plan.missing, plan.tied = [key for key in plan.missing if key not in tied], tied
    parameters.note_unsaved_parameters(plan, read)
    _compare_shapes_inside_items(plan, checkpoint)
    for node in parameters.live_optimizers(template):
        parameters.check_new_state(plan, node)
    if rules.partial:
        _leave_out_what_does_not_fit(plan)
    return plan


def read_values(checkpoint: Checkpoint, manifest: Manifest, keys: list[str]) -> dict[str, Any]:
    """Reads pickled entries by their keys in a manifest that may have been renamed."""
    entries = [manifest.entries[key] for key in keys]
    values = checkpoint.read_values([entry.source for entry in entries]) if entries else {}
    return {entry.key: with_new_parameter_names(entry, values[entry.source]) for entry in entries}


def _match(template: Tree, manifest: Manifest, rules: Rules, read: parameters.Read) -> LoadPlan:
    edits, misfits = Edits.none(template), {}
    for node in parameters.live_optimizers(template):
        if why := parameters.why_not_its_state(node, template, manifest, read):
            edits.leave_out(node)
            misfits[node.key or "the optimizer"] = why
    plan = Matcher(template, manifest, rules, edits).nested()
    if rules.partial:
        plan.kept_optimizers = list(misfits)
    elif misfits and not plan.missing:  # A missing key is the better explanation.
        plan.refusal = next(iter(misfits.values()))
    return plan


def _keys_in(rename: Rename | None) -> list[str]:
    """The saved keys that the rules name. A pickled object that hides one has to be built first."""
    if not rename or callable(rename):
        return []
    return [old.strip(".") for old in rename if isinstance(old, str) and old.strip(".")]


def _template(state: Any, objects: StateDicts, checkpoint: Checkpoint) -> Tree:
    """Keys that have one flat name, on either side, are told apart by their paths on both."""
    ambiguous = checkpoint.tell_apart(())
    template = Tree(state, DCP, resolve=objects.resolve, ambiguous=ambiguous)
    if template.collisions:
        ambiguous = checkpoint.tell_apart(template.collisions)
        template = Tree(state, DCP, resolve=objects.resolve, ambiguous=ambiguous)
    if template.collisions:
        raise ValueError(f"duplicated flatten key {listing(sorted(template.collisions))}")
    return template


def _keys_from_other_paths(
    template: Tree, checkpoint: Checkpoint, rename: Rename | None
) -> set[str]:
    """The flat keys that would take a value that belongs to another path.

    A template's `a -> b` may take a saved `"a.b"`, but not if the file also has a dict `a`.
    """
    manifest, keys = checkpoint.manifest, set(template.collisions)
    for key, node in () if rename else template.leaves.items():
        is_nested = key in manifest.entries and node.parent and node.parent.parent
        if is_nested and list(map(str, manifest.path(key))) != list(map(str, node.path)):
            parent = manifest.root
            for step in node.path[:-1]:
                parent = parent.children.get(str(step), SavedNode())
            if parent.container and manifest.path(key)[: len(node.path) - 1] != node.path[:-1]:
                keys.add(key)
    return keys


def _require_mapping(checkpoint: Checkpoint, manifest: Manifest) -> None:
    root = None if checkpoint.manifest_is_stored else manifest.root
    if root is not None and (root.key is not None or root.is_list):
        top = manifest.entries[""].value if root.container is None else root.container.example
        raise CheckpointError(
            f"{show(checkpoint.path, 1000)} holds a {type(top).__name__.removeprefix('Stored')}, "
            "not a state dict. Load it without a template."
        )


def _compare_shapes_inside_items(plan: LoadPlan, checkpoint: Checkpoint) -> None:
    """DCP pickles a tuple whole, so the manifest does not have the shapes of its tensors."""
    for key in filter(plan.manifest.is_pickle, plan.staged & plan.template.containers.keys()):
        leaves = plan.template.containers[key].leaves()
        tensors = [leaf for leaf in leaves if leaf.has_tensor and not leaf.takes_anything]
        with contextlib.suppress(CheckpointError):  # The read will say what is wrong with it.
            item = checkpoint.outline_of(plan.manifest.entries[key].source) if tensors else None
            for leaf in tensors:
                saved, shape = look_up(item, leaf.key[len(key) + 1 :]), whole_shape(leaf.value)
                if is_tensor(saved) and tuple(saved.shape) != shape:
                    plan.mismatched.append(Mismatch(leaf.key, Size(saved.shape), Size(shape)))
                    plan.taken.add(leaf)


def _leave_out_what_does_not_fit(plan: LoadPlan) -> None:
    """A parameter that keeps its values keeps its state in the optimizer too."""
    keys = [key for key, _, _ in plan.mismatched]
    keys += parameters.state_of_kept_parameters(plan, {*keys, *plan.missing})
    for key in keys:
        plan.reads.pop(key, None)
    plan.fresh.difference_update(keys)
    plan.staged.difference_update(keys)
