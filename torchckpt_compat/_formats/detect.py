"""Tells a checkpoint's format from its content, and explains a path that holds none."""

from __future__ import annotations

import errno
import itertools
import os
import re

from .._errors import CheckpointError, DamagedCheckpointError, warn
from .._paths import METADATA, is_part_of_folder, local_path, without_suffix
from .._text import listing, show
from .base import Checkpoint
from .safetensors_file import MAX_HEADER, SafetensorsFile
from .shards import LFS_POINTER, is_lfs_pointer
from .torch_file import OLD_MAGIC, OldFile, ZipFile
from .window import Window, open_file

_LOOKED_AT = 1000  # Entries of a folder that are examined to explain it.
_OTHER_FILES = {
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"BZh": "compressed with bzip2. Unpack it first",
    b"\xfd7zXZ": "compressed with xz. Unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it first",
    b"\x93NUMPY": "a numpy array, which numpy.load reads",
    b"\x89HDF": "an HDF5 file",
    b"GGUF": "a GGUF file",
    b"<": "a web page or XML, probably from a failed download",
    b"{": "JSON text",
    b"\x80": "a plain pickle that torch.save did not write, or is cut short",
}


def open_checkpoint(path: object, trusted: bool) -> Checkpoint:
    """Unless `trusted`, a folder's `.metadata` is read through an allow-list."""
    path = _locate(local_path(path))
    if os.path.isdir(path):
        if not _is_dcp(path):
            raise _explain_folder(path)
        from .folder import Folder  # Importing DCP takes seconds.

        return Folder(path, trusted)
    if not os.path.isfile(path):
        raise CheckpointError(f"{show(path, 1000)} is a device or a pipe, not a file.")
    file = open_file(path)
    try:
        return _open_file(Window.whole(file), path)
    except BaseException:
        file.close()
        raise


def _is_dcp(folder: str) -> bool:
    return os.path.isfile(os.path.join(folder, METADATA))


def _locate(path: str) -> str:
    if not os.path.exists(path):
        if _is_dcp(without_suffix(path)):  # A sharded save dropped the suffix.
            return without_suffix(path)
        raise FileNotFoundError(errno.ENOENT, "No such checkpoint", path)
    folder = without_suffix(path)
    newer = folder != path and _is_dcp(folder)
    if newer and os.path.getmtime(os.path.join(folder, METADATA)) > os.path.getmtime(path):
        warn(
            f"Reading {show(path, 1000)}, but the folder {show(folder, 1000)} is newer. A sharded "
            "save to the same name goes there."
        )
    if os.path.isfile(path) and is_part_of_folder(path):
        return os.path.dirname(path) or os.curdir
    return path


def _open_file(window: Window, path: str) -> Checkpoint:
    head, where = window.part(0, 512).read(), show(path, 1000)
    if head[8:9] == b"{" and int.from_bytes(head[:8], "little") <= MAX_HEADER:
        return SafetensorsFile(window, path)
    if head.startswith(b"PK\x03\x04"):
        file = ZipFile(window, path)
        if "constants.pkl" in file.records:
            raise CheckpointError(f"{where} is a TorchScript program. Use torch.jit.load.")
        if "data.pkl" not in file.records and "version" not in file.records:
            raise CheckpointError(f"{where} is a zip archive that torch.save did not write.")
        return file
    if OLD_MAGIC.to_bytes(10, "little") in head[:32] or head.startswith(b"L%d" % OLD_MAGIC):
        return OldFile(window, path)
    if not head:
        raise DamagedCheckpointError(f"{where} is empty. The save or a copy was cut short.")
    if is_lfs_pointer(head):
        raise CheckpointError(f"{where}: {LFS_POINTER}.")
    if len(head) < 9 or not head.strip(b"\0"):
        raise DamagedCheckpointError(f"{where} is cut short, or was never written in full.")
    kind = next((text for magic, text in _OTHER_FILES.items() if head.startswith(magic)), None)
    kind = "a tar archive. Unpack it first" if head[257:262] == b"ustar" else kind
    kind = kind or "no torch file, DCP folder or safetensors file"
    raise CheckpointError(f"{where} is not a checkpoint: it is {kind}.")


def _explain_folder(path: str) -> CheckpointError:
    with os.scandir(path) as entries:
        names = sorted(entry.name for entry in itertools.islice(entries, _LOOKED_AT))
    opening = f"{show(path, 1000)} has no .metadata"
    if any(re.fullmatch(r"__\d+\.metadata", name) for name in names):
        return CheckpointError(
            f"{opening}, only one for each rank: it was saved with use_collectives=False. "
            "Load it with dcp.load, on the same ranks."
        )
    if any(name.endswith(".distcp") for name in names):
        return DamagedCheckpointError(
            f"{opening}, only shards. The save did not finish, or a copy left out the hidden file."
        )
    inside = [n for n in names if without_suffix(n) != n or _holds_dcp(os.path.join(path, n))]
    if inside:
        return CheckpointError(
            f"{opening}. It is a parent folder of checkpoints, so name one: {listing(inside)}."
        )
    return CheckpointError(f"{opening}, and {'holds no checkpoint' if names else 'is empty'}.")


def _holds_dcp(folder: str) -> bool:
    try:
        with os.scandir(folder) as entries:
            return _is_dcp(folder) or any(_is_dcp(e.path) for e in itertools.islice(entries, 50))
    except OSError:
        return False
