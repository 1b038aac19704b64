"""What an image-to-video denoiser is told of a clip's first frame."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from PIL import Image
from torch.nn import functional

from prebake.encoders.base import ColumnSpec, Encode, Encoder, Environment, InputSpec, Output, PreparedEncoder
from prebake.encoders.latents import Fields, RunVae
from prebake.encoders.models.loading import Description
from prebake.encoders.models.precision import choose_placement, storage_dtype
from prebake.encoders.models.weights import borrowed
from prebake.encoders.pipelines.components import Components, describe_network
from prebake.encoders.pipelines.latents import PipelineLatents
from prebake.encoders.vaes import VaeRule
from prebake.errors import InputError
from prebake.store.format.documents import digest_of
from prebake.store.format.shard import MAIN


def wan(components: Components, latents: PipelineLatents) -> list[Encoder]:
    if components.denoiser.get("pos_embed_seq_len"):
        raise InputError(
            "This WanImageToVideoPipeline is conditioned on a last frame too, and prebake does not make those columns."
        )
    first_only = bool(components.config.get("expand_timesteps"))
    encoders: list[Encoder] = [_WanCondition(**_options_of(latents), first_only=first_only)]
    if components.denoiser.get("image_dim"):
        encoders.append(_ImageEmbeds(components, latents, "image_processor", layer=-2, prefers_fp32=True))
    return encoders


def hunyuan_video_15(components: Components, latents: PipelineLatents) -> list[Encoder]:
    condition = _HunyuanVideo15Condition(**_options_of(latents))
    return [condition, _ImageEmbeds(components, latents, "feature_extractor", layer=None)]


def _options_of(latents: PipelineLatents) -> dict[str, Any]:
    return vars(latents) | {"name": "condition", "posterior": "mean"}


@dataclass(frozen=True, kw_only=True)
class _Condition(PipelineLatents):
    def _for_references(self, count: int) -> list[Encoder]:
        return [self]

    def _adapt(self, prepared: PreparedEncoder, rule: VaeRule) -> PreparedEncoder:
        return replace(super()._adapt(prepared, rule), kind="condition", columns={MAIN: ColumnSpec("condition")})


@dataclass(frozen=True, kw_only=True)
class _HunyuanVideo15Condition(_Condition):
    """The first frame's latents and then zeros, over a channel that marks what is given."""

    def _encode_pixels(self, run_vae: RunVae, pixels: torch.Tensor, rule: VaeRule) -> Fields:
        first = run_vae(pixels[:, :, :1])[MAIN]
        given = torch.cat([first, torch.ones_like(first[:, :1])], dim=1)
        later_frames = (pixels.shape[2] - 1) // (rule.time or 1)
        return {MAIN: functional.pad(given, (0, 0, 0, 0, 0, later_frames))}


@dataclass(frozen=True, kw_only=True)
class _WanCondition(_Condition):
    """The first frame and then grey, encoded as a whole clip, under a mask of what is given."""

    first_only: bool  # the 5B model takes the first frame's latents alone

    def _encode_pixels(self, run_vae: RunVae, pixels: torch.Tensor, rule: VaeRule) -> Fields:
        if self.first_only:
            return run_vae(pixels[:, :, :1])
        pixels[:, :, 1:] = 0
        latents = run_vae(pixels)[MAIN]
        mask = latents.new_zeros((len(latents), rule.time or 1, *latents.shape[2:]))
        mask[:, :, 0] = 1
        return {MAIN: torch.cat([mask, latents], dim=1)}

    def _adapt(self, prepared: PreparedEncoder, rule: VaeRule) -> PreparedEncoder:
        return replace(super()._adapt(prepared, rule), settings={**prepared.settings, "first_only": self.first_only})


@dataclass(frozen=True)
class _ImageEmbeds(Encoder):
    """An image encoder's view of the first frame, through the pipeline's own image processor."""

    components: Components
    latents: PipelineLatents  # whose input, precision and dtype it shares
    processor: str  # the component's name
    layer: int | None  # of the hidden states. None for the model's own output
    name: str = "image_embeds"
    prefers_fp32: bool = False  # where diffusers runs it so beside a bf16 denoiser

    @property
    def _reads(self) -> tuple[InputSpec, ...]:
        return self.latents._reads

    def _prepare(self, environment: Environment) -> PreparedEncoder:
        processor = self.components.model(self.processor)
        model = self.components.model("image_encoder")
        description = describe_network(model, environment.memo)
        processor_description = processor.describe(environment.memo, "processor 2", inspect_processor)
        placement = choose_placement(
            self.latents.precision, self.name, {model: description}, environment, prefers_fp32=self.prefers_fp32
        )

        @contextmanager
        def open() -> Iterator[Encode]:
            network = model.take()
            process = processor.take()

            def encode(clips: torch.Tensor) -> Output:
                first_frames = clips[:, :, 0].permute(0, 2, 3, 1).cpu().numpy()
                pictures = [Image.fromarray(frame) for frame in first_frames]
                pixels = process(images=pictures, return_tensors="pt")["pixel_values"]
                result = network(pixels.to(placement.device, placement.dtype), output_hidden_states=True)
                return Output(
                    {MAIN: result.last_hidden_state if self.layer is None else result.hidden_states[self.layer]}
                )

            with borrowed(network, placement.device, placement.dtype):
                yield encode

        return PreparedEncoder(
            name=self.name,
            kind="image_embeds",
            settings={
                **description["identity"],
                "processor": processor_description["processor"],
                "precision": placement.precision,
                **({} if self.layer == -2 else {"layer": self.layer}),  # Wan's keys name no layer
            },
            reads=self._reads,
            open=open,
            columns={MAIN: ColumnSpec("condition")},
            storage=storage_dtype(self.latents.dtype) or torch.float16,
            models=(model, processor),
            model_bytes=description["bytes"],
            device=placement.device,
            origin=model.label,
            folder=model.own_folder,
            warnings=placement.warnings,
        )


def inspect_processor(processor: Any) -> Description:
    """Without the names of its classes, which differ with the backend."""
    settings = json.loads(processor.to_json_string())
    return {"processor": digest_of({name: value for name, value in settings.items() if "processor" not in name})}
