import numpy as np
import pytest
import torch

import prebake
from prebake import InputError, Loader, transforms
from prebake.transforms import random as randomness


def apply(transform, **batch):
    return transform(batch, transforms.Random((0,), 0, len(next(iter(batch.values())))))


def test_noise_has_the_right_distribution_and_calls_are_independent():
    random = transforms.Random((0,), 0, 200)
    uniform, normal, other = random.uniform((500,)), random.normal((25, 20)).flatten(1), random.normal(500)
    shares = torch.tensor([0.01, 0.25, 0.5, 0.9])
    torch.testing.assert_close(uniform.quantile(shares), shares, atol=0.01, rtol=0)
    torch.testing.assert_close(normal.quantile(shares), torch.special.ndtri(shares), atol=0.03, rtol=0)
    assert abs((normal * other).mean()) < 0.02
    assert abs((normal[1:] * normal[:-1]).mean()) < 0.02


@pytest.mark.parametrize("word", [0, 2**64 - 1])
def test_the_extreme_draws_stay_in_range(monkeypatch, word):
    monkeypatch.setattr(randomness, "words", lambda key, skip, count: np.full(count, word, np.uint64))
    pixels = torch.arange(256, dtype=torch.uint8).view(1, 1, 16, 16)
    values = apply(transforms.Dequantize(), pixels=pixels)["pixels"]
    assert torch.equal((values * 256).floor(), pixels.float())
    assert apply(transforms.ToRange(-1, 1), pixels=values)["pixels"].max() < 1
    assert transforms.Random((0,), 0, 1).normal(3).isfinite().all()
    assert 0 <= transforms.Random((0,), 0, 1).uniform() < 1


def test_sample_posterior():
    mean, std = torch.full((50, 4, 8, 8), 1.5).half(), torch.full((50, 4, 8, 8), 0.5).half()
    batch = apply(transforms.SamplePosterior(), latents=mean, latents_std=std)
    assert (list(batch), batch["latents"].dtype) == (["latents"], torch.float32)
    assert (batch["latents"].mean().item(), batch["latents"].std().item()) == pytest.approx((1.5, 0.5), abs=0.02)
    with pytest.raises(InputError, match="needs latents_std"):
        apply(transforms.SamplePosterior(), latents=mean)


@pytest.mark.parametrize("width", [4, 8, 5])
def test_a_flip_takes_the_mask_along_and_leaves_its_input(width):
    pixels = torch.arange(width, dtype=torch.uint8).repeat(200, 3, 2, 1)
    batch = apply(transforms.RandomFlip(), pixels=pixels, mask=pixels[:, 0].float())
    flipped = batch["pixels"][:, 0, 0, 0] > 0
    assert 70 < flipped.sum() < 130
    assert torch.equal(batch["pixels"], torch.where(flipped.view(-1, 1, 1, 1), pixels.flip(3), pixels))
    assert torch.equal(batch["mask"], batch["pixels"][:, 0].float())
    assert not pixels[..., 0].any()


def test_a_flip_refuses_latents_before_the_first_batch(rich):
    with pytest.raises(InputError, match="flip=True"):
        Loader(prebake.open(rich), 2, transforms=[transforms.RandomFlip()])


def test_ranges():
    pixels = torch.tensor([0, 51, 255], dtype=torch.uint8).view(1, 3, 1, 1)
    assert apply(transforms.ToRange(-1, 1), pixels=pixels)["pixels"].flatten().tolist() == pytest.approx([-1, -0.6, 1])
    normalised = apply(transforms.Normalize([0.5, 0.1, 0], [0.5, 0.1, 2]), pixels=pixels)["pixels"]
    assert normalised.flatten().tolist() == pytest.approx([-1, 1, 0.5])


def test_a_transform_must_be_an_instance_and_return_the_batch(numbered):
    with pytest.raises(InputError, match="instance"):
        Loader(numbered(4), 2, transforms=[transforms.Dequantize])
    with pytest.raises(InputError, match="must return the batch"):
        list(Loader(numbered(4), 2, transforms=[lambda batch, _: None]))
