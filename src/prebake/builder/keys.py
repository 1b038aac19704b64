"""Keys: the fingerprint, the inputs' digests, the placement and the caption, hashed in that order."""

from xxhash import xxh3_128_digest as digest

from prebake.builder.survey import Survey
from prebake.encoders.base import PreparedEncoder
from prebake.store.format.index import Keys, key_array

NO_CAPTION = ("",)


def encoder_keys(encoder: PreparedEncoder, survey: Survey) -> Keys:
    """One key a slot and, last, the empty caption's if the encoder has one."""
    fingerprint = bytes.fromhex(encoder.fingerprint)
    heads = [fingerprint] * len(survey.items)
    for read in encoder.reads:
        if read.form != "caption":
            heads = list(map(bytes.__add__, heads, survey.digests[read.input]))
            for row, item in enumerate(survey.items) if survey.turns else ():
                if turn := survey.turns.get((item.id, read.input)):
                    heads[row] += bytes([turn])
    codes = [frame.codes for frame in survey.frames]
    if encoder.varies == "row":
        keys = list(map(digest, heads))
    elif encoder.varies == "picture":
        rows = zip(heads, survey.frame_ids, strict=True)
        keys = [digest(head + code) for head, frame in rows for code in codes[frame]]
    elif encoder.varies == "caption":
        pairs = zip(heads, survey.items, strict=True)
        keys = [digest(head + text.encode()) for head, item in pairs for text in item.captions or NO_CAPTION]
    else:
        keys = [
            digest(head + code + text.encode())
            for head, item, frame in zip(heads, survey.items, survey.frame_ids, strict=True)
            for text in item.captions or NO_CAPTION
            for code in codes[frame]
        ]
    if encoder.encodes_empty:
        keys.append(digest(fingerprint))
    return key_array(b"".join(keys))
