"""The items that can become rows, with all that their keys depend on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import xxhash

from prebake.builder.examine import examine
from prebake.builder.recipe import check_size
from prebake.encoders.base import Prepared, Read
from prebake.errors import InputError, listed, printable
from prebake.media.colour import WHITE, Colour
from prebake.media.limits import Unusable
from prebake.media.records import ABSENT, DIGEST, ORIENTATION, REASON, SIZE, record_size
from prebake.media.sizing import Framing, Placement, Size
from prebake.sources.base import Item, Scan


class Frame(NamedTuple):
    """One picture's variants. Pictures of one size share a Frame, unless their crops are random."""

    size: Size
    placements: tuple[Placement, ...]
    codes: tuple[bytes, ...]


@dataclass(frozen=True)
class Survey:
    items: list[Item]
    digests: dict[str, list[bytes]]  # by input; zeros where an item has none
    identities: list[bytes]  # equal for duplicates, which must not straddle the split
    frames: list[Frame]
    frame_ids: list[int]  # by item; empty when no encoder reads a picture
    background: Colour
    turns: dict[tuple[str, str], int]  # by id and input: the orientation that a mask or control borrows

    def frame(self, row: int) -> Frame:
        return self.frames[self.frame_ids[row]]


def take_survey(scan: Scan, encoders: Sequence[Prepared], framing: Framing | None) -> Survey:
    """Items that cannot be used move to `scan.rejected`."""
    items = scan.items
    reads = _reads(items, encoders)
    records = {name: examine(name, [item.inputs.get(name) for item in items], scan.memo) for name in reads}
    framed = [name for name, read in reads.items() if read.framed]
    faults: dict[int, str] = {}
    for name, read in reads.items():
        _find_faults(read, records[name], name == next(iter(reads)), faults)
    frames: list[Frame] = []
    frame_ids: list[int] = []
    turns = {}
    if framing is not None:
        frames, frame_ids = _place(records[framed[0]], framing, faults)
        for name in framed[1:]:
            for row, turn in _check_shapes(name, records[name], records[framed[0]], faults):
                turns[items[row].id, name] = turn
                scan.warnings.append((items[row].id, f"its {name} fits only when turned as the picture's EXIF says"))
    if faults:
        scan.rejected += [(items[row].id, reason) for row, reason in faults.items()]
        kept = [row for row in range(len(items)) if row not in faults]
        items, frame_ids = [items[row] for row in kept], frame_ids and [frame_ids[row] for row in kept]
        records = {name: [column[row] for row in kept] for name, column in records.items()}
    digests = {name: [record[DIGEST] for record in column] for name, column in records.items()}
    background = framing.background if framing else WHITE
    survey = Survey(items, digests, _identities(items, digests, framed), frames, frame_ids, background, turns)
    if framing is not None and framing.size is None and items:
        _check_one_size(survey)
        check_size(survey.frame(0).size, encoders)
    _warn(survey, encoders, scan)
    return survey


def _reads(items: list[Item], encoders: Sequence[Prepared]) -> dict[str, Read]:
    """The inputs to examine. The first is the picture that all the others follow."""
    reads = {"image": Read("image", "picture")} if any("image" in item.inputs for item in items) else {}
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


def _find_faults(read: Read, records: list[bytes], first: bool, faults: dict[int, str]) -> None:
    for row, record in enumerate(records):
        if len(record) > len(ABSENT) and (read.framed or record.startswith(ABSENT)):
            reason = record[REASON].decode()
            faults.setdefault(row, reason if first else f"its {read.input}: {reason}")
        elif record is ABSENT and (first or read.form != "mask"):
            faults.setdefault(row, f"it has no {read.input}")


def _place(records: list[bytes], framing: Framing, faults: dict[int, str]) -> tuple[list[Frame], list[int]]:
    frames: list[Frame] = []
    known: dict[bytes, int] = {}
    ids = []
    deciding = SIZE if framing.crops == 1 else slice(None)
    for row, record in enumerate(records):
        found = known.get(record[deciding], -1)
        if found < 0 and row not in faults:
            try:
                placements = framing.place(record_size(record), record[DIGEST])
            except Unusable as error:
                faults[row] = str(error)
            else:
                found = known[record[deciding]] = len(frames)
                frames.append(Frame(record_size(record), placements, tuple(map(framing.code, placements))))
        ids.append(found)
    return frames, ids


def _check_shapes(
    name: str, records: list[bytes], pictures: list[bytes], faults: dict[int, str]
) -> Iterator[tuple[int, int]]:
    """A mask or control may have another resolution, but stretching it would misplace it.

    Yields the rows where it was drawn on the picture as stored, and the orientation that it needs.
    """
    for row, (record, picture) in enumerate(zip(records, pictures, strict=True)):
        if record is not ABSENT and record[SIZE] != picture[SIZE] and row not in faults:
            (width, height), (across, down) = record_size(record), record_size(picture)
            slack = 0.02 + 1 / min(width, height, across, down)
            if abs(width * down / (height * across) - 1) <= slack:
                continue
            if picture[ORIENTATION] >= 5 > record[ORIENTATION] and abs(height * down / (width * across) - 1) <= slack:
                yield row, picture[ORIENTATION]
            else:
                faults[row] = f"its {name} is {width}x{height}, another shape than the picture's {across}x{down}"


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


def _warn(survey: Survey, encoders: Sequence[Prepared], scan: Scan) -> None:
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
