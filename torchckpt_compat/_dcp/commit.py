"""Replaces the checkpoint in a DCP folder in one step, and removes files only on evidence.

New shards carry a token that no other save uses, so the old checkpoint stays whole beside them.
Replacing `.metadata` is the commit. Saves may overlap, and the last commit wins.

A save holds a *claim* while it runs. Just before it publishes, it adds a *marker*, which outlives
the claim. A shard is removed for one of three reasons:

1. Its save has a claim and no marker, and is over. No commit can name it.
2. Its save was over before this one began to publish, and this one has committed.
3. The checkpoint that this save has just replaced named it, or another shard with its token.

What `.metadata` says on a later read can keep a shard, but never removes one: it may be stale.
"""

from __future__ import annotations

import contextlib
import pickletools
import re
import time
from collections.abc import Collection, Iterable

from .._errors import CheckpointError
from .._formats.metadata import MetadataReader
from .._formats.rank_values import other_ranks_items
from .._formats.record import checksums_in
from .._storage import steps
from .._storage.base import METADATA, Storage
from .._storage.claims import DEAD_AFTER, SUFFIX, Claim, read_notes, write_notes
from .._storage.drafts import already_exists, refuse_read_only
from .._storage.paths import stays_inside
from .._text import show_path

_SHARD = re.compile(r"__\d+_(?:([0-9a-f]{16})_)?\d+\.distcp")  # With any token.
_SHARD_OF_ANY_WRITER = re.compile(r"__\d+_[^/\\]*")  # A subclass may choose the rest of the name.
_RANK_METADATA = re.compile(r"__\d+\.metadata")  # From a save with `use_collectives=False`.
_MARKER = re.compile(rf"\.([0-9a-f]{{16}})\.publishing{re.escape(SUFFIX)}")

ShardTimes = dict[str, float]  # Each name, with a time by which its save had finished writing it.


class Commit:
    """One save's changes to one folder: `begin`, then `publish` and `finish`, or else `abandon`."""

    def __init__(self, folder: Storage, sync: bool = True, token: str = "") -> None:
        self.folder, self.claim, self._sync = folder, Claim.new(folder, token), sync
        self.token = self.claim.token  # Empty if the shards take torch's own names.
        self.replaced: ShardTimes = {}
        self.may_be_published = False
        self.new_names: set[str] = set()  # The shards that it is expected to create.
        self._metadata, self._marker = folder / METADATA, _marker_of(folder, self.claim.token)
        self._left_by_dead_saves: ShardTimes = {}
        self._superseded: set[str] = set()  # The tokens of the saves that this one supersedes.
        self._old_rank_metadata: list[str] = []
        self._parsed: dict[object, Collection[str]] = {}

    def begin(self, counts: dict[str, int], has_own_layout: bool) -> None:
        """On the coordinator. `counts` has the number of shards for each prefix, such as `__0_`.

        A writer with a layout of its own gets a token only to protect shards of torch's layout.
        """
        folder, before = self.folder, self.folder.visible_names()
        self.replaced = self._read_checkpoint(before)
        refuse_read_only(folder / name for name in self.replaced)
        claims = Claim.among(folder, before)
        earlier = steps.unfinished(self._metadata, claims) if claims else None
        notes = {"will_mark": True, "step_began": steps.begin_save(self._metadata, earlier)}
        self.claim.write(**notes)
        names = folder.visible_names()
        others = [c for c in Claim.among(folder, names) if c.token != self.claim.token]
        dead = [claim for claim in others if claim.is_dead(self.claim.written)]
        is_listed = folder.uploads_in_one_step and names  # Such a listing is never stale.
        is_taken = any(map(_shows_a_checkpoint, names)) or (not is_listed and self._metadata.kind)
        if (has_own_layout and not self.replaced) or not (is_taken or len(dead) < len(others)):
            self.token = ""
        part = self.token and f"{self.token}_"
        planned = {f"{p}{part}{n}.distcp" for p, count in counts.items() for n in range(count)}
        self.new_names = planned.difference(names)
        if self.token:
            dead = [claim for claim in dead if "shards" not in claim.notes]
        else:  # Shards without a token are listed in the claim, so a later save can remove them.
            self._left_by_dead_saves = self._listed_by(claim.notes for claim in dead)
            self.claim.write(**notes, shards=[*self.new_names, *self._left_by_dead_saves])
        with contextlib.suppress(OSError):
            self._remove_unpublished(dead)

    def begin_on_own_disk(self) -> None:
        """On a rank whose disk the coordinator cannot see. It learns of the commit afterwards."""
        self.claim.write()
        self._note_saves_that_are_over(self.folder.visible_names())
        self.may_be_published = True

    def publish(self, metadata: bytes) -> str | None:
        """Commits. Returns why that took more than one step, if it did."""
        draft_name = f"{METADATA}{self.claim.file.name}"
        before = None if self.folder.uploads_in_one_step else self._metadata.status()
        try:
            return self._metadata.publish(metadata, draft_name, self._sync, self._begin_publishing)
        except OSError:
            if self._metadata.status() == before and (self.folder / draft_name).kind:
                self.may_be_published = False  # The rename failed.
            raise

    def finish(self, shards: Collection[str]) -> None:
        """After the commit of a checkpoint with these shards, removes what it has superseded."""
        self.may_be_published = True
        steps.end_save(self._metadata)
        with contextlib.closing(self), contextlib.suppress(OSError):
            for name in self._old_rank_metadata:  # `dcp.load` could fall back on it.
                (self.folder / name).remove()
            names = self.folder.visible_names()
            over = [name for name in names if name.endswith(SUFFIX) and self._is_over(name)]
            if drafts := [name for name in over if name.startswith(METADATA)]:
                self.folder.remove_all(drafts)
            if self._superseded:  # One that was only presumed dead may have committed just now.
                shards = {*shards, *self.named_now()}
            old = {**self._left_by_dead_saves, **self.replaced}
            tokens = {*self._superseded, *map(_token_of, old)}
            tokens -= {"", self.token, *map(_token_of, shards)}
            old |= {name: 0 for name in names if _token_of(name) in tokens}
            old = {name: finished for name, finished in old.items() if name not in shards}
            left = self._being_rewritten(old)
            self.folder.remove_all(old.keys() - left.keys())
            markers = list(filter(_MARKER.fullmatch, over))
            self.folder.remove_all({*over} - {*drafts, *markers})
            self.folder.remove_all(markers)
            # A save that publishes at the same moment may not have seen this one's `.metadata`.
            is_overlapped = _marked(names) - self._superseded - {self.claim.token}
            if left:
                write_notes(self._marker, {"shards": left})
            self.claim.file.remove()
            if not (left or is_overlapped):
                self._marker.remove()

    def abandon(self, have_all_stopped: bool) -> None:
        """After a failure. Unless all ranks have stopped writing, the claim stays as evidence."""
        with contextlib.closing(self), contextlib.suppress(OSError):
            if self.may_be_published or self._is_named(self.token):
                return
            names = self.folder.visible_names()
            self.folder.remove_all([self._marker.name, f"{METADATA}{self.claim.file.name}"])
            if self.token:
                self.folder.remove_all({*self.new_names, *_with_token(names, self.token)})
            elif not any(map(_shows_a_checkpoint, self.folder.visible_names())):
                self.folder.remove_all(self.new_names)
            shows_a_mixed_step = self.claim.notes.get("step_began") and self.replaced
            if have_all_stopped and not (self._left_by_dead_saves or shows_a_mixed_step):
                self.claim.file.remove()

    def named_now(self) -> list[str]:
        """The shards that the folder's `.metadata` names at this moment."""
        return list(self._read_checkpoint([]))

    def close(self) -> None:
        self.claim.release()

    def _begin_publishing(self) -> None:
        """Leaves the marker, and only then looks at what the commit is about to replace."""
        self.may_be_published = True
        write_notes(self._marker, {"shards": self.replaced})
        if (status := self.claim.file.status()) is None:
            self.may_be_published = False
            raise CheckpointError(
                f"The save to {show_path(self.folder.path)} was not committed, because its files "
                f"are gone. A second save from another host removes them after {DEAD_AFTER // 60} "
                "minutes."
            )
        self.claim.written = status.modified  # That spares a request.
        names = self.folder.visible_names()
        self._note_saves_that_are_over(names)
        self._old_rank_metadata = [
            name for name in filter(_RANK_METADATA.fullmatch, names) if self._shards_in(name)
        ]
        if (replaced := self.replaced | self._read_checkpoint(names)) != self.replaced:
            self.replaced = replaced  # Another save has committed since this one began.
            write_notes(self._marker, {"shards": replaced})

    def _note_saves_that_are_over(self, names: list[str]) -> None:
        """Finds in a listing the saves that this one supersedes, and the shards that they list."""
        now, marked = self.claim.written, _marked(names)
        claims, running = Claim.among(self.folder, names), {self.claim.token}
        for claim in (claim for claim in claims if claim.token != self.claim.token):
            # However old its claim, a save that has just left its marker may be about to commit.
            marker = _marker_of(self.folder, claim.token)
            mark_time = marker.modified if claim.token in marked else 0
            if not (claim.is_known_dead() or (claim.is_dead(now) and mark_time < now - DEAD_AFTER)):
                running.add(claim.token)
        self._superseded = {*marked, *(claim.token for claim in claims)} - running
        notes = [read_notes(_marker_of(self.folder, token)) for token in self._superseded & marked]
        notes += [claim.notes for claim in claims if claim.token in self._superseded]
        self._left_by_dead_saves |= self._listed_by(notes)

    def _listed_by(self, all_notes: Iterable[dict[str, object]]) -> ShardTimes:
        """The shards that claims list by name, or markers with their times."""
        shards: ShardTimes = {}
        for notes in all_notes:
            listed = notes.get("shards")
            if isinstance(listed, list):
                listed = dict.fromkeys(map(str, listed), self.claim.written)
            for name, finished in listed.items() if isinstance(listed, dict) else ():
                if _is_removable(name) and isinstance(finished, (int, float)):
                    shards[name] = finished
        return shards

    def _remove_unpublished(self, dead: list[Claim]) -> None:
        """Makes room, by removing what dead saves wrote if they never began to publish."""
        for claim in (claim for claim in dead if claim.notes.get("will_mark")):
            # It is looked at again, because it may have committed and ended since the listing.
            marker = _marker_of(self.folder, claim.token)
            if marker.kind is not None or claim.file.kind is None:
                continue
            if not claim.is_known_dead():
                claim.file.remove()  # If it lives after all, it notices this and does not commit.
            if marker.kind is None and not self._is_named(claim.token):
                self.folder.remove_all(_with_token(self.folder.visible_names(), claim.token))
                (self.folder / f"{METADATA}{claim.file.name}").remove()
                claim.file.remove()

    def _read_checkpoint(self, names: list[str]) -> ShardTimes:
        """The shards of the checkpoint that is in the folder now."""
        shards: ShardTimes = {}
        # An object store's listing is never stale, so it can spare a request.
        is_absent = self.folder.uploads_in_one_step and names and METADATA not in names
        files = [] if is_absent else [METADATA]
        for name in files + list(filter(_RANK_METADATA.fullmatch, names)):
            shards |= self._shards_in(name)
        return shards

    def _shards_in(self, name: str) -> ShardTimes:
        with contextlib.suppress(OSError), contextlib.closing((self.folder / name).open()) as file:
            key = name, file.version, file.modified
            if key not in self._parsed or not file.modified:
                self._parsed[key] = shards_named_in(file.read(0, file.size))
            return dict.fromkeys(self._parsed[key], file.modified)
        return {}

    def _is_named(self, token: str) -> bool:
        """Whether `.metadata` has the token, as after a subclass's own way to commit."""
        with contextlib.suppress(FileNotFoundError):
            return bool(token) and token.encode() in self._metadata.read_all()[0]
        return False

    def _is_over(self, temporary_name: str) -> bool:
        return temporary_name.removeprefix(METADATA).split(".")[1] in self._superseded

    def _being_rewritten(self, old: ShardTimes) -> ShardTimes:
        """The old shards that a job without this package may be writing again, by their times."""
        times = self.folder.times_of([name for name in old if not _token_of(name)])
        recently = self.claim.written - DEAD_AFTER
        return {name: old[name] for name, at in times.items() if at > max(old[name], recently)}


class OldMetadataRemover:
    """For a save without collectives, whose own metadata an older `.metadata` would hide."""

    def __init__(self, folder: Storage) -> None:
        """It is made before the save, so that it cannot take a later commit for the older one."""
        self._file, self._version, self._shards = folder / METADATA, None, []
        with contextlib.suppress(OSError):
            data, self._version = self._file.read_all()
            self._shards = list(filter(_token_of, shards_named_in(data)))

    def finish(self) -> None:
        """Every rank has written its shards and its metadata."""
        status = self._file.status()
        if status is not None and status.version == self._version:
            self._file.remove()
            self._file.parent.remove_all(self._shards)


def require_vacant(folder: Storage) -> None:
    """For `overwrite=False`. What a dead save left does not count."""
    names = folder.visible_names()
    claims, now = Claim.among(folder, names), time.time()
    listed = [claim.notes.get("shards") for claim in claims]
    left = {name for shards in listed if isinstance(shards, list) for name in map(str, shards)}
    is_left = (name.endswith(SUFFIX) or name in left or _token_of(name) for name in names)
    if not (all(is_left) and all(claim.is_dead(now) for claim in claims)):
        raise already_exists(folder.path)


def shards_named_in(metadata: bytes) -> list[str]:
    """It runs no code. Where the metadata needs code, only its names with a token count."""
    try:
        names = list(checksums_in(metadata, METADATA))
        if not names:
            read = MetadataReader(metadata, METADATA, trusted=False).read()
            places = [*read.storage_data.values(), *(place for _, place in other_ranks_items(read))]
            names = list({place.relative_path for place in places})
    except (CheckpointError, AttributeError, TypeError, ValueError, LookupError):
        names = []
        with contextlib.suppress(ValueError):
            texts = {text for _, text, _ in pickletools.genops(metadata) if isinstance(text, str)}
            names = list(filter(_token_of, texts))
    return list(filter(_is_removable, names))


def _is_removable(name: str) -> bool:
    """Metadata can also point to other checkpoints' files, or to the user's."""
    return stays_inside(name) and bool(_SHARD_OF_ANY_WRITER.fullmatch(name))


def _token_of(shard: str) -> str:
    found = _SHARD.fullmatch(shard)
    return (found and found[1]) or ""


def _with_token(names: Iterable[str], token: str) -> list[str]:
    return [name for name in names if _token_of(name) == token]


def _marker_of(folder: Storage, token: str) -> Storage:
    return folder / f".{token}.publishing{SUFFIX}"


def _marked(names: Iterable[str]) -> set[str]:
    """The tokens of the saves that began to publish."""
    return {found[1] for found in map(_MARKER.fullmatch, names) if found}


def _shows_a_checkpoint(name: str) -> bool:
    """A marker or torch's draft counts: a save that died at its rename can be completed by hand."""
    is_metadata = name in (METADATA, f"{METADATA}.tmp") or _RANK_METADATA.fullmatch(name)
    return bool(is_metadata or _MARKER.fullmatch(name))
