"""`weights_only=True` refuses the opcodes of pickle protocols 3 to 5."""

from __future__ import annotations

from typing import Any

from .._engine.patch import Patch
from .._engine.report import acted
from .._pickling import inert, reader, scan
from ._calls import Args, Kwargs, Wrapped, argument, with_patches_frozen


def _prepare(wrapped: Wrapped, unpickler: Any, args: Args, kwargs: Kwargs) -> None:
    wrapped(*args, **kwargs)
    file = argument(args, kwargs, 0, "file")
    protocol = scan.peek_protocol(file)
    if protocol not in reader.PROTOCOLS:
        return

    def load() -> Any:
        del unpickler.load  # The cycle would keep the loaded tensors alive.
        value = reader.load(unpickler, file)
        if "persistent_load" in vars(unpickler):  # Not one of the old format's header pickles.
            acted(PATCH.name, f"read a protocol {protocol} pickle with weights_only=True")
        return value

    unpickler.load = load


def _list_globals(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    file = argument(args, kwargs, 0, "file")
    if scan.peek_protocol(file) not in reader.PROTOCOLS:
        return wrapped(*args, **kwargs)
    return inert.globals_in(file)


PATCH = Patch(
    name="safe_load",
    probe=reader.stock_refuses_protocol_5,
    upstream="https://github.com/pytorch/pytorch/issues/118092",
    wraps={"torch._weights_only_unpickler:Unpickler.__init__": _prepare},
    wraps_if_present={
        "torch._weights_only_unpickler:get_globals_in_pkl": _list_globals,
        # Unlike a zip file, the old format has several pickles.
        "torch.serialization:_legacy_load": with_patches_frozen,
    },
)
