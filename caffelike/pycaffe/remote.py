"""Starting an old Python: for a script that drives our nets, or as a worker for Python layers.

Nothing here loads torch before the other process has started, so that the two start side by side.
"""

import atexit
import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import TYPE_CHECKING, Any

from caffelike.compat.environments import with_startup
from caffelike.formats import schema
from caffelike.pycaffe import bridge

if TYPE_CHECKING:
    from caffelike.pycaffe.engine import Engine

_PR_SET_PDEATHSIG = 1
_MAIN = f"import sys; sys.path[0] = sys.argv[1]; import {__name__} as remote; remote.main()"
# With this command, a Python that a script has started gets an engine of its own.
_ENGINE = json.dumps([sys.executable, "-E", "-c", _MAIN, str(Path(__file__).parents[2])])

_workers: dict[object, "Engine"] = {}


def run_script(
    python: Path,
    arguments: Sequence[str],
    env: Mapping[str, str],
    prepare: Callable[[], object] = lambda: None,
) -> int:
    """Return its exit code, as subprocess does. `prepare` is called while the script starts."""
    prctl = ctypes.CDLL(None).prctl
    script, ours = _start(
        [python, *arguments], env, preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    )
    with socket.socket(fileno=os.dup(ours.fileno())) as watched, _passing_signals_to(script):

        def watch() -> None:
            script.wait()
            watched.shutdown(socket.SHUT_RDWR)  # A child of the script's may hold its end open.

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            _connect(ours, prepare).serve()
        except BaseException:
            script.kill()
            raise
        finally:
            watcher.join()
    return script.returncode


@contextmanager
def _passing_signals_to(script: "subprocess.Popen[bytes]") -> Iterator[None]:
    """The script shares our process group, so that Ctrl-Z stops both.

    A signal to the whole group has reached it already. A `cat` in the group shows that by dying.
    """

    def new_witness() -> "subprocess.Popen[bytes]":
        return subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)

    witness = new_witness()

    def pass_on(number: int, frame: object) -> None:
        nonlocal witness
        try:
            witness.wait(0.1)
        except subprocess.TimeoutExpired:
            script.send_signal(number)
        else:
            witness.communicate()
            witness = new_witness()

    pass_on.acts_at_once = True  # type: ignore[attr-defined]
    with ExitStack() as stack:
        stack.callback(lambda: witness.communicate())
        stack.callback(lambda: witness.kill())
        for number in bridge.USERS_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                stack.callback(signal.signal, number, signal.signal(number, pass_on))
        yield


def _start(
    command: list[Any], env: Mapping[str, str], **options: Any
) -> tuple["subprocess.Popen[bytes]", Connection]:
    ours, theirs = Pipe()
    with theirs:
        os.set_inheritable(theirs.fileno(), True)
        added = {"CAFFELIKE_ENGINE": _ENGINE, "CAFFELIKE_CONNECTION": str(theirs.fileno())}
        # It gets all that a shell has opened for us, such as <(command).
        return subprocess.Popen(
            command, env=with_startup(env) | added, close_fds=False, **options
        ), ours


def _connect(pipe: Connection, prepare: Callable[[], object] = lambda: None) -> "Engine":
    """The first message, which `import caffe` waits for, holds the schema and the memory."""
    memory = os.memfd_create("caffelike")
    file = schema.superset.FindMessageTypeByName("caffe.NetParameter").file
    with suppress(ConnectionError):  # A short script has ended by now.
        bridge.write(pipe, file.serialized_pb, [memory])
    prepare()
    from caffelike.pycaffe.engine import Engine

    return Engine(pipe, memory)


def worker(python: Path, env: Mapping[str, str]) -> "Engine":
    """One runs all the layers that have the same Python and environment."""
    key = python, frozenset(env.items())
    if not (key in _workers and _workers[key].is_open):
        started, ours = _start([python, "-u", "-c", "import caffe.link as l; l.work()"], env)
        _workers[key] = _connect(ours)
        atexit.register(_dismiss, started, _workers[key])
    return _workers[key]


def _dismiss(worker: "subprocess.Popen[bytes]", engine: "Engine") -> None:
    """Its layers may have files to flush, or processes to end."""
    if engine.pid == os.getpid():
        engine.close()
        worker.wait()


def main() -> None:
    """The engine of a Python that we have not started. Its stdin is the socket."""
    bridge.ignore_signals()
    engine = _connect(Connection(os.dup(0)))
    from caffelike.pycaffe import process
    from caffelike.runtime import tuned_process

    process.follow_settings()
    with tuned_process():
        engine.serve()
