"""The checksums that follow the pickle in `.metadata`. `docs/formats.md` specifies them.

Torch ignores bytes after the pickle. A tool that edits the metadata drops them, as it should.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Mapping

from .._storage.damage import Damage, DamageError
from .._transfer.checksum import crc32

Checksums = Mapping[str, Mapping[int, int]]  # By the shard's name and the item's offset.

_MAGIC = b"torchckpt_compat"
_FOOTER = struct.Struct(f"<QI{len(_MAGIC)}s")  # The length of the JSON, and the checksum of all.


def sealed(pickled: bytes, checksums: Checksums) -> bytes:
    items = {name: [list(own), list(own.values())] for name, own in checksums.items()}
    text = json.dumps({"items": items}, separators=(",", ":")).encode()
    return b"".join((pickled, text, _FOOTER.pack(len(text), crc32(text, crc32(pickled)), _MAGIC)))


def checksums_in(metadata: bytes, path: str) -> Checksums:
    """Checks `.metadata` itself, and returns its items' checksums. Empty if it has none."""
    if len(metadata) < _FOOTER.size or not metadata.endswith(_MAGIC):
        return {}
    end = len(metadata) - _FOOTER.size
    length, expected, _ = _FOOTER.unpack_from(metadata, end)
    try:
        if length > end or crc32(memoryview(metadata)[:end]) != expected:
            raise ValueError
        items = json.loads(metadata[end - length : end])["items"]
        return {name: dict(zip(*own)) for name, own in items.items()}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise DamageError(Damage(path, None, "it differs from its checksum")) from None
