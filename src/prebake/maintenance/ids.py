"""From a row's id to that of the picture or video that it was made of."""

import re

from prebake.store.format.schema import SIZE_IN_ID, Content

_CHUNK_IN_ID = r"#[0-9]+\Z"


def has_chunks(content: Content) -> bool:
    clips = content.recipe.get("clips")
    return isinstance(clips, dict) and clips.get("take") == "chunks"


def picture_id(row_id: str, content: Content) -> str:
    """Without the @512 of a cache of several sizes, and the #3 of a cache of chunks."""
    if "sizes" in content.recipe:
        row_id = re.sub(SIZE_IN_ID, r"\1", row_id)
    return re.sub(_CHUNK_IN_ID, "", row_id) if has_chunks(content) else row_id
