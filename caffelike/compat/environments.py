"""Real Pythons 2.7 and 3.6 with the libraries of 2017, installed in the user's cache."""

import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from caffelike import glog
from caffelike.compat import cache
from caffelike.compat.version import is_installed
from caffelike.errors import InputError, MachineError
from caffelike.progress import progress_bar

FOLDER_VARIABLE = "CAFFELIKE_ENVIRONMENTS"
# The flags of `caffelike run`, as JSON, for its script and the processes that this starts.
SETTINGS = "CAFFELIKE_SETTINGS"
_CLIENT = Path(__file__).parents[1] / "pycaffe/client"
# Everything is pinned, since an open version picks a release that these Pythons cannot build.
# NumPy 1.11 is the last that takes floats as indices.
_FOR_BOTH = """
    numpy==1.11.3 scipy==0.19.1 scikit-image==0.13.1 scikit-learn==0.18.2 pandas==0.20.3
    matplotlib==2.0.2 Pillow==4.3.0 opencv-python-headless==3.4.3.18 h5py==2.7.1
    protobuf==3.5.2.post1 PyYAML==5.3.1 Cython==0.27.3 easydict==1.9 python-gflags==3.1.2
    ipython==5.10.0 PyWavelets==0.5.2 networkx==1.11 six==1.16.0 cycler==0.10.0 decorator==4.4.2
    olefile==0.46 pyparsing==2.4.7 python-dateutil==2.8.2 pytz==2021.3 Pygments==2.5.2
    ipython-genutils==0.2.0 pexpect==4.8.0 pickleshare==0.7.5 prompt-toolkit==1.0.18
    ptyprocess==0.7.0 simplegeneric==0.8.1 traitlets==4.3.3 wcwidth==0.1.7
"""
_BACKPORTS = """
    backports.shutil-get-terminal-size==1.0.0 enum34==1.1.10 functools32==3.2.3.post2
    pathlib==1.0.1 pathlib2==2.3.5 scandir==1.10.0 subprocess32==3.5.4
"""
PACKAGES = {"2.7": (_FOR_BOTH + _BACKPORTS).split(), "3.6": _FOR_BOTH.split()}
_LMDB = "lmdb==1.1.1"  # It may need a compiler, so an environment can do without it.
# PIL had these as top-level modules, and Pillow has not.
_OF_PIL = ("Image", "ImageDraw", "ImageEnhance", "ImageFilter", "ImageFont", "ImageOps")
# What scripts import from these packages, for a report on an environment that is not installed.
MODULES = (
    *("Cython", "IPython", "PIL", "cv2", "dateutil", "easydict", "gflags", "google", "h5py"),
    *("lmdb", "matplotlib", "mpl_toolkits", "networkx", "numpy", "pandas", "pylab", "pytz"),
    *("pywt", "pyximport", "scipy", "setuptools", "six", "skimage", "sklearn", "yaml", *_OF_PIL),
)
_READY = "caffelike-ready"  # It is written last, so a folder without it was interrupted.
_OWN_PYTHON = "name an interpreter of your own with --python PATH"


def folder(version: str) -> Path:
    return Path(os.getenv(FOLDER_VARIABLE) or cache.home() / "environments", version).absolute()


def is_ready(version: str) -> bool:
    return (folder(version) / _READY).exists()


def interpreter(version: str) -> Path:
    """The first call installs the environment."""
    if not is_ready(version):
        _require_builds(version)
        with _locked(version) as lock:
            if not is_ready(version):
                _create(version, lock)
    return folder(version) / "bin/python"


def variables() -> dict[str, str]:
    """This process's, without those that would bring another Python's packages in."""
    kept = {name: value for name, value in os.environ.items() if name != "PYTHONHOME"}
    entries = kept.get("PYTHONPATH", "").split(os.pathsep)
    return kept | {"PYTHONNOUSERSITE": "1", "PYTHONPATH": python_path(entries)}


def with_startup(env: Mapping[str, str]) -> dict[str, str]:
    """With these variables a Python runs our sitecustomize, which gives it `import caffe`."""
    path = dict.fromkeys(filter(None, [str(_CLIENT), *env.get("PYTHONPATH", "").split(os.pathsep)]))
    return {**env, "PYTHONPATH": os.pathsep.join(path), "CAFFELIKE_PREFIX": sys.prefix}


def python_path(entries: Iterable[str]) -> str:
    """Without the folders of another Python and its packages."""
    own = (entry for entry in entries if entry and not is_installed(Path(entry)))
    return os.pathsep.join(dict.fromkeys(own))


def add(version: str, packages: Sequence[str]) -> None:
    """A pinned package keeps its version, unless it is one of those that are asked for."""
    interpreter(version)
    named = set(map(_name, packages))
    with _locked(version) as lock, tempfile.NamedTemporaryFile("w") as constraints:
        # As they are now, since the user may have replaced one before.
        kept = [pin for pin in installed(version) if _name(pin) not in named]
        pinned = set(map(_name, PACKAGES[version]))
        print(
            *(pin for pin in kept if _name(pin) in pinned), sep="\n", file=constraints, flush=True
        )
        command = _pip(version, "install", "--prefer-binary", "-c", constraints.name, "--")
        if error := _attempt([*command, *packages], lock):
            raise InputError(f"pip cannot add {' '.join(packages)} to Python {version}: {error}")


def installed(version: str) -> list[str]:
    command = _pip(version, "list", "--format=freeze")
    listed = subprocess.run(command, env=_for_pip(), capture_output=True, text=True)
    return listed.stdout.split()


def remove(version: str) -> None:
    if folder(version).exists():
        with _locked(version):
            (folder(version) / _READY).unlink(missing_ok=True)
            shutil.rmtree(folder(version))


def _require_builds(version: str) -> None:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise MachineError(
            f"Python {version} and its libraries are built only for Linux on x86-64; "
            f"use such a machine, a container or WSL, or on another Linux {_OWN_PYTHON}"
        )


@contextmanager
def _locked(version: str) -> Iterator[int]:
    """Gives the lock's descriptor. An installer inherits it, since it may outlive this process."""
    import fcntl

    place = folder(version)
    try:
        place.parent.mkdir(parents=True, exist_ok=True)
        with open(f"{place}.lock", "w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                glog.note(f"Waiting for another process, which is changing {place}")
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield lock.fileno()
    except OSError as error:
        raise MachineError(
            f"{place}: {error.strerror}; {FOLDER_VARIABLE} can name another folder"
        ) from None


def _create(version: str, lock: int) -> None:
    """In its final place, since an installed Python holds its own path."""
    place = folder(version)
    glog.warn(
        f"Installing Python {version} from conda-forge, and NumPy 1.11, OpenCV 3.4 and other "
        f"libraries of 2017 from PyPI. This happens once, downloads about 200 MB, and takes "
        f"0.8 GB in {place}"
    )
    shutil.rmtree(place, ignore_errors=True)
    steps, done = _installers(version), 0
    with progress_bar(f"Python {version}", len(PACKAGES[version]) + len(steps)) as show:

        def advance() -> None:
            nonlocal done
            show(done := done + 1)

        for command in steps:
            if error := _attempt(command, lock, advance):
                shutil.rmtree(place, ignore_errors=True)
                raise MachineError(
                    f"Python {version} cannot be installed: {error}. With a connection to "
                    f"conda-forge and PyPI, run `caffelike env create {version}`, or {_OWN_PYTHON}"
                )
            advance()
        if _attempt(_pip(version, "install", "--no-deps", _LMDB), lock):
            glog.warn(
                "The lmdb package is left out, since it could not be compiled. Nets do not need "
                f"it. If a script does, install gcc and run `caffelike env add {version} {_LMDB}`"
            )
    for name in _OF_PIL:
        alias = f"import sys\nimport PIL.{name}\nsys.modules[__name__] = PIL.{name}\n"
        (place / f"lib/python{version}/site-packages/{name}.py").write_text(alias)
    (place / _READY).touch()


def _installers(version: str) -> list[list[str]]:
    """rattler gets a process of its own, so that its threads are not in one that forks."""
    conda = [sys.executable, "-P", "-m", __name__, version]
    return [conda, _pip(version, "install", "--no-deps", *PACKAGES[version])]


def _pip(version: str, *arguments: str) -> list[str]:
    """As a script, since under -m a project's own files would stand in for pip's imports."""
    programs = folder(version) / "bin"
    return [str(programs / "python"), "-E", "-s", str(programs / "pip"), *arguments]


def _for_pip() -> dict[str, str]:
    """The user's index and proxy apply, but no setting that would install elsewhere."""
    dropped = ("PIP_PREFIX", "PIP_TARGET")
    kept = {name: value for name, value in os.environ.items() if name not in dropped}
    return kept | {"PIP_USER": "0", "PIP_REQUIRE_VIRTUALENV": "0"}


def _attempt(command: list[str], lock: int, advance: Callable[[], None] = lambda: None) -> str:
    """Run an installer, and return its error, if it fails."""
    errors = []
    with subprocess.Popen(
        command,
        env=_for_pip(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        pass_fds=[lock],
        errors="replace",
    ) as installer:
        line = ""
        for line in installer.stdout or ():
            if line.startswith(("Collecting", "Processing")):
                advance()
            elif line.startswith("ERROR: "):
                errors.append(line.removeprefix("ERROR: "))
    if not installer.returncode:
        return ""
    return (errors or [line])[-1].strip()[:300] or f"its exit code is {installer.returncode}"


def _name(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0].lower().replace("_", "-")


async def _install_python(version: str) -> None:
    import rattler

    with tempfile.TemporaryDirectory() as downloads:
        records = await rattler.solve(
            ["conda-forge"],
            [f"python {version}.*", "pip", "setuptools", "wheel"],
            gateway=rattler.Gateway(cache_dir=Path(downloads, "index")),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, folder(version), Path(downloads), show_progress=False)


if __name__ == "__main__":
    import asyncio

    try:
        asyncio.run(_install_python(sys.argv[1]))
    except Exception as error:  # rattler's errors have no base of their own.
        sys.exit(f"ERROR: {' '.join(str(error).split())}")
