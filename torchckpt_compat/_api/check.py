"""`check_resume`."""

from __future__ import annotations

import os
import pickle
from collections.abc import Mapping
from typing import Any

from .._dcp.group import Group
from .._engine import scopes
from .._errors import CheckpointError
from .._formats.checkpoint import TrustLevel
from .._formats.detect import open_checkpoint
from .._plan import ranks
from .._plan.plan import Rules
from .._plan.planning import plan_load
from .._plan.rename import Rename
from .._plan.report import ResumeReport
from .._storage.damage import refuse
from .._storage.paths import locate
from .._tree.stateful import StateDicts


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
    with scopes.freeze_for_thread(safe_load=True), open_checkpoint(storage, trust) as checkpoint:
        group = Group()
        rules = Rules(
            trusted=checkpoint.trust is TrustLevel.ANY,
            rank=None if group.is_alone else group.as_rank(),
        )
        try:
            refuse(checkpoint.damage(checksums=False))
            plan = plan_load(state_dict, objects, checkpoint, rules, rename)
        except (CheckpointError, pickle.UnpicklingError) as error:
            return ResumeReport(refusal=str(error))
        try:
            return ResumeReport(
                missing=list(dict.fromkeys(plan.missing)),
                unread=plan.unread(),
                mismatched=[key for key, _, _ in plan.mismatched],
                narrowed=list(plan.narrowed),
                refusal=plan.refusal or ranks.refusal_on_one_rank(plan),
            )
        finally:
            plan.template.dismantle()
