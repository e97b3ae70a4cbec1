"""An evaluation as text, as JSON, and as CSV files."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from caffelike import glog
from caffelike.experiments.evaluation.confusion import Counts
from caffelike.experiments.evaluation.dataset import Records
from caffelike.tables import aligned, as_csv

MOST_IN_MATRIX = 2000
_MOST_PRINTED = 50
_TITLES = {"top1": "Top-1", "top5": "Top-5", "mean_class": "Class mean"}


@dataclass
class Evaluation:
    """A row for each model, and the details of the best."""

    records: Records
    blob: str
    models: list[dict[str, Any]] = field(default_factory=list)
    best: str = field(init=False)
    counts: Counts = field(init=False)
    names: list[str] = field(init=False)

    def add(self, model: str, counts: Counts, names: list[str]) -> None:
        """Of models with the same top-1 accuracy, the first stays the best."""
        if not self.models or counts.right > self.counts.right:
            self.best, self.counts, self.names = model, counts, names
        self.models.append({"weights": model, **counts.summary(), "outputs": counts.outputs})

    def lines(self) -> Iterator[str]:
        counts, first = self.counts, self.models[0]
        yield glog.one_line(
            f"Scored {self.blob!r} on the {len(self.records)} records of {self.records.source}"
        )
        yield ""
        heading = ["Weights", *(_TITLES.get(key, key) for key in _numbers(first))]
        rows = [
            [model["weights"], *(f"{value:.6f}" for value in _numbers(model).values())]
            for model in self.models
        ]
        yield from aligned([heading, *rows], "<" + ">" * (len(heading) - 1))
        yield ""
        subject = f"The best is {self.best}, which" if len(self.models) > 1 else "The model"
        yield glog.one_line(f"{subject} gets {counts.right} of {counts.total} right.")
        yield ""
        yield from self._class_lines()

    def _class_lines(self) -> Iterator[str]:
        present = [row for row in self.counts.by_class(self.names) if row["total"]]
        shown = present
        if len(present) > _MOST_PRINTED:
            shown = sorted(present, key=lambda row: row["accuracy"])[:_MOST_PRINTED]
            yield f"The worst {_MOST_PRINTED} of {len(present)} classes; -o writes them all."
        rows = [["Class", "Right", "Of", "Accuracy", "Most often taken for"]]
        for row in shown:
            rival = f"{row['taken_for']} ({row['times']})" if row["times"] else ""
            numbers = [str(row["right"]), str(row["total"]), f"{row['accuracy']:.4f}"]
            rows.append([row["name"], *numbers, rival])
        yield from aligned(rows, "<>>><")
        if absent := self.counts.classes - len(present):
            yield f"{absent} of the net's {self.counts.classes} classes have no record."

    def as_json(self) -> dict[str, Any]:
        about = {"source": self.records.source, "records": len(self.records), "blob": self.blob}
        classes = self.counts.by_class(self.names)
        return about | {"models": self.models, "best": self.best, "classes": classes}

    def files(self) -> dict[str, bytes]:
        from caffelike.experiments.evaluation import pictures  # matplotlib takes a while.

        counts, names = self.counts, self.names
        classes = counts.by_class(names)
        models = [[model["weights"], *_numbers(model).values()] for model in self.models]
        heading = ["weights", *_numbers(self.models[0])]
        found = self.records.look_up(mistake.record for mistake in counts.mistakes)
        mistakes = [
            [found[m.record][0], names[m.label], names[m.predicted], m.confidence]
            for m in counts.mistakes
        ]
        files = {
            "models.csv": as_csv([heading, *models]),
            "classes.csv": as_csv([classes[0], *(row.values() for row in classes)]),
            "mistakes.csv": as_csv([["record", "label", "predicted", "confidence"], *mistakes]),
            "mistakes.png": pictures.mistakes(counts.mistakes, found, names),
        }
        if counts.classes > MOST_IN_MATRIX:
            glog.warn(f"The confusion matrix is left out, past {MOST_IN_MATRIX} classes")
            return files
        matrix = counts.matrix()
        rows = ([name, *row.tolist()] for name, row in zip(names, matrix, strict=True))
        files["confusion.csv"] = as_csv([["label \\ predicted", *names], *rows])
        return files | {"confusion.png": pictures.confusion(matrix, names)}


def _numbers(model: dict[str, Any]) -> dict[str, float]:
    own = {key: model[key] for key in _TITLES if key in model}
    return own | {f"net {name}": value for name, value in model["outputs"].items()}
