"""A sheet with a column for each photograph: the fixations, the glimpses in order, and the reconstruction."""

import math
from pathlib import Path

from PIL import Image, ImageDraw
from torch import Tensor

from .objective import Artifacts

SIDE, GAP = 192, 6
COLOURS = ["#ffd43b", "#4dd4ff", "#ff6b9d", "#8ce99a"]  # by eye


def _image(pixels: Tensor, side: int) -> Image.Image:
    array = ((pixels + 0.5).clamp(0, 1) * 255).round().byte().permute(1, 2, 0).cpu().numpy()
    return Image.fromarray(array).resize((side, side), Image.Resampling.NEAREST)


def _path(seen: Tensor, fixations: Tensor) -> Image.Image:
    image = _image(seen, SIDE).resize((3 * SIDE, 3 * SIDE), Image.Resampling.NEAREST)
    draw = ImageDraw.Draw(image)
    for eye, steps in enumerate((fixations.transpose(0, 1) * image.width).tolist()):
        colour = COLOURS[eye % len(COLOURS)]
        draw.line([(x, y) for x, y, _ in steps], colour, 3)
        for number, (x, y, _) in enumerate(steps, 1):
            draw.circle((x, y), 24, colour, "black", 2)
            draw.text((x, y), str(number), "black", anchor="mm", font_size=30)
    return image.resize((SIDE, SIDE), Image.Resampling.LANCZOS)


def _glimpses(glimpses: Tensor) -> Image.Image:
    across = math.ceil(math.sqrt(len(glimpses)))
    cell = (SIDE + 2) // across
    sheet = Image.new("RGB", (SIDE, cell * math.ceil(len(glimpses) / across) - 2), "white")
    for at, glimpse in enumerate(glimpses):
        sheet.paste(_image(glimpse, cell - 2), (at % across * cell, at // across * cell))
    return sheet


def save_picture(shown: Artifacts, path: Path, most: int = 6) -> None:
    # Across views, the other eyes' fixations lie in their own crops.
    eyes = slice(None) if shown.seen.equal(shown.target) else slice(1)
    columns = [
        [
            _image(shown.target[row], SIDE),
            _path(shown.seen[row], shown.fixations[row, :, eyes]),
            _glimpses(shown.glimpses[row].flatten(0, 1)),
            _image(shown.reconstruction[row], SIDE),
        ]
        for row in range(min(most, len(shown.target)))
    ]
    height = sum(panel.height + GAP for panel in columns[0]) - GAP
    sheet = Image.new("RGB", (len(columns) * (SIDE + GAP) - GAP, height), "white")
    for at, panels in enumerate(columns):
        top = 0
        for panel in panels:
            sheet.paste(panel, (at * (SIDE + GAP), top))
            top += panel.height + GAP
    sheet.save(path, quality=90)
