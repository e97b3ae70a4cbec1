"""An evaluation as text, as JSON, and as CSV files."""

from collections.abc import Iterator, Sequence
from typing import Any

from caffelike import glog
from caffelike.experiments.evaluation.confusion import Counts
from caffelike.experiments.evaluation.detections import Precisions
from caffelike.experiments.evaluation.scorer import Scorer
from caffelike.tables import as_csv, table

MOST_IN_MATRIX = 2000
_MOST_PRINTED = 50
_TITLES = {
    "weights": "Weights",
    "top1": "Top-1",
    "top5": "Top-5",
    "mean_class": "Class mean",
    "mean_iou": "Mean IoU",
    "weighted_iou": "Weighted IoU",
    "map": "mAP",
    "name": "Class",
    "right": "Right",
    "total": "Of",
    "accuracy": "Accuracy",
    "iou": "IoU",
    "taken_for": "Most often taken for",
    "objects": "Objects",
    "detections": "Detections",
    "ap": "AP",
}


class Evaluation:
    """A row for each model, and the details of the best."""

    counts: Counts | Precisions

    def __init__(self) -> None:
        self.models: list[dict[str, Any]] = []

    def add(
        self, model: str, scorer: Scorer, names: list[str], counts: Counts | Precisions
    ) -> None:
        """Of models that are equally good, the first stays the best."""
        if not self.models or counts.merit > self.counts.merit:
            self.best, self.counts, self.names = model, counts, names
            self.records, self.blob = scorer.records, scorer.blob
        self.models.append({"weights": model, **counts.summary(), "outputs": counts.outputs})

    def lines(self) -> Iterator[str]:
        records = f"the {len(self.records)} records of {self.records.source}"
        yield from (glog.one_line(f"Scored {self.blob!r} on {records}"), "")
        yield from _table(list(map(_numbers, self.models)), ".6f")
        subject = f"The best is {self.best}, which" if len(self.models) > 1 else "The model"
        yield from ("", glog.one_line(f"{subject} {self.counts.verdict()}."), "")
        classes = self.counts.by_class(self.names)
        if isinstance(self.counts, Precisions):
            yield from _table(classes, ".4f", ("name", "objects", "detections", "right", "ap"))
            return
        # A class that is only predicted is listed if it counts towards the mean IoU.
        shown = present = [row for row in classes if row["total"] or row.get("iou") is not None]
        if len(present) > _MOST_PRINTED:
            shown = sorted(present, key=lambda row: row.get("iou", row["accuracy"]))[:_MOST_PRINTED]
            yield f"The worst {_MOST_PRINTED} of {len(present)} classes; -o writes them all."
        for row in shown:
            row["taken_for"] = f"{row['taken_for']} ({row['times']})" if row["times"] else ""
        yield from _table(shown, ".4f", ("name", "right", "total", "accuracy", "iou", "taken_for"))
        if absent := len(classes) - len(present):
            yield f"{absent} of the net's {len(classes)} classes have no record."

    def as_json(self) -> dict[str, Any]:
        about = {"source": self.records.source, "records": len(self.records), "blob": self.blob}
        classes = self.counts.by_class(self.names)
        return about | {"models": self.models, "best": self.best, "classes": classes}

    def files(self) -> dict[str, bytes]:
        from caffelike.experiments.evaluation import pictures  # matplotlib takes a while.

        counts, names = self.counts, self.names
        tables = {"models": list(map(_numbers, self.models)), "classes": counts.by_class(names)}
        files = {
            f"{k}.csv": as_csv([rows[0], *map(dict.values, rows)]) for k, rows in tables.items()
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


def _numbers(model: dict[str, Any]) -> dict[str, Any]:
    own = {key: value for key, value in model.items() if key != "outputs"}
    return own | {f"net {name}": value for name, value in model["outputs"].items()}


def _table(rows: list[dict[str, Any]], form: str, keys: Sequence[str] = ()) -> Iterator[str]:
    shown = [key for key in keys or rows[0] if not rows or key in rows[0]]
    return table(
        [_TITLES.get(key, key) for key in shown],
        [[row[key] for key in shown] for row in rows],
        form,
    )
