"""What rewritten Python 3 code calls."""
# ruff: noqa: F401

from builtins import slice

from caffelike.compat import libraries
from caffelike.compat.arrays import Items, against_empty, get_item, percent, set_item, with_numbers
from caffelike.compat.names import Names

VERSION = 3
names = Names(libraries.REMOVED, libraries.CHANGED, libraries.MOVED)
attribute, import_module, import_from = names.attribute, names.import_module, names.import_from
