"""Files from another machine or an older script load, and nothing in them runs for that."""

import argparse
import contextlib
import gc
import io
import os
import pathlib
import pickle
import pickletools

import numpy as np
import pytest
import torch
from torch import load as alias_from_before

import torchckpt_compat as compat

from helpers import OLD_FORMAT_IS_SAFE, TORCH, our_warnings

needs_safe_default = pytest.mark.skipif(TORCH < (2, 6), reason="torch trusts a file by default")
needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="the device must be missing")
FORMATS = {
    "usual": {},
    "protocol 2": {"pickle_protocol": 2},
    "protocol 5": {"pickle_protocol": 5},
    **({"old": {"_use_new_zipfile_serialization": False}} if OLD_FORMAT_IS_SAFE else {}),
}
each_format = pytest.mark.parametrize("options", FORMATS.values(), ids=FORMATS)


class Reduces:
    """Pickles as the given call, and the given state."""

    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def saved(value, **options):
    torch.save(value, stream := io.BytesIO(), **options)
    stream.seek(0)
    return stream


def from_device(location, write):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: location)
        write([torch.ones(2), torch.zeros(2)], stream := io.BytesIO())
    return stream.getvalue()


@needs_no_gpu
@pytest.mark.parametrize("location", ["cuda:0", "cuda:3", "xpu:0", "npu:1"])
@pytest.mark.parametrize(("write", "read"), [(torch.save, torch.load), (pickle.dump, pickle.load)])
def test_a_missing_device_gives_the_cpu_and_one_warning(location, write, read):
    data, loaded = from_device(location, write), []
    gc.collect()  # A line warns again only once the tensors of its last load are gone.
    with compat.unpatched("portable_load"), pytest.raises((RuntimeError, AssertionError)):
        read(io.BytesIO(data))
    (message,) = our_warnings(lambda: loaded.extend(read(io.BytesIO(data))))
    assert location in message
    assert [tensor.tolist() for tensor in loaded] == [[1, 1], [0, 0]]


@needs_no_gpu
def test_a_device_that_was_asked_for_is_not_replaced():
    data = from_device("cuda:0", torch.save)
    assert our_warnings(lambda: torch.load(io.BytesIO(data), "cpu")) == []
    for map_location in ("cuda:0", {"cuda:1": "cpu"}):
        with pytest.raises(RuntimeError, match="CUDA"):
            torch.load(io.BytesIO(data), map_location, weights_only=False)


def test_a_device_that_is_there_and_fails_is_not_replaced(monkeypatch):
    def out_of_memory(storage, location):
        raise RuntimeError("out of memory")

    data = from_device("cuda:0", torch.save)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.serialization, "default_restore_location", out_of_memory)
    with pytest.raises(RuntimeError, match="out of memory"):
        torch.load(io.BytesIO(data), weights_only=False)


class Wrapping(torch.Tensor):
    """Has no storage of its own, like a DTensor or a quantized weight."""

    @classmethod
    def __torch_dispatch__(cls, *call, **options):
        raise NotImplementedError


def wrapper_on(device):
    layout = (Wrapping, torch.float32, (2,), (1,), 0, torch.strided, torch.device(device), False)
    return saved(Reduces(torch._utils._rebuild_wrapper_subclass, layout))


@pytest.mark.parametrize("map_location", [None, "cpu", "meta"])
def test_a_wrapper_subclass_loads_as_on_stock_torch(map_location):
    def load():
        tensor = torch.load(wrapper_on("cpu"), map_location, weights_only=False)
        return type(tensor), tensor.device

    assert load() == compat.unpatched()(load)()


@needs_no_gpu
@pytest.mark.skipif(TORCH < (2, 4), reason="torch has no hook for these tensors")
def test_a_wrapper_subclass_of_a_missing_device_goes_to_the_cpu():
    assert torch.load(wrapper_on("cuda:0"), weights_only=False).device.type == "cpu"
    assert torch.load(wrapper_on("cuda:0"), "meta", weights_only=False).device.type == "meta"


@needs_no_gpu
@pytest.mark.skipif(TORCH < (2, 6), reason="torch has no hook for these tensors")
def test_a_tensor_that_names_its_device_itself():
    rebuild = torch._utils._rebuild_device_tensor_from_cpu_tensor
    stream = saved(Reduces(rebuild, (torch.ones(2), torch.float32, "xla:0", False)))
    with pytest.warns(compat.CompatWarning, match="xla:0"):
        assert torch.load(stream).is_cpu


@each_format
@pytest.mark.parametrize("weights_only", [{}, {"weights_only": False}], ids=["bare", "trusting"])
def test_another_systems_path_comes_back_pure(options, weights_only):
    value = [Reduces(pathlib.WindowsPath, ("E:\\", "birds.yaml")), pathlib.Path("/data")]
    with compat.unpatched("portable_load"), pytest.raises(Exception, match="WindowsPath"):
        torch.load(saved(value, **options), **weights_only)
    foreign, own = torch.load(saved(value, **options), **weights_only)
    assert foreign == pathlib.PureWindowsPath("E:/birds.yaml")
    assert type(own) is pathlib.PosixPath


def test_a_programs_own_cure_for_foreign_paths_stays(monkeypatch):
    stream = saved(Reduces(pathlib.WindowsPath, ("birds.yaml",)))
    monkeypatch.setattr(pathlib, "WindowsPath", pathlib.PosixPath)
    assert type(torch.load(stream, weights_only=False)) is pathlib.PosixPath


NUMBERS = [
    np.arange(6).reshape(2, 3),
    np.asfortranarray(np.arange(6.0).reshape(2, 3)),
    np.arange(6, dtype="f2")[::2],
    np.zeros((0, 2), "c8"),
    np.array(True),
    np.float64(0.25),
    np.uint8(3),
]


@needs_safe_default
@each_format
def test_numbers_and_arguments_load_as_they_did_up_to_2_5(options):
    arguments = argparse.Namespace(lr=NUMBERS[-2], inner=argparse.Namespace(), kind=np.dtype("f4"))
    value = {"w": torch.ones(2), "numbers": NUMBERS, "again": NUMBERS[0], "arguments": arguments}
    with compat.unpatched("portable_load"), pytest.raises(pickle.UnpicklingError):
        torch.load(saved(value, **options))
    state = alias_from_before(saved(value, **options))
    assert state["w"].equal(value["w"])
    assert state["arguments"] == arguments
    assert state["again"] is state["numbers"][0]
    assert state["numbers"][1].flags.f_contiguous
    assert state["again"].flags.writeable
    for found, expected in zip(state["numbers"], NUMBERS):
        assert type(found) is type(expected)
        np.testing.assert_array_equal(found, expected, strict=True)


@needs_safe_default
def test_the_second_attempt_restores_no_storage_again():
    seen = []
    torch.load(saved([torch.ones(2), NUMBERS]), lambda storage, place: seen.append(place))
    assert seen == ["cpu"]


@needs_safe_default
@pytest.mark.parametrize("value", [NUMBERS[0], NUMBERS[-1], argparse.Namespace(), pathlib.Path()])
def test_an_explicit_or_forced_weights_only_is_as_strict_as_ever(value, monkeypatch):
    with pytest.raises(pickle.UnpicklingError, match="Unsupported global"):
        torch.load(saved(value), weights_only=True)
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(pickle.UnpicklingError, match="Unsupported global"):
        torch.load(saved(value))


@needs_safe_default
@each_format
@pytest.mark.parametrize(
    "value",
    [
        np.array([None]),
        np.array(["text"]),
        np.zeros(1, "i4,i4"),
        np.datetime64("2020"),
        np.ma.array([1]),
        np.ndarray,
        argparse.Namespace(kind=argparse.Namespace),
        Reduces(np.ndarray, ((1 << 40,),)),
        Reduces(np.dtype, ("f4",)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_whatever_is_more_than_numbers_stays_refused(value, options):
    with pytest.raises(pickle.UnpicklingError, match="Weights only load failed"):
        torch.load(saved([NUMBERS[0], value], **options))


def marker():
    """Leaves the folder `ran` behind if it is ever unpickled."""
    return Reduces(os.makedirs, ("ran", 0o777, True))


def with_attribute(value):
    value.tag = marker()
    return value


RECONSTRUCT, EMPTY, STATE = NUMBERS[0].__reduce__()
SCALAR = NUMBERS[-1].__reduce__()[0]
PLACES = {
    "value": lambda: {"key": marker()},
    "key": lambda: {marker(): 1},
    "set": lambda: {marker()},
    "tensor attribute": lambda: with_attribute(torch.ones(2)),
    "dict attribute": lambda: with_attribute(torch.nn.Linear(1, 1).state_dict()),
    "namespace": lambda: with_attribute(argparse.Namespace()),
    "namespace argument": lambda: Reduces(argparse.Namespace, (marker(),)),
    "namespace slots": lambda: Reduces(argparse.Namespace, (), (None, {"key": marker()})),
    "path": lambda: Reduces(pathlib.PurePosixPath, (marker(),)),
    "object array": lambda: np.array([marker()]),
    "field": lambda: np.array([(1, marker())], "i4,O"),
    "dtype metadata": lambda: np.zeros(1, np.dtype("f4", metadata={"key": marker()})),
    "array class": lambda: Reduces(RECONSTRUCT, (marker(), *EMPTY[1:]), STATE),
    "array data": lambda: Reduces(RECONSTRUCT, EMPTY, (*STATE[:-1], marker())),
    "scalar": lambda: Reduces(SCALAR, (np.dtype("O"), marker())),
}


def assert_runs_only_if_trusted(data):
    for options in ({}, {"weights_only": True}):
        with pytest.raises(pickle.UnpicklingError):
            torch.load(io.BytesIO(data), **options)
        assert not os.path.exists("ran")
    with contextlib.suppress(Exception):
        torch.load(io.BytesIO(data), weights_only=False)
    assert os.path.exists("ran")


@needs_safe_default
@each_format
@pytest.mark.parametrize("where", PLACES)
def test_a_bare_load_runs_no_code_wherever_it_hides(tmp_path, monkeypatch, where, options):
    monkeypatch.chdir(tmp_path)
    assert_runs_only_if_trusted(saved([NUMBERS, PLACES[where]()], **options).getvalue())


@needs_safe_default
@pytest.mark.parametrize("number", [0, 1, 2, 4])
def test_nor_in_the_other_pickles_of_the_old_format(tmp_path, monkeypatch, number):
    monkeypatch.chdir(tmp_path)
    stream = saved(NUMBERS, _use_new_zipfile_serialization=False)
    start = [0, *(list(pickletools.genops(stream))[-1][2] + 1 for _ in range(5))][number]
    hidden = pickle.dumps([NUMBERS[0], marker()], 2)[:-1] + pickle.POP
    data = stream.getvalue()
    assert_runs_only_if_trusted(data[:start] + hidden + data[start + 2 :])


@needs_safe_default
def test_a_big_endian_array_arrives_as_numpy_gives_it():
    value = np.arange(3, dtype=">f4")
    found, trusted = torch.load(saved(value)), torch.load(saved(value), weights_only=False)
    np.testing.assert_array_equal(found, trusted, strict=True)
