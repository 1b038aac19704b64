"""What holds for every source. Each is laid out with six good pictures and one that is broken."""

import json

import pytest
import torch
from support import cifar
from support.archives import png, write_parquet, write_tar
from support.files import assert_same, noise, planes, rows

import prebake
from prebake import encoders, sources

NAMES = [f"{number}.png" for number in range(7)]
PICTURES = [*(png(number) for number in range(6)), png(6)[:200]]
CAPTIONS = [f"photo {number}" for number in range(7)]


def loose(root, sidecars=False):
    for name, content, caption in zip(NAMES, PICTURES, CAPTIONS, strict=True):
        (root / name).write_bytes(content)
        if sidecars:
            (root / name).with_suffix(".txt").write_text(caption)
    return root


def table(root):
    (root / "metadata.csv").write_text(
        "\n".join(map(",".join, [("file_name", "text"), *zip(NAMES, CAPTIONS, strict=True)]))
    )
    return loose(root)


def coco(root):
    images = [{"id": at, "file_name": name} for at, name in enumerate(NAMES)]
    notes = [{"image_id": at, "caption": caption} for at, caption in enumerate(CAPTIONS)]
    (root / "notes.json").write_text(json.dumps({"images": images, "annotations": notes}))
    return sources.Coco(loose(root), root / "notes.json")


def toml(root):
    (root / "img").mkdir()
    loose(root / "img", True)
    (root / "set.toml").write_text("[[datasets]]\n[[datasets.subsets]]\nimage_dir = 'img'")
    return root / "set.toml"


def members():
    return [pair for at in range(7) for pair in ((f"{at}.png", PICTURES[at]), (f"{at}.txt", CAPTIONS[at]))]


def samples():
    return [{"image": picture, "text": caption} for picture, caption in zip(PICTURES, CAPTIONS, strict=True)]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(samples())


SOURCES = {
    "folder": lambda root: loose(root, True),
    "table": table,
    "coco": coco,
    "toml": toml,
    "tar": lambda root: write_tar(root / "a.tar", members()),
    "tgz": lambda root: write_tar(root / "a.tgz", members()),
    "parquet": lambda root: write_parquet(root / "a.parquet", {"image": PICTURES, "text": CAPTIONS}),
    "dataset": lambda root: sources.Dataset(samples(), "1"),
    "stream": lambda root: sources.Dataset(Stream()),
    "tensors": lambda root: sources.Tensors(
        {"image": torch.stack([planes(noise(at, (16, 16))) for at in range(7)]), "caption": [*CAPTIONS[:6], {}]}
    ),
    "cifar": lambda root: cifar.write(root) and root,
}


@pytest.mark.parametrize("kind", SOURCES)
def test_found_is_cached_plus_rejected_and_a_rebuild_does_nothing(src, cache, kind):
    source = SOURCES[kind](src)
    report = prebake.build(source, cache, encoders=encoders.Pixels())
    cached = rows(cache)
    assert (len(cached), len(report.rejected)) == ((48, 0) if kind == "cifar" else (6, 1))
    assert report.found == report.rows + len(report.rejected) == len(cached.keys() | dict(report.rejected).keys())
    for number, row in enumerate(cached.values() if kind != "cifar" else ()):
        assert row["caption"] == CAPTIONS[number]
        assert_same(row["pixels"], planes(noise(number, (16, 16))))
    again = prebake.build(source, cache, encoders=encoders.Pixels())
    assert (again.snapshot, again.rejected, again.warnings) == (report.snapshot, report.rejected, report.warnings)
    assert not any(again.encoded.values())
