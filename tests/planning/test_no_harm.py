"""Properties of loads over generated state."""

import contextlib
import copy
import tempfile
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st

import torchckpt_compat as compat

from helpers import TORCH, refused
from scenarios import load, same, save
from strategies import blank, names, states, tensors_in

pytestmark = pytest.mark.filterwarnings("ignore::torchckpt_compat.CompatWarning")
any_keys = names | st.integers(0, 2)


@contextlib.contextmanager
def checkpoint(state, **options):
    with tempfile.TemporaryDirectory() as folder:
        with compat.unpatched():
            save({**state, "anchor": torch.ones(1)}, folder, **options)
        yield folder


def emptied(value, draw):
    """A template in which some containers start out empty, or None."""
    if isinstance(value, (dict, list)) and value and draw(st.booleans()):
        return draw(st.sampled_from([None, [], {}])).__class__()
    if isinstance(value, dict):
        return {key: emptied(part, draw) for key, part in value.items()}
    if isinstance(value, list):
        return [emptied(part, draw) for part in value][: draw(st.integers(0, 3))]
    return blank(value)


@given(states(any_keys))
def test_a_template_of_the_same_structure_gets_what_was_saved_in_place(state):
    template = blank(state)
    tensors = tensors_in(template)
    with checkpoint(state) as folder:
        assert same(load(template, folder), state)
    assert list(map(id, tensors_in(template))) == list(map(id, tensors))


@given(states(empty_dicts=False), st.data())
def test_a_template_that_has_not_grown_yet_gets_what_was_saved(state, data):
    template = {key: emptied(value, data.draw) for key, value in state.items()}
    with checkpoint(state) as folder:
        assert same(load(template, folder), state)


@given(states(any_keys), states(any_keys), st.booleans())
def test_any_template_is_refused_untouched_or_loaded_as_stock_would(state, other, partial):
    """Here stock torch is right when it gives exactly the saved state."""
    template = {**blank(state), **{key: blank(other[key]) for key in other.keys() & state.keys()}}
    options = {"allow_partial_load": True} if partial and TORCH >= (2, 4) else {}
    stock, ours = copy.deepcopy(template), copy.deepcopy(template)
    with checkpoint(state) as folder:
        with compat.unpatched(), contextlib.suppress(dcp.CheckpointException):
            load(stock, folder, planner=dcp.DefaultLoadPlanner(**options))
        try:
            load(ours, folder, planner=dcp.DefaultLoadPlanner(**options))
        except dcp.CheckpointException as error:
            assert "Missing key" in str(error) or "Size mismatch" in str(error)
            assert same(ours, template)
    assert same(ours, state) or not same(stock, state)


@given(states(any_keys))
def test_a_refused_plan_changes_nothing(state):
    template = {**blank(state), "new": torch.zeros(1), "odd": {1, 2}}
    before = copy.deepcopy(template)
    with checkpoint(state) as folder, refused("new"):
        load(template, folder)
    assert same(template, before)


@pytest.mark.skipif(TORCH < (2, 4), reason="no partial loads")
@given(states(any_keys), st.data())
def test_a_partial_load_reads_the_chosen_keys_and_keeps_the_new_ones(state, data):
    chosen = data.draw(st.lists(st.sampled_from(sorted(state)), unique=True))
    new = {"new": {"w": torch.ones(1), "tags": {1}, "h": [{"a": 1}], "none": None, "e": {}}}
    template = {**{key: blank(state[key]) for key in chosen}, **copy.deepcopy(new)}
    with checkpoint(state) as folder:
        load(template, folder, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    assert same(template, {**{key: state[key] for key in chosen}, **new})


@given(states(any_keys))
def test_without_flattening_the_state_comes_back(state):
    options = {"flatten_state_dict": False, "flatten_sharded_tensors": False}
    with checkpoint(state, planner=dcp.DefaultSavePlanner(**options)) as folder:
        assert same(load(blank(state), folder, planner=dcp.DefaultLoadPlanner(**options)), state)


@given(states(any_keys))
def test_an_opaque_value_comes_back_from_nothing(state):
    with checkpoint({"x": compat.opaque(state)}) as folder:
        assert same(load({"x": compat.opaque({})}, folder), {"x": state})


@given(states(any_keys))
def test_a_subclass_that_renames_every_key(state):
    class Prefixing(dcp.DefaultLoadPlanner):
        def set_up_planner(self, *args, **kwargs):
            super().set_up_planner(*args, **kwargs)
            self.state_dict = {f"old{key[3:]}": value for key, value in self.state_dict.items()}
            self.mappings = {f"old{key[3:]}": path for key, path in self.mappings.items()}

    with checkpoint({"old": state}) as folder:
        assert same(load({"new": blank(state)}, folder, planner=Prefixing()), {"new": state})


def test_tied_weights_stay_tied(tmp_path):
    def model():
        pair = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        pair[1].weight = pair[0].weight
        return pair

    saved, fresh = model(), model()
    load({"model": fresh}, save({"model": saved}, tmp_path))
    assert fresh[0].weight is fresh[1].weight
    assert same(fresh.state_dict(), saved.state_dict())


def test_torchs_own_warnings_name_the_same_lines(tmp_path):
    def warned(folder):
        state = {"w": torch.ones(2), "step": 1}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            dcp.save_state_dict(state, dcp.FileSystemWriter(folder), no_dist=True)
            dcp.load_state_dict(state, dcp.FileSystemReader(folder), no_dist=True)
        return {(w.filename, w.lineno) for w in caught}

    with compat.unpatched():
        stock = warned(tmp_path / "stock")
    assert warned(tmp_path / "patched") <= stock
