"""The longer messages of a load. Errors open as torch's do, because libraries match on that."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Sequence

import torch

from .._engine.patch import Releases, release_of
from .._formats.manifest import Manifest
from .._text import count, listing, show
from .._torch.modules import WRAPPER_NAMES
from .._tree.marks import RANK_KEY
from .._tree.tree import Kind, Node, Tree
from .optimizers import flattening_of_save

PARTLY = "The template may be partly filled."
LISTED = 20  # The most keys that a message lists.
_COMPARED = 200  # Saved keys that are compared letter by letter with a missing one.
_PARTIAL = (
    "allow a partial load: DefaultLoadPlanner(allow_partial_load=True) for dcp.load, or "
    "strict=False for load_state_dict_from_disk"
)
UNFREEZE = (
    "If that layer is frozen just now, unfreeze it before get_state_dict, and freeze it again "
    "after set_state_dict."
)


class MissingKeyError(RuntimeError, KeyError):
    """Both of torch's errors for a missing key: `KeyError` up to 2.3, `RuntimeError` from 2.4."""

    __str__ = RuntimeError.__str__


def missing_keys_error(keys: Sequence[str], saved: Manifest, template: Tree) -> Exception:
    """Lists the keys, and gives the likeliest cause and the nearest saved keys for the first."""
    lines = [f"{len(keys):,} keys are missing: {listing(keys, LISTED)}"] if len(keys) > 1 else []
    unread = [str(name) for name in saved.entries if name not in template.leaves]
    lines.append(next(_causes(str(keys[0]), unread, saved, template)))
    if nearest := _nearest(str(keys[0]), unread or list(map(str, saved.entries))):
        lines.append(f"The nearest saved keys: {listing(nearest)}")
    return _missing(keys[0], lines)


def missing_inside_error(holder: str, rest: str) -> Exception:
    """For a value with the flat name `rest` that the pickled item `holder` turns out to lack."""
    line = f"It is not in the item {show(holder)}. That showed only once the item was read, so "
    return _missing(f"{holder}.{rest}", [line + "other parts of the template are already loaded."])


def missing_parameter_error(key: str) -> Exception:
    """For the state of a parameter that the saved optimizer turns out not to have had."""
    line = "The saved optimizer has no parameter of this name. That showed only once its groups "
    return _missing(key, [line + "were read, so other parts of the template are already loaded."])


def only_other_ranks_error(key: str, holder: str) -> Exception:
    """For a dict that ranks key by themselves, and in which this rank's key was not saved."""
    line = f"Every saved key of {show(holder)} is another rank's. Fewer ranks may have saved it."
    return _missing(key, [line])


def _missing(key: str, lines: list[str]) -> Exception:
    is_old = release_of(torch.__version__) in Releases(before=(2, 4))
    kind = MissingKeyError if is_old else RuntimeError
    return kind("\n".join([f"Missing key in checkpoint state_dict: {show(key)}.", *lines]))


def other_shapes(mismatches: Sequence[tuple[str, torch.Size, torch.Size]], ending: str = "") -> str:
    """Gives both shapes of the first tensor, and lists the keys of all."""
    key, saved, current = mismatches[0]
    lines = [f"Size mismatch between saved {saved} and current: {current} for {show(key)}"]
    if len(mismatches) > 1:
        keys = [key for key, _, _ in mismatches]
        lines.append(f"{len(keys):,} tensors have another shape: {listing(keys, LISTED)}")
    return "\n".join(filter(None, [*lines, ending]))


def overflowed(keys: Sequence[str], is_refusal: bool) -> str:
    """For saved values that a cast to the template's dtype would not merely round."""
    return (
        f"The template's dtype cannot hold the saved values of {listing(keys)}: some of them "
        "overflow, wrap or lose their fraction. Give the template the saved dtype."
    ) + f" To cast them all the same, {_PARTIAL}." * is_refusal


def untied(keys: Sequence[str], is_refusal: bool) -> str:
    """For different saved tensors that the template has one tensor for."""
    return (
        f"The template ties {listing(keys)} together, and the checkpoint has different values "
        "for them. Untie them, or take all but one out of the template."
    ) + f" To keep whichever is read last, {_PARTIAL}." * is_refusal


def other_parameters(key: str, reason: str) -> str:
    """For an optimizer in a template that was saved for other parameters, or another order."""
    name = f"The optimizer {show(key)}" if key else "An optimizer"
    return (
        f"{reason}. {name} knows its parameters only by position, so its moments could go to the "
        "wrong ones. Build it with the saved parameters in the saved order. Or, to keep the live "
        f"optimizer, {_PARTIAL}."
    )


def unsharded_moments(keys: Sequence[str]) -> str:
    """For saved moments that would be loaded whole, beside sharded parameters."""
    return (
        f"The optimizer has sharded parameters, and no sharded state to load {listing(keys)} "
        "into. Take the template from torch.distributed.checkpoint.state_dict.get_state_dict on "
        "a new optimizer, which creates those tensors."
    )


def changed_keys(gained: Sequence[str], lost: Sequence[str]) -> str:
    """For the keys that dicts in a list gained or lost."""
    changes = [f"adds {listing(gained)}"] * bool(gained) + [f"drops {listing(lost)}"] * bool(lost)
    return (
        f"Lists are restored whole, as they were saved, so the load {' and '.join(changes)}. "
        "To keep such a key as the template has it, change it after the load."
    )


def untyped_keys(keys: Sequence[str]) -> str:
    """For dicts whose keys came back as text, and may have been something else."""
    return (
        f"The keys of {listing(keys)} look like numbers or other literals, and were restored as "
        "strings: this checkpoint does not say which they were. To keep key types, save that "
        "state with torchckpt_compat.opaque()."
    )


def unread_tensors(tensors: Sequence[str], moments: Sequence[str]) -> str:
    """For saved tensors that no rank reads. Those of an optimizer have other causes."""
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


def without_wrappers(key: str) -> str:
    """Takes the names of DDP and other wrappers out of a flat key.

    >>> without_wrappers("model.module.a._orig_mod.weight")
    'model.a.weight'
    """
    return ".".join(part for part in key.split(".") if part not in WRAPPER_NAMES)


def _causes(key: str, unread: list[str], saved: Manifest, template: Tree) -> Iterator[str]:
    """Why a key may be missing, likeliest first. `unread` are the keys that the template lacks."""
    bare, last = without_wrappers(key), key.rpartition(".")[2]
    for name in unread:
        if name.endswith(last) and without_wrappers(name) == bare:
            yield _wrapper_cause(key, name)
    if twin := template.saved_twins([key], saved.entries).get(key):
        yield (
            f"It is tied to {show(twin)}, which the checkpoint has. Take it out of the template, "
            "or use load_state_dict_from_disk, which knows ties."
        )
    if (was_flat := flattening_of_save(key, unread)) is not None:
        yield (
            f"The optimizer was saved with flatten_optimizer_state_dict={was_flat}. "
            "Pass the same option to get_state_dict and set_state_dict."
        )
    if any(RANK_KEY.match(name, len(key) + 1) for name in unread if name.startswith(f"{key}.")):
        yield "It was saved with per_rank(), so wrap it in torchckpt_compat.per_rank() here too."
    if holder := saved.pickle_above(key):
        why = "as torch 2.3 did with a container without tensors"
        yield (
            f"The checkpoint holds {show(holder)} as one item, "
            f"{why if saved.maybe_legacy else 'such as None or an opaque value'}. "
            "To take it as saved, wrap it in torchckpt_compat.opaque()."
        )
    for name in unread:
        if name.startswith(f"{key}."):
            yield (
                f"The checkpoint has a container there, with {show(name)}. To restore it whole, "
                "put None or torchckpt_compat.opaque(...) in the template."
            )
        elif name.endswith(f".{key}") or (key.endswith(f".{name}") and "." in name):
            yield f"The checkpoint has {show(name)}, so it was probably saved with another nesting."
    if node := template.node(key):
        yield from _causes_without_a_trace(node, saved)
    yield (
        f"The key is probably new or renamed. If it may keep its value, {_PARTIAL}. "
        "load_state_dict_from_disk also maps old keys with rename=."
    )


def _causes_without_a_trace(node: Node, saved: Manifest) -> Iterator[str]:
    """The ways in which a save may have had the key's dict, and stored nothing for the key."""
    is_plain = node.kind is not Kind.TENSOR
    if is_plain and saved.maybe_legacy:
        yield (
            "The key may be new or renamed. Also, torch 2.3 wrote values other than tensors from "
            "rank 0 alone: what only other ranks held was never saved, and cannot be restored."
        )
    parent = node.key.rpartition(".")[0]
    is_emptied = parent and not any(str(name).startswith(f"{parent}.") for name in saved.entries)
    is_open = node.value is None or isinstance(node.value, list)
    if is_plain and not saved.has_structure and (is_emptied or is_open):
        yield (
            f"Nothing was saved under {show(parent if is_emptied else node.key)}. It is new, or it "
            "was an empty dict, of which torch 2.4 and later keep no trace, so it cannot be "
            "restored. Save such state with torchckpt_compat.opaque()."
        )


def _wrapper_cause(key: str, name: str) -> str:
    """Says which side has a wrapper, given a key and the saved `name` that differs only by it."""
    ours, theirs = key.split("."), name.split(".")
    for part, wrapper in WRAPPER_NAMES.items():
        if theirs.count(part) > ours.count(part):
            return (
                f"The checkpoint has {show(name)}, so it was probably saved from a {wrapper.label} "
                "wrapper.\nRewrite it with: torchckpt-compat convert --portable SOURCE DESTINATION"
            )
    return (
        f"The checkpoint has {show(name)}, so the template probably comes from a wrapped model. "
        "Take it from the inner module, or from get_state_dict."
    )


def _nearest(key: str, names: list[str]) -> list[str]:
    """Up to three of the names that are spelt most like the key."""
    if len(names) > _COMPARED:
        parts = set(key.split("."))
        names = sorted(names, key=lambda name: -len(parts.intersection(name.split("."))))
    short = {name[-100:]: name for name in names[:_COMPARED]}
    return [short[name] for name in difflib.get_close_matches(key[-100:], short, 3, 0.4)]
