"""Gives the syntax tree of Python 2 code its old meaning."""
# ruff: noqa: N802

import ast
import copy
import warnings
from collections.abc import Collection
from types import CodeType
from typing import Any

from caffelike.compat.names import IMPLICIT
from caffelike.compat.python2 import runtime
from caffelike.compat.python2.builtin import CONSTRUCTORS
from caffelike.compat.python2.scopes import restore_scopes
from caffelike.compat.rewrite import Rewriter, as_value, call, hook, load, store
from caffelike.compat.syntax import parse2

_OPERATORS = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.FloorDiv: "floordiv",
    ast.Mod: "mod", ast.Pow: "pow", ast.LShift: "lshift", ast.BitOr: "or_", ast.BitAnd: "and_",
}  # fmt: skip
_COMPARISONS = {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"}


def translate(
    source: str | bytes, filename: str, mode: str = "exec", inherited: Collection[str] = ()
) -> CodeType:
    """`inherited` are the `__future__` features of the code that runs this."""
    module = parse2(source, filename, inherited)
    futures = set(inherited)
    for node in module.body:
        if isinstance(node, ast.ImportFrom) and node.module == "__future__":
            futures.update(alias.name for alias in node.names)
    restore_scopes(module)
    tree = _Rewriter(futures).visit(module)
    if mode == "eval":
        if len(tree.body) != 1 or not isinstance(tree.body[0], ast.Expr):
            raise SyntaxError("invalid syntax", (filename, 1, None, str(source)))
        tree = ast.Expression(tree.body[0].value)
    elif mode == "single":
        tree = ast.Interactive(tree.body)
    with warnings.catch_warnings(action="ignore"):  # Such as of `is` with a literal.
        code: CodeType = compile(ast.fix_missing_locations(tree), filename, mode, dont_inherit=True)
    return code


class _Rewriter(Rewriter):
    def __init__(self, futures: set[str]) -> None:
        super().__init__(runtime.names)
        self.import_level = 0 if "absolute_import" in futures else IMPLICIT
        self.has_print_function = "print_function" in futures
        self.operators = _OPERATORS | ({ast.Div: "truediv"} if "division" in futures else {})
        self.errors: set[str] = set()

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        return call("Bytes", node) if isinstance(node.value, bytes) else node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        name = self.operators.get(type(node.op))
        return _apply("operators", name, node.left, node.right) if name else node

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        name = self.operators.get(type(node.op))
        if name is None:
            return self.generic_visit(node)
        target, before = node.target, []
        if not isinstance(target, ast.Name):  # Its parts are to be evaluated once.
            for field in ("value", "slice"):
                if (part := getattr(target, field, None)) and _has_call(part):
                    before.append(ast.Assign([store(f"__{field}__")], as_value(part)))
                    setattr(target, field, load(f"__{field}__"))
        present = copy.deepcopy(target)
        present.ctx = ast.Load()
        result = _apply("operators", f"i{name}", present, copy.deepcopy(node.value))
        update = self.visit(ast.copy_location(ast.Assign([target], result), node))
        if isinstance(target, ast.Name) and name == "add":
            # Only a plain += lets a long string grow without being copied each time.
            node.value = self.visit(node.value)
            is_text = ast.Compare(call("type", load(target.id)), [ast.Is()], [hook("str")])
            return ast.If(is_text, [node], [update])
        return [*map(self.visit, before), update]

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if (rewritten := super().visit_Compare(node)) is not node:
            return rewritten
        match node:
            case ast.Compare(left, [ast.Eq() | ast.NotEq()], [ast.Constant(None)]):
                node.left = call("beside_none", left)
            case ast.Compare(left, [ast.Eq() | ast.NotEq()], [ast.Constant(str())]):
                node.left = call("as_string", left)
        if not all(type(op) in _COMPARISONS for op in node.ops):
            return node
        if len(node.ops) == 1:
            return _apply("ordering", _COMPARISONS[type(node.ops[0])], node.left, *node.comparators)
        node.left = call("Ordered", node.left)
        node.comparators = [call("Ordered", each) for each in node.comparators]
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        super().visit_Call(node)
        match node.func:
            case ast.Name("print") if not self.has_print_function:
                node.func = hook("print_statement")
            case ast.Name(name) if name in CONSTRUCTORS:
                node.func = call("constructor", name, node.func)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        result = super().visit_Attribute(node)
        if node.attr in ("data", "label") and isinstance(node.ctx, ast.Store):
            node.value = call("Fields", node.value)
        elif node.attr == "data" and isinstance(node.ctx, ast.Load):
            return call("as_string", result)
        return result

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        if isinstance(node.exc, ast.Tuple) and node.exc.elts:  # Only its first item was raised.
            node.exc = node.exc.elts[0]
        return self.generic_visit(node)

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> ast.AST:
        match node.body[0]:
            case ast.Assign([ast.Name(name)], ast.Name(node.name)):
                self.errors.add(name)
        return self.generic_visit(node)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        if isinstance(node.value, ast.Name) and node.value.id in self.errors:
            node.value = call("indexable", node.value)
        return super().visit_Subscript(node)


def _apply(module: str, name: str, left: ast.expr, right: ast.expr) -> ast.expr:
    return ast.Call(ast.Attribute(hook(module), name, ast.Load()), [left, right], [])


def _has_call(node: ast.AST) -> bool:
    return any(isinstance(each, ast.Call | ast.Yield) for each in ast.walk(node))
