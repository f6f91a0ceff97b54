"""Words the errors of a refused plan. They open as torch's do, because libraries match that."""

from __future__ import annotations

import difflib
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .._engine.patch import Releases, release_of
from .._formats.manifest import Manifest
from .._text import count, listing, show
from .._tree.per_rank import RANK_KEY
from .._tree.tree import Kind, Tree
from .ties import saved_twins

_LISTED = 20
_RANK_NUMBER = re.compile(r"(?:(?<=rank)|(?<=rank[_.-]))\d+")
_COMPARED = 200  # Saved keys that are compared letter by letter with a missing one.
_PARTIAL = (
    "allow a partial load: DefaultLoadPlanner(allow_partial_load=True) for dcp.load, or "
    "strict=False for load_state_dict_from_disk"
)
UNFREEZE = (
    "If that layer is frozen just now, unfreeze it before get_state_dict, and freeze it again "
    "after set_state_dict."
)
_WRAPPERS = {
    "module": "DDP",
    "_orig_mod": "torch.compile",
    "_checkpoint_wrapped_module": "activation-checkpoint",
    "_fsdp_wrapped_module": "FSDP",
}


class MissingKeyError(RuntimeError, KeyError):
    """Torch raises `KeyError` up to 2.3, and `RuntimeError` from 2.4."""

    __str__ = RuntimeError.__str__


def missing_keys_error(keys: Sequence[str], saved: Manifest, template: Tree) -> Exception:
    lines = [f"{len(keys):,} keys are missing: {listing(keys, _LISTED)}"] if len(keys) > 1 else []
    lines += itertools.islice(_causes(str(keys[0]), saved, template), 1)
    if nearest := _nearest(str(keys[0]), saved, template):
        lines.append(f"The nearest saved keys: {listing(nearest)}")
    return _missing(keys[0], lines)


def missing_inside_error(holder: str, rest: str) -> Exception:
    line = f"It is not in the item {show(holder)}. That showed only once the item was read, so "
    return _missing(f"{holder}.{rest}", [line + "other parts of the template are already loaded."])


def missing_parameter_error(key: str) -> Exception:
    line = "The saved optimizer has no parameter of this name. That showed only once its groups "
    return _missing(key, [line + "were read, so other parts of the template are already loaded."])


def _missing(key: str, lines: list[str]) -> Exception:
    is_old = release_of(torch.__version__) in Releases(before=(2, 4))
    kind = MissingKeyError if is_old else RuntimeError
    return kind("\n".join([f"Missing key in checkpoint state_dict: {show(key)}.", *lines]))


def shapes_message(mismatches: Sequence[tuple[str, Any, Any]]) -> str:
    key, saved, current = mismatches[0]
    message = f"Size mismatch between saved {saved} and current: {current} for {show(key)}"
    if len(mismatches) > 1:
        keys = [key for key, _, _ in mismatches]
        message += f"\n{len(keys):,} tensors have another shape: {listing(keys, _LISTED)}"
    return message


def changed_keys_message(gained: Sequence[str], lost: Sequence[str]) -> str:
    changes = [f"adds {listing(gained)}"] * bool(gained) + [f"drops {listing(lost)}"] * bool(lost)
    return (
        f"Lists are restored whole, as they were saved, so the load {' and '.join(changes)}. "
        "To keep such a key as the template has it, change it after the load."
    )


def untyped_keys_message(keys: Sequence[str]) -> str:
    return (
        f"The keys of {listing(keys)} look like numbers or other literals, and were restored as "
        "strings: this checkpoint does not say which they were. To keep key types, save that "
        "state with torchckpt_compat.opaque()."
    )


def unread_tensors_message(tensors: Sequence[str], moments: Sequence[str]) -> str:
    sentences = []
    if tensors:
        sentences.append(
            f"The checkpoint has {count(len(tensors), 'tensor')} that no rank reads, beside others "
            f"that are read: {listing(tensors)}. The model may have had more layers, or the job "
            "more ranks."
        )
    if moments:
        sentences.append(
            f"The optimizer state {listing(moments)} is not restored, because the template has no "
            f"place for it. {UNFREEZE} An optimizer that has stepped or loaded before may also "
            "lack that place, so load into a new one."
        )
    return " ".join([*sentences, f"If this is meant, {_PARTIAL}."])


def overflow_message(keys: Sequence[str]) -> str:
    return (
        f"The template's dtype cannot hold the saved values of {listing(keys)}, so some of them "
        "overflowed, wrapped or lost their fraction. Give the template the saved dtype."
    )


def rounded_moments_message(keys: Sequence[str]) -> str:
    return (
        f"The optimizer state {listing(keys)} is cast to a narrower dtype, which rounds it. To "
        "continue exactly, give the parameters the dtype that they were saved with."
    )


def unsharded_moments_message(keys: Sequence[str]) -> str:
    return (
        f"The optimizer has sharded parameters, and no sharded state to load {listing(keys)} "
        "into. Take the template from torch.distributed.checkpoint.state_dict.get_state_dict on "
        "a new optimizer, which creates those tensors."
    )


def resized_message(keys: Sequence[str]) -> str:
    return (
        f"The checkpoint has no value of {listing(keys)} for this rank, because another number of "
        "ranks saved it. The live value is kept."
    )


def untied_message(keys: Sequence[str]) -> str:
    return (
        f"The template ties {listing(keys)} together, and the checkpoint has different values for "
        "them, so only one is loaded. Untie them, or take the other out of the template."
    )


def kept_message(
    missing: Sequence[str], mismatched: Sequence[str], optimizers: Sequence[str]
) -> str:
    reasons = [f"{listing(missing, _LISTED)} (not in the checkpoint)"] * bool(missing)
    reasons += [f"{listing(mismatched, _LISTED)} (saved with another shape)"] * bool(mismatched)
    reasons += [f"{listing(optimizers)} (saved for other parameters)"] * bool(optimizers)
    return f"With strict=False, these keep their live values: {'; '.join(reasons)}."


def _causes(key: str, saved: Manifest, template: Tree) -> Iterator[str]:
    """The likely causes, best first."""
    names = [str(name) for name in saved.entries if name not in template.leaves]
    bare, last = without_wrappers(key), key.rpartition(".")[2]
    for name in (name for name in names if name.endswith(last)):
        if without_wrappers(name) == bare:
            yield _wrapper_cause(key, name)
    yield from _particular_causes(key, names, saved, template)
    if holder := saved.pickle_above(key):
        why = "as torch 2.3 did with a container without tensors"
        yield (
            f"The checkpoint holds {show(holder)} as one item, "
            f"{why if saved.maybe_legacy else 'such as None or an opaque value'}. "
            "To take it as saved, wrap it in torchckpt_compat.opaque()."
        )
    for name in names:
        if name.startswith(f"{key}."):
            yield (
                f"The checkpoint has a container there, with {show(name)}. To restore it whole, "
                "put None or torchckpt_compat.opaque(...) in the template."
            )
        elif name.endswith(f".{key}") or (key.endswith(f".{name}") and "." in name):
            yield f"The checkpoint has {show(name)}, so it was probably saved with another nesting."
    node = template.node(key)
    if node is not None and node.kind is not Kind.TENSOR and saved.maybe_legacy:
        yield (
            "The key may be new or renamed. Also, torch 2.3 wrote values other than tensors from "
            "rank 0 alone: what only other ranks held was never saved, and cannot be restored."
        )
    parent = key.rpartition(".")[0]
    is_emptied = parent and not any(str(name).startswith(f"{parent}.") for name in saved.entries)
    is_open = node is not None and (node.value is None or isinstance(node.value, list))
    container = saved.find((parent,)) if is_emptied and saved.has_structure else None
    if container is not None and container.key is None:
        yield (
            f"{show(parent)} was saved as an empty dict, so this key cannot be restored. If that "
            "dict changes its keys as the run goes on, wrap it in torchckpt_compat.opaque()."
        )
    is_plain = node is not None and node.kind is not Kind.TENSOR
    if not (saved.maybe_legacy or saved.has_structure) and is_plain and (is_emptied or is_open):
        yield (
            f"Nothing was saved under {show(parent if is_emptied else key)}. It is new, or it was "
            "an empty dict, of which torch 2.4 and later keep no trace, so it cannot be restored. "
            "Save such state with torchckpt_compat.opaque()."
        )
    yield (
        f"The key is probably new or renamed. If it may keep its value, {_PARTIAL}. "
        "load_state_dict_from_disk also maps old keys with rename=."
    )


def _particular_causes(
    key: str, unread: list[str], saved: Manifest, template: Tree
) -> Iterator[str]:
    if twin := saved_twins(template, [key], saved.entries).get(key):
        yield (
            f"It is tied to {show(twin)}, which the checkpoint has. Take it out of the template, "
            "or use load_state_dict_from_disk, which knows ties."
        )
    head, is_in_groups, rest = f".{key}".partition(".param_groups.")
    prefix = f"{head}.param_groups."[1:]
    others = [name[len(prefix) :] for name in unread if is_in_groups and name.startswith(prefix)]
    was_nested = _is_nested_group(others[0]) if others else prefix[:-1] in unread
    if is_in_groups and (others or was_nested) and was_nested != _is_nested_group(rest):
        yield (
            f"The optimizer was saved with flatten_optimizer_state_dict={_is_nested_group(rest)}. "
            "Pass the same option to get_state_dict and set_state_dict."
        )
    number = _RANK_NUMBER.search(key)
    if number and any(
        _RANK_NUMBER.sub("", name) == _RANK_NUMBER.sub("", key) for name in saved.entries
    ):
        yield (
            "Other ranks have this key, so the checkpoint probably comes from fewer ranks. Save "
            'such state with torchckpt_compat.per_rank(value, on_resize="keep"), or load with '
            "strict=False or a partial load."
        )
    if any(RANK_KEY.match(name, len(key) + 1) for name in unread if name.startswith(f"{key}.")):
        yield "It was saved with per_rank(), so wrap it in torchckpt_compat.per_rank() here too."


def _is_nested_group(rest: str) -> bool:
    """Whether what follows `param_groups.` is a position and one key, and no parameter's name."""
    position, _, name = rest.partition(".")
    return position.isdecimal() and "." not in name


def _wrapper_cause(key: str, name: str) -> str:
    ours, theirs = key.split("."), name.split(".")
    for part, wrapper in _WRAPPERS.items():
        if theirs.count(part) > ours.count(part):
            return (
                f"The checkpoint has {show(name)}, so it was probably saved from a {wrapper} "
                "wrapper.\nRewrite it with: torchckpt-compat convert --portable SOURCE DESTINATION"
            )
    return (
        f"The checkpoint has {show(name)}, so the template probably comes from a wrapped model. "
        "Take it from the inner module, or from get_state_dict."
    )


def without_wrappers(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def _nearest(key: str, saved: Manifest, template: Tree) -> list[str]:
    names = [str(name) for name in saved.entries]
    names = [name for name in names if name not in template.leaves] or names
    if len(names) > _COMPARED:
        parts = set(key.split("."))
        names = sorted(names, key=lambda name: -len(parts.intersection(name.split("."))))
    short = {name[-100:]: name for name in names[:_COMPARED]}
    return [short[name] for name in difflib.get_close_matches(key[-100:], short, 3, 0.4)]
