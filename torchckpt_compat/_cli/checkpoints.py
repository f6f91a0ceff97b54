"""Opens the checkpoints that a command names, and walks their outlines."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import Any

from .._formats.checkpoint import Checkpoint, TrustLevel
from .._formats.detect import open_checkpoint
from .._formats.manifest import Entry
from .._storage.base import Storage
from .._storage.paths import locate
from .._tree.tree import Kind, Node, Tree


def located(arguments: argparse.Namespace, path: str) -> Storage:
    """A path or a URL that was typed, with the `--storage-options`."""
    return locate(path, arguments.storage_options)


def opened(arguments: argparse.Namespace, path: str, checked: bool = True) -> Checkpoint:
    """The checkpoint at a path. It builds objects only if the command was given `--trust`."""
    trust = TrustLevel.ANY if getattr(arguments, "trust", False) else TrustLevel.PLAIN
    return open_checkpoint(located(arguments, path), trust, checked=checked)


def is_pickled(value: Any) -> bool:
    """Whether it is an unread DCP item that holds something other than a tensor."""
    return type(value) is Entry and value.shape is None


def tree_of(value: Any) -> Node:
    return Tree.with_every_key(value).root


def ends(top: Node) -> Iterator[Node]:
    """The leaves, and the empty dicts below the top."""
    is_empty_top = top.kind is Kind.DICT and not top.children
    return (node for node in top.walk() if not node.children and not is_empty_top)
