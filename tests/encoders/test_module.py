"""`encoders.Module`, and columns that are made from stored ones."""

import copy
import json

import pytest
import torch
from support import models
from support.changes import hooked
from support.damage import flip
from support.files import assert_same, cli, fill, noise, planes, put, reasons, rows, shards
from support.functions import colour, letters
from torch import nn

import prebake
from prebake import InputError, encoders, sources
from prebake.encoders import Module
from prebake.errors import EncoderError
from prebake.transforms import SamplePosterior


def conv(seed=0, channels=3):
    return models.seeded(lambda: nn.Conv2d(channels, 4, 4, stride=4), seed)


def linear(seed=0, width=2):
    return models.seeded(lambda: nn.Linear(width, 3), seed)


def latents(seed=0, **options):
    return Module("latents", conv(seed), pixel_range=(-1, 1), **options)


def bake(src, cache, *wanted, **options):
    return prebake.build(src, cache, encoders=wanted, **options)


class TestPictures:
    def test_it_stores_what_the_module_gives_in_eval_mode_and_leaves_it_as_it_was(self, src, cache):
        class Flattening(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = nn.Sequential(conv(), nn.BatchNorm2d(4), nn.Dropout(0.5))

            def forward(self, pictures):
                return self.layers(pictures / 255).view(len(pictures), -1)

        fill(src, 3, (8, 8))
        module = Flattening()
        before = copy.deepcopy(module.state_dict())
        bake(src, cache, Module("x", module))
        assert module.training
        assert_same(dict(module.state_dict()), dict(before))
        expected = module.eval()(planes(noise(1, (8, 8)))[None].contiguous())[0].detach()
        assert_same(rows(cache)["001.png"]["x"], expected, atol=1e-5, rtol=1e-5)

    def test_it_is_keyed_on_weights_layers_and_range_but_not_on_its_name(self, src, cache):
        fill(src, 2, (8, 8))
        unit = {"pixel_range": (0, 1)}
        assert bake(src, cache, Module("a", conv(), **unit)).encoded == {"a": 2}
        assert bake(src, cache, Module("b", conv(), **unit)).encoded == {"b": 0}
        assert bake(src, cache, Module("b", conv(1), **unit)).reasons == {"b": {"weights changed": 2}}
        assert bake(src, cache, Module("b", conv(1), pixel_range=(-1, 1))).encoded == {"b": 2}
        bake(src, cache, Module("b", nn.AvgPool2d(2), **unit))
        report = bake(src, cache, Module("b", nn.MaxPool2d(2), **unit))
        assert (report.reasons, report.warnings) == ({"b": {"config changed": 2}}, [])

    @pytest.mark.parametrize("change", ["hook", "fn"])
    def test_the_spot_check_catches_what_cannot_be_hashed(self, src, cache, change):
        fill(src, 3, (8, 8))
        bake(src, cache, Module("x", conv(), fn=lambda module, image: module(image / 255)))
        module, scale = conv(), 255 if change == "hook" else 100
        if change == "hook":
            module.register_forward_hook(lambda *call: call[2] * 2)
        report = bake(src, cache, Module("x", module, fn=lambda module, image: module(image / scale)))
        assert report.reasons == {"x": {"behaviour changed": 3}}
        assert_same(rows(cache)["000.png"]["x"], module(planes(noise(0, (8, 8))) / scale).detach(), atol=1e-5, rtol=0)

    def test_two_functions_of_one_module_keep_their_own_entries(self, src, cache):
        fill(src, 2, (8, 8))
        module = conv()
        plus, minus = (lambda net, x: net(x / 255)), (lambda net, x: -net(x / 255))
        for _ in range(2):
            bake(src, cache, Module("plus", module, fn=plus), Module("minus", module, fn=minus))
        batch = prebake.open(cache).to_dict()
        assert_same(batch["plus"], -batch["minus"])

    @pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
    def test_it_computes_in_the_precision_asked_for_or_its_own(self, src, cache, weights):
        fill(src, 2, (8, 8))
        precision = "bf16" if weights == torch.float32 else "auto"
        bake(src, cache, Module("x", conv().to(weights), fn=lambda net, x: net(x / 255), precision=precision))
        stored = rows(cache)["000.png"]["x"]
        assert stored.dtype == torch.bfloat16
        assert_same(stored.float(), conv()(planes(noise(0, (8, 8))) / 255).detach(), atol=0.02, rtol=0)

    def test_its_latents_get_a_posterior_statistics_and_a_picture(self, src, cache, tmp_path):
        def moments(module, image):
            return {"z": (mean := module(image)), "std": torch.full_like(mean, 0.5)}

        fill(src, 3, (32, 32))
        bake(src, cache, Module("z", conv(), fn=moments, role="latents", pixel_range=(-1, 1)))
        opened = prebake.open(cache)
        assert opened[0]["z"].dtype == torch.float16
        drawn = next(iter(prebake.Loader(opened, 3, shuffle=False, transforms=[SamplePosterior()])))["z"]
        assert (drawn - opened.to_dict()["z"]).float().std() == pytest.approx(0.5, abs=0.05)
        assert opened.stats("z").mean.shape == (4,)
        assert cli("report", cache, "-o", tmp_path / "a.html").exit_code == 0
        assert (tmp_path / "a.html").read_text().count(">z</figcaption>") == 3

    @pytest.mark.parametrize(
        ("make", "error", "words"),
        [
            (lambda: Module("x", conv()), EncoderError, r"cannot take uint8 pictures.*pixel_range"),
            (lambda: Module("x", lambda x: x), InputError, "must be a torch.nn.Module"),
            (lambda: Module("x", conv(), role="depth"), InputError, "role must be one of"),
            (lambda: Module("x", conv(), pixel_range=1), InputError, "two numbers"),
            (lambda: Module("x", nn.LazyConv2d(2, 1)), InputError, "Call it once"),
            (lambda: Module("x", nn.Flatten(), role="latents"), EncoderError, r"a row is \(channels"),
            (lambda: Module("x", conv(), "latents"), InputError, "reads 'latents'"),
            (lambda: [Module("a", conv(), "b"), Module("b", conv(), "a")], InputError, "a reads b reads a"),
            (lambda: [colour(), Module("x", conv(), "colour_mean")], InputError, "of colour hold only colour"),
            (lambda: encoders.Features(conv()), InputError, "use encoders.Module"),
        ],
    )
    def test_mistakes_are_named(self, src, cache, make, error, words):
        fill(src, 1, (8, 8))
        with pytest.raises(error, match=words):
            bake(src, cache, make())


class TestDerived:
    def chain(self, seed=0):
        """Given with each before the one that it is made from."""
        norm = Module("norm", nn.Identity(), "small", fn=lambda _, small: small.flatten(1).norm(dim=1))
        return [norm, Module("small", conv(2, 4), "latents"), latents(seed, role="latents"), letters()]

    def test_it_is_fed_the_stored_value_of_each_variant(self, src, cache):
        fill(src, 3, (16, 16))
        bake(src, cache, self.chain(), flip=True)
        loader = prebake.Loader(prebake.open(cache), 3, columns=["latents", "small", "norm", "flipped"])
        batches = [batch for _ in range(6) for batch in loader]
        assert {flipped for batch in batches for flipped in batch["flipped"].tolist()} == {False, True}
        for batch in batches:
            assert_same(batch["small"], conv(2, 4)(batch["latents"].float()).detach(), atol=1e-6, rtol=0)
            assert_same(batch["norm"], batch["small"].flatten(1).norm(dim=1), atol=1e-6, rtol=0)

    def test_a_change_redoes_just_its_own_chain(self, src, cache):
        fill(src, 4, (16, 16))
        bake(src, cache, self.chain())
        put(src / "001.png", 9, (16, 16))
        report = bake(src, cache, self.chain())
        assert report.encoded == {"latents": 1, "small": 1, "norm": 1, "text": 0}
        assert report.reasons["small"] == {"latents changed": 1}
        assert bake(src, cache, self.chain(1)).encoded == {"latents": 4, "small": 4, "norm": 4, "text": 0}

    def test_diff_names_the_changed_picture_and_the_changed_module(self, src, cache):
        fill(src, 2, (16, 16))
        bake(src, cache, self.chain())
        put(src / "001.png", 9, (16, 16))
        prebake.update(cache, encoders=[*self.chain()[::2], Module("small", conv(3, 4), "latents")])
        found = json.loads(cli("diff", cache, "--json").stdout)
        assert found["rows"]["changed"] == {"picture": [{"id": "001.png"}]}
        assert list(found["columns"]["changed"]["small"]) == ["weights"]

    def test_the_first_release_reads_and_collects_them(self, src, cache, release_1):
        fill(src, 2, (16, 16))
        bake(src, cache, self.chain())
        code = (
            "import sys; from prebake.cli import app\n"
            "app(['gc', sys.argv[1], '--keep', '1'], standalone_mode=False)\n"
            "print(prebake.open(sys.argv[1]).to_dict()['norm'].tolist())"
        )
        assert json.loads(release_1(code, cache).splitlines()[-1]) == prebake.open(cache).to_dict()["norm"].tolist()

    def test_a_parent_that_behaves_otherwise_takes_its_chain_along(self, src, cache, tmp_path):
        fill(src, 2, (16, 16))

        def wanted(model):
            return [encoders.Features(model), Module("x", nn.Tanh(), "features_pooled")]

        bake(src, cache, wanted(models.vision("vit")), size=16)
        assert bake(src, cache, wanted(hooked(models.vision("vit"))), size=16).encoded == {"features": 2, "x": 2}
        batch = prebake.open(cache).to_dict()
        assert_same(batch["x"], batch["features_pooled"].float().tanh())

    def test_text_keeps_its_lengths_prompts_and_dropout(self, src, cache):
        for number, caption in enumerate(["a", "bcd\nef"]):
            put(src / f"{number}.png", number, (8, 8), caption)
        bake(src, cache, letters(), Module("x", linear(), "text", role="text", dtype="fp32"), prompts=["hello"])
        opened = prebake.open(cache)
        loader = prebake.Loader(opened, 2, caption_dropout=0.4)
        batches = [opened.prompts(), *(batch for _ in range(12) for batch in loader)]
        assert {caption for batch in batches for caption in batch["caption"]} == {"hello", "", "a", "bcd", "ef"}
        for batch in batches:
            assert_same(batch["x_mask"], batch["text_mask"])
            expected = linear()(batch["text"]).detach() * batch["text_mask"][..., None]
            assert_same(batch["x"], expected, atol=1e-4, rtol=0)

    def test_a_picture_column_and_a_text_column_give_an_entry_for_each_pair(self, src, cache):
        put(src / "a.png", 0, (8, 8), "a\nbcd")

        def joined(_, latents, text, image):
            return torch.stack([latents[:, 0, 0, 0], text[:, :, 1].sum(1), image[:, 0, 0, 0].float()], 1)

        both = Module("x", nn.Identity(), ("latents", "text", "image"), fn=joined)
        assert bake(src, cache, latents(), letters(), encoders.Pixels(), both, flip=True).encoded["x"] == 4
        loader = prebake.Loader(prebake.open(cache), 1)
        for batch in (batch for _ in range(12) for batch in loader):
            assert_same(batch["x"], joined(None, batch["latents"], batch["text"], batch["pixels"]))

    def test_an_int8_column_is_fed_as_floats(self, src, cache):
        fill(src, 2, (16, 16))
        bake(src, cache, latents(role="latents", codec="int8"), Module("x", nn.Identity(), "latents"))
        batch = prebake.open(cache).to_dict()
        assert_same(batch["x"], batch["latents"].float())

    def test_a_sources_own_tensors_and_a_function_take_part(self, cache):
        values = torch.arange(6.0).view(3, 2)
        wanted = [Module("y", linear(), "x"), encoders.Function("z", lambda y: y * 2, "y")]
        bake(sources.Tensors({"x": values}), cache, wanted)
        assert_same(prebake.open(cache).to_dict()["z"], 2 * linear()(values).detach(), atol=1e-6, rtol=0)

    def test_a_rejected_parent_costs_its_row_and_its_empty_caption_alone(self, src, cache):
        def picky(captions):
            return torch.tensor([[1 / len(text), float("nan") if "1" in text else 0] for text in captions])

        fill(src, 5, (8, 8))
        for encoded in (4, 0):
            report = bake(src, cache, encoders.Function("t", picky, "caption"), Module("x", linear(), "t"))
            assert (report.rows, report.encoded["x"]) == (4, encoded)
            assert "NaN" in reasons(report.rejected, "001.png")

    def test_a_damaged_parent_is_never_fed(self, src, cache):
        fill(src, 2, (16, 16))
        bake(src, cache, latents())
        flip(shards(cache, "latents")[0], -1)
        with pytest.raises(prebake.CorruptCacheError, match="--repair"):
            bake(src, cache, latents(), Module("x", nn.Identity(), "latents"))

    def test_workers_and_several_builders_give_the_same(self, src, cache, tmp_path):
        fill(src, 6, (16, 16))
        alone = bake(src, cache, self.chain())
        assert bake(src, tmp_path / "workers", self.chain(), workers=2).snapshot == alone.snapshot
        for rank in range(2):
            report = bake(src, tmp_path / "team", self.chain(), rank=rank, world_size=2, wait=False)
        assert report.snapshot == alone.snapshot
        for other in ("workers", "team"):
            assert_same(rows(tmp_path / other), rows(cache), atol=1e-3, rtol=1e-3)
