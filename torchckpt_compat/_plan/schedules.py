"""Keeps the saved rate when a scheduler is built after its optimizer was loaded.

A scheduler's constructor sets the rate of step 0, and its `load_state_dict` leaves that rate in
the optimizer. The saved rate is put back once it is clear that the program resumes the schedule.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.weak import WeakIdKeyDictionary

from .._engine.call import acted

Setting = tuple[int, str]  # A parameter group's number, and a key of it.
_SCHEDULED = ("lr", "momentum", "betas")
_loaded = WeakIdKeyDictionary()  # A `_Resume` for each optimizer that was loaded with a schedule.


class _Resume:
    """What schedulers have done to an optimizer since it was loaded."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.initial_rates = _initial_rates(optimizer)
        self.overwritten: dict[Setting, tuple[Any, Any]] = {}  # Before and after the constructors.
        self.awaiting_load = WeakIdKeyDictionary()  # A set of the schedulers built since then.
        self.has_changed_step = False  # Whether a load took one of them to another step.

    @staticmethod
    def of(optimizer: object) -> _Resume | None:
        """Accelerate's wrapper has the groups of the optimizer inside it."""
        groups, entries = getattr(optimizer, "param_groups", None), list(_loaded.items())
        return next((entry for loaded, entry in entries if loaded.param_groups is groups), None)

    def saved_values(self, optimizer: Optimizer) -> dict[Setting, Any]:
        """The values that constructors overwrote, but for those that the program has set since."""
        now = _scheduled(optimizer)
        return {
            setting: before
            for setting, (before, after) in self.overwritten.items()
            if now.get(setting) is after
            or (torch.is_tensor(after) and bool(now.get(setting) == after))
        }

    def put_back(self, optimizer: Optimizer) -> None:
        if _initial_rates(optimizer) == self.initial_rates:  # Else the program chose a new rate.
            _assign(optimizer, self.saved_values(optimizer))
            acted("optimizer_state", "put back the rate that a scheduler's constructor overwrote")
        self.overwritten.clear()


def after_loading(optimizer: Optimizer) -> None:
    _loaded.pop(optimizer, None)
    if all("initial_lr" in group for group in optimizer.param_groups):  # A scheduler set its rate.
        _loaded[optimizer] = _Resume(optimizer)


@contextlib.contextmanager
def building(scheduler: LRScheduler, optimizer: Optimizer) -> Iterator[None]:
    """Goes around a scheduler's constructor."""
    if (resume := _Resume.of(optimizer)) is None:
        yield
        return
    before = {setting: _copied(value) for setting, value in _scheduled(optimizer).items()}
    saved = before | resume.saved_values(optimizer)  # An earlier scheduler overwrote those.
    yield
    if _rates_fit_its_step(scheduler, before):
        _assign(optimizer, before)
        scheduler._last_lr = [_copied(group["lr"]) for group in optimizer.param_groups]
        acted("optimizer_state", "kept a scheduler's constructor from repeating the saved step")
    now = _scheduled(optimizer)
    resume.overwritten = {setting: (old, _copied(now[setting])) for setting, old in saved.items()}
    if not hasattr(scheduler, "_schedulers"):  # SequentialLR loads through those inside it.
        resume.awaiting_load[scheduler] = None


@contextlib.contextmanager
def loading(scheduler: LRScheduler) -> Iterator[None]:
    """Goes around a scheduler's `load_state_dict`.

    If a scheduler is never loaded, or no load changes a scheduler's step, the program starts a new
    schedule. The rate then stays as the constructors set it.
    """
    resume = _Resume.of(getattr(scheduler, "optimizer", None))
    has_stepped = getattr(scheduler, "_step_count", 1) > 1
    if resume is None or not resume.overwritten or has_stepped:
        yield
        return
    position = _position(scheduler)
    yield
    resume.has_changed_step |= _position(scheduler) != position
    resume.awaiting_load.pop(scheduler, None)
    if resume.has_changed_step and not resume.awaiting_load:
        resume.put_back(scheduler.optimizer)


def _rates_fit_its_step(scheduler: LRScheduler, values: dict[Setting, Any]) -> bool:
    """With `last_epoch=N` a constructor takes a step, which the loaded rates may already have."""
    is_torchs = type(scheduler).__module__ == torch.optim.lr_scheduler.__name__
    if not (is_torchs and hasattr(scheduler, "_get_closed_form_lr") and scheduler.last_epoch > 0):
        return False
    with contextlib.suppress(ArithmeticError):  # As for a warm-up of no steps.
        rates = enumerate(scheduler._get_closed_form_lr())
        return all(math.isclose(rate, values[number, "lr"]) for number, rate in rates)
    return False


def _assign(optimizer: Optimizer, values: dict[Setting, Any]) -> None:
    for (number, name), value in values.items():
        group = optimizer.param_groups[number]
        is_in_place = isinstance(group[name], torch.Tensor)
        group[name] = group[name].fill_(float(value)) if is_in_place else value


def _scheduled(optimizer: Optimizer) -> dict[Setting, Any]:
    """The values that a scheduler sets at each step."""
    groups = enumerate(optimizer.param_groups)
    return {(n, name): group[name] for n, group in groups for name in _SCHEDULED if name in group}


def _initial_rates(optimizer: Optimizer) -> list[Any]:
    rates = (group.get("initial_lr") for group in optimizer.param_groups)
    return [rate.tolist() if isinstance(rate, torch.Tensor) else rate for rate in rates]


def _copied(value: Any) -> Any:
    """A rate that is a tensor gets changed in place."""
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _position(scheduler: object) -> tuple[object, list[float]]:
    """How far a schedule has got: its step and its rates."""
    rates = getattr(scheduler, "_last_lr", ())
    return getattr(scheduler, "last_epoch", None), list(map(float, rates))
