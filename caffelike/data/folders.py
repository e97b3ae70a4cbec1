"""The images under a folder, and data sets that have a folder for each class."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from caffelike import glog
from caffelike.data import images, labels
from caffelike.data.conversion import Listed
from caffelike.errors import InputError, did_you_mean, error_context, require
from caffelike.tables import first_few

# A file with one of these is meant as an image, so it is an error if it cannot be read.
_IMAGE_SUFFIXES = {
    ".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".jxl",
    ".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp",
}  # fmt: skip
_MOST_NAMED = 10
# By the reason.
LeftOut = dict[str, list[Path]]


def list_classes(root: str, label_map: str | None = None) -> tuple[list[Listed], list[str]]:
    """The images under each folder of `root`, and the classes in the order of their labels."""
    found = _images_by_folder(Path(root))
    require(found, f"{root} has no folders with images in them")
    names = [labels.class_name(folder) for folder in found]
    classes = names if label_map is None else labels.read_map(label_map)
    counts, numbers = Counter(classes), {name: label for label, name in enumerate(classes)}
    entries = []
    with error_context(label_map or root):
        for name, files in zip(names, found.values(), strict=True):
            if name not in numbers:
                hint = did_you_mean(name, classes)
                raise InputError(f"it has no class {name!r}, which is a folder of {root}{hint}")
            require(counts[name] == 1, f"{counts[name]} classes have the name {name!r}")
            entries += [
                Listed(file.relative_to(root).as_posix(), str(file), numbers[name])
                for file in files
            ]
    return entries, classes


def images_under(root: str, passed_over: str) -> list[str]:
    """At any depth, but not in the inner folder `passed_over`."""
    left_out: LeftOut = defaultdict(list)
    found, skipped = list(_images_in(Path(root), set(), left_out)), Path(passed_over).resolve()
    if not Path(root).resolve().is_relative_to(skipped):
        found = [file for file in found if not file.resolve().is_relative_to(skipped)]
    _report(left_out)
    require(found, f"{root} has no images in it")
    return list(map(str, found))


def _images_by_folder(root: Path) -> dict[str, list[Path]]:
    left_out: LeftOut = defaultdict(list)
    found = {}
    for path in _visible(root, left_out):
        if not path.is_dir():
            left_out["files outside the classes' folders"].append(path)
        elif files := list(_images_in(path, {root.resolve()}, left_out)):
            found[path.name] = files
        else:
            left_out["folders without images, which are no classes"].append(path)
    _report(left_out)
    return found


def _visible(folder: Path, left_out: LeftOut) -> list[Path]:
    with error_context(str(folder)):
        paths = sorted(folder.iterdir())
    left_out["hidden files and folders"] += [x for x in paths if x.name.startswith(".")]
    return [path for path in paths if not path.name.startswith(".")]


def _images_in(path: Path, above: set[Path], left_out: LeftOut) -> Iterator[Path]:
    if not path.is_dir():
        if path.suffix.lower() in _IMAGE_SUFFIXES or images.has_signature(str(path)):
            yield path
        else:
            left_out["files that are not images"].append(path)
    elif any(folder.is_relative_to(path.resolve()) for folder in above):
        left_out["links to folders that hold them"].append(path)
    else:
        for inner in _visible(path, left_out):
            yield from _images_in(inner, above | {path.resolve()}, left_out)


def _report(left_out: LeftOut) -> None:
    for reason, paths in left_out.items():
        if paths:
            glog.warn(f"Left out {reason}: {first_few(paths, _MOST_NAMED)}")
