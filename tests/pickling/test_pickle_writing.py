"""`pickle_protocol_5` and `large_pickles`, at sizes that fit any machine."""

import gc
import importlib
import io
import pickle
import pickletools
import threading
import warnings
import zipfile
from collections import Counter, OrderedDict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given

import torchckpt_compat as compat
from torchckpt_compat._pickling import writer

import strategies
from helpers import OLD_FORMAT_IS_SAFE, TORCH
from scenarios import Run, load, same, save

MIB = 1 << 20
FORMATS = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "old"])
pytestmark = pytest.mark.filterwarnings("ignore:Detected pickle protocol")


def saved(value, *args, zipped=True, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer, *args, _use_new_zipfile_serialization=zipped, **options)
    return buffer.getvalue()


def loaded(data, weights_only=False):
    is_possible = OLD_FORMAT_IS_SAFE or data.startswith(b"PK")
    return torch.load(io.BytesIO(data), weights_only=weights_only and is_possible)


def opcodes(data):
    """The object's pickle, as (name, argument) pairs."""
    if data.startswith(b"PK"):
        archive = zipfile.ZipFile(io.BytesIO(data))
        stream = archive.open(next(n for n in archive.namelist() if n.endswith("data.pkl")))
        stream = io.BytesIO(stream.read())
    else:
        stream = io.BytesIO(data)
        for _ in range(3):
            pickle.load(stream)
    return [(op.name, argument) for op, argument, _ in pickletools.genops(stream)]


def is_native(data):
    return "MEMOIZE" in dict(opcodes(data))


@pytest.fixture
def small_limits(monkeypatch):
    """Scales the 64 MiB and 4 GiB limits down. test_large.py meets the real ones."""
    monkeypatch.setattr(writer, "NATIVE_FROM", MIB)
    monkeypatch.setattr(writer, "OVERFLOW_FROM", MIB)


class Overflows:
    """Fails as 3 GiB of binary data does: only while it is being pickled."""

    def __reduce_ex__(self, protocol):
        if protocol < 4:
            raise OverflowError("cannot serialize a string larger than 4GiB")
        return str, ("fitted",)


class Pipe(io.RawIOBase):
    def __init__(self):
        self.data = bytearray()

    def write(self, chunk):
        self.data += chunk
        return len(chunk)


@FORMATS
def test_an_ordinary_save_is_protocol_5_that_stock_torch_reads_safely(zipped):
    state = Run(2, "Adam", "step").state_dict()
    data = saved(state, zipped=zipped)
    assert opcodes(data)[0] == ("PROTO", 5)
    with compat.unpatched():
        assert opcodes(data)[1:] == opcodes(saved(state, zipped=zipped))[1:]
        assert same(loaded(data, weights_only=True), state)
        with pytest.raises(pickle.UnpicklingError, match="Unsupported operand 149"):
            loaded(saved(state, pickle_protocol=5), weights_only=True)


@given(strategies.data)
def test_stock_torch_reads_an_ordinary_save_whenever_it_reads_its_own(value):
    data = saved(value)
    with compat.unpatched():
        assert loaded(data) == value
        try:
            loaded(saved(value), weights_only=True)
        except pickle.UnpicklingError:
            return
        assert loaded(data, weights_only=True) == value


@FORMATS
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_an_explicit_protocol_gives_stocks_bytes(zipped, protocol):
    value = {"w": torch.ones(2), "s": {1}, "a": np.arange(3), "b": b"\xff", "c": Counter("ab")}
    ours = saved(value, pickle_protocol=protocol, zipped=zipped)
    assert saved(value, pickle, protocol, zipped=zipped) == ours
    with compat.unpatched():
        assert opcodes(saved(value, pickle_protocol=protocol, zipped=zipped)) == opcodes(ours)


@pytest.mark.skipif(TORCH < (2, 2), reason="every file gets a random id")
def test_with_protocol_5_off_files_are_stocks_byte_for_byte(tmp_path):
    value, files = {"run": Run(1, "Adam").state_dict(), "s": {1}, "a": np.ones(3)}, []
    for block in (compat.unpatched(), compat.unpatched("pickle_protocol_5")):
        with block:
            torch.save(value, tmp_path / "x.pt")
        files.append((tmp_path / "x.pt").read_bytes())
    assert files[0] == files[1]


def test_torchs_own_calls_stay_on_protocol_2(tmp_path):
    save({"w": torch.ones(2), "n": 3}, tmp_path)
    assert b"\x80\x05" not in next(tmp_path.glob("*.distcp")).read_bytes()[:200]
    assert b"\x80\x02\x8a\x0a" in pickle.dumps(torch.ones(1))


@FORMATS
@pytest.mark.parametrize(
    "value",
    [
        b"\xff" * MIB,
        bytearray(MIB),
        "é" * (MIB // 2),
        [bytes([i]) * (MIB // 8) for i in range(9)],
        [str(i).zfill(100) for i in range(11_000)],
    ],
    ids=["bytes", "bytearray", "text", "many-bytes", "many-texts"],
)
def test_much_data_gets_protocol_5s_own_opcodes_and_one_warning(small_limits, value, zipped):
    with pytest.warns(compat.CompatWarning, match="weights_only=False") as caught:
        data = saved({"w": torch.ones(2), "v": value}, zipped=zipped)
    assert [warning.filename for warning in caught] == [__file__]
    assert is_native(data)
    assert len(data) < 1.2 * MIB
    assert same(loaded(data, weights_only=True), {"w": torch.ones(2), "v": value})


@pytest.mark.parametrize(
    "value",
    [torch.zeros(MIB), [b"x" * (MIB // 2)] * 9, np.zeros(MIB - 999, "u1"), bytearray(MIB - 999)],
    ids=["tensor", "repeated", "array", "bytearray"],
)
def test_data_is_counted_once_and_tensors_not_at_all(small_limits, value):
    assert not is_native(saved(value))


def test_the_real_threshold_is_64_mib():
    assert not is_native(saved("x" * (64 * MIB - 1)))
    with pytest.warns(compat.CompatWarning):
        assert is_native(saved("x" * (64 * MIB)))


@pytest.mark.filterwarnings("ignore:This checkpoint holds")
@pytest.mark.parametrize(
    "array",
    [
        np.arange(MIB).reshape(1024, -1),
        np.asfortranarray(np.arange(MIB).reshape(1024, -1)),
        np.arange(MIB).reshape(1024, -1)[::2, 1::3],
        np.arange(MIB).astype(">i4"),
        np.arange(MIB).astype("datetime64[s]"),
        np.ones(MIB // 4, dtype=[("a", "i2"), ("b", "f4")]),
    ],
    ids=["c", "fortran", "strided", "big-endian", "dates", "records"],
)
def test_large_arrays_need_only_the_globals_of_protocol_2(small_limits, array):
    data = saved([array, array])
    assert b"_frombuffer" not in data
    first, second = loaded(data)
    assert first is second
    assert first.flags.writeable
    assert first.flags.f_contiguous == array.flags.f_contiguous
    assert first.dtype == pickle.loads(pickle.dumps(array, 2)).dtype
    assert np.array_equal(first, array)


@pytest.mark.filterwarnings("ignore:This checkpoint holds")
@FORMATS
@pytest.mark.parametrize("options", [{}, {"pickle_protocol": 2}])
@pytest.mark.parametrize("name", ["pickle", "cloudpickle", "dill", "ray.cloudpickle"])
def test_each_pickle_module_writes_once_into_an_unseekable_stream(
    small_limits, name, options, zipped
):
    module = pytest.importorskip(name) if name.startswith("ray") else importlib.import_module(name)
    extra = len if module is pickle else lambda text: len(text)
    for size in (10, MIB):
        value = {"w": torch.ones(3), "f": extra, "set": {1}, "a": np.ones(size, "u1")}
        torch.save(value, pipe := Pipe(), module, _use_new_zipfile_serialization=zipped, **options)
        assert opcodes(bytes(pipe.data))[0][1] == (2 if options and size == 10 else 5)
        assert len(pipe.data) < size + 6000
        back = loaded(pipe.data)
        assert (back["f"]("ab"), back["set"], back["a"].sum(), back["w"].sum()) == (2, {1}, size, 3)


class MakesTensors:
    def __reduce__(self):
        return OrderedDict, ([("w", torch.ones(MIB // 4))],)


@FORMATS
def test_tensors_made_during_the_first_attempt_are_not_written(zipped):
    with pytest.warns(compat.CompatWarning):
        data = saved([MakesTensors(), Overflows()], zipped=zipped)
    assert len(data) < 1.1 * MIB
    assert loaded(data)[1] == "fitted"


def test_an_overflow_is_retried_for_an_explicit_protocol():
    with compat.unpatched("large_pickles"), pytest.raises(OverflowError):
        saved(Overflows(), pickle_protocol=2)
    with pytest.warns(compat.CompatWarning, match="too large for protocol 2"):
        assert loaded(saved(Overflows(), pickle_protocol=2)) == "fitted"


def test_an_overflow_is_retried_for_a_dcp_value(tmp_path):
    with compat.unpatched(), pytest.raises(dcp.CheckpointException, match="4GiB"):
        save({"v": Overflows()}, tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("error", compat.CompatWarning)
        save({"v": Overflows()}, tmp_path)
    assert load({"v": 0}, tmp_path) == {"v": "fitted"}


@pytest.mark.skipif(TORCH < (2, 4), reason="needs async_save without a process group")
def test_an_async_save_keeps_the_patch_after_its_block_has_ended(tmp_path):
    class Slow(dcp.FileSystemWriter):
        def write_data(self, *args):
            ended.wait()
            return super().write_data(*args)

    ended = threading.Event()
    compat.uninstall()
    with compat.patched():
        future = dcp.async_save({"v": compat.opaque(Lazy())}, storage_writer=Slow(tmp_path))
    ended.set()
    future.result()
    assert load({"v": 0}, tmp_path) == {"v": "fitted"}


class Lazy(Overflows):
    def __deepcopy__(self, memo):
        return self


def test_keywords_and_errors_are_torchs(tmp_path):
    torch.save(obj=[1], f=tmp_path / "é.pt")
    assert torch.load(tmp_path / "é.pt", weights_only=True) == [1]
    with pytest.raises(TypeError, match="missing 1 required"):
        torch.save(1)
    with pytest.raises((pickle.PicklingError, AttributeError), match="lambda"):
        saved(lambda: 0)


@pytest.mark.parametrize("base", [pickle.Pickler, pickle._Pickler])
def test_a_pickler_that_transforms_its_output_is_left_alone(base):
    class Reversing(base):
        def __init__(self, file, protocol):
            self.file, self.buffer = file, io.BytesIO()
            super().__init__(self.buffer, protocol)

        def dump(self, value):
            super().dump(value)
            self.file.write(self.buffer.getvalue()[::-1])

    archive = zipfile.ZipFile(
        io.BytesIO(saved({1}, SimpleNamespace(Pickler=Reversing, __name__="r")))
    )
    assert pickle.loads(archive.read("archive/data.pkl")[::-1]) == {1}


@pytest.mark.parametrize(("value", "label"), [([1], 5), ({1}, 2)])
def test_an_unknown_pickler_is_relabelled_unless_it_wrote_python_2_names(value, label):
    class Own(pickle.Pickler):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)

    data = saved(value, SimpleNamespace(Pickler=Own, __name__="own"))
    assert (opcodes(data)[0][1], loaded(data)) == (label, value)


@pytest.mark.filterwarnings("ignore:This checkpoint holds")
def test_an_abandoned_attempt_keeps_no_storage_alive(small_limits):
    tensor = torch.ones(9)
    alive = torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage())
    gc.disable()
    try:
        saved([tensor, bytes(MIB)])
        del tensor
        assert alive.expired()
    finally:
        gc.enable()
