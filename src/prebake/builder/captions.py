"""A build's caption rules, applied to its items."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any, Literal

import pyarrow as pa

from prebake._problems import Kind
from prebake.encoders.base import PreparedEncoder
from prebake.errors import InputError, counted
from prebake.media.caption_rules import CaptionRules, Marks, StatedRules, is_random, trigger_of, variants_of
from prebake.media.limits import Unusable
from prebake.sources.base import ItemBatch, Scan, Treatment

_NO_RULES = CaptionRules()


class Captioner:
    def __init__(self, rules: CaptionRules | None, seed: int, encoders: Sequence[PreparedEncoder], scan: Scan) -> None:
        self._seed, self._scan = seed, scan
        self._by_treatment = [_joined(rules or _NO_RULES, own) for own in scan.treatments or [Treatment()]]
        self._changes_nothing = all(pair == (_NO_RULES, Marks()) for pair in self._by_treatment)
        self._bare: list[str] = []  # that had no caption until the rules gave them one
        self._any_captioned = False
        self._has_trigger = bool(rules and (rules.prefix or rules.suffix))
        self._regularisation = 0  # how many such pictures get the trigger
        self.dropout_caption: Literal["empty", "trigger"] | None = None
        if rules and rules.keep_trigger:
            if not any(own.prefix or own.suffix or own.keep or marks.fixed for own, marks in self._by_treatment):
                raise InputError("There is no trigger to keep. Give one with --caption-prefix or --keep-tags.")
            self.dropout_caption = "trigger"
        elif any(encoder.varies == "both" and encoder.references for encoder in encoders):
            self.dropout_caption = "empty"
        if rules and len(self._by_treatment) == 1:
            _warn_if_idle(self._by_treatment[0][0], scan)

    def apply(self, batch: ItemBatch) -> tuple[ItemBatch, Any, dict[int, str]]:
        """The batch with its variants, what caption dropout gives each item if that is stored, and the faults."""
        varied = []
        triggers = [""] * len(batch)
        faults = {}
        if not self._changes_nothing:
            by_item = [self._by_treatment[number] for number in batch.treatment_numbers().tolist()]
            for item, (captions, (rules, marks)) in enumerate(zip(batch.caption_lists(), by_item, strict=True)):
                try:
                    texts = variants_of(captions, rules, marks, self._seed)
                    if rules.keep_trigger:
                        triggers[item] = trigger_of(captions[0] if captions else "", rules, marks, self._seed)
                except Unusable as error:
                    texts = captions
                    faults[item] = str(error)
                self._any_captioned |= bool(captions)
                if not captions and any(texts):
                    self._bare.append(batch.ids[item].as_py())
                varied.append(texts if captions or any(texts) else ())
            batch = batch.with_captions(varied)
        if self._has_trigger and batch.may_have_metadata("is_reg"):
            self._regularisation += sum(bool(own and own.get("is_reg")) for own in batch.metadata())
        return batch, pa.array(triggers, pa.large_string()) if self.dropout_caption else None, faults

    def finish(self) -> None:
        if self._regularisation:
            reason = f"the prefix or suffix also goes on {counted(self._regularisation, 'regularisation picture')}"
            self._scan.warn("captions", f"{reason}. Put a trigger word in its own subset's caption_prefix instead")
        if self._any_captioned:  # or else a trigger alone is what the user meant
            self._scan.warn_all(self._bare, "it has no caption but the prefix or suffix", Kind.MISSING_CAPTION)


def _joined(rules: CaptionRules, treatment: Treatment) -> tuple[CaptionRules, Marks]:
    """The build's own rules win where it states them, and its prefix goes before the config's."""
    theirs = treatment.caption_rules
    if theirs is None:
        return rules, treatment.marks
    flags = rules.stated if isinstance(rules, StatedRules) else ()
    stated = {
        name: value for name, value in asdict(rules).items() if name in flags or value != getattr(_NO_RULES, name)
    }
    stated["prefix"] = f"{rules.prefix} {theirs.prefix}"
    return replace(theirs, **stated), treatment.marks


def _warn_if_idle(rules: CaptionRules, scan: Scan) -> None:
    if is_random(rules) and rules.variants == 1:
        scan.warn("captions", "each has one variant, so every epoch gets the same. Ask for more (--caption-variants)")
    elif rules.variants > 1 and not is_random(rules):
        scan.warn("captions", "nothing makes their variants differ. See --shuffle-tags, --tag-dropout and --wildcards")
