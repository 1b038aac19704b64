"""CLIP in chunks. The tiny one's window is 24 tokens, so a chunk has 22, and its tokens are letters."""

import pytest
import torch
import transformers
from support import models, pipelines
from support.files import assert_same, reasons

import prebake
from prebake import InputError, encoders, sources
from prebake.encoders.chunks import in_chunks

START, END = 76, 77
CAPTIONS = ["a cat", "abcdefghijklmnopqrstuvwxyz 0123", "x" * 22, "z" * 100]


def test_the_tokens_are_those_of_sd_scripts():
    """Worked from its strategy_base.py for a window of 5. SD 1 pads with the end token, and SD 2 and SDXL with 0."""
    tokenizer = models.clip_tokenizer()
    rows = [[START, 1, 2, 3, 4, END], [START, 1, 2, 3, END]]
    assert in_chunks(rows[:1], tokenizer, 11, 5).tolist() == [
        [START, 1, 2, 3, END],
        [START, 4, END, END, END],
        [START, END, END, END, END],
    ]
    tokenizer.pad_token = "a"
    assert in_chunks(rows, tokenizer, 11, 5).tolist() == [
        [START, 1, 2, 3, END],
        [START, 4, END, 0, 0],
        [START, END, 0, 0, 0],
        [START, 1, 2, 3, END],
        [START, END, 0, 0, 0],
        [START, END, 0, 0, 0],
    ]


def chunk_by_chunk(tokenizer, caption, encode):
    """Each chunk as the short caption that it is."""
    tokens = tokenizer(caption, add_special_tokens=False)["input_ids"]
    pieces = [[START, *tokens[start : start + 22]] for start in (0, 22, 44)]
    states = [encode(torch.tensor([piece + [END] * (24 - len(piece))])) for piece in pieces]
    return torch.cat([states[0][0, :1], *(own[0, 1:-1] for own in states), states[-1][0, -1:]])


@torch.no_grad()
@pytest.mark.parametrize("max_length", [66, 68])
def test_sd_and_sdxl_take_three_chunks(cache, tmp_path, max_length):
    source, options = sources.Tensors({"caption": CAPTIONS}), {"max_length": max_length, "dtype": "fp32"}
    sd, sdxl = models.stable_diffusion(), pipelines.make("sdxl")
    for pipeline, path in ((sd, cache), (sdxl, tmp_path / "xl")):
        report = prebake.build(source, path, encoders=encoders.from_pipeline(pipeline, **options)[1])
        assert [id for id, _ in report.warnings] == ["3"]
        assert reasons(report.warnings, "3") == "its caption was truncated from 102 tokens to 68"

    def both(ids):
        clips = (sdxl.text_encoder, sdxl.text_encoder_2)
        return torch.cat([clip(ids, output_hidden_states=True).hidden_states[-2] for clip in clips], -1)

    close = {"atol": 1e-5, "rtol": 1e-5}
    for caption, row, xl in zip(CAPTIONS, prebake.open(cache), prebake.open(tmp_path / "xl"), strict=True):
        assert_same(row["text"], chunk_by_chunk(sd.tokenizer, caption, lambda ids: sd.text_encoder(ids)[0]), **close)
        assert_same(xl["text"], chunk_by_chunk(sdxl.tokenizer, caption, both), **close)
        assert_same(xl["text_pooled"], sdxl.encode_prompt(caption)[2][0], **close)  # of the first chunk


def test_clips_own_length_keeps_sdxls_keys_and_another_is_refused(cache):
    source, sdxl = sources.Tensors({"caption": CAPTIONS}), pipelines.make("sdxl")
    prebake.build(source, cache, encoders=encoders.from_pipeline(sdxl)[1])
    assert prebake.build(source, cache, encoders=encoders.from_pipeline(sdxl, max_length=24)[1]).encoded == {"text": 0}
    for pipeline in (sdxl, models.stable_diffusion()):
        with pytest.raises(InputError, match=r"whole chunks of 22\. Try 44 or 66"):
            prebake.build(source, cache, encoders=encoders.from_pipeline(pipeline, max_length=50)[1])


def test_the_published_tokenizers_pad_as_sd_scripts_expects(shared):
    for name, pad in (("tokenizer", 49407), ("tokenizer_2", 0)):
        tokenizer = transformers.CLIPTokenizer.from_pretrained(shared / "published" / "sdxl" / name)
        first, second, third = in_chunks(tokenizer(["cat " * 80])["input_ids"], tokenizer, 227, 77).tolist()
        assert (first[-1], second[6:8], third[:3]) == (49407, [49407, pad], [49406, 49407, pad])
