"""Memory that changes or is shared during a transfer, and interrupts and forks in the middle."""

import contextlib
import gc
import io
import itertools
import os
import sys
import threading
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp

import torchckpt_compat as compat
from torchckpt_compat import load_state_dict_from_disk as fetch
from torchckpt_compat import save_state_dict_to_disk as store

from helpers import TORCH, python
from scenarios import load, save

SIZE = 1 << 21
WRITERS = {
    "dcp.save": save,
    "dcp.save by torch's writer": compat.unpatched("speed")(save),
    "dcp.save in place": compat.unpatched("speed", "safe_overwrite", "atomic_save")(save),
    "one call": lambda state, path: store(state, path, overwrite=True),
}


@contextlib.contextmanager
def training(weights):
    def train():
        while not has_ended.is_set():
            weights.add_(1)

    has_ended, thread = threading.Event(), threading.Thread(target=train)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()


@pytest.mark.parametrize("writer", WRITERS)
def test_weights_that_change_during_a_save_leave_a_checkpoint_that_loads(tmp_path, writer):
    with training(weights := torch.ones(SIZE)):
        for _ in range(5):
            WRITERS[writer]({"w": weights}, tmp_path / "x")
            assert fetch(tmp_path / "x")["w"].all()


def test_the_threads_of_torchs_writer_keep_the_patches_of_their_save(tmp_path):
    class Planner(dcp.DefaultSavePlanner):
        def finish_plan(self, plan):
            (thread := threading.Thread(target=compat.uninstall)).start()
            thread.join()
            return super().finish_plan(plan)

    with training(weights := torch.ones(SIZE)):
        for _ in range(5):
            compat.install()
            compat.uninstall("speed")
            state = dict.fromkeys("abcd", weights)
            save(state, tmp_path, planner=Planner(), writer_options={"thread_count": 2})
            assert all(tensor.all() for tensor in fetch(tmp_path).values())


def test_a_block_around_the_writers_step_reaches_its_threads(tmp_path):
    class Writer(dcp.FileSystemWriter):
        def write_data(self, plan, planner):
            with compat.unpatched("speed"), compat.patched("portable_save"):
                return super().write_data(plan, planner)

    class Planner(dcp.DefaultSavePlanner):
        def resolve_data(self, item):
            both_have_an_item.wait(30)
            torch.save(wrapped_model.state_dict(), stream := io.BytesIO())
            keys.extend(torch.load(io.BytesIO(stream.getvalue())))
            return super().resolve_data(item)

    wrapped_model = torch.nn.DataParallel(torch.nn.Linear(1, 1, bias=False))
    keys, both_have_an_item = [], threading.Barrier(2)
    state, writer = {"a": torch.ones(1), "b": torch.ones(1)}, Writer(tmp_path, thread_count=2)
    dcp.save_state_dict(state, writer, planner=Planner(), no_dist=True)
    assert keys == ["weight", "weight"]


def test_a_signal_during_a_save_to_memory_keeps_its_own_exception():
    done = python("""
        import io, signal, sys, torch, torchckpt_compat
        signal.signal(signal.SIGALRM, lambda *_: sys.exit())
        state, seen = [torch.ones(1 << 20) for _ in range(4)], set()
        torch.save(state, io.BytesIO())
        for attempt in range(20):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.004 + 0.0005 * attempt)
                for _ in range(50):
                    torch.save(state, io.BytesIO())
            except BaseException as error:
                seen.add(type(error).__name__)
        print(*seen)
    """)
    assert done.stdout.split() == ["SystemExit"]


def test_a_stream_may_replace_its_own_write_method():
    class OpensOnFirstWrite:
        def write(self, data):
            self.file = io.BytesIO()
            self.write = self.file.write
            return self.write(data)

        def flush(self):
            pass

    torch.save({"w": torch.ones(3)}, stream := OpensOnFirstWrite())
    assert torch.load(io.BytesIO(stream.file.getvalue()))["w"].tolist() == [1, 1, 1]


@pytest.mark.skipif(TORCH < (2, 2), reason="torch takes only a str or a Path for a path")
def test_a_path_with_a_write_method_is_not_taken_for_a_stream(tmpdir):
    compat.uninstall("safe_overwrite", "atomic_save")
    torch.save(7, tmpdir / "x.pt")
    assert torch.load(str(tmpdir / "x.pt")) == 7


@pytest.mark.parametrize("largest_copy", [SIZE * 4, 1024])
def test_shared_weights_that_another_process_changes_leave_checkpoints_that_load(
    tmp_path, largest_copy
):
    done = python(f"""
        import os, signal
        import torch, torch.distributed.checkpoint as dcp, torchckpt_compat as compat
        from torchckpt_compat._formats import steady_zip
        os.chdir({str(tmp_path)!r})
        steady_zip._LARGEST_COPY = {largest_copy}
        torch.set_num_threads(1)
        state = {{"w": torch.ones({SIZE}).share_memory_()}}
        if not (trainer := os.fork()):
            signal.alarm(60)
            while True:
                state["w"].add_(1)
        try:
            compat.uninstall("speed")
            for _ in range(3):
                torch.save(state, "path.pt")
                with open("stream.pt", "wb") as stream:
                    torch.save(state, stream)
                dcp.save_state_dict(state, dcp.FileSystemWriter("folder"), no_dist=True)
                for name in ("path.pt", "stream.pt", "folder"):
                    assert compat.load_state_dict_from_disk(name)["w"].all()
        finally:
            os.kill(trainer, signal.SIGKILL)
        print(state["w"].max().item() > 1)
    """)
    assert done.stdout.split() == ["True"]


def test_a_template_that_changes_during_a_load_is_not_called_damage(tmp_path):
    save({"w": torch.full((SIZE,), -1e6)}, tmp_path)
    with training(weights := torch.zeros(SIZE)):
        for _ in range(5):
            load({"w": weights}, tmp_path)
    assert weights.median() < 0


@pytest.mark.parametrize("writer", ["dcp.save", "one call"])
def test_a_save_waits_for_a_copy_from_the_gpu(tmp_path, monkeypatch, writer):
    """The stand-in for CUDA delivers the values when its stream is waited for."""
    offloaded = torch.zeros(9)
    stream = SimpleNamespace(synchronize=lambda: offloaded.fill_(7))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    WRITERS[writer]({"w": offloaded}, tmp_path / "x")
    monkeypatch.undo()
    assert fetch(tmp_path / "x")["w"].eq(7).all()


@pytest.mark.parametrize("size", [4, SIZE // 4])
@pytest.mark.parametrize("threads", [1, 2])
def test_overlapping_templates_end_as_on_stock_torch(tmp_path, size, threads):
    def filled(keys, read=load):
        flat = torch.zeros(2 * size)
        views = {"a": flat[:size], "b": flat[1 : size + 1], "c": flat[size // 2 : -size // 2]}
        read({key: views[key] for key in keys}, tmp_path)
        return flat

    saved = {key: torch.full((size,), 1.0 + number) for number, key in enumerate("abc")}
    save(saved, tmp_path, writer_options={"thread_count": threads})
    for keys in itertools.permutations("abc"):
        assert torch.equal(filled(keys), compat.unpatched()(filled)(keys))


def test_an_interrupt_on_any_line_leaves_no_thread_writing_and_the_collector_on(
    tmp_path, monkeypatch
):
    def slow_read(descriptor, *rest, real=os.preadv):
        busy.append(1)
        time.sleep(0.002)
        try:
            return real(descriptor, *rest)
        finally:
            busy.pop()

    def trace(frame, event, _):
        """Interrupts the first line, of those that steer the load, that has had no turn yet."""
        place = frame.f_code, frame.f_lineno, bool(busy)
        if not frame.f_code.co_filename.endswith(steering):
            return None
        if event == "line" and place not in seen:
            seen.add(place)
            raise KeyboardInterrupt
        return trace

    steering = "call.py", "load.py", "read.py", "reading.py", "workers.py"
    steering = tuple(f"{os.sep}{name}" for name in steering)
    save({"w": torch.ones(1 << 16)}, tmp_path)
    busy, seen, count = [], set(), -1
    monkeypatch.setattr(os, "preadv", slow_read)
    while count < len(seen):
        count, template = len(seen), {"w": torch.zeros(1 << 16)}
        with contextlib.suppress(KeyboardInterrupt, dcp.CheckpointException):
            sys.settrace(trace)
            try:
                load(template, tmp_path)
            finally:
                sys.settrace(None)
                was_busy, was_collecting = bool(busy), gc.isenabled()
        assert not was_busy
        assert was_collecting
    assert count > 100


def test_a_patched_call_imports_nothing_of_ours_and_a_fork_survives_a_lazy_import(tmp_path):
    done = python(f"""
        import os, signal, sys, threading
        import torch, torch.distributed.checkpoint as dcp, torchckpt_compat as compat
        os.chdir({str(tmp_path)!r})
        before = set(sys.modules)
        for step in (1, 2):
            dcp.save_state_dict({{"w": torch.ones(1)}}, dcp.FileSystemWriter("c"), no_dist=True)
            dcp.load_state_dict({{"w": torch.ones(1)}}, dcp.FileSystemReader("c"), no_dist=True)
            torch.save(step, "x.pt"), torch.load("x.pt")
        print([name for name in set(sys.modules) - before if name.startswith("torchckpt")])

        is_importing, has_forked = threading.Event(), threading.Event()
        def pause(frame, event, _):
            if frame.f_globals.get("__name__") == "torchckpt_compat._api.load":
                is_importing.set()
                has_forked.wait(30)
        threading.settrace(pause)
        threading.Thread(target=lambda: compat.load_state_dict_from_disk).start()
        assert is_importing.wait(30)
        if not (child := os.fork()):
            signal.alarm(20)
            os._exit(compat.load_state_dict_from_disk("x.pt"))
        has_forked.set()
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """)
    assert done.stdout.split() == ["[]", "2"]
