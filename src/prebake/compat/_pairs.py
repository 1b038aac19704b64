"""finetrainers' precomputed files: a condition and a latent for each number."""

import re
from pathlib import Path

from prebake.sources.folder.names import natural_key

_KINDS = ("condition", "latent")
_NESTED = "finetrainers-precomputed-data"


def find_pairs(root: Path) -> tuple[dict[str, tuple[Path, Path]], list[tuple[str, str]]]:
    """The pairs by their numbers, in numeric order, and the files that have no partner."""
    sides: list[dict[str, Path]] = [{}, {}]
    faults = []
    for kind, side in zip(_KINDS, sides, strict=True):
        for pattern in (f"{kind}s/*.pt", f"{kind}-*.pt", f"{_NESTED}/{kind}-*.pt"):
            for path in sorted(root.glob(pattern)):
                number = "-".join(str(int(each)) for each in re.findall("[0-9]+", path.stem))
                number = number or re.sub(f"^{kind}s?", "", path.stem) or "0"
                if not path.name.startswith(".") and side.setdefault(number, path) != path:
                    faults.append((path.relative_to(root).as_posix(), f"{side[number].name} has the same number"))
    for side, other, lacking in zip(sides, sides[::-1], _KINDS[::-1], strict=True):
        alone = (path for number, path in side.items() if number not in other)
        faults += [(path.relative_to(root).as_posix(), f"it has no {lacking} file of its number") for path in alone]
    numbers = sorted(sides[0].keys() & sides[1].keys(), key=natural_key)
    return {number: (sides[0][number], sides[1][number]) for number in numbers}, faults
