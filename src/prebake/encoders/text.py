"""Text embeddings from one model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import torch

from prebake.encoders import chunks
from prebake.encoders.base import ColumnSpec, Encode, Encoder, Environment, InputSpec, Output, PreparedEncoder
from prebake.encoders.models.finding import as_location, read_json
from prebake.encoders.models.fitting import Fitting, TextNetwork, fit
from prebake.encoders.models.identity import model_identity
from prebake.encoders.models.loading import Description, Model, load_pretrained, quiet
from prebake.encoders.models.precision import check_precision, storage_dtype
from prebake.encoders.models.tokenizer import UNLIMITED, inspect_tokenizer, tokenizer_model
from prebake.encoders.models.weights import model_bytes
from prebake.errors import InputError, whole_number
from prebake.media.sizing import Size
from prebake.store.format.shard import MAIN


@dataclass(frozen=True)
class Text(Encoder):
    """The last hidden state of a CLIP, T5 or BERT-like text encoder.

    CLIP is padded to `max_length` and given no mask, as Stable Diffusion has it. The others are given a
    mask, stored without their padding, and read back with `text_mask`. `clip_skip` leaves out that many of CLIP's
    last layers, counted as diffusers does. With a `max_length` of 150 or 225, CLIP reads a caption in chunks of 75
    tokens, as sd-scripts has it.

    `offload` keeps the weights off the device until each is used, which changes no value; None does so if they do not
    fit. `quantize` is "int8" or "nf4", and changes the values. `device` replaces the build's.
    `codec="int8"` stores 8 bits a value.
    """

    model: Any
    tokenizer: Any = None
    max_length: int | None = None
    _: KW_ONLY
    name: str = "text"
    dtype: torch.dtype | str | None = None
    precision: str = "auto"
    clip_skip: int | None = None
    offload: bool | None = None
    quantize: str | None = None
    device: str | torch.device | None = None
    codec: str = "raw"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_precision(self.precision, self.dtype, self.codec)
        if self.max_length is not None:
            whole_number("max_length", self.max_length, 2)
        if self.clip_skip is not None:
            whole_number("clip_skip", self.clip_skip, 0)
        self._fitting()

    def _fitting(self) -> Fitting:
        return Fitting(offload=self.offload, quantize=self.quantize, device=self.device)

    def _prepare(self, environment: Environment) -> PreparedEncoder:
        if named := as_location(self.tokenizer):
            named.settings()  # if it is gated or misspelt, that shows before the weights are fetched
        model = Model(self.model, _load)
        description = model.describe(environment.memo, "text 3", _inspect)
        tokenizer = tokenizer_model(self._tokenizer(model))
        tokenizer_description = tokenizer.describe(environment.memo, "tokenizer 2", inspect_tokenizer)
        length = self._length(tokenizer_description["limit"], description)
        networks = {"model": TextNetwork(model, description, part=_text_tower)}
        fitted = fit(self.name, networks, self.precision, self._fitting(), environment)
        placement = fitted.placement
        storage = text_storage(self.dtype, placement.precision)
        trimmed, masked = self._padding(description)
        clip_skip = self._clip_skip(description)
        settings = {
            **description["identity"],
            "tokenizer": tokenizer_description["digest"],
            "precision": placement.precision,
            "max_length": length,
            **fitted.settings,
        }
        # Only away from their defaults, so that the keys from before these options hold.
        if clip_skip:
            settings["clip_skip"] = clip_skip
        if masked != description["masked"]:
            settings["masked"] = masked

        @contextmanager
        def open() -> Iterator[Encode]:
            with fitted.open() as running:
                yield _CaptionEncoder(
                    network=running["model"],
                    tokenizer=tokenizer.take(),
                    device=placement.device,
                    max_length=length,
                    window=min(length, description["positions"] or length),
                    trimmed=trimmed,
                    masked=masked,
                    clip_skip=clip_skip,
                )

        return PreparedEncoder(
            name=self.name,
            kind="text",
            settings=settings,
            reads=(InputSpec("caption", "caption"),),
            open=open,
            columns={
                MAIN: ColumnSpec("text", unconditional="empty", trimmed=trimmed),
                "pooled": ColumnSpec("text_pooled", unconditional="empty"),
            },
            entry_bytes=text_entry_bytes(length, trimmed, description["width"] * storage.itemsize),
            storage=storage,
            codec=self.codec,
            batch=32 if placement.device.type == "cpu" else 128,
            models=(model, tokenizer),
            model_bytes=description["bytes"],
            device=placement.device,
            fitted=fitted,
            origin=model.label,
            folder=model.own_folder,
            warnings=placement.warnings,
        )

    def _padding(self, description: Description) -> tuple[bool, bool]:
        """Whether entries are stored without their padding, and whether the model is given a mask."""
        return not description["clip"], description["masked"]

    def _tokenizer(self, model: Model) -> Any:
        if self.tokenizer is not None:
            return self.tokenizer
        if origin := model.location or model.take().config.name_or_path:
            return origin
        raise InputError(f"{self.name}: pass tokenizer= too, since this model does not say where it came from.")

    def _length(self, tokenizer_limit: int, description: Description) -> int:
        positions: int | None = description["positions"]
        if self.max_length is not None:
            if positions and self.max_length > positions:
                if description["clip"]:
                    return chunks.chunked_length(self.max_length, positions)
                raise InputError(
                    f"{self.name}: max_length is {self.max_length}, but the model takes {positions} tokens."
                )
            return self.max_length
        if tokenizer_limit >= UNLIMITED:
            return positions or 512
        return min(tokenizer_limit, positions) if positions else tokenizer_limit

    def _clip_skip(self, description: Description) -> int:
        if not self.clip_skip:
            return 0
        if not description["clip"]:
            raise InputError(f"{self.name}: clip_skip is only for CLIP.")
        layers = description["layers"]
        if self.clip_skip > layers:
            raise InputError(f"{self.name}: clip_skip is {self.clip_skip}, but the model has {layers} layers.")
        return int(self.clip_skip)


@dataclass(frozen=True, kw_only=True)
class _CaptionEncoder:
    """A loaded model and its tokenizer, as a function of captions."""

    network: Any
    tokenizer: Any
    device: torch.device
    max_length: int
    window: int  # the most tokens that it reads at once
    trimmed: bool
    masked: bool
    clip_skip: int

    def __call__(self, captions: list[str]) -> Output:
        rows = self.tokenizer(captions, truncation=True, max_length=self.max_length)["input_ids"]
        lengths = [len(row) for row in rows]
        notes = [self._truncation_note(caption, length) for caption, length in zip(captions, lengths, strict=True)]
        if self.window < self.max_length:
            return Output(self._run_in_chunks(rows), notes=notes)
        width = max(1, *lengths) if self.trimmed else self.max_length
        pad = self.tokenizer.pad_token_id or 0
        ids = torch.tensor([row + [pad] * (width - len(row)) for row in rows])
        mask = torch.arange(width) < torch.tensor(lengths)[:, None]
        fields = self._run(ids.to(self.device), mask.to(self.device))
        return Output(fields, lengths=lengths if self.trimmed else None, notes=notes)

    def _run_in_chunks(self, rows: list[list[int]]) -> dict[str, torch.Tensor]:
        ids = chunks.in_chunks(rows, self.tokenizer, self.max_length, self.window).to(self.device)
        fields = self._run(ids, torch.ones_like(ids))
        return {
            name: chunks.joined(values, len(rows)) if name == MAIN else chunks.of_first_chunks(values, len(rows))
            for name, values in fields.items()
        }

    def _run(self, ids: torch.Tensor, mask: torch.Tensor) -> dict[str, torch.Tensor]:
        tower = _text_tower(self.network)
        inputs = {"input_ids": ids, "attention_mask": mask.long() if self.masked else None}
        if self.clip_skip:
            result = tower(**inputs, output_hidden_states=True)
            clip = getattr(self.network, "text_model", self.network)
            fields = {MAIN: clip.final_layer_norm(result.hidden_states[-1 - self.clip_skip])}
        else:
            result = tower(**inputs)
            fields = {MAIN: result.last_hidden_state}
        pooled = result.get("text_embeds", result.get("pooler_output"))
        if pooled is not None:
            fields["pooled"] = pooled
        return fields

    def _truncation_note(self, caption: str, kept: int) -> str:
        if kept != self.max_length:
            return ""
        tokens = len(self.tokenizer(caption, verbose=False)["input_ids"])
        return f"its caption was truncated from {tokens} tokens to {kept}" if tokens > kept else ""


def text_storage(dtype: Any, precision: str) -> torch.dtype:
    """What a bf16 model computes can be beyond fp16's range."""
    return storage_dtype(dtype) or (torch.bfloat16 if precision == "bf16" else torch.float16)


def text_entry_bytes(max_length: int, trimmed: bool, token_bytes: int) -> Callable[[Size, int, str], int]:
    """An estimate that needs no tokenizer: four letters a token, and a mark at each end."""

    def entry_bytes(size: Size, frames: int, caption: str) -> int:
        tokens = min(max_length, len(caption) // 4 + 2) if trimmed else max_length
        return tokens * token_bytes

    return entry_bytes


def _load(folder: Path, variant: str | None) -> Any:
    config = read_json(folder / "config.json")
    model_type = config.get("model_type")
    with quiet("transformers") as transformers:
        if model_type in ("clip", "clip_text_model"):
            if "CLIPTextModelWithProjection" in (config.get("architectures") or ()):
                return load_pretrained(transformers.CLIPTextModelWithProjection, folder, variant)
            return load_pretrained(transformers.CLIPTextModel, folder, variant)
        if model_type in transformers.models.auto.modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES:
            return load_pretrained(transformers.AutoModelForTextEncoding, folder, variant, trust_remote_code=False)
        return load_pretrained(transformers.AutoModel, folder, variant, trust_remote_code=False)


def _text_tower(model: Any) -> Any:
    """The part of a whole model that reads text."""
    if model.config.model_type == "clip":
        return model.text_model
    if getattr(model.config, "is_encoder_decoder", False) or hasattr(model, "decoder"):
        return model.get_encoder()
    return model if model.config.model_type == "clip_text_model" else model.base_model


def _inspect(model: Any) -> Description:
    tower = _text_tower(model)
    config = tower.config
    if tower.main_input_name != "input_ids":
        raise InputError(f"{type(tower).__name__} does not read text. Give a CLIP, T5 or BERT-like model.")
    is_clip = config.model_type == "clip_text_model"
    return {
        "identity": model_identity(tower),
        "clip": is_clip,
        "masked": not is_clip or bool(getattr(config, "use_attention_mask", False)),
        "positions": _positions(tower),
        "layers": config.num_hidden_layers if is_clip else None,
        "width": config.hidden_size,
        "bytes": model_bytes(tower),
    }


def _positions(tower: Any) -> int | None:
    """The most tokens that it takes, if it has a limit."""
    positions = getattr(tower.config, "max_position_embeddings", None)
    padding_index = getattr(getattr(tower, "embeddings", None), "padding_idx", None)
    if positions is None or padding_index is None:
        return positions
    return int(positions - padding_index - 1)  # RoBERTa's positions start after its padding index
