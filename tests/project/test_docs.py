"""Every example in the docs runs, and every link leads somewhere."""

import re
import sys

import pytest

from torchckpt_compat._engine.attach import patch_named
from torchckpt_compat._patches import GROUPS, ON_BY_DEFAULT

from helpers import ROOT, TORCH, examples_of, run

pytestmark = pytest.mark.tooling
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WITH_EXAMPLES = [page for page in PAGES if re.search("```(python|sh)", page.read_text())]


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    assert run(sys.executable, "-c", examples_of(page), cwd=tmp_path).returncode == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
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


def test_the_list_of_patches_is_that_of_the_code():
    lines = (ROOT / "docs" / "patches.md").read_text().splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    words = {row[0]: re.findall("`(.*?)`", row[1]) for row in rows if len(row) == 2}
    listed = {row[0].strip("`"): row[1:] for row in rows if len(row) == 6 and row[0][0] == "`"}
    assert listed.keys() == ON_BY_DEFAULT.keys()
    for name, (group, default, gate, wraps, upstream) in listed.items():
        patch = patch_named(name)
        assert group == "".join(own for own in GROUPS if name in GROUPS[own]), name
        assert default == ("on" if ON_BY_DEFAULT[name] else "off"), name
        assert gate == f"{patch.torch}{', probed' * bool(patch.probe)}", name
        assert re.findall(r"\((.*)\)", upstream) == list(filter(None, [patch.upstream])), name
        if patch.library:  # `trainers.md` names its calls.
            assert f"| `{name}` |" in (ROOT / "docs" / "trainers.md").read_text()
            continue
        targets = {t for word in wraps.split(", ") if word for t in words.get(word, [word[1:-1]])}
        if sys.version_info < (3, 13):
            targets.discard("dcp.utils._wrap_exception")
        if TORCH >= (2, 3):
            targets = {t for t in targets if not re.match(r"dcp.*\.(save|load)_state_dict", t)}
        paths = (path.replace(":", ".") for path in {**patch.wraps, **patch.wraps_if_present})
        assert targets == {path.replace("torch.distributed.checkpoint", "dcp") for path in paths}
