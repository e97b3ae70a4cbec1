"""What rewritten Python 3 code calls."""

from builtins import slice

from caffelike.compat import libraries
from caffelike.compat.arrays import Items, get_item, percent, set_item, with_numbers
from caffelike.compat.names import Names

__all__ = ["Items", "get_item", "percent", "set_item", "slice", "with_numbers"]

VERSION = 3
names = Names(libraries.REMOVED, libraries.CHANGED, libraries.MOVED)
attribute, import_module, import_from = names.attribute, names.import_module, names.import_from
