"""Text as one pipeline's denoiser takes it, from the pipeline's own `encode_prompt`."""

import inspect
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import metadata, util
from typing import Any, Literal

import torch

from prebake.encoders.base import ColumnSpec, Encode, Encoder, Environment, InputSpec, PreparedEncoder
from prebake.encoders.chunks import chunked_length
from prebake.encoders.models.fitting import Fitting, TextNetwork, fit
from prebake.encoders.models.loading import Description, Model, quiet
from prebake.encoders.models.tokenizer import inspect_tokenizer
from prebake.encoders.pipelines.components import Components, describe_network
from prebake.encoders.pipelines.own_settings import changed_attributes, default_arguments, stated_arguments
from prebake.encoders.pipelines.prompting import PromptEncoder, Prompting, bare_pipeline, text_fields
from prebake.encoders.pipelines.rules import FamilyRule, TextRule
from prebake.encoders.text import text_entry_bytes, text_storage
from prebake.errors import InputError, import_extra, listed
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
    "system_prompt",
)


@dataclass(frozen=True, kw_only=True)
class PipelineText(Encoder):
    """All of a pipeline's text encoders, as one. `options` replace generation's defaults."""

    family: FamilyRule
    components: Components
    options: Mapping[str, Any]
    dtype: torch.dtype | str | None
    precision: str
    fitting: Fitting
    codec: str = "raw"
    name: str = "text"

    @property
    def _rule(self) -> TextRule:
        assert self.family.text is not None
        return self.family.text

    def _prepare(self, environment: Environment) -> PreparedEncoder:
        memo, rule = environment.memo, self._rule
        # All that can fail without the weights goes first, since those may take an hour to fetch.
        prompting = self._prompting(memo)
        tokenizers = self._tokenizers()
        tokenizer_descriptions = [
            tokenizer.describe(memo, "part's tokenizer 2", inspect_tokenizer) for tokenizer in tokenizers.values()
        ]
        if rule.chunks and (asked := prompting.options.pop("max_sequence_length", None)):
            window = tokenizer_descriptions[0]["limit"]
            if (chunked := chunked_length(asked, window)) > window:
                prompting.options["max_sequence_length"] = chunked
        for name in self.components.text_encoders:
            self.components.config_of(name)  # one may be in another repository, and that one gated
        states = self._states_read(prompting)
        networks = self._networks(memo, states)
        descriptions = [network.description for network in networks.values()]
        fitted = fit(self.name, networks, self.precision, self.fitting, environment)
        placement = fitted.placement
        storage = text_storage(self.dtype, placement.precision)
        length = prompting.options.get("max_sequence_length") or tokenizer_descriptions[0]["limit"]
        columns = self._columns(length)
        token_bytes = _token_width(descriptions, prompting, rule) * (len(states) or rule.states) * storage.itemsize
        identities = [description["identity"] for description in descriptions]
        denoiser_settings = [self.components.denoiser.get(key) for key in rule.denoiser_keys]
        cleaners = rule.cleaners if prompting.options.get("clean_caption", True) else ()

        @contextmanager
        def open() -> Iterator[Encode]:
            loaded = {name: model.take() for name, model in tokenizers.items()}
            # The pipelines log each truncation, which the report counts instead.
            with fitted.open() as running, quiet("diffusers"), quiet("transformers"):
                yield PromptEncoder(self.family, self.components, running | loaded, prompting, placement.device)

        origin, folder = self.components.origin_of(list(networks))
        return PreparedEncoder(
            name=self.name,
            kind="text",
            settings={
                "weights": digest_of([identity["weights"] for identity in identities]),
                "config": digest_of([identity["config"] for identity in identities]),
                "tokenizer": digest_of([[found["digest"], found["limit"]] for found in tokenizer_descriptions]),
                "precision": placement.precision,
                "family": self.family.class_name,
                "max_length": length,
                "prompting": digest_of([prompting.options, prompting.attributes, denoiser_settings]),
                "cleaning": [package for package in cleaners if installed(package)],
                **({"rules": digest_of([rule.digest, prompting.arguments])} if rule.digest else {}),
                **fitted.settings,
            },
            reads=(InputSpec("caption", "caption"),),
            open=open,
            columns=columns,
            entry_bytes=text_entry_bytes(length, columns[MAIN].trimmed, token_bytes),
            storage=storage,
            codec=self.codec,
            batch=8 if placement.device.type == "cpu" else 32,
            models=(*(network.model for network in networks.values()), *tokenizers.values()),
            model_bytes=sum(description["bytes"] for description in descriptions),
            device=placement.device,
            runs_outside_code=rule.runs_outside_code,
            fitted=fitted,
            origin=origin or self.family.class_name,
            folder=folder,
            warnings=placement.warnings,
        )

    def _tokenizers(self) -> dict[str, Model]:
        names = [name.replace("text_encoder", "tokenizer") for name in self.components.text_encoders]
        return {name: self.components.model(name) for name in (*names, *self._rule.tokenizers)}

    def _networks(self, memo: Memo, states: Sequence[int]) -> dict[str, TextNetwork]:
        networks: dict[str, TextNetwork] = {}
        # Of indices that count from both ends, there is no saying here which is the deepest.
        deepest = max(states) if states and (min(states) >= 0 or max(states) < 0) else None
        for name in self.components.text_encoders:
            model = self.components.model(name)
            description = describe_network(model, memo)
            networks[name] = TextNetwork(model, description, None if networks else deepest, sees=self.family.sees)
        return networks

    def _states_read(self, prompting: Prompting) -> list[int]:
        """The first encoder's hidden states that the pipeline uses. Empty if that is not known."""
        reads = self._rule.reads
        if isinstance(reads, str):
            return list((prompting.options | prompting.attributes)[reads])
        return [] if reads is None else [reads]

    def _columns(self, length: int) -> dict[str, ColumnSpec]:
        is_sdxl = self.family.class_name == "StableDiffusionXLPipeline"
        zeros = self.components.config.get("force_zeros_for_empty_prompt", is_sdxl)
        unconditional: Literal["zeros", "empty"] = "zeros" if zeros else "empty"
        padding = self._rule.padding
        text = ColumnSpec(
            "text",
            unconditional=unconditional,
            trimmed=padding != "kept",
            pad_to=length if padding == "zeros" else None,
            masked=padding == "masked",
        )
        pooled = ColumnSpec("text_pooled", unconditional=unconditional)
        return dict.fromkeys(text_fields(self._rule).values(), text) | {"pooled": pooled}

    def _prompting(self, memo: Memo) -> Prompting:
        """Generation's defaults, under the caller's options and the pipeline's own attributes."""
        options, attributes, arguments = json.loads(self._defaults(memo))
        options |= self._rule.options
        if self._rule.chunks and "max_sequence_length" in self.options:
            options["max_sequence_length"] = None
        if unknown := sorted(self.options.keys() - options.keys()):
            known = f", only {_as_typed(list(options))}" if options else ""
            raise InputError(f"{self.family.class_name} takes no {_as_typed(unknown)}{known}.")
        arguments = stated_arguments(self.components.config, arguments)
        attributes = {name: self.components.attribute(name, default) for name, default in attributes.items()}
        if not self.family.built_in and (loaded := self.components.loaded_pipeline) is not None:
            attributes = changed_attributes(loaded, bare_pipeline(self.family, arguments))
        return Prompting(json.loads(json.dumps(options | dict(self.options))), attributes, arguments)

    def _defaults(self, memo: Memo) -> bytes:
        """Remembered, since importing a pipeline takes seconds."""
        if not isinstance(self.family.pipeline, str):
            return self._read_defaults()
        topic = ["defaults 3", self.family.pipeline, self.family.built_in, self._rule.attributes, _diffusers_version()]
        return memo.recall(bytes.fromhex(digest_of(topic)), self._read_defaults)

    def _read_defaults(self) -> bytes:
        pipeline = bare_pipeline(self.family, {})
        options = {}
        if callable(pipeline) and hasattr(pipeline, "encode_prompt"):
            generation = inspect.signature(pipeline).parameters
            encoding = inspect.signature(pipeline.encode_prompt).parameters
            options = {name: generation[name].default for name in _OPTIONS if name in generation and name in encoding}
        attributes = {name: getattr(pipeline, name) for name in self._rule.attributes if hasattr(pipeline, name)}
        arguments = {} if self.family.built_in else default_arguments(type(pipeline))
        return json.dumps([options, attributes, arguments]).encode()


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


def _token_width(networks: Sequence[Description], prompting: Prompting, rule: TextRule) -> int:
    """An estimate. A pipeline with no limit of its own, as SDXL, puts its CLIPs' outputs side by side."""
    widths: list[int] = [network["width"] for network in networks]
    return max(widths) if "max_sequence_length" in prompting.options and not rule.chunks else sum(widths)
