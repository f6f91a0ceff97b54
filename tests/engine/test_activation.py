"""The ways in, each in a real interpreter."""

import json
import shutil
import site
import sys

import pytest

from helpers import ROOT, environment, examples_of, python, run, torchrun

pytestmark = pytest.mark.tooling

PROTOCOL = """
import io, torch
def protocol():
    torch.save(1, buffer := io.BytesIO(), _use_new_zipfile_serialization=False)
    return buffer.getvalue()[1]
"""
WORKER = f"""{PROTOCOL}
import multiprocessing
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert (protocol(), pool.apply(protocol)) == (5, 5)
"""
SWITCHED_ON = """
import json, torchckpt_compat as compat
print(json.dumps([name for name, patch in compat.status().items() if patch.state != "off"]))
"""


@pytest.mark.parametrize(
    "imports",
    [
        "torchckpt_compat, torch, torch.distributed.checkpoint",
        "torch, torchckpt_compat, torch.distributed.checkpoint",
        "torch.distributed.checkpoint, torchckpt_compat",
    ],
)
def test_one_import_in_any_order(imports, written_by):
    python(f"""import {imports}{PROTOCOL}
import scenarios
assert protocol() == 5
assert type(torch.__spec__.loader).__name__ == "SourceFileLoader"
folder = {str(written_by("2.6.0") / "adamw_step_lr")!r}
assert scenarios.outcome("adamw_step_lr", folder) == ("right", "")
""")


def test_the_import_loads_nothing_heavy():
    python("""
        import sys
        before = set(sys.modules)
        import torchckpt_compat as compat
        new = {name for name in set(sys.modules) - before if "torchckpt_compat" not in name}
        assert new <= {"__future__"}, new
        assert compat.status()["safe_load"].state == "waiting"
        assert not {"torch", "wrapt"} & set(sys.modules)
        import torch
        assert "torch.distributed.checkpoint" not in sys.modules
    """)


def test_with_the_switch_off_only_blocks_act():
    code = f"""import torchckpt_compat as compat{PROTOCOL}
assert torch.save is torch.serialization.save
with compat.patched():
    assert protocol() == 5
assert protocol() == 2
"""
    python(code, TORCHCKPT_COMPAT="0")


@pytest.mark.parametrize(
    "value",
    [
        "1,+atomic_save,-pickle_protocol_5",
        " On , + atomic-save ; -Pickle-Protocol-5 ",
        "'true atomic_save -pickle_protocol_5'",
        "+atomic_save,-pickle_protocol_5,",
    ],
)
def test_a_list_changes_the_set(value):
    done = python(SWITCHED_ON, TORCHCKPT_COMPAT=value)
    assert {"atomic_save", "safe_load"} <= set(json.loads(done.stdout))
    assert "pickle_protocol_5" not in done.stdout
    assert done.stderr == ""


@pytest.mark.parametrize("value", ["0", "false", "OFF", " no "])
def test_the_spellings_of_off(value):
    assert json.loads(python(SWITCHED_ON, TORCHCKPT_COMPAT=value).stdout) == []


def test_sitecustomize_reaches_torchrun_workers_and_spawned_children(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import torchckpt_compat\n")
    (tmp_path / "worker.py").write_text(WORKER)
    torchrun(2, tmp_path / "worker.py", env=environment([tmp_path]))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository of the files that make the package."""
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "torchckpt_compat", folder / "torchckpt_compat")
    for name in ("pyproject.toml", "README.md", "torchckpt_compat.pth", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@localhost")
    for command in ("init -q", "add .", "commit -qm source"):
        run(*git, *command.split(), cwd=folder)
    return folder


def install(folder, *requirement):
    """A new virtual environment that borrows torch, wrapt and the build tools from this one."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    packages = next(folder.glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    pip = ("-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--ignore-installed")
    run(folder / "bin" / "python", *pip, *requirement, env=outside(), cwd=folder)
    return folder / "bin" / "python"


def outside(**variables):
    return {**environment(**variables), "PYTHONPATH": ""}


@pytest.fixture(scope="module")
def installed(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=source)
    return install(folder / "venv", next(folder.glob("*.whl")))


def test_the_wheel_activates_torchrun_workers_and_spawned_children(installed, tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    env = outside(TORCHCKPT_COMPAT="1")
    torchrun(2, "worker.py", interpreter=installed, env=env, cwd=tmp_path)


@pytest.mark.parametrize(
    ("value", "active"),
    [("1", True), ("Yes,-safe_load", True), ("", False), ("0", False), ("off", False)],
)
def test_start_up_imports_the_package_only_when_asked(installed, tmp_path, value, active):
    code = "import sys; print(sorted({'torch', 'wrapt', 'torchckpt_compat'} & set(sys.modules)))"
    done = run(installed, "-c", code, env=outside(TORCHCKPT_COMPAT=value), cwd=tmp_path)
    assert (done.stdout.strip(), done.stderr) == (str(["torchckpt_compat"] * active), "")


@pytest.mark.parametrize("flags", [(), ("-W", "error")])
def test_an_unknown_word_warns_once_and_the_import_still_works(installed, tmp_path, flags):
    env = outside(TORCHCKPT_COMPAT="ture,-safe_load")
    done = run(installed, *flags, "-c", SWITCHED_ON, env=env, cwd=tmp_path)
    assert done.stderr.count("'ture'") == 1
    assert "pickle_protocol_5" in done.stderr
    assert {"pickle_protocol_5", "safe_load"} & set(json.loads(done.stdout)) == {
        "pickle_protocol_5"
    }


def test_the_wheel_has_the_command_and_the_type_marker(installed, tmp_path):
    command = installed.with_name("torchckpt-compat")
    done = run(command, "status", env=outside(TORCHCKPT_COMPAT="1"), cwd=tmp_path)
    assert "Start-up activation: on" in done.stdout
    assert list(installed.parent.parent.glob("lib/*/site-packages/torchckpt_compat/py.typed"))


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_examples_of_the_readme_run_on_an_installed_package(
    installed, source, tmp_path, origin
):
    if origin == "git":
        installed = install(tmp_path / "venv", f"git+{source.as_uri()}")
    code = f"{PROTOCOL}\nassert protocol() == 5\n{examples_of(ROOT / 'README.md')}"
    code += "\nprint(compat.__file__)"
    done = run(installed, "-c", code, env=outside(TORCHCKPT_COMPAT="1"), cwd=tmp_path)
    assert done.stdout.splitlines()[-1].startswith(str(installed.parent.parent))
