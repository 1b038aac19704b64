"""Picture encoders on a source whose rows are several views of one scene."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from prebake.encoders.base import Encode, InputSpec, Output, PreparedEncoder
from prebake.errors import InputError
from prebake.store.tensor import Shape


def per_view(encoder: PreparedEncoder, colour: Shape) -> PreparedEncoder:
    """`encoder` on each view of `color`, whose shape is (V, 3, H, W). Its results get the view axis first."""
    views, size = colour[0], (colour[3], colour[2])
    if unknown := [read.input for read in encoder.reads if read.framed and read != InputSpec("image", "picture")]:
        raise InputError(f"{encoder.name} reads {unknown[0]!r}, but the only picture in a scene is its image.")
    if encoder.frames:
        raise InputError(f"{encoder.name} is a video model, and a scene's views are not a clip. Use a picture model.")
    most, estimate = max(1, min(encoder.batch, encoder.batch_pixels // (size[0] * size[1]))), encoder.entry_bytes

    @contextmanager
    def open() -> Iterator[Encode]:
        with encoder.open() as encode:

            def encode_views(*batches: Any) -> Output:
                rows, flat = len(batches[0]), [_flattened(each, views) for each in batches]
                parts = [encode(*(each[at : at + most] for each in flat)) for at in range(0, rows * views, most)]
                joined = {name: torch.cat([_stacked(part.fields[name]) for part in parts]) for name in parts[0].fields}
                return Output({name: torch.unflatten(each, 0, (rows, views)) for name, each in joined.items()})

            yield encode_views

    return replace(
        encoder,
        settings={**encoder.settings, "views": True},
        reads=tuple(InputSpec("color", "tensor") if read.framed else read for read in encoder.reads),
        open=open,
        traits={name: replace(each, views=True) for name, each in encoder.traits.items()},
        entry_bytes=estimate and (lambda *_: views * estimate(size, 1, "")),
        batch=max(1, most // views),
    )


def _flattened(batch: torch.Tensor | list[str], views: int) -> Any:
    return [text for text in batch for _ in range(views)] if isinstance(batch, list) else batch.flatten(0, 1)


def _stacked(field: torch.Tensor | list[torch.Tensor]) -> torch.Tensor:
    return torch.stack(field) if isinstance(field, list) else field
