"""A plug-in in a port: its class, copied with what it needs from its file."""

import ast
import re
import sys
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from tokenize import open as open_source
from typing import TypeAlias

import torch
from torch import nn

from caffelike.compat.version import is_installed
from caffelike.errors import InputError, error_context, require
from caffelike.export.port.library import bound_by, defined_in, import_sections, names_in
from caffelike.export.port.syntax import Source, literal, source_of
from caffelike.graph.model import Step
from caffelike.layers.op import Op
from caffelike.layers.plugin import Plugin
from caffelike.layers.user_code import user_code

_Import: TypeAlias = ast.Import | ast.ImportFrom


def constructor(layer: Plugin) -> Source:
    arguments = layer.arguments()
    require("spec" not in arguments, "its class takes `spec`, a message that a port does not have")
    if not all(str(key).isidentifier() for key in arguments):
        return source_of(Op(layer.module_type, Source(f"**{literal(arguments, exact=True)}")))
    # Not as literals of float32, since the module gets Python's numbers.
    exact = {key: Source(literal(value, exact=True)) for key, value in arguments.items()}
    return source_of(Op(layer.module_type, **exact))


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


def names_in_plugins(plugins: Mapping[Step, Plugin]) -> Iterator[str]:
    """The global names that their code brings into model.py."""
    for step, layer in plugins.items():
        with error_context(step.place):
            yield from (name for text in _needed(layer) for name in bound_by(ast.parse(text)))


def with_plugins(model: str, plugins: Mapping[Step, Plugin]) -> str:
    """Put their classes into model.py, before the net."""
    own = [node for node in ast.parse(model).body if isinstance(node, _Import)]
    # By name: what it is imported as, or the file that defines it.
    meanings = dict.fromkeys(defined_in(model), "") | {k: v for n in own for k, v in _paths(n)}
    imports, blocks = list(own), list[str]()
    for step, layer in plugins.items():
        with error_context(step.place):
            for text in _needed(layer):
                [node] = ast.parse(text).body
                new = dict.fromkeys(bound_by(node), str(layer.source_file))
                if not isinstance(node, _Import):
                    blocks.append(text)
                else:
                    new, alias = dict(_paths(node)), node.names[0]
                    is_submodule = "." in alias.name and not alias.asname
                    if is_submodule or not new.items() <= meanings.items():
                        imports.append(node)
                for name, meaning in new.items():
                    require(
                        meanings.setdefault(name, meaning) == meaning,
                        f"its file's {name!r} has another meaning in the port; rename it",
                    )
    if imports == own and not blocks:
        return model
    lines = model.split("\n")
    pairs = {(getattr(n, "module", ""), ast.unparse(alias)) for n in imports for alias in n.names}
    lines[own[0].lineno - 1 : own[-1].end_lineno] = [import_sections(pairs)]
    head, start, net = "\n".join(lines).rpartition("class Net(nn.Module):")
    if blocks and not re.match(r"@|def |class ", blocks[0]):
        head = head.removesuffix("\n")
    return head + "".join(f"{block}\n\n\n" for block in dict.fromkeys(blocks)) + start + net


def _needed(layer: Plugin) -> list[str]:
    """The statements at the top level of its file that the class depends on, in their order."""
    kind, file = layer.module_type, layer.source_file
    if getattr(nn, kind.__name__, None) is kind:
        return []
    require(file and Path(file).is_file(), f"{kind.__name__} has no source file to copy")
    assert file
    require(kind.__qualname__ == kind.__name__, f"{kind.__name__} is not at its file's top level")
    if is_installed(Path(file)):
        return [f"from {kind.__module__} import {kind.__name__}"]
    with open_source(file) as source:
        statements = dict(_statements(source.read()))
    wanted, found = {kind.__name__}, set[str]()
    while new := [
        t for t, node in statements.items() if t not in found and bound_by(node) & wanted
    ]:
        found.update(new)
        wanted.update(*map(names_in, new))
    require(found, f"{file} does not define {kind.__name__}, so it cannot be copied")
    for node in (part for text in found for part in ast.walk(statements[text])):
        if isinstance(node, _Import):
            _require_installed(node)
    return [text for text in statements if text in found or text.startswith("from __future__")]


def _statements(source: str) -> Iterator[tuple[str, ast.stmt]]:
    """Each name of an import stands alone, and classes are no longer registered."""
    lines = source.split("\n")
    for node in ast.parse(source).body:
        if isinstance(node, _Import):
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
        rest = lines[(node.end_lineno or 1) - 1].encode()[node.end_col_offset :].decode()
        yield "\n".join([*decorators, own + (rest if rest.lstrip().startswith("#") else "")]), node


def _paths(node: _Import) -> Iterator[tuple[str, str]]:
    """Its names with their dotted paths, which are the same however an import is spelled."""
    prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
    for alias in node.names:
        [name] = bound_by(alias)
        yield name, prefix + (alias.name if alias.asname else name)


def _is_package(file: Path) -> bool:
    """pip's --target puts a package in any folder, with its .dist-info beside it."""
    folder = file.parents[file.stem == "__init__"]
    return is_installed(file) or any(folder.glob("*.dist-info"))


def _require_installed(node: _Import) -> None:
    for _, path in _paths(node):
        top = path.partition(".")[0]
        if top in sys.stdlib_module_names and not getattr(node, "level", 0):
            continue
        spec = None if getattr(node, "level", 0) else find_spec(top)
        if top == "caffelike" or not (spec and spec.origin and _is_package(Path(spec.origin))):
            raise InputError(
                f"its class needs `{ast.unparse(node)}`, which a port would lack; "
                "move what it uses into the plug-in's file"
            )
