"""`prebake build`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from rich.filesize import decimal

import prebake
from prebake.cli.declare import Settings, parse_settings, takes
from prebake.cli.options import BUILD_OPTIONS, CONFIG_KEYS
from prebake.cli.output import reporting, say, say_json, wrong_call
from prebake.errors import InputError, counted

if TYPE_CHECKING:
    from prebake.builder.report import Report


@takes(*BUILD_OPTIONS)
def build(flags: Settings) -> None:
    """Encode SOURCE into CACHE, doing only what is not done yet. M is a hub name, a folder or a file."""
    with reporting(), wrong_call():
        settings = parse_settings(BUILD_OPTIONS, with_config(flags))
        if "source" not in settings or "cache" not in settings:
            raise InputError("Give SOURCE and CACHE, or a --config that has both. See prebake build --help.")
        from prebake.cli.arguments import build_arguments, make_encoders, make_source

        arguments = build_arguments(settings)
        source = make_source(settings)
    with reporting():
        report = prebake.build(source, settings["cache"], encoders=make_encoders(settings), **arguments)
    show_report(report, settings)


def with_config(flags: Settings) -> Settings:
    if "config" not in flags:
        return flags
    from prebake.cli.config import read_config

    return {**read_config(Path(flags["config"]), CONFIG_KEYS), **flags}


def show_report(report: "Report", settings: Settings) -> None:
    if settings.get("json"):
        say_json(asdict(report))
    else:
        say(_summary(settings["cache"], report, settings.get("dry_run", False)))


def _summary(cache: str, report: "Report", dry_run: bool) -> str:
    rows = counted(report.rows, "row")
    if report.splits["train"] < report.rows:
        splits = ", ".join(f"{count:,} {name}" for name, count in report.splits.items() if count)
        rows += f" ({splits})"
    entries = counted(sum(report.encoded.values()), "entry", "entries")
    entries += f" to encode (about {decimal(report.estimated_bytes)})" if dry_run else " encoded"
    parts = [rows, entries, f"{sum(report.reused.values()):,} reused"]
    if report.converted:
        parts.append(f"{sum(report.converted.values()):,} {'to convert' if dry_run else 'converted'}")
    if report.excluded:
        parts.append(f"{report.excluded:,} excluded")
    if report.dropped_columns:
        parts.append(f"{counted(len(report.dropped_columns), 'column')} {'to drop' if dry_run else 'dropped'}")
    if report.removed_rows:
        parts.append(f"{counted(len(report.removed_rows), 'row')} {'to remove' if dry_run else 'removed'}")
    if report.rejected:
        parts.append(f"{len(report.rejected):,} rejected")
    if report.warnings:
        parts.append(counted(len(report.warnings), "warning"))

    if report.snapshot:
        ending = f"Snapshot {report.snapshot[:12]}."
    elif dry_run:
        ending = "Dry run: nothing was written."
    else:
        ending = "This share is done, but nothing is committed until the last builder finishes."
    return f"{cache}: {', '.join(parts)}. {ending}"
