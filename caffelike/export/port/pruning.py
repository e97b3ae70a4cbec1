"""Taking out of copied code the branches that a port never takes."""

import ast
import inspect
import re
from collections.abc import Mapping, Sequence

from caffelike.layers.op import Op


def decided(text: str, conditions: Mapping[str, bool]) -> str:
    """Each test that is among the `conditions` gives way to the branch that is taken."""
    lines = text.split("\n")
    for node in ast.walk(ast.parse(text)) if any(test in text for test in conditions) else ():
        match node:
            case ast.If(test=test) if ast.unparse(test) in conditions:
                branch = node.body if conditions[ast.unparse(test)] else node.orelse
                kept = lines[branch[0].lineno - 1 : branch[-1].end_lineno] if branch else []
                lines[node.lineno - 1 : node.end_lineno] = [x.removeprefix("    ") for x in kept]
                return decided("\n".join(lines), conditions)
            case ast.IfExp(test=test) if ast.unparse(test) in conditions:
                taken = node.body if conditions[ast.unparse(test)] else node.orelse
            case ast.BoolOp(ast.Or(), [test, taken]) if conditions.get(ast.unparse(test)) is False:
                pass
            case _:
                continue
        old, new = (ast.get_source_segment(text, part) or "" for part in (node, taken))
        text = text.replace(f"in ({old})", f"in {new}").replace(old, new)
        # What is left may be `x = x`, or a variable that is only returned.
        text = re.sub(r"(?m)^ +(\w+) = \1\n", "", text)
        text = re.sub(r"(?m)^( +)(\w+) = (.+)\n\1return \2$", r"\1return \3", text)
        return decided(text, conditions)
    return text


def without_unused_options(text: str, ops: Sequence[Op]) -> str:
    """A class without the switches that all of `ops` leave at their defaults."""
    for name, parameter in inspect.signature(ops[0].target).parameters.items():
        default, own = parameter.default, f"self.{name}"
        if isinstance(default, bool | None) and all(
            op.kwargs.get(name, ...) is default for op in ops
        ):
            pruned = decided(text, {own: bool(default), f"{own} is not None": default is not None})
            pruned = re.sub(rf"(?m)^ +{name}: .*,\n", "", _unstored(pruned, name))
            if not re.search(rf"self\.{name}\b|(?<![.\w]){name}\b", pruned):
                text = pruned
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
