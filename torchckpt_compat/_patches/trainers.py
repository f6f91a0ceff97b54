"""The patches on trainers: for each library, the calls that save and resume a folder of files.

They import none of the libraries. `_formats/trainer_folder.py` has the marks and the stamp.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable
from typing import Any

from .._engine.call import Call, acted, logger, stepped_aside
from .._engine.patch import Library, Patch, Releases, Step
from .._errors import DamagedCheckpointError
from .._formats import trainer_folder
from .._formats.trainer_folder import FolderSave, RankRole
from .._storage.base import Storage, refuse
from .._storage.claims import SUFFIX, Claim
from .._storage.local import LocalStorage
from .._text import cause, show, show_path
from .calls import Args, Kwargs, Wrapped, argument, replaced

# Each takes the library's object and the arguments of its call.
FindRole = Callable[[Any, Args, Kwargs], "RankRole | None"]
FindFolder = Callable[[Any, Args, Kwargs], Any]


class TrainerSave(Call):
    """A library's save call on one rank. Trouble with the marks never fails it."""

    def __init__(self, patch: str, name: str, role: RankRole) -> None:
        super().__init__(name, role.folder.path)
        self.patch, self._save = patch, FolderSave(role)
        self.folder = role.folder
        self._has_begun = self._has_finished = False

    def save(self, work: Callable[[], Any], begins_later: bool) -> Any:
        if not begins_later:
            self.begin()
        try:
            result = work()
        except BaseException:
            with contextlib.suppress(OSError):
                self._save.fail()
            raise
        self.finish()
        return result

    def begin(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            try:
                self._save.begin()
            except OSError as error:
                stepped_aside(self.patch, f"{show(self.path)} takes no mark ({cause(error)})")

    def finish(self) -> None:
        if not self._has_finished:
            self._has_finished = True
            try:
                self.size = self._save.finish()
            except OSError as error:
                stepped_aside(self.patch, f"{show(self.path)} got no stamp ({cause(error)})")
            if self.patch not in self.stepped_aside:
                acted(self.patch, f"saved {show(self.path)} as one checkpoint")


class _NoFit(Exception):
    """The call is of a kind that marks do not suit."""


def _saves(
    patch: str, name: str, find: FindRole, begins_later: Callable[[Any], bool] = lambda owner: False
) -> Step:
    """The step for a save call. `find` returns None if the call writes no folder."""

    def step(wrapped: Wrapped, instance: Any, args: Args, kwargs: Kwargs) -> Any:
        # One library may save through another, and the outer one's marks then cover both.
        is_inner = TrainerSave.is_running_here()
        role = None if is_inner else _or_step_aside(patch, lambda: find(instance, args, kwargs))
        if role is None:
            return wrapped(*args, **kwargs)
        call, work = TrainerSave(patch, name, role), functools.partial(wrapped, *args, **kwargs)
        return call.run(lambda: call.save(work, begins_later(instance)))

    return step


def _resumes(patch: str, name: str, find: FindFolder) -> Step:
    """The step for a resume call. It checks the folder before the library reads any of it."""

    def step(wrapped: Wrapped, instance: Any, args: Args, kwargs: Kwargs) -> Any:
        _check(patch, name, _or_step_aside(patch, lambda: find(instance, args, kwargs)))
        return wrapped(*args, **kwargs)

    return step


def _rewrites(patch: str, find: FindFolder) -> Step:
    """The step for a call with which programs rewrite a file of a checkpoint that they saved."""

    def step(wrapped: Wrapped, instance: Any, args: Args, kwargs: Kwargs) -> Any:
        is_inner = TrainerSave.is_running_here()
        folder = None if is_inner else _or_step_aside(patch, lambda: find(instance, args, kwargs))
        with trainer_folder.updating_stamp(folder) if folder else contextlib.nullcontext():
            return wrapped(*args, **kwargs)

    return step


def _folder_argument(position: int, name: str) -> FindFolder:
    return lambda instance, args, kwargs: _folder(argument(args, kwargs, position, name))


def _or_step_aside(patch: str, question: Callable[[], Any]) -> Any:
    """The answer, or None if the library's object or its arguments are not as expected."""
    try:
        return question()
    except _NoFit as reason:
        stepped_aside(patch, str(reason))
    except (AttributeError, TypeError, ValueError, OSError) as error:
        stepped_aside(patch, f"the call is not recognised ({cause(error)})")
    return None


def _folder(*steps: Any) -> Storage:
    path = os.path.join(*map(os.fsdecode, steps))
    if not path or re.match(r"[\w+.-]{2,}:[:/]", path):
        raise _NoFit(f"{show(path)} is no local path")
    return LocalStorage(path.rstrip("/") or "/").anchored()


def _check(patch: str, name: str, folder: Storage | None) -> None:
    """Refuses a folder that is unfinished or differs from its stamp."""
    names = _or_step_aside(patch, folder.names) if folder and folder.kind == "folder" else None
    if folder is None or not trainer_folder.has_marks_or_stamp(names or ()):
        return
    call, sizes = Call(name, folder.path), list[int]()

    def check() -> None:
        if problem := trainer_folder.why_not_resumable(folder):
            raise DamagedCheckpointError(f"{show_path(folder.path)}: {problem}.")
        refuse(trainer_folder.damage(folder, sizes.append))
        call.size = sum(sizes)
        acted(patch, f"checked {show(folder.path)}")

    call.run(check)


def _is_passed_over(patch: str, path: str) -> bool:
    """Whether an automatic resume leaves the folder out. If so, it says why."""
    with contextlib.suppress(OSError):
        if trainer_folder.why_not_resumable(LocalStorage(path)):
            logger.warning("Passing over %s, because its save did not finish.", show_path(path))
            acted(patch, f"passed over {show(path)}")
            return True
    return False


def _first_finished(patch: str, paths: Iterable[str]) -> str | None:
    return next((path for path in paths if not _is_passed_over(patch, path)), None)


def _numbered(root: str, prefix: str) -> list[str]:
    """The folders whose name is the prefix and a number, highest first."""
    names = [name for name in os.listdir(root) if re.fullmatch(rf"{prefix}\d+", name)]
    names.sort(key=lambda name: int(name.removeprefix(prefix)), reverse=True)
    return list(filter(os.path.isdir, (os.path.join(root, name) for name in names)))


def _running(patch: str) -> TrainerSave | None:
    """The save of this library, if this thread is in one."""
    call = TrainerSave.current()
    return call if call and call.patch == patch else None


# transformers

_TRANSFORMERS = "transformers_trainer"


def _trainer_role(trainer: Any, args: Args, kwargs: Kwargs) -> RankRole:
    root = trainer._get_output_dir(trial=argument(args, kwargs, 1, "trial"))
    folder, options = _folder(root, f"checkpoint-{trainer.state.global_step}"), trainer.args
    return RankRole(folder, options.process_index, options.world_size, options.should_save)


def _trainers_model_folder(trainer: Any, args: Args, kwargs: Kwargs) -> Storage:
    return _folder(argument(args, kwargs, 0, "output_dir") or trainer.args.output_dir)


def _callbacks_folder(handler: Any, args: Args, kwargs: Kwargs) -> Storage:
    options, state = argument(args, kwargs, 0, "args"), argument(args, kwargs, 1, "state")
    return _folder(options.output_dir, f"checkpoint-{state.global_step}")


def _trainer_source(trainer: Any, args: Args, kwargs: Kwargs) -> Storage | None:
    path = argument(args, kwargs, 0, "resume_from_checkpoint")
    if path is True:  # If none is finished, the newest gives the cause.
        paths = _numbered(trainer.args.output_dir, "checkpoint-")
        finished = (p for p in paths if not trainer_folder.why_not_resumable(LocalStorage(p)))
        path = next(finished, paths[0] if paths else None)
    return _folder(path) if path else None


def _last_finished(wrapped: Wrapped, instance: None, args: Args, kwargs: Kwargs) -> Any:
    last = wrapped(*args, **kwargs)
    if last is None or not _is_passed_over(_TRANSFORMERS, last):
        return last
    others = _numbered(argument(args, kwargs, 0, "folder"), "checkpoint-")
    finished = _first_finished(_TRANSFORMERS, (path for path in others if path != last))
    # If the only checkpoint was lost in an overwrite, the resume must refuse, and not start anew.
    is_lost = finished is None and trainer_folder.was_overwritten(LocalStorage(last))
    return last if is_lost else finished


def _finish_first(wrapped: Wrapped, instance: Any, args: Args, kwargs: Kwargs) -> Any:
    """The Trainer uploads, and deletes old checkpoints, inside its save. The new one is whole."""
    if call := _running(_TRANSFORMERS):
        call.finish()
    return wrapped(*args, **kwargs)


def _upload_no_marks(wrapped: Wrapped, instance: Any, args: Args, kwargs: Kwargs) -> Any:
    """The Trainer starts its upload inside its save. On the Hub, a mark would stay for ever."""
    if _running(_TRANSFORMERS):
        given = kwargs.get("ignore_patterns") or []
        patterns = [given] if isinstance(given, str) else list(given)
        kwargs = {**kwargs, "ignore_patterns": [*patterns, "*.torchckpt-*"]}
    return wrapped(*args, **kwargs)


# `get_last_checkpoint` takes the highest number, finished or not. A missing RNG file is skipped.
TRANSFORMERS_TRAINER = Patch(
    library=Library(("transformers.trainer_utils",), Releases((4, 46), (6, 0))),
    wraps={"transformers.trainer_utils:get_last_checkpoint": _last_finished},
    wraps_if_present={
        "transformers.trainer:Trainer._save_checkpoint": _saves(
            _TRANSFORMERS, "Trainer.save", _trainer_role
        ),
        "transformers.trainer:Trainer.train": _resumes(
            _TRANSFORMERS, "Trainer.resume", _trainer_source
        ),
        "transformers.trainer:get_last_checkpoint": _last_finished,
        "transformers.trainer:rotate_checkpoints": _finish_first,
        "transformers.trainer:Trainer._rotate_checkpoints": _finish_first,
        "transformers.trainer:Trainer._push_from_checkpoint": _finish_first,
        **{
            f"transformers.trainer_callback:CallbackHandler.{event}": _rewrites(
                _TRANSFORMERS, _callbacks_folder
            )
            for event in ("on_save", "on_train_end")
        },
        "transformers.trainer:Trainer.save_model": _rewrites(_TRANSFORMERS, _trainers_model_folder),
        "transformers.modeling_utils:PreTrainedModel.save_pretrained": _rewrites(
            _TRANSFORMERS, _folder_argument(0, "save_directory")
        ),
        "transformers.trainer:upload_folder": _upload_no_marks,
        "huggingface_hub.hf_api:HfApi.upload_folder": _upload_no_marks,
    },
)


# accelerate

_ACCELERATE = "accelerate_state"


def _names_folders(accelerator: Any) -> bool:
    return bool(accelerator.project_configuration.automatic_checkpoint_naming)


def _accelerate_role(accelerator: Any, args: Args, kwargs: Kwargs) -> RankRole:
    project, is_automatic = accelerator.project_configuration, _names_folders(accelerator)
    if is_automatic:
        folder = _folder(project.project_dir, "checkpoints", f"checkpoint_{project.iteration}")
        rotates = project.total_limit is not None and accelerator.is_main_process
        _set_unfinished_aside(folder, rotates)
    else:
        folder = _folder(argument(args, kwargs, 0, "output_dir"))
    rank, ranks = accelerator.process_index, accelerator.num_processes
    is_writer = accelerator.is_local_main_process if project.save_on_each_node else rank == 0
    return RankRole(folder, rank, ranks, is_writer, is_named_by_user=not is_automatic)


def _set_unfinished_aside(target: Storage, rotates: bool) -> None:
    """accelerate refuses a folder that exists, and its rotation would keep a dead save's."""
    root = target.parent
    paths = _numbered(root.path, "checkpoint_") if rotates and root.kind else [target.path]
    for folder in map(LocalStorage, paths):
        with contextlib.suppress(OSError):  # It is not there, or another rank has moved it.
            if not trainer_folder.was_saved_here(folder) and trainer_folder.why_unfinished(folder):
                aside = root.parent / f"unfinished-{folder.name}-{os.urandom(4).hex()}"
                os.rename(folder.path, aside.path)
                logger.warning("Moved an unfinished save to %s.", show_path(aside.path))


def _mark_after_barrier(wrapped: Wrapped, instance: Any, args: Args, kwargs: Kwargs) -> Any:
    """Until this barrier, a folder that accelerate names must not exist."""
    result = wrapped(*args, **kwargs)
    if call := _running(_ACCELERATE):
        call.begin()
    return result


def _folder_of_saved_file(accelerator: Any, args: Args, kwargs: Kwargs) -> Storage | None:
    file = argument(args, kwargs, 1, "f")
    return _folder(file).parent if isinstance(file, (str, os.PathLike)) else None


def _load_state(wrapped: Wrapped, instance: Any, args: Args, kwargs: Kwargs) -> Any:
    """Chooses a finished folder if accelerate is to choose, and checks it before the load."""
    path = argument(args, kwargs, 0, "input_dir")
    if path is None and _names_folders(instance):
        root = os.path.join(instance.project_dir, "checkpoints")
        if paths := _numbered(root, "checkpoint_"):
            path = _first_finished(_ACCELERATE, paths) or paths[0]
            if path != paths[0]:
                args, kwargs = replaced(args, kwargs, 0, "input_dir", path)
    if path and (folder := _or_step_aside(_ACCELERATE, lambda: _folder(os.path.expanduser(path)))):
        _check(_ACCELERATE, "accelerate.load_state", folder)
        if instance.is_local_main_process and folder.kind == "folder":
            ranks = range(instance.num_processes)
            trainer_folder.expect_ranks(
                r for r in ranks if (folder / f"random_states_{r}.pkl").kind
            )
    return wrapped(*args, **kwargs)


# `load_state` takes whatever files are there, and swallows every error from the RNG file.
ACCELERATE_STATE = Patch(
    library=Library(("accelerate",), Releases((1, 0), (2, 0))),
    wraps={
        "accelerate.accelerator:Accelerator.save_state": _saves(
            _ACCELERATE, "accelerate.save_state", _accelerate_role, begins_later=_names_folders
        ),
        "accelerate.accelerator:Accelerator.wait_for_everyone": _mark_after_barrier,
        "accelerate.accelerator:Accelerator.load_state": _load_state,
        "accelerate.accelerator:Accelerator.save_model": _rewrites(
            _ACCELERATE, _folder_argument(1, "save_directory")
        ),
        "accelerate.accelerator:Accelerator.save": _rewrites(_ACCELERATE, _folder_of_saved_file),
    },
)


# DeepSpeed

_DEEPSPEED = "deepspeed_checkpoint"


def _deepspeed_role(engine: Any, args: Args, kwargs: Kwargs) -> RankRole | None:
    if engine.checkpoint_engine.is_decoupled():
        raise _NoFit("its checkpoint engine writes in the background")
    root, tag = argument(args, kwargs, 0, "save_dir"), argument(args, kwargs, 1, "tag")
    if not root:
        return None
    folder = _folder(root, f"global_step{engine.global_steps}" if tag is None else str(tag))
    rank = engine.local_rank if engine.use_node_local_storage() else engine.global_rank
    ranks = sys.modules["deepspeed.comm"].get_world_size()
    return RankRole(folder, engine.global_rank, ranks, is_writer=rank == 0, has_barrier=True)


def _deepspeed_source(engine: Any, args: Args, kwargs: Kwargs) -> Storage | None:
    root, tag = argument(args, kwargs, 0, "load_dir"), argument(args, kwargs, 1, "tag")
    if tag is None:
        latest = _folder(root, "latest")
        if engine.load_universal_checkpoint() or latest.kind != "file":
            return None
        tag = latest.read_all()[0].decode().strip()
    return _folder(root, str(tag))


def _finish_before_latest(wrapped: Wrapped, instance: Any, args: Args, kwargs: Kwargs) -> Any:
    """All ranks have written by now, and `latest` must never name a folder that has a mark."""
    if call := _running(_DEEPSPEED):
        call.finish()
    return wrapped(*args, **kwargs)


# A save over the same tag replaces one file after another.
DEEPSPEED_CHECKPOINT = Patch(
    library=Library(("deepspeed",), Releases((0, 20), (1, 0))),
    wraps={
        "deepspeed.runtime.engine:DeepSpeedEngine.save_checkpoint": _saves(
            _DEEPSPEED, "deepspeed.save_checkpoint", _deepspeed_role
        ),
        "deepspeed.runtime.engine:DeepSpeedEngine._write_latest_tag": _finish_before_latest,
        "deepspeed.runtime.engine:DeepSpeedEngine.load_checkpoint": _resumes(
            _DEEPSPEED, "deepspeed.load_checkpoint", _deepspeed_source
        ),
    },
)


# Lightning

_LIGHTNING = "lightning_checkpoint"


class _FileSave(Call):
    """Lightning's save of one file, through an fsspec transaction."""


def _lightning_role(position: int, name: str) -> FindRole:
    def find(strategy: Any, args: Args, kwargs: Kwargs) -> RankRole | None:
        is_sharded = getattr(strategy, "_state_dict_type", None) == "sharded"
        if not (is_sharded or getattr(strategy, "_save_distributed_checkpoint", False)):
            return None
        folder, rank = _folder(argument(args, kwargs, position, name)), strategy.global_rank
        return RankRole(folder, rank, strategy.world_size, is_writer=rank == 0, has_barrier=True)

    return find


def _drop_unfinished_last_checkpoints(
    wrapped: Wrapped, instance: Any, args: Args, kwargs: Kwargs
) -> Any:
    """If none is finished, they all stay, so that the resume refuses and does not start anew."""
    paths = wrapped(*args, **kwargs)
    if len(paths) < 2:
        return paths
    return {path for path in paths if not _is_passed_over(_LIGHTNING, path)} or paths


def _save_file(wrapped: Wrapped, instance: None, args: Args, kwargs: Kwargs) -> Any:
    call = _FileSave("lightning.save", str(argument(args, kwargs, 1, "filepath")))
    return call.run(lambda: wrapped(*args, **kwargs))


def _commit_from_beside(wrapped: Wrapped, file: Any, args: Args, kwargs: Kwargs) -> Any:
    """Brings fsspec's draft from TMPDIR to the target's mount, where its move is a rename."""
    if _FileSave.current() is None or not hasattr(file, "temp") or os.path.isdir(file.path):
        return wrapped(*args, **kwargs)
    # The name leaves out the target's, in which Lightning would look for a version number.
    drafts = LocalStorage(file.path).parent / f".lightning{SUFFIX}"
    claim = Claim.new(drafts)  # The draft is its own claim.
    try:
        try:
            drafts.make_hidden_folder()
            claim.write()
        except OSError as error:
            stepped_aside(_LIGHTNING, f"no draft fits beside {show(file.path)} ({cause(error)})")
            return wrapped(*args, **kwargs)
        with contextlib.suppress(OSError):
            for other in Claim.among(drafts, drafts.names()):
                if other.is_dead(claim.written):
                    other.file.remove()
        file.f.close()
        file.temp = shutil.move(file.temp, claim.file.path, copy_function=shutil.copyfile)
        claim.file.sync()
        result = wrapped(*args, **kwargs)
        drafts.parent.sync()
        acted(_LIGHTNING, f"replaced {show(file.path)} in one step")
        return result
    finally:
        claim.release()
        for leftover in (LocalStorage(file.temp), claim.file, drafts):
            with contextlib.suppress(OSError):
                leftover.remove()


def _lightning_steps(fabric: str, trainer: str) -> dict[str, Step]:
    """Lightning is published twice, under different names."""
    steps: dict[str, Step] = {
        f"{fabric}.plugins.io.torch_io:_atomic_save": _save_file,
        f"{trainer}.callbacks.model_checkpoint:ModelCheckpoint._find_last_checkpoints": (
            _drop_unfinished_last_checkpoints
        ),
    }
    arguments = ((fabric, (0, "path"), "path"), (trainer, (1, "filepath"), "checkpoint_path"))
    for package, destination, source in arguments:
        for strategy in ("fsdp:FSDPStrategy", "model_parallel:ModelParallelStrategy"):
            owner, find = f"{package}.strategies.{strategy}", _lightning_role(*destination)
            steps[f"{owner}.save_checkpoint"] = _saves(_LIGHTNING, "lightning.save", find)
            steps[f"{owner}.load_checkpoint"] = _resumes(
                _LIGHTNING, "lightning.load", _folder_argument(0, source)
            )
    return steps


# The sharded strategies write `meta.pt` after DCP's commit. A single file is drafted in TMPDIR, and
# from another mount it is copied over the old one.
LIGHTNING_CHECKPOINT = Patch(
    library=Library(("lightning", "lightning_fabric"), Releases((2, 5), (3, 0))),
    wraps_if_present={
        **_lightning_steps("lightning.fabric", "lightning.pytorch"),
        **_lightning_steps("lightning_fabric", "pytorch_lightning"),
        "fsspec.implementations.local:LocalFileOpener.commit": _commit_from_beside,
    },
)
