"""`newer_metadata`: harmless differences are tolerated, and the others are named."""

import copyreg
import io
import pickle
import shutil
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp

import torchckpt_compat as compat

from helpers import TORCH, refused
from scenarios import SCENARIOS, load, same, save


@pytest.fixture
def folder(tmp_path):
    return save({"w": torch.ones(2)}, tmp_path)


def rewrite(folder, change=lambda metadata: None, table=None):
    metadata = dcp.FileSystemReader(folder).read_metadata()
    change(metadata)
    pickler = pickle.Pickler(buffer := io.BytesIO(), 2)
    pickler.dispatch_table = {**copyreg.dispatch_table, **(table or {})}
    pickler.dump(metadata)
    (folder / ".metadata").write_bytes(buffer.getvalue())
    return folder / ".metadata"


def resume(folder):
    return load({"w": torch.zeros(2)}, folder)["w"].tolist()


def remote(folder):
    """Returns an fsspec reader for a copy of the folder, and a function that lists the copy."""
    import fsspec
    from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader

    files = fsspec.filesystem("memory")
    for file in folder.iterdir():
        files.pipe(str(file), file.read_bytes())
    return FsspecReader(f"memory://{folder}"), lambda: sorted(files.ls(str(folder), detail=False))


def test_an_fsspec_reader_reads_the_newest_metadata(written_by):
    reader, _ = remote(written_by("2.16.0") / "weights")
    assert same(load(SCENARIOS["weights"](False), None, reader), SCENARIOS["weights"](True))


@pytest.mark.parametrize("patch", ["newer_metadata", "saved_structure", "drifted_keys"])
@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
def test_a_failed_fsspec_read_deletes_nothing(folder, name, patch):
    (folder / name).write_bytes(bytes((folder / name).stat().st_size))
    reader, listing = remote(folder)
    before = listing()
    with compat.unpatched(), compat.patched(patch), refused():
        load({"w": torch.zeros(2)}, None, reader)
    assert listing() == before
    with compat.unpatched(), refused():
        load({"w": torch.zeros(2)}, None, reader)
    assert (listing() != before) == (TORCH == (2, 6))


def test_tolerated_metadata_is_made_of_this_torchs_classes(written_by, folder):
    newest = dcp.FileSystemReader(written_by("2.16.0") / "weights").read_metadata()
    own = dcp.FileSystemReader(folder).read_metadata()
    kinds = [type(next(iter(m.state_dict_metadata.values())).properties) for m in (newest, own)]
    assert kinds[0] is kinds[1]


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="this Python has the module")
@pytest.mark.parametrize("name", [b"pathlib._local\nPosixPath", b"pathlib\nWindowsPath"])
def test_a_path_from_another_python_or_system(folder, name):
    file = rewrite(folder, lambda metadata: setattr(metadata, "note", folder))
    file.write_bytes(file.read_bytes().replace(b"pathlib\nPosixPath", name))
    with compat.unpatched(), refused():
        resume(folder)
    assert resume(folder) == [1, 1]


def test_an_unknown_field_of_the_storage_is_named(folder):
    rewrite(folder, lambda m: setattr(next(iter(m.storage_data.values())), "cipher", "aes"))
    with refused("_StorageInfo.cipher", "aes"):
        resume(folder)


def test_an_unused_field_and_a_librarys_own_attribute_are_fine(folder):
    def change(metadata):
        next(iter(metadata.storage_data.values())).cipher = None
        metadata.mcore_data = {"a": 1}

    rewrite(folder, change)
    assert resume(folder) == [1, 1]


def test_a_seventh_tensor_property_is_refused(folder):
    kind = type(dcp.FileSystemReader(folder).read_metadata().state_dict_metadata["w"].properties)
    reduce = {kind: lambda p: (copyreg.__newobj__, (kind,), (*p.__getstate__()[:5], (1,), "new"))}
    rewrite(folder, table=reduce)
    with refused("TensorProperties 7 fields"):
        resume(folder)


def test_an_unknown_class_is_named(folder):
    file = rewrite(folder)
    file.write_bytes(file.read_bytes().replace(b"ChunkStorageMetadata", b"PackedChunk"))
    with refused("PackedChunk"):
        resume(folder)


def test_a_new_major_version_is_refused(folder):
    rewrite(folder, lambda metadata: setattr(metadata, "version", "2.0.0"))
    with refused("version 2.0.0"):
        resume(folder)


def test_the_real_cause_replaces_metadata_is_none(folder):
    (folder / ".metadata").write_bytes((folder / ".metadata").read_bytes()[:50])
    with refused(".metadata is damaged", "cut short"):
        resume(folder)
    shutil.rmtree(folder)
    with refused("No such file"):
        resume(folder)
