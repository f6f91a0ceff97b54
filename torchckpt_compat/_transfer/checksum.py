"""CRC-32, the checksum of zip files. The `fast` extra brings a quicker one."""

from __future__ import annotations

import functools

try:
    from isal.isal_zlib import crc32
except ImportError:
    from zlib import crc32  # type: ignore[assignment,unused-ignore]

__all__ = ["crc32", "joined"]

# A checksum is a polynomial over GF(2), with the coefficient of x^0 in its highest bit.
_ONE, _X_TO_THE_8, _MODULUS = 1 << 31, 1 << 23, 0xEDB88320


def joined(first: int, second: int, second_size: int) -> int:
    """The checksum of two runs of bytes end to end, so that threads can each check one run.

    >>> joined(crc32(b"check"), crc32(b"point"), 5) == crc32(b"checkpoint")
    True
    """
    return (_product(first, _shift(second_size)) if first else 0) ^ second


@functools.lru_cache(maxsize=1024)
def _shift(size: int) -> int:
    """What appending `size` bytes multiplies a checksum by: x to the power of 8 * size."""
    if size == 0:
        return _ONE
    half = _shift(size // 2)
    square = _product(half, half)
    return _product(square, _X_TO_THE_8) if size % 2 else square


def _product(a: int, b: int) -> int:
    result = 0
    for power in range(32):
        if a & (_ONE >> power):
            result ^= b
        b = (b >> 1) ^ (_MODULUS if b & 1 else 0)
    return result
