"""Telling the user what a plan is, and what came of it."""

import logging
import shutil
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from rich.filesize import decimal

from prebake._problems import Problem
from prebake.builder.changes import Changes
from prebake.builder.plan import EncoderPlan, Plan
from prebake.builder.recipe import Options
from prebake.builder.references import lonely_rows
from prebake.builder.report import Report, log_problems
from prebake.builder.rows import RowPart
from prebake.builder.splits import TRAIN, assign_splits, split_warnings
from prebake.store.format.codecs import packed_share
from prebake.store.format.schema import SPLITS
from prebake.store.keys import KeyTable
from prebake.store.storage.base import Storage
from prebake.store.tensor import Array

_log = logging.getLogger("prebake")


class Conclusion(NamedTuple):
    report: Report  # with the entries that were planned
    splits: Array  # by row
    problems: list[Problem]


class Summary:
    """`announce` comes before encoding, and `conclude` once no more rows will be rejected."""

    def __init__(self, plan: Plan, changes: Changes, options: Options, findings: list[Problem]) -> None:
        self._plan, self._changes, self._options, self._findings = plan, changes, options, findings
        self._logged: list[Problem] = []
        self._conclusion: Conclusion | None = None
        self._planned = Report(
            rows=plan.living,
            encoded={},
            reused={},
            rejected=[],
            warnings=[],
            found=plan.living + len(plan.rejected),
            splits={},
            reasons={},
            estimated_bytes=0,
            snapshot=None,
            committed=False,
            excluded=plan.scan.excluded,
        )

    def announce(self, storage: Storage) -> None:
        total = sum(self._announce(own) for own in self._plan.encoders)
        self._planned = replace(self._planned, estimated_bytes=total)
        _warn_of_a_full_disk(storage, total)
        self._logged = self._findings + self._changes.losses().warnings
        log_problems("warning:", self._logged)

    def _announce(self, own: EncoderPlan) -> int:
        """Returns the bytes that the encoder's missing entries will take."""
        name, missing, planned = own.encoder.name, self._to_encode(own), self._planned
        converted = own.convertible(missing)
        size = _estimate_bytes(self._plan, own, missing)
        if converted.any():
            missing, planned.converted[name] = missing[~converted], int(converted.sum())
        planned.encoded[name] = len(missing)
        planned.reused[name] = reused = self._plan.present(own)
        planned.reasons[name] = reasons = self._changes.why_missing(own, missing)
        why = ", ".join(f"{count:,} {reason}" if len(reasons) > 1 else reason for reason, count in reasons.items())
        details = [f"{len(missing):,} to encode ({why})" if len(missing) else "nothing to encode"]
        if name in planned.converted:
            details.append(f"{planned.converted[name]:,} to convert")
        if own.encoder.codec == "int8" and own.encoder.storage:
            size = round(size * packed_share(own.encoder.storage.itemsize))
        if size:
            details.append(f"about {decimal(size)}")
        if reused:
            details.append(f"{reused:,} reused")
        precision = own.encoder.settings.get("precision")
        _log.info("%s%s: %s", name, f" ({precision})" if precision else "", ", ".join(details))
        return size

    def _to_encode(self, own: EncoderPlan) -> Array:
        """Without the references that an earlier encoder will have stored by then."""
        plan, missing = self._plan, own.real_slots(self._plan.missing(own))
        for earlier in plan.encoders[: plan.encoders.index(own)]:
            if plan.share_entries(own, earlier):
                missing = missing[KeyTable(earlier.keys[plan.missing(earlier)]).find(own.keys[missing]) < 0]
        return missing

    def conclude(self) -> Conclusion:
        """The first call logs what has not been said."""
        self._conclusion = self._conclusion or self._conclude()
        return self._conclusion

    def _conclude(self) -> Conclusion:
        plan, options = self._plan, self._options
        splits, losses = assign_splits(plan, options.val, options.seed), self._changes.losses()
        warnings = plan.scan.warnings + self._findings + losses.warnings
        warnings += split_warnings(plan, splits, options.val) + self._changes.warnings(splits)
        warnings += lonely_rows(plan.rows, plan.alive & (splits == TRAIN))
        for own in plan.encoders:
            warnings += [Problem(own.encoder.name, warning) for warning in own.encoder.warnings] + plan.notes(own)
        rejected = sorted(plan.rejected)
        gone = {problem.id for problem in rejected}
        warnings = sorted({warning for warning in warnings if warning.id not in gone})
        log_problems("rejected", rejected)
        log_problems("warning:", [warning for warning in warnings if warning not in self._logged])
        counts = np.bincount(splits[plan.alive], minlength=len(SPLITS)).tolist()
        report = replace(
            self._planned,
            rows=sum(counts),
            rejected=[(id, reason) for id, reason, _ in rejected],
            warnings=[(id, reason) for id, reason, _ in warnings],
            splits=dict(zip(SPLITS, counts, strict=True)),
            dropped_columns=losses.columns,
            removed_rows=losses.rows,
        )
        return Conclusion(report, splits, rejected + warnings)


def _estimate_bytes(plan: Plan, own: EncoderPlan, slots: Array) -> int:
    """From an even sample, so that it stays quick at any size."""
    encoder, (slots, rowless) = own.encoder, np.split(slots, [np.searchsorted(slots, own.starts[-1])])
    if encoder.entry_bytes is None:
        return 0
    prompts = [plan.prompts[number] for number in rowless - own.starts[-1] if number < len(plan.prompts)]
    of_prompts = sum(encoder.entry_bytes((0, 0), 1, prompt) for prompt in prompts)
    if not len(slots):
        return of_prompts

    def facts(part: RowPart, rows: Array) -> list[tuple[list[str], tuple[int, int], int]]:
        captions, placements = part.captions().take(rows).to_pylist(), part.placements
        if not (encoder.framed and placements):
            return [(texts, (0, 0), 1) for texts in captions]
        if encoder.references:  # only their area counts
            areas = sum(
                part.inputs[spec.input].sized[spec.sizing].pixels[rows] for spec in encoder.references if spec.sizing
            )
            return [(texts, (area, 1), 1) for texts, area in zip(captions, np.asarray(areas).tolist(), strict=True)]
        sizes = map(tuple, placements.target[rows].tolist())
        return list(zip(captions, sizes, placements.frames[rows].tolist(), strict=True))

    rows, caption_numbers, _ = plan.rows.slots.locate(encoder.varies, slots[:: max(1, len(slots) // 2000)])
    sample = zip(plan.rows.pick(rows, facts), caption_numbers.tolist(), strict=True)
    total = sum(encoder.entry_bytes(size, frames, captions[number]) for (captions, size, frames), number in sample)
    return of_prompts + total * len(slots) // len(rows)


def _warn_of_a_full_disk(storage: Storage, needed: int) -> None:
    if storage.root is None:
        return
    with suppress(OSError):
        disk = next(folder for folder in (storage.root, *storage.root.parents) if folder.exists())
        if needed > (free := shutil.disk_usage(disk).free):
            _log.warning("This needs about %s, and the disk has %s free.", decimal(needed), decimal(free))
