"""Holds back the garbage collector while a blocking save or load makes its plan.

Planning creates some twenty small objects for each tensor, none of them garbage. The collector
would answer with several passes over the whole heap, which take as long as the rest of the work.
"""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Iterator

# A pause lasts through a read of up to this many bytes, which is soon over and can leave little
# garbage. The plan is then freed without the collector ever having looked at it.
SHORT_READ = 128 << 20
_is_paused = False


@contextlib.contextmanager
def paused(is_wanted: bool = True) -> Iterator[None]:
    """Does nothing outside the main thread, where training may be going on meanwhile."""
    global _is_paused
    if not (is_wanted and gc.isenabled() and threading.current_thread() is threading.main_thread()):
        yield
        return
    _is_paused = True
    gc.disable()
    try:
        yield
    finally:
        resume()


def resume() -> None:
    """Ends a pause early, before work that may be long or may leave large garbage."""
    global _is_paused
    if _is_paused and threading.current_thread() is threading.main_thread():
        _is_paused = False
        gc.enable()
