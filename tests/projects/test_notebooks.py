import os
import subprocess
import sys
from pathlib import Path

import pytest

from caffelike.projects.cells import to_python
from tests.projects.files import notebook, write
from tests.workspace import is_installed


def run(project, *cells, kernel="python2", flags=(), code=0):
    write({"book/n.ipynb": notebook(*cells, kernel=kernel)})
    result = project.command("run", *flags, "book/n.ipynb")
    assert result.code == code, result.log
    return result


@pytest.mark.parametrize(
    ("kernel", "first", "expected"),
    [
        ("python2", "", "3\n"),
        ("python3", "", "3.5\n"),
        ("python3", "print 'old'", "old\n3\n"),
        ("python3", "xrange = range", "3.5\n"),
        (None, "for _ in xrange(1): pass", "3\n"),
        ("python2", "x = f''", "3.5\n"),
        ("python2", "from __future__ import division", "3.5\n"),
    ],
)
def test_the_code_and_then_the_kernel_decide_the_python(project, kernel, first, expected):
    uses = "xrange(1);" * ("xrange" in first)
    assert run(project, first, uses, "x = 7\nx / 2", kernel=kernel).printed == expected


def test_cells_run_in_the_notebooks_folder_with_caffe(project):
    write({"book/helper.py": "HALF = 5 / 2"})
    cells = ["import caffe, helper", "caffe.Net('../net.prototxt', 1);", "(helper.HALF,\n 1)"]
    assert run(project, *cells, "_[0]; 'same line'", "if 1:\n  'inner'").printed == "(2, 1)\n"


def test_magics(project):
    cells = [
        "% matplotlib inline\n%load_ext autoreload\nlen?\nname = 'part'",
        "%%writefile part.py\nimport sys\nword = sys.argv[1]",
        "%run $name.py {name.upper()}\n%env A_SETTING=1\n%time a = 1\nb = %timeit -n 9 -r1 a + 1",
        "%%timeit\na = 10",
        "\n%%time\nb += 1",
        "for i in [1]:\n    !mkdir -p made/$i",
        "cd made",
        "%%html\n<b>text</b>",
        "import os\nword, a, b, os.environ.pop('A_SETTING'), os.listdir('.')",
    ]
    result = run(project, *cells)
    assert result.printed.count("Wall time") == 4
    assert result.printed.endswith("('PART', 1, 3, '1', ['1'])\n")
    assert "cell 8: skipped %%html" in result.log


def test_shell_lines_run_only_when_asked_to(project):
    cells = ["x = 'one'\n!touch $x \\\n  two", "%%bash\ntouch three", "out = !echo hi\nout"]
    skipped = run(project, *cells)
    assert "cell 1: skipped a shell line, which --shell runs: touch one" in skipped.log
    assert "touch three" in skipped.log
    assert (skipped.printed, os.listdir("book")) == ("[]\n", ["n.ipynb"])
    assert run(project, *cells, flags=["--shell"]).printed == "['hi']\n"
    assert sorted(os.listdir("book")) == ["n.ipynb", "one", "three", "two"]


@pytest.mark.parametrize(
    "code", ["x = ('%d'\n  % y)", 'x = """\n!not\n%this"""', "x = 1 \\\n  != 2", "x = '('  # '\ny"]
)
def test_python_that_looks_like_a_magic_stays(code):
    assert to_python(code) == code
    assert to_python(f"{code}\n!ls").startswith(f"{code}\n__notebook__.shell(")


def test_pictures_are_saved_by_cell(project):
    draw = "import matplotlib.pyplot as plt\nplt.figure(figsize=(1, 1)).figimage([[1]])"
    shows = """from IPython.display import Image, clear_output, display
for i in range(3):
    display(Image(data='\\xff\\xd8%d' % i))
    clear_output(wait=True)"""
    for _ in range(2):
        run(project, f"{draw}\nplt.show()\n{draw};", shows)
    names = ["cell001_1.png", "cell001_2.png", "cell002_1.jpg"]
    assert sorted(os.listdir("book/n_files")) == names
    assert Path("book/n_files", names[2]).read_bytes() == b"\xff\xd82"


def test_an_error_names_its_cell_and_line(project):
    result = run(project, "def f():\n  !ls \\\n  -l\n  1 / 0", "f()", "print 'later'", code=1)
    assert "cell 2: ZeroDivisionError" in result.last_line
    assert "(n.ipynb, cell 1, line 4)" in result.last_line
    assert not result.printed


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"nbformat": 4}', '{"nbformat": 9}', "<html>"])
def test_what_is_no_notebook_is_refused(project, text):
    write({"n.ipynb": text})
    assert "n.ipynb: this is not a notebook" in project.command("run", "n.ipynb").last_line


@pytest.mark.slow
@pytest.mark.skipif(not is_installed("IPython"), reason="IPython is not installed")
def test_the_extension(project):
    cells = [
        "%load_ext caffelike",
        "import caffe\ncaffe.get_solver('solver.prototxt').step(1)\nprint(7 / 2)",
        "x = 7\nprint x / 2",
        "%%time\ny = x / 3",
        "%timeit -q -n1 -r1 y = 100",
        "y * 100 / 3",
    ]
    code = f"""from IPython import InteractiveShell
for cell in {cells}: InteractiveShell.instance().run_cell(cell).raise_error()"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.startswith("3.5\n3\n"), done.stdout
    assert done.stdout.endswith(" 66\n")
    assert done.stderr.count("Iteration 0, lr") == 1
