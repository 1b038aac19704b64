"""Each source, laid out with six good pictures and one that is broken."""

import json

import torch

from prebake import sources
from support import cifar
from support.archives import png, write_parquet, write_tar
from support.files import noise, planes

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
