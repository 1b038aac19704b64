"""A folder of pictures."""

from dataclasses import KW_ONLY, dataclass
from operator import itemgetter
from pathlib import Path

from prebake.errors import InputError, one_of
from prebake.media import images
from prebake.media.limits import Unusable
from prebake.media.text import clean_caption
from prebake.sources import sidecars
from prebake.sources.base import File, Input, Item, Scan, Source
from prebake.sources.sidecars import Sidecars
from prebake.sources.walk import Tree, existing_folder
from prebake.store.storage import PathLike


@dataclass(frozen=True)
class Folder(Source):
    """Pictures at any depth under `path`, with captions in `.txt` or `.caption` files of the same stem.

    `captions` is a folder that holds those files instead, and `masks` one of masks; both are matched by
    relative stem. `lines` says what a caption file of several lines means: "alternatives" (one is drawn
    at each load), "first" or "whole".
    """

    path: PathLike
    captions: PathLike | None = None
    masks: PathLike | None = None
    default_caption: str = ""
    _: KW_ONLY
    lines: str = "alternatives"

    def __post_init__(self) -> None:
        one_of("lines", self.lines, sidecars.LINES)

    def __str__(self) -> str:
        return str(self.path)

    def _scan(self, scan: Scan) -> None:
        root = existing_folder("The source", self.path)
        caption_root = root if self.captions is None else existing_folder("The captions folder", self.captions)
        mask_root = None if self.masks is None else existing_folder("The masks folder", self.masks)
        captions = Sidecars(scan, self.lines)
        pictures = []
        for stem, extension, relative, file in Tree(root, scan, [caption_root, mask_root]):
            if extension in images.EXTENSIONS:
                pictures.append((relative, stem, file))
            elif extension in sidecars.EXTENSIONS and caption_root == root:
                captions.add(stem, relative, file)
            else:
                scan.warnings.append((relative, "ignored: not a picture or its caption"))
        if caption_root != root:
            for stem, extension, relative, file in Tree(caption_root, scan):
                if extension in sidecars.EXTENSIONS:
                    captions.add(stem, relative, file)
        masks = {} if mask_root is None else _masks(mask_root, {stem for _, stem, _ in pictures}, scan)
        default = (clean_caption(self.default_caption),) if self.default_caption else ()
        pictures.sort(key=itemgetter(0))
        for id, stem, file in pictures:
            inputs: dict[str, Input] = {"image": file}
            if stem in masks:
                inputs["mask"] = masks[stem]
            try:
                scan.items.append(Item(id, inputs, captions.read(stem, id) or default))
            except Unusable as error:
                scan.rejected.append((id, str(error)))
        captions.finish()


def _masks(root: Path, stems: set[str], scan: Scan) -> dict[str, File]:
    masks = {}
    for stem, extension, relative, file in sorted(Tree(root, scan), key=itemgetter(2)):
        if extension not in images.EXTENSIONS or stem not in stems:
            scan.warnings.append((relative, "ignored: in the masks folder, but no picture has its stem"))
        elif stem in masks:
            scan.warnings.append((relative, "ignored: another mask has the same stem"))
        else:
            masks[stem] = file
    if stems and not masks:
        raise InputError(f"{root}: no mask matches a picture. The mask of a/b.jpg would be {root}/a/b.png.")
    return masks
