"""What a snapshot remembers of its build's arguments, so that `update` can repeat it."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from prebake.builder.recipe import Options, Recipe
from prebake.builder.stored_rows import StoredRows
from prebake.encoders.base import PreparedEncoder
from prebake.encoders.calls import asked_for
from prebake.encoders.kept import needs_of
from prebake.media.caption_rules import CaptionRules, StatedRules
from prebake.media.clips import Clips
from prebake.media.sizing import Buckets
from prebake.sources.base import Source
from prebake.sources.calls import call_of_source, check_url
from prebake.sources.captions.fixes import CaptionFix
from prebake.sources.detect import layout_of
from prebake.store.format.request import Request, as_data, holds_secret

# The others are about one run, and not about the cache.
REMEMBERED = (
    *("size", "clips", "flip", "crops", "val", "seed", "background", "max_rejected"),
    *("reference_size", "caption_rules", "prompts", "exclude", "caption_fixes"),
)


def describe_request(
    origin: Source | StoredRows, recipe: Recipe, exclude: Sequence[str], encoders: Sequence[PreparedEncoder]
) -> Request:
    """`exclude` has the patterns as they were matched, with a path made into an id."""
    asked = [replace(asked_for(encoder), became=became) for encoder, became in recipe.asked]
    options = options_as_data(replace(recipe.options, exclude=exclude))
    needs = {encoder.name: needs_of(encoder) for encoder in encoders}
    if isinstance(origin, StoredRows):
        return replace(origin.request, options=options, encoders=asked, needs=needs)
    return Request(call_of_source(origin), options, asked, list(recipe.item_inputs), needs, layout_of(origin))


def options_as_data(options: Options) -> dict[str, Any]:
    described = {}
    defaults = Options()
    for name in REMEMBERED:
        if (value := getattr(options, name)) == getattr(defaults, name):
            continue
        if name == "caption_fixes":
            kept = [fix for fix in value if isinstance(fix.path, Path) or not holds_secret(fix.path)]
            value = [{"path": fix.path, "column": fix.column} for fix in kept]
        if isinstance(value, CaptionRules):
            stated = value.stated if isinstance(value, StatedRules) else ()
            usual = asdict(CaptionRules())
            value = {key: own for key, own in asdict(value).items() if key in stated or own != usual[key]}
        described[name] = as_data(asdict(value) if isinstance(value, Buckets | Clips) else value)
    return described


def options_of_data(described: Mapping[str, Any]) -> dict[str, Any]:
    """As the arguments of `prebake.build`."""
    kinds: dict[str, Any] = {"size": Buckets, "clips": Clips, "caption_rules": StatedRules}
    known = {name: value for name, value in described.items() if name in REMEMBERED}
    options = {name: kinds[name](**value) if isinstance(value, dict) else value for name, value in known.items()}
    options["caption_fixes"] = [CaptionFix(**fix, is_remembered=True) for fix in known.get("caption_fixes", ())]
    for fix in options["caption_fixes"]:
        check_url(fix.path, "--caption-fixes")
    return options
