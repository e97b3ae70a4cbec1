"""`caffelike check FOLDER`: what a project has, what will run, and what stands in the way."""

import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from caffelike import glog
from caffelike.check.findings import Finding, Findings
from caffelike.check.project import Report, check_file
from caffelike.compat.project import VERSION_VARIABLE, is_installed
from caffelike.compat.version import Choice, decide, find_root
from caffelike.errors import InputError
from caffelike.formats import binary, prototxt
from caffelike.formats.own_caffe import own_caffes
from caffelike.formats.schema import NetState
from caffelike.graph.dialects import describe_changes
from caffelike.paths import Paths
from caffelike.projects.calls import calls_in
from caffelike.projects.imports import Modules
from caffelike.projects.launchers import PROGRAMS, is_launcher, launcher
from caffelike.projects.listing import head, is_shell_script, list_files
from caffelike.projects.requirements import in_python

_DEFINITION = re.compile(r"\.(prototxt|proto\.?te?xt|pb?txt|pt|solver|net)(\.\w+)?$|solver.*\.txt$")
_NET = re.compile(r"(?m)^\s*layers?\s*:?\s*[{\[]")
_LOG = re.compile(r"\b(solver|net|caffe)\.(cpp|cc):\d+\] ")
_FILE_NAME = re.compile(r"[\w./+-]*\w\.(?:prototxt|pt|caffemodel|binaryproto|py)\b(?!\.)")
_MATCAFFE = re.compile(r"(?m)^[^%\n]*\b(caffe\.[a-zA-Z_]+\(|caffe\(|matcaffe_)")
_BARE_CALL = re.compile(r"(?m)(^|\s)caffe\s+(train|test|time)\b")
_RUNNABLE = ("solver", "net", "script")
_MOST_SHOWN = 5


@dataclass
class Entry:
    kind: str
    file: str
    # To type in the project's folder.
    command: str = ""
    # A note names what the user can supply, and a warning a line that fails if it is reached.
    findings: Findings = field(default_factory=Findings)
    remark: str = ""

    @property
    def verdict(self) -> str:
        if self.findings.of("error"):
            return "cannot run" if self.kind in _RUNNABLE else "unreadable"
        return "needs" if self.findings.of("note") else "may fail" if self.findings else "ready"


@dataclass
class FolderReport:
    folder: str
    # By folder, since a repository or a copy of Caffe inside a project is a project of its own.
    python: dict[str, Choice]
    entries: list[Entry]

    @property
    def errors(self) -> list[str]:
        return [text for entry in self.entries for text in entry.findings.texts("error")]

    def as_json(self) -> dict[str, Any]:
        entries = [
            {"kind": each.kind, "file": each.file, "verdict": each.verdict, "remark": each.remark}
            | {"command": each.command, **each.findings.as_json("problems", "doubts", "needs")}
            for each in self.entries
        ]
        python = {root: choice._asdict() for root, choice in self.python.items()}
        return {"ok": not self.errors, "python": python, "entries": entries}

    def as_text(self) -> str:
        return "\n".join(map(glog.one_line, self._lines()))

    def _lines(self) -> Iterator[str]:
        for root, (version, reason) in self.python.items():
            yield f"The code in {root}/ is Python {version}: {reason}."
        yield f"Paths and commands start from the folder {self.folder}"
        for kind in (*_RUNNABLE, "model", "snapshot", "log"):
            entries = [entry for entry in self.entries if entry.kind == kind]
            if entries:
                yield from ("", f"{kind.capitalize()}s ({len(entries)})")
            for entry in entries:
                remark = f" ({entry.remark})" if entry.remark else ""
                yield f"  {entry.verdict:10}  {entry.file}{remark}"
                details = entry.findings.texts("error") or [
                    *(f"needs {line}" for line in entry.findings.texts("note")),
                    *entry.findings.texts("warning"),
                ]
                yield from (f"{'':16}{line}" for line in details[:_MOST_SHOWN])
                if len(details) > _MOST_SHOWN:
                    yield f"{'':16}and {len(details) - _MOST_SHOWN} more, which --json lists"
                if entry.command:
                    yield f"{'':16}$ {entry.command}"
        verdicts = [each.verdict for each in self.entries if each.kind in _RUNNABLE]
        ready, waiting, may_fail, stopped = map(
            verdicts.count, ("ready", "needs", "may fail", "cannot run")
        )
        yield ""
        yield (
            f"Of {len(verdicts)} solvers, nets and scripts: {ready} ready, "
            f"{waiting} waiting for files or packages, {may_fail} that may fail, "
            f"{stopped} that cannot run."
        )


def check_folder(folder: str, paths: Paths) -> FolderReport:
    with chdir(folder), _off_the_path(Path.cwd()):
        files = [file.relative_to(Path.cwd()) for file in list_files(Path.cwd())]
        entries = _Checker(files, paths).entries()
        _add_own_changes(entries)
        roots = map(find_root, {file.parent for file in files if file.suffix == ".py"})
        python = {os.path.relpath(root): decide(root) for root in sorted(set(roots))}
    if flag := os.getenv(VERSION_VARIABLE):
        python = dict.fromkeys(
            python, Choice(2 if flag == "2" else 3, f"--python {flag} was given")
        )
    if not entries:
        raise InputError(f"{folder} holds no solver, net, model, log or script of Caffe's")
    for entry in entries:
        entry.command = "" if entry.findings.of("error") else entry.command
    return FolderReport(folder, python, entries)


def _add_own_changes(entries: list[Entry]) -> None:
    """A script may load any of the project's nets, or write one and train it."""
    found = [each for entry in entries for each in entry.findings if each.kind == "own code"]
    core = [file for caffe in own_caffes(".") for file in caffe.unknown_changes([], "SGD", True)]
    if core:
        found.append(Finding("warning", describe_changes(core), kind="own code"))
    for entry in entries:
        if entry.kind == "script" and found:
            entry.findings.append(max(found, key=lambda each: len(each.message)))


@contextmanager
def _off_the_path(root: Path) -> Iterator[None]:
    """So that no library that we import meanwhile gets a module of the project's instead."""
    before, places = sys.path, ((entry, Path(entry).resolve()) for entry in sys.path)
    sys.path = [entry for entry, at in places if is_installed(at) or not at.is_relative_to(root)]
    try:
        yield
    finally:
        sys.path = before


class _Checker:
    def __init__(self, files: list[Path], paths: Paths) -> None:
        self.files, self.paths, self.modules = files, paths, Modules(files)
        self.found: dict[Path, Entry] = {}
        self.in_solvers: set[str] = set()
        # Without Caffe's own programs.
        own = [
            file
            for file in files
            if file.suffix in (".cpp", ".cc", ".h", ".hpp")
            and file.stem not in (*PROGRAMS, "device_query", "dump_network", "net_speed_benchmark")
        ]
        links = any(re.search(r"""#include\s*["<]caffe/""", head(file)) for file in own)
        self.linked = own if links else []

    def entries(self) -> list[Entry]:
        """Scripts come last, since they take over the findings of the files that they name."""
        for step in (
            self._stored,
            self._definition,
            self._python,
            self._other_language,
            self._shell,
        ):
            for file in self.files:
                if file not in self.found and (entry := step(file)):
                    self.found[file] = entry
        return [
            entry
            for file, entry in sorted(self.found.items())
            if entry.kind != "net" or os.path.realpath(file) not in self.in_solvers
        ]

    def _stored(self, file: Path) -> Entry | None:
        name = file.name.removesuffix(".h5")
        if name.endswith(".caffemodel"):
            entry = Entry("model", str(file), _command("check", file))
            with entry.findings.catching():
                binary.read_model(str(file))
            return entry
        if name.endswith(".solverstate"):
            return Entry("snapshot", str(file))
        may_be_log = re.search(r"(?i)log|\.(txt|out|err|info)\b|\.[oe]\d+$", file.name)
        is_code = file.suffix in (".py", ".ipynb", ".md", ".sh", ".prototxt")
        if may_be_log and not is_code and _LOG.search(head(file, 1 << 15)):
            return Entry("log", str(file), _command("plot", file))
        return None

    def _definition(self, file: Path) -> Entry | None:
        if not _DEFINITION.search(file.name) or "\0" in (text := head(file)):
            return None
        is_solver = prototxt.is_solver(text)
        if not (is_solver or _NET.search(text)):
            return None
        entry = Entry("solver" if is_solver else "net", str(file))
        report = check_file(str(file), NetState(phase="TEST"), self.paths, {})
        if report.errors and not is_solver and "TRAIN" in text:
            training = check_file(str(file), NetState(phase="TRAIN"), self.paths, {})
            if not training.errors:
                report, entry.remark = training, "in the phase TRAIN only"
        entry.findings = _for_folder(report, str(file))
        flags = self._python_layers(report, entry)
        is_training_net = bool(entry.remark)
        if any(step.spec.python_param.module and not step.bottoms for step in report.steps):
            entry.remark = "a Python layer reads its data, which is not checked"
        if is_solver:
            self.in_solvers.update(os.path.realpath(net.graph.source) for net in report.nets)
            entry.command = _command("train", "--solver", file, *flags)
            if any(each.kind == "no max_iter" for each in report.findings):
                entry.command, entry.remark = "", "only a script can step it, without max_iter"
        elif is_training_net:
            entry.command = _command("time", "--model", file, "--phase", "TRAIN", *flags)
        elif report.nets:
            entry.command = self._command_for_net(file, report, flags)
        return entry

    def _python_layers(self, report: Report, entry: Entry) -> list[str]:
        """Add what their modules need, and return the flags with which they are found."""
        folders = []
        for step in report.steps:
            if not (name := step.spec.python_param.module):
                continue
            if module := self.modules.find(name, Path(entry.file)):
                folders.append(module.parents[name.count(".") + (module.stem == "__init__")])
                entry.findings += in_python(module, self.modules)
            elif step.layer.needs_user_code:
                needed = f"the module {name}, of a Python layer"
                entry.findings.add("note", needed, kind="missing code")
        return [
            word for folder in dict.fromkeys(folders) for word in ("--python-path", str(folder))
        ]

    def _command_for_net(self, file: Path, report: Report, flags: list[str]) -> str:
        """With the one model that is named like it, if there is such."""
        stem = re.sub(r"[_.-]?deploy[_.-]?", "", file.stem)
        models = [
            other
            for other, entry in self.found.items()
            if entry.kind == "model" and other.parent == file.parent and entry.verdict == "ready"
            if other.stem.startswith(stem)
        ]
        if len(models) != 1 or flags:
            return _command("time", "--model", file, *flags)
        action = "export" if report.nets[0].graph.inputs else "test"
        output = ["-o", f"{file.stem}.onnx"] if action == "export" else []
        return _command(action, "--model", file, "--weights", models[0], *output)

    def _python(self, file: Path) -> Entry | None:
        if file.suffix not in (".py", ".ipynb") or file.name == "setup.py":
            return None
        source = self.modules.read(file)
        if not (source.acts or source.errors or file.suffix == ".ipynb"):
            return None
        entry = Entry("script", str(file), _command("run", file), in_python(file, self.modules))
        if file.suffix == ".py":
            entry.findings += self._programs(file)
        # Its arguments may overrule a name, and it may write a file before it reads it.
        for found in self._of_named(file, filter(_FILE_NAME.fullmatch, source.strings)):
            if found.severity == "note":
                found = replace(found, severity="warning", message=f"it may need {found.message}")
            entry.findings.append(found)
        return entry

    def _other_language(self, file: Path) -> Entry | None:
        if file.suffix == ".m" and _MATCAFFE.search(head(file)):
            message = "it uses matcaffe, Caffe's interface for MATLAB"
        elif file in self.linked and re.search(r"\bmain ?\(", head(file)):
            message = "it is C++, in a project that links to libcaffe"
        else:
            return None
        return Entry("script", str(file), findings=Findings([Finding("error", message)]))

    def _shell(self, file: Path) -> Entry | None:
        if not is_shell_script(file):
            return None
        text = re.sub(r"(?m)^\s*#.*|\w+://\S+", "", head(file))
        words = set(re.findall(r"/(\w+)(?=\s)", text))
        compiled = [str(at) for at in self.linked if at.stem in words and at in self.found]
        names = [*_FILE_NAME.findall(text), *compiled]
        is_caller = any(calls_in(file.absolute(), Path.cwd())) or _BARE_CALL.search(text)
        if not (is_caller or any(self._named(file, name) for name in names)):
            return None
        entry = Entry("script", str(file), _command("run", file), self._programs(file))
        entry.findings += self._of_named(file, names)
        return entry

    def _programs(self, file: Path) -> Findings:
        found, root = Findings(), Path.cwd()
        for program, place, _ in calls_in(file.absolute(), root):
            if program not in PROGRAMS:
                found.add("error", f"it calls {program}, a program that caffelike does not have")
            elif head(place, 1000).encode() != launcher(program):
                shown = place.relative_to(root) if place.is_relative_to(root) else place
                is_taken = os.path.exists(place) and not is_launcher(place)
                folder = [shown.parent] if is_taken or shown.is_absolute() else []
                needed = f"{shown}, which `{_command('shim', *folder)}` writes"
                found.add("note", needed, kind="missing file", path=str(shown))
        return found

    def _named(self, script: Path, name: str) -> Entry | None:
        places = (Path(os.path.normpath(at / name.lstrip("/"))) for at in script.parents)
        entries = (self.found[place] for place in places if place in self.found)
        return next((entry for entry in entries if entry.kind in _RUNNABLE), None)

    def _of_named(self, script: Path, names: Iterable[str]) -> Findings:
        found = Findings()
        for name in sorted(names):
            if other := self._named(script, name):
                for error in other.findings.of("error")[:1]:
                    found.add("error", f"it names {other.file}: {error}")
                found += other.findings.of("note")
            elif name.endswith(".caffemodel") and not self._has_namesake(name):
                found.add("note", name, kind="missing file", path=name)
        return found

    def _has_namesake(self, name: str) -> bool:
        return os.path.exists(name) or any(file.name == Path(name).name for file in self.found)


def _for_folder(report: Report, file: str) -> Findings:
    """The user can supply a missing file or a template's values, so those are notes."""
    found = Findings()
    for each in report.findings:
        if each.kind == "missing file":
            found.add("note", each.path, kind=each.kind, path=each.path)
        elif each.severity == "error" and each.kind == "template":
            found.add("note", "its placeholders filled in, as a script would", kind=each.kind)
        elif each.severity == "error" or each.kind == "own code":
            found.append(replace(each, source="") if each.source == file else each)
    return found


def _command(*words: object) -> str:
    spelt = (
        f"./{word}" if isinstance(word, Path) and str(word)[0] == "-" else word for word in words
    )
    return shlex.join(["caffelike", *map(str, spelt)])
