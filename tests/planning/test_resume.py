"""Checkpoints that real releases wrote resume on this one."""

import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

import torchckpt_compat as compat

from helpers import ROOT, TORCH, WRITERS, environment, refused, torchrun
from scenarios import SCENARIOS, Run, load, outcome, same, same_as_fixture

FLATTENS = pytest.mark.skipif(TORCH < (2, 4), reason="this torch reads such checkpoints itself")


@pytest.mark.parametrize("writer", WRITERS)
def test_every_scenario_resumes(written_by, writer):
    outcomes = {name: outcome(name, written_by(writer) / name) for name in SCENARIOS}
    assert {name: found for name, found in outcomes.items() if found[0] != "right"} == {}


@pytest.mark.filterwarnings("error::torchckpt_compat.CompatWarning")
@pytest.mark.parametrize("writer", WRITERS)
def test_optimizers_and_schedulers_resume_without_a_warning(written_by, writer):
    for name, build in SCENARIOS.items():
        if "run" in build(False):
            assert same_as_fixture(load(build(False), written_by(writer) / name), build(True)), name


@pytest.mark.parametrize(
    ("patch", "writer", "name", "applies"),
    [
        ("legacy_flattening", "2.3.1", "settings", TORCH == (2, 4)),
        ("saved_structure", "2.4.0", "filled_containers", True),
        ("saved_structure", "2.4.0", "integer_keys", True),
        ("saved_structure", "2.6.0", "fresh_adam", True),
        ("drifted_keys", "2.6.0", "adamw_step_lr", TORCH >= (2, 7)),
        ("drifted_keys", "2.13.0", "adamw_step_lr", TORCH < (2, 7)),
        ("drifted_keys", "2.4.0", "radam_one_cycle", TORCH < (2, 4)),
        ("newer_metadata", "2.16.0", "weights", TORCH < (2, 15)),
        ("newer_metadata", "2.4.0", "weights", TORCH < (2, 4)),
        ("load_write_back", "2.3.1", "settings", TORCH == (2, 3)),
        ("load_write_back", "2.4.0", "stateful", (2, 4) <= TORCH < (2, 6)),
    ],
)
def test_each_patch_cures_a_fault(written_by, patch, writer, name, applies):
    if not applies:
        pytest.skip("this torch does not have the fault")
    with compat.unpatched(patch):
        assert outcome(name, written_by(writer) / name)[0] != "right"
    before = compat.status()[patch].acted
    assert outcome(name, written_by(writer) / name)[0] == "right"
    assert compat.status()[patch].acted == before + 1


@FLATTENS
@pytest.mark.parametrize("name", ["settings", "integer_keys", "adamw_step_lr", "changed_schedule"])
def test_legacy_flattening_works_alone(written_by, name):
    with compat.unpatched(), compat.patched("legacy_flattening"):
        assert outcome(name, written_by("2.1.2") / name)[0] == "right"


@FLATTENS
def test_a_partial_load_restores_the_learning_rate(written_by):
    def rate():
        state = {"run": Run(1, "AdamW", "step").state_dict(), "new": 1}
        planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
        load(state, written_by("2.3.1") / "adamw_step_lr", planner=planner)
        return state["run"]["optim"]["param_groups"][0]["lr"]

    with compat.unpatched():
        assert rate() == (0.05 if TORCH == (2, 4) else 0.025)
    assert rate() == 0.025


@FLATTENS
def test_a_partial_load_reads_an_item_whose_template_gained_a_tensor(written_by):
    state = {"trainer": {"data": {"name": "", "mix": {}, "new": torch.zeros(1)}}}
    load(
        state,
        written_by("2.3.1") / "settings",
        planner=dcp.DefaultLoadPlanner(allow_partial_load=True),
    )
    assert same_as_fixture(
        state["trainer"]["data"], {"name": "wiki", "mix": {"web.v2": 0.7}, "new": torch.zeros(1)}
    )


def test_a_key_that_is_really_missing_still_raises(written_by):
    state = SCENARIOS["settings"](False)
    state["trainer"]["data"]["head"] = torch.zeros(1)
    with refused("Missing key in checkpoint state_dict: trainer.data.", "trainer.data.head"):
        load(state, written_by("2.3.1") / "settings")
    assert state["trainer"]["w"] == 0


def test_the_old_entry_point_and_any_reader(written_by):
    class Relay(dcp.StorageReader):
        pass

    inner = dcp.FileSystemReader(written_by("2.3.1") / "settings")
    for name in dcp.StorageReader.__abstractmethods__:
        setattr(Relay, name, staticmethod(getattr(inner, name)))
    Relay.__abstractmethods__ = frozenset()
    state = SCENARIOS["settings"](False)
    dcp.load_state_dict(state, Relay(), no_dist=True)
    assert same(state, SCENARIOS["settings"](True))


@FLATTENS
def test_whoever_holds_the_old_dict_sees_the_values_but_lists_are_left_alone(written_by):
    stages = [{"epochs": 0}]
    plan = {"stages": stages, "at": 0}
    load({"plan": plan}, written_by("2.3.1") / "changed_schedule")
    assert plan == SCENARIOS["changed_schedule"](True)["plan"]
    assert stages == [{"epochs": 0}]


def test_two_ranks_read_an_old_checkpoint(written_by, two_ranks):
    folder = written_by("2.3.1")
    results = two_ranks(lambda rank: {outcome(name, folder / name) for name in SCENARIOS})
    assert results == [{("right", "")}] * 2


@pytest.mark.skipif(TORCH < (2, 4), reason="the jobs need get_state_dict as of 2.4")
@pytest.mark.parametrize(
    ("writer", "ranks"), [("2.3.1", 2), ("2.6.0", 2), ("2.13.0", 1), ("2.16.0", 2)]
)
def test_real_jobs_continue_with_the_same_losses(written_by, tmp_path, writer, ranks):
    folder = shutil.copytree(written_by(writer) / "job", tmp_path / "job")
    (tmp_path / "sitecustomize.py").write_text("import torchckpt_compat\n")
    torchrun(ranks, ROOT / "tests" / "job.py", "resume", folder, env=environment([tmp_path]))
    uninterrupted = json.loads((folder / "save.json").read_text())
    resumed = json.loads((folder / "resume.json").read_text())
    assert "ddp" in resumed
    assert "dtensor" in resumed or (ranks == 1 and TORCH < (2, 6))
    for kind, losses in resumed.items():
        assert losses == pytest.approx(uninterrupted[kind], rel=1e-4), kind
