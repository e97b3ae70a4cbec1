"""The package keeps the structure that docs/architecture.md describes."""

import re
import tomllib
from pathlib import Path

from tools.count_type_tests import type_tests

ROOT = Path(__file__).parents[1]
# Lower it when the count falls.
MOST_TYPE_TESTS = 54


def test_few_lines_test_a_layers_type():
    found = list(type_tests())
    assert 0 < len(found) <= MOST_TYPE_TESTS, "Ask kind_of or the layer:\n" + "\n".join(found)


def test_the_table_of_packages_is_the_import_contract():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    [layers] = [each["layers"] for each in contracts["contracts"] if each["type"] == "layers"]
    table = (ROOT / "docs/architecture.md").read_text().split("| Package |")[1].split("\n\n")[0]
    rows = [re.findall(r"`(\w+)`", row.split("|")[1]) for row in table.splitlines()[2:]]
    assert rows == [layer.split(" | ") for layer in layers]
