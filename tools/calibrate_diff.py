"""Count the false alarms and the catches of `caffelike diff`, on real Caffe runs.

    CAFFE_PREFIX=/path/to/caffe python -m tools.calibrate_diff FOLDER [--first-seed N]

The logs stay in FOLDER, and are not made twice. Every log is judged with its echo cut off.
Seeds from 1 set the thresholds; after a change to those, count on seeds never used before.
"""

import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import mean

import click

from caffelike.logs import Log, compare, read_log
from caffelike.logs.diff_report import LogComparison
from tools import calibration_runs as runs

SEED_PAIRS, KERNEL_PAIRS = 6, 4


@dataclass(frozen=True)
class View:
    """Each run displays every iteration. Leaving lines out gives the log of any other display."""

    displays: tuple[int, int] = (20, 20)
    end: int | None = None
    tests: bool = True
    references: int = 0


VIEWS = {
    "display 20": View(),
    "display 1": View((1, 1)),
    "display 20 and 50": View((20, 50)),
    "display 100": View((100, 100)),
    "display 20, no tests": View(tests=False),
    "display 10, first 200 iterations": View((10, 10), end=200),
    "display 20, four more references": View(references=4),
}


@dataclass(frozen=True)
class Pair:
    net: str
    group: str
    change: str
    first: Path
    second: Path
    # All the unchanged runs of the net.
    plain: list[Path]


def pairs(folder: Path, first_seed: int) -> Iterator[Pair]:
    seeds = range(first_seed, first_seed + 2 * SEED_PAIRS)
    for net, recipe in runs.RECIPES.items():
        if first_seed == 1 and net in runs.UNSEEN_NETS:
            continue
        plain = [runs.train(folder, net, recipe, seed) for seed in seeds]
        for first, second in zip(plain[::2], plain[1::2], strict=True):
            yield Pair(net, "alike", "seed", first, second, plain)
        for index in range(KERNEL_PAIRS):
            kernel = runs.KERNELS[index % len(runs.KERNELS)]
            other = runs.train(folder, net, recipe, seeds[index], kernel)
            yield Pair(net, "alike", "BLAS kernel", plain[index], other, plain)
        for group, changes in ("material", runs.material_changes), ("mild", runs.mild_changes):
            for index, (change, changed) in enumerate(changes(recipe)):
                log = runs.train(folder, f"{net}-{change}", changed, seeds[index])
                # Against the same seed and another in turn, as users have both.
                yield Pair(net, group, change, plain[index + (index + len(net)) % 2], log, plain)


@cache
def as_displayed(log: Path, display: int, end: int | None, tests: bool) -> Log:
    """The log from its first iteration on, as Caffe writes it with this `display`."""
    kept, iteration = [], -1
    for line in log.read_text().splitlines(keepends=True):
        if found := re.search(r"\] Iteration (\d+)", line):
            iteration = int(found[1])
        if end is not None and iteration > end:
            break
        if iteration >= 0 and (tests if " Test" in line else iteration % display == 0):
            kept.append(line)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, log.name).write_text("".join(kept))
        return read_log(Path(scratch, log.name))


def judge(pair: Pair, view: View) -> LogComparison:
    spare = [log for log in reversed(pair.plain) if log not in (pair.first, pair.second)]
    paths = [pair.first, pair.second, *spare[: view.references]]
    a, b, *references = (
        as_displayed(path, view.displays[path == pair.second], view.end, view.tests)
        for path in paths
    )
    return compare(a, b, references)


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(resolve_path=True, path_type=Path))
@click.option("--first-seed", default=101, show_default=True)
@click.option("--images", type=Path, default="/usr/share/datasets/fashion-mnist")
def main(folder: Path, first_seed: int, images: Path) -> None:
    runs.make_data(folder, images)
    every_pair = list(pairs(folder, first_seed))
    for number, (title, view) in enumerate(VIEWS.items()):
        verdicts = defaultdict(list)
        for pair in every_pair:
            differs = judge(pair, view).different
            for row in "", *([pair.change, f"net {pair.net}"] if number == 0 else []):
                verdicts[pair.group, row].append(differs)
        print(f"{title}: pairs said to differ")
        for (group, row), found in sorted(verdicts.items()):
            print(f"  {group:9}{row:28}{sum(found):3} of {len(found):3} {mean(found):7.1%}")


if __name__ == "__main__":
    main()
