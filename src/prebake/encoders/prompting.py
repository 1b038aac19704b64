"""Calling `encode_prompt` on a pipeline that has nothing but its text encoders."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

import torch

from prebake.encoders.base import Output
from prebake.encoders.families.base import TextRule
from prebake.encoders.model import quiet
from prebake.encoders.parts import Parts
from prebake.errors import EncoderError, InputError
from prebake.store.shard import MAIN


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
        parts: Parts,
        loaded: Mapping[str, Any],
        options: Mapping[str, Any],
        attributes: Mapping[str, Any],
        device: torch.device,
    ) -> None:
        self._rule, self._pipeline = rule, bare_pipeline(kind, loaded)
        self._watched = {
            name: _Watched(part, rule.unpadded and name == "tokenizer")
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
