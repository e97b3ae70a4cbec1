"""A plug-in in a port: its class, copied with what it needs from its file."""

import ast
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from tokenize import open as open_source

import torch
from torch import nn

from caffelike.errors import InputError, blame, require
from caffelike.export.port.library import defined_in, names_in
from caffelike.export.port.ops import source_of
from caffelike.export.port.syntax import Source
from caffelike.graph.model import Step
from caffelike.layers.op import Op
from caffelike.layers.plugin import Plugin
from caffelike.layers.user_code import user_code

_INSTALLED = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]


def constructor(layer: Plugin) -> Source:
    arguments = layer.arguments()
    require("spec" not in arguments, "its class takes `spec`, a message that a port does not have")
    if not all(str(key).isidentifier() for key in arguments):
        return source_of(Op(layer.module_type, Source(f"**{arguments!a}")))
    # Not as literals of float32, since the module gets Python's numbers.
    return source_of(Op(layer.module_type, **{k: Source(ascii(v)) for k, v in arguments.items()}))


def calling(layer: Plugin, token: str, bottoms: list[str]) -> str:
    """A trial in training mode shows whether it draws, and whether it changes its bottoms."""
    module = layer.standalone().train(layer.in_train_phase)
    given = list(map(torch.zeros, layer.first_shapes))
    with user_code(layer.title), torch.no_grad(), torch.random.fork_rng([]):
        state = torch.get_rng_state()
        result = module(*given)
        layer.draws = not torch.equal(state, torch.get_rng_state())
    copies = [
        text + ".clone()" if x._version else text for text, x in zip(bottoms, given, strict=True)
    ]
    is_boxed = isinstance(result, list | tuple) and len(result) == 1
    return f"{token}({', '.join(copies)}){'[0]' if is_boxed else ''}"


def refilling(layer: Plugin, name: str) -> Iterator[str]:
    """Lines that give it the first weights of its namesake in the net `fresh`."""
    if any(map(nn.parameter.is_lazy, layer.module_type(**layer.arguments()).parameters())):
        zeros = ", ".join(f"torch.zeros({shape})" for shape in layer.first_shapes)
        yield f"fresh.{name}.eval()({zeros})"
    yield f"net.{name}.load_state_dict(fresh.{name}.state_dict())"


def with_plugins(model: str, steps: Iterable[Step]) -> str:
    """Put the classes of those that are plug-ins into model.py, before the net."""
    statements = [*map(ast.unparse, filter(_is_import, ast.parse(model).body))]
    taken = {name: text for text in statements for name in _bound(ast.parse(text))}
    taken |= dict.fromkeys(defined_in(model), "")
    imports, blocks = list[str](), list[str]()
    for step in steps:
        if isinstance(step.layer, Plugin):
            with blame(step.place):
                for text in _needed(step.layer):
                    [node] = ast.parse(text).body
                    if text in (*imports, *blocks) or _is_repeated(node, statements):
                        continue
                    for name in _bound(node) & taken.keys():
                        require(
                            taken[name] == step.layer.source_file,
                            f"its file's {name!r} has another meaning in the port; rename it",
                        )
                    taken |= dict.fromkeys(_bound(node), step.layer.source_file or "")
                    (imports if _is_import(node) else blocks).append(text)
    if not imports and not blocks:
        return model
    docstring, rest = model.split("\n\n", 1)
    head, net = rest.rsplit("class Net(nn.Module):", 1)
    imports.sort(key=lambda text: "__future__" not in text)
    copied = "".join(f"{block}\n\n\n" for block in blocks)
    return "\n".join([docstring, "", *imports, f"{head}{copied}class Net(nn.Module):{net}"])


def _needed(layer: Plugin) -> list[str]:
    """The statements at the top level of its file that the class depends on, in their order."""
    kind, file = layer.module_type, layer.source_file
    if getattr(nn, kind.__name__, None) is kind:
        return []
    require(file and Path(file).is_file(), f"{kind.__name__} has no source file to copy")
    assert file
    require(kind.__qualname__ == kind.__name__, f"{kind.__name__} is not at its file's top level")
    if _is_installed(file):
        return [f"from {kind.__module__} import {kind.__name__}"]
    with open_source(file) as source:
        statements = dict(_statements(source.read()))
    wanted, found = {kind.__name__}, set[str]()
    while new := [t for t, node in statements.items() if t not in found and _bound(node) & wanted]:
        found.update(new)
        wanted.update(*map(names_in, new))
    require(found, f"{file} does not define {kind.__name__}, so it cannot be copied")
    for node in (part for text in found for part in ast.walk(statements[text])):
        if isinstance(node, ast.Import | ast.ImportFrom):
            _require_installed(node)
    return [text for text in statements if text in found or text.startswith("from __future__")]


def _statements(source: str) -> Iterator[tuple[str, ast.stmt]]:
    """Each name of an import stands alone, and classes are no longer registered."""
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in list(node.names):
                node.names = [alias]
                yield (text := ast.unparse(node)), ast.parse(text).body[0]
            continue
        decorators = [
            f"@{ast.unparse(decorator)}"
            for decorator in getattr(node, "decorator_list", [])
            if not re.match(r"[\w.]*register_layer\b", ast.unparse(decorator))
        ]
        own = ast.get_source_segment(source, node) or ""
        yield "\n".join([*decorators, own]), node


def _bound(node: ast.AST) -> set[str]:
    """The global names that a statement sets, or sets a part of."""
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return {name}
        case ast.alias(name=name, asname=other):
            return {other or name.partition(".")[0]}
        case ast.Name(id=name, ctx=ast.Store()):
            return {name}
        case ast.Subscript(value=ast.Name(id=name), ctx=ast.Store()):
            return {name}
        case ast.If(test=ast.Compare(left=ast.Name(id="__name__"))) | ast.comprehension():
            return set()
    return set().union(*map(_bound, ast.iter_child_nodes(node)))


def _is_import(node: ast.stmt) -> bool:
    return isinstance(node, ast.Import | ast.ImportFrom)


def _meanings(node: ast.stmt) -> set[tuple[str, str]]:
    """Names with their dotted paths, which are the same however an import is spelled."""
    if not isinstance(node, ast.Import | ast.ImportFrom):
        return set()
    prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
    return {(alias.asname or alias.name, prefix + alias.name) for alias in node.names}


def _is_repeated(node: ast.stmt, imports: Iterable[str]) -> bool:
    known = {meaning for text in imports for meaning in _meanings(ast.parse(text).body[0])}
    return _is_import(node) and _meanings(node) <= known


def _is_installed(file: str) -> bool:
    return any(Path(file).is_relative_to(folder) for folder in _INSTALLED)


def _require_installed(node: ast.Import | ast.ImportFrom) -> None:
    for _, path in _meanings(node):
        top = path.partition(".")[0]
        if top in sys.stdlib_module_names and not getattr(node, "level", 0):
            continue
        spec = None if getattr(node, "level", 0) else find_spec(top)
        if top == "caffelike" or not (spec and spec.origin and _is_installed(spec.origin)):
            raise InputError(
                f"its class needs `{ast.unparse(node)}`, which a port would lack; "
                "move what it uses into the plug-in's file"
            )
