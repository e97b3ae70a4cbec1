"""Copies of the recorded scripts that Python 2.7 reads too."""

import ast

from tests.pycaffe.reference import FOLDER

# The recordings were made with scikit-image 0.19, which blurs first and mirrors at the edges.
LAUNCHER = """
import runpy, sys
import numpy as np

def resize(image, size, order=1, mode=None):
    from scipy import ndimage
    factors = np.true_divide(image.shape, tuple(size) + image.shape[2:])
    blurred = ndimage.gaussian_filter(image, np.maximum(factors - 1, 0) / 2, mode="mirror")
    axes = [(np.arange(round(n / f)) + 0.5) * f - 0.5 for n, f in zip(image.shape, factors)]
    found = ndimage.map_coordinates(
        blurred, np.abs(np.meshgrid(*axes, indexing="ij")), order=order, mode="mirror")
    return found.clip(image.min(), image.max())

import caffe
caffe.support.resize = caffe.io.resize = resize
del sys.argv[0]
sys.path.insert(0, "scripts")
exec(compile(open(sys.argv[0]).read(), sys.argv[0], "exec"), vars(sys.modules["__main__"]))
"""
_BUILT_INS = """from __future__ import division, print_function
round, bytes = lambda x, rounded=round: int(rounded(x)), bytearray
"""


def _call(function, *arguments):
    return ast.Call(ast.parse(function, mode="eval").body, list(arguments), [])


def _joined(items):
    """A list of items, some of which are starred."""
    parts = [_call("list", x.value) if isinstance(x, ast.Starred) else ast.List([x]) for x in items]
    return _call("sum", ast.List(parts), ast.List([]))


def _has_star(items):
    return any(isinstance(item, ast.Starred) for item in items)


class _Older(ast.NodeTransformer):
    def generic_visit(self, node):
        node = super().generic_visit(node)
        match node:
            case ast.FormattedValue():
                value = _call("repr", node.value) if node.conversion > 0 else node.value
                return _call("format", value, node.format_spec or ast.Constant(""))
            case ast.JoinedStr():
                return _call("''.join", ast.List(node.values))
            case ast.List() | ast.Set() | ast.Tuple() if _has_star(node.elts):
                return _call(type(node).__name__.lower(), _joined(node.elts))
            case ast.Call() if _has_star(node.args[:-1]):
                node.args = [ast.Starred(_joined(node.args))]
            case ast.Call(func=ast.Attribute(attr="hex")):
                return _call("__import__('binascii').hexlify", node.func.value, *node.args)
            case ast.Call(func=ast.Attribute(attr="clear")):
                return _call(f"{ast.unparse(node.func.value)}.__imul__", ast.Constant(0))
            case ast.Dict(keys=[ast.Call()]):  # Python 2 works out the value before the key.
                return _call("dict", ast.List([ast.List([*node.keys, *node.values])]))
            case ast.arguments():
                node.args, node.kwonlyargs, node.kw_defaults = node.args + node.kwonlyargs, [], []
        return node


def copy_scripts(folder, version):
    folder.mkdir()
    for file in FOLDER.glob("*.py"):
        source = file.read_text()
        if version == "2.7":
            source = _BUILT_INS + ast.unparse(_Older().visit(ast.parse(source)))
        (folder / file.name).write_text(source)
