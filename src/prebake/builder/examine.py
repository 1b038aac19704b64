"""Each input's record, from the memo where it can be trusted."""

from collections.abc import Sequence
from contextlib import closing
from typing import cast

from prebake._progress import Progress
from prebake._threads import ahead
from prebake.media.limits import Unusable
from prebake.media.records import ABSENT, DIGEST, content_digest, make_record
from prebake.sources.base import Held, Input, Promised, failure
from prebake.store.memo import Memo

_CHUNK = 16


def examine(name: str, inputs: Sequence[Input | None], memo: Memo) -> list[bytes]:
    """A record for each input. One that could not be loaded has a digest of zeros, and a reason."""
    if inputs and isinstance(inputs[0], Promised):
        return [cast(Promised, each).digest.ljust(len(ABSENT), b"\0") for each in inputs]
    records = [ABSENT if each is None else memo.get(each.stamp) or b"" for each in inputs]
    unknown = [(row, each) for row, each in enumerate(inputs) if each is not None and not records[row]]

    def look(chunk: list[tuple[int, Input]]) -> list[tuple[int, Input, bytes]]:
        return [(row, each, _record(each, memo)) for row, each in chunk]

    chunks = (unknown[start : start + _CHUNK] for start in range(0, len(unknown), _CHUNK))
    held = all(isinstance(each, Held) for _, each in unknown)  # threads would only slow these
    results = (look(chunk) for chunk in chunks) if held else ahead(look, chunks, 8)
    with closing(results), Progress(f"reading {name}", len(unknown)) as progress:
        for chunk in results:
            for row, each, record in chunk:
                records[row] = record
                if not record.startswith(ABSENT):
                    # A file too fresh for a stamp is hashed again next time, but need not be opened again.
                    memo.put(each.stamp or (None if isinstance(each, Held) else record[DIGEST]), record)
            progress.advance(len(chunk))
    return records


def _record(source: Input, memo: Memo) -> bytes:
    try:
        content = source.load()
        digest = content_digest(content)
        return memo.get(digest) or make_record(content, digest)
    except (OSError, Unusable) as error:
        return ABSENT + failure(error).encode(errors="replace")
