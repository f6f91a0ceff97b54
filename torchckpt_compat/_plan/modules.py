"""What is particular to a live module in a template: wrappers' names, and its own loading rules."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import torch

from .._errors import CheckpointError, UnreadTensorsWarning, warn
from .._formats.manifest import Manifest
from .._portable.keys import versions_of
from .._text import show
from .._torch.modules import has_own_loading_rules, has_torchs_load_method
from .._torch.tensors import is_dense, is_sharded, whole_shape
from .._tree.tree import Node, Tree, below
from . import explain
from .explain import without_wrappers
from .plan import LoadPlan, Mismatch
from .ties import saved_twins

_is_lazy = torch.nn.parameter.is_lazy


def live_modules(template: Tree) -> Iterator[Node]:
    nodes = template.root_and_containers()
    return (node for node in nodes if isinstance(node.owner, torch.nn.Module))


def refuse_meta(template: Tree) -> None:
    """Torch's `load_state_dict` copies into a meta tensor, which keeps nothing."""
    for node in template.metas:
        if any(has_torchs_load_method(above.owner) for above in node.above()):
            raise CheckpointError(
                f"{show(node.key)} is on the meta device, so it cannot take values. Call "
                "to_empty(device=...) on the module first, or pass its state_dict()."
            )


def wrapper_renames(template: Tree, manifest: Manifest) -> dict[str, str]:
    """Maps saved keys to a module's own, where they differ only by DDP's or compile's names."""
    renames: dict[str, str] = {}
    for module in live_modules(template):
        missing = [leaf.key for leaf in module.leaves() if leaf.key not in manifest.entries]
        if not missing:
            continue
        prefix = below(module.key, "")
        saved, live = (
            {key: prefix + without_wrappers(key[len(prefix) :]) for key in keys}
            for keys in (_unnamed_keys(module, template, manifest), missing)
        )
        saved_uses, live_uses = Counter(saved.values()), Counter(live.values())
        by_bare_name = {bare: key for key, bare in live.items() if live_uses[bare] == 1}
        if by_bare_name.keys().isdisjoint(saved_uses):
            continue
        if all(key == bare for key, bare in live.items()):  # Its hooks expect bare names too.
            by_bare_name |= {bare: bare for bare in saved_uses if bare not in manifest.entries}
        unique = ((key, bare) for key, bare in saved.items() if saved_uses[bare] == 1)
        renames |= {key: by_bare_name[bare] for key, bare in unique if bare in by_bare_name}
    return renames


def decides_for_itself(module: Node, template: Tree, manifest: Manifest, partial: bool) -> bool:
    """Whether the module gets its saved state as it is, to rename, resize or refuse.

    That is so if some keys do not fit, and loading rules of its own may explain them.
    """

    def may_be_explained(key: str) -> bool:
        return has_own_loading_rules(module.owner, key[len(below(module.key, "")) :])

    misfits = [leaf for leaf in module.leaves() if leaf.has_tensor and not _fits(leaf, manifest)]
    unsaved = [leaf.key for leaf in misfits if leaf.key not in manifest.entries]
    if any(is_sharded(leaf.value) for leaf in misfits):
        return False
    if saved_twins(template, unsaved, manifest.entries):
        return False
    keys = [leaf.key for leaf in misfits]
    if not has_torchs_load_method(module.owner):  # It may take no `strict`.
        return bool(keys) and not partial
    if keys:
        return (any if partial else all)(map(may_be_explained, keys))
    extras = _unnamed_keys(module, template, manifest)
    return any(map(may_be_explained, extras)) and not any(map(manifest.is_sharded, extras))


def tensors_for_own_rules(plan: LoadPlan) -> Iterator[Node]:
    """Those not to fill in place, because a module's rules may swap, change or ignore them."""
    for module in live_modules(plan.template):
        start = len(below(module.key, ""))
        for leaf in module.leaves():
            is_read = plan.manifest.is_tensor(leaf.key) and plan.reads.get(leaf.key) is leaf.value
            has_rules = is_read and has_own_loading_rules(module.owner, leaf.key[start:])
            if has_rules and leaf.has_tensor and is_dense(leaf.value):
                yield leaf


def hand_over(module: Node, plan: LoadPlan) -> None:
    """Gives a module its loaded state. One that decides for itself reports what did not fit."""
    _restore_versions(module, plan.manifest)
    if not (module.takes_anything and has_torchs_load_method(module.owner)):
        module.owner.load_state_dict(module.value)
        return
    if plan.rules.partial:
        _leave_out_other_shapes(module, plan)
    result = module.owner.load_state_dict(module.value, strict=False)
    missing, unread = ([below(module.key, name) for name in names] for names in result)
    plan.missing += missing
    if missing and not plan.rules.partial:
        raise explain.missing_keys_error(missing, plan.manifest, plan.template)
    if unread and not plan.rules.partial:
        warn(explain.unread_tensors_message(unread, []), UnreadTensorsWarning)


def _restore_versions(module: Node, manifest: Manifest) -> None:
    """A module's loading rules go by the versions that its layers had when it was saved."""
    saved = manifest.find(module.saved_path) if manifest.has_structure else None
    versions = versions_of(saved.container.example) if saved and saved.container else None
    live = versions_of(module.value)
    if not versions or live is None:
        return
    name_of = str if versions.keys() == live.keys() else without_wrappers
    by_layer = {name_of(layer): version for layer, version in versions.items()}
    live.update({layer: by_layer.get(name_of(layer), own) for layer, own in live.items()})


def _leave_out_other_shapes(module: Node, plan: LoadPlan) -> None:
    """Torch refuses them even with `strict=False`. Only a buffer is left to resize itself."""
    buffers = module.owner.named_buffers(remove_duplicate=False)
    fixed = [pair for pair in buffers if not has_own_loading_rules(module.owner, pair[0])]
    for name, live in (*module.owner.named_parameters(remove_duplicate=False), *fixed):
        saved = module.value.get(name)
        if isinstance(saved, torch.Tensor) and not _is_lazy(live) and saved.shape != live.shape:
            plan.mismatched.append(Mismatch(below(module.key, name), saved.shape, live.shape))
            module.value[name] = live.detach()


def _unnamed_keys(module: Node, template: Tree, manifest: Manifest) -> list[str]:
    """The keys that were saved under the module, and that it does not have."""
    prefix = below(module.key, "")
    saved = manifest.find(module.saved_path)
    keys = saved.keys() if saved else (key for key in manifest.entries if key.startswith(prefix))
    return [key for key in keys if key not in template.leaves]


def _fits(leaf: Node, manifest: Manifest) -> bool:
    entry = manifest.entries.get(leaf.key)
    if entry is None or _is_lazy(leaf.value):
        return False
    return entry.is_pickle or entry.shape == whole_shape(leaf.value)
