"""Turns what was typed into what the commands work with."""

from __future__ import annotations

import argparse
import json
import re
import unicodedata
from typing import Any

from .._storage.base import Storage
from .._storage.paths import locate

_DTYPES = ("bfloat16", "float16", "float32", "float64", "float8_e4m3fn", "float8_e5m2")
_DTYPE_NAMES = {"bf16": "bfloat16", "half": "float16", "float": "float32", "double": "float64"}
_DTYPE_NAMES |= {f"{f}{bits}": f"float{bits}" for f in ("f", "fp") for bits in (16, 32, 64)}


def storage_options(text: str) -> dict[str, Any]:
    """The text is not repeated in the error, because it may hold a secret."""
    try:
        options = json.loads(text)
    except (ValueError, RecursionError):
        options = None
    if not isinstance(options, dict):
        raise argparse.ArgumentTypeError("expected a JSON object, such as '{\"anon\": true}'")
    return options


def size(text: str) -> int:
    """Bytes. As at Hugging Face, 5GB is 5 * 1000**3 and 5GiB is 5 * 1024**3."""
    found = re.fullmatch(
        r"(\d{1,20}(?:\.\d{1,9})?) ?(?:([kmgt])(i?))?b?", _tidy(text).replace("_", "")
    )
    power = " kmgt".index(found[2] or " ") if found else 0
    number = int(float(found[1]) * (1024 if found[3] else 1000) ** power) if found else 0
    if number < 1:
        hint = " A comma could be a decimal point or a separator, so leave it out." * ("," in text)
        raise argparse.ArgumentTypeError(
            f"expected a size such as 5GB or 1.5GiB, got {text!r}.{hint}"
        )
    return number


def dtype_name(text: str) -> str:
    name = _tidy(text).removeprefix("torch.")
    name = _DTYPE_NAMES.get(name, name)
    if name not in _DTYPES:
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(_DTYPES)}, got {text!r}")
    return name


def rename_rule(text: str) -> tuple[str, str]:
    old, *new = (part.strip() for part in text.split("="))
    if len(new) != 1:
        raise argparse.ArgumentTypeError(f"expected OLD=NEW with one equals sign, got {text!r}")
    return old, new[0]


def _tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).lower().split())


def located(arguments: argparse.Namespace, path: str) -> Storage:
    return locate(path, arguments.storage_options)
