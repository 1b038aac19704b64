"""Tensors that a source supplies, stored as they are."""

from contextlib import nullcontext

from prebake.encoders.base import Output, Prepared, Read, Traits, check_name
from prebake.store.shard import MAIN

SUPPLIED = "supplied"


def supplied(name: str, traits: Traits, row_bytes: int, batch: int, imported: str = "") -> Prepared:
    check_name(name)
    return Prepared(
        name,
        SUPPLIED,
        # The type and shape are in each input's digest, so equal tensors under two names could share
        # entries. They do not, because a column's shards then hold that column alone.
        {"column": name} | ({"imported": imported} if imported else {}),
        (Read(name, "tensor"),),
        lambda: nullcontext(lambda batch: Output({MAIN: batch})),
        {MAIN: traits},
        entry_bytes=lambda *_: row_bytes,
        batch=batch,
        origin=imported and f"imported from {imported}",
    )
