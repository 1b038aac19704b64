"""Loading and decoding a job's inputs. This runs on the decoding threads."""

from collections import defaultdict
from typing import Any

from prebake.builder.jobs import Job
from prebake.builder.survey import Survey
from prebake.encoders.base import InputSpec
from prebake.errors import EncoderError, printable
from prebake.media.coverage import faintness
from prebake.media.images import Content, decode_picture
from prebake.media.limits import Unavailable, Unusable
from prebake.media.masks import mask_cells, mask_shares
from prebake.media.records import content_digest
from prebake.media.video import Video, as_video, decode_clip
from prebake.sources.base import Input, Promised, failure
from prebake.sources.folder.companions import Alpha
from prebake.sources.paths import stamp_of


def load(survey: Survey, job: Job) -> Job:
    """Fill in the job's values or faults."""
    variants: dict[InputSpec, set[int]] = defaultdict(set)
    for want in job.wants:
        for read in want.task.encoder.reads:
            if read.form != "caption":
                variants[read].add(want.variant)
    for read, wanted in variants.items():
        assert job.row is not None
        try:
            job.values[read] = _values(survey, job.row, read, list(wanted), job.notes)
        except (OSError, Unusable) as error:
            lasting = not isinstance(error, OSError | Unavailable)
            job.faults[read] = ("" if read.input == "image" else f"its {read.input}: ") + failure(error), lasting
        except MemoryError as error:
            id = printable(survey.items[job.row].id)
            raise EncoderError(f"{id}: memory ran out while decoding it. Scale it down, or free memory.") from error
    return job


def _values(
    survey: Survey, row: int, read: InputSpec, variants: list[int], notes: dict[InputSpec, str]
) -> dict[int, Any]:
    source = survey.items[row].inputs.get(read.input)
    try:
        content = None if source is None else source.load()
    except Unusable as error:  # it loaded when it was examined
        raise Unavailable(str(error)) from error
    try:
        if not read.framed:
            return {0: content}
        return dict(zip(variants, _decode(survey, row, read, content, variants, notes), strict=True))
    finally:
        # Without this, a file saved during the build would be stored, or rejected, under its old content's key.
        if source and content is not None and _changed(source, content, survey.digests[read.input][row]):
            raise Unavailable("it changed during the build. The next build picks it up")


def _changed(source: Input, content: Content | Video, digest: bytes) -> bool:
    if isinstance(content, Video) and isinstance(content.source, str) and source.stamp:
        return stamp_of(content.source) != source.stamp  # a long video is not hashed again for every clip
    return not isinstance(source, Promised) and content_digest(content) != digest


def _decode(
    survey: Survey,
    row: int,
    read: InputSpec,
    content: Content | Video | None,
    variants: list[int],
    notes: dict[InputSpec, str],
) -> list[Any]:
    placements = [survey.frame(row).placements[variant] for variant in variants]
    turn = survey.turns.get((survey.items[row].id, read.input))
    if isinstance(content := as_video(content) or content, Video):
        if read.form == "mask" or placements[0].clip is None:
            raise Unusable("it is a video, where a still is needed")
        return decode_clip(content, placements)
    if content is None or read.form == "mask":
        shares = None if content is None else mask_shares(content)
        # Only the pixels tell, since a thin shape gives faint cells too. A soft alpha channel is meant as it is.
        if shares is not None and not isinstance(survey.items[row].inputs[read.input], Alpha):
            notes[read] = faintness(shares)
        return mask_cells(shares, placements, read.stride, turn)
    pictures = decode_picture(content, placements, survey.background, turn)
    return [picture[None] for picture in pictures] if placements[0].clip else pictures
