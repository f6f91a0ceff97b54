"""`weights_only=True` on protocols 3 to 5."""

import argparse
import collections
import contextlib
import datetime
import io
import os
import pickle
import random
import tempfile
import tracemalloc
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import _weights_only_unpickler as safe

import torchckpt_compat as compat

import strategies
from helpers import OLD_FORMAT_IS_SAFE, TORCH, WRITERS
from scenarios import Run, same, same_as_fixture

PROTOCOLS = st.sampled_from([3, 4, 5])
pytestmark = pytest.mark.filterwarnings("error:Detected pickle protocol")


class Command:
    def __reduce__(self):
        return os.system, ("exit 1",)


class Keywords:
    def __getnewargs_ex__(self):
        return (), {"a": 1}


OBJECTS = [
    Command(),
    argparse.Namespace(a=1),
    datetime.timedelta(1),
    collections.deque([1]),
    collections.defaultdict(int),
    collections.Counter("a"),
    complex(1, 2),
    range(3),
    eval,
    np.float64(1),
    torch.nn.Linear(1, 1),
    torch.nn.Parameter(torch.ones(1)),
    torch.device("cpu"),
    torch.Size([1]),
    torch.ones(2),
]


def saved(value, protocol, zipped=True):
    buffer = io.BytesIO()
    torch.save(value, buffer, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    return io.BytesIO(buffer.getvalue())


def refusal(file):
    try:
        torch.load(file, weights_only=True)
    except pickle.UnpicklingError as error:
        # Old releases name a global as protocol 2 spells it.
        return str(error).replace("__builtin__", "builtins").replace("xrange", "range")
    return None


@pytest.mark.parametrize("writer", WRITERS)
def test_protocol_5_files_of_every_release_load(written_by, writer):
    path = written_by(writer) / "adam-protocol-5.pt"
    with compat.unpatched(), warnings.catch_warnings(), pytest.raises(pickle.UnpicklingError):
        warnings.simplefilter("ignore")
        torch.load(path, weights_only=True)
    run = Run(0, "Adam")
    run.load_state_dict(torch.load(path, weights_only=True))
    assert same_as_fixture(run, Run(3, "Adam"))


@given(strategies.data, PROTOCOLS)
def test_data_reads_as_pickle_reads_it(value, protocol):
    data = pickle.dumps(value, protocol)
    # A lower protocol spells some data as a global, and that is torch's to judge.
    if not any(name in data for name in (b"frozenset", b"\nset\n", b"bytearray")):
        assert repr(safe.load(io.BytesIO(data))) == repr(pickle.loads(data))


@given(st.lists(st.sampled_from(OBJECTS), min_size=1, max_size=3), PROTOCOLS)
def test_refusals_are_stock_torchs_at_protocol_2(objects, protocol):
    with compat.unpatched():
        expected = refusal(saved({"objects": objects}, 2))
    assert refusal(saved({"objects": objects}, protocol)) == expected


def test_shared_and_recursive_objects_keep_their_identity():
    inner = []
    outer = (inner, 1, 2, 3)
    inner.extend([outer, (inner,)])
    back = safe.load(io.BytesIO(pickle.dumps(outer, 5)))
    assert back[0][0] is back
    assert back[0][1][0] is back[0]


@pytest.mark.skipif(TORCH < (2, 5), reason="no safe_globals")
def test_the_users_allow_list_applies():
    with torch.serialization.safe_globals([argparse.Namespace, Keywords]):
        assert torch.load(saved(argparse.Namespace(a={1}), 5), weights_only=True).a == {1}
        assert "keyword arguments" in refusal(saved(Keywords(), 5))


@pytest.mark.skipif(TORCH < (2, 6), reason="no get_unsafe_globals_in_checkpoint")
@given(st.lists(st.sampled_from(OBJECTS), max_size=4), PROTOCOLS)
def test_unsafe_globals_are_listed_as_at_protocol_2(objects, protocol):
    listed = torch.serialization.get_unsafe_globals_in_checkpoint
    with compat.unpatched():
        expected = set(listed(saved(objects, 2)))
    assert set(listed(saved(objects, protocol))) == expected


@pytest.mark.skipif(not OLD_FORMAT_IS_SAFE, reason="this torch refuses the format")
def test_the_old_format_loads_from_a_real_file():
    value = {"w": torch.ones(3), "b": b"x" * 100_000}
    with tempfile.NamedTemporaryFile() as file:
        file.write(saved(value, 5, zipped=False).getvalue())
        file.seek(0)
        assert same(torch.load(file, weights_only=True), value)


@pytest.mark.skipif(TORCH < (2, 5), reason="torch turns every error into a refusal")
def test_an_error_of_map_location_is_not_called_damage():
    with pytest.raises(ZeroDivisionError):
        torch.load(saved(torch.ones(1), 5), lambda *_: 1 / 0, weights_only=True)


SAMPLE = pickle.dumps(
    collections.OrderedDict(
        a=[1, 2.5, None, {3}], b=(b"xy", bytearray(3), 2**99), c=torch.Size([2])
    ),
    5,
)
REFUSALS = (pickle.UnpicklingError, *([RuntimeError] if TORCH < (2, 5) else []))


def test_a_cut_stream_is_an_unpickling_error():
    for end in range(2, len(SAMPLE)):
        with pytest.raises(pickle.UnpicklingError):
            safe.load(io.BytesIO(SAMPLE[:end]))


def test_a_garbled_stream_loads_or_is_refused():
    generator, refused = random.Random(5), 0
    for _ in range(5000):
        data = bytearray(SAMPLE)
        for _ in range(generator.randint(1, 3)):
            data[generator.randrange(2, len(data))] = generator.randrange(256)
        refused += 1
        with contextlib.suppress(*REFUSALS):
            safe.load(io.BytesIO(data))
            refused -= 1
    assert refused > 2500


@pytest.mark.parametrize(
    "code", ["BINBYTES8", "BINUNICODE8", "BYTEARRAY8", "FRAME", "BINBYTES", "LONG4"]
)
def test_a_false_length_allocates_nothing(tmp_path, code):
    (tmp_path / "x").write_bytes(b"\x80\x05" + getattr(pickle, code) + b"\0\0\0\x7f\0\0\0\0.")
    tracemalloc.start()
    try:
        with open(tmp_path / "x", "rb") as file, pytest.raises(pickle.UnpicklingError, match="cut"):
            safe.load(file)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


class Picky:
    def __init__(self):
        self.version = 1

    def __setstate__(self, state):
        raise ValueError("version 1 is no longer supported")

    class Nested(dict):
        pass


@pytest.mark.skipif(TORCH < (2, 6), reason="torch turns every error into a refusal")
def test_errors_on_a_healthy_file_keep_their_type():
    with torch.serialization.safe_globals([Picky]), pytest.raises(ValueError, match="version 1"):
        torch.load(saved(Picky(), 5), weights_only=True)
    with pytest.raises(RuntimeError, match="how to restore"):
        torch.load(saved(torch.ones(1), 5), {"cpu": "odd:0"}, weights_only=True)


@pytest.mark.skipif(TORCH < (2, 6), reason="no get_unsafe_globals_in_checkpoint")
def test_the_globals_of_a_nested_class_are_listed():
    torch.save(Picky.Nested(a=1), buffer := io.BytesIO())
    listed = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(buffer.getvalue()))
    assert set(listed) == {"builtins.getattr", f"{__name__}.Picky"}
