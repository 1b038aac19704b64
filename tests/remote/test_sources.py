import pytest
from support.files import assert_same, fill, put, rows
from support.layouts import LAYOUTS, SOURCES
from support.videos import film

import prebake
from prebake import encoders, sources
from prebake.errors import NotFoundError, StorageError
from prebake.store.storage.objects import Objects

pytestmark = pytest.mark.servers


def upload(folder, url):
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        Objects(url).write(path.relative_to(folder).as_posix(), path.read_bytes())


def same(local, remote, tmp_path, **options):
    options = {"encoders": encoders.Pixels(), "size": 16} | options
    reports = [prebake.build(each, tmp_path / f"cache{at}", **options) for at, each in enumerate((local, remote))]
    assert reports[0] == reports[1]
    assert_same(rows(tmp_path / "cache0"), rows(tmp_path / "cache1"))
    return reports[1]


@pytest.mark.parametrize("kind", ["folder", "table", "coco", "toml", "diffusion-pipe", "tar", "tgz", "parquet"])
def test_each_layout_reads_from_a_bucket_as_from_a_folder(src, bucket, proxy, tmp_path, kind):
    local = LAYOUTS[kind](src)
    upload(src, bucket)
    remote = sources.Coco(bucket, f"{bucket}/notes.json") if kind == "coco" else str(local).replace(str(src), bucket)
    assert same(local, remote, tmp_path).rows == 6
    proxy.reset()
    assert prebake.build(remote, tmp_path / "cache1", encoders=encoders.Pixels(), size=16).encoded == {"pixels": 0}
    assert not [
        path for method, path, *_ in proxy.requests if method == "GET" and path.endswith((".png", ".txt", ".tar"))
    ]


def test_a_tree_with_masks_videos_odd_names_and_its_own_cache(src, bucket, tmp_path):
    for name in ("train/a b+c%20.png", "train/deep/é#?.png", "masks/train/a b+c%20.png", ".hidden/x.png"):
        put(src / name, len(name), caption="a cat" if name.startswith("train") else None)
    film(src / "train/clip.mp4", 5)
    options = {"encoders": [encoders.Pixels(), encoders.Mask()], "clips": prebake.Clips(5)}
    upload(src, bucket)
    assert same(src, bucket, tmp_path, **options).rows == 3
    first = prebake.build(bucket, f"{bucket}/baked", size=16, **options)
    Objects(bucket).write("train/deep/é#?.png", put(src / "new.png", 99).read_bytes())
    again = prebake.build(bucket, f"{bucket}/baked", size=16, **options)
    assert (again.encoded["pixels"], again.warnings) == (1, first.warnings)


@pytest.mark.parametrize("pattern", ["{0..1}.tar", "*.tar", ""])
def test_patterns_of_tars(src, bucket, tmp_path, pattern):
    for name in ("0.tar", "1.tar"):
        SOURCES["tar"](src).rename(src / name)
    upload(src, bucket)
    assert same(f"{src}/{pattern}", f"{bucket}/{pattern}", tmp_path).rows == 12


def test_a_source_that_is_absent_or_refused_is_explained(src, cache, bucket, proxy):
    with pytest.raises(NotFoundError, match="does not exist"):
        prebake.build(bucket, cache, encoders=encoders.Pixels())
    fill(src, 5)
    upload(src, bucket)
    proxy.fault = lambda method, path, _: 500 if path.endswith("002.png") else None
    ((id, reason),) = prebake.build(bucket, cache, encoders=encoders.Pixels()).rejected
    assert (id, "next build tries again" in reason) == ("002.png", True)
    proxy.fault = lambda *_: 403
    with pytest.raises(StorageError, match="cannot be read"):
        prebake.build(bucket, cache, encoders=encoders.Pixels())
