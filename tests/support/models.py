"""Tiny models of the real classes. No pretrained VAE or CLIP is needed to check that we call them rightly."""

import string

import torch

WORDS = [
    *("a", "the", "cat", "dog", "on", "mat", "red", "blue", "photo", "of", "sits", "runs", "big", "small", "and"),
    *map(str, range(30)),
]
SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def seeded(make, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return make().eval()


def vae(seed=0, **options):
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    config = {"block_out_channels": (8,) * 4, "norm_num_groups": 4, "sample_size": 64, **blocks}
    return seeded(lambda: AutoencoderKL(**config | {"scaling_factor": 0.7, "shift_factor": 0.1} | options), seed)


def narrow_vae():
    """Its posterior is as narrow as a trained one's, so that noise does not hide its mean."""
    model = vae()
    with torch.no_grad():
        model.quant_conv.bias[model.config.latent_channels :] -= 12
    return model


def clip_tokenizer(length=24):
    from transformers import CLIPTokenizer

    symbols = string.ascii_lowercase + string.digits + ".,"
    names = [*symbols, *(f"{each}</w>" for each in symbols), "<|startoftext|>", "<|endoftext|>"]
    return CLIPTokenizer(vocab={name: at for at, name in enumerate(names)}, merges=[], model_max_length=length)


def clip_text(seed=0, projected=False, length=24, **options):
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection

    ids = {"vocab_size": 78, "bos_token_id": 76, "eos_token_id": 77, "pad_token_id": 77}
    config = CLIPTextConfig(**SMALL | ids | options, max_position_embeddings=length, projection_dim=8)
    return seeded(lambda: (CLIPTextModelWithProjection if projected else CLIPTextModel)(config), seed)


def word_tokenizer(length=16, template="$A </s>", **options):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    names = ["<pad>", "</s>", "<unk>", "<s>", *WORDS]
    backend = Tokenizer(models.WordLevel({name: at for at, name in enumerate(names)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing(template, special_tokens=[("</s>", 1), ("<s>", 3)])
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, model_max_length=length, **special, **options)


def t5(seed=0, width=64, kind="T5"):
    import transformers

    sizes = {"vocab_size": 64, "d_model": width, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    config = getattr(transformers, f"{kind}Config")(**sizes)
    return seeded(lambda: getattr(transformers, f"{kind}EncoderModel")(config), seed)


def bert():
    from transformers import BertConfig, BertModel

    return seeded(lambda: BertModel(BertConfig(**SMALL, vocab_size=64, max_position_embeddings=32)))


def vision(kind):
    import transformers as library

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    makers = {
        "dinov2": lambda: library.Dinov2Model(library.Dinov2Config(**sizes)),
        "registers": lambda: library.Dinov2WithRegistersModel(library.Dinov2WithRegistersConfig(**sizes)),
        "vit": lambda: library.ViTModel(library.ViTConfig(**sizes, intermediate_size=32)),
        "clip-vision": lambda: library.CLIPVisionModel(library.CLIPVisionConfig(**sizes, intermediate_size=32)),
    }
    return seeded(makers[kind])


def unet(**options):
    from diffusers import UNet2DConditionModel

    config = {
        "sample_size": 4,
        "block_out_channels": (8, 8),
        "norm_num_groups": 4,
        "layers_per_block": 1,
        "down_block_types": ("DownBlock2D",) * 2,
        "up_block_types": ("UpBlock2D",) * 2,
        "cross_attention_dim": 16,
        "attention_head_dim": 2,
    }
    return seeded(lambda: UNet2DConditionModel(**config | options))


def stable_diffusion():
    from diffusers import DDIMScheduler, StableDiffusionPipeline

    return StableDiffusionPipeline(
        vae(shift_factor=None),
        clip_text(),
        clip_tokenizer(),
        unet(),
        DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def save(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


def save_all(root):
    save(root / "vae", vae())
    save(root / "clip", clip_text(), clip_tokenizer())
    save(root / "t5", t5(), word_tokenizer())
    save(root / "bert", bert(), word_tokenizer(template="<s> $A </s>"))
    for kind in ("dinov2", "registers", "vit", "clip-vision"):
        save(root / kind, vision(kind))
    save(root / "sd", stable_diffusion())
