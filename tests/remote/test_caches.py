import json
from itertools import count
from pathlib import Path

import pytest
import torch
from support.damage import bake, content, flip
from support.files import assert_same, cli, fill, rows, shards
from support.functions import colour, letters
from support.serving import served

import prebake
from prebake import CorruptCacheError, IncompleteCacheError, InputError, encoders
from prebake.errors import MissingExtraError, NotFoundError, StorageError
from prebake.store.format.snapshot import open_snapshot
from prebake.store.storage import objects
from prebake.store.storage.locate import storage_at

pytestmark = pytest.mark.servers


def both(src, cache, **options):
    return prebake.build(src, cache, encoders=[colour(), letters()], size=16, flip=True, **options)


def test_a_bucket_holds_the_same_cache_as_a_folder_and_rebuilds_only_what_changed(src, cache, bucket):
    fill(src, 9)
    assert both(src, bucket).snapshot == both(src, cache).snapshot
    assert_same(rows(bucket), rows(cache))
    assert not any(both(src, bucket).encoded.values())
    (src / "003.txt").write_text("edited")
    assert both(src, bucket).encoded == {"colour": 0, "text": 1}
    assert rows(bucket)["003.png"]["caption"] == "edited"
    assert storage_at(bucket).names("tmp") == []


def test_the_commands_work_on_a_bucket(bucket, tmp_path):
    for values in (range(6), range(3, 9)):
        bake(bucket, values)
    pinned, before = prebake.open(bucket), content(bucket)
    assert len(json.loads(cli("info", bucket, "--json").stdout)["snapshots"]) == 2
    assert cli("gc", bucket, "--keep", 1).exit_code == cli("verify", bucket).exit_code == 0
    assert cli("report", bucket, "-o", tmp_path / "page.html").exit_code == 0
    assert_same([content(bucket), len(pinned.to_dict()["id"])], [before, 6])
    storage = storage_at(bucket)
    (folder, *_) = (f"shards/{name}" for name in storage.names("shards"))
    (path,) = (f"{folder}/{name}" for name in storage.names(folder))
    storage.write(path, [storage.read(path)[:-1], b"\xff"])
    assert (cli("verify", bucket).exit_code, cli("verify", bucket, "--repair").exit_code) == (1, 1)
    assert sum(bake(bucket, range(3, 9)).encoded.values()) == 1


def test_workers_and_builders_write_straight_to_a_bucket(src, cache, bucket):
    fill(src, 9)
    assert not both(src, bucket, rank=0, world_size=2, wait=False, workers=2).committed
    with pytest.raises(IncompleteCacheError):
        prebake.open(bucket)
    assert both(src, bucket, rank=1, world_size=2).snapshot == both(src, cache).snapshot
    assert_same(rows(bucket), rows(cache))


def test_a_build_outlasts_errors(src, cache, bucket, proxy):
    fill(src, 4)
    turns = count()
    proxy.fault = lambda *_: {0: 500, 3: 503, 5: "cut"}.get(next(turns) % 8)
    assert both(src, bucket).snapshot == both(src, cache).snapshot
    assert_same(rows(bucket), rows(cache))


@pytest.mark.parametrize("first", [True, False])
def test_a_build_that_lost_its_lock_does_not_undo_its_successor(src, bucket, first):
    fill(src, 2)
    storage, won = storage_at(bucket), []
    if not first:
        bake(bucket, range(2))

    def stall(image):
        for name in storage.names("tmp"):
            storage.delete(f"tmp/{name}")
        won.append(bake(bucket, range(5)).snapshot)
        return image

    with pytest.raises(StorageError, match="another build committed"):
        prebake.build(src, bucket, encoders=encoders.Function("slow", stall))
    assert prebake.open(bucket).snapshot == won[0]


def test_a_store_without_conditional_writes_still_commits(bucket, proxy):
    proxy.fault = lambda method, path, headers: 501 if "If-Match" in headers or "If-None-Match" in headers else None
    assert bake(bucket, range(3)).snapshot == prebake.open(bucket).snapshot
    assert 501 in [fault for *_, fault in proxy.requests]


def test_a_commit_whose_reply_is_lost_counts(bucket, monkeypatch):
    write = objects.Objects.write

    def write_twice(*given, **options):
        first = write(*given, **options)
        write(*given, **options)
        return first

    monkeypatch.setattr(objects.Objects, "write", write_twice)
    assert bake(bucket, range(3)).snapshot == prebake.open(bucket).snapshot


def test_wrong_places_are_explained(src, bucket, proxy, monkeypatch):
    with pytest.raises(NotFoundError, match="does not exist"):
        prebake.open(bucket)
    storage_at(bucket).write("thesis.pdf", [b"mine"])
    for place, message in ((bucket, "holds other files"), (f"{bucket}/thesis.pdf", "is a file")):
        with pytest.raises(InputError, match=message):
            bake(place, range(2))
    with pytest.raises(InputError, match="nosuch://x cannot be opened"):
        prebake.open("nosuch://x")
    for status in (403, 500):
        proxy.fault = lambda *_, status=status: status
        with pytest.raises(StorageError, match="cannot be read"):
            prebake.open(bucket)
    monkeypatch.setattr("fsspec.core.url_to_fs", lambda *_, **__: __import__("no_such_module"))
    with pytest.raises(MissingExtraError, match=r"prebake\[s3\]"):
        prebake.open("s3://other/cache")


def test_storage_options_reach_the_file_system(bucket, proxy):
    options = {"key": "dummy", "secret": "dummy", "config_kwargs": {"user_agent_extra": "marked"}}
    proxy.fault = lambda method, path, headers: None if "marked" in headers["User-Agent"] else 403
    bake(bucket, range(2), storage_options=options)
    assert len(prebake.open(bucket, storage_options=options)) == 2


@pytest.mark.parametrize("local_bytes", [1 << 30, 2000])
def test_a_plain_web_server_serves_a_cache(src, cache, local_bytes):
    fill(src, 5)
    first = both(src, cache).snapshot
    (src / "000.txt").write_text("edited")
    both(src, cache)
    with served(cache.parent) as url:
        url += cache.name
        for snapshot in (None, first):
            places = (
                prebake.open(url, snapshot=snapshot, local_bytes=local_bytes),
                prebake.open(cache, snapshot=snapshot),
            )
            assert_same(*(list(prebake.Loader(each, 2, caption_dropout=0.5)) for each in places))
        assert json.loads(cli("info", url, "--json").stdout)["rows"] == 5
        for command in (["build", src, url, "--pixels"], ["gc", url], ["verify", url]):
            assert "can only be read" in cli(*command).stderr
        with pytest.raises(NotFoundError):
            prebake.open(f"{url}-not")
        for shard in shards(cache, "colour"):
            shard.unlink()
        with pytest.raises(CorruptCacheError, match="colour is missing"):
            prebake.open(url, local_cache=src / "empty")[0]
    with pytest.raises(StorageError, match="cannot be read") as caught:
        prebake.open(url.replace("://", "://name:secret@"))
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("local_bytes", [1 << 30, 3000])
def test_damage_in_the_store_is_reported_and_a_bad_local_copy_is_replaced(bucket, tmp_path, local_bytes):
    values = torch.rand(8, 200)
    prebake.build(prebake.sources.Tensors({"x": values}), bucket)

    def read(folder):
        opened = prebake.open(bucket, local_cache=tmp_path / folder, local_bytes=local_bytes)
        return torch.cat([batch["x"] for batch in prebake.Loader(opened, 1, shuffle=False)])

    assert_same(read("local"), values)
    for copy in (tmp_path / "local").glob("*.copy"):
        flip(copy, copy.stat().st_size - 1)
    assert_same(read("local"), values)
    storage = storage_at(bucket)
    (path,) = (f"shards/x/{name}" for name in storage.names("shards/x"))
    storage.write(path, [storage.read(path)[:-1], b"\xff"])
    with pytest.raises(CorruptCacheError, match="checksum"):
        read("other")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_dataloaders_forked_worker_reads_a_bucket(bucket):
    prebake.build(prebake.sources.Tensors({"x": torch.arange(6)}), bucket)
    loader = torch.utils.data.DataLoader(prebake.open(bucket), 6, num_workers=1, timeout=60)
    assert [batch["x"].tolist() for batch in loader] == [list(range(6))]


def test_verify_looks_past_the_local_copies(bucket):
    bake(bucket, range(3))
    content(bucket)
    storage = storage_at(bucket)
    part = open_snapshot(storage).content.parts[0].digest
    storage.write(f"snapshots/parts/{part}.arrow", [b"damaged"])
    assert cli("verify", bucket).exit_code == 1


def test_an_empty_object_is_not_asked_for_again_and_again(bucket, proxy):
    (storage := storage_at(bucket)).write("empty", [b""])
    assert storage.read("empty", 0, 9) == b""
    assert [method for method, *_ in proxy.requests].count("GET") == 1


def test_urls_as_paths(tmp_path):
    bake((tmp_path / "my cache").as_uri(), range(2))
    assert len(prebake.open(tmp_path / "my cache")) == 2
    with pytest.raises(InputError, match="lost a slash"):
        bake(Path("memory://bucket/cache"), range(2))


def test_a_copy_to_a_bucket_and_back(bucket, proxy, cache, tmp_path):
    bake(cache, range(9))
    view = prebake.open(cache).select([7, 1, 2])
    prebake.copy(view, bucket, storage_options={"endpoint_url": proxy.url})
    spoilt = []

    def spoil_once(method, path, headers):
        if method == "GET" and "/shards/x/" in path and not headers.get("Range", "").startswith("bytes=0-"):
            spoilt.append(path)
            return "flip" if len(spoilt) == 1 else None
        return None

    proxy.fault = spoil_once
    assert_same(prebake.copy(bucket, tmp_path / "back").to_dict(), view.to_dict())
    assert len(spoilt) == 2
