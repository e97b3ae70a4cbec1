import gzip
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import caffelike
from tests import nets
from tests.workspace import SAMPLE

GLOG_LINE = re.compile(r"[IWEF]\d{4} \d\d:\d\d:\d\d\.\d{6} +\d+ \S+:\d+\] ")


def losses(log):
    return re.findall(r"Iteration \d+.*, loss = (\S+)", log)


@pytest.mark.parametrize(
    "line",
    [
        "train -solver solver.prototxt",
        "train --solver=solver.prototxt",
        "-solver=solver.prototxt train",
        "--solver solver.prototxt train -alsologtostderr -nologtostderr -sigint-effect snapshot",
        "-logtostderr=1 -stage train -weights= train -solver solver.prototxt",
    ],
)
def test_flags_are_taken_as_caffe_takes_them(project, line):
    result = project.command(*line.split())
    assert result.code == 0
    assert len(losses(result.log)) == 5


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("train", "--solver"),
        ("train -solver", "--solver"),
        ("train -solvr x", "--solver"),
        ("trian -solver x", "trian"),
        ("train -solver x extra", "extra"),
        ("train -solver x -snapshot a -weights b", "not both"),
        ("train -solver x -set max_iter", "FIELD=VALUE"),
        ("train -solver x -sigint_effect pause", "pause"),
        ("", "Usage"),
    ],
)
def test_usage_errors_exit_with_2(project, line, named):
    result = project.command(*line.split())
    assert result.code == 2
    assert named in result.log


def test_help_and_version_need_neither_torch_nor_numpy():
    script = (
        "import sys; from caffelike.cli.main import run;"
        "codes = [run(line.split()) for line in ('-version', '-help', 'train -h')];"
        "print(codes, {'torch', 'numpy'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.startswith(f"caffelike {caffelike.__version__}\n")
    assert "--path-map OLD=NEW" in printed
    assert printed.endswith("[0, 0, 0] set()\n")


def test_the_first_line_names_us_and_the_device(project):
    first = project.train().splitlines()[0]
    assert GLOG_LINE.match(first)
    assert f"caffelike {caffelike.__version__} on cpu" in first


def test_an_unseeded_run_logs_a_seed_that_repeats_it(project):
    first, second = project.train(random_seed=""), project.train(random_seed=-1)
    seed = re.search(r"random_seed=(\d+)", first)[1]
    assert losses(project.train(random_seed=seed)) == losses(first) != losses(second)


def test_a_resumed_run_logs_no_seed_since_its_snapshot_has_the_draws(project):
    project.train(random_seed="", snapshot=2)
    assert "random_seed=" not in project.train("--snapshot=run_iter_2.solverstate", random_seed="")


def test_set_replaces_fields(project):
    project.write(solver=project.SOLVER + " stepvalue: 1 solver_type: ADAM")
    log = project.train(
        "--set=stepvalue=2", "--set", "stepvalue=[3,4]",
        lr_policy="multistep", gamma=0.5, type='"Nesterov"', max_iter=5, **{"train_state.level": 4},
    )  # fmt: skip
    assert re.findall(r"lr = (\S+)", log) == ["0.01", "0.01", "0.005", "0.0025", "0.00125"]
    assert 'type: "Nesterov"' in log
    assert "phase: TRAIN\n  level: 4" in log


def test_log_file_holds_the_whole_log_and_spares_an_old_one(project):
    (project.folder / "train.log").write_text("the original run")
    log = project.train("--log", "train.log")
    assert project.bytes_of("train.log").decode() == log
    assert "caffelike" in log.splitlines()[0]
    assert project.bytes_of("train.log.bak1") == b"the original run"


def test_log_file_gets_the_error(project):
    message = project.refusal("--log", "logs/train.log", lr_policy="slow")
    assert message in project.bytes_of("logs/train.log").decode()


@pytest.mark.parametrize("by_variable", [False, True])
def test_log_dir_gets_a_file_and_a_link_as_from_glog(project, monkeypatch, by_variable):
    if by_variable:
        monkeypatch.setenv("GLOG_log_dir", "logs")
    log = project.train(*[] if by_variable else ["-log_dir=logs"])
    [file] = (project.folder / "logs").glob("caffe.*.log.INFO.*")
    assert file.read_text() == log == project.bytes_of("logs/caffe.INFO").decode()


def test_minloglevel_drops_lines_below_it(project, monkeypatch):
    monkeypatch.setenv("GLOG_minloglevel", "1")
    assert project.train() == ""
    assert {line[0] for line in project.train().splitlines()} == {"W"}  # The backups.
    monkeypatch.setenv("GLOG_minloglevel", "2")
    assert project.train() == ""
    assert "lr_policy" in project.refusal(lr_policy="slow")


def test_a_name_cannot_forge_a_log_line(project):
    forged = "x\\nI0101 00:00:00.000000     1 solver.cpp:315] Optimization Done."
    project.write(
        f'name: "{forged}"' + nets.PERCEPTRON.replace('name: "hidden"', f'name: "{forged}"')
    )
    assert not any(
        line.startswith("I0101 00:00:00.000000") for line in project.train().splitlines()
    )


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_only_a_terminal_gets_a_progress_bar(project):
    assert "\x1b" not in project.train()
    ours, theirs = os.openpty()
    command = [sys.executable, "-m", "caffelike", "train", "-solver=solver.prototxt"]
    with subprocess.Popen(command, stderr=theirs, env={**os.environ, "TERM": "xterm"}) as process:
        os.close(theirs)
        shown = b""
        while b"caffe.cpp:259" not in shown:
            shown += os.read(ours, 1 << 16)
    os.close(ours)
    assert process.returncode == 0
    assert re.search(r"Training.*4/4.*left", shown.decode())
    assert len(losses(shown.decode())) == 5


class TestConvertMnist:
    IMAGES, LABELS = SAMPLE / "test-images-idx3-ubyte.gz", SAMPLE / "test-labels-idx1-ubyte.gz"

    def test_the_database_holds_the_images_in_order(self, project):
        assert project.command("convert-mnist", self.IMAGES, self.LABELS, "new/db").code == 0
        project.write(nets.data("db", 1000, "").replace("data/db", "new/db"))
        outputs = caffelike.load_net("net.prototxt")()
        # Fashion-MNIST's first test labels: ankle boot, pullover, trouser, trouser, shirt.
        assert outputs["label"][:5].tolist() == [9, 2, 1, 1, 6]
        pixels = gzip.decompress(self.IMAGES.read_bytes())[16:]
        assert outputs["data"].byte().numpy().tobytes() == pixels

    def test_an_existing_database_is_left_alone(self, project):
        (project.folder / "db").mkdir()
        result = project.command("convert-mnist", self.IMAGES, self.LABELS, "db")
        assert (result.code, os.listdir("db")) == (1, [])
        assert "db already exists" in result.last_line

    @pytest.mark.parametrize(
        ("images", "labels", "message"),
        [
            (LABELS, IMAGES, "not an idx file of images"),
            (IMAGES, SAMPLE / "train-labels-idx1-ubyte.gz", "has 1000 items, but"),
            ("cut.gz", LABELS, "cut.gz: the gzip file is damaged or cut short"),
            ("absent", LABELS, "absent: No such file"),
        ],
    )
    def test_bad_files_are_named(self, project, images, labels, message):
        (project.folder / "cut.gz").write_bytes(self.IMAGES.read_bytes()[:999])
        result = project.command("convert-mnist", images, labels, "db")
        assert result.code == 1
        assert message in result.last_line
        assert not os.path.exists("db")


def test_only_caffes_own_commands_have_glogs_prefix(project):
    assert project.command("inspect", "--model=absent").log.startswith("Error: absent")
    assert GLOG_LINE.match(project.command("time", "--model=absent").last_line)
    project.write(nets.given(x=(2, 3)) + nets.dense("y", "x"))
    assert project.command("gradcheck", "--model=net.prototxt").log.startswith("Warning: net.pro")


@pytest.mark.parametrize("command", ["check", "inspect --model", "export -o d.prototxt --model"])
def test_a_net_file_has_level_0_unless_the_flag_gives_another(project, command):
    deep = nets.layer("TanH", "deep", "y", rest="include { min_level: 1 }")
    project.write("state { level: 1 }" + nets.given(x=(2, 3)) + nets.dense("y", "x") + deep)

    def has_deep_layer(*flags):
        printed = project.command(*command.split(), "net.prototxt", *flags).printed
        return "TanH" in (Path("d.prototxt").read_text() if "export" in command else printed)

    assert (has_deep_layer(), has_deep_layer("--level=1")) == (False, True)


@pytest.mark.parametrize(
    ("words", "expected"),
    [("caffelike exp", "plain,export"), ("caffelike check --lev", "plain,--level"),
     ("caffelike train --solver so", "file,so")],
)  # fmt: skip
def test_the_module_completes_commands_flags_and_files(words, expected):
    asked = {"COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
    environment = os.environ | asked | {"_CAFFELIKE_COMPLETE": "bash_complete"}
    printed = subprocess.check_output([sys.executable, "-m", "caffelike"], env=environment)
    assert printed.decode().split() == [expected]
