"""What needs a GPU."""

import os

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import torchckpt_compat as compat

from helpers import python
from scenarios import load, same, save

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def model():
    pair = nn.Sequential(nn.Linear(1024, 1024), nn.Linear(1024, 1024)).cuda()
    pair[1].weight = pair[0].weight
    pair.register_buffer("strided", torch.rand(1024, 1024, device="cuda")[::2, ::2])
    return nn.DataParallel(pair, device_ids=[0])


def test_portable_makes_no_copy_on_the_gpu_and_leaves_the_model_there():
    live = model()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.max_memory_allocated()
    module, state = compat.portable([live, live.state_dict()])
    assert torch.cuda.max_memory_allocated() == before
    assert all(tensor.is_cuda for tensor in live.state_dict().values())
    assert module[0].weight is module[1].weight
    assert same(dict(state), {k: v.cpu() for k, v in live.module.state_dict().items()})


def test_portable_save_loads_without_a_gpu(tmp_path):
    with compat.patched("portable_save"):
        torch.save(model().state_dict(), tmp_path / "x.pt")
    code = f"import torch; assert torch.load({str(tmp_path / 'x.pt')!r})['0.weight'].is_cpu"
    python(code, CUDA_VISIBLE_DEVICES="")


@pytest.mark.parametrize("write", [compat.save_state_dict_to_disk, save])
def test_one_call_loads_to_the_cpu_or_into_a_gpu_template(tmp_path, write):
    saved, fresh = model(), model()
    write({"model": saved}, tmp_path / "x")
    assert all(t.is_cpu for t in compat.load_state_dict_from_disk(tmp_path / "x")["model"].values())
    compat.load_state_dict_from_disk(tmp_path / "x", {"model": fresh})
    assert same(fresh.state_dict(), saved.state_dict())


@pytest.mark.parametrize("names", [("speed",), ("speed", "cuda_transfer")])
def test_a_round_trip_beside_stock_torch(tmp_path, names):
    saved, fresh, stock = model(), model(), model()
    before = compat.status()["cuda_transfer"].acted
    with compat.patched(*names):
        load({"model": fresh}, save({"model": saved}, tmp_path))
    with compat.unpatched():
        load({"model": stock}, tmp_path)
    assert same(fresh.state_dict(), saved.state_dict())
    assert same(stock.state_dict(), saved.state_dict())
    assert compat.status()["cuda_transfer"].acted == before + 2 * (len(names) - 1)


@compat.patched("cuda_transfer")
@pytest.mark.parametrize("way", ["save", "threads", "async_save"])
def test_a_save_right_after_a_long_kernel_on_a_side_stream(tmp_path, way):
    weight = torch.zeros(1 << 25, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(2_000_000_000)
        state = {"a": weight.add_(1), "b": weight[::2]}
        if way == "async_save":
            dcp.async_save(state, checkpoint_id=tmp_path).result()
        else:
            save(state, tmp_path, writer_options={"thread_count": 1 + (way == "threads")})
    assert all(tensor.all() for tensor in compat.load_state_dict_from_disk(tmp_path).values())


@compat.patched("cuda_transfer")
def test_a_load_comes_after_queued_work_and_is_done_when_it_returns(tmp_path):
    save({"w": torch.ones(1 << 25)}, tmp_path)
    weight = torch.empty(1 << 25, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(2_000_000_000)
        load({"w": weight.zero_()}, tmp_path)
    assert weight.all()


@compat.patched("cuda_transfer")
def test_a_strided_tensor_gets_no_full_copy_on_the_gpu(tmp_path):
    state = {"w": torch.rand(1 << 14, 1 << 13, device="cuda").t()}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.max_memory_allocated()
    load(state, save(state, tmp_path))
    assert torch.cuda.max_memory_allocated() - before < state["w"].nbytes / 4


def test_a_job_on_the_cpu_creates_no_context(tmp_path):
    code = f"""
        import torch, torchckpt_compat as compat
        from scenarios import load, save
        compat.install("cuda_transfer")
        folder = save({{"w": torch.ones(18)[::2]}}, {str(tmp_path)!r})
        load({{"w": torch.zeros(9).double()}}, folder)
        assert torch.cuda.is_available() and not torch.cuda.is_initialized()
    """
    python(code, CUDA_VISIBLE_DEVICES=os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
