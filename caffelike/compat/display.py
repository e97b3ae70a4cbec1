"""Without a display, a picture that a script shows is saved, and the script goes on."""

import itertools
import os
import re
import sys
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from caffelike import glog

FOLDER = "caffelike-shown"
_MOST_PICTURES = 100  # For each window, since a video shows thousands.
_MOST_WAITS = 100  # For a key, with no other picture shown between them.
_QUITTING_KEYS = [27, ord("q")]


class _Screen:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.paths: dict[str, Path] = {}
        self.pictures: dict[str, Any] = {}
        self.trackbars: dict[tuple[str, str], int] = {}
        self.closed_figure: Any = None
        self.waits = 0

    def next_path(self, window: str) -> Path:
        """A file that no one else has written."""
        stem = re.sub(r"[^\w-]+", "_", window)[:50].strip("_") or "window"
        self.counts[stem] += 1
        if self.counts[stem] <= _MOST_PICTURES:
            os.makedirs(FOLDER, exist_ok=True)
            paths = (Path(FOLDER, f"{stem}-{n}.png") for n in itertools.count(self.counts[stem]))
            self.paths[stem] = next(path for path in paths if not path.exists()).absolute()
            glog.note(f"There is no display, so the picture is saved as {self.paths[stem]}")
        elif self.counts[stem] == _MOST_PICTURES + 1:
            glog.note(f"Each further picture of that window replaces {self.paths[stem]}")
        return self.paths[stem]

    def save(self, window: str, write: Callable[[Path], object]) -> None:
        try:
            write(self.next_path(window))
        except OSError as error:
            glog.warn(f"There is no display, and the picture cannot be saved: {error}")


_screen = _Screen()


def _has_display() -> bool:
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))


@cache
def _opencv_has_windows() -> bool:
    return not re.search(r"GUI:\s+NONE", sys.modules["cv2"].getBuildInformation())


def _call_opencv(stand_in: Callable[..., Any], real: Any, /, *arguments: Any, **named: Any) -> Any:
    return (real if _has_display() and _opencv_has_windows() else stand_in)(*arguments, **named)


def _imshow(winname: str, mat: Any) -> None:
    import cv2

    picture = np.array(mat)
    if picture.ndim == 0 or not picture.size:
        raise cv2.error(f"imshow: the picture for the window {winname!r} is empty")
    # The scales that OpenCV documents for imshow.
    if picture.dtype.kind == "f":
        picture = np.nan_to_num(picture * 255).round()
    elif picture.dtype.itemsize > 1:
        picture = picture // 256
    picture = picture.clip(0, 255).astype(np.uint8)
    if not np.array_equal(picture, _screen.pictures.get(winname, ())):
        _screen.pictures[winname], _screen.waits = picture, 0
        _screen.save(winname, lambda path: path.write_bytes(cv2.imencode(".png", picture)[1].data))


def _wait_key(delay: int = 0) -> int:
    """No key, so that a loop over pictures sees them all. A loop that only waits is ended."""
    _screen.waits += 1
    return -1 if _screen.waits <= _MOST_WAITS else _QUITTING_KEYS[_screen.waits % 2]


def _set_trackbar(name: str, window: str, value: int, *others: Any) -> None:
    _screen.trackbars[name, window] = value


def _get_trackbar(name: str, window: str) -> int:
    return _screen.trackbars.get((name, window), -1)


def _nothing(*arguments: Any, **keywords: Any) -> None:
    pass


def _visible(*arguments: Any) -> float:
    return 1.0


def _draws_to_files() -> bool:
    import matplotlib
    from matplotlib.backends.registry import BackendFilter, backend_registry

    builtin = backend_registry.list_builtin(BackendFilter.NON_INTERACTIVE)  # type: ignore[no-untyped-call]
    return matplotlib.get_backend().lower() in builtin


def _show_figures(show: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
    from matplotlib import pyplot

    if not _draws_to_files():
        return show(*arguments, **keywords)
    current = pyplot.gcf() if pyplot.get_fignums() else None
    for number in pyplot.get_fignums():
        _screen.save("figure", pyplot.figure(number).savefig)
    if current:
        pyplot.figure(current)
    if keywords.get("block", arguments[0] if arguments else not pyplot.isinteractive()):
        _screen.closed_figure = current
        pyplot.close("all")  # As the user would have, to go on.
    return None


def _show_figure(show: Any, *arguments: Any, **keywords: Any) -> None:
    if _draws_to_files():
        _screen.save("figure", show.__self__.savefig)
    else:
        show(*arguments, **keywords)


def _save_figure(save: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
    """A script that was written without a display may save its figure after `show`."""
    is_closed = _screen.closed_figure and not sys.modules["matplotlib.pyplot"].get_fignums()
    (_screen.closed_figure.savefig if is_closed else save)(*arguments, **keywords)


def _use_backend(use: Callable[..., None], backend: str, *others: Any, **keywords: Any) -> None:
    needs_display = backend.lower().startswith(("gtk", "macosx", "qt", "tk", "wx"))
    use("agg" if needs_display and not _has_display() else re.sub("(?i)qt4", "qt", backend))


def _show_image(show: Any, title: str | None = None) -> None:
    if _has_display():
        show(title)
    else:
        _screen.save(title or "image", show.__self__.convert("RGBA").save)


_WINDOW_CALLS = """destroyAllWindows destroyWindow moveWindow namedWindow resizeWindow
    setMouseCallback setWindowProperty setWindowTitle startWindowThread"""
_OPENCV: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_WINDOW_CALLS.split(), _nothing),
    **dict.fromkeys(("waitKey", "waitKeyEx", "pollKey"), _wait_key),
    **dict.fromkeys(("createTrackbar", "setTrackbarPos"), _set_trackbar),
    "getTrackbarPos": _get_trackbar,
    "getWindowProperty": _visible,
    "imshow": _imshow,
}
_PYPLOT = ("matplotlib.pyplot", "matplotlib.pylab", "pylab")
CHANGED: dict[str, Callable[..., Any]] = {
    **{f"cv2.{name}": partial(_call_opencv, stand_in) for name, stand_in in _OPENCV.items()},
    **{f"{module}.show": _show_figures for module in (*_PYPLOT, "skimage.io")},
    **{f"{module}.savefig": _save_figure for module in _PYPLOT},
    **{f"{module}.switch_backend": _use_backend for module in _PYPLOT},
    "matplotlib.use": _use_backend,
    "matplotlib.figure:Figure.show": _show_figure,
    "PIL.Image:Image.show": _show_image,
}
