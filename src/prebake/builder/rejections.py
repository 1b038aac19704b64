"""When too much was rejected for a build to count."""

from prebake.errors import InputError, counted, printable
from prebake.sources.base import Scan

_SHOWN = 10


def check_rejections(scan: Scan, max_rejected: float, rows: int) -> None:
    rejected, found = sorted(scan.rejected), len(scan.rejected) + rows
    if rows and len(rejected) <= max_rejected * found:
        return
    lines = [f"  {printable(id)}: {printable(reason)}." for id, reason in rejected[:_SHOWN]]
    if len(rejected) > _SHOWN:
        lines.append(f"  ... and {len(rejected) - _SHOWN:,} more.")
    limit = "none may be" if max_rejected == 0 else f"at most {max_rejected:.0%} may be (max_rejected)"
    cause = (
        f"{len(rejected):,} of {counted(found, 'item')} rejected, and {limit}" if rows else "Every item was rejected"
    )
    raise InputError("\n".join([f"{cause}. Nothing was committed.", *lines]))
