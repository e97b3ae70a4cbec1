"""Scripts and layers in an old Python, whose `caffe` is a client of this process."""

import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

import caffelike
from caffelike import glog
from caffelike.devices import demand_device
from caffelike.pycaffe import engine, process, remote, sharing
from tests import nets
from tests.conftest import Project, Result
from tests.old_pythons import old_python
from tests.pycaffe import for_old_pythons, reference
from tests.pycaffe.reference import SCRIPTS, TRAINING, assert_same_output

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the old Pythons need Linux")
slow, QUICK = pytest.mark.slow, ("classify", "fuzz", "python_layers", "solve", "specify")
both = pytest.mark.parametrize("version", ["2.7", "3.6"])
slow_on_3 = pytest.mark.parametrize("version", ["2.7", pytest.param("3.6", marks=slow)])

PRELUDE = """from __future__ import print_function
import gc, os, signal, subprocess, sys, threading, time
import caffe, numpy as np
from caffe.link import client
signal.alarm(120)
"""
# Its `during` runs within forward.
LAYER = """
class Feed(caffe.Layer):
    during = staticmethod(lambda: None)
    def reshape(self, bottom, top):
        top[0].reshape(2, 3)
    def forward(self, bottom, top):
        top[0].data[...] = 1
        self.during()
"""
ENDLESS = Project.SOLVER.replace("max_iter: 4 display: 1", "max_iter: 100000000")


def fed_by(module):
    block = f'python_param {{ module: "{module}" layer: "Feed" }}'
    return nets.layer("Python", "x", rest=block) + nets.dense("y", "x", rest="loss_weight: 1")


@pytest.fixture
def version():
    return "2.7"


@pytest.fixture
def project(tmp_path, data_folder, monkeypatch, capfd):
    """It also captures what other processes print."""
    (tmp_path / "data").symlink_to(data_folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(remote, "_workers", workers := {})
    yield Project(tmp_path, capfd)
    for worker in workers.values():
        worker.close()


@pytest.fixture
def python(project, version):
    """Runs the old Python with these arguments."""
    program, variables = old_python(version)

    def run(*arguments):
        code = remote.run_script(program, arguments, variables | {"OPENBLAS_NUM_THREADS": "1"})
        captured = project.capsys.readouterr()
        return Result(code, captured.err, captured.out)

    return run


@pytest.fixture
def script(project, python):
    """Runs code that has `Feed`, and a solver whose net it feeds. Returns what that prints."""
    project.write(fed_by("__main__"), ENDLESS)
    Path("plain.prototxt").write_text(ENDLESS.replace("net.prototxt", "perceptron.prototxt"))
    Path("perceptron.prototxt").write_text(nets.PERCEPTRON)

    def run(source, code=0):
        start = "solver = caffe.get_solver('solver.prototxt')\nnet = solver.net\n"
        Path("script.py").write_text(PRELUDE + LAYER + start + textwrap.dedent(source))
        run.result = result = python("script.py")
        assert result.code == code, result.log[-3000:]
        return result.printed

    return run


def without_spelling(printed):
    """Without what old Pythons print otherwise, and the grey of an image with alpha, which
    scikit-image did not yet lay on white.
    """
    printed = re.sub(
        r"<(type|class) '(exceptions\.)?|(?<=\d)L\b|\bu(?='\w)|clear False.*", "", printed
    )
    return re.sub(r"\{'.*", lambda found: str(sorted(re.findall(r"\w+", found[0]))), printed)


@slow_on_3
@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=slow) for name in SCRIPTS]
)
def test_against_recorded_pycaffe(project, python, data_folder, version, name):
    reference.prepare(project.folder, data_folder)
    for_old_pythons.copy_scripts(project.folder / "scripts", version)
    result = python("-c", for_old_pythons.LAUNCHER, f"scripts/{name}.py")
    assert result.code == 0, result.log[-3000:]
    assert_same_output(*map(without_spelling, (result.printed, reference.recorded(name))))


@pytest.mark.parametrize("name", [pytest.param("fuzz", marks=slow), "python_layers"])
def test_when_views_are_copies(project, python, data_folder, monkeypatch, name):
    monkeypatch.setattr(sharing, "_CAN_MOVE", False)
    test_against_recorded_pycaffe(project, python, data_folder, "2.7", name)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["fuzz", "python_layers"])
def test_on_a_gpu(project, python, data_folder, monkeypatch, name):
    state = process.State(forced_device=demand_device("cuda:0"), replay_dropout=True)
    monkeypatch.setattr(process, "state", state)
    test_against_recorded_pycaffe(project, python, data_folder, "2.7", name)


@slow_on_3
def test_training_with_a_worker_against_recorded_caffe(project, python, version):
    for_old_pythons.copy_scripts(project.folder / "scripts", version)
    assert python(f"scripts/{TRAINING}.py").code == 0
    result = project.attempt("--python-path", "scripts", "--python", version, "--device", "cpu")
    assert result.code == 0, result.log[-3000:]
    assert "user_layers" not in sys.modules
    ours = reference.training_report(project.folder, result.printed, result.log)
    assert_same_output(ours, reference.recorded(TRAINING))


@both
def test_a_layers_exception_reaches_the_script_as_that_very_object(script):
    printed = script("""
        import traceback
        mine = KeyError("mine")
        def fail():
            raise mine
        Feed.during = staticmethod(fail)
        try:
            solver.step(1)
        except KeyError as error:
            print(error is mine, traceback.extract_tb(sys.exc_info()[2])[-1][2])
        try:
            caffe.Net("absent.prototxt", caffe.TEST)
        except RuntimeError as error:
            print(error)
        Feed.during = staticmethod(lambda: sys.exit(5))
        solver.solve()
    """, code=5)  # fmt: skip
    assert printed == "True fail\nCould not open file absent.prototxt\n"


def test_a_step_with_a_data_layer_takes_two_round_trips(script, monkeypatch):
    monkeypatch.setattr(engine, "_SECONDS_BETWEEN_CHECKS", 1000)
    printed = script("""
        def count(action):
            before = client.messages
            action()
            print(client.messages - before)
        solver.step(2)
        count(lambda: solver.step(1))
        count(lambda: [net.blobs["y"].data[0, 0] + net.blobs["y"].num for _ in range(9)])
    """)
    assert printed.split() == ["2", "1"]


def test_a_view_is_the_blobs_memory_and_outlives_its_net(script):
    printed = script("""
        weights, top = net.params["y"][0].data[1], net.blobs["y"].data
        weights[...], net.params["y"][1].data[...] = 2, 0
        net.forward()
        print(top[0, 1])
        del solver, net
        for _ in range(20):
            caffe.Net("net.prototxt", caffe.TEST).forward()
        print(top[0, 1], weights.sum())
    """)
    assert printed == "6.0\n6.0 6.0\n"


@pytest.mark.parametrize("steps", [50, pytest.param(50_000, marks=slow)])
def test_iterations_with_callbacks_leak_nothing(script, monkeypatch, steps):
    def sizes():
        served = engine.serving[-1]
        return len(served._lent), len(served._handles), len(served.memory._blocks)

    monkeypatch.setattr(caffelike.pycaffe, "sizes", sizes, raising=False)
    printed = script(f"""
        signal.alarm(0)
        solver.add_callback(lambda: net.blobs["y"].data, lambda: net.params["y"][0].diff)
        net.after_forward(lambda layer: net.blobs["x"].diff)
        for _ in range(2):
            solver.step({steps})
            print(caffe.link.run("sizes"), len(client._lent), len(client._mapped))
    """)
    first, second = printed.splitlines()
    assert first == second


def test_a_solver_whose_callback_refers_to_it_is_freed(script, monkeypatch):
    kinds = lambda: [type(each[0]).__name__ for each in engine.serving[-1]._lent.values()]  # noqa: E731
    monkeypatch.setattr(caffelike.pycaffe, "kinds", kinds, raising=False)
    printed = script("""
        def train():
            other = caffe.get_solver("plain.prototxt")
            other.add_callback(lambda: other.iter, lambda: other.net.blobs["loss"].data)
            other.step(1)
        train()
        gc.collect()
        print(caffe.link.run("kinds").count("SGDSolver"))
    """)
    assert printed == "1\n"


@both
def test_a_fork_has_nets_and_views_of_its_own(script):
    printed = script("""
        import multiprocessing, socket
        socket.setdefaulttimeout(0.001)
        bias = net.params["y"][1].data
        net.params["y"][0].data[...] = bias[...] = 0
        def work(number):
            bias[...] = number
            return float(net.forward()["y"][0, 0])
        pool = multiprocessing.Pool(2)
        bias[...] = 7
        print(pool.map(work, [1, 2, 3]), net.forward()["y"][0, 0])
        pool.terminate()
        # Both go on from within a layer.
        children = []
        Feed.during = staticmethod(lambda: children.append(os.fork()))
        top = net.forward()["y"]
        if not children[0]:
            found, top[...] = top[0, 0], 0
            os._exit(int(found))
        print(os.waitpid(children[0], 0)[1] >> 8, top[0, 0])
        before = client.messages
        subprocess.call(["true"])
        print(client.messages - before)
    """)
    assert printed == "[1.0, 2.0, 3.0] 7.0\n7 7.0\n0\n"


@slow_on_3
def test_threads_take_turns_and_a_layer_may_wait_for_one(script):
    printed = script("""
        def on_threads(action, count):
            threads = [threading.Thread(target=action) for _ in range(count)]
            [thread.start() for thread in threads], [thread.join() for thread in threads]
        seen = []
        Feed.during = staticmethod(lambda: on_threads(lambda: seen.append(solver.iter), 1))
        solver.step(2)
        Feed.during = staticmethod(lambda: time.sleep(0.001))
        def work():
            own = caffe.get_solver("solver.prototxt")
            for _ in range(15):
                own.step(1), own.net.blobs["y"].data
            seen.append(own.iter)
        on_threads(work, 4)
        print(seen)
    """)
    assert printed == "[0, 1, 15, 15, 15, 15]\n"


@both
def test_a_handler_may_call_caffe_during_a_call_and_ctrl_c_ends_it(script):
    printed = script("""
        plain, seen = caffe.get_solver("plain.prototxt"), []
        def handle(number, frame):
            seen.append((plain.iter, plain.net.blobs["loss"].data.shape))
            threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
        signal.signal(signal.SIGUSR1, handle)
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGUSR1]).start()
        try:
            plain.solve()
        except KeyboardInterrupt:
            plain.step(1)
        print(len(seen), signal.getsignal(signal.SIGUSR1) is handle)
    """)
    assert printed == "1 True\n"


@slow_on_3
def test_a_storm_of_signals_breaks_no_message(script):
    printed = script("""
        seen = []
        signal.signal(signal.SIGALRM, lambda *_: seen.append(solver.iter))
        signal.setitimer(signal.ITIMER_REAL, 0.003, 0.003)
        while solver.iter < 150 or not seen:
            solver.step(1)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(seen == sorted(seen))
    """)
    assert printed == "True\n"


def test_solve_ends_with_a_killed_script(script):
    script("""
        plain = caffe.get_solver("plain.prototxt")
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGKILL]).start()
        plain.solve()
    """, code=-signal.SIGKILL)  # fmt: skip
    script("Feed.during = staticmethod(lambda: os._exit(3))\nsolver.solve()", code=3)


def test_the_engine_follows_the_scripts_folder_log_level_and_stderr(script, monkeypatch):
    monkeypatch.setenv("GLOG_minloglevel", "0")
    monkeypatch.setattr(glog.logger, "handlers", [glog.stderr])
    monkeypatch.setattr(glog.logger, "level", glog.SEVERITIES[0])
    script("""
        os.mkdir("inner"), os.chdir("inner")
        net.save("model")
        os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT), 2)
        caffe.log("heard")
        os.environ["GLOG_minloglevel"] = "2"
        caffe.log("unheard")
    """)
    assert Path.cwd().name == "inner"
    assert Path("model").exists()
    assert re.findall(r"\] (.*)", Path("log").read_text()) == ["heard"]


def test_blobs_are_shared_under_a_limit_on_address_space(script):
    printed = script("""
        import resource
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 10**8,) * 2)
        for rows in range(1, 60):
            net.blobs["y"].reshape(rows, 10**4)
            net.blobs["y"].data[-1] = rows
        print(len(client._mapped) < 30, net.blobs["y"].data.max())
    """)
    assert printed == "True 59.0\n"


@both
def test_a_projects_own_folder_supplies_only_what_we_lack(python):
    files = {
        "__init__.py": "from ._caffe import other\nfrom .seg import (Segmenter)\nprint 'theirs'",
        "io.py": "raise SystemExit('ours is used')",
        "model_libs.py": "import os, caffe.io\nWORD = 'theirs'",
        "seg.py": "import caffe\nclass Segmenter(caffe.Net): pass",
    }
    Path("fork/caffe").mkdir(parents=True)
    for name, text in files.items():
        Path("fork/caffe", name).write_text(text)
    source = """import sys
sys.path.insert(0, "fork")
import caffe, google.protobuf, pickle, PIL
from caffe.model_libs import *
from caffe.pycaffe import Net
assert (WORD, caffe.Segmenter.__base__, hasattr(caffe, "other")) == ("theirs", Net, False)
assert pickle.loads(pickle.dumps(caffe.proto.caffe_pb2.Datum(label=3), 2)).label == 3
google.protobuf.text_format, PIL.Image"""
    result = python("-c", source)
    assert result.code == 0, result.log


@pytest.mark.parametrize(
    ("version", "flags"),
    [("2.7", "-E -S -c"), ("2.7", "-uEW ignore -Qold -c"), ("3.6", "-IX faulthandler -Oc")],
)
def test_pythons_own_flags_leave_it_the_client(project, version, flags):
    old_python(version)
    code = "import caffe, sys; print(caffe.layer_type_list()[0] + sys.argv[1])"
    result = project.command("run", "--python", version, "--", *flags.split(), code, "-E")
    assert result.printed == "AbsVal-E\n", result.log


def test_a_child_python_gets_an_engine_of_its_own_and_learns_of_its_death(script):
    Path("child.py").write_text("""import caffe, os
net = caffe.Net("perceptron.prototxt", caffe.TEST)
print net.forward()["loss"] > 0
os.kill(caffe.link.run("process.os.getpid"), 9)
try:
    net.forward()
except RuntimeError as error:
    print error""")
    printed = script("os.system(sys.executable + ' child.py')")
    assert printed == "True\nthe caffelike process that held the nets has ended\n"


def test_the_engine_draws_a_message(python):
    source = """import caffe
top = caffe.layers.ReLU(caffe.layers.Input(shape={"dim": [2, 3]}))
print caffe.draw.draw_net(top.to_proto(), "BT", "raw")"""
    assert re.search("rankdir=BT.*Input1.*ReLU1", python("-c", source).printed, re.DOTALL)


def test_images_go_through_the_real_scikit_image(python):
    source = """import caffe, numpy, skimage
from PIL import Image
from StringIO import StringIO
image = (numpy.arange(12.) ** 2).reshape(2, 6, 1) + 1
print " ".join("%.3f" % x for x in caffe.io.resize_image(image, (3, 2)).flat)
file = StringIO()
Image.new("RGB", (1, 1), (255, 0, 51)).save(file, "png")
print "%.1f %.1f %.1f" % tuple(caffe.io.load_image(StringIO(file.getvalue())).flat)"""
    result = python("-c", source)
    assert result.printed == "1.833 14.333 26.000 59.000 41.833 84.333\n1.0 0.0 0.2\n"
    assert result.log == ""


def write_layer(project, body):
    old_python("2.7")
    source = (
        f"{PRELUDE}{LAYER}long\ndef during():\n    {body}\nFeed.during = staticmethod(during)\n"
    )
    Path("old.py").write_text(source)
    project.write(fed_by("old"), ENDLESS)
    return len(source.splitlines()) - 1


WORKER = ("--python-path", ".", "--python", "2")


def test_a_workers_exception_shows_its_own_traceback(project):
    line = write_layer(project, "{}['absent']")
    result = project.attempt(*WORKER)
    assert result.code == 1
    assert f"old.py\", line {line}, in during\n    {{}}['absent']\n" in result.log
    assert re.search(rf"KeyError: 'absent' \(.*old.py, line {line}\)", result.last_line)
    assert "bridge.py" not in result.log


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (('"old"', '"older"'), "'older' is not found"),
        (("Feed", "Fed"), "did you mean 'Feed'?"),
        (("Feed", "during"), "old.during is not a subclass"),
    ],
)
def test_a_layer_that_a_worker_does_not_find(project, change, message):
    write_layer(project, "pass")
    project.write(fed_by("old").replace(*change))
    assert message in project.refusal(*WORKER)


def test_a_workers_weights_may_be_doubles_as_under_gradcheck(project):
    write_layer(project, "pass")
    Path("old.py").write_text("""import caffe
class Feed(caffe.Layer):
    def setup(self, bottom, top):
        self.blobs.add_blob(2, 3), top[0].reshape(2, 3)
    def forward(self, bottom, top):
        top[0].data[...] = 3 * self.blobs[0].data
    def backward(self, top, propagate_down, bottom):
        self.blobs[0].diff[...] += 3 * top[0].diff""")
    result = project.command("gradcheck", "--model", "net.prototxt", *WORKER)
    assert re.search(r"\(blob0\).* ok", result.printed), result.printed


def test_a_workers_death_ends_the_command(project):
    write_layer(project, "os._exit(9)")
    assert "old Python that runs this code has ended" in project.refusal(*WORKER, code=4)


def test_a_workers_forks_can_be_terminated(project):
    start = "p = __import__('multiprocessing').Process(target=time.sleep, args=[9]); p.start()"
    write_layer(project, f"{start}; p.terminate(); p.join(); print(p.exitcode)")
    assert project.attempt(*WORKER, max_iter=1).printed.split()[0] == "-15"


def test_load_net_leaves_the_hosts_numpy_and_path_alone(project):
    write_layer(project, "pass")
    Path("new.py").write_text(f"import caffe, caffelike\n{LAYER}")
    Path("new.prototxt").write_text(fed_by("new"))
    source = """import os, sys, caffelike, numpy as np
state = lambda: (hasattr(np, "float"), np.get_printoptions(), os.getenv("PYTHONPATH"))
before = state()
for file in ("net.prototxt", "new.prototxt"):
    caffelike.load_net(file)()
assert state() == before and "old" not in sys.modules and "new" in sys.modules"""
    Path("old.py").write_text(Path("old.py").read_text() + "exec 'pass'\n")
    subprocess.run([sys.executable, "-c", source], check=True)


def members_of(group):
    """The state of each live process in a process group."""
    found = {}
    for file in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, _, its_group = file.read_text().rpartition(") ")[2].split()[:3]
        except (OSError, ValueError):
            continue
        if int(its_group) == group and state != "Z":
            found[int(file.parent.name)] = state
    return found


def wait_until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    raise AssertionError("it did not come about")


@pytest.fixture
def start(project):
    """Starts a command in a process group of its own, and waits for it to print a line."""
    started = []

    def run(*arguments):
        old_python("2.7")
        command = [sys.executable, "-m", "caffelike", *arguments]
        started.append(
            subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0)
        )
        assert started[-1].stdout.readline()
        return started[-1]

    yield run
    for each in started:
        with each:
            if members_of(each.pid):
                os.killpg(each.pid, signal.SIGKILL)


SOLVING = """
def say(*words):
    print(*words), sys.stdout.flush()
solver = caffe.get_solver("solver.prototxt")
signal.signal(signal.SIGUSR1, lambda *_: say("handled"))
while True:
    try:
        say("solving")
        solver.solve()
    except KeyboardInterrupt:
        time.sleep(0.3)  # A second one would land here.
"""


@pytest.mark.parametrize(
    "last",
    [signal.SIGTERM, pytest.param(signal.SIGKILL, marks=slow)],
    ids=["TERM", "KILL"],
)
def test_a_signal_reaches_a_script_once_and_leaves_no_orphan(project, start, last):
    project.write(solver=ENDLESS)
    Path("script.py").write_text(PRELUDE + SOLVING)
    process = start("run", "--python", "2", "script.py")
    for send in (os.killpg, os.kill):
        for number, answer in [(signal.SIGINT, "solving\n"), (signal.SIGUSR1, "handled\n")]:
            send(process.pid, number)
            assert process.stdout.readline() == answer
            time.sleep(0.05)
    os.killpg(process.pid, signal.SIGTSTP)
    wait_until(lambda: set(members_of(process.pid).values()) == {"T"})
    os.killpg(process.pid, signal.SIGCONT)
    process.send_signal(last)
    assert process.wait(60) == (143 if last == signal.SIGTERM else -last)
    wait_until(lambda: not members_of(process.pid))
    assert process.stdout.read() == ""


def test_sigterm_to_the_group_lets_a_worker_finish_its_step(project, start):
    write_layer(project, "print('stepping'); time.sleep(0.05)")
    process = start("train", "--solver", "solver.prototxt", *WORKER)
    os.killpg(process.pid, signal.SIGTERM)
    process.communicate(timeout=60)
    assert list(Path().glob("run_iter_*.solverstate"))
    assert not members_of(process.pid)


@slow
def test_a_hanging_worker_ends_with_its_killed_host(project, start):
    write_layer(project, "print('hanging'); time.sleep(1000)")
    process = start("train", "--solver", "solver.prototxt", *WORKER)
    process.kill()
    wait_until(lambda: not members_of(process.pid))
