import weakref

import pyarrow as pa
import pytest
import safetensors.torch
import torch
from support.files import assert_same

import prebake
from prebake.compat.zeroverse import BevyZeroverseDataset, ChunkedDataset, chunk_and_save
from prebake.scenes import Scenes


def numbered(count):
    return [{"x": torch.full((2,), at), "a_b": torch.tensor(float(at))} for at in range(count)]


def test_the_five_fields_in_that_tools_conventions():
    dataset = BevyZeroverseDataset(False, True, 2, 30, 20, 3, seed=5)
    ours = Scenes(3, seed=5, views=2, width=30, height=20)[1]
    sample = dataset[1]
    assert list(sample) == ["color", "depth", "normal", "view_from_world", "fovy"]
    for name in ("color", "depth", "normal"):
        assert (sample[name].shape, sample[name].dtype) == ((2, 20, 30, 4), torch.uint8)
        assert (sample[name][..., 3] == 255).all()
    assert_same(sample["color"][..., :3], ours["color"].movedim(1, -1))
    assert_same(sample["view_from_world"][:, 3, :3], ours["world_from_view"][:, :3, 3])
    assert_same(((sample["depth"][..., 0] / 255 + 0.055) / 1.055) ** -2.4, ours["depth"], rtol=0.03, atol=0)
    assert_same(list(dataset)[1], sample)
    assert not torch.equal(dataset[0]["color"], sample["color"])


def test_the_method_writes_that_tools_layout(tmp_path):
    dataset = BevyZeroverseDataset(False, True, 1, 8, 8, 5)
    saved = dataset.chunk_and_save(tmp_path, 2 * (3 * 256 + 68))
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"00000{at}.safetensors" for at in range(3)]
    flat = safetensors.torch.load_file(tmp_path / "000001.safetensors")
    assert_same(flat, {f"{at}_{name}": each for at in (0, 1) for name, each in dataset[2 + at].items()})
    assert_same(ChunkedDataset(tmp_path).load_chunk(tmp_path / "000001.safetensors"), flat)
    assert_same([len(saved), saved[-1], saved[1:3]], [5, dataset[4], [dataset[1], dataset[2]]])


def test_more_than_ten_samples_keep_their_order_and_a_rewrite_leaves_no_old_chunk(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    old = chunk_and_save(numbered(30), tmp_path, 1)
    chunk_and_save(old[:25], tmp_path, 20 * 13)
    assert [chunk["x"][:, 0].tolist() for chunk in ChunkedDataset(tmp_path)] == [[*range(13)], [*range(13, 25)]]
    assert (tmp_path / "notes.txt").exists()


@pytest.mark.parametrize("samples", [[], [*numbered(3), {"x": 1}], [*numbered(3), {"y": torch.ones(1)}]])
def test_a_failed_rewrite_keeps_the_old_chunks(tmp_path, samples):
    chunk_and_save(numbered(2), tmp_path, 1)
    with pytest.raises(prebake.InputError):
        chunk_and_save(samples, tmp_path, 1)
    assert len(ChunkedDataset(tmp_path)) == len(list(tmp_path.iterdir())) == 2


def test_writer_and_reader_are_lazy(tmp_path):
    seen = []

    def stream():
        for at in range(6):
            assert len(list(tmp_path.glob(".*/*"))) == at
            assert sum(each() is not None for each in seen) <= 1
            yield {"x": (values := torch.ones(4))}
            seen.append(weakref.ref(values))

    chunk_and_save(stream(), tmp_path, 1)
    (tmp_path / "000005.safetensors").write_bytes(b"cut")
    chunks = ChunkedDataset(tmp_path)
    assert chunks[0]["x"].shape == (1, 4)
    with pytest.raises(prebake.InputError, match="000005"):
        chunks[5]


@pytest.mark.parametrize(("ending", "codec"), [("", None), (".lz4", "lz4"), (".zst", "zstd")])
def test_the_later_layout(tmp_path, ending, codec):
    fields = {"color": torch.arange(24).view(12, 2), "fovy": torch.rand(12)}
    with pa.output_stream(tmp_path / f"000000.safetensors{ending}", compression=codec) as file:
        file.write(safetensors.torch.save(fields))
    assert_same(ChunkedDataset(tmp_path)[0], fields)
