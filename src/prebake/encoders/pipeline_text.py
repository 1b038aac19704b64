"""Text as one pipeline's denoiser takes it, from the pipeline's own `encode_prompt`."""

import inspect
import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import metadata, util
from typing import Any

import torch

from prebake.encoders.base import Encode, Encoder, Prepared, Read, Setup, Traits
from prebake.encoders.borrow import borrowed
from prebake.encoders.families.base import TextRule
from prebake.encoders.model import quiet
from prebake.encoders.parts import Parts, inspect_model
from prebake.encoders.precision import settle_compute
from prebake.encoders.prompting import Prompter, bare_pipeline
from prebake.encoders.text import text_storage
from prebake.encoders.tokenizer import inspect_tokenizer
from prebake.errors import InputError, import_extra, listed
from prebake.store.documents import digest_of
from prebake.store.shard import MAIN

# Arguments of encode_prompt whose defaults may differ from generation's, which are the ones that count.
_OPTIONS = (
    *("max_sequence_length", "clean_caption", "clip_skip"),
    *("complex_human_instruction", "text_encoder_out_layers", "prompt_template"),
)
_SUFFIXES = ("", "_2", "_3")


def installed(package: str) -> bool:
    return util.find_spec(package) is not None


@dataclass(frozen=True)
class PipelineText(Encoder):
    kind: str
    rule: TextRule
    parts: Parts
    options: Mapping[str, Any]
    dtype: torch.dtype | str | None
    precision: str
    name: str = "text"

    def _prepare(self, setup: Setup) -> Prepared:
        suffixes = [each for each in _SUFFIXES if self.parts.has(f"text_encoder{each}")] or [""]
        models = {f"text_encoder{each}": self.parts.model(f"text_encoder{each}") for each in suffixes}
        tokenizers = {f"tokenizer{each}": self.parts.model(f"tokenizer{each}") for each in suffixes}
        facts = [model.facts(setup.memo, "part 2", inspect_model) for model in models.values()]
        tokens = [each.facts(setup.memo, "part's tokenizer 2", inspect_tokenizer) for each in tokenizers.values()]
        options, attributes = self._settings(setup)
        compute = settle_compute(self.precision, self.name, dict(zip(models.values(), facts, strict=True)), setup)
        storage = text_storage(self.dtype, compute.precision)

        @contextmanager
        def open() -> Iterator[Encode]:
            loaded = {name: part.take() for name, part in (models | tokenizers).items()}
            with ExitStack() as stack:
                for name in models:
                    stack.enter_context(borrowed(loaded[name], compute.device, compute.dtype))
                # The pipelines log each truncation, which the report counts instead.
                stack.enter_context(quiet("diffusers"))
                stack.enter_context(quiet("transformers"))
                yield Prompter(self.kind, self.rule, self.parts, loaded, options, attributes, compute.device)

        length = options.get("max_sequence_length") or tokens[0]["limit"]
        cleaned = options.get("clean_caption", True)
        settings = {
            **{key: digest_of([each["identity"][key] for each in facts]) for key in ("weights", "config")},
            "tokenizer": digest_of([[each["digest"], each["limit"]] for each in tokens]),
            "precision": compute.precision,
            "family": self.kind,
            "max_length": length,
            "prompting": digest_of(
                [options, attributes, [self.parts.denoiser.get(key) for key in self.rule.denoiser_keys]]
            ),
            "cleaning": [name for name in self.rule.cleaners if cleaned and installed(name)],
        }
        widths = [each["width"] for each in facts]
        width = max(widths) if "max_sequence_length" in options else sum(widths)
        row_bytes = width * len(options.get("text_encoder_out_layers", "1")) * storage.itemsize
        trimmed, masked = self.rule.padding != "kept", self.rule.padding == "masked"
        zeros = self.parts.index.get("force_zeros_for_empty_prompt", self.kind == "StableDiffusionXLPipeline")
        unconditional: Any = "zeros" if zeros else "empty"
        main = Traits("text", None, unconditional, trimmed, length if trimmed and not masked else None, masked)
        return Prepared(
            self.name,
            "text",
            settings,
            (Read("caption", "caption"),),
            open,
            {MAIN: main, "pooled": Traits("text_pooled", unconditional=unconditional)},
            entry_bytes=lambda _, __, text: (min(length, len(text) // 4 + 2) if trimmed else length) * row_bytes,
            storage=storage,
            batch=8 if setup.device.type == "cpu" else 32,
            models=(*models.values(), *tokenizers.values()),
            model_bytes=sum(each["bytes"] for each in facts),
            device=compute.device,
            origin=self.parts.location.label if self.parts.location else self.kind,
            folder=self.parts.location.folder if self.parts.location else None,
            warnings=compute.warnings,
        )

    def _settings(self, setup: Setup) -> tuple[dict[str, Any], dict[str, Any]]:
        """The arguments of encode_prompt, and the pipeline's attributes. Importing a pipeline takes seconds."""
        try:
            version = metadata.version("diffusers")
        except metadata.PackageNotFoundError:
            version = import_extra("diffusers", "models").__version__
        key = bytes.fromhex(digest_of(["defaults 1", self.kind, version]))
        options, attributes = json.loads(setup.memo.recall(key, self._defaults))
        if unknown := self.options.keys() - options.keys():
            names = [name.replace("max_sequence_length", "max_length") for name in (*sorted(unknown), *options)]
            raise InputError(
                f"{self.kind} takes no {listed(names[: len(unknown)])}, only {listed(names[len(unknown) :])}."
            )
        attributes = {name: getattr(self.parts.object, name, value) for name, value in attributes.items()}
        return options | json.loads(json.dumps(self.options)), attributes

    def _defaults(self) -> bytes:
        pipeline = bare_pipeline(self.kind, {})
        generation, encoding = (inspect.signature(each).parameters for each in (pipeline, pipeline.encode_prompt))
        options = {name: generation[name].default for name in _OPTIONS if name in generation and name in encoding}
        attributes = {name: getattr(pipeline, name) for name in self.rule.attributes if hasattr(pipeline, name)}
        return json.dumps([options, attributes]).encode()
