"""`prebake import`."""

from dataclasses import replace

from prebake.cli.build import show_report
from prebake.cli.declare import Option, Settings, parse_settings, takes
from prebake.cli.options import CACHE, DRY_RUN, JSON, SEED, VAL
from prebake.cli.output import reporting, wrong_call

_OPTIONS = (
    Option("source", str, help=None, positional=True, required=True),
    replace(CACHE, help=None, required=True),
    replace(VAL, help="Hold out this fraction, or number, of the training rows."),
    replace(SEED, help="Decides that split. Default: 0."),
    DRY_RUN,
    JSON,
)


@takes(*_OPTIONS)
def import_(flags: Settings) -> None:
    """Copy an amoe cache file, finetrainers' precomputed folder or bevy_zeroverse's chunks into CACHE."""
    from prebake.cli.arguments import recipe_arguments
    from prebake.compat.importers import import_cache

    with wrong_call():
        settings = parse_settings(_OPTIONS, flags)
        recipe = recipe_arguments(settings)
    with reporting():
        report = import_cache(settings["source"], settings["cache"], dry_run=settings.get("dry_run", False), **recipe)
    show_report(report, settings)
