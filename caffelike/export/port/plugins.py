"""A plug-in in a port: its class, copied with what it needs from its file."""

import ast
import sys
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from tokenize import open as open_source

import torch
from torch import nn

from caffelike.compat.version import is_installed
from caffelike.errors import error_context, require
from caffelike.export.port.library import Definition, as_file, definitions_in, imports_in, needed
from caffelike.export.port.syntax import Source, literal, source_of
from caffelike.graph.model import Step
from caffelike.layers.op import Op
from caffelike.layers.plugin import Plugin
from caffelike.layers.user_code import user_code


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


def with_plugins(model: str, plugins: Mapping[Step, Plugin]) -> str:
    """Put what their classes need into model.py, before the net."""
    docstring, *own, net = definitions_in(model)
    # By name: what it is imported as, or else the file that defines it.
    meanings = {name: x.path for x in (*own, net) for name in x.names}
    for step, layer in plugins.items():
        for x in definitions_for(step, layer):
            is_submodule = x.text.startswith(f"import {x.path}.")
            if not x.path or is_submodule or not x.names <= meanings.keys():
                own.append(x)
            meaning = x.path or str(layer.source_file)
            for name in x.names:
                require(
                    meanings.setdefault(name, meaning) == meaning,
                    f"{step.place}: its file's {name!r} has another meaning in the port; rename it",
                )
    return as_file(docstring.text, [*own, net])


def definitions_for(step: Step, layer: Plugin) -> list[Definition]:
    """The statements at the top level of its file that the class depends on."""
    kind, file = layer.module_type, layer.source_file
    name = kind.__name__
    if getattr(nn, name, None) is kind:
        return []
    with error_context(step.place):
        require(file and Path(file).is_file(), f"{name} has no source file to copy")
        assert file
        require(kind.__qualname__ == name, f"{name} is not at its file's top level")
        if is_installed(Path(file)):
            return list(definitions_in(f"from {kind.__module__} import {name}"))
        with open_source(file) as source:
            offered = list(definitions_in(_unregistered(source.read())))
        found = needed(offered, [name])
        require(found, f"{file} does not define {name}, so it cannot be copied")
        for x in imports_in("\n".join(x.text for x in found)):
            require(
                _is_package(x.path.partition(".")[0]),
                f"its class needs `{x.text}`, which a port would lack; "
                "move what it uses into the plug-in's file",
            )
    return [x for x in offered if x in found or x.path.startswith("__future__")]


def _unregistered(source: str) -> str:
    """Without the decorators that register its classes."""
    lines = source.split("\n")
    decorators = [x for node in ast.parse(source).body for x in getattr(node, "decorator_list", [])]
    for decorator in reversed(decorators):
        if ast.unparse(decorator).partition("(")[0].endswith("register_layer"):
            del lines[decorator.lineno - 1 : decorator.end_lineno]
    return "\n".join(lines)


def _is_package(module: str) -> bool:
    """pip's --target puts a package in any folder, with its .dist-info beside it."""
    if module in sys.stdlib_module_names:
        return True
    if module in ("", "caffelike") or not ((spec := find_spec(module)) and spec.origin):
        return False
    file = Path(spec.origin)
    return is_installed(file) or any(file.parents[file.stem == "__init__"].glob("*.dist-info"))
