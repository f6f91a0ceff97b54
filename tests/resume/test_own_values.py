"""Values that differ between ranks come back to the rank that saved them, with no mark."""

import json
import os
import zipfile
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import torchckpt_compat as compat
from torchckpt_compat import load_state_dict_from_disk as fetch
from torchckpt_compat import save_state_dict_to_disk as store
from torchckpt_compat._cli import main
from torchckpt_compat._dcp import rank_summary

from helpers import TORCH, edit_metadata, flip, our_warnings, refused, unpack
from ranks import Ranks, shard
from scenarios import load, same, save

SAVES = {
    "dcp.save": save,
    "by torch's writer": compat.unpatched("speed")(save),
    "a shard for each item": lambda s, p: save(
        s, p, writer_options={"single_file_per_rank": False}
    ),
    "async_save": lambda state, path: dcp.async_save(state, checkpoint_id=path).result(),
    "one call, folder": lambda state, path: store(state, path, True, "dcp"),
    "one call, file": lambda state, path: store(state, path, True),
}


def state(rank):
    table = torch.zeros(300, 300)
    table[17, 5] = rank
    return {
        "shared": torch.ones(4),
        "model": {"table": table, "bn.running_mean": torch.full((3,), rank + 0.5)},
        "position": 40 + rank,
        "rngs": (torch.arange(50_000) * (rank + 1), f"rank {rank}"),
    }


@pytest.mark.parametrize("call", SAVES)
def test_each_rank_gets_back_what_it_saved(two_ranks, tmp_path, call):
    if call == "async_save" and TORCH < (2, 3):
        pytest.skip("no async_save")

    def task(rank):
        def round_trip():
            for _ in range(2):
                SAVES[call](state(rank), path)
            assert same(fetch(path, state(7)), state(rank))
            assert path.is_file() or same(load(state(7), path), state(rank))

        assert our_warnings(round_trip) == []
        with compat.unpatched(), compat.patched("load_write_back"):
            stock = torch.load(path) if path.is_file() else load(state(7), path)
        assert same(stock, state(0))

    path = tmp_path / "x"
    two_ranks(task)
    assert main(["verify", str(path)]) == 0


def test_stock_torch_keeps_one_ranks_values(two_ranks, tmp_path):
    @compat.unpatched()
    def task(rank):
        return load(state(7), save(state(rank), tmp_path))["model"]["table"].sum()

    first, second = two_ranks(task)
    assert first == second


@pytest.mark.skipif(TORCH < (2, 4), reason="plain values of other ranks are not planned")
def test_shapes_dtypes_and_structure_may_differ_too(two_ranks, tmp_path):
    def own(rank):
        return {
            "ids": torch.arange(2 + rank),
            "scale": torch.ones(1, dtype=(torch.float32, torch.int64)[rank]),
            "last": torch.ones(2) if rank else None,
            "queue": [{"n": n} for n in range(3 - 3 * rank)],
            "best": {"loss": 1} if rank else None,
            "epoch": {} if rank else {"number": 4},
        }

    def task(rank):
        template = {**own(rank), "queue": [], "best": None, "epoch": {"number": 0}}
        template["ids"].zero_()
        expected = {**own(rank), "epoch": {"number": 4}}  # It asks for a key that rank 0 alone had.
        assert same(load(template, save(own(rank), tmp_path)), expected)

    two_ranks(task)


@pytest.mark.skipif(TORCH < (2, 8), reason="no plan caching")
def test_with_plan_caching_as_values_come_to_differ_and_agree_again(two_ranks, tmp_path):
    def task(rank):
        planner = type("Caching", (dcp.DefaultSavePlanner,), {})(enable_plan_caching=True)
        for own in (0, rank, rank + 2, 1):
            save(state(own), tmp_path, planner=planner)
            assert same(load(state(7), tmp_path), state(own))

    two_ranks(task)
    assert len(os.listdir(tmp_path)) == 3


def test_a_planner_that_makes_shards_of_plain_tensors_is_left_alone(two_ranks, tmp_path):
    def task(rank):
        class Sharding(dcp.DefaultSavePlanner):
            def create_local_plan(self):
                return dcp.default_planner.create_default_local_save_plan(
                    {"w": shard(torch.zeros(4))}, True
                )

            def lookup_object(self, index):
                return self.state_dict["w"]

        save(
            {"w": torch.full((2,), 1.0 + rank)},
            tmp_path,
            planner=Sharding(flatten_state_dict=False),
        )

    two_ranks(task)
    assert fetch(tmp_path)["w"].tolist() == [1, 1, 2, 2]


@pytest.mark.parametrize("call", ["dcp.save", "one call, file"])
def test_on_another_number_of_ranks(two_ranks, tmp_path, call, capsys):
    two_ranks(lambda rank: SAVES[call](state(rank), tmp_path / "x"))
    path, without_weights = tmp_path / "x", state(7)
    del without_weights["model"]["table"]
    with pytest.warns(compat.CompatWarning) as caught:
        fetch(path, without_weights)
    assert [str(w.message) for w in caught if "held different" in str(w.message)] == [
        "The 2 ranks that saved the checkpoint held different values under position, rngs. "
        "This load takes rank 0's."
    ]
    for template in (state(7), None):
        with pytest.raises(compat.CheckpointError, match=r"under model\.table, so.*strict=False"):
            fetch(path, template)
        with pytest.warns(compat.CompatWarning, match="takes rank 0's"):
            assert same(fetch(path, template, strict=False), state(0))
    assert main(["convert", str(path), str(tmp_path / "y.pt")]) == 2
    assert main(["convert", str(path), str(tmp_path / "y.pt"), "--first-rank"]) == 0
    capsys.readouterr()
    main(["inspect", str(path), "--json"])
    differing = json.loads(capsys.readouterr().out)["differs_between_ranks"]
    assert differing == ["model.table", "model.bn.running_mean", "position", "rngs"]


def test_check_resume_foresees_the_refusal(two_ranks, tmp_path):
    def check(rank):
        return compat.check_resume(tmp_path, state(7)).refusal

    two_ranks(lambda rank: save(state(rank), tmp_path))
    assert two_ranks(check) == [None, None]
    edit_metadata(tmp_path, lambda metadata: metadata.torchckpt_compat_ranks.update(size=3))
    assert "under model.table" in two_ranks(check)[0]


def test_check_resume_reports_a_damaged_index_of_the_ranks_values(two_ranks, tmp_path):
    two_ranks(lambda rank: store({"position": rank}, tmp_path / "x.pt"))
    flip(tmp_path / "x.pt", b'{"size": 2, "values"')
    assert "ranks.json" in compat.check_resume(tmp_path / "x.pt", {"position": 0}).refusal


def test_dcp_load_on_another_number_of_ranks(two_ranks, tmp_path):
    two_ranks(lambda rank: save(state(rank), tmp_path))
    with refused("model.table", "allow_partial_load", kind=compat.CheckpointError):
        load(template := state(7), tmp_path)
    assert same(template, state(7))
    if TORCH >= (2, 4):
        with pytest.warns(compat.CompatWarning, match="takes rank 0's"):
            load(template, tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
        assert same(template, state(0))


def test_batch_norm_under_ddp_needs_no_warning(two_ranks, tmp_path):
    def trained(rank):
        model = nn.BatchNorm1d(2)
        model(torch.arange(8.0).view(4, 2) * (rank + 1))
        return model.state_dict()

    def task(rank):
        saves = [lambda: save(trained(rank), tmp_path / "x")]
        saves += [lambda: store(trained(rank), tmp_path / "y", save_format="safetensors")]
        return list(map(our_warnings, saves))

    assert two_ranks(task) == [[[], []]] * 2
    template = trained(5)
    assert our_warnings(lambda: load(template, tmp_path / "x")) == []
    assert same(template, trained(0))


def test_safetensors_points_to_a_folder(two_ranks, tmp_path):
    def task(rank):
        with pytest.raises(ValueError, match=r'under table, .*save_format="dcp"'):
            store(state(rank)["model"], tmp_path / "x", save_format="safetensors")

    two_ranks(task)
    assert os.listdir(tmp_path) == []


def test_another_ranks_value_is_checked(two_ranks, tmp_path, capsys):
    def task(rank):
        save(state(rank), tmp_path)
        if rank:
            flip(tmp_path / "__1_0.distcp", b"rank 1")
        dist.barrier()
        with refused("__1_0.distcp, key rngs", kind=compat.DamagedCheckpointError):
            load(state(7), tmp_path)

    two_ranks(task)
    assert main(["verify", str(tmp_path)]) == 1
    assert "rngs of rank 1" in capsys.readouterr().out


def test_a_key_that_a_tool_has_pointed_elsewhere_loads_as_edited(two_ranks, tmp_path):
    def point_to_b(metadata):
        places = {index.fqn: index for index in metadata.storage_data}
        metadata.storage_data[places["a"]] = metadata.storage_data[places["b"]]

    two_ranks(lambda rank: save({"a": torch.tensor(rank), "b": torch.tensor(9)}, tmp_path))
    edit_metadata(tmp_path, point_to_b)
    assert two_ranks(lambda rank: load({"a": torch.tensor(0)}, tmp_path)["a"]) == [9, 9]


def test_equal_values_are_stored_once(two_ranks, tmp_path):
    two_ranks(lambda rank: store({"w": torch.ones(9), "s": set("abcdef")}, tmp_path / "x"))
    assert not any("torchckpt" in name for name in zipfile.ZipFile(tmp_path / "x").namelist())


def test_the_sums_for_a_gpu_notice_any_change():
    """They are plain torch operations, so they run on the CPU here."""
    values = torch.arange(63, dtype=torch.int8)
    variants = [values, values.flip(0), values[1:], values.roll(4), values.view(7, 9).t()]
    variants += [values.index_fill(0, torch.tensor(at), -1) for at in range(63)]
    assert len(set(map(rank_summary.weighted_sums, variants))) == len(variants)
    assert rank_summary.weighted_sums(values[1:]) == rank_summary.weighted_sums(values[1:].clone())


@pytest.mark.parametrize("name", ["own", "own.pt"])
def test_what_release_0_3_0_stored_opens(two_ranks, tmp_path, name):
    path = unpack("format-1-ranks", tmp_path) / name

    def task(rank):
        template = {"same": 0, "position": 0, "ids": torch.zeros(2 + rank).long(), "seen": []}
        expected = {"same": 1, "position": 40 + rank, "ids": torch.arange(2 + rank)}
        assert same(fetch(path, template), {**expected, "seen": [{"n": 1}] * rank})

    two_ranks(task)


def on_own_mesh(tensor, meshes):
    """A DTensor over the one of `meshes` that has this rank. Every rank must make them all."""
    from torch.distributed._tensor import DeviceMesh, DTensor, Shard

    mesh = DeviceMesh("cpu", meshes, mesh_dim_names=("stage", "shard"))["shard"]
    local = tensor.chunk(mesh.size())[mesh.get_coordinate()[0]].clone()
    return DTensor.from_local(local, mesh, [Shard(0)], run_check=False)


@pytest.mark.skipif(TORCH < (2, 3), reason="no sub-meshes")
@pytest.mark.parametrize("meshes", [[[0], [1]], [[0, 1], [2, 3]]], ids=["two ranks", "four"])
def test_sharded_stages_may_share_a_key(two_ranks, tmp_path, tmp_path_factory, meshes):
    def stage(rank, scale):
        number = rank // len(meshes[0])
        values = {
            "weight": torch.arange(8.0).view(4, 2) + number,
            "wider": torch.arange(4.0 * (1 + number)),
            "shared": torch.arange(4.0),
        }
        return {key: on_own_mesh(value * scale, meshes) for key, value in values.items()}

    def local(values):
        return {key: value.to_local() for key, value in values.items()}

    def task(rank):
        saved = stage(rank, 1)
        with compat.unpatched():
            path = save({"weight": saved["weight"]}, tmp_path / "stock")
            stock = load({"weight": stage(rank, 0)["weight"]}, path)
        for _ in range(2):
            save(saved, tmp_path / "x")
        assert same(local(load(stage(rank, 0), tmp_path / "x")), local(saved))
        assert same(local(fetch(tmp_path / "x", stage(rank, 0))), local(saved))
        mixed = {"weight": shard(torch.zeros(4, 2))}
        for read in (load, lambda template, path: fetch(path, template)) * (len(meshes[0]) > 1):
            with pytest.raises(BaseException, match="different tensors under weight"):
                read(mixed, tmp_path / "x")
        return same(local(stock)["weight"], local(saved)["weight"])

    if len(meshes[0]) == 1:
        assert not all(two_ranks(task))
    else:
        four = Ranks(4, tmp_path_factory)
        assert not all(four.run(task))
        four.stop()
    assert main(["verify", str(tmp_path / "x")]) == 0
    with pytest.raises(compat.CheckpointError, match="weight, so no one value is right"):
        fetch(tmp_path / "x")
    with compat.unpatched():
        first = load({"weight": torch.zeros(4, 2)}, tmp_path / "x")
    assert same(first["weight"], torch.arange(8.0).view(4, 2))


@pytest.mark.skipif(TORCH < (2, 7), reason="dcp.load has no no_dist")
def test_a_rank_that_loads_alone_gets_its_own_values(two_ranks, tmp_path):
    def task(rank):
        assert same(load(state(7), save(state(rank), tmp_path), no_dist=True), state(rank))

    two_ranks(task)


@pytest.mark.skipif(TORCH < (2, 3), reason="no sub-meshes")
def test_a_planner_may_join_the_tensors_of_two_meshes(two_ranks, tmp_path):
    def task(rank):
        class Joining(dcp.DefaultSavePlanner):
            def create_local_plan(self):
                (item,), corner = super().create_local_plan().items, torch.Size([2 * rank])
                chunk = replace(item.tensor_data.chunk, offsets=corner)
                data = replace(item.tensor_data, chunk=chunk, size=torch.Size([4]))
                item = replace(item, index=replace(item.index, offset=corner), tensor_data=data)
                return replace(self.plan, items=[item])

            def lookup_object(self, index):
                return self.state_dict[index.fqn].to_local()

        expert = on_own_mesh(torch.full((2,), rank + 1.0), [[0], [1]])
        save({"w": expert}, tmp_path, planner=Joining())

    two_ranks(task)
    assert fetch(tmp_path)["w"].tolist() == [1, 1, 2, 2]
