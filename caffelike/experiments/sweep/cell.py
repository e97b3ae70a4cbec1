"""A cell's own files, with every path made absolute so that Caffe can run them from anywhere."""

import hashlib
import os
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from caffelike.data import lists
from caffelike.data.database import open_database
from caffelike.errors import MissingInputError, error_context, require
from caffelike.experiments.sweep.grid import NET_FIELDS, Setup
from caffelike.formats import prototxt
from caffelike.formats.schema import NetParameter, SolverParameter, copy_of
from caffelike.paths import Paths
from caffelike.strings import for_message, native

SOLVER_FILE = "solver.prototxt"
# The sweep's own snapshots have another prefix, so that a rerun leaves them alone.
SWEEP_STEM, RERUN_STEM = "snapshot", "rerun"
_SOURCES = {
    "Data": "data_param",
    "ImageData": "image_data_param",
    "WindowData": "window_data_param",
    "HDF5Data": "hdf5_data_param",
    "InfogainLoss": "infogain_loss_param",
}
_SAMPLED_BYTES = 1 << 20


class Cell:
    """`fingerprint` covers the settings and the data, but not the `places` where they lie."""

    def __init__(self, setup: Setup, folder: str, precision: str) -> None:
        self.point, self.folder = setup.point, os.path.abspath(folder)
        self.files: dict[str, bytes] = {}
        self.places = [self.folder]
        self._digest = hashlib.sha256(b"" if precision == "float32" else precision.encode())
        solver = copy_of(setup.solver)
        for field in (*NET_FIELDS, "weights", "snapshot_prefix"):
            solver.ClearField(field)
        self._digest.update(prototxt.render(solver).encode())
        with error_context(folder):
            self._name_nets(solver, setup)
            solver.weights.extend(map(self._pinned, setup.weight_files))
            solver.snapshot_prefix = self._inside(RERUN_STEM)
        self.files[SOLVER_FILE] = prototxt.render(solver).encode()
        self.fingerprint = self._digest.hexdigest()

    def _name_nets(self, solver: SolverParameter, setup: Setup) -> None:
        given, (train, *tests) = setup.solver, setup.nets
        field = "net" if given.HasField("net") or given.HasField("net_param") else "train_net"
        setattr(solver, field, self._add_net(field, train.net, train.paths))
        for index, test in enumerate(tests[: len(given.test_net_param) + len(given.test_net)]):
            solver.test_net.append(self._add_net(f"test_net{index}", test.net, test.paths))

    def _add_net(self, stem: str, net: NetParameter, paths: Paths) -> str:
        self._digest.update(prototxt.render(net).encode())
        net = copy_of(net)
        for layer in net.layer:
            try:
                self._pin_layer(layer, paths)
            except MissingInputError:
                continue  # The nets were checked, so no phase that runs has this layer.
        self.files[f"{stem}.prototxt"] = prototxt.render(net).encode()
        return self._inside(f"{stem}.prototxt")

    def _pin_layer(self, layer: Any, paths: Paths) -> None:
        if mean_file := layer.transform_param.mean_file:
            layer.transform_param.mean_file = self._pinned(paths.find(mean_file))
        if layer.type == "HDF5Output":
            block = layer.hdf5_output_param
            block.file_name = self._inside(os.path.basename(block.file_name))
        if layer.type in _SOURCES and (block := getattr(layer, _SOURCES[layer.type])).source:
            source = paths.find(block.source)
            block.source = self._pinned(source)
            if layer.type == "HDF5Data":
                files = paths.find_all(lists.read_text(source).split(), os.path.dirname(source))
                files = [native(self._pinned(file)) for file in files]
                if not any(character.isspace() for character in "".join(files)):
                    block.source = self._add_list(files)
            elif layer.type in ("ImageData", "WindowData"):
                self._pin_images(layer.type, block, source, paths)

    def _pin_images(self, kind: str, block: Any, source: str, paths: Paths) -> None:
        """By root_folder if that can say where they are, and else by a list of the cell's own."""
        if kind == "ImageData":
            names, labels = _image_list(source, _stamp(source))
        else:
            names, labels = lists.read_text(source).split()[2:3], []
        written = [native(block.root_folder) + name for name in names]
        [first] = paths.find_all(written[:1], os.path.dirname(source))
        if first.endswith(names[0]):
            root = first.removesuffix(names[0])
            if not os.path.isabs(first):
                root = os.path.join(os.getcwd(), root)
            block.root_folder = for_message(root)
            self.places.append(os.path.dirname(root or first))
            return
        require(kind == "ImageData", f"{source}: no root_folder leads to its images; rewrite it")
        files = list(map(os.path.abspath, paths.find_all(written, os.path.dirname(source))))
        self.places.append(os.path.commonpath(files))
        block.ClearField("root_folder")
        block.source = self._add_list([f"{a} {b}" for a, b in zip(files, labels, strict=True)])

    def _add_list(self, lines: list[str]) -> str:
        name = f"list{len(self.files)}.txt"
        self.files[name] = os.fsencode("\n".join([*lines, ""]))
        return self._inside(name)

    def _pinned(self, path: str) -> str:
        self.places.append(place := os.path.abspath(path))
        self._digest.update(_sample(place))
        return for_message(place)

    def _inside(self, name: str) -> str:
        return for_message(os.path.join(self.folder, name))


def _stamp(path: str) -> int:
    return os.stat(path).st_mtime_ns


@lru_cache(maxsize=4)
def _image_list(path: str, stamp: int) -> tuple[Sequence[str], list[int]]:
    return lists.read_image_list(path, labels_optional=True)


def _sample(path: str) -> bytes:
    """Enough to tell data sets apart, without reading one through."""
    if os.path.isdir(path):
        database = open_database(path)
        [(_, first)], _, _ = database.read(b"", 1)
        return b"%d " % len(database) + first
    with open(path, "rb") as file:
        head, size = file.read(_SAMPLED_BYTES), file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _SAMPLED_BYTES))
        return b"%d " % size + head + file.read()
