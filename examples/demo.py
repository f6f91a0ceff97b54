"""Resumes checkpoints that other torch releases wrote, with stock torch and with the patches."""

import logging
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

import torch

import torchckpt_compat as compat

from helpers import unpack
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


def main() -> int:
    logging.disable(logging.ERROR)  # Torch logs a traceback for each load that fails.
    print(f"Reading with torch {torch.__version__}")
    failures = 0
    with tempfile.TemporaryDirectory() as scratch:
        for writer, name, title in SHOWN:
            direction = "Rollback" if torch.__version__ < writer else "Upgrade"
            print(f"\n{direction} from torch {writer}: {title}")
            for label, block in [("stock", compat.unpatched()), ("patched", compat.patched())]:
                with block:
                    verdict, error = outcome(name, unpack(f"torch-{writer}", scratch) / name)
                print(f"  {label:<8} {VERDICTS[verdict]}{error and ': '}{error[:110]}")
            failures += verdict != "right"
    return failures


if __name__ == "__main__":
    sys.exit(main())
