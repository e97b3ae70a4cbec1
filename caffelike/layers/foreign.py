"""What the layers have in common whose work is done by the user's code."""

import ast
import inspect
import json
import math
import re
import zlib
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any, ClassVar

import torch
from torch import Tensor

from caffelike.errors import InputError, require
from caffelike.formats.fork_fields import Fields, argument_name, fork_blocks, known_blocks
from caffelike.formats.own_caffe import declared_defaults
from caffelike.formats.schema import FillerParameter, LayerParameter
from caffelike.layers.base import MANY, Blob, Impure
from caffelike.randomness.generators import Randomness


class Foreign(Impure):
    blocks = ("python_param",)
    bottom_count = top_count = (0, MANY)
    runs_in_place = True

    def unfilled(self, index: int, like: Tensor, *, statistic: bool = False) -> Blob:
        """A blob that waits for `fill`."""
        waiting = FillerParameter(value=math.nan)
        return Blob(f"blob{index}", tuple(like.shape), waiting, statistic=statistic)

    def fill(self, first_values: Iterable[Tensor]) -> None:
        """Blobs that have their values from another layer, or from the prototxt, keep them."""
        for blob, values in zip(self.blobs(), first_values, strict=True):
            blob.data.copy_(torch.where(blob.isnan(), values.to(blob), blob).detach())


class Registered(Impure):
    """A layer whose type `register_layer` has given to a class of the user's."""

    blocks = ("python_param",)
    takes_fork_fields = True
    # By type: the class, its file, and the blocks of the built-in type that it replaces.
    classes: ClassVar[dict[str, tuple[type[Any], str | None, tuple[str, ...]]]] = {}
    # A pattern for the fields that the layer acts on, if the user's class does not take them.
    own_fields: ClassVar[str]
    _seed = _passes = 0

    def configure(self) -> None:
        self.module_type, self.source_file, blocks = self.classes[self.spec.type]
        self.fields = Arguments(self.module_type, self.spec, self.own_fields, blocks)
        self.fields.follow_proto(self.spec, self.paths.folder)

    def ignored_fields(self) -> list[str]:
        return self.fields.unread_blocks

    def start(self, randomness: Randomness, device: torch.device) -> None:
        super().start(randomness, device)
        self.randomness = randomness
        self._seed = zlib.crc32(f"{randomness.seed} {self.spec.name} {self.training}".encode())


class Arguments:
    """Each field reaches the constructor, is one of the layer's `own`, or is refused by name."""

    def __init__(
        self, target: type, spec: LayerParameter, own: str, built_in_blocks: Collection[str]
    ) -> None:
        self._target, self._title, self._own = target, target.__name__, re.compile(own)
        self.given: Fields = {}
        # The fields that match `own`, for the layer to act on, unless the constructor does.
        self.left: Fields = {}
        self.unread_blocks: list[str] = []
        for name, fields in known_blocks(spec).items():
            is_named = self.takes.keys() & {name, *map(argument_name, fields)}
            if is_named or name in built_in_blocks or any(map(self._own.fullmatch, fields)):
                self._add(name, fields, may_leave="spec" in self.takes)
            elif "spec" not in self.takes:
                self.unread_blocks.append(name)
        for name, fields in fork_blocks(spec).items():
            self._add(name, fields, may_leave=False)
        for name, value in _read_param_str(spec.python_param.param_str).items():
            is_own = isinstance(name, str) and self._own.fullmatch(name) and not self._accepts(name)
            (self.left if is_own else self.given)[name] = value

    @property
    def takes(self) -> Mapping[str, inspect.Parameter]:
        """Not kept, since pickle may refuse a default."""
        return inspect.signature(self._target).parameters

    def follow_proto(self, spec: LayerParameter, folder: str | None) -> None:
        """The fork's caffe.proto shows its floats, and has defaults where the class has none."""
        for name, default in declared_defaults(spec, folder).items():
            if isinstance(default, float) and isinstance(self.given.get(name), int):
                self.given[name] = float(self.given[name])
            if name in self.takes and self.takes[name].default is inspect.Parameter.empty:
                self.given.setdefault(name, default)

    def offer(self, **offered: Any) -> Fields:
        return self.given | {name: value for name, value in offered.items() if name in self.takes}

    def _accepts(self, name: str) -> bool:
        return name in self.takes or any(x.kind == x.VAR_KEYWORD for x in self.takes.values())

    def _add(self, block: str, fields: Fields, *, may_leave: bool) -> None:
        if block in self.takes:
            self.given[block] = fields
            self.left |= {name: fields[name] for name in fields if name == "batch_size"}
            return
        for field, value in fields.items():
            name, place = argument_name(field), f"{block}.{field}".lstrip(".")
            require(
                name not in self.given and name not in self.left,
                f"{place} is in another block too; give {self._title} "
                f"an argument {block} for the whole block",
            )
            if self._accepts(name):
                wants_list = name in self.takes and _wants_list(self.takes[name])
                self.given[name] = [value] if wants_list and not isinstance(value, list) else value
            elif self._own.fullmatch(name):
                self.left[name] = value
            elif not (may_leave or field == "engine"):
                raise InputError(f"{place} is not supported: {self._title} has no argument {name}")


def _wants_list(parameter: inspect.Parameter) -> bool:
    """The text of a repeated field with one value does not show that it is repeated."""
    is_annotated = re.search(r"\b(list|tuple|Sequence)\b", str(parameter.annotation), re.IGNORECASE)
    return bool(is_annotated) or isinstance(parameter.default, list | tuple)


def _read_param_str(text: str) -> dict[Any, Any]:
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            settings = parse(text.strip() or "{}")
            if isinstance(settings, dict):
                return settings
    raise InputError("python_param.param_str must be a dict of the module's arguments, as in JSON")
