"""Opening, first batch, resuming, speed and private memory at ten million rows. Linux only.

The cache is a small real build's, widened through the store's own writers, which takes far less time than a build.
"""

import argparse
import statistics
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import islice
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from harness import evict, memory, scratch
from PIL import Image

import prebake
from prebake import encoders
from prebake.store.format.index import KeyIndex, key_array, make_index, write_index
from prebake.store.format.parts import write_rows
from prebake.store.format.snapshot import commit, open_snapshot
from prebake.store.format.writer import ShardWriter
from prebake.store.storage.locate import storage_at
from prebake.store.tensor import RawTensor


def template(work: Path) -> Path:
    """Captioned pictures in three buckets, with a validation split, a picture column and a text column."""
    (work / "photos").mkdir()
    for number in range(50):
        picture = Image.new("RGB", [(64, 64), (128, 32), (32, 128)][number % 3], (number, 0, 0))
        picture.save(work / "photos" / f"{number}.png")
        (work / "photos" / f"{number}.txt").write_text("a caption")
    colour = encoders.Function("colour", lambda image: image.float().mean((2, 3)))
    text = encoders.Function("text", lambda texts: np.ones((len(texts), 3), np.float32), inputs=("caption",))
    prebake.build(work / "photos", work / "cache", encoders=[colour, text], size=prebake.Buckets(64, 16), val=1)
    return work / "cache"


def widen(cache: Path, count: int) -> None:
    storage, random = storage_at(cache), np.random.default_rng(0)
    small, numbers = open_snapshot(storage), pa.array(np.arange(count)).cast(pa.large_string())
    rows = small.rows.part(0).take(np.arange(count) % len(small.rows))
    columns, starts, records = dict(zip(rows.schema.names, rows.columns, strict=True)), np.arange(count + 1), []

    def texts(before: str, after: str) -> pa.Array:
        before, after, none = (pa.scalar(each, pa.large_string()) for each in (before, after, ""))
        return pc.binary_join_element_wise(before, numbers, after, none)

    columns["id"] = texts("photos/part-0/", ".jpg")
    captions = texts("a photograph of thing number ", ", seen from the left in soft light on a wooden table")
    columns["captions"] = pa.LargeListArray.from_arrays(starts, captions)
    for record in small.content.encoders:
        slots = count + bool(record.empty_key)
        keys = random.bytes(16 * count) + bytes.fromhex(record.empty_key or "")
        writer = ShardWriter(storage, record.name, record.fingerprint, {}, 1 << 19, timed=False)
        for at, values in enumerate(random.random((slots, 3), np.float32).view(np.uint8)):
            writer.add(keys[16 * at : 16 * at + 16], {"value": RawTensor("float32", (3,), values)})
        writer.seal()
        catalog, digest = KeyIndex(writer.sealed), xxhash.xxh3_128_hexdigest(keys)
        write_index(storage, digest, make_index(record.name, catalog, catalog.find(key_array(keys))))
        columns[f"keys:{record.name}"] = pa.LargeListArray.from_arrays(starts, key_array(keys[: 16 * count]))
        records.append(replace(record, keys=digest, slots=slots))
    sizes = np.bincount(rows["bucket"].to_numpy()).tolist()
    buckets = [replace(bucket, rows=size) for bucket, size in zip(small.content.buckets, sizes, strict=True)]
    parts = write_rows(storage, [pa.record_batch(columns)])
    commit(
        storage,
        replace(small.content, encoders=records, buckets=buckets, captions=count, parts=parts),
        small.notes,
        None,
    )


def measure(cache: Path, resume: bool, options: dict) -> list[float]:
    """Seconds to open, and to the first batch; rows a second then; private bytes a row, held and at the peak."""
    loader_class, open_cache, samples, done = prebake.Loader, prebake.open, [], threading.Event()
    before = memory("RssAnon")

    def watch() -> None:
        while not done.wait(0.005):
            samples.append(memory("RssAnon"))

    threading.Thread(target=watch).start()
    start = time.perf_counter()
    opened = open_cache(cache)
    opening = time.perf_counter() - start
    loader = loader_class(opened, 32, rank=3, world_size=8, caption_dropout=0.1, **options)
    if resume:
        loader.load_state_dict(loader.state_dict() | {"epoch": 7, "batch": len(loader) * 9 // 10})
    next(batches := iter(loader))
    first = time.perf_counter() - start
    rows = sum(len(batch["id"]) for batch in islice(batches, 2000))
    rate = rows / (time.perf_counter() - start - first)
    done.set()
    return [opening, first, rate, *((each - before) / len(opened) for each in (memory("RssAnon"), max(samples)))]


def main(count: int, cache: Path | None) -> None:
    with scratch() as work, ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        if cache is None or not cache.exists():
            fresh.submit(widen, made := template(work), count).result()
            cache = made.rename(cache or made)
        print(f"{count:,} rows in {len(list(cache.glob('shards/*/*'))):,} shards; rank 3 of 8; medians of 3")
        cases = {
            "first batch": (False, {}),
            "resumed at 90% of epoch 7": (True, {}),
            "resumed, read='pread'": (True, {"read": "pread"}),
            "resumed, shuffle='blocks'": (True, {"shuffle": "blocks"}),
            "first batch, cold": (False, {}),
        }
        results = {name: [] for name in cases}
        for _ in range(3):
            fresh.submit(measure, cache, False, {}).result()
            for name, case in cases.items():
                if name.endswith("cold"):
                    evict(cache)
                results[name].append(fresh.submit(measure, cache, *case).result())
        for name, runs in results.items():
            opening, first, rate, held, peak = map(statistics.median, zip(*runs, strict=True))
            print(
                f"{name:28} open {opening:.3f} s, batch {first:.2f} s, then {rate:,.0f} rows a second, "
                f"{held:.0f} bytes a row ({peak:.0f} at the peak)"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--keep", type=Path, help="keep the cache here, and use it again")
    arguments = parser.parse_args()
    main(arguments.rows, arguments.keep)
