"""The worked numbers are those of burn_dragon_vision's formulas, in float64."""

import math

import pytest
import torch
from support.files import assert_same, fill
from torch.nn import functional

import prebake
from prebake import encoders, geometry, transforms
from prebake.geometry import FoveatedSampler, foveation

OPTIONS = [{"mode": mode, "laplacian": bands} for mode in foveation.MODES for bands in (True, False)]
OPTIONS += [{"subsamples": 2}]


def close(found, expected, tolerance=1e-5):
    torch.testing.assert_close(found, torch.as_tensor(expected).to(found), atol=tolerance, rtol=0)


def noise(*shape):
    return torch.rand(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def test_coordinates():
    close(geometry.level_coords(2, 3), [[x / 6, y / 4] for y in (1, 3) for x in (1, 3, 5)])
    identity = torch.eye(2, 3)[None]
    close(geometry.level_coords(5, 7) * 2 - 1, functional.affine_grid(identity, (1, 1, 5, 7), False).view(-1, 2))
    close(geometry.fovea_grid(5), functional.affine_grid(identity, (1, 1, 5, 5), False))


def test_upsample_weights():
    rows, columns = geometry.upsample_factors((2, 3), (4, 5))
    close(rows, [[1, 0], [0.75, 0.25], [0.25, 0.75], [0, 1]])
    close(columns, [[1, 0, 0], [0.6, 0.4, 0], [0, 1, 0], [0, 0.4, 0.6], [0, 0, 1]])
    close(geometry.upsample_weights((2, 2), (4, 4))[5], [0.5625, 0.1875, 0.1875, 0.0625])


@pytest.mark.parametrize(("source", "target"), [((1, 1), (3, 2)), ((3, 5), (7, 5)), ((4, 2), (9, 13))])
def test_upsampling_equals_interpolate(source, target):
    images = noise(2, 3, *source)
    tokens, expected = images.flatten(2).mT, functional.interpolate(images, target, mode="bilinear").flatten(2).mT
    close(geometry.upsample_weights(source, target, dtype=torch.float64) @ tokens, expected, 1e-14)
    close(geometry.upsample_tokens(tokens, source, target), expected, 1e-14)


def test_the_fovea_grid_and_its_jitter():
    close(geometry.fovea_grid(4)[0, 1], [[x, -0.25] for x in (-0.75, -0.25, 0.25, 0.75)])
    batched, sequential = geometry.fovea_jitter(4, 2)
    close(batched, [[[[[x, y]]]] for y in (-0.125, 0.125) for x in (-0.125, 0.125)])
    close(torch.stack(sequential), batched)
    close(geometry.fovea_jitter(4, 1).batched, torch.zeros(1, 1, 1, 1, 2))


def test_the_worked_pyramid():
    image = torch.arange(16.0).view(4, 4)
    _, middle, top = geometry.gaussian_pyramid(image, 9)
    close(middle, [[1.875, 3.4375], [8.125, 9.6875]])
    close(top, [[4.316406]])
    band = geometry.laplacian_pyramid(image)[0]
    close(band[[0, -1]], [[-1.875, -1.265625, -1.046875, -0.4375], [3.875, 4.484375, 4.703125, 5.3125]])
    assert [len(level) for level in geometry.gaussian_pyramid(torch.zeros(160, 160), 4, 32)] == [160, 80, 40]


def test_a_level_equals_a_strided_convolution_and_round_trips_are_exact():
    images, taps = noise(2, 1, 21, 14), torch.tensor([1, 4, 6, 4, 1.0]).double() / 16
    levels, padded = geometry.gaussian_pyramid(images), functional.pad(images[:, :, :20], (2,) * 4, "replicate")
    close(levels[1], functional.conv2d(padded, taps.outer(taps)[None, None], stride=2), 1e-14)
    assert_same(geometry.recompose(geometry.laplacian_pyramid(images)), levels, atol=1e-14, rtol=0)
    maps, grids = [level.flatten(2).mT for level in levels], [level.shape[2:] for level in levels]
    bands = geometry.laplacian_tokens(maps, grids)
    assert_same(bands, [each.flatten(2).mT for each in geometry.laplacian_pyramid(images)], atol=1e-14, rtol=0)
    assert_same(geometry.recompose_tokens(bands, grids), maps, atol=1e-14, rtol=0)


@pytest.mark.parametrize(
    ("radius", "offsets", "slopes"),
    [
        (16, (0, 3.44908, 11.09777, 16.00278), (13.68999, 14.01180, 17.41293, 22.57491)),
        (24, (0, 4.39830, 14.94944, 24.00018), (17.37365, 18.04264, 26.88183, 53.51551)),
        (64, (0, 5.09314, 18.37945, 52.54795), (20.03297, 21.07408, 38.75088, 4405.10)),
    ],
)
def test_the_warp(radius, offsets, slopes):
    points = torch.tensor([0, 0.25, 0.75, 1], dtype=torch.float64, requires_grad=True)
    found, derivative = (16 * each for each in foveation.warp(points, torch.tensor(radius / 16).double()))
    # The worked numbers use an approximate erfinv, which is 0.19% out at the cap.
    assert found.tolist() == pytest.approx(offsets, rel=2e-3)
    assert derivative.tolist() == pytest.approx(slopes, rel=0.021 if radius == 64 else 5e-4)
    close(torch.autograd.grad(found[:3].sum(), points)[0][:3], derivative[:3], 1e-9)
    assert found[3].item() == pytest.approx(min(radius, 16 * math.sqrt(2) * 2.326754), abs=1e-5)


def test_the_blends_width():
    close(foveation.blend_width(torch.tensor([0.03, 0.1, 0.265, 0.5])), [0.25, 0.340755, 0.707107, 2])


WORKED = """
.429062 .590967 .470973 .424671    .430299 .595333 .470115 .419171    .402561 .555767 .481906 .486743
.343479 .309045 .591682 .670951    .342874 .302180 .593172 .673564    .351089 .336040 .573534 .648230
.332624 .283453 .589810 .731406    .330987 .262968 .593461 .738813    .349442 .314646 .571876 .677808
.416567 .531639 .478588 .488458    .417125 .533621 .478197 .485961    .402475 .521675 .481976 .516620
"""


@pytest.mark.parametrize(("case", "options"), list(enumerate([{"laplacian": False}, {}, {"subsamples": 2}])))
def test_the_worked_glimpse(case, options):
    x = torch.arange(32)
    image = 0.5 * ((x // 8 + x[:, None] // 8) % 2) + x / 62
    sampler = FoveatedSampler(image[None, None], 4, 3, radius_scale=1.5, **options)
    expected = torch.tensor([*map(float, WORKED.split())]).view(4, 3, 4)[:, case]
    close(sampler(torch.tensor([[0.5, 0.4]]), torch.tensor([[0.2]]))[0, 0], expected, 1e-4)


@pytest.mark.parametrize("options", OPTIONS)
def test_a_constant_image_gives_a_constant_patch_at_any_fixation(options):
    mu, sigma = torch.tensor([[[0, 1], [0.5, 0.5], [2, -1]]]), torch.tensor([[[0.5], [0], [9]]])
    found = FoveatedSampler(torch.full((1, 2, 20, 37), 0.3), 5, **options)(mu.requires_grad_(), sigma.requires_grad_())
    close(found, torch.full((1, 3, 2, 5, 5), 0.3))
    assert all(each.isfinite().all() for each in torch.autograd.grad(found.sum(), (mu, sigma)))


@pytest.mark.parametrize("laplacian", [True, False])
def test_a_patched_glimpse_is_a_window_of_its_level(laplacian):
    images, mu = noise(1, 3, 32, 64), torch.tensor([[0.25, 0.5]])
    sampler = FoveatedSampler(images, 4, 2, mode="patched", laplacian=laplacian)
    levels = geometry.gaussian_pyramid(images)
    fine, coarse = images[..., 14:18, 14:18], levels[1][..., 6:10, 6:10]
    for radius, expected in ((0, fine), (1, coarse), (0.25, 0.75 * fine + 0.25 * coarse)):
        close(sampler(mu, torch.tensor([0.1]), torch.tensor([radius])), expected)


@pytest.mark.parametrize("options", OPTIONS)
def test_gradcheck_and_batching(options):
    images, mu, sigma = noise(2, 1, 12, 16), 0.2 + 0.6 * noise(2, 2, 2), 0.1 + 0.25 * noise(2, 2, 1)

    def look(images, mu, sigma, radius=None):
        return FoveatedSampler(images, 3, 3, **options)(mu, sigma, radius)

    close(look(images, mu, sigma)[1, 0], look(images[1:], mu[1:, 0], sigma[1:, 0])[0], 1e-12)
    inputs = [each.clone().requires_grad_() for each in (images, mu, sigma, 1.7 * sigma)]
    assert torch.autograd.gradcheck(look, inputs, fast_mode=True)
    assert torch.autograd.gradcheck(lambda *fixation: look(images, *fixation), inputs[1:3])


def test_sixteen_bit_images_are_addressed_in_full_precision():
    images, mu, sigma = noise(1, 1, 512, 512).bfloat16(), torch.tensor([[0.9013, 0.7]]), torch.tensor([[0.01]])
    found = FoveatedSampler(images, 8)(mu, sigma)
    assert_same(found, FoveatedSampler(images.float(), 8)(mu, sigma).bfloat16())


def test_token_weights():
    fine, coarse = geometry.token_weights([(2, 2), (1, 1)], torch.tensor([[0.3, 0.3]]), torch.tensor([[0.2]]))
    close(torch.cat([fine, coarse], 1), [[0.781237, 0.010843, 0.010843, 0.000890, 0.196186]])
    fine, coarse = geometry.token_weights([(2, 2), (1, 1)], torch.full((2,), 0.3), torch.tensor(0.19), mode="patched")
    assert (torch.cat([fine, coarse]) > 0).tolist() == [True, False, False, False, True]


@pytest.mark.parametrize("mode", foveation.MODES)
def test_token_weights_sum_to_one_between_token_centres(mode):
    mu = torch.cat([torch.tensor([[0.4, 0.4]]), noise(500, 2).float()])
    for sigma in (0, 0.03, 0.2, 0.5):
        weights = geometry.token_weights([(5, 5), (3, 3), (2, 2)], mu, torch.full((501, 1), sigma), mode=mode)
        close(torch.cat(weights, 1).sum(1), torch.ones(501))


@pytest.mark.parametrize(
    "call",
    [
        lambda: geometry.level_coords(0, 2),
        lambda: geometry.upsample_weights((0, 2), (4, 4)),
        lambda: geometry.upsample_weights((4, 4), (2, 8)),
        lambda: geometry.fovea_jitter(4, 0),
        lambda: geometry.gaussian_pyramid(torch.zeros(4, 4, dtype=torch.uint8)),
        lambda: geometry.recompose_tokens([torch.zeros(4, 1)], [(2, 3)]),
        lambda: FoveatedSampler(torch.zeros(3, 4, 4), 2),
        lambda: FoveatedSampler(torch.zeros(2, 3, 4, 4), 2)(torch.zeros(1, 2), torch.ones(1, 1)),
        lambda: transforms.Foveate(4, mode="round"),
    ],
)
def test_bad_input(call):
    with pytest.raises(prebake.InputError):
        call()


@pytest.mark.parametrize("laplacian", [True, False])
def test_a_stored_pyramid_equals_the_transforms(src, cache, laplacian):
    fill(src, 3)
    stored = encoders.Pyramid(3, laplacian=laplacian, name="stored")
    prebake.build(src, cache, encoders=[encoders.Pixels(), stored], size=(24, 18), flip=True)
    loader = prebake.Loader(prebake.open(cache), 3, transforms=[transforms.Pyramid(3, laplacian=laplacian)])
    batch = next(iter(loader))
    expected = (geometry.laplacian_pyramid if laplacian else geometry.gaussian_pyramid)(batch["pixels"] / 255, 3)
    for at, level in enumerate(expected):
        close(batch[f"pyramid_{at}"], level)
        close(batch[f"stored_{at}"].float(), level, 5e-4)
    with pytest.raises(prebake.InputError, match="cannot mirror stored_0"):
        prebake.Loader(prebake.open(cache), 3, transforms=[transforms.RandomFlip()])


def test_foveate_draws_by_position(cache):
    prebake.build(prebake.sources.Tensors({"pixels": (noise(4, 3, 32, 32) * 255).byte()}), cache)
    chosen = [transforms.Foveate(8, 5, sigma=(0.1, 0.2)), transforms.Foveate(8, at="glimpses_at", name="again")]
    whole, half = (
        next(iter(prebake.Loader(prebake.open(cache), 4 // ranks, transforms=chosen, rank=ranks - 1, world_size=ranks)))
        for ranks in (1, 2)
    )
    at = whole["glimpses_at"]
    assert 0.1 <= at[..., 2].min() < at[..., 2].max() <= 0.2
    close(whole["glimpses"], FoveatedSampler(whole["pixels"] / 255, 8)(at[..., :2], at[..., 2]))
    close(half["again"], whole["glimpses"][2:])
