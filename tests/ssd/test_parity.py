"""Six iterations and three tests, against what the forks themselves gave."""

import json

import cv2
import numpy as np
import pytest

from tests.parity.outcome import BLOB_FLOOR, BLOB_TOLERANCE, assert_same_log
from tests.ssd import outcome
from tests.ssd.cases import CASES

WHOLE = ["plain", "augmented", "refinedet", "textboxes"]
QUICK = [*WHOLE, "padded", "small-side", "hard-examples", "logistic"]
RUNS = [
    pytest.param(name, "cpu", marks=[] if name in QUICK else pytest.mark.slow) for name in CASES
]
RUNS += [pytest.param(name, "cuda", marks=pytest.mark.cuda) for name in WHOLE]


def has_the_forks_colours():
    """OpenCV truncates whole vectors of pixels, and rounds the rest. The forks' had 32 in one."""
    row = np.full((1, 53, 3), (0, 100, 100), np.uint8)  # Blue and green are 60.8.
    return (cv2.cvtColor(row, cv2.COLOR_HSV2BGR)[0, :, 0] == 60).sum() == 32


def rows_of(name, text):
    if name.endswith(".json"):
        entries = json.loads(text)
        return [[e["image_id"], len(e["category_id"]), e["score"], *e["bbox"]] for e in entries]
    return [list(map(float, line.split())) for line in text.splitlines()]


@pytest.mark.parametrize(("name", "device"), RUNS)
def test_a_run_is_the_forks(project, data_folder, name, device):
    case, expected = CASES[name], outcome.load(name)
    assert expected["fingerprint"] == case.fingerprint, "run tools/record_ssd.py again"
    if name in ("augmented", "distorted") and not has_the_forks_colours():
        pytest.skip("this OpenCV gives other colours than the fork's; tools/check-floors runs it")
    case.write(project.folder, data_folder)
    found = outcome.collect(project.folder, project.train("--device", device))
    assert_same_log(found["log"], expected["log"])
    assert found["blobs"].keys() == expected["blobs"].keys()
    for key, values in expected["blobs"].items():
        error = np.linalg.norm(np.subtract(found["blobs"][key], values))
        assert error <= BLOB_TOLERANCE * np.linalg.norm(values) + BLOB_FLOOR, key
    assert found["files"].keys() == expected["files"].keys()
    for file, text in expected["files"].items():
        # COCO's boxes are rounded to hundredths of a pixel, and the others' to whole ones.
        slack = 0.011 if file.endswith(".json") else 1e-5
        np.testing.assert_allclose(
            rows_of(file, found["files"][file]), rows_of(file, text), atol=slack
        )
