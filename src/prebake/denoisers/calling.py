"""`predict` and `check`: finding a denoiser's rule, and readying a batch for it."""

import logging
from typing import Any, NamedTuple

import torch
from torch import Tensor

from prebake.denoisers.base import DenoiserRule, Inputs
from prebake.denoisers.families import RULES, SDXL_SIZES
from prebake.denoisers.fitting import misfit
from prebake.errors import InputError, listed
from prebake.loading.cache import Readable
from prebake.store.format.schema import reference_latents
from prebake.transforms.base import Batch

_SDXL_PIXELS_A_LATENT = 8
_REMEDY = "Build the cache with --model set to this denoiser's pipeline"
_log = logging.getLogger("prebake")


class _Denoiser(NamedTuple):
    name: str
    model: Any  # within any wrappers
    rule: DenoiserRule


def predict(
    denoiser: torch.nn.Module, batch: Batch, noisy: Tensor, timesteps: Tensor | float, *, guidance: float | None = None
) -> Tensor:
    """The denoiser's output as its pipeline would hand it to the scheduler, in the layout of `batch["latents"]`.

    It is on the device of `noisy`, and in at least its precision.

    Args:
        denoiser: A UNet or transformer of diffusers. It may be within DDP, peft or `torch.compile`, which then run.
        batch: From a `Loader`, or `cache.prompts()`. Its columns are cast to the denoiser's dtype.
        noisy: The noised latents, in the layout of `batch["latents"]` and on the denoiser's device.
        timesteps: The scheduler's, from 0 to 1000: one for each row, or one for all.
        guidance: For a denoiser that has guidance distilled into it. Default: its pipeline's, which is 3.5 for Flux
            and Kontext and 4 for Flux2. Other denoisers ignore it.
    """
    found = _find(denoiser)
    _check_arguments(batch, noisy)
    if "latents" not in batch:
        batch = _sizes_in_generation(noisy) | batch
    needs = found.rule.needs(found.model.config)
    if problem := misfit(needs, batch, noisy):
        raise InputError(f"{found.name} {problem}. {_REMEDY}, and load the columns that it takes.")

    dtype = found.model.dtype

    def ready(values: Tensor) -> Tensor:
        return values.to(noisy.device, dtype if values.is_floating_point() else None)

    def run(**arguments: Any) -> Any:
        return denoiser(**arguments, return_dict=False)[0]

    inputs = Inputs(
        config=found.model.config,
        noisy=ready(noisy),
        timesteps=_for_each_row(timesteps, noisy),
        columns={name: ready(batch[name]) for name in needs.columns if name in batch},
        references=[ready(batch[name]) for name in reference_latents(batch)],
        guidance=guidance,
    )
    output = found.rule.call(run, inputs)
    return output.to(torch.promote_types(output.dtype, noisy.dtype))


def check(denoiser: torch.nn.Module, cache: Readable, *, pipeline: str | None = None) -> None:
    """Raise `InputError` unless this cache, view or mix was made for the denoiser's family and has what it takes.

    `predict` checks a batch's columns and shapes, but only the cache knows which family made them. Latents that were
    imported get a warning, since they may not be normalised.

    Args:
        pipeline: Its pipeline's class, by name. This tells Qwen-Image from its edit models, whose denoisers are alike.
    """
    found = _find(denoiser)
    if not isinstance(cache, Readable):
        raise InputError(f"check takes what prebake.open or prebake.mix returns, not {type(cache).__name__}.")
    made_for = cache._content.pipeline_class
    taker, taken = found.name, found.rule.pipelines
    if pipeline is not None and pipeline in taken:
        taker, taken = pipeline, (pipeline,)
    if made_for is not None and made_for not in taken:
        raise InputError(f"{taker} does not take the text of {made_for}, which this cache holds. {_REMEDY}.")
    cache._require_split()
    if not len(cache) or "latents" not in cache.columns:
        raise InputError(f"{found.name} takes latents, and this cache has none. {_REMEDY}.")
    batch = cache._read(cache._rows[:1])
    if problem := misfit(found.rule.needs(found.model.config), batch, batch["latents"]):
        raise InputError(f"{found.name} {problem}. {_REMEDY}.")
    if any(record.name == "latents" and record.kind == "supplied" for record in cache._content.encoders):
        _log.warning(
            "warning: these latents were imported or supplied, so they may not be normalised for %s.", found.name
        )


def _find(denoiser: Any) -> _Denoiser:
    """Every wrapper keeps the model among its modules, so none need be known by name."""
    if not isinstance(denoiser, torch.nn.Module):
        raise InputError(f"The denoiser must be a pipeline's unet or transformer, not a {type(denoiser).__name__}.")
    for module in denoiser.modules():
        for ancestor in type(module).__mro__:
            if ancestor.__name__ in RULES:
                return _Denoiser(ancestor.__name__, module, RULES[ancestor.__name__])
    model = next((module for module in denoiser.modules() if "_internal_dict" in vars(module)), denoiser)
    raise InputError(f"prebake cannot call a {type(model).__name__}, only {listed(list(RULES), len(RULES))}.")


def _check_arguments(batch: Any, noisy: Any) -> None:
    if not isinstance(batch, dict):
        raise InputError(f"batch must be a Loader's dict, not a {type(batch).__name__}.")
    if not isinstance(noisy, Tensor) or not noisy.is_floating_point() or noisy.ndim < 4:
        given = f"{noisy.dtype} of shape {tuple(noisy.shape)}" if isinstance(noisy, Tensor) else type(noisy).__name__
        raise InputError(f"noisy must be a batch of latents as they are stored, and not packed. It is {given}.")
    if "latents" in batch and batch["latents"].shape != noisy.shape:
        stored = tuple(batch["latents"].shape)
        raise InputError(f"noisy must have the shape of the batch's latents, {stored}, not {tuple(noisy.shape)}.")
    if "text" in batch and len(batch["text"]) != len(noisy):
        raise InputError(f"noisy has {len(noisy)} rows, and the batch's text has {len(batch['text'])}.")


def _for_each_row(timesteps: Tensor | float, noisy: Tensor) -> Tensor:
    values = torch.as_tensor(timesteps, dtype=torch.float32, device=noisy.device).flatten()
    if len(values) not in (1, len(noisy)):
        raise InputError(f"timesteps must have one value, or one for each of the {len(noisy)} rows, not {len(values)}.")
    return values.expand(len(noisy))


def _sizes_in_generation(noisy: Tensor) -> Batch:
    """A prompt has no picture. SDXL's pipeline then asks for an uncropped one, of the size that it makes."""
    size = torch.tensor(noisy.shape[-2:]).expand(len(noisy), 2) * _SDXL_PIXELS_A_LATENT
    return dict(zip(SDXL_SIZES, (size, torch.zeros_like(size), size), strict=True))
