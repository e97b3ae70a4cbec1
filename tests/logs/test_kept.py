"""Logs as people really keep them, and what cannot be read of them."""

import json
import re
import textwrap
from itertools import chain, count

import pytest

from caffelike import InputError
from caffelike.logs import compare, plot_logs
from tests.logs.made import NET, SOLVER, a_test, display, echo, echoes, line, lines, training

BODY = a_test(0, accuracy=0.125) + display(0, 2.30259) + display(20, 1.75431) + display(40, 1.20876)
LOG = echoes(SOLVER, echo(NET)) + BODY
OTHER = LOG.replace("momentum: 0.9", "momentum: 0.5")


def assert_is_whole(log):
    assert log.train.iteration.tolist() == [0, 20, 40]
    losses = [2.30259, 1.75431, 1.20876]
    assert log.train.loss.tolist() == log.train.outputs["loss"].tolist() == losses
    assert log.train.rate.tolist() == [0.01] * 3
    assert log.test.outputs["accuracy"].tolist() == [0.125]
    assert [(run.solver.text, run.train_net.text) for run in log.runs] == [(SOLVER, echo(NET))]
    assert (log.runs[0].solver.is_whole, log.runs[0].train_net.is_whole) == (True, True)
    assert not log.read_errors


def behind(prefix, text=LOG):
    return "".join(prefix.format(n=n) + x for n, x in enumerate(text.splitlines(keepends=True)))


@pytest.mark.parametrize(
    "prefix",
    [
        "train_1  | ",
        "2024-01-02T03:04:05.{n:09}Z ",
        "2024-01-02T03:04:05.{n:09}Z stderr F ",
        " 0: ",
        "[1,0]<stderr>:",
        "[rank0]:",
        "Jan  2 03:04:05 node7 caffe[311]: ",
        "2024-01-02 03:04:05,{n:03} - INFO - ",
        "{n:6}\t",
        "\x1b[36m(pid=311)\x1b[0m ",
    ],
)
def test_an_outer_prefix_hides_nothing(read, prefix):
    log = read(behind(prefix))
    assert_is_whole(log)
    assert not log.warnings


def records(key, end=""):
    return [{"time": "2024-01-02", key: x + end, "stream": "stderr"} for x in LOG.splitlines()]


def notebook(indent):
    pieces = textwrap.wrap(LOG.replace("\n", "|"), 333, drop_whitespace=False)
    texts = (piece.replace("|", "\n").splitlines(keepends=True) for piece in pieces)
    outputs = [{"name": "stderr", "output_type": "stream", "text": text} for text in texts]
    cell = {"cell_type": "code", "outputs": outputs, "source": [display(60, 9)]}
    return json.dumps({"cells": [cell], "nbformat": 4}, indent=indent)


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("\n".join(map(json.dumps, records("log", "\n"))), id="docker"),
        pytest.param("\n".join(json.dumps({"a": x}) for x in records("MESSAGE")), id="nested"),
        pytest.param(json.dumps(records("textPayload"), indent=2), id="array"),
        pytest.param(json.dumps({"events": records("message")}, indent=2), id="document"),
        pytest.param(notebook(1), id="notebook"),
        pytest.param(notebook(None), id="notebook on one line"),
        pytest.param('{"lr": 0.1, "note": "a print"}\n' + LOG, id="a print in JSON"),
    ],
)
def test_a_log_inside_json(read, text):
    assert_is_whole(read(text))


def folded(text, width, finish=str):
    rows = text.splitlines()
    return "".join(
        finish(x[at : at + width]) + "\n" for x in rows for at in range(0, len(x), width)
    )


@pytest.mark.parametrize("width", range(56, 96))
def test_a_console_may_fold_a_line_anywhere(read, width):
    assert_is_whole(read(folded(LOG, width)))
    assert_is_whole(read(folded(LOG, width, str.rstrip).replace("\n", "\r\n")))


def test_a_longer_line_elsewhere_does_not_hide_the_edge(read):
    assert_is_whole(read(line("A note " * 20) + folded(LOG, 80)))


def test_a_stray_number_is_not_taken_for_the_rest_of_a_line(read):
    assert_is_whole(read(LOG.replace("lr = 0.01\n", "lr = 0.01\n5\n")))


GLOG = re.compile(r"^I0102 .*?\] ", re.MULTILINE)


@pytest.mark.parametrize("prefix", ["", "1500000000  INFO: solver.cpp : line 218 : ", "[INFO] "])
def test_a_log_without_glog_has_its_numbers_but_no_times(read, prefix):
    log = read(GLOG.sub(prefix, LOG))
    assert_is_whole(log)
    assert log.train.seconds.tolist() == [None] * 3
    with pytest.raises(InputError, match="has no time stamps"):
        plot_logs([log], x="time")


def test_a_crash_shows_without_glog(read):
    log = read(GLOG.sub("", LOG) + "Check failed: out of memory\n")
    assert log.runs[0].failure == "Check failed: out of memory"


def test_without_times_outputs_across_a_cut_are_left_out(read):
    later = display(900, 0.5).split("\n", 1)[1]
    log = read(GLOG.sub("", display(0, 3) + line("Iteration 20, loss = 2") + later))
    assert log.train.outputs["loss"].tolist() == [3, None]
    assert log.warnings == ["1 outputs with no iteration line are left out"]


@pytest.mark.parametrize("prefix", [r"\g<0>", ""])
@pytest.mark.parametrize("name", ["n" * length for length in range(1, 32, 3)])
def test_glogs_cut_is_found_whatever_follows_the_echo(read, prefix, name):
    layer = 'layer {\n  name: "a"\n  top: "b"\n}\n'
    message = line("Initializing net from parameters: ") + f'name: "{name}"\n' + layer * 1000
    text = message[:29_998] + "\n" + "A print of some length\n" * 9 + BODY
    [run] = read(GLOG.sub(prefix, text)).runs
    assert (run.train_net.is_whole, run.train_net.damage) == (False, "")
    assert run.train_net.text.count("layer") > 900


def test_an_echo_with_text_after_each_line_is_not_passed_over(read):
    assert verdict(read, echoes().replace("\n", " [pid 3]\n") + BODY, echoes() + BODY) == "none"


@pytest.mark.parametrize("width", range(76, 92))
def test_fold_counts_colour_codes_as_text(read, width):
    coloured = re.sub(r"\] (.*(?:Iteration|output).*)", "] \x1b[32m\\1\x1b[0m", LOG)
    assert_is_whole(read(folded(coloured, width)))


@pytest.mark.parametrize("prefix", ["0: ", "2024-01-02T03:04:05.{n}Z 0: "])
def test_an_outer_prefix_spans_blocks_and_a_rank_may_join_late(read, monkeypatch, prefix):
    monkeypatch.setattr("caffelike.logs.cleaning.BLOCK_BYTES", 5000)
    late = display(2020, 1) + display(2040, 1) + display(2060, 1)
    ranks = behind(prefix, late), behind(prefix.replace("0: ", "1: "), late.replace("= 1", "= 9"))
    mixed = chain(*zip(*(text.splitlines(True) for text in ranks), strict=True))
    start = echoes() + training(1, end=2000)
    log, plain = read(behind(prefix, start) + "".join(mixed)), read(start + late)
    assert log.train.loss.tolist() == plain.train.loss.tolist()
    assert log.train.outputs["loss"].tolist() == plain.train.outputs["loss"].tolist()


@pytest.mark.parametrize("at", range(0, 43, 2))
def test_a_damaged_prefix_loses_no_row(read, at):
    place = LOG.index(line("Iteration 20 (5")[:-1]) + at
    assert_is_whole(read(LOG[:place].encode() + b"\xff" + LOG[place + 1 :].encode()))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (", lr", " (35.5/s), lr"),
        (r"(.*Iteration \d+), lr.*\n", r"\g<0>\1 (35.5/s)\n"),
        (", lr", " [35.5 img/s], lr"),
        (", Testing", " (35.5/s), Testing"),
        ("(5 iter/s, 4s/20 iters),", "(5 iter/s), speed = 3 img/s,"),
        (r"(\), loss = .*)", r"\1, 35.5 img/s"),
        (r"(lr = .*)", r"\1 (35.5/s)"),
        (r"(accuracy = .*)", r"\1, 35.5/s"),
        (r"(\), loss = .*)(\n.*\n).*\n", r"\1, lr = 0.01\2"),
    ],
)
def test_a_forks_figures_may_stand_anywhere(read, old, new):
    changed = re.sub(old, new, LOG) if "\\" in new else LOG.replace(old, new)
    assert changed != LOG
    assert_is_whole(read(changed))


@pytest.mark.parametrize("shift", [-4, -2, -1, 1, 2, 3])
def test_another_thread_may_print_the_rate_early_or_late(read, shift):
    head, body = LOG.removesuffix(BODY), BODY.splitlines(keepends=True)
    rate = line("Iteration 20, lr = 0.01")
    body.insert(body.index(rate) + shift, rate.replace("4242", "4250"))
    assert_is_whole(read(head + "".join(body)))


RANK_1 = LOG.replace("1.75431", "9").replace("momentum: 0.9", "momentum: 0.1")


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("lag", [0, 4])
def test_the_lowest_rank_is_read_whoever_writes_first(read, order, lag):
    def mixed(first, second):
        second = [""] * lag + second
        return "".join(
            chain(*(x[::order] for x in zip([*first, *[""] * lag], second, strict=True)))
        )

    tagged = (behind(f"{n}: ", text).splitlines(True) for n, text in enumerate((LOG, RANK_1)))
    by_process = (re.split(r"(?m)^(?=I0102)", x) for x in (LOG, RANK_1.replace("4242", "4243")))
    for log in read(mixed(*tagged)), read(mixed(*by_process)):
        assert_is_whole(log)
        assert "several ranks" in log.warnings[0]


def test_runs_that_follow_each_other_are_no_ranks(read):
    log = read(LOG + LOG.replace("4242", "4243") + LOG + behind("0: "))
    assert (len(log.runs), len(log.train), log.warnings) == (4, 12, [])


def verdict(read, a, b):
    try:
        return "consistent" if compare(read(a), read(b)).consistent else "different"
    except InputError:
        return "none"


def test_no_odd_byte_turns_a_difference_into_consistency(read):
    """Every third byte, from the start of the log to the end of the solver's echo."""
    for at in range(0, LOG.index(SOLVER) + len(SOLVER), 3):
        for byte in b"\xff", b"?":
            damaged = LOG[:at].encode() + byte + LOG[at + 1 :].encode()
            assert verdict(read, damaged, OTHER) != "consistent", damaged[: at + 20]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"momentum: 0.9", b"mom\xffntum: 0.9"),
        (b"momentum: 0.9", b"momentum: 0.9x"),
        (b"max_iter: 1000", b"max_iter: 1000 images loaded"),
        (b"num_output: 5", b"num_output; 5"),
        (b"Initializing net", b"Initiali\xffing net"),
        (b"), loss = 1.75431", b"), loss = 1.7\xff431"),
        (b"), loss = 1.75431", b"), loss = 1,75431"),
        (b"), loss = 1.75431", b"), l\xffss = 1.75431"),
        (b"Iteration 20 (", b"Iter\ntion 20 ("),
        (b"#0: loss = 1.75431", b"#0: loss \xff 1.75431"),
        (b"Iteration 20 (", b"Iter\xfftion 20 ("),
        (b"20, lr = 0.01", b"20, lr = 0.0?"),
        (b"accuracy = 0.125", b"accuracy = 0.1?5"),
        (b"#0: accuracy", b"#?: accuracy"),
    ],
)
def test_what_cannot_be_read_leaves_no_verdict_unless_the_rest_differs(project, saved, old, new):
    assert old in LOG.encode()
    damaged = saved(LOG.encode().replace(old, new))
    result = project.command("diff", damaged, saved(LOG))
    assert (result.code, result.printed) == (2, "")
    assert "not all could be read" in result.last_line
    assert project.command("diff", damaged, saved(LOG.replace("0.01\n", "0.1\n"))).code == 1


def test_unread_lines_are_counted_and_quoted(project, saved):
    result = project.command("parse-log", saved(BODY.replace("), loss =", "), loss ~")), "out")
    assert "cannot be read: 3, such as 'Iteration 0 (5 iter/s" in result.log


def test_a_scripts_prints_matter_only_beyond_the_logs_end(read):
    assert verdict(read, LOG + "Iteration 30, loss = 1.5\n", LOG) == "consistent"
    assert "such as 'Iteration 30" in read(LOG + "Iteration 30, loss = 1.5\n").warnings[0]
    assert verdict(read, LOG + "Iteration 60, loss = nan\n", LOG) == "none"


def test_prints_within_an_echo_are_no_damage(read):
    prints = "Solving...\nspeed: 0.2s / iter\n{'lr': 1}\n 40%|██ | 4/10\nLoaded 5 images\n"
    assert_is_whole(read(LOG.replace("max_iter: 1000\n", "max_iter: 1000\n" + prints)))


def test_a_path_that_is_not_utf8_hides_no_setting(read):
    a, b = (log.replace("display: 20", 'snapshot_prefix: "caf\\351"') for log in (LOG, OTHER))
    assert (verdict(read, a, b), verdict(read, a, LOG)) == ("different", "consistent")


def test_wide_outputs_span_blocks(read, monkeypatch):
    monkeypatch.setattr("caffelike.logs.cleaning.BLOCK_BYTES", 5000)
    numbers = count()
    text = "".join(
        lines(f"Iteration {at}, loss = 1")
        + lines(*(f"    Train net output #{n}: p = {next(numbers)}" for n in range(300)))
        + lines(f"Iteration {at}, lr = 1")
        for at in range(3)
    )
    columns = {name: column.tolist() for name, column in read(text).train.outputs.items()}
    assert columns == {f"p[{n}]": [n, 300 + n, 600 + n] for n in range(300)}
