"""The wrapped `torch.save` behaves like the function that it wraps."""

import copy
import functools
import inspect
import io
import pickle
from unittest import mock

import cloudpickle
import pytest
import torch
import wrapt

import torchckpt_compat as compat

from helpers import TORCH
from scenarios import save

STOCK = torch.serialization.save


def protocol(function=None):
    buffer = io.BytesIO()
    (function or torch.save)(1, buffer, _use_new_zipfile_serialization=False)
    return buffer.getvalue()[1]


def closure_wrapper(inner):
    return lambda *args, **kwargs: inner(*args, **kwargs)


def functools_wrapper(inner):
    return functools.wraps(inner)(closure_wrapper(inner))


def wrapt_wrapper(inner):
    return wrapt.FunctionWrapper(inner, lambda wrapped, _, args, kwargs: wrapped(*args, **kwargs))


FOREIGN = pytest.mark.parametrize("wrap", [closure_wrapper, functools_wrapper, wrapt_wrapper])


@pytest.fixture(autouse=True)
def stock_afterwards():
    yield
    torch.save = STOCK


@pytest.mark.parametrize("module", [pickle, cloudpickle])
def test_it_pickles_by_name(module):
    alias = torch.save
    assert alias is not STOCK
    data = module.dumps(alias)
    assert b"torchckpt_compat" not in data
    assert pickle.loads(data) is alias
    assert pickle.loads(module.dumps(STOCK)) is STOCK


def test_it_copies_and_keeps_its_signature():
    assert copy.copy(torch.save) is copy.deepcopy([torch.save])[0] is torch.save
    assert inspect.signature(torch.save) == inspect.signature(STOCK)
    assert (torch.save.__name__, torch.save.__doc__) == ("save", STOCK.__doc__)
    assert STOCK.__module__ == "torch.serialization"


def test_a_kept_alias_does_nothing_while_off_and_still_pickles():
    alias = torch.save
    with compat.unpatched():
        assert protocol(alias) == 2
        assert pickle.loads(pickle.dumps(alias)) is STOCK
    assert protocol(alias) == 5


def test_an_alias_from_before_the_import_bypasses_the_patch():
    assert protocol(STOCK) == 2


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.skipif(TORCH >= (2, 16), reason="TorchScript is gone")
def test_it_compiles_under_torchscript(tmp_path):
    def dump(x: torch.Tensor, path: str):
        torch.save(x, path)

    torch.jit.script(dump)(torch.ones(2), str(tmp_path / "x.pt"))
    assert torch.load(tmp_path / "x.pt", weights_only=False).tolist() == [1, 1]


@pytest.mark.tooling
def test_it_runs_inside_a_compiled_function(tmp_path):
    def step(x):
        torch.save(x + 1, tmp_path / "x.pt")
        return x * 2

    assert torch.compile(step, backend="eager")(torch.ones(1)) == 2
    assert torch.load(tmp_path / "x.pt") == 2


def test_a_mock_is_left_alone():
    with mock.patch("torch.save") as fake, compat.patched():
        assert torch.save is fake
    assert protocol() == 5
    with mock.patch("torch.save"):
        compat.uninstall()
    assert protocol() == 2
    compat.install()
    assert protocol() == 5
    compat.uninstall()
    assert torch.save is STOCK


@FOREIGN
def test_under_a_foreign_wrapper(wrap):
    ours = torch.save
    torch.save = theirs = wrap(ours)
    assert protocol() == 5
    compat.uninstall()
    assert torch.save is theirs
    assert protocol() == 2
    compat.install()
    before = compat.status()["pickle_protocol_5"].acted
    assert protocol() == 5
    assert compat.status()["pickle_protocol_5"].acted == before + 1
    torch.save = ours
    compat.uninstall()
    assert torch.save is STOCK


@FOREIGN
def test_over_a_foreign_wrapper(wrap):
    compat.uninstall()
    torch.save = theirs = wrap(STOCK)
    with compat.patched():
        assert protocol() == 5
    assert torch.save is theirs
    compat.install()
    torch.save = STOCK  # The other library restores what it found, and drops ours too.
    compat.install()
    assert protocol() == 5


def test_a_foreign_wrapper_below_gets_the_callers_arguments():
    compat.uninstall()
    torch.save = functools.partial(STOCK, pickle_module=cloudpickle)
    with compat.patched():
        torch.save(lambda: 3, buffer := io.BytesIO())
    assert torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)() == 3


@FOREIGN
def test_dcp_items_stay_stock_under_a_foreign_wrapper(wrap, tmp_path):
    torch.save = wrap(torch.save)
    before = compat.status()["pickle_protocol_5"].acted
    save({"w": torch.ones(1), "n": 1}, tmp_path)
    assert compat.status()["pickle_protocol_5"].acted == before
