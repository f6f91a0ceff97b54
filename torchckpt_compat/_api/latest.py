"""Finds the newest checkpoint that a job can resume from."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .._engine import scopes
from .._engine.call import logger
from .._errors import CheckpointError
from .._formats import hugging_face
from .._storage.base import METADATA, Storage
from .._storage.paths import locate, without_suffix
from .._text import show_path
from .soundness import Examination, Meter

_NUMBER = re.compile(r"\d{1,3}(?:,\d{3})+|\d+(?:\.\d+(?:e-?\d+)?)?")
_EPOCH = re.compile(r"(?<![a-z])ep(?:och)?[-_= ]?(\d+\.\d+)", re.IGNORECASE)
_METRIC = re.compile(r"loss|acc|score|err|ppl|auc|val|best|metric", re.IGNORECASE)
_AFTER_SUFFIX = re.compile(r"[-_.]\d+$")  # As in `model.ckpt-200`.
_TIMED = 20  # Of a folder's files, this many are asked for their time.
_MEANS_NEWEST = re.compile(r"last|latest|final", re.IGNORECASE)
# Hidden and temporary names, and the parts of a checkpoint that the root itself holds.
_NO_CANDIDATE = re.compile(
    r"^(\.|tmp[-_]|training_args\.bin$)|[-_.](te?mp|part|partial|incomplete|distcp)$", re.IGNORECASE
)


def latest_checkpoint(
    root: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
) -> str | None:
    """The newest checkpoint directly under `root` that is finished and sound, or None.

    The number in the name decides, or else the time. It reads the checkpoint that it returns in
    full, and logs a warning for each newer one that it passes over. It makes no collective.
    `storage_options` are for the file system of a URL.
    """

    def report(path: str, why: str) -> None:
        logger.warning("Passing over %s: %s", show_path(path), why)

    with scopes.freeze_for_thread(safe_load=True, moved_modules=True):
        return find_latest(locate(root, storage_options), report)


def find_latest(
    root: Storage, report: Callable[[str, str], None], meter: Meter | None = None
) -> str | None:
    """`report` is called with the path of each checkpoint that is passed over, and the reason."""
    kind = root.kind
    if kind is None:
        return None
    if kind != "folder" or (root / METADATA).kind == "file":
        problem = "Expected the folder that holds the checkpoints, and not one of them"
        raise NotADirectoryError(errno.ENOTDIR, problem, root.path)
    for entry in _newest_first(root):
        # Any other error is raised: a store that does not answer is no reason to go back a step.
        try:
            damage = Examination(meter, stops_early=True).run(entry, any_folder=True).damage
        except (CheckpointError, FileNotFoundError) as error:
            if without_suffix(entry.name) != entry.name or _numbers(entry.name):
                report(entry.path, str(error))
            continue
        if not damage:
            return entry.path
        first = damage[0]
        report(entry.path, first.problem if first.file == entry.path else str(first))
    return None


def _newest_first(root: Storage) -> Iterator[Storage]:
    """Names that differ only in their numbers form a series. Between series, the time decides.

    A name without a number, such as `best.pt`, follows them all, unless it is like `last.pt`.
    """
    series: dict[str, list[Storage]] = defaultdict(list)
    others = []
    for entry in (root / name for name in sorted(root.names())):
        if not _is_candidate(entry):
            continue
        if _numbers(entry.name):
            series[_letters(entry.name)].append(entry)
        elif _MEANS_NEWEST.search(entry.name):
            series[f"/{entry.name}"].append(entry)
        else:
            others.append(entry)
    queues = [sorted(entries, key=lambda e: _numbers(e.name)) for entries in series.values()]
    time_order = functools.cache(_time_order)
    while queues := list(filter(None, queues)):
        newest = max(queues, key=lambda queue: time_order(queue[-1])) if queues[1:] else queues[0]
        yield newest.pop()
    yield from sorted(others, key=time_order, reverse=True)


def _is_candidate(entry: Storage) -> bool:
    """False for a file such as `train.log`. A checkpoint's file may have no suffix at all."""
    name = entry.name
    if _NO_CANDIDATE.search(name) or hugging_face.NUMBERED.fullmatch(name):
        return False
    stem = _AFTER_SUFFIX.sub("", name).replace(".tar", ".pt")  # Torch's tutorial suggests `.tar`.
    has_other_suffix = without_suffix(stem) == stem and re.search(r"\.[a-z]", name, re.IGNORECASE)
    is_marker = name.lower() == "latest"  # DeepSpeed's, which holds a name.
    return not (has_other_suffix or is_marker) or entry.kind == "folder"


def _numbers(name: str) -> list[float]:
    """A name's whole numbers and its epoch. Without those, any fraction that is no metric.

    >>> _numbers("loss=0.25-epoch=2-step=1,000.ckpt"), _numbers("ckpt-1.5"), _numbers("acc0.9")
    ([2, 1000], [1.5], [])
    """
    epochs = _EPOCH.findall(name)
    found = [text.replace(",", "") for text in _NUMBER.findall(without_suffix(name))]
    counted = [text for text in found if "." not in text or text in epochs]
    counted = counted or ([] if _METRIC.search(name) else found)
    return [float(text) if "." in text else int(text) for text in counted]


def _letters(name: str) -> str:
    return "".join(filter(str.isalpha, _NUMBER.sub("", without_suffix(name)))).lower()


def _time_order(entry: Storage) -> tuple[float, bool]:
    """On a tie, a link such as `last` yields to the numbered name that it leads to."""
    return _written(entry, depth=2), bool(_numbers(entry.name))


def _written(entry: Storage, depth: int) -> float:
    """A folder has the time of its newest file, because an object store keeps none for it."""
    status = entry.status()
    with contextlib.suppress(FileNotFoundError, PermissionError):
        if depth and status and status.kind == "folder" and (names := entry.names()):
            return max(_written(entry / name, depth - 1) for name in sorted(names)[:_TIMED])
    return status.modified if status else 0
