import os
import re
import subprocess
import sys

import pytest

from caffelike import __version__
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


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    paths = [page.relative_to(ROOT).as_posix() for page in (*pages.REFERENCE, *pages.GUIDES)]
    assert [path for path in paths if f"({path})" not in readme] == []


def test_pages_that_the_code_names_exist():
    sources = (
        path for name in ("caffelike", "tests", "tools") for path in (ROOT / name).rglob("*.py")
    )
    named = {page for path in sources for page in re.findall(r"docs/[\w/-]+\.md", path.read_text())}
    assert "docs/commands.md" in named
    assert [page for page in named if not (ROOT / page).exists()] == []


def test_the_changelog_has_a_section_for_this_version():
    assert f"\n## {__version__}\n" in (ROOT / "CHANGELOG.md").read_text()


def test_the_manuals_line_sets_up_completion_in_bash():
    [line] = re.findall("^eval .*", write_command_page.PAGE.read_text(), re.MULTILINE)
    script = f"""{line}
        function=$(complete -p caffelike | sed 's/.*-F \\([^ ]*\\).*/\\1/')
        COMP_WORDS=(caffelike compare --opt) COMP_CWORD=2
        $function caffelike
        echo "${{COMPREPLY[@]}}"
    """
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    printed = subprocess.check_output(["bash", "-c", script], env=os.environ | {"PATH": path})
    assert printed.split() == [b"--optimizer"]
