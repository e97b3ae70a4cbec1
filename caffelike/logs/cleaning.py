"""A log as it was kept, turned back into blocks of the text that Caffe wrote."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from itertools import chain, filterfalse, pairwise
from typing import Any

from caffelike.errors import InputError
from caffelike.logs.lines import MESSAGE, PROTOTXT_LINE, REST_OF_DISPLAY, STAMP
from caffelike.logs.writers import Writers

BLOCK_BYTES = 1 << 20
# No message of glog's passes 30,000 bytes, but we echo nets whole.
_LONGEST_MESSAGE = 16 << 20

_COLOUR = re.compile(rb"\x1b\[[\d;]{0,20}[A-Za-z]")
_BYTE_ORDER_MARK = re.compile(rb"\A(?:\xef\xbb\xbf|\xff\xfe|\xfe\xff)")
_JSON_DOCUMENT = re.compile(rb'\s*(?:\[\s*\{|\{\s*\n|\{\s*"(?:cells|nbformat|metadata)")')
_JSON_LINE = re.compile(rb'^[^{\n]*+(\{ ?".*)\n?', re.MULTILINE)
# A notebook's code, and what parse-log quotes of a log.
_NOT_OUTPUT = ("source", "warnings", "failure")
_DAY_AND_THREAD = re.compile(rb"(I\d{4,8} )\S++( ++\d++ )")
_OWN_LINE = re.compile(rb"\s*$|%s|.*%s|.*\.cpp:\d" % (PROTOTXT_LINE, STAMP))
_NUMBER = rb"-?(?:\d[-+.e\d]*|nan|inf)"
_WHOLE_LINE = re.compile(
    rb"^%s|(?:Iteration|output #|Batch )[^=]* = %s(?: \(\* \S+ = \S+ loss\))? *$|\(#\d+\) *$"
    % (PROTOTXT_LINE, _NUMBER)
)


def chunks_of(path: str) -> Iterator[bytes]:
    """Without NULs, which a crash leaves, and which are half of what PowerShell writes."""
    try:
        with gzip.open(path) if path.endswith(".gz") else open(path, "rb") as file:
            raw = _BYTE_ORDER_MARK.sub(b"", file.read(BLOCK_BYTES))
            while raw:
                yield raw.replace(b"\0", b"")
                raw = file.read(BLOCK_BYTES)
    except (EOFError, zlib.error):
        raise InputError("the compressed data is damaged or cut short") from None


class CleanBlocks:
    """Each message is behind glog's prefix, and none is split between blocks."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self.at_end = False
        self.writers = Writers()
        # The key under which JSON records hold the log.
        self._key: str | None = None
        self._edge, self._longest, self._is_folded = 0, 0, False

    def __iter__(self) -> Iterator[bytes]:
        rest = b""
        for raw, following in pairwise(chain(self._read(), [None])):
            content, self.at_end = rest + (raw or b""), following is None
            end = content.rfind(b"\n", 0, max(content.rfind(b".cpp:"), 0)) + 1
            if not end and len(content) > _LONGEST_MESSAGE:
                end = content.rfind(b"\n") + 1 or len(content)
            rest = content[end:]
            if end or self.at_end:
                yield self._clean(content if self.at_end else content[:end])

    def _read(self) -> Iterator[bytes]:
        first = next(self._chunks, b"")
        if _JSON_DOCUMENT.match(first):
            first += b"".join(self._chunks)
            first = self._out_of_json(first, otherwise=first)
        yield first
        yield from self._chunks

    def _out_of_json(self, text: bytes, otherwise: bytes) -> bytes:
        try:
            return b"".join(self._messages(json.loads(text.decode(errors="replace")), ""))
        except (ValueError, RecursionError):
            return otherwise

    def _messages(self, node: Any, key: str) -> Iterator[bytes]:
        if isinstance(node, dict) and "output_type" in node:
            # A notebook's output, which may begin and end anywhere in a line.
            yield "".join(map(str, node.get("text") or "")).encode(errors="replace")
        elif isinstance(node, dict):
            for name, child in node.items():
                yield from self._messages(child, name) if name not in _NOT_OUTPUT else ()
        elif isinstance(node, list):
            for child in node:
                yield from self._messages(child, key)
        elif isinstance(node, str):
            text = node.encode(errors="replace")
            if self._key is None and (MESSAGE.search(text) or re.search(STAMP, text)):
                self._key = key
            if key == self._key:
                yield text.removesuffix(b"\n") + b"\n"

    def _clean(self, block: bytes) -> bytes:
        if b"{" in block:
            block = _JSON_LINE.sub(lambda line: self._out_of_json(line[1], line[0]), block)
        if b"\r" in block:
            block = block.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        block = coloured = self.writers.without_shared_prefix(block)
        if b"\x1b" in block:
            block = _COLOUR.sub(b"", block)
        odd = _odd_lines(block)
        if strays := set(filterfalse(MESSAGE.search, filterfalse(_OWN_LINE.match, odd))):
            block = _COLOUR.sub(b"", self._unfolded(block, strays, coloured))
        if self.writers.left_out or any(map(_may_be_message, odd)):
            return self.writers.demultiplex(block)
        self.writers.has_glog_displays |= b"] Iteration " in block
        return block

    def _unfolded(self, block: bytes, strays: set[bytes], coloured: bytes) -> bytes:
        """With the lines joined that a console broke at its edge, if that mends any message."""
        lines = block.split(b"\n")
        pairs = {at: (lines[at - 1], x) for at, x in enumerate(lines) if x in strays and at}
        # The edge is where a line is surely broken, or else at the end of the longest.
        self._edge = max([self._edge, *(len(pair[0]) for pair in pairs.values() if _is_cut(*pair))])
        self._longest = max(self._longest, 0, *map(len, filterfalse(strays.__contains__, lines)))
        ends, tail = [b"\n"] * len(lines), b""
        edge, widths = self._edge or self._longest, list(map(len, coloured.split(b"\n")))
        for at, (above, line) in pairs.items():
            # Some break between words, some drop the spaces at the edge, and some count colours.
            room = 0 if widths[at - 1] == edge else edge - len(above)
            if 0 <= room <= len(line.partition(b" ")[0]) + 5:
                ends[at - 1] = b" " if room and not above.endswith(b" ") else b""
                tail = (above if ends[at - 2] == b"\n" else tail[-1000:]) + ends[at - 1] + line
                self._is_folded |= bool(_WHOLE_LINE.search(tail))
        if not self._is_folded:
            return block
        return b"".join(chain.from_iterable(zip(lines, ends, strict=True)))[:-1]


def _is_cut(above: bytes, line: bytes) -> bool:
    """A number alone on a line may as well be a print, so that proves nothing."""
    is_mended = MESSAGE.search(above + line) and _WHOLE_LINE.search(above + line)
    return bool(is_mended and (line.endswith(b"loss)") or not _WHOLE_LINE.search(above)))


def _odd_lines(block: bytes) -> list[bytes]:
    """All but those with the day and thread of the last display, a sound prefix and no rank."""
    last = block.rfind(b"\n", 0, max(block.rfind(b"] Iteration "), 0)) + 1
    if not (found := _DAY_AND_THREAD.match(block, last)):
        return block.split(b"\n")
    # Spelt out, since that takes half the time of counted repeats.
    time = rb"DD:DD:DD\.DDDDDD".replace(b"D", b"[0-9]")
    sound = rb"%s%s%s[^ ]++(?<=\]) [^\[]" % (found[1], time, found[2])
    odd = re.compile(rb"\n(?!%s)(.++)" % sound)
    return odd.findall(b"\n" + block[: block.find(b"\n") + 1]) + odd.findall(block)


def _may_be_message(line: bytes) -> bool:
    return bool(
        MESSAGE.search(line) or REST_OF_DISPLAY.search(line) or re.search(rb"." + STAMP, line)
    )
