"""Ids and their order, which must not depend on how the system spells or compares a path."""

import io
import uuid

import fsspec
import pyarrow as pa
import pytest
from pyarrow import parquet
from support.archives import png, scanned, write_tar
from support.files import put

from prebake.sources import DatasetToml, Folder, Parquet, WebDataset
from prebake.sources.exclusion import Exclusion


@pytest.fixture
def bucket():
    url = f"memory://{uuid.uuid4().hex}"
    yield url
    fsspec.filesystem("memory").rm(url, recursive=True)


def upload(url, content):
    fsspec.filesystem("memory").pipe(url, content)


@pytest.mark.parametrize("pattern", ["", "*/*.tar"])
def test_a_folder_of_shards_comes_before_one_whose_name_goes_on(src, pattern):
    for seed, folder in enumerate(["part1", "part10", "part1B"]):
        (src / folder).mkdir()
        write_tar(src / folder / "0.tar", {f"{folder}.png": png(seed)})
    assert list(scanned(WebDataset(src / pattern)).by_id) == ["part1", "part10", "part1B"]


def test_tables_are_read_with_capitals_first(src):
    put(src / "cat.png", 0, (8, 8))
    for folder in ("a", "B"):
        (src / folder).mkdir()
        (src / folder / "metadata.csv").write_text(f"file_name,caption\n../cat.png,from {folder}\n", encoding="utf-8")
    assert scanned(Folder(src)).captions == {"cat.png": ["from B", "from a"]}


def test_a_remote_parquet_file_links_to_a_picture_beside_it(bucket):
    kind = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    file = io.BytesIO()
    parquet.write_table(pa.table({"image": pa.array([{"bytes": None, "path": "photos/a.png"}], kind)}), file)
    upload(f"{bucket}/rows.parquet", file.getvalue())
    upload(f"{bucket}/photos/a.png", png(0))
    (item,) = scanned(Parquet(f"{bucket}/rows.parquet")).items
    assert item.inputs["image"].load() == png(0)


def test_a_remote_config_names_a_folder_two_levels_down(bucket):
    upload(f"{bucket}/config.toml", b'[[datasets]]\nimage_dir = "data/cats"\n')
    upload(f"{bucket}/data/cats/a.png", png(0))
    assert list(scanned(DatasetToml(f"{bucket}/config.toml")).by_id) == ["data/cats/a.png"]


@pytest.mark.parametrize("pattern", ["drafts/p [2].png", "drafts\\p [2].png", "./drafts/p [2].png"])
def test_an_id_with_brackets_is_no_glob_however_its_path_is_spelled(pattern):
    ids = ["drafts/p [2].png", "drafts/p 2.png"]
    assert list(filter(Exclusion([pattern], None, lambda: ids).matches, ids)) == ["drafts/p [2].png"]
