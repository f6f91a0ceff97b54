"""Measures the package beside stock torch: `benchmark.py [--scale 10] [NAME ...]`.

The contenders take turns in one process, in a rotating order, and each figure is the best of
the rounds. Files are read from the page cache. Memory is the growth of the peak resident size
during the call, which only Linux lets a process reset.
"""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import gc
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import numpy as np
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed._tensor import DeviceMesh, DTensor, Shard

import torchckpt_compat as compat

MIB = 1 << 20
Work = Callable[[], object]


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def race(title: str, contenders: dict[str, Work], rounds: int, data: int = 0) -> None:
    """The first contender is the baseline. One called "stock ..." runs without the patches."""
    names = list(contenders)
    seconds, memory = dict.fromkeys(names, float("inf")), dict.fromkeys(names, 0)
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            with compat.unpatched() if name.startswith("stock") else contextlib.nullcontext():
                gc.collect()
                ctypes.CDLL(None).malloc_trim(0)
                Path("/proc/self/clear_refs").write_text("5")
                before, start = _resident("VmRSS"), time.perf_counter()
                contenders[name]()
                seconds[name] = min(seconds[name], time.perf_counter() - start)
                memory[name] = max(memory[name], _resident("VmHWM") - before)
    print(f"\n{title}")
    for name in names:
        extra = f"  extra memory {memory[name] / data:.2f}x the data" if data else ""
        ratio = seconds[name] / seconds[names[0]]
        print(f"  {name:<34}{seconds[name]:8.3f} s {ratio:6.2f}x{extra}", flush=True)


def small_tensors(scale: int) -> dict[str, Any]:
    return {f"layer.{i}.weight": torch.rand(16) for i in range(5000 * scale)}


def large_tensors(scale: int) -> dict[str, Any]:
    return {f"layer.{i}.weight": torch.rand(4096, 4096) for i in range(8 * scale)}


def save_small(scale: int) -> None:
    state = small_tensors(scale)
    work = dict.fromkeys(["stock", "patched"], lambda: torch.save(state, "x.pt"))
    race(f"torch.save of {len(state):,} small tensors", work, 30 // scale)
    with compat.unpatched():
        torch.save(state, "stock.pt")
    torch.save(state, "x.pt")
    work = {
        "stock": lambda: torch.load("stock.pt", weights_only=True),
        "patched": lambda: torch.load("x.pt", weights_only=True),
    }
    race("torch.load of that file, with weights_only=True", work, 2 + 6 // scale)


def load_small(scale: int) -> None:
    state = small_tensors(scale)
    dcp.save({"model": state}, checkpoint_id="x")
    work = dict.fromkeys(
        ["stock", "patched"], lambda: dcp.load({"model": state}, checkpoint_id="x")
    )
    race(f"dcp.load of {len(state):,} small tensors that need no fix", work, 2 + 18 // scale)


def save_array(scale: int) -> None:
    array = np.frombuffer(np.random.default_rng(0).bytes(512 * MIB * scale), "u1")
    work = {
        "stock": lambda: torch.save(array, "stock"),
        "stock, protocol 5": lambda: torch.save(array, "stock, protocol 5", pickle_protocol=5),
        "patched": lambda: torch.save(array, "patched"),
    }
    if scale > 1:
        del work["stock"]  # It overflows.
    race(f"torch.save of a {array.nbytes // MIB:,} MiB numpy array", work, 3, array.nbytes)
    print("  file size:", "; ".join(f"{n} {os.path.getsize(n) / array.nbytes:.2f}x" for n in work))


def load_large(scale: int) -> None:
    state = large_tensors(scale)
    dcp.save(state, checkpoint_id="x")
    torch.save(state, "x.pt")
    safetensors.torch.save_file(state, "x.safetensors")

    def readinto() -> None:
        with open("x/__0_0.distcp", "rb", buffering=0) as file:
            for tensor in state.values():
                file.readinto(tensor.numpy())

    def copy(loaded: dict[str, Any]) -> None:
        for key, tensor in state.items():
            tensor.copy_(loaded[key])

    def load() -> None:
        dcp.load(state, checkpoint_id="x")

    work = {
        "plain readinto": readinto,
        "stock dcp.load": load,
        "dcp.load with direct_read": compat.patched("direct_read")(load),
        "one call, verify=False": lambda: compat.load_state_dict_from_disk(
            "x", state, verify=False
        ),
        "one call, with checksums": lambda: compat.load_state_dict_from_disk("x", state),
        "safetensors, then copy": lambda: copy(safetensors.torch.load_file("x.safetensors")),
        "stock torch.load(mmap), then copy": lambda: copy(torch.load("x.pt", mmap=True)),
    }
    size = sum(tensor.nbytes for tensor in state.values())
    if scale > 1:  # Three files of this size would push each other out of the page cache.
        work = dict(list(work.items())[:5])
        readinto()
    race(f"Loading {size // MIB:,} MiB into existing tensors", work, 2 + 5 // scale, size)


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def save_one_call(scale: int) -> None:
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    mesh = DeviceMesh("cpu", [0])

    def stock_file() -> None:
        torch.save(state, "stock.pt")
        _sync(Path("stock.pt"), Path())

    def stock_folder() -> None:
        dcp.save(state, checkpoint_id="stock")
        _sync(*Path("stock").iterdir(), Path("stock"))

    def ours(path: str) -> Work:
        return lambda: compat.save_state_dict_to_disk(state, path, overwrite=True)

    for kind, make in [("small", small_tensors), ("large", large_tensors)]:
        state, rounds = make(scale), 2 + 8 // scale
        title = f"Saving {len(state):,} {kind} tensors"
        race(f"{title} to a file", {"stock and sync": stock_file, "one call": ours("x.pt")}, rounds)
        state = {k: DTensor.from_local(v, mesh, [Shard(0)]) for k, v in state.items()}
        race(f"{title}, sharded", {"stock and sync": stock_folder, "one call": ours("x")}, rounds)
    torch.distributed.destroy_process_group()


def planning(scale: int) -> None:
    def plan(template: Callable[[], dict[str, Any]]) -> Work:
        def work() -> None:
            planner = dcp.DefaultLoadPlanner()
            planner.set_up_planner(template(), metadata, True)
            with contextlib.suppress(RuntimeError):
                planner.create_local_plan()

        return work

    def rows(name: str) -> dict[str, Any]:
        return {"rows": {f"row{i}": {name: 0} for i in range(10_000 * scale)}}

    saver = dcp.DefaultSavePlanner()
    saver.set_up_planner(rows("loss"), is_coordinator=True)
    _, metadata = saver.create_global_plan([saver.create_local_plan()])
    work = {
        "stock, all keys match": plan(lambda: rows("loss")),
        "all keys match": plan(lambda: rows("loss")),
        "all keys are missing": plan(lambda: rows("other")),
        "all keys are restored whole": plan(lambda: {"rows": {}}),
    }
    race(f"Planning {10_000 * scale:,} keys", work, 3)


def start_up(scale: int) -> None:
    code = "from time import monotonic as now; t = now(); import torchckpt_compat; print(now() - t)"
    env = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": ""}
    runs = (subprocess.check_output([sys.executable, "-c", code], env=env) for _ in range(20))
    print(f"\nImporting the package in a new interpreter: {1000 * min(map(float, runs)):.1f} ms")


def main() -> None:
    every = (start_up, save_small, load_small, planning, save_array, load_large, save_one_call)
    benchmarks = {function.__name__: function for function in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(benchmarks))
    parser.add_argument("--scale", type=int, default=1, choices=range(1, 11))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {os.cpu_count()} cores")
    for name in arguments.names or benchmarks:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            benchmarks[name](arguments.scale)
            os.chdir(ROOT)


if __name__ == "__main__":
    main()
