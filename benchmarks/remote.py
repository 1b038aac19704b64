"""An epoch from an S3 server on loopback, through a local cache a quarter of the size. It needs SeaweedFS's `weed`."""

import os
import shutil
import sys
import threading
from itertools import count
from pathlib import Path

import torch
from harness import scratch, timed

import prebake
from prebake import encoders
from prebake.maintenance.info import describe
from prebake.store.storage.objects import Objects

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import stores

ROWS = 40_000


def main(program: str) -> None:
    with scratch() as work, stores.seaweed(program, work) as port, stores.Proxy(port) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        os.environ.update(stores.ENVIRONMENT, AWS_ENDPOINT_URL=proxy.url)
        Objects("s3://bucket").system.mkdir("bucket")
        captions = [f"class {row % 50}" if row % 2 else "x" * (row * 7 % 40) + str(row) for row in range(ROWS)]
        source = prebake.sources.Tensors({"latents": torch.rand(ROWS, 4, 32, 32), "caption": captions})
        text = encoders.Function("text", lambda texts: [torch.rand(len(each), 128) for each in texts], ("caption",))
        prebake.build(source, "s3://bucket/cache", encoders=text, shard_bytes=32 << 20)
        size, turns = describe("s3://bucket/cache")["bytes"], count()
        print(f"{ROWS:,} rows, {size / 1e6:,.0f} MB; half the rows share 25 captions")
        faults = {3: 503, 19: "cut", 37: "flip"}
        for name, limit, faulty in (
            ("fits", 2 * size, False),
            ("quarter", size // 4, False),
            ("faults", size // 4, True),
        ):
            cache = prebake.open("s3://bucket/cache", local_cache=work / name, local_bytes=limit)
            loader = prebake.Loader(cache, 64, shuffle="blocks", caption_dropout=0.1)
            for epoch in range(2):
                proxy.reset()
                if faulty:
                    proxy.fault = lambda _, path, __: faults.get(next(turns) % 60) if "/shards/" in path else None
                seconds = timed(lambda loader=loader: sum(1 for _ in loader))
                fetched = f"{proxy.fetched() / size:.2f} of its bytes in {len(proxy.requests):,} requests"
                print(f"{name:8} epoch {epoch}: {fetched}, {ROWS / seconds:,.0f} rows a second")


if __name__ == "__main__":
    main(shutil.which("weed") or sys.exit(__doc__))
