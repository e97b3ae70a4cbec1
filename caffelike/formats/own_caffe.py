"""The copy of Caffe that a project ships: whose sources it has, and which ones nobody knows."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from caffelike.errors import InputError
from caffelike.formats import cpp, fork_fields
from caffelike.formats.kinds import kind_of
from caffelike.formats.recognition import BVLC, Layers, LayerSpec

_HOLDERS = ("", "lib", "libs", "external", "3rdparty", "third_party", "tools", "code", "src")
_ZEROS = {"bool": False, "string": ""}
_CORE = ("blob", "layer", "net", "math_functions", "insert_splits")
# What a layer includes from util/, but which only stores, times or moves its data.
_PLUMBING = re.compile(r"benchmark|blocking_queue|cudnn|db.*|device_alternate|hdf5|upgrade_proto")
# These only save, load, log or choose a class, or declare the number of blobs.
_HARMLESS = re.compile(
    r"Snapshot|Restore|HDF5\b|DebugInfo|(Read|Write)Proto|::ToProto|GetFiller|::~|::type$"
    r"|(Bottom|Top)Blobs$"
)


class OwnCaffe:
    def __init__(self, root: Path) -> None:
        self._proto = root / "src/caffe/proto/caffe.proto"
        has_proto = _is_readable(self._proto)
        self._fields = list(cpp.fields(self._proto.read_bytes())) if has_proto else []
        self._files: dict[str, list[Path]] = {}
        self._stems: dict[str, str] = {}
        self._bases: dict[str, str] = {}
        for file in sorted([*root.glob("src/caffe/**/*"), *root.glob("include/caffe/**/*")]):
            if file.suffix in cpp.SUFFIXES and file.parent.name != "test" and _is_readable(file):
                self._files.setdefault(file.stem, []).append(file)
                self._stems.setdefault(file.stem.replace("_", ""), file.stem)
                text = file.read_text("latin-1")
                self._bases.update(re.findall(r"class (\w+)Layer\s*:\s*public (\w+)Layer", text))
                for name in re.findall(r"INSTANTIATE_CLASS\(\s*(\w+)Layer", text):
                    self._stems[f"{name}layer".lower()] = file.stem

    def files_of(self, layer_type: str) -> list[Path]:
        return self._files.get(self._stems.get(f"{layer_type}layer".lower(), ""), [])

    def blocks_of(self, layer: LayerSpec) -> dict[str, list[cpp.Field]]:
        """The fields of the blocks that a layer has, and of the one named after its type."""
        written = {field.name for field, _ in layer.ListFields()}
        with suppress(InputError):
            written.update(fork_fields.fork_blocks(layer))
        return {
            block.name: [field for field in self._fields if field.message == block.type_name]
            for block in self._fields
            if block.message == "LayerParameter" and block.name.endswith("_param")
            if block.name in written or block.type_name == f"{layer.type}Parameter"
        }

    def forks_of(self, layer_type: str) -> list[str]:
        """The forks that have all of this type's functions, or BVLC alone if it has."""
        table = cpp.known_digests()
        ours = {each.digest for file in self.files_of(layer_type) for each in _functions(file)}
        if ours and ours <= table[BVLC]:
            return [BVLC]
        return [fork for fork in table if ours and ours - table[BVLC] <= table[fork]]

    def unknown_changes(self, layers: Layers, solver_type: str, runs_backward: bool) -> list[Path]:
        """The files with changes that no known fork has, in functions that these layers run."""
        stems = [*_CORE, *self._stems_for(layers)]
        if solver_type:
            stems += ["solver", "sgd_solver", f"{solver_type.lower()}_solver", "filler"]
        files = (file for stem in dict.fromkeys(stems) for file in self._files.get(stem, []))
        changed = [file for file in files if _is_changed(file, runs_backward)]
        if any(map(_has_new_default, self._left_out(layers, solver_type))):
            changed.append(self._proto)
        return changed

    def _left_out(self, layers: Layers, solver_type: str) -> Iterator[cpp.Field]:
        """The fields whose defaults may count."""
        if solver_type:
            general = "SolverParameter", "ParamSpec", "FillerParameter"
            yield from (field for field in self._fields if field.message in general)
        for layer in layers:
            if kind_of(layer).is_known and not kind_of(layer).is_plugin:
                written = fork_fields.known_blocks(layer)
                for block, fields in self.blocks_of(layer).items():
                    yield from (each for each in fields if each.name not in written.get(block, {}))

    def _stems_for(self, layers: Layers) -> Iterator[str]:
        """A plug-in stands for the project's source, and a type that we lack is refused anyway."""
        kinds = {layer.type: kind_of(layer) for layer in layers}
        for name, kind in kinds.items():
            if kind.is_plugin or not kind.is_known:
                continue
            if kind.transforms:
                yield "data_transformer"
            for each in self._with_bases(name, f"CuDNN{name}"):
                for file in self.files_of(each):
                    helpers = re.findall(r'"caffe/util/(\w+)\.hpp"', file.read_text("latin-1"))
                    yield file.stem
                    yield from (stem for stem in helpers if not _PLUMBING.fullmatch(stem))

    def _with_bases(self, *names: str) -> list[str]:
        found = list(names)
        for name in found:
            if (base := self._bases.get(name, name)) not in found:
                found.append(base)
        return found


def _is_readable(file: Path) -> bool:
    return os.path.isfile(file) and os.access(file, os.R_OK)


@cache
def _functions(file: Path) -> list[cpp.Function]:
    return list(cpp.functions(file.read_bytes()))


def _is_known(digest: str) -> bool:
    return any(digest in digests for digests in cpp.known_digests().values())


def _has_new_default(field: cpp.Field) -> bool:
    name, with_default = field.digests
    return not field.is_repeated and _is_known(name) and not _is_known(with_default)


def _is_changed(file: Path, runs_backward: bool) -> bool:
    """An added function runs only if a changed one calls it, or if it is a layer's pass."""
    functions = _functions(file)
    # BVLC's layer.cpp has no function, and a helper that a project adds has no known one.
    has_known_names = file.suffix == ".cpp" and file.stem != "layer" and file.parent.name != "util"
    if has_known_names and not any(_is_known(cpp.digest(name)) for name, _ in functions):
        return True
    return any(
        _is_known(cpp.digest(name)) or re.search(r"::(For|Back)ward_[cg]pu", name)
        for name, digest in functions
        if not (_is_known(digest) or _HARMLESS.search(name))
        if runs_backward or not re.search(r"(?i)backward|::Update$", name)
    )


def default_of(field: cpp.Field) -> Any:
    """As a plug-in gets it. It is None for a block, and for an enum that states no default."""
    if field.is_repeated:
        return []
    with suppress(InputError, ValueError):
        value = fork_fields.parse(f"value: {field.default}")["value"] if field.default else None
        if field.type_name in ("float", "double"):
            return float(value or 0)
        if value is not None:
            return value
    return 0 if re.fullmatch(r"[su]?int\d+", field.type_name) else _ZEROS.get(field.type_name)


def declared_fields(layer: LayerSpec, folder: str | None) -> list[cpp.Field]:
    """What the project's caffe.proto says of a layer's blocks, if it has one such file."""
    caffes = own_caffes(folder)
    blocks = caffes[0].blocks_of(layer) if len(caffes) == 1 else {}
    return [field for fields in blocks.values() for field in fields]


def own_caffes(folder: str | None) -> list[OwnCaffe]:
    """The copies of Caffe that lie nearest to a net's folder, or else to the working folder."""
    here = Path.cwd()
    return _nearest(Path(os.path.abspath(folder or here)), here) or _nearest(here, here)


@cache
def _nearest(start: Path, here: Path) -> list[OwnCaffe]:
    """A project may lie inside a Caffe. One beside it counts only within the same project."""
    is_inside = True
    for folder in (start, *start.parents):
        if str(folder) in (os.path.expanduser("~"), folder.anchor):
            break
        places: Iterable[Path] = [folder]
        is_clone = os.path.exists(folder / ".git")
        is_top = is_clone or os.path.exists(folder / "README.md")
        if is_inside and (is_top or folder in (start, here)) and not _is_caffe(folder):
            name = "*" if is_top else "*[Cc]affe*"
            places = (place for holder in _HOLDERS for place in (folder / holder).glob(name))
        if roots := sorted({place.resolve() for place in places if _is_caffe(place)}):
            return list(map(_opened, roots))
        is_inside &= not is_clone
    return []


def _is_caffe(folder: Path) -> bool:
    return os.path.isdir(folder / "src/caffe")


_opened = cache(OwnCaffe)
