"""Echoes: the solver and nets as Caffe prints them in a log, and the rates that they imply."""

import math
import re
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from typing import Any

from caffelike.errors import InputError, require_none
from caffelike.formats.prototxt import parse_leniently
from caffelike.formats.schema import FIRST_FORK_FIELD, NetParameter, SolverParameter
from caffelike.formats.unknown_fields import UnknownField
from caffelike.logs.lines import PROTOTXT_LINE, text_of
from caffelike.logs.tolerances import Tolerances
from caffelike.solvers import policies

# An iteration and its rate.
PrintedRate = tuple[int, float]

_PROTOTXT = re.compile(PROTOTXT_LINE)
_ODD_BYTE = re.compile("[\x00-\x08\x0b-\x1f\x7f\ufffd]")
_LIKE_PROTOTXT = re.compile(r"\s*[a-z]\S*: \S+|[^{}]*[{}]")
_FIELD_NAMES = {
    field.name
    for message in NetParameter.DESCRIPTOR.file.message_types_by_name.values()
    for field in message.fields
}
# Caffe prints any byte of a path as an escape, but Python's protobuf takes only UTF-8.
_HIGH_ESCAPE = re.compile(r"(\\\\)|\\(?=[23][0-7][0-7])")
# glog drops all that follows a message's first 30,000 bytes, of which the prefix takes some.
_GLOG_LIMIT = range(29_900, 30_001)


@dataclass(frozen=True)
class Echo:
    """Valid prototxt. If the log has only its beginning, the last whole block ends it."""

    text: str
    is_whole: bool = True
    # The first line that could not be read. A net ends before it, and a solver lacks it.
    damage: str = ""
    # For a net's file, the NetState that selects its layers. A log has only those selected.
    state: str | None = None

    def parse(self, message_class: Any) -> tuple[Any, list[UnknownField]]:
        """The message, and the fields in it that only a fork of Caffe has."""
        try:
            text = _HIGH_ESCAPE.sub(r"\\\\", self.text)
            message, unknown = parse_leniently(text, message_class, "the logged prototxt")
        except RecursionError:
            raise InputError("the solver or net in the log is nested too deeply") from None
        require_none(
            f"the logged prototxt: {field.message}" for field in unknown if field.is_malformed
        )
        return message, unknown

    def integer(self, name: str) -> int | None:
        """An outermost field, if it is given and not negative."""
        given = re.search(rf"^{name}: ([0-9]{{1,19}})$", self.text, re.MULTILINE)
        return int(given[1]) if given else None


@lru_cache(maxsize=64)  # Appended runs share their echoes.
def recover(message: bytes, ends_file: bool) -> Echo | None:
    """Read an echo from one glog message, in which other output may have landed."""
    heading, *rest = message.split(b"\n")
    # Lines that are not the echo's may follow the one that glog cut.
    sound = sum(1 for _ in takewhile(_PROTOTXT.match, rest))
    ends = [len(b"\n".join([heading, *rest[:count]])) for count in (sound, sound + 1, len(rest))]
    is_cut = any(end in _GLOG_LIMIT for end in ends)
    if is_cut or ends_file:  # Either may end it within a number.
        rest = rest[: sound + 1] if ends[1] in _GLOG_LIMIT else rest
        is_cut, rest = True, [line for line in rest if line.strip()][:-1]
    lines, damage, depth, whole = [], "", 0, 0
    rest.insert(0, heading.partition(b"parameters:")[2].strip())
    last = max((at for at, raw in enumerate(rest) if _PROTOTXT.match(raw)), default=len(rest))
    for at, raw in enumerate(rest):
        line = text_of(raw).rstrip()
        if _PROTOTXT.match(raw) and not _ODD_BYTE.search(line):
            lines.append(line)
            depth += line.endswith("{") - (line.strip() == "}")
            whole = len(lines) if depth == 0 else whole
        elif _is_damaged(line) or (at < last and line.split(": ")[0].strip() in _FIELD_NAMES):
            damage = damage or line.strip() or repr(raw)
            if depth or not heading.startswith(b"Initializing solver"):
                break
    is_whole = whole == len(lines) and not (is_cut or damage)
    return Echo("\n".join(lines[:whole]) + "\n", is_whole, damage) if whole or damage else None


def _is_damaged(line: str) -> bool:
    """Whether it was part of the echo, and is no stray print."""
    names = re.findall(r"^\W*(\w+)", line) if len(line.split()) <= 2 else []
    names += re.findall(r'(?<![a-z\d] )\b(\w+)(?:: [-+.\w]+$|: ".*"$| \{$)', line[-500:])
    is_like = len(line) < 500 and _LIKE_PROTOTXT.fullmatch(line)
    return bool(_ODD_BYTE.search(line) or is_like or _FIELD_NAMES.intersection(names))


def rate_at(iteration: int, echo: Echo | None, around: list[PrintedRate]) -> float | None:
    """The rate by the solver's policy, if that fits the rates `around` it. A fork's may not."""
    for printed_at, rate in around:
        if printed_at == iteration:
            return rate
    solver = _solver(echo) if echo and echo.is_whole else None
    if solver and not around and any(x.number >= FIRST_FORK_FIELD for x, _ in solver.ListFields()):
        return None
    if solver and all(
        math.isclose(_by_policy(solver, printed_at), rate, rel_tol=Tolerances.rate)
        for printed_at, rate in around
    ):
        return _by_policy(solver, iteration)
    return around[0][1] if len(around) == 2 and around[0][1] == around[1][1] else None


@lru_cache(maxsize=8)
def _solver(echo: Echo) -> SolverParameter | None:
    try:
        solver, _ = echo.parse(SolverParameter)
        require_none(policies.errors(solver))
    except InputError:
        return None
    return None if solver.lr_policy == "plateau" else solver


def _by_policy(solver: SolverParameter, iteration: int) -> float:
    cuts = policies.current_step_at(solver, iteration, 0)
    if solver.lr_policy == "multistep":
        cuts, earliest = 0, 0
        for step in solver.stepvalue:  # Caffe makes at most one cut in an iteration.
            earliest = max(step, earliest) + 1
            cuts += earliest <= iteration + 1
    return float(f"{policies.rate_at(solver, iteration, cuts):g}")
