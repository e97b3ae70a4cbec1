"""`caffelike evaluate`."""

import os
from dataclasses import replace
from functools import partial

import click

from caffelike.cli.devices import computing, open_device
from caffelike.cli.net_options import net_options
from caffelike.cli.options import batch_size_option, count_option, json_option, repeatable_option
from caffelike.cli.outputs import folder_option, overwrite_option, progress_bar, write_into
from caffelike.errors import require
from caffelike.net_source import NetSource
from caffelike.strings import json_text


@click.command()
@repeatable_option(
    "--weights",
    metavar="PATH",
    help="A .caffemodel, folder or snapshot prefix; by default, the solver's.",
)
@click.option(
    "--source", "data", metavar="PATH", help="Score this database or list, and not the net's."
)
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
    "--ap-version",
    type=click.Choice(["11point", "MaxIntegral", "Integral"]),
    help="A detector's average precision. Default: the solver's, or Integral.",
)
@count_option("--records", help="How many records a Python data layer has.")
@batch_size_option
@click.option("--seed", default=1, metavar="N", help="Seed the draws that a net makes in TEST.")
@folder_option(help="Write tables and pictures here.")
@json_option
@overwrite_option
@net_options("model solver state gpu device")
def evaluate(
    source: NetSource,
    data: str | None,
    labels: str | None,
    blob: str | None,
    test_net: int | None,
    ap_version: str | None,
    records: int | None,
    batch_size: int | None,
    seed: int,
    folder: str | None,
    as_json: bool,
    overwrite: bool,
) -> None:
    """Score models on each test record once, class by class, and name the best.

    A classifier gets its accuracy, a segmenter its mean IoU, and a detector its mAP.
    """
    model, solver, paths = source.model, source.solver, source.paths
    if (model and solver) or not (solver or source.weights):
        raise click.UsageError("give --solver, or --model and --weights")
    if test_net is not None and not solver:
        raise click.UsageError("--test-net needs --solver")
    from caffelike.data import labels as maps
    from caffelike.experiments.evaluation.dataset import read_in_order
    from caffelike.experiments.evaluation.detections import DetectionScorer
    from caffelike.experiments.evaluation.saved_models import (
        find_models,
        score_models,
        snapshots_of_solver,
    )
    from caffelike.experiments.evaluation.scorer import Scorer
    from caffelike.forks.ssd.solver import evaluation_steps
    from caffelike.formats.binary import is_model
    from caffelike.formats.schema import SolverParameter
    from caffelike.graph.build import build_graph
    from caffelike.graph.loader import NetDefinition
    from caffelike.net.module import Net
    from caffelike.randomness.generators import Randomness

    device = open_device(source.device)
    files = [file for written in source.weights for file in find_models(written, paths)]
    model = model or (None if solver else files[0])
    require(
        data or not (model and is_model(paths.mapped(model))),
        f"{model} names only its training data; give --model, --solver or --source",
    )
    definition, owner = replace(source, model=model).read_tested(test_net or 0)
    if owner and not files:
        files = snapshots_of_solver(owner.snapshot_prefix)
        require(files, f"there is no {owner.snapshot_prefix}_iter_N.caffemodel; give --weights")
    sources = maps.sources_of(definition.net.layer, definition.paths)
    read_in_order(definition, data, batch_size, records)
    sources += maps.sources_of(definition.net.layer, definition.paths)

    def make_scorer(tested: NetDefinition) -> Scorer | DetectionScorer:
        net = Net(build_graph(tested), Randomness(seed), device)
        if heads := [x for x in evaluation_steps(net.graph) if blob in (None, x.spec.bottom[0])]:
            version = ap_version or (owner.solver if owner else SolverParameter()).ap_version
            return DetectionScorer(net, heads[-1], version, records)
        require(not ap_version, "--ap-version is for a net with a DetectionEvaluate")
        return Scorer(net, blob, records)

    with computing():
        report, unread = score_models(
            list(dict.fromkeys(files)),
            definition,
            make_scorer,
            sources,
            labels and paths.mapped(labels),
            partial(progress_bar, "Scoring"),
        )
    click.echo(json_text(report.as_json()) if as_json else "\n".join(report.lines()))
    if folder:
        contents = {os.path.join(folder, name): [body] for name, body in report.files().items()}
        write_into(folder, contents, overwrite)
    require(not unread, f"these models could not be loaded: {', '.join(unread)}")
