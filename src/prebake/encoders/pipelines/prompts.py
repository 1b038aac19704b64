"""Text as one pipeline's denoiser takes it, from the pipeline's own `encode_prompt`."""

import copy
import inspect
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import metadata, util
from typing import Any, Literal, NamedTuple

import torch

from prebake.encoders.base import ColumnSpec, Encode, Encoder, Environment, InputSpec, Output, PreparedEncoder
from prebake.encoders.models.fitting import Fitting, TextNetwork, fit
from prebake.encoders.models.loading import Description, Model, quiet
from prebake.encoders.models.tokenizer import inspect_tokenizer, tokenizer_of
from prebake.encoders.pipelines.components import Components, describe_network
from prebake.encoders.pipelines.families import TextRule
from prebake.encoders.text import text_entry_bytes, text_storage
from prebake.errors import EncoderError, InputError, import_extra, listed
from prebake.store.format.documents import digest_of
from prebake.store.format.shard import MAIN
from prebake.store.memo import Memo

# Arguments of encode_prompt whose defaults may differ from generation's, which are the ones that count.
_OPTIONS = (
    "max_sequence_length",
    "clean_caption",
    "clip_skip",
    "complex_human_instruction",
    "text_encoder_out_layers",
    "prompt_template",
)


class _Prompting(NamedTuple):
    """All that decides the text, apart from the models."""

    options: dict[str, Any]  # the arguments of encode_prompt
    attributes: dict[str, Any]  # of the pipeline


@dataclass(frozen=True, kw_only=True)
class PipelineText(Encoder):
    """All of a pipeline's text encoders, as one. `options` replace generation's defaults."""

    class_name: str
    rule: TextRule
    components: Components
    options: Mapping[str, Any]
    dtype: torch.dtype | str | None
    precision: str
    fitting: Fitting = field(default_factory=Fitting)
    name: str = "text"

    def _prepare(self, environment: Environment) -> PreparedEncoder:
        memo = environment.memo
        networks, tokenizers = self._models()
        descriptions = {model: describe_network(model, memo) for model in networks.values()}
        tokenizer_descriptions = [
            tokenizer.describe(memo, "part's tokenizer 2", inspect_tokenizer) for tokenizer in tokenizers.values()
        ]
        prompting = self._prompting(memo)
        wanted = {name: TextNetwork(model, descriptions[model]) for name, model in networks.items()}
        fitted = fit(self.name, wanted, self.precision, self.fitting, environment)
        placement = fitted.placement
        storage = text_storage(self.dtype, placement.precision)
        length = prompting.options.get("max_sequence_length") or tokenizer_descriptions[0]["limit"]
        columns = self._columns(length)
        token_bytes = _token_width(list(descriptions.values()), prompting.options) * storage.itemsize
        identities = [description["identity"] for description in descriptions.values()]
        denoiser_settings = [self.components.denoiser.get(key) for key in self.rule.denoiser_keys]
        cleaners = self.rule.cleaners if prompting.options.get("clean_caption", True) else ()

        @contextmanager
        def open() -> Iterator[Encode]:
            loaded = {name: model.take() for name, model in tokenizers.items()}
            # The pipelines log each truncation, which the report counts instead.
            with fitted.open() as running, quiet("diffusers"), quiet("transformers"):
                yield _PromptEncoder(self, running | loaded, prompting, placement.device)

        location = self.components.location
        return PreparedEncoder(
            name=self.name,
            kind="text",
            settings={
                "weights": digest_of([identity["weights"] for identity in identities]),
                "config": digest_of([identity["config"] for identity in identities]),
                "tokenizer": digest_of([[found["digest"], found["limit"]] for found in tokenizer_descriptions]),
                "precision": placement.precision,
                "family": self.class_name,
                "max_length": length,
                "prompting": digest_of([prompting.options, prompting.attributes, denoiser_settings]),
                "cleaning": [package for package in cleaners if installed(package)],
                **fitted.settings,
            },
            reads=(InputSpec("caption", "caption"),),
            open=open,
            traits=columns,
            entry_bytes=text_entry_bytes(length, columns[MAIN].trimmed, token_bytes),
            storage=storage,
            batch=8 if environment.device.type == "cpu" else 32,
            models=(*networks.values(), *tokenizers.values()),
            model_bytes=sum(description["bytes"] for description in descriptions.values()),
            device=placement.device,
            origin=location.label if location else self.class_name,
            folder=location.folder if location else None,
            warnings=placement.warnings,
        )

    def _models(self) -> tuple[dict[str, Model], dict[str, Model]]:
        """The text encoders and their tokenizers, by the pipeline's names for them."""
        suffixes = [suffix for suffix in ("", "_2", "_3") if self.components.has(f"text_encoder{suffix}")]
        if not suffixes:
            suffixes = [""]  # asking for the first gives the error
        networks = {f"text_encoder{suffix}": self.components.model(f"text_encoder{suffix}") for suffix in suffixes}
        tokenizers = {f"tokenizer{suffix}": self.components.model(f"tokenizer{suffix}") for suffix in suffixes}
        return networks, tokenizers

    def _columns(self, length: int) -> dict[str, ColumnSpec]:
        is_sdxl = self.class_name == "StableDiffusionXLPipeline"
        zeros = self.components.config.get("force_zeros_for_empty_prompt", is_sdxl)
        unconditional: Literal["zeros", "empty"] = "zeros" if zeros else "empty"
        text = ColumnSpec(
            "text",
            unconditional=unconditional,
            trimmed=self.rule.padding != "kept",
            pad_to=length if self.rule.padding == "zeros" else None,
            masked=self.rule.padding == "masked",
        )
        return {MAIN: text, "pooled": ColumnSpec("text_pooled", unconditional=unconditional)}

    def _prompting(self, memo: Memo) -> _Prompting:
        """Generation's defaults, under the caller's options and a loaded pipeline's own attributes."""
        # Remembered, since importing a pipeline takes seconds.
        key = bytes.fromhex(digest_of(["defaults 1", self.class_name, _diffusers_version()]))
        options, attributes = json.loads(memo.recall(key, self._read_defaults))
        if unknown := sorted(self.options.keys() - options.keys()):
            raise InputError(f"{self.class_name} takes no {_as_typed(unknown)}, only {_as_typed(list(options))}.")
        pipeline = self.components.loaded_pipeline
        return _Prompting(
            options=options | json.loads(json.dumps(self.options)),
            attributes={name: getattr(pipeline, name, default) for name, default in attributes.items()},
        )

    def _read_defaults(self) -> bytes:
        pipeline = bare_pipeline(self.class_name, {})
        generation = inspect.signature(pipeline).parameters
        encoding = inspect.signature(pipeline.encode_prompt).parameters
        options = {name: generation[name].default for name in _OPTIONS if name in generation and name in encoding}
        attributes = {name: getattr(pipeline, name) for name in self.rule.attributes if hasattr(pipeline, name)}
        return json.dumps([options, attributes]).encode()


def installed(package: str) -> bool:
    return util.find_spec(package) is not None


def _diffusers_version() -> str:
    try:
        return metadata.version("diffusers")
    except metadata.PackageNotFoundError:
        return str(import_extra("diffusers", "models").__version__)


def _as_typed(options: list[str]) -> str:
    """By the names that `from_pipeline` has for them."""
    return listed([name.replace("max_sequence_length", "max_length") for name in options])


def _token_width(networks: Sequence[Description], options: Mapping[str, Any]) -> int:
    """An estimate. A pipeline with no limit of its own, as SDXL, puts its CLIPs' outputs side by side."""
    widths = [network["width"] for network in networks]
    width: int = max(widths) if "max_sequence_length" in options else sum(widths)
    if "text_encoder_out_layers" in options:
        width *= len(options["text_encoder_out_layers"])
    return width


def bare_pipeline(class_name: str, components: Mapping[str, Any]) -> Any:
    """A pipeline that has these components, and None for the rest."""
    with quiet("transformers"), quiet("diffusers") as diffusers:
        if not hasattr(diffusers, class_name):
            raise InputError(f"diffusers {diffusers.__version__} has no {class_name}. Upgrade it.")
        pipeline_class = getattr(diffusers, class_name)
        arguments: dict[str, Any] = {}
        for name, parameter in inspect.signature(pipeline_class.__init__).parameters.items():
            if name == "add_watermarker":
                arguments[name] = False
            elif name != "self" and parameter.default is parameter.empty:
                arguments[name] = None
        arguments.update(components)
        return pipeline_class(**arguments)


class _TokenCount(NamedTuple):
    whole: int  # before truncation
    limit: int


class _CountingTokenizer:
    """A tokenizer that notes each text's whole length and its limit, since several pipelines cut without a word."""

    def __init__(self, tokenizer: Any, pad_to_longest: bool) -> None:
        # A copy, since Sana's pipeline changes its tokenizer.
        inner = copy.deepcopy(tokenizer_of(tokenizer))
        inner.chat_template = tokenizer.chat_template  # a processor's own
        vars(self).update(inner=inner, pad_to_longest=pad_to_longest, counts=[])  # setattr would reach `inner`

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.inner, name, value)

    def __call__(self, text: Any, **options: Any) -> Any:
        if options.get("truncation"):
            texts = [text] if isinstance(text, str) else text
            self._count(self.inner(texts)["input_ids"], options["max_length"])
            if self.pad_to_longest and self.inner.padding_side == "right":
                options["padding"] = "longest"
        return self.inner(text, **options)

    def apply_chat_template(self, messages: Any, **options: Any) -> Any:
        if options.get("truncation"):
            untruncated = {name: options[name] for name in ("add_generation_prompt", "tokenize", "return_dict")}
            self._count(self.inner.apply_chat_template(messages, **untruncated)["input_ids"], options["max_length"])
        return self.inner.apply_chat_template(messages, **options)

    def _count(self, rows: list[list[int]], limit: int) -> None:
        self.counts.extend(_TokenCount(len(row), limit) for row in rows)


class _PromptEncoder:
    """A pipeline of nothing but its loaded text models, as a function of captions."""

    def __init__(
        self, encoder: PipelineText, loaded: Mapping[str, Any], prompting: _Prompting, device: torch.device
    ) -> None:
        self._rule = encoder.rule
        self._pipeline = bare_pipeline(encoder.class_name, loaded)
        self._tokenizers = {
            name: _CountingTokenizer(component, pad_to_longest=self._rule.pad_to_longest and name == "tokenizer")
            for name, component in loaded.items()
            if name.startswith("tokenizer")
        }
        vars(self._pipeline).update(self._tokenizers, **prompting.attributes)
        if self._rule.adjust:
            self._rule.adjust(self._pipeline, encoder.components, prompting.options)
        usual = {"prompt_2": None, "prompt_3": None, "device": device, "do_classifier_free_guidance": False}
        accepted = inspect.signature(self._pipeline.encode_prompt).parameters
        self._options = {name: value for name, value in usual.items() if name in accepted} | prompting.options

    def __call__(self, captions: list[str]) -> Output:
        # The builder encodes each distinct caption once, and the empty one is often among the others.
        if self._rule.empty_options is not None and "" in captions:
            groups = [[caption] for caption in captions]
        else:
            groups = [captions]
        results, lengths, notes = [], [], []
        for group in groups:
            result = self._encode_prompt(group)
            results.append(result)
            lengths += self._lengths(result)
            notes += self._truncation_notes()
        fields = {MAIN: torch.cat([result["text"] for result in results])}
        if "pooled" in results[0]:
            fields["pooled"] = torch.cat([result["pooled"] for result in results])
        return Output(fields, lengths=lengths or None, notes=notes)

    def _encode_prompt(self, captions: list[str]) -> dict[str, Any]:
        """Its results, by the rule's names for them. The tokenizers' counts are then of these captions."""
        for tokenizer in self._tokenizers.values():
            tokenizer.counts.clear()
        options = dict(self._options)
        if captions == [""] and self._rule.empty_options:
            options.update(self._rule.empty_options)
        returned = self._pipeline.encode_prompt(prompt=captions, **options)
        return dict(zip(self._rule.returns, returned, strict=False))

    def _lengths(self, result: Mapping[str, Any]) -> list[int]:
        """Of each caption's text without its padding. Empty where the padding is kept."""
        if self._rule.padding == "kept":
            return []
        if self._rule.padding == "zeros":
            return [min(count.whole, count.limit) for count in self._tokenizers["tokenizer"].counts]
        if result["mask"] is None:  # Qwen-Image's way of saying that nothing is padded
            return [result["text"].shape[1]] * len(result["text"])
        mask = result["mask"].bool().cpu()
        if (mask[:, 1:] & ~mask[:, :-1]).any():
            raise EncoderError("This tokenizer pads on the left, so its padding cannot be trimmed. Make it pad right.")
        return list(mask.sum(1).tolist())

    def _truncation_notes(self) -> list[str]:
        by_tokenizer = [tokenizer.counts for tokenizer in self._tokenizers.values()]
        return [_truncation_note(counts) for counts in zip(*by_tokenizer, strict=True)]


def _truncation_note(counts: Sequence[_TokenCount]) -> str:
    """`counts` are one caption's, by each tokenizer. Of those that cut it, the note names the longest limit."""
    truncated = [count for count in counts if count.whole > count.limit]
    if not truncated:
        return ""
    whole, limit = max(truncated, key=lambda count: count.limit)
    note = f"its caption was truncated from {whole} tokens to {limit}"
    if any(count.limit > limit for count in counts):
        note += " for CLIP"
    return note
