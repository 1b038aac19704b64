"""Text as one pipeline's denoiser takes it, from the pipeline's own `encode_prompt`."""

import copy
import inspect
import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import metadata, util
from typing import Any

import torch

from prebake.encoders.base import ColumnSpec, Encode, Encoder, Environment, InputSpec, Output, PreparedEncoder
from prebake.encoders.models.loading import quiet
from prebake.encoders.models.precision import settle_compute
from prebake.encoders.models.tokenizer import inspect_tokenizer
from prebake.encoders.models.weights import borrowed
from prebake.encoders.pipelines.components import Components, inspect_model
from prebake.encoders.pipelines.families import TextRule
from prebake.encoders.text import text_storage
from prebake.errors import EncoderError, InputError, import_extra, listed
from prebake.store.format.documents import digest_of
from prebake.store.format.shard import MAIN


def bare_pipeline(kind: str, parts: Mapping[str, Any]) -> Any:
    with quiet("transformers"), quiet("diffusers") as diffusers:
        if not hasattr(diffusers, kind):
            raise InputError(f"diffusers {diffusers.__version__} has no {kind}. Upgrade it.")
        parameters = inspect.signature(getattr(diffusers, kind).__init__).parameters
        absent = {name: None for name, each in parameters.items() if each.default is each.empty and name != "self"}
        plain = {"add_watermarker": False} if "add_watermarker" in parameters else {}
        return getattr(diffusers, kind)(**absent | plain | dict(parts))


class _Watched:
    """A tokenizer that notes each text's whole length and its limit, since several pipelines cut without a word."""

    def __init__(self, tokenizer: Any, unpadded: bool) -> None:
        # A copy, since Sana's pipeline changes its tokenizer.
        inner = copy.deepcopy(tokenizer if hasattr(tokenizer, "model_max_length") else tokenizer.tokenizer)
        inner.chat_template = tokenizer.chat_template  # a processor's own
        vars(self).update(inner=inner, unpadded=unpadded, cuts=[])

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.inner, name, value)

    def __call__(self, text: Any, **options: Any) -> Any:
        if options.get("truncation"):
            self._note(self.inner([text] if isinstance(text, str) else text)["input_ids"], options["max_length"])
            if self.unpadded and self.inner.padding_side == "right":
                options["padding"] = "longest"
        return self.inner(text, **options)

    def apply_chat_template(self, messages: Any, **options: Any) -> Any:
        if options.get("truncation"):
            whole = {name: options[name] for name in ("add_generation_prompt", "tokenize", "return_dict")}
            self._note(self.inner.apply_chat_template(messages, **whole)["input_ids"], options["max_length"])
        return self.inner.apply_chat_template(messages, **options)

    def _note(self, rows: list[list[int]], limit: int) -> None:
        self.cuts.extend((len(row), limit) for row in rows)


class Prompter:
    def __init__(
        self,
        kind: str,
        rule: TextRule,
        parts: Components,
        loaded: Mapping[str, Any],
        options: Mapping[str, Any],
        attributes: Mapping[str, Any],
        device: torch.device,
    ) -> None:
        self._rule, self._pipeline = rule, bare_pipeline(kind, loaded)
        self._watched = {
            name: _Watched(part, rule.pad_to_longest and name == "tokenizer")
            for name, part in loaded.items()
            if name.startswith("tokenizer")
        }
        vars(self._pipeline).update(self._watched, **attributes)
        if rule.adjust:
            rule.adjust(self._pipeline, parts, options)
        usual = {"prompt_2": None, "prompt_3": None, "device": device, "do_classifier_free_guidance": False}
        taken = inspect.signature(self._pipeline.encode_prompt).parameters
        self._options = {name: value for name, value in usual.items() if name in taken} | dict(options)

    def __call__(self, captions: list[str]) -> Output:
        # The builder encodes each distinct caption once, and the empty one is often among the others.
        apart = self._rule.empty_options is not None and "" in captions
        groups = [[caption] for caption in captions] if apart else [captions]
        results = [self._encode(group) for group in groups]
        fields = {name: torch.cat([each.fields[name] for each in results]) for name in results[0].fields}  # type: ignore[misc]
        lengths = [length for each in results for length in each.lengths or ()]
        return Output(fields, lengths or None, [note for each in results for note in each.notes or ()])

    def _encode(self, captions: list[str]) -> Output:
        for watched in self._watched.values():
            watched.cuts.clear()
        options = self._options | dict(self._rule.empty_options or {} if captions == [""] else {})
        found: dict[str, Any] = dict(
            zip(self._rule.returns, self._pipeline.encode_prompt(prompt=captions, **options), strict=False)
        )
        fields = {MAIN: found["text"]} | ({"pooled": found["pooled"]} if "pooled" in found else {})
        notes = []
        for cuts in zip(*(watched.cuts for watched in self._watched.values()), strict=True):
            count, limit = max((cut for cut in cuts if cut[0] > cut[1]), key=lambda cut: cut[1], default=(0, 0))
            only = " for CLIP" if limit < max(cut[1] for cut in cuts) else ""
            notes.append(f"its caption was truncated from {count} tokens to {limit}{only}" if count else "")
        return Output(fields, self._lengths(found), notes)

    def _lengths(self, found: Mapping[str, Any]) -> list[int] | None:
        if self._rule.padding == "kept":
            return None
        if self._rule.padding == "zeros":
            return [min(cut) for cut in self._watched["tokenizer"].cuts]
        if found["mask"] is None:  # Qwen-Image's way of saying that nothing is padded
            return [found["text"].shape[1]] * len(found["text"])
        mask = found["mask"].bool().cpu()
        if (mask[:, 1:] & ~mask[:, :-1]).any():
            raise EncoderError("This tokenizer pads on the left, so its padding cannot be trimmed. Make it pad right.")
        return list(mask.sum(1).tolist())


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
    parts: Components
    options: Mapping[str, Any]
    dtype: torch.dtype | str | None
    precision: str
    name: str = "text"

    def _prepare(self, setup: Environment) -> PreparedEncoder:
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
        main = ColumnSpec("text", None, unconditional, trimmed, length if trimmed and not masked else None, masked)
        return PreparedEncoder(
            self.name,
            "text",
            settings,
            (InputSpec("caption", "caption"),),
            open,
            {MAIN: main, "pooled": ColumnSpec("text_pooled", unconditional=unconditional)},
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

    def _settings(self, setup: Environment) -> tuple[dict[str, Any], dict[str, Any]]:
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
