"""One sample of a torch or Hugging Face data set, sorted into pictures, tensors and plain values."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from prebake.media.colour import to_srgb
from prebake.media.images import Content, picture_header
from prebake.media.limits import Unavailable, Unusable
from prebake.media.masks import mask_levels
from prebake.media.video import as_video
from prebake.sources import fields
from prebake.sources.base import References, as_list
from prebake.sources.inputs import File
from prebake.sources.references import by_input, is_empty, reference_columns, roles_beside, unclaimed
from prebake.sources.tensors import raw_tensor
from prebake.store.format.schema import reference_number
from prebake.store.tensor import RawTensor


@dataclass(frozen=True)
class Sample:
    inputs: dict[str, Content]
    tensors: list[str]  # the inputs that are stored as they are
    values: dict[str, Any]


def _is_picture(value: Any) -> bool:
    return isinstance(value, Image.Image | bytes) or (isinstance(value, dict) and value.keys() == {"bytes", "path"})


def _may_be_references(value: Any) -> bool:
    """A sample may have none, one or several."""
    return all(is_empty(member) or _is_picture(member) for member in as_list(value))


def _named(sample: Any, names: Sequence[str] | None) -> dict[str, Any]:
    if isinstance(sample, Mapping):
        return {str(name): value for name, value in sample.items()}
    parts = sample if isinstance(sample, tuple | list) else (sample,)
    if names := names or getattr(sample, "_fields", None):
        return dict(zip(names, parts, strict=True))
    named: dict[str, Any] = {}
    for at, part in enumerate(parts):
        if _is_picture(part) or (not at and getattr(part, "ndim", 0) == 3):
            name = "mask" if "image" in named else "image"
        elif isinstance(part, str) or (isinstance(part, list) and all(isinstance(text, str) for text in part)):
            name = "caption"
        elif at and (isinstance(part, int) or (getattr(part, "ndim", 1) == 0 and isinstance(part.item(), int))):
            name = "label"
            part = int(part)
        else:
            name = "y" if at else "x"
        named[name if name not in named else f"{name}{at}"] = part
    return named


def sort_sample(
    sample: Any,
    names: Sequence[str] | None,
    columns: Mapping[str, str | None],
    keeps_masks: bool,
    asked_references: Sequence[str] | None,
    taken: References,
) -> Sample:
    """`columns` has the names that the user gave for the roles image, mask and control."""
    named = _named(sample, names)
    if asked_references is None:
        candidates = unclaimed([name for name in named if _may_be_references(named[name])], columns) if taken else []
        references = reference_columns(candidates, taken, None, has_target=bool(columns["image"]))
    else:  # a sample may lack one
        references = [fields.find_column(named, [fields.column_key(name)]) or name for name in asked_references]
    cells = by_input({name: named.pop(name, None) for name in references})
    roles = roles_beside(references, [*_picture_names(named, columns), *references], columns)
    if "mask" in roles and isinstance(mask := named[roles["mask"]], Image.Image):
        named[roles["mask"]] = _mask(ImageOps.exif_transpose(mask), keeps_masks)
    inputs = {role: _picture(named.pop(name)) for role, name in roles.items()}
    tensors, values = [], {}
    for name, value in named.items():
        if _is_picture(value):
            inputs[name] = _picture(value)  # an encoder may read it, whatever it holds
            if _is_other_bytes(value):
                values[name] = value
        elif isinstance(value, np.generic):
            values[name] = value
        elif hasattr(value, "shape"):
            inputs[name] = raw_tensor(name, value)
            tensors.append(name)
        else:
            values[name] = value
    if references:  # their inputs' names are no longer the data set's to give
        inputs = {name: content for name, content in inputs.items() if reference_number(name) is None}
        inputs |= {role: _reference(role, given) for role, given in cells.items()}
    return Sample(inputs, tensors, values)


def _reference(role: str, value: Any) -> Content:
    if _is_picture(value):
        return _picture(value)
    if getattr(value, "ndim", 0) == 3 and value.shape[0] in (1, 3):
        return raw_tensor(role, value)
    raise Unusable(f"its {role} must be a PIL image, a file's bytes or a (3, H, W) tensor, not {value!r:.40}")


def _picture_names(named: Mapping[str, Any], columns: Mapping[str, str | None]) -> list[str]:
    """Beside tensors, bytes such as a hash are not taken for a broken picture, unless they are named as one."""
    names = [name for name, value in named.items() if _is_picture(value)]
    if not names or any(columns.values()) or fields.find_column(names, fields.IMAGE_COLUMNS):
        return names
    has_tensors = any(hasattr(value, "shape") and not isinstance(value, np.generic) for value in named.values())
    return [] if has_tensors and all(_is_other_bytes(named[name]) for name in names) else names


def _is_other_bytes(value: Any) -> bool:
    if not isinstance(value, bytes) or as_video(value):
        return False
    try:
        picture_header(value)
    except Unusable as error:
        return not isinstance(error, Unavailable)
    return False


def _mask(image: Image.Image, as_given: bool) -> Content:
    return _as_file(image) if as_given else RawTensor.of(mask_levels(image))


def _picture(value: Any) -> Content:
    if isinstance(value, dict):
        return bytes(value["bytes"] or File(value["path"], None).load())
    if isinstance(value, bytes | RawTensor):
        return value
    image = ImageOps.exif_transpose(value)
    if image.has_transparency_data:
        return _as_file(image)  # the background is chosen later
    return RawTensor.of(np.asarray(to_srgb(image)).transpose(2, 0, 1))


def _as_file(image: Image.Image) -> bytes:
    file = io.BytesIO()
    if image.mode in ("I", "F"):
        image.save(file, "TIFF")
    else:
        image.save(file, "PNG", compress_level=1)
    return file.getvalue()
