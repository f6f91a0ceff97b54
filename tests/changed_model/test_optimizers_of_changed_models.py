"""Moments stay with their parameters when layers are renamed, added, removed or resized."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import torchckpt_compat as compat
from torchckpt_compat import check_resume
from torchckpt_compat import load_state_dict_from_disk as fetch
from torchckpt_compat import save_state_dict_to_disk as store

from helpers import TORCH, our_warnings
from ranks import shard
from scenarios import load, same, save

both_formats = pytest.mark.parametrize("form", ["pt", "dcp"])
needs_recipe = pytest.mark.skipif(TORCH < (2, 4), reason="no flat state, and no partial load")


def net(names, width=2):
    return nn.ModuleDict({name: nn.Linear(2, width) for name in names})


def stepped(model):
    """Each parameter gets other moments."""
    optimizer = torch.optim.Adam(model.parameters())
    sum(n * own.sum() for n, own in enumerate(model.parameters(), 1)).backward()
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


def live(model, optimizer=None):
    return {"model": model, "optim": optimizer or torch.optim.Adam(model.parameters())}


def by_name(model, optimizer, flat=False):
    from torch.distributed.checkpoint import state_dict as recipe

    options = recipe.StateDictOptions(flatten_optimizer_state_dict=flat)
    return dict(zip(["model", "optim"], recipe.get_state_dict(model, optimizer, options=options)))


def moment(state, name):
    own = state["optim"]
    return own["state"][name]["exp_avg"] if "state" in own else own[f"state.{name}.exp_avg"]


@needs_recipe
@both_formats
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(
    ("fresh", "rename", "names"),
    [
        (lambda: net("ab"), {"model.a": "model.b", "model.b": "model.a"}, ["b", "a"]),
        (lambda: net("bc"), {"model.a": "model.b", "model.b": "model.c"}, ["b", "c"]),
        (lambda: net("abc"), {"model.b": "model.c"}, ["a", "c"]),
        (lambda: nn.ModuleDict({"in": net("ab")}), {"model": "model.in"}, ["in.a", "in.b"]),
    ],
    ids=["swap", "shift", "insert", "wrap"],
)
def test_state_by_name_follows_any_rename(tmp_path, form, flat, fresh, rename, names):
    old, new = net("ab"), fresh()
    saved = by_name(old, stepped(old), flat)
    store(saved, tmp_path / "x", save_format=form)
    template = by_name(new, torch.optim.Adam(new.parameters()), flat)
    messages = our_warnings(lambda: fetch(tmp_path / "x", template, rename=rename, strict=False))
    assert len(messages) == (len(new) == 3)
    for state in (template, fetch(tmp_path / "x", rename=rename)):
        found = [moment(state, f"{name}.weight") for name in names]
        assert same(found, [moment(saved, "a.weight"), moment(saved, "b.weight")])


@needs_recipe
def test_an_optimizer_that_could_belong_to_either_model(tmp_path):
    model = net("ab")
    store({**by_name(model, stepped(model)), "ema": net("ab")}, tmp_path / "x")
    (message,) = our_warnings(lambda: fetch(tmp_path / "x", rename={"model.a": "model.z"}))
    assert "could belong to any of model, ema" in message
    new = net("zb")
    state = by_name(new, torch.optim.Adam(new.parameters()))
    fetch(tmp_path / "x", state, rename={"model.a": "model.z", "ema.a": "ema.q"})
    assert moment(state, "z.weight").all()


@needs_recipe
def test_a_new_layer_keeps_its_live_state_in_a_partial_load(tmp_path):
    old, new = net("a"), net("ab")
    save(by_name(old, stepped(old)), tmp_path)
    state = by_name(new, torch.optim.Adam(new.parameters()))
    assert "optim.state.b.bias.step" in check_resume(tmp_path, {"optim": state["optim"]}).missing
    load(state, tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    assert (moment(state, "a.bias").all(), moment(state, "b.bias").any()) == (True, False)


@both_formats
@pytest.mark.parametrize("names", ["abc", "a", "bc", "ba"])
def test_a_live_optimizer_with_other_parameters_is_refused_or_kept(tmp_path, form, names):
    old, new = net("ab"), net(names)
    store(live(old, stepped(old)), tmp_path / "x", save_format=form)
    state, before = live(new), compat.portable(new.state_dict())
    assert not check_resume(tmp_path / "x", state).ok
    with pytest.raises(RuntimeError, match=r"Missing key|by position"):
        fetch(tmp_path / "x", state)
    assert same(new.state_dict(), before)
    (message,) = our_warnings(lambda: fetch(tmp_path / "x", state, strict=False))
    assert "optim (saved for other parameters)" in message
    assert (len(state["optim"].state), same(new[names[0]].bias, old[names[0]].bias)) == (0, True)


@pytest.mark.parametrize("as_state_dict", [False, True])
def test_a_reorder_shows_in_a_folder_from_stock_torch(tmp_path, as_state_dict):
    old, new = net("ab"), net("ba")
    with compat.unpatched():
        save({"model": old.state_dict(), "optim": stepped(old).state_dict()}, tmp_path)
    state = live(new) | ({"model": new.state_dict()} if as_state_dict else {})
    with pytest.raises(compat.CheckpointError, match="another order"):
        fetch(tmp_path, state)


@pytest.mark.skipif(TORCH < (2, 6), reason="no parameter names")
def test_a_reorder_shows_in_the_names_of_the_parameters(tmp_path):
    store({"optim": torch.optim.Adam(net("ab").named_parameters())}, tmp_path / "x")
    with pytest.raises(compat.CheckpointError, match="another order"):
        fetch(tmp_path / "x", {"optim": torch.optim.Adam(net("ba").named_parameters())})


def test_a_sorted_state_dict_is_no_reorder(tmp_path):
    old, new = net("ab"), net("ab")
    saved = live(dict(sorted(old.state_dict().items())), stepped(old))
    state = fetch(store(saved, tmp_path / "x"), live(new))
    assert same(state["optim"].state_dict(), saved["optim"].state_dict())


@both_formats
def test_moments_of_another_shape_show_without_the_model(tmp_path, form):
    store({"optim": stepped(net("a"))}, tmp_path / "x", save_format=form)
    report = check_resume(tmp_path / "x", {"optim": live(net("a", 5))["optim"]})
    assert "optim.state.0.exp_avg" in report.mismatched


@needs_recipe
def test_set_state_dict_keeps_frozen_moments_and_rounded_ones_are_named(tmp_path):
    from torch.distributed.checkpoint.state_dict import set_optimizer_state_dict

    model, half = net("ab"), net("ab").bfloat16()
    optimizer = stepped(model)
    state = by_name(model, optimizer)
    save(state, tmp_path)
    model["a"].requires_grad_(False)
    assert our_warnings(lambda: set_optimizer_state_dict(model, optimizer, state["optim"])) == []
    assert "exp_avg" in optimizer.state[model["a"].weight]
    (message,) = our_warnings(lambda: load(by_name(half, live(half)["optim"]), tmp_path))
    assert ("optim.state.a.weight.exp_avg" in message, "model.a" in message) == (True, False)


def test_unsharded_moments_are_refused_inside_another_object(two_ranks, tmp_path):
    store({"job": {"optim": stepped(net("a")).state_dict()}}, tmp_path / "x")

    def task(rank):
        optimizer = torch.optim.Adam([nn.Parameter(shard(p.data)) for p in net("a").parameters()])

        class Job:
            def state_dict(self):
                return {"optim": optimizer.state_dict()}

            def load_state_dict(self, state):
                optimizer.load_state_dict(state["optim"])

        with pytest.raises(compat.CheckpointError, match="get_state_dict"):
            fetch(tmp_path / "x", {"job": Job()})

        def shard_moments(optimizer, saved):
            for moments in saved["state"].values():
                moments.update({name: shard(m) for name, m in moments.items() if name != "step"})

        optimizer.register_load_state_dict_pre_hook(shard_moments)
        fetch(tmp_path / "x", {"job": Job()})
        assert {type(m["exp_avg"]).__name__ for m in optimizer.state.values()} == {"DTensor"}

    two_ranks(task)
