"""The tools that check a GPU and time real Caffe say what happened."""

import os
import time
from collections import Counter
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests.workspace import CAFFE_PREFIX
from tools import check_gpu, measuring

SAMPLES = """
import os, pytest
pytestmark = pytest.mark.cuda
def test_wrong(): assert 1 == 2
def test_right(): assert 1 == 1
def test_skipped(): pytest.skip("one GPU")
def test_crash(): os._exit(9)
def test_after(): assert 1 == 1
"""
LISTING = "tests/parity/test_parity.py::test[net-cuda]\ntests/test_new.py::test\n"


def test_outcomes_outlive_a_crash(tmp_path, monkeypatch):
    (tmp_path / "test_samples.py").write_text(SAMPLES)
    monkeypatch.setenv("PYTHONPATH", str(measuring.ROOT))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(check_gpu, "ROOT", tmp_path)
    names = ["wrong", "right", "skipped", "crash", "after"]
    tests = [f"test_samples.py::test_{name}" for name in names]
    result = check_gpu.run_tests(tests, [], time.monotonic() + 300)
    assert result.counts == {"failed": 1, "passed": 1, "skipped (one GPU)": 1, "not finished": 2}
    assert [line for line, _ in result.failures] == [
        "pytest ended with code 9 at test_samples.py::test_crash",
        "test_samples.py::test_wrong: assert 1 == 2",
    ]


def test_a_step_that_hangs_fails():
    result = check_gpu.python(["-c", "import time; time.sleep(300)"], time.monotonic() + 0.1)
    assert [line for line, _ in result.failures] == ["ran out of time"]


@pytest.mark.parametrize(
    ("steps", "code", "expected"),
    [
        ("other time-nets", 0, ["| other | passed | 0 | 1 passed |", "the table"]),
        ("parity other time-nets", 1, ["| parity | FAILED", "- a cause", "| other | passed"]),
        ("pycaffe time-nets", 1, ["| pycaffe | FAILED", "- no test ran", "the table"]),
    ],
)
def test_one_report_holds_every_step(tmp_path, monkeypatch, steps, code, expected):
    def python(arguments, deadline, **environment):
        return check_gpu.Result(printed=LISTING if "pytest" in arguments else "the table")

    def run_tests(tests, flags, deadline):
        failures = [("a cause", "") for test in tests if "parity" in test]
        return check_gpu.Result(counts=Counter(passed=len(tests)), failures=failures)

    monkeypatch.setattr(check_gpu, "python", python)
    monkeypatch.setattr(check_gpu, "run_tests", run_tests)
    report = tmp_path / "new" / "report.md"
    done = CliRunner().invoke(check_gpu.main, [*steps.split(), f"--report={report}"])
    assert done.exit_code == code
    assert [text for text in expected if text not in report.read_text()] == []


def test_caffe_alone_loses_the_variables_that_choose_a_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENBLAS_CORETYPE", "Haswell")
    monkeypatch.setenv("OPENBLAS_L2_SIZE", "512")
    program = tmp_path / "bin" / "caffe"
    program.parent.mkdir()
    program.write_text("#!/bin/sh\necho Core: ${OPENBLAS_CORETYPE:-best}$OPENBLAS_L2_SIZE\n")
    program.chmod(0o755)
    assert "'s best kernel" in measuring.describe_blas(measuring.real_caffe(tmp_path))
    assert "'s Haswell512 kernel" in measuring.describe_blas([program])
    assert os.environ["OPENBLAS_CORETYPE"] == "Haswell"


@pytest.mark.caffe
def test_real_caffe_names_the_kernel_that_it_would_choose(monkeypatch):
    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)
    own_choice = measuring.describe_blas([Path(CAFFE_PREFIX, "bin", "caffe")])
    monkeypatch.setenv("OPENBLAS_CORETYPE", "Nehalem")
    assert measuring.describe_blas(measuring.real_caffe(Path(CAFFE_PREFIX))) == own_choice
    assert "OpenBLAS" in own_choice
