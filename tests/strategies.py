"""Generated objects and state dicts for the property tests."""

from collections import OrderedDict, UserDict, UserList, deque, namedtuple
from collections.abc import Mapping

import torch
from hypothesis import strategies as st

scalars = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5)
)

tensors = st.builds(
    lambda shape, dtype, start: (
        (torch.arange(torch.Size(shape).numel()) + start).reshape(shape).to(dtype)
    ),
    st.lists(st.integers(0, 3), max_size=2),
    st.sampled_from([torch.float32, torch.int64, torch.bfloat16]),
    st.integers(1, 9),
)

# Everything that pickle has an opcode for.
_hashable = scalars | st.binary(max_size=300) | st.integers(2**2100, 2**2101)
data = st.recursive(
    _hashable
    | st.binary(max_size=5).map(bytearray)
    | st.sets(_hashable)
    | st.frozensets(_hashable),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.lists(inner, max_size=5).map(tuple)
        | st.dictionaries(_hashable, inner, max_size=4)
        | st.dictionaries(st.text(), inner, max_size=3).map(OrderedDict)
        | inner.map(lambda shared: [shared, shared])
    ),
    max_leaves=12,
)

names = st.sampled_from(["a", "b", "c", "d", "é", "x.y"])


def states(keys=names, empty_dicts=True):
    """Nested state of dicts, lists, tensors and plain values."""
    leaves = scalars | tensors | st.tuples(scalars) | st.sets(st.integers(), max_size=2)
    values = st.recursive(
        leaves,
        lambda inner: (
            st.lists(inner, max_size=3)
            | st.dictionaries(keys, inner, min_size=not empty_dicts, max_size=3)
        ),
        max_leaves=10,
    )
    return st.dictionaries(names, values, min_size=1, max_size=3)


Pair = namedtuple("Pair", "left right")
# "a.b" beside "a" and "b", and 0 beside "0", give different paths one flat name.
colliding_names = st.sampled_from(["a", "b", "a.b", "b.a", "0", "a.0", 0])


def rich_states(keys=names):
    """State with tensors in tuples, and with mappings and sequences of other classes."""

    def containers(inner):
        mappings = st.dictionaries(keys, inner, max_size=3)
        sequences = st.lists(inner, max_size=3)
        return st.one_of(
            *(mappings.map(kind) for kind in (dict, OrderedDict, UserDict)),
            *(sequences.map(kind) for kind in (list, tuple, deque, UserList)),
            st.builds(Pair, inner, inner),
        )

    values = st.recursive(scalars | tensors | tensors, containers, max_leaves=10)
    return st.dictionaries(keys, values, min_size=1, max_size=3)


def blank(value):
    """A template of the same structure, with other values."""
    if isinstance(value, Mapping):
        return type(value)({key: blank(part) for key, part in value.items()})
    if isinstance(value, list) or (tensors_in(value) and not isinstance(value, torch.Tensor)):
        return getattr(value, "_make", type(value))([blank(part) for part in value])
    return torch.zeros_like(value) if isinstance(value, torch.Tensor) else -1


def tensors_in(value):
    if isinstance(value, (Mapping, list, tuple, deque, UserList)):
        parts = value.values() if isinstance(value, Mapping) else value
        return [tensor for part in parts for tensor in tensors_in(part)]
    return [value] if isinstance(value, torch.Tensor) else []
