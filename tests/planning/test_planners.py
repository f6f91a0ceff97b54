"""Planner subclasses and planner options keep their meaning."""

import io
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp

import torchckpt_compat as compat

from helpers import TORCH, refused
from scenarios import SCENARIOS, Run, load, same, same_as_fixture, save

FLATTENS = pytest.mark.skipif(TORCH < (2, 4), reason="needs the flattening of torch 2.4")
OLD_AND_NEW = pytest.mark.parametrize("writer", ["2.3.1", "2.6.0"])


class Editing(dcp.DefaultLoadPlanner):
    """Renames each flat key through a function, or removes it when that gives None."""

    def __init__(self, rename):
        super().__init__()
        self.rename = rename

    def set_up_planner(self, *args, **kwargs):
        super().set_up_planner(*args, **kwargs)
        names = {key: self.rename(key) for key in self.state_dict if self.rename(key)}
        self.state_dict = {new: self.state_dict[old] for old, new in names.items()}
        self.mappings = {new: self.mappings[old] for old, new in names.items()}


@FLATTENS
@OLD_AND_NEW
def test_removed_keys_stay_removed(written_by, writer):
    removed = ("trainer.w", "trainer.data.name")
    state = SCENARIOS["settings"](False)
    load(
        state,
        written_by(writer) / "settings",
        planner=Editing(lambda k: None if k in removed else k),
    )
    assert same(
        state["trainer"],
        {"w": torch.zeros(1), "data": {"name": "", "mix": {"web.v2": 0.7}}, "hooks": {}},
    )


@FLATTENS
@OLD_AND_NEW
def test_renamed_keys_stay_renamed(written_by, writer):
    state = {"app": {"w": torch.zeros(1), "data": {"name": "", "mix": {"web.v2": 0}}}}
    load(
        state,
        written_by(writer) / "settings",
        planner=Editing(lambda k: k.replace("app", "trainer")),
    )
    assert same(
        state["app"], {"w": torch.ones(1), "data": {"name": "wiki", "mix": {"web.v2": 0.7}}}
    )


@FLATTENS
@OLD_AND_NEW
def test_a_renamed_run_resumes_across_releases(written_by, writer):
    run = Run(1, "AdamW", "step")
    planner = Editing(lambda key: key.replace("new.", "run.", 1))
    load({"new": run}, written_by(writer) / "adamw_step_lr", planner=planner)
    assert same_as_fixture(run, Run(3, "AdamW", "step"))


@FLATTENS
@OLD_AND_NEW
def test_a_removed_learning_rate_keeps_its_value(written_by, writer):
    run = Run(0, "AdamW", "step")
    planner = Editing(lambda key: None if key.endswith(".lr") else key)
    load({"run": run}, written_by(writer) / "adamw_step_lr", planner=planner)
    assert (run.optimizer.param_groups[0]["lr"], run.parts["sched"].last_epoch) == (0.05, 3)


def test_removing_an_optimizer_also_removes_its_empty_state(written_by):
    run = Run(0, "Adam")
    planner = Editing(lambda key: None if "optim" in key else key)
    load({"run": run}, written_by("2.6.0") / "fresh_adam", planner=planner)
    assert not run.optimizer.state
    assert same_as_fixture(run.model.state_dict(), Run(3, "Adam").model.state_dict())


def test_an_added_key_is_loaded(tmp_path):
    class Adding(dcp.DefaultLoadPlanner):
        def set_up_planner(self, *args, **kwargs):
            super().set_up_planner(*args, **kwargs)
            self.state_dict["extra"] = extra

    extra = torch.zeros(1)
    state = load({"n": 0}, save({"n": 1, "extra": torch.ones(1)}, tmp_path), planner=Adding())
    assert (state, extra.item()) == ({"n": 1}, 1)


def test_overrides_that_never_call_super_still_take_part(tmp_path):
    class Own(dcp.DefaultLoadPlanner):
        def create_global_plan(self, plans):
            assert [plan.planner_data for plan in plans] == [None]
            return plans

        def finish_plan(self, plan):
            return plan

        def load_bytes(self, item, value):
            torch.save(torch.load(value, weights_only=False) * 2, doubled := io.BytesIO())
            super().load_bytes(item, io.BytesIO(doubled.getvalue()))

    save({"h": [torch.ones(1), 4]}, tmp_path)
    planner = Own()
    assert same(load({"h": []}, tmp_path, planner=planner), {"h": [torch.ones(1), 8]})
    assert not any(callable(value) for value in vars(planner).values())


def test_a_planner_can_be_reused_after_a_refusal_and_without_the_patches(tmp_path):
    save({"h": [torch.ones(1)], "n": 2}, tmp_path)
    planner, first = dcp.DefaultLoadPlanner(), {"h": [], "gone": 0}
    with refused("gone"):
        load(first, tmp_path, planner=planner)
    with compat.unpatched("saved_structure", "legacy_flattening", "drifted_keys"):
        assert load({"n": 0}, tmp_path, planner=planner) == {"n": 2}
    assert same(load({"h": []}, tmp_path, planner=planner), {"h": [torch.ones(1)]})
    assert first == {"h": [], "gone": 0}


@FLATTENS
def test_torchs_global_flattening_flag_is_never_set(written_by, monkeypatch):
    """While it is set, a `dcp.save` in another thread writes the old layout."""
    version = sys.modules.get("torch.distributed.checkpoint._version")
    if version is None:
        pytest.skip("this torch has no such flag")
    writes = []
    spy = type("Spy", (type(version),), {"__setattr__": lambda self, *write: writes.append(write)})
    monkeypatch.setattr(dcp.default_planner, "_version", spy("spy"))
    load(SCENARIOS["settings"](False), written_by("2.3.1") / "settings")
    assert writes == []
    with compat.unpatched(), refused("Missing key"):
        load(SCENARIOS["settings"](False), written_by("2.3.1") / "settings")
    assert ("_derived_version", "2_3") in writes


def test_a_planner_that_edits_the_metadata_may_load_another_shape(tmp_path):
    class Padding(dcp.DefaultLoadPlanner):
        def create_local_plan(self):
            self.metadata.state_dict_metadata["w"].size = torch.Size([3])
            return super().create_local_plan()

    state = load({"w": torch.zeros(3)}, save({"w": torch.ones(2)}, tmp_path), planner=Padding())
    assert state["w"].tolist() == [1, 1, 0]


@pytest.mark.skipif(TORCH >= (2, 6), reason="torch itself refuses")
def test_a_planner_that_relies_on_other_shapes_gets_a_warning(tmp_path):
    class Relying(dcp.DefaultLoadPlanner):
        def create_local_plan(self):
            return super().create_local_plan()

    with pytest.warns(compat.CompatWarning, match="for w"):
        state = load({"w": torch.zeros(3)}, save({"w": torch.ones(2)}, tmp_path), planner=Relying())
    assert state["w"].tolist() == [1, 1, 0]


@pytest.mark.parametrize("sharded", [True, False])
def test_without_flattening(tmp_path, sharded):
    options = {"flatten_state_dict": False, "flatten_sharded_tensors": sharded}
    saved = {"w": torch.ones(1), "n": 3, "d": {"a": {"b": 1}}, "late": torch.ones(1)}
    save(saved, tmp_path, planner=dcp.DefaultSavePlanner(**options))
    state = {"w": torch.zeros(1), "n": 0, "d": {"a": 0}, "late": None}
    assert same(load(state, tmp_path, planner=dcp.DefaultLoadPlanner(**options)), saved)
    with refused("Missing key in checkpoint state_dict: x"):
        load({"x": 1}, tmp_path, planner=dcp.DefaultLoadPlanner(**options))


@pytest.mark.skipif(TORCH < (2, 7), reason="this torch has the older keys itself")
@pytest.mark.parametrize("flatten", [False, True])
def test_a_drifted_key_ends_as_load_state_dict_leaves_it(tmp_path, flatten):
    from torch.distributed.checkpoint import state_dict as api

    options = api.StateDictOptions(flatten_optimizer_state_dict=flatten)
    old, new = Run(3, "Adam"), Run(1, "Adam", decoupled_weight_decay=True)
    del old.optimizer.param_groups[0]["decoupled_weight_decay"]
    save({"o": api.get_optimizer_state_dict(old.model, old.optimizer, options=options)}, tmp_path)
    state = load(
        {"o": api.get_optimizer_state_dict(new.model, new.optimizer, options=options)}, tmp_path
    )
    api.set_optimizer_state_dict(new.model, new.optimizer, state["o"], options=options)
    assert new.optimizer.param_groups[0]["decoupled_weight_decay"] is False
    assert new.optimizer.state[new.model.bias]["step"] == 3


@FLATTENS
@pytest.mark.parametrize("key", ["verbose", "fused", "_is_initial"])
def test_a_listed_name_outside_optimizers_and_schedulers_is_missing(tmp_path, key):
    with refused(f"cfg.{key}"):
        load(
            {"cfg": {"lr": 0, "last_epoch": 0, key: 0}},
            save({"cfg": {"lr": 1, "last_epoch": 1}}, tmp_path),
        )


@OLD_AND_NEW
def test_a_renamed_fresh_optimizer_gets_its_moments(written_by, writer):
    run, planner = Run(0, "Adam"), Editing(lambda key: key.replace("new.", "run.", 1))
    load({"new": run}, written_by(writer) / "fresh_adam", planner=planner)
    assert same_as_fixture(run, Run(3, "Adam"))


def test_items_that_a_subclass_takes_out_of_the_plan_leave_no_empty_tensors(written_by):
    class Filtering(dcp.DefaultLoadPlanner):
        def create_local_plan(self):
            items = super().create_local_plan().items
            return dcp.LoadPlan([item for item in items if ".optim." not in item.dest_index.fqn])

    run = Run(0, "Adam")
    load({"run": run}, written_by("2.6.0") / "fresh_adam", planner=Filtering())
    assert not run.optimizer.state


def test_a_subclass_that_commits_tensors_of_its_own(tmp_path):
    class Materialising(dcp.DefaultLoadPlanner):
        def resolve_tensor(self, item):
            return torch.empty_like(super().resolve_tensor(item), device="cpu")

        def commit_tensor(self, item, tensor):
            self.state_dict[item.dest_index.fqn] = tensor

    saved = {"ema": {"w": torch.full((9,), 7.0)}}
    assert same(load({"ema": {}}, save(saved, tmp_path), planner=Materialising()), saved)
