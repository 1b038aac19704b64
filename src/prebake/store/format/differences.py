"""The words for why entries differ, which a build's plan and `prebake diff` share."""

from collections.abc import Mapping
from typing import Any

_SETTING_WORDS = {"quantize": "quantisation"}


def input_word(name: str) -> str:
    return "picture" if name == "image" else name


def changed_settings(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Of two encoders' identities: the old and the new value of each setting that differs, by its word."""
    changed = {}
    # An option that is back at its default is in the earlier identity alone.
    for name in {**now, **before}:
        old, new = before.get(name), now.get(name)
        if old != (list(new) if isinstance(new, tuple) else new):
            changed[_SETTING_WORDS.get(name, name)] = old, new
    if len(changed) > 1:  # behaviours are numbered among models whose settings are equal
        changed.pop("behaviour", None)
    return changed
