"""For old code that shows neither Python 2 nor 3: stop where the two would divide differently.

Only Python 2.7 runs this file.
"""

import ast
import copy
import imp
import os
import pkgutil
import sys

from .patching import note

_CHECK = "__caffelike_divisor__"
_DIVIDE = "__caffelike_divide__"


def install():
    vars(sys.modules["__builtin__"]).update({_CHECK: _divisor, _DIVIDE: _divide})
    sys.meta_path.append(_Finder())


def _is_whole(value):
    kind = getattr(getattr(value, "dtype", None), "kind", None)
    return isinstance(value, (int, type(2**64))) or kind in ("i", "u")


def _divide(left, right):
    return left / _divisor(left, right)


def _divisor(left, right):
    if _is_whole(left) and _is_whole(right):
        rest = left % right != 0
        if rest.any() if hasattr(rest, "any") else rest:
            frame = sys._getframe()
            while frame.f_globals is globals():
                frame = frame.f_back
            sys.stdout.flush()
            message = (
                "{}, line {}: Python 2 rounds this division down and Python 3 does not, and no "
                "file shows which the code is for; choose with --python 2 or --python 3"
            )
            note(message.format(frame.f_code.co_filename, frame.f_lineno), "F")
            os._exit(1)  # A script's bare `except:` would catch an exception.
    return right


def _call(name, left, right):
    return ast.Call(ast.Name(name, ast.Load()), [left, right], [], None, None)


class _Checker(ast.NodeTransformer):
    def visit_BinOp(self, node):
        self.generic_visit(node)
        is_division = isinstance(node.op, ast.Div)
        return (
            ast.copy_location(_call(_DIVIDE, node.left, node.right), node) if is_division else node
        )

    def visit_AugAssign(self, node):
        """`a /= b` stays in place, with a `b` that is checked against `a` first."""
        self.generic_visit(node)
        if isinstance(node.op, ast.Div):
            target = copy.copy(node.target)
            target.ctx = ast.Load()
            node.value = _call(_CHECK, target, node.value)
        return node


def _compiled(path):
    with open(path, "U") as file:
        tree = ast.parse(file.read() + "\n", path)
    imports = (node for node in tree.body if isinstance(node, ast.ImportFrom))
    if not any(each.name == "division" for node in imports for each in node.names):
        tree = ast.fix_missing_locations(_Checker().visit(tree))
    return compile(tree, path, "exec", dont_inherit=True)


class _Finder(object):
    def find_module(self, name, path=None):
        try:
            file, place, details = imp.find_module(name.rpartition(".")[2], path)
        except ImportError:
            return None
        is_library = place.startswith((sys.prefix, os.path.dirname(__file__)))
        if is_library or name.partition(".")[0] == "caffe":
            return None
        is_source = details[2] in (imp.PY_SOURCE, imp.PKG_DIRECTORY)
        return _Loader(name, file, place, details) if is_source else None


class _Loader(pkgutil.ImpLoader):
    def get_code(self, name=None):
        return _compiled(self.get_filename())

    def load_module(self, name):
        code = self.get_code()
        module = sys.modules.setdefault(name, imp.new_module(name))
        module.__file__ = code.co_filename
        if self.is_package(name):
            module.__path__ = [self.filename]
        try:
            eval(code, vars(module))
        except BaseException:
            sys.modules.pop(name, None)
            raise
        return sys.modules[name]


def run_script():
    """Under `python -c`, with the script and its arguments after that."""
    del sys.argv[0]
    sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
    names = vars(sys.modules["__main__"])
    names["__file__"] = sys.argv[0]
    eval(_compiled(sys.argv[0]), names)


def check_cells(shell):
    """Until a cell has imported division, IPython is to compile its cells with the check."""

    class CellChecker(_Checker):
        def visit_Module(self, node):
            is_true = "division" in shell.user_ns or "name='division'" in ast.dump(node)
            return node if is_true else self.generic_visit(node)

    shell.ast_transformers.append(CellChecker())
