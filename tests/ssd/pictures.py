"""Made-up images of coloured rectangles, and databases of them."""

import cv2
import numpy as np

from caffelike.formats import binary
from caffelike.formats.schema import AnnotatedDatum
from tests.workspace import write_records

NAMES = ["background", "red", "green", "blue"]
LABEL_MAP = "".join(f'item {{ name: "{name}" label: {at} }}\n' for at, name in enumerate(NAMES))


def picture(seed, size=None):
    """An image, and its objects as (label, left, top, right, bottom, is difficult), in pixels."""
    random = np.random.RandomState(seed)
    height, width = size or random.randint(40, 90, 2)
    image = random.randint(70, 130, (height, width, 3)).astype(np.uint8)
    objects = []
    for _ in range(seed % 5):
        label, sides = random.randint(1, 4), np.array([width, height])
        extent = (sides * random.uniform(0.2, 0.7, 2)).astype(int)
        left, top = corner = random.randint(0, sides - extent)
        right, bottom = corner + extent
        image[top:bottom, left:right, 3 - label] += 120
        objects.append((label, left, top, right, bottom, random.rand() < 0.2))
    return image, objects


def record(image, objects, *, encoded=True):
    height, width, channels = image.shape
    content = cv2.imencode(".png", image)[1] if encoded else image.transpose(2, 0, 1)
    shape = {"channels": channels, "height": height, "width": width}
    message = AnnotatedDatum(datum={**shape, "data": content.tobytes(), "encoded": encoded}, type=0)
    for label, left, top, right, bottom, difficult in objects:
        box = {"xmin": left / width, "ymin": top / height, "xmax": right / width}
        box |= {"ymax": bottom / height, "difficult": bool(difficult)}
        message.annotation_group.add(group_label=label).annotation.add(bbox=box)
    return message.SerializeToString()


def write(path, pictures, **options):
    write_records(path, [record(*each, **options) for each in pictures])


def make_data(folder):
    folder.mkdir(exist_ok=True)
    tests = [picture(seed) for seed in range(100, 109)]
    write(folder / "train", map(picture, range(1, 18)))
    write(folder / "test", tests)
    write(folder / "raw", (picture(seed, (40, 44)) for seed in range(1, 12)), encoded=False)
    sizes = (f"{at + 1} {len(image)} {image.shape[1]}\n" for at, (image, _) in enumerate(tests))
    (folder / "sizes.txt").write_text("".join(sizes))
    (folder / "labels.prototxt").write_text(LABEL_MAP)
    mean = np.random.RandomState(0).uniform(90, 130, (1, 3, 32, 32)).astype(np.float32)
    (folder / "mean.binaryproto").write_bytes(b"".join(binary.blob_chunks(mean)))
