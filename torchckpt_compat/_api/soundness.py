"""Whether a checkpoint is finished and sound. It may be a trainer's folder of several."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager

from .._errors import CheckpointError, DamagedCheckpointError
from .._formats import hugging_face, trainer_folder
from .._formats.checkpoint import Checkpoint, TrustLevel
from .._formats.detect import open_checkpoint, open_file
from .._formats.zip_archive import LOCAL
from .._storage import steps
from .._storage.base import METADATA, Damage, Storage, refuse
from .._storage.claims import SUFFIX, Claim
from .._storage.drafts import claims_on
from .._storage.paths import stays_inside, without_suffix
from .._text import show, show_path
from .._transfer.reading import Progress
from .whole import outline

# Takes a label and a number of bytes, and yields a function that is told of those that were read.
Meter = Callable[[str, int], AbstractContextManager[Progress]]

# Names that show a folder to be one step in several files, and not a series of checkpoints.
_PART_OF_A_STEP = re.compile(
    r"optim|rank_?\d|random_states_|rng_state|trainer_state\.json|adapter_model|^latest$"
)
_TRAINERS_STEP = re.compile(r"checkpoint[-_]\d+")
# The hidden names under which `torch.save` writes a file. The group is its name, or its stem.
_DRAFT = re.compile(rf"\.(?:[0-9a-f]{{16}}\\(.+)|(.+)\.\d+){re.escape(SUFFIX)}")
_DEEPEST = 3
_LONGEST_TAG = 255


class Examination:
    """Reads a checkpoint's every byte, or with `stops_early` up to the first problem."""

    def __init__(self, meter: Meter | None = None, stops_early: bool = False) -> None:
        self._meter: Meter = meter or (lambda label, size: contextlib.nullcontext(lambda n: None))
        self._stops_early = stops_early
        self.format, self.size = "trainer's folder", 0
        self.damage: list[Damage] = []
        self.unchecked = 0  # Records that have no checksum.
        self.others: list[str] = []  # The further checkpoints in its folder that were checked.
        self.remarks: list[str] = []
        self._stamped: set[str] = set()  # The paths of the files that a stamp covers.

    def run(self, storage: Storage, any_folder: bool = False) -> Examination:
        """With `any_folder`, all checkpoints in a folder count as one, whatever their names."""
        with self._collecting(storage):
            if storage.kind == "folder":
                self._folder(storage, "", any_folder)
            else:
                self._checkpoint(open_checkpoint(storage, TrustLevel.PLAIN), "")
        return self

    def _folder(self, folder: Storage, place: str, any_folder: bool) -> None:
        """`place` is its name inside the folder that was asked about, with a slash."""
        names = sorted(folder.names())
        refuse(_mixed_steps(folder, names))
        is_one = any(map(_is_own_format, names)) or hugging_face.has_weights(names)
        is_marked = trainer_folder.has_marks_or_stamp(names)
        is_step = is_marked or any(map(_PART_OF_A_STEP.search, names))
        if names and (is_step or is_one or any_folder):
            refuse(_unfinished(folder, names, is_one))
            self._stamp(folder)
        if is_one or not (is_step or any_folder):
            checkpoint = open_checkpoint(folder, TrustLevel.PLAIN)
            entries = self._checkpoint(checkpoint, place.rstrip("/"))
        else:
            entries = [folder / name for name in names]
        inner = _inner_folders(folder, names) if is_step or not is_one else []
        self._entries(entries, place, inner)
        if not (place or is_one or self.others or self.damage):
            raise CheckpointError(f"{show_path(folder.path)} holds no checkpoint.")

    def _entries(self, entries: list[Storage], place: str, folders: list[str]) -> None:
        """Examines the checkpoint files among the entries, and those named in `folders`."""
        for entry in entries:
            if self._stops_early and self.damage:
                return
            if entry.name.startswith("."):
                continue
            try:
                with self._collecting(entry):
                    if is_checkpoint_file(entry):
                        checkpoint = open_file(entry, TrustLevel.PLAIN, checked=True)
                        self._checkpoint(checkpoint, place + entry.name)
                    elif entry.name in folders and place.count("/") < _DEEPEST:
                        self._folder(entry, f"{place}{entry.name}/", any_folder=True)
            except CheckpointError as error:  # It is something else, such as a TorchScript program.
                self.remarks.append(f"not checked: {error}")

    def _checkpoint(self, checkpoint: Checkpoint, name: str) -> list[Storage]:
        """Returns the other entries of its folder. `name` is empty for the one asked about."""
        with checkpoint:
            with self._meter(f"verifying {show(name)}".strip(), checkpoint.size) as advance:
                found = self._add(checkpoint.damage(True, advance))
            if not (found or name):
                outline(checkpoint)  # Follows the pickle or the paths, as a load would.
            others = checkpoint.other_files()
        self.size += checkpoint.size
        if name:
            self.others.append(name)
        else:
            self.format = checkpoint.format
        is_stamped = checkpoint.path in self._stamped or any(
            path.startswith(f"{checkpoint.path}/") and path.endswith(".safetensors")
            for path in self._stamped
        )
        self.unchecked += 0 if is_stamped else checkpoint.unchecked
        self.remarks += [checkpoint.caveat] if checkpoint.caveat else []
        return others

    def _stamp(self, folder: Storage) -> None:
        if files := trainer_folder.stamped_files(folder):
            self._stamped.update((folder / name).path for name in files)
            with self._meter("verifying", sum(size for size, _ in files.values())) as advance:
                self._add(trainer_folder.damage(folder, advance))

    def _add(self, found: Iterable[Damage]) -> bool:
        """Returns whether there was any damage."""
        before = len(self.damage)
        if self._stops_early:
            refuse(found)
        self.damage += found
        return len(self.damage) > before

    @contextlib.contextmanager
    def _collecting(self, storage: Storage) -> Iterator[None]:
        """Turns an error about damage into a finding."""
        try:
            yield
        except DamagedCheckpointError as error:
            problem = str(error).replace(show_path(storage.path), "it", 1)
            self.damage.append(getattr(error, "damage", Damage(storage.path, None, problem)))


def is_checkpoint_file(file: Storage) -> bool:
    """By its name, because a damaged file may not look like one. Other programs use `.bin` too."""
    if without_suffix(file.path) == file.path or file.kind != "file":
        return False
    if not file.name.lower().endswith((".bin", ".pkl", ".ckpt", ".tar")):
        return True
    with contextlib.closing(file.open()) as opened:
        head = opened.read(0, len(LOCAL))
    return head == LOCAL or (LOCAL.startswith(head) and bool(_PART_OF_A_STEP.search(file.name)))


def _is_own_format(name: str) -> bool:
    """Whether a folder with this entry is, or was meant to be, a checkpoint of DCP's."""
    return name.endswith((METADATA, ".distcp")) or bool(hugging_face.SLICE.fullmatch(name))


def _inner_folders(folder: Storage, names: list[str]) -> list[str]:
    """The folders inside that belong to the same step. DeepSpeed's `latest` names just one."""
    latest = (folder / "latest").status() if "latest" in names else None
    if latest and latest.kind == "file" and latest.size <= _LONGEST_TAG:
        tag = (folder / "latest").read_all()[0].decode(errors="replace").strip()
        if not stays_inside(tag) or (folder / tag).kind is None:
            refuse([Damage(f"{folder.path}/latest", None, f"it names no folder: '{show(tag)}'")])
        if not trainer_folder.has_marks_or_stamp(names):
            names = [tag.partition("/")[0]]
    names = [name for name in names if not name.endswith(".distcp")]
    return [n for n in names if not _TRAINERS_STEP.fullmatch(n) and (folder / n).kind == "folder"]


def _unfinished(folder: Storage, names: list[str], is_one: bool) -> Iterator[Damage]:
    """By its marks, or where no trainer of ours has stamped it, by the files that are missing."""
    if problem := trainer_folder.why_unfinished(folder):
        yield Damage(folder.path, None, problem)
    if trainer_folder.has_marks_or_stamp(names):
        return
    missing = []
    if _TRAINERS_STEP.fullmatch(folder.name) and "training_args.bin" in names:
        missing += ["trainer_state.json"] * ("trainer_state.json" not in names)
    elif "optimizer.bin" in names and "training_args.bin" not in names:
        has_random_states = any(name.startswith("random_states_") for name in names)
        missing += ["random_states_0.pkl"] * (not has_random_states and is_one)
    present = {*names, *(name.rpartition(".")[0] for name in names)}
    drafted = (match[1] or match[2] for match in map(_DRAFT.fullmatch, names) if match)
    missing += [name for name in drafted if name not in present and name[0] != "."]
    for name in missing:
        yield Damage(folder.path, None, f"its save did not finish, and {show(name)} is missing")


def _mixed_steps(folder: Storage, names: list[str]) -> Iterator[Damage]:
    """The checkpoints in a folder that a dead save left one step behind another one there."""
    claims: dict[Storage, list[Claim]] = {}
    with contextlib.suppress(OSError, NotImplementedError):
        has_drafts = any(name.endswith(SUFFIX) for name in names)
        for name in names:
            entry = folder / name
            if name == METADATA:
                claims[entry] = Claim.among(folder, names)
            elif without_suffix(name) != name and entry.kind == "file":
                claims[entry] = claims_on(entry) if has_drafts else []
            elif not name.endswith(".distcp") and (entry / METADATA).kind == "file":
                claims[entry / METADATA] = Claim.among(entry, entry.names())
    for file, found in claims.items():
        if found and (old := steps.unfinished(file, found)):
            others = (other for other in claims if other != file)
            newest = max(others, key=lambda other: other.modified, default=file)
            if newest is not file and newest.modified >= old.next_step:
                yield Damage(file.path, None, old.problem(newest))
