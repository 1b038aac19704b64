"""What holds for every encoder."""

import pytest
import torch
from support import models
from support.files import assert_same, put, rows
from support.functions import colour, letters
from torch.utils.data import default_collate

import prebake
from prebake import encoders, sources


def convolution(name):
    module = models.seeded(lambda: torch.nn.Conv2d(3, 4, 8, 8))
    return encoders.Module(name, module, role="latents", pixel_range=(-1, 1))


ENCODERS = {
    "latents": lambda saved, name: encoders.Latents(saved / "vae", name=name, precision="fp32"),
    "clip": lambda saved, name: encoders.Text(saved / "clip", name=name, precision="fp32"),
    "t5": lambda saved, name: encoders.Text(saved / "t5", name=name, precision="fp32"),
    "features": lambda saved, name: encoders.Features(saved / "dinov2", name=name, precision="fp32"),
    "pixels": lambda saved, name: encoders.Pixels(name=name),
    "pyramid": lambda saved, name: encoders.Pyramid(2, name=name),
    "mask": lambda saved, name: encoders.Mask(name=name),
    "module": lambda saved, name: convolution(name),
    "picture function": lambda saved, name: colour(name),
    "text function": lambda saved, name: letters(name),
}


@pytest.fixture
def source(src, tmp_path):
    for number in range(5):
        put(src / f"{number}.png", number, (40 + number, 40), "a cat " * number)
        put(tmp_path / "masks" / f"{number}.png", 9 - number, (40 + number, 40))
    return sources.Folder(src, masks=tmp_path / "masks")


@pytest.mark.parametrize("kind", ENCODERS)
def test_named_reused_collatable_and_independent_of_batching(source, tmp_path, saved, kind):
    encoder = ENCODERS[kind](saved, "x")
    one = prebake.build(source, tmp_path / "one", encoders=encoder, size=32, batch_size=1)
    many = prebake.build(source, tmp_path / "many", encoders=encoder, size=32, batch_size=4)
    assert one.snapshot == many.snapshot
    assert_same(rows(tmp_path / "one"), rows(tmp_path / "many"), atol=2e-3, rtol=2e-3)
    again = prebake.build(source, tmp_path / "one", encoders=encoder, size=32)
    assert (again.encoded, again.reused) == ({"x": 0}, one.encoded)
    opened = prebake.open(tmp_path / "one")
    assert_same(default_collate(list(opened)), opened.to_dict())
    assert {"x", "x_0"} & set(opened.columns)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ENCODERS)
def test_cuda_gives_what_the_cpu_gives(source, tmp_path, saved, kind):
    for device in ("cpu", "cuda"):
        prebake.build(source, tmp_path / device, encoders=ENCODERS[kind](saved, "x"), size=32, device=device)
    assert_same(rows(tmp_path / "cpu"), rows(tmp_path / "cuda"), atol=2e-2, rtol=2e-2)
