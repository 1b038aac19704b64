"""What Wan's image-to-video denoiser is told of a clip's first frame."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from PIL import Image

from prebake.encoders.base import ColumnSpec, Encode, Encoder, Environment, InputSpec, Output, PreparedEncoder
from prebake.encoders.latents import Fields
from prebake.encoders.models.precision import settle_compute, storage_dtype
from prebake.encoders.models.weights import borrowed
from prebake.encoders.pipelines.components import Components, inspect_model
from prebake.encoders.pipelines.latents import PipelineLatents
from prebake.encoders.vaes import Rule
from prebake.errors import InputError
from prebake.store.format.documents import digest_of
from prebake.store.format.shard import MAIN


def conditions(kind: str, parts: Components, latents: PipelineLatents) -> list[Encoder]:
    if kind != "WanImageToVideoPipeline":
        return []
    if parts.denoiser.get("pos_embed_seq_len"):
        raise InputError(f"This {kind} is conditioned on a last frame too, and prebake does not make those columns.")
    options: dict[str, Any] = vars(latents) | {"name": "condition", "posterior": "mean"}
    found: list[Encoder] = [_Condition(**options, first_only=bool(parts.index.get("expand_timesteps")))]
    if parts.denoiser.get("image_dim"):
        found.append(_ImageEmbeds(parts, latents.dtype, latents.precision, latents.input))
    return found


@dataclass(frozen=True, kw_only=True)
class _Condition(PipelineLatents):
    """The first frame and then grey, encoded as a whole clip, under a mask of what is given."""

    first_only: bool

    def _apply(self, encode: Callable[[torch.Tensor], Fields], pixels: torch.Tensor, rule: Rule) -> Fields:
        if self.first_only:
            return encode(pixels[:, :, :1])
        pixels[:, :, 1:] = 0
        latents = encode(pixels)[MAIN]
        given = latents.new_zeros((len(latents), rule.time or 1, *latents.shape[2:]))
        given[:, :, 0] = 1
        return {MAIN: torch.cat([given, latents], dim=1)}

    def _adapt(self, prepared: PreparedEncoder, rule: Rule) -> PreparedEncoder:
        settings = {**prepared.settings, "first_only": self.first_only}
        return replace(
            super()._adapt(prepared, rule), kind="condition", settings=settings, traits={MAIN: ColumnSpec("condition")}
        )


@dataclass(frozen=True)
class _ImageEmbeds(Encoder):
    """CLIP's second-last layer on the first frame, through the pipeline's own image processor."""

    parts: Components
    dtype: torch.dtype | str | None
    precision: str
    input: str
    name: str = "image_embeds"

    def _prepare(self, setup: Environment) -> PreparedEncoder:
        model, processor = self.parts.model("image_encoder"), self.parts.model("image_processor")
        facts = model.facts(setup.memo, "part 2", inspect_model)
        steps = processor.facts(setup.memo, "processor 2", _inspect_processor)
        compute = settle_compute(self.precision, self.name, {model: facts}, setup)

        @contextmanager
        def open() -> Iterator[Encode]:
            network, process = model.take(), processor.take()

            def encode(clips: torch.Tensor) -> Output:
                firsts = [Image.fromarray(each) for each in clips[:, :, 0].permute(0, 2, 3, 1).cpu().numpy()]
                pixels = process(images=firsts, return_tensors="pt")["pixel_values"]
                result = network(pixels.to(compute.device, compute.dtype), output_hidden_states=True)
                return Output({MAIN: result.hidden_states[-2]})

            with borrowed(network, compute.device, compute.dtype):
                yield encode

        return PreparedEncoder(
            self.name,
            "image_embeds",
            facts["identity"] | {"processor": steps["processor"], "precision": compute.precision},
            (InputSpec(self.input, "picture"),),
            open,
            {MAIN: ColumnSpec("condition")},
            storage=storage_dtype(self.dtype) or torch.float16,
            models=(model, processor),
            model_bytes=facts["bytes"],
            device=compute.device,
            origin=model.label,
            folder=model.own_folder,
            warnings=compute.warnings,
        )


def _inspect_processor(processor: Any) -> dict[str, Any]:
    settings = json.loads(processor.to_json_string())
    return {"processor": digest_of({name: each for name, each in settings.items() if "processor" not in name})}
