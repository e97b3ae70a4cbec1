"""Where Python 2's variables lived, and how its generators ended."""

import ast
from collections.abc import Iterator
from typing import Any

from caffelike.compat import syntax
from caffelike.compat.rewrite import load, store

_FUNCTIONS = (ast.FunctionDef, ast.Lambda)
_OWN_SCOPES = (*_FUNCTIONS, ast.ClassDef, ast.GeneratorExp, ast.SetComp, ast.DictComp)
_EXECUTED = "__executed__"


def restore_scopes(module: ast.Module) -> None:
    for scope in reversed(list(ast.walk(module))):
        if isinstance(scope, ast.ExceptHandler):
            _keep_error(scope)
        elif isinstance(scope, ast.ClassDef):
            _show_class_variables(scope)
        elif isinstance(scope, ast.Module | ast.FunctionDef):
            _leak_list_variables(scope)
            if isinstance(scope, ast.FunctionDef):
                _let_exec_assign(scope)
                _end_on_stop_iteration(scope)
            _hoist_globals(scope)


def _within(node: ast.AST) -> Iterator[Any]:
    """The nodes below this one, but not those inside an inner scope."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, _OWN_SCOPES):
            yield from _within(child)


def _stored(node: ast.AST) -> list[ast.Name]:
    nodes = [node, *_within(node)]
    return [each for each in nodes if isinstance(each, ast.Name) and type(each.ctx) is ast.Store]


def _start(scope: ast.Module | ast.FunctionDef) -> int:
    """The place of the first statement after the docstring."""
    return int(ast.get_docstring(scope) is not None)


def _keep_error(handler: ast.ExceptHandler) -> None:
    """Python 3 deletes the handler's variable at its end, and allows only a name there."""
    match handler.type:
        case ast.Call(ast.Name(syntax.CATCHING), [kinds, target]):
            handler.type, handler.name = kinds, "__error__"
            value = "__error__.args" if isinstance(target, ast.Tuple | ast.List) else "__error__"
            handler.body[:0] = _parse(f"{ast.unparse(target)} = {value}", handler)


def _hoist_globals(scope: ast.Module | ast.FunctionDef) -> None:
    """`global` could follow a use of the name."""
    names = []
    for node in _within(scope):
        if isinstance(node, ast.Global):
            names += node.names
            node.__class__ = ast.Pass  # type: ignore[assignment]
    if names:
        futures = sum(getattr(each, "module", "") == "__future__" for each in scope.body)
        scope.body.insert(_start(scope) + futures, ast.Global(names))


def _used(node: ast.AST, hidden: frozenset[str] = frozenset()) -> Iterator[str]:
    """The names that are read or deleted, other than in a comprehension that binds them."""
    if isinstance(node, ast.ListComp):
        yield from _used(node.generators[0].iter, hidden)
        hidden |= {name.id for loop in node.generators for name in _stored(loop.target)}
    if isinstance(node, ast.Name) and type(node.ctx) is not ast.Store and node.id not in hidden:
        yield node.id
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        yield node.target.id
    for child in ast.iter_child_nodes(node):
        yield from _used(child, hidden)


def _leak_list_variables(scope: ast.AST) -> None:
    """`[f(x) for x in y]` becomes `[f(x) for _x in y if [x := _x]]`, if x is used elsewhere."""
    lists = [node for node in _within(scope) if isinstance(node, ast.ListComp)]
    loops = [loop for node in lists for loop in node.generators]
    # Python 3 allows no := in what a comprehension loops over.
    barred = {node for loop in loops for node in ast.walk(loop.iter)}
    used = set(_used(scope)) if loops else set()
    for loop in loops:
        for target in _stored(loop.target):
            if target.id in used and loop not in barred:
                name, target.id = target.id, f"__{target.id}__"
                binding = ast.NamedExpr(store(name), load(target.id))
                loop.ifs.insert(0, ast.List([binding], ast.Load()))


def _show_class_variables(scope: ast.ClassDef) -> None:
    """A list comprehension saw them. Its first iterable still does, so they come in by that."""
    for number, statement in enumerate(scope.body):
        known = {name.id for before in scope.body[:number] for name in _assigned(before)}
        for node in list(_within(statement)) if isinstance(statement, ast.Assign) else []:
            if isinstance(node, ast.ListComp) and (names := sorted(known & set(_used(node)))):
                values = ast.Tuple(list(map(load, names)), ast.Load())
                targets = ast.Tuple(list(map(store, names)), ast.Store())
                loop = ast.comprehension(targets, ast.List([values], ast.Load()), [], 0)
                node.generators.insert(0, loop)


def _assigned(statement: ast.stmt) -> list[ast.Name]:
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    return [name for target in targets for name in _stored(target)]


def _end_on_stop_iteration(function: ast.FunctionDef) -> None:
    if any(isinstance(node, ast.Yield) for node in _within(function)):
        start = _start(function)
        handler = ast.ExceptHandler(load("StopIteration"), None, [ast.Return(None)])
        function.body[start:] = [ast.Try(function.body[start:], [handler], [], [])]


def _is_bare_exec(node: ast.AST) -> bool:
    match node:
        case ast.Expr(ast.Call(ast.Name("exec" | "execfile"), [_])):
            return True
    return False


def _let_exec_assign(function: ast.FunctionDef) -> None:
    """`exec` could set a function's variables, and make new ones. They pass through a dict."""
    if not any(map(_is_bare_exec, _within(function))):
        return
    nodes = list(_within(function))
    own = {name.id for name in _stored(function)} | {n.arg for n in nodes if type(n) is ast.arg}
    own -= {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    function.body = [_ExecRewriter(own).visit(statement) for statement in function.body]
    function.body.insert(_start(function), ast.Assign([store(_EXECUTED)], ast.Dict([], [])))


class _ExecRewriter(ast.NodeTransformer):
    def __init__(self, own: set[str]) -> None:
        self.own = own

    def visit(self, node: Any) -> Any:
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Lambda):
            return node
        if _is_bare_exec(node):
            run = node.value
            run.args = [self.visit(run.args[0]), ast.Constant(None), load(_EXECUTED)]
            copies = [
                f"if {n!r} in {_EXECUTED}: {n} = {_EXECUTED}[{n!r}]" for n in sorted(self.own)
            ]
            body = [*_parse(f"{_EXECUTED}.update(locals())", node), node]
            return ast.If(ast.Constant(True), body + _parse("\n".join(copies), node), [])
        if isinstance(node, ast.Name) and type(node.ctx) is ast.Load:
            if node.id in self.own or node.id in ("print", "super"):
                return node
            choice = f"{_EXECUTED}[{node.id!r}] if {node.id!r} in {_EXECUTED} else {node.id}"
            return _parse(choice, node)[0].value
        is_eval = isinstance(node, ast.Call) and ast.unparse(node.func) == "eval"
        self.generic_visit(node)
        if is_eval and len(node.args) == 1:
            node.args += _parse(f"None, {_EXECUTED} | locals()", node)[0].value.elts
        return node


def _parse(source: str, place: ast.AST) -> list[Any]:
    module = ast.parse(source)
    for node in ast.walk(module):
        ast.copy_location(node, place)
    return module.body
