"""Running a notebook's cells in IPython, without Jupyter. Pictures become files."""

import base64
import itertools
import json
import os
import re
import subprocess
import sys
import traceback
from functools import partial

from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.pylabtools import select_figure_formats
from IPython.display import display
from IPython.utils.text import SList
from traitlets.config import Config

from .patching import after_import, note, replace

_ENDINGS = {"image/png": "png", "image/jpeg": "jpg", "image/gif": "gif"}
# Later cells write into such folders, and making one can do no harm.
_PLAIN_MKDIR = re.compile(r"mkdir( +-p)?( +[\w./][\w./-]*)+ *$")


class _Pictures(DisplayPublisher):
    """They wait for the end of their cell, since a loop may clear thousands of them."""

    waiting = ()
    clears_next = False

    def publish(self, data, *others, **named):
        kinds = sorted(set(_ENDINGS) & set(data))
        if not kinds:
            print(data.get("text/plain", ""))
            return
        if self.clears_next:
            self.clear_output()
        content = data[kinds[-1]]
        content = content if isinstance(content, bytes) else base64.b64decode(content)
        self.waiting += ((_ENDINGS[kinds[-1]], content),)

    def clear_output(self, wait=False):
        self.clears_next = wait
        if not wait:
            self.waiting = ()

    def save(self, stem, overwrite):
        for index, (ending, content) in enumerate(self.waiting, 1):
            _write("{}_{}.{}".format(stem, index, ending), content, overwrite)
        self.clear_output()


def _write(path, content, overwrite):
    if not os.path.isdir(os.path.dirname(path)):
        os.mkdir(os.path.dirname(path))
    if os.path.exists(path) and not overwrite:
        with open(path, "rb") as file:
            if file.read() != content:
                backups = ("{}.bak{}".format(path, number) for number in itertools.count(1))
                os.rename(path, next(each for each in backups if not os.path.exists(each)))
    with open(path, "wb") as file:
        file.write(content)
    note("Saved " + path)


class _Results(DisplayHook):
    def write_output_prompt(self):
        pass

    def write_format_data(self, data, metadata=None):
        if type(self.exec_result.result).__name__ != "Figure":  # An open one is saved anyway.
            self.shell.display_pub.publish(data)


class _Shell(InteractiveShell):
    runs_shell = False
    place = ""

    def allows(self, command):
        if self.runs_shell or _PLAIN_MKDIR.match(command):
            sys.stdout.flush()
            return True
        warning = "{}: skipped a shell line, which --shell runs: {}"
        note(warning.format(self.place, json.dumps(command.strip())[1:-1]), "W")
        return False

    def system(self, command):
        command = self.var_expand(command, depth=1)
        if self.allows(command):
            self.user_ns["_exit_code"] = subprocess.call(["bash", "-c", command])

    def getoutput(self, command, split=True, depth=0):
        if self.allows(command):
            return InteractiveShell.getoutput(self, command, split, depth + 1)
        return SList() if split else ""

    def run_script_cell(self, magic, line, cell):
        return magic(line, cell) if self.allows(cell) else None

    def enable_gui(self, gui=None):
        pass

    def enable_matplotlib(self, gui=None):
        return "inline", "agg"

    def _showtraceback(self, kind, error, lines):
        sys.stdout.flush()
        text = self.InteractiveTB.stb2text(lines) + "\n"
        sys.stderr.write(text if isinstance(text, str) else text.encode("utf-8"))


def _show_figures(*arguments, **named):
    """`plt.show`, which Jupyter also calls after each cell."""
    pyplot = sys.modules.get("matplotlib.pyplot")
    if pyplot:
        figures = [pyplot.figure(number) for number in pyplot.get_fignums()]
        display(*(figure for figure in figures if figure.axes))
        pyplot.close("all")


def _draw_inline(shell, pyplot):
    pyplot.switch_backend("agg")
    replace(pyplot, "show", _show_figures)
    select_figure_formats(shell, {"png"})


def _start(scratch):
    config = Config()
    config.HistoryManager.enabled = False
    config.InteractiveShell.colors = "nocolor"
    config.InteractiveShell.xmode = "Plain"
    config.InteractiveShell.display_page = True
    shell = _Shell.instance(
        config=config, ipython_dir=scratch, display_pub_class=_Pictures, displayhook_class=_Results
    )
    shell.extension_manager.loaded.add("caffelike")
    for name in shell.magics_manager.registry["ScriptMagics"].magics["cell"]:
        magics = shell.magics_manager.magics["cell"]
        magics[name] = partial(shell.run_script_cell, magics[name])
    after_import("matplotlib.pyplot", partial(_draw_inline, shell))
    if os.environ.get("CAFFELIKE_CHECK_DIVISION") and sys.version_info[0] == 2:
        from . import division

        division.check_cells(shell)
    return shell


def run(job):
    # type: (str) -> None
    """`job` is a JSON file in a scratch folder. Cells run in the notebook's, as in Jupyter."""
    with open(job) as file:
        settings = json.load(file)
    path = settings["path"] if str is not bytes else settings["path"].encode("utf-8")
    os.chdir(os.path.dirname(path))
    sys.argv, sys.path[:0] = [path], ["", os.path.dirname(path)]
    shell = _start(os.path.dirname(job))
    shell.runs_shell = settings["shell"]
    for number, cell in enumerate(settings["cells"], 1):
        shell.place = "{}, cell {}".format(os.path.basename(path), number)
        shell.execution_count = number
        result = shell.run_cell(cell, store_history=True)
        _show_figures()
        stem = "{}_files/cell{:03}".format(os.path.splitext(path)[0], number)
        shell.display_pub.save(stem, settings["overwrite"])
        error = result.error_before_exec or result.error_in_exec
        if isinstance(error, SystemExit):
            raise error
        if error:
            reason = traceback.format_exception_only(type(error), error)[-1].strip()
            note("{}: {}".format(shell.place, reason), "F")
            sys.exit(130 if isinstance(error, KeyboardInterrupt) else 1)
