import math

import numpy as np
import pytest
import torch
from PIL import Image
from support import cifar, models
from support.files import ROOT, assert_same, cli, put
from support.ranks import run_ranks

import prebake
from examples.cifar import train as likelihood
from examples.cifar.flow import Flow
from examples.latent_diffusion import sample
from examples.latent_diffusion import train as diffusion
from examples.latent_diffusion.model import low_pass_loss, token_grid
from prebake import encoders, sources

SMALL = ["--width", "8", "--batch-size", "4", "--rate", "3e-3"]


@pytest.fixture(scope="module")
def baked(saved, tmp_path_factory):
    root = tmp_path_factory.mktemp("trainer")
    for number in range(16):
        size = [(64, 64), (96, 48), (48, 96)][number % 3]
        put(root / f"photos/{number}.png", (number * 15, 90, 255 - number * 9), size, f"photo {number}\na cat")
        put(root / f"masks/{number}.png", np.triu(np.full(size[::-1], 255, np.uint8)))
    chosen = [
        encoders.Latents(models.narrow_vae()),
        encoders.Text(saved / "t5"),
        encoders.Features(saved / "dinov2"),
        encoders.Mask(),
    ]
    source = sources.Folder(root / "photos", masks=root / "masks")
    prebake.build(source, root / "cache", encoders=chosen, size=prebake.Buckets(32, 8), flip=True, val=3)
    return root / "cache"


def train(cache, out, *flags):
    history = diffusion.main([str(cache), str(out), *SMALL, *map(str, flags)])
    return history, torch.load(out / "checkpoint.pt", weights_only=True)


def test_the_low_pass_loss_has_its_worked_values():
    masks = torch.zeros(3, 8, 8)
    masks[0, 3:5, 3:5] = masks[1, 0, 0] = 1
    assert low_pass_loss(torch.ones(3, 4, 8, 8), masks).tolist() == pytest.approx([1, 0.106622, 0], abs=1e-6)
    assert token_grid(18 * 27, torch.empty(4, 32, 48)) == (18, 27)
    assert token_grid(256, torch.empty(4, 20, 50)) == (16, 16)


def test_the_diffusion_loss_falls(baked, tmp_path):
    (first, *_, last), _ = train(baked, tmp_path, "--steps", 80, "--align", 0.5, "--width", 32, "--rate", 1e-3)
    assert last < 0.6 * first


def test_a_model_of_pixels_draws_each_captions_colour(saved, src, cache, tmp_path):
    colours = {"red": (220, 30, 30), "a cat sits on a mat": (30, 30, 220)}
    for number, (caption, colour) in enumerate(colours.items()):
        put(src / f"{number}.png", colour, caption=caption)
    chosen = [encoders.Pixels(), encoders.Text(saved / "t5", precision="fp32")]
    prebake.build(src, cache, encoders=chosen, size=8)
    train(cache, tmp_path / "run", "--steps", 60, "--width", 32, "--caption-dropout", 0)
    sample.main([str(cache), str(tmp_path / "run")])
    with Image.open(tmp_path / "run" / "samples.png") as sheet:
        originals, drawn = np.asarray(sheet).reshape(2, 128, 2, 128, 3).mean((1, 3))
    assert list(map(tuple, originals)) == list(colours.values())
    assert np.abs(drawn - originals).max() < (220 - 30) / 2  # nearer to its own colour than to the other's

    prebake.build(src, cache, encoders=chosen, size=9)
    with pytest.raises(prebake.InputError, match="even sides, not 9x9"):
        train(cache, tmp_path / "odd")


def test_samples_of_latents_need_their_vae(baked, tmp_path):
    train(baked, tmp_path, "--steps", 1)
    with pytest.raises(prebake.InputError, match="give the --vae"):
        sample.main([str(baked), str(tmp_path)])


def test_a_stopped_run_resumes_to_the_same_weights_and_every_loss_counts(baked, tmp_path):
    flags = ["--align", 0.5, "--caption-dropout", 0.5, "--every", 4]
    _, whole = train(baked, tmp_path / "whole", "--steps", 11, *flags)
    _, early = train(baked, tmp_path / "resumed", "--steps", 2, *flags)
    for steps in (7, 11):
        _, resumed = train(baked, tmp_path / "resumed", "--steps", steps, *flags)
    assert_same(resumed["model"], whole["model"])
    assert resumed["loader"] == whole["loader"]
    for change in ("--low-pass", "--caption-dropout", "--align"):
        _, other = train(baked, tmp_path / change, "--steps", 2, *flags, change, 1e-9)
        assert not other["model"]["unet.conv_in.weight"].equal(early["model"]["unet.conv_in.weight"]), change


def test_resuming_takes_a_new_rate_and_refuses_another_model(baked, tmp_path):
    train(baked, tmp_path, "--steps", 1)
    saved = train(baked, tmp_path, "--steps", 2, "--rate", 1e-5)[1]
    assert (saved["optimizer"]["param_groups"][0]["lr"], saved["loader"]["unconditional"]) == (1e-5, "auto")
    with pytest.raises(prebake.InputError, match="is of a model with"):
        train(baked, tmp_path, "--steps", 3, "--width", 16)
    torch.save({"step": 3}, tmp_path / "checkpoint.pt")
    with pytest.raises(prebake.InputError, match="is another trainer's"):
        train(baked, tmp_path)


# Freeing the model after its group hangs about one run in fifteen, so the order is what is checked.
_TRAIN_AND_END_IN_ORDER = """
import gc, torch
from examples.latent_diffusion.train import main

def destroy(group, original=torch.distributed.destroy_process_group):
    assert torch.nn.parallel.DistributedDataParallel not in map(type, gc.get_objects())
    original(group)

torch.distributed.destroy_process_group = destroy
main()
"""


def test_two_processes_learn_what_one_does(baked, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    (*_, alone), _ = train(baked, tmp_path / "one", "--steps", 6)
    printed, _ = run_ranks(
        "-c", _TRAIN_AND_END_IN_ORDER, baked, tmp_path / "two", *SMALL, "--steps", 6, "--batch-size", 2
    )
    assert float(printed.split()[-1]) == pytest.approx(alone, rel=2e-3)


def test_an_imported_cache_trains(tmp_path):
    torch.save(
        {"lat": torch.randn(6, 4, 8, 8), "ehs": torch.randn(6, 5, 8), "blob": torch.ones(6, 8, 8)}, tmp_path / "a.pt"
    )
    assert cli("import", tmp_path / "a.pt", tmp_path / "cache").exit_code == 0
    assert train(tmp_path / "cache", tmp_path, "--steps", 2)[1]["step"] == 2


def test_bits_per_dimension_follow_from_the_true_jacobian():
    torch.manual_seed(0)
    flow, pixels = Flow(3, 4).double(), torch.rand(1, 3, 2, 4).double()
    for values in flow.parameters():
        torch.nn.init.normal_(values, std=0.2)
    jacobian = torch.autograd.functional.jacobian(lambda x: flow.transform(x)[0], pixels).view(24, 24)
    density = torch.distributions.Normal(0, 1).log_prob(flow.transform(pixels)[0]).sum() + jacobian.slogdet()[1]
    assert flow(pixels).item() == pytest.approx(-(density.item() - 24 * math.log(256)) / 24 / math.log(2))


def test_noise_costs_eight_bits_and_smooth_pictures_fewer(src, cache, tmp_path):
    cifar.write(tmp_path / "cifar")
    assert 7.99 < likelihood.main([str(tmp_path / "cifar"), "--steps", "3", "--batch-size", "4"])[-1] < 8.5
    for number in range(20):
        put(src / f"{number}.png", (number * 12, 200 - number * 7, 99), (8, 8))
    prebake.build(src, cache, encoders=encoders.Pixels(), val=4)
    assert likelihood.main([str(cache), "--steps", "40"])[-1] < 6
