import csv
import json
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from caffelike import InputError
from caffelike.formats import binary
from caffelike.formats.schema import LayerParameter
from caffelike.logs import compare, plot_comparison, plot_logs, read_log, save_plot
from caffelike.logs.plot import running_mean
from tests import nets, workspace
from tests.logs.made import NET, SOLVER, a_test, display, echo, echoes, line, lines, training

LOG = (
    echoes(train_net=echo(NET), test_net=echo(NET))
    + a_test(0, accuracy=0.25, loss=2)
    + display(0, 2.5, stamp="0102 10:00:01.500000")
    + display(20, "-nan", 0.001, stamp="0102 10:00:03.000000")
    + line("Iteration 40, loss = 1", stamp="0102 10:00:04.000000")
)


def table(path, **options):
    with open(path, newline="") as file:
        return list(csv.reader(file, **options))


def test_parse_log_writes_caffes_columns(project, saved):
    assert project.command("parse_log", saved(LOG, "a.log"), "out").code == 0
    assert table("out/a.log.train") == [
        ["NumIters", "Seconds", "LearningRate", "loss"],
        ["0", "1.500000", "0.01", "2.5"],
        ["20", "3.000000", "0.001", "nan"],
        ["40", "4.000000", "", "1"],
    ]
    assert table("out/a.log.test") == [
        ["NumIters", "Seconds", "LearningRate", "accuracy", "loss"],
        ["0", "0.000000", "0.01", "0.25", "2"],
    ]


def test_what_caffes_columns_would_lose_comes_after_them(project, saved):
    text = a_test(0, 0, x=1) + a_test(0, 1, y=2) + display(0, 2, output=3)
    project.command("parse-log", saved(text, "a"), ".", "--delimiter", r"\t")
    train, test = ([row[3:] for row in table(f"a.{x}", delimiter="\t")] for x in ("train", "test"))
    assert train == [["loss", "SolverLoss"], ["3", "2"]]
    assert test == [["x", "y", "TestNet"], ["1", "", "0"], ["", "2", "1"]]


def test_parse_log_as_json(project, saved):
    project.command("parse-log", "--json", saved(LOG, "a"), ".")
    found = json.loads(project.bytes_of("a.json"), parse_constant=pytest.fail)
    assert [row["loss"] for row in found["train"]] == [2.5, "nan", 1]
    assert found["test"][0]["outputs"] == {"accuracy": 0.25, "loss": 2}
    assert found["runs"][0]["train_net"] == echo(NET)


def test_the_recovered_files_train_the_same_run(project, saved):
    first = saved(project.train(test_iter=2, test_interval=2), "a.log")
    for name in "net.prototxt", "solver.prototxt":
        Path(name).unlink()
    assert project.command("parse-log", first, "found", "--prototxt").code == 0
    second = saved(project.command("train", "--solver", "found/a.log.solver.prototxt").log)
    a, b = read_log(first), read_log(second)
    assert a.train.loss.tolist() == b.train.loss.tolist()
    assert a.test.outputs["loss"].tolist() == b.test.outputs["loss"].tolist()
    assert project.command("diff", first, second).code == 0


@pytest.mark.caffe
def test_our_run_against_real_caffes(project, saved):
    project.write(
        nets.data("sample/train_lmdb", 16, "scale: 0.004")
        + nets.dense("hidden", "data", 16)
        + nets.in_place("ReLU", "hidden")
        + nets.classify("hidden", 10),
        project.SOLVER.replace("max_iter: 4", "max_iter: 100 momentum: 0.9")
        + " test_iter: 5 test_interval: 50",
    )
    real = workspace.run_caffe(project.folder, ["train", "-solver", "solver.prototxt"])
    Path("run_iter_100.caffemodel").rename("real.caffemodel")
    result = project.command("diff", saved(real), saved(project.train()))
    assert result.code == 0
    assert "the same in solver, train net, test net" in result.printed
    assert "in lockstep from iteration 0" in result.printed
    assert project.command("diff", "real.caffemodel", "run_iter_100.caffemodel").code == 0

    def without_echo(text):
        return saved(text[text.index("Optimization") :])

    for fields, code in ({"random_seed": 6}, 0), ({"momentum": 0, "random_seed": 6}, 1):
        ours = without_echo(project.train(**fields))
        assert project.command("diff", without_echo(real), ours).code == code


def test_diff_opens_with_verdict_iteration_and_cause(project, saved):
    a, b = saved(training(1)), saved(training(1).replace("lr = 0.01", "lr = 0.1"))
    result = project.command("diff", a, b, "--plot", "d.png")
    assert result.code == 1
    cause = "base_lr is 0.01 in A, 0.1 in B"
    opening = ["DIFFERENT", "First difference: iteration 0", f"Likely cause: {cause}"]
    assert result.printed.splitlines()[:3] == opening
    assert project.bytes_of("d.png").startswith(b"\x89PNG")
    found = json.loads(project.command("diff", "-json", a, b).printed)
    assert (found["verdict"], found["first_iteration"], found["cause"]) == ("different", 0, cause)
    assert project.command("diff", a, b, "--rate-tolerance", 10).code == 0


@pytest.mark.parametrize(
    "arguments",
    [
        *(
            ["missing"],
            ["net.prototxt"],
            ["."],
            ["x.caffemodel"],
            ["x.solverstate"],
            ["a", "--sigmas", "nan"],
        ),
        *(["a", "--plot", "no/such.png"], ["a", "--plot", "d.gif"], ["a", "--reference", "no"]),
        ["a", "--weight-tolerance", "1"],
    ],
)
def test_trouble_in_diff_exits_2(project, saved, arguments):
    result = project.command("diff", saved(training(1, end=40), "a"), *arguments)
    assert (result.code, result.printed) == (2, "")


def model(path, **layers):
    listed = (
        (LayerParameter(name=name), [(np.array(values, np.float32), None) for values in arrays])
        for name, arrays in layers.items()
    )
    Path(path).write_bytes(b"".join(binary.model_chunks("net", listed)))
    return path


def test_weights_are_compared_layer_by_layer(project):
    a = model("a.caffemodel", same=[[1, 2]], moved=[[3, 4]], wide=[[1]], bad=[[1]], old=[[1]])
    b = model("b.caffemodel", same=[[[[[1, 2]]]]], moved=[[3, 3]], wide=[[1, 1]], bad=[[np.nan]])
    assert project.command("diff", a, a).code == 0
    result = project.command("diff", a, b, "--json")
    assert result.code == 1
    found = [(x["same"], x["distance"], x["note"]) for x in json.loads(result.printed)["blobs"]]
    assert found == [
        (True, 0, ""),
        (False, pytest.approx(1 / 5), ""),
        (False, None, "is 2 in B"),
        (False, None, "nan or inf in B"),
        (False, None, "only in A"),
    ]
    assert 'First difference: layer "moved"' in project.command("diff", a, b).printed
    assert "3 of 5" in project.command("diff", a, b, "--weight-tolerance", 0.3).printed


def test_nan_in_both_models_is_no_agreement(project):
    a = model("a.caffemodel", sound=[[1]], diverged=[[np.nan, 2]])
    result = project.command("diff", a, model("b.caffemodel", sound=[[1]], diverged=[[np.nan, 2]]))
    assert (result.code, '"diverged", blob 0: nan in A and B' in result.last_line) == (2, True)
    result = project.command("diff", a, model("c.caffemodel", sound=[[2]], diverged=[[np.nan, 2]]))
    assert (result.code, "nan in A and B" in result.printed) == (1, True)


def test_plot_has_a_panel_for_each_quantity_and_a_line_for_each_run(read):
    logs = [read(a_test(0, accuracy=x) + display(0, 2) + display(20, x)) for x in (0.25, 0.5)]
    axes = {axes.get_title(): axes for axes in plot_logs(logs).axes}
    assert list(axes) == ["train loss", "test accuracy", "learning rate"]
    drawn = [curve.get_xydata().tolist() for curve in axes["train loss"].lines]
    assert drawn == [[[0, 2], [20, 0.25]], [[0, 2], [20, 0.5]]]
    by_time = plot_logs([read(LOG)], x="time").axes[0]
    assert (by_time.get_xlabel(), by_time.lines[0].get_xdata().tolist()) == ("seconds", [1.5, 3, 4])


def test_a_gap_is_shaded_in_a_panel_that_is_not_named_after_its_output(read):
    def run(score):
        steps = range(0, 1000, 50)
        return read("".join(a_test(at, acc=score) + display(at, 2) for at in steps))

    figure = plot_comparison(compare(run(0.9), run(0.2)))
    assert [axes.get_title() for axes in figure.axes if axes.patches] == ["test accuracy"]


def test_a_panel_has_one_smoothing_or_says_otherwise(read):
    short, long = training(1, 1, end=200), training(1, 1, end=600)
    axes = plot_logs([read(short), read(long)]).axes[0]
    assert axes.lines[1].get_ydata()[:150].tolist() == axes.lines[3].get_ydata()[:150].tolist()
    assert axes.get_legend() is None
    averaged = echoes(SOLVER + "average_loss: 10\n") + training(1, 4)
    legend = plot_logs([read(short), read(averaged)]).axes[0].get_legend()
    assert [text.get_text() for text in legend.get_texts()] == [
        "mean of 5 displays at display 1",
        "mean of 5 displays at display 4; average_loss 10",
    ]


def test_smoothing_is_a_centred_mean():
    assert running_mean(np.array([9.0, 3, 0, 6, 3]), 3).tolist() == [9, 4, 3, 3, 3]


def test_names_stay_text(project, saved):
    names = ["=cmd()", "@x;+y", "$\\frac{$", "acc\x1bc\u2028DIFFERENT", "_精度"]
    text = display(0, 1) + a_test(20, **dict.fromkeys(names, 0.5))
    path = saved(text, "_$\\x$\nDIFFERENT")
    project.command("parse-log", path, "out")
    header = table(f"out/{path.name}.test")[0][3:]
    assert header == ["'=cmd()", "'@x;'+y", "$\\frac{$", "acc\\x1bc\\u2028DIFFERENT", "_精度"]
    report = project.command("diff", path, path).printed
    assert not [text for text in report.splitlines() if text.startswith("DIFF") or "\x1b" in text]
    assert project.command("plot", path, "-o", "p.svg", "--title", "$\\y$").code == 0
    assert b"<svg" in project.bytes_of("p.svg")


def test_no_output_destroys_a_file(project, saved):
    log, mine = saved(LOG, "a"), saved("mine", "a.train")
    assert "Moved the existing" in project.command("parse-log", log, ".").log
    assert project.bytes_of("a.train.bak1") == b"mine"
    project.command("parse-log", log, ".", "--overwrite")
    assert (mine.exists(), Path("a.train.bak2").exists()) == (True, False)
    named_as_picture = saved(LOG, "a.png")
    assert project.command("plot", named_as_picture, "-o", "a.png", "--overwrite").code == 1
    assert named_as_picture.read_text() == LOG


def test_a_refused_log_leaves_no_table(project):
    result = project.command("parse-log", "net.prototxt", "out")
    assert (result.code, Path("out").exists()) == (1, False)
    assert "not a Caffe log" in result.last_line


def test_reading_needs_neither_torch_nor_matplotlib(saved, tmp_path):
    path = str(saved(LOG))
    script = (
        f"import sys; from caffelike.cli.main import run; run(['diff', {path!r}, {path!r}]); "
        f"run(['parse-log', {path!r}, {str(tmp_path)!r}]); "
        "sys.exit(len({'torch', 'matplotlib'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=workspace.ROOT, capture_output=True)
    assert (done.returncode, done.stdout[:10]) == (0, b"CONSISTENT")


VALID = LOG + lines("Resuming from x") + training(1, start=40, end=240) + a_test(260, accuracy=1)
TOKENS = re.findall(r"[\w.]+|.|\n", VALID)
PIECES = ["", "0", "-1", "1e308", "-1e308", "nan", "inf", "9" * 30, "1e-320", "{", "}", '"', "\n"]
PIECES += ["\0", "\x1b[", "[1] ", "layers", "poly", "step", "1231", "0229", "99", "F0102", "é"]
edits = st.lists(
    st.tuples(
        st.integers(0, len(TOKENS) - 1), st.sampled_from([0, 1, 1, 1, 40]), st.sampled_from(PIECES)
    ),
    max_size=12,
)


def mutated(changes):
    tokens = list(TOKENS)
    for at, length, piece in changes:
        tokens[at : at + length] = [piece]
    return "".join(tokens)


FIXTURES_ARE_SHARED = [HealthCheck.function_scoped_fixture]


@pytest.mark.slow
@pytest.mark.filterwarnings("error::RuntimeWarning")
@settings(suppress_health_check=FIXTURES_ARE_SHARED, max_examples=40)
@given(edits)
def test_a_damaged_log_gives_a_result_or_our_error(project, saved, changes):
    valid, path = saved(VALID, "valid"), saved(mutated(changes), "damaged")
    for flag in "--json", "--prototxt":
        assert project.command("parse-log", path, "out", flag, "--overwrite").code in (0, 1)
    assert project.command("diff", valid, path).code in (0, 1, 2, 5)
    assert project.command("diff", path, path, "--json").code in (0, 2, 5)


@pytest.mark.slow
@settings(suppress_health_check=FIXTURES_ARE_SHARED, max_examples=3)
@given(edits)
def test_a_damaged_log_is_drawn_or_refused(saved, tmp_path, changes):
    with suppress(InputError):
        figure = plot_logs([read_log(saved(mutated(changes)))])
        save_plot(figure, tmp_path / "p.png", overwrite=True)
        assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_diff_holds_a_log_against_its_files(project, saved):
    solver = re.sub(r"(?m)^(test_\w+|net): .*\n", "", SOLVER + "\n") + 'net: "net.prototxt"\n'
    Path("solver.prototxt").write_text(solver)
    Path("net.prototxt").write_text(NET)
    log = saved(echoes(solver=solver, train_net=echo(NET)) + display(0, 2.5))
    for pair in (log, "solver.prototxt"), ("solver.prototxt", log), (log, "net.prototxt"):
        assert project.command("diff", *pair).code == 0
    Path("net.prototxt").write_text(re.sub(r"num_output: \d+", "num_output: 77", NET))
    for file in "solver.prototxt", "net.prototxt":
        result = project.command("diff", file, log)
        assert (result.code, "num_output is 77 in A" in result.printed) == (1, True)
    Path("net.prototxt").unlink()
    assert project.command("diff", log, "solver.prototxt").code == 2
    bare = project.command("diff", saved(display(0, 2.5), "bare.log"), "solver.prototxt")
    assert (bare.code, "does not show its solver" in bare.last_line) == (2, True)


def test_diff_takes_the_chosen_run(project, saved):
    first, second = (
        echoes() + "".join(display(i, level / (i + 10)) for i in range(0, 200, 10))
        for level in (20, 900)
    )
    both, one = saved(first + second, "both.log"), saved(first, "one.log")
    assert project.command("diff", both, one).code == 1
    assert project.command("diff", both, one, "--run-a", "1").code == 0
    assert project.command("diff", both, both, "--run-b", "1").code == 1
    assert "has no run 3" in project.command("diff", both, one, "--run-a", "3").last_line
