"""A port's preprocess.py, and the recorded example with which it can be tested."""

import inspect
import io
import re
import textwrap
from dataclasses import replace
from typing import Any

import numpy as np

from caffelike.data.preparation import Preparation
from caffelike.data.preprocessing import Preprocessing
from caffelike.export.agreement import forget_state
from caffelike.export.axes import Axes
from caffelike.export.port.library import TEMPLATES, Library
from caffelike.export.port.pruning import decided
from caffelike.export.port.syntax import literal
from caffelike.export.project import Project
from caffelike.export.samples import recorded_samples
from caffelike.formats.blobs import Shape

_MEAN_FILE = "mean_image.npy"


def preprocess_files(preprocessing: Preprocessing, shape: Shape) -> dict[str, bytes]:
    """`shape` is that of one image. A mean image that is missing is read when the port runs."""
    files, is_missing = {}, isinstance(preprocessing.mean, str)
    if is_missing:  # Any mean image that is larger than the crop takes the right branches.
        larger = np.zeros((1, shape[1] + 1, shape[2] + 1), np.float32)
        preprocessing = replace(preprocessing, mean=larger, resize=None)
    preparation = preprocessing.preparation(shape)
    mean = f"np.array({literal(preparation.mean.ravel().tolist())}, np.float32).reshape(-1, 1, 1)"
    if preprocessing.mean_size:
        mean = f"np.load(Path(__file__).with_name({literal(_MEAN_FILE)}))"
        if not is_missing:
            np.save(content := io.BytesIO(), preparation.mean)
            files[_MEAN_FILE] = content.getvalue()
    sides = f"CHANNELS, HEIGHT, WIDTH = {literal(shape)[1:-1]}"
    parts = dict.fromkeys(["CHANNELS", "HEIGHT", "WIDTH"], sides) | {
        "LABELS": f"LABELS: list[str] = {literal(list(preprocessing.labels or []))}",
        "MEAN": f"MEAN = {mean}",
        "SCALE": f"SCALE = {literal(preparation.scale)}",
        "RESIZE": f"RESIZE = {'MEAN.shape[1:]' if is_missing else literal(preparation.resize)}",
        "PADDING": f"PADDING = {literal(preparation.padding)}",
        "prepare": _as_function(preparation),
    }
    origin = "script did" if preprocessing.interpolation else "data layer did in TEST"
    about = f"Images as the net's input, prepared as its Caffe {origin}."
    library = Library(f"{TEMPLATES}/preprocess.py", "data/preparation.py")
    text = library.write(about, wanted=["LABELS", "preprocess"], replaced=parts)
    return files | {"preprocess.py": text.encode()}


def _as_function(preparation: Preparation) -> str:
    """The source of `prepare`, with constants for its fields, and only the branches it takes."""
    text = textwrap.dedent(inspect.getsource(Preparation.prepare)).strip()
    text = decided(text, {"self": preparation})
    text = text.replace("getattr(cv2, self.method)", f"cv2.{preparation.method}")
    text = text.replace("[self.method]", f".{preparation.method}").replace("(self, ", "(")
    return re.sub(r"self\.(\w+)", lambda field: field[1].upper(), text)


def example_files(project: Project) -> dict[str, bytes]:
    """A recorded input, the outputs of the Caffe net for it, and test_port.py."""
    axes = Axes(plan := project.plan())
    if not (project.recording and (samples := recorded_samples(project, axes))):
        return {}
    sample = min(samples, key=lambda sample: sum(x.numel() for x in sample.values()))
    if len(sample) == 1 and list(axes.free.get("batch", {}).values()) == [0]:
        sample = {value: tensor[:1] for value, tensor in sample.items()}
    forget_state(project.net)
    outputs = project.net.run({value.name: x for value, x in sample.items()}, list(plan.outputs))
    arrays: dict[str, Any] = {f"input{at}": x.numpy() for at, x in enumerate(sample.values())}
    arrays |= {f"output{at}": outputs[name].numpy() for at, name in enumerate(plan.outputs)}
    tests, example = ["test_net"], project.recording.explanation.example
    if example and not project.request.shapes:
        arrays["image"], arrays["prepared"] = example
        tests.append("test_preprocess")
    level = float(np.abs(project.expected.preprocessing.factor).max())
    np.savez_compressed(content := io.BytesIO(), **arrays)
    calls = "".join(f"    {test}()\n" for test in tests)
    text = Library(f"{TEMPLATES}/test_port.py").write(
        "Holds the port against Caffe's net, on a real input. Run it with python or pytest.",
        f'if __name__ == "__main__":\n{calls}    print("The port agrees with Caffe.")',
        replaced={"SCALE": f"SCALE = {literal(level)}"},
        beside={"model": ["Net"], "preprocess": ["preprocess"]},
    )
    return {"example.npz": content.getvalue(), "test_port.py": text.encode()}
