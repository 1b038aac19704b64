"""Warnings for masks that cover nothing fully. Only their pixels tell: a thin shape gives faint cells too."""

from prebake.media.coverage import faintness
from prebake.media.limits import Unusable
from prebake.media.masks import mask_shares
from prebake.media.video import Video
from prebake.sources.base import Input, Scan, derived_stamp


def warn_of_faint_masks(scan: Scan) -> None:
    for item in scan.items:
        if (mask := item.inputs.get("mask")) and (warning := _warning(mask, scan)):
            scan.warnings.append((item.id, warning))


def _warning(mask: Input, scan: Scan) -> str:
    stamp = derived_stamp(mask.stamp, "faint 1")
    if (known := scan.memo.get(stamp)) is not None:
        return known.decode()
    try:
        content = mask.load()
        warning = "" if isinstance(content, Video) else faintness(mask_shares(content))
    except (OSError, Unusable, MemoryError):  # the build reports these, if it reads the mask
        return ""
    scan.memo.put(stamp, warning.encode())
    return warning
