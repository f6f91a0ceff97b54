"""Files with colliding keys, shared parts and objects, which a load reads only in part."""

from argparse import Namespace
from collections import OrderedDict, UserDict, deque

import pytest
import torch

from torchckpt_compat import load_state_dict_from_disk as fetch

from helpers import our_warnings
from scenarios import same


def t(*values):
    return torch.tensor(values, dtype=torch.float32)


# What is saved, the template, and what the template becomes.
CASES = {
    "colliding objects": (
        {"a": {"b": Namespace(x=1)}, "a.b": Namespace(x=2)},
        {"a": {"b": None}},
        {"a": {"b": Namespace(x=1)}},
    ),
    "colliding dicts": (
        {"a": {"b": {"c": 1}}, "a.b": {"c": 2}},
        {"a": {"b": {"c": 0}}},
        {"a": {"b": {"c": 1}}},
    ),
    "a tuple beside its flat key": (
        {"a": (t(1),), "a.0": t(2)},
        {"a": (t(0),), "a.0": t(0)},
        {"a": (t(1),), "a.0": t(2)},
    ),
    "1 beside its text": ({"d": {1: "i", "1": "s"}}, {"d": {}}, {"d": {1: "i", "1": "s"}}),
    "sparse into dense": ({"a": t(1).to_sparse()}, {"a": t(0)}, {"a": t(1)}),
    "a mapping of another class": (
        {"a": UserDict(w=t(1), n=2)},
        {"a": {"w": t(0), "n": 0}},
        {"a": {"w": t(1), "n": 2}},
    ),
    "a deque that is too short": (
        {"a": [t(1), t(2), t(3)]},
        {"a": deque([t(0)], maxlen=2)},
        {"a": [t(1), t(2), t(3)]},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_template_gets_the_value_at_its_own_path(tmp_path, name):
    saved, template, expected = CASES[name]
    torch.save(saved, tmp_path / "x")
    assert same(fetch(tmp_path / "x", template, weights_only=False), expected)


def test_a_flat_key_does_not_stand_in_for_a_key_that_its_dict_lacks(tmp_path):
    torch.save({"a": {"x": 1}, "a.b": 2}, tmp_path / "x")
    with pytest.raises(RuntimeError, match="Missing key"):
        fetch(tmp_path / "x", {"a": {"b": 0}})


def test_a_dict_in_a_tuple_that_loses_a_key_is_named(tmp_path):
    torch.save({"a": ({"w": t(1)},)}, tmp_path / "x")
    (message,) = our_warnings(lambda: fetch(tmp_path / "x", {"a": ({"w": t(0), "k": 1},)}))
    assert "drops a.0.k" in message


def test_a_list_that_many_rows_share_is_no_reason_to_refuse(tmp_path):
    torch.save({"a": [[(i, i) for i in range(2000)]] * 1024, "n": 1}, tmp_path / "x")
    assert fetch(tmp_path / "x", {"n": 0}) == {"n": 1}


def test_tensors_in_attributes_and_objects_are_read(tmp_path):
    inner, shared = OrderedDict(w=t(1)), t(7)
    inner.extra = t(5)
    torch.save({"inner": inner, "w": shared, "o": Namespace(own=shared)}, tmp_path / "x")
    state = fetch(tmp_path / "x", {"inner": None, "w": t(0), "o": None}, weights_only=False)
    assert same([state["inner"].extra, state["w"], state["o"].own], [t(5), t(7), t(7)])


def test_a_pickled_module_loads_into_a_live_one(tmp_path):
    saved, fresh = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
    torch.save({"m": saved}, tmp_path / "x")
    assert fetch(tmp_path / "x", {"m": fresh}, weights_only=False)["m"] is fresh
    assert same(fresh.state_dict(), saved.state_dict())
