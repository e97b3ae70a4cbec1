"""Names that a script may import, and that say so when it uses them."""

from caffelike.errors import InputError


class NCCL:
    def __init__(self, *arguments: object) -> None:
        raise InputError("caffe.NCCL is not supported: a script trains on one GPU")

    @classmethod
    def new_uid(cls) -> None:
        cls()
