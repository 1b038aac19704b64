"""What people call their columns, and what a caption's value may be."""

import json
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from prebake.errors import InputError, listed
from prebake.media import images, video
from prebake.media.limits import Unusable
from prebake.media.text import clean_caption

MEDIA = images.EXTENSIONS | video.EXTENSIONS
FAULT = "\0fault"  # in a record: why it cannot be trusted
# Each in order of preference.
IMAGE_COLUMNS = ("image", "img", "target", "edited_image", "jpg", "png", "picture", "photo", "video")
FILE_COLUMNS = (
    *("file_name", "filename", "image_path", "image_file_name", "image_file", "image_name", "file_path"),
    *("filepath", "file", "path", "video_path", "image", "img", "video", "image_path_0"),
)
CAPTION_COLUMNS = ("caption", "captions", "text", "prompt", "txt", "description", "edit_prompt", "instruction", "tags")
COMPANION_COLUMNS = {
    "mask": ("mask", "mask_path", "mask_file_name", "mask_image", "seg", "segmentation"),
    "control": (
        *("control", "control_path", "control_file_name", "control_image", "conditioning_image"),
        *("conditioning_image_file_name", "conditioning", "cond", "input_image", "original_image", "source_image"),
        *("control_video", "control_path_0", "control_path_00", "control_path_000", "control_path_0000"),
    ),
}


def column_key(name: object) -> str:
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", str(name)).lower()).strip("_")


def names_a_picture(value: Any) -> bool:
    return isinstance(value, str) and "." in value and value.strip().rpartition(".")[2].lower() in MEDIA


def names_a_video(value: Any) -> bool:
    return names_a_picture(value) and value.strip().rpartition(".")[2].lower() in video.EXTENSIONS


def find_column(names: Iterable[str], known: Iterable[str], asked: str | None = None) -> str | None:
    """The column that the user asked for, or else the first of the `known` names, in any case and spacing."""
    keys = {column_key(name): name for name in names}
    if asked is None:
        return next((keys[key] for key in known if key in keys), None)
    if column_key(asked) not in keys:
        raise InputError(f"There is no column {asked!r}. The columns are {listed(list(keys.values()), 30)}.")
    return keys[column_key(asked)]


def picture_columns(names: Sequence[str], asked: Mapping[str, str | None]) -> dict[str, str]:
    """Which of these columns of pictures is the image, the mask and the control."""
    roles = {role: find_column(names, (), name) for role, name in asked.items() if name}
    for role, known in (*COMPANION_COLUMNS.items(), ("image", IMAGE_COLUMNS)):
        free = [name for name in names if name not in roles.values()]
        roles[role] = roles.get(role) or find_column(free, known) or (free[0] if free and role == "image" else None)
    if not roles["image"] and len(names) == 1:
        return {"image": names[0]}
    return {role: name for role, name in roles.items() if name}


def caption_tuple(value: Any) -> tuple[str, ...]:
    """None, one caption or several, as a row's captions. Raises Unusable."""
    if isinstance(value, dict) and value:  # a structured caption
        value = json.dumps(value, ensure_ascii=False, default=str)
    texts = []
    captions = value if isinstance(value, list | tuple) else [value]
    for caption in captions:
        if isinstance(caption, bool) or not isinstance(caption, str | int | float | None):
            raise Unusable(f"its caption must be text or a list of texts, not {value!r:.60}")
        # pandas writes NaN for none.
        if caption is not None and not (isinstance(caption, float) and math.isnan(caption)):
            texts.append(clean_caption(str(caption)))
    return tuple(filter(None, texts))
