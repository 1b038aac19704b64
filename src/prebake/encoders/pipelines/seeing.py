"""The text of Qwen-Image's edit models, whose text encoder sees a row's references.

Their pipelines' `encode_prompt` is not used. Under transformers 5 it gives the pictures' tokens the positions of text,
and its processor needs torchvision.
"""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from prebake.encoders.base import Encode, Encoder, Environment, InputSpec, Output, PreparedEncoder
from prebake.encoders.models.loading import Model, quiet
from prebake.encoders.pipelines.conditions import inspect_processor
from prebake.encoders.pipelines.prompts import PipelineText
from prebake.errors import InputError
from prebake.media.references import Sizing
from prebake.media.sizing import Size
from prebake.sources.base import References
from prebake.store.format.schema import reference_name

_TOKEN_PIXELS = 28 * 28  # for estimating the disk
_PICTURE = "<|image_pad|>"


@dataclass(frozen=True, kw_only=True)
class SeeingText(PipelineText):
    references: int = 1

    @property
    def _reads(self) -> tuple[InputSpec, ...]:
        pictures = (InputSpec(reference_name(number), "picture") for number in range(self.references))
        return (*super()._reads, *pictures)

    @property
    def _references(self) -> References:
        return References.ALL

    def _for_references(self, count: int) -> list[Encoder]:
        return [replace(self, references=self.family.used_references(count))]

    def _prepare(self, environment: Environment) -> PreparedEncoder:
        assert self.family.references is not None
        if "max_sequence_length" in self.options:
            raise InputError(f"{self.family.name} never cuts a caption, so it takes no max_length.")
        processor = self._processor()
        description = processor.describe(environment.memo, "qwen's processor 1", inspect_processor)
        text = super()._prepare(environment)
        sizing = Sizing(self.family.references.size, area=self.family.references.seen_area)
        pictures = [InputSpec(reference_name(number), "picture", sizing=sizing) for number in range(self.references)]

        @contextmanager
        def open() -> Iterator[Encode]:
            with text.open() as encode_text:
                process = processor.take()

                def encode(captions: list[str], *batches: torch.Tensor) -> Output:
                    present = [batch.permute(0, 2, 3, 1).cpu().numpy() for batch in batches if batch.numel()]
                    by_row = [Image.fromarray(batch[row]) for row in range(len(captions)) for batch in present]
                    return encode_text(captions, seen=process(images=by_row, return_tensors="pt"))

                yield encode

        def entry_bytes(size: Size, frames: int, caption: str) -> int:
            assert text.entry_bytes is not None
            token_bytes = text.entry_bytes(size, frames, "") // 2  # the empty caption is taken for two tokens
            return text.entry_bytes(size, frames, caption) + size[0] * size[1] // _TOKEN_PIXELS * token_bytes

        return replace(
            text,
            settings={**text.settings, **description, "max_length": None},
            reads=(*text.reads, *pictures),
            open=open,
            entry_bytes=entry_bytes,
            batch_pixels=1 << 21,
            takes=self.family.takes,
            native_size=self.family.size(self.components.denoiser, 8),
            models=(*text.models, processor),
        )

    def _processor(self) -> Model:
        """Its half for pictures."""
        if location := self.components.location:
            return Model(location.inside("processor"), _load_processor, has_weights=False)
        processor = self.components.find("processor")
        return Model(getattr(processor, "image_processor", processor), _load_processor, has_weights=False)


def _load_processor(folder: Path, variant: str | None) -> Any:
    with quiet("transformers") as transformers:
        # Before the backends were split, the plain name was the one on Pillow.
        kind = getattr(transformers, "Qwen2VLImageProcessorPil", None) or transformers.Qwen2VLImageProcessor
        return kind.from_pretrained(str(folder))


def qwen_edit(pipeline: Any, captions: list[str], *, device: torch.device, seen: Any, **_: Any) -> Sequence[Any]:
    """`seen` is the processor's view of all the rows' pictures. Each row has as many, of the same sizes."""
    model, template = pipeline.text_encoder, pipeline.prompt_template_encode
    grids = seen["image_grid_thw"]
    counts = (grids[: len(grids) // len(captions)].prod(1) // model.config.vision_config.spatial_merge_size**2).tolist()
    if _PICTURE in template:
        template, before = template.replace(_PICTURE, _PICTURE * counts[0]), ""
    else:
        before = "".join(
            f"Picture {number}: <|vision_start|>{_PICTURE * count}<|vision_end|>"
            for number, count in enumerate(counts, 1)
        )
    # A caption that spelled the token would be taken for one more piece of a picture.
    texts = [template.format(before + caption.replace(_PICTURE, "<|image pad|>")) for caption in captions]
    tokens = pipeline.tokenizer(texts, padding=True, padding_side="right", return_tensors="pt")
    inputs = {name: tokens[name] for name in ("input_ids", "attention_mask")} | dict(seen)
    if "mm_token_type_ids" in inspect.signature(model.forward).parameters:
        inputs["mm_token_type_ids"] = (tokens["input_ids"] == model.config.image_token_id).int()
    inputs = {name: value.to(device) for name, value in inputs.items()}
    states = model(**inputs, output_hidden_states=True).hidden_states
    start = pipeline.prompt_template_encode_start_idx
    return states[-1][:, start:], tokens["attention_mask"][:, start:]
