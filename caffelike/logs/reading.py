"""The reader: a file of any kind as two tables and a list of runs."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from caffelike.errors import error_context
from caffelike.logs import sheets
from caffelike.logs.cleaning import chunks_of
from caffelike.logs.columns import Layout, is_tensorboard, read_table
from caffelike.logs.parsed import Log, LogTable
from caffelike.logs.scanner import LogScanner


def read_log(
    path: str | os.PathLike[str],
    *,
    columns: Mapping[str, str] | None = None,
    epoch_size: float | None = None,
    first_epoch: int | None = None,
) -> Log:
    """Read the log of any Caffe or of caffelike, or a table of another program's run.

    For a table, `columns` maps usual names to its own, and `epoch_size` is in iterations.
    """
    return Reader(path, Layout(columns or {}, epoch_size, first_epoch)).whole()


class Reader:
    """Yields the train and test tables in parts, and keeps none, so a log may be of any size."""

    # What the parts do not hold. It is there once they are all read.
    log: Log

    def __init__(self, path: str | os.PathLike[str], layout: Layout | None = None) -> None:
        self.path, self._layout = os.fspath(path), layout or Layout()

    def __iter__(self) -> Iterator[tuple[LogTable, LogTable]]:
        with error_context(self.path):
            content = bytearray()
            if not is_tensorboard(self.path):
                scanner: LogScanner = LogScanner(self._chunks(content, lambda: scanner.from_caffe))
                yield from scanner
                if scanner.from_caffe:
                    self.log = scanner.summary(self.path)
                    return
            self.log = read_table(self.path, bytes(content), self._layout)
            yield self.log.train, self.log.test

    def _chunks(self, copy: bytearray, is_log: Callable[[], bool]) -> Iterator[bytes]:
        """A pipe can be read only once, so what may be a table is kept."""
        for chunk in chunks_of(self.path):
            if not is_log() and len(copy) <= sheets.MOST_BYTES:
                copy += chunk
            yield chunk

    def whole(self) -> Log:
        train, test = zip(*self, strict=True)
        with error_context(self.path):
            return replace(self.log, train=LogTable.joined(train), test=LogTable.joined(test))
