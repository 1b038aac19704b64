"""The pictures at the top of a row's card."""

from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image

from prebake.maintenance.report.pictures import SIDE, data_url


@dataclass(frozen=True)
class Tile:
    label: str
    image: Image.Image
    blocky: bool = False  # whether its cells stay square when it is enlarged


@dataclass(frozen=True)
class Figure:
    """A tile as the page shows it."""

    url: str
    alt: str
    caption: str | None
    blocky: bool
    aspect: float  # width over height
    overlays: Sequence[str] = ()  # the URLs of masks


@dataclass(frozen=True)
class Stage:
    figures: list[Figure]
    views: int | None = None  # a scene's figures are a grid this wide. Otherwise the first is large
    references: Sequence[Figure] = ()


def own_figure(tile: Tile, side: int = SIDE) -> Figure:
    """In the tile's own shape."""
    return Figure(
        url=data_url(tile.image, tile.blocky, side),
        alt=tile.label,
        caption=tile.label,
        blocky=tile.blocky,
        aspect=tile.image.width / tile.image.height,
    )


def picture_stage(tiles: Sequence[Tile], masks: Sequence[Image.Image], size: list[int] | None) -> Stage | None:
    """The masks lie over the first tile. `size` is the bucket's (height, width)."""
    if not tiles and masks:
        tiles = [Tile("mask", Image.new("RGB", masks[0].size, "grey"), blocky=True)]
    if not tiles:
        return None
    overlays = [data_url(mask, blocky=True) for mask in masks]
    figures = []
    for number, tile in enumerate(tiles):
        height, width = size or (tile.image.height, tile.image.width)
        figure = Figure(
            url=data_url(tile.image, tile.blocky),
            alt=tile.label,
            caption=tile.label,
            blocky=tile.blocky,
            aspect=width / height,
            overlays=overlays if number == 0 else (),
        )
        figures.append(figure)
    return Stage(figures)
