"""`Scenes`: a torch Dataset and a source."""

import logging
import math
import operator
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import Dataset

from prebake._threads import core_count
from prebake.errors import InputError, import_extra, listed, one_of, whole_number
from prebake.media import images
from prebake.media.limits import Unusable
from prebake.media.records import ABSENT, DIGEST, REASON, content_digest, make_record
from prebake.scenes.layout import KINDS, Settings
from prebake.scenes.processes import Renderers
from prebake.scenes.render import RENDERER, render_sample, sample_layout
from prebake.scenes.textures import Picture
from prebake.sources.base import Item, ItemBatch, Scan, Source, batched
from prebake.sources.inputs import Promised, failure
from prebake.sources.walk import Tree, local_folder
from prebake.store.format.documents import digest_of
from prebake.store.storage.base import PathLike
from prebake.store.tensor import RawTensor

_log = logging.getLogger("prebake")
_LONGEST_SIDE = 16384


class Scenes(Dataset[dict[str, torch.Tensor]], Source):
    """Random scenes, each seen by several cameras. Sample i is a function of the arguments and i, not of `count`.

    Args:
        count: The number of samples.
        seed: Chooses the scenes. Their objects and textures do not depend on the size or `antialias`.
        views: Cameras for each scene.
        kind: "room" (objects among six walls) or "object" (one cluster, seen from all round).
        fovy: The vertical field of view in radians, or a range from which each view's is drawn.
        textures: A folder of pictures, in place of the procedural textures.
        antialias: Four samples a pixel, for colour alone.
        processes: How many render during a build. By default, one for each core.
    """

    def __init__(
        self,
        count: int,
        *,
        seed: int = 0,
        views: int = 4,
        width: int = 256,
        height: int = 256,
        kind: str = "room",
        fovy: float | tuple[float, float] = math.pi / 4,
        textures: PathLike | None = None,
        antialias: bool = False,
        processes: int | None = None,
    ) -> None:
        self._count = whole_number("count", count)
        self._processes = None if processes is None else whole_number("processes", processes)
        width, height = whole_number("width", width), whole_number("height", height)
        if max(width, height) > _LONGEST_SIDE:
            raise InputError(f"A view's sides can be up to {_LONGEST_SIDE}, not {width}x{height}.")
        settings = Settings(
            seed=whole_number("seed", seed, 0),
            views=whole_number("views", views),
            width=width,
            height=height,
            kind=one_of("kind", kind, KINDS),
            fovy=_fovy(fovy),
            antialias=bool(antialias),
        )
        import_extra("embreex", "scenes")
        self._settings = settings if textures is None else replace(settings, pictures=_pictures(textures))

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        position = operator.index(index)
        if not -self._count <= position < self._count:
            raise IndexError(f"There is no scene {position} among {self._count}.")
        sample = render_sample(self._settings, position % self._count)
        return {name: torch.from_numpy(values) for name, values in sample.items()}

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        return (self[index] for index in range(self._count))

    def __str__(self) -> str:
        settings = self._settings
        return f"Scenes({settings.kind}, seed {settings.seed}, {settings.views} x {settings.width}x{settings.height})"

    def _scan(self, scan: Scan) -> Iterator[ItemBatch]:
        settings = self._settings
        layout = sample_layout(self._settings)
        renderers = Renderers(settings, self._processes or core_count())
        scan.resources.callback(renderers.close)
        scan.stored = dict.fromkeys(layout, "tensor") | {"color": "pixels"}
        scan.views = layout["color"][1]
        pictures = [picture.digest.hex() for picture in settings.pictures]
        recipe = digest_of(asdict(replace(settings, pictures=())) | {"pictures": pictures, "renderer": RENDERER})
        parts = [
            _Part(renderers, recipe, name, math.prod(shape) * np.dtype(dtype).itemsize)
            for name, (dtype, shape) in layout.items()
        ]
        return batched(Item(str(at), {part.name: _Rendered(part, at) for part in parts}) for at in range(self._count))


@dataclass(frozen=True)
class _Part:
    renderers: Renderers
    recipe: str
    name: str
    size: int


@dataclass(slots=True)
class _Rendered(Promised):
    part: _Part
    index: int

    @property
    def digest(self) -> bytes:
        return xxhash.xxh3_128_digest(f"scene {self.part.recipe} {self.index} {self.part.name}".encode())

    def known_bytes(self) -> int:
        return self.part.size

    def load(self) -> RawTensor:
        return RawTensor.of(self.part.renderers.sample(self.index)[self.part.name])


def _fovy(given: Any) -> tuple[float, float]:
    ends = tuple(given) if isinstance(given, tuple | list) else (given, given)
    numbers = len(ends) == 2 and all(hasattr(end, "__float__") for end in ends)
    if not numbers or not math.radians(5) <= ends[0] <= ends[1] <= math.radians(150):
        raise InputError(
            f"fovy is an angle, or (low, high), from 5 to 150 degrees: in radians, 0.088 to 2.617, not {given!r}."
        )
    return float(ends[0]), float(ends[1])


def _pictures(folder: PathLike) -> tuple[Picture, ...]:
    """In order of their digests, so that renaming or copying one changes no scene."""
    found = {}
    skipped = []
    for _, extension, name, file in Tree(local_folder("The folder of textures", folder), Scan()):
        if extension in images.EXTENSIONS:
            try:
                content = file.load()
                record = make_record(content, content_digest(content))
                if len(record) > len(ABSENT):
                    raise Unusable(record[REASON].decode())
                found[record[DIGEST]] = file.path
            except (OSError, Unusable) as error:
                skipped.append(f"{name} ({failure(error)})")
    if skipped:
        _log.warning("These textures are left out: %s.", listed(sorted(skipped)))
    if not found:
        raise InputError(f"{folder} holds no pictures to use as textures.")
    return tuple(Picture(*pair) for pair in sorted(found.items()))
