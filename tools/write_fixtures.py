"""Writes `tests/fixtures/torch-VERSION.zip` with this interpreter's stock torch.

`make fixtures` runs it on every release. Paths are relative, because `.metadata` records them.
"""

import json
import os
import sys
import tempfile
import zipfile
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from helpers import FIXTURES, ROOT, torchrun
from scenarios import SCENARIOS, Run, save
from torch_keys import keys_of_this_torch

JOB_WRITERS = ("2.3.1", "2.6.0", "2.13.0", "2.16.0")


def pack(name: str) -> None:
    """Archives the working directory."""
    with zipfile.ZipFile(FIXTURES / f"{name}.zip", "w") as archive:
        for path in sorted(filter(Path.is_file, Path().rglob("*"))):
            archive.writestr(zipfile.ZipInfo(str(path)), path.read_bytes(), zipfile.ZIP_DEFLATED, 9)


def main() -> None:
    version = torch.__version__.split("+")[0].split(".post")[0]
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name, build in SCENARIOS.items():
            save(build(True), name)
        state = Run(3, "Adam").state_dict()
        torch.save(state, "adam.pt")
        torch.save(state, "adam-protocol-5.pt", pickle_protocol=5)
        torch.save(state, "adam-old-format.pt", _use_new_zipfile_serialization=False)
        Path("keys.json").write_text(json.dumps(keys_of_this_torch()))
        if version in JOB_WRITERS:
            torchrun(2, ROOT / "tests" / "job.py", "save", "job")
        pack(f"torch-{version}")


if __name__ == "__main__":
    main()
