"""Commands that work on definitions without running them: check, draw and upgrade."""

import json
import os
from typing import TYPE_CHECKING

import click

from caffelike import glog
from caffelike.cli.net_options import net_options
from caffelike.cli.options import PHASE, json_option
from caffelike.errors import require
from caffelike.files import write_whole
from caffelike.net_source import NetSource

if TYPE_CHECKING:
    from caffelike.check.project import Report

_TEXT_FORMATS = {"dot": "dot", "gv": "dot", "mermaid": "mermaid", "mmd": "mermaid"}
_TEXT_ENDINGS = (".prototxt", ".pbtxt", ".txt", ".pt", ".proto", ".prototext", ".textproto")


_phase_option = click.option(
    "--phase", type=PHASE, help="By default TEST, or TRAIN for a solver or a train-only net."
)


def _check_file(source: NetSource, file: str, phase: str | None) -> tuple["Report", int]:
    """Also return the number of the report's main net."""
    from caffelike.check.project import check_file, check_fit
    from caffelike.formats.schema import NetState

    state = NetState(phase=phase, level=source.level, stage=source.stages)
    report = check_file(source.paths.mapped(file), state, source.paths, source.shapes)
    if found := source.find_weights():
        check_fit(report, found)
    return report, int(phase == "TEST" and len(report.nets) > 1)


@click.command()
@click.argument("file")
@_phase_option
@json_option
@click.option("--stubs", metavar="FILE", help="Write a plug-in's skeleton for the unknown types.")
@net_options("weights shape state", runs_python=False)
def check(
    source: NetSource, file: str, phase: str | None, as_json: bool, stubs: str | None
) -> None:
    """Show the shapes, errors and warnings of a net, solver or .caffemodel, without data.

    Given a project's folder, it lists what is there, what will run, and the commands to type.

    With --weights, it shows how a net differs from the one that trained that model.
    """
    if os.path.isdir(folder := source.paths.mapped(file)):
        has_state = phase or source.stages or source.level is not None
        if has_state or stubs or source.shapes or source.weights:
            raise click.UsageError("the flags that describe one net need a FILE, not a folder")
        from caffelike.projects.folder import check_folder

        found = check_folder(folder, source.paths, click.get_current_context().params["plugins"])
        click.echo(json.dumps(found.as_json()) if as_json else found.as_text())
        click.get_current_context().exit(1 if found.errors else 0)
    from caffelike.check import summary

    report, main = _check_file(source, file, phase)
    click.echo(json.dumps(summary.as_json(report, main)) if as_json else summary.as_text(report))
    if stubs:
        from caffelike.check.stubs import write_stubs

        write_stubs(report, stubs)
    click.get_current_context().exit(1 if report.errors else 0)


@click.command()
@click.argument("file")
@click.option("--output", "-o", metavar="FILE", help="A .dot, .mmd, .png, .svg, .pdf or .jpg.")
@click.option(
    "--format",
    "kind",
    metavar="KIND",
    help="dot, mermaid, png and so on. By default, the output's ending decides.",
)
@click.option(
    "--rankdir",
    type=click.Choice(["TB", "LR", "BT", "RL"]),
    default="TB",
    help="The direction of the drawing. TB is top to bottom.",
)
@_phase_option
@net_options("weights shape state", runs_python=False)
def draw(
    source: NetSource,
    file: str,
    phase: str | None,
    output: str | None,
    kind: str | None,
    rankdir: str,
) -> None:
    """Draw a net with its shapes, as text or through Graphviz."""
    from caffelike.check.draw import IMAGE_FORMATS, Drawing

    kind = (kind or os.path.splitext(output or "")[1][1:] or "dot").lower()
    if kind not in (*_TEXT_FORMATS, *IMAGE_FORMATS):
        raise click.UsageError(f"{kind} is not one of dot, mermaid, {', '.join(IMAGE_FORMATS)}")
    report, main = _check_file(source, file, phase)
    require(report.nets, "; ".join(report.errors))
    for remark in report.errors + report.findings.texts("note"):
        glog.warn(remark)
    drawing = Drawing(report.nets[main], rankdir)
    if kind in IMAGE_FORMATS:
        content = drawing.image(kind)
    else:
        content = (drawing.dot() if _TEXT_FORMATS[kind] == "dot" else drawing.mermaid()).encode()
    _deliver(content, output)


@click.command()
@click.argument("file")
@click.argument("output", required=False)
def upgrade(file: str, output: str | None) -> None:
    """Rewrite an old net, solver or .caffemodel in today's format, to OUTPUT or to stdout.

    An OUTPUT such as net.prototxt gets a .caffemodel's definitions, without the weights.
    """
    from caffelike.formats import binary, prototxt
    from caffelike.formats.upgrade import upgraded_file

    if output and output.lower().endswith(_TEXT_ENDINGS) and binary.is_model(file):
        from caffelike.formats.metadata import as_comments, read_metadata
        from caffelike.formats.recovery import FORK_SETTINGS

        definition = NetSource(file).read("TRAIN")
        for name in sorted(definition.incomplete):
            glog.warn(f"{file}: layer {name!r}: {FORK_SETTINGS}; add them to {output}")
        text = prototxt.render(definition.net) + as_comments(read_metadata(file))
        _deliver(text.encode(), output)
        return
    content, is_text = upgraded_file(file)
    if not (output or is_text):
        raise click.UsageError("a binary file needs an OUTPUT")
    _deliver(content, output)


def _deliver(content: bytes, output: str | None) -> None:
    if output:
        write_whole({output: [content]})
        glog.note(f"Wrote {output}")
    else:
        click.echo(content, nl=False)
