"""caffelike opens no connection unasked, and turns onnxruntime's telemetry off."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

MAIN = "from caffelike.cli.main import run\n"
# It ends the process, so the real one never loads with its telemetry on.
STAND_IN = "import os\nprint(os.getenv('ORT_DISABLE_TELEMETRY'), flush=True)\nos._exit(0)"
ROUTES = {
    "a script that imports it first": MAIN + "run(['run', 'script.py'])",
    "a child": "import caffelike, subprocess as s, sys\ns.run([sys.executable, 'script.py'])",
    "the library": "import caffelike.export.to_onnx.classifier",
}


def output_of(code, environment):
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


@pytest.mark.parametrize(("route", "setting"), [*((r, None) for r in ROUTES), ("the library", "0")])
def test_telemetry_is_off_unless_the_user_sets_it(project, monkeypatch, route, setting):
    Path("onnxruntime.py").write_text(STAND_IN)
    Path("script.py").write_text("import onnxruntime")
    environment = os.environ | {"PYTHONPATH": str(project.folder), "ORT_DISABLE_TELEMETRY": setting}
    environment = {name: value for name, value in environment.items() if value is not None}
    assert output_of(ROUTES[route], environment).split() == [setting or "1"]


WATCHED = f"""
import socket, sys
seen = []
def watch(event, arguments):
    if event.startswith(("socket.", "urllib.", "http.")) and event != "socket.gethostname":
        seen.append(event)
sys.addaudithook(watch)
{MAIN}
model = "--model net.prototxt --weights run_iter_4.caffemodel"
for command in [
    "train --solver solver.prototxt --log train.log",
    f"test {{model}}",
    f"export {{model}} -o net.onnx",
    f"port {{model}} -o port",
    "plot train.log -o curves.png",
    "run script.py",
]:
    assert run(command.split()) == 0, command
socket.socket().close()
print(*seen)
"""


def test_commands_make_no_socket(project):
    """The hook hears all of Python's code, as the last line shows, but no C library."""
    Path("script.py").write_text("import caffe\ncaffe.get_solver('solver.prototxt').step(2)")
    assert output_of(WATCHED, os.environ).splitlines()[-1] == "socket.__new__"
