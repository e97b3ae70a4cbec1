"""What a notebook's cell shows: text is printed, and pictures become files."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from caffelike import glog
from caffelike.errors import error_context
from caffelike.files import write_whole

_BACKEND = "caffelike_notebook"
_PAGE_PARTS = ("HTML", "Javascript", "Latex", "Markdown", "Math", "SVG")


class Outputs:
    """Pictures wait for the end of their cell, since a loop may clear thousands of them."""

    def __init__(self, folder: Path, overwrite: bool) -> None:
        self.folder, self.overwrite = folder, overwrite
        self._pictures: list[tuple[str, bytes]] = []
        self._clears_next = False

    def display(self, *values: Any, **options: object) -> None:
        for value in values:
            if picture := _picture(value):
                if self._clears_next:
                    self.clear_output()
                self._pictures.append(picture)
            else:
                print(repr(value))

    def clear_output(self, wait: bool = False) -> None:
        self._clears_next = wait
        if not wait:
            self._pictures.clear()

    def show(self, *arguments: object, **options: object) -> None:
        """`plt.show`, which Jupyter also calls after each cell."""
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            figures = map(pyplot.figure, pyplot.get_fignums())
            self.display(*(figure for figure in figures if figure.axes or figure.images))
            pyplot.close("all")

    def save(self, cell: int) -> None:
        self.show()
        for index, (kind, content) in enumerate(self._pictures, 1):
            path = self.folder / f"cell{cell:03}_{index}.{kind}"
            with error_context(str(self.folder)):
                self.folder.mkdir(exist_ok=True)
                if not (path.is_file() and path.read_bytes() == content):
                    write_whole({str(path): [content]}, overwrite=self.overwrite)
            glog.note(f"Saved {path}")
        self.clear_output()

    @contextmanager
    def receiving(self) -> Iterator[None]:
        """Be matplotlib's back end, and `IPython.display`, whether or not that is installed."""
        import matplotlib
        from matplotlib.backends.backend_agg import FigureCanvasAgg

        vars(backend := ModuleType(_BACKEND)).update(FigureCanvas=FigureCanvasAgg, show=self.show)
        modules = {} if find_spec("IPython") else _stand_ins()
        sys.modules.update(modules | {_BACKEND: backend})
        matplotlib.use(f"module://{_BACKEND}")
        names = vars(import_module("IPython.display"))
        before = dict(names)
        names.update(display=self.display, clear_output=self.clear_output)
        try:
            yield
        finally:
            names.update(before)
            matplotlib.use("agg")
            for name in modules:
                del sys.modules[name]


def _picture(value: Any) -> tuple[str, bytes] | None:
    if isinstance(value, type):
        return None
    if type(value).__module__ == "matplotlib.figure":
        value.savefig(content := io.BytesIO(), format="png", bbox_inches="tight")
        return "png", content.getvalue()
    data = getattr(value, "data", None) if type(value).__name__ == "Image" else None
    if data is None and hasattr(type(value), "_repr_png_"):
        data = value._repr_png_()
    if not isinstance(data, bytes):
        return None
    data = memoryview(data).tobytes()  # Python 2's str is a subclass, whose slices are text.
    return {b"\xff\xd8": "jpg", b"GI": "gif"}.get(data[:2], "png"), data


class Image:
    def __init__(
        self, data: Any = None, url: str | None = None, filename: str | None = None, **options: Any
    ) -> None:
        if isinstance(data, str) and "://" not in data:
            filename = data
        self.data = Path(filename).read_bytes() if filename else data


class _PagePart:
    def __init__(self, data: object = None, **options: object) -> None:
        self.data = data

    def __repr__(self) -> str:
        return str(self.data)


def _stand_ins() -> dict[str, ModuleType]:
    package, display = ModuleType("IPython"), ModuleType("IPython.display")
    vars(display).update(dict.fromkeys(_PAGE_PARTS, _PagePart), Image=Image)
    # matplotlib asks any IPython that has been imported for these two.
    vars(package).update(get_ipython=lambda: None, version_info=(9, 0), display=display)
    vars(package).update(__path__=[], core=package)
    names = {"IPython": package, "IPython.core": package}
    return names | {f"{name}.display": display for name in names}
