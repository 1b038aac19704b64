"""Each of the later families, built through the command line, against its own pipeline's generation."""

import inspect
import json
import shutil
from contextlib import suppress
from functools import cache as once
from types import SimpleNamespace

import diffusers
import pytest
import torch
from PIL import Image
from support import pipelines, recent_pipelines
from support.files import cli, fill, noise, put, reasons
from support.videos import film

import prebake
from prebake import Clips, InputError, Loader, encoders
from prebake.encoders.pipelines.families import FAMILIES

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:__array__ implementation")
CAPTIONS = ["a cat", 'The big "red dog" runs on the mat']
EVERY = list(recent_pipelines.MAKERS)
FROM_TEXT = [family for family in EVERY if "i2v" not in family]
VIDEO = ["hunyuan-video-1.5", "hunyuan-video-1.5 i2v"]


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A family's pipeline, its folder without the denoiser's weights, and its cache."""

    @once
    def make(family):
        root, pipeline = tmp_path_factory.mktemp("family"), recent_pipelines.make(family)
        pipeline.save_pretrained(str(root / "model"))
        pipeline.set_progress_bar_config(disable=True)
        for weights in root.glob("model/*transformer/*.safetensors"):
            weights.unlink()
        for number, caption in enumerate(CAPTIONS):
            path = root / "src" / f"{number}.{'mp4' if family in VIDEO else 'png'}"
            if family in VIDEO:
                film(path, [noise(number + step) for step in range(6)])
            else:
                put(path, number)
            path.with_suffix(".txt").write_text(caption)
        flags = ["--pixels", "--size", 64, "--precision", "fp32", "--dtype", "fp32"]
        flags += ["--frames", 5] if family in VIDEO else []
        result = cli("build", root / "src", root / "out", "--model", root / "model", *flags)
        assert result.exit_code == 0, result.stderr
        return pipeline, root / "model", prebake.open(root / "out")

    return make


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-4)


def first_frame(cache):
    return Image.fromarray(cache[0]["pixels"][:, 0].permute(1, 2, 0).numpy())


def generate(family, pipeline, cache, **options):
    """One step with guidance, at the cache's size and otherwise with the pipeline's defaults."""
    options |= {"prompt": list(CAPTIONS), "num_inference_steps": 1}
    options |= {"num_frames": 5} if family in VIDEO else {}
    options |= {"image": first_frame(cache)} if "i2v" in family else {"height": 64, "width": 64}
    if family == "ideogram4":  # its own 2048 tokens are too slow
        options |= {"max_sequence_length": 40, "guidance_scale": 4.0, "guidance_schedule": None}
    with pytest.MonkeyPatch.context() as patch:
        if "i2v" in family:
            patch.setattr(pipeline.video_processor, "calculate_default_height_width", lambda **_: (64, 64))
        pipeline(**options)


def text_takers(family, pipeline):
    if family == "anima":
        return [pipeline.text_conditioner]
    return [pipeline.transformer, *([pipeline.unconditional_transformer] if family == "ideogram4" else [])]


def calls_in_generation(family, pipeline, cache):
    """The arguments with which the text reaches the denoiser: the captions' and then the unconditional."""
    calls = []

    def record(module, positional, named):
        calls.append(inspect.signature(module.forward).bind(*positional, **named).arguments)

    hooks = [taker.register_forward_pre_hook(record, with_kwargs=True) for taker in text_takers(family, pipeline)]
    generate(family, pipeline, cache, output_type="pt" if family == "anima" else "latent")
    for hook in hooks:
        hook.remove()
    if len(calls) == 2:
        return calls
    halves = [{name: half(name, value, start) for name, value in calls[0].items()} for start in (0, 2)]
    return halves if family == "z-image" else halves[::-1]


def half(name, value, start):
    if not isinstance(value, torch.Tensor | list):
        return value
    return value[:, start : start + 2] if "llama" in name else value[start : start + 2]


def from_batch(family, batch, call):
    """The arguments of `call` that hold text, as a trainer would make them."""
    text, mask = batch["text"], batch.get("text_mask")
    if family == "z-image":
        return {"cap_feats": [rows[real] for rows, real in zip(text, mask, strict=True)]}
    if family == "ernie-image":
        return {"text_bth": text, "text_lens": mask.sum(1)}
    if family == "anima":
        target = {"target_input_ids": batch["text_ids"], "target_attention_mask": batch["text_ids_mask"]}
        return {"source_hidden_states": text, "source_attention_mask": mask, **target}
    if family == "hidream":
        llama = batch["text_llama"].transpose(0, 1)
        return {
            "encoder_hidden_states_t5": text,
            "encoder_hidden_states_llama3": llama,
            "pooled_embeds": batch["text_pooled"],
        }
    if family == "ideogram4":
        return ideogram4s_arguments(text, mask, call["hidden_states"][:, -16:])
    arguments = {"encoder_hidden_states": text}
    if family == "chroma":
        whole = torch.cat([mask, torch.ones(2, 16, dtype=torch.bool)], dim=1)
        return arguments | {"txt_ids": torch.zeros(text.shape[1], 3), "attention_mask": whole}
    arguments["encoder_attention_mask"] = mask
    if family == "krea2":
        arguments["position_ids"] = diffusers.Krea2Pipeline.prepare_position_ids(text.shape[1], 4, 4, "cpu")
    if family in VIDEO:
        arguments |= {"encoder_hidden_states_2": batch["text_2"], "encoder_attention_mask_2": batch["text_2_mask"]}
    return arguments


def ideogram4s_arguments(text, mask, picture):
    """Its padding goes on the left, and zeros stand for the picture's tokens."""
    lengths, longest = mask.sum(1).tolist(), text.shape[1]
    ids = diffusers.Ideogram4Pipeline._prepare_ids(lengths, 4, 4, longest, "cpu")
    rolled = torch.stack([rows.roll(longest - length, 0) for rows, length in zip(text, lengths, strict=True)])
    return dict(zip(("position_ids", "segment_ids", "indicator"), ids, strict=True)) | {
        "encoder_hidden_states": torch.nn.functional.pad(rolled, (0, 0, 0, 16)),
        "hidden_states": torch.nn.functional.pad(picture, (0, 0, longest, 0)),
    }


def prediction(family, taker, arguments):
    output = taker(**arguments)
    if family == "anima":
        return output
    if family == "ideogram4":
        return output[0][:, -16:]
    return torch.stack(output[0]) if family == "z-image" else output[0]


@pytest.mark.parametrize("family", EVERY)
def test_cached_text_gives_the_denoisers_output_in_generation_with_and_without_a_caption(built, family):
    pipeline, _, cache = built(family)
    calls, takers = calls_in_generation(family, pipeline, cache), text_takers(family, pipeline)
    for dropout, call, taker in zip((0, 1), calls, (takers[0], takers[-1]), strict=True):
        if family == "chroma":  # the pipeline's mask is of floats, which attention adds and does not obey
            call["attention_mask"] = call["attention_mask"].bool()
        (batch,) = Loader(cache, 2, shuffle=False, caption_dropout=dropout)
        ours = prediction(family, taker, call | from_batch(family, batch, call))
        close(ours, prediction(family, taker, call))
        if family == "hidream":
            assert batch["text"].shape[1] == 128
        else:
            assert batch["text"].shape[1] < 50
        if not dropout:
            batch["text"] = batch["text"].flip(-1)
            other = prediction(family, taker, call | from_batch(family, batch, call))
            assert not torch.allclose(ours, other, atol=2e-4)


def as_tokens(family, latents):
    """In the layout in which generation holds them."""
    if family in ("krea2", "chroma"):
        return torch.pixel_unshuffle(latents, 2).flatten(2).transpose(1, 2)
    if family == "ideogram4":
        return latents.flatten(2).transpose(1, 2)
    return latents[:, :, None] if family == "anima" else latents


class Decoding(Exception):
    pass


@pytest.mark.parametrize("family", EVERY)
def test_generation_that_ends_on_cached_latents_decodes_the_vaes_own(built, family, monkeypatch):
    pipeline, _, cache = built(family)
    batch, decoded = cache.to_dict(), []
    ending = as_tokens(family, batch["latents"])

    def step(*_, return_dict=True, **__):
        return SimpleNamespace(prev_sample=ending) if return_dict else (ending,)

    def decode(latents, **_):
        decoded.append(latents)
        raise Decoding

    monkeypatch.setattr(pipeline.scheduler, "step", step)
    monkeypatch.setattr(pipeline.vae, "decode", decode)
    with suppress(Decoding):
        generate(family, pipeline, cache)
    pixels = batch["pixels"] / 127.5 - 1
    monkeypatch.setattr(pipeline.vae, "use_slicing", True)  # HunyuanVideo 1.5's fails on a batch
    posterior = pipeline.vae.encode(pixels[:, :, None] if family in ("krea2", "anima") else pixels).latent_dist
    close(decoded[0], posterior.mean)
    close(cache.denormalize(batch["latents"]), posterior.mean.squeeze(2))
    close(cache.denormalize(batch["latents"] + batch["latents_std"]), (posterior.mean + posterior.std).squeeze(2))


def test_hunyuans_conditioning_is_what_generation_joins_to_the_noise(built):
    pipeline, _, cache = built("hunyuan-video-1.5 i2v")
    call = calls_in_generation("hunyuan-video-1.5 i2v", pipeline, cache)[0]
    close(cache[0]["condition"], call["hidden_states"][0, 4:])
    close(cache[0]["image_embeds"], call["image_embeds"][0])


@pytest.mark.parametrize("family", FROM_TEXT)
def test_a_loaded_pipeline_shares_entries_with_its_folder_and_runs_in_bf16(built, family, cache):
    pipeline, folder, stored = built(family)
    shutil.copytree(folder.parent / "out", cache)
    options = {"size": 64, "clips": Clips(5) if family in VIDEO else None}
    wanted = encoders.from_pipeline(pipeline, dtype=torch.float32)
    assert not any(prebake.build(folder.parent / "src", cache, encoders=wanted, **options).encoded.values())
    prebake.build(folder.parent / "src", cache, encoders=encoders.from_pipeline(pipeline, text_precision="bf16")[1])
    exact, rough = stored[0]["text"], prebake.open(cache)[0]["text"]
    assert 1e-3 < (exact - rough).norm() / exact.norm() < 0.1


@pytest.mark.parametrize("family", FROM_TEXT)
def test_a_long_caption_is_cut_and_named(built, src, cache, family):
    put(src / "long.png", 0, caption="cat " * 150)
    put(src / "short.png", 1, caption="a dog")
    report = prebake.build(src, cache, encoders=encoders.from_pipeline(built(family)[1], max_length=40)[1])
    assert [id for id, _ in report.warnings] == ["long.png"]
    assert "truncated from" in reasons(report.warnings, "long.png")
    # Krea 2 counts on five closing tokens, and this tokenizer makes seven of them.
    assert len(prebake.open(cache)[0]["text"]) == (42 if family == "krea2" else 40)


def test_cut_quotes_are_blamed_on_their_own_caption_and_no_quotes_make_no_rows(built, src, cache):
    text = encoders.from_pipeline(built("hunyuan-video-1.5")[1])[1]
    put(src / "plain.png", 0, caption="a cat")
    prebake.build(src, cache, encoders=text)
    assert next(iter(Loader(prebake.open(cache), 1)))["text_2"].shape == (1, 0, 32)
    put(src / "quoted.png", 1, caption=f'"{"x" * 300}"')
    put(src / "short.png", 2, caption="a dog")
    assert [id for id, _ in prebake.build(src, cache, encoders=text).warnings] == ["quoted.png"]


def test_what_a_pipelines_config_says_of_its_text_is_in_the_key(built, src, cache, tmp_path):
    fill(src, 1)
    index = shutil.copytree(built("krea2")[1], tmp_path / "model") / "model_index.json"
    prebake.build(src, cache, encoders=encoders.from_pipeline(index.parent), size=32)
    index.write_text(json.dumps(json.loads(index.read_text()) | {"text_encoder_select_layers": [2], "patch_size": 4}))
    report = prebake.build(src, cache, encoders=encoders.from_pipeline(index.parent), size=32)
    assert (report.encoded, prebake.open(cache)[0]["text"].shape[1]) == ({"latents": 0, "text": 2}, 1)
    with pytest.raises(InputError, match="multiple of 32"):
        prebake.build(src, cache, encoders=encoders.from_pipeline(index.parent), size=48)


def test_hidreams_llama_may_come_from_another_folder(built, cache, tmp_path):
    _, folder, stored = built("hidream")
    model = shutil.copytree(folder, tmp_path / "model")
    for part in ("text_encoder_4", "tokenizer_4"):
        shutil.copytree(model / part, tmp_path / "llama", dirs_exist_ok=True)
        shutil.rmtree(model / part)
    text = encoders.from_pipeline(model, text=tmp_path / "llama", precision="fp32", dtype="fp32")[1]
    prebake.build(folder.parent / "src", cache, encoders=text)
    close(prebake.open(cache)[1]["text_llama"], stored[1]["text_llama"])


def test_ideograms_cache_is_format_2_which_the_first_release_refuses_by_name(built, release_1):
    caches = [built(family)[1].parent / "out" for family in ("ideogram4", "ernie-image")]
    code = """
import sys, prebake
for cache in sys.argv[1:]:
    try:
        print(len(prebake.open(cache)))
    except prebake.InputError as error:
        print(error)
"""
    refusal, rows = release_1(code, *map(str, caches)).splitlines()
    assert ("has format 2" in refusal, rows) == (True, "2")
    assert "channel last" in cli("info", caches[0]).stdout


class TestSiblings:
    def test_every_class_is_in_diffusers_and_in_one_family(self):
        names = [name for family in FAMILIES for name in family.classes]
        assert len(set(names)) == len(names)
        pytest.importorskip("diffusers", minversion="0.40")  # which added the last of the modular pipelines
        denoisers = [family.denoiser for family in FAMILIES if family.denoiser]
        assert set(names + denoisers) <= set(dir(diffusers))

    @pytest.mark.parametrize(
        ("family", "sibling"),
        [("sana", "SanaPAGPipeline"), ("sana", "SanaSprintPipeline"), ("klein", "Flux2KleinKVPipeline")],
    )
    def test_one_with_its_own_copy_of_the_text_code_gives_the_same_text(self, src, cache, monkeypatch, family, sibling):
        put(src / "a.png", 0, caption="a red cat")
        if family == "klein":
            pytest.importorskip("diffusers", minversion="0.38")
            monkeypatch.setattr(diffusers.Flux2KleinKVPipeline, "_set_kv_attn_processors", lambda self: None)
        sibling = getattr(diffusers, sibling)
        options = {"pag_applied_layers": []} if "PAG" in sibling.__name__ else {}
        pipeline = sibling(**pipelines.make(family).components, **options)
        prebake.build(src, cache, encoders=encoders.from_pipeline(pipeline, dtype="fp32")[1])
        generation = inspect.signature(pipeline).parameters
        names = {"complex_human_instruction", "text_encoder_out_layers"} & generation.keys()
        theirs = pipeline.encode_prompt("a red cat", device="cpu", **{name: generation[name].default for name in names})
        ours = prebake.open(cache)[0]["text"]
        close(ours, theirs[0][0, : len(ours)])

    def test_ltx_from_0_9_5_gives_t5_a_mask_and_more_tokens(self, src, cache):
        put(src / "a.png", 0, caption="cat " * 200)
        pipeline = diffusers.LTXConditionPipeline(**pipelines.make("ltx").components)
        prebake.build(src, cache, encoders=encoders.from_pipeline(pipeline, dtype="fp32")[1])
        close(prebake.open(cache)[0]["text"], pipeline.encode_prompt("cat " * 200)[0][0, :201])


class TestChoosing:
    @pytest.fixture
    def chroma(self, built, tmp_path):
        return shutil.copytree(built("chroma")[1], tmp_path / "chroma")

    def rename(self, folder, class_name):
        index = folder / "model_index.json"
        index.write_text(json.dumps(json.loads(index.read_text()) | {"_class_name": class_name}))

    def encoded(self, built, cache, folder, **options):
        """Against a copy of Chroma's own cache."""
        root = built("chroma")[1].parent
        shutil.copytree(root / "out", cache, dirs_exist_ok=True)
        wanted = encoders.from_pipeline(folder, precision="fp32", dtype="fp32", **options)
        return prebake.build(root / "src", cache, encoders=wanted, size=64).encoded

    def test_the_denoiser_tells_where_the_index_is_wrong_or_absent(self, built, cache, chroma):
        self.rename(chroma, "FluxPipeline")
        assert self.encoded(built, cache, chroma) == {"latents": 0, "text": 0}
        (chroma / "model_index.json").unlink()
        assert self.encoded(built, cache, chroma) == {"latents": 0, "text": 0}

    def test_a_family_may_be_named_but_not_against_the_pipeline(self, built, cache, chroma):
        self.rename(chroma, "SomeonesPipeline")
        assert self.encoded(built, cache, chroma, family="Chroma") == {"latents": 0, "text": 0}
        with pytest.raises(InputError, match="is of the family chroma, not flux"):
            encoders.from_pipeline(chroma, family="flux")
        with pytest.raises(InputError, match=r"'chrome' is not a known family.*sdxl.*z-image"):
            encoders.from_pipeline(chroma, family="chrome")
