"""Hugging Face folders and safetensors, beside the real libraries."""

import itertools
import json
import os

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import torchckpt_compat as compat
from torchckpt_compat import _cli
from torchckpt_compat import load_state_dict_from_disk as fetch
from torchckpt_compat import save_state_dict_to_disk as store
from torchckpt_compat._cli import main
from torchckpt_compat._formats.safetensors_file import DTYPES

from helpers import TORCH, flip, our_warnings
from ranks import shard
from scenarios import same, save

WEIGHTS = {name: torch.full((100,), float(n)) for n, name in enumerate("abc")}


def cli(*arguments):
    return main(list(map(str, arguments)))


def sharded_folder(folder, suffix="safetensors"):
    folder.mkdir(exist_ok=True)
    stem, write = (
        ("model", safetensors.torch.save_file) if suffix != "bin" else ("pytorch_model", torch.save)
    )
    files = {key: f"{stem}-0000{n}-of-00003.{suffix}" for n, key in enumerate(WEIGHTS, 1)}
    for key, name in files.items():
        write({key: WEIGHTS[key]}, str(folder / name))
    index = folder / f"{stem}.{suffix}.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "config.json").write_text("{}")
    return index


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_shards_with_their_index_are_one_checkpoint(tmp_path, suffix, capsys):
    index = sharded_folder(tmp_path / "blobs", suffix)
    (tmp_path / "snapshot").mkdir()
    for file in (tmp_path / "blobs").iterdir():  # As in the hub's cache.
        (tmp_path / "snapshot" / file.name).symlink_to(file)
    for path in (index, index.parent, tmp_path / "snapshot"):
        assert same(fetch(path), WEIGHTS)
        assert same(fetch(path, {"c": torch.zeros(100)}), {"c": WEIGHTS["c"]})
    assert cli("convert", index.parent, tmp_path / "x.pt") == 0
    assert "left behind: config.json" in capsys.readouterr().err
    assert [cli("diff", index, tmp_path / "x.pt"), cli("verify", index), cli("inspect", index)] == [
        0
    ] * 3


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_as_windows_saves_it(tmp_path, encoding):
    index = sharded_folder(tmp_path)
    index.write_bytes(index.read_text().encode(encoding))
    assert same(fetch(tmp_path), WEIGHTS)


def test_a_slip_in_an_edited_index_is_named_with_its_place(tmp_path):
    index = sharded_folder(tmp_path)
    index.write_text(index.read_text().removesuffix("}") + ",}")
    with pytest.raises(compat.DamagedCheckpointError, match=r"not valid JSON.*line 1 column"):
        fetch(tmp_path)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gone.safetensors", "gone.safetensors, key b: the file is missing"),
        ("model-00001-of-00003.safetensors", "key b: the file lacks it"),
        ("../outside.safetensors", "outside the folder"),
        ("/etc/hostname", "outside the folder"),
        (7, "outside the folder"),
    ],
)
def test_a_wrong_index_is_damage(tmp_path, name, words):
    index = sharded_folder(tmp_path / "x")
    safetensors.torch.save_file({"b": WEIGHTS["b"]}, str(tmp_path / "outside.safetensors"))
    files = json.loads(index.read_text())["weight_map"] | {"b": name}
    index.write_text(json.dumps({"weight_map": files}))
    with pytest.raises(compat.DamagedCheckpointError, match=words):
        fetch(index.parent)
    assert cli("verify", index.parent) == 1
    index.unlink()
    with pytest.raises(compat.DamagedCheckpointError, match="no index"):
        fetch(index.parent)


@pytest.mark.skipif(TORCH < (2, 9), reason="no writer of slices")
def test_the_slices_of_torchs_own_writer_are_put_together(two_ranks, tmp_path):
    whole = torch.arange(12.0).view(3, 4)

    def task(rank):
        writer = dcp.HuggingFaceStorageWriter(str(tmp_path), save_distributed=True)
        dcp.save({"w": shard(whole), "same": torch.ones(2)}, storage_writer=writer)
        return fetch(tmp_path, {"w": shard(whole * 0, 1)})["w"].to_local()

    assert same(two_ranks(task), list(whole.chunk(2, 1)))
    first, second = sorted(tmp_path.glob("*.safetensors"))
    assert all(torch.equal(fetch(path)["w"], whole) for path in (tmp_path, first, second))
    first.unlink()
    with pytest.raises(compat.DamagedCheckpointError, match="a rank's file is missing"):
        fetch(tmp_path)
    with pytest.raises(compat.CheckpointError, match="one rank's slices"):
        fetch(second.rename(tmp_path / "renamed.safetensors"))


@pytest.mark.parametrize("name", [name for name in DTYPES.values() if hasattr(torch, name)])
def test_every_dtype_in_both_directions(tmp_path, name):
    bits = torch.arange(48, dtype=torch.uint8).view(3, 16) % (2 if name == "bool" else 64)
    state = {"w": bits.view(getattr(torch, name))}
    try:
        safetensors.torch.save_file(state, str(tmp_path / "theirs"))
        safetensors.torch.load_file(str(tmp_path / "theirs"))
    except (KeyError, safetensors.SafetensorError):
        pytest.skip("the installed safetensors and torch do not share it")
    store(state, tmp_path / "ours", save_format="safetensors")
    for found in (fetch(tmp_path / "theirs"), safetensors.torch.load_file(str(tmp_path / "ours"))):
        assert found["w"].dtype == state["w"].dtype
        assert torch.equal(found["w"].view(torch.uint8), bits)


def test_convert_selects_renames_casts_and_stores_a_tie_once(tmp_path):
    weights = {
        "module.embed": WEIGHTS["b"],
        "module.body.w": WEIGHTS["c"],
        "module.ids": torch.arange(9),
    }
    torch.save(
        {"run": {"model": weights | {"module.head": WEIGHTS["b"]}}, "step": 1}, tmp_path / "a.pt"
    )
    base = "convert", tmp_path / "a.pt", tmp_path / "hf", "--to", "huggingface"
    assert cli(*base) == 2
    rule = "--rename", "run.model.module.body=run.model.module.trunk"
    assert (
        cli(
            *base,
            "--select",
            "run.model",
            *rule,
            "--portable",
            "--dtype",
            "BF16",
            "--max-shard-size",
            "0.3 kB",
        )
        == 0
    )
    index = json.loads((tmp_path / "hf" / "model.safetensors.index.json").read_text())
    assert index["metadata"] == {"total_size": 472, "head": "embed"}
    assert sorted(set(index["weight_map"].values())) == [
        f"model-0000{n}-of-00002.safetensors" for n in (1, 2)
    ]
    expected = {
        "embed": WEIGHTS["b"].bfloat16(),
        "trunk.w": WEIGHTS["c"].bfloat16(),
        "ids": torch.arange(9),
    }
    assert same(fetch(tmp_path / "hf"), {**expected, "head": expected["embed"]})
    assert cli(*base, "--select", "run.model") == 2  # It would overwrite.


@pytest.mark.parametrize(("old", "new"), list(itertools.product(["400", "5GB"], repeat=2)))
@pytest.mark.filterwarnings("ignore:.*fork")
def test_an_overwrite_that_dies_at_any_step_leaves_whole_weights(tmp_path, old, new):
    def convert(name, size):
        flags = "--to", "huggingface", "--max-shard-size", size, "--overwrite"
        return cli("convert", tmp_path / name, tmp_path / "hf", *flags)

    def dies_at(victim, calls):
        for name in ("replace", "unlink"):
            real = getattr(os, name)
            setattr(
                os,
                name,
                lambda *a, real=real, **k: os._exit(1) if next(calls) == victim else real(*a, **k),
            )

    newer = {key: tensor + 9 for key, tensor in WEIGHTS.items()}
    torch.save(WEIGHTS, tmp_path / "old"), torch.save(newer, tmp_path / "new")
    for victim in itertools.count():
        assert convert("old", old) == 0
        if (child := os.fork()) == 0:
            dies_at(victim, itertools.count())
            os._exit(convert("new", new))
        has_ended = os.waitpid(child, 0)[1] == 0
        assert same(fetch(tmp_path / "hf"), newer) or (
            not has_ended and same(fetch(tmp_path / "hf"), WEIGHTS)
        )
        if has_ended:
            break
    names = [name for name in os.listdir(tmp_path / "hf") if not name.startswith(".")]
    assert victim > 0
    assert len(names) == (4 if new == "400" else 1)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("5GB", 5 * 10**9),
        (" 1.5 gib ", 3 << 29),
        ("500M", 5 * 10**8),
        ("2\u00a0kB", 2000),
        ("1_000", 1000),
    ],
)
def test_sizes_as_people_type_them(text, size):
    assert _cli.parse_size(text) == size


@pytest.mark.parametrize("text", ["1,5GB", "0", "-1GB", "GB", "5 pounds"])
def test_a_size_that_is_unclear_is_refused(text):
    with pytest.raises(Exception, match="expected a size"):
        _cli.parse_size(text)


def test_a_torch_file_under_a_safetensors_name_warns(tmp_path):
    (message,) = our_warnings(lambda: store(WEIGHTS, tmp_path / "model.safetensors"))
    assert "is written as a torch file" in message
    (message,) = our_warnings(lambda: torch.save(WEIGHTS, tmp_path / "other.safetensors"))
    assert "is written as a torch file" in message


def test_verify_checks_the_torch_files_beside_a_checkpoint(tmp_path, capsys):
    torch.save({"note": "some text to damage"}, save(WEIGHTS, tmp_path) / "meta.pt")
    (tmp_path / "tokens.bin").write_bytes(b"not torch's")
    assert (cli("verify", tmp_path), "Also checked: meta.pt\n" in capsys.readouterr().out) == (
        0,
        True,
    )
    flip(tmp_path / "meta.pt", b"text to damage")
    assert (cli("verify", tmp_path), "meta.pt" in capsys.readouterr().out) == (1, True)


@pytest.mark.tooling
def test_from_transformers_to_fsdp2_and_back(two_ranks, tmp_path):
    import transformers

    config = transformers.GPT2Config(n_layer=2, n_head=2, n_embd=16, vocab_size=51, n_positions=8)
    original, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([[1, 2, 3]])
    original.save_pretrained(tmp_path / "hub", max_shard_size="8KB")
    assert len(list((tmp_path / "hub").glob("*.safetensors"))) > 2

    def task(rank):
        from torch.distributed.checkpoint.state_dict import get_model_state_dict
        from torch.distributed.fsdp import fully_shard

        model = transformers.GPT2LMHeadModel(config).eval()
        fully_shard(model, mesh=torch.distributed.device_mesh.init_device_mesh("cpu", (2,)))
        assert our_warnings(lambda: fetch(tmp_path / "hub", model)) == []
        dcp.save({"model": get_model_state_dict(model)}, checkpoint_id=tmp_path / "run")
        return model(tokens).logits.detach().clone()

    assert same(two_ranks(task), [original(tokens).logits] * 2)
    config.save_pretrained(tmp_path / "out")
    flags = "--to", "huggingface", "--select", "model", "--max-shard-size", "8KB"
    assert cli("convert", tmp_path / "run", tmp_path / "out", *flags) == 0
    converted = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "out")
    assert torch.equal(converted(tokens).logits, original(tokens).logits)


def test_convert_never_removes_its_source_or_another_download(tmp_path):
    index, to = sharded_folder(tmp_path / "hf"), ("--to", "huggingface")
    folder, first = index.parent, index.with_name("model-00001-of-00003.safetensors")
    torch.save(WEIGHTS, tmp_path / "x.pt")
    assert cli("convert", first, folder, *to, "--overwrite") == 2
    assert cli("convert", folder, first, "--overwrite") == 2
    assert cli("convert", tmp_path / "x.pt", folder, "--overwrite") == 2
    assert same(fetch(folder), WEIGHTS)
    index.unlink()
    assert (cli("convert", tmp_path / "x.pt", folder, *to), first.exists()) == (2, True)


@pytest.mark.parametrize("size", ["5GB", "1"])
def test_a_tie_that_convert_stored_once_comes_back(tmp_path, size):
    z = torch.tensor([1j])
    torch.save({"a": WEIGHTS["a"], "b": WEIGHTS["a"], "z": z, "conj": z.conj()}, tmp_path / "x.pt")
    flags = "--to", "huggingface", "--max-shard-size", size
    assert cli("convert", tmp_path / "x.pt", tmp_path / "hf", *flags) == 0
    assert cli("diff", tmp_path / "x.pt", tmp_path / "hf") == 0


@pytest.mark.skipif(TORCH < (2, 9), reason="no offsets in the files")
def test_ranks_that_wrote_over_each_others_file_are_noticed(two_ranks, tmp_path):
    def task(rank):
        class LastIsRank0(dcp.HuggingFaceStorageWriter):
            def write_data(self, plan, planner):
                for turn in (1, 0):
                    if turn == rank:
                        written = super().write_data(plan, planner)
                    torch.distributed.barrier()
                return written

        dcp.save({"w": shard(torch.ones(4, 4))}, storage_writer=LastIsRank0(str(tmp_path / "x")))

    two_ranks(task)
    with pytest.raises(compat.DamagedCheckpointError, match="a rank's part"):
        fetch(tmp_path / "x")
    dcp.save(WEIGHTS, storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path / "whole")))
    assert same(fetch(tmp_path / "whole"), WEIGHTS)


def test_dtype_leaves_step_counts_and_a_rule_may_repeat_the_selected_name(tmp_path):
    state = {"model.a": WEIGHTS["a"], "state": {0: {"step": torch.tensor(1001.0)}}}
    torch.save({"model": state}, tmp_path / "x.pt")
    flags = "--select", "model", "--rename", "model.a=model.z", "--dtype", "bf16"
    assert cli("convert", tmp_path / "x.pt", tmp_path / "y.pt", *flags) == 0
    assert same(
        fetch(tmp_path / "y.pt"), {"model.z": WEIGHTS["a"].bfloat16(), "state": state["state"]}
    )
