"""An evaluation as text, as JSON, and as CSV files."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from caffelike import glog
from caffelike.experiments.evaluation.confusion import Counts
from caffelike.experiments.evaluation.dataset import Records
from caffelike.experiments.evaluation.detections import Precisions
from caffelike.tables import aligned, as_csv

MOST_IN_MATRIX = 2000
_MOST_PRINTED = 50
_TITLES = {
    "top1": "Top-1",
    "top5": "Top-5",
    "mean_class": "Class mean",
    "mean_iou": "Mean IoU",
    "weighted_iou": "Weighted IoU",
    "map": "mAP",
}


@dataclass
class Evaluation:
    """A row for each model, and the details of the best."""

    records: Records
    blob: str
    models: list[dict[str, Any]] = field(default_factory=list)
    best: str = field(init=False)
    counts: Counts | Precisions = field(init=False)
    names: list[str] = field(init=False)

    def add(self, model: str, counts: Counts | Precisions, names: list[str]) -> None:
        """Of models that are equally good, the first stays the best."""
        if not self.models or counts.merit > self.counts.merit:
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
        yield glog.one_line(f"{subject} {counts.verdict()}.")
        yield ""
        classes = counts.by_class(self.names)
        if isinstance(counts, Counts):
            yield from self._class_lines(classes)
            return
        rows = [
            [
                row["name"],
                *(str(row[key]) for key in ("objects", "detections", "right")),
                f"{row['ap']:.4f}",
            ]
            for row in classes
        ]
        yield from aligned([["Class", "Objects", "Detections", "Right", "AP"], *rows], "<>>>>")

    def _class_lines(self, classes: list[dict[str, Any]]) -> Iterator[str]:
        """A class that is only predicted is listed if it counts towards the mean IoU."""
        present = [row for row in classes if row["total"] or row.get("iou") is not None]
        measures = {"accuracy": "Accuracy"} | ({"iou": "IoU"} if "iou" in classes[0] else {})
        shown = present
        if len(present) > _MOST_PRINTED:
            shown = sorted(present, key=lambda row: row.get("iou", row["accuracy"]))[:_MOST_PRINTED]
            yield f"The worst {_MOST_PRINTED} of {len(present)} classes; -o writes them all."
        rows = [["Class", "Right", "Of", *measures.values(), "Most often taken for"]]
        for row in shown:
            rival = f"{row['taken_for']} ({row['times']})" if row["times"] else ""
            shares = ["" if row[key] is None else f"{row[key]:.4f}" for key in measures]
            rows.append([row["name"], str(row["right"]), str(row["total"]), *shares, rival])
        yield from aligned(rows, f"<>>{'>' * len(measures)}<")
        if absent := len(classes) - len(present):
            yield f"{absent} of the net's {len(classes)} classes have no record."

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
        files = {
            "models.csv": as_csv([heading, *models]),
            "classes.csv": as_csv([classes[0], *(row.values() for row in classes)]),
        }
        if not isinstance(counts, Counts):
            return files
        found = self.records.look_up(mistake.record for mistake in counts.mistakes)
        mistakes = [
            [found[m.record][0], names[m.label], names[m.predicted], m.confidence]
            for m in counts.mistakes
        ]
        files |= {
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
