"""sd-scripts' cache: a list of pictures that need not exist, and beside each its latents and its text as npz."""

import io
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from prebake.compat._trainers import SD_SCRIPTS
from prebake.compat.exporters import _checks
from prebake.compat.exporters._layout import File, Layout, covering_side, stamp_of
from prebake.compat.exporters._selection import Row, Selection, Tensors
from prebake.compat.exporters._values import Scaling, latents_for, mask_of, padded, scaling_notes
from prebake.errors import InputError, counted, listed

_FOLDER = "pictures"
_STRIDE = 8  # pixels for each latent, which the trainer takes for granted
_CLIP_L_WIDTH = 768
_SD2_WIDTH = 1024
_REFINER_WIDTH = 1280
_ANIMA_TOKENS = 512
_CHUNKED_LENGTHS = {152: 150, 227: 225}  # rows of text, and the --max_token_length that gives them


# Each of these takes a row's text columns and the build's max_length, and gives the arrays of its text file.


def _sdxl_text(stored: Tensors, length: int) -> Tensors:
    text = stored["text"]
    first = min(_CLIP_L_WIDTH, text.shape[1] // 2)  # the trainer only joins the two again
    return {"hidden_state1": text[:, :first], "hidden_state2": text[:, first:], "pool2": stored["text_pooled"]}


def _sd3_text(stored: Tensors, length: int) -> Tensors:
    clips, t5 = stored["text"][:-length], stored["text"][-length:]
    # diffusers widens the CLIPs' rows to T5's with zeros, and so does the trainer.
    width = int(clips.any(0).nonzero().max()) + 1
    return {
        "lg_out": clips[:, :width],
        "t5_out": t5,
        "lg_pooled": stored["text_pooled"],
        "clip_l_attn_mask": mask_of(len(clips), len(clips)),
        "clip_g_attn_mask": mask_of(len(clips), len(clips)),
        "t5_attn_mask": mask_of(length, length),
        "apply_lg_attn_mask": torch.tensor(False),
        "apply_t5_attn_mask": torch.tensor(False),
    }


def _flux_text(stored: Tensors, length: int) -> Tensors:
    return {
        "l_pooled": stored["text_pooled"],
        "t5_out": stored["text"],
        "txt_ids": torch.zeros(length, 3),
        "t5_attn_mask": mask_of(length, length),
        "apply_t5_attn_mask": torch.tensor(False),
    }


def _chroma_text(stored: Tensors, length: int) -> Tensors:
    """The stored rows end with one of padding, if there was room. The trainer adds that one to the mask itself."""
    rows = len(stored["text"])
    return {
        "l_pooled": torch.zeros(_CLIP_L_WIDTH),
        "t5_out": padded(stored["text"], length),
        "txt_ids": torch.zeros(length, 3),
        "t5_attn_mask": mask_of(rows - 1 if rows < length else rows, length),
        "apply_t5_attn_mask": torch.tensor(True),
    }


def _lumina_text(stored: Tensors, length: int) -> Tensors:
    return {
        "hidden_state": padded(stored["text"], length),
        "attention_mask": mask_of(len(stored["text"]), length),
        "input_ids": torch.zeros(length, dtype=torch.int64),  # which it requires, and never uses
    }


def _anima_text(stored: Tensors, length: int) -> Tensors:
    length = max(length, _ANIMA_TOKENS)  # the denoiser attends to the padding, so there must be no less of it
    return {
        "prompt_embeds": padded(stored["text"], length),
        "attn_mask": mask_of(len(stored["text"]), length),
        "t5_input_ids": padded(stored["text_ids"], length).int(),
        "t5_attn_mask": mask_of(len(stored["text_ids"]), length).int(),
        "caption_dropout_rate": torch.tensor(0.0),
    }


@dataclass(frozen=True)
class Text:
    suffix: str  # of the file's name
    columns: tuple[str, ...]
    arrays: Callable[[Tensors, int], Tensors]


@dataclass(frozen=True, kw_only=True)
class Strategy:
    tag: str  # in the name of the latents' file
    script: str
    network: str
    multiple: int  # of which the script wants the sides to be multiples
    bucket_step: int  # the least bucket_reso_steps that it accepts
    text: Text | None  # None if it always encodes captions as it trains
    scaling: Scaling | None = None  # None if it stores normalised latents
    sized_keys: bool = True  # whether the latents' keys end in their size
    length_flags: tuple[str, ...] = ()  # that take the build's max_length, for the text of sample pictures
    flags: tuple[str, ...] = ()
    note: str | None = None


STRATEGIES = {
    "sd": Strategy(
        tag="sd",
        script="train_network.py",
        network="lora",
        multiple=64,
        bucket_step=64,
        text=None,
        scaling=Scaling(0.18215),
        sized_keys=False,
    ),
    "sdxl": Strategy(
        tag="sdxl",
        script="sdxl_train_network.py",
        network="lora",
        multiple=32,
        bucket_step=32,
        text=Text("te_outputs", ("text", "text_pooled"), _sdxl_text),
        scaling=Scaling(0.13025),
        sized_keys=False,
    ),
    "sd3": Strategy(
        tag="sd3",
        script="sd3_train_network.py",
        network="lora_sd3",
        multiple=32,
        bucket_step=32,
        text=Text("sd3_te", ("text", "text_pooled"), _sd3_text),
        scaling=Scaling(1.5305, 0.0609),
        length_flags=("--t5xxl_max_token_length",),
        note="Do not give --apply_lg_attn_mask or --apply_t5_attn_mask: the text was encoded with no masks.",
    ),
    "flux": Strategy(
        tag="flux",
        script="flux_train_network.py",
        network="lora_flux",
        multiple=32,
        bucket_step=64,
        text=Text("flux_te", ("text", "text_pooled"), _flux_text),
        length_flags=("--t5xxl_max_token_length",),
        note="Do not give --apply_t5_attn_mask: the text was encoded with no mask.",
    ),
    "chroma": Strategy(
        tag="flux",
        script="flux_train_network.py",
        network="lora_flux",
        multiple=32,
        bucket_step=64,
        text=Text("flux_te", ("text",), _chroma_text),
        length_flags=("--t5xxl_max_token_length",),
        flags=("--model_type", "chroma", "--apply_t5_attn_mask", "--guidance_scale", "0"),
    ),
    "lumina2": Strategy(
        tag="lumina",
        script="lumina_train_network.py",
        network="lora_lumina",
        multiple=16,
        bucket_step=64,
        text=Text("lumina_te", ("text",), _lumina_text),
        length_flags=("--gemma2_max_token_length",),
        note="The text already has the build's system prompt, by default diffusers' own. --system_prompt now changes "
        "only sample pictures, so give it the same one.",
    ),
    "anima": Strategy(
        tag="anima",
        script="anima_train_network.py",
        network="lora_anima",
        multiple=16,
        bucket_step=16,
        text=Text("anima_te", ("text", "text_ids"), _anima_text),
        note="caption_dropout_rate has no effect, since Anima's script takes it from the text files.",
    ),
}


def lay_out(selection: Selection, family: str, root: Path) -> Layout:
    strategy = STRATEGIES[family]
    _check(selection, family, strategy)
    datasets, files = _datasets(selection, strategy, root)
    for row in selection.rows:
        files.append(_latents_file(selection, strategy, row))
        if strategy.text:
            files.append(_text_file(selection, family, strategy.text, row))
    # For SD and SDXL, a file of the old naming wins over ours.
    old_names = set() if strategy.sized_keys else {f"{_FOLDER}/{row.stem}.npz" for row in selection.rows}
    return Layout(
        family=family,
        files=files,
        datasets=datasets,
        general={},
        is_read=old_names.__contains__,
        script=strategy.script,
        flags=_flags(selection, family, strategy),
        notes=_notes(selection, family, strategy),
        has_flips=True,
        has_text=strategy.text is not None,
    )


def _check(selection: Selection, family: str, strategy: Strategy) -> None:
    label = selection.storage.label
    used = ["latents", *(strategy.text.columns if strategy.text else ["text"])]
    if _has_masks(selection):
        used.append("mask")
    _checks.require_columns(selection, used)
    _checks.require_axes(selection, family, is_video=False)
    _checks.refuse_other_columns(selection, used, SD_SCRIPTS, family)
    _checks.require_sides(selection, strategy.multiple, SD_SCRIPTS, family)
    if family == "sdxl" and selection.width("text") == _REFINER_WIDTH:
        raise InputError(
            f"{label} is a cache of the sdxl refiner, which sd-scripts does not train. Use the base model."
        )
    bucket = selection.content.buckets[0]
    if strategy.sized_keys and bucket.size != [side * _STRIDE for side in bucket.shapes["latents"][1:]]:
        raise InputError(f"{label}: its latents are not 1/{_STRIDE} of its pictures' size, as {family}'s VAE has them.")


def _is_sd2(selection: Selection, family: str) -> bool:
    return family == "sd" and selection.width("text") == _SD2_WIDTH


def _has_masks(selection: Selection) -> bool:
    return "mask" in selection.columns and selection.kind(selection.columns["mask"]) == "mask"


def _lacks_mask(selection: Selection, row: Row) -> bool:
    (input,) = selection.inputs("mask")
    (digest,) = selection.snapshot.rows.take(f"digest:{input}", np.array([row.number]))
    return not any(digest)


def _flags(selection: Selection, family: str, strategy: Strategy) -> list[str]:
    flags = ["--network_module", f"networks.{strategy.network}", "--cache_latents", "--cache_latents_to_disk"]
    if strategy.text:
        flags += ["--cache_text_encoder_outputs", "--cache_text_encoder_outputs_to_disk", "--network_train_unet_only"]
    length = selection.setting("text", "max_length")
    for flag in strategy.length_flags:
        flags += [flag, str(length)]
    if family in ("sd", "sdxl") and length in _CHUNKED_LENGTHS:
        flags += ["--max_token_length", str(_CHUNKED_LENGTHS[length])]
    if _is_sd2(selection, family):
        flags.append("--v2")
    if family == "sd" and (skipped := selection.setting("text", "clip_skip")):
        flags += ["--clip_skip", str(skipped + 1)]  # it counts from 1
    return [*flags, *strategy.flags]


def _notes(selection: Selection, family: str, strategy: Strategy) -> list[str]:
    notes = [strategy.note] if strategy.note else []
    notes += scaling_notes(selection, strategy.scaling)
    if family == "sd" and (length := selection.setting("text", "max_length")) > max(_CHUNKED_LENGTHS):
        notes.append(
            f"The cache read captions to {length - 2} tokens. Give --max_token_length 225, the trainer's most."
        )
    if _is_sd2(selection, family):
        notes.append("For an SD 2 model that predicts v, as those for 768 pixels do, also give --v_parameterization.")
    if _has_masks(selection):
        notes.append("The masks weight the loss, as alpha_mask. To train on whole pictures, add --leave-out mask.")
        if ids := [row.id for row in selection.rows if _lacks_mask(selection, row)]:
            notes.append(f"{counted(len(ids), 'row')} with no mask will be trained on whole: {listed(ids, 3)}.")
    return notes


def _datasets(selection: Selection, strategy: Strategy, root: Path) -> tuple[list[dict[str, Any]], list[File]]:
    """The config's tables, and the lists of pictures that they name: one for each number of repeats.

    The trainer's buckets would round down a side that is off their step. Each size is then a data set with no buckets.
    """
    sizes = {row.size for row in selection.rows}
    has_buckets = not any(side % strategy.bucket_step for size in sizes for side in size)
    groups: dict[tuple[str, int], list[Row]] = {}
    for row in selection.rows:
        label = "" if has_buckets else f"-{row.size[0]}x{row.size[1]}"
        groups.setdefault((label, row.repeats), []).append(row)
    datasets: dict[str, dict[str, Any]] = {}
    lists = []
    for (label, repeats), rows in sorted(groups.items()):
        if label not in datasets:
            one_size = {"resolution": list(rows[0].size), "enable_bucket": False}
            datasets[label] = (_buckets(sizes, strategy.bucket_step) if has_buckets else one_size) | {"subsets": []}
        name = f"metadata{label}.jsonl" if repeats == 1 else f"metadata{label}-x{repeats}.jsonl"
        datasets[label]["subsets"].append(_subset(selection, root, name, repeats))
        lists.append(_list_file(name, rows, one_line=strategy.text is None))
    return list(datasets.values()), lists


def _buckets(sizes: set[tuple[int, int]], step: int) -> dict[str, Any]:
    side = covering_side(sizes)
    return {
        "resolution": [side, side],
        "enable_bucket": True,
        "bucket_no_upscale": True,
        "bucket_reso_steps": step,
        "min_bucket_reso": step,
        "max_bucket_reso": max(side, *map(max, sizes)),
    }


def _subset(selection: Selection, root: Path, list_name: str, repeats: int) -> dict[str, Any]:
    subset: dict[str, Any] = {
        "metadata_file": (root / list_name).as_posix(),
        "image_dir": (root / _FOLDER).as_posix(),
        "num_repeats": repeats,
    }
    if any(selection.content.flips):
        subset["flip_aug"] = True
    if _has_masks(selection):
        subset["alpha_mask"] = True
    return subset


def _list_file(name: str, rows: list[Row], one_line: bool) -> File:
    """`one_line` is for captions that the trainer encodes: it reads only the first line, and CLIP takes any blank."""
    lines = []
    for row in rows:
        caption = row.caption.replace("\n", " ") if one_line else row.caption
        lines.append(json.dumps({"image_path": f"{row.stem}.png", "image_size": row.size, "caption": caption}) + "\n")
    return File(name, stamp_of(lines), "".join(lines).encode)


def _latents_file(selection: Selection, strategy: Strategy, row: Row) -> File:
    keys = selection.keys(row, ["latents", "mask"] if _has_masks(selection) else ["latents"])
    if any(selection.content.flips):
        keys += selection.keys(row, ["latents"], variant=1)
    return File(
        name=f"{_FOLDER}/{row.stem}_{row.size[0]:04}x{row.size[1]:04}_{strategy.tag}.npz",
        stamp=stamp_of(keys),  # which cover the picture's own size and its crop
        content=partial(_latents, selection, strategy, row),
    )


def _latents(selection: Selection, strategy: Strategy, row: Row) -> bytes:
    arrays = {"latents": latents_for(selection, selection.read(row, ["latents"])["latents"], strategy.scaling)}
    if any(selection.content.flips):  # the second variant is the first one's mirror image
        flipped = selection.read(row, ["latents"], variant=1)["latents"]
        arrays["latents_flipped"] = latents_for(selection, flipped, strategy.scaling)
    if _has_masks(selection):
        arrays["alpha_mask"] = _mask(selection, row)
    arrays |= _geometry(selection, row)
    height, width = arrays["latents"].shape[1:]
    suffix = f"_{height}x{width}" if strategy.sized_keys else ""
    return _saved({key + suffix: values for key, values in arrays.items()})


def _mask(selection: Selection, row: Row) -> torch.Tensor:
    """At the picture's size. The trainer averages it over each latent, and mirrors it for a flip."""
    cells = selection.read(row, ["mask"])["mask"].half()
    if _lacks_mask(selection, row):  # zeros would leave the row with no loss at all
        cells = torch.ones_like(cells)
    stride = selection.setting("mask", "stride")
    return cells.repeat_interleave(stride, 0).repeat_interleave(stride, 1)


def _geometry(selection: Selection, row: Row) -> Tensors:
    """What SDXL is conditioned on."""
    stored = selection.snapshot.rows
    numbers = np.array([row.number])
    original_height, original_width = stored.pick("original_size", numbers)[0].tolist()
    corners = stored.pick("crop_top_left", numbers).reshape(-1, 2).tolist()
    (top, left), (width, height) = corners[0], row.size
    # The right edge serves only to find a flipped picture's left one, as the width minus it.
    right = width - corners[1][1] if any(selection.content.flips) else left + width
    return {
        "original_size": torch.tensor([original_width, original_height]),
        "crop_ltrb": torch.tensor([left, top, right, top + height]),
    }


def _text_file(selection: Selection, family: str, text: Text, row: Row) -> File:
    return File(
        name=f"{_FOLDER}/{row.stem}_{text.suffix}.npz",
        stamp=stamp_of(family, selection.keys(row, text.columns)),
        content=partial(_text, selection, text, row),
    )


def _text(selection: Selection, text: Text, row: Row) -> bytes:
    return _saved(text.arrays(selection.read(row, text.columns), selection.setting("text", "max_length")))


def _saved(tensors: Mapping[str, torch.Tensor]) -> bytes:
    arrays: dict[str, Any] = {}
    for key, values in tensors.items():
        arrays[key] = (values.float() if values.dtype is torch.bfloat16 else values).numpy()  # numpy has no bfloat16
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()
