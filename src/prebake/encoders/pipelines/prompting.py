"""Running a pipeline's own text code with nothing loaded but its text models, and trimming what it gives."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import torch

from prebake.encoders.base import Output
from prebake.encoders.models.loading import quiet
from prebake.encoders.models.requirements import check_pipeline_class
from prebake.encoders.models.tokenizer import tokenizer_of
from prebake.encoders.pipelines.components import Components
from prebake.encoders.pipelines.rules import FamilyRule, TextRule
from prebake.errors import EncoderError, InputError, gist, listed
from prebake.store.format.shard import MAIN

Rows: TypeAlias = torch.Tensor | list[torch.Tensor]  # one for each caption


class Prompting(NamedTuple):
    """All that decides the text, apart from the models."""

    options: dict[str, Any]  # the arguments of encode_prompt
    attributes: dict[str, Any]  # of the pipeline
    arguments: dict[str, Any]  # of its constructor, besides the components


def text_fields(rule: TextRule) -> dict[str, str]:
    """The field of an entry that each stored column is, by the column's name in `rule.returns`."""
    stored = [name for name in rule.returns if name and not name.endswith("_mask")]
    return {name: name.removeprefix("text").removeprefix("_") or MAIN for name in stored}


def encode_prompt(pipeline: Any, captions: list[str], *, device: torch.device, **options: Any) -> Sequence[Any]:
    accepted = inspect.signature(pipeline.encode_prompt).parameters
    usual = {"prompt_2": None, "prompt_3": None, "device": device, "do_classifier_free_guidance": False}
    arguments = {name: value for name, value in usual.items() if name in accepted} | options
    # A copy, since Z-Image's pipeline writes its template into the list.
    returned = pipeline.encode_prompt(prompt=list(captions), **arguments)
    return returned if isinstance(returned, tuple) else (returned,)


def bare_pipeline(family: FamilyRule, given: Mapping[str, Any]) -> Any:
    """A pipeline that has these components and settings, and None for its other components."""
    assert family.text is not None
    with quiet("transformers"), quiet("diffusers") as diffusers:
        if isinstance(family.pipeline, str):
            check_pipeline_class(family.name, family.pipeline)
        if not family.text.has_pipeline:
            return SimpleNamespace(**given)
        pipeline_class = getattr(diffusers, family.pipeline) if isinstance(family.pipeline, str) else family.pipeline
        arguments: dict[str, Any] = {}
        for name, parameter in inspect.signature(pipeline_class).parameters.items():
            if name == "add_watermarker":
                arguments[name] = False
            elif parameter.default is parameter.empty:
                arguments[name] = None
        try:
            return pipeline_class(**{**arguments, **family.text.stand_ins, **given})
        except Exception as error:  # it may be the user's class
            raise InputError(
                f"{family.class_name} cannot be made with None for a component ({gist(error)}). Its text is encoded "
                "with nothing loaded but its text encoders and tokenizers, so its constructor must allow that."
            ) from error


class _TokenCount(NamedTuple):
    whole: int  # before truncation
    limit: int
    of_clip: bool


class _CountingTokenizer:
    """A tokenizer that notes each text's whole length and its limit, since several pipelines cut without a word.

    With `least_padded`, it pads just past a batch's longest text, or to that many tokens, and not to the limit.
    """

    def __init__(self, tokenizer: Any, least_padded: int | None) -> None:
        # A copy, since Sana's pipeline changes its tokenizer.
        inner = copy.deepcopy(tokenizer_of(tokenizer))
        inner.chat_template = tokenizer.chat_template  # a processor's own
        vars(self).update(inner=inner, least_padded=least_padded, counts=[])  # setattr would reach `inner`

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.inner, name, value)

    def __call__(self, text: Any, **options: Any) -> Any:
        if options.get("truncation"):
            texts = [text] if isinstance(text, str) else text
            options["max_length"] = self._count(self.inner(texts)["input_ids"], options.get("max_length"))
        return self.inner(text, **options)

    def apply_chat_template(self, messages: Any, **options: Any) -> Any:
        if options.get("truncation"):
            untruncated = {name: options[name] for name in ("add_generation_prompt", "tokenize", "return_dict")}
            rows = self.inner.apply_chat_template(messages, **untruncated)["input_ids"]
            options["max_length"] = self._count(rows, options["max_length"])
        return self.inner.apply_chat_template(messages, **options)

    def _count(self, rows: list[list[int]], max_length: int | None) -> int | None:
        """Returns the `max_length` to go on with."""
        limit = max_length or self.inner.model_max_length
        self.counts.extend(_TokenCount(len(row), limit, "CLIP" in type(self.inner).__name__) for row in rows)
        if self.least_padded is None or self.inner.padding_side != "right":
            return max_length
        # Chroma's denoiser attends to the first row of the padding.
        return int(min(limit, max(self.least_padded, *(len(row) + 1 for row in rows))))


class PromptEncoder:
    """A pipeline of nothing but its loaded text models, as a function of captions."""

    def __init__(
        self,
        family: FamilyRule,
        components: Components,
        loaded: Mapping[str, Any],
        prompting: Prompting,
        device: torch.device,
    ) -> None:
        assert family.text is not None
        self._rule = family.text
        self._pipeline = bare_pipeline(family, {**prompting.arguments, **loaded})
        # Some pipelines cut off this many tokens of their template, and must be left with a row.
        least_padded = prompting.attributes.get("prompt_template_encode_start_idx", 0) + 1
        self._tokenizers = {
            name: _CountingTokenizer(part, least_padded if self._rule.pad_to_longest and name == "tokenizer" else None)
            for name, part in loaded.items()
            if "tokenizer" in name
        }
        vars(self._pipeline).update(self._tokenizers, **prompting.attributes)
        if self._rule.adjust:
            self._rule.adjust(self._pipeline, components, prompting.options)
        self._options = {"device": device, **prompting.options}

    def __call__(self, captions: list[str], **besides: Any) -> Output:
        """`besides` is for a family's own `call`, and is about all these captions."""
        # The builder encodes each distinct caption once, and the empty one is often among the others.
        if self._rule.empty and "" in captions and len(captions) > 1:
            at = captions.index("")
            return _joined([self(group) for group in (captions[:at], [""], captions[at + 1 :]) if group])
        results = self._call(captions, besides)
        notes = self._truncation_notes(len(captions))
        if notes is None:
            return _joined([self([caption]) for caption in captions])
        fields = {field: self._trimmed(name, results) for name, field in text_fields(self._rule).items()}
        return Output(fields, notes=notes)

    def _call(self, captions: list[str], besides: Mapping[str, Any]) -> dict[str, Any]:
        """The results, by their columns' names. The tokenizers' counts are then of these captions."""
        for tokenizer in self._tokenizers.values():
            tokenizer.counts.clear()
        call = self._rule.call or encode_prompt
        if captions == [""] and self._rule.empty:
            call = self._rule.empty
        returned = call(self._pipeline, captions, **self._options, **besides)
        if isinstance(returned, torch.Tensor):
            returned = (returned,)
        results = dict(zip(self._rule.returns, returned, strict=False))
        for name in text_fields(self._rule):
            rows = results.get(name)
            if not isinstance(rows, torch.Tensor | list) or len(rows) != len(captions):
                raise EncoderError(
                    f"The family names its results {listed([repr(name) for name in self._rule.returns], 20)}, "
                    f"but {name} is not a tensor or a list with a row for each caption."
                )
        return results

    def _trimmed(self, name: str, results: Mapping[str, Any]) -> Rows:
        rows: Rows = results[name]
        if self._rule.padding == "kept" or name == "text_pooled" or isinstance(rows, list):
            return rows
        if self._rule.padding == "zeros":
            return self._without_zeros(name, rows)
        if f"{name}_mask" not in results:
            raise EncoderError(f"The family's padding is masked, but it names no {name}_mask among its results.")
        if results[f"{name}_mask"] is None:  # Qwen-Image's way of saying that nothing is padded
            return rows
        mask = results[f"{name}_mask"].bool().cpu()
        if (mask[:, 1:] & ~mask[:, :-1]).any():
            raise EncoderError("This tokenizer pads on the left, so its padding cannot be trimmed. Make it pad right.")
        return [row[:length] for row, length in zip(rows, mask.sum(1).tolist(), strict=True)]

    def _without_zeros(self, name: str, rows: torch.Tensor) -> list[torch.Tensor]:
        """By their values, so that the zeros which the loader adds give them back exactly."""
        if rows.shape[1] != self._options.get("max_sequence_length"):
            raise EncoderError(
                f"{name} has {rows.shape[1]} rows. A family whose padding is zeros must have that as its option "
                "max_sequence_length, to which the loader pads."
            )
        places = torch.arange(1, rows.shape[1] + 1, device=rows.device)
        lengths = (rows.flatten(2).any(2) * places).amax(1)
        return [row[:length] for row, length in zip(rows, lengths.tolist(), strict=True)]

    def _truncation_notes(self, captions: int) -> list[str] | None:
        """None if a tokenizer that saw only some of the captions cut one, since there is no telling which."""
        by_tokenizer = [tokenizer.counts for tokenizer in self._tokenizers.values()]
        if captions == 1:
            return [_truncation_note([count for counts in by_tokenizer for count in counts])]
        if any(_truncation_note(counts) for counts in by_tokenizer if len(counts) != captions):
            return None
        whole = [counts for counts in by_tokenizer if len(counts) == captions]
        return [_truncation_note([counts[at] for counts in whole]) for at in range(captions)]


def _joined(outputs: Sequence[Output]) -> Output:
    fields: dict[str, Rows] = {
        field: [row for output in outputs for row in output.fields[field]] for field in outputs[0].fields
    }
    return Output(fields, notes=[note for output in outputs for note in output.notes or ()])


def _truncation_note(counts: Sequence[_TokenCount]) -> str:
    """`counts` are one caption's, by each tokenizer. Of those that cut it, the note names the longest limit."""
    truncated = [count for count in counts if count.whole > count.limit]
    if not truncated:
        return ""
    whole, limit, of_clip = max(truncated, key=lambda count: count.limit)
    note = f"its caption was truncated from {whole} tokens to {limit}"
    if any(count.limit > limit for count in counts):
        note += " for CLIP" if of_clip else " for one of its text encoders"
    return note
