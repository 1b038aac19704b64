"""Tiny pipelines of the edit families, which can all generate."""

from functools import partial

import diffusers
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from support import pipelines, versions
from support.models import WORDS, t5, vae
from support.pipelines import HEADS, LANGUAGE, causal_vae, clips, flow, words

_SPECIAL = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]


class QwenProcessor(transformers.ProcessorMixin):
    """Qwen2VLProcessor needs torchvision for its videos. For pictures it does this."""

    def __init__(self, image_processor, tokenizer):
        self.image_processor, self.tokenizer = image_processor, tokenizer

    def __call__(self, text, images, **options):
        seen = self.image_processor(images=images, return_tensors="pt")
        counts = iter((seen["image_grid_thw"].prod(1) // self.image_processor.merge_size**2).tolist())
        expanded = []
        for first, *others in (own.split("<|image_pad|>") for own in text):
            expanded.append(first + "".join("<|image_pad|>" * next(counts) + rest for rest in others))
        return transformers.BatchFeature({**self.tokenizer(expanded, **options), **seen})

    def save_pretrained(self, folder, **_):
        self.image_processor.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)


def _qwen_tokenizer():
    names = ["<pad>", "</s>", "<unk>", "Picture", *WORDS, *_SPECIAL]
    backend = Tokenizer(models.WordLevel({name: number for number, name in enumerate(names)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", unk_token="<unk>")
    tokenizer.add_tokens(_SPECIAL, special_tokens=True)
    return tokenizer


def qwen_edit(kind, tokenizer=None):
    tokenizer = tokenizer or _qwen_tokenizer()
    marks = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    ids = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(f"<|{mark}|>") for name, mark in marks.items()}
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e2}
    text = {**LANGUAGE, "rope_parameters": rope, "bos_token_id": 3, "eos_token_id": 1, "initializer_range": 0.3}
    text["vocab_size"] = len(tokenizer)
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision | {"initializer_range": 0.1}, **ids)
    pictures = versions.image_processor("Qwen2VL")(size={"shortest_edge": 3136, "longest_edge": 12845056})
    return getattr(diffusers, kind)(
        scheduler=flow(),
        vae=causal_vae("AutoencoderKLQwenImage"),
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(config),
        tokenizer=tokenizer,
        processor=QwenProcessor(pictures, tokenizer),
        transformer=diffusers.QwenImageTransformer2DModel(
            **HEADS, attention_head_dim=8, joint_attention_dim=16, axes_dims_rope=(2, 2, 4)
        ),
    )


def kontext():
    sizes = {"attention_head_dim": 8, "joint_attention_dim": 64, "pooled_projection_dim": 16, "in_channels": 16}
    denoiser = diffusers.FluxTransformer2DModel(**HEADS, **sizes, num_single_layers=1, axes_dims_rope=(4, 2, 2))
    return diffusers.FluxKontextPipeline(flow(), vae(), **clips(""), **words(t5(), "_2"), transformer=denoiser)


def flux2(make):
    pipeline = make()
    sizes = {"attention_head_dim": 8, "joint_attention_dim": 48, "in_channels": 8, "timestep_guidance_channels": 8}
    pipeline.register_modules(
        transformer=diffusers.Flux2Transformer2DModel(
            **HEADS, **sizes, num_single_layers=1, axes_dims_rope=(2, 2, 2, 2), guidance_embeds=make is pipelines.flux2
        )
    )
    return pipeline


MAKERS = {
    "kontext": kontext,
    "flux2": lambda: flux2(pipelines.flux2),
    "klein": lambda: flux2(pipelines.klein),
    "qwen-image-edit": partial(qwen_edit, "QwenImageEditPipeline"),
    "qwen-image-edit-plus": partial(qwen_edit, "QwenImageEditPlusPipeline"),
}


def make(family, **options):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        pipeline = MAKERS[family](**options)
    for part in pipeline.components.values():
        if isinstance(part, torch.nn.Module):
            part.eval()
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def give_pictures_their_positions(model):
    """What the pipelines do under transformers 4, and fail to under 5."""

    def add_types(module, arguments, options):
        types = (options["input_ids"] == model.config.image_token_id).int()
        return arguments, {"mm_token_type_ids": types, **options}

    return model.register_forward_pre_hook(add_types, with_kwargs=True)
