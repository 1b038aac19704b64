"""A config's resolutions, as a build's sizes."""

from typing import Any

from prebake.media.sizing import Buckets, Size, side_of
from prebake.sources.trainers.config import Table


def as_size(table: Table, key: str, value: Any) -> Size:
    sides = value if isinstance(value, list) else [value, value]
    if len(sides) != 2 or not all(type(side) is int and side > 0 for side in sides):
        raise table.error(f"{key} must be a whole number or [width, height], not {value!r}.")
    return sides[0], sides[1]


def kohya_sizes(dataset: Table, step: int | None = None) -> tuple[Size | Buckets, ...]:
    """sd-scripts and musubi-tuner share these keys. Without a resolution, it is the build that decides."""
    if "resolution" not in dataset:
        return ()
    size = as_size(dataset, "resolution", dataset.any("resolution"))
    has_buckets = dataset.get("enable_bucket", False)
    upscale = not dataset.get("bucket_no_upscale", False)
    return (Buckets(side_of(size), step, upscale) if has_buckets else size,)
