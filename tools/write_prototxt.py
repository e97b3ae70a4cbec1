"""Write the models in prototxt/ afresh: python -m tools.write_prototxt"""

import os
from pathlib import Path

from caffelike.experiments.zoo.catalogue import generate

ROOT = Path(__file__).resolve().parent.parent
# The bundled sample of Fashion-MNIST, once tools/demo has converted it.
SAMPLE = {"train": "data/sample/train_lmdb", "test": "data/sample/test_lmdb"}
SELECTION = {
    "alexnet": ("alexnet", {}),
    "cifar-resnet-20": ("cifar-resnet-20", {}),
    "cifar-plain-20": ("cifar-plain-20", {}),
    "resnet-18": ("resnet-18", {}),
    "perceptron": ("perceptron", {"cost": "quadratic", "rules": True, **SAMPLE}),
    "wrn-study": (
        "wrn-16-4",
        {
            "classes": 27,
            "input_size": (224, 224),
            "stem": "imagenet",
            "batch_size": 32,
            "train": "data/insects/train_lmdb",
            "test": "data/insects/val_lmdb",
            "rules": True,
        },
    ),
}
# Stated, so that the files do not depend on which data is there.
TEST_ITER = {"perceptron": 10, "wrn-study": 54, "alexnet": 1000, "resnet-18": 1000}


def selection() -> dict[str, str]:
    """Texts by their paths from the project's root."""
    files = {}
    for folder, (name, choices) in SELECTION.items():
        overrides = [("test_iter", str(TEST_ITER.get(folder, 100)))]
        files |= generate(
            name, f"prototxt/{folder}", snapshots="snapshots", overrides=overrides, **choices
        )
    return files


if __name__ == "__main__":
    for path, text in selection().items():
        os.makedirs((ROOT / path).parent, exist_ok=True)
        (ROOT / path).write_text(text)
