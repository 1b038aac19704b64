"""A copy's README.md, which the Hugging Face hub shows as its data set card."""

import logging
import re
from dataclasses import asdict

from prebake.errors import counted, printable
from prebake.maintenance.names import bucket_name
from prebake.store.format.documents import digest_of
from prebake.store.format.recognition import CARD, CARD_MARK, CARD_OPENING
from prebake.store.format.schema import Column, Content, Notes, as_json
from prebake.store.storage.base import Storage

_MOST_NAMES = 12
_log = logging.getLogger("prebake")


def write_card(storage: Storage, content: Content, notes: Notes) -> None:
    """Only where there is none, since its owner may have edited one that is there."""
    if not storage.exists(CARD):
        storage.write(CARD, [_card(content, notes).encode()])
    elif digest_of(as_json(content)).encode() not in storage.read(CARD):
        place = printable(storage.describe(CARD))
        _log.warning(
            "warning: %s is left as it is. For a card that describes this copy, delete it and run again.", place
        )


def _card(content: Content, notes: Notes) -> str:
    sizes = content.split_sizes()
    splits = {name: count for name, count in sizes.items() if count}
    first = next(iter(splits))
    rows = ", ".join(f"{count:,} {name}" for name, count in splits.items())
    facts = {
        "Sizes": [bucket_name(asdict(bucket)) for bucket in content.buckets if bucket.size],
        "Classes": content.classes,
        "Metadata": content.metadata,
    }
    lines = [
        # Without `viewer: false`, the hub would show the cache's Arrow and JSON files as if they were the data.
        f"{CARD_OPENING}---",
        "",
        "# A prebake cache",
        "",
        f"{counted(sum(sizes.values()), 'row')} ({rows}), already encoded. Read it with the Python package `prebake`.",
        "The `datasets` library cannot.",
        "",
        "```python",
        "import prebake",
        "",
        f'cache = prebake.open("path/to/this/folder", "{first}")  # or "hf://datasets/USER/NAME"',
        "for batch in prebake.Loader(cache, 32):",
        "    ...",
        "```",
        "",
        "| Column | Type | Shape | Model |",
        "|---|---|---|---|",
        *(_column_line(column, notes) for column in content.columns),
        "",
        *(f"- {title}: {_names(names)}" for title, names in facts.items() if names),
        f"- Snapshot: `{digest_of(as_json(content))}`",
        "",
        f"{CARD_MARK}, which never overwrites it. Add the data's source and licence. -->",
    ]
    return "\n".join(lines) + "\n"


def _column_line(column: Column, notes: Notes) -> str:
    shape = " x ".join("any" if side is None else str(side) for side in column.shape) or "one value"
    dtype = column.dtype if column.codec == "raw" else f"{column.dtype}, stored as {column.codec}"
    origin = notes.origins.get(column.encoder, "")
    # A folder's full path says more about its owner's machine than about the model.
    if re.match(r"[/~.\\]|[A-Za-z]:[/\\]", origin):
        origin = re.split(r"[/\\]", origin.rstrip("/\\"))[-1]
    cells = [_code(column.name), dtype, shape, _code(origin) if origin else ""]
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _names(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    shown = ", ".join(map(_code, names[:_MOST_NAMES]))
    return shown if len(names) <= _MOST_NAMES else f"{shown} and {len(names) - _MOST_NAMES:,} more"


def _code(text: str) -> str:
    """A span of code on one line, in which Markdown, HTML and links are plain text."""
    text = printable(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"`{text}`" if fence == "`" and text else f"{fence} {text} {fence}"
