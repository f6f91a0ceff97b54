"""Resume scenarios. Every release wrote each of them into `fixtures/`.

A scenario builds the state that was saved (`done=True`) or a restarted job's template.
"""

import inspect
import math
import warnings
from collections import OrderedDict, UserList, deque
from collections.abc import Mapping

import torch
import torch.distributed.checkpoint as dcp
from torch.optim import lr_scheduler as schedulers

from helpers import TORCH

SCENARIOS = {}


def scenario(build):
    SCENARIOS[build.__name__] = build
    return build


SCHEDULERS = {
    "step": lambda opt: schedulers.StepLR(opt, 2, 0.5),
    "multi_step": lambda opt: schedulers.MultiStepLR(opt, [1, 4], 0.3),
    "one_cycle": lambda opt: schedulers.OneCycleLR(opt, 0.2, total_steps=12),
    "cyclic": lambda opt: schedulers.CyclicLR(opt, 0.01, 0.1, step_size_up=2),
    "plateau": lambda opt: schedulers.ReduceLROnPlateau(opt, patience=1),
    "swa": lambda opt: torch.optim.swa_utils.SWALR(opt, 0.01, anneal_epochs=5),
    "sequential": lambda opt: schedulers.SequentialLR(
        opt, [schedulers.ConstantLR(opt, 0.5), schedulers.MultiStepLR(opt, [1, 3])], [2]
    ),
}


class Run:
    """A tiny training run. Its next losses depend on every part of its state."""

    def __init__(self, steps, optimizer, scheduler=None, **options):
        self.model = torch.nn.Linear(2, 1)
        with torch.no_grad():
            self.model.weight.copy_(torch.tensor([[0.3, -0.8]]))
            self.model.bias.fill_(0.1)
        self.optimizer = getattr(torch.optim, optimizer)(self.model.parameters(), 0.05, **options)
        self.parts = {"model": self.model, "optim": self.optimizer}
        if scheduler:
            self.parts["sched"] = SCHEDULERS[scheduler](self.optimizer)
        self.losses(steps)

    def _loss(self):
        self.optimizer.zero_grad()
        loss = (self.model(torch.tensor([[1.0, 2.0], [-3.0, 0.5]])) - 2).square().mean()
        loss.backward()
        return loss

    def losses(self, steps=4):
        losses = []
        for _ in range(steps):
            losses.append(self.optimizer.step(self._loss).item())
            if isinstance(self.parts.get("sched"), schedulers.ReduceLROnPlateau):
                self.parts["sched"].step(1.0)
            elif "sched" in self.parts:
                self.parts["sched"].step()
        return losses

    def state_dict(self):
        return {name: part.state_dict() for name, part in self.parts.items()}

    def load_state_dict(self, state):
        for name, part in self.parts.items():
            part.load_state_dict(state[name])


class Clock:
    def __init__(self, tick):
        self.tick = tick

    def state_dict(self):
        return {"tick": self.tick}

    def load_state_dict(self, state):
        self.tick = state["tick"]

    def __eq__(self, other):
        return type(other) is Clock and other.tick == self.tick


def _training(name, *args, warm_up=1, **options):
    SCENARIOS[name] = lambda done: {"run": Run(3 if done else warm_up, *args, **options)}


_training("adamw_step_lr", "AdamW", "step")
_training("fresh_adam", "Adam", warm_up=0)
_training("sgd_without_momentum", "SGD", "multi_step")
_training("sgd_sequential", "SGD", "sequential", momentum=0.9)
_training("sgd_cyclic", "SGD", "cyclic", momentum=0.9)
_training("radam_one_cycle", "RAdam", "one_cycle")
_training("rmsprop_plateau", "RMSprop", "plateau")
_training("adagrad_swa", "Adagrad", "swa")
_training("lbfgs", "LBFGS", max_iter=2)


@scenario
def weights(done):
    return {"model": OrderedDict(w=torch.eye(3) * done, h=torch.ones(2).bfloat16() * done)}


@scenario
def settings(done):
    data = {"name": "wiki" * done, "mix": {"web.v2": 0.7 * done}}
    return {"trainer": {"w": torch.ones(1) * done, "data": data, "hooks": {}}, "epoch": 4 * done}


@scenario
def stateful(done):
    return {"clock": Clock(12 * done)}


@scenario
def integer_keys(done):
    return {"seen": {0: 50 * done, 7: 3 * done}}


@scenario
def filled_containers(done):
    if done:
        return {"offsets": {"a": 7}, "history": [{"loss": 1}, {"loss": 2}], "best": {"acc": 0.5}}
    return {"offsets": {}, "history": [], "best": None}


@scenario
def changed_schedule(done):
    stages = [{"epochs": 1, "data": {"name": "a"}}, {"epochs": 3, "warm": True}]
    return {"plan": {"stages": stages if done else [{"epochs": 0, "extra": 1}], "at": int(done)}}


@scenario
def tensor_list(done):
    return {"bank": [torch.full((2,), 1.0 + i) for i in range(3)] if done else [torch.zeros(2)]}


@scenario
def late_tensors(done):
    if done:
        return {"best": torch.tensor(0.25), "ema": torch.ones(2)}
    return {"best": float("inf"), "ema": None}


@scenario
def gap_in_list(done):
    return {"rows": [{}, {"k": 1}] if done else []}


def _is_stateful(value):
    return hasattr(value, "load_state_dict")


def save(state, folder, writer=None, writer_options=(), **options):
    writer = writer or dcp.FileSystemWriter(folder, **dict(writer_options))
    if hasattr(dcp, "save"):
        dcp.save(state, storage_writer=writer, **_no_dist(dcp.save), **options)
    else:  # Torch 2.1.
        plain = {k: v.state_dict() if _is_stateful(v) else v for k, v in state.items()}
        dcp.save_state_dict(plain, writer, **_no_dist(dcp.save_state_dict), **options)
    return folder


def load(state, folder, reader=None, **options):
    reader = reader or dcp.FileSystemReader(folder)
    # Torch 2.2's `load` fails without a process group, whatever it is told.
    if hasattr(dcp, "load") and (TORCH > (2, 2) or torch.distributed.is_initialized()):
        dcp.load(state, storage_reader=reader, **options)
        return state
    plain = {k: v.state_dict() if _is_stateful(v) else v for k, v in state.items()}
    dcp.load_state_dict(plain, reader, **_no_dist(dcp.load_state_dict), **options)
    for key, value in plain.items():
        if _is_stateful(state.get(key)):
            state[key].load_state_dict(value)
        else:
            state[key] = value
    return state


def _no_dist(function):
    """Up to 2.2, DCP must be told that there is no process group."""
    takes_it = "no_dist" in inspect.signature(function).parameters
    return {"no_dist": not torch.distributed.is_initialized()} if takes_it else {}


def same(got, want, layout=True, tolerance=0):
    """Equality, bit for bit, that also tells a list from a tuple, and 0 from "0".

    With `layout`, mappings must also have the same class and order, which stock DCP does not keep.
    """
    if isinstance(want, Run):
        losses = zip(got.losses(), want.losses())
        return all(math.isclose(g, w, rel_tol=tolerance, abs_tol=tolerance) for g, w in losses)
    if isinstance(want, torch.Tensor):
        return isinstance(got, torch.Tensor) and got.dtype == want.dtype and torch.equal(got, want)
    if isinstance(want, Mapping):
        if not isinstance(got, Mapping) or _typed_keys(got, layout) != _typed_keys(want, layout):
            return False
        same_class = type(got) is type(want) or not layout
        return same_class and all(same(got[key], want[key], layout, tolerance) for key in want)
    if type(got) is not type(want):
        return False
    if isinstance(want, (list, tuple, deque, UserList)):
        pairs = zip(got, want)
        return len(got) == len(want) and all(same(g, w, layout, tolerance) for g, w in pairs)
    return got == want


def same_values(got, want):
    """For a load that has no record of the layout, and no template that supplies it."""
    return same(got, want, layout=False)


def same_as_fixture(got, want):
    """A fixture's run was trained by another release on another CPU, which round differently."""
    return same(got, want, layout=False, tolerance=1e-6)


def _typed_keys(mapping, ordered):
    return (list if ordered else set)((type(key), key) for key in mapping)


def outcome(name, folder):
    """Resumes a scenario: "right", "wrong" or "error", and the error's first line."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        state = SCENARIOS[name](False)
        runs = {key: value for key, value in state.items() if isinstance(value, Run)}
        try:
            load(state, folder)
            is_right = same_as_fixture({**state, **runs}, SCENARIOS[name](True))
            return "right" if is_right else "wrong", ""
        except (Exception, dcp.CheckpointException) as error:
            cause = next(iter(error.failures.values()))[0] if hasattr(error, "failures") else error
            return "error", f"{type(cause).__name__}: {cause}".splitlines()[0]
