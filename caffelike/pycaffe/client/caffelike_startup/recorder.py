"""`run --record`: a few passes of each net, and the images that the script opened before them.

data/recording.py describes the files. The folder itself tells what is left of its limits, since
several processes may write to it.
"""

import hashlib
import os
import time
from functools import wraps

from .patching import after_import, note, replace, wrap

MYPY = False
if MYPY:
    from collections.abc import Callable
    from typing import Any

_MOST_PASSES = 4  # Of each net.
_MOST_FILES, _MOST_BYTES = 1000, 256 * 2**20
_MOST_IMAGES = 64  # Before one pass. They may take half of the bytes.
_TEXT = (str, bytes, type(b"".decode()))


def install():
    # type: () -> None
    folder = os.environ.get("CAFFELIKE_RECORDING")
    if folder:
        recorder = _Recorder(folder)
        # Other libraries, and caffe.io, read their images through these two.
        after_import("cv2", recorder.watch_opencv)
        after_import("PIL.ImageFile", recorder.watch_pil)
        after_import("caffe", recorder.watch_caffe)


def _around(kind, name, wrapper):
    # type: (type, str, Callable[..., Any]) -> None
    """As `wrap`, for a method."""
    method = getattr(kind, name)
    replace(kind, name, wraps(method)(lambda *given, **named: wrapper(method, *given, **named)))


def _digest(content):
    # type: (Any) -> str
    return hashlib.sha256(content).hexdigest()[:12]


class _Video(object):
    """OpenCV's own class can be neither changed nor, in old versions, inherited from."""

    def __init__(self, recorder, capture):
        self._recorder, self._capture = recorder, capture

    def __getattr__(self, name):
        return getattr(self._capture, name)

    def read(self, *given, **named):
        is_read, frame = self._capture.read(*given, **named)
        return is_read, self._recorder.keep(frame)


class _Recorder(object):
    def __init__(self, folder):
        # type: (str) -> None
        self.folder, self.is_full = folder, False
        self.images, self.has_used_images = [], False

    def watch_opencv(self, cv2):
        for name in "imread", "imdecode":
            wrap(cv2, name, lambda read, *given, **named: self.keep(read(*given, **named)))
        wrap(cv2, "VideoCapture", lambda new, *given, **named: _Video(self, new(*given, **named)))

    def watch_pil(self, module):
        def load(method, image):
            is_new, pixels = bool(image.tile), method(image)
            if is_new and image.mode in ("L", "P", "RGB", "RGBA"):
                import numpy as np

                self.keep(np.asarray(image.convert("RGBA"))[..., 2::-1])
            return pixels

        _around(module.ImageFile, "load", load)

    def watch_caffe(self, caffe):
        for name in "__init__", "copy_from", "load_hdf5":
            _around(caffe.Net, name, self.note_files)
        _around(caffe.Net, "_forward", self.forward)

    def keep(self, image):
        """Keep a copy, since scripts draw on their images."""
        if image is not None and image.dtype == "uint8" and not self.is_full:
            images = self.images[-1:] if self.has_used_images else self.images[: _MOST_IMAGES - 1]
            if sum(each.nbytes for each in images) > _MOST_BYTES // 2:
                images.pop()
            self.images, self.has_used_images = images + [image.copy()], False
        return image

    def note_files(self, method, net, *given, **named):
        """Note a net's prototxt and then its models. A solver's nets are not recorded."""
        known = vars(net).get("_recorded_files", [])
        method(net, *given, **named)
        if method.__name__ == "__init__":
            net._declared_shape = [net.blobs[name].dims for name in net.inputs[:1]]
        if hasattr(net, "_declared_shape"):
            values = list(given) + [named[name] for name in sorted(named)]
            names = [x for x in values if isinstance(x, _TEXT) or hasattr(x, "__fspath__")]
            net._recorded_files = known + [os.path.abspath(net._find(name)) for name in names]

    def forward(self, method, net, first, last):
        import numpy as np

        self.has_used_images = True
        # A warm-up that comes before any image must not use up the net's passes.
        files = vars(net).get("_recorded_files")
        stem = "pass-" + _digest(repr([files, bool(self.images)]).encode("utf-8"))
        if not (files and net.inputs and self.has_room(stem)):
            return method(net, first, last)
        inputs = [net.blobs[name].data.copy() for name in net.inputs]
        loss = method(net, first, last)
        names = (
            net.outputs if last == len(net.layers) - 1 else net.top_names[net._layer_names[last]]
        )
        arrays = {"input{}".format(at): values for at, values in enumerate(inputs)}
        arrays.update({"output{}".format(at): net.blobs[x].data for at, x in enumerate(names)})
        arrays.update(inputs=net.inputs, outputs=list(names), files=files, time=time.time())
        arrays.update(declared=net._declared_shape[0])
        arrays["images"] = ["image-{}.npz".format(_digest(image)) for image in self.images]
        try:
            for name, image in zip(arrays["images"], self.images):
                self.save(name, {"pixels": image})
            self.save("{}-{}.npz".format(stem, _digest(np.ravel(inputs[0]))), arrays)
        except EnvironmentError as error:  # A full disk must not end the script.
            self.is_full = True
            note("The recording ends here: {}".format(error), "W")
        return loss

    def has_room(self, stem):
        names = os.listdir(self.folder) if os.path.isdir(self.folder) else []
        return not self.is_full and sum(name.startswith(stem) for name in names) < _MOST_PASSES

    def save(self, name, arrays):
        """Files are named by their content, so one that exists need not be written."""
        import numpy as np

        path = os.path.join(self.folder, name)
        if not os.path.exists(path):
            names = [each for each in os.listdir(self.folder) if each.endswith(".npz")]
            size = sum(os.path.getsize(os.path.join(self.folder, each)) for each in names)
            size += sum(np.asarray(each).nbytes for each in arrays.values())
            if size > _MOST_BYTES or len(names) >= _MOST_FILES:
                raise EnvironmentError("it holds at most 256 MiB, in 1000 files")
            draft = os.path.join(self.folder, ".{}.{}.part".format(name, os.getpid()))
            with open(draft, "wb") as file:
                np.savez(file, **arrays)
            os.rename(draft, path)
