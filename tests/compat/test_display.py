from pathlib import Path

import cv2
import numpy as np
import pytest

from caffelike.compat import display


@pytest.fixture
def run(project, monkeypatch):
    monkeypatch.setattr(display, "_has_display", lambda: False)
    monkeypatch.setattr(display, "_screen", display._Screen())

    def run(source):
        Path("main.py").write_text(f"import cv2, numpy as np\n{source}")
        result = project.command("run", "main.py")
        assert result.code == 0, result.log
        return result

    return run


def shown():
    return {path.name: cv2.imread(str(path)) for path in Path(display.FOLDER).glob("*.png")}


def test_a_window_becomes_a_file_that_replaces_none(run):
    Path(display.FOLDER).mkdir()
    Path(display.FOLDER, "a_b-1.png").write_text("precious")
    result = run("""cv2.namedWindow("../a/b", cv2.WINDOW_NORMAL)
picture = np.full((4, 4), 0.5)
cv2.rectangle(picture, (np.float32(0.5), 0), (3, np.float32(0)), 1)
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


@pytest.mark.parametrize("key", ["27", "ord('q')"])
def test_a_loop_that_waits_for_a_key_ends(run, key):
    run(f"while cv2.waitKey(1) & 0xFF != {key}: cv2.imshow('a', np.zeros((1, 1)))")
    assert list(shown()) == ["a-1.png"]


def test_figures_are_saved_and_closed_and_can_still_be_saved(run):
    run("""import matplotlib
matplotlib.use("TkAgg")
import matplotlib.pyplot as plt
for colour in ("red", "blue"):
    plt.figure(1, (0.1, 0.1), facecolor=colour)
    plt.show()
plt.savefig("last.png")""")
    assert shown()["figure-1.png"][0, 0].tolist() == [0, 0, 255]
    assert shown()["figure-2.png"][0, 0].tolist() == [255, 0, 0]
    assert np.array_equal(cv2.imread("last.png"), shown()["figure-2.png"])
