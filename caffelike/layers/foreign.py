"""What the layers have in common whose work is done by the user's code."""

import math
from collections.abc import Iterable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from caffelike.formats.schema import FillerParameter
from caffelike.layers.base import MANY, Blob, Impure
from caffelike.layers.plugin_arguments import Arguments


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
    """A type that `register_layer` has made of a class of the user's."""

    takes_fork_fields = True
    module_type: ClassVar[type[Any]]
    source_file: ClassVar[str | None]
    # Those of the built-in type that it replaces.
    built_in_blocks: ClassVar[tuple[str, ...]]
    # A pattern for the fields that the layer acts on, if the user's class does not take them.
    own_fields: ClassVar[str]

    @classmethod
    def named(cls, kind: str, **facts: Any) -> type[Self]:
        return type(kind, (cls,), facts | {"facts": facts})

    def __reduce__(self) -> tuple[Any, ...]:
        """Its class is made at run time, so pickle cannot find it by name."""
        kind = type(self)
        return _blank, (kind.__base__, kind.__name__, vars(kind)["facts"]), vars(self)

    def configure(self) -> None:
        self.fields = Arguments(self.module_type, self.spec, self.own_fields, self.built_in_blocks)
        self.fields.follow_proto(self.spec, self.paths.folder)

    def ignored_fields(self) -> list[str]:
        return self.fields.unread_blocks


def _blank(base: type[Registered], kind: str, facts: dict[str, Any]) -> Registered:
    return object.__new__(base.named(kind, **facts))
