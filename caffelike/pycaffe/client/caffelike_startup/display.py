"""Without a display, a picture that a script shows is saved, and the script goes on."""

import itertools
import os
import re
import sys

from .patching import after_import, note, replace, wrap

MYPY = False
if MYPY:
    from collections.abc import Callable
    from typing import Any

FOLDER = "caffelike-shown"
_MOST_PICTURES = 100  # For each window, since a video shows thousands.
_MOST_WAITS = 100  # For a key, with no other picture shown between them.
_QUITTING_KEYS = [27, ord("q")]
_WINDOW_CALLS = """destroyAllWindows destroyWindow moveWindow namedWindow resizeWindow
    setMouseCallback setWindowProperty setWindowTitle startWindowThread"""
_NEEDS_DISPLAY = ("gtk", "macosx", "qt", "tk", "wx")


def install():
    # type: () -> None
    screen = _Screen()
    after_import("cv2", screen.serve_opencv)
    if not _has_display():
        after_import("matplotlib", screen.serve_matplotlib)
        after_import("matplotlib.pyplot", screen.serve_pyplot)
        after_import("PIL.Image", screen.serve_pil)


def _has_display():
    # type: () -> bool
    is_linux = sys.platform.startswith("linux")
    return not is_linux or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))


class _Screen(object):
    def __init__(self):
        # type: () -> None
        self.counts = {}  # type: dict[str, int]
        self.paths = {}  # type: dict[str, str]
        self.pictures = {}  # type: dict[str, Any]
        self.trackbars = {}  # type: dict[tuple[str, str], int]
        self.closed_figure = None  # type: Any
        self.waits = 0

    def next_path(self, window):
        # type: (str) -> str
        """A file that no one else has written."""
        stem = re.sub(r"[^A-Za-z0-9_-]+", "_", window)[:50].strip("_") or "window"
        count = self.counts[stem] = self.counts.get(stem, 0) + 1
        if count <= _MOST_PICTURES:
            if not os.path.isdir(FOLDER):
                os.mkdir(FOLDER)
            paths = ("{}/{}-{}.png".format(FOLDER, stem, n) for n in itertools.count(count))
            self.paths[stem] = os.path.abspath(next(at for at in paths if not os.path.exists(at)))
            note("There is no display, so the picture is saved as " + self.paths[stem])
        elif count == _MOST_PICTURES + 1:
            note("Each further picture of that window replaces " + self.paths[stem])
        return self.paths[stem]

    def save(self, window, write):
        # type: (str, Callable[[str], object]) -> None
        try:
            write(self.next_path(window))
        except EnvironmentError as error:
            note("There is no display, and the picture cannot be saved: {}".format(error), "W")

    def serve_opencv(self, cv2):
        # type: (Any) -> None
        if _has_display() and re.search(
            r"(?i)(GTK|QT|Cocoa|Win32)[^\n]*YES", cv2.getBuildInformation()
        ):
            return
        for name in _WINDOW_CALLS.split():
            replace(cv2, name, lambda *arguments, **named: None)
        for name in ("waitKey", "waitKeyEx", "pollKey"):
            replace(cv2, name, self.wait_key)
        for name in ("createTrackbar", "setTrackbarPos"):
            replace(cv2, name, self.set_trackbar)
        replace(cv2, "getTrackbarPos", lambda *trackbar: self.trackbars.get(trackbar, -1))
        replace(cv2, "getWindowProperty", lambda *arguments: 1.0)
        replace(cv2, "imshow", self.imshow)

    def imshow(self, winname, mat):
        # type: (str, Any) -> None
        import cv2
        import numpy as np

        picture = np.array(mat)
        if picture.ndim == 0 or not picture.size:
            raise cv2.error("imshow: the picture for the window {!r} is empty".format(winname))
        # The scales that OpenCV documents for imshow.
        if picture.dtype.kind == "f":
            picture = np.nan_to_num(picture * 255).round()
        elif picture.dtype.itemsize > 1:
            picture = picture // 256
        picture = picture.clip(0, 255).astype(np.uint8)
        if not np.array_equal(picture, self.pictures.get(winname, ())):
            self.pictures[winname], self.waits = picture, 0
            self.save(winname, cv2.imencode(".png", picture)[1].tofile)

    def wait_key(self, delay=0):
        # type: (int) -> int
        """No key, so that a loop over pictures sees them all. A loop that only waits is ended."""
        self.waits += 1
        return -1 if self.waits <= _MOST_WAITS else _QUITTING_KEYS[self.waits % 2]

    def set_trackbar(self, name, window, value, *others):
        # type: (str, str, int, object) -> None
        self.trackbars[name, window] = value

    def serve_matplotlib(self, matplotlib):
        # type: (Any) -> None
        matplotlib.rcParams["backend"] = "agg"
        wrap(matplotlib, "use", _use_backend)

    def serve_pyplot(self, pyplot):
        # type: (Any) -> None
        wrap(pyplot, "switch_backend", _use_backend)
        wrap(pyplot, "savefig", self.save_figure)
        wrap(pyplot, "show", self.show_figures)
        replace(
            pyplot.Figure, "show", lambda figure, warn=True: self.save("figure", figure.savefig)
        )

    def show_figures(self, show, block=None):
        # type: (object, bool | None) -> None
        pyplot = sys.modules["matplotlib.pyplot"]
        current = pyplot.gcf() if pyplot.get_fignums() else None
        for number in pyplot.get_fignums():
            self.save("figure", pyplot.figure(number).savefig)
        if current:
            pyplot.figure(current.number)
        if not pyplot.isinteractive() if block is None else block:
            self.closed_figure = current
            pyplot.close("all")  # As the user would have, to go on.

    def save_figure(self, save, *arguments, **named):
        # type: (Callable[..., None], object, object) -> None
        """A script that was written without a display may save its figure after `show`."""
        is_closed = self.closed_figure and not sys.modules["matplotlib.pyplot"].get_fignums()
        (self.closed_figure.savefig if is_closed else save)(*arguments, **named)

    def serve_pil(self, module):
        # type: (Any) -> None
        def show(image, title=None, command=None):
            # type: (Any, str | None, object) -> None
            self.save(title or "image", image.convert("RGBA").save)

        replace(module.Image, "show", show)


def _use_backend(use, backend="agg", *others, **named):
    # type: (Callable[..., None], Any, object, object) -> None
    needs_display = str(backend).lower().startswith(_NEEDS_DISPLAY)
    use("agg" if needs_display else backend, *others, **named)
