"""The stand-ins and --path-map, on each interpreter."""

import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

from caffelike.pycaffe.client.caffelike_startup import cython, display
from tests.old_pythons import old_python
from tests.projects.files import write


@pytest.fixture(params=["2.7", "3.6", "today"])
def run(project, request):
    if request.param != "today":
        old_python(request.param)

    def run(source, *flags):
        Path("main.py").write_text(f"import cv2, numpy as np\n{source}")
        result = project.command("run", "--python", request.param, *flags, "main.py")
        assert result.code == 0, result.log
        return result

    run.python = request.param
    return run


def shown():
    return {path.name: cv2.imread(str(path)) for path in Path(display.FOLDER).glob("*.png")}


def test_a_window_becomes_a_file_that_replaces_none(run):
    Path(display.FOLDER).mkdir()
    Path(display.FOLDER, "a_b-1.png").write_text("precious")
    result = run("""cv2.namedWindow("../a/b", cv2.WINDOW_NORMAL)
picture = np.full((4, 4), 0.5)
cv2.rectangle(picture, (0, 0), (3, 0), 1)
cv2.imshow("../a/b", picture)
print(cv2.waitKey())
cv2.destroyAllWindows()""")
    assert result.printed == "-1\n"
    assert "a_b-2.png" in result.log
    assert shown()["a_b-2.png"][:2, 0, 0].tolist() == [255, 128]
    assert Path(display.FOLDER, "a_b-1.png").read_text() == "precious"


def test_a_video_is_seen_to_its_end_and_fills_no_disk(run):
    run("""for frame in range(250):
    cv2.imshow("video", np.full((1, 1), frame, np.uint8))
    if cv2.waitKey(0) == 27: break""")
    assert len(shown()) == 100
    assert shown()["video-100.png"].max() == 249


def test_a_loop_that_waits_for_a_key_ends(run):
    run("""for key in (27, ord("q")):
    while cv2.waitKey(1) & 0xFF != key: cv2.imshow("a", np.zeros((1, 1)))""")
    assert list(shown()) == ["a-1.png"]


def test_figures_are_saved_and_closed_and_can_still_be_saved(run):
    run("""import matplotlib
matplotlib.use("TkAgg")
import matplotlib.pyplot as plt
for colour in ("red", "blue"):
    plt.figure(1, (0.1, 0.1)).add_axes([-1, -1, 3, 3], facecolor=colour)
    plt.show()
plt.savefig("last.png")""")
    assert shown()["figure-1.png"][0, 0].tolist() == [0, 0, 255]
    assert shown()["figure-2.png"][0, 0].tolist() == [255, 0, 0]
    assert np.array_equal(cv2.imread("last.png"), shown()["figure-2.png"])


def test_the_path_map_reaches_a_scripts_own_files(run):
    write({"new/note.txt": "1 2", "new/lib/authors.py": "X = 3", "here/note.txt": "stays"})
    cv2.imwrite("new/a.png", np.full((1, 1), 9, np.uint8))
    source = """import glob, h5py, os, sys
sys.path.insert(0, "/gone/ann/lib")
import authors
os.makedirs("/gone/ann/out/deep")
with h5py.File("/gone/ann/out/a.h5", "w") as file: file["x"] = 4
found = [open("/gone/ann/note.txt").read(), np.loadtxt("/gone/ann/note.txt").sum(), authors.X,
    cv2.imread("/gone/ann/a.png").max(), glob.glob("/gone/ann/*.png")[0],
    h5py.File("/gone/ann/out/a.h5", "r")["x"][()], os.path.exists("/gone/anne"),
    open("here/note.txt").read()]
print(" ".join(map(str, found)))"""
    result = run(source, "--path-map=/gone/ann=new", "--path-map=here=new")
    assert result.printed == "1 2 3.0 3 9 /gone/ann/a.png 4 False stays\n"
    assert Path("new/out/deep").is_dir()
    assert not Path("/gone").exists()


@pytest.mark.slow
def test_todays_children_get_our_caffe_and_the_flags_of_run(project):
    main = """import multiprocessing, subprocess, sys
sys.path.insert(0, "python")
import caffe
def work(file):
    return caffe.Net(file, 1).outputs[-1]
if __name__ == "__main__":
    print(multiprocessing.get_context("spawn").Pool(1).map(work, ["/old/net.prototxt"]), flush=True)
    subprocess.run([sys.executable, "-c", "import caffe; print(open('/old/note').read())"])
    subprocess.run([sys.argv[1], "-c", "import caffe; print(caffe.WHOSE)"], cwd="real")"""
    files = {"python/caffe/__init__.py": "import _caffe", "real/caffe.py": "WHOSE = 'theirs'"}
    write(files | {"main.py": main, "note": "read"})
    command = [sys.executable, "-m", "caffelike", "run", "--path-map=/old=.", "main.py"]
    done = subprocess.run([*command, old_python("2.7")[0]], capture_output=True, text=True)
    assert done.stdout == "['loss']\nread\ntheirs\n", done.stderr[-2000:]


def test_the_path_map_reaches_a_commands_program_and_not_its_arguments(run):
    write({"new/tool": '#!/bin/sh\necho "$@"'})
    Path("new/tool").chmod(0o755)
    source = """import os, subprocess
os.system("/gone/tool /gone/a")
subprocess.call(["/gone/tool", "b"])
subprocess.Popen("/gone/tool c", shell=True).wait()"""
    assert run(source, "--path-map=/gone=new").printed == "/gone/a\nb\nc\n"


@pytest.mark.parametrize("folder", ["/gone/ann/caffe", "."])
def test_a_shell_script_calls_caffes_programs_where_they_are_not(project, folder):
    lines = f"#!/usr/bin/env sh\nTOOLS={folder}/build/tools\n"
    write({"t.sh": lines + 'GLOG_logtostderr=1 $TOOLS/caffe.bin upgrade net.prototxt "$1"'})
    assert project.command("run", "t.sh", "a b").code == 0
    assert "InnerProduct" in Path("a b").read_text()


def test_a_shell_script_may_have_neither_a_suffix_nor_a_first_line(project):
    write({"go": "CODE=7 sh -c 'exit $CODE'", "tool": "print(5)"})
    assert (project.command("run", "go").code, project.command("run", "tool").printed) == (7, "5\n")


def test_a_shell_script_that_starts_python_on_itself_is_python(project):
    write({"both": "#!/bin/sh\n''':'\nexit 3\nexec python3 $0\n'''\nprint(5)"})
    assert project.command("run", "both").printed == "5\n"


@pytest.mark.slow
def test_todays_python_without_its_site(project):
    write({"t.sh": "python3 -I -S job.py", "job.py": "import caffe; print(caffe.TEST)"})
    assert project.command("run", "t.sh").printed == "1\n"


def test_cython_modules_have_stand_ins_unless_they_were_changed(run):
    sources = {
        "boxes/__init__.py": "",
        "boxes/gpu_nms.so": "built on another machine",
        "boxes/cpu_nms.pyx": "def cpu_nms(dets, thresh):\n  return []\ndef cpu_soft_nms(x): pass",
        "boxes/cython_nms.py": "nms = 'theirs'",
    }
    write(sources)
    source = """from boxes import cpu_nms, cython_bbox, cython_nms, gpu_nms
dets = np.float32([[0, 0, 9, 4, 0.8], [0, 0, 9, 9, 0.9], [0, 0, 9, 8, 0.1], [20, 0, 29, 9, 1]])
print([gpu_nms.gpu_nms(dets, 0.5), cython_bbox.bbox_overlaps(dets[:1], dets[1:2]).tolist()])
print(cython_nms.nms)
try: cpu_nms.cpu_nms(dets, 0.3)
except NotImplementedError as error: print(error)"""
    first, second, third = run(source).printed.splitlines()
    assert (first, second) == ("[[3, 1, 0], [[0.5]]]", "theirs")
    assert "its cpu_nms has no stand-in" in third


def test_overlaps_include_the_last_pixel():
    boxes = np.array([[0, 0, 9, 9], [5, 0, 14, 9], [10, 10, 10, 10]])
    assert cython.bbox_overlaps(boxes, boxes[:2]).tolist() == [[1, 1 / 3], [1 / 3, 1], [0, 0]]
    assert cython.bbox_overlaps(boxes, boxes[:0]).shape == (3, 0)


def test_only_the_cpu_suppresses_at_the_threshold():
    dets = np.float32([[0, 0, 9, 4, 0.8], [0, 0, 9, 9, 0.9], [0, 0, 9, 8, 0.1], [20, 0, 29, 9, 1]])
    assert (cython.cpu_nms(dets, 0.5), cython.gpu_nms(dets, 0.5)) == ([3, 1], [3, 1, 0])
    assert (cython.cpu_nms(dets, 0), cython.cpu_nms(dets[:0], 0.5)) == ([3], [])


@pytest.mark.parametrize(
    ("method", "scores"),
    [(0, [0.9, 0.5, 1e-4]), (1, [0.9, 0.5, 0.4, 1e-4]), (2, [0.9, 0.5, 0.8 * np.exp(-0.5), 1e-4])],
)
def test_soft_nms_lowers_scores_and_drops_only_boxes_that_overlap(method, scores):
    dets = np.float32(
        [[0, 0, 9, 4, 0.8], [50, 0, 59, 9, 1e-4], [0, 0, 9, 9, 0.9], [20, 0, 29, 9, 0.5]]
    )
    kept = cython.cpu_soft_nms(dets, method=method)
    np.testing.assert_allclose(dets[kept, 4], scores, rtol=1e-6)
    assert dets[kept, 0].tolist() == ([0, 20, 0, 50] if method else [0, 20, 50])


def test_what_pil_opencv_2_and_pyyaml_3_had(project):
    old_python("2.7")
    source = """import cv2, cv2.cv, Image, numpy, yaml
print yaml.load(yaml.dump(numpy.arange(2))),
print cv2.CV_LOAD_IMAGE_COLOR, cv2.cv.CV_CAP_PROP_FPS, Image.NEAREST"""
    write({"main.py": source})
    assert project.command("run", "main.py").printed == "[0 1] 1 5 0\n"
