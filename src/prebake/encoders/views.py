"""Running a picture encoder on rows of several pictures: the frames of a clip, or the views of a scene."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch

from prebake.encoders.base import Encode, InputSpec, Output, PreparedEncoder
from prebake.errors import InputError
from prebake.store.tensor import Shape


def per_frame(
    encode: Callable[[torch.Tensor], Mapping[str, torch.Tensor]], clips: torch.Tensor, axis: int
) -> dict[str, torch.Tensor]:
    """`encode` on each frame of (B, C, F, H, W), with the frames along `axis` of its results."""
    results = [encode(frame) for frame in clips.unbind(2)]
    return {name: torch.stack([fields[name] for fields in results], axis) for name in results[0]}


def per_view(encoder: PreparedEncoder, colour: Shape) -> PreparedEncoder:
    """`encoder` on each view of `color`, whose shape is (V, 3, H, W). Its results get the view axis first."""
    for read in encoder.reads:
        if read.framed and read != InputSpec("image", "picture"):
            raise InputError(f"{encoder.name} reads {read.input!r}, but the only picture in a scene is its image.")
    if encoder.frames:
        raise InputError(f"{encoder.name} is a video model, and a scene's views are not a clip. Use a picture model.")
    views, _, height, width = colour
    pictures_at_once = max(1, min(encoder.batch, encoder.batch_pixels // (width * height)))
    view_bytes = encoder.entry_bytes

    @contextmanager
    def open() -> Iterator[Encode]:
        with encoder.open() as encode:
            yield partial(_encode_views, encode, views, pictures_at_once)

    return replace(
        encoder,
        settings={**encoder.settings, "views": True},
        reads=tuple(InputSpec("color", "tensor") if read.framed else read for read in encoder.reads),
        open=open,
        columns={name: replace(spec, views=True) for name, spec in encoder.columns.items()},
        entry_bytes=None if view_bytes is None else lambda *_: views * view_bytes((width, height), 1, ""),
        batch=max(1, pictures_at_once // views),
    )


def _encode_views(encode: Encode, views: int, pictures_at_once: int, *batches: torch.Tensor | list[str]) -> Output:
    rows = len(batches[0])
    by_view = [_one_for_each_view(batch, views) for batch in batches]
    outputs = []
    for start in range(0, rows * views, pictures_at_once):
        chunks = [batch[start : start + pictures_at_once] for batch in by_view]
        outputs.append(encode(*chunks))
    fields = {}
    for name in outputs[0].fields:
        joined = torch.cat([_stacked(output.fields[name]) for output in outputs])
        fields[name] = torch.unflatten(joined, 0, (rows, views))
    return Output(fields)


def _one_for_each_view(batch: torch.Tensor | list[str], views: int) -> torch.Tensor | list[str]:
    if isinstance(batch, list):
        return [caption for caption in batch for _ in range(views)]
    return batch.flatten(0, 1)


def _stacked(field: torch.Tensor | list[torch.Tensor]) -> torch.Tensor:
    return torch.stack(field) if isinstance(field, list) else field
