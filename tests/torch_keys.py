"""Lists the state keys of every optimizer and scheduler in this torch."""

import inspect
import warnings

import torch
from torch.optim import lr_scheduler, swa_utils

# A value for each argument that some scheduler requires.
ARGUMENTS = {
    "lr_lambda": lambda step: 1.0,
    "step_size": 2,
    "milestones": [2],
    "gamma": 0.9,
    "T_max": 5,
    "T_0": 3,
    "base_lr": 0.1,
    "max_lr": 0.2,
    "total_steps": 9,
    "swa_lr": 0.1,
}


def _classes(module, method):
    found = {n: c for n, c in vars(module).items() if inspect.isclass(c) and hasattr(c, method)}
    return {n: c for n, c in found.items() if n.lstrip("_") not in ("Optimizer", "LRScheduler")}


def _optimizer_keys(kind):
    weight = torch.nn.Parameter(torch.ones(2, 2))
    optimizer = kind([weight], lr=0.1)

    def loss():
        weight.grad = (
            weight.detach().to_sparse() if "Sparse" in kind.__name__ else weight.detach() + 0
        )
        return weight.detach().square().sum() / 2

    optimizer.step(loss)
    state = optimizer.state_dict()
    own = [f"{k}:{torch.is_tensor(v)}" for k, v in state["state"].get(0, {}).items()]
    return {"group": sorted(state["param_groups"][0]), "state": sorted(own)}


def _scheduler_keys(kind):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 0.1, momentum=0.9)
    inner = [lr_scheduler.StepLR(optimizer, 2) for _ in range(2)]
    known = {**ARGUMENTS, "optimizer": optimizer, "schedulers": inner}
    scheduler = kind(**{k: known[k] for k in inspect.signature(kind).parameters if k in known})
    return {"group": sorted(optimizer.param_groups[0]), "scheduler": sorted(scheduler.state_dict())}


def keys_of_this_torch():
    schedulers = {**_classes(lr_scheduler, "state_dict"), "SWALR": swa_utils.SWALR}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {
            **{name: _optimizer_keys(kind) for name, kind in _classes(torch.optim, "step").items()},
            **{name: _scheduler_keys(kind) for name, kind in schedulers.items()},
        }
