"""musubi-tuner's cache: for each row a file of latents and a file of text, found by their names."""

import glob
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors.torch import save

from prebake.compat._trainers import MUSUBI
from prebake.compat.exporters import _checks
from prebake.compat.exporters._layout import File, Layout, covering_side, stamp_of
from prebake.compat.exporters._selection import Row, Selection, Tensors
from prebake.compat.exporters._values import Scaling, latents_for, mask_of, padded, scaling_notes
from prebake.errors import InputError, listed

_FORMAT = "1.0.1"
_SIDE_MULTIPLE = 16
_KLEIN_9B_WIDTH = 12288
_WAN_5B_CHANNELS = 48
_SKIP_CACHING = "Do not run musubi-tuner's own cache scripts on this config: they would delete these files."


@dataclass(frozen=True, kw_only=True)
class Architecture:
    tag: str  # in the files' names
    name: str  # in their metadata
    script: str
    network: str
    text: Mapping[str, str]  # each column's key. The trainer stacks those that do not start with varlen_
    # The latents' axes after the channels. With 1HW they are H and W, but the key counts one frame.
    axes: Literal["FHW", "1HW", "HW"] = "FHW"
    scaling: Scaling | None = None  # None if it stores normalised latents
    is_video: bool = False
    reference_key: str | None = None  # with {} for the reference's number
    conditions: Mapping[str, str] = field(default_factory=dict)  # image-to-video's columns, and their keys
    flags: tuple[str, ...] = ()
    note: str | None = None


_QWEN = Architecture(
    tag="qi",
    name="qwen_image",
    script="qwen_image_train_network.py",
    network="lora_qwen_image",
    text={"text": "varlen_vl_embed"},
    flags=("--model_version", "original"),
)
_QWEN_EDIT = replace(_QWEN, tag="qie", reference_key="latents_control_{}", flags=("--model_version", "edit"))
_FLUX2 = Architecture(
    tag="f2d",
    name="flux_2_dev",
    script="flux_2_train_network.py",
    network="lora_flux_2",
    text={"text": "ctx_vec"},
    axes="HW",
    reference_key="latents_control_{}",
    flags=("--model_version", "dev"),
)


def _klein(size: str) -> Architecture:
    return replace(
        _FLUX2,
        tag=f"f2k{size}",
        name=f"flux_2_klein_{size}",
        flags=("--model_version", f"klein-base-{size}"),
        note=f"For the distilled model, give --model_version klein-{size} instead.",
    )


ARCHITECTURES = {
    "qwen-image": _QWEN,
    "qwen-image-edit": _QWEN_EDIT,
    "qwen-image-edit-plus": replace(
        _QWEN_EDIT,
        flags=("--model_version", "edit-2509"),
        note="For Qwen-Image-Edit-2511, give --model_version edit-2511 instead.",
    ),
    "z-image": Architecture(
        tag="zi",
        name="z_image",
        script="zimage_train_network.py",
        network="lora_zimage",
        text={"text": "varlen_llm_embed"},
        axes="1HW",
        scaling=Scaling(0.3611, 0.1159),
    ),
    "flux2": _FLUX2,
    "klein": _klein("4b"),
    "kontext": Architecture(
        tag="fk",
        name="flux_kontext",
        script="flux_kontext_train_network.py",
        network="lora_flux",
        text={"text": "t5_vec", "text_pooled": "clip_l_pooler"},
        axes="1HW",
        reference_key="latents_control",
    ),
    "krea2": Architecture(
        tag="kr2",
        name="krea2",
        script="krea2_train_network.py",
        network="lora_krea2",
        text={"text": "varlen_krea2_vl_embed"},
    ),
    "wan": Architecture(
        tag="wan",
        name="wan",
        script="wan_train_network.py",
        network="lora_wan",
        text={"text": "varlen_t5"},
        is_video=True,
        flags=("--task", "t2v-14B"),
        note="Wan's text-to-video models share these files. For the others, give --task t2v-1.3B or t2v-A14B instead.",
    ),
    "hunyuan-video": Architecture(
        tag="hv",
        name="hunyuan_video",
        script="hv_train_network.py",
        network="lora",
        text={"text": "llm", "text_pooled": "clipL"},
        scaling=Scaling(0.476986),
        is_video=True,
    ),
    "hunyuan-video-1.5": Architecture(
        tag="hv15",
        name="hunyuan_video_1_5",
        script="hv_1_5_train_network.py",
        network="lora_hv_1_5",
        text={"text": "varlen_vl_embed", "text_2": "varlen_byt5_embed"},
        scaling=Scaling(1.03682),
        is_video=True,
        flags=("--task", "t2v"),
    ),
}


def lay_out(selection: Selection, family: str, root: Path) -> Layout:
    architecture = _architecture(selection, family)
    _check(selection, family, architecture)
    if glob.has_magic(str(root)):
        raise InputError(
            f"musubi-tuner finds no files under {root}, since it has *, ? or [ in it. Give another folder."
        )
    files = []
    folders: dict[str, list[Row]] = {}
    for row in selection.rows:
        folders.setdefault(_folder(row), []).append(row)
        files += [_text_file(selection, architecture, row), _latents_file(selection, architecture, row)]
    notes = [architecture.note] if architecture.note else []
    return Layout(
        family=family,
        files=files,
        datasets=[_dataset(root / name, rows) for name, rows in sorted(folders.items())],
        general={"batch_size": 1},
        is_read=lambda name: posixpath.dirname(name) in folders and name.endswith(f"_{architecture.tag}.safetensors"),
        script=f"src/musubi_tuner/{architecture.script}",
        flags=["--network_module", f"networks.{architecture.network}", *architecture.flags],
        notes=[
            *notes,
            *scaling_notes(selection, architecture.scaling),
            "Set batch_size under [general] in the config. Later exports keep that table.",
            _SKIP_CACHING,
        ],
    )


def _architecture(selection: Selection, family: str) -> Architecture:
    """The family's, as the cache's columns settle it."""
    architecture = ARCHITECTURES[family]
    from_picture = "condition" in selection.columns
    if family == "klein" and selection.width("text") == _KLEIN_9B_WIDTH:
        return _klein("9b")
    if family == "wan" and from_picture:
        conditions = {"condition": "latents_image"}
        # Only Wan 2.1 has an image encoder. Leaving its column out does not make the model another.
        if "image_embeds" in (*selection.columns, *selection.left_out):
            conditions["image_embeds"] = "clip"
        task = "i2v-14B" if "image_embeds" in conditions else "i2v-A14B"
        return replace(architecture, conditions=conditions, flags=("--task", task), note=None)
    if family == "hunyuan-video-1.5" and from_picture:
        conditions = {"condition": "latents_image", "image_embeds": "siglip"}
        return replace(architecture, conditions=conditions, flags=("--task", "i2v"))
    return architecture


def _check(selection: Selection, family: str, architecture: Architecture) -> None:
    first_only = "condition" in selection.columns and selection.setting("condition", "first_only")
    if family == "wan" and (first_only or selection.columns["latents"].shape[0] == _WAN_5B_CHANNELS):
        raise InputError(
            f"{selection.storage.label} is a cache of wan 2.2 5B, which musubi does not train. "
            "Train from the cache itself, with prebake.Loader."
        )
    used = ["latents", *architecture.text, *architecture.conditions]
    if architecture.reference_key:
        used += selection.references
    if family.startswith("qwen-image-edit"):  # whose text has seen them all
        used += [name for name in selection.left_out if name.startswith("reference_") and name.endswith("_latents")]
    _checks.require_columns(selection, used)
    _checks.require_axes(selection, family, architecture.is_video)
    _checks.refuse_other_columns(selection, used, MUSUBI, family)
    _checks.require_sides(selection, _SIDE_MULTIPLE, MUSUBI, family)
    if family == "kontext" and (ids := [row.id for row in selection.rows if len(row.references) != 1]):
        raise InputError(
            f"musubi's kontext takes exactly one reference a row, unlike {listed(ids)}. "
            "Build the cache with Kontext's own pipeline, or with --family kontext."
        )


def _folder(row: Row) -> str:
    """A data set is all the files of one folder, and has one kind of file and one number of repeats."""
    kind = "clips" if row.frames > 1 else "pictures"
    return kind if row.repeats == 1 else f"{kind}-x{row.repeats}"


def _dataset(folder: Path, rows: list[Row]) -> dict[str, Any]:
    side = covering_side(row.size for row in rows)
    dataset: dict[str, Any] = {
        "cache_directory": folder.as_posix(),
        "num_repeats": rows[0].repeats,
        "resolution": [side, side],
        "enable_bucket": True,
        "bucket_no_upscale": True,
    }
    # The trainer tells the kind by which of these it is given, and never reads a picture from there.
    if rows[0].frames == 1:
        return dataset | {"image_directory": folder.as_posix()}
    return dataset | {"video_directory": folder.as_posix(), "target_frames": sorted({row.frames for row in rows})}


def _latents_file(selection: Selection, architecture: Architecture, row: Row) -> File:
    names = ["latents", *row.references, *architecture.conditions]
    clip = f"_00000-{row.frames:03}" if row.frames > 1 else ""
    return File(
        name=f"{_folder(row)}/{row.stem}{clip}_{row.size[0]:04}x{row.size[1]:04}_{architecture.tag}.safetensors",
        stamp=stamp_of(selection.keys(row, names)),
        content=partial(_latents, selection, architecture, row, names),
    )


def _latents(selection: Selection, architecture: Architecture, row: Row, names: list[str]) -> bytes:
    stored = selection.read(row, names)
    latents = {"latents": latents_for(selection, stored["latents"], architecture.scaling)}
    if architecture.reference_key:
        for number, name in enumerate(row.references):
            latents[architecture.reference_key.format(number)] = stored[name].float()
    if "condition" in stored:
        latents[architecture.conditions["condition"]] = _condition(selection, stored, architecture.scaling)
    tensors = dict(_with_sides(key, values, architecture) for key, values in latents.items())
    if "image_embeds" in stored:
        tensors[architecture.conditions["image_embeds"]] = stored["image_embeds"]
    metadata = {"width": str(row.size[0]), "height": str(row.size[1])}
    if row.frames > 1:
        metadata["frame_count"] = str(row.frames)
    return _saved(_with_dtypes(tensors), architecture, metadata)


def _condition(selection: Selection, stored: Tensors, scaling: Scaling | None) -> torch.Tensor:
    condition = stored["condition"].to(torch.float32, copy=True)
    if scaling:  # HunyuanVideo 1.5, whose first frame is raw too. The zeros after it and the mask stay
        channels = len(stored["latents"])
        condition[:channels, :1] = latents_for(selection, condition[:channels, :1], scaling)
    return condition


def _with_sides(key: str, latents: torch.Tensor, architecture: Architecture) -> tuple[str, torch.Tensor]:
    if architecture.axes == "FHW" and latents.ndim == 3:
        latents = latents[:, None]
    sides = "x".join(map(str, latents.shape[1:]))
    return f"{key}_1x{sides}" if architecture.axes == "1HW" else f"{key}_{sides}", latents


def _text_file(selection: Selection, architecture: Architecture, row: Row) -> File:
    return File(
        name=f"{_folder(row)}/{row.stem}_{architecture.tag}_te.safetensors",
        stamp=stamp_of(selection.keys(row, list(architecture.text)), row.caption),
        content=partial(_text, selection, architecture, row),
    )


def _text(selection: Selection, architecture: Architecture, row: Row) -> bytes:
    stored = selection.read(row, list(architecture.text))
    tensors = {}
    masks = {}
    for name, key in architecture.text.items():
        tensors[key] = stored[name]
        if selection.columns[name].padding and not key.startswith("varlen_"):
            length = selection.setting(name, "max_length")
            tensors[key] = padded(stored[name], length)
            masks[f"{key}_mask"] = mask_of(len(stored[name]), length)
    return _saved(_with_dtypes(tensors) | masks, architecture, {"caption1": row.caption})


def _with_dtypes(tensors: Tensors) -> Tensors:
    return {f"{key}_{str(values.dtype).removeprefix('torch.')}": values for key, values in tensors.items()}


def _saved(tensors: Tensors, architecture: Architecture, metadata: dict[str, str]) -> bytes:
    whole = {key: values.contiguous() for key, values in tensors.items()}
    return save(whole, {"architecture": architecture.name, "format_version": _FORMAT, **metadata})
