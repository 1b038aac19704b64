"""The items that can become rows, with all that their keys depend on."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa
import xxhash

from prebake.builder.examine import examine
from prebake.builder.frames import Frame, borrowed_turn, clip_item, clip_warnings, place
from prebake.builder.recipe import check_size
from prebake.encoders.base import InputSpec, PreparedEncoder
from prebake.errors import InputError, listed, printable
from prebake.media.colour import WHITE, Colour
from prebake.media.limits import Unusable
from prebake.media.records import ABSENT, DIGEST, REASON, SIZE, record_timing
from prebake.media.sizing import Framing
from prebake.media.text import storable
from prebake.sources.base import Item, Scan


@dataclass(frozen=True)
class Survey:
    items: list[Item]
    digests: dict[str, list[bytes]]  # by input; zeros where an item has none
    identities: list[bytes]  # equal for duplicates, which must not straddle the split
    frames: list[Frame]
    frame_ids: list[int]  # by item; empty when no encoder reads a picture
    background: Colour
    turns: dict[tuple[str, str], int]  # by id and input: the orientation that a mask or control borrows

    @cached_property
    def ids(self) -> Any:
        """As a snapshot stores them."""
        return pa.array([storable(item.id) for item in self.items], pa.large_string())

    def frame(self, row: int) -> Frame:
        return self.frames[self.frame_ids[row]]

    def part(self, rows: list[int], inputs: Collection[str]) -> "Survey":
        """Just what it takes to encode these inputs of these rows."""
        whole = [self.items[row] for row in rows]
        items = [Item(each.id, {k: v for k, v in each.inputs.items() if k in inputs}, each.captions) for each in whole]
        digests = {name: [column[row] for row in rows] for name, column in self.digests.items() if name in inputs}
        frames = [self.frame(row) for row in rows] if self.frames else []
        turns = {key: self.turns[key] for each in items for name in inputs if (key := (each.id, name)) in self.turns}
        return Survey(items, digests, [], frames, list(range(len(frames))), self.background, turns)


def take_survey(scan: Scan, encoders: Sequence[PreparedEncoder], framing: Framing | None) -> Survey:
    """Items that cannot be used move to `scan.rejected`."""
    items = scan.items
    reads = _reads(items, encoders)
    records = {name: examine(name, [item.inputs.get(name) for item in items], scan.memo) for name in reads}
    framed = [name for name, read in reads.items() if read.framed]
    faults: dict[int, str] = {}
    for name, read in reads.items():
        _find_faults(read, records[name], name == next(iter(reads)), faults)
    frames: list[Frame] = []
    spans, turns = [range(1)] * len(items), {}
    if framing is not None:
        frames, spans = place(records[framed[0]], framing, faults)
        turns = _fit_companions(items, records, framed, faults, scan)
    frame_ids = [number for row, span in enumerate(spans) if row not in faults for number in span] if frames else []
    if faults or (framing and framing.clips):
        scan.rejected += [(items[row].id, reason) for row, reason in faults.items()]
        kept = [row for row, span in enumerate(spans) if row not in faults for _ in span]
        items = [items[row] for row in kept]
        records = {name: [column[row] for row in kept] for name, column in records.items()}
    if framing and framing.clips:
        items = _as_clips(items, records[framed[0]], frames, frame_ids, framing.clips.take == "chunks", scan)
    digests = {name: [record[DIGEST] for record in column] for name, column in records.items()}
    background = framing.background if framing else WHITE
    survey = Survey(items, digests, _identities(items, digests, framed), frames, frame_ids, background, turns)
    if framing is not None and framing.size is None and items:
        _check_one_size(survey)
        check_size(survey.frame(0).size, encoders)
    _warn(survey, encoders, scan)
    return survey


def _reads(items: list[Item], encoders: Sequence[PreparedEncoder]) -> dict[str, InputSpec]:
    """The inputs to examine. The first is the picture that all the others follow."""
    reads = {"image": InputSpec("image", "picture")} if any("image" in item.inputs for item in items) else {}
    wanted = [(encoder, read) for encoder in encoders for read in encoder.reads if read.form != "caption"]
    if not any(read.framed for _, read in wanted) and any(read.input == "image" for _, read in wanted):
        reads = {}  # a tensor that merely has this name
    for encoder, read in sorted(wanted, key=lambda pair: ("picture", "mask", "tensor").index(pair[1].form)):
        if not any(read.input in item.inputs for item in items):
            hint = {"mask": " Give the source its masks (--masks).", "control": " Give it a --control folder."}
            have = listed(list(items[0].inputs)) or "text"
            raise InputError(
                f"{encoder.name} reads {read.input!r}, but the items have only {have}.{hint.get(read.input, '')}"
            )
        reads.setdefault(read.input, read)
    return reads


def _find_faults(read: InputSpec, records: list[bytes], first: bool, faults: dict[int, str]) -> None:
    for row, record in enumerate(records):
        if len(record) > len(ABSENT) and (read.framed or record.startswith(ABSENT)):
            reason = record[REASON].decode()
            faults.setdefault(row, reason if first else f"its {read.input}: {reason}")
        elif record is ABSENT and (first or read.form != "mask"):
            faults.setdefault(row, f"it has no {read.input}")


def _fit_companions(
    items: list[Item], records: dict[str, list[bytes]], framed: list[str], faults: dict[int, str], scan: Scan
) -> dict[tuple[str, str], int]:
    turns = {}
    for name in framed[1:]:
        for row, (record, picture) in enumerate(zip(records[name], records[framed[0]], strict=True)):
            if record is not ABSENT and record[SIZE] != picture[SIZE] and row not in faults:
                try:
                    if turn := borrowed_turn(name, record, picture):
                        turns[items[row].id, name] = turn
                        scan.warnings.append((items[row].id, f"its {name} fits only when turned as the picture is"))
                except Unusable as error:
                    faults[row] = str(error)
    return turns


def _as_clips(
    items: list[Item], pictures: list[bytes], frames: list[Frame], frame_ids: list[int], chunks: bool, scan: Scan
) -> list[Item]:
    """`items` has a video once for each of its clips."""
    found, number = [], 0
    for row, (item, picture) in enumerate(zip(items, pictures, strict=True)):
        number = number + 1 if row and item is items[row - 1] else 0
        frame, timing = frames[frame_ids[row]], record_timing(picture)
        found.append(clip_item(item, frame, number if chunks else None, timing))
        scan.warnings += [(found[-1].id, reason) for reason in clip_warnings(frame, timing)]
    if chunks and len({item.id for item in found}) < len(found):
        raise InputError("A clip's id, such as a.mp4#0, is also another item's. Rename that item.")
    return found


def _identities(items: list[Item], digests: dict[str, list[bytes]], framed: list[str]) -> list[bytes]:
    if framed:
        return digests[framed[0]]
    parts = [digests[name] for name in sorted(digests)] or [[repr(item.captions).encode() for item in items]]
    return [xxhash.xxh3_128_digest(b"".join(row)) for row in zip(*parts, strict=True)]


def _check_one_size(survey: Survey) -> None:
    first = survey.frame(0).size
    for row, item in enumerate(survey.items):
        if (size := survey.frame(row).size) != first:
            raise InputError(
                f"The pictures differ in size: {printable(survey.items[0].id)} is {first[0]}x{first[1]} and "
                f"{printable(item.id)} is {size[0]}x{size[1]}. Give a size (--size), with or without buckets."
            )


def _warn(survey: Survey, encoders: Sequence[PreparedEncoder], scan: Scan) -> None:
    items, reads = survey.items, {read for encoder in encoders for read in encoder.reads}
    bare = [item.id for item in items if not item.captions]
    if len(bare) < len(items) or any(read.form == "caption" for read in reads):
        scan.warnings += [(id, "it has no caption, so the empty one is used") for id in bare]
    for name in sorted({read.input for read in reads if read.form == "mask"}):
        reason = f"its {name} is missing, so zeros are used"
        scan.warnings += [(item.id, reason) for item in items if name not in item.inputs]
    small = {
        number: "it is upscaled from {}x{} to {}x{}".format(*frame.size, *frame.placements[0].resized)
        for number, frame in enumerate(survey.frames)
        if frame.placements[0].resized > frame.size
    }
    if small:
        pairs = zip(items, survey.frame_ids, strict=True)
        scan.warnings += [(item.id, small[number]) for item, number in pairs if number in small]
