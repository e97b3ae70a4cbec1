"""Reading a prototxt for `check`: what it cannot take is noted, and the rest goes on."""

from collections import defaultdict
from typing import Any

from caffelike.check.survey import Findings
from caffelike.formats import lint, prototxt, unknown_fields

PLUG_IN_ADVICE = (
    "A layer type can be added as a plug-in, with caffelike.register_layer and --plugin; "
    "check --stubs FILE writes a skeleton for each"
)


def read_noting(path: str, message_class: Any, findings: Findings) -> Any:
    text = prototxt.read_text(path)
    unknown = unknown_fields.find(text, message_class)
    try:
        message = prototxt.parse_around(unknown, text, message_class, path)
        unknown = prototxt.untaken(unknown, message)
    finally:
        findings.problems += _gathered(path, [(entry.line, entry.message) for entry in unknown])
    templates = [
        (text.count("\n", 0, found.start()) + 1, lint.describe_template(found[0]))
        for found in lint.templates_in_strings(text)
    ]
    findings.traps += _gathered(path, templates)
    return message


def _gathered(path: str, remarks: list[tuple[int, str]]) -> list[str]:
    lines: dict[str, list[int]] = defaultdict(list)
    for line, remark in remarks:
        lines[remark].append(line)
    return [
        f"{path}:{first}: {remark}"
        + (f" (and on {len(others)} more line{'s' * (len(others) > 1)})" if others else "")
        for remark, (first, *others) in lines.items()
    ]
