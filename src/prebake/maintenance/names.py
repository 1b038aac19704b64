"""How people are shown a cache's parts."""

from collections.abc import Mapping
from typing import Any

from prebake.errors import counted, listed
from prebake.store.format.schema import reference_number


def split_counts(sizes: Mapping[str, int]) -> str:
    """Such as "90 train, 10 val"."""
    return ", ".join(f"{count:,} {name}" for name, count in sizes.items() if count)


def bucket_name(bucket: Mapping[str, Any]) -> str:
    if not bucket["size"]:
        shapes = bucket["shapes"]
        if "world_from_view" in shapes and len(colour := shapes.get("color", ())) == 4:
            return f"{counted(colour[0], 'view')} of {colour[3]}x{colour[2]}"
        return listed(["x".join(map(str, shape)) for shape in shapes.values() if shape], 3) or "all"
    size = f"{bucket['size'][1]}x{bucket['size'][0]}"
    if bucket["frames"]:
        size += f", {counted(bucket['frames'], 'frame')}"
    references = _reference_sizes(bucket)
    return f"{size} with {' + '.join(references)}" if references else size


def _reference_sizes(bucket: Mapping[str, Any]) -> list[str]:
    """In pixels, since a reference's column shrinks the sides as much as the picture's column of that name does."""
    shapes = bucket["shapes"]
    sizes = {}
    for name, shape in shapes.items():
        number = reference_number(name)
        own = shapes.get(name.split("_", 2)[-1], ())
        if number is not None and len(shape) == len(own) > 2 and 0 not in (*shape, *own):
            height, width = (
                side * whole // part for side, whole, part in zip(shape[-2:], bucket["size"], own[-2:], strict=True)
            )
            sizes[number] = f"{width}x{height}"
    return [sizes[number] for number in sorted(sizes)]
