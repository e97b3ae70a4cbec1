"""The copy of Caffe that a project ships: whose sources it has, and which ones nobody knows."""

import os
import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from caffelike.formats import cpp
from caffelike.formats.kinds import kind_of
from caffelike.formats.recognition import BVLC, Layers

_HOLDERS = ("", "lib", "libs", "external", "3rdparty", "third_party", "tools", "code", "src")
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
        self.root = root
        self._files: dict[str, list[Path]] = {}
        self._stems: dict[str, str] = {}
        self._bases: dict[str, str] = {}
        for file in sorted([*root.glob("src/caffe/**/*"), *root.glob("include/caffe/**/*")]):
            if file.suffix in cpp.SUFFIXES and file.parent.name != "test" and _is_readable(file):
                self._files.setdefault(file.stem, []).append(file)
                text = file.read_text("latin-1")
                self._bases.update(re.findall(r"class (\w+)Layer\s*:\s*public (\w+)Layer", text))
                for name in re.findall(r"INSTANTIATE_CLASS\(\s*(\w+)Layer", text):
                    self._stems[name] = file.stem

    def files_of(self, layer_type: str) -> list[Path]:
        return self._files.get(self._stems.get(layer_type, ""), [])

    def fork_of(self, layer_type: str) -> str | None:
        """The first fork that has all of this type's functions."""
        table = cpp.known_digests()
        ours = {each.digest for file in self.files_of(layer_type) for each in _functions(file)}
        forks = (fork for fork in table if ours - table[BVLC] <= table[fork])
        return next(forks, None) if ours else None

    def unknown_changes(self, layers: Layers, solver_type: str, runs_backward: bool) -> list[Path]:
        """The files with changes that no known fork has, in functions that these layers run."""
        stems = [*_CORE, *self._stems_for(layers)]
        if solver_type:
            stems += ["solver", "sgd_solver", f"{solver_type.lower()}_solver", "filler"]
        files = (file for stem in dict.fromkeys(stems) for file in self._files.get(stem, []))
        return [file for file in files if _is_changed(file, runs_backward)]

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


def _is_changed(file: Path, runs_backward: bool) -> bool:
    """An added function runs only if a changed one calls it, or if it is a layer's pass."""
    functions = _functions(file)
    if file.suffix == ".cpp" and not any(_is_known(cpp.digest(name)) for name, _ in functions):
        return True
    return any(
        _is_known(cpp.digest(name)) or re.search(r"::(For|Back)ward_[cg]pu", name)
        for name, digest in functions
        if not (_is_known(digest) or _HARMLESS.search(name))
        if runs_backward or not re.search(r"(?i)backward|::Update$", name)
    )


def own_caffes(source: str) -> list[OwnCaffe]:
    """The copies of Caffe that lie nearest to a net's file, or else to the working folder."""
    here = Path.cwd()
    return _nearest(Path(os.path.abspath(source)).parent, here) or _nearest(here, here)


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
