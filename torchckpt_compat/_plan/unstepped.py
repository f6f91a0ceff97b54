"""Takes back the step with which torch makes a new optimizer create its state.

The tensors have to stay, because a template is filled in place. So they get the values that they
have before a first step. Where no values do that, the first real step starts without them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch

from .._torch.modules import is_torchs_optimizer, steps_with_torchs_code, without_step_hooks
from .._torch.tensors import is_dense, local_tensor
from .._tree.containers import ABSENT, SCALARS, entries_of

# What a step without gradients, rate and decay changes in torch's optimizers, apart from `step`.
_FIRST_VALUES = {"mu_product": 1, "exp_inf": 0, "mu": 1, "ax": 0}
_START_AT_THE_RATE = ("eta", "step_size")  # ASGD and Rprop.
_PAUSED = ("lr", "weight_decay")
# A factor for the weight decay. It is too small to change a value, but it is not zero, because
# some optimizers make state only while the decay is on.
_NEXT_TO_NOTHING = 1e-300
_SCHEDULERS_NOTES = {"_opt_called", "_step_count"}  # On the optimizer, for their warnings.


@contextlib.contextmanager
def not_counting_as_a_step(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Goes around a step with zero gradients on an optimizer that has no state."""
    before = [dict(values) for values in _attribute_and_group_dicts(optimizer)]
    lengths = _container_lengths(optimizer)
    is_torchs = steps_with_torchs_code(optimizer)
    # Up to 2.3 torch leaves the rate on, and in every release the decay reaches the moments.
    factors = {"lr": 0, "weight_decay": 0 if is_torchs else _NEXT_TO_NOTHING}
    for group in optimizer.param_groups:
        group.update(
            {key: group[key] * factors[key] for key in _PAUSED if _is_number(group.get(key))}
        )
    try:
        with without_step_hooks(optimizer):
            yield
    finally:
        for group, old in zip(optimizer.param_groups, before[1:]):
            group.update({name: old[name] for name in _PAUSED if name in old})
    if not optimizer.state:
        return
    needs_hook = not is_torchs_optimizer(optimizer)
    for group in optimizer.param_groups:
        _set(group, {"step": 0})
        from_rate = dict.fromkeys(_START_AT_THE_RATE, group.get("lr"))
        for state in filter(None, map(optimizer.state.get, group["params"])):
            _set(state, {"step": 0, **(_FIRST_VALUES | from_rate if is_torchs else {})})
            # SGD does not dampen its first gradient, and a scheduler may yet change the rate.
            needs_hook |= bool(group.get("dampening") or from_rate.keys() & state.keys())
    # A container that the step filled may refer to the state, which then has to stay.
    now = _container_lengths(optimizer)
    can_start_afresh = all(now.get(where) == length for where, length in lengths.items())
    if needs_hook and can_start_afresh and hasattr(optimizer, "_optimizer_step_pre_hooks"):
        optimizer.register_step_pre_hook(_FreshStart(optimizer, before))


class _FreshStart:
    """A hook that takes the made-up state away before the first step, if it is still the same.

    A checkpoint from before the first step has that very state, so a resume starts afresh too.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, before: list[dict[str, Any]]) -> None:
        """`before` has copies of `_attribute_and_group_dicts` from ahead of the made-up step."""
        self._summary: list[Any] | None = list(_summary(optimizer))
        self._changes = [
            (number, name, old.get(name, ABSENT), made_up)
            for number, (old, now) in enumerate(zip(before, _attribute_and_group_dicts(optimizer)))
            for name, made_up in now.items()
            if name not in _SCHEDULERS_NOTES and not _is_same(old.get(name, ABSENT), made_up)
        ]

    def __call__(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        summary, self._summary = self._summary, None  # A hook cannot remove itself while it runs.
        changes, self._changes = self._changes, []
        if summary is None or summary != list(_summary(optimizer)):
            return
        optimizer.state.clear()
        dicts = _attribute_and_group_dicts(optimizer)
        for number, name, old, made_up in changes:
            if not _is_same(dicts[number].get(name, ABSENT), made_up):
                continue  # The program has set it since.
            if old is ABSENT:
                del dicts[number][name]
            else:
                dicts[number][name] = old


def _attribute_and_group_dicts(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    """Where an optimizer may keep counters and flags outside its state."""
    return [vars(optimizer), *optimizer.param_groups]


def _container_lengths(optimizer: torch.optim.Optimizer) -> dict[tuple[int, str], int]:
    return {
        (number, name): len(value)
        for number, values in enumerate(_attribute_and_group_dicts(optimizer))
        for name, value in values.items()
        if isinstance(value, (list, dict, set)) and value is not optimizer.state
    }


def _is_same(one: Any, other: Any) -> bool:
    if type(one) is type(other) is torch.Tensor and one.device == other.device:
        return one is other or one.equal(other)
    return one is other or ({type(one), type(other)} <= SCALARS and one == other)


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float, torch.Tensor))


def _set(state: MutableMapping[str, Any], values: dict[str, Any]) -> None:
    """Gives the values to those keys that the state has. A tensor is filled in place."""
    for name in values.keys() & state.keys():
        if isinstance(state[name], torch.Tensor):
            local_tensor(state[name]).detach().fill_(float(values[name]))
        elif _is_number(state[name]):
            state[name] = type(state[name])(values[name])


def _summary(optimizer: torch.optim.Optimizer) -> Iterator[Any]:
    """Numbers that tell the state from that of any real step, and take next to no memory."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            yield from _numbers_in(optimizer.state.get(parameter))


def _numbers_in(value: Any) -> Iterator[Any]:
    """Each scalar in a parameter's state, and two sums for each tensor."""
    if type(value) in SCALARS:
        yield value
    elif isinstance(value, torch.Tensor):
        local = local_tensor(value).detach()
        if not is_dense(local):  # Such as quantized state. It cannot be shown to be the same.
            yield object()
        else:
            numbers = local if local.is_complex() else local.float()
            yield numbers.sum().item(), numbers.abs().sum().item()
    for _, part in sorted(entries_of(value), key=lambda entry: str(entry[0])):
        yield from _numbers_in(part)
