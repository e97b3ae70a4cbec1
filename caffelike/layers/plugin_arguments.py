"""From the fields of a layer to the keyword arguments of its plug-in's constructor."""

import ast
import inspect
import json
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from caffelike.errors import InputError, require
from caffelike.formats.fork_fields import Fields, argument_name, fork_blocks, known_blocks
from caffelike.formats.own_caffe import declared_defaults
from caffelike.formats.schema import LayerParameter


class Arguments:
    """Each field reaches the constructor, is one of the layer's `own`, or is refused by name."""

    def __init__(
        self, target: type, spec: LayerParameter, own: str, built_in_blocks: Collection[str]
    ) -> None:
        self._target, self._own = target, re.compile(own)
        parameters = inspect.signature(target).parameters.values()
        self.takes = {each.name for each in parameters}
        self._takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters)
        self._lists = {each.name for each in parameters if _wants_list(each)}
        self.given: Fields = {}
        # The fields that match `own`, for the layer to act on, unless the constructor does.
        self.left: Fields = {}
        self.unread_blocks: list[str] = []
        for name, fields in known_blocks(spec).items():
            is_named = not self.takes.isdisjoint([name, *map(argument_name, fields)])
            if is_named or name in built_in_blocks or any(map(self._own.fullmatch, fields)):
                self._add(name, fields, may_leave="spec" in self.takes)
            elif "spec" not in self.takes:
                self.unread_blocks.append(name)
        for name, fields in fork_blocks(spec).items():
            self._add(name, fields, may_leave=False)
        for name, value in _read_param_str(spec.python_param.param_str).items():
            is_own = isinstance(name, str) and self._own.fullmatch(name) and not self._accepts(name)
            (self.left if is_own else self.given)[name] = value

    def follow_proto(self, spec: LayerParameter, folder: str | None) -> None:
        """The fork's caffe.proto shows its floats, and has defaults where the class has none."""
        parameters = inspect.signature(self._target).parameters
        for name, default in declared_defaults(spec, folder).items():
            if isinstance(default, float) and isinstance(self.given.get(name), int):
                self.given[name] = float(self.given[name])
            if name in parameters and parameters[name].default is inspect.Parameter.empty:
                self.given.setdefault(name, default)

    def offer(self, **offered: Any) -> Fields:
        return self.given | {name: value for name, value in offered.items() if name in self.takes}

    def _accepts(self, name: str) -> bool:
        return self._takes_any or name in self.takes

    def _add(self, block: str, fields: Fields, *, may_leave: bool) -> None:
        if block in self.takes:
            self.given[block] = fields
            self.left |= {name: fields[name] for name in fields if name == "batch_size"}
            return
        for field, value in fields.items():
            name, place = argument_name(field), f"{block}.{field}".lstrip(".")
            require(
                name not in self.given and name not in self.left,
                f"{place} is in another block too; give {self._target.__name__} "
                f"an argument {block} for the whole block",
            )
            if self._accepts(name):
                is_single = name in self._lists and not isinstance(value, list)
                self.given[name] = [value] if is_single else value
            elif self._own.fullmatch(name):
                self.left[name] = value
            else:
                require(
                    may_leave or field == "engine",
                    f"{place} is not supported: {self._target.__name__} has no argument {name}",
                )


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
