"""An upgrade, a rollback, a killed overwrite and a flipped bit: stock torch beside the import."""

import logging
import os
import signal
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

import torch
import torch.distributed.checkpoint as dcp

import torchckpt_compat as compat

from helpers import flip, unpack
from scenarios import outcome

SHOWN = [
    ("2.3.1", "adamw_step_lr", "AdamW and StepLR, in the layout before 2.4"),
    ("2.3.1", "fresh_adam", "Adam, into an optimizer that has not stepped yet"),
    ("2.6.0", "adamw_step_lr", "AdamW and StepLR"),
    ("2.6.0", "filled_containers", "A history and a dict that filled up during the run"),
    ("2.6.0", "integer_keys", "A dict with integer keys"),
    ("2.16.0", "adamw_step_lr", "AdamW and StepLR"),
]
VERDICTS = {"right": "resumes exactly", "wrong": "loads a WRONG state, silently", "error": "FAILS"}

WEIGHTS = torch.arange(1000.0)


class Fatal:
    """Kills the process at the moment when a save reaches it."""

    def __reduce__(self) -> str:
        os.kill(os.getpid(), signal.SIGKILL)
        return "unreachable"


def resumed(writer: str, name: str, folder: Path) -> str:
    verdict, error = outcome(name, unpack(f"torch-{writer}", folder) / name)
    return f"{VERDICTS[verdict]}{error and ': '}{error[:110]}"


def killed_overwrite(folder: Path) -> str:
    dcp.save({"weights": WEIGHTS, "step": 1}, checkpoint_id=folder)
    if (child := os.fork()) == 0:
        try:
            dcp.save({"weights": WEIGHTS + 1, "step": Fatal()}, checkpoint_id=folder)
        finally:
            os._exit(1)
    os.waitpid(child, 0)
    return loaded(folder)


def flipped_bit(folder: Path) -> str:
    dcp.save({"weights": WEIGHTS, "step": 1}, checkpoint_id=folder)
    flip(folder / "__0_0.distcp", WEIGHTS[500:504].numpy().tobytes())
    return loaded(folder)


def loaded(folder: Path) -> str:
    state = {"weights": torch.zeros(1000), "step": 0}
    try:
        dcp.load(state, checkpoint_id=folder)
    except dcp.CheckpointException as failure:
        error = failure.failures[0][0]
        if isinstance(error, compat.DamagedCheckpointError):
            return f"names the damage: {str(error).partition(f'{folder}/')[2]}"
        return f"FAILS, the checkpoint is lost: {type(error).__name__}"
    return VERDICTS["right" if torch.equal(state["weights"], WEIGHTS) else "wrong"]


def compare(title: str, attempt: Callable[[Path], str], wanted: str = VERDICTS["right"]) -> bool:
    """Returns whether the patched attempt ended as wanted."""
    print(f"\n{title}")
    for label, block in [("stock", compat.unpatched()), ("patched", compat.patched())]:
        with block, tempfile.TemporaryDirectory() as scratch:
            result = attempt(Path(scratch))
        print(f"  {label:<8} {result}", flush=True)
    return result.startswith(wanted)


def main() -> int:
    logging.disable(logging.ERROR)  # Torch logs a traceback for each load that fails.
    warnings.simplefilter("ignore")
    print(f"Reading with torch {torch.__version__}")
    passed = []
    for writer, name, title in SHOWN:
        direction = "Rollback" if torch.__version__ < writer else "Upgrade"
        attempt = partial(resumed, writer, name)
        passed.append(compare(f"{direction} from torch {writer}: {title}", attempt))
    passed.append(compare("kill -9 while dcp.save writes over a checkpoint", killed_overwrite))
    passed.append(compare("One flipped bit in a shard", flipped_bit, "names the damage"))
    return passed.count(False)


if __name__ == "__main__":
    sys.exit(main())
