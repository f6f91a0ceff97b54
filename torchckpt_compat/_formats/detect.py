"""Tells a checkpoint's format from its content, and explains a path that holds none."""

from __future__ import annotations

import contextlib
import errno
import functools
import re

from .._errors import CheckpointError, DamagedCheckpointError, warn
from .._storage.base import File, Storage, refuse_empty_or_pointer
from .._storage.paths import METADATA, is_part_of_folder, without_suffix
from .._text import listing, show_path
from . import hugging_face
from .checkpoint import Checkpoint, SingleFile, TrustLevel
from .hugging_face import HuggingFaceFolder
from .safetensors_file import MAX_HEADER, SafetensorsFile
from .torch_file import OLD_MAGIC, OldFile, ZipFile
from .zip_archive import LOCAL, ZipArchive

_LOOKED_AT = 100  # Entries of a folder that are examined to explain it.
_OTHER_FILES = {  # The usual mix-ups, by their first bytes.
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"<": "a web page or XML, probably from a failed download",
    b"\x80": "a plain pickle that torch.save did not write, or is cut short",
}


def open_checkpoint(
    storage: Storage, trust: TrustLevel, checked: bool = True, *, is_resume: bool = False
) -> Checkpoint:
    """Opens a checkpoint in any format. Without `checked`, reads do not compare checksums.

    If the path also stands for a later save, that is an error with `is_resume`, else a warning.
    """
    # A web server has no folders. There, the URL of `.metadata` is the way to name one.
    means_folder = is_part_of_folder(storage.path)
    storage = _intended_path(storage, is_resume)
    kind = storage.kind
    if kind == "other":
        raise CheckpointError(f"{show_path(storage.path)} is a device or a pipe, not a file.")
    if (kind == "folder" or means_folder) and _is_dcp(storage):
        from .folder import Folder  # Importing DCP takes seconds.

        return Folder(storage, trust, checked)

    open_ = functools.partial(open_file, trust=trust, checked=checked)
    if kind == "folder":
        names = storage.names()
        entry = hugging_face.entry_point(names)
        slices = list(filter(hugging_face.SLICE.fullmatch, names))
        if entry is None and not slices:
            raise _explain_folder(storage, sorted(names))
        if entry and slices and (storage / slices[0]).modified > (storage / entry).modified:
            _report_older(storage / entry, storage / slices[0], is_resume)
        return HuggingFaceFolder(storage, entry, open_, trust, checked)
    if storage.name.endswith(hugging_face.INDEX_SUFFIX):
        return HuggingFaceFolder(storage.parent, storage.name, open_, trust, checked)
    if hugging_face.SLICE.fullmatch(storage.name):  # One rank's slices stand for their folder.
        return HuggingFaceFolder(storage.parent, None, open_, trust, checked)
    single = open_(storage)
    if isinstance(single, SafetensorsFile) and any(map(any, single.corners.values())):
        single.close()
        raise CheckpointError(
            f"{show_path(storage.path)} holds one rank's slices of its tensors. Put it beside the "
            "other ranks' files, under the name that torch gave it."
        )
    return single


def open_file(storage: Storage, trust: TrustLevel, checked: bool) -> SingleFile:
    """A torch or safetensors file by itself, whatever its name."""
    file = storage.open()
    try:
        return _open_file(file, storage, trust, checked)
    except BaseException:
        file.close()
        raise


def _is_dcp(folder: Storage) -> bool:
    return (folder / METADATA).kind == "file"


def _report_older(chosen: Storage, other: Storage, is_resume: bool) -> None:
    """Says that a name leads to one save and also stands for another, which may be the later."""
    older, newer = show_path(chosen.path), show_path(other.path)
    if not is_resume:
        return warn(f"Reading {older}, but {newer} is newer.")
    raise CheckpointError(
        f"That name stands for both {older} and {newer}, which is newer. Load the newer one by "
        "its own path. To load the older one, rename either, or touch it."
    )


def _intended_path(storage: Storage, is_resume: bool) -> Storage:
    """The folder that a sharded save to `x.pt` made, or that a shard is in. Else the path."""
    status, folder = storage.status(), storage.at(without_suffix(storage.path))
    beside = (folder / METADATA).status() if folder.path != storage.path else None
    if status is None:
        if beside is None:
            raise FileNotFoundError(errno.ENOENT, "No such checkpoint", storage.path)
        return folder
    named = (storage / METADATA).status() if beside and status.kind == "folder" else status
    # Some clocks tick only once a second, so an equal time does not rule out a later save.
    if beside and named and beside.modified and beside.modified >= named.modified:
        _report_older(storage, folder, is_resume)
    return storage.parent if status.kind == "file" and is_part_of_folder(storage.path) else storage


def _open_file(file: File, storage: Storage, trust: TrustLevel, checked: bool) -> SingleFile:
    """Chooses the format by the first bytes, or says what else the file is."""
    head, where = file.read(0, 512), show_path(file.path)
    if head[8:9] == b"{" and int.from_bytes(head[:8], "little") <= MAX_HEADER:
        return SafetensorsFile(file, storage, trust, checked)
    if head.startswith(LOCAL):
        archive = ZipArchive(file, 0, file.size)
        if "constants.pkl" in archive.members:
            raise CheckpointError(f"{where} is a TorchScript program. Use torch.jit.load.")
        if "data.pkl" not in archive.members and "version" not in archive.members:
            raise CheckpointError(f"{where} is a zip archive that torch.save did not write.")
        return ZipFile(archive, storage, trust, checked)
    if OLD_MAGIC.to_bytes(10, "little") in head[:32] or head.startswith(b"L%d" % OLD_MAGIC):
        return OldFile(file, storage, trust, checked)
    refuse_empty_or_pointer(head, file.path)
    if len(head) < 9 or not head.strip(b"\0"):
        raise DamagedCheckpointError(f"{where} is cut short, or was never written in full.")
    kinds = (text for magic, text in _OTHER_FILES.items() if head.startswith(magic))
    kind = next(kinds, "no torch file, DCP folder or safetensors file")
    raise CheckpointError(f"{where} is not a checkpoint: it is {kind}.")


def _explain_folder(folder: Storage, names: list[str]) -> CheckpointError:
    """Says why a folder with these entries is no checkpoint."""
    if numbered := sorted(filter(hugging_face.NUMBERED.fullmatch, names)):
        return DamagedCheckpointError(
            f"{show_path(folder.path)} has the shards {listing(numbered, 3)}, and no index that "
            "lists them. The save or a download did not finish."
        )
    opening = f"{show_path(folder.path)} has no .metadata"
    if any(re.fullmatch(r"__\d+\.metadata", name) for name in names):
        return CheckpointError(
            f"{opening}, only one for each rank: it was saved with use_collectives=False. "
            "Load it with dcp.load, on the same ranks."
        )
    if any(name.endswith(".distcp") for name in names):
        return DamagedCheckpointError(
            f"{opening}, only shards. The save did not finish, or a copy left out the hidden file."
        )
    inside = [n for n in names[:_LOOKED_AT] if without_suffix(n) != n or _holds_dcp(folder / n)]
    if inside:
        return CheckpointError(
            f"{opening}. It is a parent folder of checkpoints, so name one: {listing(inside)}."
        )
    return CheckpointError(f"{opening}, and {'holds no checkpoint' if names else 'is empty'}.")


def _holds_dcp(folder: Storage) -> bool:
    """Whether the folder, or one of the first folders in it, is a DCP checkpoint."""
    with contextlib.suppress(OSError):
        return _is_dcp(folder) or any(_is_dcp(folder / name) for name in folder.names()[:10])
    return False
