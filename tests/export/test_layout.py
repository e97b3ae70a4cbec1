"""Generated code is laid out as ruff would, and copied code keeps its meaning."""

from collections import Counter

import pytest

from caffelike.export.port.library import LIBRARY, NN_FILES, Library, definitions_in, formatted
from caffelike.export.port.training import MODULES
from tests.export.running import assert_tidy
from tests.workspace import ROOT


def test_no_two_files_of_nn_define_one_name():
    files = [file for pattern in NN_FILES for file in ROOT.glob(f"caffelike/{pattern}")]
    found = [x for file in files for x in definitions_in(file.read_text()) if not x.path]
    names = Counter(name for x in found for name in x.names)
    assert [name for name, count in names.items() if count > 1] == []
    assert names.keys() == Library(*NN_FILES).definitions.keys()


@pytest.mark.parametrize("module", ["optimizer", "utils", "losses"])
def test_a_whole_module_is_tidy(tmp_path, module):
    library, docstring = MODULES[module]
    [text] = formatted({"whole.py": library.write(docstring, wanted=library.definitions)}).values()
    (tmp_path / "whole.py").write_text(text)
    assert_tidy(tmp_path)


def test_each_definition_is_tidy_without_its_options(tmp_path):
    names = sorted(set(LIBRARY.definitions) - {"accuracy_with_void"})  # It uses per_class.
    calls = "\n".join(f"{name}()" for name in names)
    [text] = formatted({"a.py": LIBRARY.write("All.", calls, callers=calls)}).values()
    assert ("doubled" in text, "per_class" in text) == (False, False)
    (tmp_path / "a.py").write_text(text)
    assert_tidy(tmp_path)
