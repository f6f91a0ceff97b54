"""`load_state_dict_from_disk`: loads any checkpoint, with or without a template."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from .._dcp.async_save import wait_for_saves_to
from .._dcp.ranks import Group
from .._engine.call import pause_collector, resume_collector
from .._engine.state import acting
from .._errors import CheckpointError, warn
from .._formats.checkpoint import Checkpoint, TrustLevel
from .._formats.detect import open_checkpoint
from .._formats.manifest import Entry
from .._plan import apply, messages, ranks
from .._plan.messages import LISTED
from .._plan.moments import LoadOfObjects
from .._plan.plan import LoadPlan
from .._storage.base import refuse
from .._storage.drafts import check_step_of_file
from .._storage.paths import locate
from .._storage.steps import check_load_of_folder
from .._text import listing, show_path
from .._torch.tensors import Piece, agree, local_pieces, overlapping
from .._transfer.reading import Reading
from .._transfer.stored import StoredTensor
from .._tree.marks import Rank
from .._tree.reachable import holds_sharded
from .._tree.stateful import StateDicts
from . import live
from .check import keys_read_on_other_world_size, plan_load
from .rename import Rename, read_values, with_renamed_keys
from .whole import load_whole

_ATTEMPTS = 5


class _CheckpointChanged(Exception):
    """Another process saved over the checkpoint. Every rank raises this, and may start again."""


def load_state_dict_from_disk(
    path: str | os.PathLike[str],
    state_dict: Any = None,
    *,
    weights_only: bool | None = None,
    verify: bool = True,
    process_group: torch.distributed.ProcessGroup | None = None,
    rename: Rename | None = None,
    strict: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """Loads a torch file, a DCP folder, a safetensors file or a Hugging Face folder.

    With `state_dict` as a template, loads in place and returns it. For a DCP folder or a sharded
    template, every rank must then call it. Without one, returns the whole state on the CPU.

    `rename` maps saved keys to the template's by whole leading parts, as in
    `{"model.body": "model.trunk"}`, or is a function of a flat key. With `strict=False`, a key
    that is missing or has another shape keeps its live value, with a warning.

    By default it runs no code from the checkpoint. `weights_only=False` trusts it, and `True`
    allows only what torch does. `verify=False` skips the checksums. `path` may be an fsspec URL,
    whose file system gets `storage_options`.
    """
    trust = TrustLevel.of(weights_only)

    def open_() -> Checkpoint:
        pause_collector()
        storage = locate(path, storage_options)
        wait_for_saves_to(storage)
        with contextlib.ExitStack() as on_error:
            checkpoint = on_error.enter_context(
                open_checkpoint(storage, trust, verify, is_resume=True)
            )
            if checkpoint.format != "huggingface":
                check = check_load_of_folder if checkpoint.format == "dcp" else check_step_of_file
                check(storage.at(checkpoint.path))
            on_error.pop_all()
        return checkpoint

    def load() -> Any:
        if state_dict is None:
            return _retried_if_changed(path, lambda: _whole(open_, rename, strict))
        objects, rank = StateDicts(), Group(process_group).as_rank()
        first, group = _open_together(state_dict, objects, open_, process_group)
        already_open = [first]  # The first attempt takes it out.
        fill = _Fill(state_dict, objects, group, rank, rename, strict)
        _retried_if_changed(path, lambda: fill.run(already_open.pop if already_open else open_))
        return state_dict

    patches = dict.fromkeys(("safe_load", "moved_modules", "optimizer_state"), True)
    return LoadOfObjects("load_state_dict_from_disk", str(path), **patches).run(load)


def _retried_if_changed(path: str | os.PathLike[str], load: Callable[[], Any]) -> Any:
    """Starts again when another process saves over the checkpoint during the load."""
    for _ in range(_ATTEMPTS):
        try:
            return load()
        except _CheckpointChanged:
            continue
    raise CheckpointError(
        f"{show_path(path)} changed during each of {_ATTEMPTS} attempts to load it, or the ranks "
        "opened different checkpoints. Check that their paths agree, and that no job saves there."
    )


@contextlib.contextmanager
def _blaming_another_save(checkpoint: Checkpoint) -> Iterator[None]:
    """Raises `_CheckpointChanged` in the place of any error, if another save can explain it."""
    try:
        yield
    except Exception as error:
        if checkpoint.has_changed() or checkpoint.was_replaced():
            raise _CheckpointChanged from error
        raise


def _require_unchanged(checkpoint: Checkpoint) -> None:
    if checkpoint.has_changed():
        raise _CheckpointChanged


def _whole(open_: Callable[[], Checkpoint], rename: Rename | None, strict: bool) -> Any:
    """One attempt at a load without a template."""
    with open_() as checkpoint, _blaming_another_save(checkpoint):
        resume_collector()
        state = load_whole(checkpoint, takes_first_rank=not strict)
        _require_unchanged(checkpoint)
    return with_renamed_keys(state, rename) if rename else state


def _open_together(
    state: Any,
    objects: StateDicts,
    open_: Callable[[], Checkpoint],
    process_group: torch.distributed.ProcessGroup | None,
) -> tuple[Checkpoint, Group]:
    """The open checkpoint, and the ranks that load it. Each loads a file alone if it can."""

    def group(is_folder: bool) -> Group:
        is_sharded = objects.has_sharded or holds_sharded(state)
        return Group(process_group, alone=process_group is None and not (is_folder or is_sharded))

    try:
        # First, because `state_dict()` can take long, and the checkpoint may be replaced meanwhile.
        objects.expanded(state)
        checkpoint = open_()
    except Exception as error:
        group(is_folder=False).step(functools.partial(_raise, error))
        raise
    return checkpoint, group(is_folder=checkpoint.format == "dcp")


def _raise(error: Exception) -> None:
    """Tells the ranks that did open the checkpoint, and now wait for this one."""
    raise error


class _Fill:
    """Plans, checks, reads and applies, on all ranks in step. The read is the first to write."""

    # Of the running attempt.
    _checkpoint: Checkpoint
    _plan: LoadPlan
    _loaded: apply.Loaded
    _targets: dict[str, list[Piece]]  # By saved key, in the template's order.
    _untied: list[str]

    def __init__(
        self,
        state: Any,
        objects: StateDicts,
        group: Group,
        rank: Rank,
        rename: Rename | None,
        strict: bool,
    ) -> None:
        self._state, self._objects, self._group, self._rank = state, objects, group, rank
        self._rename, self._strict, self._is_touched = rename, strict, False

    def run(self, open_: Callable[[], Checkpoint]) -> None:
        """Makes one attempt."""
        try:
            with contextlib.ExitStack() as cleanup:
                dropped = self._step(lambda: self._make_plan(open_, cleanup), self._settle)
                resume_collector()
                self._step(lambda: self._check(dropped))
                self._step(self._read)
                self._group.step(self._apply)
        except CheckpointError as error:
            if self._is_touched and messages.PARTLY not in str(error):
                error.args = (f"{error} {messages.PARTLY}",)
            raise

    def _step(
        self, each: Callable[[], Any], combine: Callable[[list[Any]], Any] = lambda results: results
    ) -> Any:
        """Like `Group.step`, but a change of the checkpoint on any rank is raised on all."""

        def first(results: list[Any]) -> list[Any]:
            has_changed = _CheckpointChanged in results
            return [_CheckpointChanged] * len(results) if has_changed else combine(results)

        def attempt() -> Any:
            try:
                return each()
            except _CheckpointChanged:
                return _CheckpointChanged

        reply = self._group.step(attempt, first)
        if reply is _CheckpointChanged:
            raise _CheckpointChanged
        return reply

    def _make_plan(self, open_: Callable[[], Checkpoint], cleanup: contextlib.ExitStack) -> Any:
        """Opens the checkpoint, accepts a plan for it, and returns what `_settle` needs."""
        checkpoint = self._checkpoint = cleanup.enter_context(open_())
        partial = not self._strict
        with _blaming_another_save(checkpoint):
            refuse(() if checkpoint.manifest_is_stored else checkpoint.damage(checksums=False))
            plan = self._plan = plan_load(
                self._state, self._objects, checkpoint, self._rename, self._rank, partial
            )
            cleanup.callback(plan.template.dismantle)
            plan.raise_if_refused(partial, "To keep the live values there, pass strict=False.")
            live.refuse_meta(plan.template)
        checkpoint.differing.refuse_or_warn(
            keys_read_on_other_world_size(plan, checkpoint), partial
        )
        return checkpoint.digest, list(plan.reads), ranks.note(plan)

    def _settle(self, results: list[Any]) -> list[Any]:
        """On the first rank: the keys that each rank leaves out, if all opened the same save."""
        digests, reads, notes = zip(*results)
        if len(set(digests)) > 1:
            return [_CheckpointChanged] * len(results)
        return ranks.settle(reads, notes, self._plan.manifest, ignore_drift=True)

    def _check(self, dropped: set[str]) -> None:
        """Reads the pickled values, and checks the tensors' bytes without writing them anywhere."""
        checkpoint, plan, manifest = self._checkpoint, self._plan, self._plan.manifest
        # All ranks have opened it by now. So if none sees it replaced, they opened the same file.
        if checkpoint.digest is None and self._group.size > 1 and checkpoint.was_replaced():
            raise _CheckpointChanged
        keys = [key for key in plan.reads if key not in dropped]
        tensors = list(filter(manifest.is_tensor, keys))
        with _blaming_another_save(checkpoint):
            values = read_values(checkpoint, manifest, list(filter(manifest.is_pickle, keys)))
            ties = plan.tied_keys()
            live.set_aside_for_loading_rules(plan)
            self._loaded = apply.allocate(plan, dropped)
            self._loaded.values.update(values)
            self._targets = {
                manifest.entries[k].source: local_pieces(plan.reads[k]) for k in tensors
            }
            examined = self._examine_values(ties, set(tensors))
            rest = {key: pieces for key, pieces in self._targets.items() if key not in examined}
            with Reading(checked=checkpoint.checked, only_check=True) as reading:
                checkpoint.read_tensors(rest, reading)
        _require_unchanged(checkpoint)

    def _examine_values(self, ties: list[list[str]], tensors: set[str]) -> set[str]:
        """Looks for values that overflow, and for tied keys that differ, one tensor at a time.

        Returns the saved keys whose bytes it has thereby checked.
        """
        plan, entries, examined = self._plan, self._plan.manifest.entries, set[str]()

        def read(key: str) -> list[Piece]:
            source = entries[key].source
            pieces = [
                Piece(corner, torch.empty(part.shape, dtype=part.dtype, device="cpu"))
                for corner, part in self._targets[source]
            ]
            with Reading(checked=self._checkpoint.checked) as reading:
                self._checkpoint.read_tensors({source: pieces}, reading)
            if reading.overflowed:
                apply.note_overflow(plan, self._loaded, key)
            examined.add(source)
            return pieces

        self._untied = []
        for keys in filter(tensors.issuperset, ties):
            if not _is_saved_once([entries[key] for key in keys]):
                first = read(keys[0])
                others = [key for key in keys[1:] if not all(map(agree, first, read(key)))]
                self._untied += [keys[0], *others] if others else []
        if self._untied and self._strict:
            raise CheckpointError(messages.untied(self._untied, is_refusal=True))
        for key in plan.keys_that_can_overflow():
            if key in tensors and entries[key].source not in examined:
                read(key)
        return examined

    def _read(self) -> None:
        """Fills the tensors, whose bytes `_check` has found sound."""
        self._is_touched = True
        reading = Reading(checked=False, pinned="cuda_transfer" in acting())
        with _blaming_another_save(self._checkpoint), reading:
            # Tensors that share memory are filled one by one, in the template's order.
            targets = self._targets
            shared = overlapping((key, piece.tensor) for key in targets for piece in targets[key])
            batches = [[key] for key in targets if key in shared]
            for batch in ([key for key in targets if key not in shared], *batches):
                self._checkpoint.read_tensors({key: targets[key] for key in batch}, reading)
                reading.wait()
        _require_unchanged(self._checkpoint)

    def _apply(self) -> None:
        """Puts the other values in place, loads the objects, and says what was kept."""
        plan = self._plan
        apply.replace_tensors(plan)
        apply.apply(plan, self._loaded, lambda: live.hand_over(plan.template.root, plan))
        kept = {
            "not in the checkpoint": plan.missing,
            "saved with another shape": [key for key, _, _ in plan.mismatched],
            "saved for other parameters": plan.kept_optimizers,
        }
        if reasons := [f"{listing(keys, LISTED)} ({why})" for why, keys in kept.items() if keys]:
            warn(f"With strict=False, these keep their live values: {'; '.join(reasons)}.")
        if self._untied:
            warn(messages.untied(self._untied, is_refusal=False))


def _is_saved_once(entries: list[Entry]) -> bool:
    """Whether the entries are one view of the same bytes, as tied tensors in a torch file are."""
    views = [entry.value for entry in entries]
    return all(type(view) is StoredTensor and vars(view) == vars(views[0]) for view in views)
