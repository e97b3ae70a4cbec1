"""`import caffe` in a process that a script has started. Any Python may read this file."""

import os
import sys

try:
    from caffelike import pycaffe
except (ImportError, SyntaxError):  # Another Python, which may have a real Caffe.
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    del sys.modules["caffe"]
    __import__("caffe")
else:
    pycaffe.install(replace=True)
