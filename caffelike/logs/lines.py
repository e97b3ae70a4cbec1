"""The patterns of a log's lines, and the reading of their numbers and times."""

import math
import re
from calendar import isleap
from dataclasses import dataclass
from datetime import datetime, timedelta

from caffelike.tables import brief

STAMP = rb"[IWEF][0-9]{4,8}+[ ][0-9]{2}:[0-9]{2}:[0-9]{2}"
# Valid prototxt as Caffe prints it, which stray prints seldom resemble.
PROTOTXT_LINE = rb'[ \t]*+(?:\w++:[ ](?:"(?:[^"\\\n]|\\.)*+"|[-+.\w]++)|\w++[ ]\{|\})[ \t]*+$'
_EVENT = rb"""(?:Creating\ (?:training|test|Layer)|Top\ shape:|Solving\ |Resuming\ from
    |Restoring\ prev|Finetuning\ from|Using\ GPUs|Use\ [CG]PU|Starting\ Opt|Optimization\ Done
    |Test\ loss:|Network\ init|Running\ for|Testing\ for|Training\ on|No\ random_seed|Loss:
    |Computing\ in|Masks\ come|This\ is\ NVCaffe)"""
# How each message that we read begins.
MESSAGE = re.compile(
    rb"""Iteration:?\ [0-9]|(?:Train|Test)\ (?:net\ output|score)\ \#|Batch\ [0-9]++,
    |Initializing\ (?:solver|net)\ from|Check\ failed:|"""
    + _EVENT,
    re.VERBOSE,
)

# One pattern for all, since a second pass would halve the speed. Each line and echo is used up
# whole, so that no name in one can pose as a line.
LINE = re.compile(
    rb"""([IWEF][0-9]{4,8}+\ ..:..):([0-9][0-9]\.?[0-9]{0,9}+)\ [^\]]{1,200}+\]\ ++
    (?:[\[(][0-9.]++[\])]\ ++|)  # A rank.
    (?: Iteration\ ([0-9]{1,15}+)(?:
            # A whole display in good order. Until 2014 that was the rate, then the loss.
            (?:\ \([^)\n]{0,99}+\)|),(?:\ [0-9./]++ep,|)\ loss\ =\ ([^\s,]++)
            ((?:\nI[^\]]{1,99}+\]\ {5}Train\ net\ output\ \#[0-9]{1,9}+:\ .*+)*+)
            \nI[^\]]{1,99}+\]\ Iteration\ \3,\ lr\ =\ ([0-9]\.?[0-9]*+(?:e-[0-9]++|))(?=\n|,\ )
          | ,\ lr\ =\ ([0-9]\.?[0-9]*+(?:e-[0-9]++|))\n(I[0-9]{4}\ ..:..):([0-9][0-9]\.[0-9]{6})
            \ [^\]]{1,99}+\]\ Iteration\ \3,\ loss\ =\ ([^\s,]++)(?=\n)
          | ([ ,:].*+)
        )
        # All the outputs of one display, test or batch.
      | (((?:Train|Test)\ (?:net\ output|score)\ \#(?=[0-9]{1,9}+:\ )|Batch\ [0-9]{1,9}+,\ ).*+
         (?:\nI[^\]]{1,99}+\]\ ++\13(?:(?<=,\ )|(?=[1-9][0-9]{0,8}+:\ )).*+)*+)
      | (Initializing\ (?:solver|net)\ from.*+(?:\n(?:%s|(?!.*%s).*+))*+|%s.*+)
      | (.*+)
    )"""
    % (PROTOTXT_LINE, STAMP, _EVENT),
    re.VERBOSE | re.MULTILINE,
)
# Forks put their speeds before, between and after these.
FIGURE = re.compile(rb"(?:^|[,:)\]]) *(loss|lr) ?= ?(\S*)")
# What is left of a display, a test or an echo's first line, whichever part of it is damaged.
LOOKS_LIKE_EVIDENCE = re.compile(
    rb"^Iteration.*(?:\b(?:loss|lr)\b|[^ -~\t])|[0-9)], (?:loss =|lr =|Testing net)"
    rb"|^Iteration [0-9]+(?: \([^)]*$|.*, (?:.?oss|l.?ss|lo.s|los.)|.*,\s*(?:l|lo|los)?$)"
    rb"|^(?:Train|Test) (?:net|score)|output #[0-9]|from parameters:|^Initializing (?:solver|net) "
)
REST_OF_DISPLAY = re.compile(rb"iters?\), loss = |net output #[0-9]")
# Other programs use glog too.
FROM_CAFFE = re.compile(
    rb"\d (?:(?:caffe|net|(?:sgd_)?solver|upgrade_proto|\w{1,40}_layer)\.cpp:\d+\] "
    rb"|\w{1,40}\.py:\d+\] caffelike )"
)

_HOUR = timedelta(hours=1)
# Threads write slightly out of order.
_JITTER = timedelta(minutes=2)
_LEAP_YEAR, _COMMON_YEAR = 2016, 2014


@dataclass
class Unread:
    """Counts what may hold a number, but gave none."""

    count: int = 0
    first: str = ""

    def add(self, text: bytes | str) -> None:
        self.count += 1
        self.first = self.first or (text if isinstance(text, str) else text_of(text)).strip()

    def described(self, kind: str) -> list[str]:
        return [f"{kind}: {self.count}, such as {brief(self.first)!r}"] if self.count else []


def number(text: bytes) -> float | None:
    """None if it is cut short, or runs into other text."""
    try:
        return float(text.rstrip(b",;"))
    except ValueError:
        if b"1.#INF" in text:  # As Windows prints them.
            return -math.inf if text.startswith(b"-") else math.inf
        return math.nan if re.match(rb"-?(nan\(|1\.#)", text) else None


def text_of(raw: bytes) -> str:
    return raw.decode(errors="replace")


class Clock:
    """Elapsed time from glog's stamps, which seldom have a year and never a time zone."""

    def __init__(self) -> None:
        self.year = _COMMON_YEAR
        self._last: datetime | None = None
        self._seconds = 0.0

    def advance_to(self, stamp: bytes) -> float:
        """The seconds from the first stamp to this one, which is like `I0229 23:59`."""
        day, _, time = stamp[1:].partition(b" ")
        month_and_day = int(day[-4:-2]), int(day[-2:])
        last = self._last
        try:
            if len(day) == 8:
                self.year = int(day[:4])
            elif last and last.month - month_and_day[0] > 6:
                self.year += 1
            elif last and (last.month, last.day, *month_and_day) == (1, 1, 12, 31):
                self.year -= 1
            if month_and_day == (2, 29) and not isleap(self.year):
                self.year = _LEAP_YEAR
                last = last and last.replace(year=_LEAP_YEAR)
            self._last = datetime(self.year, *month_and_day, int(time[:2]), int(time[3:]))
        except (ValueError, OverflowError):  # A damaged stamp takes the time of the one before.
            return self._seconds
        step = self._last - (last or self._last)
        if step < -_JITTER:  # Summer time ended, or the clock was set.
            step = max(step + _HOUR, timedelta())
        self._seconds += step.total_seconds()
        return self._seconds
