"""The names of OpenCV 2.4, which has no build for the old Pythons, on OpenCV 3."""

import sys
from types import ModuleType

from .patching import after_import


def install():
    # type: () -> None
    after_import("cv2", _add_old_names)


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
