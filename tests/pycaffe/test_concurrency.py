"""Scripts with threads, signal handlers and forked workers."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from caffelike import pycaffe as caffe
from caffelike.layers import exclusive
from caffelike.net.interpreter import Interpreter
from caffelike.pycaffe.passes import Passes
from tests import nets
from tests.nets import classify, conv, dense, in_place, layer

HIDDEN = conv("a", "data") + in_place("ReLU", "a") + conv("b", "a") + in_place("TanH", "b")
CALLS = {
    "step(1)": lambda solver: solver.step(1),
    "forward": lambda solver: solver.net.forward(),
    "backward": lambda solver: solver.net.backward(),
}


@pytest.fixture
def in_mid_pass(monkeypatch):
    """Takes a function, and calls it once, in the next layer that runs either way."""
    waiting = []

    def interrupted(original):
        return lambda *given: (waiting and waiting.pop()(), original(*given))[1]

    monkeypatch.setattr(Interpreter, "run_step", interrupted(Interpreter.run_step))
    monkeypatch.setattr(Passes, "_backward", interrupted(Passes._backward))
    yield waiting.append
    assert not waiting


@pytest.fixture
def handle():
    before = signal.getsignal(signal.SIGUSR1)
    yield lambda action: signal.signal(signal.SIGUSR1, lambda number, frame: action())
    signal.signal(signal.SIGUSR1, before)


def send():
    signal.raise_signal(signal.SIGUSR1)


def start_and_let_wait(thread):
    thread.start()
    while thread.is_alive() and not exclusive.lock._waiting:
        thread.join(0.001)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("how", ["thread", "signal"])
def test_a_visitor_comes_after_the_call(project, in_mid_pass, handle, how, call):
    project.write(nets.data() + HIDDEN + classify("b"))

    def run(how):
        solver, seen = caffe.get_solver("solver.prototxt"), []

        def visit():
            seen.append(solver.net.blobs["a"].data.copy())
            seen.append(solver.net.blobs["a"].diff.copy())
            solver.net.params["b"][0].data[...] *= 0.5

        thread = threading.Thread(target=visit)
        solver.step(2)
        handle(visit)
        if how:
            in_mid_pass(send if how == "signal" else lambda: start_and_let_wait(thread))
        CALLS[call](solver)
        if how == "thread":
            thread.join()
        elif not how:
            visit()
        solver.step(2)
        return [*seen, solver.net.params["a"][0].data]

    for found, expected in zip(run(how), run(None), strict=True):
        np.testing.assert_array_equal(found, expected)


def test_a_handler_sees_the_next_whole_iteration_of_a_long_step(project, in_mid_pass, handle):
    project.write(nets.data() + HIDDEN + classify("b"))
    solver, seen = caffe.get_solver("solver.prototxt"), []
    handle(lambda: seen.append((solver.iter, solver.net.blobs["a"].data.copy())))
    in_mid_pass(send)
    solver.step(6)
    [(iteration, found)] = seen
    assert iteration == 2
    other = caffe.get_solver("solver.prototxt")
    other.step(2)
    np.testing.assert_array_equal(found, other.net.blobs["a"].data)
    other.step(4)
    np.testing.assert_allclose(*(s.net.params["a"][0].data for s in (solver, other)), atol=1e-6)


def test_a_handler_that_raises_leaves_the_net_free(project, in_mid_pass, handle):
    solver = caffe.get_solver("solver.prototxt")
    handle(sys.exit)
    handler = signal.getsignal(signal.SIGUSR1)
    in_mid_pass(send)
    with pytest.raises(SystemExit):
        solver.step(4)
    assert signal.getsignal(signal.SIGUSR1) is handler
    finish_on_a_thread(lambda: solver.step(1))


def finish_on_a_thread(action):
    thread = threading.Thread(target=action, daemon=True)
    thread.start()
    thread.join(60)
    assert not thread.is_alive()


class Threaded(caffe.Layer):
    def setup(self, bottom, top):
        top[0].reshape(2, 3)

    def reshape(self, bottom, top):
        pass

    def forward(self, bottom, top):
        finish_on_a_thread(lambda: top[0].data.fill(7))


def test_python_layers_and_callbacks_may_wait_for_a_thread_that_uses_blobs(project):
    block = f'python_param {{ module: "{__name__}" layer: "Threaded" }}'
    project.write(layer("Python", "x", rest=block) + dense("y", "x", rest="loss_weight: 1"))
    solver, seen = caffe.get_solver("solver.prototxt"), []

    def look():
        finish_on_a_thread(lambda: seen.append(solver.net.blobs["x"].data.max()))

    solver.add_callback(look, look)
    solver.step(1)
    assert seen == [0, 7]


FORKING = """
import os, signal, sys, threading
import cv2, numpy as np, torch
import caffelike
from caffelike import pycaffe as caffe
from caffelike.export import session
from caffelike.layers.exclusive import exclusive
from caffelike.net import segments

def agree(work):
    child = os.fork()
    signal.alarm(0 if child else 60)
    if not child:
        np.save("child.npy", work())
        sys.exit()  # Unlike multiprocessing's workers, this frees all that it has.
    assert os.waitpid(child, 0)[1] == 0
    np.testing.assert_allclose(np.load("child.npy"), work(), rtol=1e-4, atol=1e-6)

cv2.setNumThreads(2)
segments._SECONDS_TO_OPEN = 0
image = np.random.default_rng(0).random((1, 3, 128, 128), "f")
net, module = caffe.Net("deploy.prototxt", caffe.TEST), caffelike.load_net("deploy.prototxt")
solver = caffe.get_solver("solver.prototxt")

def everything():
    scores = [net.forward(data=image)["b"].mean() for _ in range(8)]
    assert not all(each._is_abandoned for each in session._sessions)
    solver.step(12)
    scores.append(module(torch.from_numpy(image))["b"].mean().item())
    scores.append(caffe.io.resize_image(image[0].T, (900, 900)).mean())
    scores.append(cv2.resize(image[0, 0], (2000, 2000)).mean())
    return [*scores, *solver.net.params["a"][0].data.flat, torch.get_num_threads()]

everything()
agree(everything)

def hold():
    with exclusive():
        held.set()
        threading.Event().wait()

held = threading.Event()
threading.Thread(target=hold, daemon=True).start()
held.wait()
if not (child := os.fork()):
    signal.alarm(60)
    net.forward()
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
"""


def test_a_forked_child_goes_on_with_all_that_its_parent_has_used(project):
    wide = conv("a", "data", 32) + conv("b", "a", 32)
    Path("deploy.prototxt").write_text(nets.given(data=[1, 3, 128, 128]) + wide)
    block = 'image_data_param { source: "data/from_root.txt" batch_size: 3 }'
    images = layer("ImageData", "data", "", "data label", block + "transform_param { scale: 0.01 }")
    project.write(images + HIDDEN + classify("b"))
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    done = subprocess.run(
        [sys.executable, "-c", FORKING], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-2000:]
