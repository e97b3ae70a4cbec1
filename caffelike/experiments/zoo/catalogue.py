"""From a model's name and a user's choices to its files."""

import math
import os
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from caffelike import glog
from caffelike.data.preprocessing import of_layer
from caffelike.errors import InputError, did_you_mean, error_context, require, require_none
from caffelike.experiments.notation import parse_filler, readable
from caffelike.experiments.zoo import classic, ends, residual
from caffelike.experiments.zoo.defaults import fit_to_data
from caffelike.experiments.zoo.design import Design, Fields, ZooModel
from caffelike.experiments.zoo.stack import Stack
from caffelike.formats.metadata import as_comments
from caffelike.formats.overrides import override
from caffelike.formats.schema import LayerParameter, NetParameter, SolverParameter
from caffelike.paths import Paths

NAMES = "lenet, perceptron, alexnet, resnet-N, plain-N, cifar-resnet-N, cifar-plain-N, wrn-N-K"
_CLASSICS = {"lenet": classic.LENET, "perceptron": classic.PERCEPTRON, "alexnet": classic.ALEXNET}
_DEEPEST, _WIDEST = 5000, 1000
_MOST_ONE_HOT = 10_000


def find_model(name: str) -> ZooModel:
    name = name.lower().replace("_", "-")
    if name in _CLASSICS:
        return _CLASSICS[name]
    with error_context(name):
        if match := re.fullmatch(r"(cifar-?)?(resnet|plain)-?([0-9]{1,9})", name):
            depth, plain = _depth(match[3]), match[2] == "plain"
            if depth in residual.IMAGENET_STAGES and not match[1]:
                return residual.imagenet_resnet(depth, plain)
            return residual.cifar_resnet(depth, plain)
        if match := re.fullmatch(r"wrn-?([0-9]{1,9})-([0-9]{1,9})", name):
            require(int(match[2]) <= _WIDEST, f"the width is past the limit of {_WIDEST}")
            return residual.wrn(_depth(match[1]), int(match[2]))
    hint = did_you_mean(name, [*_CLASSICS, "resnet-50", "cifar-resnet-56", "wrn-28-10"])
    raise InputError(f"there is no model {name!r} among {NAMES}{hint}")


def _depth(digits: str) -> int:
    require(int(digits) <= _DEEPEST, f"the depth is past the limit of {_DEEPEST}")
    return int(digits)


def generate(
    name: str,
    folder: str,
    *,
    rules: bool = False,
    snapshots: str | None = None,
    overrides: Iterable[tuple[str, str]] = (),
    **choices: Any,
) -> dict[str, str]:
    """Texts by their paths in `folder`. `choices` are fields of Design, or None to leave them."""
    model = find_model(name)
    with error_context(model.title):
        require(model.rules or not rules, "--rules is for the perceptron and WRNs")
        chosen = {name: value for name, value in choices.items() if value is not None}
        design = _choose(model.design, fit_to_data(model.design, chosen))
        train_val, deploy = _nets(model, design)
    title, net_file = model.title, os.path.join(folder, "train_val.prototxt")
    size = " x ".join(map(str, design.input_size))
    about = f"{title} for inputs of {size} in {design.classes} classes, written by caffelike zoo."
    data = [layer for layer in train_val.layer if layer.name == "data"]
    recorded = replace(of_layer(data[-1], data, Paths()), is_draft=True).entries(design.input_size)
    files = {
        net_file: readable(train_val, about),
        os.path.join(folder, "deploy.prototxt"): readable(deploy, about) + as_comments(recorded),
    }
    overrides = list(overrides)
    shared = {"test_iter": [_test_iter(design, "test_iter" in dict(overrides))]}
    solvers: dict[str, Fields] = {"solver": model.solver, **(model.rules if rules else {})}
    for stem, fields in solvers.items():
        prefix = os.path.join(
            snapshots or folder, title.lower() + ("" if stem == "solver" else f"_{stem}")
        )
        solver = SolverParameter(**shared, **fields)
        override(solver, [("net", net_file), ("snapshot_prefix", prefix), *overrides])
        if overrides:
            from caffelike.solvers.definition import setting_errors  # It brings torch.

            with error_context("--set"):
                require_none(setting_errors(solver))
        comment = f"Trains {title}. Paths start from the folder where caffelike zoo was run."
        files[os.path.join(folder, f"{stem}.prototxt")] = readable(solver, comment)
    return files


def _choose(published: Design, choices: dict[str, Any]) -> Design:
    for name in choices:
        require(getattr(published, name) is not None, f"it has no --{name} to choose")
    size = choices.get("input_size", published.input_size)
    if len(size) < 3:
        size = (published.input_size[0], *(size * 2)[:2])
    implied: dict[str, Any] = {}
    if size[1:] != published.input_size[1:]:
        implied |= {"resize": (), "crop": published.crop and size[1] == size[2]}
    if size[0] != published.input_size[0] and "," in published.mean:
        implied["mean"] = "128"
    if published.bias and choices.get("activation", "relu") != "relu":
        implied["bias"] = 0  # It is there to give ReLUs positive inputs, and would saturate others.
    design = replace(published, **implied | choices | {"input_size": size})
    for name in ("mean", "scale", "mirror", "crop") if design.backend == "hdf5" else ():
        require(name not in choices, f"HDF5Data transforms nothing, so it takes no --{name}")
    if "resize" in choices:
        require(design.backend == "images", "--resize needs --backend images")
        fits = min(design.resize) >= size[1] if design.crop else design.resize == size[1:]
        require(fits, "--resize must be the input size, or with --crop a larger one")
    require(
        design.classes <= _MOST_ONE_HOT or design.cost not in ("quadratic", "cross-entropy"),
        f"this cost takes at most {_MOST_ONE_HOT} classes",
    )
    return design if design.crop else replace(design, resize=())


def _nets(model: ZooModel, design: Design) -> tuple[NetParameter, NetParameter]:
    """For training and testing, and for deployment."""
    train_val, deploy = (
        Stack(design.input_size, parse_filler(design.filler), design.width_scale) for _ in range(2)
    )
    with error_context("the data's paths"):
        paths = design.train + design.test + design.mean
        require(paths.isprintable(), "they must be printable UTF-8")
    train_val.layers += [ends.data_layer(design, phase) for phase in ("TRAIN", "TEST")]
    ends.add_cost(train_val, design, model.body(train_val, design))
    shape = {"shape": [{"dim": [1, *design.input_size]}]}
    deploy.layers.append(LayerParameter(name="data", type="Input", top=["data"], input_param=shape))
    ends.add_prediction(deploy, design, model.body(deploy, design))
    return (
        NetParameter(name=model.title, layer=train_val.layers),
        NetParameter(name=model.title, layer=deploy.layers),
    )


def _test_iter(design: Design, is_overridden: bool) -> int:
    images, batch = design.test_images, design.test_batch_size
    if images % batch and not is_overridden:
        glog.warn(
            f"Batches of {batch} do not divide the {images} test images, so a test counts some "
            "twice; --test-batch-size mends that"
        )
    return math.ceil(images / batch)
