"""Ends a rank that has lost touch with the others.

A collective's timeout cannot do that, since it must outlast rank 0's tests and snapshots. So each
rank holds an idle TCP connection to rank 0, which the kernels probe. Unlike a heartbeat from
Python, they also answer for a rank that is suspended, or that holds the GIL for minutes.
"""

import logging
import os
import selectors
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from caffelike import glog
from caffelike.errors import MachineError

LOST = "another rank has stopped, or cannot be reached"
# The docs promise a minute: 35 s of silence, one grace to stop and another to exit.
_PROBE_SECONDS, _PROBES = 5, 6
# Time for a rank to finish a snapshot, or to report an error of its own.
GRACE_SECONDS = 10


@contextmanager
def deadline(seconds: float, reason: str) -> Iterator[None]:
    timer = threading.Timer(seconds, _abort, [reason])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def connect(rank: int, size: int, gather: Callable[[int], list[int]]) -> list[socket.socket]:
    """Rank 0 gets a connection to each other rank, and each of those gets its end."""
    if rank:
        return [socket.create_connection((os.environ["MASTER_ADDR"], gather(0)[0]))]
    # Ranks on one machine need no port that other machines can reach.
    host = "127.0.0.1" if os.environ["MASTER_ADDR"] in ("127.0.0.1", "localhost") else ""
    both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    server = socket.create_server((host, 0), family=family, backlog=size, dualstack_ipv6=both)
    with server:
        gather(server.getsockname()[1])
        return [server.accept()[0] for _ in range(size - 1)]


@contextmanager
def watching(connections: list[socket.socket]) -> Iterator[None]:
    idle = getattr(socket, "TCP_KEEPALIVE" if sys.platform == "darwin" else "TCP_KEEPIDLE")
    finished, selector = threading.Event(), selectors.DefaultSelector()
    for connection in connections:
        connection.setsockopt(socket.IPPROTO_TCP, idle, _PROBE_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _PROBE_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _PROBES)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        selector.register(connection, selectors.EVENT_READ, connection)

    def hang_up() -> None:
        for connection in connections:
            with suppress(OSError):  # Closing would not do, if a Python layer has forked.
                connection.shutdown(socket.SHUT_RDWR)

    def watch() -> None:
        # Nothing is ever sent, so a connection becomes readable only by ending.
        ended = selector.select()[0][0].data
        code = ended.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        hang_up()  # Rank 0 passes the news on.
        if not finished.wait(GRACE_SECONDS):
            _abort(os.strerror(code) if code else "its connection was closed")

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    except MachineError:
        # Exiting can wait for a collective that never ends, and by then no Python thread runs.
        if sys.platform != "win32":
            signal.alarm(GRACE_SECONDS)
        raise
    finally:
        finished.set()
        hang_up()


def _abort(reason: str) -> None:
    """No exception reaches a main thread that waits in gloo, or for a GPU that waits in NCCL."""
    # The log may be on a disk behind the same link.
    threading.Timer(2, os._exit, [MachineError.exit_code]).start()
    glog.note(f"{LOST}: {reason}", logging.CRITICAL)
    os._exit(MachineError.exit_code)
