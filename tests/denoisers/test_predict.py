"""`predict` on a cached batch gives what the family's own pipeline gets from its denoiser."""

import copy
import inspect
import json
from contextlib import ExitStack
from functools import partial

import diffusers
import pytest
import torch
from support import edit_pipelines, recent_pipelines, whole_pipelines
from support.files import assert_same
from support.whole_pipelines import CAPTIONS, MAKERS, denoiser_of

import prebake
from prebake import InputError, Loader, denoisers, encoders
from prebake.denoisers import predict

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:__array__ implementation")
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


class Stepped(Exception):
    pass


def batch_of(built, **options):
    return next(iter(Loader(prebake.open(built.root / "cache"), 2, shuffle=False, **options)))


def noise_like(latents):
    return torch.randn(latents.shape, generator=torch.Generator().manual_seed(1))


def as_its_pipeline_has_them(built, latents):
    """By the pipeline's own packing."""
    pack = getattr(built.pipeline, "_pack_latents", None)
    if pack is None:
        return latents
    return pack(latents) if built.family in ("flux2", "klein") else pack(latents, *latents.shape)


def without_cfg(built):
    """Where guidance is distilled, the scale is left at the pipeline's default."""
    if built.family in ("flux", "kontext", "flux2") or built.family.startswith("qwen"):
        return {}
    return {"guidance_scale": 0.0 if built.family in ("z-image", "krea2") else 1.0}


def first_step(built, noisy, patch, **options):
    """What generation first gives its denoiser, and then its scheduler: the arguments, the result and the timestep."""
    pipeline, calls = built.pipeline, []

    def record(module, positional, named):
        if built.family == "chroma":  # its mask of floats would be a bias, and hide nothing
            named = named | {"attention_mask": named["attention_mask"].bool()}
        calls.append(inspect.signature(module.forward).bind(*positional, **named).arguments)
        return positional, named

    def step(model_output, timestep, *_, **__):
        raise Stepped(model_output, timestep)

    def set_timesteps(*arguments, usual=pipeline.scheduler.set_timesteps, sigmas=None, mu=None, **named):
        """The first would be pure noise, at which a timestep's scale and sign show least."""
        if sigmas is not None:
            named |= {"sigmas": sigmas, "mu": mu}
        usual(*arguments, **named)
        pipeline.scheduler.timesteps = pipeline.scheduler.timesteps[1:]

    patch.setattr(pipeline.scheduler, "step", step)
    patch.setattr(pipeline.scheduler, "set_timesteps", set_timesteps)
    given = noisy if built.family in ("flux2", "klein") else as_its_pipeline_has_them(built, noisy)
    with ExitStack() as stack:
        stack.enter_context(denoiser_of(pipeline).register_forward_pre_hook(record, with_kwargs=True))
        if "edit" in built.family:
            stack.enter_context(edit_pipelines.give_pictures_their_positions(pipeline.text_encoder))
        with pytest.raises(Stepped) as stepped:
            built.generate(patch, latents=given, num_inference_steps=3, **without_cfg(built) | options)
    return calls[0], *stepped.value.args


@pytest.mark.parametrize("family", MAKERS)
def test_a_cached_batch_gives_what_the_pipelines_first_call_does(family, whole, monkeypatch):
    built = whole(family)
    batch, denoiser = batch_of(built), denoiser_of(built.pipeline)
    denoisers.check(denoiser, prebake.open(built.root / "cache"))
    noisy = noise_like(batch["latents"])
    # The first row's caption is padded to the second's, and only the second's first frame is the pipeline's.
    row = 1 if "i2v" in family else 0
    arguments, theirs, timestep = first_step(built, noisy[row, None], monkeypatch, prompt=CAPTIONS[row])
    assert 0 < timestep < 990
    if "sample" in arguments:  # which its scheduler has scaled
        noisy[row] = arguments["sample"][0]
    timesteps = torch.full((2,), 17.0)
    timesteps[row] = timestep

    with torch.no_grad():
        ours = predict(denoiser, batch, noisy, timesteps)
    assert ours.shape == batch["latents"].shape
    assert_same(as_its_pipeline_has_them(built, ours[row, None]), theirs, **CLOSE)


def test_sdxl_is_told_each_rows_own_size_and_crop(whole, monkeypatch):
    built = whole("sdxl")
    sizes = {"original_size": [[9, 9], [300, 500]], "crop_top_left": [[0, 0], [3, 11]]}
    batch = batch_of(built) | {name: torch.tensor(values) for name, values in sizes.items()}
    noisy = noise_like(batch["latents"])
    arguments, theirs, timestep = first_step(
        built, noisy[1:], monkeypatch, original_size=(300, 500), crops_coords_top_left=(3, 11)
    )
    noisy[1] = arguments["sample"][0]
    assert_same(predict(built.pipeline.unet, batch, noisy, timestep)[1:], theirs, **CLOSE)


@pytest.mark.parametrize("family", ["sdxl", "flux", "z-image"])
def test_validation_prompts_are_a_batch_too(family, whole, monkeypatch):
    built = whole(family)
    noisy = noise_like(batch_of(built)["latents"][:1])
    options = {"guidance_scale": 2.0} if family == "flux" else {}
    arguments, theirs, timestep = first_step(built, noisy, monkeypatch, **options)
    prompts = prebake.open(built.root / "cache").prompts()
    ours = predict(denoiser_of(built.pipeline), prompts, arguments.get("sample", noisy), float(timestep), guidance=2)
    assert_same(as_its_pipeline_has_them(built, ours), theirs, **CLOSE)


def test_a_unet_does_not_see_the_padding_of_trimmed_text(whole):
    unet, batch = whole("sd").pipeline.unet, batch_of(whole("sd"))
    masked = batch | {"text_mask": (torch.arange(24) < 5).expand(2, -1)}
    expected = unet(batch["latents"], 500, batch["text"][:, :5]).sample
    assert_same(predict(unet, masked, batch["latents"], 500), expected, atol=1e-5, rtol=0)


def test_supplied_latents_get_a_warning(whole, cache, caplog):
    tensors = {"latents": torch.ones(2, 4, 8, 8), "text": torch.ones(2, 3, 16)}
    prebake.build(prebake.sources.Tensors(tensors), cache)
    denoisers.check(whole("sd").pipeline.unet, prebake.open(whole("sd").root / "cache"))
    assert "normalised" not in caplog.text
    denoisers.check(whole("sd").pipeline.unet, prebake.open(cache))
    assert "may not be normalised" in caplog.text


def test_a_latent_consistency_model_is_given_its_guidance(whole, monkeypatch):
    built = whole("sd")._replace(pipeline=whole_pipelines.make(partial(whole_pipelines.sd, time_cond_proj_dim=8)))
    batch = batch_of(built)
    noisy = noise_like(batch["latents"])
    _, theirs, timestep = first_step(built, noisy[1:], monkeypatch, guidance_scale=1.5)
    assert_same(predict(built.pipeline.unet, batch, noisy, timestep, guidance=1.5)[1:], theirs, **CLOSE)
    with pytest.raises(InputError, match="Pass guidance="):
        predict(built.pipeline.unet, batch, noisy, timestep)


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("family", ["sdxl", "kontext", "klein", "qwen-image", "z-image", "krea2", "wan i2v"])
def test_the_columns_and_the_denoiser_may_have_any_dtypes(family, whole):
    built = whole(family)
    denoiser, batch = denoiser_of(built.pipeline), batch_of(built, dtype=torch.float16)
    noisy = noise_like(batch["latents"])
    with torch.no_grad():
        exact = predict(denoiser, batch, noisy.half(), 500)
        rounded = predict(copy.deepcopy(denoiser).bfloat16(), batch, noisy, 500)
    assert exact.dtype == rounded.dtype == torch.float32
    assert 0 < (rounded - exact).norm() < 0.1 * exact.norm()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_wrappers_are_seen_through_and_still_run(whole, tmp_path):
    import peft

    built, compiled = whole("flux"), []
    batch = batch_of(built)
    noisy = noise_like(batch["latents"])
    plain = predict(built.pipeline.transformer, batch, noisy, 500)
    config = peft.LoraConfig(r=2, target_modules=["to_v"], init_lora_weights=False)
    adapted = peft.get_peft_model(copy.deepcopy(built.pipeline.transformer), config)
    expected = predict(adapted, batch, noisy, 500)
    assert not expected.allclose(plain)

    def backend(graph, _):
        compiled.append(graph)
        return graph

    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        parallel, reduced = torch.nn.parallel.DistributedDataParallel(adapted), []
        parallel.register_forward_hook(lambda *_: reduced.append(True))
        assert_same(predict(parallel, batch, noisy, 500), expected)
        assert reduced
        del parallel
    finally:
        torch.distributed.destroy_process_group()
    with torch.no_grad():
        assert_same(predict(torch.compile(adapted, backend=backend), batch, noisy, 500), expected, **CLOSE)
    assert compiled


@pytest.mark.parametrize(
    ("cached", "given", "message"),
    [
        ("sd", "sdxl", r"UNet2DConditionModel takes text of shape \(any, 40\) for each row, not \(24, 16\)"),
        ("flux", "chroma", "ChromaTransformer2DModel takes text_mask, which is missing"),
        ("chroma", "flux", "FluxTransformer2DModel takes text_pooled, which is missing"),
        ("kontext", "sd3", "SD3Transformer2DModel takes 0 references, and is given reference_0_latents"),
        ("qwen-image", "krea2", r"Krea2Transformer2DModel takes text of shape \(any, 2, 16\)"),
        ("qwen-image", "wan", r"WanTransformer3DModel takes latents of shape \(16, any, any, any\)"),
        ("wan", "wan i2v", "WanTransformer3DModel takes condition, which is missing"),
        ("wan i2v", "wan", r"WanTransformer3DModel takes condition of shape \(16, 1, any, any\)"),
    ],
)
def test_a_denoiser_that_does_not_fit_is_refused_by_name(cached, given, message, whole):
    batch, denoiser = batch_of(whole(cached)), denoiser_of(whole(given).pipeline)
    with pytest.raises(InputError, match=message):
        predict(denoiser, batch, batch["latents"], 500)
    with pytest.raises(InputError, match=type(denoiser).__name__):
        denoisers.check(denoiser, prebake.open(whole(cached).root / "cache"))


def test_only_the_cache_tells_families_whose_shapes_agree(whole, cache):
    flux, sd3 = whole("flux"), whole("sd3").pipeline.transformer
    batch = batch_of(flux)
    assert predict(sd3, batch, batch["latents"], 500).shape == batch["latents"].shape
    with pytest.raises(InputError, match="SD3Transformer2DModel does not take the text of FluxPipeline"):
        denoisers.check(sd3, prebake.open(flux.root / "cache"))
    prebake.build(flux.root / "src", cache, encoders=encoders.Pixels())
    with pytest.raises(InputError, match="takes latents, and this cache has none"):
        denoisers.check(sd3, prebake.open(cache))


def test_other_mistakes_are_named(whole):
    built = whole("flux")
    denoiser, batch = built.pipeline.transformer, batch_of(built)
    latents, prompts = batch["latents"], prebake.open(built.root / "cache").prompts()
    unknown = torch.nn.Sequential(recent_pipelines.lumina2().transformer)
    for arguments, message in [
        ((unknown, batch, latents, 1), "cannot call a Lumina2Transformer2DModel, only UNet2DConditionModel"),
        ((built.pipeline, batch, latents, 1), "not a FluxPipeline"),
        ((denoiser, latents, latents, 1), "a Loader's dict, not a Tensor"),
        ((denoiser, batch, as_its_pipeline_has_them(built, latents), 1), "and not packed"),
        ((denoiser, batch, latents[:1], 1), r"the batch's latents, \(2, 4, 8, 12\), not \(1, 4, 8, 12\)"),
        ((denoiser, prompts, latents, 1), "noisy has 2 rows, and the batch's text has 1"),
        ((denoiser, prompts, latents[:1, :, 1:], 1), r"multiples of 2, not \(7, 12\)"),
        ((denoiser, batch, latents, torch.ones(3)), "one for each of the 2 rows, not 3"),
        ((denoiser, batch | {"text_mask": torch.ones(2, 512)}, latents, 1), "takes no text_mask"),
    ]:
        with pytest.raises(InputError, match=message):
            predict(*arguments)
    unsized = batch_of(whole("sdxl"), columns=["latents", "text", "text_pooled"])
    with pytest.raises(InputError, match="takes original_size, which is missing"):
        predict(whole("sdxl").pipeline.unet, unsized, unsized["latents"], 1)


@pytest.mark.parametrize(
    ("part", "shapes"),
    [
        ("sd-1.5/unet", {"latents": (4, 64, 96), "text": (77, 768), "text_pooled": (768,)}),
        ("sdxl/unet", {"latents": (4, 104, 152), "text": (77, 2048), "text_pooled": (1280,)}),
        ("flux-schnell/transformer", {"latents": (16, 104, 152), "text": (256, 4096), "text_pooled": (768,)}),
    ],
)
def test_published_configs_take_their_real_shapes_on_another_device(part, shapes, shared):
    config = json.loads((shared / "published" / part / "config.json").read_text())
    fewer = {"transformer_layers_per_block": 1} if "unet" in part else {"num_layers": 1, "num_single_layers": 1}
    with torch.device("meta"):
        denoiser = getattr(diffusers, config["_class_name"]).from_config(config, **fewer)
    batch = {name: torch.zeros(2, *shape, dtype=torch.float16) for name, shape in shapes.items()}
    batch |= dict.fromkeys(("original_size", "crop_top_left", "target_size"), torch.ones(2, 2, dtype=torch.int64))
    prediction = predict(denoiser, batch, batch["latents"].to("meta"), torch.tensor([1, 999]))
    assert (prediction.shape, prediction.device.type) == (batch["latents"].shape, "meta")
