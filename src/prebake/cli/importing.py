"""`prebake import`."""

from typing import Annotated

from typer import Argument

from prebake.cli.build import option, show_report
from prebake.cli.output import CacheArgument, JsonFlag, reporting, wrong_call
from prebake.cli.settings import parse_val


def import_(
    source: Annotated[str, Argument(show_default=False)],
    cache: CacheArgument,
    val: Annotated[str, option("Hold out this fraction, or number, of the training rows.", "N")] = "0",
    seed: Annotated[int, option("Decides that split. Default: 0.", "N")] = 0,
    dry_run: Annotated[bool, option("Show the plan, and write nothing.", None, "--dry-run")] = False,
    json: JsonFlag = False,
) -> None:
    """Copy an amoe cache file, finetrainers' precomputed folder or bevy_zeroverse's chunks into CACHE."""
    from prebake.builder.recipe import Options
    from prebake.compat.importers import import_cache

    with wrong_call():
        recipe = Options(val=parse_val(val), seed=seed)
    with reporting():
        report = import_cache(source, cache, val=recipe.val, seed=seed, dry_run=dry_run)
    show_report(cache, report, json, dry_run)
