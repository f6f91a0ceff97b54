"""Generated objects and state dicts for the property tests."""

from collections import OrderedDict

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


def blank(value):
    """A template of the same structure, with other values."""
    if isinstance(value, dict):
        return {key: blank(part) for key, part in value.items()}
    if isinstance(value, list):
        return [blank(part) for part in value]
    return torch.zeros_like(value) if isinstance(value, torch.Tensor) else -1
