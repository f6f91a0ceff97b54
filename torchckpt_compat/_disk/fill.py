"""Loads any format into a template, by the rules of the patched DCP planner."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, Protocol

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._traverse import set_element

from .._engine import scopes
from .._errors import CheckpointError
from .._formats.base import Checkpoint, Objects, refuse
from .._formats.folder import Folder
from .._formats.stored import Stored
from .._formats.torch_file import TorchFile
from .._planning import layout
from .._planning.load import Load
from .._planning.outcome import Rules
from .._planning.template import Template
from .._tensors import box, is_dense
from .._text import show
from .group import Group
from .state import State, is_stateful


class _Source(Protocol):
    metadata: Any

    def check(self, requests: list[Any]) -> None: ...

    def value(self, request: Any) -> Any: ...

    def read(self, request: Any, target: Any) -> None: ...


class _Planner(dcp.DefaultLoadPlanner):
    def load_bytes(self, read_item: Any, value: Any) -> None:
        """The source has already unpickled it, as carefully as the caller asked."""
        set_element(self.original_state_dict, self.mappings[read_item.dest_index.fqn], value)


def fill(
    template: Any, checkpoint: Checkpoint, objects: Objects, verify: bool, group: Group
) -> None:
    planner = _Planner()
    state: State
    source: _Source

    def plan() -> Any:
        nonlocal state, source
        if isinstance(checkpoint, Folder):
            source = _FolderSource(checkpoint, objects, verify)
        else:
            source = _FileSource(checkpoint, objects, verify)
        state = State(template)
        # A file's record was made in this process, from keys that have been unpickled already.
        trusted = objects is Objects.ANY or not isinstance(checkpoint, Folder)
        rules = Rules(legacy=True, structure=True, drift=True, trusted=trusted)
        load = Load(planner, state.value, rules, lambda rule, keys: None)
        load.set_up(lambda own: planner.set_up_planner(own, source.metadata, group.rank <= 0))
        return getattr(checkpoint, "digest", None), load.plan(planner.create_local_plan)

    def combine(results: list[tuple[Any, Any]]) -> Any:
        if len({digest for digest, _ in results}) > 1:
            raise CheckpointError(
                "The ranks opened different checkpoints. Either their paths differ, or a save "
                "replaced the checkpoint just now. Nothing was loaded."
            )
        return planner.create_global_plan([own for _, own in results])

    def read() -> None:
        for request in planner.finish_plan(own_plan).items:
            if request.type.name == "BYTE_IO":
                planner.load_bytes(request, source.value(request))
            else:
                source.read(request, planner.resolve_tensor(request).detach())

    with scopes.freeze_for_thread(legacy_flattening=False, saved_structure=False, drifted_keys=False):
        own_plan = group.step(plan, combine)
        group.step(lambda: source.check(own_plan.items))
        group.step(read)
    group.step(state.hand_back)


class _FolderSource:
    def __init__(self, folder: Folder, objects: Objects, verify: bool) -> None:
        self._folder, self._objects, self._verify = folder, objects, verify
        self.metadata = folder.metadata
        folder.require_intact(checksums=False)

    def check(self, requests: list[Any]) -> None:
        if self._verify:
            needed = {request.storage_index for request in requests}
            refuse(self._folder.damaged_items(needed, lambda size: None))

    def value(self, request: Any) -> Any:
        return self._folder.shards.item(request.storage_index).load(self._objects)

    def read(self, request: Any, target: Any) -> None:
        index, corner = request.storage_index, request.storage_offsets
        self._folder.shards.read(index, corner, target, self._objects)


class _FileSource:
    """Presents a file's state as DCP metadata would describe it."""

    def __init__(self, file: Checkpoint, objects: Objects, verify: bool) -> None:
        file.require_intact(verify)
        state = file.mapped(objects) if isinstance(file, TorchFile) else file.outline()
        if not (isinstance(state, Mapping) or is_stateful(state)):
            raise CheckpointError(
                f"{show(file.path, 1000)} holds a {type(state).__name__}, not a state dict. "
                "Load it without a template."
            )
        saved = Template(State(state).value)
        self._leaves = saved.leaves
        self._copies: dict[int, Any] = {}
        self.metadata = SimpleNamespace(
            state_dict_metadata={key: _describe(n.value) for key, n in saved.leaves.items()},
            planner_data={key: node.path for key, node in saved.leaves.items()},
            storage_meta=SimpleNamespace(save_id=file.path),
        )
        record = {"format": layout.FORMAT, "containers": layout.describe(saved.root)}
        setattr(self.metadata, layout.ATTRIBUTE, record)

    def check(self, requests: list[Any]) -> None:
        """The whole file was checked before it was unpickled."""

    def value(self, request: Any) -> Any:
        """A copy, because any tensor in it is mapped from a file that may be written again."""
        value = self._leaves[request.storage_index.fqn].value
        return copy.deepcopy(value, self._copies)

    def read(self, request: Any, target: Any) -> None:
        tensor = self._leaves[request.storage_index.fqn].value
        if type(tensor) is Stored:
            if tensor.read_into(target, request.storage_offsets):
                return
            tensor = tensor.load()
        target.copy_(tensor.detach()[box(request.storage_offsets, request.lengths)])


def _describe(value: Any) -> Any:
    if not (type(value) is Stored or (isinstance(value, torch.Tensor) and is_dense(value))):
        return dcp.BytesStorageMetadata()
    size = torch.Size(value.shape)
    chunk = dcp.ChunkStorageMetadata(torch.Size([0] * len(size)), size)
    return dcp.TensorStorageMetadata(SimpleNamespace(dtype=value.dtype), size, [chunk])
