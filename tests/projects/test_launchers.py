import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from caffelike import pycaffe as caffe
from caffelike.cli import examples
from caffelike.cli.main import caffelike
from caffelike.data.database import open_database
from caffelike.formats import idx
from caffelike.projects.launchers import launcher, read_call
from caffelike.pycaffe import io
from tests import nets
from tests.old_pythons import old_python
from tests.projects.files import write
from tests.pycaffe.reference import run_real
from tests.workspace import ROOT

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the launchers are shell scripts")


def launchers():
    return {str(path) for path in Path().rglob("*") if path.is_file() and os.access(path, os.X_OK)}


@pytest.mark.parametrize(
    ("name", "text", "places"),
    [
        ("a/t.sh", "./build/tools/caffe train --solver=a/s", ["build/tools/caffe"]),
        ("a/t.sh", "T=out/bin\r\n$T/convert_imageset x\r\n", ["out/bin/convert_imageset"]),
        ("a/b/t.sh", "../../build/tools/train_net.bin s", ["build/tools/train_net.bin"]),
        ("a/t.sh", 'cd "$(dirname "$0")"\n./bin/caffe test', ["a/bin/caffe"]),
        ("a/t.sh", 'B=${B:-code/caffe.bin}\n"$B" train', ["code/caffe.bin"]),
        ("t.sh", "$CAFFE_ROOT/build/tools/caffe train", ["build/tools/caffe"]),
        ("t.py", "run(root + '/build/tools/caffe train')", ["build/tools/caffe"]),
        ("t.py", "os.path.join(root, 'build', 'tools', 'caffe')", ["build/tools/caffe"]),
        ("README.md", "build/tools/classification.bin x", ["build/tools/classification.bin"]),
        ("t.sh", "# build/tools/caffe train\ncd ../caffe\nls data/classification", []),
        ("t.sh", "A=1 nohup x/convert_imageset \\\n y/extract_features b", ["x/convert_imageset"]),
        ("t.sh", "cd . && ./extract_features a > log", ["extract_features"]),
        ("t.py", "subprocess.call(['x/convert_imageset', a])", ["x/convert_imageset"]),
        ("t.sh", "mkdir -p results/compute_image_mean tools/caffe", []),
        ("t.sh", "OUT=results/extract_features\npython a.py $OUT out/classification.bin", []),
        ("t.py", "folder = 'results/extract_features'\nopen('out/classification.bin')", []),
    ],
)  # fmt: skip
def test_shim_follows_the_scripts(project, name, text, places):
    write({name: text})
    assert project.command("shim").code == 0
    assert launchers() == set(places)
    for place in map(Path, places):
        assert place.read_bytes() == launcher(place.stem)


def test_shim_replaces_only_its_own_launchers(project):
    own = {"tools/extract_features": "#!/bin/sh\necho mine", "tools/convert_imageset": "compiled"}
    older = launcher("caffe").decode().replace(sys.executable, "/old/python")
    write(own | {"tools/caffe": older, "t.sh": " a\n".join([*own, "tools/caffe train"])})
    log = project.command("shim").log
    assert {name: Path(name).read_text() for name in own} == own
    assert Path("tools/caffe").read_bytes() == launcher("caffe")
    assert "convert_imageset, which is there already; to replace it: caffelike shim" in log
    assert project.command("shim", "tools").code == 0
    assert Path("tools/extract_features").read_text() == own["tools/extract_features"]
    assert Path("tools/convert_imageset.bak1").read_text() == "compiled"


def test_shim_writes_nothing_outside_the_project(project, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside")
    Path("linked").symlink_to(outside)
    calls = [f"{outside}/caffe train", "linked/tools/caffe train", "build/tools/own_tool x"]
    write({"t.sh": "\n".join(calls)})
    log = project.command("shim").log
    assert os.listdir(outside) == []
    assert f"caffelike shim {outside}\n" in log
    assert "t.sh calls own_tool, a program that caffelike does not have" in log


@pytest.fixture
def example_commands(monkeypatch):
    for command in examples.COMMANDS:
        monkeypatch.setitem(caffelike.commands, command.name, command)


def test_pairs_have_the_label_1_where_their_classes_agree(project, example_commands):
    parts = ("images-idx3", "labels-idx1")
    files = [ROOT / f"prototxt/fashion-mnist-sample/test-{part}-ubyte.gz" for part in parts]
    assert project.command("convert-mnist-pairs", *files, "db").code == 0
    images, labels = idx.read(str(files[0]), 3), idx.read(str(files[1]), 1)
    class_of = {image.tobytes(): label for image, label in zip(images, labels, strict=True)}
    database, found = open_database("db", "leveldb"), set()
    for _, value in database.read(b"", len(images))[0]:
        datum = io.caffe_pb2.Datum.FromString(value)
        first, second = (class_of[image.tobytes()] for image in io.datum_to_array(datum))
        found.add((first == second, datum.label))
    assert (len(database), found) == (len(images), {(True, 1), (False, 0)})


def classification_files(project, channels, picture):
    """The model records a training scale, which Caffe's program ignores."""
    random = np.random.RandomState(0)
    project.write(nets.given(x=[2, channels, 9, 9]) + nets.dense("y", "x"))
    net = caffe.Net("net.prototxt", caffe.TEST)
    net.params["y"][0].data[...] = random.randn(5, channels * 81) / 1000
    net.params["y"][1].data[...] = 0
    net.save("model")
    model = io.caffe_pb2.NetParameter.FromString(Path("model").read_bytes())
    model.layer.add(name="data", type="Data", top=["x"], transform_param={"scale": 0.1})
    Path("model").write_bytes(model.SerializeToString())
    mean = io.array_to_blobproto(random.uniform(0, 255, (1, channels, 12, 14)))
    Path("mean").write_bytes(mean.SerializeToString())
    write({"labels": "a\nb b\nc\nd\ne\n"})
    pixels = random.randint(0, 256, (18, 27, 4), np.uint8)
    if picture == "turned.jpg":  # Blocks of one grey decode alike in every JPEG library.
        pixels = pixels[:2, :3, 0].repeat(8, 0).repeat(8, 1)
    tags = Image.Exif()
    tags[0x112] = 6
    mode = {"colour.png": "RGB", "clear.png": "RGBA"}.get(picture, "L")
    Image.fromarray(pixels).convert(mode).save(picture, exif=tags)
    return ["net.prototxt", "model", "mean", "labels", picture]


# The first answer of Caffe 1.0's program, by the net's channels and the picture.
CLASSIFIED = {
    (3, "colour.png"): '0.5735 - "c"',
    (3, "clear.png"): '0.5735 - "c"',
    (3, "grey.png"): '0.0613 - "c"',
    (3, "turned.jpg"): '1.7461 - "b b"',
    (1, "colour.png"): '0.1171 - "c"',
    (1, "clear.png"): '0.1171 - "c"',
}


@pytest.mark.parametrize("case", CLASSIFIED, ids=str)
def test_classification_gives_caffes_answer(project, example_commands, case):
    printed = project.command("classification", *classification_files(project, *case)).printed
    assert printed.splitlines()[1] == CLASSIFIED[case]


@pytest.mark.caffe
@pytest.mark.parametrize("case", CLASSIFIED, ids=str)
def test_classification_prints_what_caffes_does(project, example_commands, case):
    files = classification_files(project, *case)
    theirs = run_real(project.folder, "classification", *files).stdout
    assert project.command("classification", *files).printed == theirs


def test_a_shell_script_finds_python_and_caffe(project):
    found = 'grep -q "caffelike run" $(which python) && cmp $(which caffe) $(which caffe.bin)'
    write({"t.sh": f"{found} && exit $1"})
    assert project.command("run", "t.sh", "7").code == 7
    assert "--overwrite cannot reach" in project.command("run", "--overwrite", "t.sh").log


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-u -W ignore a.py -m x", (["-u", "-Wignore"], "", "a.py", ["-m", "x"])),
        ("-um job --flag", (["-u"], "-m", "job", ["--flag"])),
        ("-Qnew -cpass", (["-Qnew"], "-c", "pass", [])),
        ("- a", ([], "-", "", ["a"])),
        ("--version", (["--version"], "-", "", [])),
    ],
)
def test_pythons_command_line(line, expected):
    assert read_call(line.split()) == expected


@pytest.mark.slow
@pytest.mark.parametrize(("other", "expected"), [("1L", "3"), ("", "3.5")])
def test_python_is_the_projects_whatever_its_flags(project, other, expected):
    old_python("2.7")
    job = "import caffe; print(7 / 2)"
    lines = ["python -W ignore job.py", "python -m job", f"python -c '{job}'", "python < job.py"]
    write({"t.sh": "\n".join(lines), "job.py": job, "other.py": other})
    assert project.command("run", "t.sh").printed.split() == [expected] * 4


def test_the_device_and_the_path_map_reach_a_shell_scripts_programs(project, monkeypatch):
    write({"t.sh": 'printf "$CAFFELIKE_DEVICE\\n$CAFFELIKE_PATH_MAP" > seen'})
    flags = ["--device=cpu", "--path-map=/other=data", "--path-map=D:/my nets=."]
    assert project.command("run", *flags, "t.sh").code == 0
    device, path_map = (project.folder / "seen").read_text().splitlines()
    assert device == "cpu"
    monkeypatch.setenv("CAFFELIKE_PATH_MAP", path_map)
    assert "is not there" not in project.train(net="D:/my nets/net.prototxt")


@pytest.mark.slow
def test_children_import_caffe_and_keep_their_python(project):
    old_python("2.7")
    main = """import multiprocessing, os, subprocess, sys
sys.path.insert(0, "python")
import caffe
def work(n):
    return n / 2, caffe.Net("/old/net.prototxt", 1).outputs[-1]
if __name__ == "__main__":
    print multiprocessing.Pool(1).map(work, [7])
    sys.stdout.flush()
    subprocess.check_call([sys.executable, "-c", "import caffe; print(caffe.TEST)"])
    os.system("python -u other.py")
"""
    other = "import caffe\nprint 9 / 2"
    write({"main.py": main, "other.py": other, "python/caffe/__init__.py": "import _caffe"})
    command = [sys.executable, "-m", "caffelike", "run", "--path-map=/old=.", "main.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.stdout == "[(3, 'loss')]\n1\n4\n", done.stderr


def test_the_path_map_reaches_a_shell_scripts_own_folders_but_removes_nothing(project):
    script = """#!/bin/sh -eu
IMAGES=/gone/ann/images/
[ -d "$IMAGES" ] && test -f /gone/ann/images/a && [ ! -d /gone/anna ] || exit 3
rm -rf /gone/ann/images
mkdir /gone/ann/out
cat $IMAGES/a | tee /gone/ann/out/b
cd /gone/ann/out
echo 2 >> b"""
    write({"t.sh": script, "it's $new/images/a": "1\n", "it's $newa/x": ""})
    assert project.command("run", "t.sh").code == 3
    assert project.command("run", "--path-map=/gone/ann/=it's $new", "t.sh").code == 0
    assert Path("it's $new/out/b").read_text() == "1\n2\n"


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_a_script_that_builds_for_python_2_finds_its_headers(project):
    old_python("2.7")
    source = "#include <Python.h>\n#include <numpy/numpyconfig.h>\nPY_MAJOR_VERSION"
    write({"a.c": source, "build.sh": "cc -E -P -I/usr/include/python2.7 a.c > out"})
    assert project.command("run", "build.sh").code == 0
    assert Path("out").read_text().split()[-1] == "2"


def test_a_script_on_todays_python_starts_caffe_with_the_path_map(project):
    write({"a.py": "import os\nos.system('caffe train -solver /gone/solver.prototxt')"})
    assert project.command("run", "--python", "today", "--path-map=/gone=.", "a.py").code == 0
    assert Path("run_iter_4.caffemodel").exists()
