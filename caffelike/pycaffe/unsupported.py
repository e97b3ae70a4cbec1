"""Names that a script may import, and that say so when it uses them."""

from __future__ import absolute_import, division

from .support import InputError


class NCCL(object):
    def __init__(self, *arguments):
        # type: (*object) -> None
        raise InputError("caffe.NCCL is not supported: a script trains on one GPU")

    @classmethod
    def new_uid(cls):
        # type: () -> None
        cls()
