"""For the families whose `encode_prompt` cannot just be called, or gives more than should be stored."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch

from prebake.encoders import chunks
from prebake.encoders.pipelines.components import Components
from prebake.encoders.pipelines.prompting import encode_prompt
from prebake.encoders.pipelines.rules import Config
from prebake.errors import InputError, import_extra


def sdxl(pipeline: Any, captions: list[str], *, device: torch.device, **options: Any) -> Sequence[Any]:
    """The pipeline knows of no length but CLIP's own."""
    if not (length := options.get("max_sequence_length")):
        return encode_prompt(pipeline, captions, device=device, **options)
    states = []
    for suffix in ("", "_2"):
        tokenizer, model = getattr(pipeline, f"tokenizer{suffix}"), getattr(pipeline, f"text_encoder{suffix}")
        if model is not None:  # the refiner has only the second
            rows = tokenizer(captions, truncation=True, max_length=length)["input_ids"]
            ids = chunks.in_chunks(rows, tokenizer, length, tokenizer.model_max_length)
            result = model(ids.to(device), output_hidden_states=True)
            states.append(chunks.joined(result.hidden_states[-2 - (options["clip_skip"] or 0)], len(captions)))
    return torch.cat(states, dim=-1), None, chunks.of_first_chunks(result.text_embeds, len(captions))


def give_sd3_its_text_width(pipeline: Any, components: Components, options: Config) -> None:
    """Without T5, the pipeline asks the denoiser how wide its zeros should be."""
    width = components.denoiser.get("joint_attention_dim", 4096)
    vars(pipeline)["transformer"] = SimpleNamespace(config=SimpleNamespace(joint_attention_dim=width))


def truncate_qwens_tokens(pipeline: Any, components: Components, options: Config) -> None:
    """The model is causal, so cutting the tokens equals cutting the result, and shows which captions were cut."""
    pipeline.tokenizer_max_length = min(pipeline.tokenizer_max_length, options["max_sequence_length"])


def sana_without_instruction(pipeline: Any, captions: list[str], **options: Any) -> Sequence[Any]:
    options["complex_human_instruction"] = None
    return encode_prompt(pipeline, captions, **options)


def lumina2_negative(pipeline: Any, captions: list[str], **options: Any) -> Sequence[Any]:
    """The negative prompt has no system prompt before it."""
    return encode_prompt(pipeline, captions, **options, do_classifier_free_guidance=True)[2:]


def krea2(pipeline: Any, captions: list[str], **options: Any) -> Sequence[Any]:
    """Its padding lies between the caption and the end of the template."""
    texts, masks = encode_prompt(pipeline, captions, **options)
    return ([text[mask] for text, mask in zip(texts, masks, strict=True)],)


def ernie_image(pipeline: Any, captions: list[str], *, device: torch.device, **options: Any) -> Sequence[Any]:
    if length := options["max_sequence_length"]:
        pipeline.tokenizer.model_max_length = length
    return (pipeline.encode_prompt(captions, device),)


def hidream(pipeline: Any, captions: list[str], **options: Any) -> Sequence[Any]:
    """Llama's states come with the layer before the batch."""
    t5, _, llama, _, pooled, _ = encode_prompt(pipeline, captions, **options)
    return t5, llama.transpose(0, 1), pooled


def hunyuan_video_15(pipeline: Any, captions: list[str], *, device: torch.device, **options: Any) -> Sequence[Any]:
    if length := options["max_sequence_length"]:
        pipeline.tokenizer_max_length = length
    return tuple(pipeline.encode_prompt(captions, device, batch_size=len(captions)))


class VaeStandIn:
    """HunyuanVideo 1.5's constructor looks at its VAE even when that is None."""

    temporal_compression_ratio = spatial_compression_ratio = 1
    config = SimpleNamespace(latent_channels=1)


def anima(components: Any, captions: list[str], **options: Any) -> Sequence[Any]:
    step = import_extra("diffusers.modular_pipelines.anima.encoders", "models").AnimaTextEncoderStep
    found = step.encode_prompt(components, captions, prepare_unconditional_embeds=False, **options)
    names = ("qwen_prompt_embeds", "qwen_attention_mask", "t5_input_ids", "t5_attention_mask")
    return [found[name] for name in names]


def ideogram4(pipeline: Any, captions: list[str], *, device: torch.device, max_sequence_length: int) -> Sequence[Any]:
    """For the least picture and the least padding, since both are only zeros: a gigabyte of them by default."""
    fitted = [_fit_ideogram4s_caption(pipeline.tokenizer, caption, max_sequence_length) for caption in captions]
    longest = max(length for _, length in fitted)
    texts = pipeline.encode_prompt([caption for caption, _ in fitted], 1, 1, longest, device)[0]
    return ([text[longest - length : longest] for text, (_, length) in zip(texts, fitted, strict=True)],)


def _fit_ideogram4s_caption(tokenizer: Any, caption: str, limit: int) -> tuple[str, int]:
    """As much of it as fits, and its tokens with the template's. The pipeline itself raises on a long one."""

    def templated(text: str) -> str:
        messages = [{"role": "user", "content": [{"type": "text", "text": text}]}]
        return str(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))

    def length(text: str) -> int:
        return len(tokenizer(templated(text), add_special_tokens=False)["input_ids"])

    tokenizer(templated(caption), truncation=True, max_length=limit)  # so that the build is told of a cut
    while (excess := length(caption) - limit) > 0:
        if not caption:
            raise InputError(f"max_length is {limit}, but Ideogram 4's template alone has {limit + excess} tokens.")
        spans = tokenizer(caption, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
        caption = caption[: spans[-excess][0]] if excess < len(spans) else ""
    return caption, length(caption)


def ideogram4_without_text(pipeline: Any, captions: list[str], **options: Any) -> Sequence[Any]:
    """Its unconditional denoiser is given no tokens at all."""
    (texts,) = ideogram4(pipeline, captions, **options)
    return ([text[:0] for text in texts],)
