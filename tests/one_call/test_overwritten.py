"""A checkpoint that is saved over during a load gives one whole step, or a clear error."""

import os

import pytest
import torch

import torchckpt_compat as compat
from torchckpt_compat import load_state_dict_from_disk as fetch
from torchckpt_compat import save_state_dict_to_disk as store
from torchckpt_compat._transfer.reading import Reading

from ranks import shard
from scenarios import save


def at_step(step):
    return {
        "step": step,
        "a": torch.full((40_000,), float(step)),
        "b": torch.full((9,), float(step)),
    }


def in_place(write):
    def overwrite(state, path):
        with compat.unpatched():
            write(state, path)
        for file in (path, *path.glob("*"), *path.glob(".*")):  # The clock is coarser than a test.
            os.utime(file, ns=(state["step"], state["step"]))

    return overwrite


WRITERS = {
    "file": lambda state, path: store(state, path, overwrite=True),
    "file in place": in_place(torch.save),
    "folder": save,
    "folder in place": in_place(save),
}


def interrupt(patch, calls, action):
    """Runs `action` before the read of a blob, at each of the numbered calls."""
    real, count = Reading.add, iter(range(10**6))

    def add(*args):
        if next(count) in calls:
            action()
        return real(*args)

    patch.setattr(Reading, "add", add)


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("moment", range(4))
@pytest.mark.parametrize("has_template", [True, False])
def test_a_load_gives_one_step(tmp_path, monkeypatch, writer, moment, has_template):
    WRITERS[writer](at_step(1), tmp_path / "x")
    interrupt(monkeypatch, {moment}, lambda: WRITERS[writer](at_step(2), tmp_path / "x"))
    state = fetch(tmp_path / "x", at_step(0) if has_template else None)
    assert {*state["a"].tolist(), *state["b"].tolist()} == {state["step"]} != {0}


def test_a_file_that_is_emptied_is_an_error_and_no_crash(tmp_path, monkeypatch):
    store(at_step(1), tmp_path / "x")
    interrupt(monkeypatch, {3}, lambda: os.truncate(tmp_path / "x", 0))
    with pytest.raises(compat.CheckpointError, match="is empty"):
        fetch(tmp_path / "x", at_step(0))


def test_a_file_that_never_stops_changing_is_an_error(tmp_path, monkeypatch):
    steps = iter(range(2, 99))
    WRITERS["file in place"](at_step(1), tmp_path / "x")
    interrupt(
        monkeypatch,
        range(99),
        lambda: WRITERS["file in place"](at_step(next(steps)), tmp_path / "x"),
    )
    with pytest.raises(compat.CheckpointError, match="changed during each of 5 attempts"):
        fetch(tmp_path / "x", at_step(0))


@pytest.mark.parametrize("form", ["pt", "safetensors"])
def test_ranks_that_open_different_saves_agree_on_the_newer(two_ranks, tmp_path, form):
    store({"w": torch.ones(4)}, tmp_path / "x", save_format=form)
    store({"w": torch.full((4,), 2.0)}, tmp_path / "new", save_format=form)

    def task(rank):
        from torchckpt_compat._api import load as module

        real, state = module.open_checkpoint, {"w": shard(torch.zeros(4))}

        def late_on_rank_1(*args, **kwargs):
            module.open_checkpoint = real
            checkpoint = None if rank else real(*args, **kwargs)
            torch.distributed.barrier()
            if rank:
                os.replace(tmp_path / "new", tmp_path / "x")
            return checkpoint or real(*args, **kwargs)

        module.open_checkpoint = late_on_rank_1
        return fetch(tmp_path / "x", state)["w"].to_local().tolist()

    assert two_ranks(task) == [[2, 2], [2, 2]]
