"""Values above 4 GiB, for real. Each test runs in its own process and needs up to 17 GiB."""

import pytest

from helpers import python

pytestmark = pytest.mark.large

VALUES = {
    "bytes": ("b'\\xff' * SIZE", "value.count(b'\\xff') == SIZE"),
    "text": ("'x' * SIZE", "value.count('x') == SIZE"),
    "array": ("np.full(SIZE, 255, 'u1')", "value.shape == (SIZE,) and value.min() == 255"),
}
PRELUDE = """
import numpy as np, pytest, torch, torchckpt_compat as compat
from scenarios import load, save
SIZE = (1 << 32) + 5
allowed = [np.zeros(1).__reduce__()[0], np.ndarray, np.dtype, type(np.dtype('u1'))]
torch.serialization.add_safe_globals(allowed)
"""
CALLS = {
    "torch.save": ("torch.save(state, path)", "torch.load(path, weights_only=True)"),
    "protocol-2": (
        "torch.save(state, path, pickle_protocol=2)",
        "torch.load(path, weights_only=True)",
    ),
    "dcp": ("save(state, path)", "load({'v': None}, path)"),
}


@pytest.fixture
def path(tmp_path):
    yield str(tmp_path / "large")
    for file in filter(lambda file: file.is_file(), tmp_path.rglob("*")):
        file.unlink()


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("kind", VALUES)
def test_a_value_above_4_gib_saves_and_loads(path, kind, call):
    (make, check), (write, read) = VALUES[kind], CALLS[call]
    python(f"{PRELUDE}\npath = {path!r}\nstate = {{'v': {make}}}\n{write}")
    python(f"{PRELUDE}\npath = {path!r}\nvalue = {read}['v']\nassert {check}")


def test_stock_torch_overflows(path):
    python(f"""{PRELUDE}
with compat.unpatched(), pytest.raises(OverflowError):
    torch.save('x' * SIZE, {path!r})
""")


def test_binary_data_that_overflows_only_once_inflated(path):
    python(f"""{PRELUDE}
save({{'v': b'\\xff' * (SIZE // 2)}}, {path!r})
assert load({{'v': None}}, {path!r})['v'].count(b'\\xff') == SIZE // 2
""")


def test_an_atomic_save_above_4_gib(path):
    python(f"""{PRELUDE}
tensor = torch.arange(SIZE // 8 + 1)
compat.save_state_dict_to_disk({{'w': tensor}}, {path!r})
assert torch.equal(compat.load_state_dict_from_disk({path!r})['w'], tensor)
""")


def test_direct_read_and_checksums_of_an_item_above_4_gib(path):
    python(f"""{PRELUDE}
tensor = torch.arange(SIZE // 8 + 1)
save({{'w': tensor}}, {path!r})
with compat.patched('direct_read'):
    assert torch.equal(load({{'w': torch.empty_like(tensor)}}, {path!r})['w'], tensor)
assert compat.status()['direct_read'].acted == compat.status()['direct_write'].acted == 1
with compat.unpatched():
    assert torch.equal(load({{'w': torch.empty_like(tensor)}}, {path!r})['w'], tensor)
assert torch.equal(compat.load_state_dict_from_disk({path!r})['w'], tensor)
""")
