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
    "lib/own.py": "import caffe, absent_package\nopen('ran', 'w').close()\nclass L: pass",
    "lib/fast.pyx": "",
    "lib/nms/cpu_nms.pyx": "",
    "other/solver.prototxt": 'net: "other/net.prototxt" base_lr: 1 lr_policy: "fixed" max_iter: 1',
    "other/net.prototxt": nets.PERCEPTRON.replace("data/colour", "gone_lmdb"),
    "good.py": "import caffe, cPickle, numpy, nms.cpu_nms\nprint numpy.float, caffe.io.resize",
    "compiled.py": "import fast\nfast.run()",
    "doubtful.py": "import caffe\ncaffe.Fused(caffe.layers.Odd)",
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


def needs(project, files, entry):
    write(files)
    return check(project)[1][entry]["needs"]


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("A=a\nB=${A}/b; C=$B/c\ncaffe train -weights $C/w.caffemodel", ["a/b/c/w.caffemodel"]),
        ("caffe train -weights=$ELSEWHERE/w.caffemodel,x/$(date).caffemodel", []),
        ("A=a\nA=$(cat name)\ncaffe train -weights $A/w.caffemodel", []),
        ("if x; then A=a; else A=b; fi\ncaffe train -weights $A/w.caffemodel", []),
        ("case $X in\na) A=a;;\nb) A=b;;\nesac\ncaffe train -weights $A/w.caffemodel", []),
        ('cd "$(dirname "$0")"\ncaffe train -solver "my s.prototxt"', ["job/my s.prototxt"]),
        ("R=$(pwd)\ncd data && caffe test -weights $R/a.caffemodel,b.caffemodel",
         ["a.caffemodel", "data/b.caffemodel"]),
        ("(\ncd data\nls)\ncaffe train -snapshot a.solverstate # b.caffemodel", ["a.solverstate"]),
        ("python make.py out\ncaffe train -weights out/w.caffemodel", []),
        ("wget x -O w.caffemodel\ncaffe train -weights w.caffemodel", []),
        ("sed s/a/b/ t > s.prototxt\ncaffe train -solver s.prototxt", []),
        ("caffe train -solver solver.prototxt\ncaffe test -weights run_iter_4.caffemodel", []),
        ("convert_imageset -shuffle -backend lmdb in/ l.txt db\ncompute_image_mean db m\n"
         "caffe time", ["in", "l.txt"]),
    ],
)  # fmt: skip
def test_a_shell_script_needs_the_path_that_it_reads_or_none(project, script, expected):
    assert needs(project, {"job/t.sh": script}, "job/t.sh") == expected


def test_all_missing_files_are_named_at_once(project):
    rows = nets.layer("HDF5Data", "h", rest='hdf5_data_param { source: "list" batch_size: 1 }')
    gain = nets.layer("InfogainLoss", "l", "data label", rest='infogain_loss_param { source: "H" }')
    net = nets.data("db", transform='mean_file: "mean"') + rows + gain + nets.layer("Odd", "o", "h")
    solver = 'net: "net.prototxt" test_net: "gone" test_iter: 1 test_interval: 1 weights: "v,w"'
    write({"net.prototxt": net, "list": "a.h5 b.h5", "solver.prototxt": solver})
    printed = project.command("check", ".").printed
    for name in ("data/db", "mean", "a.h5", "b.h5", "H", "gone", "v", "w"):
        assert f" needs {name}\n" in printed
    assert "'Odd' is not supported" in printed


def test_a_forks_field_hides_no_missing_file(project):
    files = {"net.prototxt": nets.data("db", transform='mean_file: "mean" odd: 1')}
    assert needs(project, files, "solver.prototxt") == ["mean", "data/db"]


def test_the_missing_images_of_a_list_are_counted(project):
    net = nets.layer(
        "ImageData", "x", tops="x y", rest='image_data_param { source: "l" batch_size: 1 }'
    )
    files = {"net.prototxt": net, "l": "".join(f"{n}.png 0\n" for n in range(30))}
    assert needs(project, files, "solver.prototxt") == ["0.png and 29 more files of its list"]


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (nets.data("db") + nets.dense("y", "data", rest="param {} param {} param {}"), "3 param"),
        (nets.data("db") + nets.dense("data", "data"), "cannot run in place"),
        (nets.data("db", transform='mean_file: "m" mean_value: 1'), "mean_file or mean_value"),
        (
            nets.layer("ImageData", "x", tops="x y", rest="""transform_param { crop_size: 9 }
                image_data_param { source: "l" batch_size: 1 new_height: 8 new_width: 8 }"""),
            "crop_size 9 exceeds",
        ),
        (LAYER, "own.py has no class L"),
    ],
    ids=range(5),
)  # fmt: skip
def test_an_error_that_needs_no_data_is_found_without_it(project, net, message):
    write({"net.prototxt": net, "own.py": ""})
    (error,) = check(project)[1]["solver.prototxt"]["problems"]
    assert message in error


@pytest.mark.skipif(os.name == "nt", reason="Windows has such drives")
def test_a_snapshot_prefix_that_train_refuses_is_an_error(project):
    write({"solver.prototxt": 'net: "net.prototxt" snapshot_prefix: "D:/run"'})
    (error,) = check(project)[1]["solver.prototxt"]["problems"]
    assert "on a Windows drive" in error


MEMORY = "memory_data_param { batch_size: 1 channels: 1 height: 1 width: 1 }"


@pytest.mark.parametrize(
    "net", [nets.layer("MemoryData", "x", tops="x y", rest=MEMORY), DEPLOY, LAYER], ids=range(3)
)
def test_a_solver_that_a_script_feeds_gets_no_command(project, net):
    code = {"own.py": "class L:\n def set_rows(self): pass", "go.py": "s.net.layers[0].set_rows()"}
    write({"net.prototxt": net} | code)
    entry = check(project)[1]["solver.prototxt"]
    assert not entry["command"]
    assert "only a script" in entry["remark"]


def test_a_command_starts_where_its_files_are(project):
    own = {
        "job/s.prototxt": 'net: "n.prototxt" max_iter: 0',
        "job/n.prototxt": nets.dummy("x", (1,)),
    }
    scripts = {
        "job/a.sh": "caffe train -solver s.prototxt",
        "job/b.sh": "caffe train -solver job/s.prototxt",
        "job/c.sh": "caffe train -solver $1",
        "job/a.py": "import helper\nopen('s.prototxt')",
        "job/b.py": "import sys\nopen(sys.argv[1])",
        "lib/helper.py": "set_up()",
    }
    write(own | scripts)
    commands = {file: x["command"] for file, x in check(project)[1].items() if "/" in file}
    assert commands == {
        "job/s.prototxt": "(cd ./job && caffelike train --solver s.prototxt)",
        "job/a.sh": "(cd ./job && caffelike run a.sh)",
        "job/b.sh": "caffelike run job/b.sh",
        "job/c.sh": "",
        "job/a.py": "(cd ./job && caffelike run --python-path ../lib a.py)",
        "job/b.py": "",
    }


def test_a_computed_path_is_shown_as_one_and_an_output_is_not_needed(project):
    write({"a.py": "net.copy_from(top + '/m/a.caffemodel')\nnet.save(top + 'b.caffemodel')"})
    assert check(project)[1]["a.py"]["doubts"] == ["it may need .../m/a.caffemodel"]


def test_a_template_for_format_has_no_errors_yet(project):
    text = 'layer {{\n name: "{name}"\n}}'
    (needed,) = needs(project, {"a.prototxt.template": text}, "a.prototxt.template")
    assert "placeholders" in needed


def test_a_command_keeps_the_path_map(project):
    write({"net.prototxt": nets.PERCEPTRON.replace("data/colour", "/old/x")})
    printed = project.command("check", ".", "--path-map=/old/x=data/colour").printed
    (line,) = (line for line in printed.splitlines() if "$ caffelike" in line)
    assert project.command(*line.split()[2:]).code == 0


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


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a/a.py", "from __init__ import x\nx()"),
        ("a/a.py", "name = prefix + '.caffemodel'\nsave(name)"),
        ("a/a.ipynb", notebook("import os\nos.chdir('..')\nopen('a/s.prototxt')")),
        ("a/a.sh", "/gone/ann/build/tools/caffe train -solver a/s.prototxt"),
    ],
    ids=["own __init__", "only an ending", "another folder", "the author's Caffe"],
)
def test_nothing_is_asked_for_that_a_script_does_not_need(project, name, text):
    solver = 'net: "net.prototxt" max_iter: 0'
    write({name: text, "a/__init__.py": "", "a/s.prototxt": solver})
    assert check(project)[1][name]["verdict"] == "ready"


def test_a_path_that_leads_out_of_the_project_is_named_as_path_map_takes_it(project):
    files = {"net.prototxt": nets.PERCEPTRON.replace("data/colour", "../../gone")}
    assert needs(project, files, "solver.prototxt") == ["../../gone"]


def test_python_2_needs_to_be_told_a_files_coding(project):
    code = "print 1  #\N{NO-BREAK SPACE}"
    write({"a.py": code, "b.py": f"# coding: utf-8\n{code}", "c.ipynb": notebook(code)})
    entries = check(project)[1]
    verdicts = [entries[name]["verdict"] for name in ("a.py", "b.py", "c.ipynb")]
    assert verdicts == ["cannot run", "ready", "ready"]


def test_a_launcher_is_needed_where_another_program_starts_caffe(project):
    (needed,) = needs(project, {"t.sh": "nohup /gone/build/tools/caffe train &"}, "t.sh")
    assert needed.endswith("`caffelike shim /gone/build/tools` writes")
