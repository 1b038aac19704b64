"""Tars, Parquet files and data sets."""

import gzip
import json
import tarfile

import datasets
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support.archives import png, scanned, write_parquet, write_tar
from support.files import assert_same, cli, noise, planes, reasons, rows, tree

import prebake
from prebake import InputError, encoders
from prebake.sources import Dataset, Parquet, WebDataset, parquet, tars
from prebake.sources.patterns import expand_braces

PIXELS = {"encoders": encoders.Pixels()}


def picture(seed):
    return planes(noise(seed, (16, 16)))


class TestWebDataset:
    def test_keys_end_at_the_first_dot_and_fields_have_their_roles(self, src, cache):
        members = {
            "./d.v1/a.mask.png": png(5),
            "./d.v1/a.png": png(0),
            "b.png": png(1),
            "./d.v1/a.cls": "3\n",
            "./d.v1/a.txt.gz": gzip.compress(b"packed"),
            "b.json": {"caption": "in json", "score": 2},
            "b.cls": "0",
            "b.npy": "?",
            "._b.png": "litter",
        }
        write_tar(src / "a.tar", members)
        before = tree(src)
        assert "*.npy: ignored" in cli("build", src, cache, "--pixels").stderr
        found = rows(cache)
        assert [(id, row["caption"], row["label"]) for id, row in found.items()] == [
            ("d.v1/a", "packed", 3),
            ("b", "in json", 0),
        ]
        assert_same(found["d.v1/a"]["pixels"], picture(0))
        assert found["d.v1/a"]["mask"].all()
        assert prebake.open(cache).table["score"].to_pylist() == [None, 2]
        assert tree(src) == before

    def test_ranges_splits_and_keys_that_repeat(self, src):
        for name in ("train-08", "train-09", "train-10", "val-00"):
            write_tar(src / f"{name}.tar", {"0.png": png(0)})
        assert list(scanned(f"{src}/train-{{09..10}}.tar").by_id) == ["0", "train-10.tar/0"]
        assert [item.split for item in scanned(WebDataset(src / "*.tar")).items] == ["train"] * 3 + ["val"]
        with pytest.raises(FileNotFoundError, match="train-11"):
            scanned(f"{src}/train-{{10..99999999999}}.tar")

    def test_links_are_not_followed(self, src, cache):
        (src / "secret.png").write_bytes(png(9))
        soft, hard = tarfile.TarInfo(), tarfile.TarInfo()
        soft.type, soft.linkname, hard.type, hard.linkname = tarfile.SYMTYPE, "secret.png", tarfile.LNKTYPE, "../a.png"
        path = write_tar(src / "a.tar", {"../a.png": png(0), "soft.png": soft, "hard.png": hard})
        assert "never followed" in reasons(prebake.build(path, cache, max_rejected=1, **PIXELS).rejected, "soft")
        assert_same([row["pixels"] for row in prebake.open(cache)], [picture(0)] * 2)

    @pytest.mark.parametrize(
        ("name", "kept"), [("a.tar", 0.4), ("a.tar", 1536 * 10), ("a.tar", 1536 * 10 + 100), ("a.tgz", 0.9)]
    )
    def test_a_cut_archive_keeps_its_whole_samples_and_is_named(self, src, cache, name, kept):
        path = write_tar(src / name, {f"{at}.png": png(at) for at in range(40)})
        content = path.read_bytes()
        path.write_bytes(content[: kept if isinstance(kept, int) else int(kept * len(content))])
        report = prebake.build(path, cache, **PIXELS)
        assert "cannot be read after" in reasons(report.rejected, name)
        assert report.rows >= 9
        assert_same([row["pixels"] for row in prebake.open(cache)], [picture(at) for at in range(report.rows)])

    def test_real_archives(self, shared, cache):
        report = prebake.build(shared / "webdataset" / "sample.tgz", cache, **PIXELS)
        assert (report.rows, report.rejected) == (90, [])
        with tarfile.open(shared / "webdataset" / "sample.tgz") as archive:
            for id, row in rows(cache).items():
                assert row["label"] == int(archive.extractfile(f"{id}.cls").read())
                assert_same(row["pixels"], planes(Image.open(archive.extractfile(f"{id}.png")).convert("RGB")))
        assert all(item.captions for item in scanned(shared / "webdataset" / "compressed.tar").items)
        with pytest.raises(InputError, match="have only text"):
            prebake.build(shared / "webdataset" / "compressed.tar", cache, **PIXELS)

    @given(st.integers(0, 120), st.integers(0, 120), st.integers(1, 4))
    def test_brace_ranges(self, first, last, width):
        numbers = range(first, last + 1) if first <= last else range(first, last - 1, -1)
        padded = min(first, last) < 10 ** (width - 1) and width > 1
        digits = max(width, len(str(max(first, last)))) if padded else 0
        found = list(expand_braces(f"{{a,b}}-{{{first:0{width}}..{last:0{width}}}}.tar"))
        assert found == [f"{letter}-{number:0{digits}}.tar" for letter in "ab" for number in numbers]

    def test_an_endless_range_is_refused_and_not_cut_short(self):
        with pytest.raises(InputError, match="more than 5,000,000 files"):
            list(expand_braces("{0..99999999999}.tar"))

    def test_backslashes_and_lone_braces_are_part_of_a_name(self):
        assert list(expand_braces(r"\\host\data\{1..2}.tar")) == [r"\\host\data\1.tar", r"\\host\data\2.tar"]
        for name in ("odd{/*.tar", "odd}/*.tar", "{draft}/*.tar"):
            assert list(expand_braces(name)) == [name]

    @given(st.lists(st.tuples(st.integers(0, 300_000), st.integers(0, 40_000)), max_size=6), st.integers(0, 280_000))
    def test_gzip_ranges_in_any_order(self, tmp_path_factory, ranges, joint):
        plain = np.random.default_rng(0).integers(0, 64, 280_000, np.uint8).tobytes()
        path = tmp_path_factory.getbasetemp() / "joined.gz"
        path.write_bytes(gzip.compress(plain[:joint], 1) + gzip.compress(plain[joint:], 1))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(tars, "_SPACING", 30_000)
            reader = tars.GzipRanges(str(path))
            assert [reader.read(*each) for each in ranges] == [plain[at : at + size] for at, size in ranges]


@pytest.mark.parametrize("name", ["a.tar", "a.tgz", "a.parquet", "bare.parquet"])
def test_an_unchanged_container_is_not_read_again_and_a_changed_one_costs_its_change(src, cache, monkeypatch, name):
    def write(*seeds):
        if not name.endswith("parquet"):
            return write_tar(src / name, {f"{at}.png": png(seed) for at, seed in enumerate(seeds)})
        cells = [{"bytes": png(seed), "path": f"{at}.png"} for at, seed in enumerate(seeds)]
        return write_parquet(src / name, {"image": cells}, write_statistics=name == "a.parquet")

    first = prebake.build(write(0, 1, 2, 3), cache, **PIXELS)
    with monkeypatch.context() as patch:
        for owner, function in ((tars, "_list"), (tars.Packed, "load"), (parquet, "_cells")):
            patch.setattr(owner, function, None)
        assert prebake.build(src / name, cache, **PIXELS).snapshot == first.snapshot
    assert prebake.build(write(0, 9, 2, 3), cache, **PIXELS).encoded == {"pixels": 1}
    assert_same(prebake.open(cache)[1]["pixels"], picture(9))


def hub_dataset():
    kinds = {"image": datasets.Image(), "conditioning_image": datasets.Image(), "text": datasets.Value("string")}
    features = datasets.Features(kinds | {"label": datasets.ClassLabel(names=["dog", "cat"])})
    pictures = [{"bytes": png(seed), "path": None} for seed in range(3)]
    columns = {"image": pictures[:2], "conditioning_image": pictures[1:], "text": ["a", None], "label": [1, 0]}
    return datasets.Dataset.from_dict(columns, features)


@pytest.mark.parametrize("form", ["parquet", "object", "stream"])
def test_hugging_face_data(src, cache, form):
    splits = {"train": hub_dataset(), "validation": hub_dataset()}
    for split, dataset in splits.items():
        dataset.to_parquet(src / "data" / f"{split}-00000-of-00001.parquet")
    streams = {split: dataset.to_iterable_dataset() for split, dataset in splits.items()}
    source = {"parquet": src, "object": Dataset(datasets.DatasetDict(splits)), "stream": Dataset(streams)}[form]
    prebake.build(source, cache, encoders=[encoders.Pixels(), encoders.Pixels(name="hint", input="control")])
    opened = prebake.open(cache, "val")
    assert [(row["caption"], opened.classes[row["label"]]) for row in opened] == [("a", "cat"), ("", "dog")]
    assert_same([opened[1]["pixels"], opened[1]["hint"]], [picture(1), picture(2)])


def test_parquet_paths_stay_inside_and_a_broken_file_is_named(src, cache, tmp_path):
    for path in (src / "near.png", tmp_path / "far.png"):
        path.write_bytes(png(1))
    cells = [{"bytes": png(0), "path": "../x.png"}, {"path": "near.png"}, {"path": "../far.png"}, None]
    write_parquet(src / "a.parquet", {"image": cells})
    (src / "b.parquet").write_bytes(b"PAR1")
    report = prebake.build(Parquet(src), cache, max_rejected=1, **PIXELS)
    assert list(rows(cache)) == ["../x.png", "near.png"]
    assert [id for id, _ in report.rejected] == ["../far.png", "a.parquet/3", "b.parquet"]
    assert prebake.build(Parquet(src, allow_outside=True), cache, max_rejected=1, **PIXELS).rows == 3
    with pytest.raises(InputError, match="--captions"):
        scanned(write_parquet(tmp_path / "c.parquet", {"file_name": ["a.png"]}))


class Photos(torch.utils.data.Dataset):
    classes = ("cat", "dog")

    def __init__(self, shift=0):
        self.shift, self.reads = shift, 0

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.reads += 1
        if index == 9:
            raise OSError("gone")
        return Image.fromarray(noise(index + self.shift, (16, 16))), index % 2


class TestDataset:
    def test_pairs_of_picture_and_label(self, cache):
        report = prebake.build(Dataset(Photos()), cache)
        assert report.rejected == [("9", "the data set raised OSError: gone")]
        opened = prebake.open(cache)
        assert (opened.classes, opened[3]["label"], opened[10]["id"]) == (["cat", "dog"], 1, "11")
        assert_same(opened[3]["pixels"], picture(3))

    def test_a_version_spares_reading_and_without_one_changes_are_seen(self, cache):
        prebake.build(Dataset(Photos(), version="1"), cache)
        prebake.build(Dataset(same := Photos(), version="1"), cache)
        assert same.reads == 1  # the sample that raised
        assert prebake.build(Dataset(Photos(1), version="2"), cache).encoded == {"pixels": 2}
        prebake.build(Dataset(Photos()), cache)
        assert prebake.build(Dataset(Photos(100)), cache).encoded == {"pixels": 11}

    def test_tensors_are_stored_as_they_are(self, cache):
        images, depth = torch.rand(4, 3, 8, 8), torch.rand(4, 5)
        prebake.build(Dataset(torch.utils.data.TensorDataset(images, torch.arange(4), depth)), cache, **PIXELS)
        found = prebake.open(cache).to_dict()
        assert_same([found["image"], found["y"], found["label"]], [images, depth, torch.arange(4)])
        assert_same(found["pixels"], (images * 255).round().byte())
        prebake.build(Dataset([(depth[0], json.dumps(1))], names=["depth", "note"]), cache)
        assert prebake.open(cache).table["note"].to_pylist() == ["1"]

    def test_a_random_data_set_is_refused(self, cache):
        class Augmented(Photos):
            def __getitem__(self, index):
                return torch.rand(3)

        with pytest.raises(InputError, match="random augmentations"):
            prebake.build(Dataset(Augmented()), cache)
