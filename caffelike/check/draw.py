"""A net's graph as DOT or Mermaid text, or as an image through Graphviz."""

import re
import subprocess

from caffelike.check.inspection import Inspection
from caffelike.check.summary import show_shape
from caffelike.errors import MachineError
from caffelike.formats.kinds import kind_of
from caffelike.glog import one_line
from caffelike.graph.model import Step, Value

IMAGE_FORMATS = ("png", "svg", "pdf", "jpg")
_COLOURS = {
    "source": "#d5e8d4",
    "weights": "#dae8fc",
    "loss": "#f8cecc",
    "plain": "#f5f5f5",
    "output": "#fff2cc",
}


class Drawing:
    def __init__(self, inspection: Inspection, direction: str) -> None:
        # Each node's lines of text and kind. An edge is two node numbers and its lines.
        self.nodes: list[tuple[list[str], str]] = []
        self.edges: list[tuple[int, int, list[str]]] = []
        self.direction = direction
        # For each value, the node that wrote it, and the value's name there.
        origins: dict[Value, tuple[int, str]] = {}

        def connect(value: Value) -> None:
            if value in origins:
                writer, name = origins[value]
                label = [show_shape(inspection.shape(value))]
                label = label if name == self.nodes[writer][0][0] else [name, *label]
                self.edges.append((writer, len(self.nodes), label))

        for step in inspection.graph.steps:
            if step in inspection.added:
                if step.bottoms and step.bottoms[0] in origins:
                    origins |= dict.fromkeys(step.tops, origins[step.bottoms[0]])
                continue
            for bottom in step.bottoms:
                connect(bottom)
            origins |= {top: (len(self.nodes), top.name) for top in step.tops}
            self.nodes.append(([step.name, step.spec.type + _detail(step)], _kind(step)))
        for output in inspection.graph.outputs:
            connect(output)
            self.nodes.append(([origins.get(output, (0, output.name))[1]], "output"))

    def dot(self) -> str:
        lines = [
            f"rankdir={self.direction}",
            'node [shape=box style="rounded,filled" fontname=Helvetica fontsize=11]',
            "edge [fontname=Helvetica fontsize=9]",
        ]
        for number, (text, kind) in enumerate(self.nodes):
            shape = " shape=ellipse" if kind == "output" else ""
            lines.append(f'n{number} [label={_dot(text)} fillcolor="{_COLOURS[kind]}"{shape}]')
        lines += [f"n{tail} -> n{head} [label={_dot(text)}]" for tail, head, text in self.edges]
        return "digraph net {\n" + "".join(f"  {line};\n" for line in lines) + "}\n"

    def mermaid(self) -> str:
        lines = [f"n{at}[{_mermaid(text)}]:::{kind}" for at, (text, kind) in enumerate(self.nodes)]
        lines += [f"n{tail} -->|{_mermaid(text)}| n{head}" for tail, head, text in self.edges]
        lines += [f"classDef {kind} fill:{fill},color:#000" for kind, fill in _COLOURS.items()]
        return f"flowchart {self.direction}\n" + "".join(f"  {line}\n" for line in lines)

    def image(self, kind: str) -> bytes:
        try:
            done = subprocess.run(
                ["dot", f"-T{kind}"], input=self.dot().encode(), capture_output=True
            )
        except OSError:
            raise MachineError(
                "drawing a picture needs Graphviz's dot; install it, or write a .dot file"
            ) from None
        if done.returncode:
            raise MachineError(f"Graphviz failed: {done.stderr.decode(errors='replace')}")
        return done.stdout


def _kind(step: Step) -> str:
    if not step.bottoms:
        return "source"
    return "loss" if kind_of(step.spec).is_loss else "weights" if step.layer.declared else "plain"


def _detail(step: Step) -> str:
    layer = step.layer
    param = layer.param
    method = f" {param.PoolMethod.Name(param.pool)}" if hasattr(param, "pool") else ""
    kernel, stride = getattr(layer, "kernel", ()), getattr(layer, "stride", ())
    size = f" {show_shape(kernel)}" if any(kernel) else ""
    return method + size + (f", stride {show_shape(stride)}" if max(stride, default=1) > 1 else "")


def _dot(lines: list[str]) -> str:
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(one_line(line).translate(escapes) for line in lines) + '"'


def _mermaid(lines: list[str]) -> str:
    """Anything that could be markup is written by its number."""
    plain = (re.sub(r"[^\w ,/]|__|\b_|_\b", _by_number, one_line(line)) for line in lines)
    return '"' + ("<br>".join(plain) or " ") + '"'


def _by_number(match: re.Match[str]) -> str:
    return "".join(f"#{ord(character)};" for character in match[0])
