"""Writes `tests/fixtures/format-N.zip`, a sharded save in the package's current format.

Run it once for each new format version. An existing fixture is never replaced: it stands for
what users have stored.
"""

import os
import sys
import tempfile
from pathlib import Path

sys.path[:0] = [str(Path(__file__).resolve().parent.parent / name) for name in ("", "tests")]

import torch
from torchckpt_compat._planning.layout import FORMAT
from write_fixtures import pack

import torchckpt_compat as compat

from helpers import FIXTURES, torchrun
from ranks import shard


def save() -> None:
    torch.distributed.init_process_group("gloo")
    weight = shard(torch.arange(8.0).reshape(4, 2))
    plain = {"empty": {}, "ids": {1: "a"}, "rows": [{}, {"k": 1}, {}]}
    compat.save_state_dict_to_disk({"w": weight, "pair": (weight, 1), **plain}, "sharded")
    torch.distributed.destroy_process_group()


def main() -> None:
    if (FIXTURES / f"format-{FORMAT}.zip").exists():
        sys.exit(f"Format {FORMAT} already has its fixture.")
    script = Path(__file__).resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        torchrun(2, script)
        pack(f"format-{FORMAT}")


if __name__ == "__main__":
    save() if "RANK" in os.environ else main()
