"""What `check` says of a net, a solver or a folder. Code reads its facts, and people its text."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from caffelike.errors import InputError, MissingInputError, TemplateError

# An error stops a run. A warning is of something that runs, but perhaps not as meant.
# A note names what is absent, or could not be looked at.
Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")
Kind = Literal["other", "missing file", "missing code", "own code", "template", "script only"]
_MOST_NAMED = 10


@dataclass(frozen=True)
class Finding:
    severity: Severity
    message: str
    kind: Kind = "other"
    # The file, perhaps with a line, and the layer that it is about.
    source: str = ""
    layer: str | None = None
    # The file that is missing, and how many more of its list are.
    path: str = ""
    more: int = 0
    advice: str = ""

    @property
    def reason(self) -> str:
        layer = "" if self.layer is None else f"layer {self.layer!r}"
        return ": ".join(filter(None, (self.source, layer, self.message)))

    def __str__(self) -> str:
        return f"{self.reason}. {self.advice}" if self.advice else self.reason


class Findings(list[Finding]):
    def add(self, severity: Severity, message: str, **facts: Any) -> None:
        self.append(Finding(severity, message, **facts))

    def add_all(self, severity: Severity, messages: Iterable[str], source: str = "") -> None:
        self.extend(Finding(severity, message, source=source) for message in messages)

    def add_missing(self, severity: Severity, error: MissingInputError, **facts: Any) -> None:
        """The other missing files of a long list are only counted."""
        facts["kind"], more = "missing file", len(error.others)
        named = error.others if more < _MOST_NAMED else []
        self.add(severity, str(error), path=error.path, more=more - len(named), **facts)
        for path in named:
            self.add(severity, f"{path!r} is not found either", path=path, **facts)

    @contextmanager
    def catching(self, if_missing: Severity = "error", **place: Any) -> Iterator[None]:
        """Record an error instead of raising it."""
        try:
            yield
        except MissingInputError as error:
            self.add_missing(if_missing, error, **place)
        except TemplateError as error:
            self.add("error", str(error), kind="template", **place)
        except (InputError, OSError) as error:
            self.add("error", str(error), **place)

    def of(self, severity: Severity) -> list[Finding]:
        """Each once, since the train and test nets have most in common."""
        return list({str(each): each for each in self if each.severity == severity}.values())

    def texts(self, severity: Severity) -> list[str]:
        return list(map(str, self.of(severity)))

    def as_json(self, *keys: str) -> dict[str, Any]:
        """`keys` name the lists with the bare texts of the errors, warnings and notes."""
        texts = dict(zip(keys, map(self.texts, SEVERITIES), strict=True))
        return texts | {"findings": [vars(each) for one in SEVERITIES for each in self.of(one)]}
