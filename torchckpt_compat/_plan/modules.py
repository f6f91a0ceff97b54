"""What is particular to a live module in a template: wrappers' names, and its own loading rules."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import torch

from .._formats.manifest import Manifest
from .._torch.modules import has_own_loading_rules
from .._torch.tensors import is_sharded, whole_shape
from .._tree.tree import Node, Tree, below
from .explain import without_wrappers
from .ties import saved_twins


def live_modules(template: Tree) -> Iterator[Node]:
    nodes = (template.root, *template.containers.values())
    return (node for node in nodes if isinstance(node.owner, torch.nn.Module))


def wrapper_renames(template: Tree, manifest: Manifest) -> dict[str, str]:
    """Maps saved keys to a module's own, where they differ only by DDP's or compile's names."""
    renames: dict[str, str] = {}
    for module in live_modules(template):
        prefix = below(module.key, "")
        missing = [leaf.key for leaf in module.leaves() if leaf.key not in manifest.entries]
        saved = [k for k in manifest.entries if k.startswith(prefix)] if missing else []
        saved = [key for key in saved if key not in template.leaves]
        sides = [
            [(without_wrappers(key[len(prefix) :]), key) for key in keys]
            for keys in (saved, missing)
        ]
        counts = [Counter(bare for bare, _ in side) for side in sides]
        live = dict(sides[1])
        renames |= {
            key: live[bare] for bare, key in sides[0] if counts[0][bare] == counts[1][bare] == 1
        }
    return renames


def decides_for_itself(module: Node, template: Tree, manifest: Manifest) -> bool:
    """Whether the module gets its saved state as it is, to rename, resize or refuse.

    That is so if some of its keys do not fit, and a rule of its own may explain each of them.
    """
    misfits = [leaf for leaf in module.leaves() if leaf.has_tensor and not _fits(leaf, manifest)]
    unsaved = [leaf.key for leaf in misfits if leaf.key not in manifest.entries]
    tied = saved_twins(template, unsaved, manifest.entries)
    start = len(below(module.key, ""))
    explained = [
        not is_sharded(leaf.value) and has_own_loading_rules(module.owner, leaf.key[start:])
        for leaf in misfits
        if leaf.key not in tied
    ]
    return bool(explained) and all(explained) and not tied


def _fits(leaf: Node, manifest: Manifest) -> bool:
    entry = manifest.entries.get(leaf.key)
    if entry is None or torch.nn.parameter.is_lazy(leaf.value):
        return False
    return entry.is_pickle or entry.shape == whole_shape(leaf.value)
