"""The recipe of the committed format 1 cache, and the reader of docs/format.md."""

import re

import numpy as np
import torch

import prebake
from prebake import encoders
from support.files import ROOT, put
from support.functions import letters

FOLDER = ROOT / "tests" / "fixtures" / "format-1"
TABLE = (
    "file_name,text,label,score\na.bmp,one,cat,0.5\na.bmp,två,cat,0.5\nb.bmp,,dog,2\nc.bmp,one,dog,3\nd.bmp,x,cat,4\n"
)


def build(source, cache):
    for number, (name, width) in enumerate(zip("abc", (8, 16, 8), strict=True)):
        pixels = ((np.arange(8 * width * 3) * (number + 3)) % 251).astype(np.uint8).reshape(8, width, 3)
        put(source / f"{name}.bmp", pixels)
    (source / "d.bmp").write_bytes(b"broken")
    (source / "metadata.csv").write_text(TABLE, encoding="utf-8")
    text = encoders.Function("text", letters().fn, "caption", dtype=torch.bfloat16)
    options = {"size": prebake.Buckets(16, 4, upscale=False), "clips": prebake.Clips(1), "flip": True, "val": 1}
    return prebake.build(source, cache, encoders=[encoders.Pixels(), text], shard_bytes=600, **options)


def documented_reader():
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs" / "format.md").read_text(), re.DOTALL)[1], names)
    return names["read_rows"]


def describe(cache):
    opened = prebake.open(cache, None)
    loader = prebake.Loader(opened, 2, caption_dropout=0.3, columns=[*opened.columns, "score", "flipped"])
    batches = [
        {name: getattr(value, "tolist", lambda v=value: v)() for name, value in each.items()}
        for _ in range(3)
        for each in loader
    ]
    return {
        "snapshot": opened.snapshot,
        "classes": opened.classes,
        "table": opened.table.to_pylist(),
        "batches": batches,
    }
