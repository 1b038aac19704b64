"""A row's captions, each with what its encoders remarked on it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from prebake.errors import CorruptCacheError
from prebake.store.format.shard import read_shard
from prebake.store.format.snapshot import Snapshot

_LONGEST = 600
_MOST_SHOWN = 8  # and as many more that have warnings


@dataclass(frozen=True)
class Caption:
    text: str
    warnings: list[str]


@dataclass(frozen=True)
class Captions:
    shown: list[Caption]
    count: int  # of the distinct ones
    dropped: Caption | None  # what caption dropout leaves, if that is a trigger


class CaptionReader:
    def __init__(self, snapshot: Snapshot, rows: Sequence[int]) -> None:
        """It reads the tables of the shards that hold these rows' text."""
        self._content = snapshot.content
        self._records = [record for record in self._content.encoders if record.varies in ("caption", "both")]
        self._notes: dict[bytes, str] = {}
        for record in self._records:
            with suppress(CorruptCacheError):  # the cards and `verify` tell of damage
                index = snapshot.index(record)
                starts = snapshot.rows.slots.starts(record.varies)
                homes = np.unique(np.concatenate([index.shard_ids[starts[row] : starts[row + 1]] for row in rows]))
                for home in homes[homes >= 0].tolist():
                    if shard := read_shard(snapshot.storage, index.shards[home][0], [record.fingerprint]):
                        self._notes |= {
                            key.tobytes(): note for key, note in zip(shard.keys, shard.notes, strict=True) if note
                        }

    def of_row(self, row: Mapping[str, Any]) -> Captions:
        texts = row["captions"]
        warnings: dict[str, dict[str, None]] = defaultdict(dict)  # by caption, in order and once each
        for record in self._records:
            keys = row[f"keys:{record.name}"]
            for text, key in zip(texts, keys[:: len(keys) // len(texts)], strict=True):
                if note := self._notes.get(key):
                    warnings[text][note] = None

        def caption(text: str) -> Caption:
            return Caption(text if len(text) <= _LONGEST else text[:_LONGEST] + "…", list(warnings[text]))

        drawn = list(dict.fromkeys(filter(None, texts[:-1] if self._content.dropout_caption else texts)))
        flagged = [text for text in drawn[_MOST_SHOWN:] if warnings[text]]
        dropped = caption(texts[-1]) if self._content.dropout_caption == "trigger" and texts[-1] else None
        return Captions(list(map(caption, drawn[:_MOST_SHOWN] + flagged[:_MOST_SHOWN])), len(drawn), dropped)
