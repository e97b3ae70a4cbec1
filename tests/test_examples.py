"""The guides and the code blocks of the other pages, run as they are written."""

import csv
import multiprocessing
import os
import re
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from pathlib import Path

import pytest

from tests import pages
from tests.old_pythons import old_python
from tests.workspace import ROOT
from tools.sample_images import write_images

# Their commands install, test or time the product.
FOR_DEVELOPERS = ("architecture", "performance", "testing")
WITH_EXAMPLES = [
    page
    for page in (*pages.REFERENCE, *pages.GUIDES)
    if page.stem not in FOR_DEVELOPERS and any(map(pages.is_run, pages.blocks(page)))
]
SAMPLE_PROJECT = r"""
caffelike convert-mnist prototxt/*-sample/train-{images,labels}-* data/sample/train_lmdb
caffelike convert-mnist prototxt/*-sample/test-{images,labels}-* data/sample/test_lmdb
cp prototxt/lenet/train_val.prototxt .
sed 's|prototxt/lenet/||; s/: 500$/: 20/; s/display: 100/display: 5/' \
  prototxt/lenet/solver.prototxt > solver.prototxt
caffelike train --solver solver.prototxt 2> old.log
caffelike export --model train_val.prototxt -o deploy.prototxt
cp old.log new.log
cp snapshots/lenet_iter_20.caffemodel w.caffemodel
cp photos/bag/0023.png bag.png
"""


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """What a guide may use of the repository."""
    folder = tmp_path_factory.mktemp("clone")
    for name in ("prototxt", "tools", "docs/guides"):
        shutil.copytree(ROOT / name, folder / name)
    return folder


@pytest.fixture(scope="module")
def sample_project(clone, tmp_path_factory):
    """The files that the reference pages' examples name."""
    folder = shutil.copytree(clone, tmp_path_factory.mktemp("sample"), dirs_exist_ok=True)
    write_images(str(folder / "photos"), 100)
    with chdir(folder):
        pages.run_script(SAMPLE_PROJECT)
    return folder


@pytest.fixture(scope="module")
def follow(tmp_path_factory):
    """Gives each page a process of its own, since plug-ins and pycaffe change theirs."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "onnxruntime", "matplotlib.figure", "tests.pages"])

    def in_new_process(page):
        with ProcessPoolExecutor(1, context) as process:
            return process.submit(pages.follow_as_reader, page).result()

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
        monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield in_new_process


def check_own_images(printed):
    runs = csv.DictReader(Path("../images/study/results.csv").read_text().splitlines())
    best = max(float(run["accuracy"]) for run in runs)
    assert best > 0.78
    assert f"gets {round(best * 600)} of 600 right" in printed
    by_model, by_onnx = (
        re.findall(r'^\S+ - (".*")$', answer, re.MULTILINE)
        for answer in printed.split("Prediction for")[1:]
    )
    assert by_model == by_onnx
    assert by_model[0] == '"bag"'


def check_old_model(printed):
    answers = re.findall(r"^class (\d+), with probability (\S+)$", printed, re.MULTILINE)
    assert [name for name, _ in answers] == ["8"] * 4  # The demo, OpenCV, onnxruntime and the port.
    assert [float(each) for _, each in answers] == pytest.approx([0.9825] * 4, abs=1.5e-4)
    right, total = re.search(r"(\d+) of (\d+) held-out", printed).groups()
    assert int(right) > 0.8 * int(total)


CHECKS = {"own-images": check_own_images, "old-model": check_old_model}


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.stem)
def test_a_page_can_be_followed(page, follow, tmp_path, request):
    if page.stem == "old-model":
        old_python("2.7")
    start = request.getfixturevalue("clone" if page in pages.GUIDES else "sample_project")
    with chdir(shutil.copytree(start, tmp_path / "clone")):
        printed = follow(page)
        if check := CHECKS.get(page.stem):
            check(printed)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("```sh\ncaffelike check absent.prototxt\n```\n", "absent.prototxt: 1"),
        ("```sh\ntrue  # exits with 1\n```\n", "true: 0"),
        ("```sh\nfor n in 1; do\n  exit 3\ndone\n```\n", "done: 3"),
        ("```sh\necho loss 1.5\n```\n\n```\nloss 2e-3\n...\nrate 1\n```\n", r"shows \['rate 1'\]"),
        ("<!-- file: a -->\n```sh\nfalse\n```\n```sh\nsh a\n```\n", "sh a: 1"),
        ("<!-- not run: why -->\n```sh\nfalse\n```\n```python\nassert 0, 'last'\n```\n", "last"),
    ],
)
def test_a_wrong_page_fails(text, complaint, tmp_path):
    (tmp_path / "page.md").write_text(text)
    with chdir(tmp_path), pytest.raises(AssertionError, match=complaint):
        pages.follow(tmp_path / "page.md")
