"""Plans the load of an open checkpoint into the caller's state."""

from __future__ import annotations

from typing import Any

from .._errors import CheckpointError
from .._formats.checkpoint import Checkpoint
from .._formats.manifest import Manifest, SavedNode
from .._text import listing, show
from .._torch.modules import parameters_of
from .._tree.rules import DCP
from .._tree.stateful import StateDicts
from .._tree.tree import Tree, below
from . import modules, optimizers, ties
from .match import Matcher
from .plan import LoadPlan, Rules
from .rename import Rename, new_keys, renamed


def plan_load(
    state: Any, objects: StateDicts, checkpoint: Checkpoint, rules: Rules, rename: Rename | None
) -> LoadPlan:
    """A plan can show that a pickled object hides keys that the template wants.

    The checkpoint then builds that object, and the plan is made again.
    """
    saved_objects = StateDicts()
    checkpoint.build_objects_for(_hiding(rename), saved_objects.resolve)
    while True:
        template = _template(state, objects, checkpoint)
        manifest = checkpoint.manifest
        if rename:
            manifest = renamed(manifest, new_keys(manifest.entries, rename), template)
        manifest = renamed(manifest, modules.wrapper_renames(template, manifest), template)
        plan = Matcher(template, manifest, rules).nested()
        sources = [manifest.entries[key].source for key in plan.reads]
        # Opening a bundle can bring a collision to light.
        known = checkpoint.tell_apart(())
        is_settled = known is None or known == checkpoint.tell_apart(
            _confused(template, checkpoint, rename)
        )
        if is_settled and not checkpoint.build_objects_for(
            [*sources, *plan.missing], saved_objects.resolve
        ):
            break
        template.dismantle()
    _require_mapping(checkpoint, manifest)
    tied = ties.saved_twins(template, plan.missing, plan.reads)
    plan.missing, plan.tied = [key for key in plan.missing if key not in tied], tied
    if rules.partial:
        _leave_mismatched(plan)
    for node in optimizers.live_optimizers(template):
        optimizers.refuse_whole_moments(node, plan.fresh, manifest)
        optimizers.refuse_reordered(node, template, manifest)
    return plan


def _hiding(rename: Rename | None) -> list[str]:
    """The saved keys that a rename has to see, before the plan can ask for any."""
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


def _confused(template: Tree, checkpoint: Checkpoint, rename: Rename | None) -> set[str]:
    """The flat keys that would take a value from another path than their own.

    Another nesting alone is no confusion, unless the file also has the template's container.
    """
    manifest, keys = checkpoint.manifest, set(template.collisions)
    for key, node in () if rename else template.leaves.items():
        is_elsewhere = key in manifest.entries and node.parent and node.parent.parent
        if is_elsewhere and list(map(str, manifest.path(key))) != list(map(str, node.path)):
            parent = manifest.root
            for step in node.path[:-1]:
                parent = parent.children.get(str(step), SavedNode())
            keys |= (
                {key}
                if parent.container and manifest.path(key)[: len(node.path) - 1] != node.path[:-1]
                else set()
            )
    return keys


def _require_mapping(checkpoint: Checkpoint, manifest: Manifest) -> None:
    root = None if checkpoint.manifest_is_stored else manifest.root
    if root is not None and (root.key is not None or root.is_list):
        top = manifest.entries[""].value if root.container is None else root.container.example
        raise CheckpointError(
            f"{show(checkpoint.path, 1000)} holds a {type(top).__name__.removeprefix('Stored')}, "
            "not a state dict. Load it without a template."
        )


def _leave_mismatched(plan: LoadPlan) -> None:
    """A tensor of another shape keeps its values, and so does its state in an optimizer."""
    keys = [key for key, _, _ in plan.mismatched]
    resized = {ties.identity(plan.reads[key]) for key in keys}
    for node in optimizers.live_optimizers(plan.template) if keys else ():
        for number, parameter in enumerate(parameters_of(node.owner)):
            if ties.identity(parameter) in resized:
                prefix = below(node.key, f"state.{number}.")
                keys += [key for key in plan.reads if key.startswith(prefix)]
    for key in keys:
        plan.reads.pop(key, None)
    plan.fresh.difference_update(keys)
    plan.staged.difference_update(keys)
