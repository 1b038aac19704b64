"""amoe's `build_cache`, on a prebake cache."""

import logging
import tempfile
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from prebake.builder.build import build
from prebake.compat._stretched import Stretched
from prebake.encoders.base import Encoder
from prebake.encoders.latents import Latents
from prebake.encoders.text import Text
from prebake.encoders.vaes import rule_of
from prebake.errors import InputError, listed, whole_number
from prebake.loading.cache import open
from prebake.loading.loader import Loader
from prebake.store.storage.base import PathLike
from prebake.transforms import SamplePosterior

__all__ = ["build_cache"]

_KEYS = {"latents": "lat", "text": "ehs", "mask": "blob"}
_log = logging.getLogger("prebake")


@dataclass(frozen=True)
class _Unmasked(Text):
    def _padding(self, facts: dict[str, Any]) -> tuple[bool, bool]:
        return False, False


def build_cache(
    image_dir: PathLike,
    pipe: Any,
    *,
    captions: PathLike | Mapping[str, str] | None = None,
    n_val: int = 256,
    size: int = 512,
    blob_masks: PathLike | None = None,
    device: str | torch.device = "auto",
    batch: int = 8,
    cache_dir: PathLike | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Float32 `lat`, `ehs` and, with masks, `blob` and `blob_empty_count`. The last `n_val` images are `val_*`.

    Args:
        image_dir: Its own files are read in sorted order, and stretched to `size` x `size`.
        pipe: Anything with `vae`, `text_encoder` and `tokenizer`.
        captions: A text file with one line an image, or a dict from stems or file names to captions.
        blob_masks: A folder of masks with the images' stems. A cell that one touches is 1.
        cache_dir: Keep the encoded tensors here, so that the next call encodes only what has changed.
        seed: Of the draw from the posterior.
    """
    n_val = whole_number("n_val", n_val, 0)
    size = whole_number("size", size)
    if lacking := [name for name in ("vae", "text_encoder", "tokenizer") if getattr(pipe, name, None) is None]:
        raise InputError(f"pipe has no {listed(lacking)}. Give a pipeline such as Stable Diffusion's.")
    rule = rule_of(pipe.vae)
    source = Stretched(image_dir, size, captions, blob_masks, rule.factor * rule.fold, n_val)
    encoders: list[Encoder] = [
        Latents(pipe.vae, dtype=torch.float32),
        _Unmasked(pipe.text_encoder, pipe.tokenizer, dtype=torch.float32),
    ]
    with nullcontext(cache_dir) if cache_dir else _scratch() as place:
        build(source, place, encoders=encoders, device=device, batch_size=batch, max_rejected=1, world_size=1)
        drawn = _draw_all(place, source, seed)
    cut = len(drawn["id"]) - n_val
    result: dict[str, Any] = {}
    for column, key in _KEYS.items():
        if column in drawn:
            # Copies, since saving a view saves all that it is a view of.
            result[key] = drawn[column][:cut].clone()
            if n_val:
                result[f"val_{key}"] = drawn[column][cut:].clone()
    if blob_masks is not None:
        empty = [id for id, blob in zip(drawn["id"], drawn["mask"], strict=True) if not blob.any()]
        result["blob_empty_count"] = len(empty)
        if empty:
            _log.warning("%d of %d MASKS ARE MISSING OR EMPTY: %s.", len(empty), len(drawn["id"]), listed(empty))
    return result


def _scratch() -> tempfile.TemporaryDirectory[str]:
    # Windows keeps a file that is mapped, and an error's traceback may hold some.
    return tempfile.TemporaryDirectory(prefix="prebake-", ignore_cleanup_errors=True)


def _draw_all(cache: PathLike, source: Stretched, seed: int) -> dict[str, Any]:
    """Every row as one batch."""
    with open(cache) as rows:
        source.check_count(len(rows))
        (batch,) = Loader(
            rows,
            len(rows),
            shuffle=False,
            seed=seed,
            transforms=[SamplePosterior()],
            rank=0,
            world_size=1,
            read="pread",
            prefetch=0,
        )
    return batch
