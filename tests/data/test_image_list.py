import os
from functools import partial

import numpy as np

from caffelike.data import images
from caffelike.data.batches import Share
from caffelike.data.image_list import ListReader
from caffelike.data.transform import Transform
from caffelike.formats.schema import ImageDataParameter, TransformationParameter
from caffelike.paths import Paths


def test_a_listed_image_is_decoded_again_only_once_its_content_changes(tmp_path, monkeypatch):
    file, decoded, decode = tmp_path / "a.bmp", [], images.decode
    monkeypatch.setattr(images, "decode", lambda *given: decoded.append(1) or decode(*given))
    transform = Transform(TransformationParameter(mean_value=[1]), False, Paths())
    load = partial(images.read, colour=True)
    reader = ListReader([str(file)], [0], ImageDataParameter(batch_size=1), transform, load)
    reader.prepare(Share(), None)
    for level in 5, 5, 9, 9:
        file.write_bytes(images.encode(np.full((3, 4, 4), level, np.uint8), "bmp"))
        os.utime(file, (0, 0))
        assert (reader.read().images == level - 1).all()
    assert len(decoded) == 2
