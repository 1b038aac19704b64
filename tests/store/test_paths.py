"""A cache works under a path that is not UTF-8."""

import os
import uuid

import fsspec
import pytest
from support.damage import bake, content
from support.files import assert_same, cli, fill, shards
from support.functions import colour

import prebake
from prebake.store.storage.objects import without_secrets

NAME = os.fsdecode(b"caf\xe9") if os.name == "posix" else "café"


@pytest.fixture
def odd(tmp_path):
    try:
        (tmp_path / NAME).mkdir()
    except OSError:
        pytest.skip("this file system takes only UTF-8")
    return tmp_path / NAME


def batches(cache, read, **options):
    return list(prebake.Loader(prebake.open(cache, **options), 2, read=read))


def test_every_use_of_a_local_cache(src, cache, odd, tmp_path):
    for count in (3, 5):
        fill(src, count)
        for place in (cache, odd):
            prebake.build(src, place, encoders=colour())
    for command in (
        ["info"],
        ["verify", "--repair"],
        ["gc", "--keep", 1],
        ["report", "-o", odd / "a.html"],
        ["verify"],
    ):
        assert cli(command[0], odd, *command[1:]).exit_code == 0
        for read in ("mmap", "pread"):
            assert_same(batches(odd, read), batches(cache, read))
    assert len(shards(odd)) == 1
    assert "photo 4" in (odd / "a.html").read_text("utf-8")
    assert_same(content(odd.as_uri()), content(cache))
    assert prebake.build(src, odd, encoders=colour()).encoded == {"colour": 0}


@pytest.mark.parametrize("local_bytes", [1 << 30, 2000])
@pytest.mark.parametrize("read", ["mmap", "pread"])
def test_the_local_copies_of_a_remote_cache(cache, odd, read, local_bytes):
    url = f"memory://{uuid.uuid4().hex}/{NAME}"
    for place in (cache, url):
        bake(place, range(9))
    assert_same(batches(url, read, local_cache=odd, local_bytes=local_bytes), batches(cache, read))
    assert list(odd.glob("*.copy"))
    fsspec.filesystem("memory").rm(url, recursive=True)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:password@example.org/cache", "https://example.org/cache"),
        ("https://token@example.org/cache", "https://example.org/cache"),
        ("abfs://container@account/cache", "abfs://container@account/cache"),
        ("https://example.org/cache@2", "https://example.org/cache@2"),
    ],
)
def test_a_url_is_shown_without_its_secrets(url, shown):
    assert without_secrets(url) == shown
