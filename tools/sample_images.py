"""Write the bundled sample as a folder of images for each class.

python -m tools.sample_images FOLDER [COUNT]
"""

import sys
from pathlib import Path

from caffelike.data import images
from caffelike.formats import idx

SAMPLE = Path(__file__).resolve().parent.parent / "prototxt" / "fashion-mnist-sample"
CLASSES = "t-shirt trouser pullover dress coat sandal shirt sneaker bag ankle-boot".split()  # noqa: SIM905


def write_images(folder: str, count: int | None = None) -> None:
    pixels = idx.read(str(SAMPLE / "train-images-idx3-ubyte.gz"), 3)[:count]
    labels = idx.read(str(SAMPLE / "train-labels-idx1-ubyte.gz"), 1)[:count]
    for number, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        file = Path(folder, CLASSES[label], f"{number:04}.png")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(images.encode(image[None], "png"))


if __name__ == "__main__":
    write_images(sys.argv[1], *map(int, sys.argv[2:]))
