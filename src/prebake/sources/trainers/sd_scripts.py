"""sd-scripts' [[datasets]], as library/config_util.py and library/train_util.py read them at commit 48d368f."""

import math
import random
import re
from collections.abc import Callable, Iterator

from prebake.media.caption_rules import CaptionRules, Marks
from prebake.media.text import split_captions
from prebake.sources.base import Item, Scan, Treatment
from prebake.sources.captions.sidecars import Sidecars, endings_for
from prebake.sources.folder.companions import Alpha
from prebake.sources.paths import Place
from prebake.sources.trainers.config import Table
from prebake.sources.trainers.sizes import kohya_sizes
from prebake.sources.trainers.subsets import Subset, is_video

_WILDCARD = re.compile(r"\{[^{}]*\|[^{}]*\}")
_VARIANTS = 8  # of a caption, unless the build says. The trainer draws a new one for every step


def is_theirs(dataset: Table) -> bool:
    return any(key in dataset for key in ("subsets", "image_dir", "metadata_file"))


def read_dataset(dataset: Table, subset_at: Callable[[Place], Subset], scan: Scan) -> Iterator[Subset]:
    seen = set()
    for table in dataset.tables("subsets", dataset) or [dataset]:
        keys = ("image_dir", "metadata_file", "conditioning_data_dir")
        folder, metadata, control = (table.place(table.get(key, "")) for key in keys)
        if (named := metadata or folder) is None:
            raise table.error("each [[datasets.subsets]] needs an image_dir or a metadata_file.")
        repeats = table.get("num_repeats", 1)
        if repeats < 1 or (named, control) in seen:
            cause = "its num_repeats is below 1" if repeats < 1 else "an earlier subset of its dataset names it too"
            scan.warn(named.name, f"its subset is ignored, as in sd-scripts: {cause}")
            continue
        seen.add((named, control))
        subset = subset_at(folder or named.parent)
        subset.expect_references(bool(subset.model_takes))  # to the trainer they are a ControlNet's
        if subset.as_trainer:
            with table.naming_errors():
                subset.treatment = _treatment(dataset, table, subset.reads_sizes)
        if metadata is None:
            _read_folder(subset, table, control)
        else:
            _read_metadata(subset, table, metadata, control, walks=folder is not None)
        subset.is_reg, has_alpha = table.get("is_reg", False), table.get("alpha_mask", False)
        if subset.is_reg:
            scan.note("regularisation pictures have is_reg, and are not repeated to match the others")
        _finish_captions(subset, table)
        for item in subset.items:
            item.repeats = repeats
            if has_alpha:
                item.inputs["mask"] = Alpha(item.inputs["image"])
        if metadata is None and not subset.is_reg:
            _hold_out(subset.items, dataset)
        yield subset


def _treatment(dataset: Table, table: Table, reads_sizes: bool) -> Treatment:
    """`keep_tokens` counts the prefix's tags too, so that is put in the captions and not in the rules."""
    rules = CaptionRules(
        variants=_VARIANTS,
        shuffle=table.get("shuffle_caption", False),
        keep=table.get("keep_tokens", 0),
        tag_dropout=table.get("caption_tag_dropout_rate", 0.0),
        wildcards=table.get("enable_wildcard", False),
    )
    marks = Marks(
        separator=table.get("caption_separator", ",") or ",",
        fixed=table.get("keep_tokens_separator", ""),
        group=table.get("secondary_separator", ""),
    )
    sizes = kohya_sizes(dataset, dataset.get("bucket_reso_steps", 0) or None) if reads_sizes else ()
    return Treatment(sizes, rules, marks, "target")


def _read_folder(subset: Subset, table: Table, control: Place | None) -> None:
    # Without the key it is .caption, or whatever the trainer's command line says, which is mostly .txt.
    extension = table.get("caption_extension", "")
    endings = endings_for(extension) if extension else (".caption", ".txt")
    lines = "every" if table.get("enable_wildcard", False) else "first"
    sidecars = Sidecars(subset.folder, subset.scan, lines, endings)
    subset.pass_over_all(subset.walk(sidecars, [control]))
    subset.attach_controls(control)
    bare = subset.gather(sidecars)
    class_tokens = table.get("class_tokens", "")
    subset.drop({item.id for item in subset.items if is_video(item)}, "sd-scripts reads no videos")
    for item in subset.items:
        item.captions = (class_tokens if item.id in bare else "\n".join(item.captions),)


def _read_metadata(subset: Subset, table: Table, metadata: Place, control: Place | None, walks: bool) -> None:
    """Only the pictures that it names count, and never their caption files."""
    entries = subset.entries(metadata)
    if walks:
        subset.pass_over_all(subset.walk(None, [metadata, control], below=True))
        unlisted = subset.listing.describe([(metadata.name, subset.folder, entries)])
        subset.attach_controls(control)
        subset.gather(None)
        subset.drop(set(unlisted), f"it has no entry in {metadata.name}")
    else:
        subset.gather_named(entries, metadata.name)
    separator = table.get("caption_separator", ", ")
    has_alternatives = table.get("enable_wildcard", False)
    for item in subset.items:
        tags = (item.metadata or {}).get("tags") or ""
        tags = separator.join(map(str, tags)) if isinstance(tags, list) else str(tags)
        texts = item.captions or ("",)
        item.captions = tuple(_with_tags(text, tags, separator, has_alternatives) for text in texts)


def _with_tags(caption: str, tags: str, separator: str, has_alternatives: bool) -> str:
    lines: tuple[str, ...] = (caption,)
    if has_alternatives:
        lines = split_captions(caption, "every") or lines
        tags = tags.replace("\n", separator)
    return "\n".join(separator.join(filter(None, (line, tags))) for line in lines)


def _finish_captions(subset: Subset, table: Table) -> None:
    """In the trainer's order: the prefix and the suffix go around the whole text, and then a line is taken."""
    prefix, suffix = table.get("caption_prefix", ""), table.get("caption_suffix", "")
    has_alternatives = table.get("enable_wildcard", False)
    secondary = table.get("secondary_separator", "")
    separator = table.get("caption_separator", ",") if secondary else ""
    # Only these take a caption apart, and with it the mark of its fixed tags.
    shuffles = any(map(table.peek, ("shuffle_caption", "caption_tag_dropout_rate", "token_warmup_step")))
    mark = table.get("keep_tokens_separator", "") if shuffles else ""
    if subset.as_trainer:
        mark = secondary = ""  # the caption rules see to them
    for item in subset.items:
        texts: list[str] = []
        for caption in item.captions:
            text = " ".join(filter(None, (prefix, caption, suffix)))
            is_one = "\n" in caption and split_captions(caption, "first") == (caption,)  # a structured caption
            texts += [text] if is_one else split_captions(text, "every" if has_alternatives else "first")
        if mark:
            texts = [", ".join(filter(None, (part.strip(" ,") for part in text.split(mark)))) for text in texts]
        if secondary:
            texts = [text.replace(secondary, separator) for text in texts]
        item.captions = tuple(filter(None, texts))
        if has_alternatives and not subset.as_trainer and any(map(_WILDCARD.search, texts)):
            subset.scan.warn(
                item.id, "its caption has a wildcard such as {a|b}, which is not expanded (see --as-trainer)"
            )


def _hold_out(items: list[Item], dataset: Table) -> None:
    """The trainer shuffles the sorted paths with Python's generator, and trains on the first of them."""
    share = dataset.get("validation_split", 0.0)
    seed = dataset.get("validation_seed", 0)
    if not 0 <= share <= 1:
        raise dataset.error(f"validation_split must be from 0 to 1, not {share}.")
    if share:
        shuffled = sorted(items, key=lambda item: item.id)
        random.Random(seed).shuffle(shuffled)
        for item in shuffled[min(math.ceil(len(items) * (1 - share)), len(items) - round(len(items) * share)) :]:
            item.split = "val"
