"""The benchmark's rows for state on a GPU. They run only where there is one."""

from __future__ import annotations

import shutil
from typing import Any

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import torchckpt_compat as compat

from racing import Work, copy_into, race


def gpu(scale: int, device: str = "cuda", tensors: int = 32) -> None:
    """4 GiB of bfloat16."""
    shape = 8192, 8192
    state = {f"w{n}": torch.randn(shape, device=device).bfloat16() for n in range(tensors * scale)}
    pending: list[Any] = []

    def contenders(work: Work) -> dict[str, Work]:
        return {"stock": work, "patched": work, "with cuda_transfer": with_cuda(work)}

    def clear() -> None:
        while pending:
            pending.pop().result()
        shutil.rmtree("x", ignore_errors=True)

    with_cuda = compat.patched("cuda_transfer")
    stall = contenders(lambda: pending.append(dcp.async_save(state, checkpoint_id="x")))
    race("Time that async_save blocks, from a GPU", stall, 3, before=clear)
    race("dcp.save from a GPU", contenders(lambda: dcp.save(state, checkpoint_id="x")), 3, clear)
    safetensors.torch.save_file(state, "x.safetensors")
    compat.save_state_dict_to_disk(state, "x.pt")
    work = contenders(lambda: dcp.load(state, checkpoint_id="x")) | {
        "one call, folder": with_cuda(lambda: compat.load_state_dict_from_disk("x", state)),
        "one call, file": with_cuda(lambda: compat.load_state_dict_from_disk("x.pt", state)),
        "safetensors": lambda: copy_into(state, safetensors.torch.load_file("x.safetensors")),
    }
    race("dcp.load onto a GPU", work, 3)


ALL = (gpu,)
