"""Calls that libraries have removed or changed, for code in either Python.

A row belongs here if Caffe projects use it and it has an exact equal today.
"""

import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from caffelike.compat import arrays, display


def _load_yaml(load: Callable[..., Any], stream: Any, *others: Any, **keywords: Any) -> Any:
    yaml = sys.modules["yaml"]
    return load(stream, *others, **keywords) if others or keywords else load(stream, yaml.Loader)


def _rescale(
    rescale: Callable[..., Any], image: Any, scale: Any, *others: Any, **named: Any
) -> Any:
    """A call that does not name the channels was written for scikit-image 0.14 or before."""
    has_channels = np.ndim(image) == 3 and np.shape(image)[2] <= 4 and np.size(scale) < 3
    if has_channels and not {"channel_axis", "multichannel"} & set(named):
        named["channel_axis"] = -1
        return resize_plainly(rescale, image, scale, *others, **named)
    if named.pop("multichannel", False):
        named["channel_axis"] = -1
    return rescale(image, scale, *others, **named)


def resize_plainly(resize: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """Until 0.15, scikit-image did not blur before it shrank, and padded with zeros."""
    if len(arguments) < 4:
        named = {"anti_aliasing": False, "mode": "constant"} | named
    return resize(*arguments, **named)


class _OldOpenCV:
    """The constants of `cv2.cv`."""

    def __getattr__(self, name: str) -> Any:
        name = {"CV_FOURCC": "VideoWriter_fourcc"}.get(name, name.removeprefix("CV_"))
        return getattr(sys.modules["cv2"], name)


def _draw(draw: Callable[..., Any], image: Any = None, *others: Any, **named: Any) -> Any:
    """OpenCV took NumPy's floats as coordinates, and its integers and arrays as colours."""
    import cv2

    def point(value: Any) -> Any:
        is_point = isinstance(value, tuple | list | np.floating) or np.ndim(value) == 1
        return np.asarray(arrays.whole(value)).tolist() if is_point else value

    arguments = others if image is None else (image, *others)
    try:
        return draw(*arguments, **named)
    except (cv2.error, TypeError):
        pass
    return draw(*map(point, arguments), **{key: point(value) for key, value in named.items()})


def _rotation(rotation: Callable[..., Any], center: Any, *others: Any, **named: Any) -> Any:
    return rotation(tuple(map(float, center)), *others, **named)


def _read_image(read: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    if "as_grey" in named:
        named["as_gray"] = named.pop("as_grey")
    return read(*arguments, **named)


def save_image(save: Callable[..., Any], fname: Any, arr: Any, *others: Any, **named: Any) -> Any:
    """Floats from 0 to 1 became bytes. In a PNG, those of a grey image had 16 bits."""
    arr, name = np.asarray(arr), str(fname).lower()
    if arr.dtype.kind == "f" and not name.endswith((".tif", ".tiff")) and abs(arr).max() <= 1:
        kind = np.uint16 if arr.ndim == 2 and name.endswith(".png") else np.uint8
        arr = np.rint(arr.clip(0) * np.iinfo(kind).max).astype(kind)
    return save(fname, arr, *others, **named)


def _load_text(load: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """A newline as the delimiter gave whole lines, as does one that no text holds."""
    if named.get("delimiter") == "\n":
        named["delimiter"] = "\uffff"
    return load(*arguments, **named)


def _read_table(read: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    if named.pop("delim_whitespace", False):
        named["sep"] = r"\s+"
    return read(*arguments, **named)


def _sgd_classifier(make: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    if "n_iter" in named:
        named.update(max_iter=named.pop("n_iter"), tol=None)
    return make(*arguments, **named | ({"loss": "log_loss"} if named.get("loss") == "log" else {}))


def _text_size(font: Any, text: str) -> tuple[int, int]:
    return font.getbbox(text)[2:]  # type: ignore[no-any-return]


def _load_source(name: str, path: str, file: object = None) -> Any:
    from caffelike.compat.project import load_source

    return load_source(name, path)


_IMAGES = "caffelike.compat.images"
_IMAGE_FUNCTIONS = "bytescale fromimage imread imresize imrotate imsave toimage"
_CONTAINERS = "Callable Iterable Iterator Mapping MutableMapping MutableSet Sequence Set Sized"
REMOVED: dict[str, Any] = {
    **arrays.REMOVED,
    **{f"scipy.misc.{name}": f"{_IMAGES}:{name}" for name in _IMAGE_FUNCTIONS.split()},
    **{f"collections.{name}": f"collections.abc:{name}" for name in _CONTAINERS.split()},
    "scipy.misc.comb": "scipy.special:comb",
    "scipy.misc.logsumexp": "scipy.special:logsumexp",
    "scipy.ndimage.imread": f"{_IMAGES}:imread",
    "PIL.Image": "PIL.Image",  # Importing pycaffe imported it.
    "PIL.Image.ANTIALIAS": "PIL.Image:LANCZOS",
    "PIL.Image.CUBIC": "PIL.Image:BICUBIC",
    "PIL.Image.LINEAR": "PIL.Image:BILINEAR",
    "PIL.Image.fromstring": "PIL.Image:frombytes",
    "PIL.Image:Image.tostring": lambda image, *arguments: image.tobytes(*arguments),
    "PIL.ImageFont:FreeTypeFont.getsize": _text_size,
    "PIL.ImageFont:ImageFont.getsize": _text_size,
    "PIL.ImageDraw:ImageDraw.textsize": lambda draw, text, font=None: _text_size(
        font or draw.getfont(), text
    ),
    "cv2.cv": _OldOpenCV(),
    "cv2.CV_AA": "cv2:LINE_AA",
    "cv2.CV_LOAD_IMAGE_COLOR": "cv2:IMREAD_COLOR",
    "cv2.CV_LOAD_IMAGE_GRAYSCALE": "cv2:IMREAD_GRAYSCALE",
    "cv2.CV_LOAD_IMAGE_UNCHANGED": "cv2:IMREAD_UNCHANGED",
    "skimage.measure.compare_psnr": "skimage.metrics:peak_signal_noise_ratio",
    "sklearn.cross_validation.cross_val_score": "sklearn.model_selection:cross_val_score",
    "sklearn.cross_validation.train_test_split": "sklearn.model_selection:train_test_split",
    "sklearn.grid_search.GridSearchCV": "sklearn.model_selection:GridSearchCV",
    "h5py:Dataset.value": property(lambda dataset: dataset[()]),
    "matplotlib.cm.get_cmap": "matplotlib.pyplot:get_cmap",
    "pandas:DataFrame.as_matrix": lambda table: table.to_numpy(),
    "pandas:DataFrame.iteritems": lambda table: table.items(),
    "pandas:Series.as_matrix": lambda table: table.to_numpy(),
    "pandas:Series.iteritems": lambda table: table.items(),
    "pandas.scatter_matrix": "pandas.plotting:scatter_matrix",
    "imp.load_source": _load_source,
    "imp.reload": "importlib:reload",
    "inspect.getargspec": "inspect:getfullargspec",
    "time.clock": "time:process_time",
    "threading:Thread.isAlive": lambda thread: thread.is_alive(),
    "xml.etree.ElementTree:Element.getchildren": lambda element: list(element),
    "xml.etree.ElementTree:Element.getiterator": lambda element, tag=None: list(element.iter(tag)),
    "xml.etree.ElementTree:ElementTree.getiterator": lambda tree, tag=None: list(tree.iter(tag)),
}
CHANGED: dict[str, Callable[..., Any]] = {
    **arrays.CHANGED,
    **display.CHANGED,
    **{re.sub(r"^numpy(\.random)?\.", "pylab.", key): row for key, row in arrays.CHANGED.items()},
    **{f"cv2.{name}": _draw for name in ("circle", "ellipse", "line", "putText", "rectangle")},
    "imp.load_source": lambda present, *arguments: _load_source(*arguments),
    "cv2.getRotationMatrix2D": _rotation,
    "cv2.resize": arrays.with_sizes(1, "dsize"),
    "lmdb.open": arrays.with_sizes(1, "map_size"),
    "matplotlib.pyplot.subplot": arrays.with_sizes(0, 1, 2),
    "numpy.loadtxt": _load_text,
    "pandas.read_csv": _read_table,
    "pandas.read_table": _read_table,
    "sklearn.linear_model.SGDClassifier": _sgd_classifier,
    "skimage.io.imread": _read_image,
    "skimage.transform.rescale": _rescale,
    "yaml.load": _load_yaml,
    "yaml.load_all": _load_yaml,
}
MOVED = {
    **{name: f"PIL.{name}" for name in ("Image", "ImageDraw", "ImageFilter", "ImageFont")},
    "imp": "",
    "scipy.misc": "",
    "skimage.filter": "skimage.filters",
    "sklearn.cross_validation": "",
    "sklearn.externals.joblib": "joblib",
    "sklearn.grid_search": "",
}
