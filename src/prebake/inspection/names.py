"""How people are shown a cache's parts."""

from collections.abc import Mapping
from typing import Any

from prebake.errors import counted


def bucket_name(bucket: Mapping[str, Any]) -> str:
    if not bucket["size"]:
        return ", ".join("x".join(map(str, shape)) for shape in bucket["shapes"].values() if shape) or "all"
    size = f"{bucket['size'][1]}x{bucket['size'][0]}"
    return f"{size}, {counted(bucket['frames'], 'frame')}" if bucket["frames"] else size
