"""The images and classes that a net expects: read from a data layer or a script, and recorded."""

import base64
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from operator import ge
from typing import TYPE_CHECKING, Any

import numpy as np

from caffelike import glog, hooks
from caffelike.data import Image, labels, lists
from caffelike.data.contents import SAMPLED_IMAGES, first_images
from caffelike.data.database import open_database
from caffelike.errors import InputError, error_context, require
from caffelike.formats import binary
from caffelike.formats.blobs import Array, Shape, describe
from caffelike.formats.dialect import added_fields
from caffelike.formats.fork_fields import fork_blocks
from caffelike.formats.kinds import block_of, kind_of
from caffelike.formats.metadata import PREFIX, read_metadata
from caffelike.formats.schema import LayerParameter
from caffelike.paths import Paths
from caffelike.strings import json_text

if TYPE_CHECKING:
    from caffelike.data.preparation import Preparation

SETTINGS, LABELS, MEAN_IMAGE = (PREFIX + key for key in ("preprocessing", "labels", "mean_image"))
NO_MEAN: Array = np.zeros((1, 1, 1), np.float32)
# The first is the data layers'.
INTERPOLATIONS = (
    *(f"cv2.INTER_{name}" for name in ("LINEAR", "AREA", "CUBIC", "NEAREST", "LANCZOS4")),
    *("skimage", "skimage 0.13"),
    *(f"PIL.Image.{name}" for name in ("BILINEAR", "BICUBIC", "NEAREST", "LANCZOS")),
)
# What scripts do otherwise than a data layer. `Preparation.prepare` defines each.
OPTIONS = {
    "RGB",
    "transposed",
    "floats",
    "central square",
    "any size",
    "size rounded down",
    "offset rounded up",
}


@dataclass(frozen=True)
class Preprocessing:
    """None stands for what is not known."""

    # Of (channels, height, width), where an axis may be 1; or the name of a file that is missing.
    mean: Array | str | None = None
    # A script may have one for each channel.
    scale: float | tuple[float, ...] | None = None
    # Before the crop: a height and a width, the shorter side alone, or () for an image's own size.
    resize: Shape | None = None
    labels: Sequence[str] | None = None
    # Whether the data layer crops, so that `resize` matters.
    crops: bool | None = None
    # What is not applied: a fork's fields of the data layer, or steps of the script.
    omitted: Sequence[str] | None = None
    # Whether it was recorded before training, so that the weights know the mean and scale better.
    is_draft: bool | None = None
    # The channels, height and width of the input for which it was recorded.
    shape: Shape | None = None
    # Only a script's preprocessing has these.
    interpolation: str = ""
    options: Sequence[str] = ()
    # The colour around an image that keeps its proportions when it is resized.
    padding: tuple[float, ...] = ()

    def over(self, other: "Preprocessing") -> "Preprocessing":
        """`other` fills the gaps."""
        gaps = [field.name for field in fields(self) if getattr(self, field.name) is None]
        if isinstance(self.mean, str) and other.mean_size:
            gaps.append("mean")
        if self.crops is None:  # It is neither a data layer's nor a script's.
            gaps += ["interpolation", "options", "padding"]
        if self.crops is False and "resize" in gaps:  # The images have the input's size.
            gaps.remove("resize")
        return replace(self, **{name: getattr(other, name) for name in gaps})

    @property
    def is_known(self) -> bool:
        return self.mean is not None or self.scale is not None

    @property
    def factor(self) -> float | tuple[float, ...]:
        return 1.0 if self.scale is None else self.scale

    @property
    def mean_size(self) -> Shape:
        """The height and width of a mean image. Other means have none."""
        mean = self.mean
        return mean.shape[1:] if isinstance(mean, np.ndarray) and mean[0].size > 1 else ()

    @property
    def lacks_size(self) -> bool:
        return bool(self.crops) and self.resize is None and not self.mean_size

    def for_scores(self, count: int) -> "Preprocessing":
        """A fine-tuned net may have spare scores, but more names than scores are another net's."""
        names = len(self.labels or ())
        if names > count:
            glog.warn(f"The net has {count} scores, so the names of {names} classes are left out")
            return replace(self, labels=None)
        if 0 < names < count:
            glog.warn(f"The net has {count} scores, and only the first {names} have class names")
        return self

    def names(self, count: int) -> list[str]:
        """One for each of `count` scores. Those without a class go by number."""
        known = self.for_scores(count).labels or []
        return [*known, *map(str, range(len(known), count))]

    def size_for(self, shape: Shape) -> Shape:
        """What images are resized to, for an input of (channels, height, width)."""
        if self.resize is not None:
            return self.resize
        return self.mean_size or shape[1:]

    def without(self, option: str) -> "Preprocessing":
        return replace(self, options=[each for each in self.options if each != option])

    def mean_values(self) -> Array:
        if isinstance(self.mean, str):
            raise InputError(
                f"the model was trained with the mean image {self.mean}, which is not found; "
                "give it, or its channels' means, as --mean"
            )
        return NO_MEAN if self.mean is None else self.mean

    def require_fit(self, shape: Shape) -> None:
        mean, size = self.mean_values(), self.size_for(shape)
        require(
            len(mean) in (1, shape[0]) and mean.shape[1:] in ((1, 1), size, shape[1:]),
            f"the mean is {describe(mean.shape)}, but the images are {describe((shape[0], *size))}",
        )
        require(
            all(map(ge, size, shape[1:] if len(size) == 2 else sorted(shape[1:]))),
            f"images of {describe(size)} are smaller than the input, {describe(shape[1:])}",
        )
        require(math.prod(size) < 2**30, f"an image cannot be resized to {describe(size)}")

    def preparation(self, shape: Shape, oversamples: bool = False) -> "Preparation":
        from caffelike.data.preparation import Preparation  # OpenCV takes a while to import.

        (channels, height, width), method = shape, self.interpolation or INTERPOLATIONS[0]
        settings = self.size_for(shape), self.mean_values(), self.factor, method, self.options
        return Preparation(channels, height, width, *settings, self.padding, oversamples)

    def describe(self, shape: Shape) -> str:
        size, crop = self.size_for(shape), shape[1:]
        steps = [f"{self._colours(shape)} pixels of 0 to 255"]
        if "transposed" in self.options:
            steps.append("with height and width swapped")
        if "central square" in self.options:
            steps.append("cut to the central square")
        if "any size" in self.options:
            steps.append("at the image's own size")
        elif size:
            target = describe(size) if len(size) == 2 else f"a shorter side of {size[0]}"
            means = self.interpolation and f" by {self.interpolation}"
            kind = " as floats" if "floats" in self.options else ""
            steps.append(f"resized{kind} to {'fit ' if self.padding else ''}{target}{means}")
        if self.padding:
            steps.append(f"centred on a padding of {listed(self.padding)}")
        if isinstance(self.mean, str) or self.mean_size:
            steps.append("less the mean image")
        elif self.mean is not None and self.mean.any():
            steps.append(f"less {listed(self.mean)}")
        if self.scale not in (None, 1):
            steps.append(f"times {listed(self.scale)}")
        if size != crop:
            steps.append(f"cropped to the central {describe(crop)}")
        return ", ".join(steps)

    def _colours(self, shape: Shape) -> str:
        return "grey" if shape[0] != 3 else "RGB" if "RGB" in self.options else "BGR"

    def warnings(self) -> Iterator[str]:
        if isinstance(self.mean, str):
            yield f"The mean image {self.mean} is not found, so only its name is recorded"
        elif self.lacks_size:
            yield "The data is not found, so the size of its images before the crop is not known"
        if self.omitted:
            origin = "script" if self.interpolation else "data layer"
            yield f"The preprocessing leaves out the {origin}'s {', '.join(self.omitted)}"

    def entries(self, shape: Shape, *, is_sized: bool = True) -> dict[str, str]:
        """Lines of ASCII by their keys, for comments, a model or ONNX's metadata.

        Unless `is_sized`, the height and width in `shape` are only nominal, and are left out.
        """
        entries = {LABELS: json_text(list(self.labels))} if self.labels else {}
        if not (self.is_known and is_image_input((1, *shape))):
            return entries
        settings: dict[str, Any] = {
            "channels": self._colours(shape),
            "resize": None if self.lacks_size or not is_sized else self.size_for(shape),
            "scale": _short(self.factor),
            "crop": shape[1:] if is_sized else None,
        }
        mean = NO_MEAN if self.mean is None else self.mean
        if isinstance(mean, str):
            settings["mean_file"] = mean
        elif self.mean_size:
            settings["mean_shape"] = mean.shape
            entries[MEAN_IMAGE] = base64.b64encode(mean.astype("<f4").tobytes()).decode()
        else:
            settings["mean"] = _short(mean.ravel())
        if self.omitted:
            settings["omitted"] = list(self.omitted)
        if self.is_draft:
            settings["draft"] = True
        if self.interpolation:
            settings |= {"interpolation": self.interpolation, "options": list(self.options)}
        if self.padding:
            settings["padding"] = _short(self.padding)
        return {SETTINGS: json_text(settings), **entries}


def from_entries(entries: Mapping[str, str]) -> Preprocessing:
    """The reverse of `entries`. People may have edited them."""
    try:
        names = json.loads(entries.get(LABELS, "[]"))
        names = [name.strip() for name in list.copy(names)] or None
        if SETTINGS not in entries:
            return Preprocessing(labels=names)
        settings = json.loads(entries[SETTINGS])
        size, omitted = settings["resize"], list(map(str, settings.get("omitted", [])))
        # Images that were not cropped follow the input, if its size has been edited.
        crops = size != settings["crop"]
        resize = tuple(map(int, size)) if crops and size is not None else None
        mean, scale = _recorded_mean(settings, entries), settings["scale"]
        scale = tuple(map(float, scale)) if isinstance(scale, list) else float(scale)
        padding, shape = tuple(map(float, settings.get("padding", ()))), None
        channels = 1 if settings.get("channels") == "grey" else 3
        if settings["crop"] is not None:
            height, width = map(int, settings["crop"])
            shape = (channels, height, width)
        is_sound = len(resize or ()) < 3 and min(resize or [1]) > 0
        is_sound &= not (padding and crops) or len(size) == 2
        for values in scale, padding or 0:
            is_sound &= np.size(values) in (1, channels) and bool(np.isfinite(values).all())
        script = settings.get("interpolation", ""), settings.get("options", ()), padding
        is_sound &= script[0] in ("", *INTERPOLATIONS) and OPTIONS.issuperset(script[1])
        if is_sound and (isinstance(mean, str) or (mean.size and np.isfinite(mean).all())):
            return Preprocessing(
                mean, scale, resize, names, crops, omitted, "draft" in settings, shape, *script
            )
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
        pass
    raise InputError(f"its {PREFIX}* lines are damaged; export it again, or remove them")


def _recorded_mean(settings: dict[str, Any], entries: Mapping[str, str]) -> Array | str:
    if "mean_file" in settings:
        return str(settings["mean_file"])
    if "mean" in settings:
        return np.array(settings["mean"], np.float32).reshape(-1, 1, 1)
    channels, height, width = settings["mean_shape"]
    values = np.frombuffer(base64.b64decode(entries[MEAN_IMAGE]), "<f4")
    return values.reshape(channels, height, width)


def read_record(path: str, paths: Paths) -> Preprocessing:
    """What a snapshot or an export has recorded."""
    with error_context(path):
        found = from_entries(read_metadata(path))
    if isinstance(found.mean, str):
        return replace(found, mean=_find_mean(found.mean, paths))
    return found


def image_feed(layers: Iterable[LayerParameter]) -> LayerParameter | None:
    """The data layer that a record describes: that of the first Convolution or InnerProduct."""
    origins: dict[str, LayerParameter] = {}
    for layer in layers:
        origin = origins[layer.bottom[0]] if origins.keys() & layer.bottom[:1] else layer
        if kind_of(layer).is_filled and origin.top and not origin.bottom:
            return origin
        origins |= dict.fromkeys(layer.top, origin)
    return next((layer for layer in origins.values() if not layer.bottom), None)


def of_layer(layer: LayerParameter, net: Iterable[LayerParameter], paths: Paths) -> Preprocessing:
    """The labels may also come from the data of the `net`'s other phases."""
    sources = [path for path, top in labels.sources_of(net, paths) if top in layer.top]
    known = Preprocessing(labels=labels.names_beside(sources) or None)
    kind = kind_of(layer)
    if not (kind.transforms or (kind.is_plugin and layer.HasField("transform_param"))):
        return known
    param, sample = layer.transform_param, _sample(layer, paths)
    if any(image.dtype != np.uint8 for image in sample):  # Whoever stored them prepared them.
        return known
    crops = bool(param.crop_size) and kind.source != "windows"
    harmless = {name for fields_in in hooks.TRAINING_ONLY_FIELDS for name in fields_in(param)}
    omitted = [name for name in added_fields(param) if name not in harmless]
    if layer.image_data_param.new_dim and layer.image_data_param.bicubic:
        omitted.append("bicubic")
    if not kind.is_plugin:
        omitted += fork_blocks(layer).get("", ())
    resize = _size_before_crop(layer, sample) if crops else None
    return transform_of(layer, paths).over(
        replace(known, resize=resize, crops=crops, omitted=omitted)
    )


def transform_of(layer: LayerParameter, paths: Paths) -> Preprocessing:
    """The mean and scale of a data layer."""
    param = layer.transform_param
    mean = np.array(param.mean_value or 0, np.float32).reshape(-1, 1, 1)
    scale = (block_of(layer) if kind_of(layer).source == "windows" else param).scale
    return Preprocessing(_find_mean(param.mean_file, paths) if param.mean_file else mean, scale)


def _find_mean(written: str, paths: Paths) -> Array | str:
    """The name stands for a file that is not at hand."""
    with suppress(InputError):
        return read_mean(paths.find(written))
    return written


def _sample(layer: LayerParameter, paths: Paths) -> list[Image]:
    """The first images, if they are at hand and can tell more than the settings do."""
    kind, block, crops = kind_of(layer), block_of(layer), layer.transform_param.crop_size
    with suppress(InputError), glog.collected_warnings():
        if kind.source == "database":
            database = open_database(paths.find(block.source))
            return first_images(database, SAMPLED_IMAGES if crops else 1)
        if kind.source == "images" and crops and not new_size(layer):
            from caffelike.data import images  # OpenCV takes a while to import.

            source = paths.find(block.source)
            names = lists.read_image_list(source, labels_optional=True)[0]
            written = [block.root_folder + name for name in names[:SAMPLED_IMAGES]]
            files = paths.find_all(written, os.path.dirname(source))
            return [images.read(file, False) for file in files]
    return []


def new_size(layer: LayerParameter) -> Shape:
    """The size or the shorter side to which a data layer resizes its list's images, if it does."""
    block = block_of(layer) or layer.image_data_param
    if getattr(block, "new_dim", 0):
        return (block.new_dim,)
    return (block.new_height, block.new_width) if getattr(block, "new_height", 0) else ()


def _size_before_crop(layer: LayerParameter, sample: list[Image]) -> Shape | None:
    """Stored images of one size, or of one shorter side, were resized to it."""
    if new_size(layer) or kind_of(layer).source == "image pairs":  # Pairs may have any size.
        return new_size(layer)
    sizes = {image.shape[1:] for image in sample}
    if len(sizes) < 2:
        return next(iter(sizes), None)
    sides = set(map(min, sizes))
    return tuple(sides) if len(sides) == 1 else ()


def read_mean(path: str) -> Array:
    """A .binaryproto or .npy file of a mean image, or of a value for each channel."""
    if path.endswith(".npy"):
        with error_context(path):
            try:
                mean: Array = np.load(path).astype(np.float32)
            except (ValueError, EOFError):
                raise InputError("this is not a NumPy array of numbers") from None
    else:
        mean = binary.read_array(path)
    require(
        mean.ndim and mean.size == math.prod(mean.shape[-3:]) > 0,
        f"{path} is {describe(mean.shape)}, which is not one image",
    )
    return mean.reshape(-1, 1, 1) if mean.ndim == 1 else mean.reshape(-1, *mean.shape[-2:])


def is_image_input(shape: Shape) -> bool:
    return len(shape) == 4 and shape[1] in (1, 3)


def listed(values: Any) -> str:
    return ",".join(f"{value:g}" for value in np.ravel(values))


def _short(values: Any) -> Any:
    """A number or a list, with the fewest digits that give the same float32."""
    return np.array(values, np.float32).astype(str).astype(float).tolist()
