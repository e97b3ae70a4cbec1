"""Which interpreter a project's code gets."""

import os
import re
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import pytest

from caffelike import InputError
from caffelike.compat import interpreters, syntax, version
from tests.old_pythons import old_python
from tests.projects.files import notebook, write

OLD = datetime(2018, 6, 1).timestamp()
HELPER = "def margin(size, crop):\n    return (size - crop) / 2\n"
SCRIPT = "import helper\nprint(helper.margin(256, 227))\n"
LAYER = """import caffe, helper
class Margin(caffe.Layer):
    def reshape(self, bottom, top): top[0].reshape(1)
    def forward(self, bottom, top): top[0].data[...] = helper.margin(*eval(self.param_str))
"""


def chosen(script="main.py", flag=""):
    with interpreters.choosing(flag):
        return interpreters.choose(Path(script))


def make_old():
    for file in Path().rglob("*.py"):
        os.utime(file, (OLD, OLD))


def commit(day):
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com"]
    for words in (["init"], ["add", "*.py"], ["commit", "-m", "a", "--date", f"{day}T12:00"]):
        subprocess.run([*git, *words], check=True, capture_output=True)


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
        ("if w:\n  k = (w - h) / 2\nelse:\n  k = h / 2\nx[:, k : k + h]", 2),
        ("x[: n / 2 + 1]", 2),
        ("x[: int(n / 2)], y[n / 2]", None),
        ("k = n / 2\nk = int(k)\nx[k:]", None),
        ("a = 1  # café".encode(), 3),
        ("#!/usr/bin/python\n# coding: utf-8\n# café".encode(), None),
        ("a = 1  # café".encode("utf-8-sig"), None),
        ("\n\n# coding: utf-8\n# café".encode(), 3),
    ],
)
def test_what_a_file_shows(source, expected):
    assert version.read_facts(source).version == (expected or 0)


@pytest.mark.parametrize(
    "source",
    [
        "print >>f, 'a' % b,\nprint\nif a: print [x for x in b]; print ur'\\d'",
        "try: pass\nexcept (A, B), e: raise A, 'b'",
        "exec code in names",
        "a = `1` <> 10L, 0755, 0xFFL, 1.05, 1e-05",
        "def f(a, (b, c)): return lambda (d, e): d",
        "print call(async=1).async, max(x for x in a,)",
        "True, False = 1, 0",
        'print \'it\\\'s\' + """a\nb"""  # it\'s',
    ],
)
def test_python_2s_forms_are_read(source):
    assert version.read_facts(source).version == 2
    (*_, last) = syntax.parse(f"{source}\nimport a; b = 'net.prototxt'").body
    assert (last.lineno, last.value.value) == (source.count("\n") + 2, "net.prototxt")


@pytest.mark.parametrize(
    ("other", "flag", "expected"),
    [
        ({}, "", "today"),
        ({"tools/old.py": "print 'a'"}, "", "2.7"),
        ({"tools/old.py": "print 'a'"}, "3", "today"),
        ({}, "2", "2.7"),
        ({}, "3.6", "3.6"),
        ({}, sys.executable, sys.executable),
        ({"demo.ipynb": notebook("print 'a'", kernel="python3")}, "", "2.7"),
        ({"demo.ipynb": notebook("xrange(2)"), "damaged.ipynb": "[]"}, "", "today"),
        ({"tools/old.py": "print 'a'", "helper.py": HELPER + "f''"}, "", "today"),
        ({"tools/old.py": "print 'a'", "helper.py": HELPER + "import torch"}, "", "today"),
        ({"tools/old.py": "print 'a'", "main.py": SCRIPT + "f''"}, "", "today"),
        ({"main.py": SCRIPT + "f''", "helper.py": HELPER + "def f(): xrange(1)"}, "", "today"),
        ({"tools/new.py": "f''", "helper.py": HELPER + "xrange(1)"}, "", "2.7"),
        ({"main.py": SCRIPT + "1L", "helper.py": HELPER + "import pathlib"}, "", "2.7"),
        ({"env/pyvenv.cfg": "", "env/old.py": "print 'a'"}, "", "today"),
        ({"caffe/Makefile.config.example": "", "caffe/old.py": "print 'a'"}, "", "today"),
    ],
)
def test_proof_decides_between_2_and_3(project, other, flag, expected):
    write({"main.py": SCRIPT, "helper.py": HELPER} | other)
    assert chosen(flag=flag).name == expected
    assert not os.environ.get(interpreters.VARIABLE)


@pytest.mark.parametrize(
    ("addition", "flag", "expected"),
    [
        ("f''", "", ("3.6", False)),
        ("", "3", ("3.6", False)),
        ("", "", ("2.7", True)),
        ("", "today", ("today", False)),
        ("import torch.nn", "", ("today", False)),
        ("from caffelike import load_net", "", ("today", False)),
        ("(a := 1)", "", ("today", False)),
    ],
)
def test_old_files_get_an_old_python(project, addition, flag, expected):
    write({"main.py": SCRIPT, "helper.py": HELPER + addition})
    make_old()
    found = chosen(flag=flag)
    assert (found.name, found.is_guess) == expected


@pytest.mark.parametrize(("day", "expected"), [("2018-06-01", "3.6"), ("2025-06-01", "today")])
def test_gits_first_date_counts_and_not_the_files(project, day, expected):
    write({"main.py": "f''"})
    commit(day)
    write({"main.py": "f'edited'"})
    commit("2026-01-01")
    if expected == "today":
        make_old()
    assert (chosen().name, chosen().reason[-10:]) == (expected, day)


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({"a/old.py": "1L", "b/new.py": "f''"}, ["a/old.py", "b/new.py"]),
        ({"main.py": SCRIPT + "f''", "helper.py": HELPER + "1L"}, ["main.py", "helper.py"]),
        ({"main.py": SCRIPT + "1L", "helper.py": HELPER + "f''"}, ["main.py", "helper.py"]),
        ({"main.py": SCRIPT + "1L", "helper.py": "import torch"}, ["main.py", "helper.py"]),
        (
            {"helper.py": "from a import old\nimport new", "a/old.py": "1L", "new.py": "f''"},
            ["a/old.py", "new.py"],
        ),
    ],
)
def test_proof_that_conflicts_stops_the_run(project, files, named):
    write({"main.py": SCRIPT, "helper.py": HELPER} | files)
    result = project.command("run", "main.py")
    assert (result.code, result.printed) == (1, "")
    assert re.search("{} has .*, but .*{} .*--python 2".format(*named), result.last_line)


@pytest.mark.parametrize(
    ("kernel", "cells", "expected"),
    [
        ("python2", [], "2.7"),
        ("python3", [], "today"),
        ("python3", ["%matplotlib inline\nfor x in a:\n  !ls\n  print x", "cd a"], "2.7"),
        ("python3", ["xrange = range", "xrange(1)"], "today"),
        (None, ["for _ in xrange(1): pass"], "2.7"),
        ("python2", ["x = f''"], "today"),
        ("python2", ["import pathlib"], "2.7"),
    ],
)
def test_a_notebooks_code_and_then_its_kernel_decide(project, kernel, cells, expected):
    write({"n.ipynb": notebook(*cells, kernel=kernel)})
    assert chosen("n.ipynb").name == expected


@pytest.mark.parametrize("mark", [".git/HEAD", "LICENSE", "README.md"])
def test_a_script_that_is_run_from_its_own_folder(project, monkeypatch, mark):
    write({f"top/{mark}": "", "top/lib/old.py": "xrange(1)", "top/tools/main.py": "print(7 / 2)"})
    monkeypatch.chdir("top/tools")
    assert chosen()[:2] == ("2.7", "lib/old.py uses xrange (line 1)")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("header", "encoding"), [("", "utf-8-sig"), ("# coding: gbk", "gbk")])
def test_source_as_it_is_saved(project, newline, header, encoding):
    source = f"{header}\n# 注释\nif 1:\n\tprint u'图' + '片'  \n\f\n  "
    Path("main.py").write_bytes(source.replace("\n", newline).encode(encoding))
    assert chosen().name == "2.7"


def test_the_cache_follows_edits_and_may_be_damaged(project):
    write({"main.py": "print 7"})
    assert chosen().name == "2.7"
    write({"main.py": "print(7)"})
    assert chosen().name == "today"
    for entry in version.cache.home().glob("python/*"):
        entry.write_bytes(entry.read_bytes()[:-3])
    assert chosen().name == "today"


def test_an_interpreter_that_is_not_there():
    with pytest.raises(InputError, match="give 2, 3"):
        chosen(flag="2.6")


def test_an_old_script_gets_one_line_its_arguments_and_its_exit_code(project):
    old_python("2.7")
    script = "import sys, helper\nprint helper.margin(256, 227), sys.argv\nsys.exit(7)"
    write({"main.py": script, "lib/helper.py": HELPER})
    result = project.command("run", "--python-path", "lib", "main.py", "--gpu", "0")
    assert (result.code, result.printed) == (7, "14 ['main.py', '--gpu', '0']\n")
    assert result.log.endswith(
        "] Running main.py on Python 2.7: main.py has Python 2 syntax (line 2)\n"
    )
    assert result.log.count("\n") == 1


def test_the_users_own_interpreter(project):
    write({"main.py": "import sys\nprint(sys.executable)"})
    python = str(old_python("3.6")[0])
    assert printed(project, "--python", python, "main.py") == python


@pytest.mark.parametrize(
    ("files", "loss"),
    [
        ({"code/margins.py": LAYER + "print 'imported'"}, "14"),
        ({"code/margins.py": LAYER + "f''", "code/old.py": "1L"}, "14.5"),
    ],
)
def test_a_python_layer_under_train(project, files, loss):
    old_python("2.7")
    write(files | {"code/helper.py": HELPER})
    project.write(
        'layer { name: "a" type: "Python" top: "a" loss_weight: 1 '
        'python_param { module: "margins" layer: "Margin" param_str: "256, 227" } }'
    )
    assert f"Iteration 4, loss = {loss}\n" in project.train("--python-path", "code")


def test_a_layer_without_proof_follows_its_script(project, monkeypatch):
    write({"main.py": "f''", "margins.py": LAYER, "old.py": "1L"})
    monkeypatch.syspath_prepend(project.folder)
    interpreters.for_script(Path("main.py"))
    assert interpreters.for_layer("margins") is None


@pytest.mark.parametrize(
    ("code", "place"),
    [
        ("print(helper.margin(256, 227))", "helper.py, line 2"),
        ("import numpy\ntry: numpy.arange(3).sum() / 2\nexcept: pass", "main.py, line 4"),
        ("x = [7]\nx[0] /= 2", "main.py, line 4"),
    ],
)
def test_old_code_without_proof_stops_where_a_division_would_differ(project, code, place):
    old_python("2.7")
    start = "import helper\nprint(helper.margin(256, 224) + 7 / 2.)\n"
    write({"main.py": start + code, "helper.py": HELPER})
    make_old()
    result = project.command("run", "main.py")
    assert (result.code, result.printed) == (1, "19.5\n")
    assert re.search(f"{place}: Python 2 rounds .* --python 2 or --python 3", result.last_line)


@pytest.mark.parametrize(
    ("flags", "source", "ending"),
    [
        (["--python", "3"], "print 'a'", "add --python 2 or --python 3.6"),
        ([], "n = 4\n[0] * (n / 2)", "add --python 2 or --python 3.6"),
        ([], "import cv2\ncv2.adaptiveBilateralFilter", "add --python 2 or --python 3.6"),
        ([], "import absent", "main.py, line 1)"),
        (["--python", "2"], "import absent", "`caffelike env add 2.7 PACKAGE` installs it."),
    ],
)
def test_an_error_says_what_to_try(project, flags, source, ending):
    if "2" in flags:
        old_python("2.7")
    write({"main.py": source})
    assert project.command("run", *flags, "main.py").last_line.endswith(ending)


def test_a_worker_that_a_layer_forks_under_train_can_be_ended(project):
    source = """import caffe, multiprocessing, signal
def is_default(): return signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
class Forking(caffe.Layer):
    def reshape(self, bottom, top): top[0].reshape(1)
    def forward(self, bottom, top):
        pool = multiprocessing.get_context("fork").Pool(1)
        print(is_default(), pool.apply(is_default))
        pool.close(); pool.join()"""
    write({"forking.py": source})
    project.write(
        'layer { name: "a" type: "Python" top: "a" loss_weight: 1 '
        'python_param { module: "forking" layer: "Forking" } }'
    )
    result = project.attempt("--python-path", ".", max_iter=1)
    assert result.printed.startswith("False True\n")
