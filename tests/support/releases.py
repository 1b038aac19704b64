"""Builds that the first release and today's code both make. Only the public interface may be used here.

A case is a pair of functions: one writes the source's files into a folder, and the other gives `build`'s arguments.
"""

import json
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from PIL import ExifTags, Image

import prebake
from prebake import encoders, sources, transforms
from support import cifar
from support.archives import png, write_parquet, write_tar
from support.files import fill, noise, planes, put
from support.functions import colour, letters
from support.videos import film


class Case(NamedTuple):
    write: Callable
    arguments: Callable
    part_rows: int = 1 << 16


def pixels_and_text(source, **options):
    return {"source": source, "encoders": [encoders.Pixels(), letters()], "size": 16} | options


def with_mask_and_control():
    return [encoders.Pixels(), encoders.Pixels(name="edges", input="control"), encoders.Mask(4), letters()]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def no_files(folder):
    pass


def write_sidecars(folder):
    put(folder / "several.jpg", 0, (120, 80), "a cat\na tabby\n\na cat on a mat\n")
    put(folder / "none.png", 1, (50, 90))
    put(folder / "empty.png", 2, (64, 64), "")
    put(folder / "é/猫 1.png", 3, (70, 70), "猫が座っている 🐈 près de la fenêtre")
    put(folder / "windows.jpg", 4, (200, 66))
    (folder / "windows.txt").write_bytes("Un café crème à côté de la fenêtre, “très” élégant\r\n".encode("cp1252"))
    put(folder / "marked.webp", 5, (48, 60))
    (folder / "marked.caption").write_bytes("a dog".encode("utf-16"))
    put(folder / "twin.png", 6, (64, 48), "a twin")
    put(folder / "deep/er/twin.png", 6, (64, 48), "a twin")
    put(folder / "deep/other twin.png", 6, (64, 48), "another caption")
    put(folder / "small.png", 7, (12, 9), "smaller than the size")
    put(folder / "large.jpg", 8, (640, 400), "many times the size")
    put(folder / "grey.png", noise(9)[..., 0], caption="grey")
    put(folder / "clear.png", np.dstack([noise(10), noise(11)[..., 0]]), caption="half transparent")
    put(folder / "Upper.JPG", 12, (33, 47), "a twin")
    (folder / "broken.png").write_bytes(png(13)[:200])
    (folder / "broken.txt").write_text("half a download")


def write_classes(folder):
    names = [f"{split}/{kind}" for split in ("train", "validation", "test") for kind in ("dog", "cat", "Éland")]
    for number in range(18):
        put(folder / names[number % len(names)] / f"{number}.png", number, (24, 20))
    put(folder / "train/stray.png", 18, (24, 20))


def write_repeats(folder):
    fill(folder / "3_red fox", 3, (20, 20), captions=False)
    put(folder / "1_dog/a.png", 3, (20, 20), "a dog")
    put(folder / "10_cat/a.png", 4, (20, 20))


def write_companions(folder):
    for number in range(4):
        put(folder / f"images/{number}.jpg", number, (60, 40), f"photo {number}")
        put(folder / f"control/{number}.png", 10 + number, (30, 20))
        if number:
            put(folder / f"masks/{number}.png", noise(20 + number, (120, 80))[..., 0] > 128)
    # These two fit only the picture as it is stored, so they take its turn.
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    put(folder / "images/turned.jpg", 4, (60, 40), "turned", exif=exif)
    put(folder / "control/turned.png", 14, (60, 40))
    put(folder / "masks/turned.png", noise(24, (60, 40))[..., 0])
    # And these fit it as it is shown.
    put(folder / "images/upright.jpg", 5, (60, 40), "upright", exif=exif)
    put(folder / "control/upright.png", 15, (40, 60))
    put(folder / "masks/upright.png", noise(25, (40, 60))[..., 0])


def write_alpha(folder):
    for number in range(4):
        put(folder / f"{number}.png", np.dstack([noise(number), noise(10 + number)[..., 0]]))


def write_metadata(folder):
    fill(folder, 7, (20, 20), captions=False)
    fields = [
        {"count": 1, "score": 0.5, "good": True, "by": "Ann", "tags": ["a", "b"], "widened": 1},
        {"count": 2, "score": 1.5, "good": False, "by": "Zoë", "tags": [], "widened": 2.5},
        {"count": None, "good": None, "box": {"x": 1, "y": [2, 3]}, "nothing": None},
        {"count": 1 << 40, "pixels": "taken by a column", "weight": 3, "text_mask": 1},
        {"score": -2, "by": "", "sizes": [1.5, 2.0]},
        {},
    ]
    records = [
        {"file_name": f"{number:03}.png", "text": f"photo {number}", "whole": number} | more
        for number, more in enumerate(fields)
    ]
    again = {"file_name": "001.png", "text": "a second caption", "count": 9}
    write_lines(folder / "metadata.jsonl", [*reversed(records), again, {"file_name": "absent.png", "text": "gone"}])


MIXED = {
    "mixed": [1, "two", [3], True],
    "huge": [1 << 70, 1, None, 2],
    "box": [{"x": 1}, {"y": 2}, None, {}],
}


def write_mixed_metadata(folder):
    files = fill(folder, 4, (20, 20), captions=False)
    records = [
        {"file_name": file.name, "text": "a photo"} | {name: values[row] for name, values in MIXED.items()}
        for row, file in enumerate(files)
    ]
    write_lines(folder / "metadata.jsonl", records)


def write_csv(folder):
    fill(folder, 4, (20, 20), captions=False)
    lines = ["file_name;caption;score;code", "000.png;NA;1;007", '001.png;"a; b";2.5;x', "002;a cat;;", "003.png;;4;8"]
    (folder / "metadata.csv").write_text("\n".join(lines))


def labelled(labels):
    def write(folder):
        files = fill(folder, len(labels), (20, 20), captions=False)
        records = [{"file_name": file.name, "label": label} for file, label in zip(files, labels, strict=True)]
        write_lines(folder / "metadata.jsonl", records)

    return write


def write_late_metadata(folder):
    files = fill(folder, 60, (8, 8), captions=False)
    records = [{"file_name": file.name, "text": f"photo {file.stem}", "widened": 1} for file in files]
    records[-4] |= {"late": 7, "label": "zebra"}
    records[-3] |= {"widened": 0.5, "label": "ant"}
    records[-2] |= {"tags": ["a"]}
    records.append({"file_name": files[-1].name, "text": "a second caption"})
    write_lines(folder / "metadata.jsonl", records)
    put(files[-5], 100, (16, 4))  # a bucket that only a late row has
    put(files[-6], 0, (8, 8))  # the first row's twin
    files[30].write_bytes(b"not a picture")


def write_coco(folder):
    files = fill(folder / "train2017", 4, (40, 32), "jpg", captions=False)
    images = [{"id": 9 - at, "file_name": file.name, "width": 40, "height": 32} for at, file in enumerate(files)]
    captions = [{"id": at, "image_id": 9 - at % 3, "caption": f"caption {at}"} for at in range(5)]
    instances = [
        {"image_id": 9, "category_id": 1, "iscrowd": 0, "segmentation": [[2, 2, 30.5, 4, 20, 28]]},
        {"image_id": 9, "category_id": 2, "iscrowd": 0, "segmentation": [[25, 20, 38, 20, 38, 30, 25, 30]]},
        {"image_id": 8, "category_id": 1, "iscrowd": 1, "segmentation": {"size": [32, 40], "counts": [300, 500, 480]}},
        {"image_id": 7, "category_id": 2, "bbox": [8, 8, 16, 12]},
    ]
    categories = [{"id": 1, "name": "person"}, {"id": 2, "name": "dog"}]
    (folder / "annotations").mkdir()
    for name, annotations in {"captions": captions, "instances": instances}.items():
        document = {"images": images, "annotations": annotations, "categories": categories}
        (folder / f"annotations/{name}_train2017.json").write_text(json.dumps(document))


def coco(folder, saved):
    files = [folder / f"annotations/{name}_train2017.json" for name in ("captions", "instances")]
    source = sources.Coco(folder / "train2017", *files)
    return pixels_and_text(source, encoders=[encoders.Pixels(), encoders.Mask(4), letters()], flip=True)


def write_tars(folder):
    for shard, name in enumerate(["train-000.tar", "train-001.tgz", "validation-000.tar"]):
        members = {}
        for number in range(3 * shard, 3 * shard + 3):
            key = f"part/{number % 5}"  # so some keys are in two shards
            members[f"{key}.png"] = png(number, (24, 20))
            members[f"{key}.mask.png"] = png(10 + number, (24, 20))
            members[f"{key}.control.png"] = png(20 + number, (24, 20))
            members[f"{key}.cls"] = str(number % 3)
            if number != 1:
                members[f"{key}.txt"] = f"photo {number}\nanother line"
                members[f"{key}.json"] = {"score": number / 2, "url": f"u{number}"}
        if shard == 1:
            members["lonely.txt"] = "a caption with no picture"
        write_tar(folder / name, members)


def write_parquets(folder):
    for shard, name in enumerate(["train-0.parquet", "train-1.parquet", "test-0.parquet"]):
        numbers = range(7 * shard, 7 * shard + 7)
        pictures = [{"bytes": png(number % 19, (24, 20)), "path": f"{number % 5}.png"} for number in numbers]
        pictures[2]["path"] = None
        if shard == 1:
            pictures[4] = None
            pictures[5]["bytes"] = b"not a picture"
        columns = {
            "image": pictures,
            "text": [f"photo {number}" if number % 4 else None for number in numbers],
            "label": [number % 3 for number in numbers],
            "score": [number / 4 if number % 3 else None for number in numbers],
            "tags": [["a"] * (number % 3) for number in numbers],
        }
        if shard:
            columns["later"] = [str(number) for number in numbers]
        write_parquet(folder / name, columns)


def write_plain_parquet(folder):
    columns = {
        "image": [png(number) for number in range(8)],
        "mask": [png(10 + number) if number else None for number in range(8)],
        "control": [png(20 + number) for number in range(8)],
        "caption": [[f"photo {number}"] * (number % 2) + ["a picture"] for number in range(8)],
    }
    write_parquet(folder / "only.parquet", columns)


def tensors(folder, saved):
    values = torch.arange(12 * 6.0).reshape(12, 2, 3)
    values[7] = values[2]
    columns = {
        "latents": values.bfloat16(),
        "label": torch.arange(12) % 3,
        "flags": np.arange(12) % 2 == 0,
        "tokens": [torch.arange(1 + number % 4) for number in range(12)],
        "caption": ["", ["a cat", "a tabby"], "né", *(f"row {number}" for number in range(9))],
    }
    return {"source": sources.Tensors(columns), "encoders": [letters()], "val": 2}


def tensors_of_pictures(folder, saved):
    pictures = torch.stack([planes(noise(number, (24, 20))) for number in range(6)])
    source = sources.Tensors({"image": pictures, "x": torch.arange(6.0)})
    doubled = encoders.Function("doubled", lambda x: x * 2, inputs=("x",))
    return {"source": source, "encoders": [encoders.Pixels(), doubled], "size": 16, "flip": True}


def samples(numbers):
    return [
        {
            "image": Image.fromarray(noise(number, (24, 20))) if number % 2 else png(number),
            "text": f"photo {number}",
            "label": number % 2,
            "embedding": torch.full((3,), number / 2),
            "by": f"author {number % 3}",
        }
        for number in numbers
    ]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ((torch.full((2,), number / 2), number % 3) for number in range(6))


def write_toml(folder):
    fill(folder / "own", 3, (24, 20))
    put(folder / "regular/a.png", 3, (24, 20))
    put(folder / "regular/b.png", 4, (24, 20), "first line\nsecond line")
    (folder / "set.toml").write_text(
        "[general]\ncaption_extension = '.txt'\n[[datasets]]\n"
        "[[datasets.subsets]]\nimage_dir = 'own'\nnum_repeats = 2\ncaption_prefix = 'sks'\n"
        "[[datasets.subsets]]\nimage_dir = 'regular'\nis_reg = true\nclass_tokens = 'dog'\n"
    )


def write_videos(folder):
    film(folder / "long.mp4", 40)
    film(folder / "short.mp4", 12)
    film(folder / "other.mov", 20, fps=8)
    (folder / "long.txt").write_text("counting\nbars")
    put(folder / "still.png", 0, (64, 32), "a still")


def scenes(folder, saved):
    source = prebake.scenes.Scenes(4, views=2, width=16, height=16, processes=1)
    return {"source": source, "encoders": [colour()], "val": 1}


def functions(folder, saved):
    def both(pictures, captions):
        lengths = torch.tensor([len(caption) for caption in captions])
        return {"both": pictures[:, :, 0, 0] + lengths[:, None], "length": lengths}

    wanted = [encoders.Function("both", both, inputs=("image", "caption"), version="2"), encoders.Pyramid(2)]
    return {"source": folder, "encoders": wanted, "size": (24, 16), "flip": True, "crops": 2}


def models(folder, saved):
    import transformers

    wanted = [
        encoders.Latents(saved / "vae"),
        encoders.Text(saved / "clip"),
        encoders.Text(transformers.T5EncoderModel.from_pretrained(saved / "t5"), name="t5"),
        encoders.Features(saved / "dinov2"),
    ]
    return {"source": folder, "encoders": wanted, "size": 32, "flip": True}


def of_folder(**options):
    return lambda folder, saved: pixels_and_text(folder, **options)


CASES = {
    "sidecars": Case(write_sidecars, of_folder(val=3, seed=5, background="#3080c0")),
    "buckets": Case(write_sidecars, of_folder(size=prebake.Buckets(32, 8), flip=True, crops=3, val=0.25, seed=1)),
    "no upscaling": Case(write_sidecars, of_folder(size=prebake.Buckets(64, 8, upscale=False))),
    "own size": Case(lambda folder: fill(folder, 4, (24, 20), "jpg"), of_folder(size=None)),
    "classes and splits": Case(write_classes, of_folder(encoders=[encoders.Pixels()])),
    "repeats": Case(write_repeats, lambda folder, _: pixels_and_text(sources.Folder(folder, repeats=True))),
    "masks and controls": Case(write_companions, of_folder(encoders=with_mask_and_control(), flip=True, crops=2)),
    "alpha masks": Case(
        write_alpha,
        lambda folder, _: pixels_and_text(sources.Folder(folder, masks="alpha"), encoders=[encoders.Mask(), colour()]),
    ),
    "metadata": Case(write_metadata, of_folder()),
    "mixed metadata": Case(write_mixed_metadata, of_folder()),
    "csv": Case(write_csv, of_folder()),
    "labels as texts": Case(labelled(["dog", "cat", None, "dog", "Ant"]), of_folder()),
    "labels as numbers": Case(labelled([3, 0, 10, None, 3]), of_folder()),
    "several parts": Case(write_late_metadata, of_folder(size=prebake.Buckets(8, 4), val=0.2), part_rows=8),
    "coco": Case(write_coco, coco),
    "webdataset": Case(write_tars, of_folder(encoders=with_mask_and_control())),
    "parquet": Case(write_parquets, of_folder(val=2)),
    "parquet with masks": Case(write_plain_parquet, of_folder(encoders=with_mask_and_control())),
    "tensors": Case(no_files, tensors),
    "tensors of pictures": Case(no_files, tensors_of_pictures),
    "dataset": Case(no_files, lambda *_: pixels_and_text(sources.Dataset(samples(range(6))))),
    "dataset by split": Case(
        no_files,
        lambda *_: pixels_and_text(sources.Dataset({"train": samples(range(5)), "test": samples([5, 6])}, "1")),
    ),
    "stream": Case(no_files, lambda *_: {"source": sources.Dataset(Stream())}),
    "toml": Case(write_toml, lambda folder, _: pixels_and_text(folder / "set.toml")),
    "cifar": Case(cifar.write, lambda folder, _: {"source": folder, "val": 4}),
    "clips": Case(write_videos, of_folder(clips=prebake.Clips([5, 9], fps=8, take="chunks"), flip=True, val=1)),
    "scenes": Case(no_files, scenes),
    "functions": Case(write_sidecars, functions),
    "models": Case(lambda folder: fill(folder, 4, (48, 40)), models),
}


def build(name, root, cache, saved, parts_module):
    """`parts_module` is the one that has PART_ROWS, which the releases keep in different places."""
    case = CASES[name]
    with mock.patch(f"{parts_module}.PART_ROWS", case.part_rows):
        report = prebake.build(cache=cache, device="cpu", **case.arguments(root / "sources" / name, saved))
    facts = {key: getattr(report, key) for key in ("snapshot", "rows", "found", "splits", "encoded", "reused")}
    return facts | {"rejected": sorted(id for id, _ in report.rejected)}


def contents(cache):
    """All that a reader can learn of a cache."""
    opened = prebake.open(cache, None)
    table = opened.table
    return {
        "snapshot": opened.snapshot,
        "classes": opened.classes,
        "columns": list(opened.columns),
        "types": [f"{field.name}: {field.type}" for field in table.schema],
        "table": table.to_pylist(),
        "rows": list(opened),
    }


def loader(cache):
    """It makes every draw that the cache allows: order, crop, flip, caption, dropout and noise."""
    opened = prebake.open(cache)
    return prebake.Loader(
        opened,
        2,
        seed=3,
        caption_dropout=0.3 if "text" in opened.columns else 0.0,
        transforms=[transforms.SamplePosterior()] if "latents_std" in opened.columns else [],
    )


def two_epochs(batches):
    """The rest of this epoch, and the next."""
    return [*batches, *batches]


def positions(cache):
    """States that were saved inside an epoch and after a whole one, each with the batches that came next."""
    inside, after = loader(cache), loader(cache)
    inside.set_epoch(2)
    running = iter(inside)
    list(islice(running, 1))
    list(after)
    return [
        {"state": inside.state_dict(), "batches": [*running, *inside]},
        {"state": after.state_dict(), "batches": two_epochs(after)},
    ]


def run_as_first_release(root, saved):
    """Build every case, then take up today's cache of it, and save what was seen."""
    seen = {}
    for name in CASES:
        own, todays = root / "first" / name, root / "today" / name
        seen[name] = {
            "report": build(name, root, own, saved, "prebake.store.parts"),
            "contents": contents(own),
            "positions": positions(own),
            "today's contents": contents(todays),
            "today's rebuilt": build(name, root, todays, saved, "prebake.store.parts"),
        }
    torch.save(seen, root / "seen.pt")
