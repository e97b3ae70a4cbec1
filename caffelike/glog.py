"""Log lines in glog's format, through the standard `logging` module."""

import logging
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

logger = logging.getLogger("caffelike")

# By glog's numbering, as in GLOG_minloglevel.
SEVERITIES = [logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL]
_LETTERS = dict(zip(SEVERITIES, "IWEF", strict=True))
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\U0010ff80-\U0010ffff]")
# How Python shows a byte that is not UTF-8; see strings.py.
_STRAY_BYTE = re.compile(r"\\(?:udc|U0010ff)(?=[89a-f][0-9a-f])")


def say(
    origin: str,
    text: str,
    block: str | None = None,
    *,
    separator: str = "\n",
    level: int = logging.INFO,
) -> None:
    """Log one of Caffe's lines, with `block`, which is not escaped, after it.

    `origin` is the file and line that Caffe 1.0 prints it from: users' scripts grep for that.
    """
    rest = "" if block is None else separator + block.removesuffix("\n")
    logger.log(level, one_line(text) + rest, extra={"origin": origin})


def note(text: str, level: int = logging.INFO) -> None:
    """Log a line that Caffe does not have."""
    logger.log(level, one_line(text), stacklevel=2)


def warn(text: str) -> None:
    logger.warning(one_line(text), stacklevel=2)


@contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    """And nowhere else. At the end it is closed, as are those that were added meanwhile."""
    handlers, level = logger.handlers, logger.level
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        for added in logger.handlers:
            added.close()
        logger.handlers = handlers
        logger.setLevel(level)


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Log nothing for a while, and gather the warnings instead."""
    warnings: list[str] = []

    def divert(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            warnings.append(record.getMessage())
        return False

    logger.addFilter(divert)
    try:
        yield warnings
    finally:
        logger.removeFilter(divert)


def one_line(text: str) -> str:
    """Escape control characters, so that a name from a file cannot forge a line."""
    return _STRAY_BYTE.sub(r"\\x", _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text))


class Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        clock = time.strftime("%m%d %H:%M:%S", time.localtime(record.created))
        microseconds = int(record.created % 1 * 1e6)
        origin = getattr(record, "origin", f"{record.filename}:{record.lineno}")
        letter = _LETTERS.get(record.levelno, "I")
        return (
            f"{letter}{clock}.{microseconds:06d} {record.process:5d} {origin}] "
            f"{record.getMessage()}"
        )


class PlainFormatter(logging.Formatter):
    """For the commands that Caffe never had, whose lines no old script reads."""

    def format(self, record: logging.LogRecord) -> str:
        prefixes = {logging.INFO: "", logging.WARNING: "Warning: "}
        return prefixes.get(record.levelno, "Error: ") + record.getMessage()


class _StderrHandler(logging.Handler):
    """Looks stderr up for each line, because a progress bar replaces it while it shows."""

    def emit(self, record: logging.LogRecord) -> None:
        # A closed terminal or pipe must not end the training.
        with suppress(OSError):
            if sys.stderr:
                sys.stderr.write(self.format(record) + "\n")
                sys.stderr.flush()


stderr = _StderrHandler()
stderr.setFormatter(Formatter())
