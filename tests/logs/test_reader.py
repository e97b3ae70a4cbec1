import gzip
import math
import re

import pytest

from caffelike import InputError
from caffelike.formats.schema import NetParameter, SolverParameter
from caffelike.logs import Curves, Reader, read_log
from tests import workspace
from tests.logs.made import SOLVER, a_test, display, echoes, line, lines, training

PLAIN = echoes() + a_test(0, accuracy=0.1) + display(0, 2.5) + display(20, 1.5) + display(40, 1)
CORPUS = sorted((workspace.SHARED / "corpus" / "logs").glob("*/*"))


def content(log):
    return [
        [column.tolist() for column in (t.run, t.net, t.iteration, t.seconds, t.rate, t.loss)]
        + [{name: column.tolist() for name, column in t.outputs.items()}]
        for t in (log.train, log.test)
    ]


@pytest.mark.shared
@pytest.mark.parametrize("path", [pytest.param(path, id=path.name) for path in CORPUS])
def test_no_line_of_the_corpus_is_dropped(path):
    text = re.sub(r"\x1b\[\d+m", "", path.read_text("latin-1"))
    losses, tests = [], []
    for words in map(str.split, text.split("\n")):
        if "Iteration" in words and "loss" in words:
            losses.append((int(words[words.index("Iteration") + 1].strip(",")), float(words[-1])))
        elif words[4:6] == ["Test", "score"]:
            tests.append(float(words[-1]))
        elif words[4:7] == ["Test", "net", "output"]:
            tests.append(float(words[words.index("=") + 1]))
    log = read_log(path)
    shown = ~log.train.loss.mask
    rows = zip(log.train.iteration[shown].tolist(), log.train.loss[shown].tolist(), strict=True)
    assert str(list(rows)) == str(losses)
    by_row = zip(*(column.tolist() for column in log.test.outputs.values()), strict=True)
    assert str([value for row in by_row for value in row if value is not None]) == str(tests)
    assert (log.train.seconds >= 0).all() or not len(log.train)

    for run in log.runs:
        assert bool(run.solver) == ("Initializing solver" in text)
        if run.solver:
            assert run.solver.parse(SolverParameter)[0].lr_policy in text
            assert run.train_net.parse(NetParameter)[0].ByteSize() > 100


def each_line(pattern, replacement):
    return lambda text: re.sub(pattern, replacement, text, flags=re.MULTILINE)


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda text: text.replace("\n", "\r\n"), id="Windows line ends"),
        pytest.param(lambda text: text.encode("utf-16"), id="PowerShell"),
        pytest.param(lambda text: text.replace("\nI", "\n\0\0\0\0I"), id="NUL bytes"),
        pytest.param(each_line(r"\] (.*)$", "] \x1b[32m\\1\x1b[0m"), id="colours"),
        pytest.param(each_line("^I0102", "I20240102"), id="a year"),
        pytest.param(each_line("^I", "Iteration 7, loss = 9\nspeed: 0.2s / iter\nI"), id="prints"),
        pytest.param(each_line("^I", "\r 40%|###" + "I"), id="prints with no line end"),
        pytest.param(lambda text: text.replace("\nI", "\nSolving...\nI"), id="Solving alone"),
        pytest.param(each_line(r" \(5 iter/s.*iters\)", ""), id="plain loss"),
        pytest.param(each_line(r"iters\),", "iter), 0.5/90ep,"), id="NVCaffe epochs"),
        pytest.param(each_line("(lr = .*)$", r"\1, m = 0.9, gs = 1"), id="NVCaffe rate"),
        pytest.param(each_line(r"\] (Iter|    T)", r"]     [0.0] \1"), id="NVCaffe 0.17"),
        pytest.param(each_line(r"^(.*\] )((Iter|    T).*\n)", r"\1[0] \2\1[1] \2"), id="Intel"),
        pytest.param(each_line(r"^(.+\n)", r"[0] \1[1] \1"), id="mpirun"),
        pytest.param(each_line("= 0.01", "= 1e-002"), id="Windows exponents"),
        pytest.param(lambda text: text.removesuffix("\n"), id="no last line end"),
    ],
)
def test_forms_of_one_log_read_alike(read, change):
    log = read(change(PLAIN))
    assert log.train.iteration.tolist() == [0, 20, 40]
    assert log.train.loss.tolist() == log.train.outputs["loss"].tolist() == [2.5, 1.5, 1]
    assert log.train.rate.tolist() == [0.01] * 3
    assert log.test.outputs["accuracy"].tolist() == [0.1]
    assert [run.solver.text for run in log.runs] == [SOLVER]


def test_gzip(saved):
    packed = gzip.compress(PLAIN.encode())
    assert read_log(saved(packed, "a.log.gz")).train.loss.tolist() == [2.5, 1.5, 1]
    with pytest.raises(InputError, match="cut short"):
        read_log(saved(packed[:-20], "b.log.gz"))


def test_the_form_of_2014(read):
    log = read(
        lines("Iteration 20, lr = 0.1", "Iteration 20, loss = 2", "Iteration 20, Testing net")
        + lines("Test score #0: 0.25", "Test score #1: 1.5")
    )
    assert (log.train.loss.tolist(), log.test.rate.tolist()) == ([2], [0.1])
    tests = [(curve.kind, curve.value.tolist()) for curve in Curves(log).tests]
    assert tests == [("accuracy", [0.25]), ("loss", [1.5])]


@pytest.mark.parametrize(
    "text", ["nan", "-nan", "-nan(ind)", "1.#QNAN", "-1.#IND", "inf", "1.#INF"]
)
def test_numbers_that_are_not_finite_are_kept(read, text):
    train = read(display(0, 1) + display(20, text) + display(40, 1)).train
    expected = math.inf if "inf" in text.lower() else math.nan
    assert (
        str(train.loss.tolist()) == str(train.outputs["loss"].tolist()) == str([1.0, expected, 1.0])
    )


def test_several_test_nets_are_told_apart(read):
    log = read(a_test(0, 0, accuracy=0.1) + a_test(0, 1, accuracy=0.2) + display(0, 1))
    assert log.test.net.tolist() == [0, 1]
    curves = {curve.title: curve.value.tolist() for curve in Curves(log).tests}
    assert curves == {"test accuracy": [0.1], "test #1 accuracy": [0.2]}


def test_each_element_of_a_vector_has_a_column(read):
    outputs = "#0: a b = 1", "#1: each = 2", "#2: each = 3"
    log = read(
        lines("Iteration 0, Testing net (#0)", *(f"    Test net output {x}" for x in outputs))
        + lines("Iteration 0, loss = 1", *(f"    Train net output {x}" for x in outputs))
        + lines("Iteration 0, lr = 1", "Solving nothing")
    )
    for table in log.train, log.test:
        columns = {name: column.tolist() for name, column in table.outputs.items()}
        assert columns == {"a b": [1], "each[0]": [2], "each[1]": [3]}


@pytest.mark.parametrize(
    ("before", "after", "seconds"),
    [
        ("0102 23:59:50", "0103 00:00:10", 20),
        ("1231 23:59:50", "0101 00:00:10", 20),
        ("20231231 23:59:50", "20240101 00:00:10", 20),
        ("0228 23:59:50", "0229 00:00:10", 20),
        ("0229 23:59:50", "0301 00:00:10", 20),
        ("0228 23:59:50", "0301 00:00:10", 20),
        ("20240228 12:00:00", "20240301 12:00:00", 2 * 86400),
        ("1029 02:59:50", "1029 02:00:10", 20),  # Summer time ends.
    ],
)
def test_time_goes_forward(read, before, after, seconds):
    text = display(0, 1, stamp=f"{before}.000000") + display(20, 1, stamp=f"{after}.000000")
    assert read(text).train.seconds.tolist() == [0, seconds]


def test_a_test_has_the_rate_of_its_own_iteration(read):
    solver = 'base_lr: 1\nlr_policy: "step"\ngamma: 0.5\nstepsize: 10\n'
    body = (
        display(0, 1, 1)
        + a_test(15, x=0)
        + a_test(20, x=0)
        + display(20, 1, 0.25)
        + a_test(30, x=0)
    )
    assert read(echoes(solver) + body).test.rate.tolist() == [0.5, 0.25, 0.125]
    assert read(body).test.rate.tolist() == [None, 0.25, None]
    # A fork's schedule, which the printed rates show not to be Caffe's.
    assert read(echoes(solver.replace("0.5", "0.7")) + body).test.rate.tolist() == [
        None,
        0.25,
        None,
    ]


def test_a_resumed_run_replaces_what_came_after_its_snapshot(read):
    def at(minute):
        return {"stamp": f"0102 10:{minute:02}:00.000000"}

    first = echoes() + display(0, 3) + display(20, 2, **at(1)) + display(40, 9, **at(2))
    crash = line("Check failed: out of memory", level="F") + "*** Check failure stack trace: ***\n"
    second = lines("Resuming from a.solverstate", "Solving net", **at(30))
    log = read(first + crash + second + display(40, 1, **at(30)) + display(60, 0.5, **at(31)))
    assert log.train.loss.tolist() == [3, 2, 9, 1, 0.5]
    assert [run.failure for run in log.runs] == ["Check failed: out of memory", ""]
    assert log.runs[1].resumed_from == "a.solverstate"
    curve = Curves(log).loss
    assert curve.value.tolist() == [3, 2, 1, 0.5]
    assert curve.seconds.tolist() == [0, 60, 120, 180]


def test_a_new_start_replaces_all(read):
    log = read(display(0, 3) + display(20, 2) + display(40, 2) + display(0, 4) + display(20, 1))
    assert log.train.run.tolist() == [0, 0, 0, 1, 1]
    assert Curves(log).loss.value.tolist() == [4, 1]


def test_outputs_across_a_cut_keep_their_own_iteration(read):
    later = display(900, 0.5, stamp="0102 12:00:00.000000").split("\n", 1)[1]
    train = read(line("Iteration 20, loss = 2") + later).train
    assert train.iteration.tolist() == [20, 900]
    assert (train.loss.tolist(), train.outputs["loss"].tolist()) == ([2, None], [None, 0.5])


def test_a_number_that_runs_into_other_text_is_left_out(read):
    log = read(display(0, 2) + line("Iteration 20, loss = 1")[:-1] + "*** Aborted\n")
    assert log.train.loss.tolist() == [2, None]


def test_an_echo_ends_at_its_last_whole_layer(read):
    whole = 'name: "n"\nlayer {\n  name: "a"\n  fork_param {\n    x: 1\n  }\n}\n'
    [run] = read(echoes(train_net=whole + 'layer {\n  name: "b"\n  ty\n')).runs
    assert (run.train_net.text, run.train_net.is_whole) == (whole, False)
    assert [field.name for field in run.train_net.parse(NetParameter)[1]] == ["fork_param"]


def test_the_inner_net_of_a_recurrent_layer_is_not_the_train_net(read):
    inner = line("Initializing net from parameters: ") + 'name: "unrolled"\n'
    [run] = read(echoes(train_net=f'name: "outer"\n{inner}')).runs
    assert run.train_net.text == 'name: "outer"\n'


def test_a_name_cannot_pose_as_a_line(read):
    forged = line("Iteration 5, loss = 99").strip()
    text = echoes(train_net=f'name: "{forged}"\n') + line(f"Setting up {forged}") + display(0, 1)
    assert read(text).train.loss.tolist() == [1]


def test_the_size_of_blocks_does_not_matter(saved, monkeypatch):
    path = saved(PLAIN + a_test(50, accuracy=0.5) + training(1, start=60, end=200) + PLAIN)
    whole = read_log(path)
    for size in 50, 333:
        monkeypatch.setattr("caffelike.logs.cleaning.BLOCK_BYTES", size)
        in_parts = read_log(path)
        assert (content(in_parts), in_parts.runs) == (content(whole), whole.runs)
    assert max(len(train) for train, _ in Reader(path)) <= 3


@pytest.mark.parametrize(
    "text", ["", "epoch 1, loss = 0.5\n", "I0102 10:00:00.000000  1 server.cc:5] Started\n"]
)
def test_a_file_with_no_caffe_lines_is_refused(read, text):
    with pytest.raises(InputError, match="not a Caffe log"):
        read(text)
