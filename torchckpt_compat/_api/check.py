"""Plans the load of an open checkpoint into a template. `check_resume` reports that plan."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from .._dcp.ranks import Group
from .._engine import scopes
from .._errors import CheckpointError
from .._formats.checkpoint import Checkpoint, TrustLevel
from .._formats.detect import open_checkpoint
from .._formats.manifest import Manifest
from .._formats.objects import safe_keys_of
from .._plan import moments, optimizers, ranks
from .._plan.edits import Edits
from .._plan.match import Matcher
from .._plan.plan import LoadPlan, Mismatch, Rules
from .._storage.base import refuse
from .._storage.paths import locate
from .._text import listing, show_path
from .._torch.tensors import whole_shape
from .._tree.containers import look_up
from .._tree.marks import RANK_KEY, Rank
from .._tree.stateful import StateDicts
from .._tree.tree import DCP, Kind, Node, Tree, flat, is_tensor
from . import live
from .rename import Rename, keys_in_rules, new_keys, read_values, renamed


@dataclass(frozen=True)
class ResumeReport:
    """What a load would do. Each list holds flat keys, such as `model.head.weight`."""

    missing: list[str] = field(default_factory=list)  # In the template, and not in the checkpoint.
    unread: list[str] = field(default_factory=list)  # In the checkpoint, and not in the template.
    mismatched: list[str] = field(default_factory=list)  # Saved with another shape.
    narrowed: list[str] = field(default_factory=list)  # Saved with a wider dtype.
    refusal: str | None = None  # Any other reason why the load would fail.

    @property
    def ok(self) -> bool:
        """Whether the load would succeed, unless the tensors' bytes are damaged."""
        return not (self.missing or self.mismatched or self.refusal)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        lines = ["The checkpoint would load." if self.ok else "The checkpoint would not load."]
        for name in ("missing", "mismatched", "unread", "narrowed"):
            keys = getattr(self, name)
            lines.append(f"{name:<11}{len(keys):>7,}  {listing(keys, 3)}".rstrip())
        return "\n".join([*lines, *filter(None, [self.refusal])])


def check_resume(
    path: str | os.PathLike[str],
    state_dict: Any,
    *,
    rename: Rename | None = None,
    weights_only: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> ResumeReport:
    """Reports what `load_state_dict_from_disk` would do with this template.

    It reads no tensor data, changes nothing and needs no process group. The model may be on the
    meta device. A checkpoint that cannot be opened raises, and so does a wrong `rename`.
    """
    objects = StateDicts()
    objects.expanded(state_dict)
    storage, trust = locate(path, storage_options), TrustLevel.of(weights_only)
    open_ = functools.partial(open_checkpoint, storage, trust, is_resume=True)
    with scopes.freeze_for_thread(safe_load=True), open_() as checkpoint:
        group = Group()
        rank = None if group.is_alone else group.as_rank()
        try:
            refuse(checkpoint.damage(checksums=False))
            plan = plan_load(state_dict, objects, checkpoint, rename, rank, partial=False)
            if checkpoint.manifest_is_stored and trust is not TrustLevel.ANY:
                entries = (plan.manifest.entries[key] for key in plan.reads)
                for source in (entry.source for entry in entries if entry.shape is None):
                    checkpoint.read_values([source])  # Only that shows what an item holds.
            resized = checkpoint.differing.refusal(keys_read_on_other_world_size(plan, checkpoint))
        except (CheckpointError, pickle.UnpicklingError) as error:
            return ResumeReport(refusal=str(error))
        try:
            return ResumeReport(
                missing=list(dict.fromkeys(plan.missing)),
                unread=_unread_keys(plan),
                mismatched=[key for key, _, _ in plan.mismatched],
                narrowed=list(plan.narrowed),
                refusal=plan.refusal or ranks.refusal_on_one_rank(plan) or resized,
            )
        finally:
            plan.template.dismantle()


def plan_load(
    state: Any,
    objects: StateDicts,
    checkpoint: Checkpoint,
    rename: Rename | None,
    rank: Rank | None,
    partial: bool,
) -> LoadPlan:
    """Makes the plan for a one-call load or a check. It reads only small, plain values.

    A plan can show that a pickled object hides keys that the template wants, or that a key took
    the value of another path. The object is then built, or the key told apart, for the next plan.
    """
    trusted, safe_key = checkpoint.trust is TrustLevel.ANY, safe_keys_of(checkpoint)
    rules = Rules(trusted=trusted, safe_key=safe_key, rank=rank, partial=partial)
    if rank is not None:
        checkpoint.choose_rank(
            rank, lambda: Tree(state, DCP, resolve=objects.resolve, ambiguous=()).leaves
        )
    saved_objects = StateDicts()
    checkpoint.build_objects_for(keys_in_rules(rename), saved_objects.resolve)
    by_path: set[object] = set()
    while True:
        manifest = saved = checkpoint.manifest
        ambiguous = None if saved.ambiguous is None else by_path | saved.ambiguous
        template = Tree(state, DCP, resolve=objects.resolve, ambiguous=ambiguous)
        if template.collisions and (ambiguous is None or template.collisions <= ambiguous):
            raise ValueError(f"duplicated flatten key {listing(sorted(template.collisions))}")
        if rename:
            manifest = renamed(manifest, new_keys(manifest.entries, rename), template)
        manifest = renamed(manifest, live.wrapper_renames(template, manifest), template)
        read = functools.partial(read_values, checkpoint, manifest)
        plan = _match(template, manifest, rules, read)
        wanted = [manifest.entries[key].source for key in plan.reads]
        wanted += [flat(node.names) for node in map(template.node, plan.missing) if node]
        if checkpoint.build_objects_for(wanted, saved_objects.resolve):
            by_path.clear()
        elif ambiguous is not None and (strays := _strays(template, saved, rename) - by_path):
            by_path |= strays
        else:
            break
        template.dismantle()
    _require_mapping(checkpoint, manifest)
    tied = template.saved_twins(plan.missing, plan.reads)
    plan.missing = [key for key in plan.missing if key not in tied]
    metas = (node for node in template.metas if node.key in tied)
    plan.replaced |= {node: tied[node.key] for node in metas if manifest.is_tensor(tied[node.key])}
    lists = read(list(set().union(*plan.stateless.values())))
    for node in optimizers.unsaved_parameters(plan.stateless, lists):
        plan.missing += [leaf.key for leaf in node.leaves()]
    _compare_shapes_inside_items(plan, checkpoint)
    live.check_new_moments(plan)
    if partial:
        _leave_out_what_does_not_fit(plan)
    return plan


def keys_read_on_other_world_size(plan: LoadPlan, checkpoint: Checkpoint) -> list[str]:
    """The saved keys that the plan reads, if another number of ranks saved differing values.

    The keys above them count too, because ranks compare a tuple or a list in a file as a whole.
    """
    (size, kinds), rank = checkpoint.differing, plan.rules.rank
    if not kinds or rank is None or rank.world_size == size:
        return []
    steps = (plan.manifest.entries[key].source.split(".") for key in plan.reads)
    return [".".join(parts[:n]) for parts in steps for n in range(1, len(parts) + 1)]


def _strays(template: Tree, saved: Manifest, rename: Rename | None) -> set[object]:
    """What `Tree` must call by path: the nodes that took a wrong value, or else shared keys."""
    nodes = () if rename else template.root.walk()
    strays: set[object] = {node.names for node in nodes if _is_stray(node, template, saved)}
    return strays or {*template.collisions}


def _is_stray(node: Node, template: Tree, manifest: Manifest) -> bool:
    """Whether the node was not saved at its path, and must not fall back on its flat key either.

    A template's `a -> b` may take a saved `"a.b"`, unless the template has that key too, or the
    file has a dict `a` of its own.
    """
    if node.key in template.collisions:
        return manifest.at(node.path) is None
    if not (node.is_leaf and node.key in manifest.entries):
        return False
    above = node.path[:-1]
    if manifest.path(node.key)[: len(above)] == above:
        return False
    parent = manifest.at(above)
    return parent is not None and parent.container is not None and not manifest.at(node.path)


def _match(template: Tree, manifest: Manifest, rules: Rules, read: optimizers.Read) -> LoadPlan:
    """Matches the template, apart from the optimizers that were saved for other parameters."""
    nodes = live.optimizers_in(template)
    reasons = {node: live.why_not_its_state(node, template, manifest, read) for node in nodes}
    misfits = dict(moments.reordered_optimizers(template, manifest))
    misfits |= {node: why for node, why in reasons.items() if why}
    decides = functools.partial(live.decides_for_itself, template, manifest, rules.partial)
    return Matcher(template, manifest, rules, Edits.none(template), decides).nested(misfits)


def _require_mapping(checkpoint: Checkpoint, manifest: Manifest) -> None:
    """Refuses a file that holds something else than a state dict, such as one tensor."""
    root = None if checkpoint.manifest_is_stored else manifest.root
    if root is not None and (root.key is not None or root.is_list):
        top = manifest.entries[""].value if root.container is None else root.container.example
        raise CheckpointError(
            f"{show_path(checkpoint.path)} holds a {type(top).__name__.removeprefix('Stored')}, "
            "not a state dict. Load it without a template."
        )


def _compare_shapes_inside_items(plan: LoadPlan, checkpoint: Checkpoint) -> None:
    """Notes other shapes inside pickled items, such as tuples, which the manifest cannot show."""
    for key in filter(plan.manifest.is_pickle, plan.staged & plan.template.containers.keys()):
        leaves = plan.template.containers[key].leaves()
        tensors = [leaf for leaf in leaves if leaf.has_tensor and not leaf.takes_anything]
        with contextlib.suppress(CheckpointError):  # The read will say what is wrong with it.
            item = checkpoint.outline_of(plan.manifest.entries[key].source) if tensors else None
            for leaf in tensors:
                saved, shape = look_up(item, leaf.key[len(key) + 1 :]), whole_shape(leaf.value)
                if is_tensor(saved) and tuple(saved.shape) != shape:
                    sizes = torch.Size(saved.shape), torch.Size(shape)
                    plan.mismatched.append(Mismatch(leaf.key, *sizes))
                    plan.edits.taken.add(leaf)


def _leave_out_what_does_not_fit(plan: LoadPlan) -> None:
    """Reads no tensor of another shape, nor the optimizer state of a parameter that is kept."""
    keys = [key for key, _, _ in plan.mismatched]
    keys += live.state_of_kept_parameters(plan, {*keys, *plan.missing})
    for key in keys:
        plan.reads.pop(key, None)
    plan.fresh.difference_update(keys)
    plan.staged.difference_update(keys)


def _unread_keys(plan: LoadPlan) -> list[str]:
    """The saved keys that the template does not ask for. Other ranks' values do not count."""
    asked = {*plan.reads, *(key for key, _, _ in plan.mismatched)}
    per_rank = {key for key, node in plan.template.leaves.items() if node.kind is Kind.PER_RANK}
    keys = (key for key in plan.manifest.entries if key not in asked)
    return [key for key in keys if RANK_KEY.split(key)[0].removesuffix(".") not in per_rank]
