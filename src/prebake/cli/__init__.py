"""The `prebake` command: argument parsing and printing only. Heavy imports wait for their command."""

import atexit
from gc import freeze
from typing import Annotated

import typer

import prebake
from prebake.cli.build import build
from prebake.cli.copying import copy
from prebake.cli.exporting import export
from prebake.cli.history import diff, rollback
from prebake.cli.importing import import_
from prebake.cli.info import info
from prebake.cli.maintain import gc, report, verify
from prebake.cli.scenes import scenes
from prebake.cli.update import update

app = typer.Typer(
    help="Encode a data set once, keep it safely, and train from it at memory speed.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (build, update, scenes, import_, export, copy, info, diff, rollback, verify, gc, report):
    app.command(command.__name__.rstrip("_"))(command)


def _version(asked: bool) -> None:
    if asked:
        typer.echo(f"prebake {prebake.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    atexit.register(freeze)  # or Python's last collections walk the model libraries for two seconds
    # On Windows, typer would expand patterns such as --exclude "*.gif" against the current folder, quoted or not.
    app(prog_name="prebake", windows_expand_args=False)
