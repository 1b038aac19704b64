"""What each format can hold. A feature that an older release would misread says so here, and nowhere else."""

from prebake.store.format.schema import Column, Content

NEWEST = 2  # that this prebake reads
# The format that brought each value in. A value that is not listed is a newer prebake's.
CODECS = {"raw": 1}
ROLES = {
    "latents": 1,
    "latents_std": 1,
    "text": 1,
    "text_pooled": 1,
    "features": 1,
    "features_pooled": 1,
    "pixels": 1,
    "mask": 1,
    "pyramid": 1,
    "condition": 1,
    "tensor": 1,
}


def needed_format(content: Content) -> int:
    """The oldest format that can hold a snapshot, so that a cache stays readable by as many releases as can be."""
    least = 2 if content.prompts or content.dropout_caption else 1
    return max([least, *map(_format_of, content.columns)])


def _format_of(column: Column) -> int:
    channel_last = column.normalisation is not None and column.normalisation.channel_last
    return max(CODECS[column.codec], ROLES[column.role], 2 if channel_last or column.optional else 1)
