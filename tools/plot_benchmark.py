"""Draw the training times in the benchmark's CSV files, with a panel for each net.

python -m tools.plot_benchmark docs/gpu.csv -o docs/images/gpu.png
"""

import csv
import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import click
from matplotlib.figure import Figure

_PANELS_IN_A_ROW = 5


def read(files: Iterable[Path]) -> dict[str, dict[str, float]]:
    """Milliseconds by net and program, without the scripts and the runs that gave no figure."""
    times: dict[str, dict[str, float]] = defaultdict(dict)
    for file in files:
        for row in csv.DictReader(file.read_text().splitlines()):
            if row["ms"][:1].isdigit() and "step(1)" not in row["program"]:
                times[f"{row['net']}, {row['batch']}"][row["program"]] = float(row["ms"])
    return times


@click.command(help=__doc__)
@click.argument("files", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("-o", "--output", type=Path, required=True)
@click.option("--title", default="Milliseconds for a training iteration (shorter is faster)")
def main(files: tuple[Path, ...], output: Path, title: str) -> None:
    times = read(files)
    programs = list(dict.fromkeys(program for each in times.values() for program in each))
    rows = math.ceil(len(times) / _PANELS_IN_A_ROW)
    figure, bars = Figure(figsize=(11, 0.9 + 1.7 * rows), layout="constrained"), {}
    for number, (net, figures) in enumerate(times.items(), 1):
        axes = figure.add_subplot(rows, _PANELS_IN_A_ROW, number)
        for program, milliseconds in figures.items():
            place = programs.index(program)
            bars[program] = axes.barh(place, milliseconds, color=f"C{place}")
            axes.bar_label(bars[program], fmt="{:,g}", padding=3)
        axes.set(xlim=(0, 1.35 * max(figures.values())), ylim=(len(programs) - 0.5, -0.5))
        axes.set_title(net, loc="left")
        axes.set_axis_off()
    figure.suptitle(title)
    figure.legend(bars.values(), bars, loc="outside lower center", ncols=len(bars), frameon=False)
    figure.savefig(output, dpi=100)


if __name__ == "__main__":
    main()
