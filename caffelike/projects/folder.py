"""`caffelike check FOLDER`: what a project has, what will run, and what stands in the way."""

import os
import re
import shlex
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import chdir, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from caffelike import glog
from caffelike.check.findings import Finding, Findings, Severity
from caffelike.check.project import Report, check_file, unfed_layer
from caffelike.check.summary import gathered
from caffelike.compat import interpreters
from caffelike.compat.version import is_installed
from caffelike.errors import InputError
from caffelike.formats import binary, prototxt
from caffelike.formats.kinds import kind_of
from caffelike.formats.lint import TEMPLATE
from caffelike.formats.own_caffe import own_caffes
from caffelike.formats.recognition import chosen_dialect
from caffelike.formats.schema import NetState
from caffelike.graph.dialects import describe_changes
from caffelike.paths import Paths
from caffelike.projects.calls import FILE_ENDINGS, Script, Use
from caffelike.projects.imports import Modules
from caffelike.projects.launchers import PROGRAMS, is_launcher, launcher
from caffelike.projects.listing import head, is_shell_script, list_files
from caffelike.projects.requirements import in_python
from caffelike.projects.shell import working_folder

_DEFINITION = re.compile(r"\.(prototxt|proto\.?te?xt|pb?txt|pt|solver|net)(\.\w+)?$|solver.*\.txt$")
_NET = re.compile(r"(?m)^\s*layers?\s*:?\s*[{\[]")
_LOG = re.compile(r"\b(solver|net|caffe)\.(cpp|cc):\d+\] ")
_PLACEHOLDERS = "its placeholders filled in, as a script would"
_UNCHECKED = "a Python layer reads its data, which is not checked"
_MATCAFFE = re.compile(r"(?m)^[^%\n]*\b(caffe\.[a-zA-Z_]+\(|caffe\(|matcaffe_)")
_BARE_CALL = re.compile(r"(?m)(^|\s)caffe(\.bin)?\s+(train|test|time)\b")
_STARTS: dict[Severity, str] = {"error": "", "note": "needs ", "warning": ""}
_RUNNABLE = ("solver", "net", "script")


@dataclass
class Entry:
    kind: str
    file: str
    # To type in the project's folder.
    command: str = ""
    # A note names what the user can supply, and a warning a line that fails if it is reached.
    findings: Findings = field(default_factory=Findings)
    remarks: list[str] = field(default_factory=list)
    # Of a script, or of a net's Python layers.
    python: interpreters.Interpreter | None = None

    @property
    def verdict(self) -> str:
        if self.findings.of("error"):
            return "cannot run" if self.kind in _RUNNABLE else "unreadable"
        return "needs" if self.findings.of("note") else "may fail" if self.findings else "ready"


@dataclass
class FolderReport:
    folder: str
    entries: list[Entry]

    @property
    def errors(self) -> list[str]:
        return [text for entry in self.entries for text in entry.findings.texts("error")]

    def as_json(self) -> dict[str, Any]:
        entries = [
            {"kind": each.kind, "file": each.file, "verdict": each.verdict, "command": each.command}
            | {"remark": "; ".join(each.remarks)}
            | each.findings.as_json("problems", "doubts", "needs")
            | {"python": each.python and {"name": each.python.name, "reason": each.python.reason}}
            for each in self.entries
        ]
        return {"ok": not self.errors, "entries": entries}

    def as_text(self) -> str:
        return "\n".join(map(glog.one_line, self._lines()))

    def _lines(self) -> Iterator[str]:
        pythons = [entry.python for entry in self.entries if entry.python]
        for python in {each.name: each for each in reversed(pythons)}.values():
            yield f"Code here runs on {python.title}: {python.reason}."
        yield f"Paths and commands start from the folder {self.folder}"
        for kind in (*_RUNNABLE, "model", "snapshot", "log"):
            entries = [entry for entry in self.entries if entry.kind == kind]
            if entries:
                yield from ("", f"{kind.capitalize()}s ({len(entries)})")
            for entry in entries:
                remarks = [entry.python.title, *entry.remarks] if entry.python else entry.remarks
                remark = f" ({'; '.join(remarks)})" if remarks else ""
                yield f"  {entry.verdict:10}  {entry.file}{remark}"
                for severity, start in _STARTS.items():
                    yield from (f"{'':16}{start}{x}" for x in gathered(entry.findings.of(severity)))
                if entry.command:
                    yield f"{'':16}$ {entry.command}"
        counts = Counter(each.verdict for each in self.entries if each.kind in _RUNNABLE)
        yield ""
        yield (
            f"Of {counts.total()} solvers, nets and scripts: {counts['ready']} ready, "
            f"{counts['needs']} waiting for files or packages, {counts['may fail']} that may fail, "
            f"{counts['cannot run']} that cannot run."
        )


def check_folder(folder: str, paths: Paths, plugins: Sequence[str] = ()) -> FolderReport:
    """The commands get the flags that the check was given."""
    paths = Paths(paths.absolute_mapping())
    flags = [f"--path-map={old}={new}" for old, new in paths.mapping.items()]
    flags += [f"--plugin={os.path.abspath(x) if os.path.isfile(x) else x}" for x in plugins]
    flags += [f"--dialect={name}"] if (name := chosen_dialect()) else []
    with chdir(folder), _off_the_path(Path.cwd()):
        entries = _Checker(Path.cwd(), paths, flags).entries()
        _add_own_changes(entries)
    if not entries:
        raise InputError(f"{folder} holds no solver, net, model, log or script of Caffe's")
    for entry in entries:
        if entry.findings.of("error") or _PLACEHOLDERS in entry.findings.texts("note"):
            entry.command = ""
    return FolderReport(folder, entries)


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
    """Files are named from the root, which is the working folder."""

    def __init__(self, root: Path, paths: Paths, flags: list[str]) -> None:
        self.root, self.paths, self.flags = root, paths, flags
        self.files = [file.relative_to(root) for file in list_files(root)]
        self.modules = Modules(self.files)
        self.found: dict[Path, Entry | None] = {}
        self.in_solvers: set[Path] = set()
        self.definition_from = cache(self._definition_from)
        # Without Caffe's own programs.
        own = [
            file
            for file in self.files
            if file.suffix in (".cpp", ".cc", ".h", ".hpp")
            and file.stem not in (*PROGRAMS, "device_query", "dump_network", "net_speed_benchmark")
        ]
        links = any(re.search(r"""#include\s*["<]caffe/""", head(file)) for file in own)
        self.linked = own if links else []
        code = [file for file in self.files if file.suffix == ".py"]
        self.imported = {
            module
            for file in code
            for name in self.modules.read(file).imports
            for module in self.modules.along(name, file)
        }
        # Such as Faster R-CNN's set_roidb, through which a script hands a layer its data.
        self.called_on_layers = {
            name for file in code for name in re.findall(r"\.layers\[\w+\]\.(set\w+)\(", head(file))
        }

    def entries(self) -> list[Entry]:
        """A net that a solver names is listed under that solver."""
        for file in self.files:
            if _kind_of_definition(file) == "solver":
                self._entry(file)
        files = (file for file in self.files if file.resolve() not in self.in_solvers)
        return list(filter(None, map(self._entry, files)))

    def _entry(self, file: Path) -> Entry | None:
        if file not in self.found:
            self.found[file] = None  # Two scripts may name each other.
            steps = self._stored, self._definition, self._python, self._other_language, self._shell
            self.found[file] = next(filter(None, (step(file) for step in steps)), None)
        return self.found[file]

    def _stored(self, file: Path) -> Entry | None:
        name = file.name.removesuffix(".h5")
        if name.endswith(".caffemodel"):
            if not check_file(str(file), NetState(), self.paths, {}).errors:
                return Entry("model", str(file), self._command(self.root, "check", file))
            entry = Entry("model", str(file))
            with entry.findings.catching():
                binary.read_model(str(file))
                entry.remarks.append("as --weights for its net")
            return entry
        if name.endswith(".solverstate"):
            return Entry("snapshot", str(file))
        may_be_log = re.search(r"(?i)log|\.(txt|out|err|info)\b|\.[oe]\d+$", file.name)
        is_code = file.suffix in (".py", ".ipynb", ".md", ".sh", ".prototxt")
        if may_be_log and not is_code and _LOG.search(head(file, 1 << 15)):
            entry = Entry("log", str(file))
            if re.search(r"Iteration \d+.*loss = ", head(file)):
                entry.command = self._command(self.root, "plot", file)
            return entry
        return None

    def _definition(self, file: Path) -> Entry | None:
        if not _kind_of_definition(file):
            return None
        paths = re.findall(r"""(?:net|source|file|prefix)\s*:\s*["'](.*?)["']""", head(file))
        return self.definition_from(file, working_folder(self.root / file, self.root, paths))

    def _definition_from(self, file: Path, folder: Path) -> Entry:
        """A net is checked in each phase that it has, since some serve only in one."""
        entry = Entry(_kind_of_definition(file), str(file))
        has_phases = entry.kind == "net" and re.search(r"\b(TRAIN|TEST)\b", head(file))
        path = os.path.relpath(file, folder)
        with chdir(folder):
            reports = {
                phase: check_file(path, NetState(phase=phase), self.paths, {})
                for phase in (["TEST", "TRAIN"] if has_phases else ["TEST"])
            }
        found = {key: self._for_folder(each, file, folder) for key, each in reports.items()}
        phase = min(found, key=lambda phase: len(found[phase].of("error")))
        sound = [each for each in found.values() if not each.of("error")]
        entry.findings = Findings(each for one in sound or [found[phase]] for each in one)
        if len(sound) == 1 and has_phases:
            entry.remarks.append(f"in the phase {phase} only")
        report = reports[phase]
        flags, reasons = self._python_layers(report, entry)
        if entry.kind == "solver":
            self.in_solvers.update((folder / net.graph.source).resolve() for net in report.nets)
            reasons += [each.message for each in report.findings if each.kind == "script only"]
            name, words = "train", ["--solver", file]
        else:
            reasons += filter(None, map(unfed_layer, report.nets))
            name, words = "time", ["--model", file, "--phase", phase]
        entry.remarks += reasons[:1]
        entry.command = "" if reasons else self._command(folder, name, *words, *flags)
        return entry

    def _for_folder(self, report: Report, file: Path, folder: Path) -> Findings:
        """The user can supply a missing file or a template's values, so those are notes."""
        found, is_for_format = Findings(), re.search(r"\w *\{\{\n", head(file))
        for each in report.findings:
            is_unfilled = each.severity == "error" and (each.kind == "template" or is_for_format)
            if is_unfilled or TEMPLATE.search(each.path) or "{" in each.path:
                found.add("note", _PLACEHOLDERS, kind="template")
            elif each.kind == "missing file":
                found.append(self._missing(folder / each.path, each.path, each.more))
            elif each.severity == "error" or each.kind == "own code":
                source = each.source and str(self._shown(folder / each.source))
                found.append(replace(each, source="" if source == str(file) else source))
        return found

    def _missing(self, place: Path, written: str = "", more: int = 0) -> Finding:
        """A path that leads out of the project stays as it is written, for --path-map."""
        is_here = not (self._shown(place).is_absolute() or re.match(r"[A-Za-z]:|\.\.\.", written))
        path = str(self._shown(place)) if is_here or not written else written
        message = f"{path} and {more} more files of its list" if more else path
        return Finding("note", message, kind="missing file", path=path)

    def _shown(self, place: Path) -> Path:
        place = Path(os.path.normpath(place))
        return place.relative_to(self.root) if place.is_relative_to(self.root) else place

    def _python_layers(self, report: Report, entry: Entry) -> tuple[list[object], list[str]]:
        """Add what their modules need. Return the flags that find them, and what needs a script."""
        folders, reasons = [], []
        for step in (step for step in report.steps if step.layer.needs_user_code):
            name, layer = step.spec.python_param.module, step.spec.python_param.layer
            if not (module := self.modules.find(name, Path(entry.file))):
                needed = f"the module {name}, of a Python layer"
                entry.findings.add("note", needed, kind="missing code")
                continue
            folders.append(self.modules.folder_of(name, Path(entry.file)))
            self._add_code(module, entry)
            if not re.search(rf"\b{re.escape(layer)}\b|import \*", text := head(module)):
                entry.findings.add("error", f"{module} has no class {layer}", layer=step.name)
            for method in (x for x in re.findall(r"def (\w+)", text) if x in self.called_on_layers):
                reasons.append(f"only a script can run it, which calls {layer}.{method}")
            if kind_of(step.spec).is_data and _UNCHECKED not in entry.remarks:
                entry.remarks.append(_UNCHECKED)
        return _python_path(folders), reasons

    def _add_code(self, file: Path, entry: Entry) -> None:
        if errors := self.modules.read(file).errors:
            entry.findings.add_all("error", errors)
            return
        try:
            entry.python = interpreters.choose(file)
        except InputError as error:
            entry.findings.add("note", f"a choice of Python: {error}", kind="missing code")
        else:
            entry.findings += in_python(file, self.modules, entry.python)

    def _python(self, file: Path) -> Entry | None:
        if file.suffix not in (".py", ".ipynb") or file.name == "setup.py":
            return None
        source, is_notebook = self.modules.read(file), file.suffix == ".ipynb"
        is_module = file in self.imported and "__main__" not in source.strings
        if not ((source.acts and not is_module) or source.errors or is_notebook):
            return None
        entry = Entry("script", str(file))
        start, folder = self.root, self.root / file.parent  # `run` takes a notebook to its folder.
        self._add_code(file, entry)
        if not is_notebook:
            script = Script(self.root / file, self.root)
            entry.findings += self._programs(script)
            start = folder = script.folder
        # Its arguments may overrule a name, and it may write a file before it reads it.
        for name in sorted(source.strings):
            if name.endswith(FILE_ENDINGS):
                entry.findings += self._of_named_in_python(file, name, folder)
        flags = _python_path(self.modules.lacking_folders(file))
        return _started(entry, self._command(start, "run", *flags, file), source.needs_arguments)

    def _of_named_in_python(self, script: Path, name: str, folder: Path) -> Findings:
        for at in (folder, *script.parents):
            if os.path.isfile(place := self.root / at / name.removeprefix("...").lstrip("/")):
                # A whole name that is found from another folder shows that the script goes there.
                start = folder if name.startswith(("...", "/")) else self.root / at
                return self._of_named(place, start, is_certain=False)
        is_here = any(Path(name).name == file.name for file in self.files)
        if is_here or os.path.exists(name) or not re.search(r"^[\w./+-]*\w\.caffemodel$", name):
            return Findings()
        return Findings([_doubted(self._missing(folder / name, name))])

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
        script = Script(self.root / file, self.root)
        (uses, written), text = script.files(), "\n".join(each.text for each in script.commands)
        words = set(re.findall(r"/(\w+)(?=\s)", text))
        uses += [Use(at, self.root, True) for at in self.linked if at.stem in words]
        is_caller = any(script.calls()) or _BARE_CALL.search(text)
        named = (self._entry(self._shown(use.place)) for use in uses if os.path.isfile(use.place))
        if not (is_caller or any(named)):
            return None
        found = self._programs(script)
        for place, folder, is_certain in uses:
            if os.path.exists(self.paths.mapped(str(place))):
                found += self._of_named(place, folder, is_certain)
            else:
                found.append(self._missing(place) if is_certain else _doubted(self._missing(place)))
        entry = Entry("script", str(file))
        entry.findings += (x for x in found if not (x.path and Path(x.path).name in written))
        asks = any(
            re.search(r"\$\{?[1-9]", x.text) for x in script.commands if not x.is_conditional
        )
        return _started(entry, self._command(script.folder, "run", file), asks)

    def _programs(self, script: Script) -> Findings:
        found = Findings()
        for program, place, variable, is_direct in script.calls():
            is_there, is_outside = os.path.exists(place), not place.is_relative_to(self.root)
            if program not in PROGRAMS:
                found.add("error", f"it calls {program}, a program that caffelike does not have")
            elif is_outside and is_direct and not is_there:
                continue  # `run` supplies it, and the user need not make its author's folder.
            elif head(place, 1000).encode() != launcher(program):
                needs_folder = is_outside or (is_there and not is_launcher(place))
                folder = [str(self._shown(place.parent))] if needs_folder else []
                shim = _words(self.root, "shim", *folder)
                needed = f"{self._shown(place)}, which `{shim}` writes"
                found.add("note", needed, kind="missing code")
            if variable and variable not in os.environ:
                needed = f"${variable} to name the folder that holds build"
                found.add("note", needed, kind="missing code")
        return found

    def _of_named(self, place: Path, folder: Path, is_certain: bool) -> Findings:
        """What a script takes over from a file that it uses, when it is in `folder`."""
        file, found = self._shown(place), Findings()
        if _kind_of_definition(file) and folder.is_dir():
            other: Entry | None = self.definition_from(file, folder)
        else:
            other = self._entry(file)
        if other and other.kind in _RUNNABLE:
            for error in other.findings.of("error")[:1]:
                found.add("error", f"it names {other.file}: {error}")
            for note in other.findings.of("note"):
                if note.kind != "template":  # Scripts fill those in.
                    found.append(
                        note if is_certain or note.kind != "missing file" else _doubted(note)
                    )
        return found

    def _command(self, folder: Path, name: str, *words: object) -> str:
        """To type in the root. It leaves the user's shell there."""
        flags = [] if name == "plot" else self.flags
        if isinstance(script := words[-1], Path) and is_shell_script(script):
            flags = [flag for flag in flags if flag.startswith("--path-map")]
        command = _words(folder, name, *flags, *words)
        if folder == self.root:
            return command
        return f"(cd {shlex.quote(f'./{self._shown(folder)}')} && {command})"


def _kind_of_definition(file: Path) -> str:
    if not _DEFINITION.search(file.name) or "\0" in (text := head(file)):
        return ""
    return "solver" if prototxt.is_solver(text) else "net" if _NET.search(text) else ""


def _doubted(note: Finding) -> Finding:
    return replace(note, severity="warning", message=f"it may need {note.message}")


def _started(entry: Entry, command: str, needs_arguments: bool) -> Entry:
    if needs_arguments:
        entry.remarks.append(f"it takes arguments, after `{command}`")
    else:
        entry.command = command
    return entry


def _python_path(folders: Iterable[Path | None]) -> list[object]:
    return [word for folder in dict.fromkeys(folders) for word in ("--python-path", folder)]


def _words(folder: Path, *words: object) -> str:
    """The paths among them are written from `folder`, and so that none looks like a flag."""
    spelt = (
        re.sub("^-", "./-", os.path.relpath(word, folder)) if isinstance(word, Path) else str(word)
        for word in words
    )
    return shlex.join(["caffelike", *spelt])
