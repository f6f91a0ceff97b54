"""Plans the load of an open checkpoint into the caller's state."""

from __future__ import annotations

from typing import Any

from .._errors import CheckpointError
from .._formats.checkpoint import Checkpoint
from .._text import listing, show
from .._tree.rules import DCP
from .._tree.stateful import StateDicts
from .._tree.tree import Kind, Tree
from .match import Matcher
from .plan import LoadPlan, Rules


def plan_load(state: Any, objects: StateDicts, checkpoint: Checkpoint, rules: Rules) -> LoadPlan:
    """A plan can show that a pickled object hides keys that the template wants.

    The checkpoint then builds that object, and the plan is made again.
    """
    saved_objects = StateDicts()
    checkpoint.refine([], saved_objects.resolve)
    while True:
        template = _template(state, objects, checkpoint)
        plan = Matcher(template, checkpoint.manifest, rules).nested()
        if not checkpoint.refine([*plan.reads, *plan.missing], saved_objects.resolve):
            break
        template.dismantle()
    root = plan.manifest.root if not checkpoint.manifest_is_stored else None
    if root is not None and (root.key is not None or root.is_list):
        top = plan.manifest.entries[""].value if root.container is None else root.container.example
        kind = type(top).__name__.removeprefix("Stored")
        raise CheckpointError(
            f"{show(checkpoint.path, 1000)} holds a {kind}, not a state dict. "
            "Load it without a template."
        )
    return plan


def _template(state: Any, objects: StateDicts, checkpoint: Checkpoint) -> Tree:
    """Keys that have one flat name, on either side, are told apart by their paths on both."""
    ambiguous = checkpoint.tell_apart(())
    template = Tree(state, DCP, resolve=objects.resolve, ambiguous=ambiguous)
    if template.collisions:
        ambiguous = checkpoint.tell_apart(template.collisions)
        template = Tree(state, DCP, resolve=objects.resolve, ambiguous=ambiguous)
    if template.collisions:
        raise ValueError(f"duplicated flatten key {listing(sorted(template.collisions))}")
    assert template.root.kind is Kind.DICT
    return template
