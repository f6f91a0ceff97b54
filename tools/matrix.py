"""Prints the writer-by-reader table: `matrix.py PYTHON...`, one interpreter for each reader.

The writers are the committed fixtures. It exits with 1 unless every patched load is right.
"""

import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path[:0] = [str(Path(__file__).resolve().parent.parent / name) for name in ("", "tests")]

import torch

import torchckpt_compat as compat

from helpers import WRITERS, release, unpack
from scenarios import SCENARIOS, outcome

Row = dict[str, dict[str, Counter[str]]]


def read_everything() -> tuple[str, Row]:
    row: Row = {writer: {} for writer in WRITERS}
    with tempfile.TemporaryDirectory() as scratch:
        for writer in WRITERS:
            folder = unpack(f"torch-{writer}", scratch)
            for side, block in [("stock", compat.unpatched()), ("patched", compat.patched())]:
                with block:
                    row[writer][side] = Counter(outcome(n, folder / n)[0] for n in SCENARIOS)
    return torch.__version__.split("+")[0].split(".post")[0], row


def main(interpreters: list[str]) -> int:
    commands = ([python, __file__, "--read"] for python in interpreters)
    outputs = (subprocess.run(c, capture_output=True, check=True).stdout for c in commands)
    rows = dict(json.loads(output.splitlines()[-1]) for output in outputs)
    totals = {"stock": Counter(), "patched": Counter()}
    print(f"| Reader \\ writer | {' | '.join(WRITERS)} |\n|{'---|' * (len(WRITERS) + 1)}")
    for reader in sorted(rows, key=lambda version: (release(version), version)):
        cells = []
        for counts in rows[reader].values():
            cells.append(" → ".join(str(counts[side].get("right", 0)) for side in totals))
            for side, total in totals.items():
                total.update(counts[side])
        print(f"| **{reader}** | {' | '.join(cells)} |")
    print()
    for side, total in totals.items():
        print(
            f"- {side.capitalize()}: {total['right']:,} of {sum(total.values()):,} right, "
            f"{total['error']:,} errors, {total['wrong']:,} silently wrong."
        )
    return int(set(totals["patched"]) != {"right"})


if __name__ == "__main__":
    if sys.argv[1:] == ["--read"]:
        print(json.dumps(read_everything()))
    else:
        sys.exit(main(sys.argv[1:]))
