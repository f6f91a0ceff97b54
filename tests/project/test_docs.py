"""Every example in the docs runs, and every link leads somewhere."""

import re
import shlex
import sys

import pytest

from helpers import ROOT, run

pytestmark = pytest.mark.tooling
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WITH_EXAMPLES = [page for page in PAGES if re.search("```(python|sh)", page.read_text())]


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    """A page's examples run in order, in one interpreter."""
    script = ["from torchckpt_compat._cli import main as _main"]
    for language, code in re.findall(r"```(python|sh)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "python":
            script.append(code)
            continue
        for program, *arguments in map(shlex.split, code.splitlines()):
            assert program == "torchckpt-compat"
            script.append(f"assert _main({arguments!r}) == 0")
    assert run(sys.executable, "-c", "\n".join(script), cwd=tmp_path).returncode == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (path or page.name)).read_text(), re.M)
        anchors = [
            re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
        ]
        assert not anchor or anchor in anchors


def test_the_make_targets_in_the_docs_exist():
    named = {
        name
        for page in PAGES
        for name in re.findall(r"(?:^|`)make ([\w-]+)", page.read_text(), re.M)
    }
    assert (
        {"demo", "test"}
        <= named
        <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M))
    )
