"""List the lines outside `layers` and `forks` that test a layer's type, by its name or its class.

python -m tools.count_type_tests
"""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

import caffelike.layers.plugin
from caffelike.layers.base import LAYER_TYPES, Layer

PACKAGE = Path(caffelike.__file__).parent
# Other things that have a `type`.
_NO_LAYER = re.compile(r"(device|filler|solver|settings|field|param|rule|\))$")


def _class_names(base: type) -> set[str]:
    return {base.__name__}.union(*map(_class_names, base.__subclasses__()))


def _is_type(node: ast.AST) -> bool:
    is_named = isinstance(node, ast.Attribute) and node.attr == "type"
    return is_named and not _NO_LAYER.search(ast.unparse(node.value))


def _tests_type(node: ast.AST, classes: set[str]) -> bool:
    match node:
        case ast.Compare(left, _, others):
            return any(map(_is_type, [left, *others]))
        case ast.Attribute(owner, "startswith" | "endswith") | ast.Match(owner):
            return _is_type(owner)
        case ast.Call(ast.Name("isinstance" | "issubclass"), [_, wanted]):
            return any(getattr(part, "id", "") in classes for part in ast.walk(wanted))
    return False


def type_tests() -> Iterator[str]:
    classes = set(LAYER_TYPES) | _class_names(Layer)  # The first imports the forks' classes.
    for path in sorted(PACKAGE.rglob("*.py")):
        # In compat, a `type` is that of a node in a parse tree.
        if (name := path.relative_to(PACKAGE)).parts[0] not in ("layers", "forks", "compat"):
            text = path.read_text()
            nodes = ast.walk(ast.parse(text))
            for line in sorted({node.lineno for node in nodes if _tests_type(node, classes)}):
                yield f"{name}:{line}: {text.splitlines()[line - 1].strip()}"


if __name__ == "__main__":
    print(*type_tests(), sep="\n")
