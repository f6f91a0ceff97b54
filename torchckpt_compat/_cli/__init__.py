"""The command line. Each command is a module with `run(arguments) -> Result`.

Nothing here imports torch before the arguments are parsed, so `--help` answers at once.
"""

from __future__ import annotations

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from .._engine import scopes
from .._errors import CheckpointError, CompatWarning, DamagedCheckpointError
from .._text import cause, escape
from .._version import __version__
from . import options
from .output import BAD_INPUT, FOUND, Result, emit, note

_EXIT_CODES = "Exit codes: 0 all is well, 1 damage or differences were found, 2 bad input."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(escape(message))


def parser() -> argparse.ArgumentParser:
    as_json = {"action": "store_true", "help": "print one JSON object"}
    top = _Parser(
        prog="torchckpt-compat", description="Will this checkpoint resume?", epilog=_EXIT_CODES
    )
    top.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    top.add_argument("--json", **as_json)  # type: ignore[arg-type]
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str, *paths: str) -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=text, description=text, epilog=_EXIT_CODES)
        for path in paths:
            own.add_argument(path.lower(), metavar=path, help="a file, a folder or a URL")
        if paths:
            text = "for the file system of a URL, as in '{\"anon\": true}'"
            own.add_argument(
                "--storage-options", metavar="JSON", type=options.storage_options, help=text
            )
        own.add_argument("--json", default=argparse.SUPPRESS, **as_json)  # type: ignore[arg-type]
        return own

    command("status", "show each patch, and whether start-up activation is on")
    inspect = command("inspect", "show what a checkpoint holds, and what would trip torch", "PATH")
    verify = command("verify", "check every shard, tensor and checksum", "PATH")
    diff = command("diff", "compare two checkpoints of any format", "A", "B")
    convert = command("convert", "rewrite a checkpoint in another format", "SOURCE", "DESTINATION")
    for own in (inspect, verify, diff):
        own.add_argument("--all", action="store_true", help="do not shorten long lists")
    for own in (diff, convert):
        own.add_argument(
            "--trust", action="store_true", help="unpickle any object, which can run code"
        )
    convert.add_argument(
        "--to",
        type=str.lower,
        choices=["torch", "dcp", "safetensors", "huggingface"],
        help="default: by DESTINATION's suffix",
    )
    convert.add_argument("--select", metavar="KEY", help="keep only this subtree, as in run.model")
    convert.add_argument("--portable", action="store_true", help="remove DDP and compile names")
    convert.add_argument(
        "--rename",
        metavar="OLD=NEW",
        type=options.rename_rule,
        action="append",
        default=[],
        help="replace leading parts of keys; may be repeated",
    )
    convert.add_argument("--dtype", type=options.dtype_name, help="cast floating-point tensors")
    convert.add_argument(
        "--max-shard-size", metavar="SIZE", type=options.size, help="for huggingface; default: 5GB"
    )
    convert.add_argument("--overwrite", action="store_true", help="replace DESTINATION")
    return top


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    try:
        result = _run(arguments)
        emit(result, arguments.json)
        return result.code
    except BrokenPipeError:  # As under `| head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        note("interrupted")
        return 130


def _run(arguments: argparse.Namespace) -> Result:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Torch's deprecation notices are not for this user.
        warnings.simplefilter("always", CompatWarning)
        warnings.showwarning = _show_warning
        try:
            importlib.import_module("torch")
            command = importlib.import_module(f"{__name__}.{arguments.command}")
            if arguments.command == "status":
                return command.run(arguments)
            with scopes.freeze_for_thread(safe_load=True, moved_modules=True):
                return command.run(arguments)
        except Exception as error:
            message = _explain(error)
            is_finding = (
                isinstance(error, DamagedCheckpointError) and arguments.command == "inspect"
            )
    note(f"error: {message}")
    return Result(FOUND if is_finding else BAD_INPUT, {"error": message}, [])


def _show_warning(message: object, *where: Any, **more: Any) -> None:
    note(f"warning: {message}")


def _explain(error: Exception) -> str:
    if type(error).__name__ == "NeedsTrustError":
        return f"{error} If you trust the checkpoint, add --trust."
    if isinstance(error, OSError) and error.strerror:
        text = error.strerror.replace("overwrite=True", "--overwrite")
        return f"{error.filename}: {text}" if error.filename else text
    if isinstance(error, MemoryError):
        return "There is not enough memory."
    return str(error) if isinstance(error, (CheckpointError, ValueError)) else cause(error)
