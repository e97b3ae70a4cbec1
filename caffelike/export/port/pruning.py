"""Taking out of copied code the branches that a port never takes."""

import ast
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import dropwhile
from types import SimpleNamespace


def decided(text: str, known: Mapping[str, object]) -> str:
    """Each test that the `known` names settle gives way to the branch that is taken."""

    def outcome(test: ast.expr) -> bool | None:
        try:
            return bool(eval(ast.unparse(test), {"__builtins__": {"len": len}, **known}))
        except (NameError, AttributeError):
            return None

    for node in ast.walk(ast.parse(text)) if any(name in text for name in known) else ():
        match node:
            case ast.If(test) if (holds := outcome(test)) is not None:
                text = _with_branch(text, node, node.body if holds else node.orelse)
            case ast.IfExp(test) if (holds := outcome(test)) is not None:
                text = _with_part(text, node, node.body if holds else node.orelse)
            case ast.BoolOp(ast.Or(), [test, other]) if outcome(test) is False:
                text = _with_part(text, node, other)
            case _:
                continue
        # What is left may be `x = x`, or a variable that is only returned.
        text = re.sub(r"(?m)^ +(\w+) = \1\n", "", text)
        text = re.sub(r"(?m)^( +)(\w+) = (.+)\n\1return \2$", r"\1return \3", text)
        return decided(text, known)
    return text


def _with_branch(text: str, node: ast.If, branch: list[ast.stmt]) -> str:
    lines, indent = text.split("\n"), " " * node.col_offset
    kept = lines[branch[0].lineno - 1 : branch[-1].end_lineno] if branch else []
    returns = bool(branch) and isinstance(branch[-1], ast.Return)
    rest = dropwhile(lambda line: returns and line.startswith(indent), lines[node.end_lineno :])
    return "\n".join([*lines[: node.lineno - 1], *(x.removeprefix("    ") for x in kept), *rest])


def _with_part(text: str, whole: ast.expr, part: ast.expr) -> str:
    old, new = (ast.get_source_segment(text, node) or "" for node in (whole, part))
    return text.replace(f"in ({old})", f"in {new}").replace(old, new)


def without_unused_options(definitions: Mapping[str, str], callers: str) -> dict[str, str]:
    """The texts of those functions and classes that only the code in `callers` calls."""
    nodes, pruned = list(ast.walk(ast.parse(callers))), {}
    for name in definitions.keys() & {x.id for x in nodes if isinstance(x, ast.Name)}:
        uses = [x for x in nodes if isinstance(x, ast.Name) and x.id == name]
        calls = [x for x in nodes if isinstance(x, ast.Call) and x.func in uses]
        users = [text for text in definitions.values() if re.search(rf"\b{name}\b", text)]
        if len(calls) == len(uses) and len(users) == 1:
            [pruned[name]] = users
            for parameter, default in _unused_options(pruned[name], calls):
                with suppress(ValueError):  # The default is no literal.
                    pruned[name] = _without(pruned[name], parameter, default)
    return pruned


def _unused_options(text: str, calls: list[ast.Call]) -> Iterator[tuple[ast.arg, ast.expr]]:
    [node] = ast.parse(text).body
    if is_class := isinstance(node, ast.ClassDef):
        node = next((x for x in node.body if getattr(x, "name", "") == "__init__"), node)
    if isinstance(node, ast.FunctionDef):
        unfilled = node.args.args[is_class + max(len(call.args) for call in calls) :]
        given = {keyword.arg for call in calls for keyword in call.keywords}
        options = zip(unfilled[::-1], node.args.defaults[::-1], strict=False)
        yield from (option for option in options if option[0].arg not in given)


def _without(text: str, parameter: ast.arg, default: ast.expr) -> str:
    """The text as it is, if the option is more than tested or stored."""
    name, value, source = parameter.arg, ast.literal_eval(default), ast.unparse(default)
    is_class = text.startswith("class ")
    known = {"self": SimpleNamespace(**{name: value})} if is_class else {name: value}
    declaration = rf"\b{name}: [^=]+ = (\([^()]*\)|[^,)]+),?"
    pruned = re.sub(declaration, "", _unstored(decided(text, known), name), count=1)
    scope = pruned.partition("def __init__")[2].partition("\n    def ")[0] if is_class else pruned
    return text if re.search(rf"\b{name}\b", scope) else re.sub(rf"self\.{name}\b", source, pruned)


def _unstored(text: str, name: str) -> str:
    """Without the `self.name = name` of a constructor, which may be a part of a longer line."""
    for line, indent, left, right in re.findall(r"(?m)^(( +)(self\.[\w., ]+) = ([\w, ]+)\n)", text):
        pairs = list(zip(left.split(", "), right.split(", "), strict=False))
        if (f"self.{name}", name) in pairs:
            pairs.remove((f"self.{name}", name))
            sides = " = ".join(map(", ".join, zip(*pairs, strict=True)))
            return text.replace(line, f"{indent}{sides}\n" if pairs else "")
    return text
