"""The data set config. Its [general] table is the user's, and its [[datasets]] are the export's."""

import json
import tomllib
from typing import Any

import tomlkit

from prebake.compat.exporters._layout import Layout
from prebake.store.format.documents import digest_of

CONFIG = "dataset.toml"
_HEADER = "# Written by prebake export, which keeps what you set under [general] and rewrites the rest.\n\n"


def parsed(content: bytes) -> dict[str, Any] | None:
    """None if it is not TOML."""
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return None


def digest_of_own_part(config: dict[str, Any]) -> str:
    own = {name: value for name, value in config.items() if name != "general"}
    return digest_of(json.dumps(own, sort_keys=True, default=str))  # TOML has dates


def digest_of_layout(layout: Layout) -> str:
    return digest_of_own_part({"datasets": layout.datasets})


def rendered(layout: Layout, earlier: dict[str, Any] | None) -> bytes:
    general = (earlier or {}).get("general", layout.general)
    return (_HEADER + tomlkit.dumps({"general": general, "datasets": layout.datasets})).encode()
