"""The guide from a folder of images to the table, run as it is written."""

import csv
import re
import shlex
from pathlib import Path

import pytest

from tests.workspace import ROOT
from tools.sample_images import write_images

GUIDE = (ROOT / "docs/guides/own-images.md").read_text()
TINY = {"=200": "=4", "_200": "_4", "--filler msra --seed 1,2": "--seed 1", " -o scores": ""}


@pytest.mark.parametrize("images", [100, pytest.param(3000, marks=pytest.mark.slow)])
def test_the_guide_runs(project, images):
    script = "".join(re.findall(r"```sh\n(.*?)```", GUIDE, re.DOTALL))
    for whole, tiny in TINY.items() if images < 3000 else ():
        script = script.replace(whole, tiny)
    first, *lines = script.splitlines()
    assert first == "python -m tools.sample_images photos"
    write_images("photos", images)
    printed = []
    for line in lines:
        result = project.command(*shlex.split(line)[1:])
        assert result.code == 0, result.last_line
        printed.append(result.printed)
    *_, evaluated, by_model, _, by_onnx = printed
    cells = list(csv.DictReader(Path("study/results.csv").read_text().splitlines()))
    best = max(float(cell["accuracy"]) for cell in cells)
    assert f"gets {round(best * images / 5)} of {images // 5} right" in evaluated
    assert re.findall('".*"', by_model) == re.findall('".*"', by_onnx) != []
    assert images < 3000 or (best > 0.78 and '"bag"' in by_model.splitlines()[1])
