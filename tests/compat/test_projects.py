"""Which Python a project's files run as, and what is left alone."""

import json
import os
import re
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest

from caffelike.compat import project as projects
from caffelike.compat import syntax, version

HELPER = "def margin(size, crop):\n    return (size - crop) / 2\n"
SCRIPT = "import helper\nprint(helper.margin(256, 227))\n"
LAYER = """import caffe, helper
class Margin(caffe.Layer):
    def reshape(self, bottom, top): top[0].reshape(1)
    def forward(self, bottom, top): top[0].data[...] = helper.margin(*eval(self.param_str))
"""


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def notebook(code):
    cells = [
        {"cell_type": "markdown", "source": "print 'a'"},
        {"cell_type": "code", "source": [code]},
    ]
    return json.dumps({"cells": cells})


def printed(project, *arguments):
    result = project.command("run", *arguments)
    assert result.code == 0, result.log
    return result.printed.strip()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("print 'a'", 2),
        ("if 1:\n        a = 1\n\tb = 2", 2),
        ("#!/usr/bin/env python2.7\n", 2),
        ("for i in xrange(3): pass", 2),
        ("import cPickle", 2),
        ("from itertools import izip", 2),
        ("import itertools as it\nit.imap(f, a)", 2),
        ("import urllib\nurllib.urlretrieve(a)", 2),
        ("from sys import maxint", 2),
        ("pool.imap(f, a), series.iteritems(), store.has_key(1), limits.maxint", None),
        ("from . import Queue\nfrom io import StringIO", None),
        ("from urllib import request", 3),
        ("import caffelike", 3),
        ("class A:\n    def __long__(self): return long(1)", None),
        ("def f(*, a): pass", 3),
        ("import sys\nreload(sys)", 2),
        ("import pathlib\nxrange(2)", 2),
        ("range(0, size / 2)", 2),
        ("def f(depth):\n    n = (depth - 4) / 3\n    return range(n)", 2),
        ("n = 7 / 2\nn = int(n)\nrange(n), range(int(7 / 2))", None),
        ("from __future__ import division\nrange(4 / 2)", None),
        ("print('a', 1 / 2)", None),
        ("try: import cPickle\nexcept ImportError: pass", None),
        ("from six.moves import xrange\nxrange(2)", None),
        ("import sys\nif sys.version_info[0] < 3: text = unicode", None),
        ("long = 3\nprint(long)  # xrange", None),
        ("print('a' 3)", None),
        ("print(f'{1}')\nxrange(2)", 3),
        ("print('a', end='')", 3),
        ("open('a', encoding='utf-8')", 3),
        ("#!/usr/bin/python3\n", 3),
    ],
)
def test_what_a_file_shows(source, expected):
    assert getattr(version.sign(source), "version", None) == expected
    assert bool(version.sign_of_2(source.encode())) == (expected == 2)


@pytest.mark.parametrize(
    ("other", "flags", "expected"),
    [
        ({}, [], "14.5"),
        ({"tools/old.py": "print 'a'"}, [], "14"),
        ({"tools/old.py": "print 'a'"}, ["--python", "3"], "14.5"),
        ({}, ["--python", "2"], "14"),
        ({"demo.ipynb": notebook("print 'a'")}, [], "14"),
        ({"demo.ipynb": notebook("xrange(2)"), "damaged.ipynb": "[]"}, [], "14.5"),
        ({"tools/old.py": "print 'a'", "helper.py": HELPER + "f''"}, [], "14.5"),
        ({"tools/old.py": "print 'a'", "main.py": SCRIPT + "f''"}, [], "14.5"),
        ({"main.py": SCRIPT + "f''", "helper.py": HELPER + "def f(): xrange(1)"}, [], "14.5"),
        ({"tools/new.py": "f''", "helper.py": HELPER + "xrange(1)"}, [], "14"),
        ({"main.py": SCRIPT + "1L", "helper.py": HELPER + "import pathlib"}, [], "14"),
        ({"main.py": SCRIPT + "f''", "helper.py": HELPER + "1L"}, ["--python", "2"], "14"),
        ({"env/pyvenv.cfg": "", "env/old.py": "print 'a'"}, [], "14.5"),
        ({"caffe/Makefile.config.example": "", "caffe/old.py": "print 'a'"}, [], "14.5"),
    ],
)
def test_the_project_decides_for_a_file_that_is_valid_in_both(project, other, flags, expected):
    write({"main.py": SCRIPT, "helper.py": HELPER} | other)
    assert printed(project, *flags, "main.py") == expected
    assert not os.environ.get(projects.VERSION_VARIABLE)


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({"a/old.py": "1L", "b/new.py": "f''"}, ["a/old.py", "b/new.py"]),
        ({"main.py": SCRIPT + "f''", "helper.py": HELPER + "1L"}, ["main.py", "helper.py"]),
        ({"main.py": SCRIPT + "1L", "helper.py": HELPER + "f''"}, ["main.py", "helper.py"]),
        (
            {"helper.py": "from a import old\nimport new", "a/old.py": "1L", "new.py": "f''"},
            ["a/old.py", "new.py"],
        ),
    ],
)
def test_signs_that_conflict_stop_the_run(project, files, named):
    write({"main.py": SCRIPT, "helper.py": HELPER} | files)
    result = project.command("run", "main.py")
    assert (result.code, result.printed) == (1, "")
    assert re.search("{} has .*, but .*{} has .*--python 2".format(*named), result.last_line)


def test_a_layer_in_a_package_decides_for_what_it_imports(project):
    write({"code/own/margins.py": LAYER + "f''", "code/helper.py": HELPER, "code/old.py": "1L"})
    project.write(
        'layer { name: "a" type: "Python" top: "a" loss_weight: 1 '
        'python_param { module: "own.margins" layer: "Margin" param_str: "256, 227" } }'
    )
    assert "Iteration 4, loss = 14.5\n" in project.train("--python-path", "code")


def test_python_3_decides_for_what_it_imports_from_elsewhere(project, monkeypatch):
    write({"a/main.py": "import sys; sys.path += [f'../other']\n" + SCRIPT})
    write({"other/helper.py": HELPER, "other/old.py": "1L"})
    monkeypatch.chdir("a")
    assert printed(project, "main.py") == "14.5"


@pytest.mark.parametrize("mark", [".git/HEAD", "LICENSE", "README.md"])
def test_a_script_that_is_run_from_its_own_folder(project, monkeypatch, mark):
    write({f"top/{mark}": "", "top/lib/old.py": "xrange(1)", "top/tools/main.py": "print(7 / 2)"})
    monkeypatch.chdir("top/tools")
    result = project.command("run", "main.py")
    assert result.printed == "3\n"
    assert result.log.count("top as Python 2: lib/old.py uses xrange (line 1)") == 1


def test_python_2_imports_python_2_from_elsewhere_but_no_installed_package(project, monkeypatch):
    script = "import sys; sys.path += ['../lib', '../site']\nimport helper, package\n"
    write({"a/main.py": script + "print helper.margin(3, 0), package.margin(3, 0)"})
    write(
        {"lib/helper.py": HELPER, "site/package.py": HELPER, "site/package-1.dist-info/RECORD": ""}
    )
    monkeypatch.chdir("a")
    assert printed(project, "main.py") == "1 1.5"


def test_a_python_layer_under_train(project):
    write({"code/margins.py": LAYER + "print 'imported'", "code/helper.py": HELPER})
    project.write(
        'layer { name: "a" type: "Python" top: "a" loss_weight: 1 '
        'python_param { module: "margins" layer: "Margin" param_str: "256L, 227" } }'
    )
    assert "Iteration 4, loss = 14\n" in project.train("--python-path", "code")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("header", "encoding"), [("", "utf-8-sig"), ("# coding: gbk", "gbk")])
def test_source_as_it_is_saved(project, newline, header, encoding):
    name = encoding.removesuffix("-sig")
    source = f"{header}\n# 注释\nif 1:\n\tprint map(ord, u'图' + '片'.decode('{name}'))  \n\f\n  "
    write({"main.py": source.replace("\n", newline).encode(encoding)})
    assert printed(project, "main.py") == str([ord("图"), ord("片")])


def test_a_traceback_shows_only_the_users_files_and_lines(project):
    lines = ["def f((a, b)):", "    print 'é', '''", "'''", "    return a \\", "  / b", "f((1, 0))"]
    write({"old.py": "\n".join(lines), "main.py": "\nimport old"})
    log = project.command("run", "main.py").log
    places = re.findall(r'File ".*/(.*)", line (\d+)', log)
    assert places == [("main.py", "2"), ("old.py", "6"), ("old.py", "4")]
    assert "    f((1, 0))\n" in log


@pytest.mark.parametrize(
    ("flags", "source", "ending"),
    [
        (["--python", "3"], "print 'a'", "this is Python 2 syntax, which needs --python 2"),
        ([], "n = 4\n[0] * (n / 2)", "If it was written for Python 2, add --python 2"),
        (["--python", "2"], "next(map(str, [1]))", "for Python 3, add --python 3"),
        (
            [],
            "import cv2\ncv2.adaptiveBilateralFilter",
            "has removed it, and caffelike has no stand-in",
        ),
        ([], "from PIL.Image import isImageType", "has removed it, and caffelike has no stand-in"),
        ([], "print 'a'\nif 1 print", "invalid syntax (main.py, line 2)"),
        ([], "import __main__\n__main__.absent", "main.py, line 2)"),
        ([], "import absent", "main.py, line 1)"),
    ],
)
def test_an_error_says_what_to_try(project, flags, source, ending):
    write({"main.py": source})
    assert project.command("run", *flags, "main.py").last_line.endswith(ending)


def test_the_cache_spares_a_second_translation_and_follows_edits(project, monkeypatch):
    write({"main.py": "print 7 / 2"})
    before = sorted(Path().iterdir())
    assert printed(project, "main.py") == "3"
    with monkeypatch.context() as patch:
        patch.setattr(syntax, "_fix", None)
        patch.setattr(projects, "_opened", {})
        assert printed(project, "main.py") == "3"
    write({"main.py": "print 9 / 2"})
    assert printed(project, "main.py") == "4"
    for entry in Path(os.environ["XDG_CACHE_HOME"]).glob("caffelike/python/*"):
        entry.write_bytes(entry.read_bytes()[:-3])
    assert printed(project, "main.py") == "4"
    monkeypatch.setenv("XDG_CACHE_HOME", "main.py")
    assert printed(project, "main.py") == "4"
    assert sorted(Path().iterdir()) == before


def test_a_sum_of_many_terms(project):
    write({"main.py": "x = 1\nprint " + " + ".join(["x"] * 400)})
    assert printed(project, "main.py") == "400"


def test_old_numpy_reaches_python_3_and_no_further(project):
    source = """import json, numpy as np
a, loss = np.zeros((4 / 2, 3)), np.array([0.5])
a[2 / 2, : 4 / 2] = 1
a[0, 0] = loss
print(json.dumps([a.tolist(), float(loss), "%.1f" % loss, len(a.tostring()), a == [], 1 / 2]))"""
    write({"main.py": source})
    expected = [[[0.5, 0, 0], [1, 1, 0]], 0.5, "0.5", 48, False, 0.5]
    assert json.loads(printed(project, "main.py")) == expected
    with pytest.raises(TypeError):
        np.zeros(2.0)


def test_python_3_prints_what_it_does_without_translation(project, capsys):
    source = """from __future__ import annotations
import asyncio, builtins, dataclasses, enum, math, typing, numpy as np
from math import *
from os import path as paths, sep
T = typing.TypeVar("T")
@dataclasses.dataclass
class Box(typing.Generic[T]):
    count: typing.ClassVar[int] = 1
    sides: list[T] = dataclasses.field(default_factory=list[T])
class Kind(enum.Enum):
    value = 1
    show = math.floor(2.5)
class Spy:
    def __getitem__(self, index): return print("get", index) or 1
    def __setitem__(self, index, value): print("set", index, value)
async def wait(x: dict[str, T]) -> list[T]: return x[min(x)]
spy, index = Spy(), (1.5, 2)
spy[index[0] :: 2, ...] += spy[*index]
spy[print("index")] = print("value")
match Kind.show:
    case Kind.value: print("wrong")
    case Kind.show: print(Box(), Box.__annotations__, wait.__annotations__, Kind.show.value)
builtins.added = 3
print(asyncio.run(wait({0.5: 1})), added, f"{index[len(sep)]=}", 7 % index[1], round(2.5), floor(e))
del builtins.added
print(np.uint8([200]) + np.uint8(100), np.zeros(2) == None, paths.sep, int("11", base=index[1]))
"""
    write({"main.py": source})
    ours = printed(project, "main.py")
    exec(source, vars(sys.modules["__main__"]))
    assert ours == capsys.readouterr().out.strip()


def test_a_datum_takes_and_gives_text_as_its_data(project):
    source = """import caffe
d = caffe.proto.caffe_pb2.Datum()
print d.data == '',
d.data, d.label = 'ab', True
print d.data + 'c', ord(d.data[0]), d.label"""
    write({"main.py": source})
    assert printed(project, "main.py") == "True abc 97 1"


def test_a_table_that_is_split_at_white_space(project, monkeypatch):
    pandas = ModuleType("pandas")
    pandas.read_csv = lambda path, sep=",": re.split(sep, Path(path).read_text())
    monkeypatch.setitem(sys.modules, "pandas", pandas)
    source = "import pandas\nprint(pandas.read_csv('log.train', delim_whitespace=True))"
    write({"main.py": source, "log.train": "0  0.5"})
    assert printed(project, "main.py") == "['0', '0.5']"


def test_numpys_values_where_libraries_now_want_pythons(project):
    source = """import cv2, h5py, numpy as np, matplotlib.pyplot as plt
image = np.zeros((1, 1, 3), np.uint8)
print cv2.getRotationMatrix2D(tuple(np.array([4, 6]) / 2), 0, 2)[:, 2].tolist(),
for colour in (np.array([1, 2, 3]), tuple(np.array([4, 5, 6]))):
    print cv2.circle(image, (0, 0), 1, colour, -1).ravel().tolist(),
with h5py.File("a.h5") as file: print file.create_dataset("names", data=["cat"])[0] == "cat",
print plt.subplot(np.ceil(1.5), 2, 1).get_gridspec().nrows
plt.close()"""
    write({"main.py": source})
    assert printed(project, "main.py") == "[-2.0, -3.0] [1, 2, 3] [4, 5, 6] True 2"


def test_scikit_images_files(project, monkeypatch):
    io, saved = ModuleType("skimage.io"), {}
    io.imread, io.imsave = lambda name, as_gray: saved[name].max(), saved.__setitem__
    monkeypatch.setitem(sys.modules, "skimage.io", io)
    source = """import numpy
from skimage.io import imread, imsave
for name, shape in (("a.png", (1, 1, 3)), ("b.png", (1, 1)), ("c.jpg", (1, 1)), ("d.tif", (1, 1))):
    imsave(name, numpy.full(shape, 0.2))
    print imread(name, as_grey=True),"""
    write({"main.py": source})
    assert printed(project, "main.py") == "51 13107 51 0.2"


def test_a_worker_that_a_layer_forks_under_train_can_be_ended(project):
    source = """import caffe, multiprocessing, signal
def is_default(): return signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
class Forking(caffe.Layer):
    def reshape(self, bottom, top): top[0].reshape(1)
    def forward(self, bottom, top):
        pool = multiprocessing.Pool(1)
        print is_default(), pool.apply(is_default)
        pool.close(); pool.join()"""
    write({"forking.py": source})
    project.write(
        'layer { name: "a" type: "Python" top: "a" loss_weight: 1 '
        'python_param { module: "forking" layer: "Forking" } }'
    )
    result = project.attempt("--python-path", ".", max_iter=1)
    assert result.printed.startswith("False True\n")
