"""Names that a script may import, and that say so when it uses them."""

from caffelike.errors import InputError


class Detector:
    def __init__(self, *arguments: object, **named: object) -> None:
        raise InputError("caffe.Detector is not supported; crop the windows, and use forward_all")


class NCCL:
    def __init__(self, *arguments: object) -> None:
        raise InputError("caffe.NCCL is not supported: a script trains on one GPU")

    @classmethod
    def new_uid(cls) -> None:
        cls()
