"""The benchmark times the nets that it names, and reads its figures rightly."""

import csv
import math
import sys
from contextlib import chdir
from functools import partial

import click
import pytest
import torch

from caffelike.api import load_graph
from tools import benchmark, measuring, plain_loops, plot_benchmark, turns
from tools.turns import Needs
from tools.workloads import WORKLOADS

# The values in the published nets' Convolution, Deconvolution and InnerProduct weights.
PUBLISHED = {
    "lenet": 430_500,
    "cifar10-quick": 145_376,
    "resnet-56": 851_504,
    "alexnet": 60_954_656,
    "googlenet": 13_365_696,
    "vgg-16": 138_344_128,
    "resnet-50": 25_502_912,
    "squeezenet": 1_231_552,
    "mobilenet": 4_209_088,
    "mobilenet-ssd": 5_769_920,
    "fcn-8s": 134_477_280,
}


def weights_of(name, folder):
    WORKLOADS[name].prepare(folder, 2, 1, tiny=True)
    with chdir(folder):
        graph = load_graph("train_val.prototxt", "TRAIN")
    return [parameter.uses[0].blob.shape for parameter in graph.parameters]


def count(shapes):
    return sum(math.prod(shape) for shape in shapes if len(shape) > 1)


@pytest.mark.parametrize("name", PUBLISHED)
def test_nets_have_the_published_weights(name, tmp_path):
    assert count(weights_of(name, tmp_path)) == PUBLISHED[name]


@pytest.mark.parametrize("name", plain_loops.MODELS)
def test_peers_have_our_weights(name, tmp_path):
    with torch.device("meta"):
        _, model = plain_loops.MODELS[name]()
    assert count(each.shape for each in model.parameters()) == count(weights_of(name, tmp_path))


def test_a_long_run_is_stopped_and_its_last_interval_counts(tmp_path, capsys):
    marks = {0: "Solver scaffolding done", 1: "Iteration 0 (", 2: "Iteration 10 ("}
    marks |= {20: "Testing net", 25: "Test net output", 30: "Iteration 20 ("}
    marks[32] = "Iteration 30 ("
    log = "\n".join(f"I0101 00:00:{second:02}.000000 {mark}" for second, mark in marks.items())
    programs = {
        "broken": [sys.executable, "-c", "exit('a cause')"],
        "sound": ["sh", "-c", f"echo '{log}'; exec sleep 300"],
    }
    timings = measuring.take_turns(programs, partial(benchmark.time_run, tmp_path, 10), 2)
    assert [timing[:2] for timing in timings["sound"]] == [(0.2, 0.5)] * 2
    assert timings["broken"] == []
    assert capsys.readouterr().err.count("a cause") == 1


def test_a_run_that_ends_too_soon_fails(tmp_path):
    with pytest.raises(click.ClickException, match="Iteration 1"):
        turns.run_stages(["echo", "Iteration 1"], tmp_path, [(Needs.NOTHING, "Iteration 2")])


def test_other_programs_are_suspended_while_one_is_timed(tmp_path):
    other = "echo $$ > other; until [ -e done ]; do sleep 0.01; done; echo last"
    own = """until [ -s other ]; do sleep 0.01; done; echo first
        until grep State:.T /proc/$(cat other)/status; do sleep 0.01; done; touch done; echo last"""
    stages = {other: [(Needs.NOTHING, "last")], own: [(Needs.NOTHING, "first")]}
    stages[own].append((Needs.MACHINE, "last"))

    def measure(command, **environment):
        limited = ["timeout", "--foreground", "20", "sh", "-c", f"{command[0]}; sleep 20"]
        return (turns.run_stages(limited, tmp_path, stages[command[0]]).log,)

    programs = {"net": {"other": [other], "own": [own]}}
    [(_, logs)] = measuring.side_by_side(programs, {"net": measure}, rounds=1, jobs=2)
    assert logs == {"other": [("last\n",)], "own": [("first\nState:\tT (stopped)\nlast\n",)]}


def test_targets_stand_beside_our_figures(tmp_path):
    seconds = {"stock PyTorch": 0.03, "caffelike": 0.01, "caffelike step(1)": 0.02}
    timings = {title: [benchmark.Timing(each, 1, 1, 1)] for title, each in seconds.items()}
    table = measuring.Table(tmp_path / "results.csv", *benchmark.COLUMNS)
    for title, row in benchmark.figures(timings | {"Caffe": []}, 7, 1).items():
        table.add("net", 1, "lmdb", title, *row)
    rows = csv.DictReader((tmp_path / "results.csv").read_text().splitlines())
    assert [(row["ms"], row["target_ms"], row["speed"]) for row in rows] == [
        ("30", "", "1"),
        ("10", "7", "3"),
        ("20", "11.3", "1.5"),
        ("failed", "", ""),
    ]
    drawn = plot_benchmark.read([tmp_path / "results.csv"])
    assert drawn == {"net, 1": {"stock PyTorch": 30, "caffelike": 10}}


def test_the_manual_shows_the_stored_figures():
    page = (measuring.ROOT / "docs/performance.md").read_text()
    rows = plot_benchmark.read([measuring.ROOT / "docs/gpu.csv"])
    programs = list(rows["vgg-16, 32"])
    for times in rows.values():
        cells = [f" {times[each]:,g} " if each in times else " " for each in programs]
        assert f"|{'|'.join(cells)}|" in page
