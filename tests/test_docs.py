import re

import pytest

from caffelike.cli.main import caffelike
from tests.workspace import ROOT
from tools import write_layer_table

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_layer_table_is_current():
    assert write_layer_table.PAGE.read_text() == write_layer_table.page()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_architectures_example_is_the_real_source():
    layer, row = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.S
    )
    assert row in (ROOT / "tests/parity/more_layer_cases.py").read_text()
    source = (ROOT / "caffelike/layers/activations.py").read_text()
    assert [part for part in layer.split("\n\n") if part.strip() not in source] == []


def test_the_readme_lists_every_page_and_command():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
    assert [name for name in caffelike.commands if f"`{name}`" not in readme] == []
