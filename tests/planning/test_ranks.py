"""DCP loads on two real gloo ranks."""

import pickle
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp

import torchckpt_compat as compat

from helpers import TORCH, our_warnings, refused
from ranks import shard, sharded_tensor
from scenarios import load, same, save

FLATTENS = pytest.mark.skipif(TORCH < (2, 4), reason="rank 1's plain values are never written")
FULL = torch.arange(8.0).reshape(4, 2)


@FLATTENS
def test_per_rank_keys_warn_only_about_what_no_rank_read(two_ranks, tmp_path):
    def task(rank):
        save({"loader": {f"rank{rank}": rank + 5, "spare": 1}}, tmp_path)
        state = {"loader": {f"rank{rank}": 0}}
        return our_warnings(lambda: load(state, tmp_path)), state

    (first, state_0), (second, state_1) = two_ranks(task)
    assert (state_0, state_1) == ({"loader": {"rank0": 5}}, {"loader": {"rank1": 6}})
    assert (len(first), second) == (1, [])
    assert "leaves out: loader.spare." in first[0]


@FLATTENS
def test_pipeline_stages_keep_their_own_keys(two_ranks, tmp_path):
    def stage(rank, value):
        own = {f"layer{rank}": torch.full((2,), value)}
        head = {"w": torch.full((1,), value), "n": value} if rank else {}
        return {"model": own, "chunks": [dict(own)], "head": head}

    def task(rank):
        save(stage(rank, rank + 1.0), tmp_path)
        return same(load(stage(rank, 0.0), tmp_path), stage(rank, rank + 1.0))

    assert two_ranks(task) == [True, True]


def test_a_refusal_on_one_rank_leaves_both_templates_untouched(two_ranks, tmp_path):
    def task(rank):
        save({"a": {"h": [torch.ones(1)]}}, tmp_path)
        state = {"a": {"h": [], "gone": torch.zeros(1)} if rank else {"h": []}}
        with refused("a.gone"):
            load(state, tmp_path)
        return state["a"]["h"]

    assert two_ranks(task) == [[], []]


@pytest.mark.skipif(
    sys.version_info < (3, 13) or TORCH > (2, 10), reason="this torch and Python send errors well"
)
def test_an_error_can_travel_between_ranks_on_python_3_13(tmp_path):
    def failure():
        with pytest.raises(dcp.CheckpointException) as caught:
            load({"gone": torch.zeros(1)}, save({"w": FULL}, tmp_path))
        return caught.value.failures[0]

    with compat.unpatched(), pytest.raises(TypeError, match="cannot pickle code"):
        pickle.dumps(failure())
    error, frames = pickle.loads(pickle.dumps(failure()))
    assert "gone" in str(error)
    assert "create_local_plan" in "".join(frames.format())


@pytest.mark.parametrize("make", [shard, sharded_tensor])
def test_a_sharded_tensor_is_never_built_whole(two_ranks, tmp_path, make):
    def task(rank):
        save({"state": {"m": make(FULL), "step": torch.ones(1)}}, tmp_path)
        state = {"state": {}}
        with refused("state.m", "get_state_dict"):
            load(state, tmp_path)
        if TORCH < (2, 4):
            return state, rank == 0
        planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
        return state, "get_state_dict" in str(
            our_warnings(lambda: load(state, tmp_path, planner=planner))
        )

    assert two_ranks(task) == [({"state": {}}, True), ({"state": {}}, False)]


def test_sharded_tensors_in_a_list_that_grew_are_filled_in_place(two_ranks, tmp_path):
    def task(rank):
        save({"q": [shard(FULL), torch.ones(1)]}, tmp_path)
        own = shard(FULL * 0, 1)
        state = load({"q": [own]}, tmp_path)
        return state["q"][0] is own and same(
            [own.to_local(), state["q"][1]], [FULL[:, rank : rank + 1], torch.ones(1)]
        )

    assert two_ranks(task) == [True, True]


def test_meta_tensors_get_their_data(two_ranks, tmp_path):
    def task(rank):
        save({"m": {"w": FULL}, "q": [FULL, FULL]}, tmp_path)
        state = {"m": {"w": FULL.to("meta")}, "q": [FULL.to("meta")]}
        return same(load(state, tmp_path), {"m": {"w": FULL}, "q": [FULL, FULL]})

    assert two_ranks(task) == [True, True]


def test_the_patches_add_no_collective(two_ranks, tmp_path):
    def count(block):
        calls, gather = [], torch.distributed.distributed_c10d._object_to_tensor
        torch.distributed.distributed_c10d._object_to_tensor = lambda *a: (
            calls.append(1) or gather(*a)
        )
        with block:
            load({"h": [torch.zeros(1)]}, tmp_path)
        torch.distributed.distributed_c10d._object_to_tensor = gather
        return len(calls)

    def task(rank):
        save({"h": [torch.ones(1), torch.ones(1)]}, tmp_path)
        return count(compat.patched()) == count(compat.unpatched()) > 0

    assert two_ranks(task) == [True, True]


@FLATTENS
def test_a_subclass_with_plan_data_of_its_own_keeps_the_decisions_across_ranks(two_ranks, tmp_path):
    def task(rank):
        class Tagging(dcp.DefaultLoadPlanner):
            def create_local_plan(self):
                return dcp.LoadPlan(super().create_local_plan().items, planner_data="mine")

            def finish_plan(self, plan):
                assert plan.planner_data == "mine"
                return plan

        save({"m": {"w": torch.ones(1)}, "q": [torch.ones(1)] * 3}, tmp_path)
        state = {"m": {} if rank else {"w": torch.zeros(1)}, "q": [torch.zeros(1)] * (2 - rank)}
        return load(state, tmp_path, planner=Tagging())

    one = torch.ones(1)
    assert same(two_ranks(task), [{"m": {"w": one}, "q": [one] * 3}, {"m": {}, "q": [one]}])


def test_selecting_among_sharded_tensors_in_a_list_still_works(two_ranks, tmp_path):
    def task(rank):
        save({"models": [{"w": shard(FULL), "head": shard(FULL)}]}, tmp_path)
        model = load({"models": [{"w": shard(FULL * 0)}]}, tmp_path)["models"][0]
        return list(model), model["w"].to_local().sum().item()

    assert two_ranks(task) == [(["w"], 6), (["w"], 22)]


@FLATTENS
def test_a_rank_that_gets_rank_0s_old_item_is_told(two_ranks, written_by):
    folder = written_by("2.3.1") / "stateful"

    def task(rank):
        return our_warnings(lambda: load({"clock": {"own" if rank else "tick": 0}}, folder))

    first, (second,) = two_ranks(task)
    assert first == []
    assert "holds rank 0's" in second
