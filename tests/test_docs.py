import re

import pytest

from caffelike.cli.gflags import to_click_arguments
from caffelike.cli.main import JOBS, caffelike
from tests import pages
from tests.workspace import ROOT
from tools import write_command_page, write_layer_table

each_page = pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: page.name)


@pytest.mark.parametrize("tool", [write_layer_table, write_command_page])
def test_generated_pages_are_current(tool):
    assert tool.PAGE.read_text() == tool.page(), f"Run python -m {tool.__name__}"


def test_the_help_lists_each_command_once():
    assert sorted(name for names in JOBS.values() for name in names) == sorted(caffelike.commands)


def anchors(page):
    """Those that GitHub makes of the headings."""
    headings = re.findall(r"^#+ (.*)", pages.prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)]+)", pages.prose(page))
    assert [link for link in links if not resolves(link)] == []


@each_page
def test_examples_use_real_commands_and_flags(page):
    """Also in the blocks that cannot be run."""
    code = "".join(block["code"] for block in pages.blocks(page) if block["language"] == "sh")
    for line in re.findall(r"(?:^|\s)caffelike ([a-z][^#|&;\n]*)", code.replace("\\\n", " ")):
        name, *words = to_click_arguments(caffelike, line.split())
        known = {flag for option in caffelike.commands[name].params for flag in option.opts}
        ours = words[: words.index("--")] if "--" in words else words
        assert {word for word in ours if word.startswith("--")} <= {*known, "--help"}, line


def test_the_architectures_example_is_the_real_source():
    layer, row, *_ = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.S
    )
    assert row in (ROOT / "tests/parity/more_layer_cases.py").read_text()
    source = (ROOT / "caffelike/layers/activations.py").read_text()
    assert [part for part in layer.split("\n\n") if part.strip() not in source] == []


def test_the_readme_lists_every_page_and_command():
    readme = (ROOT / "README.md").read_text()
    paths = [page.relative_to(ROOT).as_posix() for page in (*pages.REFERENCE, *pages.GUIDES)]
    assert [path for path in paths if f"({path})" not in readme] == []
    assert [name for name in caffelike.commands if f"`{name}`" not in readme] == []
