"""`caffelike evaluate`."""

import os
from functools import partial

import click

from caffelike import glog
from caffelike.cli.devices import computing, device_options, open_log
from caffelike.cli.gflags import Switch
from caffelike.cli.logs import LogFiles
from caffelike.cli.options import path_map_option, state_options
from caffelike.cli.outputs import overwrite_option
from caffelike.cli.progress import progress_bar
from caffelike.cli.run import plugin_option, python_path_option
from caffelike.errors import error_context, require
from caffelike.files import write_whole
from caffelike.paths import Paths
from caffelike.strings import json_text


@click.command()
@click.option("--model", metavar="FILE", help="A train/val net.")
@click.option("--solver", metavar="FILE", help="A solver, in place of --model.")
@click.option(
    "--weights",
    metavar="PATH",
    multiple=True,
    help="A .caffemodel, a snapshot prefix or a folder. Repeatable. Default: the solver's prefix.",
)
@click.option("--source", metavar="PATH", help="Score this database or list, and not the net's.")
@click.option("--labels", metavar="FILE", help="The classes' names. Default: the model's own.")
@click.option(
    "--blob",
    metavar="NAME",
    help="The blob with the scores. By default, the one that the last Accuracy layer reads.",
)
@click.option(
    "--test-net",
    type=click.IntRange(min=0),
    metavar="N",
    help="Which of the solver's test nets to score, counted from 0.",
)
@click.option(
    "--batch-size",
    type=click.IntRange(1, 2**31 - 1),
    metavar="N",
    help="Use this batch size in place of the net's own.",
)
@click.option(
    "--seed",
    type=int,
    default=1,
    metavar="N",
    help="Seed the random draws of a net that makes some in TEST.",
)
@click.option("--output", "-o", "folder", metavar="DIR", help="Write tables and pictures here.")
@click.option("--json", "as_json", cls=Switch, help="Print JSON in place of the tables.")
@overwrite_option
@state_options
@device_options
@path_map_option
@plugin_option
@python_path_option
def evaluate(
    model: str | None,
    solver: str | None,
    weights: tuple[str, ...],
    source: str | None,
    labels: str | None,
    blob: str | None,
    test_net: int | None,
    batch_size: int | None,
    seed: int,
    folder: str | None,
    as_json: bool,
    overwrite: bool,
    stage: str,
    level: int | None,
    device_name: str | None,
    paths: Paths,
) -> None:
    """Score models on each test record once, class by class, and name the best."""
    if (model and solver) or not (solver or weights):
        raise click.UsageError("give --solver, or --model and --weights")
    if test_net is not None and not solver:
        raise click.UsageError("--test-net needs --solver")
    from caffelike.data import labels as maps
    from caffelike.devices import demand_device
    from caffelike.experiments.evaluation.records import read_in_order
    from caffelike.experiments.evaluation.scorer import Scorer
    from caffelike.experiments.evaluation.snapshots import (
        find_models,
        score_models,
        snapshots_of_solver,
    )
    from caffelike.formats.binary import is_model
    from caffelike.formats.schema import NetState
    from caffelike.graph.build import build_graph
    from caffelike.net.module import Net
    from caffelike.randomness.generators import Randomness
    from caffelike.net_source import read_tested

    glog.logger.setLevel("WARNING")
    files = [file for written in weights for file in find_models(written, paths)]
    model = model or (None if solver else files[0])
    require(
        source or not (model and is_model(paths.mapped(model))),
        f"{model} names only its training data; give --model, --solver or --source",
    )
    # `test` always sets the level, and a solver's test net keeps its own.
    stages = stage.split(",") if stage else []
    state = NetState(level=level if solver else level or 0, stage=stages)
    definition, owner = read_tested(model, solver, state, paths, test_net or 0)
    if owner and not files:
        files = snapshots_of_solver(owner.snapshot_prefix)
        require(files, f"there is no {owner.snapshot_prefix}_iter_N.caffemodel; give --weights")
    sources = maps.sources_of(definition.net.layer, definition.paths)
    read_in_order(definition, source, batch_size)
    sources += maps.sources_of(definition.net.layer, definition.paths)
    device = demand_device((device_name or "cpu").partition(",")[0])
    open_log(LogFiles(None, None), device)
    with computing():
        report, unread = score_models(
            list(dict.fromkeys(files)),
            definition,
            lambda net: Scorer(Net(build_graph(net), Randomness(seed), device), blob),
            sources,
            labels and paths.mapped(labels),
            partial(progress_bar, "Scoring"),
        )
    click.echo(json_text(report.as_json()) if as_json else "\n".join(report.lines()))
    if folder:
        with error_context(folder):
            os.makedirs(folder, exist_ok=True)
        contents = {os.path.join(folder, name): [data] for name, data in report.files().items()}
        write_whole(contents, overwrite=overwrite)
    require(not unread, f"these models could not be loaded: {', '.join(unread)}")
