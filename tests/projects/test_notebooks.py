import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import Result
from tests.old_pythons import old_python
from tests.projects.files import notebook, write


def run(project, *cells, python="2.7", flags=(), code=0):
    write({"book/n.ipynb": notebook(*cells, kernel="python2")})
    words = ["run", "--python", python, *flags, "book/n.ipynb"]
    if python == "today":  # IPython takes its process over.
        done = subprocess.run([sys.executable, "-m", "caffelike", *words])
        result = Result(done.returncode, *reversed(project.capsys.readouterr()))
    else:
        old_python(python)
        result = project.command(*words)
    assert result.code == code, result.log
    return result


def test_cells_run_in_the_notebooks_folder_with_caffe(project):
    write({"book/helper.py": "HALF = 5 / 2"})
    cells = ["import caffe, helper", "caffe.Net('../net.prototxt', 1);", "(helper.HALF,\n 1)"]
    assert run(project, *cells, "_[0]").printed == "(2, 1)\n2\n"


@pytest.mark.parametrize("python", ["2.7", "3.6", "today"])
def test_magics_and_pictures(project, python):
    draw = "import matplotlib.pyplot as plt\nplt.figure(figsize=(1, 1)).add_axes([0, 0, 1, 1])"
    shows = """from IPython.display import Image, clear_output, display
for last in (b"1", b"2"):
    display(Image(data=b"\\xff\\xd8" + last))
    clear_output(wait=True)"""
    cells = [
        f"%matplotlib inline\n{draw}\nplt.show()\n{draw};",
        shows,
        "%load_ext autoreload\nname = 'part'",
        "%%writefile part.py\nimport sys\nword = sys.argv[1]",
        "%run -t {name}.py {name.upper()}\n%env A_SETTING=1\n%time a = 1",
        "for i in [1]:\n    !mkdir -p made/$i",
        "cd made",
        "%%bash\ntouch skipped",
        "import os\nword, a, os.environ['A_SETTING'], os.listdir('.')",
    ]
    write({"book/n_files/cell001_1.png": "precious"})
    result = run(project, *cells, python=python)
    assert result.printed.endswith("('PART', 1, '1', ['1'])\n")
    assert "cell 8: skipped a shell line" in result.log
    names = ["cell001_1.png", "cell001_1.png.bak1", "cell001_2.png", "cell002_1.jpg"]
    assert sorted(os.listdir("book/n_files")) == names
    assert Path("book/n_files", names[3]).read_bytes() == b"\xff\xd82"


def test_shell_lines_run_only_when_asked_to(project):
    cells = ["x = 'one'\n!touch $x \\\n  two", "%%bash\ntouch three", "out = !echo hi\nout"]
    skipped = run(project, *cells)
    assert "cell 1: skipped a shell line, which --shell runs: touch one" in skipped.log
    assert "touch three" in skipped.log
    assert (skipped.printed, os.listdir("book")) == ("[]\n", ["n.ipynb"])
    assert run(project, *cells, flags=["--shell"]).printed == "['hi']\n"
    assert sorted(os.listdir("book")) == ["n.ipynb", "one", "three", "two"]


def test_an_error_names_its_cell_and_line(project):
    result = run(project, "def f():\n  !ls \\\n  -l\n  1 / 0", "f()", "print 'later'", code=1)
    assert "cell 2: ZeroDivisionError" in result.last_line
    assert "    1 / 0\n" in result.log
    assert not result.printed


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"nbformat": 4}', '{"nbformat": 9}', "<html>"])
def test_what_is_no_notebook_is_refused(project, text):
    write({"n.ipynb": text})
    assert "n.ipynb: this is not a notebook" in project.command("run", "n.ipynb").last_line


@pytest.mark.slow
def test_the_extension(project):
    cells = [
        "%load_ext caffelike",
        "import caffe\ncaffe.get_solver('solver.prototxt').step(1)\nprint(7 / 2)",
    ]
    code = f"""from IPython import InteractiveShell
for cell in {cells}: InteractiveShell.instance().run_cell(cell).raise_error()"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "3.5\n"
    assert done.stderr.count("Iteration 0, lr") == 1
