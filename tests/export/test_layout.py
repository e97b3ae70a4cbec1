"""Generated code is laid out as ruff would, and copied code keeps its meaning."""

import ast
from collections import Counter

import pytest

from caffelike.export.port.library import NN_FILES, Library, defined_in
from caffelike.export.port.syntax import literal, wrapped
from caffelike.export.port.training import MODULES
from tests.export.running import assert_tidy
from tests.workspace import ROOT

NAMES = [f"branch_number_{index}" for index in range(9)]
LONG = {
    "call": f"x = max({', '.join(NAMES)})",
    "nested": f"x = max([{', '.join(NAMES)}], key=min({', '.join(NAMES)}))",
    "table": "x = " + literal({f"a, (b = '{name}": (1, 1e20) for name in NAMES}),
    "loop": f"for x in [{', '.join(NAMES)}]:\n        print(x, {literal('e+ (')})",
}


def test_long_lines_are_split_and_mean_the_same(tmp_path):
    for name, line in LONG.items():
        text = (
            f"def function({', '.join(NAMES)}) -> tuple[int, ...]:\n    {line}\n    return x, x\n"
        )
        (tmp_path / f"{name.replace('-', '_')}.py").write_text(wrapped(text))
        assert ast.dump(ast.parse(wrapped(text))) == ast.dump(ast.parse(text))
    assert_tidy(tmp_path)


def test_no_two_files_of_nn_define_one_name():
    files = [file for pattern in NN_FILES for file in ROOT.glob(f"caffelike/{pattern}")]
    names = Counter(name for file in files for name in defined_in(file.read_text()))
    assert [name for name, count in names.items() if count > 1] == []
    assert names.keys() == Library(*NN_FILES).definitions.keys()


@pytest.mark.parametrize("module", ["optimizer", "utils"])
def test_a_whole_module_is_tidy(tmp_path, module):
    library, docstring = MODULES[module]
    (tmp_path / "whole.py").write_text(library.write(docstring, wanted=library.definitions))
    assert_tidy(tmp_path)
