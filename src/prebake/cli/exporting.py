"""`prebake export`."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from prebake._shell import command_line
from prebake.cli.output import JsonFlag, reporting, say, say_json, wrong_call
from prebake.compat._trainers import TRAINERS
from prebake.errors import counted, one_of


def export(
    cache: Annotated[str, Argument(metavar="CACHE", help="A folder or URL.", show_default=False)],
    folder: Annotated[
        str, Argument(metavar="FOLDER", help="A new or empty folder, or an earlier export.", show_default=False)
    ],
    to: Annotated[str, Option("--to", metavar="TRAINER", help=f"{' or '.join(TRAINERS)}.", show_default=False)],
    leave_out: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="Do without this column, or all of this encoder's. May be repeated."),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Write a cache's training rows as musubi-tuner's or sd-scripts' own cache files. Nothing is encoded."""
    with wrong_call():
        one_of("--to", to, TRAINERS)
    from prebake.compat.exporters import export_cache

    with reporting():
        report = export_cache(cache, folder, to=to, leave_out=leave_out or ())
    if json:
        say_json(asdict(report) | {"config": str(report.config)})
        return
    files = f"{counted(report.written, 'file')} written, {report.kept:,} unchanged, {report.removed:,} removed"
    say(f"{folder}: {counted(report.rows, 'row')} of {report.family} for {to}; {files}")
    say("")
    say("This export gives up:")
    for line in report.gives_up:
        say(f"  - {line}")
    say("")
    say("In the trainer's folder, add your model's files and training options to:")
    say(f"  {command_line(['accelerate', 'launch', report.script, *report.flags])}")
    if report.notes:
        say("")
    for note in report.notes:
        say(note)
