"""JSON and JSON lines, with a bound on nesting."""

import json
from typing import Any

from prebake.media import limits
from prebake.media.limits import Unusable

_TOO_DEEP = f"its JSON is nested more than {limits.JSON_DEPTH} levels deep"
_CONTAINERS = (list, dict)


def parse_json(text: str, line: int = 1) -> Any:
    """Raises Unusable. `line` is where the text starts in its file."""
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats, strict=False)
    except json.JSONDecodeError as error:
        place = f"line {line + error.lineno - 1}, column {error.colno}"
        raise Unusable(f"it is not valid JSON at {place} ({error.msg})") from error
    except ValueError as error:
        raise Unusable(f"it is not valid JSON ({error})") from error
    except RecursionError as error:
        raise Unusable(_TOO_DEEP) from error
    # Later steps recurse into metadata too, with less of the stack to spare.
    if nesting(value) > limits.JSON_DEPTH:
        raise Unusable(_TOO_DEEP)
    return value


def parse_json_or_lines(text: str) -> Any:
    """One value, or a list of the value on each line."""
    first, _, rest = text.strip().partition("\n")
    first_is_a_record = first.startswith("{") and first.rstrip().endswith("}")
    if first_is_a_record and rest.lstrip().startswith("{"):
        return [parse_json(line, number) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    return parse_json(text)


def nesting(value: Any) -> int:
    """How many levels of lists and dicts a parsed value has."""
    depth = 0
    level = [value] if isinstance(value, _CONTAINERS) else []
    while level:
        depth += 1
        below = []
        for container in level:
            members = container.values() if isinstance(container, dict) else container
            below += [member for member in members if isinstance(member, _CONTAINERS)]
        level = below
    return depth


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = dict(pairs)
    if len(table) < len(pairs):
        for key, value in pairs:
            if table[key] is not value and table[key] != value:  # NaN differs from itself
                raise Unusable(f"the key {key!r} stands twice, with different values. Keep one, or give a list")
    return table
