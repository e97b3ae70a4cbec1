"""`caffelike env`."""

import click

from caffelike import glog
from caffelike.compat import environments


@click.command()
@click.argument("action", type=click.Choice(["show", "create", "add", "remove"]), default="show")
@click.argument("version", type=click.Choice(list(environments.PACKAGES)), required=False)
@click.argument("packages", nargs=-1, metavar="[PACKAGES]...")
def env(action: str, version: str | None, packages: tuple[str, ...]) -> None:
    """Show, create, add packages to or remove the old Pythons that run old scripts.

    The first run that needs one creates it. With a version, show also lists its packages.
    """
    if not version and action != "show":
        raise click.UsageError(f"{action} needs a version, such as 2.7")
    if bool(packages) != (action == "add"):
        raise click.UsageError("give PACKAGES with add, and only there")
    if version and action == "create":
        environments.interpreter(version)
    elif version and action == "add":
        environments.add(version, packages)
        glog.note(f"Added {' '.join(packages)}")
    elif version and action == "remove":
        environments.remove(version)
    for each in [version] if version else environments.PACKAGES:
        if not environments.is_ready(each):
            click.echo(f"Python {each} is not installed")
            continue
        click.echo(f"Python {each} is {environments.interpreter(each)}")
        for package in environments.installed(each) if version and action == "show" else ():
            click.echo(f"  {package}")
