"""Keeping the garbage collector off the libraries, whose objects last as long as the process.

It would go through torch's several times while they are imported, and again at the exit.
"""

import gc

_USUAL, _RARELY = gc.get_threshold()[0], 1_000_000


def begin() -> None:
    gc.set_threshold(_RARELY)


def end() -> None:
    """Before nets and the user's code make objects, which must be freed and closed as usual."""
    if gc.get_threshold()[0] == _RARELY:
        gc.freeze()
        gc.set_threshold(_USUAL)
