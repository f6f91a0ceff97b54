"""Loads any checkpoint into a template, on all ranks together."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._dcp import collector
from .._dcp.group import Group
from .._engine import state
from .._errors import CheckpointError, warn
from .._formats.checkpoint import Checkpoint, TrustLevel
from .._plan import apply, explain, modules, optimizers, ranks, untied
from .._plan.builders import Loaded
from .._plan.plan import LoadPlan, Rules
from .._plan.planning import plan_load, read_values
from .._plan.rename import Rename
from .._storage.damage import refuse
from .._torch.tensors import Piece, is_meta, local_pieces, with_memory
from .._transfer.reading import Reading
from .._tree.per_rank import Rank
from .._tree.stateful import StateDicts
from .._tree.tree import Node


class CheckpointChanged(Exception):
    """Another process saved over the checkpoint. Every rank raises this, and may start again."""


class Options(NamedTuple):
    rename: Rename | None
    strict: bool
    rank: Rank


class Fill:
    """Plans, checks, reads and applies. The template is first touched by the read."""

    _checkpoint: Checkpoint | None
    _plan: LoadPlan | None
    _loaded: Loaded
    _overflowed: dict[str, None]
    _untied: list[str]
    _set_aside: list[Node]  # Tensors that are read into new memory, for their module to take.
    _targets: dict[str, list[Piece]]

    def __init__(self, state: Any, objects: StateDicts, group: Group, options: Options) -> None:
        self._state, self._objects, self._group = state, objects, group
        self._options, self._is_touched = options, False

    def run(self, open_: Callable[[], Checkpoint]) -> None:
        self._checkpoint = self._plan = None
        try:
            with collector.paused():
                dropped = self._step(lambda: self._make_plan(open_), self._settle)
            self._step(lambda: self._check(dropped))
            self._step(self._read)
            self._group.step(self._apply)
        except CheckpointError as error:
            if self._is_touched:
                error.args = (f"{error} The template may be partly filled.",)
            raise
        finally:
            if self._plan is not None:
                self._plan.template.dismantle()
            if self._checkpoint is not None:
                self._checkpoint.close()

    def _step(self, each: Callable[[], Any], combine: Callable[..., Any] | None = None) -> Any:
        """Like `Group.step`, but a change of the checkpoint on any rank is raised on all."""

        def attempt() -> list[Any] | None:
            try:
                return [each()]
            except CheckpointChanged:
                return None
            except Exception:
                checkpoint = self._checkpoint
                if checkpoint and (checkpoint.has_changed() or checkpoint.was_replaced()):
                    return None
                raise

        def first(results: list[Any]) -> list[Any]:
            if None in results:
                return [None] * len(results)
            replies = combine([result for (result,) in results]) if combine else results
            return [None] * len(results) if replies is None else [[reply] for reply in replies]

        reply = self._group.step(attempt, first)
        if reply is None:
            raise CheckpointChanged
        return reply[0]

    def _make_plan(self, open_: Callable[[], Checkpoint]) -> Any:
        checkpoint = self._checkpoint = open_()
        refuse(() if checkpoint.manifest_is_stored else checkpoint.damage(checksums=False))
        rename, strict, rank = self._options
        rules = Rules(trusted=checkpoint.trust is TrustLevel.ANY, partial=not strict, rank=rank)
        plan = self._plan = plan_load(self._state, self._objects, checkpoint, rules, rename)
        if plan.refusal:
            raise CheckpointError(plan.refusal)
        if plan.missing and strict:
            raise explain.missing_keys_error(plan.missing, plan.manifest, plan.template)
        if plan.mismatched and strict:
            remedy = "To keep the live values there, pass strict=False."
            raise ValueError(f"{explain.shapes_message(plan.mismatched)}\n{remedy}")
        modules.refuse_meta(plan.template)
        return checkpoint.digest, list(plan.reads), ranks.note(plan)

    def _settle(self, results: list[Any]) -> list[set[str]] | None:
        assert self._plan is not None
        digests, reads, notes = zip(*results)
        if len(set(digests)) > 1:
            return None
        alone_as = self._options.rank if self._group.is_alone else None
        return ranks.settle(reads, notes, self._plan.manifest, ignore_drift=True, alone_as=alone_as)

    def _check(self, dropped: set[str]) -> None:
        """Reads the pickled values, and checks the tensors' bytes without writing them anywhere."""
        checkpoint, plan = self._checkpoint, self._plan
        assert checkpoint is not None and plan is not None
        # All ranks have opened it by now. So if none sees it replaced, they opened the same file.
        if checkpoint.digest is None and self._group.size > 1 and checkpoint.was_replaced():
            raise CheckpointChanged
        keys = [key for key in plan.reads if key not in dropped]
        entries = plan.manifest.entries
        values = read_values(checkpoint, plan.manifest, list(filter(plan.manifest.is_pickle, keys)))
        tensors = list(filter(plan.manifest.is_tensor, keys))
        self._untied = untied.saved_untied(checkpoint, plan, tensors)
        self._set_aside = list(modules.tensors_for_own_rules(plan))
        for node in self._set_aside:
            plan.reads[node.key] = torch.empty_like(node.value, device="cpu")
        for key in tensors:
            if key not in plan.fresh and is_meta(plan.reads[key]):
                plan.reads[key] = with_memory(plan.reads[key])
        self._loaded = apply.allocate(plan, dropped)
        self._loaded.values.update(values)
        self._targets = {entries[key].source: local_pieces(plan.reads[key]) for key in tensors}
        with Reading(checked=checkpoint.checked, only_check=True) as reading:
            checkpoint.read_tensors(self._targets, reading)
        if checkpoint.has_changed():
            raise CheckpointChanged

    def _read(self) -> None:
        assert self._checkpoint is not None
        self._is_touched = True
        with Reading(checked=False, pinned="cuda_transfer" in state.acting()) as reading:
            self._checkpoint.read_tensors(self._targets, reading)
        self._overflowed = reading.overflowed
        if self._checkpoint.has_changed():
            raise CheckpointChanged

    def _apply(self) -> None:
        plan = self._plan
        assert plan is not None
        for node in plan.template.metas:
            key = plan.tied.get(node.key, node.key)
            if key in plan.reads and plan.manifest.entries[key].source in self._targets:
                apply.put(node, plan.reads[key])
        for node in self._set_aside:
            node.value = plan.reads[node.key]
            apply.put(node, node.value)
        keys = {plan.manifest.entries[key].source: key for key in plan.narrowed}
        self._loaded.overflowed = {keys.get(source, source): None for source in self._overflowed}
        with optimizers.refusing_unsharded_moments():
            apply.apply(plan, self._loaded)
        if plan.missing or plan.mismatched or plan.kept_optimizers:
            mismatched = [key for key, _, _ in plan.mismatched]
            warn(explain.kept_message(plan.missing, mismatched, plan.kept_optimizers))
        if self._untied:
            warn(explain.untied_message(self._untied))
