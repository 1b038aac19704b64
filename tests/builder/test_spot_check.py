"""What cannot be hashed is caught by encoding a stored entry again."""

import functools
import json
import logging
import random
import shutil
import warnings

import numpy as np
import pytest
import torch
import transformers
from support import models
from support.changes import circular, hooked, patched_forward
from support.files import assert_same, fill, put, reasons, rows, settle, shards, tree
from support.functions import colour

import prebake
from prebake import InputError, encoders
from prebake.maintenance.gc import collect

NEAR = {"atol": 5e-3, "rtol": 5e-3}


def text(model, **options):
    return encoders.Text(model, models.word_tokenizer(), **options)


def fresh(source, encoder, tmp_path, **options):
    shutil.rmtree(tmp_path / "fresh", ignore_errors=True)
    prebake.build(source, tmp_path / "fresh", encoders=encoder, **options)
    return rows(tmp_path / "fresh")


@pytest.fixture
def patch_t5(monkeypatch):
    """As a library's upgrade might: every T5 in this process then computes something else."""
    layer = transformers.models.t5.modeling_t5.T5LayerFF
    forward = layer.forward
    return lambda: monkeypatch.setattr(layer, "forward", lambda self, states: forward(self, states).roll(1, -1))


@pytest.mark.parametrize(
    ("make", "change", "wrap"),
    [
        (models.t5, patched_forward, text),
        (models.t5, patched_forward, functools.partial(text, precision="bf16")),
        (models.vae, circular, encoders.Latents),
        (models.vae, hooked, encoders.Latents),
        (lambda: models.vision("dinov2"), hooked, encoders.Features),
    ],
)
def test_a_changed_model_is_encoded_again_and_old_snapshots_keep_theirs(src, cache, tmp_path, make, change, wrap):
    fill(src, 5, (32, 32))
    first = prebake.build(src, cache, encoders=wrap(make()))
    before, (name,) = rows(cache), first.encoded
    changed = wrap(change(make()))
    planned = prebake.build(src, cache, encoders=changed, dry_run=True)
    second = prebake.build(src, cache, encoders=changed)
    assert planned.reasons == second.reasons == {name: {"behaviour changed": first.encoded[name]}}
    assert "other values than it stored" in reasons(second.warnings, name)
    assert_same(rows(cache), fresh(src, changed, tmp_path), **NEAR)
    assert_same({row["id"]: row for row in prebake.open(cache, snapshot=first.snapshot)}, before)
    for encoder, snapshot in [(changed, second.snapshot), (wrap(make()), first.snapshot), (changed, second.snapshot)]:
        again = prebake.build(src, cache, encoders=encoder)
        assert (again.encoded, again.warnings, again.snapshot) == ({name: 0}, [], snapshot)


def test_packed_weights_which_are_no_parameters_are_noticed(src, cache, tmp_path):
    def packed(seed):
        model = models.clip_text()
        for layer in [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)]:
            layer.weight.data.normal_(0, 0.3, generator=torch.Generator().manual_seed(seed))
        with warnings.catch_warnings(action="ignore"):  # newer releases deprecate it
            quantised = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
        return encoders.Text(quantised, models.clip_tokenizer())

    fill(src, 3)
    prebake.build(src, cache, encoders=packed(1))
    assert prebake.build(src, cache, encoders=packed(1)).encoded == {"text": 0}
    assert prebake.build(src, cache, encoders=packed(2)).encoded == {"text": 4}
    assert_same(rows(cache), fresh(src, packed(2), tmp_path))


def test_entries_that_were_written_with_nothing_to_compare_are_checked_when_they_meet(src, cache, tmp_path):
    for number in range(12):
        put(src / ("odd" if number == 3 else "usual") / f"{number}.png", number, (32, 32))
    put(src / "z" / "last.png", 77, (32, 32))
    plain = encoders.Latents(models.vae())
    prebake.build(src / "odd", cache, encoders=encoders.Latents(hooked(models.vae())))
    (src / "odd").rename(tmp_path / "odd")
    prebake.build(src, cache, encoders=plain)
    (tmp_path / "odd" / "3.png").rename(src / "usual" / "3.png")
    prebake.build(src, cache, encoders=plain)
    assert_same(rows(cache), fresh(src, plain, tmp_path), **NEAR)


def test_rows_that_a_broken_hook_spoiled_come_back_without_it(src, cache):
    fill(src, 4, (32, 32))
    broken = hooked(models.vae())
    spoil = torch.tensor([1, torch.nan, torch.nan, 1]).view(4, 1, 1, 1)
    broken.quant_conv.register_forward_hook(lambda module, inputs, output: output * spoil)
    with pytest.raises(InputError, match="NaN"):
        prebake.build(src, cache, encoders=encoders.Latents(broken))
    assert prebake.build(src, cache, encoders=encoders.Latents(models.vae())).rows == 4


def test_a_named_model_is_checked_when_it_has_work_and_is_loaded_once(src, cache, saved, tmp_path, patch_t5, caplog):
    fill(src, 3)
    named = encoders.Text(saved / "t5", precision="fp32")
    prebake.build(src, cache, encoders=named)
    patch_t5()
    (src / "000.txt").write_text("a dog")
    caplog.set_level(logging.DEBUG, "prebake")
    assert prebake.build(src, cache, encoders=named).reasons == {"text": {"behaviour changed": 4}}
    assert sum("loading" in message for message in caplog.messages) == 2  # the model and its tokenizer
    caplog.clear()
    assert prebake.build(src, cache, encoders=named).encoded == {"text": 0}
    assert "loading" not in caplog.text
    assert_same(rows(cache), fresh(src, named, tmp_path), **NEAR)


def test_a_large_model_stays_loaded_from_its_check_to_its_pass(src, cache, saved, monkeypatch, caplog):
    monkeypatch.setattr("prebake.encoders.models.loading.LARGE_MODEL", 1)
    fill(src, 3)
    prebake.build(src, cache, encoders=encoders.Features(saved / "dinov2"))
    put(src / "new.png", 9)
    caplog.set_level(logging.DEBUG, "prebake")
    assert prebake.build(src, cache, encoders=encoders.Features(saved / "dinov2")).encoded == {"features": 1}
    assert sum("loading" in message for message in caplog.messages) == 1


def test_after_an_upgrade_a_named_model_is_checked_even_without_work(src, cache, saved, patch_t5, monkeypatch):
    fill(src, 3)
    prebake.build(src, cache, encoders=encoders.Text(saved / "t5"))
    monkeypatch.setattr("prebake.encoders.models.loading._library_versions", lambda: {"transformers": "98"})
    assert prebake.build(src, cache, encoders=encoders.Text(saved / "t5")).encoded == {"text": 0}
    monkeypatch.setattr("prebake.encoders.models.loading._library_versions", lambda: {"transformers": "99"})
    patch_t5()
    assert prebake.build(src, cache, encoders=encoders.Text(saved / "t5")).encoded == {"text": 4}


def test_a_folder_does_not_inherit_the_entries_of_its_patched_object(src, cache, saved):
    fill(src, 3)
    settle()
    named = encoders.Text(saved / "t5", precision="fp32")
    first = prebake.build(src, cache, encoders=named)
    assert prebake.build(src, cache, encoders=text(patched_forward(models.t5()))).snapshot != first.snapshot
    assert prebake.build(src, cache, encoders=named).snapshot == first.snapshot


def test_independent_builders_agree_on_the_new_behaviour(src, cache, tmp_path):
    fill(src, 20)
    prebake.build(src, cache, encoders=text(models.t5()))
    changed = text(patched_forward(models.t5()))
    reports = [prebake.build(src, cache, encoders=changed, rank=rank, world_size=2, wait=False) for rank in range(2)]
    assert [report.committed for report in reports] == [False, True]
    assert sum(report.encoded["text"] for report in reports) == 21
    assert_same(rows(cache), fresh(src, changed, tmp_path), **NEAR)


def test_a_behaviour_outlives_gc_and_the_memo(src, cache):
    fill(src, 2)
    prebake.build(src, cache, encoders=text(models.t5()))
    changed = text(patched_forward(models.t5()))
    second = prebake.build(src, cache, encoders=changed)
    collect(cache, keep=1)
    prebake.build(src, cache, encoders=colour())
    shutil.rmtree(cache / "memo")
    again = prebake.build(src, cache, encoders=changed)
    assert (again.encoded, again.snapshot) == ({"text": 0}, second.snapshot)


def test_a_damaged_entry_is_not_taken_for_a_changed_model(src, cache):
    fill(src, 3)
    prebake.build(src, cache, encoders=text(models.t5()))
    (shard,) = shards(cache)
    shard.write_bytes(shard.read_bytes()[:-64] + bytes(64))
    assert prebake.build(src, cache, encoders=text(models.t5())).encoded == {"text": 0}


def other_kernels(model):
    """Every product comes out with another last bit, as on another device."""

    def multiply(layer, inputs, output):
        product = (inputs[0].float() @ layer.weight.float().T).to(output.dtype)
        return product if layer.bias is None else product + layer.bias

    for layer in [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)]:
        layer.register_forward_hook(multiply)
    return model


@pytest.mark.usefixtures("pretrained")
@pytest.mark.parametrize("kind", ["features", "text"])
def test_pretrained_models_in_bf16_tell_rounding_from_a_slight_lora(shared, src, cache, kind):
    notes = json.loads((shared / "coco" / "captions.json").read_text())
    for image in notes["images"][:4]:
        shutil.copyfile(shared / "coco" / "images" / image["file_name"], src / image["file_name"])
        caption = next(each["caption"] for each in notes["annotations"] if each["image_id"] == image["id"])
        (src / image["file_name"]).with_suffix(".txt").write_text(caption)
    if kind == "text":
        model, wrap, slight = transformers.T5EncoderModel.from_pretrained("google-t5/t5-small"), encoders.Text, 0.01
    else:
        model, wrap, slight = transformers.AutoModel.from_pretrained("facebook/dinov2-small"), encoders.Features, 0.001

    def encoded(model, **options):
        # Small, since bf16 is very slow on a processor that lacks it.
        return prebake.build(src, cache, encoders=wrap(model, precision="bf16"), size=112, **options).encoded[kind]

    count = encoded(model, batch_size=4)
    assert encoded(other_kernels(model), batch_size=1) == 0
    for layer in model.modules():
        layer._forward_hooks.clear()
    assert encoded(patched_forward(model, slight)) == count


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_gpu_agrees_with_entries_from_the_cpu(src, cache, precision):
    fill(src, 4)
    wanted = [encoders.Latents(models.vae(), precision=precision), text(models.t5(), precision=precision)]
    prebake.build(src, cache, encoders=wanted, device="cpu")
    assert prebake.build(src, cache, encoders=wanted, device="cuda").encoded == {"latents": 0, "text": 0}


def scaled(image, by):
    return image.float().mean((2, 3)) * by


class Net(torch.nn.Module):
    def __init__(self, seed, dtype=torch.float32):
        super().__init__()
        layers = [torch.nn.Linear(64, 64) for _ in range(12)]
        for layer in layers:
            layer.weight.data.normal_(0, 0.2, generator=torch.Generator().manual_seed(seed))
            layer.bias.data.fill_(0.3)
        self.layers, self.dtype = torch.nn.ModuleList(layers).to(dtype), dtype

    def forward(self, image):
        states = (image[:, 0] / 255).to(self.dtype)
        for layer in self.layers:
            states = layer(states).tanh()
        return states.float()


@pytest.mark.parametrize(
    "make",
    [
        lambda k: functools.partial(scaled, by=1 + k / 20),
        lambda k: lambda image: scaled(image, k),
        Net,
        lambda k: lambda image: image[:, 0, 0, : 1 + k],
        lambda k: lambda image: image[:, 0, 0].long() // k,
    ],
    ids=["partial", "closure", "weights", "shape", "integers"],
)
def test_a_changed_function_is_warned_of_until_its_version_changes(src, cache, make):
    fill(src, 4)
    prebake.build(src, cache, encoders=encoders.Function("f", make(1)))
    assert prebake.build(src, cache, encoders=encoders.Function("f", make(1))).warnings == []
    for _ in range(2):
        report = prebake.build(src, cache, encoders=encoders.Function("f", make(2)))
        assert report.encoded == {"f": 0}
        assert "other values than it stored" in reasons(report.warnings, "f")
        assert "change its version" in reasons(report.warnings, "f")
    report = prebake.build(src, cache, encoders=encoders.Function("f", make(2), version="2"))
    assert (report.encoded, report.warnings) == ({"f": 4}, [])


def padded(captions):
    return torch.nn.utils.rnn.pad_sequence([torch.ones(1 + len(each)) for each in captions], batch_first=True)


@pytest.mark.parametrize(
    ("fn", "input"),
    [
        (lambda image: image + torch.randn(image.shape), "image"),
        (lambda image: np.random.default_rng().random(len(image)), "image"),
        (lambda image: image.flip(-1) if random.random() < 0.5 else image, "image"),
        (lambda image: image * (torch.rand(len(image), 1, 1, 1) > 0.1), "image"),
        (lambda image: image - image.float().mean(0), "image"),
        (padded, "caption"),
    ],
    ids=["noise", "own generator", "coin", "seldom", "batch mean", "padded to the longest"],
)
def test_a_function_that_is_random_or_depends_on_its_batch_is_not_nagged(src, cache, fn, input):
    for number in range(9):
        put(src / f"{number}.png", number, (8, 8), "x" * (number * 5 % 9 + 1))
    for seed in range(8):
        torch.manual_seed(seed)
        random.seed(seed)
        assert prebake.build(src, cache, encoders=encoders.Function("f", fn, (input,))).warnings == []


def test_a_function_that_hides_its_bf16_is_not_nagged_on_other_kernels(src, cache):
    fill(src, 4)
    plain, other = Net(1, torch.bfloat16), other_kernels(Net(1, torch.bfloat16))
    prebake.build(src, cache, encoders=encoders.Function("f", plain))
    picture = torch.full((1, 3, 64, 64), 99)
    assert (plain(picture) - other(picture)).norm() / plain(picture).norm() > 0.01
    assert prebake.build(src, cache, encoders=encoders.Function("f", other)).warnings == []


@pytest.mark.usefixtures("pretrained")
def test_a_function_may_move_between_bf16_and_fp32(src, tmp_path):
    def dino(dtype):
        model = transformers.AutoModel.from_pretrained("facebook/dinov2-small", dtype=dtype)
        return encoders.Function("f", lambda image: model((image / 64 - 2).to(dtype))[0].float())

    fill(src, 3, (112, 112))
    functions = [dino(torch.bfloat16), dino(torch.float32)]
    for name, (first, then) in {"up": functions, "down": functions[::-1]}.items():
        prebake.build(src, tmp_path / name, encoders=first)
        assert prebake.build(src, tmp_path / name, encoders=then).warnings == []
    up, down = (prebake.open(tmp_path / name).to_dict()["f"] for name in ("up", "down"))
    assert (up - down).norm() / down.norm() > 0.01


def test_a_check_leaves_the_cache_and_the_programs_random_numbers_alone(src, cache):
    def noisy(image):
        return torch.rand(len(image)) + random.random() + np.random.rand()

    def draws(build):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(1)
        if build:
            prebake.build(src, cache, encoders=encoders.Function("f", noisy))
        return torch.rand(1).item(), random.random(), np.random.rand()

    fill(src, 3)
    settle()
    draws(build=True)
    before = tree(cache)
    assert draws(build=True) == draws(build=False)
    assert tree(cache) == before


def test_a_function_that_cannot_run_here_still_rebuilds_and_is_named(src, cache):
    fill(src, 2)
    divisors = [1]
    encoder = encoders.Function("f", lambda image: scaled(image, 1 / divisors[0]))
    prebake.build(src, cache, encoders=encoder)
    divisors[0] = 0
    report = prebake.build(src, cache, encoders=encoder)
    assert report.committed
    assert "could not be checked" in reasons(report.warnings, "f")
    assert "ZeroDivisionError" in reasons(report.warnings, "f")


def test_a_cache_whose_model_changed_is_not_mixed_with_its_past_in_either_order(src, cache):
    fill(src, 2)
    ids = [prebake.build(src, cache, encoders=text(each)).snapshot for each in (models.t5(), hooked(models.t5()))]
    for order in (ids, ids[::-1]):
        with pytest.raises(InputError, match="differ in text's behaviour"):
            prebake.mix([prebake.open(cache, snapshot=id) for id in order])


def test_caches_whose_models_both_changed_are_mixed_with_a_warning(src, tmp_path, caplog):
    fill(src, 2)
    for change in (hooked, patched_forward):
        for model in (models.t5(), change(models.t5())):
            prebake.build(src, tmp_path / change.__name__, encoders=text(model))
    prebake.mix([prebake.open(tmp_path / name) for name in ("hooked", "patched_forward")])
    assert "cannot tell that it changed alike" in caplog.text


@pytest.mark.parametrize("earlier", [False, True])
def test_twins_that_differ_only_by_a_hook_get_their_own_entries_in_one_build(src, cache, tmp_path, earlier):
    fill(src, 3)
    twins = {"a": patched_forward(models.t5()), "b": hooked(models.t5()), "c": hooked(models.t5())}
    if earlier:
        prebake.build(src, cache, encoders=text(models.t5()))
    wanted = [text(model, name=name) for name, model in twins.items()]
    first = prebake.build(src, cache, encoders=wanted)
    for name, model in twins.items():
        assert_same(rows(cache)["001.png"][name], fresh(src, text(model), tmp_path)["001.png"]["text"], **NEAR)
    again = prebake.build(src, cache, encoders=wanted)
    assert (again.snapshot, sum(again.encoded.values()), again.warnings) == (first.snapshot, 0, [])


def test_a_dropped_snapshots_id_is_not_given_to_other_values(src, cache):
    fill(src, 2)
    ids = []
    for model in (models.t5(), hooked(models.t5()), patched_forward(models.t5())):
        ids.append(prebake.build(src, cache, encoders=text(model)).snapshot)
        collect(cache, keep=1)
    assert len(set(ids)) == 3


@pytest.mark.parametrize("earlier", [False, True])
def test_a_model_whose_hook_spoiled_every_row_works_once_it_is_mended(src, cache, earlier):
    fill(src, 3)
    if earlier:
        prebake.build(src, cache, encoders=text(models.t5()))
    broken = models.t5()
    broken.encoder.final_layer_norm.register_forward_hook(lambda module, inputs, output: output * torch.nan)
    with pytest.raises(InputError, match="NaN"):
        prebake.build(src, cache, encoders=text(broken))
    assert prebake.build(src, cache, encoders=text(hooked(models.t5()))).encoded == {"text": 4}


def test_a_model_that_depends_on_its_batch_is_kept_and_a_random_one_is_not(src, tmp_path):
    def centred(module, inputs, output):
        return output - 3 * output.mean(0).roll(1, -1)

    def noisy(module, inputs, output):
        return output + torch.randn_like(output)

    fill(src, 8, (32, 32))
    for hook, expected in [(centred, 0), (noisy, 8)]:
        model = models.vision("dinov2")
        model.layernorm.register_forward_hook(hook)
        for _ in range(2):
            report = prebake.build(src, tmp_path / hook.__name__, encoders=encoders.Features(model))
        assert report.encoded == {"features": expected}


def test_a_change_to_the_posteriors_width_alone_is_seen(src, cache):
    fill(src, 2)
    prebake.build(src, cache, encoders=encoders.Latents(models.vae()))
    wide, shift = models.vae(), torch.tensor([0] * 4 + [4] * 4).view(8, 1, 1)
    wide.quant_conv.register_forward_hook(lambda module, inputs, output: output + shift)
    assert prebake.build(src, cache, encoders=encoders.Latents(wide)).encoded == {"latents": 2}


@pytest.mark.parametrize(
    ("make", "input"),
    [
        (lambda k: lambda captions: padded(captions) * k, "caption"),
        (lambda k: lambda image: {"mean": scaled(image, k), "noise": torch.rand(len(image))}, "image"),
        (lambda k: lambda captions: torch.tensor([[k] + [0] * 511] * len(captions)), "caption"),
        (lambda k: lambda image: (image / image.float().mean()) ** k, "image"),
    ],
    ids=["padded to the longest", "beside a random field", "one id in 512", "scaled by its batch"],
)
def test_what_excuses_one_difference_does_not_hide_another(src, cache, make, input):
    for number in range(9):
        put(src / f"{number}.png", number, (8, 8), "x" * (number * 5 % 9 + 1))
    for k, warned in [(1, False), (1, False), (2, True)]:
        report = prebake.build(src, cache, encoders=encoders.Function("f", make(k), (input,)))
        assert bool(report.warnings) == warned
