"""Two text files that go line by line: one names the files, and the other has their captions."""

import re
from collections.abc import Iterable

from prebake.errors import InputError, counted
from prebake.media.limits import Unusable
from prebake.sources.base import Scan
from prebake.sources.captions.entries import Entry
from prebake.sources.captions.files import one_line_each, read_text
from prebake.sources.fields import names_a_picture
from prebake.sources.paths import Place, tidy

# As finetrainers and CogVideoX call them. Where there are both kinds, the pictures are the videos' first frames.
NAME_LISTS = ("videos.txt", "video.txt", "images.txt", "image.txt")
CAPTION_LISTS = ("prompts.txt", "prompt.txt", "captions.txt", "caption.txt")


def name_lists(folders: Iterable[Place]) -> list[Place]:
    """Those of the first folder that has any."""
    for folder in folders:
        if found := [folder / name for name in NAME_LISTS if _lists_files(folder / name)]:
            return found
    return []


def _lists_files(path: Place) -> bool:
    """`video.txt` may as well be the caption of `video.mp4`."""
    if not path.is_file():
        return False
    names = list(filter(None, _lines(path, Scan())))
    if 2 * sum(map(names_a_picture, names)) > len(names):
        return True
    return not any(names_a_picture(other.name) for other in path.parent.glob(f"{path.stem}.*"))


def go_together(captions: Place, names: Place) -> bool:
    """For files that nobody named: the list starts with a file that is there, and the captions name none themselves."""
    first = next(filter(None, _lines(names, Scan())), "")
    if not first or not (names.parent / tidy(first)).is_file():
        return False
    cells = (re.split(r"[\t,;|#]", line) for line in _lines(captions, Scan())[:2])
    return not any(len(row) > 1 and names_a_picture(row[0]) for row in cells)


def paired_entries(captions: Place, text: str, lists: list[Place], scan: Scan) -> list[Entry]:
    """`text` is that of `captions`."""
    names, *inputs = (list(filter(None, _lines(path, scan))) for path in lists)
    wanted = f", and {lists[0].name} names {counted(len(names), 'file')}"
    lines = one_line_each(text, str(captions), len(names), wanted)
    scan.note(f"{captions.name}: one line for each line of {lists[0].name}")
    entries = [Entry(name, line.strip()) for name, line in zip(names, lines, strict=True)]
    if entries:
        entries[0].mentions = {path.name: others for path, others in zip(lists[1:], inputs, strict=True)}
    return entries


def list_text(path: Place, scan: Scan) -> str:
    try:
        return read_text(path, scan)
    except Unusable as error:
        raise InputError(f"{path}: {error}.") from error


def _lines(path: Place, scan: Scan) -> list[str]:
    return [line.strip() for line in list_text(path, scan).split("\n")]
