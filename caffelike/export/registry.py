"""A table of what each layer type becomes in another language."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from caffelike.errors import InputError
from caffelike.graph.model import Step

Form = Callable[..., Any]
SomeForm = TypeVar("SomeForm", bound=Form)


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

    def require(self, steps: Iterable[Step]) -> None:
        """Refuse the first layer that has no form, and name the other such types."""
        if lacking := [step for step in steps if step.spec.type not in self]:
            first, *others = dict.fromkeys(repr(step.spec.type) for step in lacking)
            also = f"; nor has {', '.join(others)}" if others else ""
            raise InputError(f"{lacking[0].place}: type {first} has no {self.noun}{also}")
