"""Whether a model fits a net, and how the net differs from the model's own definition."""

from caffelike.check.project import Report
from caffelike.errors import error_context
from caffelike.formats import binary
from caffelike.net.dialects import dialect_of_model
from caffelike.net.weights import differences_from, fitted_arrays, pair_by_name


def check_fit(report: Report, path: str) -> None:
    """A misfit is a problem. A difference that Caffe would load in silence is a trap."""
    model = binary.read_model(path)
    for survey in report.nets:
        if shown := dialect_of_model(survey.graph, path):
            report.traps[:] = [trap for trap in report.traps if trap not in survey.graph.doubts]
            report.notes.append(f"{path}: with it, Crop is read in the dialect {shown[0]}")
    for survey in report.nets[:1]:
        pairs, _ = pair_by_name(model, survey.graph)
        for source, step in pairs:
            if step not in survey.unknown:
                with report.noting(), error_context(path):
                    fitted_arrays(source, step, survey.graph)
        if not survey.unknown.isdisjoint(step for source, step in pairs if source.blobs):
            report.notes.append(f"{path}: its blobs' shapes, where the net's are not known")
        filled = {step for source, step in pairs if source.blobs}
        if lacking := [s.name for s in survey.graph.steps if s.layer.declared and s not in filled]:
            report.traps.append(f"{path}: it has no weights for {', '.join(lacking)}")
        found = differences_from(path, survey.graph)
        if found is None:
            report.notes.append(f"{path}: its layers' settings, since it holds no definitions")
        report.traps += [f"{path}: {line}" for line in found or []]
