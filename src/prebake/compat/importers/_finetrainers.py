"""finetrainers' precomputed conditions and latents."""

from pathlib import Path
from typing import Any

import torch

from prebake.compat._pairs import find_pairs
from prebake.compat._torch_files import load_weights
from prebake.compat.importers._base import Original
from prebake.media.limits import Unusable
from prebake.sources.base import Item, Scan
from prebake.store.format.schema import RESERVED

_NAMES = {
    **dict.fromkeys(("prompt_embeds", "encoder_hidden_states"), "text"),
    **dict.fromkeys(("prompt_attention_mask", "encoder_attention_mask"), "text_mask"),
    **dict.fromkeys(("pooled_prompt_embeds", "pooled_projections"), "text_pooled"),
}
_PER_CHANNEL = ("latents_mean", "latents_std")
_RAW = "these are the VAE's own values. Its scale and shift are not known here, so apply them in training"


class PrecomputedPairs(Original):
    tool = "finetrainers"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._pairs, self._unpaired = find_pairs(path)
        self.ids = list(self._pairs)
        self._lengths: set[int] = set()

    def _row(self, index: int) -> dict[str, Any]:
        row: dict[str, Any] = {}
        for path in self._pairs[self.ids[index]]:
            try:
                row |= _converted(load_weights(path), row)
            except Unusable as error:
                raise Unusable(f"{path.name}: {error}") from error
        if "text" in row:
            self._lengths.add(len(row["text"]))
        return row

    def finish(self, items: list[Item], scan: Scan) -> None:
        for id, reason in self._unpaired:
            scan.reject(id, reason)
        if "latents" in scan.stored:
            scan.warn("latents", _RAW)
        if len(self._lengths) > 1 and scan.stored.pop("text_mask", ""):
            # The loader's own text_mask will mark where each row's text ends.
            scan.stored["attention_mask"] = "tensor"
            for inputs in (item.inputs for item in items if "text_mask" in item.inputs):
                inputs["attention_mask"] = inputs.pop("text_mask")


def _converted(content: Any, taken: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(content, dict):
        raise Unusable(f"it holds a {type(content).__name__}, and not a dict")
    found: dict[str, Any] = {}
    for key, value in content.items():
        name = str(key if _NAMES.get(key) in (*found, *taken) else _NAMES.get(key, key))
        if name in RESERVED and name != "caption":
            name = f"saved_{name}"
        if not isinstance(value, torch.Tensor):
            if value is not None:
                found[name] = value
        elif key in _PER_CHANNEL:
            found[f"vae_{key}"] = value.clone()
        elif (key == "latents" or key in _NAMES) and value.shape[:1] != (1,):
            raise Unusable(f"its {key} has the shape {tuple(value.shape)}, where one sample's starts with 1")
        elif key == "latents":
            found |= _posterior(value[0].transpose(0, 1) if _frames_first(value[0], content, taken) else value[0])
        else:
            found[name] = (value[0] if value.shape[:1] == (1,) else value).clone()
    return found


def _frames_first(moments: torch.Tensor, content: dict[str, Any], conditions: dict[str, Any]) -> bool:
    """CogVideoX's 2 x 16 channels follow its frames. Wan and LTX save their mean, and Hunyuan has pooled text."""
    others = "latents_mean" in content or (len(moments) == 32 and "text_pooled" in conditions)
    return moments.ndim == 4 and moments.shape[1] == 32 and not others


def _posterior(moments: torch.Tensor) -> dict[str, torch.Tensor]:
    if not moments.ndim or len(moments) % 2:
        raise Unusable(f"its latents, {tuple(moments.shape)}, are not a mean and a log-variance")
    mean, log_variance = moments.chunk(2)
    # The bounds are those of diffusers' posterior.
    return {"latents": mean.clone(), "latents_std": (log_variance.float().clamp(-30, 20) / 2).exp()}
