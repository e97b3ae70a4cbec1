"""Scripts print the same numbers under real pycaffe and under `caffelike run`."""

import pytest

from tests.pycaffe import reference
from tests.pycaffe.reference import FOLDER, SCRIPTS, assert_same_output
from tests.workspace import SHARED

MTCNN = SHARED / "corpus/models/kpzhang93__MTCNN_face_detection_alignment"


def our_output(project, data_folder, name, *arguments, flags=()):
    reference.prepare(project.folder, data_folder)
    result = project.command("run", *flags, FOLDER / f"{name}.py", *arguments)
    assert result.code == 0, result.log[-3000:]
    assert "runs eagerly" not in result.log
    return result.printed


@pytest.mark.parametrize("name", SCRIPTS)
def test_against_recorded_pycaffe(project, data_folder, name):
    assert_same_output(our_output(project, data_folder, name), reference.recorded(name))


@pytest.mark.parametrize("name", sorted(set(SCRIPTS) - {"images", "specify"}))
def test_when_arrays_are_copies_as_on_a_gpu(project, data_folder, separate_host_memory, name):
    assert_same_output(our_output(project, data_folder, name), reference.recorded(name))


@pytest.mark.cuda
@pytest.mark.parametrize("name", SCRIPTS)
def test_on_a_gpu(project, data_folder, name):
    ours = our_output(project, data_folder, name, flags=["--gpu", "0", "--replay-dropout"])
    assert_same_output(ours, reference.recorded(name))


@pytest.mark.caffe
@pytest.mark.parametrize(
    "command",
    [
        *([name] for name in SCRIPTS),
        pytest.param(["pyramid", MTCNN], marks=pytest.mark.shared),
    ],
    ids=[*SCRIPTS, "trained-mtcnn"],
)
def test_against_live_pycaffe(project, data_folder, command):
    reference.prepare(project.folder / "real", data_folder)
    caffes = reference.real_output(project.folder / "real", *command)
    assert_same_output(our_output(project, data_folder, *command), caffes)


@pytest.mark.caffe
@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [[], pytest.param(["--gpu", "0", "--replay-dropout"], marks=pytest.mark.cuda)]
)
def test_more_sequences_of_calls_against_live_pycaffe(project, data_folder, monkeypatch, flags):
    monkeypatch.setattr("caffelike.net.segments._SECONDS_TO_OPEN", 0)
    reference.prepare(project.folder / "real", data_folder)
    caffes = reference.real_output(project.folder / "real", "fuzz", "4", "24")
    assert_same_output(our_output(project, data_folder, "fuzz", "4", "24", flags=flags), caffes)
