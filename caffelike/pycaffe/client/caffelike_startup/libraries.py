"""OpenCV 2.4 and PyYAML 3 have no builds for the old Pythons, so later ones stand in."""

import sys
from types import ModuleType

from .patching import after_import


def install():
    # type: () -> None
    after_import("cv2", _add_old_names)
    after_import("yaml", _load_anything)


def _load_anything(yaml):
    # type: (ModuleType) -> None
    """Without a loader, `load` built any object, such as an array, and gave no warning."""
    yaml.load.__defaults__ = yaml.load_all.__defaults__ = (yaml.Loader,)


def _add_old_names(cv2):
    # type: (ModuleType) -> None
    names = vars(cv2)
    if "cv" in names:
        return
    old = names["cv"] = sys.modules["cv2.cv"] = ModuleType("cv2.cv")
    for name, value in list(names.items()):
        if name.isupper():
            setattr(old, name if name.startswith("CV_") else "CV_" + name, value)
        if name.startswith("IMREAD_"):
            for owner in (cv2, old):
                setattr(owner, name.replace("IMREAD_", "CV_LOAD_IMAGE_"), value)
    names["CV_AA"] = cv2.LINE_AA
    vars(old).update(CV_AA=cv2.LINE_AA, CV_FOURCC=cv2.VideoWriter_fourcc)
