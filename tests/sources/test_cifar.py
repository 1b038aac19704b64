import hashlib
import os
import pickle
from itertools import islice

import numpy as np
import pytest
import torch
from support import cifar
from support.files import assert_same, cli
from support.serving import served

import prebake
from prebake import InputError, encoders, sources
from prebake.compat import cifar as compat
from prebake.errors import StorageError


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("classes", "layout"), cifar.FOLDERS)
def test_every_published_layout(src, cache, classes, layout, packed):
    pictures, labels = cifar.write(src, classes, layout, packed)
    report = prebake.build(sources.Cifar(src), cache)
    assert report.splits == {"train": 40, "val": 0, "test": 8}
    opened = prebake.open(cache, None)
    assert np.array_equal(opened.to_dict()["pixels"], pictures)
    assert np.array_equal(opened.to_dict()["label"], labels)
    assert (len(opened.classes), opened.classes[3]) == (classes, "class03")
    if classes == 100:
        assert np.array_equal(opened.table["coarse_label"], labels // 5)
    inner = sources.Cifar(next(src.iterdir()))
    assert prebake.build(inner, cache, encoders=encoders.Pixels()).snapshot == report.snapshot


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_pickles_that_python_3_wrote(src, cache, protocol):
    pictures, _ = cifar.write(src, layout="python", protocol=protocol)
    assert cli("build", src, cache).exit_code == 0
    assert np.array_equal(prebake.open(cache, None).to_dict()["pixels"], pictures)


def test_a_pickle_may_call_nothing(src, cache):
    class Makes:
        def __reduce__(self):
            return os.mkdir, (str(src / "made"),)

    cifar.write(src, layout="python")
    (src / "cifar-10-batches-py" / "data_batch_2").write_bytes(pickle.dumps({"data": Makes()}))
    with pytest.raises(InputError, match=r"data_batch_2.*mkdir, which is not allowed"):
        prebake.build(sources.Cifar(src), cache)
    assert not (src / "made").exists()


@pytest.mark.parametrize(("layout", "packed"), [("binary", False), ("python", False), ("binary", True)])
def test_a_cut_file_is_named(src, cache, layout, packed):
    cifar.write(src, layout=layout, packed=packed)
    path = next(src.rglob("*.gz" if packed else "data_batch_3*"))
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(InputError, match=path.name):
        prebake.build(sources.Cifar(src), cache)


def test_missing_and_ambiguous_data(src, cache):
    with pytest.raises(FileNotFoundError, match="download=True"):
        prebake.build(sources.Cifar(src), cache)
    cifar.write(src)
    cifar.write(src, 100)
    with pytest.raises(InputError, match="both"):
        prebake.build(sources.Cifar(src), cache)
    (src / "cifar-10-batches-bin" / "data_batch_4.bin").unlink()
    with pytest.raises(InputError, match="lacks data_batch_4"):
        prebake.build(sources.Cifar(src, dataset="cifar10"), cache)


def test_a_download_is_checked_and_made_once(src, cache, tmp_path):
    cifar.write(tmp_path / "site", packed=True)
    name = "cifar-10-binary.tar.gz"
    md5 = hashlib.md5((tmp_path / "site" / name).read_bytes()).hexdigest()
    with served(tmp_path / "site") as url:
        with pytest.raises(InputError, match="checksum"):
            prebake.build(sources.Cifar(src, download=True, url=url + name), cache)
        with pytest.raises(StorageError, match="404"):
            prebake.build(sources.Cifar(src, download=True, url=url + "absent"), cache)
        assert not list(src.iterdir())
        source = sources.Cifar(src, download=True, url=url + name, md5=md5)
        assert prebake.build(source, cache).rows == 48
    assert prebake.build(source, cache).encoded == {"pixels": 0}


class TestDropIn:
    @pytest.fixture
    def make(self, src):
        self.pictures, self.labels = map(torch.from_numpy, cifar.write(src))
        return lambda size=16, **options: compat.build_cifar10_loader(size, root=src, download=False, **options)

    def test_shuffled_flipped_pairs(self, make):
        loader = make(20)
        assert (len(loader), len(loader.dataset)) == (2, 40)
        images, labels = map(torch.cat, zip(*loader, strict=True))
        assert (images.dtype, labels.dtype) == (torch.float32, torch.int64)
        plain, mirrored = (
            (each[:, None] == self.pictures / 255).flatten(2).all(2) for each in (images, images.flip(3))
        )
        order = (plain | mirrored).nonzero()[:, 1]
        assert sorted(order.tolist()) == list(range(40)) != order.tolist()
        assert torch.equal(labels, self.labels[order])
        assert 8 < plain.sum() < 32

    def test_the_test_split_dequantised_in_either_range(self, make):
        ((unit, _),) = make(train=False, drop_last=False, dequantization="uniform")
        assert torch.equal((unit * 256).floor(), self.pictures[40:].float())
        loader = make(train=False, drop_last=False, dequantization="uniform", value_range="minus_one_one")
        assert torch.equal(next(iter(loader))[0], unit * 2 - 1)
        assert_same(loader.dataset[0][0], self.pictures[40] / 255 * 2 - 1)

    def test_seeded_and_resumable(self, make):
        whole = list(islice(compat.infinite_images(make(seed=3)), 6))
        first, second = make(seed=3), make(seed=3)
        list(islice(compat.infinite_batches(first), 3))
        second.load_state_dict(first.state_dict())
        assert_same(list(islice(compat.infinite_images(second), 3)), whole[3:])
        assert not torch.equal(next(iter(make(seed=4)))[0], whole[0])

    def test_an_empty_loader_is_an_error_and_not_a_spin(self, make):
        for loader in (make(64), []):
            with pytest.raises(ValueError, match="no batches"):
                next(compat.infinite_images(loader))

    @pytest.mark.parametrize("options", [{"size": 0}, {"value_range": "other"}, {"dequantization": "gaussian"}])
    def test_wrong_options(self, make, options):
        with pytest.raises(ValueError, match="must be"):
            make(**options)
