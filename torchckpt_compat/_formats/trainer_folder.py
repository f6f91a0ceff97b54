"""The marks and the stamp that make a trainer's folder of files one checkpoint.

A rank holds a mark while it saves, so a mark that stays shows a dead save. One rank on each disk,
the writer, keeps its mark until the others have renamed theirs to say that they are done. It
removes those, and then stamps the files that have no checksums.
"""

from __future__ import annotations

import contextlib
import json
import re
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

from .._storage.base import Damage, DamageError, File, Storage
from .._storage.claims import SUFFIX, read_notes, write_notes
from .._storage.paths import stays_inside, without_suffix
from .._text import show_path
from .._transfer.checksum import crc32
from .zip_archive import LOCAL, ZipArchive

STAMP = ".torchckpt-stamp"
DEAD_AFTER = 10.0  # Seconds that the writer waits for a rank that may never come.
_PATIENCE_AT_WORK = 120.0  # And for one that holds a mark.
_MARK, _DONE = ".torchckpt-mark-", ".torchckpt-done-"  # Each is followed by a rank.
_SENTINEL = "checkpoint-is-incomplete.txt"  # transformers leaves it when a save on a signal dies.
_RANDOM_STATES = ("random_states_", "rng_state")  # A quick rank writes it before the writer begins.
_SMALL = 1 << 20  # A library may swallow the error from such a file, or never load it.
_PIECE = 4 << 20
_MOST_ENTRIES = 50_000  # A program may save into a folder that also holds its data.
_STARTED = time.monotonic()

Versions = dict[str, str]  # By a file's name in the folder.
_saved_here: set[str] = set()  # The folders that this process has saved to.
_took_part_last_time: dict[int, bool] = {}  # By rank, in the last save on this disk.
_stamped_here: set[str] = set()  # Those of `_saved_here` in which it was the writer.


class RankRole(NamedTuple):
    """What one rank does in a save to a trainer's folder."""

    folder: Storage
    rank: int
    ranks: int
    is_writer: bool  # Whether it writes the files that all ranks share.
    # Whether the library's own collectives keep the writer in its call while any rank writes.
    has_barrier: bool = False
    # Whether the program names the folder. It may keep logs there, and save on one rank only.
    is_named_by_user: bool = False


class FolderSave:
    """One rank's save to a folder, from `begin` to `finish` or `fail`."""

    def __init__(self, role: RankRole) -> None:
        self.role, self.folder = role, role.folder
        self._mark = self.folder / f"{_MARK}{role.rank}"
        self._holds_mark = self._is_new = False
        self._before: Versions = {}
        self._done: list[int] = []  # The other ranks that have taken part.
        self._started = 0.0  # When this process started, by the file system's clock.

    def begin(self) -> None:
        """Makes the mark. The writer's lists the files, as proof that they are still untouched."""
        _saved_here.add(self.folder.resolved())
        if self.role.has_barrier and not self.role.is_writer:
            return
        self._is_new, notes = self.folder.kind is None, {}
        self.folder.make_folder()
        if self.role.is_writer:
            self._before = _versions(self.folder)
            if not (why_unfinished(self.folder) or _by_rank(self.folder, _DONE)):
                notes["before"] = self._before
            self.folder.remove_all([file.name for file in _latecomers(self.folder).values()])
        write_notes(self._mark, notes)
        self._holds_mark = True
        self._started = self._mark.modified - (time.monotonic() - _STARTED)
        self.folder.sync()

    def finish(self) -> int | None:
        """Gives up the mark. The writer stamps the folder, and returns the new files' size."""
        if not self._holds_mark:
            return None
        self._holds_mark, rank = False, self.role.rank
        # Where each node has a writer and they share a disk, the lowest does the work.
        if not self.role.is_writer or min(_by_rank(self.folder, _MARK), default=rank) < rank:
            (self.folder / f"{_DONE}{rank}").replace_with(self._mark)
            return None
        try:
            new = self._new_files(self._wait_for_other_ranks())
            unchecked = [name for name in new if _needs_checksum(self.folder / name)]
            for name in unchecked:
                (self.folder / name).sync()
        finally:
            (self.folder / STAMP).remove()
            self._mark.remove()
        stamped = filter(stays_inside, unchecked)
        _stamp(self.folder, {n: _size_and_checksum(self.folder / n) for n in stamped}, self._done)
        return sum(status.size for name in new if (status := (self.folder / name).status()))

    def fail(self) -> None:
        """After an error the mark stays, unless the save has changed nothing."""
        if self._holds_mark and self.role.is_writer:
            is_empty = self.folder.names() == [self._mark.name]
            if is_empty or _is_untouched(self.folder, self._mark):
                self._mark.remove()
            if is_empty and self._is_new:
                self.folder.remove()

    def _wait_for_other_ranks(self) -> bool:
        """Returns whether they all ended. A rank that has not begun has left no trace yet."""
        role, folder = self.role, self.folder
        others = range(role.rank + 1, role.ranks)
        awaited = {r for r in others if _took_part_last_time.get(r, not role.is_named_by_user)}
        for rank, file in [*_by_rank(folder, _MARK).items(), *_by_rank(folder, _DONE).items()]:
            if rank >= role.ranks or (rank > role.rank and 0 < file.modified < self._started):
                file.remove()  # It is from an earlier job.

        def have_begun() -> bool:
            return awaited <= {*_by_rank(folder, _MARK), *_by_rank(folder, _DONE)}

        def have_ended() -> bool:
            return not any(rank in others for rank in _by_rank(folder, _MARK))

        _wait_until(lambda: role.has_barrier or have_begun(), DEAD_AFTER)
        if not _wait_until(have_ended, _PATIENCE_AT_WORK):
            return False
        done = _by_rank(folder, _DONE)
        self._done = sorted(done)
        if not role.has_barrier:
            _took_part_last_time.update({rank: rank in done for rank in others})
        folder.remove_all([file.name for file in done.values()])
        return True

    def _new_files(self, have_ranks_ended: bool) -> list[str]:
        """The files of this save that nothing will write to any more."""
        now = _versions(self.folder)
        if not have_ranks_ended:
            return list(filter(_only_writer_writes, now))
        # What the program adds after each save is older than this one, and about to be rewritten.
        new = [n for n in now if now[n] != self._before.get(n) or n.startswith(_RANDOM_STATES)]
        if not (self.role.is_named_by_user and self._before):
            return new
        known = read_notes(self.folder / STAMP).get("files")
        known = known if isinstance(known, dict) else {}
        return [name for name in new if name in known or without_suffix(name) != name]


@contextlib.contextmanager
def updating_stamp(folder: Storage) -> Iterator[None]:
    """Goes around a call that may rewrite files in a folder that this process has stamped.

    A file that changed at any other time still differs from the stamp afterwards.
    """
    before: Versions = {}
    with contextlib.suppress(OSError, DamageError):
        if folder.resolved() in _stamped_here:
            before = _versions_of(folder, stamped_files(folder))
    yield
    with contextlib.suppress(OSError, DamageError):
        changed = [
            name for name, now in _versions_of(folder, before).items() if now != before[name]
        ]
        if changed and not _by_rank(folder, _MARK):
            files = stamped_files(folder) | {n: _size_and_checksum(folder / n) for n in changed}
            _stamp(folder, files, read_notes(folder / STAMP).get("done", []))


def was_overwritten(folder: Storage) -> bool:
    """Whether an unfinished folder held a finished checkpoint before."""
    marks = _by_rank(folder, _MARK).values()
    return (folder / STAMP).kind is not None or any(read_notes(m).get("before") for m in marks)


def expect_ranks(ranks: Iterable[int]) -> None:
    """Notes ranks that took part in an earlier job's save, so that the next one waits for them."""
    _took_part_last_time.update(dict.fromkeys(ranks, True) | _took_part_last_time)


def was_saved_here(folder: Storage) -> bool:
    """Whether this process has taken part in a save to the folder."""
    return folder.resolved() in _saved_here


def has_marks_or_stamp(names: Collection[str]) -> bool:
    return any(name == STAMP or name.startswith((_MARK, _DONE)) for name in names)


def why_unfinished(folder: Storage) -> str | None:
    """None if the folder holds what a finished save left, or if nothing says otherwise."""
    names = folder.names()
    if not names:
        return "it is empty, so its save did not finish"
    if _SENTINEL in names:
        return f"its save did not finish, as {_SENTINEL} shows"
    marks = _by_rank(folder, _MARK)
    if marks and _is_untouched(folder, marks[min(marks)]):
        return None
    # Without a mark, a quick rank may still have been done before the writer began.
    if not marks and _by_rank(folder, _DONE).keys() <= _latecomers(folder).keys():
        return None
    return (
        f"a save to it did not finish on rank {min(marks, default=0)}, so files may be missing or "
        "hold another step. Resume from another checkpoint. To use it as it is, delete its hidden "
        "files .torchckpt-*"
    )


def why_not_resumable(folder: Storage) -> str | None:
    """As `why_unfinished`, but the other ranks of this job's own save get the time to end."""
    if was_saved_here(folder):
        _wait_until(lambda: not (_by_rank(folder, _MARK) or why_unfinished(folder)), DEAD_AFTER)
    return why_unfinished(folder)


def stamped_files(folder: Storage) -> dict[str, list[int]]:
    """The size and the checksum of each stamped file. Empty without a stamp."""
    stamp = folder / STAMP
    if stamp.kind != "file":
        return {}
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError, KeyError, RecursionError):
        content = json.loads(stamp.read_all()[0])
        files = dict(content["files"])
        if content.pop("crc32") == _digest(content) and all(map(stays_inside, files)):
            return files
    problem = "it differs from its checksum. To do without the checksums that it holds, delete it"
    raise DamageError(Damage(stamp.path, None, problem))


def damage(folder: Storage, progress: Callable[[int], None] = lambda n: None) -> Iterator[Damage]:
    """The files that differ from the stamp. One that was removed is no damage."""
    has_latecomer = bool(_latecomers(folder))
    for name, stored in stamped_files(folder).items():
        file = folder / name
        is_checked = (_only_writer_writes(name) or not has_latecomer) and file.kind == "file"
        if is_checked and _size_and_checksum(file, progress) != stored:
            problem = (
                "it differs from the checksum of its save. If it was changed on purpose, "
                f"delete {show_path((folder / STAMP).path)}"
            )
            yield Damage(file.path, None, problem)


def _latecomers(folder: Storage) -> dict[int, Storage]:
    """The `done` files of ranks that the writer did not wait for, which wrote after its stamp."""
    done = _by_rank(folder, _DONE)
    if not done or (folder / STAMP).kind is None:
        return {}
    in_time = read_notes(folder / STAMP).get("done")
    return {r: file for r, file in done.items() if isinstance(in_time, list) and r not in in_time}


def _only_writer_writes(name: str) -> bool:
    """Whether no other rank writes to this file."""
    return name.endswith(".safetensors")


def _by_rank(folder: Storage, prefix: str) -> dict[int, Storage]:
    """The files whose name is the prefix and a rank."""
    found = (re.fullmatch(rf"{re.escape(prefix)}(\d{{1,9}})", name) for name in folder.names())
    return {int(match[1]): folder / match[0] for match in found if match}


def _is_untouched(folder: Storage, mark: Storage) -> bool:
    """Whether the files are still those that were there when the mark's save began."""
    before = read_notes(mark).get("before")
    return bool(before) and before == _versions(folder)


def _versions(folder: Storage) -> Versions:
    """Of the files in a folder and below it, apart from other checkpoints and hidden files.

    A DCP folder takes part as its `.metadata`, which commits its shards.
    """
    versions, waiting = {}, deque(folder.names())
    for _ in range(_MOST_ENTRIES):
        if not waiting:
            break
        name = waiting.popleft()
        entry = folder / name
        if entry.name.endswith(".distcp") or (entry.name[0] == "." and entry.name != ".metadata"):
            continue
        with contextlib.suppress(OSError):
            status = entry.status()
            if status and status.kind == "file":
                versions[name] = str(status.version)
            elif status and status.kind == "folder":
                inside = entry.names()
                if not has_marks_or_stamp(inside):
                    waiting.extend(f"{name}/{child}" for child in inside)
    return versions


def _needs_checksum(storage: Storage) -> bool:
    """False for DCP's metadata, which tools may edit, and for a large torch file with its own."""
    if storage.name == ".metadata":
        return False
    with contextlib.closing(storage.open()) as file:
        return file.size <= _SMALL or not _has_checksums(file)


def _has_checksums(file: File) -> bool:
    with contextlib.suppress(DamageError):
        if file.read(0, len(LOCAL)) == LOCAL:
            return ZipArchive(file, 0, file.size).blob("data.pkl").crc is not None
    return False


def _stamp(folder: Storage, files: dict[str, list[int]], done: list[int]) -> None:
    facts = {"files": files, "done": done}
    content = json.dumps({**facts, "crc32": _digest(facts)}).encode()
    draft = folder / (STAMP + SUFFIX)
    try:
        (folder / STAMP).publish(content, draft.name, sync=True)
    finally:
        draft.remove()
    _stamped_here.add(folder.resolved())


def _versions_of(folder: Storage, names: Iterable[str]) -> Versions:
    return {name: str(status.version) for name in names if (status := (folder / name).status())}


def _digest(facts: dict[str, Any]) -> int:
    """The stamp's own checksum."""
    return crc32(json.dumps(facts).encode())


def _size_and_checksum(
    storage: Storage, progress: Callable[[int], None] = lambda n: None
) -> list[int]:
    with contextlib.closing(storage.open()) as file:
        checksum, buffer = 0, memoryview(bytearray(min(file.size, _PIECE)))
        for start in range(0, file.size, _PIECE):
            size = file.read_into(start, buffer)
            checksum = crc32(buffer[:size], checksum)
            progress(size)
        return [file.size, checksum]


def _wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    """Returns whether the condition came true in time."""
    start = time.monotonic()
    while not condition():
        waited = time.monotonic() - start
        if waited > seconds:
            return False
        time.sleep(0.002 + waited / 10)
    return True
