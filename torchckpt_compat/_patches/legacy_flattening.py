"""Torch 2.4 flattens every dict, and so misses the containers that 2.3 saved as one item."""

from .._engine.patch import Patch, Releases
from ._calls import DCP
from ._loading import AROUND_LOAD
from ._planner import PLANNER


def _flattens_plain_dicts() -> bool:
    from torch.distributed.checkpoint._traverse import traverse_state_dict

    paths: list[tuple[str, ...]] = []
    traverse_state_dict({"a": {"b": 0}}, lambda path, value: paths.append(path))
    return paths == [("a", "b")]


PATCH = Patch(
    name="legacy_flattening",
    torch=Releases(since=(2, 4)),
    probe=_flattens_plain_dicts,
    upstream="https://github.com/pytorch/pytorch/issues/133923",
    waits_for=DCP,
    wraps=PLANNER,
    wraps_if_present=AROUND_LOAD,
)
