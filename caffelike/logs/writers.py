"""Lines behind other prefixes than glog's, and from several processes at once."""

import re
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from caffelike.logs.lines import LOOKS_LIKE_EVIDENCE, MESSAGE, REST_OF_DISPLAY, STAMP, Unread

# Intel's Caffe puts the rank in front of the message.
_GLOG = re.compile(rb"(%s\.?[0-9]{0,9}+) ++([0-9]*+)[^\]]{1,200}+\] (\[[0-9]++\]|)" % STAMP)
_WORK = re.compile(rb" *+(Iteration [0-9]++(?=[^=]*loss =)|Initializing (?:solver|net))")
_CLOCK = re.compile(rb"\d++(?:[-/:.]\d++)++(?:,\d++)?")
_TIME = re.compile(
    _CLOCK.pattern + rb"|\b(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun"
    rb"|Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)\b *+\d*+"
)
_WORD_WITH_DIGIT = rb" *+\b(?=\w*\d)\w++"
_SOURCE_LINE = re.compile(rb"\.(?:cpp|py)\b.{0,9}\d|\d\] |^I\d{4}")
_LONGEST_PREFIX, _MOST_SHAPES, _MOST_WRITERS = 400, 8, 100


class LogWriter(NamedTuple):
    # What a container, scheduler or launcher puts before the line, less the time.
    tag: bytes = b""
    rank: bytes = b""
    thread: bytes = b""
    # Containers give every start the same process number.
    start: int = 0


@dataclass
class _Span:
    first: int
    last: int = 0
    echoes: set[bytes] = field(default_factory=set)
    displays: set[bytes] = field(default_factory=set)


class Writers:
    def __init__(self) -> None:
        self.left_out: set[LogWriter] = set()
        # If so, a message with no prefix at all is a script's print, and not Caffe's.
        self.has_glog_displays = False
        self.prints, self.last_printed_iteration = Unread(), -1
        self.lacks_times = False
        self._stamp = b"I0101 00:00:00"
        self._starts: Counter[tuple[bytes, bytes]] = Counter()
        self._last: dict[bytes, LogWriter] = {}
        # An echo's lines have no glog prefix to show where the outer one ends.
        self._shapes: deque[re.Pattern[bytes]] = deque(maxlen=_MOST_SHAPES)

    def without_shared_prefix(self, block: bytes) -> bytes:
        """The quick way for the bulk of a log, where all lines have one tag and none is an echo."""
        glog = _GLOG.search(block, 0, 2 * _LONGEST_PREFIX)
        prefix = block[: glog.start()] if glog else b""
        if not prefix or b"\n" in prefix or self.left_out or b"Initializing " in block:
            return block
        pattern = _CLOCK.pattern.join(map(re.escape, _CLOCK.split(prefix)))
        rest, count = re.subn(b"\n" + pattern, b"\n", block[len(prefix) :])
        return rest if count == block.count(b"\n", 0, -1) else block

    def demultiplex(self, block: bytes) -> bytes:
        """The lines of the first rank, each with glog's prefix and no other."""
        self.has_glog_displays |= bool(re.search(STAMP + rb".{1,200}\] +Iteration \d", block))
        self._last.clear()
        lines = list(map(self._attributed, block.split(b"\n")))
        spans: dict[LogWriter, _Span] = {}
        for number, (writer, work, _) in enumerate(lines):
            if work:
                span = spans.setdefault(writer, _Span(number))
                span.last = number
                (span.displays if work.startswith(b"Iteration") else span.echoes).add(work)
        self.left_out.update(
            _higher_ranks({w: s for w, s in spans.items() if w not in self.left_out})
        )
        kept = (text for writer, _, text in lines if writer not in self.left_out)
        return b"\n".join(kept) + (b"\n" if block.endswith(b"\n") else b"")

    def _attributed(self, line: bytes) -> tuple[LogWriter, bytes, bytes]:
        """Who wrote it, which display or echo it begins, and the line without an outer prefix."""
        glog = _GLOG.search(line, 0, 2 * _LONGEST_PREFIX)
        found = glog or MESSAGE.search(line, 0, _LONGEST_PREFIX)
        prefix = line[: found.start()] if found else b""
        if not found and REST_OF_DISPLAY.search(line):
            return LogWriter(), b"", self._with_prefix(line)  # To be counted as unread.
        if not found or b': "' in prefix:  # Within quotes, it is a name in an echo.
            return self._continuation(line)
        text = line[found.start() :]
        if glog:
            self._stamp, thread, rank = glog.groups()
        elif self.has_glog_displays and not _SOURCE_LINE.search(prefix):
            self._count_print(text)
            return self._continuation(line)
        else:
            self.lacks_times |= not self.has_glog_displays and text.startswith(b"Iteration")
            text, thread, rank = self._with_prefix(text), b"", b""
        begun = _WORK.match(line, glog.end() if glog else found.start())
        work, tag = begun[1] if begun else b"", _tag(prefix)
        if work.startswith(b"Initializing"):
            self._starts[tag, thread] += work.endswith(b"solver")
            self._learn_shape(prefix)
        writer = self._last[tag] = LogWriter(tag, rank, thread, self._starts.get((tag, thread), 0))
        return writer, work, text

    def _count_print(self, text: bytes) -> None:
        if LOOKS_LIKE_EVIDENCE.search(text):
            self.prints.add(text)
            if at := re.match(rb"Iteration (\d{1,15})", text):
                self.last_printed_iteration = max(self.last_printed_iteration, int(at[1]))

    def _with_prefix(self, message: bytes) -> bytes:
        level = b"F" if message.startswith(b"Check failed:") else b"I"
        return b"%s%s 0 ?] %s" % (level, self._stamp[1:], message)

    def _learn_shape(self, prefix: bytes) -> None:
        fixed = re.split(_WORD_WITH_DIGIT, prefix)
        shape = re.compile(_WORD_WITH_DIGIT.join(map(re.escape, fixed)))
        if prefix and shape not in self._shapes:
            self._shapes.appendleft(shape)

    def _continuation(self, line: bytes) -> tuple[LogWriter, bytes, bytes]:
        for shape in self._shapes:
            if found := shape.match(line):
                tag = _tag(found[0])
                return self._last.get(tag, LogWriter(tag)), b"", line[found.end() :]
        return self._last.get(b"", LogWriter()), b"", line


@lru_cache(maxsize=256)
def _tag(prefix: bytes) -> bytes:
    return _TIME.sub(b"", prefix)


def _higher_ranks(spans: dict[LogWriter, _Span]) -> Iterator[LogWriter]:
    """Those that do a lower rank's work at the same time. A later run begins after it ends."""

    def precedence(writer: LogWriter) -> tuple[object, ...]:
        names = writer.tag.strip(), writer.rank, writer.thread
        return not spans[writer].displays, not writer.start, [(len(x), x) for x in names]

    kept: list[LogWriter] = []
    for writer in sorted(spans, key=precedence):
        own = spans[writer]
        for other, span in ((other, spans[other]) for other in kept[:_MOST_WRITERS]):
            # A lone display may be ours, behind a damaged prefix.
            is_job = len(own.displays) > 1 and b"" != writer.thread != other.thread != b""
            is_rank = own.displays & span.displays or (
                own.echoes & span.echoes and writer.tag != other.tag
            )
            if own.first < span.last and span.first < own.last and (is_job or is_rank):
                yield writer
                break
        else:
            kept.append(writer)
