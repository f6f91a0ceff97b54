"""Real trainers that save with DCP run unchanged on two ranks, and get no new warning."""

import pytest

from helpers import GLOO_SETTLES, torchrun

pytestmark = pytest.mark.tooling

PRELUDE = """
import pathlib, sys, time, warnings
import torchckpt_compat as compat
import torch
from torch.distributed.fsdp import fully_shard
warnings.simplefilter("error", compat.CompatWarning)
folder = pathlib.Path(sys.argv[1])

def require_acted(*names):
    if torch.distributed.get_rank() == 0:
        assert all(compat.status()[name].acted for name in names), compat.status()
"""

LIGHTNING = """
import lightning
from lightning.pytorch.strategies import ModelParallelStrategy

class Module(lightning.LightningModule):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.net = torch.nn.Linear(4, 4)

    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.1)

def train(seed, epochs, save=False, **options):
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    trainer = lightning.Trainer(
        max_epochs=epochs, accelerator="cpu", devices=2, strategy=strategy, **quiet
    )
    module = Module(seed)
    trainer.fit(module, torch.utils.data.DataLoader(torch.ones(8, 4), 2), **options)
    if save:
        trainer.save_checkpoint(folder / "last")
    return module.net.weight.to_local()

train(0, 1, save=True)
train(0, 2, save=True)
assert torch.equal(train(1, 4, ckpt_path=folder / "last"), train(0, 4))
assert (folder / "last" / "meta.pt").exists()
require_acted("safe_overwrite", "recorded_save", "checked_load", "direct_read", "direct_write")
"""

ACCELERATE = """
import accelerate
from accelerate.utils import fsdp_utils

accelerator = accelerate.Accelerator(cpu=True)
plugin = accelerate.FullyShardedDataParallelPlugin(
    fsdp_version=2, state_dict_type="SHARDED_STATE_DICT"
)
mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))

def start(seed):
    torch.manual_seed(seed)
    model = fully_shard(torch.nn.Linear(4, 4), mesh=mesh)
    return model, torch.optim.AdamW(model.parameters(), 0.1)

def train(model, optimizer):
    model(torch.ones(2, 4)).square().mean().backward()
    optimizer.step(), optimizer.zero_grad()
    return model.weight.to_local().clone()

first, second = start(0), start(1)
for _ in range(2):
    train(*first)
    fsdp_utils.save_fsdp_model(plugin, accelerator, first[0], str(folder))
    fsdp_utils.save_fsdp_optimizer(plugin, accelerator, first[1], first[0], str(folder))
fsdp_utils.load_fsdp_model(plugin, accelerator, second[0], str(folder))
fsdp_utils.load_fsdp_optimizer(plugin, accelerator, second[1], second[0], str(folder))
assert torch.equal(train(*first), train(*second))
require_acted("safe_overwrite", "recorded_save", "checked_load")
"""


@pytest.mark.parametrize("job", [LIGHTNING, ACCELERATE], ids=["lightning", "accelerate"])
def test_an_overwrite_and_a_resume(tmp_path, job):
    (tmp_path / "job.py").write_text(
        f"{PRELUDE}{job}\nprint('resumed')\ntime.sleep({GLOO_SETTLES})"
    )
    assert "resumed" in torchrun(2, tmp_path / "job.py", tmp_path).stdout
