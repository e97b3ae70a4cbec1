"""The top-level help, which lists the commands by job."""

import inspect

import click

JOBS = {
    "Train and run projects": ["check", "train", "run", "shim"],
    "Use a model": ["test", "evaluate", "predict", "extract-features"],
    "Find out why runs differ": ["diff", "compare", "plot", "parse-log"],
    "Leave Caffe": ["export", "port"],
    "Look into a net": ["draw", "inspect", "gradcheck", "time", "device-query"],
    "Compare training methods": ["zoo", "sweep"],
    "Make data and update old files": [
        *("convert-imageset", "convert-mnist", "convert-cifar", "compute-image-mean"),
        *("convert-annoset", "create-label-map", "get-image-size", "upgrade"),
    ],
}


def summary(command: click.Command) -> str:
    """The whole first paragraph of its help. click's own would be cut off."""
    return " ".join(inspect.cleandoc(command.help or "").partition("\n\n")[0].split())


class GroupByJob(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for job, names in JOBS.items():
            with formatter.section(job):
                rows = [(name.ljust(width), summary(self.commands[name])) for name in names]
                formatter.write_dl(rows)
