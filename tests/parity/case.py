"""One row of the parity table: files and flags that Caffe and caffelike both run."""

import hashlib
import re
from dataclasses import dataclass, field

from tests.nets import PERCEPTRON

_DEFAULTS = {
    "net": '"net.prototxt"',
    "base_lr": "0.02",
    "lr_policy": '"fixed"',
    "momentum": "0.9",
    "weight_decay": "0.01",
    "max_iter": "6",
    "display": "1",
    "test_iter": "2",
    "test_interval": "3",
    "random_seed": "7",
    "snapshot_prefix": '"run"',
}


@dataclass(frozen=True)
class Case:
    net: str = PERCEPTRON
    # Solver text. The defaults above fill in each field that it lacks and `without` does not name.
    solver: str = ""
    without: str = ""
    flags: str = ""
    files: dict[str, str] = field(default_factory=dict)
    bit_for_bit: bool = False

    @property
    def contents(self):
        top_level = self.solver.partition("{")[0]
        skipped = {*re.findall(r"(\w+):", top_level), *self.without.split()}
        lines = [f"{name}: {value}" for name, value in _DEFAULTS.items() if name not in skipped]
        solver = "\n".join([*lines, self.solver])
        return {"solver.prototxt": solver, "net.prototxt": self.net, **self.files}

    @property
    def arguments(self):
        return ["train", "-solver", "solver.prototxt", *self.flags.split()]

    @property
    def fingerprint(self):
        return hashlib.sha256(repr((self.contents, self.flags)).encode()).hexdigest()[:16]

    def write(self, folder, data_folder):
        folder.mkdir(exist_ok=True)
        if not (folder / "data").exists():
            (folder / "data").symlink_to(data_folder)
        for name, text in self.contents.items():
            (folder / name).write_text(text)
