"""Any value of any flag gives a result, or one message and a documented exit code."""

import os
import shutil
import subprocess
from pathlib import Path

import click
import pytest

from caffelike.cli.main import caffelike
from tests.nets import dense, layer
from tests.workspace import SAMPLE

MODEL = "--model net.prototxt --weights run_iter_4.caffemodel"
MNIST = f"{SAMPLE}/test-images-idx3-ubyte.gz {SAMPLE}/test-labels-idx1-ubyte.gz"
# Flags, and arguments, with which each command works.
COMMANDS = {
    "check": ("", "net.prototxt"),
    "compare": ("--model relu.prototxt", "port.py:net"),
    "compute-image-mean": ("", "data/colour new"),
    "convert-annoset": ("", "data/images/ data/even.txt new"),
    "convert-cifar": ("", "cifar new lmdb"),
    "convert-imageset": ("", "data/images/ data/even.txt new"),
    "convert-mnist": ("", f"{MNIST} new"),
    "create-label-map": ("", "names.txt new"),
    "device-query": ("", ""),
    "diff": ("", "train.log train.log"),
    "draw": ("", "net.prototxt"),
    "env": ("", "show"),
    "evaluate": (MODEL, ""),
    "export": (f"{MODEL} -o new.onnx", ""),
    "extract-features": ("", "run_iter_4.caffemodel net.prototxt scores new 1 lmdb CPU 0"),
    "get-image-size": ("", "data/images/ data/even.txt new"),
    "gradcheck": (f"{MODEL} --samples 1", ""),
    "inspect": (MODEL, ""),
    "parse-log": ("", "train.log new"),
    "plot": ("", "train.log"),
    "port": (f"{MODEL} -o new", ""),
    "predict": ("--model deploy.prototxt --weights run_iter_4.caffemodel", "data/images/even0.png"),
    "run": ("", "script.py"),
    "shim": ("", "new"),
    "sweep": ("--solver solver.prototxt -o new --dry-run", ""),
    "test": (f"{MODEL} --iterations 1", ""),
    "time": (f"{MODEL} --iterations 1", ""),
    "train": ("--solver solver.prototxt", ""),
    "upgrade": ("", "net.prototxt new"),
    "zoo": ("-o new --train data/large", "lenet"),
}
NUMBERS = ["0", "-1", "nan", "inf", "1e39", "1e-60", str(2**31), str(-(2**63) - 1), "9" * 5000]
TEXTS = ["", " ", ",", "=", "a=", "\N{SUPERSCRIPT TWO}", "\udcff", "$\\x$", "a\nb", "x" * 300]
TEXTS += [".", "script.py/x", "script.py", "run_iter_4.solverstate", "~/new", "~"]
TEXTS += ["1,nan,1", "0,0", f"{2**31},{2**31}", f"1,1,1,{2**64}", f"cuda:{2**64}", "xla"]
TEXTS += ["max_iter=1e99", "random_seed=\udcff", "gaussian:std=x", "\udcff=\udcff"]
# They ask for a long wait, and rightly get it.
PATIENT = {"--iterations", "batches", "--samples"}


def lines_of(name, values):
    flags, words = (part.split() for part in COMMANDS[name])
    params = caffelike.commands[name].params
    arguments = [param for param in params if isinstance(param, click.Argument)]
    for param in params:
        closed = isinstance(param.type, click.Choice | click.types.BoolParamType)
        for value in values[:1] if closed else values:
            if param.opts[0] in PATIENT and value == str(2**31):
                continue
            if param in arguments:
                at = arguments.index(param) if param.nargs == 1 else len(words) - 1
                yield [name, *flags, "--", *words[:at], value, *words[at + 1 :]]
            else:
                yield [name, *flags, f"{param.opts[0]}={value}", *words]


@pytest.fixture
def attempt(project, monkeypatch):
    """Runs a line in a fresh copy of a trained project."""
    project.train("--log", "train.log")
    deploy = layer("Input", "data", rest="input_param { shape { dim: [1, 3, 12, 10] } }")
    Path("deploy.prototxt").write_text(deploy + dense("hidden", "data", 6))
    Path("script.py").write_text("")
    os.mkdir("cifar")
    for batch in ["test_batch", *(f"data_batch_{number}" for number in range(1, 6))]:
        Path(f"cifar/{batch}.bin").write_bytes(bytes(3073))
    Path("names.txt").write_text("cat\n")
    Path("port.py").write_text("import torch\nnet = torch.nn.ReLU()")
    Path("relu.prototxt").write_text(deploy + layer("ReLU", "relu", "data"))
    copy = project.folder / "copy"
    monkeypatch.setenv("HOME", str(copy / "cifar"))
    # For a word such as -1, `run` becomes a Python with that flag, and this process must stay.
    context, call = click.get_current_context, subprocess.call
    monkeypatch.setattr(os, "execve", lambda _, words, env: context().exit(call(words, env=env)))

    def run(line):
        os.chdir(project.folder)
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(".", copy, symlinks=True, ignore=shutil.ignore_patterns("copy"))
        os.chdir(copy)
        result = project.command(*line)
        assert result.code in range(5), line
        assert not Path("~").exists(), line
        # An error in the user's own code is shown with its traceback.
        is_code = line[0] == "run" or any(word.startswith("--plugin") for word in line)
        assert is_code or "Traceback" not in result.log, line
        return result

    return run


@pytest.mark.parametrize(
    ("line", "code"),
    [
        (f"device-query --gpu={'9' * 5000}", 1),
        (f"check net.prototxt --shape={'9' * 5000}", 2),
        (f"export {MODEL} -o new.onnx --shape=1,1,1,{2**64}", 2),
        ("draw net.prototxt --format=\udcff", 2),
        ("parse-log train.log new --delimiter=\udcff", 2),
        ("train --solver=solver.prototxt --set=\udcff=1", 1),
        (f"shim {'x' * 300}", 1),
        ("zoo lenet --train data/large --mean=1,nan,1", 2),
        (f"predict {' '.join(COMMANDS['predict'])} --scale=1e39", 2),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_odd_values(attempt, line, code):
    assert attempt(line.split()).code == code


@pytest.mark.parametrize(
    "line",
    [
        "shim ~/new",
        "parse-log train.log ~/new",
        "convert-imageset data/images/ data/even.txt ~/new",
        "convert-imageset data/images/ data/even.txt /old/new --path-map=/old=~",
        "zoo lenet --train data/large --output=~/new",
        "sweep --solver solver.prototxt --dry-run --output=~/new",
        "device-query --log=~/new/log",
        "device-query -log_dir=~/new",
    ],
)
def test_a_tilde_is_the_home_folder(attempt, line):
    assert attempt(line.split()).code == 0
    assert list(Path.home().glob("new/*"))


@pytest.mark.slow
@pytest.mark.parametrize("name", caffelike.commands)
def test_every_flag_with_every_odd_value(attempt, name):
    assert attempt([name, *" ".join(COMMANDS[name]).split()]).code == 0
    for line in lines_of(name, NUMBERS + TEXTS):
        attempt(line)
