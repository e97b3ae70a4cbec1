"""The flags that name a net, and those that bring in the layers that it needs."""

import logging
import os
from dataclasses import replace
from functools import partial, wraps
from typing import Any

import click

from caffelike import glog
from caffelike.cli.devices import device_names, device_option, gpu_option
from caffelike.cli.options import (
    Command,
    Decorator,
    integer_in,
    parse_dims,
    path_map_option,
    repeatable_option,
    split_names,
    stacked,
)
from caffelike.errors import CaffelikeError, require
from caffelike.formats.recognition import NAMES, VARIABLE
from caffelike.net_source import NetSource, load_plugin, search_first
from caffelike.strings import for_message

PYTHON_PATH = "caffelike.python_path"  # In the context's meta, for a script in another Python.

_stage_option = click.option(
    "--stage", metavar="NAMES", type=for_message, help="The net's stages, for include rules: a,b."
)
_level_option = click.option(
    "--level",
    type=integer_in(-(2**31)),
    metavar="N",
    help="The net's level, for its include rules. By default 0, or what a solver gives its net.",
)
weights_option = partial(
    click.option, "--weights", metavar="FILES", callback=lambda _, option, text: split_names(text)
)
_OPTIONS: dict[str, Decorator] = {
    "prototxt": click.option("--model", metavar="FILE", required=True, help="The net's prototxt."),
    "model": click.option("--model", metavar="FILE", help="A net. By default, that in --weights."),
    "solver": click.option("--solver", metavar="FILE", help="A solver, in place of --model."),
    "weights": click.option("--weights", metavar="FILE", help="The net's .caffemodel."),
    "models": weights_option(
        help="A .caffemodel, .npz, .safetensors or state_dict, or several: a,b."
    ),
    "record": click.option(
        "--record",
        metavar="DIR",
        help="From `run --record`: the script's preprocessing and inputs, and by default its net.",
    ),
    "state": stacked(_stage_option, _level_option),
    "shape": repeatable_option(
        "--shape",
        metavar="[BLOB=]N,C,H,W",
        help="An input's shape, where the data is absent. C,H,W alone is one record.",
    ),
    "gpu": gpu_option,
    "device": device_option,
}


def net_options(names: str, *, runs_python: bool = True) -> Decorator:
    """Add the named `_OPTIONS`, --path-map, --plugin and --dialect. The command gets `source`.

    A `model`, `solver` or `weights` that the command declares itself goes into `source` too.
    """
    options = [*(_OPTIONS[name] for name in names.split()), path_map_option, _plugin_options]
    if runs_python:
        options.append(_python_options)

    def decorate(command: Command) -> Command:
        @wraps(command)
        def with_source(**flags: Any) -> None:
            weights = flags.pop("weights", None)
            shapes = (shape.rpartition("=") for shape in flags.pop("shape", ()))
            devices = device_names(flags.pop("gpu", None), flags.pop("device", None))
            source = NetSource(
                flags.pop("model", None),
                flags.pop("solver", None),
                flags.pop("paths"),
                split_names(flags.pop("stage", None)),
                flags.pop("level", None),
                {name: parse_dims(dims, "--shape") for name, _, dims in shapes},
                weights=[weights] if isinstance(weights, str) else list(weights or ()),
                device=devices[0] if devices else None,  # As in Caffe, only train uses several.
            )
            if folder := flags.pop("record", None):
                source = source.with_recording(folder)
            command(source=source, **flags)

        return stacked(*options)(with_source)

    return decorate


def with_net_and_weights(source: NetSource) -> NetSource:
    """A .caffemodel serves as both, whichever flag names it."""
    from caffelike.formats.binary import is_model

    model, solver, weights = source.model, source.solver, source.weights
    if (model and solver) or not (model or solver or weights):
        raise click.UsageError("give either --model or --solver, or a .caffemodel as --weights")
    if model and not weights and is_model(source.paths.mapped(model)):
        return replace(source, weights=[model])
    if not (model or solver):
        model = source.find_weights() or ""
        require(is_model(model), f"{model}: this is not a caffemodel")
    return replace(source, model=model)


def _choose_dialect(context: click.Context, option: click.Parameter, name: str | None) -> None:
    """Through the environment, so that a script's child processes follow it too."""
    if name is None:
        return
    before, os.environ[VARIABLE] = os.environ.get(VARIABLE, ""), name
    context.call_on_close(lambda: os.environ.update({VARIABLE: before}))


def _plugin_options(command: Command) -> Command:
    """Add --plugin and --dialect. An error in users' code ends the command with its traceback."""

    @repeatable_option(
        "--plugin",
        "plugins",
        metavar="FILE|MODULE",
        help="Load layer types made with caffelike.register_layer.",
    )
    @click.option(
        "--dialect",
        type=click.Choice(NAMES, case_sensitive=False),
        metavar="NAME",
        expose_value=False,
        callback=_choose_dialect,
        help=f"Read layers as this fork does, whatever the net shows: {', '.join(NAMES)}.",
    )
    @wraps(command)
    def with_plugins(plugins: tuple[str, ...], **others: Any) -> None:
        try:
            for plugin in plugins:
                load_plugin(plugin)
            command(**others)
        except CaffelikeError as error:
            from caffelike.layers.user_code import UserCodeError

            if isinstance(error, UserCodeError):
                place = f"In {error.place}:"
                glog.say("user_code.py:0", place, error.traceback(), level=logging.ERROR)
            raise

    return with_plugins


def _extend_path(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> None:
    folders = [folder for value in values for folder in value.split(os.pathsep) if folder]
    search_first(folders)
    context.meta[PYTHON_PATH] = list(map(os.path.abspath, folders))


def _choose_python(context: click.Context, option: click.Parameter, version: str | None) -> None:
    if version:
        from caffelike.compat.interpreters import choosing

        context.with_resource(choosing(version))


_python_options = stacked(
    repeatable_option(
        "--python-path",
        metavar="DIR",
        expose_value=False,
        callback=_extend_path,
        help="Look here first for the modules of Python layers.",
    ),
    click.option(
        "--python",
        metavar="2|3|3.6|today|PATH",
        expose_value=False,
        callback=_choose_python,
        help="The Python for the project's code. By default its files and their age decide.",
    ),
)
# For commands that run a project's nets, but are not given one. The command gets `paths`.
project_options = stacked(path_map_option, _plugin_options, _python_options)
