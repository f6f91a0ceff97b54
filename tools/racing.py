"""Times contenders beside each other, and makes the states that they work on.

The contenders take turns in one process, in a rotating order, and each figure is the best of
the rounds. Memory is the growth of the peak resident size during the call, which only Linux
lets a process reset.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import random
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import torchckpt_compat as compat

MIB = 1 << 20
Work = Callable[[], object]


def race(title: str, contenders: dict[str, Work], rounds: int, before: Work = lambda: None) -> None:
    """The first contender is the baseline. One called "stock ..." runs without the patches."""
    names = list(contenders)
    seconds, memory = dict.fromkeys(names, float("inf")), dict.fromkeys(names, 0)
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            with compat.unpatched() if name.startswith("stock") else contextlib.nullcontext():
                before()
                gc.collect()
                ctypes.CDLL(None).malloc_trim(0)
                Path("/proc/self/clear_refs").write_text("5")
                resident, start = _resident("VmRSS"), time.perf_counter()
                contenders[name]()
                seconds[name] = min(seconds[name], time.perf_counter() - start)
                memory[name] = max(memory[name], _resident("VmHWM") - resident)
    print(f"\n{title}")
    for name in names:
        ratio, extra = seconds[name] / seconds[names[0]], memory[name] / MIB
        print(
            f"  {name:<36}{seconds[name]:8.3f} s {ratio:6.2f}x {extra:7,.0f} MiB more", flush=True
        )


def small_tensors(scale: int) -> dict[str, Any]:
    """Of four dtypes and some hundred shapes, up to 8 KiB each."""
    choose = random.Random(0).choice
    dtypes = [torch.float32, torch.bfloat16, torch.float16, torch.int64]
    shapes = [[choose(range(1, 33)) for _ in range(choose([0, 1, 1, 2]))] for _ in range(500)]
    names = (f"layer.{number}.weight" for number in range(5000 * scale))
    return {name: (torch.rand(choose(shapes)) * 99).to(choose(dtypes)) for name in names}


def large_tensors(scale: int) -> dict[str, Any]:
    return {f"layer.{number}.weight": torch.rand(4096, 4096) for number in range(8 * scale)}


def copy_into(state: dict[str, Any], loaded: dict[str, Any]) -> None:
    for key, tensor in state.items():
        tensor.copy_(loaded[key])


def sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def drop_from_cache() -> None:
    """Makes the next read of any file under the current folder come from the disk."""
    for path in filter(Path.is_file, Path().rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])
