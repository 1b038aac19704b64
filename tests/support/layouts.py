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


def coco_tree(root):
    (root / "images").mkdir()
    coco(root / "images").captions.rename(root / "captions.json")
    return root


def lists(root):
    (root / "images.txt").write_text("\n".join(NAMES[::-1]))
    (root / "prompts.txt").write_text("\n".join(CAPTIONS[::-1]))
    return loose(root)


def apart(root):
    (root / "pictures").mkdir()
    (root / "img").mkdir()
    for name, caption in zip(NAMES, CAPTIONS, strict=True):
        (root / "img" / name).with_suffix(".txt").write_text(caption)
    return sources.Folder(loose(root / "pictures"), root / "img")


def config(text):
    def write(root):
        (root / "img").mkdir()
        loose(root / "img", True)
        (root / "meta.json").write_text(json.dumps(dict(zip(NAMES, CAPTIONS, strict=True))))
        (root / "set.toml").write_text(text)
        return root / "set.toml"

    return write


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
    "toml": config("[[datasets]]\n[[datasets.subsets]]\nimage_dir = 'img'"),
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
IN_MEMORY = ("dataset", "stream", "tensors")
# These give the builder nothing that those above do not, so its slower tests leave them out.
LAYOUTS = SOURCES | {
    "coco, detected": coco_tree,
    "lists": lists,
    "captions apart": apart,
    "sd-scripts, metadata": config(
        "[[datasets]]\n[[datasets.subsets]]\nimage_dir = 'img'\nmetadata_file = 'meta.json'"
    ),
    "musubi-tuner": config("[[datasets]]\nimage_directory = 'img'\ncaption_extension = '.txt'"),
    "diffusion-pipe": config("[[directory]]\npath = 'img'"),
    "folder of tars": lambda root: write_tar(root / "a.tar", members()).parent,
    "folder of parquet": lambda root: SOURCES["parquet"](root).parent,
}
