from pathlib import Path

import pytest

from tests.compat.reference import CASES, recorded


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CASES)
def test_a_program_prints_what_it_did_under_python_2(project, name):
    for module in {"yaml", "lmdb"} & set(CASES[name].replace(",", " ").split()):
        pytest.importorskip(module)
    Path("case.py").write_text(CASES[name], "utf-8")
    result = project.command("run", "--python", "2", "case.py")
    assert result.code == 0, result.log
    assert result.printed.split("\n") == recorded()[name]
