"""Text embeddings from one model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import torch

from prebake.encoders.base import ColumnSpec, Encode, Encoder, Environment, InputSpec, Output, PreparedEncoder
from prebake.encoders.models.finding import read_json
from prebake.encoders.models.identity import config_digest, weights_digest
from prebake.encoders.models.loading import Model, load_pretrained, model_bytes, quiet
from prebake.encoders.models.precision import check_precision, settle_compute, storage_dtype
from prebake.encoders.models.tokenizer import UNLIMITED, inspect_tokenizer, tokenizer_model
from prebake.encoders.models.weights import borrowed
from prebake.errors import InputError, whole_number
from prebake.store.format.shard import MAIN


@dataclass(frozen=True)
class Text(Encoder):
    """The last hidden state of a CLIP, T5 or BERT-like text encoder.

    CLIP is padded to `max_length` and given no mask, as Stable Diffusion has it. The others are given a
    mask, stored without their padding, and read back with `text_mask`. `clip_skip` leaves out that many of CLIP's
    last layers, counted as diffusers does.
    """

    model: Any
    tokenizer: Any = None
    max_length: int | None = None
    _: KW_ONLY
    name: str = "text"
    dtype: torch.dtype | str | None = None
    precision: str = "auto"
    clip_skip: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_precision(self.precision, self.dtype)
        if self.max_length is not None:
            whole_number("max_length", self.max_length, 2)
        if self.clip_skip is not None:
            whole_number("clip_skip", self.clip_skip, 0)

    def _prepare(self, setup: Environment) -> PreparedEncoder:
        model = Model(self.model, _load)
        facts = model.facts(setup.memo, "text 3", _inspect)
        tokenizer = tokenizer_model(self._tokenizer(model))
        tokens = tokenizer.facts(setup.memo, "tokenizer 2", inspect_tokenizer)
        length = self._length(tokens["limit"], facts["positions"])
        compute = settle_compute(self.precision, self.name, {model: facts}, setup)
        precision = compute.precision
        storage = text_storage(self.dtype, precision)
        (trimmed, masked), skip = self._padding(facts), int(self.clip_skip or 0)
        if skip and not facts["clip"]:
            raise InputError(f"{self.name}: clip_skip is only for CLIP.")
        if skip and skip > facts["layers"]:
            raise InputError(f"{self.name}: clip_skip is {skip}, but the model has {facts['layers']} layers.")

        @contextmanager
        def open() -> Iterator[Encode]:
            network, tokenize = model.take(), tokenizer.take()

            def encode(captions: list[str]) -> Output:
                rows = tokenize(captions, truncation=True, max_length=length)["input_ids"]
                lengths = [len(row) for row in rows]
                width = max(1, *lengths) if trimmed else length
                ids = torch.tensor([row + [tokenize.pad_token_id or 0] * (width - len(row)) for row in rows])
                mask = (torch.arange(width) < torch.tensor(lengths)[:, None]).to(compute.device)
                result = _encoder_of(network)(
                    input_ids=ids.to(compute.device),
                    attention_mask=mask.long() if masked else None,
                    **({"output_hidden_states": True} if skip else {}),
                )
                fields = {MAIN: result.last_hidden_state}
                if skip:
                    clip = getattr(network, "text_model", network)
                    fields[MAIN] = clip.final_layer_norm(result.hidden_states[-1 - skip])
                if (pooled := result.get("text_embeds", result.get("pooler_output"))) is not None:
                    fields["pooled"] = pooled
                notes = [
                    truncation_note(tokenize, caption, length) if count == length else ""
                    for caption, count in zip(captions, lengths, strict=True)
                ]
                return Output(fields, lengths if trimmed else None, notes)

            with borrowed(_encoder_of(network), compute.device, compute.dtype):
                yield encode

        token_bytes = facts["width"] * storage.itemsize
        return PreparedEncoder(
            self.name,
            "text",
            {**facts["identity"], "tokenizer": tokens["digest"], "precision": precision, "max_length": length}
            | ({"clip_skip": skip} if skip else {})
            | ({"masked": masked} if masked != facts["masked"] else {}),
            (InputSpec("caption", "caption"),),
            open,
            {
                MAIN: ColumnSpec("text", unconditional="empty", trimmed=trimmed),
                "pooled": ColumnSpec("text_pooled", unconditional="empty"),
            },
            entry_bytes=lambda _, __, text: (min(length, len(text) // 4 + 2) if trimmed else length) * token_bytes,
            storage=storage,
            batch=32 if setup.device.type == "cpu" else 128,
            models=(model, tokenizer),
            model_bytes=facts["bytes"],
            device=compute.device,
            origin=model.label,
            folder=model.own_folder,
            warnings=compute.warnings,
        )

    def _padding(self, facts: dict[str, Any]) -> tuple[bool, bool]:
        """Whether entries are stored without their padding, and whether the model is given a mask."""
        return not facts["clip"], facts["masked"]

    def _tokenizer(self, model: Model) -> Any:
        if self.tokenizer is not None:
            return self.tokenizer
        if found := model.location or model.take().config.name_or_path:
            return found
        raise InputError(f"{self.name}: pass tokenizer= too, since this model does not say where it came from.")

    def _length(self, tokenizer_limit: int, positions: int | None) -> int:
        if self.max_length is None:
            return min(tokenizer_limit if tokenizer_limit < UNLIMITED else positions or 512, positions or UNLIMITED)
        if positions and self.max_length > positions:
            raise InputError(f"{self.name}: max_length is {self.max_length}, but the model takes {positions} tokens.")
        return self.max_length


def text_storage(dtype: Any, precision: str) -> torch.dtype:
    """What a bf16 model computes can be beyond fp16's range."""
    return storage_dtype(dtype) or (torch.bfloat16 if precision == "bf16" else torch.float16)


def truncation_note(tokenizer: Any, caption: str, length: int) -> str:
    count = len(tokenizer(caption, verbose=False)["input_ids"])
    return f"its caption was truncated from {count} tokens to {length}" if count > length else ""


def _load(folder: Path, variant: str | None) -> Any:
    config = read_json(folder / "config.json")
    with quiet("transformers") as transformers:
        if config.get("model_type") in ("clip", "clip_text_model"):
            projected = "CLIPTextModelWithProjection" in (config.get("architectures") or ())
            kind = transformers.CLIPTextModelWithProjection if projected else transformers.CLIPTextModel
            return load_pretrained(kind, folder, variant)
        encoders = transformers.models.auto.modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES
        kind = transformers.AutoModelForTextEncoding if config.get("model_type") in encoders else transformers.AutoModel
        return load_pretrained(kind, folder, variant, trust_remote_code=False)


def _encoder_of(model: Any) -> Any:
    """The part of a whole model that reads text."""
    if model.config.model_type == "clip":
        return model.text_model
    if getattr(model.config, "is_encoder_decoder", False) or hasattr(model, "decoder"):
        return model.get_encoder()
    return model if model.config.model_type == "clip_text_model" else model.base_model


def _inspect(model: Any) -> dict[str, Any]:
    model = _encoder_of(model)
    config = model.config
    if model.main_input_name != "input_ids":
        raise InputError(f"{type(model).__name__} does not read text. Give a CLIP, T5 or BERT-like model.")
    clip = config.model_type == "clip_text_model"
    positions = getattr(config, "max_position_embeddings", None)
    # RoBERTa's positions start after its padding index.
    offset = getattr(getattr(model, "embeddings", None), "padding_idx", None)
    return {
        "identity": {"weights": weights_digest(model), "config": config_digest(model)},
        "clip": clip,
        "masked": not clip or bool(getattr(config, "use_attention_mask", False)),
        "positions": positions if positions is None or offset is None else positions - offset - 1,
        "layers": config.num_hidden_layers if clip else None,
        "width": config.hidden_size,
        "bytes": model_bytes(model),
    }
