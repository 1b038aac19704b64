"""A tiny pipeline that can generate, and a cache for it, for each family that `prebake.denoisers` calls."""

import sys
from functools import partial
from typing import NamedTuple

import diffusers
import torch
from PIL import Image

import prebake
from prebake import encoders, sources
from support import edit_pipelines, models, pipelines, recent_pipelines
from support.files import noise, put
from support.videos import film

CAPTIONS = ["a cat", "the big red dog runs on the mat"]
SIZE = (96, 64)
FRAMES = 5
_ATTENDING = {
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
}


def _with(pipeline, **parts):
    pipeline.register_modules(**parts)
    return pipeline


def _dynamic():
    return diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)


def sd(prediction_type="epsilon", **options):
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False, prediction_type=prediction_type)
    return _with(models.stable_diffusion(), unet=models.unet(**_ATTENDING, **options), scheduler=scheduler)


def sdxl():
    sizes = {"addition_time_embed_dim": 4, "projection_class_embeddings_input_dim": 32, "cross_attention_dim": 40}
    unet = models.unet(**_ATTENDING, **sizes, addition_embed_type="text_time", use_linear_projection=True)
    wider = models.clip_text(1, projected=True, hidden_size=24)  # diffusers tells a file's CLIPs apart by their widths
    return _with(pipelines.sdxl(), unet=unet, text_encoder_2=wider, scheduler=diffusers.EulerDiscreteScheduler())


def sd3():
    pipeline = pipelines.sd3()
    denoiser = diffusers.SD3Transformer2DModel.from_config(pipeline.transformer.config, out_channels=4)
    return _with(pipeline, transformer=denoiser, scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0))


def flux(base):
    config = edit_pipelines.kontext().transformer.config
    denoiser = diffusers.FluxTransformer2DModel.from_config(config, guidance_embeds=True)
    return _with(base(), transformer=denoiser, scheduler=_dynamic())


def wan(*arguments, **options):
    scheduler = diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
    )
    return _with(pipelines.wan(*arguments, **options), scheduler=scheduler)


MAKERS = {
    "sd": sd,
    "sd v": partial(sd, "v_prediction"),
    "sdxl": sdxl,
    "sd3": sd3,
    "flux": partial(flux, pipelines.flux),
    "kontext": partial(flux, edit_pipelines.kontext),
    "chroma": recent_pipelines.chroma,
    "flux2": lambda: _with(edit_pipelines.MAKERS["flux2"](), scheduler=_dynamic()),
    "klein": edit_pipelines.MAKERS["klein"],
    "qwen-image": pipelines.qwen,
    "qwen-image-edit": edit_pipelines.MAKERS["qwen-image-edit"],
    "qwen-image-edit-plus": edit_pipelines.MAKERS["qwen-image-edit-plus"],
    "z-image": recent_pipelines.z_image,
    "krea2": recent_pipelines.krea2,
    "wan": wan,
    "wan i2v": partial(wan, "WanImageToVideoPipeline"),
    "wan 5b i2v": partial(wan, "WanImageToVideoPipeline", expand_timesteps=True),
}
REFERENCES = {"kontext": 1, "klein": 2, "qwen-image-edit": 1, "qwen-image-edit-plus": 2}
_REFERENCE_SIZES = [(64, 64), (64, 128)]


def denoiser_of(pipeline):
    return pipeline.unet if "unet" in pipeline.components else pipeline.transformer


def make(maker):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        pipeline = maker()
        for part in pipeline.components.values():
            if isinstance(part, torch.nn.Module):
                part.eval()
        # Gates and last layers start at zero, behind which any input would give the same output.
        for weight in denoiser_of(pipeline).parameters():
            if not weight.any():
                torch.nn.init.normal_(weight, std=0.3)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def smooth(seed, size):
    return Image.fromarray(noise(seed, (12, 12))).resize(size, Image.Resampling.BICUBIC)


class Built(NamedTuple):
    family: str
    pipeline: object
    root: object  # has `cache`, and `model` with no text encoder's weights

    @property
    def references(self):
        return [smooth(9 + number, _REFERENCE_SIZES[number]) for number in range(REFERENCES.get(self.family, 0))]

    def generate(self, patch, pipeline=None, **options):
        """At the cache's sizes, and otherwise with the pipeline's defaults. Gives the last latents."""
        pipeline = pipeline or self.pipeline
        options = {"prompt": CAPTIONS[1], "width": SIZE[0], "height": SIZE[1], "num_inference_steps": 2} | options
        if references := self.references:
            options["image"] = references if len(references) > 1 else references[0]
        if self.family == "kontext":
            options |= {"max_area": SIZE[0] * SIZE[1], "_auto_resize": False}
        if self.family.startswith("wan"):
            options["num_frames"] = FRAMES
        if "i2v" in self.family:
            patch.setattr(sys.modules[type(pipeline).__module__], "basic_clean", str)  # which fails without ftfy
            pixels = prebake.open(self.root / "cache")[1]["pixels"]
            options["image"] = Image.fromarray(pixels[:, 0].permute(1, 2, 0).numpy())
        if "edit" in self.family:
            _keep_reference_sizes(pipeline, patch)
        with torch.no_grad():
            return pipeline(output_type="latent", generator=torch.Generator().manual_seed(0), **options)[0]


def _keep_reference_sizes(pipeline, patch):
    """Qwen's pipelines would enlarge each to a megapixel, which takes seconds."""
    module = sys.modules[type(pipeline).__module__]
    usual = module.calculate_dimensions

    def sizes(area, ratio):
        return usual(64 * 64 / ratio if area == 1024 * 1024 else area, ratio)

    patch.setattr(module, "calculate_dimensions", sizes)


def build(family, root):
    built = Built(family, make(MAKERS[family]), root)
    for row, caption in enumerate(CAPTIONS):
        path = root / "src" / f"{row}.{'mp4' if family.startswith('wan') else 'png'}"
        if family.startswith("wan"):
            film(path, [noise(row + step, SIZE) for step in range(FRAMES)])
        else:
            put(path, smooth(row, SIZE))
        path.with_suffix(".txt").write_text(caption)
        for number, reference in enumerate(built.references):
            put(root / "references" / f"{row}_{number}.png", reference)
    options = {"reference_size": "own"} if built.references else {}
    if family.startswith("wan"):
        options["clips"] = prebake.Clips(FRAMES)
    if "edit" not in family:
        options["prompts"] = CAPTIONS[1:]
    source = sources.Folder(root / "src", references=root / "references" if built.references else None)
    chosen = [*encoders.from_pipeline(built.pipeline, dtype="fp32", precision="fp32"), encoders.Pixels()]
    prebake.build(source, root / "cache", encoders=chosen, size=SIZE, **options)
    built.pipeline.save_pretrained(root / "model")
    for weights in root.glob("model/*_encoder*/*.safetensors"):
        weights.unlink()
    return built
