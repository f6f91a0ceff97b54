"""Real gloo ranks that stay up between tests, because starting them takes seconds."""

import datetime
import multiprocessing
import os
import traceback
import warnings

import cloudpickle
import torch
import torch.distributed as dist

from helpers import LOOPBACK, NO_GPU

TIMEOUT = 90


def _serve(rank, size, store, pipe):
    import torchckpt_compat  # noqa: F401

    os.environ.update(LOOPBACK | NO_GPU)
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=TIMEOUT)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=size, rank=rank)
    while True:
        task = pipe.recv_bytes()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                pipe.send_bytes(cloudpickle.dumps((True, cloudpickle.loads(task)(rank))))
        except BaseException:
            pipe.send_bytes(cloudpickle.dumps((False, traceback.format_exc())))


class Ranks:
    def __init__(self, size, tmp_path_factory):
        self._size, self._folders = size, tmp_path_factory
        self._workers = []

    def run(self, task):
        """Calls `task(rank)` on every rank and returns the results. Any failure fails the test."""
        if not self._workers:
            self._start()
        try:
            for _, pipe in self._workers:
                pipe.send_bytes(cloudpickle.dumps(task))
            results = []
            for rank, (_, pipe) in enumerate(self._workers):
                assert pipe.poll(TIMEOUT), f"rank {rank} hangs"
                succeeded, result = cloudpickle.loads(pipe.recv_bytes())
                assert succeeded, f"rank {rank} failed:\n{result}"
                results.append(result)
        except BaseException:
            self.stop()
            raise
        return results

    def stop(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        self._workers = []

    def _start(self):
        context = multiprocessing.get_context("spawn")
        store = self._folders.mktemp("ranks") / "store"
        for rank in range(self._size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, self._size, store, theirs))
            process.start()
            self._workers.append((process, ours))


def shard(tensor, dim=0):
    """`tensor` as a DTensor over all ranks."""
    from torch.distributed._tensor import DeviceMesh, Shard, distribute_tensor

    mesh = DeviceMesh(tensor.device.type, list(range(dist.get_world_size())))
    return distribute_tensor(tensor, mesh, [Shard(dim)])


def sharded_tensor(tensor):
    """`tensor`'s rows as a ShardedTensor over all ranks."""
    from torch.distributed._shard import sharded_tensor as st

    rows = tensor.chunk(dist.get_world_size())[dist.get_rank()].clone()
    offsets = [len(rows) * dist.get_rank(), *[0] * (tensor.dim() - 1)]
    place = st.ShardMetadata(offsets, list(rows.shape), f"rank:{dist.get_rank()}/cpu")
    return st.init_from_local_shards([st.Shard(rows, place)], *tensor.shape)
