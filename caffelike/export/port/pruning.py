"""Taking out of copied code the branches that a port never takes."""

import ast
import inspect
import re
from collections.abc import Mapping, Sequence
from types import SimpleNamespace

from caffelike.export.port.syntax import literal
from caffelike.layers.op import Op


def decided(text: str, known: Mapping[str, object]) -> str:
    """Each test that the `known` names settle gives way to the branch that is taken."""

    def outcome(test: ast.expr) -> bool | None:
        try:
            return bool(eval(ast.unparse(test), {"__builtins__": {}, **known}))
        except (NameError, AttributeError):
            return None

    lines = text.split("\n")
    for node in ast.walk(ast.parse(text)) if any(name in text for name in known) else ():
        match node:
            case ast.If(test, body, orelse) if (holds := outcome(test)) is not None:
                branch = body if holds else orelse
                kept = lines[branch[0].lineno - 1 : branch[-1].end_lineno] if branch else []
                lines[node.lineno - 1 : node.end_lineno] = [x.removeprefix("    ") for x in kept]
                return decided("\n".join(lines), known)
            case ast.IfExp(test) if (holds := outcome(test)) is not None:
                taken = node.body if holds else node.orelse
            case ast.BoolOp(ast.Or(), [test, taken]) if outcome(test) is False:
                pass
            case _:
                continue
        old, new = (ast.get_source_segment(text, part) or "" for part in (node, taken))
        text = text.replace(f"in ({old})", f"in {new}").replace(old, new)
        # What is left may be `x = x`, or a variable that is only returned.
        text = re.sub(r"(?m)^ +(\w+) = \1\n", "", text)
        text = re.sub(r"(?m)^( +)(\w+) = (.+)\n\1return \2$", r"\1return \3", text)
        return decided(text, known)
    return text


def without_unused_options(text: str, ops: Sequence[Op]) -> str:
    """A class without the options that all of `ops` leave at their defaults."""
    for name, parameter in inspect.signature(ops[0].target).parameters.items():
        default = literal(parameter.default)
        if all(literal(op.kwargs.get(name, ...)) == default for op in ops):
            pruned = decided(text, {"self": SimpleNamespace(**{name: parameter.default})})
            pruned = re.sub(rf"(?m)^ +{name}: .*,\n", "", _unstored(pruned, name))
            constructor = pruned.partition("def __init__")[2].partition("\n    def ")[0]
            if constructor and not re.search(rf"\b{name}\b", constructor):
                text = re.sub(rf"\bself\.{name}\b", default, pruned)
    return text


def _unstored(text: str, name: str) -> str:
    """Without the `self.name = name` of a constructor, which may be a part of a longer line."""
    for line, indent, left, right in re.findall(r"(?m)^(( +)(self\.[\w., ]+) = ([\w, ]+)\n)", text):
        pairs = list(zip(left.split(", "), right.split(", "), strict=False))
        if (f"self.{name}", name) in pairs:
            pairs.remove((f"self.{name}", name))
            sides = " = ".join(map(", ".join, zip(*pairs, strict=True)))
            return text.replace(line, f"{indent}{sides}\n" if pairs else "")
    return text
