"""A real training job for `torchrun`: `job.py save|resume FOLDER`.

`save` trains, checkpoints with `async_save`, trains on and records those losses. `resume` loads
the checkpoint into a new job and records its losses. Each rank takes its slice of one global
batch, so the losses do not depend on the world size.
"""

import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torchdata.stateful_dataloader import StatefulDataLoader

from helpers import GLOO_SETTLES, TORCH


def kinds():
    """Those that this torch can train on the CPU."""
    runs = {"dtensor": TORCH >= (2, 6) or dist.get_world_size() > 1, "fsdp2": TORCH >= (2, 10)}
    return ["ddp", *filter(runs.get, runs)]


class Job:
    def __init__(self, kind):
        self.kind = kind
        self.model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
        for seed, parameter in enumerate(self.model.parameters()):
            values = torch.arange(parameter.numel()).add(seed).sin() / 2
            parameter.data = values.reshape(parameter.shape)
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        if kind == "ddp":
            self.model = nn.parallel.DistributedDataParallel(self.model)
        elif kind == "dtensor":
            parallelize_module(self.model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        else:
            torch.distributed.fsdp.fully_shard(self.model, mesh=mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.05)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [2, 5], 0.5)
        self.loader = StatefulDataLoader(torch.arange(160.0).cos().reshape(40, 4), batch_size=4)
        self.history = []

    def train(self, batches, steps):
        for _ in range(steps):
            batch = next(batches)
            if self.kind != "dtensor":
                batch = batch.chunk(dist.get_world_size())[dist.get_rank()]
            loss = (self.model(batch) - batch[:, :2]).square().mean()
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
            mean = torch.tensor(loss.item() / dist.get_world_size())
            dist.all_reduce(mean)
            self.history.append({"loss": mean.item()})

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {
            "model": model,
            "optim": optimizer,
            "sched": self.scheduler.state_dict(),
            "loader": self.loader.state_dict(),
            "history": list(self.history),
        }

    def load_state_dict(self, state):
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optim"],
        )
        self.scheduler.load_state_dict(state["sched"])
        self.loader.load_state_dict(state["loader"])
        self.history = state["history"]


def main(verb, folder):
    dist.init_process_group("gloo")
    losses = {}
    for kind in kinds():
        job, path = Job(kind), Path(folder, kind)
        if verb == "save":
            batches = iter(job.loader)
            job.train(batches, 3)
            dcp.async_save({"job": job}, checkpoint_id=str(path)).result()
        elif path.exists():
            dcp.load({"job": job}, checkpoint_id=str(path))
            batches = iter(job.loader)
        else:
            continue
        job.train(batches, 4)
        losses[kind] = [entry["loss"] for entry in job.history]
    if dist.get_rank() == 0:
        Path(folder, f"{verb}.json").write_text(json.dumps(losses))
    dist.barrier()
    dist.destroy_process_group()
    time.sleep(GLOO_SETTLES)


if __name__ == "__main__":
    main(*sys.argv[1:])
