import json
import os

import pytest

from caffelike.compat import environments
from caffelike.projects import requirements
from tests import nets
from tests.old_pythons import old_python
from tests.projects.files import notebook, write

DEPLOY = nets.given(x=[2, 3]) + nets.dense("y", "x")
LAYER = 'layer { name: "d" type: "Python" top: "x" python_param { module: "own" layer: "L" } }'
FILES = {
    "deploy.prototxt": DEPLOY,
    "odd.prototxt": DEPLOY + 'layer { name: "o" type: "Odd" bottom: "y" top: "z" }',
    "fit.prototxt": DEPLOY.replace('top: "x"', 'top: "x" include { phase: TRAIN }', 1),
    "labelmap.prototxt": "item { label: 1 }",
    "template.prototxt": DEPLOY.replace("num_output: 5", "num_output: ${CLASSES}"),
    "layered.prototxt": LAYER,
    "lib/own.py": "import caffe, absent_package\nopen('ran', 'w').close()",
    "lib/fast.pyx": "",
    "lib/nms/cpu_nms.pyx": "",
    "other/solver.prototxt": 'net: "other/net.prototxt" base_lr: 1 lr_policy: "fixed" max_iter: 1',
    "other/net.prototxt": nets.PERCEPTRON.replace("data/colour", "gone_lmdb"),
    "good.py": "import caffe, cPickle, numpy, nms.cpu_nms\nprint numpy.float, caffe.io.resize",
    "compiled.py": "import fast\nfast.run()",
    "doubtful.py": "import caffe\ncaffe.NCCL(caffe.layers.Odd)",
    "stopped.py": "from caffe import no_such_name\nno_such_name()",
    "naming.py": "import caffe\nnet = caffe.Net('odd.prototxt', 1)",
    "broken.py": "def f(:",
    "book.ipynb": notebook("%matplotlib inline\nfrom IPython.display import Image"),
    "train.sh": "build/tools/caffe train -solver solver.prototxt",
    "demo.m": "caffe.set_mode_gpu();",
    "main.cpp": "#include <caffe/caffe.hpp>\nint main() {}",
    "pointer.caffemodel": "version https://git-lfs.github.com/spec/v1\n",
}


def check(project):
    result = project.command("check", ".", "--json")
    return result.code, {entry["file"]: entry for entry in json.loads(result.printed)["entries"]}


def test_each_file_gets_its_verdict_and_no_code_is_run(project):
    project.train("--log", "run.log")
    write(FILES)
    before = sorted(os.listdir())
    code, entries = check(project)
    verdicts = {
        "ready": "solver.prototxt deploy.prototxt good.py book.ipynb run.log "
        "run_iter_4.caffemodel run_iter_4.solverstate fit.prototxt",
        "needs": "template.prototxt layered.prototxt other/solver.prototxt compiled.py train.sh "
        "lib/own.py",
        "may fail": "doubtful.py",
        "cannot run": "odd.prototxt stopped.py naming.py broken.py demo.m main.cpp",
        "unreadable": "pointer.caffemodel",
    }
    expected = {file: verdict for verdict, files in verdicts.items() for file in files.split()}
    assert {file: entry["verdict"] for file, entry in entries.items()} == expected
    assert (code, sorted(os.listdir())) == (1, before)
    assert entries["other/solver.prototxt"]["needs"] == ["gone_lmdb"]
    assert entries["layered.prototxt"]["needs"] == [
        "the module absent_package; if it is a package: caffelike env add 2.7 absent_package"
    ]
    assert entries["layered.prototxt"]["command"].endswith("--python-path lib")
    assert "not checked" in entries["layered.prototxt"]["remark"]
    assert len(entries["doubtful.py"]["doubts"]) == 2
    assert not entries["odd.prototxt"]["command"]
    project.command("shim")
    assert check(project)[1]["train.sh"]["verdict"] == "ready"


@pytest.mark.parametrize("is_installed", [False, True])
def test_it_names_each_interpreter_and_what_that_lacks(project, monkeypatch, is_installed):
    if is_installed:
        old_python("2.7")
    else:
        monkeypatch.setenv(environments.FOLDER_VARIABLE, "none")
    requirements._modules_of.cache_clear()
    old = "import cPickle, os, skimage, absent\nos.chdir(`1`)"
    write({"a.py": "import numpy\nnumpy.gone()", "old/.git/HEAD": "", "old/b.py": old})
    entries = check(project)[1]
    assert [entries[name]["python"]["name"] for name in ("a.py", "old/b.py")] == ["today", "2.7"]
    assert entries["a.py"]["doubts"] == ["it uses numpy.gone, which today's numpy does not have"]
    (needed,) = entries["old/b.py"]["needs"]
    assert needed.endswith(": caffelike env add 2.7 absent")
    assert "old/b.py (Python 2.7)" in project.command("check", ".").printed
    assert not os.path.exists("none")


def test_the_command_that_it_prints_runs(project):
    result = project.command("check", ".")
    (line,) = (line for line in result.printed.splitlines() if "$ caffelike" in line)
    assert result.code == project.command(*line.split()[2:]).code == 0
    assert os.path.exists("run_iter_4.caffemodel")


@pytest.mark.parametrize(
    ("arguments", "message"), [(["empty"], "holds no solver"), ([".", "--level=1"], "need a FILE")]
)
def test_refusals(project, arguments, message):
    os.mkdir("empty")
    assert message in project.command("check", *arguments).log


def test_a_missing_file_is_named_as_it_is_written(project):
    write({"net.prototxt": nets.PERCEPTRON.replace("data/colour", r"Ann's \"best\" lmdb")})
    assert check(project)[1]["solver.prototxt"]["needs"] == ['Ann\'s "best" lmdb']
