import pytest
import torch
from support.files import put
from support.functions import letters

import prebake
from prebake import encoders, sources


@pytest.fixture(scope="session")
def numbered(tmp_path_factory):
    """Makes a cache whose rows hold their number in `row`, with buckets of the given sizes."""
    made = {}

    def make(*sizes, first=0):
        if (sizes, first) not in made:
            path = made[sizes, first] = tmp_path_factory.mktemp("numbered")
            shapes = [torch.zeros(bucket + 1, bucket + 1) for bucket, size in enumerate(sizes) for _ in range(size)]
            rows = range(first, first + len(shapes))
            captions = [[f"{row}", "x" * (row % 7 + 1)] for row in rows]
            source = sources.Tensors({"row": torch.tensor(rows), "grid": shapes, "caption": captions})
            prebake.build(source, path, encoders=letters(), shard_bytes=1000)
        return prebake.open(made[sizes, first])

    return make


@pytest.fixture(scope="session")
def rich(tmp_path_factory, saved):
    """The path of a cache with buckets, flips, several captions, ragged bf16 text and many shards."""
    root = tmp_path_factory.mktemp("rich")
    for number in range(14):
        put(root / "src" / f"{number:02}.png", number, [(96, 48), (64, 64)][number % 2], "a cat\n" + "dog " * number)
    text = encoders.Text(saved / "t5", dtype=torch.bfloat16)
    wanted = [encoders.Latents(saved / "vae"), text, encoders.Pixels()]
    prebake.build(root / "src", root / "out", encoders=wanted, size=prebake.Buckets(32), flip=True, shard_bytes=2000)
    return root / "out"


@pytest.fixture(scope="session")
def flippable(tmp_path_factory):
    """Two buckets of pictures with flips and two ragged captions each, made without a model."""
    root = tmp_path_factory.mktemp("flippable")
    for number in range(21):
        put(root / "src" / f"{number:02}.png", number, [(64, 16), (32, 32)][number % 2], "a cat\n" + "dog " * number)
    wanted = [encoders.Pixels(), letters()]
    prebake.build(root / "src", root / "out", encoders=wanted, size=prebake.Buckets(32), flip=True)
    return prebake.open(root / "out")
