"""What is particular to the live modules and optimizers in the template of a one-call load.

A module may be wrapped, and may have loading rules of its own. An optimizer knows its parameters
by position, and a checkpoint rarely says which they were.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import torch
from torch.nn.parameter import is_lazy

from .._errors import CheckpointError, UnreadTensorsWarning, warn
from .._formats.manifest import Manifest
from .._plan import messages, moments, optimizers
from .._plan.messages import without_wrappers
from .._plan.optimizers import SHAPED_LIKE_THE_PARAMETER, Group, saved_state
from .._plan.plan import LoadPlan, Mismatch
from .._text import count, show
from .._torch.modules import (
    has_own_loading_rules,
    has_torchs_load_method,
    is_extra_state,
    is_torchs_optimizer,
    versions_of,
)
from .._torch.tensors import identity, is_dense, is_sharded, whole_shape
from .._tree.tree import Node, Tree, below


def modules_in(template: Tree) -> list[Node]:
    """The nodes that hold the state of a live module."""
    return [n for n in template.root_and_containers() if isinstance(n.owner, torch.nn.Module)]


def optimizers_in(template: Tree) -> list[Node]:
    """The nodes that hold the state of a live optimizer, in torch's own layout."""
    nodes = filter(optimizers.is_nested, template.root_and_containers())
    return [node for node in nodes if isinstance(node.owner, torch.optim.Optimizer)]


def refuse_meta(template: Tree) -> None:
    """Refuses a module on the meta device, where `load_state_dict` would keep nothing."""
    for node in template.metas:
        if any(has_torchs_load_method(above.owner) for above in node.above()):
            raise CheckpointError(
                f"{show(node.key)} is on the meta device, so it cannot take values. Call "
                "to_empty(device=...) on the module first, or pass its state_dict()."
            )


def wrapper_renames(template: Tree, manifest: Manifest) -> dict[str, str]:
    """Maps saved keys to a module's own, where they differ only by DDP's or compile's names."""
    renames: dict[str, str] = {}
    for module in modules_in(template):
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


def decides_for_itself(template: Tree, manifest: Manifest, partial: bool, module: Node) -> bool:
    """Whether the module gets its saved state as it is, to rename, resize or refuse.

    That is so if some keys do not fit, and loading rules of its own may explain them.
    """
    if not isinstance(module.owner, torch.nn.Module):
        return False

    def may_be_explained(key: str) -> bool:
        return has_own_loading_rules(module.owner, key[len(below(module.key, "")) :])

    tensors = (leaf for leaf in module.leaves() if leaf.has_tensor and not is_extra_state(leaf.key))
    misfits = [leaf for leaf in tensors if not _fits(leaf, manifest)]
    unsaved = [leaf.key for leaf in misfits if leaf.key not in manifest.entries]
    if any(is_sharded(leaf.value) for leaf in misfits):
        return False
    if template.saved_twins(unsaved, manifest.entries):
        return False
    keys = [leaf.key for leaf in misfits]
    if not has_torchs_load_method(module.owner):  # It may take no `strict`.
        return bool(keys) and not partial
    if keys:
        return (any if partial else all)(map(may_be_explained, keys))
    extras = _unnamed_keys(module, template, manifest)
    return any(map(may_be_explained, extras)) and not any(map(manifest.is_sharded, extras))


def set_aside_for_loading_rules(plan: LoadPlan) -> None:
    """Has those tensors read into new memory that a module's rules may swap, change or ignore."""
    for module in modules_in(plan.template):
        start = len(below(module.key, ""))
        for leaf in module.leaves():
            is_read = plan.manifest.is_tensor(leaf.key) and plan.reads.get(leaf.key) is leaf.value
            has_rules = is_read and has_own_loading_rules(module.owner, leaf.key[start:])
            if has_rules and leaf.has_tensor and is_dense(leaf.value):
                plan.reads[leaf.key] = torch.empty_like(leaf.value, device="cpu")
                plan.replaced[leaf] = leaf.key


def hand_over(node: Node, plan: LoadPlan) -> None:
    """Gives each object its loaded state, innermost first, since one's state may hold others."""
    for child in node.children.values():
        if child.children or child.owner is not None:
            hand_over(child, plan)
    if isinstance(node.owner, torch.nn.Module):
        _load_module(node, plan)
    elif node.owner is not None:
        node.owner.load_state_dict(node.value)


def _load_module(module: Node, plan: LoadPlan) -> None:
    """Gives a module its state. One that decides for itself reports what did not fit."""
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
        raise messages.missing_keys_error(missing, plan.manifest, plan.template)
    if unread and not plan.rules.partial:
        warn(messages.unread_tensors(unread, []), UnreadTensorsWarning)


def _restore_versions(module: Node, manifest: Manifest) -> None:
    """Gives the state the versions that its layers were saved with, which loading rules go by."""
    saved = manifest.find(module.saved_path) if manifest.has_structure else None
    versions = versions_of(saved.container.example) if saved and saved.container else None
    live = versions_of(module.value)
    if not versions or live is None:
        return
    name_of = str if versions.keys() == live.keys() else without_wrappers
    by_layer = {name_of(layer): version for layer, version in versions.items()}
    live.update({layer: by_layer.get(name_of(layer), now) for layer, now in live.items()})


def _leave_out_other_shapes(module: Node, plan: LoadPlan) -> None:
    """Keeps the live tensors of another shape, but for buffers that may resize themselves."""
    # Torch refuses another shape even with `strict=False`.
    buffers = module.owner.named_buffers(remove_duplicate=False)
    fixed = [pair for pair in buffers if not has_own_loading_rules(module.owner, pair[0])]
    for name, live in (*module.owner.named_parameters(remove_duplicate=False), *fixed):
        saved = module.value.get(name)
        if isinstance(saved, torch.Tensor) and not is_lazy(live) and saved.shape != live.shape:
            plan.mismatched.append(Mismatch(below(module.key, name), saved.shape, live.shape))
            module.value[name] = live.detach()


def _unnamed_keys(module: Node, template: Tree, manifest: Manifest) -> list[str]:
    """The keys that were saved under the module, and that it does not have."""
    prefix = below(module.key, "")
    saved = manifest.find(module.saved_path)
    keys = saved.keys() if saved else (key for key in manifest.entries if key.startswith(prefix))
    return [key for key in keys if key not in template.leaves]


def _fits(leaf: Node, manifest: Manifest) -> bool:
    """Whether a tensor was saved under its key, and with its shape."""
    entry = manifest.entries.get(leaf.key)
    if entry is None or is_lazy(leaf.value):
        return False
    return entry.is_pickle or entry.shape == whole_shape(leaf.value)


def why_not_its_state(
    node: Node, template: Tree, manifest: Manifest, read: optimizers.Read
) -> str | None:
    """Says why the saved state of a live optimizer could go to the wrong parameters, if so."""
    saved = optimizers.saved_groups(node, manifest, read)
    live = optimizers.contents_of(node.owner.param_groups)
    reasons = list(_groups_that_differ(below(node.key, optimizers.GROUPS), saved, live))
    names = [group.names for group in saved]
    if not (all(names) and names == [group.names for group in live]):
        reasons += moments.modules_that_moved(node, node.owner, template, manifest)
    return messages.other_parameters(node.key, reasons[0]) if reasons else None


def check_new_moments(plan: LoadPlan) -> None:
    """Compares the moments that a live optimizer has no tensors for yet with its parameters."""
    entries = plan.manifest.entries
    for node in optimizers_in(plan.template):
        for parameter, keys in saved_state(node, node.owner, plan.manifest):
            new = [key for key in keys if key in plan.fresh and entries[key].shape]
            if new and is_sharded(parameter):  # They would load, and fail at the next step.
                plan.refusal = messages.unsharded_moments(new)
            for key in new if is_torchs_optimizer(node.owner) and not is_lazy(parameter) else ():
                saved = entries[key].shape
                if key.endswith(SHAPED_LIKE_THE_PARAMETER) and saved != whole_shape(parameter):
                    plan.mismatched.append(Mismatch(key, saved, parameter.size()))


def state_of_kept_parameters(plan: LoadPlan, kept: set[str]) -> Iterator[str]:
    """The optimizer state to leave out, because the keys in `kept` keep their live values."""
    leaves = plan.template.leaves
    tensors = {identity(leaves[key].value) for key in kept if key in leaves}
    for node in optimizers_in(plan.template):
        for parameter, keys in saved_state(node, node.owner, plan.manifest):
            if identity(parameter) in tensors or not kept.isdisjoint(keys):
                yield from keys
    for node in filter(optimizers.is_nested, plan.template.root_and_containers()):
        for state in node.children[optimizers.STATE].children.values():
            keys = [leaf.key for leaf in state.leaves()]
            yield from () if kept.isdisjoint(keys) else keys


def _groups_that_differ(key: str, saved: list[Group], live: list[Group]) -> Iterator[str]:
    """A sentence for each way in which the saved parameter groups cannot be the live ones."""
    if len(saved) > len(live):
        yield f"{show(key)} was saved with {len(saved)} groups, and now has fewer"
    for number, (then, now) in enumerate(zip(saved, live)):
        where, size, new_size = show(f"{key}.{number}"), len(then.parameters), len(now.parameters)
        if size != new_size and len(saved) == len(live):
            yield f"{where} was saved with {count(size, 'parameter')}, and has {new_size}"
    if moments.places_by_name(saved, live) not in ([], moments.places(live)):
        yield f"The parameters of {show(key)} were saved in another order"
