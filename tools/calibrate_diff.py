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
from pathlib import Path

import click

from tools import calibration_runs as runs

SEED_PAIRS, KERNEL_PAIRS = 6, 4
# Each run displays every iteration. Leaving lines out gives the log of any other display.
VIEWS = {
    "display 20": (20, 20, None),
    "display 1": (1, 1, None),
    "display 20 and 50": (20, 50, None),
    "display 100": (100, 100, None),
    "first 200 iterations": (10, 10, 200),
}


@dataclass(frozen=True)
class Pair:
    net: str
    group: str
    change: str
    first: Path
    second: Path


def pairs(folder: Path, first_seed: int) -> Iterator[Pair]:
    seeds = range(first_seed, first_seed + 2 * SEED_PAIRS)
    for net, recipe in runs.RECIPES.items():
        if first_seed == 1 and net in runs.UNSEEN_NETS:
            continue
        plain = [runs.train(folder, net, recipe, seed) for seed in seeds]
        for first, second in zip(plain[::2], plain[1::2], strict=True):
            yield Pair(net, "alike", "seed", first, second)
        for index in range(KERNEL_PAIRS):
            kernel = runs.KERNELS[index % len(runs.KERNELS)]
            other = runs.train(folder, net, recipe, seeds[index], kernel)
            yield Pair(net, "alike", "BLAS kernel", plain[index], other)
        for group, changes in ("material", runs.material_changes), ("mild", runs.mild_changes):
            for index, (change, changed) in enumerate(changes(recipe)):
                log = runs.train(folder, f"{net}-{change}", changed, seeds[index])
                # Against the same seed and another in turn, so that no log is counted twice.
                yield Pair(net, group, change, plain[index + (index + len(net)) % 2], log)


def as_displayed(log: Path, display: int, end: int | None) -> str:
    """The log from its first iteration on, as Caffe writes it with this `display`."""
    kept, iteration = [], -1
    for line in log.read_text().splitlines(keepends=True):
        if found := re.search(r"\] Iteration (\d+)", line):
            iteration = int(found[1])
        if end is not None and iteration > end:
            break
        if iteration >= 0 and (iteration % display == 0 or " Test" in line):
            kept.append(line)
    return "".join(kept)


def differs(pair: Pair, view: str, scratch: Path) -> bool:
    from caffelike.logs import compare, read_log

    *displays, end = VIEWS[view]
    logs = []
    for log, display in zip((pair.first, pair.second), displays, strict=True):
        scratch.write_text(as_displayed(log, display, end))
        logs.append(read_log(scratch))
    return not compare(*logs).consistent


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(resolve_path=True, path_type=Path))
@click.option("--first-seed", default=101, show_default=True)
@click.option("--images", type=Path, default="/usr/share/datasets/fashion-mnist")
def main(folder: Path, first_seed: int, images: Path) -> None:
    runs.make_data(folder, images)
    every_pair = list(pairs(folder, first_seed))
    with tempfile.TemporaryDirectory() as scratch:
        for number, view in enumerate(VIEWS):
            verdicts = defaultdict(list)
            for pair in every_pair:
                verdict = differs(pair, view, Path(scratch, "log"))
                for row in "", *([pair.change, f"net {pair.net}"] if number == 0 else []):
                    verdicts[pair.group, row].append(verdict)
            print(f"{view}: pairs said to differ")
            for (group, row), found in sorted(verdicts.items()):
                share = sum(found) / len(found)
                print(f"  {group:9}{row:28}{sum(found):3} of {len(found):3}  {share:6.1%}")


if __name__ == "__main__":
    main()
