"""Other tools' caches, brought in with no model."""

from prebake.builder.build import build
from prebake.builder.report import Report
from prebake.compat._chunks import chunk_paths
from prebake.compat._pairs import find_pairs
from prebake.compat.importers._amoe import AmoeFile
from prebake.compat.importers._base import Imported, Original
from prebake.compat.importers._finetrainers import PrecomputedPairs
from prebake.compat.importers._zeroverse import Chunks, refuse_other_layouts
from prebake.errors import InputError, NotFoundError
from prebake.store.storage.base import PathLike, local_path

__all__ = ["import_cache"]


def import_cache(source: PathLike, cache: PathLike, *, val: float = 0, seed: int = 0, dry_run: bool = False) -> Report:
    """Copy an amoe cache file, a finetrainers folder or a folder of bevy_zeroverse chunks into `cache`.

    The original is only read. What cannot be used is named in the report, and the rest is imported.
    """
    origin = Imported(_original(source))
    return build(origin, cache, val=val, seed=seed, device="cpu", dry_run=dry_run, max_rejected=1, world_size=1)


def _original(source: PathLike) -> Original:
    path = local_path("The source", source)
    if not path.exists():
        raise NotFoundError(f"{path} does not exist. Check the path.")
    if not path.is_dir():
        return AmoeFile(path)
    if any(find_pairs(path)):
        return PrecomputedPairs(path)
    if chunk_paths(path):
        return Chunks(path)
    refuse_other_layouts(path)
    raise InputError(
        f"{path} holds neither finetrainers' files, such as latent-0-0.pt, nor bevy_zeroverse's, such as "
        "000000.safetensors. For an amoe cache, give the file itself."
    )
