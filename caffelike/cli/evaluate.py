"""`caffelike evaluate`."""

import os
from typing import Any

import click

from caffelike.cli.devices import computing, open_device
from caffelike.cli.net_options import net_options
from caffelike.cli.options import batch_size_option, count_option, json_option, repeatable_option
from caffelike.cli.outputs import folder_option, overwrite_option, write_into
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
@click.option(
    "--labels", "names_file", metavar="FILE", help="The classes' names. Default: the model's own."
)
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
@count_option("--records", help="How many records a Python layer has, or WindowData is to draw.")
@batch_size_option
@click.option("--seed", default=1, metavar="N", help="Seed the draws that a net makes in TEST.")
@folder_option(help="Write tables and pictures here.")
@json_option
@overwrite_option
@net_options("model solver state gpu device")
def evaluate(
    source: NetSource, folder: str | None, as_json: bool, overwrite: bool, **settings: Any
) -> None:
    """Score models on each test record once, class by class, and name the best.

    A classifier gets its accuracy, a segmenter its mean IoU, and a detector its mAP.
    """
    if (source.model and source.solver) or not (source.solver or source.weights):
        raise click.UsageError("give --solver, or --model and --weights")
    if settings["test_net"] is not None and not source.solver:
        raise click.UsageError("--test-net needs --solver")
    from caffelike.experiments.evaluation import saved_models

    device = open_device(source.device)
    with computing():
        report, unread = saved_models.evaluate(source, device, **settings)
    click.echo(json_text(report.as_json()) if as_json else "\n".join(report.lines()))
    if folder:
        contents = {os.path.join(folder, name): [body] for name, body in report.files().items()}
        write_into(folder, contents, overwrite)
    require(not unread, f"these models could not be loaded: {', '.join(unread)}")
