"""Putting the subtraction of the mean, and the scaling, into a deploy net as layers."""

from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np

from caffelike import glog
from caffelike.check.deploy import Deploy
from caffelike.data.preprocessing import NO_MEAN, Preprocessing, listed, transform_of
from caffelike.errors import require
from caffelike.formats.blobs import Array, Shape, describe
from caffelike.formats.kinds import kind_of
from caffelike.formats.schema import LayerParameter
from caffelike.names import Names
from caffelike.paths import Paths


@dataclass(frozen=True)
class Baking:
    """The data layers' transforms, and a mean or scale that replaces the first input's."""

    transforms: bool = False
    mean: Array | None = None
    scale: float | None = None


def bake(
    deploy: Deploy, baking: Baking, known: Preprocessing, paths: Paths
) -> dict[str, Preprocessing]:
    """Add the layers to `deploy`. Return the mean and scale of each input that now takes pixels.

    `known` is the first input's preprocessing, for when it has no data layer.
    """
    inputs = [layer for layer in deploy.net.layer if kind_of(layer).is_input]
    shapes = {
        name: tuple(shape.dim)
        for layer in inputs
        for name, shape in zip(layer.top, layer.input_param.shape, strict=True)
    }
    require(
        deploy.data_layers or known.is_known or not baking.transforms,
        "--bake-transform: the net has no data layer; give --mean or --scale",
    )
    names, at, baked = Names(layer.name for layer in deploy.net.layer), count(len(inputs)), {}
    for position, (name, shape) in enumerate(shapes.items()):
        own = Preprocessing()
        if baking.transforms and position == 0 and known.is_known:
            own = known
        elif baking.transforms and name in deploy.data_layers:
            own = transform_of(deploy.data_layers[name], paths)
        own = Preprocessing(baking.mean, baking.scale).over(own) if position == 0 else own
        steps = {}
        if (mean := own.mean_values()).any():
            steps["mean"] = _frozen("Bias", -fitted(mean, shape, "mean", f"input {name!r}"))
        if isinstance(own.factor, tuple):
            steps["scale"] = _frozen("Scale", fitted(np.array(own.factor), shape, "scale"))
        elif own.factor != 1:
            steps["scale"] = {"type": "Power", "power_param": {"scale": own.factor}}
        for role, fields in steps.items():
            title, baked[name] = names.claim(f"{name}_{role}"), own
            layer = LayerParameter(name=title, bottom=[name], top=[name], **fields)
            deploy.net.layer.insert(next(at), layer)
    return baked


def _frozen(kind: str, values: Array) -> dict[str, Any]:
    """The fields of a Bias or Scale that holds these values."""
    values = values.ravel() if values[0].size == 1 else values
    blob = {"shape": {"dim": values.shape}, "data": values.ravel().tolist()}
    block = {f"{kind.lower()}_param": {"num_axes": values.ndim}}
    return {"type": kind, "param": [{"lr_mult": 0}], "blobs": [blob], **block}


def left_to_do(known: Preprocessing, baking: Baking) -> Preprocessing:
    """The preprocessing of the first input once `bake` has done part of it."""
    if baking.mean is None and not baking.transforms:
        return known if baking.scale is None else replace(known, scale=1)
    if not baking.transforms and baking.scale is None and known.scale not in (None, 1):
        glog.warn(
            f"The net lacks its data's scale of {listed(known.scale)}; --bake-transform adds it"
        )
    size = Preprocessing(baking.mean).mean_size or known.resize or known.mean_size
    return replace(known, mean=NO_MEAN, scale=1, resize=size or known.resize)


def fitted(values: Array, shape: Shape, what: str, where: str = "the input") -> Array:
    """A value for each channel, or the centre of an image, as a data layer crops in TEST."""
    misfit = f"the {what} is {describe(values.shape)}, but {where} is {describe(shape)}"
    require(len(shape) > 1 and len(values) in (1, shape[1]), misfit)
    values = np.broadcast_to(values, (shape[1], *values.shape[1:]))
    if values[0].size == 1:
        return values.reshape(-1, *[1] * (len(shape) - 2))
    require(values.ndim == len(shape) - 1, misfit)
    sides = list(zip(values.shape, shape[1:], strict=True))
    require(all(side >= crop for side, crop in sides), misfit)
    return values[tuple(slice((side - crop) // 2, (side + crop) // 2) for side, crop in sides)]
