"""From a script that feeds a net, to exports and ports that prepare images as it did."""

import json
import os
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import torch

from caffelike.data.explaining import Case, explain
from caffelike.data.preprocessing import Preprocessing, from_entries
from caffelike.data.recording import read_recording, read_recordings
from caffelike.errors import InputError
from caffelike.experiments.drawing import for_image
from caffelike.formats.metadata import read_metadata
from caffelike.pycaffe.client.caffelike_startup import patching, recorder
from tests.export.running import assert_tidy, load_port, prepare, refusal, succeed
from tests.nets import conv, dense, given, layer
from tests.old_pythons import old_python

slow = partial(pytest.param, marks=pytest.mark.slow)
SIZES = {"a.png": (60, 83), "b.png": (77, 58), "new.png": (66, 91)}
CLASSIFIER = conv("conv", "data") + dense("scores", "conv", 3) + layer("Softmax", "p", "scores")
# It defines `prepare`, from a file to an item. `new.png` is prepared, but not given to the net.
SCRIPT = """
import caffe, cv2, numpy as np
from PIL import Image
net = caffe.Net("net.prototxt", "net.caffemodel", caffe.TEST)
def planes(x): return np.atleast_3d(x).transpose(2, 0, 1)
def prepare(f):
    {}
for name in "a.png", "b.png":
    item = prepare(name)
    net.blobs["data"].reshape(1, *item.shape)
    net.blobs["data"].data[...] = item
    outputs = net.forward()
np.save("scores.npy", outputs[net.outputs[0]])
np.save("new.npy", prepare("new.png"))
"""
RESIZED = "return (planes(cv2.resize(cv2.imread(f), (20, 16))) - 127.5) * 0.007843"
TURNED = "return (cv2.resize(cv2.imread(f) / 255., (16, 20))[..., ::-1].T - 0.5) * 2"
TRANSFORMER = """t = caffe.io.Transformer({"data": (1, 3, %d, %d)})
    t.set_transpose("data", (2, 0, 1)); t.set_channel_swap("data", (2, 1, 0))
    t.set_raw_scale("data", 255); t.set_mean("data", np.array([104., 117, 123]))
    return t.preprocess("data", caffe.io.load_image(f))"""
SHORTER_SIDE = """x = Image.open(f); k = 24. / min(x.size)
    x = np.array(x.resize((int(x.size[0] * k + 1e-9), int(x.size[1] * k + 1e-9)), Image.BICUBIC))
    top, left = x.shape[0] // 2 - 8, x.shape[1] // 2 - 10
    return planes(x[top : top + 16, left : left + 20]) - 100."""
MEAN_IMAGE = """x = planes(cv2.resize(cv2.imread(f), (24, 24), interpolation=cv2.INTER_AREA))
    return (x - np.linspace(90, 130, x.size).reshape(x.shape))[:, 4:20, 2:22] / 64"""
OWN_SIZE = "return planes(np.float32(Image.open(f))[..., ::-1] - (104.007, 116.669, 122.679))"
DEVIATIONS = """x = cv2.resize(cv2.imread(f), (20, 16))[..., ::-1] / 255.
    return planes((x - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225))"""
LETTERBOX = """x = cv2.imread(f); k = min(16. / x.shape[0], 20. / x.shape[1])
    h, w = (int(side * k + 1e-9) for side in x.shape[:2])
    y, top, left = np.zeros((16, 20, 3)), (16 - h) // 2, (20 - w) // 2
    y[top : top + h, left : left + w] = (cv2.resize(x, (w, h)) - (104., 117, 123)) / (58, 50, 57)
    return planes(y)"""
SQUARE = """x = cv2.imread(f); n = min(x.shape[:2]); top, left = np.subtract(x.shape[:2], n) // 2
    return planes(cv2.resize(x[top : top + n, left : left + n], (16, 16))) - 100."""
GREY = "return planes(cv2.resize(cv2.imread(f, 0), (20, 16))) / 256."


def picture(height, width, seed=0):
    """It has large shapes and fine grain, as a photograph does."""
    random = np.random.RandomState(seed)
    shapes = cv2.resize(random.rand(7, 7, 3), (width, height), interpolation=cv2.INTER_CUBIC)
    return (shapes * 200 + random.rand(height, width, 3) * 50).clip(0, 255).astype(np.uint8)


def set_up(project, body=CLASSIFIER, shape=(3, 16, 20)):
    for seed, (name, size) in enumerate(SIZES.items()):
        cv2.imwrite(name, picture(*size, seed))
    project.write(given(data=(1, *shape)) + body)
    prepare()


def record(project, text, python="today", folder="rec"):
    Path("demo.py").write_text(text)
    if python != "today":
        old_python(python)
    try:
        return run(project, f"run --python {python} --record {folder} demo.py").log
    finally:
        patching.undo()


def run(project, line):
    return succeed(project, *line.split())


def prepared_by(entries, shape):
    return from_entries(entries).preparation(shape).of_file("new.png")[0]


@pytest.mark.parametrize(
    ("steps", "shape", "python"),
    [
        slow(RESIZED, (3, 16, 20), "today"),
        slow(TURNED, (3, 16, 20), "today"),
        (TRANSFORMER % (16, 20), (3, 16, 20), "today"),
        (SHORTER_SIDE, (3, 16, 20), "today"),
        slow(MEAN_IMAGE, (3, 16, 20), "today"),
        slow(OWN_SIZE, (3, 16, 20), "today"),
        slow(GREY, (1, 16, 20), "today"),
        slow(DEVIATIONS, (3, 16, 20), "today"),
        (LETTERBOX, (3, 16, 20), "today"),
        slow(SQUARE, (3, 16, 16), "today"),
        slow(TRANSFORMER % (70, 70), (3, 70, 70), "today"),
        slow(TRANSFORMER % (70, 70), (3, 70, 70), "2.7"),
        slow(TURNED, (3, 16, 20), "2.7"),
        slow(SHORTER_SIDE, (3, 16, 20), "3.6"),
    ],
    ids=range(14),
)
def test_a_new_image_is_prepared_as_the_script_prepares_it(project, steps, shape, python):
    set_up(project, conv("conv", "data"), shape)
    assert "That reproduces 2 inputs" in record(project, SCRIPT.format(steps), python)
    expected = np.load("new.npy")
    run(project, "export --record rec -o deploy.prototxt")
    run(project, "port --record rec -o port")
    ported = runpy.run_path("port/preprocess.py")["preprocess"]("new.png")[0]
    for found in prepared_by(read_metadata("deploy.prototxt"), shape), ported:
        np.testing.assert_allclose(found, expected, atol=1e-5 * abs(expected).max())


@pytest.mark.slow
@pytest.mark.parametrize(
    "steps", [TRANSFORMER % (16, 20), SHORTER_SIDE, OWN_SIZE, LETTERBOX], ids=range(4)
)
def test_a_ports_files_are_tidy_and_its_test_needs_no_caffelike(project, steps):
    set_up(project, conv("conv", "data"))
    record(project, SCRIPT.format(steps))
    run(project, "port --record rec -o port")
    assert_tidy("port")
    assert ("pillow" in Path("port/README.md").read_text()) == (steps == SHORTER_SIDE)
    code = "import runpy, sys; sys.modules['caffelike'] = None; sys.path[0] = 'port'\n"
    code += "runpy.run_path('port/test_port.py', run_name='__main__')"
    assert b"agrees" in subprocess.check_output([sys.executable, "-c", code])


def test_a_ports_test_holds_the_scripts_numbers_and_can_fail(project, monkeypatch):
    set_up(project)
    record(project, SCRIPT.format(RESIZED).replace('"a.png", "b.png"', '["b.png"]'))
    assert "on 1 of the script's" in run(project, "port --record rec -o port").printed
    np.testing.assert_allclose(np.load("port/example.npz")["output0"], np.load("scores.npy"), 1e-5)
    monkeypatch.syspath_prepend("port")
    tests = runpy.run_path("port/test_port.py")
    tests["test_net"](), tests["test_preprocess"]()
    torch.save({k: x * 1.01 for k, x in load_port().state_dict().items()}, "port/weights.pt")
    sys.modules["preprocess"].MEAN += 2
    for name in "test_net", "test_preprocess":
        with pytest.raises(AssertionError):
            tests[name]()


@pytest.mark.parametrize(
    ("export", "line"),
    [
        ("a.prototxt", "--record rec"),
        ("a.prototxt", "--model a.prototxt --weights net.caffemodel"),
        slow("a.caffemodel", "--model net.prototxt --weights a.caffemodel"),
        ("a.onnx --bake-transform --batch 1", "--model a.onnx"),
    ],
)
def test_predict_gives_the_scripts_scores(project, export, line):
    set_up(project)
    record(project, SCRIPT.format(TURNED.replace("* 2", "* np.reshape([2, 3, 4], (3, 1, 1))")))
    assert "what the script got" not in run(project, f"export --record rec -o {export}").log
    found = json.loads(run(project, f"predict --json {line} b.png").printed)["predictions"]
    scores = [each["score"] for each in sorted(found, key=lambda each: each["index"])]
    np.testing.assert_allclose(scores, np.load("scores.npy")[0], atol=1e-5)


def test_a_segmenter_keeps_each_images_size_and_its_mask_is_turned_back(project):
    set_up(project, layer("Power", "out", "data"))
    record(project, SCRIPT.format("return cv2.imread(f)[..., ::-1].T / 2."))
    assert "on 2 of the script's" in run(project, "export --record rec -o a.onnx").printed
    for at, source in enumerate(["--record rec", "--model a.onnx"]):
        run(project, f"predict {source} new.png -o {at}")
        expected = cv2.imread("new.png")[..., ::-1].argmax(2)
        np.testing.assert_array_equal(cv2.imread(f"{at}/new.png.mask.png", 0), expected)
    run(project, "export --record rec --shape 1,3,8,9 -o fixed.onnx")
    entries = {entry.key: entry.value for entry in onnx.load("fixed.onnx").metadata_props}
    assert prepared_by(entries, (3, 8, 9)).shape == (3, 8, 9)


def test_boxes_and_masks_leave_out_the_padding(project):
    """The image covers rows 4 to 12 of the input's 16."""
    cv2.imwrite("wide.png", picture(40, 100))
    preparation = Preprocessing(padding=(128,)).preparation((3, 16, 20))
    boxes = np.float32([[[[0, 1, 0.9, 0.1, 4 / 16, 0.6, 8 / 16]]]])
    np.testing.assert_allclose(
        for_image(boxes, preparation, "wide.png")[0, 0, 0, 3:], [0.1, 0, 0.6, 0.5], 1e-6
    )
    scores = np.arange(80.0).reshape(1, 2, 8, 5)
    np.testing.assert_array_equal(for_image(scores, preparation, "wide.png"), scores[:, :, 2:6])


@pytest.mark.slow
def test_a_ports_weights_get_their_preprocessing_from_the_net_or_a_warning(project):
    set_up(project)
    record(project, SCRIPT.format(DEVIATIONS))
    for command in "port -o port", "export -o a.prototxt", "export -o a.caffemodel":
        run(project, f"{command} --record rec")
    line = "export --weights port/weights.pt --overwrite -o back.caffemodel"
    for source in "--record rec", "--model a.prototxt", "--model a.caffemodel":
        assert "state_dict" not in run(project, f"{line} {source}").log
        assert read_metadata("back.caffemodel") == read_metadata("a.prototxt") != {}
    assert "state_dict records no" in run(project, f"{line} --model net.prototxt").log


def test_ten_crops_of_one_image_show_a_mean_image(project):
    set_up(project)
    script = """import caffe, numpy as np
mean = np.linspace(90, 130, 960).reshape(3, 16, 20)
net = caffe.Classifier("net.prototxt", "net.caffemodel", (24, 24), mean, 0.02, 255, (2, 1, 0))
np.save("scores.npy", net.predict([caffe.io.load_image("a.png")]))"""
    assert "crops at the corners" in record(project, script)
    found = json.loads(run(project, "predict --json --record rec --oversample a.png").printed)
    scores = sorted(each["score"] for each in found["predictions"])
    np.testing.assert_allclose(scores, np.sort(np.load("scores.npy")[0]), atol=1e-5)


def explained(prepare, images, declared=(24, 24)):
    items = [np.float32(prepare(image)).transpose(2, 0, 1) for image in images]
    return explain(
        [Case(*pair) for pair in zip(items, ([x] for x in images), strict=True)], declared
    )


def small(image):
    return cv2.resize(image, (24, 24))


def test_boxes_are_found_to_the_pixel():
    boxes = iter([np.s_[10:51, 30:71], np.s_[3:33, 5:40]])
    found = explained(
        lambda x: (small(x[next(boxes)]).swapaxes(0, 1)[..., ::-1] - 127.5) / 128,
        [picture(60, 83), picture(77, 58, 1)],
    )
    assert "choice of a box in the image" in found.preprocessing.omitted
    assert {"RGB", "transposed"} == set(found.preprocessing.options)
    assert found.preprocessing.scale == pytest.approx(1 / 128, 1e-5)
    np.testing.assert_allclose(found.preprocessing.mean, 127.5, atol=1e-3)


@pytest.mark.parametrize(
    ("prepare", "count", "words"),
    [
        (lambda x: small(x) - small(x).mean(), 1, "the image's own"),
        slow(lambda x: small(x)[:, ::-1], 2, "not explained"),
        slow(lambda x: small(x) / small(x).std(), 2, "off by up to"),
        (lambda x: small(x) - picture(24, 24, 5) / 4, 1, "two different inputs"),
        slow(lambda x: cv2.blur(small(x), (3, 3)), 2, "off by up to"),
        (lambda x: np.random.RandomState(0).rand(24, 24, 3), 1, "no part of an image"),
    ],
)
def test_what_does_not_reproduce_the_input_is_not_accepted(prepare, count, words):
    found = explained(prepare, [picture(40, 47), picture(45, 38, 1) // 2][:count])
    assert not found.preprocessing.is_known
    assert words in found.text


def test_a_letterbox_takes_an_image_that_shrinks_to_less_than_a_row():
    found = Preprocessing(padding=(9,)).preparation((3, 4, 5)).prepare(np.zeros((2, 90, 3)))
    assert found[0, :, 0].tolist() == [9, 0, 9, 9]


def test_close_deviations_are_told_apart_on_an_image_of_low_contrast():
    """One scale would fit it to within a pixel level."""
    deviations = np.array([57.375, 57.12, 58.395])
    found = explained(lambda x: small(x) / deviations, [picture(40, 47) // 3]).preprocessing
    np.testing.assert_allclose(found.scale, 1 / deviations, 1e-6)


@pytest.mark.parametrize(
    "edit",
    [{"scale": [1, 2]}, {"scale": []}, {"padding": ["nan"]}, {"padding": [0], "resize": [30]}],
)
def test_scales_and_paddings_that_do_not_fit_are_refused(edit):
    [(key, text)] = Preprocessing(scale=(1, 2, 3)).entries((3, 8, 8)).items()
    assert from_entries({key: text}).scale == (1, 2, 3)
    with pytest.raises(InputError, match="damaged"):
        from_entries({key: json.dumps(json.loads(text) | edit)})


def test_an_image_that_is_scaled_by_a_factor_is_explained():
    found = explained(
        lambda x: cv2.resize(x - 103.5, None, fx=50 / 38, fy=50 / 38), [picture(45, 38)]
    ).preprocessing
    assert (found.mean.ravel().tolist(), found.scale) == ([103.5] * 3, 1)
    assert found.omitted == ["choice of the image's size"]


def test_what_the_images_cannot_show_is_said():
    assert "order of the channels" in explained(small, [picture(40, 47)[..., [0, 0, 0]]]).text
    assert "needed none" in explained(small, [picture(24, 24)]).preprocessing.omitted[0]
    assert "proportions" in explained(small, [picture(50, 50)]).preprocessing.omitted[0]
    assert "box" in explained(lambda x: x[3:27, 9:33], [picture(60, 83)]).preprocessing.omitted[0]


@pytest.mark.slow
def test_an_unexplained_script_still_checks_an_export(project):
    set_up(project)
    record(project, SCRIPT.format("return planes(cv2.resize(cv2.imread(f), (20, 16))) ** 0.5"))
    result = run(project, "export --record rec -o a.onnx")
    assert "not explained" in result.log
    assert "on 2 of the script's" in result.printed
    assert not onnx.load("a.onnx").metadata_props
    assert "without --record" in refusal(project, "predict", "--record", "rec", "a.png")


@pytest.mark.slow
def test_each_net_is_chosen_by_its_files_and_other_weights_are_noticed(project):
    set_up(project)
    second = SCRIPT.format(TURNED).replace('"net.caffemodel"', '"two/net.caffemodel"')
    os.mkdir("two")
    change = 'net.params["scores"][0].data[...] *= 2; net.save("two/net.caffemodel")'
    record(project, SCRIPT.format(RESIZED) + change + second)
    assert "several nets" in refusal(project, "export", "--record", "rec", "-o", "a.onnx")
    line = "export --record rec -o a.onnx --overwrite --weights"
    assert "RGB" in (log := run(project, f"{line} two/net.caffemodel").log)
    assert "what the script got" not in log
    os.replace("two/net.caffemodel", "net.caffemodel")
    assert "BGR" in (log := run(project, f"{line} net.caffemodel").log)
    assert "from what the script got" in log


def test_compare_finds_what_only_the_scripts_inputs_show(project):
    set_up(project, layer("Power", "out", "data", "out", "power_param { scale: 2 }"))
    record(project, SCRIPT.format("return planes(cv2.resize(cv2.imread(f), (20, 16))) * 9."))
    Path("mine.py").write_text(
        "import torch\nclass Net(torch.nn.Module):\n"
        "    def forward(self, x): return x.clamp(max=1000) * 2"
    )
    run(project, "compare mine.py:Net --model net.prototxt")
    assert project.command("compare", "mine.py:Net", "--record", "rec").code == 1
    run(project, "export --record rec -o a.onnx")
    assert "that the script had given" in run(project, "compare a.onnx --record rec").printed


def test_a_long_video_leaves_a_small_recording(project):
    set_up(project)
    video = cv2.VideoWriter("a.avi", cv2.VideoWriter_fourcc(*"MJPG"), 10, (48, 32))
    for seed in range(30):
        video.write(picture(32, 48, seed))
    video.release()
    script = """import caffe, cv2, numpy as np
net, video = caffe.Net("net.prototxt", caffe.TEST), cv2.VideoCapture("a.avi")
net.copy_from("net.caffemodel")
for _ in range(5):
    net.forward(data=np.random.rand(1, 3, 16, 20))
while (frame := video.read()[1]) is not None:
    net.forward(data=cv2.resize(frame, (20, 16)).transpose(2, 0, 1)[None])
    frame[...] = 0"""
    assert "reproduces 4 inputs exactly" in record(project, script)
    assert len(os.listdir("rec")) == 1 + 4 + 4 + 4
    assert read_recording("rec", []).files[-1] == os.path.abspath("net.caffemodel")


@pytest.mark.slow
@pytest.mark.parametrize("python", ["today", "2.7"])
def test_a_shell_scripts_programs_add_to_one_recording(project, python):
    set_up(project)
    if python != "today":
        old_python(python)
    Path("demo.py").write_text(SCRIPT.format(RESIZED).replace('"a.png", "b.png"', "sys.argv[1:]"))
    Path("demo.py").write_text("import sys" + Path("demo.py").read_text())
    Path("all.sh").write_text("#!/bin/sh\npython demo.py a.png\npython demo.py b.png\n")
    log = run(project, f"run --python {python} --record rec all.sh").log
    assert "reproduces 2 inputs exactly" in log


def test_a_full_recording_does_not_end_the_script(project, monkeypatch):
    set_up(project)
    monkeypatch.setattr(recorder, "_MOST_BYTES", 30_000)
    assert "The recording ends here" in record(project, SCRIPT.format(RESIZED))
    assert Path("new.npy").exists()
    assert len(read_recordings("rec")[0].passes) == 1


def test_folders_and_files_that_are_not_sound_are_refused(project):
    set_up(project)
    Path("demo.py").write_text("")
    assert "not empty" in refusal(project, "run", "--record", ".", "demo.py")
    export = partial(refusal, project, "export", "-o", "a.onnx", "--record")
    assert "not a recording" in export(".")
    assert "Nothing is recorded" in record(project, "", folder="empty")
    assert "Nothing is recorded" in export("empty")
    record(project, SCRIPT.format(RESIZED))
    np.savez(next(Path("rec").glob("image-*")), pixels=np.array([print], object))
    assert "it is damaged" in export("rec")
    Path("rec/recording.json").write_text('{"format": 2}')
    assert "needs a later caffelike" in export("rec")
