"""How people are shown a cache's parts."""

from collections.abc import Mapping
from typing import Any

from prebake.errors import counted, listed


def bucket_name(bucket: Mapping[str, Any]) -> str:
    if not bucket["size"]:
        shapes = bucket["shapes"]
        if "world_from_view" in shapes and len(colour := shapes.get("color", ())) == 4:
            return f"{counted(colour[0], 'view')} of {colour[3]}x{colour[2]}"
        return listed(["x".join(map(str, shape)) for shape in shapes.values() if shape], 3) or "all"
    size = f"{bucket['size'][1]}x{bucket['size'][0]}"
    return f"{size}, {counted(bucket['frames'], 'frame')}" if bucket["frames"] else size
