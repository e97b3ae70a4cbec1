"""A cell's own files, with every path made absolute so that Caffe can run them from anywhere."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from caffelike.data import lists
from caffelike.data.database import open_database
from caffelike.errors import InputError, MissingInputError, error_context, require
from caffelike.experiments.sweep.grid import NET_FIELDS, Setup
from caffelike.formats import prototxt
from caffelike.formats.kinds import block_of, kind_of
from caffelike.formats.schema import TRAIN, SolverParameter, copy_of
from caffelike.layers.base import layer_class
from caffelike.paths import Paths
from caffelike.strings import for_message, native

SOLVER_FILE = "solver.prototxt"
# The sweep's own snapshots have another prefix, so that a rerun leaves them alone.
SWEEP_STEM, RERUN_STEM = "snapshot", "rerun"
# The first release's fingerprints cover only these types' sources, and its folders must still open.
_COVERED_AT_FIRST = ("Data", "ImageData", "WindowData", "HDF5Data", "InfogainLoss")
_SAMPLED_BYTES = 1 << 20


class _Inputs:
    """Where some of a cell's inputs lie, and a digest of their contents."""

    def __init__(self) -> None:
        self.places: list[str] = []
        self.digest = hashlib.sha256()

    def pin(self, path: str) -> str:
        self.places.append(place := os.path.abspath(path))
        self.digest.update(_sample(place))
        return for_message(place)


class CellFiles:
    """`fingerprint` covers the settings and the data, but not the `places` where they lie.

    `first_fingerprint` is what the first release recorded, and its places begin `places`.
    """

    def __init__(self, setup: Setup, folder: str, precision: str) -> None:
        self.point, self.folder = setup.point, os.path.abspath(folder)
        self.files: dict[str, bytes] = {}
        # A plug-in's fields stay as they are written, so its paths are mapped when the cell runs.
        self.plugin_paths: dict[str, str] = {}
        self._first, self._later = first, later = _Inputs(), _Inputs()
        first.digest.update(b"" if precision == "float32" else precision.encode())
        solver = copy_of(setup.solver)
        for field in (*NET_FIELDS, "weights", "snapshot_prefix"):
            solver.ClearField(field)
        first.digest.update(prototxt.render(solver).encode())
        with error_context(folder):
            self._name_nets(solver, setup)
            solver.weights.extend(map(first.pin, setup.weight_files))
            solver.snapshot_prefix = self._inside(RERUN_STEM)
        self.files[SOLVER_FILE] = prototxt.render(solver).encode()
        self.places = [self.folder, *first.places, *later.places]
        self.first_fingerprint = first.digest.hexdigest()
        if later.places:
            first.digest.update(later.digest.digest())
        self.fingerprint = first.digest.hexdigest()

    def _name_nets(self, solver: SolverParameter, setup: Setup) -> None:
        given = setup.solver
        field = "net" if given.HasField("net") or given.HasField("net_param") else "train_net"
        setattr(solver, field, self._add_net(field, setup, 0))
        for index in range(len(given.test_net_param) + len(given.test_net)):
            solver.test_net.append(self._add_net(f"test_net{index}", setup, index + 1))

    def _add_net(self, stem: str, setup: Setup, index: int) -> str:
        self._first.digest.update(prototxt.render(setup.first_nets[index]).encode())
        net = copy_of(setup.nets[index].net)
        for layer in net.layer:
            # The nets were checked, so a layer whose file is missing is in no phase that runs.
            with suppress(MissingInputError):
                self._pin_layer(layer, setup.nets[index].paths)
        self.files[f"{stem}.prototxt"] = prototxt.render(net).encode()
        return self._inside(f"{stem}.prototxt")

    def _pin_layer(self, layer: Any, paths: Paths) -> None:
        kind, block = kind_of(layer), block_of(layer)
        inputs = self._first if layer.type in _COVERED_AT_FIRST else self._later
        if mean_file := layer.transform_param.mean_file:
            layer.transform_param.mean_file = self._first.pin(paths.find(mean_file))
        if (output := layer.hdf5_output_param).file_name:
            output.file_name = self._inside(os.path.basename(output.file_name))
        if kind.is_plugin and kind.is_data:
            self._pin_plugin(layer, paths, inputs)
        if not (kind.source and block.source):
            return
        source = paths.find(block.source)
        block.source = inputs.pin(source)
        if kind.source == "hdf5 files":
            files = paths.find_all(lists.read_text(source).split(), os.path.dirname(source))
            files = [native(inputs.pin(file)) for file in files]
            if not any(character.isspace() for character in "".join(files)):
                block.source = self._add_list(files)
        elif kind.source in ("images", "image pairs", "windows"):
            inputs.places.append(self._pin_images(kind.source, block, source, paths))

    def _pin_plugin(self, layer: Any, paths: Paths, inputs: _Inputs) -> None:
        plugin: Any = layer_class(layer)(layer, TRAIN, paths)
        plugin.configure()
        for name in ("source", "root_folder", "mean_file"):
            if (written := plugin.fields.given.get(name)) and isinstance(written, str):
                self.plugin_paths[written] = native(inputs.pin(paths.find(written)))

    def _pin_images(self, listed: str, block: Any, source: str, paths: Paths) -> str:
        """By root_folder if that can say where they are, and else by a list of the cell's own.

        Return the folder that holds them.
        """

        def find(names: Sequence[str]) -> Sequence[str]:
            written = [native(block.root_folder) + name for name in names]
            return paths.find_all(written, os.path.dirname(source))

        columns, labels = _read_list(listed, source, os.stat(source).st_mtime_ns)
        if listed == "image pairs" and labels[0]:
            with suppress(MissingInputError):  # DeepLab's lists may have classes in that column.
                find(labels[:1])
                columns, labels = [*columns, labels], [""] * len(labels)
        firsts = {names[0]: find(names[:1])[0] for names in columns}
        root, *others = {file.removesuffix(name) for name, file in firsts.items()}
        if not others and all(file.endswith(name) for name, file in firsts.items()):
            first = firsts[columns[0][0]]
            root = root if os.path.isabs(first) else os.path.join(os.getcwd(), root)
            block.root_folder = for_message(root)
            return os.path.dirname(root or first)
        files = [list(map(os.path.abspath, find(names))) for names in columns]
        # The forks' lists end a name at a space.
        can_list = listed == "images" or (listed == "image pairs" and " " not in files[0][0])
        require(can_list, f"{source}: no root_folder leads to its images; rewrite it")
        block.ClearField("root_folder")
        rows = zip(*files, labels, strict=True)
        block.source = self._add_list([" ".join(row).rstrip() for row in rows])
        return os.path.commonpath([file for column in files for file in column])

    def _add_list(self, lines: list[str]) -> str:
        name = f"list{len(self.files)}.txt"
        self.files[name] = os.fsencode("\n".join([*lines, ""]))
        return self._inside(name)

    def _inside(self, name: str) -> str:
        return for_message(os.path.join(self.folder, name))


@lru_cache(maxsize=4)
def _read_list(listed: str, path: str, stamp: int) -> tuple[list[Sequence[str]], list[str]]:
    """The column of images, and what follows each. `stamp` keeps an edited list from the cache."""
    if listed == "images":
        names, labels = lists.read_image_list(path, labels_optional=True)
        return [names], list(map(str, labels))
    if listed == "windows":
        return [lists.read_text(path).split()[2:3]], []
    rows = [[*line.split(), ""] for line in lists.read_text(path).split("\n") if line.strip()]
    return [[row[0] for row in rows]], [row[1] for row in rows]


def _sample(path: str) -> bytes:
    """Enough to tell data sets apart, without reading one through."""
    if os.path.isdir(path):
        try:
            database = open_database(path)
        except InputError:  # A plug-in may read any folder.
            return os.fsencode("\n".join(sorted(os.listdir(path))))
        [(_, first)], _, _ = database.read(b"", 1)
        return b"%d " % len(database) + first
    with open(path, "rb") as file:
        head, size = file.read(_SAMPLED_BYTES), file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _SAMPLED_BYTES))
        return b"%d " % size + head + file.read()
