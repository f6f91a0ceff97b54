"""Turns what was typed into what the commands work with."""

from __future__ import annotations

import argparse
import json
from typing import Any

from .._storage.base import Storage
from .._storage.paths import locate


def storage_options(text: str) -> dict[str, Any]:
    """The text is not repeated in the error, because it may hold a secret."""
    try:
        options = json.loads(text)
    except (ValueError, RecursionError):
        options = None
    if not isinstance(options, dict):
        raise argparse.ArgumentTypeError("expected a JSON object, such as '{\"anon\": true}'")
    return options


def located(arguments: argparse.Namespace, path: str) -> Storage:
    return locate(path, arguments.storage_options)
