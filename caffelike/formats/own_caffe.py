"""The copy of Caffe that a project ships: whose sources it has, and which ones nobody knows."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from caffelike import glog
from caffelike.errors import InputError
from caffelike.formats import cpp, fork_fields
from caffelike.formats.kinds import kind_of
from caffelike.formats.recognition import BVLC, Layers, LayerSpec
from caffelike.formats.schema import superset

_HOLDERS = ("", "lib", "libs", "external", "3rdparty", "third_party", "tools", "code", "src")
# Their defaults also count where a file does not have the block.
_GENERAL = ("SolverParameter", "ParamSpec", "FillerParameter")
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
        self.messages = cpp.messages(self._proto.read_bytes() if _is_readable(self._proto) else b"")
        fields = [field for message in self.messages.values() for field in message.fields]
        self._new_defaults = list(filter(_has_new_default, fields))
        self.is_renumbered = any(getattr(_ours(x), "number", 0) != x.number for x in fields)
        self._files: dict[str, list[Path]] = {}
        self._stems: dict[str, str] = {}
        self._bases: dict[str, str] = {}
        self._solver_stems = ["solver", "sgd_solver", "filler"]
        for file in sorted([*root.glob("src/caffe/**/*"), *root.glob("include/caffe/**/*")]):
            if file.suffix in cpp.SUFFIXES and file.parent.name != "test" and _is_readable(file):
                self._files.setdefault(file.stem, []).append(file)
                self._stems.setdefault(file.stem.replace("_", ""), file.stem)
                text = file.read_text("latin-1")
                self._bases.update(re.findall(r"class (\w+)Layer\s*:\s*public (\w+)Layer", text))
                if "::GetLearningRate(" in text:
                    self._solver_stems.append(file.stem)
                for name in re.findall(r"INSTANTIATE_CLASS\(\s*(\w+)Layer", text):
                    self._stems[f"{name}layer".lower()] = file.stem

    def files_of(self, layer_type: str) -> list[Path]:
        return self._files.get(self._stems.get(f"{layer_type}layer".lower(), ""), [])

    def blocks_of(self, layer: LayerSpec) -> dict[str, Any]:
        """The descriptors of the blocks that a layer has, and of the one named after its type."""
        written = {field.name for field, _ in layer.ListFields()}
        with suppress(InputError):
            written.update(fork_fields.fork_blocks(layer))
        return {
            block.name: block.message_type
            for block in getattr(self.messages.get("LayerParameter"), "fields", ())
            if block.name.endswith("_param") and block.message_type
            if block.name in written or block.message_type.name == f"{layer.type}Parameter"
        }

    def give_defaults(self, layer: LayerSpec) -> Iterator[str]:
        """Write out the defaults that only this Caffe has, and say which they are."""
        for field in self._new_defaults:
            for name, descriptor in self.blocks_of(layer).items():
                block: Any = getattr(layer, name, None)
                default = cpp.default_of(field)
                # Our schema may lack the block or the field, or give it another type.
                with suppress(AttributeError, TypeError, ValueError):
                    if descriptor is field.containing_type and not block.HasField(field.name):
                        block.MergeFrom(type(block)(**{field.name: default}))
                        yield f"{name}.{field.name}: {default}"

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
            stems += [*self._solver_stems, f"{solver_type.lower()}_solver"]
        files = (file for stem in dict.fromkeys(stems) for file in self._files.get(stem, []))
        changed = [file for file in files if _is_changed(file, runs_backward)]
        if solver_type and any(x.containing_type.name in _GENERAL for x in self._new_defaults):
            changed.append(self._proto)
        return changed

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


def _ours(field: Any) -> Any:
    with suppress(KeyError):
        return superset.FindFieldByName(field.full_name)


def _has_new_default(field: Any) -> bool:
    """Those of BVLC's history and of the known forks are followed by the layers themselves."""
    ours = _ours(field)
    if not ours or ours.is_repeated or cpp.default_of(ours) == cpp.default_of(field):
        return False
    return not (field.is_repeated or _is_known(cpp.field_digest(field)))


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


def declared_defaults(layer: LayerSpec, folder: str | None) -> dict[str, Any]:
    """By a plug-in's argument, the defaults that the project's caffe.proto has for a layer."""
    blocks = caffe.blocks_of(layer) if (caffe := own_caffe(folder)) else {}
    fields = (field for block in blocks.values() for field in block.fields)
    defaults = {fork_fields.argument_name(field.name): cpp.default_of(field) for field in fields}
    return {name: value for name, value in defaults.items() if value is not None}


def give_defaults(layers: Layers, source: str) -> None:
    """A plug-in has defaults of its own."""
    if caffe := own_caffe(os.path.dirname(source)):
        given = (caffe.give_defaults(layer) for layer in layers if not kind_of(layer).is_plugin)
        if texts := ", ".join(dict.fromkeys(chain.from_iterable(given))):
            glog.note(f"Reading {source} with the defaults of the project's caffe.proto: {texts}")


def own_caffe(folder: str | None) -> OwnCaffe | None:
    """The project's Caffe, if it has just one."""
    caffes = own_caffes(folder)
    return caffes[0] if len(caffes) == 1 else None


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
