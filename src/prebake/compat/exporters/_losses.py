"""What this export gives up, of all that its cache holds and a loader does."""

import numpy as np

from prebake.compat.exporters._layout import Layout
from prebake.compat.exporters._selection import Selection
from prebake.errors import counted, listed
from prebake.store.format.schema import SPLITS

_NOT_LOST = ("is_reg", "clip_start", "clip_fps", "clip_frames")  # metadata that has its own line, or says no more


def losses(selection: Selection, layout: Layout) -> list[str]:
    return [
        *_of_draws(selection, layout),
        *_of_rows(selection),
        *_of_columns(selection, layout),
        "Checksums and exact resuming: the trainer checks no file, and has its own order of batches.",
        "Disk: this is a second copy, which follows the cache only when you export again.",
    ]


def _of_draws(selection: Selection, layout: Layout) -> list[str]:
    content = selection.content
    lines = []
    if any(column.name == "latents_std" for column in content.columns):
        lines.append("Fresh posterior samples: each latent is the mean, and latents_std is left behind.")
    if any(content.flips) and not layout.has_flips:
        lines.append("Flips: each row is trained unmirrored.")
    if (crops := content.flips.count(False)) > 1:
        lines.append(f"Crops: each row always has the first of its {crops} random crops, and not its centre.")
    captions = selection.snapshot.rows.slots.caption_counts(selection.numbers)
    if content.dropout_caption:
        captions = captions - 1
    if several := int((captions > 1).sum()):
        lines.append(f"Caption variants: only the first caption of the {counted(several, 'row')} with several.")
    if content.recipe.get("caption_rules", {}).get("tag_dropout"):
        lines.append(
            "Dropped tags: each row always has one random variant, so the tags that it lacks are never trained on. "
            "To keep them all, first run prebake update with --reset tag-dropout."
        )
    if layout.has_text:
        lines.append("Caption dropout: each row always has its caption.")
    return lines


def _of_rows(selection: Selection) -> list[str]:
    content = selection.content
    stored = selection.snapshot.rows
    lines = []
    exported = np.bincount(stored.numbers("split")[selection.numbers], minlength=len(SPLITS)).tolist()
    for split, count in zip(SPLITS[1:], exported[1:], strict=True):
        if count:
            lines.append(f"The {split} split: this view has {counted(count, 'row')} of it, which will be trained on.")
        elif held_out := content.split_sizes()[split]:
            lines.append(f"The {split} split: {counted(held_out, 'row')}, not exported.")
    if idle := len(np.unique(selection.view._rows)) - len(selection.numbers):
        lines.append(f"Rows that repeat 0 times: {idle:,}, not exported.")
    if "is_reg" in content.metadata and (marked := sum(map(bool, stored.take("meta:is_reg", selection.numbers)))):
        lines.append(
            f"is_reg: the trainer takes {counted(marked, 'regularisation picture')} as any other, with no loss weight "
            "and no balancing of repeats."
        )
    return lines


def _of_columns(selection: Selection, layout: Layout) -> list[str]:
    content = selection.content
    lines = []
    if not layout.has_text:
        lines.append("The stored text: the trainer encodes this family's captions itself, at every step.")
    if selection.left_out:
        lines.append(f"Columns that you left out: {listed(selection.left_out, 20)}.")
    unread = [name for name in content.metadata if name not in _NOT_LOST]
    if content.classes:
        unread.insert(0, "label")
    if unread:
        lines.append(f"Labels and metadata: {listed(unread)}.")
    if content.prompts:
        lines.append("Validation prompts: the trainer encodes its own, from --sample_prompts.")
    return lines
