"""What needs a GPU."""

import pytest
import torch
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


def test_direct_read_hands_gpu_tensors_to_torch(tmp_path):
    saved, fresh = model(), model()
    with compat.patched("direct_read"):
        load({"model": fresh}, save({"model": saved}, tmp_path))
    assert same(fresh.state_dict(), saved.state_dict())
