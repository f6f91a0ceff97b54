"""DCP's save and load through torch's own classes for fsspec."""

from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

from scenarios import load, save


def dcp_save(values, url):
    save(values, None, writer=FsspecWriter(url))


def dcp_load(values, url, **options):
    return load(values, None, reader=FsspecReader(url, **options))
