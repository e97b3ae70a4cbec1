"""preprocess.py: from image files to the net's input."""

import io

import numpy as np

from caffelike.data.preprocessing import NO_MEAN, Preprocessing
from caffelike.export.port.library import TEMPLATES, Library
from caffelike.export.port.syntax import Source, call, literal
from caffelike.formats.blobs import Shape

_LIBRARY = Library(
    "errors.py",
    "formats/blobs.py",
    "data/__init__.py",
    "data/images.py",
    "data/preparation.py",
    f"{TEMPLATES}/preprocess.py",
)
_MEAN_FILE = "mean_image.npy"


def preprocess_files(preprocessing: Preprocessing, shape: Shape) -> dict[str, bytes]:
    """`shape` is that of one image. A mean image that is missing is read when the port runs."""
    files, mean = {}, NO_MEAN if preprocessing.mean is None else preprocessing.mean
    size = literal(preprocessing.size_for(shape))
    if isinstance(mean, str) or preprocessing.mean_size:
        values = f"np.load(Path(__file__).with_name({literal(_MEAN_FILE)}))"
        size = "MEAN.shape[1:]"
    else:
        values = f"np.array({literal(mean.ravel().tolist())}, np.float32).reshape(-1, 1, 1)"
    if preprocessing.mean_size:
        np.save(content := io.BytesIO(), mean)
        files[_MEAN_FILE] = content.getvalue()
    scale = 1.0 if preprocessing.scale is None else preprocessing.scale
    settings = {"shape": shape, "resize": Source(size), "mean": Source("MEAN"), "scale": scale}
    preparation = call("Preparation", **{name: (value, None) for name, value in settings.items()})
    parts = {
        "LABELS": f"LABELS: list[str] = {literal(list(preprocessing.labels or []))}",
        "MEAN": f"MEAN = {values}",
        "PREPARATION": f"PREPARATION = {preparation}",
    }
    about = "Image files as the net's input, prepared as its Caffe data layer did in TEST."
    text = _LIBRARY.write(about, wanted=["LABELS", "preprocess"], replaced=parts)
    return files | {"preprocess.py": text.encode()}
