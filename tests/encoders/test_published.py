"""Published configs and tokenizers, with shrunk networks. The ids that reach them are checked against `tokenizers`."""

import json
import shutil
import sys
from collections import defaultdict
from contextlib import contextmanager

import diffusers
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file
from support.files import put, rows
from support.models import seeded
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

import prebake
from prebake import encoders
from prebake.encoders.models.tokenizer import load_tokenizer
from prebake.errors import MissingExtraError

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
CAPTIONS = [
    "A Photo of NASA's X-15, (1967); it WON'T stall!",
    "Crème brûlée à São Paulo, cafe\u0301",
    "東京の夜景、고양이 ２匹 🐈👩\u200d🚀",
    "wide   gaps  and\ta tab",
    " ".join(f"Lamp number {number}," for number in range(300)),
]
# OpenAI's and Qwen's rules for cutting a text into words, which vocab.json and merges.txt do not hold.
CLIP_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_PAD = 151643
QWEN_PROMPT = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, spatial "
    "relationships of the objects and background:<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
WIDTHS = {"text_encoder": 8, "text_encoder_2": 16}  # by which their embeddings are told apart


def read(file):
    return json.loads(file.read_bytes())


def byte_pairs(folder, normalizer, split, **options):
    tokenizer = Tokenizer(models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt"), **options))
    tokenizer.normalizer = normalizer
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
    return tokenizer


def clip(folder, pad="<|endoftext|>"):
    lower = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    words = pre_tokenizers.Split(Regex(CLIP_WORDS), "removed", invert=True)
    tokenizer = byte_pairs(folder, lower, words, end_of_word_suffix="</w>")
    tokenizer.add_special_tokens([pad])  # so to SDXL's second encoder, a caption's "!" is the padding token
    tokenizer.post_processor = processors.TemplateProcessing("S $A E", special_tokens=[("S", 49406), ("E", 49407)])
    return padded(tokenizer, 77, tokenizer.token_to_id(pad))


def t5(folder):
    return padded(Tokenizer.from_file(str(folder / "tokenizer.json")), 512, 0)


def padded(tokenizer, length, pad):
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(length=length, pad_id=pad)
    return {tuple(tokenizer.encode(caption).ids) for caption in ("", *CAPTIONS)}


def qwen(folder, template, length):
    tokenizer = byte_pairs(folder, normalizers.NFC(), pre_tokenizers.Split(Regex(QWEN_WORDS), "isolated"))
    added = read(folder / "tokenizer_config.json")["added_tokens_decoder"]
    tokenizer.add_special_tokens([added[id]["content"] for id in sorted(added)])
    return {tuple(tokenizer.encode(template.format(caption)).ids[:length]) for caption in ("", *CAPTIONS)}


def unpadded(rows, pad):
    return {tuple(id for id in row if id != pad) for row in rows}


def narrowed(config, width):
    sizes = {"hidden_size": width, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1}
    if config["model_type"] == "t5":  # it keeps its layers, so that the published index of its shards holds
        return config | {"d_model": width, "d_kv": 4, "d_ff": 8, "num_heads": 1}
    if config["model_type"] == "clip_text_model":
        return config | sizes | {"projection_dim": width}
    sizes["num_key_value_heads"] = 1
    if config["model_type"] == "qwen3":
        return config | sizes | {"head_dim": 8}
    sizes["rope_scaling"] = config["rope_scaling"] | {"mrope_section": [1, 1, 2]}
    text = config["text_config"] | sizes | {"layer_types": ["full_attention"] * 2}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": width}
    return config | sizes | {"text_config": text, "vision_config": config["vision_config"] | vision}


def shrink_text_encoder(folder, width):
    config = narrowed(read(folder / "config.json"), width)
    (folder / "config.json").write_text(json.dumps(config))
    network_class = getattr(transformers, config.get("architectures", ["T5EncoderModel"])[0])
    network = seeded(lambda: network_class(transformers.AutoConfig.from_pretrained(folder)))
    if (index := folder / "model.safetensors.index.json").exists():
        weights, shards = network.state_dict(), read(index)["weight_map"]
        for shard in set(shards.values()):
            save_file({key: weights[key].clone() for key in shards if shards[key] == shard}, folder / shard)
    else:
        network.save_pretrained(folder)
        (folder / "config.json").write_text(json.dumps(config))  # as it was published, not as it is saved today


def shrink_vae(folder):
    config = read(folder / "config.json")
    config |= {"base_dim": 4} if "base_dim" in config else {"block_out_channels": [8] * 4, "norm_num_groups": 4}
    (folder / "config.json").write_text(json.dumps(config))
    vae = seeded(lambda: getattr(diffusers, config["_class_name"]).from_config(config))
    save_file(vae.state_dict(), folder / "diffusion_pytorch_model.safetensors")


@contextmanager
def embedded():
    """The rows of ids that any vocabulary's embedding is given, by its width."""
    seen = defaultdict(set)

    def note(module, arguments):
        if isinstance(module, torch.nn.Embedding) and module.num_embeddings > 30_000:
            seen[module.embedding_dim].update(map(tuple, arguments[0].tolist()))

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield seen


@pytest.fixture
def build(shared, src, cache, tmp_path):
    """Gives the checkpoint's folder, the ids that each text encoder took, and the shapes of a row."""

    def build(name, make=encoders.from_pipeline):
        folder = shutil.copytree(shared / "published" / name, tmp_path / name, copy_function=shutil.copyfile)
        if (folder / "vae").exists():
            shrink_vae(folder / "vae")
            for encoder in folder.glob("text_encoder*"):
                shrink_text_encoder(encoder, WIDTHS[encoder.name])
        else:
            shrink_text_encoder(folder, 8)
        for number, caption in enumerate(CAPTIONS):
            put(src / f"{number}.png", number, (32, 32), caption)
        with embedded() as seen:
            prebake.build(src, cache, encoders=make(folder), device="cpu")
        built = list(rows(cache).values())
        assert len(built) == len(CAPTIONS)
        shapes = {column: tuple(getattr(value, "shape", ())) for column, value in built[0].items()}
        return folder, [seen[width] for width in sorted(seen)], shapes

    return build


def test_stable_diffusion(build):
    folder, ids, shapes = build("sd-1.5")
    assert ids == [clip(folder / "tokenizer")]
    assert (shapes["latents"], shapes["text"]) == ((4, 4, 4), (77, 8))


def test_sdxl(build):
    folder, ids, shapes = build("sdxl")
    assert ids == [clip(folder / "tokenizer"), clip(folder / "tokenizer_2", pad="!")]
    assert (shapes["latents"], shapes["text"], shapes["text_pooled"]) == ((4, 4, 4), (77, 24), (16,))


def test_flux(build):
    folder, ids, shapes = build("flux-schnell")
    assert ids == [clip(folder / "tokenizer"), t5(folder / "tokenizer_2")]
    assert (shapes["latents"], shapes["text"], shapes["text_pooled"]) == ((16, 4, 4), (512, 16), (8,))


def test_chroma_though_its_index_names_flux(build):
    folder, (ids,), shapes = build("chroma")
    assert unpadded(ids, 0) == unpadded(t5(folder / "tokenizer"), 0)
    assert (shapes["latents"], shapes["text"][1]) == ((16, 4, 4), 8)
    assert "text_mask" in shapes
    assert "text_pooled" not in shapes


def test_qwen_image_which_has_no_index(build):
    folder, (ids,), shapes = build("qwen-image")
    length = 34 + 512  # generation drops 34 and keeps 512
    assert unpadded(ids, QWEN_PAD) == qwen(folder / "tokenizer", QWEN_PROMPT, length)
    assert (shapes["latents"][0], shapes["text"][1]) == (16, 8)


def test_qwen3(build):
    folder, (ids,), shapes = build("qwen3-0.6b", lambda folder: encoders.Text(folder, max_length=512))
    assert unpadded(ids, QWEN_PAD) == qwen(folder, "{}", 512)
    assert shapes["text"][1] == 8


def test_a_tokenizer_of_sentencepiece_alone(pretrained, tmp_path, monkeypatch):
    import sentencepiece

    file = shutil.copy(hf_hub_download("google-t5/t5-small", "spiece.model"), tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "T5Tokenizer", "legacy": true}')
    theirs, ours = sentencepiece.SentencePieceProcessor(file), load_tokenizer(tmp_path, None)
    for caption in ["A Cat, in a garden!", " Crème   brûlée ", "東京の夜 🐈 ﬁne ２", "two\nlines", ""]:
        assert ours(caption)["input_ids"] == theirs.encode(caption, add_eos=True)
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    with pytest.raises(MissingExtraError, match="needs sentencepiece"):
        load_tokenizer(tmp_path, None)
