"""Kills a saving process at many moments: `kill_saves.py KIND MOMENTS FOLDER`.

Prints how often the path then held the old state, the new one, or neither. Each save runs in
forked processes, one for each rank, and the victim takes turns.
"""

import collections
import datetime
import importlib
import json
import os
import signal
import sys
import time
import warnings

import torch
import torch.distributed as dist

import torchckpt_compat as compat

from ranks import shard
from scenarios import save

SAVES = {
    "file": lambda state, path: compat.save_state_dict_to_disk(state, path, overwrite=True),
    "folder": lambda state, path: compat.save_state_dict_to_disk(state, path, overwrite=True),
    "atomic_save": compat.patched("atomic_save")(lambda state, path: torch.save(state, path)),
    "stock-file": compat.unpatched()(lambda state, path: torch.save(state, path)),
    "stock-folder": compat.unpatched()(save),
}


def _rank(kind, rank, size, step, folder, ready):
    if size > 1:
        store, timeout = f"file://{folder}/store-{step}", datetime.timedelta(seconds=20)
        dist.init_process_group("gloo", store, timeout, world_size=size, rank=rank)
    place = shard if size > 1 else torch.clone
    state = {"step": step, **{f"w{i}": place(torch.full((100_000,), step)) for i in range(8)}}
    os.write(ready, b"x")
    SAVES[kind](state, f"{folder}/checkpoint")
    os.write(ready, b"x")


def run_save(kind, step, folder, kill_after=None):
    """Returns the seconds that the save took, unless it was killed."""
    size, (waiting, ready), children = 1 + ("folder" in kind), os.pipe(), []
    for rank in range(size):
        if (child := os.fork()) == 0:
            try:
                _rank(kind, rank, size, step, folder, ready)
            finally:
                os._exit(0)
        children.append(child)
    os.close(ready)
    for _ in children:
        assert os.read(waiting, 1)
    start = time.perf_counter()
    if kill_after is None:
        assert all(os.read(waiting, 1) for _ in children)
    else:
        time.sleep(kill_after)
        os.kill(children[step % size], signal.SIGKILL)
    seconds = time.perf_counter() - start
    for child in children:
        os.waitpid(child, 0)
    os.close(waiting)
    return seconds


def saved_step(folder):
    try:
        state = compat.load_state_dict_from_disk(f"{folder}/checkpoint")
    except Exception:
        return None
    steps = {
        state.pop("step"),
        *(n for w in state.values() for n in (w.min().item(), w.max().item())),
    }
    return steps.pop() if len(steps) == 1 and len(state) == 8 else None


def main(kind, moments, folder):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for name in ("torch._dynamo", "torch.distributed._tensor"):
        importlib.import_module(name)  # Or every child would spend its time on these.
    for name in ("save", "folders"):
        importlib.import_module(f"torchckpt_compat._api.{name}")
    run_save(kind, 0, folder)
    assert saved_step(folder) == 0
    seconds = max(run_save(kind, step, folder) for step in (1, 2))
    previous, outcomes = 2, collections.Counter()
    for moment in range(int(moments)):
        step = 10 + 2 * moment + moment % 2
        run_save(kind, step, folder, seconds * moment / int(moments))
        found = saved_step(folder)
        outcomes[{step: "new", previous: "old"}.get(found, "lost")] += 1
        if found is None:
            run_save(kind, found := 1000 + step, folder)
        previous = found
    run_save(kind, 5000, folder)
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
