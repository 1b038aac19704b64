"""JSON and JSON lines, with a bound on nesting."""

import json
from typing import Any

import numpy as np

from prebake.media import limits
from prebake.media.limits import Unusable

_OTHER_BYTES = bytes(set(range(256)) - set(b'[]{}"'))


def nesting(text: str) -> int:
    plain = text.encode(errors="replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(plain.translate(None, _OTHER_BYTES), np.uint8)
    quotes = marks == ord('"')
    brackets = marks[~(quotes | np.logical_xor.accumulate(quotes))]
    opening = (brackets == ord("[")) | (brackets == ord("{"))
    return int(np.cumsum(opening.view(np.int8) * 2 - 1, dtype=np.int32).max(initial=0))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = dict(pairs)
    for key, value in pairs if len(table) < len(pairs) else ():
        if table[key] is not value and table[key] != value:
            raise Unusable(f"the key {key!r} stands twice, with different values. Keep one, or give a list")
    return table


def parse_json(text: str, line: int = 1) -> Any:
    """Raises Unusable. `line` is where the text starts in its file."""
    if text.count("[") + text.count("{") > limits.JSON_DEPTH and nesting(text) > limits.JSON_DEPTH:
        raise Unusable(f"its JSON is nested more than {limits.JSON_DEPTH} levels deep")
    try:
        return json.loads(text, object_pairs_hook=_without_repeats, strict=False)
    except json.JSONDecodeError as error:
        place = f"line {line + error.lineno - 1}, column {error.colno}"
        raise Unusable(f"it is not valid JSON at {place} ({error.msg})") from error
    except ValueError as error:
        raise Unusable(f"it is not valid JSON ({error})") from error


def parse_json_or_lines(text: str) -> Any:
    """One value, or a list of the value on each line."""
    first, _, rest = text.strip().partition("\n")
    if not (rest and first.startswith("{") and first.rstrip().endswith("}") and rest.lstrip().startswith("{")):
        return parse_json(text)
    return [parse_json(line, number) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
