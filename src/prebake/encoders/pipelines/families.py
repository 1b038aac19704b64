"""The families of diffusion pipelines that prebake knows, and what sets each apart."""

from dataclasses import replace

from prebake.encoders.pipelines import calls, conditions, seeing
from prebake.encoders.pipelines.rules import Config, FamilyRule, ReferenceRule, TextRule
from prebake.encoders.vaes import VaeRule
from prebake.media import references
from prebake.media.sizing import Size


def _classes(stem: str, *siblings: str) -> tuple[str, ...]:
    """The family's plain pipeline, and those that differ from it only in how they sample."""
    return tuple(f"{stem}{sibling}Pipeline" for sibling in ("", *siblings))


def _cogvideox_size(denoiser: Config, factor: int) -> Size:
    return denoiser.get("sample_width", 90) * factor, denoiser.get("sample_height", 60) * factor


def _hunyuan_video_15_size(denoiser: Config, factor: int) -> Size:
    """16:9, with the area of a square whose side the denoiser states."""
    side = denoiser.get("target_size", 640)
    return round(side * 4 / 3 / factor) * factor, round(side * 3 / 4 / factor) * factor


def _with_ernies_epsilon(rule: VaeRule, vae: Config) -> VaeRule:
    """The pipeline adds 1e-5 to the variances, whatever the VAE's config says."""
    variances = [scale**-2 - vae.get("batch_norm_eps", 1e-4) for scale in rule.scale]
    return replace(rule, scale=[(variance + 1e-5) ** -0.5 for variance in variances])


# Wan 2.1 and 2.2.
_WAN = FamilyRule(
    name="wan",
    repository="Wan-AI/Wan2.1-T2V-14B-Diffusers",
    pipeline="WanPipeline",  # image-to-video has a copy of the same text code, but one that fails without ftfy
    classes=(*_classes("Wan", "VideoToVideo", "Modular"), "Wan22ModularPipeline"),
    text=TextRule(returns=("text",), padding="zeros", pad_to_longest=True, cleaners=("ftfy",)),
    patch=2,
    size=lambda denoiser, factor: (832, 480),
    frames=81,
)
# T5 is given no mask, so its padding can go only after it has run.
_LTX = FamilyRule(
    name="ltx",
    repository="Lightricks/LTX-Video",
    pipeline="LTXPipeline",
    classes=_classes("LTX", "Modular"),
    text=TextRule(returns=("text", "text_mask"), padding="masked"),
    size=lambda denoiser, factor: (704, 512),
    frames=161,
)
# Qwen2.5-VL's rows after a template, and ByT5's of the words in quotes.
_HUNYUAN_VIDEO_15 = FamilyRule(
    name="hunyuan-video-1.5",
    repository="hunyuanvideo-community/HunyuanVideo-1.5-Diffusers-480p_t2v",
    pipeline="HunyuanVideo15Pipeline",
    classes=_classes("HunyuanVideo15", "Modular"),
    text=TextRule(
        returns=("text", "text_mask", "text_2", "text_2_mask"),
        padding="masked",
        pad_to_longest=True,
        attributes=(
            "system_message",
            "prompt_template_encode_start_idx",
            "tokenizer_max_length",
            "tokenizer_2_max_length",
        ),
        options={"max_sequence_length": None},
        call=calls.hunyuan_video_15,
        stand_ins={"vae": calls.VaeStandIn()},
        reads=-3,
    ),
    size=_hunyuan_video_15_size,
    frames=121,
)
# Three layers of a language model, side by side. The VAE's rule does the folding.
_FLUX2_TEXT = TextRule(returns=("text",), attributes=("system_message",), reads="text_encoder_out_layers")
_FLUX2_REFERENCES = ReferenceRule(size=references.flux2, needs_one=False)
# T5's rows, padding and all, and CLIP's pooled vector.
_FLUX = FamilyRule(
    name="flux",
    repository="black-forest-labs/FLUX.1-dev",
    pipeline="FluxPipeline",
    classes=_classes("Flux", "Img2Img", "Modular"),
    denoiser="FluxTransformer2DModel",
    text=TextRule(returns=("text", "text_pooled")),
    patch=2,
    offset="shift_factor",
)
# Qwen2.5-VL's rows of the references and the caption, after a template.
_QWEN_EDIT = FamilyRule(
    name="qwen-image-edit",
    repository="Qwen/Qwen-Image-Edit",
    pipeline="QwenImageEditPipeline",
    classes=_classes("QwenImageEdit", "Modular"),
    based_on="qwen-image",
    text=TextRule(
        returns=("text", "text_mask"),
        padding="masked",
        attributes=("prompt_template_encode", "prompt_template_encode_start_idx"),
        call=seeing.qwen_edit,
    ),
    patch=2,
    references=ReferenceRule(size=references.qwen_edit, most=1, seen=True),
)
_PIXART_TEXT = TextRule(returns=("text", "text_mask"), padding="masked", pad_to_longest=True, cleaners=("bs4", "ftfy"))

# Of several with one name, the first is meant unless a pipeline's class says otherwise.
FAMILIES = (
    # Stable Diffusion 1 and 2.
    FamilyRule(
        name="sd",
        repository="stable-diffusion-v1-5/stable-diffusion-v1-5",
        pipeline="StableDiffusionPipeline",
        classes=(
            *_classes("StableDiffusion", "Img2Img", "PAG", "PAGImg2Img"),
            *_classes("LatentConsistencyModel", "Img2Img"),
        ),
        text=None,
    ),
    # The second-last layers of two CLIPs, side by side.
    FamilyRule(
        name="sdxl",
        repository="stabilityai/stable-diffusion-xl-base-1.0",
        pipeline="StableDiffusionXLPipeline",
        classes=_classes("StableDiffusionXL", "Img2Img", "PAG", "PAGImg2Img", "Modular"),
        text=TextRule(returns=("text", "", "text_pooled"), call=calls.sdxl, chunks=True),
        offset="latents_mean",
    ),
    # Two CLIPs' rows, and then T5's.
    FamilyRule(
        name="sd3",
        repository="stabilityai/stable-diffusion-3.5-medium",
        pipeline="StableDiffusion3Pipeline",
        classes=_classes("StableDiffusion3", "Img2Img", "PAG", "PAGImg2Img", "Modular"),
        denoiser="SD3Transformer2DModel",
        text=TextRule(
            returns=("text", "", "text_pooled"),
            denoiser_keys=("joint_attention_dim",),
            adjust=calls.give_sd3_its_text_width,
            optional=("text_encoder_3",),
            unprojected=("text_encoder",),
        ),
        patch=2,
        offset="shift_factor",
    ),
    _FLUX,
    replace(
        _FLUX,
        name="kontext",
        repository="black-forest-labs/FLUX.1-Kontext-dev",
        classes=_classes("FluxKontext", "Modular"),
        denoiser=None,
        based_on="flux",
        references=ReferenceRule(size=references.kontext, most=1),
    ),
    # T5 is given a mask, and the denoiser's has one row more.
    FamilyRule(
        name="chroma",
        repository="lodestones/Chroma1-HD",
        pipeline="ChromaPipeline",
        classes=_classes("Chroma", "Img2Img"),
        denoiser="ChromaTransformer2DModel",
        text=TextRule(returns=("text", "", "text_mask"), padding="masked", pad_to_longest=True),
        patch=2,
        offset="shift_factor",
    ),
    FamilyRule(
        name="flux2",
        repository="black-forest-labs/FLUX.2-dev",
        pipeline="Flux2Pipeline",
        classes=_classes("Flux2", "Modular"),
        text=_FLUX2_TEXT,
        references=_FLUX2_REFERENCES,
    ),
    FamilyRule(
        name="klein",
        repository="black-forest-labs/FLUX.2-klein-base-4B",
        pipeline="Flux2KleinPipeline",
        classes=_classes("Flux2Klein", "KV", "Modular", "BaseModular"),
        text=_FLUX2_TEXT,
        references=_FLUX2_REFERENCES,
    ),
    FamilyRule(
        name="pixart-alpha",
        repository="PixArt-alpha/PixArt-XL-2-1024-MS",
        pipeline="PixArtAlphaPipeline",
        classes=_classes("PixArtAlpha"),
        text=_PIXART_TEXT,
        patch=2,
    ),
    FamilyRule(
        name="pixart-sigma",
        repository="PixArt-alpha/PixArt-Sigma-XL-2-1024-MS",
        pipeline="PixArtSigmaPipeline",
        classes=_classes("PixArtSigma", "PAG"),
        text=_PIXART_TEXT,
        patch=2,
    ),
    # Gemma reads an instruction before each caption, but not before the unconditional one.
    FamilyRule(
        name="sana",
        repository="Efficient-Large-Model/Sana_1600M_1024px_diffusers",
        pipeline="SanaPipeline",
        classes=_classes("Sana", "PAG", "Sprint", "SprintImg2Img"),
        denoiser="SanaTransformer2DModel",
        text=TextRule(
            returns=("text", "text_mask"),
            padding="masked",
            cleaners=("bs4", "ftfy"),
            empty=calls.sana_without_instruction,
        ),
    ),
    FamilyRule(
        name="qwen-image",
        repository="Qwen/Qwen-Image",
        pipeline="QwenImagePipeline",
        classes=_classes("QwenImage", "Img2Img", "Modular"),
        denoiser="QwenImageTransformer2DModel",
        text=TextRule(
            returns=("text", "text_mask"),
            padding="masked",
            attributes=("prompt_template_encode", "prompt_template_encode_start_idx", "tokenizer_max_length"),
            adjust=calls.truncate_qwens_tokens,
        ),
        patch=2,
    ),
    _QWEN_EDIT,
    replace(
        _QWEN_EDIT,
        name="qwen-image-edit-plus",
        repository="Qwen/Qwen-Image-Edit-2509",
        pipeline="QwenImageEditPlusPipeline",
        classes=_classes("QwenImageEditPlus", "Modular"),
        references=ReferenceRule(size=references.qwen_edit, seen=True, seen_area=384 * 384),
    ),
    # Qwen3's rows, with those of its chat template.
    FamilyRule(
        name="z-image",
        repository="Tongyi-MAI/Z-Image-Turbo",
        pipeline="ZImagePipeline",
        classes=_classes("ZImage", "Img2Img", "Modular"),
        denoiser="ZImageTransformer2DModel",
        text=TextRule(returns=("text",), padding="masked", pad_to_longest=True, reads=-2),
        patch=2,
        offset="shift_factor",
    ),
    # Twelve layers of Qwen3-VL for each token.
    FamilyRule(
        name="krea2",
        repository="krea/Krea-2-Raw",
        pipeline="Krea2Pipeline",
        classes=_classes("Krea2", "Modular", "TurboModular"),
        denoiser="Krea2Transformer2DModel",
        text=TextRule(
            returns=("text",),
            padding="masked",
            pad_to_longest=True,
            attributes=(
                "text_encoder_select_layers",
                "prompt_template_encode_prefix",
                "prompt_template_encode_suffix",
                "prompt_template_encode_start_idx",
                "prompt_template_encode_num_suffix_tokens",
            ),
            call=calls.krea2,
            reads="text_encoder_select_layers",
        ),
        patch=2,
    ),
    # Qwen3's rows and T5's token ids. The conditioner that joins them is trained with the denoiser.
    FamilyRule(
        name="anima",
        repository="circlestone-labs/Anima-Base-v1.0-Diffusers",
        pipeline="AnimaModularPipeline",
        classes=("AnimaModularPipeline",),
        text=TextRule(
            returns=("text", "text_mask", "text_ids", "text_ids_mask"),
            padding="masked",
            options={"max_sequence_length": 512},
            call=calls.anima,
            has_pipeline=False,
            tokenizers=("t5_tokenizer",),
        ),
        patch=2,
    ),
    # Thirteen layers of Qwen3-VL, interleaved. Flux2's VAE, with the channels in another order.
    FamilyRule(
        name="ideogram4",
        repository="ideogram-ai/ideogram-4-nf4-diffusers",
        pipeline="Ideogram4Pipeline",
        classes=_classes("Ideogram4", "Modular"),
        denoiser="Ideogram4Transformer2DModel",
        text=TextRule(
            returns=("text",), padding="masked", call=calls.ideogram4, empty=calls.ideogram4_without_text, states=13
        ),
        size=lambda denoiser, factor: (2048, 2048),
        latents=lambda rule, vae: replace(rule, channel_last=True),
    ),
    FamilyRule(
        name="ernie-image",
        repository="baidu/ERNIE-Image",
        pipeline="ErnieImagePipeline",
        classes=_classes("ErnieImage", "Modular"),
        denoiser="ErnieImageTransformer2DModel",
        text=TextRule(
            returns=("text",), padding="masked", options={"max_sequence_length": None}, call=calls.ernie_image, reads=-2
        ),
        latents=_with_ernies_epsilon,
    ),
    # Gemma reads a system prompt before each caption, but not before the unconditional one.
    FamilyRule(
        name="lumina2",
        repository="Alpha-VLLM/Lumina-Image-2.0",
        pipeline="Lumina2Pipeline",
        classes=_classes("Lumina2"),
        denoiser="Lumina2Transformer2DModel",
        text=TextRule(
            returns=("text", "text_mask"),
            padding="masked",
            pad_to_longest=True,
            attributes=("system_prompt",),
            empty=calls.lumina2_negative,
            reads=-2,
        ),
        patch=2,
        offset="shift_factor",
    ),
    # T5's rows, every layer of Llama, and two CLIPs' pooled vectors. The denoiser is given no mask.
    FamilyRule(
        name="hidream",
        repository="HiDream-ai/HiDream-I1-Full",
        pipeline="HiDreamImagePipeline",
        classes=_classes("HiDreamImage"),
        denoiser="HiDreamImageTransformer2DModel",
        text=TextRule(returns=("text", "text_llama", "text_pooled"), call=calls.hidream, states=33),
        patch=2,
        offset="shift_factor",
        elsewhere=dict.fromkeys(("text_encoder_4", "tokenizer_4"), "meta-llama/Llama-3.1-8B-Instruct"),
    ),
    _WAN,
    replace(_WAN, classes=("WanImageToVideoPipeline",), conditions=conditions.wan),
    _LTX,
    # From 0.9.5 on, T5 is given a mask, and more tokens.
    replace(_LTX, pipeline="LTXConditionPipeline", classes=("LTXConditionPipeline",)),
    # Llama's rows after a template, and CLIP's pooled vector.
    FamilyRule(
        name="hunyuan-video",
        repository="hunyuanvideo-community/HunyuanVideo",
        pipeline="HunyuanVideoPipeline",
        classes=_classes("HunyuanVideo"),
        text=TextRule(returns=("text", "text_pooled", "text_mask"), padding="masked", pad_to_longest=True, reads=-3),
        patch=2,
        size=lambda denoiser, factor: (1280, 720),
        frames=129,
    ),
    _HUNYUAN_VIDEO_15,
    replace(_HUNYUAN_VIDEO_15, classes=("HunyuanVideo15ImageToVideoPipeline",), conditions=conditions.hunyuan_video_15),
    # Its denoiser wants frames before channels, so a trainer transposes the latents' first two axes.
    FamilyRule(
        name="cogvideox",
        repository="THUDM/CogVideoX-5b",
        pipeline="CogVideoXPipeline",
        classes=_classes("CogVideoX", "VideoToVideo"),
        text=TextRule(returns=("text",)),
        patch=2,
        size=_cogvideox_size,
        frames=49,
    ),
)
