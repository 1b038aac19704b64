"""A folder as amoe reads it: its own pictures in sorted order, stretched to a square."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from prebake.builder.placing import borrowed_turn
from prebake.errors import InputError, counted, listed
from prebake.media import images
from prebake.media.colour import WHITE
from prebake.media.limits import Unusable
from prebake.media.masks import mask_cells, mask_shares
from prebake.media.sizing import Placement
from prebake.sources.base import Item, ItemBatch, Scan, Source, batched, derived_stamp
from prebake.sources.captions.files import one_line_each, read_text
from prebake.sources.fields import caption_tuple
from prebake.sources.inputs import File, Home, Input
from prebake.sources.paths import place_at
from prebake.sources.walk import Tree, existing_folder, match_key
from prebake.store.storage.base import PathLike
from prebake.store.tensor import RawTensor


@dataclass(slots=True)
class _Square(Input):
    file: File
    size: int

    @property
    def home(self) -> Home:
        return Home.RECIPE

    def stamped(self) -> bytes | None:
        return derived_stamp(self.file.stamp, "stretched", images.PREPROCESSING, self.size)

    @property
    def whole(self) -> list[Placement]:
        return [Placement((self.size, self.size), (self.size, self.size), 0, 0, False)]

    def load(self) -> RawTensor:
        return RawTensor.of(images.decode_picture(self.file.load(), self.whole, WHITE)[0].transpose(2, 0, 1))


@dataclass(slots=True)
class _Blob(Input):
    """A mask as cells of 0 and 1."""

    file: File | None
    picture: _Square
    stride: int

    @property
    def home(self) -> Home:
        return Home.RECIPE

    def stamped(self) -> bytes | None:
        stamps = self.file and self.file.stamp, self.picture.stamped()
        return derived_stamp(self.picture.stamped(), stamps, self.stride) if all(stamps) else None

    def load(self) -> RawTensor:
        shares = np.zeros((1, 1))
        turn = None
        if self.file:
            shares = mask_shares(content := self.file.load())
            with suppress(Unusable):  # any shape is stretched
                turn = borrowed_turn(
                    "mask", images.picture_header(content), images.picture_header(self.picture.file.load())
                )
        covered = (shares > shares.max() / 2).astype(np.float32)
        return RawTensor.of((mask_cells(covered, self.picture.whole, self.stride, turn)[0] > 0).astype(np.float32))


@dataclass(frozen=True)
class Stretched(Source):
    folder: PathLike
    size: int
    captions: Any
    masks: PathLike | None
    stride: int
    held_out: int

    def __str__(self) -> str:
        return str(self.folder)

    def check_count(self, count: int) -> None:
        if 0 < count <= self.held_out:
            found = counted(count, "usable picture")
            raise InputError(f"{self} has {found}, so n_val={self.held_out} would leave none to train on. Lower it.")

    def _scan(self, scan: Scan) -> Iterator[ItemBatch]:
        files = _pictures("image_dir", self.folder, scan)
        self.check_count(len(files))
        masks = {} if self.masks is None else dict(_pictures("blob_masks", self.masks, Scan()).values())
        scan.stored = {} if self.masks is None else {"mask": "mask"}
        try:
            captions = [caption_tuple(caption)[:1] for caption in self._captions(files, scan)]
        except Unusable as error:
            raise InputError(f"captions: {error}.") from error
        items = []
        for (name, (stem, file)), texts in zip(files.items(), captions, strict=True):
            picture = _Square(file, self.size)
            items.append(Item(name, {"image": picture}, texts))
            if self.masks is not None:
                items[-1].inputs["mask"] = _Blob(masks.get(stem), picture, self.stride)
        return batched(items)

    def _captions(self, files: dict[str, tuple[str, File]], scan: Scan) -> list[Any]:
        if self.captions is None:
            return [None] * len(files)
        if isinstance(self.captions, list | tuple):
            raise InputError(
                "captions cannot be a list, whose order is unsure. Give a dict from stems, or a text file."
            )
        if not isinstance(self.captions, Mapping):
            path = place_at("captions", self.captions)
            return one_line_each(read_text(path, scan), path.name, len(files))
        given = {match_key(str(key)): text for key, text in self.captions.items()}
        keys = [match_key(name) if match_key(name) in given else stem for name, (stem, _) in files.items()]
        if shared := [key for key, count in Counter(keys).items() if count > 1 and key in given]:
            raise InputError(f"Several pictures have the stem {listed(shared)}. Key their captions by file name.")
        unused = sorted(given.keys() - set(keys))
        bare = [key for key in keys if key not in given]
        if unused and bare:
            raise InputError(f"captions has {listed(unused, 3)}, which match no picture, and lacks {listed(bare, 3)}.")
        scan.warn_all(unused, "a caption without a picture")
        return [given.get(key) for key in keys]


def _pictures(what: str, folder: PathLike, scan: Scan) -> dict[str, tuple[str, File]]:
    """Each one's stem and file, by name."""
    tree = Tree(existing_folder(what, folder), scan)
    found = {name: (stem, file) for stem, kind, name, file in tree if kind in images.EXTENSIONS and "/" not in name}
    return dict(sorted(found.items()))
