"""Every family's export, against its pipeline's own VAE and `encode_prompt`. No trainer checks these values."""

import pytest
import torch
from PIL import Image
from support import edit_pipelines, exports
from support.exports import CAPTIONS, CASES
from support.files import assert_same, fill
from torch.nn import functional

import prebake
from prebake.compat.exporters import export_cache

pytestmark = pytest.mark.filterwarnings("ignore:`FluxPosEmbed` is deprecated")  # diffusers' Chroma uses it

RAW = {"z-image", "hunyuan-video", "hunyuan-video-1.5", "sd", "sdxl", "sd3"}
# The tag in a file's name, the script, and flags that must be given.
EXPECTED = {
    "qwen-image": ("qi", "qwen_image_train_network.py", "--model_version original"),
    "qwen-image-edit": ("qie", "qwen_image_train_network.py", "--model_version edit"),
    "qwen-image-edit-plus": ("qie", "qwen_image_train_network.py", "--model_version edit-2509"),
    "z-image": ("zi", "zimage_train_network.py", "networks.lora_zimage"),
    "flux2": ("f2d", "flux_2_train_network.py", "--model_version dev"),
    "klein": ("f2k4b", "flux_2_train_network.py", "--model_version klein-base-4b"),
    "kontext": ("fk", "flux_kontext_train_network.py", "networks.lora_flux"),
    "krea2": ("kr2", "krea2_train_network.py", "networks.lora_krea2"),
    "wan": ("wan", "wan_train_network.py", "--task t2v-14B"),
    "wan i2v": ("wan", "wan_train_network.py", "--task i2v-14B"),
    "wan 2.2-i2v": ("wan", "wan_train_network.py", "--task i2v-A14B"),
    "hunyuan-video": ("hv", "hv_train_network.py", "networks.lora"),
    "hunyuan-video-1.5": ("hv15", "hv_1_5_train_network.py", "--task t2v"),
    "hunyuan-video-1.5 i2v": ("hv15", "hv_1_5_train_network.py", "--task i2v"),
    "sd": ("sd", "train_network.py", "--cache_latents_to_disk"),
    "sdxl": ("sdxl", "sdxl_train_network.py", "--cache_text_encoder_outputs_to_disk --network_train_unet_only"),
    "sd3": ("sd3", "sd3_train_network.py", "--t5xxl_max_token_length 256"),
    "flux": ("flux", "flux_train_network.py", "--t5xxl_max_token_length 512"),
    "chroma": ("flux", "flux_train_network.py", "--model_type chroma --apply_t5_attn_mask"),
    "lumina2": ("lumina", "lumina_train_network.py", "--gemma2_max_token_length 256"),
    "anima": ("anima", "anima_train_network.py", "networks.lora_anima"),
}


def raw(vae, frames):
    """z, as (C, F, H, W) for a VAE that takes clips and (C, H, W) for others."""
    pixels = torch.from_numpy(frames).permute(3, 0, 1, 2)[None] / 127.5 - 1
    takes_clips = type(vae).__name__ not in ("AutoencoderKL", "AutoencoderKLFlux2")
    return vae.encode(pixels if takes_clips else pixels[:, :, 0]).latent_dist.mean[0]


def normalised(vae, z):
    config = vae.config
    if hasattr(vae, "bn"):
        folded = functional.pixel_unshuffle(z, 2)
        deviation = (vae.bn.running_var + config.batch_norm_eps).sqrt()
        return (folded - vae.bn.running_mean[:, None, None]) / deviation[:, None, None]
    if "z_dim" in config:
        mean, deviation = (torch.tensor(own).view(-1, 1, 1, 1) for own in (config.latents_mean, config.latents_std))
        return (z - mean) / deviation
    return (z - (config.get("shift_factor") or 0)) * config.scaling_factor


def latents_of(family, pipeline, frames):
    z = raw(pipeline.vae, frames)
    other = normalised(pipeline.vae, z)
    assert z.shape != other.shape or not torch.allclose(z, other, atol=0.01), "the two must be told apart"
    return z if family in RAW else other


def musubi_latents(name, family, pipeline, id):
    frames = exports.frames_of(CASES[name], id)
    latents = latents_of(family, pipeline, frames)
    sides = {"flux2": "2x4", "klein": "2x4", "hunyuan-video-1.5": f"{latents.shape[1]}x2x4"}.get(family, "1x4x8")
    if family in ("wan", "hunyuan-video"):
        sides = f"{latents.shape[1]}x4x8"
    tensors = {f"latents_{sides}_float32": latents}
    for number, pixels in enumerate(exports.references_of(CASES[name], id)):
        key = "latents_control" if family == "kontext" else f"latents_control_{number}"
        tensors[f"{key}_{sides}_float32"] = latents_of(family, pipeline, pixels[None])
    first = Image.fromarray(frames[0])
    if name in ("wan i2v", "wan 2.2-i2v"):
        picture = pipeline.video_processor.preprocess(first, height=32, width=64)
        condition = pipeline.prepare_latents(picture, 1, 16, 32, 64, len(frames), torch.float32, "cpu")[1]
        tensors[f"latents_image_{sides}_float32"] = condition[0]
    if name == "wan i2v":
        tensors["clip_float32"] = pipeline.encode_image(first, "cpu")[0]
    if name == "hunyuan-video-1.5 i2v":
        condition = torch.zeros(5, *latents.shape[1:])
        condition[:4, :1], condition[4, 0] = raw(pipeline.vae, frames[:1]), 1
        tensors[f"latents_image_{sides}_float32"] = condition
        pixels = pipeline.feature_extractor(images=first, return_tensors="pt")["pixel_values"]
        tensors["siglip_float32"] = pipeline.image_encoder(pixels).last_hidden_state[0]
    return tensors


def real(states, mask):
    return states[0] if mask is None else states[0][mask[0].bool()]


def musubi_text(name, family, pipeline, id, row):
    caption = CAPTIONS[id]
    if family == "qwen-image-edit":
        pictures = [Image.fromarray(pixels) for pixels in exports.references_of(CASES[name], id)]
        with edit_pipelines.give_pictures_their_positions(pipeline.text_encoder):
            return {"varlen_vl_embed_float32": real(*pipeline.encode_prompt(caption, pictures, "cpu"))}
    if family == "qwen-image-edit-plus":
        # Its text sees the references at a size of its own, which tests/encoders checks against the pipeline.
        return {"varlen_vl_embed_float32": row["text"][row["text_mask"]]}
    if family in ("qwen-image", "krea2"):
        key = "varlen_vl_embed_float32" if family == "qwen-image" else "varlen_krea2_vl_embed_float32"
        return {key: real(*pipeline.encode_prompt(caption, device="cpu"))}
    if family == "z-image":
        return {"varlen_llm_embed_float32": pipeline.encode_prompt(caption, "cpu", False)[0][0]}
    if family in ("flux2", "klein"):
        return {"ctx_vec_float32": pipeline.encode_prompt(caption, "cpu")[0][0]}
    if family == "kontext":
        t5, pooled, _ = pipeline.encode_prompt(caption, device="cpu")
        return {"t5_vec_float32": t5[0], "clip_l_pooler_float32": pooled[0]}
    if family == "wan":
        tokens = pipeline.tokenizer(caption, return_tensors="pt")["input_ids"]
        return {"varlen_t5_float32": pipeline.text_encoder(tokens).last_hidden_state[0]}
    if family == "hunyuan-video":
        llama, pooled, mask = pipeline.encode_prompt(caption, device="cpu")
        assert mask.shape == (1, 256)
        return {"llm_float32": (llama * mask[..., None])[0], "llm_mask": mask[0].long(), "clipL_float32": pooled[0]}
    qwen, mask, byt5, byt5_mask = pipeline.encode_prompt(caption, "cpu")
    assert byt5_mask.any() == ('"' in caption)
    return {"varlen_vl_embed_float32": real(qwen, mask), "varlen_byt5_embed_float32": real(byt5, byt5_mask)}


def sd_scripts_latents(name, family, pipeline, id):
    width, height = CASES[name].size
    latents = latents_of(family, pipeline, exports.frames_of(CASES[name], id))
    arrays = {
        "latents": latents[:, 0] if family == "anima" else latents,
        "original_size": torch.tensor([width, height]),
        "crop_ltrb": torch.tensor([0, 0, width, height]),
    }
    return arrays if family in ("sd", "sdxl") else {f"{key}_4x8": values for key, values in arrays.items()}


def ones(length):
    return torch.ones(length, dtype=torch.int64)


def sd_scripts_text(name, family, pipeline, id, row):
    caption, no, yes = CAPTIONS[id], torch.tensor(False), torch.tensor(True)
    if family == "sd":
        return {}
    if family == "sdxl":
        states = []
        for suffix in ("", "_2"):
            tokenize = getattr(pipeline, f"tokenizer{suffix}")
            tokens = tokenize(caption, padding="max_length", truncation=True, return_tensors="pt")["input_ids"]
            states.append(getattr(pipeline, f"text_encoder{suffix}")(tokens, output_hidden_states=True))
        first, second = (state.hidden_states[-2][0] for state in states)
        return {"hidden_state1": first, "hidden_state2": second, "pool2": states[1].text_embeds[0]}
    if family == "sd3":
        text, _, pooled, _ = pipeline.encode_prompt(caption, None, None, "cpu", do_classifier_free_guidance=False)
        masks = {"clip_l_attn_mask": ones(24), "clip_g_attn_mask": ones(24), "t5_attn_mask": ones(256)}
        flags = {"apply_lg_attn_mask": no, "apply_t5_attn_mask": no}
        return {"lg_out": text[0, :24, :32], "t5_out": text[0, 24:], "lg_pooled": pooled[0], **masks, **flags}
    if family == "flux":
        t5, pooled, positions = pipeline.encode_prompt(caption, device="cpu")
        mask = {"t5_attn_mask": ones(512), "apply_t5_attn_mask": no}
        return {"l_pooled": pooled[0], "t5_out": t5[0], "txt_ids": positions, **mask}
    if family == "chroma":
        t5, positions, seen, *_ = pipeline.encode_prompt(caption, device="cpu", do_classifier_free_guidance=False)
        tokens = pipeline.tokenizer(caption, padding="max_length", max_length=512, return_tensors="pt")
        mask = {"t5_attn_mask": tokens["attention_mask"][0], "apply_t5_attn_mask": yes}
        return {"l_pooled": torch.zeros(768), "t5_out": (t5 * seen[..., None])[0], "txt_ids": positions, **mask}
    if family == "lumina2":
        gemma, mask, *_ = pipeline.encode_prompt(caption, False, device="cpu")
        return {"hidden_state": (gemma * mask[..., None])[0], "attention_mask": mask[0], "input_ids": 0 * ones(256)}
    qwen, t5 = (
        tokenize(caption, padding="max_length", max_length=512, return_tensors="pt")
        for tokenize in (pipeline.tokenizer, pipeline.t5_tokenizer)
    )
    states = pipeline.text_encoder(input_ids=qwen["input_ids"], attention_mask=qwen["attention_mask"])[0]
    return {
        "prompt_embeds": (states * qwen["attention_mask"][..., None])[0],
        "attn_mask": qwen["attention_mask"][0],
        "t5_input_ids": t5["input_ids"][0].int(),
        "t5_attn_mask": t5["attention_mask"][0].int(),
        "caption_dropout_rate": torch.tensor(0.0),
    }


@pytest.mark.parametrize("name", CASES)
def test_the_files_hold_what_the_trainer_would_have_encoded(name, tmp_path):
    case, family = CASES[name], name.split()[0]
    pipeline = case.make()
    cache = exports.build(case, pipeline, tmp_path)

    report = export_cache(cache, tmp_path / "out", to=case.to)

    tag, script, flags = EXPECTED[name]
    assert (report.family, report.rows, report.script.rpartition("/")[2]) == (family, 2, script)
    assert f" {flags} " in f" {' '.join(report.flags)} "
    # The tiny VAEs' constants are not the published ones, except for one that is its class's default.
    assert any("other constants" in note for note in report.notes) == (family in RAW - {"hunyuan-video"})
    items = exports.items_by_caption(tmp_path / "out", case.to)
    assert len(items) == 2
    latents, text = (musubi_latents, musubi_text) if case.to == "musubi" else (sd_scripts_latents, sd_scripts_text)
    for row in prebake.open(cache):
        item = items[CAPTIONS[row["id"]]]
        clip = "_00000-005" if case.frames and row["id"] == "a.png" else ""
        assert item.latents_path.stem.endswith(f"{clip}_{case.size[0]:04}x{case.size[1]:04}_{tag}")
        with torch.no_grad():
            assert_same(item.latents, latents(name, family, pipeline, row["id"]), rtol=1e-3, atol=1e-4)
            assert_same(item.text, text(name, family, pipeline, row["id"], row), rtol=1e-3, atol=1e-4)


def test_klein_9b_is_told_by_the_width_of_its_text(src, cache, tmp_path):
    fill(src, 1, (32, 32))
    prebake.build(src, cache, encoders=exports.klein_9b(), size=32, device="cpu")

    report = export_cache(cache, tmp_path / "out", to="musubi")

    (item,) = exports.musubi_items(tmp_path / "out")
    assert item.latents_path.name.endswith("_f2k9b.safetensors")
    assert report.flags[-2:] == ["--model_version", "klein-base-9b"]
