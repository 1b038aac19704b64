import math

import pytest
import torch
from PIL import Image
from support.files import fill
from torch.testing import assert_close

from examples.saccade import objective, policy
from examples.saccade.__main__ import main
from examples.saccade.backbone import Backbone
from examples.saccade.config import Config
from examples.saccade.layers import PolarEmbedding, from_patches, to_patches
from examples.saccade.losses import invariance, psnr, reconstruction, sigreg
from examples.saccade.model import SaccadeModel
from examples.saccade.objective import accumulate, losses
from examples.saccade.rollout import rollout
from examples.saccade.views import make_views
from prebake import geometry

SMALL = {"patch": 4, "levels": 3, "width": 24, "memory_width": 24, "heads": 2, "recon_hidden": 16}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def small(**options):
    torch.manual_seed(0)
    return SaccadeModel(Config(**SMALL | options))


def pictures(count=3, size=(16, 16)):
    return torch.rand(count, 3, *size, generator=torch.Generator().manual_seed(1)) - 0.5


def gradients(model):
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def test_sigreg_and_psnr_have_the_worked_values():
    assert sigreg(torch.zeros(1, 8, 1)).item() == pytest.approx(3.216381, abs=1e-5)
    assert sigreg(torch.tensor([-1.0, 1.0]).view(1, 2, 1)).item() == pytest.approx(0.205659, abs=1e-5)
    assert 0.95 < sigreg(torch.randn(40, 64, 16)).item() < 1.2
    assert psnr(torch.tensor(0.01)).item() == pytest.approx(19.99957, abs=1e-4)
    assert invariance(torch.tensor([1.0, 3.0]).view(2, 1, 1)).item() == 1


def test_advantages_have_the_worked_values_and_the_gate_punishes_failure():
    errors, config = torch.tensor([0.4, 0.3, 0.2, 0.1]), Config(group=4)
    ungated = policy.advantage(torch.zeros(4), errors, config)
    assert ungated.tolist() == pytest.approx([-1.341640, -0.447213, 0.447213, 1.341640], abs=1e-5)
    hard, gated = torch.tensor([0, 0.1, 0.2, 0.3]), torch.tensor([-0.4, -0.4, -0.2, -0.1])
    both = (hard - 0.15) / math.sqrt(0.0125) + (gated + 0.275) / math.sqrt(0.016875)
    assert_close(policy.advantage(hard, errors, config), both / both.std(correction=0), atol=1e-4, rtol=0)
    assert_close(policy.advantage(hard, errors, Config(group=4, gate="none")), ungated)
    assert policy.advantage(hard * math.nan, errors, Config(group=4, gate="none")).isfinite().all()


@pytest.mark.parametrize("gate", ["quantile", "fixed", "none"])
def test_a_rollout_that_is_worse_on_both_rewards_never_ranks_higher(gate):
    hard, errors = torch.rand(50, 6), torch.rand(50, 6)
    found = policy.advantage(hard.flatten(), errors.flatten(), Config(group=6, gate=gate)).view(50, 6)
    worse = (hard[:, :, None] < hard[:, None]) & (errors[:, :, None] > errors[:, None])
    assert (found[:, :, None] < found[:, None])[worse].all()


def test_the_log_density_has_its_worked_value_and_gradient():
    mean = torch.tensor([0.5, 0.5, 0.2], requires_grad=True)
    log_noise = torch.full((3,), math.log(0.05))
    density = policy.log_density(mean + 0.05 * torch.tensor([1, -1, 0.5]), mean, log_noise)
    assert density.item() == pytest.approx(5.105381, abs=1e-5)
    assert torch.autograd.grad(density, mean)[0].tolist() == pytest.approx([20, -20, 10], abs=1e-3)
    assert_close(policy.entropy(log_noise), torch.distributions.Normal(mean, 0.05).entropy().sum())


def test_the_policy_term_alone_moves_the_eye_to_the_better_place(monkeypatch):
    model, goal = small(group=8, recon_weight=0, detach_action=True, information_stride=0), torch.tensor([0.8, 0.25])
    views, real, chosen = make_views(pictures(), model.config), model.step, []

    def step(state, views, fixation, token):
        chosen.append(fixation[:, 0, :2])
        return real(state, views, fixation, token)

    def distance():
        return (model.aim(model.start(views), views)[0, 0, :2] - goal).norm().item()

    monkeypatch.setattr(model, "step", step)
    monkeypatch.setattr(objective, "reconstruction", lambda *_: (torch.zeros(()), (chosen[-1] - goal).norm(dim=1)))
    before, optimizer = distance(), torch.optim.Adam(model.saccade_head.parameters(), 0.01)
    for seed in range(60):
        model.zero_grad()
        accumulate(model, pictures(), 1, seed, {})
        optimizer.step()
    assert before > 0.3
    assert distance() < 0.05
    assert {name.split(".")[0] for name in gradients(model)} <= {
        "saccade_head",
        "log_noise",
        "trajectory_token",
        "eye_token",
    }


@pytest.mark.parametrize("options", [{}, {"eyes": 2, "cross_view": True}])
def test_a_group_is_one_picture(options):
    (result,) = losses(small(group=3, **options), pictures(2), 2, artifacts=True)
    for shown in (result.artifacts.target, result.artifacts.seen):
        assert [each.equal(shown[0]) for each in shown] == [True] * 3 + [False] * 3
    assert not result.artifacts.fixations[0].equal(result.artifacts.fixations[1])


def test_a_second_update_is_measured_against_the_first_so_the_clip_acts():
    model, history = small(group=4, dropout=0.3, eyes=2, cross_view=True, truncate=2, null_noise=0.05), {}
    first = accumulate(model, pictures(), 3, 7, history)
    assert first["clipped"] == 0
    assert first["advantage_std"] == pytest.approx(1, abs=1e-3)
    assert accumulate(model, pictures(), 3, 7, history) == pytest.approx(first, abs=1e-5)
    with torch.no_grad():
        model.saccade_head[1].bias += 0.2
        model.log_noise += 0.1
    moved = accumulate(model, pictures(), 3, 7, history)
    assert moved["clipped"] > 0.5
    assert moved["entropy"] == pytest.approx(first["entropy"] + 0.3, abs=1e-4)


def test_the_clip_stops_the_gradient_only_in_the_favoured_direction():
    log_prob = torch.tensor([0.5, 0.5, -0.5, -0.5], requires_grad=True)
    advantages = torch.tensor([1.0, -1.0, 1.0, -1.0])
    loss, _ = policy.surrogate(log_prob, torch.zeros(4), advantages, 0.2)
    assert (torch.autograd.grad(loss, log_prob)[0] != 0).tolist() == [False, True, True, False]
    assert_close(
        torch.autograd.grad(policy.surrogate(log_prob, log_prob, advantages, 0)[0], log_prob)[0], -advantages / 4
    )


def test_clamped_actions_are_counted():
    assert accumulate(small(group=8, noise=1e-3), pictures(), 2, 0, {})["clamped"] == 0
    assert accumulate(small(group=8, noise=100.0), pictures(), 2, 0, {})["clamped"] > 0.95


def test_the_information_reward_is_what_the_glimpse_adds_to_a_blank_one():
    model = small(group=2)
    views = make_views(pictures(), model.config)
    (stretch,) = rollout(model, views, 1, explore=True)
    blank = model.step(model.start(views), views, stretch.fixations[0], torch.zeros(3, 1, 24))
    errors = [reconstruction(model, model.tokens(state, views), views)[1] for state in (blank, stretch.state)]
    assert_close(stretch.information, errors[0] - errors[1])


@pytest.mark.parametrize(
    "options",
    [
        {"trajectory_tokens": 3, "inner_steps": 2, "softmax": True},
        {"memory_width": 10, "eyes": 3, "cross_view": True, "group": 2},
        {"patch": 3, "subsamples": 2, "embedding": "conv", "location": "learned"},
        {"patch": 8, "mode": "patched", "laplacian": False, "recon_hidden": 0, "embedding": "conv"},
        {"eyes": 2, "truncate": 2, "dropout": 0.1},
    ],
    ids=str,
)
def test_every_part_trains_and_the_glimpse_is_taken_at_the_fixation(options):
    model, images = small(lejepa=True, **options), pictures(size=(18, 21))
    figures = accumulate(model, images, 3, 0, {})
    assert figures["total"] == pytest.approx(
        figures["recon"] + 0.98 * figures["inv"] + 0.02 * figures["sigreg"] + figures.get("policy", 0), rel=1e-4
    )
    idle = {name for name, each in model.named_parameters() if each.grad is None or not each.grad.any()}
    assert idle <= (set() if model.config.group else {"log_noise"})
    assert all(each.isfinite().all() for each in gradients(model).values())
    *_, last = losses(model.eval(), images, 3, artifacts=True)
    shown, config = last.artifacts, model.config
    kind = {name: getattr(config, name) for name in ("mode", "laplacian", "subsamples", "radius_scale")}
    if not config.cross_view:
        sampler = geometry.FoveatedSampler(geometry.gaussian_pyramid(images, 3, config.patch), config.patch, **kind)
        assert_close(shown.glimpses[:, 2], sampler(shown.fixations[:, 2, :, :2], shown.fixations[:, 2, :, 2:]))
    assert shown.reconstruction.shape == images.shape


def test_repeats_in_chunks_give_the_mean_gradient(monkeypatch):
    once, chunked, rows = small(), small(repeats=5, repeat_chunk=2), []
    chunked.saccade_head.register_forward_hook(lambda _, given, __: rows.append(len(given[0])))
    for model in (once, chunked):
        accumulate(model, pictures(), 1, 0, {})
    assert rows == [6, 6, 3]
    assert_close(gradients(chunked), gradients(once))


def test_copies_of_a_picture_do_not_inflate_sigreg():
    found = [accumulate(small(lejepa=True, repeats=n, repeat_chunk=n), pictures(), 1, 0, {})["sigreg"] for n in (1, 4)]
    assert found[0] == pytest.approx(found[1], rel=1e-4)


def test_only_the_window_carries_gradient_and_the_starting_state_still_learns():
    model, tracked = small(backprop_steps=2), []
    model.backbone.register_forward_hook(lambda _, __, out: tracked.append(out.requires_grad))
    windowed = accumulate(model, pictures(), 5, 0, {})
    assert tracked == [False, False, False, True, True]
    assert model.trajectory_token.grad.any()
    assert windowed == pytest.approx(accumulate(small(), pictures(), 5, 0, {}))


def test_truncation_averages_the_losses_of_its_stretches():
    ends = [accumulate(small(), pictures(), steps, 0, {})["recon"] for steps in (2, 4, 5)]
    assert accumulate(small(truncate=2), pictures(), 5, 0, {})["recon"] == pytest.approx(sum(ends) / 3)


def test_across_views_only_hidden_patches_that_another_eye_saw_are_scored():
    views = make_views(torch.ones(200, 3, 32, 32), Config(**SMALL, eyes=2, cross_view=True))
    first, other = views.boxes[:, None, 0], views.boxes[:, None, 1]
    centres = first[..., :2] + geometry.level_coords(8, 8) * first[..., 2:]
    shared = ((centres >= other[..., :2]) & (centres <= other[..., :2] + other[..., 2:])).all(-1)
    assert not views.scored[0][~shared].any()
    assert views.scored[0][shared].mean().item() == pytest.approx(0.75, abs=0.02)
    for seen, target, scored in zip(views.seen, views.targets, views.scored, strict=True):
        assert_close(to_patches(seen[:, 0], 4).mean(-1), 1 - scored)
        assert_close(torch.stack([seen[:, 1], target]), torch.ones(2, *target.shape))


def test_patches_are_unfolded_and_padded():
    images = pictures(size=(7, 10))
    padded = torch.nn.functional.pad(images, (0, 2, 0, 1))
    assert_close(to_patches(images, 4), torch.nn.functional.unfold(padded, 4, stride=4).mT)
    assert_close(from_patches(to_patches(images, 4), 4, images), images)


def test_the_polar_embedding_has_its_values_and_a_gradient_at_the_centre():
    places = torch.tensor([[0.5, 1.0, 0.265], [0.5, 0.5, 0.1]], requires_grad=True)
    found = PolarEmbedding(30)(places)
    wanted = [
        wave(math.tau * value * 10000 ** (-i / count))
        for value, count in ((0.25, 6), (math.sqrt(0.5), 3), (0.5, 3))
        for wave in (math.sin, math.cos)
        for i in range(count)
    ]
    assert found[0].tolist() == pytest.approx(wanted + [0] * 6, abs=1e-5)
    assert torch.autograd.grad(found.sum(), places)[0].isfinite().all()


def test_the_backbone_equals_its_formula_head_by_head():
    net, tokens = Backbone(Config(**SMALL, eyes=2)).double(), torch.randn(1, 2, 3, 24).double()
    x, parts = net.norm(net.norm(torch.cat([net.class_token[None], tokens[0, 1]])) + net.eye_embedding[1]), []
    for head in range(2):
        a = (x @ net.wx[head]).relu()
        m = (
            a @ a.T / math.sqrt(48)
            + 2 ** (-head / 2) * torch.tensor([[j - i for j in range(4)] for i in range(4)]).double()
        )
        m = m / (m.abs().sum(1, keepdim=True) + 1e-6)
        parts.append(a * (net.norm(m @ x) @ net.wy[head]).relu())
    assert_close(net(tokens)[0, 1], net.norm(x + net.norm(torch.cat(parts, 1) @ net.wo))[1:])


@pytest.mark.parametrize(
    ("flags", "message"), [(["--group", "1"], "no advantage"), (["--cross-view"], "2 or more eyes"), ([], "not exist")]
)
def test_a_wrong_call_is_explained(tmp_path, capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        main([str(tmp_path / "nowhere"), str(tmp_path), *flags])
    assert message in capsys.readouterr().err


def test_every_option_runs_from_the_command(src, tmp_path):
    fill(src, 12)
    flags = "--size 16 --patch 4 --iterations 2 --val 0.4 --eyes 2 --cross-view --group 2 --lejepa --max-steps 8"
    assert math.isfinite(main([str(src), str(tmp_path / "out"), *flags.split()])["model"])
    saved = torch.load(tmp_path / "out/model.pt", weights_only=True)
    SaccadeModel(Config(**saved["config"])).load_state_dict(saved["weights"])
    with Image.open(tmp_path / "out/saccades.png") as picture:
        assert picture.height > 700


def test_seconds_of_training_beat_the_mean_colour_on_held_out_photographs(shared, tmp_path):
    flags = "--size 16 --patch 4 --iterations 120 --rate 2e-3 --min-steps 2 --max-steps 2"
    scores = main([str(shared / "coco/images"), str(tmp_path), *flags.split()])
    assert scores["model"] > scores["own mean colour"] + 0.5 > scores["overall mean colour"]
