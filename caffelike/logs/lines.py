"""A log file as clean blocks of bytes, and the lines in them that mean something."""

import gzip
import math
import re
import zlib
from collections.abc import Iterator

from caffelike.errors import InputError

BLOCK_BYTES = 1 << 20
# No message of glog's passes 30,000 bytes, but we echo nets whole.
_LONGEST_MESSAGE = 16 << 20

# Valid prototxt as Caffe prints it, which stray prints seldom resemble.
PROTOTXT_LINE = rb'[ \t]*+(?:\w++:[ ](?:"(?:[^"\\\n]|\\.)*+"|[-+.\w]++)|\w++[ ]\{|\})[ \t]*+$'

# One pattern for all, since a second pass would halve the speed. A line may follow stray text,
# but each line and echo is used up whole, so that no name in one can pose as a line.
LINE = re.compile(
    rb"""([IWEF][0-9]{4,8}+\ ..:..):([0-9][0-9]\.?[0-9]{0,9}+)\ [^\]]{1,200}+\]\ ++
    (?:[\[(][0-9.]++[\])]\ ++|)  # A rank.
    (?: Iteration\ ([0-9]{1,15}+)(?:
            ,\ lr\ =\ ([^\s,]++)
            # Until 2014 a display was the rate, then the loss.
            (?:\n(I[0-9]{4}\ ..:..):([0-9][0-9]\.[0-9]{6})\ [^\]]{1,99}+\]\ Iteration\ \3,
               \ loss\ =\ (\S++)(?!\nI[^\]]{1,99}+\]\ {5}Train)|)
          | (?:\ \([^)]{0,99}+\)|),(?:\ [0-9./]++ep,|)\ loss\ =\ ([^\s,]++)
            # The rest of a display, if it follows in good order.
            (?:((?:\nI[^\]]{1,99}+\]\ {5}Train\ net\ .*+)*+)
               \nI[^\]]{1,99}+\]\ Iteration\ \3,\ lr\ =\ ([0-9]\.?[0-9]*+(?:e-[0-9]++|))(?=[\n,])|)
          | ,\ (Testing\ net.*+)
        )
      | (Train|Test)\ (?:net\ output|score)\ \#([0-9]{1,9}+):\ (?:(.*?)\ =\ |)(\S++)
            (?:\ \(\*\ (\S++)|)
      | (Initializing\ (?:solver|net)\ from.*+(?:\n(?:%s|(?!.*[IWEF]\d{4,8}\ ..:..:).*+))*+
          | (?:Creating\ (?:t|Layer)|Top\ shape:|Solving|Resuming|Restoring\ prev|Finetuning
              |Using\ GPUs|Starting\ Opt|Optimization|Test\ loss|Network\ init).*+
        )
      | (.*+)
    )"""
    % PROTOTXT_LINE,
    re.VERBOSE | re.MULTILINE,
)
# Other programs use glog too.
FROM_CAFFE = re.compile(
    rb"\d (?:(?:caffe|net|(?:sgd_)?solver|upgrade_proto|\w{1,40}_layer)\.cpp:\d+\] "
    rb"|\w{1,40}\.py:\d+\] caffelike )"
)

_COLOUR = re.compile(rb"\x1b\[[\d;]{0,20}[A-Za-z]")
# mpirun puts the rank in front of each line, and Intel's Caffe puts it in front of the message.
_RANK_OF_LINE = re.compile(rb"^\[(?:\d+,)?(\d+)\](?: |<std\w+>:)(.*\n?)", re.MULTILINE)
_RANK_OF_MESSAGE = re.compile(
    rb"^(?=[^\]\n]*+\] \[(\d+)\] +(?:Iteration|Train net|Test ))(.*\n?)", re.MULTILINE
)


def number(text: bytes) -> float | None:
    """None if it is cut short, or runs into other text."""
    try:
        return float(text)
    except ValueError:
        if b"1.#INF" in text:  # As Windows prints them.
            return -math.inf if text.startswith(b"-") else math.inf
        return math.nan if re.match(rb"-?(nan\(|1\.#)", text) else None


def ends_in_number(block: bytes) -> bool:
    last_line = block[block.rfind(b"\n") + 1 :][-1000:]
    return bool(re.search(rb"\] .*(?:Iteration|output|score).*(?: =|\d:) [-+.\w]+\Z", last_line))


def text_of(raw: bytes) -> str:
    return raw.decode(errors="replace")


class Blocks:
    """A file's content, without colours, NULs or other ranks' lines. No message is split."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.has_other_ranks = self.at_end = False
        self._rank: bytes | None = None

    def __iter__(self) -> Iterator[bytes]:
        rest = b""
        for raw in self._read():
            content = rest + raw.replace(b"\0", b"")
            end = content.rfind(b"\nI") + 1
            if not end and len(content) > _LONGEST_MESSAGE:
                end = content.rfind(b"\n") + 1 or len(content)
            rest = content[end:]
            if end:
                yield self._clean(content[:end])
        self.at_end = True
        yield self._clean(rest)

    def _read(self) -> Iterator[bytes]:
        try:
            with (
                gzip.open(self.path) if self.path.endswith(".gz") else open(self.path, "rb") as file
            ):
                while raw := file.read(BLOCK_BYTES):
                    yield raw
        except (EOFError, zlib.error):
            raise InputError("the compressed data is damaged or cut short") from None

    def _clean(self, block: bytes) -> bytes:
        if b"\r" in block:
            block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if b"\x1b" in block:
            block = _COLOUR.sub(b"", block)
        if b"[" in block:
            block = _RANK_OF_LINE.sub(self._of_first_rank, block)
            block = _RANK_OF_MESSAGE.sub(self._of_first_rank, block)
        return block

    def _of_first_rank(self, line: re.Match[bytes]) -> bytes:
        if not LINE.search(line[2]):  # A line of an echo, or a print that only looks ranked.
            return line[2] if self._rank in (None, line[1]) else b""
        self._rank = self._rank or line[1]
        self.has_other_ranks |= line[1] != self._rank
        return line[2] if line[1] == self._rank else b""
