"""`caffelike compare`."""

import inspect
import json
import os
import re
import runpy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click

from caffelike.cli.devices import computing
from caffelike.cli.gflags import Switch
from caffelike.cli.net_options import net_options, with_net_and_weights
from caffelike.cli.options import (
    finite_mean,
    json_option,
    mean_option,
    read_mean,
    repeatable_option,
    split_names,
    tolerance_option,
)
from caffelike.cli.outputs import overwrite_option, spare, with_diffs_exit_codes
from caffelike.errors import InputError, did_you_mean, require
from caffelike.net_source import NetSource


@click.command()
@click.argument("port", metavar="FILE:NAME|FILE.onnx")
@click.option("--solver", metavar="FILE", help="A solver, to compare the training too.")
@click.option(
    "--state",
    metavar="FILE",
    help="Load this state_dict into the port, to check your own conversion of the weights.",
)
@click.option("--own-weights", cls=Switch, help="Compare the weights that the port comes with.")
@click.option(
    "--loss",
    metavar="FILE:NAME",
    help="Your loss function. It takes the port's output and the labels.",
)
@click.option(
    "--optimizer",
    metavar="FILE:NAME",
    help="Your function that returns an optimizer for the port, and perhaps a scheduler.",
)
@click.option(
    "--save",
    metavar="FILE",
    help="Write Caffe's weights as the port's .pt, or the port's as a .caffemodel.",
)
@click.option("--rgb", cls=Switch, help="The port takes the channels in reverse order.")
@mean_option(help="The port subtracts this itself.")
@click.option(
    "--scale",
    metavar="X|B,G,R",
    callback=finite_mean,
    help="The port then multiplies by this itself.",
)
@click.option("--outputs", metavar="BLOBS", help="The port ends at these blobs (a,b).")
@repeatable_option(
    "--allow",
    metavar="CAUSE",
    help="Pass a port that differs only by this cause, as the report names it.",
)
@tolerance_option("--tolerance", default=1e-4, help="The largest error of one layer.")
@json_option
@with_diffs_exit_codes
@net_options("model models record shape state")
@overwrite_option
def compare(
    source: NetSource,
    port: str,
    loss: str | None,
    optimizer: str | None,
    mean: str | None,
    scale: str | None,
    outputs: str | None,
    as_json: bool,
    **others: Any,
) -> None:
    """Find the first layer in which a PyTorch port or an ONNX file differs from Caffe's net.

    NAME is a module, its class, or a function that returns one, and may have arguments, as in
    'mine.py:Net(classes=10)'. Without --weights, random ones are used. The exit code is 0 if the
    two agree, 1 if they differ, and 2 on trouble.
    """
    source = with_net_and_weights(source)
    named, files, paths = source.model, source.weights, source.paths
    spare(filter(None, [named, others["state"], *files]), filter(None, [others["save"]]))
    from caffelike import compare as library

    # What the user's code prints must not get into the report.
    with computing(for_script=True), redirect_stdout(sys.stderr), _importing() as load:
        function = load(loss) if loss else None
        result = library.compare(
            port if port.lower().endswith(".onnx") else _module(port, load),
            model=None if named in files else named,
            solver=source.solver,
            weights=files,
            record=source.recording,
            loss=load(f"{loss}()") if inspect.isclass(function) else function,
            optimizer=load(optimizer) if optimizer else None,
            mean=read_mean(mean, paths),
            scale=read_mean(scale, paths),
            shape=source.shapes,
            outputs=split_names(outputs),
            stages=source.stages,
            level=source.level,
            path_map=paths,
            **others,
        )
    click.echo(json.dumps(result.as_json(), indent=2) if as_json else result.as_text().rstrip("\n"))
    click.get_current_context().exit(0 if result.consistent else 1)


@contextmanager
def _importing() -> Iterator[Callable[[str], Any]]:
    """Gives a function from FILE:NAME or MODULE:NAME to the object. Each file is run once."""
    from caffelike.layers.user_code import user_code

    files: dict[str, object] = {}
    search_path = list(sys.path)

    def load(text: str) -> Any:
        if not (parts := re.fullmatch(r"(.+?):((\w+)[\w.]*(\(.*)?)", text, re.DOTALL)):
            raise InputError(f"{text}: give FILE:NAME, as in mine.py:Net, or a .onnx file")
        source, expression, first, _ = parts.groups()
        is_file = source.endswith(".py") or os.sep in source or os.path.isfile(source)
        require(not is_file or os.path.isfile(source), f"{source}: there is no such file")
        key = os.path.abspath(source) if is_file else source
        if key not in files:
            sys.path.append(os.getcwd())
            with user_code(source):
                files[key] = _run_file(key) if is_file else import_module(source)
        require(
            hasattr(files[key], first),
            f"{source} has no {first!r}{did_you_mean(first, vars(files[key]))}",
        )
        with user_code(text):
            return eval(expression, {first: getattr(files[key], first)} | vars(files[key]))

    try:
        yield load
    finally:
        sys.path[:] = search_path


def _run_file(path: str) -> SimpleNamespace:
    """A file inside a package is run as part of it, so that its relative imports work."""
    folder, packages = os.path.dirname(path), list[str]()
    sys.path.insert(0, folder)
    while os.path.isfile(os.path.join(folder, "__init__.py")):
        folder, package = os.path.split(folder)
        packages.insert(0, package)
    if not packages:  # A package needs no __init__.py.
        here = Path.cwd()
        root = here if here in Path(folder).parents else Path(folder).parent
        folder, packages = str(root), list(Path(folder).relative_to(root).parts)
    sys.path.append(folder)
    name = ".".join([*packages, f"_compared_{Path(path).stem}"])
    return SimpleNamespace(**runpy.run_path(path, run_name=name))


def _module(text: str, load: Callable[[str], Any]) -> Any:
    from torch import nn

    if callable(given := load(text)) and not isinstance(given, nn.Module):
        parameters = inspect.signature(given).parameters.values()
        needed = [x.name for x in parameters if x.default is x.empty and x.kind < x.VAR_POSITIONAL]
        require(
            not needed,
            f"{text} needs the arguments {', '.join(needed)}; give them as '{text}(...)'",
        )
        given = load(f"{text}()")
    require(
        isinstance(given, nn.Module), f"{text} gives a {type(given).__name__}, not a torch module"
    )
    return given
