"""A table of what each layer type becomes in another language."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from caffelike.errors import InputError
from caffelike.graph.model import Step
from caffelike.layers.base import Layer

Form = Callable[..., Any]
SomeForm = TypeVar("SomeForm", bound=Form)


def kind_of(layer: Layer) -> str:
    """A type goes by its class's name, so that a fork's variant is never taken for Caffe's own."""
    return type(layer).__name__


class Forms(dict[str, Form]):
    """Functions by layer type. Calling the table with types gives a decorator that adds one."""

    def __init__(self, noun: str) -> None:
        super().__init__()
        self.noun = noun

    def __call__(self, *types: str) -> Callable[[SomeForm], SomeForm]:
        def add(form: SomeForm) -> SomeForm:
            self.update(dict.fromkeys(types, form))
            return form

        return add

    def has(self, layer: Layer) -> bool:
        return kind_of(layer) in self

    def of(self, layer: Layer) -> Form:
        return self[kind_of(layer)]

    def require(self, steps: Iterable[Step]) -> None:
        """Refuse the first layer that has no form, and name the other such types."""
        if lacking := [step for step in steps if not self.has(step.layer)]:
            first, *others = dict.fromkeys(repr(kind_of(step.layer)) for step in lacking)
            also = f"; nor has {', '.join(others)}" if others else ""
            raise InputError(f"{lacking[0].place}: type {first} has no {self.noun}{also}")
