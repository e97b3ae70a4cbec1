"""What Python 2's standard library had, and where its `str` met other libraries.

`Names` says how to read the tables.
"""

import atexit
import hashlib
import itertools
import math
import operator
import os
import string
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from caffelike.compat import arrays, libraries
from caffelike.compat.names import rows
from caffelike.compat.python2 import files, operators, ordering, pickles, printing, randomness, text
from caffelike.compat.python2.text import as_bytes, as_str, as_text, on_bytes, on_text


def _listed(method: Callable[..., Any], *arguments: Any, **keywords: Any) -> list[Any]:
    return list(method(*arguments, **keywords))


def _as_float(function: Callable[[float], int], number: Any) -> float:
    value = float(arrays.number(number))
    return math.copysign(function(value), value) if math.isfinite(value) else value


def _named_first(function: Callable[..., Any], name: Any, *others: Any, **keywords: Any) -> Any:
    """For `struct.pack` and its kin, whose first argument is text."""
    return on_bytes(partial(function, as_text(name)), *others, **keywords)


def _pack(function: Callable[..., Any], *arguments: Any) -> Any:
    return on_bytes(function, *map(arrays.number, arguments))


def _to_ascii(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    return as_text(on_bytes(function, *arguments, **keywords))


def _from_buffer(function: Callable[..., Any], buffer: Any, *others: Any, **keywords: Any) -> Any:
    return arrays.with_sizes(2, "count")(function, as_bytes(buffer), *others, **keywords)


def _divide(function: Any, a: Any, b: Any, *others: Any, **keywords: Any) -> Any:
    is_whole = all(np.asarray(each).dtype.kind in "biu" for each in (a, b))
    return (np.floor_divide if is_whole else function)(a, b, *others, **keywords)


def _save_text(function: Callable[..., None], fname: Any, *others: Any, **keywords: Any) -> None:
    """NumPy now holds on to a file, which the script expects to be closed when it lets go."""
    function(fname, *others, **keywords)
    if isinstance(fname, files.File):
        fname.flush()


def _resize(method: Any, size: Any, resample: int = 0, *others: Any, **keywords: Any) -> Any:
    """Every Pillow for Python 2 took the nearest pixel by default, which keeps labels intact."""
    return method(size, resample, *others, **keywords)


def _translate(method: Any, table: Any, deleted: str = "") -> Any:
    if table is None or isinstance(table, bytes):
        return as_str(as_bytes(method.__self__).translate(table, as_bytes(deleted)))
    return method(table)


def _without_encoding(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    keywords.pop("encoding", None)
    return function(*arguments, **keywords)


def _dump_json(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    def convert(value: Any) -> Any:
        if not isinstance(value, bytes | np.int64):  # The second was a subclass of int.
            raise TypeError(f"{value!r} is not JSON serializable")
        return as_text(value) if isinstance(value, bytes) else int(value)

    if "cls" not in keywords:
        keywords.setdefault("default", convert)
    return _without_encoding(function, *arguments, **keywords)


def _get_writer(function: Callable[[str], Any], encoding: str) -> Callable[..., Any]:
    """For `sys.stdout = codecs.getwriter("utf8")(sys.stdout)`."""
    return lambda stream, *rest: function(encoding)(getattr(stream, "buffer", stream), *rest)


def _open_hdf5(function: Any, name: Any, mode: str | None = None, **keywords: Any) -> Any:
    """Without a mode, it was opened for writing if it could be."""
    is_read_only = mode is None and os.path.exists(name) and not os.access(name, os.W_OK)
    return function(name, mode or ("r" if is_read_only else "a"), **keywords)


def _pool(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """A pool lived until the process ended, and then went quietly."""
    pool = function(*arguments, **keywords)
    atexit.register(pool.terminate)
    return pool


def _descriptor(function: Any, descriptor: int, *arguments: Any) -> files.File:
    return files.File(descriptor, *arguments)


def _status_and_output(command: str) -> tuple[int, str]:
    code, output = subprocess.getstatusoutput(command)
    return code << 8 if code > 0 else -code, output


def _method(name: str) -> Callable[..., Any]:
    """A function of the old `string` module."""
    return lambda text, *arguments: getattr(text, name)(*arguments)


def _viewing(name: str, convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda mapping: convert(getattr(mapping, name)())


class _Text(str):
    """A value, where a plain string in the table would be a dotted name."""


_MAPPING, _STREAM = "collections.abc:Mapping", "io:IOBase"
_VIEWS = ("keys", "values", "items")
_TYPES = {
    "Boolean": bool, "Class": type, "Dict": dict, "Dictionary": dict, "File": files.File,
    "Float": float, "Int": int, "List": list, "Long": int, "Object": object, "Slice": slice,
    "String": str, "Tuple": tuple, "Type": type, "Unicode": str,
}  # fmt: skip
_STRING_METHODS = "count find index ljust lower lstrip replace rfind rjust rstrip split strip upper"
_URLS = {
    "request": "FancyURLopener URLopener pathname2url urlopen urlretrieve",
    "parse": "quote quote_plus unquote unquote_plus urlencode",
}
REMOVED: dict[str, Any] = {
    **{f"{_MAPPING}.iter{name}": _viewing(name, iter) for name in _VIEWS},
    **{f"{_MAPPING}.view{name}": _viewing(name, lambda view: view) for name in _VIEWS},
    **{f"types.{name}Type": kind for name, kind in _TYPES.items()},
    **{f"string.{name}": _method(name) for name in (*_STRING_METHODS.split(), "zfill")},
    **{
        f"urllib.{name}": f"urllib.{module}:{name}"
        for module, names in _URLS.items()
        for name in names.split()
    },
    **{
        f"types:FunctionType.func_{name}": property(operator.attrgetter(f"__{name}__"))
        for name in ("closure", "code", "defaults", "dict", "doc", "globals", "name")
    },
    **{f"{module}.StringIO": files.StringIO for module in ("StringIO", "cStringIO")},
    f"{_MAPPING}.has_key": lambda mapping, key: key in mapping,
    f"{_STREAM}.xreadlines": lambda file: file,
    "collections.abc:Iterator.next": lambda iterator: next(iterator),
    "builtins:str.decode": text.decode,
    "builtins:bytes.encode": lambda data, *arguments: text.Bytes(data).encode(*arguments),
    "builtins:BaseException.message": property(lambda e: e.args[0] if len(e.args) == 1 else ""),
    "types:MethodType.im_func": property(lambda method: method.__func__),
    "types:MethodType.im_self": property(lambda method: method.__self__),
    "types:MethodType.im_class": property(lambda method: type(method.__self__)),
    "numpy:ndarray.tostring": lambda array, order="C": text.Bytes(array.tobytes(order)),
    "numpy.getbuffer": lambda array: text.Bytes(array.tobytes()),
    "array:array.tostring": lambda array: text.Bytes(array.tobytes()),
    "array:array.fromstring": lambda array, data: array.frombytes(as_bytes(data)),
    "base64.decodestring": lambda data: text.decode(data, "base64"),
    "base64.encodestring": lambda data: text.Bytes(as_bytes(data)).encode("base64"),
    "commands.getoutput": "subprocess:getoutput",
    "commands.getstatusoutput": _status_and_output,
    "ConfigParser.SafeConfigParser": "configparser:ConfigParser",
    "configparser:RawConfigParser.readfp": lambda parser, file: parser.read_file(file),
    "fractions.gcd": math.gcd,
    "itertools.ifilter": filter,
    "itertools.ifilterfalse": itertools.filterfalse,
    "itertools.imap": map,
    "itertools.izip": zip,
    "itertools.izip_longest": itertools.zip_longest,
    "md5.md5": lambda data=b"": on_bytes(hashlib.md5, data),
    "md5.new": lambda data=b"": on_bytes(hashlib.md5, data),
    "operator.div": operators.div,
    "operator.idiv": operators.idiv,
    "os.errno": "errno",
    "os.getcwdu": "os:getcwd",
    "sets.Set": set,
    "string.atof": float,
    "string.atoi": int,
    "string.atol": int,
    "string.join": lambda words, sep=" ": sep.join(words),
    "string.letters": _Text(string.ascii_letters),
    "string.lowercase": _Text(string.ascii_lowercase),
    "string.uppercase": _Text(string.ascii_uppercase),
    "string.maketrans": partial(on_bytes, bytes.maketrans),
    "sys.exc_clear": lambda: None,
    "sys.maxint": sys.maxsize,
    "sys.setdefaultencoding": lambda encoding: None,
    "types.StringTypes": (str, bytes),
}
CHANGED: dict[str, Callable[..., Any]] = {
    **rows(_MAPPING, "keys values items", _listed),
    **rows(_STREAM, "readline readlines", files.read_text),
    **rows("struct", "unpack unpack_from", on_bytes),
    **rows("struct:Struct", "unpack unpack_from", on_bytes),
    **rows("hashlib", "md5 sha1 sha224 sha256 sha384 sha512", on_bytes),
    **rows("_hashlib:HASH", "digest update", on_bytes),
    **rows("zlib", "adler32 compress crc32 decompress", on_bytes),
    **rows("base64", "b64encode urlsafe_b64encode", _to_ascii),
    **rows("base64", "b64decode urlsafe_b64decode", on_bytes),
    **rows("binascii", "b2a_hex hexlify", _to_ascii),
    **rows("binascii", "a2b_hex crc32 unhexlify", on_bytes),
    **rows("socket:socket", "recv send sendall", on_bytes),
    **rows("os", "read write", on_bytes),
    **rows("posixpath", "join", on_text),
    **rows("re", "findall finditer match search split sub", on_text),
    **rows("re:Pattern", "findall finditer match search sub", on_text),
    **rows("tempfile", "NamedTemporaryFile TemporaryFile", files.opening),
    **rows("json", "dump dumps", _dump_json),
    **rows("json", "load loads", _without_encoding),
    **rows("math", "ceil floor", _as_float),
    **{
        f"{owner}.{name}": getattr(randomness, name)
        for owner in ("random", "random:Random")
        for name in ("choice", "randint", "randrange", "sample", "shuffle")
    },
    f"{_STREAM}.getvalue": files.giving_str,
    f"{_STREAM}.read": files.read,
    f"{_STREAM}.write": files.write,
    f"{_STREAM}.writelines": files.write_lines,
    "builtins:list.sort": ordering.sort,
    "builtins:str.encode": text.encode,
    "builtins:str.format": printing.format_method,
    "builtins:str.join": text.join,
    "builtins:str.translate": _translate,
    "gzip.open": files.opening,
    "hashlib.new": _named_first,
    "multiprocessing.Pool": _pool,
    "numpy.divide": _divide,
    "numpy.frombuffer": _from_buffer,
    "numpy.fromstring": _from_buffer,
    "codecs.getwriter": _get_writer,
    "h5py.File": _open_hdf5,
    "skimage.io.imsave": libraries.save_image,
    "skimage.transform.resize": libraries.resize_plainly,
    "numpy.load": pickles.load_array,
    "numpy.savetxt": _save_text,
    "PIL.Image:Image.resize": _resize,
    "numpy:ndarray.tobytes": on_bytes,
    "os.fdopen": _descriptor,
    "pickle.dumps": files.giving_str,
    "pickle.load": pickles.load,
    "pickle.loads": pickles.loads,
    "struct.pack": _pack,
    "struct:Struct.pack": _pack,
    "ast.literal_eval": on_text,
    "zipfile:ZipFile.read": files.giving_str,
    "xml.etree.ElementTree.tostring": files.giving_str,
    "subprocess.Popen": files.Popen,
    "subprocess.check_output": files.giving_str,
}
MOVED = {
    **dict.fromkeys(("StringIO", "cStringIO", "commands", "md5", "sets"), ""),
    "BaseHTTPServer": "http.server",
    "ConfigParser": "configparser",
    "HTMLParser": "html.parser",
    "Queue": "queue",
    "SimpleHTTPServer": "http.server",
    "SocketServer": "socketserver",
    "Tkinter": "tkinter",
    "UserDict": "collections",
    "UserList": "collections",
    "cPickle": "pickle",
    "copy_reg": "copyreg",
    "exceptions": "builtins",
    "httplib": "http.client",
    "thread": "_thread",
    "urllib2": "urllib.parse urllib.error urllib.request",
    "urlparse": "urllib.parse",
}
