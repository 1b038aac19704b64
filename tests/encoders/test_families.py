"""Each family, built through the command line, against what diffusers computes on its own path."""

import json
import shutil
from functools import cache as once

import diffusers
import pytest
import torch
from diffusers.pipelines.wan import pipeline_wan, pipeline_wan_i2v
from PIL import Image
from support import models, pipelines
from support.files import cli, fill, noise, put, reasons, rows
from support.videos import film

import prebake
from prebake import Clips, InputError, Loader, encoders, transforms
from prebake.encoders.pipelines import prompts

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
CAPTIONS = ["a cat", "The big red dog runs on the mat"]
IMAGE = ["sdxl", "sd3", "sd3 without t5", "flux", "flux2", "klein", "pixart alpha", "pixart sigma", "sana", "qwen"]
VIDEO = {"wan": 9, "ltx": 9, "hunyuan": 21, "cogvideox": 13, "wan i2v": 9, "wan 5b i2v": 9}
EXACT = ["--precision", "fp32", "--dtype", "fp32"]


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A family's pipeline, its folder without the denoiser's weights, and its cache."""

    @once
    def make(family):
        root, pipeline = tmp_path_factory.mktemp("family"), pipelines.make(family)
        pipeline.save_pretrained(root / "model")
        index = root / "model" / "model_index.json"
        index.write_text(index.read_text().replace("LlavaProcessor", "PixtralProcessor"))
        for weights in [*root.glob("model/transformer/*.safetensors"), *root.glob("model/unet/*.safetensors")]:
            weights.unlink()
        for number, caption in enumerate(CAPTIONS):
            path = root / "src" / f"{number}.{'mp4' if family in VIDEO else 'png'}"
            if family in VIDEO:
                film(path, [noise(number + step) for step in range(22)])
            else:
                put(path, number)
            path.with_suffix(".txt").write_text(caption)
        flags = ["--pixels", "--size", "64x32", *EXACT]
        if family in VIDEO:
            flags += ["--frames", VIDEO[family]]
        result = cli("build", root / "src", root / "out", "--model", root / "model", *flags)
        assert result.exit_code == 0, result.stderr
        return pipeline, root / "model", prebake.open(root / "out")

    return make


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs.to(ours.dtype), atol=2e-4, rtol=1e-3)


class Stopped(Exception):
    pass


def generation_text(pipeline, prompt):
    """What `encode_prompt` returns when generation calls it, with generation's own defaults."""
    encode = pipeline.encode_prompt

    def intercept(*arguments, **options):
        raise Stopped(encode(*arguments, **options))

    kind, extra = type(pipeline).__name__, {}
    if kind.startswith(("PixArt", "Sana")):
        extra["use_resolution_binning"] = False
    if "ImageToVideo" in kind:
        extra["image"] = Image.new("RGB", (64, 64))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Stopped) as stopped:  # noqa: PT012
        # Without ftfy, this pipeline's copy of the function fails.
        patch.setattr(pipeline_wan_i2v, "basic_clean", pipeline_wan.basic_clean)
        patch.setitem(vars(pipeline), "encode_prompt", intercept)
        pipeline(prompt=prompt, height=64, width=64, **extra)
    return stopped.value.args[0]


# Where each family's encode_prompt puts text, pooled, mask and, if it makes one, the negative text.
PLACES = {
    **dict.fromkeys(["sdxl", "sd3"], (0, 2, None, 1)),
    **dict.fromkeys(["pixart", "sana", "ltx"], (0, None, 1, 2)),
    **dict.fromkeys(["flux2", "klein"], (0, None, None, None)),
    **dict.fromkeys(["wan", "cogvideox"], (0, None, None, 1)),
    "flux": (0, 1, None, None),
    "qwen": (0, None, 1, None),
    "hunyuan": (0, 1, 2, None),
}


@pytest.mark.parametrize("family", [*IMAGE, *VIDEO])
def test_text_and_the_unconditional_value_are_generations(built, family):
    pipeline, _, cache = built(family)
    found = generation_text(pipeline, CAPTIONS)
    text, pooled, mask, negative = (None if at is None else found[at] for at in PLACES[family.split()[0]])
    assert not torch.allclose(text[0], text[1])
    (loaded,) = Loader(cache, 2, shuffle=False)
    for batch in (loaded, cache.to_dict(), *Loader(cache, 2, shuffle=False, preload=True)):
        assert ("text_mask" in batch, "text_pooled" in batch) == (mask is not None, pooled is not None)
        if mask is None:
            close(batch["text"], text)
        else:
            assert batch["text_mask"].sum(1).tolist() == mask.sum(1).tolist()
            close(batch["text"][batch["text_mask"]], text[mask.bool()])
        if pooled is not None:
            close(batch["text_pooled"], pooled)
    (dropped,) = Loader(cache, 2, caption_dropout=1)
    negative = generation_text(pipeline, ["", ""])[0] if negative is None else negative
    close(dropped["text"], negative[:, : dropped["text"].shape[1]])
    if family == "sdxl":
        assert not dropped["text_pooled"].any()
    else:
        assert dropped["text"].any()


def their_latents(family, pipeline, pixels):
    """Through diffusers' own picture-to-latent code, where it has some."""
    vae, config, generator = pipeline.vae, pipeline.vae.config, torch.Generator().manual_seed(0)
    if family == "sana":
        return vae.encode(pixels).latent * config.scaling_factor
    if family in ("flux2", "klein"):
        return pipeline._encode_vae_image(pixels, None)
    if family == "flux":
        return diffusers.FluxImg2ImgPipeline._encode_vae_image(pipeline, pixels, generator)
    if family == "qwen":
        return diffusers.QwenImageImg2ImgPipeline._encode_vae_image(pipeline, pixels[:, :, None], generator)[:, :, 0]
    if family == "sdxl":
        other = diffusers.StableDiffusionXLImg2ImgPipeline(**pipeline.components)
        return other.prepare_latents(pixels, None, 2, 1, torch.float32, "cpu", generator, add_noise=False)
    raw = vae.encode(pixels).latent_dist.sample(generator)
    if family == "ltx":
        return pipeline._normalize_latents(raw, vae.latents_mean, vae.latents_std, config.scaling_factor)
    if family.startswith("wan"):
        mean, std = (torch.tensor(each).view(-1, 1, 1, 1) for each in (config.latents_mean, config.latents_std))
        return (raw - mean) / std
    return (raw - (config.shift_factor if family.startswith("sd3") else 0)) * config.scaling_factor


@pytest.mark.parametrize("family", [*IMAGE, *VIDEO])
def test_latents_are_the_denoisers_and_can_be_undone(built, family):
    pipeline, _, cache = built(family)
    batch = cache.to_dict()
    pixels, ours = batch["pixels"] / 127.5 - 1, batch["latents"]
    raw = pipeline.vae.encode(pixels[:, :, None] if family == "qwen" else pixels)
    raw = raw.latent if family == "sana" else raw.latent_dist.mean
    close(cache.denormalize(ours), raw.squeeze(2) if family == "qwen" else raw)
    close(cache.denormalize(ours[0]), cache.denormalize(ours)[0])
    if family in ("flux2", "klein"):
        std = pipeline._patchify_latents(pipeline.vae.encode(pixels).latent_dist.std)
        close(batch["latents_std"], std / (pipeline.vae.bn.running_var.view(-1, 1, 1) + 1e-4).sqrt())
    elif family != "sana":
        ours = ours + batch["latents_std"] * torch.randn(ours.shape, generator=torch.Generator().manual_seed(0))
    close(ours, their_latents(family, pipeline, pixels))
    assert "latents_std" not in next(iter(Loader(cache, 2, transforms=[transforms.SamplePosterior()])))


def denoise(family, model, latents, text, mask, pooled):
    time = torch.tensor([300.0, 700.0])
    if family == "qwen":
        tokens = torch.pixel_unshuffle(latents, 2).flatten(2).transpose(1, 2)
        return model(tokens, text, mask, time / 1000, [[(1, 2, 4)]] * 2)[0]
    if family == "wan":
        return model(latents, time, text)[0]
    if family == "ltx":
        return model(latents.flatten(2).transpose(1, 2), text, time, mask, *latents.shape[2:])[0]
    if family == "hunyuan":
        return model(latents, time, text, mask, pooled, time)[0]
    extra = {"added_cond_kwargs": {"resolution": None, "aspect_ratio": None}} if "pixart" in family else {}
    return model(latents, encoder_hidden_states=text, timestep=time, encoder_attention_mask=mask, **extra)[0]


@pytest.mark.parametrize("family", ["pixart alpha", "pixart sigma", "sana", "qwen", "wan", "ltx", "hunyuan"])
def test_the_denoiser_cannot_tell_trimmed_text_from_padded(built, family):
    pipeline, _, cache = built(family)
    found = generation_text(pipeline, CAPTIONS)
    text, pooled, mask, _ = (None if at is None else found[at] for at in PLACES[family.split()[0]])
    (batch,) = Loader(cache, 2, shuffle=False)
    model, latents = pipeline.transformer, batch["latents"]
    ours = denoise(family, model, latents, batch["text"], batch.get("text_mask"), batch.get("text_pooled"))
    close(ours, denoise(family, model, latents, text, mask, pooled))
    assert not torch.allclose(ours, denoise(family, model, latents, text * 0, mask, pooled), atol=2e-4)
    if family == "wan":
        assert batch["text"].shape[1] == 512
    else:
        assert batch["text"].shape[1] < 100


@pytest.mark.parametrize("family", ["wan i2v", "wan 5b i2v"])
def test_wans_conditioning_is_the_pipelines(built, family):
    pipeline, _, cache = built(family)
    row = cache[1]
    first = row["pixels"][:, 0]
    close(row["condition"], pipeline.prepare_latents(first[None] / 127.5 - 1, 1, 16, 32, 64, 9, torch.float32)[1][0])
    assert ("image_embeds" in row) == (family == "wan i2v")
    if "image_embeds" in row:
        close(row["image_embeds"], pipeline.encode_image(Image.fromarray(first.permute(1, 2, 0).numpy()))[0])


@pytest.mark.parametrize("family", ["sdxl", "flux2", "sana", "qwen", "wan i2v", "ltx"])
def test_a_loaded_pipeline_shares_entries_with_its_folder_and_runs_in_bf16(built, family, cache):
    pipeline, folder, stored = built(family)
    shutil.copytree(folder.parent / "out", cache)
    options = {"size": (64, 32), "clips": Clips(VIDEO[family]) if family in VIDEO else None}
    wanted = encoders.from_pipeline(pipeline, dtype=torch.float32)
    assert not any(prebake.build(folder.parent / "src", cache, encoders=wanted, **options).encoded.values())
    prebake.build(folder.parent / "src", cache, encoders=encoders.from_pipeline(pipeline, precision="bf16"), **options)
    for name in ("latents", "text"):
        exact, rough = stored[0][name], prebake.open(cache)[0][name]
        assert 0 < (exact - rough).norm() / exact.norm() < 0.1


_BUILD_EACH = """
import json, sys, prebake

def build(root, cache, frames):
    wanted, clips = prebake.encoders.from_pipeline(f"{root}/model"), prebake.Clips(frames) if frames else None
    return prebake.build(f"{root}/src", cache, encoders=wanted, size=(64, 32), clips=clips)
"""


def test_no_family_encodes_again_what_the_first_release_stored(built, tmp_path, release_1):
    families = [*IMAGE, *VIDEO]
    builds = [(str(built(name)[1].parent), str(tmp_path / name), VIDEO.get(name)) for name in families]
    code = _BUILD_EACH + "for each in json.loads(sys.argv[1]): print(build(*each).snapshot)"
    snapshots = release_1(code, json.dumps(builds)).split()
    exec(_BUILD_EACH, scope := {})
    for family, arguments, snapshot in zip(families, builds, snapshots, strict=True):
        report = scope["build"](*arguments)
        assert (report.snapshot, sum(report.encoded.values())) == (snapshot, 0), family


@pytest.mark.parametrize(
    ("family", "words"),
    [
        ("wan", "from 41 tokens to 32"),
        ("qwen", "tokens to 66"),
        ("flux2", "tokens to 32"),
        ("klein", "tokens to 32"),
        ("sana", "truncated"),
        ("hunyuan", "tokens to 127"),
        ("flux", "from 41 tokens to 32"),
    ],
)
def test_truncation_is_reported(built, src, cache, family, words):
    put(src / "long.png", 0, caption="cat " * 40)
    report = prebake.build(src, cache, encoders=encoders.from_pipeline(built(family)[1], max_length=32)[1])
    assert words in reasons(report.warnings, "long.png")


def test_buckets_and_frames_follow_the_family(built, src, cache):
    put(src / "a.png", 0, (100, 70))
    flux = encoders.from_pipeline(built("flux")[1], text=False)
    prebake.build(src, cache, encoders=flux, size=prebake.Buckets(72))
    assert rows(cache)["a.png"]["target_size"].tolist() == [64, 80]
    with pytest.raises(InputError, match="multiple of 16"):
        prebake.build(src, cache, encoders=flux, size=72)
    film(src / "b.mp4", 20)
    for family, lengths, advice in (("wan", [1, 5], r"4n\+1\. Try 9 or 13"), ("ltx", [1, 3], r"8n\+1\. Try 9 or 17")):
        wanted = encoders.from_pipeline(built(family)[1], text=False)
        prebake.build(src, cache, encoders=wanted, size=32)
        assert [row["latents"].shape[1] for row in prebake.open(cache)] == lengths
        with pytest.raises(InputError, match=advice):
            prebake.build(src, cache, encoders=wanted, size=32, clips=Clips(12))
    paired = encoders.from_pipeline(pipelines.make("cogvideox 1.5"), text=False)
    assert "still" in reasons(prebake.build(src, cache, encoders=paired, size=32, max_rejected=1).rejected, "a.png")
    assert prebake.open(cache)[0]["latents"].shape[1] == 4


def test_tiling_is_in_the_key_and_slicing_is_not(src, cache, built):
    fill(src, 2, (96, 96))
    vae, exact = models.vae(), {"dtype": torch.float32}
    prebake.build(src, cache, encoders=encoders.Latents(vae, **exact))
    whole = rows(cache)["000.png"]["latents"]
    assert prebake.build(src, cache, encoders=encoders.Latents(vae, slicing=True, **exact)).encoded == {"latents": 0}
    report = prebake.build(src, cache, encoders=encoders.Latents(vae, tiling=True, **exact))
    assert (report.reasons, vae.use_tiling) == ({"latents": {"tiling changed": 2}}, False)
    assert not torch.allclose(rows(cache)["000.png"]["latents"], whole, atol=1e-3)
    vae.enable_tiling()
    assert prebake.build(src, cache, encoders=encoders.Latents(vae, **exact)).encoded == {"latents": 0}
    video = pipelines.make("hunyuan").vae
    prebake.build(src, cache, encoders=encoders.Latents(video), size=32)
    video.use_framewise_encoding = False
    assert prebake.build(src, cache, encoders=encoders.Latents(video), size=32).encoded == {"latents": 2}


def test_prompting_options_and_text_cleaners_are_in_the_key(built, src, cache, monkeypatch):
    fill(src, 1)
    pipeline, folder, _ = built("sdxl")
    prebake.build(src, cache, encoders=encoders.from_pipeline(folder, precision="fp32")[1])
    wanted = encoders.from_pipeline(folder, clip_skip=1, precision="fp32", dtype=torch.float32)[1]
    assert prebake.build(src, cache, encoders=wanted).encoded == {"text": 2}
    close(prebake.open(cache)[0]["text"], pipeline.encode_prompt("photo 0", clip_skip=1)[0][0])
    with pytest.raises(InputError, match="takes no clean_caption, only clip_skip"):
        prebake.build(src, cache, encoders=encoders.from_pipeline(folder, clean_caption=False))
    text = encoders.from_pipeline(built("wan")[1])[1]
    for present in (False, True):
        monkeypatch.setattr(prompts, "installed", lambda _, present=present: present)
        report = prebake.build(src, cache, encoders=text)
    assert report.reasons == {"text": {"cleaning changed": 2}}


def test_another_vae_no_text_and_info(built, src, cache, tmp_path):
    fill(src, 1)
    folder = built("flux")[1]
    other = models.save(tmp_path / "other", models.vae(3, scaling_factor=0.25))
    assert cli("build", src, cache, "--model", folder, "--vae", other, "--no-text", "--size", 32).exit_code == 0
    assert "text" not in prebake.open(cache).columns
    assert "(z - 0.1) * 0.25" in cli("info", cache).stdout
    assert "(z folded 2x2 - [-1, ... 8 channels])" in cli("info", built("klein")[1].parent / "out").stdout
    assert "the VAE given is" in cli("build", src, cache, "--model", folder, "--vae", built("wan")[1]).stderr


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"_class_name": "KolorsPipeline"}, r"(?s)KolorsPipeline is not a known family.*FluxPipeline.*add it"),
        ({"_class_name": "FluxFillPipeline"}, "FluxFillPipeline is conditioned"),
        ({"_class_name": "LTXImageToVideoPipeline"}, "LTXImageToVideoPipeline is conditioned"),
        ({"text_encoder": ["my_code", "Encoder"]}, "remote code is never run"),
    ],
)
def test_what_is_not_known_is_refused_by_name(built, src, cache, tmp_path, change, words):
    fill(src, 1)
    index = shutil.copytree(built("flux")[1], tmp_path / "model") / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | change))
    with pytest.raises(InputError, match=words):
        prebake.build(src, cache, encoders=encoders.from_pipeline(index.parent))


@pytest.mark.parametrize("skip", [None, 1, 2])
def test_clip_skip_for_stable_diffusion(src, cache, skip):
    fill(src, 1)
    clip = models.clip_text(num_hidden_layers=3)
    parts = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    pipeline = diffusers.StableDiffusionPipeline(
        models.vae(), clip, models.clip_tokenizer(), models.unet(), pipelines.flow(), **parts
    )
    prebake.build(src, cache, encoders=encoders.from_pipeline(pipeline, dtype=torch.float32)[1])
    wanted = encoders.from_pipeline(pipeline, clip_skip=skip, dtype=torch.float32)[1]
    assert prebake.build(src, cache, encoders=wanted).encoded == {"text": 2 if skip else 0}
    with pytest.raises(InputError, match="has 3 layers"):
        prebake.build(src, cache, encoders=encoders.from_pipeline(pipeline, clip_skip=4)[1])
    if not hasattr(clip, "text_model"):
        vars(clip)["text_model"] = clip  # diffusers looks for the wrapper that transformers 5 dropped
    row = prebake.open(cache)[0]
    close(row["text"], pipeline.encode_prompt("photo 0", "cpu", 1, False, clip_skip=skip)[0][0])
    assert "text_pooled" in row
