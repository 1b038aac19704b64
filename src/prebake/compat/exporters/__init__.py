"""A cache, written out as another trainer's own cache files, so that it encodes nothing."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from prebake._processes import terminate_gently
from prebake.compat._trainers import MUSUBI, SD_SCRIPTS, TRAINERS
from prebake.compat.exporters import _musubi, _sd_scripts
from prebake.compat.exporters._checks import family_for
from prebake.compat.exporters._config import CONFIG
from prebake.compat.exporters._folder import ExportFolder
from prebake.compat.exporters._losses import losses
from prebake.compat.exporters._selection import Selection
from prebake.errors import one_of
from prebake.loading.cache import Cache
from prebake.store.storage.base import PathLike

__all__ = ["ExportReport", "export_cache"]

_LAYOUTS = {MUSUBI: _musubi.lay_out, SD_SCRIPTS: _sd_scripts.lay_out}
_FAMILIES = {MUSUBI: list(_musubi.ARCHITECTURES), SD_SCRIPTS: list(_sd_scripts.STRATEGIES)}


@dataclass(frozen=True)
class ExportReport:
    """What an export did, and how to train from it.

    `script` is a path within the trainer's checkout, and `flags` are the arguments that it needs for this export, whose
    data set config is `config`. `written`, `kept` and `removed` count files. `notes` and `gives_up` are sentences.
    """

    family: str
    rows: int
    written: int
    kept: int
    removed: int
    config: Path
    script: str
    flags: list[str]
    notes: list[str]
    gives_up: list[str]


def export_cache(cache: Cache | PathLike, folder: PathLike, *, to: str, leave_out: Iterable[str] = ()) -> ExportReport:
    """Write a cache as musubi-tuner's or sd-scripts' cache files, with their data set config. Nothing is encoded.

    Run again, it writes only what has changed, and removes those of its own files that are stale.

    Args:
        cache: A view from `prebake.open`, or a folder or URL, which stands for its `train` rows.
        folder: A local folder that is new, empty, or an earlier export for this trainer.
        to: "musubi" or "sd-scripts".
        leave_out: Columns, or whole encoders, to do without. One that the trainer has no place for must be named.
    """
    lay_out = _LAYOUTS[one_of("to", to, TRAINERS)]
    selection = Selection(cache, leave_out)
    destination = ExportFolder(folder, to)
    destination.require_outside(selection.storage)
    layout = lay_out(selection, family_for(selection, to, _FAMILIES), destination.root)
    with terminate_gently():
        changes = destination.bring_up_to_date(layout)
    destination.warn_of_foreign_files(layout)
    config = destination.root / CONFIG
    return ExportReport(
        family=layout.family,
        rows=len(selection.rows),
        written=changes.written,
        kept=changes.kept,
        removed=changes.removed,
        config=config,
        script=layout.script,
        flags=["--dataset_config", str(config), *layout.flags],
        notes=layout.notes,
        gives_up=losses(selection, layout),
    )
