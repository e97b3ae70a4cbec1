"""From stored records to batches of net input, in NumPy."""

from typing import Any

from numpy.typing import NDArray

Record = tuple[bytes, bytes]  # A database's key and value.
Image = NDArray[Any]  # (channels, height, width), of bytes or of floats.
