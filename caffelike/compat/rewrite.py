"""Sends what old libraries did differently through `runtime`, which decides as the code runs."""
# ruff: noqa: N815

import ast
import re
from typing import Any

from caffelike.compat.names import Names
from caffelike.compat.syntax import RUNTIME

# These read a function's bytecode or source, and know nothing of our calls.
_COMPILERS = re.compile(r"\b(n?jit|autojit|numba|(gu)?vectorize|compile|cython)\b")
_TAKE_NUMBERS = ("float", "int", "range", "round", "xrange")


def hook(name: str) -> ast.expr:
    return ast.Attribute(load(RUNTIME), name, ast.Load())


def call(name: str, *arguments: Any) -> ast.Call:
    nodes = [each if isinstance(each, ast.expr) else ast.Constant(each) for each in arguments]
    return ast.Call(hook(name), nodes, [])


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def store(name: str) -> ast.Name:
    return ast.Name(name, ast.Store())


def uses_compiler(tree: ast.AST) -> bool:
    """Whether any function here may be handed to Numba."""
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom))
    return any("numba" in ast.unparse(node) for node in imports)


class Rewriter(ast.NodeTransformer):
    import_level = 0

    def __init__(self, names: Names) -> None:
        self.names = names

    def visit(self, node: ast.AST) -> Any:
        """A new node takes the place of the old one in tracebacks."""
        result = super().visit(node)
        for each in result if isinstance(result, list) else [result]:
            if each is not node and not hasattr(each, "lineno"):
                ast.copy_location(each, node)
        return result

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        if any(_COMPILERS.search(ast.unparse(each)) for each in node.decorator_list):
            return node
        returns, node.returns = node.returns, None
        self.generic_visit(node)
        node.returns = returns
        return node

    visit_AsyncFunctionDef = visit_FunctionDef  # type: ignore[assignment]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        node.value = node.value and self.visit(node.value)
        return node

    def _keep(self, node: ast.AST) -> ast.AST:
        return node

    visit_arg = visit_MatchValue = visit_MatchClass = visit_MatchMapping = _keep

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Load) and node.attr in self.names.attributes:
            return call("attribute", node.value, node.attr)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Load) and not _is_literal(node.slice):
            return call("get_item", node.value, as_value(node.slice))
        if isinstance(node.ctx, ast.Store) and not _is_text(node.slice):
            node.value = call("Items", node.value)
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        match node.targets:
            case [ast.Subscript(owner, index)] if not _is_text(index):  # Faster than Items.
                value, owner, index = map(self.visit, (node.value, owner, index))
                return ast.Expr(call("set_item", value, owner, as_value(index)))
        return self.generic_visit(node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        is_format = isinstance(node.op, ast.Mod) and not isinstance(node.right, ast.Constant)
        return call("percent", node.left, node.right) if is_format else node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        match node:
            case ast.Compare(left, [ast.Eq() | ast.NotEq() as test], [ast.List([])]):
                return call("against_empty", left, isinstance(test, ast.Eq))
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        is_known = isinstance(node.func, ast.Name) and node.func.id in _TAKE_NUMBERS
        if is_known and not all(map(_is_literal, node.args)):
            node.func, node.args = hook("with_numbers"), [node.func, *node.args]
        return node

    def visit_Import(self, node: ast.Import) -> Any:
        if not self.import_level and not any(each.name in self.names.moved for each in node.names):
            return node
        return [
            ast.Assign(
                [store(each.asname or each.name.partition(".")[0])],
                call("import_module", each.name, self.import_level, bool(each.asname)),
            )
            for each in node.names
        ]

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        wanted, level = tuple(each.name for each in node.names), node.level or self.import_level
        is_known = node.module in self.names.moved or {"*", *self.names.attributes} & set(wanted)
        if node.module == "__future__" or not (is_known or self.import_level):
            return node
        members = call("import_from", node.module or "", level, wanted)
        if wanted == ("*",):
            return ast.Expr(members)
        targets: list[ast.expr] = [store(each.asname or each.name) for each in node.names]
        return ast.Assign([ast.Tuple(targets, ast.Store())], members)


def _is_text(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def _is_literal(node: ast.expr | None) -> bool:
    """Whether it plainly holds no float and no array."""
    match node:
        case ast.Constant(value):
            return not isinstance(value, float)
        case ast.UnaryOp(operand=operand):
            return _is_literal(operand)
        case ast.Slice(lower, upper, step):
            return all(map(_is_literal, (lower, upper, step)))
        case ast.Tuple(items):
            return all(map(_is_literal, items))
    return node is None


def as_value(index: ast.expr) -> ast.expr:
    """What stands between brackets, as an argument."""
    match index:
        case ast.Slice(lower, upper, step):
            return call("slice", lower, upper, step)
        case ast.Tuple(items):
            return ast.Tuple(list(map(as_value, items)), ast.Load())
    return index
