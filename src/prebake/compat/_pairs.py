"""finetrainers' precomputed files: a condition and a latent for each number."""

import re
from pathlib import Path

from prebake.sources.folder.names import natural_key

_NESTED = "finetrainers-precomputed-data"
Fault = tuple[str, str]  # a file, and why it cannot be used


def find_pairs(root: Path) -> tuple[dict[str, tuple[Path, Path]], list[Fault]]:
    """The pairs by their numbers, in numeric order, and the files that have no partner."""
    conditions, repeated_conditions = _by_number(root, "condition")
    latents, repeated_latents = _by_number(root, "latent")
    faults = repeated_conditions + repeated_latents
    for files, partners, lacking in ((conditions, latents, "latent"), (latents, conditions, "condition")):
        for number, path in files.items():
            if number not in partners:
                faults.append((path.relative_to(root).as_posix(), f"it has no {lacking} file of its number"))
    numbers = sorted(conditions.keys() & latents.keys(), key=natural_key)
    return {number: (conditions[number], latents[number]) for number in numbers}, faults


def _by_number(root: Path, kind: str) -> tuple[dict[str, Path], list[Fault]]:
    """The first file of each number, and those that repeat one."""
    files: dict[str, Path] = {}
    repeated = []
    for pattern in (f"{kind}s/*.pt", f"{kind}-*.pt", f"{_NESTED}/{kind}-*.pt"):
        for path in sorted(root.glob(pattern)):
            if path.name.startswith("."):
                continue
            first = files.setdefault(_number(path, kind), path)
            if first != path:
                repeated.append((path.relative_to(root).as_posix(), f"{first.name} has the same number"))
    return files, repeated


def _number(path: Path, kind: str) -> str:
    """0-7 for latent-00-007.pt. A name with no digits stands for its own number."""
    number = "-".join(str(int(digits)) for digits in re.findall("[0-9]+", path.stem))
    return number or re.sub(f"^{kind}s?", "", path.stem) or "0"
