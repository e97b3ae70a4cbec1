"""What the log commands share about the files that they write."""

import os
from collections.abc import Iterable
from contextlib import suppress
from itertools import product

import click

from caffelike.cli.gflags import Switch
from caffelike.errors import require

overwrite_option = click.option("--overwrite", cls=Switch, help="Replace files without a backup.")


def picture_name(context: click.Context, option: click.Parameter, path: str | None) -> str | None:
    """Checked before the logs are read, which may take long."""
    if path is not None and not path.lower().endswith((".png", ".svg", ".pdf")):
        raise click.BadParameter(f"{path!r} does not end in .png, .svg or .pdf")
    return path


def spare(inputs: Iterable[str], outputs: Iterable[str]) -> None:
    for source, target in product(inputs, outputs):
        with suppress(OSError):
            require(not os.path.samefile(source, target), f"{target} would replace {source}")
