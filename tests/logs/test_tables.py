"""Runs of other programs, as tables and TensorBoard's events."""

import json
import os
from pathlib import Path

import pytest

from caffelike import InputError
from caffelike.logs import Curves, compare, read_log
from tests.logs.made import a_test, display, training

CSV = "step,loss,val_acc,lr\n0,2.303,0.1,0.01\n500,1.25,,0.01\n1000,0.5,0.875,0.001\n"
ROWS = [
    {"step": 0, "loss": 2.303, "val_acc": 0.1, "lr": 0.01},
    {"step": 500, "loss": 1.25, "val_acc": None, "lr": 0.01},
    {"step": 1000, "loss": 0.5, "val_acc": 0.875, "lr": 0.001},
]
EUROPEAN = CSV.replace(",", ";").replace(".", ",")
HEADER, *LINES = CSV.splitlines(keepends=True)


def points(curve):
    return dict(zip(curve.iteration.tolist(), curve.value.tolist(), strict=True))


def assert_is_whole(log):
    curves = Curves(log)
    assert points(curves.loss) == {0: 2.303, 500: 1.25, 1000: 0.5}
    assert points(curves.rate) == {0: 0.01, 500: 0.01, 1000: 0.001}
    assert [(c.kind, points(c)) for c in curves.tests] == [("accuracy", {0: 0.1, 1000: 0.875})]
    assert not log.read_errors


def in_json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


FORMS = {
    "plain": CSV,
    "semicolons and decimal commas": EUROPEAN,
    "thousands": EUROPEAN.replace("1000", "1.000"),
    "quoted thousands": CSV.replace("1000", '"1,000"'),
    "tabs in UTF-16": CSV.replace(",", "\t").encode("utf-16"),
    "BOM and CRLF": "\ufeff" + CSV.replace("\n", "\r\n"),
    "title": "Run 7, by step, of 2024\n\nsep=,\n" + CSV + ",,,\n",
    "spaces": CSV.replace(",,", ",-,").replace(",", "   "),
    "other headings": "Iteration, Train Loss, Test Accuracy (%), learning_rate\n"
    + "".join(LINES).replace("0.1,", "10,").replace("0.875", "87.5"),
    "slashes": "global_step,Loss/train,Accuracy/val,train/lr\n" + "".join(LINES),
    "percent signs": CSV.replace("0.1,", "10%,").replace("0.875", "87.5 %"),
    "pandas": ",".join(["", HEADER]) + "".join(f"7,{x}" for x in LINES).replace(",,", ",NaN,"),
    "tensors": CSV.replace("1.25", '"tensor(1.2500, grad_fn=<NllLossBackward0>)"'),
    "newest first": HEADER + "".join(LINES[::-1]),
    "appended header": CSV.replace("500,", HEADER + "500,"),
    "appended header in another order": HEADER
    + "".join(LINES[:2])
    + "step,lr,loss,val_acc\n1000,0.001,0.5,0.875\n",
    "Markdown": (HEADER + "---,--:,:-:,---\n" + "".join(LINES)).replace(",", " | "),
    "camel case": "globalStep,trainLoss,valAcc,learningRate\n" + "".join(LINES),
    "joined words": "step,trainloss,valacc,lr\n" + "".join(LINES),
    "phases in brackets": "step,loss (train),accuracy (testing),lr\n" + "".join(LINES),
    "a loss of another name": CSV.replace("loss", "ce_loss"),
    "nan in a test's own row": CSV.replace(",0.875,", ",nan,") + "1000,nan,0.875,nan\n",
    "lists of one": in_json_lines(row | {"loss": [row["loss"]], "lr": [row["lr"]]} for row in ROWS),
    "the run's mean in a last row": in_json_lines([*ROWS, {"step": 1000, "train_loss": 1.3}]),
    "JSON lines": in_json_lines(ROWS),
    "JSON lines from an old Mac": in_json_lines(ROWS).replace("\n", "\r"),
    "JSON rows": json.dumps(ROWS, indent=1),
    "JSON columns": json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}),
    "JSON columns under their phase": json.dumps(
        {
            "name": "run 7",
            "train": {key: [row[key] for row in ROWS] for key in ("step", "loss", "lr")},
            "val": {"step": [0, 1000], "acc": [0.1, 0.875], "note": "centre crop"},
        }
    ),
    "a row for each value": in_json_lines(
        {"step": row["step"], "tag": key, "value": row[key]} for row in ROWS for key in [*row][1:]
    ),
    "a row for each phase": in_json_lines(
        [
            {"mode": "train", "iter": row["step"], "loss": row["loss"], "lr": row["lr"]}
            for row in ROWS
        ]
        + [{"mode": "val", "iter": row["step"], "acc": row["val_acc"]} for row in ROWS]
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_one_table_read_alike(read, form):
    assert_is_whole(read(FORMS[form]))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CSV.replace("1.25", "1,25"), "more cells than the header"),
        ("step;loss\n0;2,303\n10;1,250\n", "decimal mark or a thousands separator"),
        ("step,loss,loss\n0,1,2\n", "two columns are headed 'loss'"),
        ("step,cost\n0,1\n", "--column loss=NAME"),
        ("n,loss\n0,1\n", "--column iteration=NAME"),
        ("step,loss\n0.5,1\n", "is not an iteration number"),
        ("run,step,loss\na,0,2\nb,0,3\na,9,1\nb,9,2\n", "several values of train loss"),
        ("step,part,loss\n0,fit,2\n0,check,3\n", "--column phase=NAME"),
        ("step loss val_acc lr\n0 2 0.1 0.01\n9 1     0.01\n", "spaces do not show"),
        ("epoch,loss\n1,1\n", "--epoch-size"),
        ("epoch,step,loss\n1,0,1\n1,5,1\n2,0,1\n", "--epoch-size"),
    ],
)
def test_an_unclear_table_is_refused_with_the_cause(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


@pytest.mark.parametrize(
    ("text", "first", "iterations"),
    [
        ("epoch,loss\n1,3\n2,2\n", None, [100, 200]),
        ("epoch,loss\n0,3\n0.5,2\n", None, [0, 50]),
        ("epoch,loss\n0,3\n1,2\n", 0, [100, 200]),
        ("epoch,loss\n0,3\n1,2\n", 1, [0, 100]),
        ("epoch,step,loss\n1,0,3\n1,50,2\n2,0,1\n", None, [0, 50, 100]),
        ("epoch,batch,loss\n1,64,3\n2,64,2\n", None, [100, 200]),
        ("epoch,step,loss\n0,0,3\n0,50,2\n1,100,1\n", None, [0, 50, 100]),
    ],
)
def test_epochs_become_iterations(saved, text, first, iterations):
    log = read_log(saved(text), epoch_size=100, first_epoch=first)
    assert log.train.iteration.tolist() == iterations


def test_epoch_0_may_be_the_start_or_the_first_epoch(saved):
    with pytest.raises(InputError, match="--first-epoch"):
        read_log(saved("epoch,loss\n0,3\n1,2\n"), epoch_size=100)


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="pipes have no names here")
def test_a_table_may_come_from_a_pipe():
    reading, writing = os.pipe()
    with open(reading), open(writing, "w") as pipe:
        pipe.write(CSV)
        pipe.close()
        assert_is_whole(read_log(f"/dev/fd/{reading}"))


def test_a_table_that_starts_again_keeps_the_later_rows(read):
    log = read("step,loss\n0,3\n10,2\n20,9\n30,9\n20,1\n")
    assert points(Curves(log).loss) == {0: 3, 10: 2, 20: 1}
    log = read("step,loss\n0,3\n10,2\n20,9\n30,9\n15,1\n")
    assert points(Curves(log).loss) == {0: 3, 10: 2, 15: 1}


def test_a_test_that_counts_its_own_batches_ends_its_epoch(saved):
    text = (
        "mode,epoch,iter,loss\ntrain,1,50,3\nval,1,7,2.5\ntrain,1,99,2\ntrain,2,50,1\nval,2,50,2\n"
    )
    log = read_log(saved(text), epoch_size=100)
    assert (log.train.iteration.tolist(), log.test.iteration.tolist()) == (
        [50, 99, 150],
        [100, 150],
    )


def test_validation_and_test_stay_apart(saved):
    path = saved("step,loss,val_acc,test_acc\n9,1,0.5,0.25\n")
    for columns, expected in ({}, [0.5, 0.25]), ({"val_acc": "test_acc"}, [0.25]):
        assert read_log(path, columns=columns).test.outputs["acc"].tolist() == expected


def test_an_error_is_not_compared_with_an_accuracy(read):
    errors = (
        CSV.replace("val_acc", "val_top1_err").replace("0.1,", "0.9,").replace("0.875", "0.125")
    )
    result = compare(read(CSV), read(errors))
    assert result.consistent
    assert "not compared, since only B has it: test top1_err" in result.notes


def test_losses_that_end_in_empty_cells_leave_no_verdict(read):
    assert compare(read(CSV), read(CSV + "1500,,0.9,\n")).consistent
    with pytest.raises(InputError, match="the loss is empty after iteration 1000"):
        compare(read(CSV), read(CSV + "1500,,,0.001\n2000,,,0.001\n"))


@pytest.mark.parametrize(
    ("heading", "times", "seconds"),
    [
        ("Time (s)", [1, 2, 4, 5], [1, 2, 4, 5]),
        ("timestamp", [1.7e12 + 1000 * x for x in (1, 2, 4, 5)], [0, 1, 3, 4]),
        ("Time (min)", [1, 2, 4, 5], [None] * 4),
        ("time", [0.5, 0.3, 0.4, 0.2], [None] * 4),
    ],
)
def test_only_elapsed_seconds_are_seconds(read, heading, times, seconds):
    rows = "".join(f"{step},1,{time}\n" for step, time in enumerate(times))
    assert read(f"step,loss,{heading}\n{rows}").train.seconds.tolist() == seconds


def as_table(read, log, header="step,loss", shift=0):
    rows = points(Curves(read(log)).loss).items()
    return header + "\n" + "".join(f"{at + shift},{loss}\n" for at, loss in rows)


def test_diff_judges_a_table_as_it_would_the_log(project, saved, read):
    a = saved(training(1))
    for speed, code in (1, 0), (0.1, 1):
        b = saved(as_table(read, training(2, speed=speed), "n,cost", shift=1))
        result = project.command("diff", a, b, "--column", "iteration=n", "--column", "loss=cost")
        assert result.code == code
    typo = project.command("diff", a, saved(as_table(read, training(2))), "--column", "lr=los")
    assert (typo.code, "no table has 'los'; did you mean 'loss'?" in typo.log) == (2, True)


def test_a_cell_that_is_no_number_leaves_no_verdict(read):
    with pytest.raises(InputError, match=r"cannot be read: 1, such as .*#VALUE!"):
        compare(read(CSV), read(CSV.replace("1.25", "#VALUE!")))


def test_a_table_may_count_steps_from_1(read):
    log = read("".join(display(at, 1, 1 - at / 1000) for at in range(0, 900, 20)))

    def port(power):
        rows = (f"{at},1,{(1 - (at - 1) / 1000) ** power}\n" for at in range(20, 900, 20))
        return read("step,loss,lr\n" + "".join(rows))

    assert compare(log, port(1)).consistent
    assert compare(log, port(2)).findings[0].subject == "rate"


def test_a_tables_running_mean_is_no_larger_batch(read):
    smooth = read(as_table(read, training(1, 5, noise=0.01)))
    assert compare(read(training(2, 5, noise=0.1)), smooth).consistent


@pytest.mark.parametrize(("flags", "ending"), [([], "train"), (["--json"], "json")])
def test_our_own_tables_read_back(project, saved, flags, ending):
    tests = a_test(20, 0, accuracy=0.5, loss=2) + a_test(20, 1, accuracy=0.25)
    log = saved(display(0, 3, output=4) + tests + display(20, "nan"), "a")
    project.command("parse-log", log, ".", *flags)
    ours, theirs = Curves(read_log(log)), Curves(read_log(f"a.{ending}"))
    assert str(points(theirs.loss)) == str(points(ours.loss))
    assert {c.title: points(c) for c in theirs.tests} == {c.title: points(c) for c in ours.tests}


def test_parse_log_and_plot_take_a_table(project, saved):
    assert project.command("parse-log", saved(EUROPEAN, "a.csv"), "out").code == 0
    assert project.bytes_of("out/a.csv.train").splitlines()[:2] == [
        b"NumIters,Seconds,LearningRate,loss",
        b"0,,0.01,2.303",
    ]
    assert project.command("plot", "a.csv", "-o", "a.svg").code == 0


def test_train_writes_events_that_agree_with_its_log(project, saved):
    pytest.importorskip("tensorboard")
    project.train("--tensorboard", "board", max_iter=9, base_lr=0.5)
    log = saved(project.train("--tensorboard", "board", test_iter=2, test_interval=2))
    ours, board = Curves(read_log(log)), Curves(read_log("board"))
    for x, y in zip([ours.loss, *ours.tests], [board.loss, *board.tests], strict=True):
        assert points(y) == pytest.approx(points(x), rel=1e-5)
    assert points(board.rate) == pytest.approx(dict.fromkeys(range(4), 0.01))
    assert project.command("diff", log, "board").code == 0

    newest = max(Path("board").iterdir())
    newest.write_bytes(newest.read_bytes()[:-5])
    assert project.command("diff", log, newest).code == 2


def test_events_go_only_to_a_folder_that_can_be_written(project):
    pytest.importorskip("tensorboard")
    assert "UTF-8" in project.refusal("--tensorboard", "caf\udce9")
    assert "File exists" in project.refusal("--tensorboard", "net.prototxt")


def test_torchs_events_are_read(tmp_path):
    board = pytest.importorskip("torch.utils.tensorboard")
    with board.SummaryWriter(tmp_path) as writer:
        for step, loss in (0, 2.5), (10, 1.5):
            writer.add_scalars("Loss", {"train": loss, "val": loss + 1}, step)
            writer.add_scalar("Accuracy/test", step / 16, step, new_style=True)
            writer.add_text("note", "text", step)
    curves = Curves(read_log(tmp_path))
    assert points(curves.loss) == {0: 2.5, 10: 1.5}
    tests = {curve.kind: points(curve) for curve in curves.tests}
    assert tests == {"loss": {0: 3.5, 10: 2.5}, "accuracy": {0: 0, 10: 0.625}}
